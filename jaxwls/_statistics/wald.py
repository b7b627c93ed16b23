"""The Wald test that all coefficients but the constant's are zero, under a robust covariance.

With β = Fz, the covariance of z is the meat, which is as well conditioned as the scores are,
whatever the columns. So the test is made on the part of z that is orthogonal to the constant.
"""

import jax.numpy as jnp
from jax import Array

from .._core.linalg import matmul
from .._core.masking import divide, masked
from .._solver.square import invert
from .estimates import WorkingEstimates

# The meat has 48 bits or more. Its rounding times the condition number is the error of the
# statistic, and the sums behind a singular meat leave eigenvalues of a few roundings.
MOST_CONDITION = 1e-2 * 2.0**48


def f_statistic(fit: WorkingEstimates) -> Array:
    """NaN if the covariance of the tested coefficients is singular, as with too few clusters."""
    rank_mask, meat = fit.stored.rank_mask, fit.meat
    assert rank_mask is not None
    assert meat is not None
    identity = jnp.eye(rank_mask.shape[-1])
    R = masked(rank_mask, invert(masked(fit.output.valid, fit.inverse_factor, identity)))
    constant = matmul(R, fit.stored.constant[..., None])
    along_constant = divide(constant * constant.mT, (constant**2).sum(-2, keepdims=True))
    tested = (identity * rank_mask[..., None] - along_constant)[..., None, :, :]
    count = fit.stored.rank[..., None] - fit.centred

    z = matmul(tested, matmul(R, fit.coef).mT[..., None])
    covariance = matmul(matmul(tested, meat), tested)
    size = divide(jnp.trace(covariance, axis1=-2, axis2=-1), count)
    # The directions that are not tested get a unit variance, which z does not see.
    scaled = divide(covariance, size[..., None, None]) + identity - tested
    precision = invert(scaled)
    wald = (z * matmul(precision, z)).sum((-2, -1))

    condition = abs(precision).max((-2, -1), initial=0)
    is_inverse = abs(matmul(precision, scaled) - identity).max((-2, -1), initial=0) < 0.5
    is_regular = is_inverse & (condition < MOST_CONDITION)
    value = jnp.where(is_regular & (wald >= 0), divide(wald, size * count, jnp.nan), jnp.nan)
    is_exact = (fit.rss == 0) & (count > 0)
    return jnp.where(is_exact, jnp.inf, value)
