"""The windows of a series."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._core import verdicts
from ..._core.batches import insert_axis
from ..._core.rows import Rows
from ..._core.solution import Solution
from ..results import Totals
from ..tolerances import Tolerances
from . import cholesky, sums


def solve_windows(
    rows: Rows,
    ridge: Array | None,
    log_decay: Array,
    *,
    window: int,
    tolerances: Tolerances,
    with_levels: bool,
) -> tuple[Solution, Totals]:
    """Both have time as their last batch axis. A window with a bad value is left to QR.

    This is n² work, and only states what a kernel must find. Without one, `rolling` uses blocks.
    """
    age = jnp.arange(rows.n)[:, None] - jnp.arange(rows.n)
    rows, ridge = insert_axis((rows.dense(), ridge), rows.row_axis)
    decayed = rows.weights() * jnp.exp(log_decay[..., None, None] * age)
    rows = rows.replace(w=jnp.where((age >= 0) & (age < window), decayed, 0))
    moments = functools.partial(sums.moments, rows)
    first = cholesky.solve(rows, moments(None, None), ridge, tolerances)
    solution = cholesky.refine(first, ridge, moments)
    verdict = jnp.where(solution.verdict == verdicts.INVALID, verdicts.NEEDS_QR, solution.verdict)
    return solution._replace(verdict=verdict), sums.totals(rows, with_levels=with_levels)


def running_moments(rows: Array, w: Array, decay: Array, P: int) -> tuple[Array, Array]:
    """X'W[X y] and y'Wy of each expanding window of the finite `rows` [X y]. Nothing is shared."""

    def step(sums: tuple[Array, Array], row: tuple[Array, Array]) -> tuple[tuple, tuple]:
        m, weighted = row[0], row[1][..., None] * row[0]
        moments = decay[..., None, None] * sums[0] + weighted[..., :P, None] * m[..., None, :]
        sums = moments, decay[..., None] * sums[1] + (weighted * m)[..., P:]
        return sums, sums

    *batch, _, q = rows.shape
    start = jnp.zeros((*batch, P, q)), jnp.zeros((*batch, q - P))
    moments, squares = lax.scan(step, start, (jnp.moveaxis(rows, -2, 0), jnp.moveaxis(w, -1, 0)))[1]
    return jnp.moveaxis(moments, 0, -3), jnp.moveaxis(squares, 0, -2)


def running_cotangents(
    rows: Array, w: Array, decay: Array, of_moments: Array, of_squares: Array
) -> tuple[Array, Array]:
    """Those of the rows and of w, from those of `running_moments`."""
    forward = functools.partial(running_moments, decay=decay, P=of_moments.shape[-2])
    return jax.vjp(forward, rows, w)[1]((of_moments, of_squares))
