"""Fit every window of a batch of series, a tile of windows at a time.

The fast path goes over all tiles: a kernel on a CPU, and `window_blocks.py` elsewhere. Tiles
that it cannot settle are then fitted again, by blocks and with the whole ladder.
"""

import functools
import math
import os
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._core import tiling, verdicts
from .._core.batches import insert_axis, prepend_axes
from .._core.problem import Problem
from .._core.status import Status
from .._jax import backends
from .._jax.autodiff import accelerated
from .._jax.float64 import in_float64
from .._jax.tiles import Index, assemble, revise, take, tile_length, zeros_like_result
from .._kernels import passes
from .._kernels.tolerances import tolerances
from .._solver.ladder import may_be_underflow
from .._statistics.estimates import Estimates, Underlying, estimate
from . import expanding
from .sufficient import SufficientStatistics
from .window_blocks import Options, Series, find_runs, fit_times

# A window's results are many times its row, so its tiles may be this much larger than others.
BUDGETS = 8
# The CPU kernel keeps a tenth as much for a window as the blocks do.
KERNEL_ROOM = 10
# The CPU kernel gives each lane a stretch of time as long as the window. A tile needs enough of
# those for every lane of every core, twice over.
STRETCHES = 16 * (os.cpu_count() or 1)


def fit_windows(problem: Problem, decay: Array, options: Options) -> Estimates:
    """`decay` is a scalar. The result has time as its last batch axis."""

    def quickly(series: Series) -> Estimates:
        return in_float64(functools.partial(_in_tiles, options=options), series, broadcasts=True)

    def at_once(series: Series) -> Estimates:
        return in_float64(functools.partial(_with_tangents, options=options), series)

    problem = problem.replace(decays=True)
    # The two ways give different square roots of the covariance, so a tangent needs its own value.
    return accelerated(
        quickly, at_once, Series(problem, prepend_axes(decay, problem.rows.row_axis))
    )


def _with_tangents(series: Series, options: Options) -> Estimates:
    arrays, settings = _kernel_arguments(series, options)
    has_kernel = passes.solve_windows.has_kernel(*arrays, **settings)
    if not (has_kernel and expanding.applies(series, options)):
        return _by_blocks(series, options)

    def solve(series: Series) -> tuple:
        arrays, settings = _kernel_arguments(series, options)
        solution, totals = passes.solve_windows(*arrays, **settings)
        return solution, totals, expanding.is_well_conditioned(series, solution).all(keepdims=True)

    *found, is_enough = in_float64(solve, lax.stop_gradient(series), broadcasts=True)
    # As regions, the branches keep nothing for a backward pass, which the other would have to fill.
    return lax.cond(
        is_enough.reshape(()),
        lambda: in_float64(
            functools.partial(expanding.with_tangents, options=options), series, *found
        ),
        lambda: in_float64(functools.partial(_by_blocks, options=options), series),
    )


def _in_tiles(series: Series, options: Options) -> Estimates:
    rows = series.problem.rows
    options = options._replace(allowed=BUDGETS * tiling.budget(rows))
    # Windows of about P rows are singular or ill-conditioned by chance, so the kernel would leave
    # some to be redone. They go by blocks at once, and so does a series that is little longer.
    early = 2 * rows.P + 4
    least_tile = jax.tree.map(lambda a: a[(slice(1),) * series.time_axis], series)
    arrays, settings = _kernel_arguments(least_tile, options)
    if series.n <= 4 * early or not passes.solve_windows.has_kernel(*arrays, **settings):
        return _by_blocks(series, options)
    # Unlike a plain update, a loop is not fused with the arithmetic behind the kernel's fits, which
    # XLA:CPU would then run twenty times slower.
    first, is_early = _by_blocks(_times(series, 0, early), options), jnp.arange(series.n) < early
    fits = revise(lambda _: first, _by_kernel(series, options), is_early, early, series.time_axis)
    return _revised(fits, series, options)


class Tiles(NamedTuple):
    """How the windows are cut: along a batch axis, or along time, which follows those."""

    axis: int
    length: int
    size: int

    def any_in_each(self, flags: Array) -> Array:
        return flags.any([axis for axis in range(flags.ndim) if axis != self.axis])

    def cuts_time(self, series: Series) -> bool:
        return self.axis == series.time_axis and self.size < self.length


