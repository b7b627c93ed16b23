"""A last Newton step from a score that is summed with 20 extra bits.

QR loses κ²·eps times the relative size of the residual. That is everything when very heavy rows
repeat each other in x and disagree in y, though the exact answer is then well defined.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._algebra import finite, only
from .._problem import Problem, Solution
from .flagged import Chunk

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


def _score(rows: Problem, coef: Array) -> tuple[Array, Array]:
    """X'W(y − Xβ) as a sum of two terms, of which the first has no rounding error."""
    present = rows.weights() > 0
    X = only(present, rows.design())
    pulls = only(present, rows.weights()[..., None] * (rows.y - X @ coef))
    bits = (53 - rows.n.bit_length()) // 2
    (X_high, X_low), (high, low) = _split(X, bits), _split(pulls, bits)
    return X_high.mT @ high, X_high.mT @ low + X_low.mT @ pulls


def polish(chunk: Chunk, solution: Solution, rows: Array, ridge: Array | None) -> Solution:
    """`rows` are those of the chunk's summary."""
    P, coef = chunk.problem.P, solution.coef
    F, squares = jnp.where(solution.kept[..., None, :], solution.basis, 0), (rows**2).sum(-2)
    inflation = (F**2 * squares[..., :P, None]).sum((-2, -1))[..., None]
    scale = squares[..., P:] + (coef**2 * squares[..., :P, None]).sum(-2)
    relative = jnp.sqrt(solution.rss / scale)
    # The step has its own error, κ²·eps², so it helps only if the residual is well above eps.
    wanted = (inflation * relative > 1e8) & (relative > 1e-12)

    def add(sums: tuple[Array, Array], tile: Problem, _: None) -> tuple[Array, Array]:
        (old, small), (new, smaller) = sums, _score(tile, coef)
        total = old + new
        lost = jnp.where(abs(old) > abs(new), old - total + new, new - total + old)
        return total, small + smaller + lost

    def step() -> Array:
        high, low = chunk.fold(lambda tile, _: _score(tile, coef), add)
        score = high + low - (0 if ridge is None else ridge[..., None] * coef)
        return coef + jnp.where(wanted[..., None, :], finite(F @ (F.mT @ score)), 0)

    return solution._replace(coef=lax.cond(wanted.any(), step, lambda: coef))
