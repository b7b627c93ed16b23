"""The one ladder of methods. Each problem climbs only as far as its verdict says it must.

1. Cholesky, for every problem.
2. Iterative refinement, in a second pass over the rows.
3. Cholesky QR twice, in place of that.
4. Pivoted Cholesky, for a problem that is plainly singular.
5. Householder QR with complete pivoting.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._core import verdicts
from .._core.batches import broadcast_batch
from .._core.problem import Problem
from .._core.rows import Rows
from .._core.solution import Coefficients, Solution
from .._jax import backends
from .._jax.records import PyTree, Tree
from .._kernels import passes
from .._kernels.portable import cholesky, semidefinite
from .._kernels.tolerances import tolerances
from . import heavy_rows
from .chunk_rungs import refine_chunk, solve_singular_chunk
from .chunks import Chunk, redo

# A term w·x² of a moment is lost below 1e-308. With w and x above these two, none is.
TINY_VALUE, TINY_WEIGHT = 1e-80, 1e-140


class Request(NamedTuple):
    complete: bool  # a whole `Solution`, and not only `Coefficients`
    fast_path_only: bool = False  # stop after the first rung, and so compile no other
    with_heavy_rows: bool = False  # `Solution.heavy` too
    # Rows that are this many times as heavy as the rest need QR. A second pass subtracts the
    # square of the first one's error from the rss, and beyond the default that could show.
    ratio_for_qr: float = 1e12
    is_final: bool = True  # no more rows will come, so a direction may be given up


def climb(
    problem: Problem,
    request: Request,
    from_cholesky: Callable[..., Tree],
    by_qr: Callable[[Chunk], Tree],
) -> Tree:
    """Results for all problems: `from_cholesky(solved)` where that is good enough, else `by_qr`."""
    first, middle_rungs = _first_rung(problem, request)
    if 0 in (problem.rows.n, problem.rows.P, *problem.batch):
        return from_cholesky(first._replace(verdict=_of_empty(first.verdict)))

    # Zeros in a moment may be underflow, which only a look at the rows can tell.
    is_unfinished = ~verdicts.is_solved(first.verdict) & (first.verdict != verdicts.INVALID)
    if _may_underflow(problem.rows):
        is_deficient = first.verdict == verdicts.RANK_DEFICIENT
        if request.fast_path_only and backends.branches_are_free():  # no later look will come
            look = functools.partial(may_be_underflow, problem.rows)
            is_deficient = lax.cond(is_deficient.any(), look, lambda same: same, is_deficient)
        is_unfinished |= is_deficient
    if backends.branches_are_free():  # elsewhere, such rows make the first pass ask for a second
        is_unfinished |= _have_heavy_rows(problem, first, _least_ratio(problem, request))

    def without_heavy_rows(solved: Solution | Coefficients) -> Tree:
        result: PyTree = from_cholesky(solved)
        return (
            result._replace(heavy=heavy_rows.none(problem)) if request.with_heavy_rows else result
        )

    if request.fast_path_only:
        verdict = jnp.where(is_unfinished, verdicts.NEEDS_QR, first.verdict)
        return without_heavy_rows(first._replace(verdict=verdict))

    def higher_rungs() -> Tree:
        second = middle_rungs()
        needs_qr = second.verdict == verdicts.NEEDS_QR
        needs_qr |= may_be_underflow(problem.rows, second.verdict == verdicts.RANK_DEFICIENT)
        needs_qr |= _have_heavy_rows(problem, second, request.ratio_for_qr)
        result: PyTree = redo(
            problem, needs_qr, from_cholesky(second), lambda chunk, _: by_qr(chunk)
        )
        if request.with_heavy_rows:
            result = heavy_rows.attach(problem, result)
        return result

    return lax.cond(is_unfinished.any(), higher_rungs, lambda: without_heavy_rows(first))


def _least_ratio(problem: Problem, request: Request) -> float:
    """Of weights from which on the first rung is not enough."""
    return heavy_rows.least_ratio(problem) if request.with_heavy_rows else request.ratio_for_qr


def _have_heavy_rows(problem: Problem, solved: Solution | Coefficients, ratio: float) -> Array:
    if isinstance(solved, Coefficients) or not heavy_rows.are_possible(problem):
        return jnp.zeros((), bool)
    return heavy_rows.present(problem, solved, ratio)


def _first_rung(
    problem: Problem, request: Request
) -> tuple[Solution | Coefficients, Callable[[], Solution | Coefficients]]:
    """The first pass, and a function that climbs the rungs from there to below QR."""
    rows, ridge, batch = problem.rows, problem.ridge_if_any(), problem.batch
    limits = tolerances(
        rows, is_single=problem.is_single, complete=request.complete, merged=problem.is_merged
    )
    # The rows of a factor cannot vouch for the rank of those that they stand for.
    finds_rank = request.is_final and not problem.is_merged
    arrays = rows, ridge, problem.rank_tolerance if finds_rank else None
    if passes.refined_solve.has_kernel(*arrays, tolerances=limits, complete=request.complete):
        fused = passes.refined_solve(*arrays, tolerances=limits, complete=request.complete)
        fused = broadcast_batch(fused, batch)
        return fused, lambda: fused

    def solve(complete: bool) -> Solution | Coefficients:
        found = passes.cholesky_solve(rows, ridge, tolerances=limits, complete=complete)
        return broadcast_batch(found, batch)

    # In float64 a second pass is routine, so the factor is kept for it.
    first = solve(complete=request.complete or not problem.is_single)

    def refine() -> Solution | Coefficients:
        if not passes.moments.has_kernel(rows, None, None):  # plain JAX would copy all rows
            return redo(problem, verdicts.needs_second_pass(first.verdict), first, refine_chunk)
        factored = first if isinstance(first, Solution) else solve(complete=True)
        assert isinstance(factored, Solution)
        return cholesky.refine(factored, ridge, functools.partial(passes.moments, rows))

    def middle_rungs() -> Solution | Coefficients:
        if not finds_rank:
            return refine()
        wanted = semidefinite.may_apply(first.verdict, ridge)
        return redo(problem, wanted, refine(), functools.partial(solve_singular_chunk, limits))

    return first, middle_rungs


def _of_empty(verdict: Array) -> Array:
    """With no rows or no columns there is nothing to solve, so only a bad value needs QR."""
    verdict = jnp.where(verdict == verdicts.NEEDS_QR, verdicts.INVALID, verdict)
    return jnp.where(verdicts.needs_second_pass(verdict), verdicts.FULL_RANK, verdict)


def _may_underflow(rows: Rows) -> bool:
    return any(a is not None and a.dtype == jnp.float64 for a in (rows.X, rows.w))


def may_be_underflow(rows: Rows, is_deficient: Array) -> Array:
    """Whether a sum of squares that was zero could belong to a column that is not."""
    if not _may_underflow(rows):
        return jnp.zeros_like(is_deficient)
    X, w = abs(rows.design()), rows.weights()
    is_tiny = ((X > 0) & (X < TINY_VALUE)).any((-2, -1)) | ((w > 0) & (w < TINY_WEIGHT)).any(-1)
    return is_deficient & is_tiny
