"""Fit the windows of a series, at a cost that does not depend on the window's length.

Time is cut into short blocks. A window is then a few rows at its start, a run of whole blocks, and
a few rows at its end. The run is the same for all windows that end in one block, and comes as an R
factor. These windows therefore share one small X and differ only in their weights, which is a job
for the ordinary solver. Nothing is ever subtracted, so a row that has left leaves no trace.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._core.batches import concatenate, insert_axis, prepend_axes
from .._core.masking import masked
from .._core.problem import Condensed, Problem
from .._core.rows import Rows
from .._core.solution import Solution
from .._jax.float64 import to_float64
from .._jax.tiles import Index, assemble, take, tile_length
from .._solver import tsqr
from .._solver.entry import with_solution
from .._statistics.estimates import Estimates, Underlying, estimate
from .._statistics.totals import totals_of
from . import sufficient, window_scan
from .sufficient import SufficientStatistics


class Series(NamedTuple):
    problem: Problem
    decay: Array  # with the problem's batch axes

    @property
    def n(self) -> int:
        return self.problem.rows.n

    @property
    def time_axis(self) -> int:
        return self.problem.rows.row_axis

    @property
    def batch(self) -> tuple[int, ...]:
        return jnp.broadcast_shapes(self.problem.batch, self.decay.shape)

    @property
    def has_valid_decay(self) -> Array:
        return (self.decay > 0) & (self.decay <= 1)

    @property
    def log_decay(self) -> Array:
        return jnp.log(jnp.where(self.has_valid_decay, to_float64(self.decay), 1))


class Options(NamedTuple):
    window: int | None
    cov: str | None
    multi_target: bool
    allowed: float = math.inf  # float64 values in an array of one tile
    fast_path_only: bool = False


class Plan(NamedTuple):
    block: int  # rows per block
    run: int | None  # whole blocks per window; None for all so far
    head: int  # rows before the run that the first window of a block reaches


def _plan(series: Series, options: Options) -> Plan:
    n, P = series.n, series.problem.rows.P
    # Short blocks make the least work. But all blocks' factors, 2P² numbers each, are kept at once.
    is_large = math.prod(series.batch) * n * 2 * P > options.allowed
    least = max(P, 8) * (3 if is_large else 1)
    sizes, longest = range(least, 2 * least + 1), min(options.window or n, n)
    if longest <= 2 * sizes[-1]:
        return Plan(min(longest, 8), 0, longest - 1)
    if longest == n:
        return Plan(sizes[-1], None, 0)

    def rows_per_window(plan: Plan) -> float:
        """Its own rows, and its share of the block's merges."""
        return plan.head + plan.block + 4 * least**2 / plan.block

    return min((Plan(m, longest // m - 1, longest % m + m - 1) for m in sizes), key=rows_per_window)


def _by_block(problem: Problem, starts: Array, offsets: np.ndarray) -> Problem:
    """The rows at `offsets` from each block's start, with the blocks on a new first axis."""
    axis, times = problem.rows.row_axis, starts[:, None] + offsets
    rows = problem.rows.map_rows(
        lambda a: jnp.moveaxis(jnp.take(a, times, axis, mode="clip"), axis, 0)
    )
    exists = (times >= 0) & (times < problem.rows.n)
    w = jnp.where(exists.reshape(len(starts), *(1,) * axis, len(offsets)), rows.weights(), 0)
    others = prepend_axes(problem.replace(rows=None), 1)
    return others.replace(rows=Rows(rows.design(), rows.targets(), w))


def find_runs(series: Series, options: Options) -> SufficientStatistics | None:
    """For each block, the whole blocks in its windows: what `fit_times` needs of the series."""
    plan, problem, log_decay = _plan(series, options), series.problem, series.log_decay
    if plan.run == 0:
        return None
    count, offsets = -(-series.n // plan.block), np.arange(plan.block)
    elements = 2 * math.prod(series.batch) * series.n * (problem.rows.P + problem.rows.k)
    size = tile_length(count, elements, options.allowed)

    def of_blocks(first: Index) -> SufficientStatistics:
        blocks = _by_block(
            problem.replace(ridge=None), (first + jnp.arange(size)) * plan.block, offsets
        )
        decayed = blocks.rows.weights() * jnp.exp(log_decay[..., None] * offsets[::-1])
        blocks = blocks.with_rows(w=decayed)
        factors = tsqr.merge(tsqr.of_rows(lax.stop_gradient(blocks.rows), problem.intercept))
        return sufficient.of_problem(blocks, factors)

    blocks = assemble(of_blocks, count, size, 0)
    spans = window_scan.Span(blocks, jnp.broadcast_to(log_decay * plan.block, blocks.batch))
    return window_scan.runs(spans, plan.run, options.allowed).rows


def fit_times(
    series: Series, runs: SufficientStatistics | None, start: Index, size: int, options: Options
) -> Estimates:
    """The `size` windows from the time `start` on."""
    plan, axis = _plan(series, options), series.time_axis
    blocks = -(-series.n // plan.block)
    count = min(-(-size // plan.block) + 1, blocks)
    first = 0 if count == blocks else jnp.minimum(start // plan.block, blocks - count)

    # The batch is (block, ..., place in the block).
    windows = _own_rows(series, plan, (first + jnp.arange(count)) * plan.block, options.window)
    underlying = Underlying(totals_of(windows), jnp.zeros(()))
    if runs is not None:
        runs = insert_axis(take(runs, first, count, 0), axis + 1)
        log_factor = series.log_decay[None, ..., None] * np.arange(1, plan.block + 1)
        windows, underlying = _with_runs(windows, underlying, runs, log_factor)

    def finish(windows: Problem, solution: Solution, underlying: Underlying) -> Estimates:
        return estimate(windows, solution, options.cov, options.multi_target, underlying)

    def by_time(array: Array) -> Array:
        array = jnp.moveaxis(array, 0, axis)
        return array.reshape(*array.shape[:axis], count * plan.block, *array.shape[axis + 2 :])

    fits = with_solution(finish, windows, underlying, fast_path_only=options.fast_path_only)
    return take(jax.tree.map(by_time, fits), start - first * plan.block, size, axis)


def _own_rows(series: Series, plan: Plan, starts: Array, window: int | None) -> Problem:
    """The windows that end in the blocks with these `starts`, without their runs."""
    head = np.arange(-plan.head, 0) - (plan.run or 0) * plan.block
    offsets = np.concatenate([head, np.arange(plan.block)])
    age = np.arange(plan.block)[:, None] - offsets
    is_inside = (age >= 0) & (age < (window or series.n))
    windows = insert_axis(_by_block(series.problem, starts, offsets), series.time_axis + 1)
    factors = jnp.exp(series.log_decay[None, ..., None, None] * age * is_inside)
    factors = masked(series.has_valid_decay[None], factors, jnp.nan)
    return windows.with_rows(w=jnp.where(is_inside, windows.rows.weights() * factors, 0))


def _with_runs(
    windows: Problem, own: Underlying, runs: SufficientStatistics, log_factor: Array
) -> tuple[Problem, Underlying]:
    """Put each run's factor before the rows, with the weight exp(`log_factor`)."""
    rows, factor, weight = windows.rows, runs.differentiable_factor, jnp.exp(log_factor)[..., None]
    w = masked(~factor.is_invalid, weight * jnp.ones((*runs.batch, rows.P)), jnp.nan)
    pairs = (factor.X, rows.design()), (factor.y, rows.targets()), (w, rows.weights())
    stacked = Rows(*(concatenate(pair, rows.row_axis, rows.row_axis) for pair in pairs))  # type: ignore[arg-type]
    condensed = Condensed(
        factor.origin,
        lax.stop_gradient(factor.rss * weight),
        runs.moment_tangent * weight[..., None],
    )
    totals = sufficient.merge_totals(sufficient.forget_totals(runs.totals, log_factor), own.totals)
    underlying = Underlying(totals, runs.underlying().rss * weight)
    return windows.replace(rows=stacked, condensed=condensed), underlying
