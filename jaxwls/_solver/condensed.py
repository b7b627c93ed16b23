"""Summarise problems at the speed of the fast pass, and solve from summaries."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from .. import _kernels
from .._algebra import matmul, only
from .._problem import INVALID_INPUT, Problem, Solution
from . import primal
from .flagged import redo
from .refinement import refine
from .square import invert
from .summary import Summary, even_rows


def summarise(problem: Problem) -> Summary:
    """A problem that the fast pass vouches for is summarised by its factor; the others by QR."""
    problem = problem.replace(ridge=None)

    def from_factor(solution: Solution) -> Summary:
        R = only(solution.kept, invert(solution.basis))
        rows = jnp.concatenate([R, matmul(R, solution.coef)], -1)
        # A trusted factor has no row that is only noise, so evened out it is its own witness.
        invalid = solution.status == INVALID_INPUT
        return Summary(rows, even_rows(R), solution.rss, solution.nobs, invalid)

    def slow() -> Summary:
        solution = refine(problem, first, True)
        rows = problem.from_sources()
        doubtful = primal.doubtful(rows, solution.status)
        return redo(rows, doubtful, from_factor(solution), lambda chunk, _: chunk.summary())

    first = _kernels.fast_pass(problem, True)
    if 0 in (problem.n, *problem.batch):
        return from_factor(first)
    return lax.cond(
        primal.unfinished(problem, first.status).any(), slow, lambda: from_factor(first)
    )


def as_problem(summary: Summary, like: Problem, **changes: Any) -> Problem:
    """The problem whose rows are a summary's. NaN marks one that held a bad value."""
    P = summary.witness.shape[-1]
    X, y = summary.rows[..., :P], only(~summary.invalid, summary.rows[..., P:], jnp.nan)
    plain = {"w": None, "groups": None, "num_groups": 1, "ones": False}
    return like.replace(X=X, y=y, witness=summary.witness, **(plain | changes))


def gathered(problem: Problem, axes: tuple[str, ...]) -> Summary:
    """Summarise rows that are spread over mesh `axes`: only the summaries are exchanged."""
    local = summarise(problem)

    def joined(rows: Array) -> Array:
        return lax.all_gather(rows, axes, axis=rows.ndim - 2, tiled=True)

    rss, nobs, invalid = lax.psum((local.rss, local.nobs, local.invalid.astype(jnp.int32)), axes)
    return Summary(joined(local.rows), joined(local.witness), rss, nobs, invalid > 0)
