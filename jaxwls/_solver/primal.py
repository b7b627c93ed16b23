"""Solve in P × P: the fast pass for every problem, the careful solver for those it flags."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from .. import _kernels
from .._algebra import only, short_sum
from .._problem import INVALID_INPUT, OK, RANK_DEFICIENT, UNSETTLED, Problem, Solution
from . import careful
from .flagged import Chunk, redo
from .polish import polish
from .refinement import refine


def trimmed(solution: Solution, full: bool) -> Solution:
    return solution if full else Solution(solution.coef, solution.status)


def spoiled(solution: Solution, invalid: Array) -> Solution:
    """Mark more problems as invalid. Their basis may be shared, so it stays."""
    coef, rss = jax.tree.map(lambda a: only(~invalid, a), (solution.coef, solution.rss))
    status = jnp.where(invalid, INVALID_INPUT, solution.status)
    return solution._replace(coef=coef, status=status, rss=rss)


def _may_underflow(problem: Problem) -> bool:
    return any(a is not None and a.dtype == jnp.float64 for a in (problem.X, problem.w))


def _has_tiny_values(problem: Problem) -> Array:
    """Whether a sum of squares could be zero though its column is not."""
    X, w = abs(problem.design()), problem.weights()
    return ((X > 0) & (X < 1e-80)).any((-2, -1)) | ((w > 0) & (w < 1e-140)).any(-1)


def doubtful(problem: Problem, status: Array) -> Array:
    """The problems that the fast pass, refined, cannot vouch for."""
    flagged = status == UNSETTLED
    if _may_underflow(problem):
        flagged |= (status == RANK_DEFICIENT) & _has_tiny_values(problem)
    return flagged


def unfinished(problem: Problem, status: Array) -> Array:
    """The problems that may need more than the fast pass."""
    more = status >= UNSETTLED
    return more | (status == RANK_DEFICIENT) if _may_underflow(problem) else more


def _empty_status(first: Solution) -> Array:
    settled = jnp.where(first.status == UNSETTLED, INVALID_INPUT, first.status)
    return jnp.where(settled > UNSETTLED, OK, settled)


def _solve_stack(problem: Problem, full: bool) -> Solution:
    def finish(chunk: Chunk, _: Solution) -> Solution:
        ridge = None if problem.ridge is None else chunk.pick(problem.penalty())
        tolerance, summary = chunk.pick(problem.rank_tolerance()), chunk.summary()
        solution = careful.solve(summary, ridge, tolerance, problem.intercept)
        return trimmed(polish(chunk, solution, summary.rows, ridge), full)

    def slow() -> Solution:
        solution = trimmed(refine(problem, first, full), full)
        rows = problem.from_sources()
        return redo(rows, doubtful(rows, solution.status), solution, finish)

    first = _kernels.fast_pass(problem, full)
    if 0 in (problem.n, problem.P, *problem.batch):  # nothing to solve, so a flag is a bad value
        return trimmed(first._replace(status=_empty_status(first)), full)
    more = unfinished(problem, first.status)
    if problem.hasty:
        return trimmed(first._replace(status=jnp.where(more, UNSETTLED, first.status)), full)
    return lax.cond(more.any(), slow, lambda: trimmed(first, full))


def solve(problem: Problem, full: bool) -> Solution:
    """Problems that differ only in y become targets of one problem, and share its factor."""
    batch, design = problem.batch, problem.replace(y=problem.X).batch
    axes = [i for i, size in enumerate(batch) if size > design[i]]
    if not axes or 0 in batch or problem.groups is not None:
        return _solve_stack(problem, full)

    rank, last = len(batch), list(range(-len(axes) - 1, -1))
    y = jnp.moveaxis(problem.y, axes, last)
    outer = [1 if i in axes else size for i, size in enumerate(problem.y.shape[:rank])]
    targets = y.shape[rank - len(axes) + 1 :]
    y = jnp.moveaxis(y, rank - len(axes), -1).reshape(*outer, math.prod(targets), problem.n)
    solution = _solve_stack(problem.transposing("y", y).replace(separate=True), full)

    def unfold(array: Array) -> Array:
        array = jnp.squeeze(array, axes)
        return jnp.moveaxis(array.reshape(*array.shape[:-1], *targets), last, axes)

    coef, rss = jax.tree.map(unfold, (solution.coef, solution.rss))
    invalid = ~jnp.isfinite(short_sum(short_sum(abs(coef))))
    return spoiled(solution._replace(coef=coef, rss=rss), invalid)