def _tiles(series: Series, options: Options, least_time: int = 1) -> Tiles:
    """Whole series if one fits a tile; else spans of at least `least_time`, if those help."""
    rows, batch, n = series.problem.rows, series.batch, series.n
    # A window has its factor and its moments, and some rows' weights, each about P × (P + k).
    elements = math.prod(batch) * n * 2 * (rows.P + 2) * (rows.P + rows.k)
    longest = max(batch, default=1)
    if longest > 1 and elements / longest <= options.allowed:
        return Tiles(batch.index(longest), longest, tile_length(longest, elements, options.allowed))
    size = tile_length(n, elements, options.allowed)
    if size < least_time and longest > 1:
        return Tiles(batch.index(longest), longest, 1)
    most_tiles = max(n // least_time, 1)
    return Tiles(series.time_axis, n, max(size, -(-n // most_tiles)))


def _times(series: Series, start: Index, size: int) -> Series:
    rows = tiling.take_rows(series.problem.rows, start, size)
    return series._replace(problem=series.problem.replace(rows=rows))


def _tile_by_blocks(
    series: Series, runs: SufficientStatistics | None, options: Options, tiles: Tiles, start: Index
) -> Estimates:
    """Tiles of time share the `runs` of their series. A tile of whole series finds its own."""
    if tiles.cuts_time(series):
        return fit_times(series, runs, start, tiles.size, options)
    if tiles.size < tiles.length:
        series = take(series, start, tiles.size, tiles.axis)
    return fit_times(series, find_runs(series, options), 0, series.n, options)


def _by_blocks(series: Series, options: Options) -> Estimates:
    if series.n == 0:  # fit one row, and keep none of it
        padding = series.problem.rows.replace(w=series.problem.rows.weights())
        axis = series.time_axis
        padding = padding.map_rows(
            lambda a: jnp.zeros_like(a, shape=(*a.shape[:axis], 1, *a.shape[axis + 1 :]))
        )
        fits = _by_blocks(series._replace(problem=series.problem.replace(rows=padding)), options)
        return jax.tree.map(lambda a: lax.slice_in_dim(a, 0, 0, axis=axis), fits)

    tiles = _tiles(series, options)
    runs = find_runs(series, options) if tiles.cuts_time(series) else None
    tile_at = functools.partial(_tile_by_blocks, series, runs, options, tiles)
    if tiles.size == tiles.length or backends.branches_are_free():
        return assemble(tile_at, tiles.length, tiles.size, tiles.axis)
    fast = options._replace(fast_path_only=True)
    fast_tile_at = functools.partial(_tile_by_blocks, series, runs, fast, tiles)
    fits = assemble(fast_tile_at, tiles.length, tiles.size, tiles.axis)
    doubtful = tiles.any_in_each(verdicts.has_failed(fits.status))
    return revise(tile_at, fits, doubtful, tiles.size, tiles.axis)


def _kernel_arguments(series: Series, options: Options) -> tuple[tuple, dict]:
    problem = series.problem
    settings = {
        "window": options.window or series.n,
        "tolerances": tolerances(
            problem.rows, is_single=problem.is_single, complete=True, merged=True
        ),
        "with_levels": not problem.intercept,
    }
    return (problem.rows, problem.ridge_if_any(), series.log_decay), settings


def _by_kernel(series: Series, options: Options) -> Estimates:
    time, reach = series.time_axis, min(options.window or series.n, series.n)
    roomy = options._replace(allowed=KERNEL_ROOM * options.allowed)
    tiles = _tiles(series, roomy, least_time=STRETCHES * reach)

    def fit(some: Series) -> Estimates:
        arrays, settings = _kernel_arguments(some, options)
        solution, totals = passes.solve_windows(*arrays, **settings)
        by_time, underlying = insert_axis(some.problem, time), Underlying(totals, jnp.zeros(()))
        return estimate(by_time, solution, options.cov, options.multi_target, underlying)

    def tile_at(start: Index) -> Estimates:
        if tiles.axis != time:
            return fit(take(series, start, tiles.size, tiles.axis))
        lead = min(reach, series.n - tiles.size)
        first = jnp.maximum(start - lead, 0)
        return take(fit(_times(series, first, lead + tiles.size)), start - first, tiles.size, time)

    return assemble(tile_at, tiles.length, tiles.size, tiles.axis)


def _revised(fits: Estimates, series: Series, options: Options) -> Estimates:
    """The kernel's `fits`, with those that it cannot vouch for found again by blocks."""
    doubtful = verdicts.has_failed(fits.status) | ~series.has_valid_decay[..., None]
    by_time = insert_axis(series.problem.rows, series.time_axis)
    doubtful |= may_be_underflow(by_time, fits.status == Status.RANK_DEFICIENT.value)
    tiles, runs = _tiles(series, options), None
    if tiles.cuts_time(series):
        find = functools.partial(find_runs, series, options)
        runs = lax.cond(doubtful.any(), find, lambda: zeros_like_result(find))

    def tile_at(start: Array) -> Estimates:
        # The barrier keeps XLA from moving work out of a loop that rarely runs.
        same, start = lax.optimization_barrier((series, start))
        return _tile_by_blocks(same, runs, options, tiles, start)

    return revise(tile_at, fits, tiles.any_in_each(doubtful), tiles.size, tiles.axis)
