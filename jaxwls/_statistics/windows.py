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
from .._autodiff import accelerated
from .._float64 import in_float64
from .._problem import Problem, wide
from .._solver import primal, summary
from .._solver.frozen import with_solution
from . import digest
from .digest import Digest
from .estimates import Estimates, estimate

LONGEST_SCAN = 64


class Plan(NamedTuple):
    block: int  # rows per block
    run: int | None  # whole blocks per window; None for all so far
    head: int  # rows before the run that the first window of a block reaches


def _plan(n: int, P: int, window: int | None) -> Plan:
    sizes = range(max(P, 8), 2 * max(P, 8) + 1)
    longest = min(window or n, n)
    if longest <= 2 * sizes[-1]:
        return Plan(min(longest, 8), 0, longest - 1)
    if longest == n:
        return Plan(sizes[-1], None, 0)
    plans = [Plan(m, longest // m - 1, longest % m + m - 1) for m in sizes]
    return min(plans, key=lambda plan: plan.head + plan.block + 4 * sizes[0] ** 2 / plan.block)


class Span(NamedTuple):
    """A digest and the time that it covers. Spans are stacked on their first axis."""

    digest: Digest
    log_decay: Array  # by which its length fades what came before it


def _join(older: Span, newer: Span) -> Span:
    merged = digest.merge(digest.fade(older.digest, newer.log_decay), newer.digest)
    return Span(merged, older.log_decay + newer.log_decay)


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


def _runs(blocks: Span, run: int | None) -> Span:
    """For each block, the `run` blocks before it: a suffix of one stretch, a prefix of the next."""
    count = len(blocks.log_decay)
    if run is None:
        return _padded(_running(blocks, _join), 1, count)
    stretches = -(-count // run)
    earlier, later = (_columns(_padded(blocks, gap, stretches * run), run) for gap in (run, 0))
    suffixes = _running(_each(lambda a: a[::-1], earlier), lambda newer, older: _join(older, newer))
    prefixes = _padded(_running(later, _join), 1, run)
    return _padded(_flat(_join(_each(lambda a: a[::-1], suffixes), prefixes)), 0, count)


def _rows_by_block(problem: Problem, plan: Plan, offsets: np.ndarray) -> Problem:
    """The rows at `offsets` from the start of each block, with the blocks on a new first axis."""
    axis, blocks = problem.X.ndim - 2, -(-problem.n // plan.block)
    times = jnp.arange(blocks)[:, None] * plan.block + offsets
    data = problem.design(), wide(problem.y), problem.weights()
    X, y, w = (jnp.moveaxis(jnp.take(a, times, axis, mode="clip"), axis, 0) for a in data)
    exists = ((times >= 0) & (times < problem.n)).reshape(blocks, *(1,) * axis, len(offsets))
    return problem.replace(X=X, y=y, w=jnp.where(exists, w, 0), ridge=None, ones=False)


def _digest_runs(problem: Problem, plan: Plan, log_decay: Array) -> Digest:
    blocks = _rows_by_block(problem, plan, np.arange(plan.block))
    blocks = blocks.replace(
        w=blocks.weights() * jnp.exp(log_decay[..., None] * np.arange(plan.block)[::-1])
    )
    factors = summary.condense(summary.of_rows(lax.stop_gradient(blocks)))
    spans = Span(
        digest.of_problem(blocks, factors), jnp.broadcast_to(log_decay * plan.block, blocks.batch)
    )
    return _runs(spans, plan.run).digest


def _by_blocks(
    problem: Problem, decay: Array, window: int | None, cov: str | None, multi_target: bool
) -> Estimates:
    n, rank = problem.n, problem.X.ndim - 2
    if n == 0:  # fit one row, and keep none of it
        X, y = (jnp.zeros((*a.shape[:-2], 1, a.shape[-1])) for a in (problem.X, problem.y))
        problem = problem.replace(X=X, y=y, w=jnp.zeros((*problem.batch, 1)))
    plan = _plan(problem.n, problem.P, window)
    possible = (decay > 0) & (decay <= 1)
    log_decay = jnp.log(jnp.where(possible, wide(decay), 1))
    head = np.arange(-plan.head, 0) - (plan.run or 0) * plan.block
    offsets = np.concatenate([head, np.arange(plan.block)])
    age = np.arange(plan.block)[:, None] - offsets
    inside = (age >= 0) & (age < (window or problem.n))

    # The batch is now (block, ..., place in the block).
    raw = _rows_by_block(problem, plan, offsets)
    raw = jax.tree.map(lambda a: jnp.expand_dims(a, rank + 1), raw)
    fading = jnp.where(possible, jnp.exp(log_decay * age * inside), jnp.nan)
    raw = raw.replace(w=jnp.where(inside, raw.weights() * fading, 0))
    totals, leftover = _kernels.totals(raw), jnp.zeros(())
    windows = raw.replace(ridge=jax.tree.map(lambda a: a[None, ..., None, :], problem.ridge))

    if plan.run != 0:
        runs = jax.tree.map(
            lambda a: jnp.expand_dims(a, rank + 1), _digest_runs(problem, plan, log_decay)
        )
        log_fading = log_decay * np.arange(1, plan.block + 1)
        fading = jnp.exp(log_fading)[:, None]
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
        return estimate(windows, solution, cov, multi_target, behind)

    def by_time(a: Array) -> Array:
        a = jnp.moveaxis(a, 0, rank)
        a = a.reshape(*a.shape[:rank], a.shape[rank] * plan.block, *a.shape[rank + 2 :])
        return lax.slice_in_dim(a, 0, n, axis=rank)

    fits = with_solution(finish, windows, (totals, leftover), full=True, basis=True)
    return jax.tree.map(by_time, fits)


def _quickly(
    problem: Problem, decay: Array, window: int | None, cov: str | None, multi_target: bool
) -> Estimates:
    """By a kernel, if there is one and it settles all but the first, short windows."""
    general = functools.partial(_by_blocks, window=window, cov=cov, multi_target=multi_target)
    fast_pass, axis, early = _kernels.windows(problem), problem.X.ndim - 2, 2 * problem.P + 4
    if fast_pass is None or problem.n <= 4 * early:
        return general(problem, decay)

    solution, totals = fast_pass(problem, jnp.log(wide(decay)), window)
    by_time = jax.tree.map(lambda a: jnp.expand_dims(a, axis), problem)
    fits = estimate(by_time, solution, cov, multi_target, (totals, jnp.zeros(())))
    rows = {name: getattr(problem, name) for name in "Xyw"}
    rows = jax.tree.map(lambda a: lax.slice_in_dim(a, 0, early, axis=axis), rows)
    first = general(problem.replace(**rows), decay)
    fits = jax.tree.map(lambda a, b: lax.dynamic_update_slice_in_dim(a, b, 0, axis), fits, first)
    doubts = primal.doubtful(by_time, fits.status).any() | ~((decay > 0) & (decay <= 1))

    def again(state: tuple) -> tuple[Array, Estimates]:
        # The barrier keeps XLA from moving this work out of the loop.
        *args, doubts = lax.optimization_barrier((problem, decay, state[0]))
        return ~doubts, general(*args)

    # A loop of at most one turn. Unlike `cond`, it copies nothing, and `vmap` can skip it.
    return lax.while_loop(lambda state: state[0], again, (doubts, fits))[1]


def fit_windows(problem: Problem, decay: Array, **options: Any) -> Estimates:
    """`decay` is a scalar. The result has time as its last batch axis."""
    # The two ways give different square roots of the covariance, so a slope must come with its own.
    quickly, by_blocks = (
        functools.partial(in_float64, functools.partial(way, **options))
        for way in (_quickly, _by_blocks)
    )
    return accelerated(quickly, by_blocks, problem, decay)
