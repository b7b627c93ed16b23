"""Fit every window of a series, at a cost that does not depend on the window's length.

Time is cut into short blocks. A window is then a few rows at its start, a run of whole blocks,
and a few rows at its end. The run is the same for all windows that end in one block, and comes
as a digest. These windows therefore share one small X and differ only in their weights, which is
a job for the ordinary solver. Nothing is ever subtracted, so a row that has left leaves no trace.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .. import _kernels
from .._algebra import only
from .._problem import Problem, wide
from .._solver import summary
from .._solver.frozen import with_solution
from .._tiling import assemble, map_problems, take, tile_length
from . import digest
from .digest import Digest
from .estimates import Estimates, estimate

LONGEST_SCAN = 64


class Series(NamedTuple):
    problem: Problem
    decay: Array  # with the problem's batch axes

    @property
    def batch(self) -> tuple[int, ...]:
        return jnp.broadcast_shapes(self.problem.batch, self.decay.shape)

    @property
    def possible(self) -> Array:
        return (self.decay > 0) & (self.decay <= 1)

    @property
    def log_decay(self) -> Array:
        return jnp.log(jnp.where(self.possible, wide(self.decay), 1))


class Options(NamedTuple):
    window: int | None
    cov: str | None
    multi_target: bool
    allowed: float = math.inf  # float64 values in an array of one tile


class Plan(NamedTuple):
    block: int  # rows per block
    run: int | None  # whole blocks per window; None for all so far
    head: int  # rows before the run that the first window of a block reaches


def _plan(series: Series, options: Options) -> Plan:
    n, P = series.problem.n, series.problem.P
    # Short blocks make the least work. But all blocks' digests, 2P² numbers each, are kept at once.
    is_large = math.prod(series.batch) * n * 2 * P > options.allowed
    least = max(P, 8) * (3 if is_large else 1)
    sizes, longest = range(least, 2 * least + 1), min(options.window or n, n)
    if longest <= 2 * sizes[-1]:
        return Plan(min(longest, 8), 0, longest - 1)
    if longest == n:
        return Plan(sizes[-1], None, 0)
    plans = [Plan(m, longest // m - 1, longest % m + m - 1) for m in sizes]
    return min(plans, key=lambda plan: plan.head + plan.block + 4 * least**2 / plan.block)


class Span(NamedTuple):
    """A digest and the time that it covers. Spans are stacked on their first axis."""

    digest: Digest
    log_decay: Array  # by which its length fades what came before it


def _join(older: Span, newer: Span, allowed: float) -> Span:
    def join(older: Span, newer: Span) -> Span:
        merged = digest.merge(digest.fade(older.digest, newer.log_decay), newer.digest)
        return Span(merged, older.log_decay + newer.log_decay)

    batch, elements = older.log_decay.shape, 4 * older.digest.summary.rows.size
    return map_problems(join, older, newer, batch=batch, elements=elements, allowed=allowed)


def _each(fun: Any, *spans: Span) -> Any:
    return jax.tree.map(fun, *spans)


def _padded(spans: Span, before: int, length: int) -> Span:
    """`before` empty spans and then these, cut or filled with empty ones to `length`."""
    return _each(lambda a: jnp.pad(a, [(before, length)] + [(0, 0)] * (a.ndim - 1))[:length], spans)


def _columns(spans: Span, height: int) -> Span:
    """Consecutive runs of `height` spans side by side: (height, runs, ...)."""
    return _each(
        lambda a: (
            a.reshape(-1, height, *a.shape[1:]).swapaxes(0, 1)
            if a.size
            else jnp.zeros((height, len(a) // height, *a.shape[1:]), a.dtype)
        ),
        spans,
    )


def _flat(spans: Span) -> Span:
    return _each(lambda a: a.swapaxes(0, 1).reshape(a.shape[0] * a.shape[1], *a.shape[2:]), spans)


def _running(spans: Span, join: Any) -> Span:
    """Each span joined to all before it. A long scan is split in two levels of √length steps."""
    length = len(spans.log_decay)
    if length <= LONGEST_SCAN:
        return _scan(spans, join)
    height = math.isqrt(length)
    runs = -(-length // height)
    inner = _scan(_columns(_padded(spans, 0, runs * height), height), join)
    before = _padded(_scan(_each(lambda a: a[-1], inner), join), 1, runs)
    before = _each(lambda a, b: jnp.broadcast_to(a, b.shape), before, inner)
    return _padded(_flat(join(before, inner)), 0, length)


def _scan(spans: Span, join: Any) -> Span:
    def step(so_far: Span, span: Span) -> tuple[Span, Span]:
        return (join(so_far, span),) * 2

    return lax.scan(step, _each(lambda a: jnp.zeros_like(a[0]), spans), spans)[1]


def _runs(blocks: Span, run: int | None, allowed: float) -> Span:
    """For each block, the `run` blocks before it: a suffix of one stretch, a prefix of the next."""
    count, join = len(blocks.log_decay), functools.partial(_join, allowed=allowed)
    if run is None:
        return _padded(_running(blocks, join), 1, count)
    stretches = -(-count // run)
    earlier, later = (_columns(_padded(blocks, gap, stretches * run), run) for gap in (run, 0))
    suffixes = _running(_each(lambda a: a[::-1], earlier), lambda newer, older: join(older, newer))
    prefixes = _padded(_running(later, join), 1, run)
    return _padded(_flat(join(_each(lambda a: a[::-1], suffixes), prefixes)), 0, count)


def _rows_by_block(problem: Problem, starts: Array, offsets: np.ndarray) -> Problem:
    """The rows at `offsets` from each block's start, with the blocks on a new first axis."""
    axis, times = problem.X.ndim - 2, starts[:, None] + offsets
    X, y, w = jax.tree.map(
        lambda a: jnp.moveaxis(jnp.take(a, times, axis, mode="clip"), axis, 0),
        (problem.X, problem.y, problem.w),
    )
    rows = problem.replace(X=X, y=y, w=w, ridge=None)
    exists = ((times >= 0) & (times < problem.n)).reshape(len(starts), *(1,) * axis, len(offsets))
    w = jnp.where(exists, rows.weights(), 0)
    return rows.replace(X=rows.design(), y=wide(y), w=w, ones=False)


