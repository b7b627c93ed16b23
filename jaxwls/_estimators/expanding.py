"""Tangents for solved expanding windows, by running sums. A gradient is then one reverse scan.

The tangent of a moment loses as many digits as cancel in the fit, so this is only for windows that
are all well conditioned. `window_blocks.py` has tangents for any.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._core import verdicts
from .._core.batches import broadcast_batch, concatenate, insert_axis
from .._core.problem import Condensed
from .._core.rows import Rows
from .._core.solution import Solution
from .._jax.autodiff import perturbed, sparse_jvp, tangent_only
from .._jax.batching import mapped_like_arguments
from .._jax.float64 import linear_map
from .._jax.tiles import zeros_like_result
from .._kernels import passes
from .._kernels.portable.windows import running_moments
from .._kernels.results import Totals
from .._solver.tsqr import plain_origin
from .._statistics.estimates import Estimates, Underlying, estimate
from .._statistics.totals import totals_of
from . import sufficient
from .window_blocks import Options, Series

# These leave a gradient 1e-9 and 1e-11, before the errors of many windows add up.
MOST_CANCELLATION_IN_FLOAT32, MOST_CANCELLATION_IN_FLOAT64 = 1e7, 1e5


def applies(series: Series, options: Options) -> bool:
    """Without a ridge, the first windows are singular."""
    return (options.window or series.n) >= series.n and series.problem.ridge is not None


def is_well_conditioned(series: Series, solution: Solution) -> Array:
    """For each series."""
    most = (
        MOST_CANCELLATION_IN_FLOAT32 if series.problem.is_single else MOST_CANCELLATION_IN_FLOAT64
    )
    is_good = (solution.verdict == verdicts.FULL_RANK) & (solution.cancellation < most)
    return is_good.all(-1) & series.has_valid_decay


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
@mapped_like_arguments
def _moment_tangents(P: int, rows: Array, w: Array, decay: Array) -> tuple[Array, Array]:
    """Zeros, with the tangents of the running moments."""
    return zeros_like_result(lambda: running_moments(rows, w, decay, P))


@functools.partial(_moment_tangents.defjvp, symbolic_zeros=True)
def _moment_tangents_jvp(P: int, primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    moments, (*of_rows, of_decay) = functools.partial(running_moments, P=P), perturbed(tangents)

    def forward(at: tuple, of_rows: list) -> tuple[Array, Array]:
        return sparse_jvp(moments, at, (*of_rows, None))[1]

    def backward(at: tuple[Array, Array, Array], cotangents: tuple[Array, Array]) -> list:
        found = passes.running_cotangents(*at, *cotangents)
        return [a for a, is_wanted in zip(found, wanted, strict=True) if is_wanted]

    zeros, wanted = _moment_tangents(P, *primals), [a is not None for a in of_rows]
    tangent = linear_map(forward, backward, primals, of_rows) if any(wanted) else zeros
    if of_decay is None:
        return zeros, tangent
    by_decay = sparse_jvp(moments, primals, (None, None, of_decay))[1]
    return zeros, jax.tree.map(jnp.add, tangent, by_decay)


def _running_totals(series: Series) -> Totals:
    problem, axis = series.problem, series.time_axis
    by_time = problem.rows.map_rows(lambda a: insert_axis(jnp.moveaxis(a, axis, 0), axis + 1))
    each = broadcast_batch(totals_of(problem.replace(rows=by_time)), (series.n, *series.batch))

    def step(so_far: Totals, row: Totals) -> tuple[Totals, Totals]:
        merged = sufficient.merge_totals(sufficient.forget_totals(so_far, series.log_decay), row)
        return merged, merged

    totals = lax.scan(step, jax.tree.map(lambda a: jnp.zeros_like(a[0]), each), each)[1]
    return jax.tree.map(lambda a: jnp.moveaxis(a, 0, axis), totals)


def with_tangents(
    series: Series, solution: Solution, totals: Totals, options: Options
) -> Estimates:
    """The estimates of windows whose `solution` and `totals` have no derivatives."""
    rows, axis = series.problem.rows, series.time_axis
    X, y, w = rows.cleaned()
    arrays = concatenate([X, y], axis, -1), w, jnp.exp(series.log_decay)
    moments, squares = _moment_tangents(rows.P, *broadcast_batch(arrays, series.batch))
    totals = jax.tree.map(lambda a, b: a + tangent_only(b), totals, _running_totals(series))

    def zeros(*shape: int) -> Array:
        return jnp.zeros((1,) * (axis + 1) + shape)

    origin = plain_origin(zeros(rows.P, rows.P), zeros(rows.P), series.problem.intercept)
    windows = insert_axis(series.problem, axis).replace(
        rows=Rows(zeros(1, rows.X.shape[-1]), zeros(1, rows.k), zeros(1), ones=rows.ones),
        condensed=Condensed(origin, zeros(rows.k), moments),
    )
    underlying = Underlying(totals, squares)
    return estimate(windows, solution, options.cov, options.multi_target, underlying)
