"""Fit every window of a batch of series, a tile of windows at a time.

A fast pass goes over all tiles: a kernel on a CPU, and the blocks of `windows.py` elsewhere. The
tiles that it cannot settle are then fitted again, by the blocks and the whole solver.
"""

import functools
import math
import os
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .. import _backend, _kernels
from .._autodiff import accelerated
from .._float64 import in_float64
from .._problem import UNSETTLED, Problem
from .._solver import primal
from .._tiling import assemble, budget, put, revise, take, tile_length
from .digest import Digest
from .estimates import Estimates, estimate
from .windows import Options, Series, digest_runs, fit_times

# A window's results are many times its row, so its tiles may be this much larger than others.
BUDGETS = 8
# The CPU kernel keeps a tenth as much for a window as the blocks do.
KERNEL_ROOM = 10
# The CPU kernel gives each lane a stretch of time as long as the window. A tile needs enough of
# those for every lane of every core, twice over.
STRETCHES = 16 * (os.cpu_count() or 1)


class Tiles(NamedTuple):
    """How the windows are cut: along a batch axis, or along time, which follows those."""

    axis: int
    length: int
    size: int


def _tiles(series: Series, options: Options, least_time: int = 1) -> Tiles:
    problem, batch = series.problem, series.batch
    elements = math.prod(batch) * problem.n * 2 * (problem.P + 2) * (problem.P + problem.k)
    longest = max(batch, default=1)
    if longest > 1 and elements / longest <= options.allowed:
        return Tiles(batch.index(longest), longest, tile_length(longest, elements, options.allowed))
    size = tile_length(problem.n, elements, options.allowed)
    if size >= least_time or longest == 1:
        most_tiles = max(problem.n // least_time, 1)
        return Tiles(len(batch), problem.n, max(size, -(-problem.n // most_tiles)))
    return Tiles(batch.index(longest), longest, 1)


def _shared_runs(series: Series, options: Options, tiles: Tiles) -> Digest | None:
    """Tiles of time share the digests of their blocks. A tile of whole series makes its own."""
    is_shared = tiles.axis == series.decay.ndim and tiles.size < tiles.length
    return digest_runs(series, options) if is_shared else None


def _by_blocks(
    series: Series, runs: Digest | None, options: Options, tiles: Tiles, start: Array | int
) -> Estimates:
    if tiles.axis == series.decay.ndim and tiles.size < tiles.length:
        return fit_times(series, runs, start, tiles.size, options)
    some = take(series, start, tiles.size, tiles.axis) if tiles.size < tiles.length else series
    return fit_times(some, digest_runs(some, options), 0, series.problem.n, options)


def _along(flags: Array, tiles: Tiles) -> Array:
    return flags.any([axis for axis in range(flags.ndim) if axis != tiles.axis])


def _without_kernel(series: Series, options: Options) -> Estimates:
    if series.problem.n == 0:  # fit one row, and keep none of it
        problem = series.problem
        X, y = (jnp.zeros((*a.shape[:-2], 1, a.shape[-1])) for a in (problem.X, problem.y))
        one = series._replace(problem=problem.replace(X=X, y=y, w=jnp.zeros((*problem.batch, 1))))
        fits = _without_kernel(one, options)
        return jax.tree.map(lambda a: lax.slice_in_dim(a, 0, 0, axis=series.decay.ndim), fits)
    tiles = _tiles(series, options)
    runs = _shared_runs(series, options, tiles)
    tile_at = functools.partial(_by_blocks, series, runs, options, tiles)
    # A branch in each tile costs nothing on a CPU. Elsewhere, each would wait for the host.
    if tiles.size == tiles.length or _backend.target.value == "cpu":
        return assemble(tile_at, tiles.length, tiles.size, tiles.axis)
    hasty = series._replace(problem=series.problem.replace(hasty=True))
    hasty_tile_at = functools.partial(_by_blocks, hasty, runs, options, tiles)
    fits = assemble(hasty_tile_at, tiles.length, tiles.size, tiles.axis)
    return revise(tile_at, fits, _along(fits.status == UNSETTLED, tiles), tiles.size, tiles.axis)


def _times(series: Series, start: Array | int, size: int) -> Series:
    problem = series.problem
    X, y, w = take((problem.X, problem.y, problem.w), start, size, series.decay.ndim)
    return series._replace(problem=problem.replace(X=X, y=y, w=w))


def _by_time(problem: Problem) -> Problem:
    return jax.tree.map(lambda a: jnp.expand_dims(a, problem.X.ndim - 2), problem)


def _kernel_pass(series: Series, options: Options) -> Estimates:
    n, time = series.problem.n, series.decay.ndim
    reach = min(options.window or n, n)

    def fit(some: Series) -> Estimates:
        solution, totals = _kernels.windows(some.problem)(some.problem, some.log_decay, reach)
        behind = totals, jnp.zeros(())
        return estimate(_by_time(some.problem), solution, options.cov, options.multi_target, behind)

    roomy = options._replace(allowed=KERNEL_ROOM * options.allowed)
    tiles = _tiles(series, roomy, least_time=STRETCHES * reach)

    def tile_at(start: Array | int) -> Estimates:
        if tiles.axis != time:
            return fit(take(series, start, tiles.size, tiles.axis))
        lead = min(reach, n - tiles.size)
        first = jnp.maximum(start - lead, 0)
        return take(fit(_times(series, first, lead + tiles.size)), start - first, tiles.size, time)

    return assemble(tile_at, tiles.length, tiles.size, tiles.axis)


def _in_tiles(series: Series, options: Options) -> Estimates:
    problem = series.problem
    options = options._replace(allowed=BUDGETS * budget(problem))
    early = 2 * problem.P + 4  # windows that are expected to be too short for the kernel
    if _kernels.windows(problem) is None or problem.n <= 4 * early:
        return _without_kernel(series, options)

    first = _without_kernel(_times(series, 0, early), options)
    fits = put(_kernel_pass(series, options), first, 0, series.decay.ndim)
    tiles = _tiles(series, options)
    doubtful = primal.doubtful(_by_time(problem), fits.status) | ~series.possible[..., None]

    shared = functools.partial(_shared_runs, series, options, tiles)
    unused = jax.tree.map(jnp.zeros_like, jax.eval_shape(shared))
    runs = None if unused is None else lax.cond(doubtful.any(), shared, lambda: unused)

    def tile_at(start: Array) -> Estimates:
        # The barrier keeps XLA from moving work out of a loop that rarely runs.
        same, start = lax.optimization_barrier((series, start))
        return _by_blocks(same, runs, options, tiles, start)

    return revise(tile_at, fits, _along(doubtful, tiles), tiles.size, tiles.axis)


def fit_windows(problem: Problem, decay: Array, **settings: Any) -> Estimates:
    """`decay` is a scalar. The result has time as its last batch axis."""
    options = Options(**settings)

    def quickly(series: Series) -> Estimates:
        return in_float64(functools.partial(_in_tiles, options=options), series, broadcasts=True)

    def at_once(series: Series) -> Estimates:
        return in_float64(functools.partial(_without_kernel, options=options), series)

    # The two ways give different square roots of the covariance, so a slope must come with its own.
    return accelerated(quickly, at_once, Series(problem, decay[(None,) * (problem.X.ndim - 2)]))
