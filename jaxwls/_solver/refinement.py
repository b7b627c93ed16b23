"""The second pass over the rows, for the problems that the first judged ROUGH or SKEWED."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from .. import _kernels
from .._kernels import normal, portable
from .._problem import ROUGH, Moments, Problem, Solution
from .flagged import Chunk, redo


def refine(problem: Problem, first: Solution, full: bool) -> Solution:
    if _kernels.refines_in_fast_pass(problem):
        return first
    if _kernels.reads_rows_in_place(problem):  # then a pass over all problems needs no memory
        first = _kernels.first_pass(problem, True, full) if first.basis is None else first
        moments = functools.partial(_kernels.moments, problem)
        return normal.refine(first, problem.penalty(), moments)
    rows = problem.from_sources()
    return redo(rows, first.status >= ROUGH, first, _refine_chunk)


def _refine_chunk(chunk: Chunk, first: Solution) -> Solution:
    """Cholesky QR twice, which serves a ROUGH problem too, and is one branch less to compile."""

    def moments(coef: Array | None, basis: Array | None) -> Moments:
        def of_tile(tile: Problem, _: Array | None) -> Moments:
            return portable.moments(tile, coef, basis)

        return chunk.fold(of_tile, lambda sums, *tile: jax.tree.map(jnp.add, sums, of_tile(*tile)))

    ridge = chunk.pick(chunk.problem.penalty())
    if first.basis is not None:
        return normal.whiten(first, ridge, moments)
    basis, diagonal = normal.factor(moments(None, None).gram, ridge)
    found = normal.whiten(first._replace(basis=basis, kept=diagonal != 0), ridge, moments)
    return Solution(found.coef, found.status)