def _digest_runs(series: Series, plan: Plan, allowed: float) -> Digest:
    """For each block, the digest of the whole blocks in its windows."""
    problem, log_decay = series.problem, series.log_decay
    count = -(-problem.n // plan.block)
    elements = 2 * math.prod(series.batch) * problem.n * (problem.P + problem.k)
    size = tile_length(count, elements, allowed)

    def digests(first: Array | int) -> Digest:
        starts, offsets = (first + jnp.arange(size)) * plan.block, np.arange(plan.block)
        blocks = _rows_by_block(problem, starts, offsets)
        blocks = blocks.replace(w=blocks.weights() * jnp.exp(log_decay[..., None] * offsets[::-1]))
        factors = summary.condense(summary.of_rows(lax.stop_gradient(blocks)))
        return digest.of_problem(blocks, factors)

    blocks = assemble(digests, count, size, 0)
    lengths = jnp.broadcast_to(log_decay * plan.block, blocks.summary.nobs.shape)
    return _runs(Span(blocks, lengths), plan.run, allowed).digest


def _fit_blocks(
    series: Series, plan: Plan, starts: Array, runs: Digest | None, options: Options
) -> Estimates:
    """The windows that end in the blocks with these `starts` and `runs`, by time."""
    problem, rank = series.problem, series.decay.ndim
    head = np.arange(-plan.head, 0) - (plan.run or 0) * plan.block
    offsets = np.concatenate([head, np.arange(plan.block)])
    age = np.arange(plan.block)[:, None] - offsets
    inside = (age >= 0) & (age < (options.window or problem.n))

    # The batch is now (block, ..., place in the block).
    raw, log_decay = _rows_by_block(problem, starts, offsets), series.log_decay[None, ..., None]
    raw, runs = jax.tree.map(lambda a: jnp.expand_dims(a, rank + 1), (raw, runs))
    fading = only(series.possible[None], jnp.exp(log_decay[..., None] * age * inside), jnp.nan)
    raw = raw.replace(w=jnp.where(inside, raw.weights() * fading, 0))
    totals, leftover = _kernels.totals(raw), jnp.zeros(())
    windows = raw.replace(ridge=jax.tree.map(lambda a: a[None, ..., None, :], problem.ridge))

    if runs is not None:
        log_fading = log_decay * np.arange(1, plan.block + 1)
        fading = jnp.exp(log_fading)[..., None]
        X, y = jnp.split(runs.summary.rows, [problem.P], -1)
        w = only(~runs.summary.invalid, fading * jnp.ones((*X.shape[:-2], problem.P)), jnp.nan)

        def stacked(first: Array, second: Array) -> Array:
            batch = jnp.broadcast_shapes(first.shape[: rank + 2], second.shape[: rank + 2])
            both = (jnp.broadcast_to(a, batch + a.shape[rank + 2 :]) for a in (first, second))
            return jnp.concatenate(list(both), rank + 2)

        windows = windows.replace(
            X=stacked(X, raw.X),
            y=stacked(y, raw.y),
            w=stacked(w, raw.weights()),
            witness=runs.summary.witness,
            moments=runs.moments * fading[..., None],
        )
        totals = digest.merge_totals(digest.fade_totals(runs.totals, log_fading), totals)
        leftover = digest.leftover(runs) * fading

    def finish(windows: Problem, solution: Any, behind: tuple) -> Estimates:
        return estimate(windows, solution, options.cov, options.multi_target, behind)

    def by_time(a: Array) -> Array:
        a = jnp.moveaxis(a, 0, rank)
        return a.reshape(*a.shape[:rank], a.shape[rank] * plan.block, *a.shape[rank + 2 :])

    fits = with_solution(finish, windows, (totals, leftover), full=True, basis=True)
    return jax.tree.map(by_time, fits)


def digest_runs(series: Series, options: Options) -> Digest | None:
    """What `fit_times` needs of the whole series."""
    plan = _plan(series, options)
    return None if plan.run == 0 else _digest_runs(series, plan, options.allowed)


def fit_times(
    series: Series, runs: Digest | None, start: Array | int, size: int, options: Options
) -> Estimates:
    """The `size` windows from the time `start` on."""
    plan = _plan(series, options)
    blocks = -(-series.problem.n // plan.block)
    count = min(-(-size // plan.block) + 1, blocks)
    first = 0 if count == blocks else jnp.minimum(start // plan.block, blocks - count)
    starts = (first + jnp.arange(count)) * plan.block
    fits = _fit_blocks(series, plan, starts, take(runs, first, count, 0), options)
    return take(fits, start - first * plan.block, size, series.decay.ndim)
