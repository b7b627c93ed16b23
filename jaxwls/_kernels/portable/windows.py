"""Every window of a series as a problem of its own.

That takes n² work, so it only states what a kernel must find. Without one, `rolling` uses blocks.
"""

import functools

import jax.numpy as jnp
from jax import Array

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
    """Both have time as their last batch axis. A window with a bad value is left to QR."""
    age = jnp.arange(rows.n)[:, None] - jnp.arange(rows.n)
    rows, ridge = insert_axis((rows.dense(), ridge), rows.row_axis)
    decayed = rows.weights() * jnp.exp(log_decay[..., None, None] * age)
    rows = rows.replace(w=jnp.where((age >= 0) & (age < window), decayed, 0))
    moments = functools.partial(sums.moments, rows)
    first = cholesky.solve(rows, moments(None, None), ridge, tolerances)
    solution = cholesky.refine(first, ridge, moments)
    verdict = jnp.where(solution.verdict == verdicts.INVALID, verdicts.NEEDS_QR, solution.verdict)
    return solution._replace(verdict=verdict), sums.totals(rows, with_levels=with_levels)
