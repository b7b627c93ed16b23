"""Give up the directions that only negligible rows identify.

Pivoted QR is accurate under any weights as long as each heavy row is used up as a pivot. A heavy
row that the others already span is left over as rounding noise, which then competes with the light
rows: a dummy that switched on long ago looks like the intercept to all rows that still count.

For a direction F_t, the spare rows have the noise eps·m, with m = ‖spare_sizes ∘ F_t‖. It meets
residuals that are u = √(spare weight / weight behind F_t) times those of the rows behind F_t, so
that coefficient is off by eps·m·u. With even weights that is the usual eps·κ, and nothing drowns.
"""

import jax.numpy as jnp
from jax import Array

from .._core.linalg import column_lengths, matmul
from .._core.masking import divide, masked
from .._core.problem import Origin, Problem
from .._core.solution import Solution
from .._kernels.results import PivotedQR
from .._kernels.tolerances import LEAST_WEIGHT_IN_FLOAT32, LEAST_WEIGHT_IN_FLOAT64, ROUNDING
from .tsqr import MOST_CANCELLATION, RFactor

LARGEST_ERROR = 1e-6
# `iterative_refinement.py` gains seven digits where it can go back to the rows.
LARGEST_REFINABLE_ERROR = 10.0
# An error that is measured against the coefficient, or by noisy weights, never looks larger than 1.
LARGEST_VISIBLE_ERROR = 1e-2
LEAST_UNEVENNESS = 100  # a smaller u is that of ordinary weights, under which rank is not in doubt
# A light row leaves w / √(largest w) in the heavy ones, which must not underflow.
LEAST_TRACE = 1e-290
# Light rows tilt a drowned direction by their relative weight, which is 1e-10 at most.
LARGEST_TILT = 1e-8


def qr_error(problem: Problem, solution: Solution, origin: Origin) -> Array:
    """The relative error, (..., P, k), that the noise in each direction leaves in β."""
    is_slope = (jnp.arange(problem.rows.P) >= problem.intercept)[:, None]
    rss = solution.rss + (0 if problem.condensed is None else problem.condensed.rss)
    relative_residual = divide(jnp.sqrt(rss), column_lengths(is_slope * solution.coef))
    reach = ROUNDING * _noise(solution, origin) * column_lengths(is_slope * solution.inverse_factor)
    return masked(solution.rank_mask, reach[..., None] * relative_residual[..., None, :])


def _noise(solution: Solution, origin: Origin) -> Array:
    return column_lengths(origin.spare_sizes[..., None] * solution.inverse_factor)


def drowned(problem: Problem, solution: Solution, origin: Origin, inflation: Array) -> Array:
    """For each column of the inverse factor, whether its coefficient cannot be trusted."""
    F, root_weights = solution.inverse_factor, origin.root_weights
    noise = _noise(solution, origin)
    unevenness = divide(origin.spare_root_weight[..., None], root_weights)
    is_refinable = (problem.condensed is None) & (ROUNDING**2 * inflation < LARGEST_ERROR)
    allowed = jnp.where(is_refinable[..., None], LARGEST_REFINABLE_ERROR, LARGEST_ERROR)
    visible = jnp.minimum(allowed, LARGEST_VISIBLE_ERROR)
    may_drown = (ROUNDING * noise**2 > allowed) & (ROUNDING * noise * unevenness > visible)
    # Heavy rows that agree in y have no residual, as when a constraint is given twice.
    is_off = (qr_error(problem, solution, origin) > visible[..., None]).any(-1)

    least = LEAST_WEIGHT_IN_FLOAT32 if problem.is_single else LEAST_WEIGHT_IN_FLOAT64
    has_underflowed = root_weights**2 <= jnp.maximum(
        LEAST_TRACE * root_weights.max(-1, keepdims=True), least if problem.decays else 0
    )
    is_noise = (noise > MOST_CANCELLATION) | ~F.any(-2)
    is_drowned = may_drown & is_off & (unevenness > LEAST_UNEVENNESS)
    return solution.rank_mask & (is_drowned | is_noise | has_underflowed)


def first_direction(is_drowned: Array, factor: RFactor, qr: PivotedQR, T: Array) -> Array:
    """That of the first drowned pivot of X·T, with a largest entry of 1; or zeros."""
    steps, step = jnp.arange(factor.P), is_drowned.argmax(-1)[..., None]
    pivot = jnp.take_along_axis(qr.pivots, step, -1)
    above = masked(steps < step, jnp.take_along_axis(qr.top, pivot[..., None], -1))
    # Unlike the column of F, this exists where the pivot is zero.
    direction = matmul(T, (steps == pivot)[..., None] - matmul(qr.inverse, above))[..., 0]
    # The tilt would make every coefficient look unidentified.
    in_noise = (abs(direction) * factor.origin.spare_sizes).max(-1, keepdims=True)
    is_tilt = abs(direction) * column_lengths(factor.X) < LARGEST_TILT * in_noise
    direction = jnp.where(is_drowned.any(-1, keepdims=True) & ~is_tilt, direction, 0)
    return divide(direction, abs(direction).max(-1, keepdims=True))


def without(direction: Array, X: Array, intercept: bool) -> Array:
    """X, changed to have `direction` in its null space, and all that it had there before."""
    is_diagonal = jnp.eye(X.shape[-1], dtype=bool)
    # Along the normal in the metric of the minimum norm, to which the null space is orthogonal.
    slopes = direction.at[..., 0].set(0) if intercept else direction
    normal = masked(slopes.any(-1), slopes, direction)
    normal = divide(normal, abs(normal).max(-1, keepdims=True))
    shares = direction * normal
    normal, shares = (divide(a, shares.sum(-1, keepdims=True)) for a in (normal, shares))
    rest = jnp.where(is_diagonal, 0, shares[..., None]).sum(-2)  # 1 − share, without cancelling
    projector = jnp.where(
        is_diagonal, rest[..., None], -direction[..., None] * normal[..., None, :]
    )
    return matmul(X, masked(direction.any(-1), projector, is_diagonal))
