"""A last Newton step after QR, from a score that is summed with 20 extra bits.

QR loses κ²·eps times the relative size of the residual. That is everything when very heavy rows
repeat each other in x and disagree in y, though the exact answer is then well defined.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._core.masking import finite, masked, masked_columns
from .._core.rows import Rows
from .._core.solution import Solution
from .._kernels.tolerances import ROUNDING
from .chunks import Chunk, Tile

# From here on, QR's error would show in float32, or in float64 be far above that of Cholesky.
LEAST_ERROR = 1e-10
# The step has its own error, eps² · inflation, and helps only where QR's is well above that.
STEP_ERROR = 100 * ROUNDING**2

# A table, since XLA's `exp2` is not exact and `ldexp` needs a 64-bit bitcast, which TPUs lack.
LEAST_EXPONENT = -1022
POWERS_OF_TWO = np.ldexp(1.0, np.arange(LEAST_EXPONENT, 1024))


def _split(A: Array, bits: int) -> tuple[Array, Array]:
    """A's leading bits, on one grid for each column, and the rest."""
    exponent = jnp.ceil(jnp.log2(abs(A).max(-2, keepdims=True))) - bits
    place = (jnp.maximum(exponent, LEAST_EXPONENT) - LEAST_EXPONENT).astype(jnp.int32)
    grid = jnp.take(POWERS_OF_TWO, place, mode="clip")
    high = lax.round(A / grid) * grid
    return high, A - high


def _score(rows: Rows, coef: Array) -> tuple[Array, Array]:
    """X'W(y − Xβ) as a sum of two terms, of which the first has no rounding error."""
    w = rows.weights()
    X = masked(w > 0, rows.design())
    weighted = masked(w > 0, w[..., None] * (rows.targets() - X @ coef))
    bits = (53 - rows.n.bit_length()) // 2  # so that n products add up exactly
    (X_high, X_low), (high, low) = _split(X, bits), _split(weighted, bits)
    return X_high.mT @ high, X_high.mT @ low + X_low.mT @ weighted


def is_worthwhile(error: Array, inflation: Array) -> Array:
    """For each target, from the relative error that QR may have left in its coefficients."""
    return error > jnp.maximum(LEAST_ERROR, STEP_ERROR * inflation[..., None])


def refine_in_extra_precision(
    chunk: Chunk, solution: Solution, wanted: Array, ridge: Array | None
) -> Solution:
    coef, F = solution.coef, masked_columns(solution.rank_mask, solution.inverse_factor)

    def add(sums: tuple[Array, Array], tile: Tile) -> tuple[Array, Array]:
        (old, small), (new, smaller) = sums, _score(tile.rows, coef)
        total = old + new
        lost = jnp.where(abs(old) > abs(new), old - total + new, new - total + old)
        return total, small + smaller + lost

    def step() -> Array:
        high, low = chunk.fold(lambda tile: _score(tile.rows, coef), add)
        score = high + low - (0 if ridge is None else ridge[..., None] * coef)
        return coef + masked_columns(wanted, finite(F @ (F.mT @ score)))

    return solution._replace(coef=lax.cond(wanted.any(), step, lambda: coef))
