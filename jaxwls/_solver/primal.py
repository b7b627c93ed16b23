"""Solve in P × P."""

import math

import jax.numpy as jnp
from jax import Array

from .._core.layouts import Transposed, dense
from .._core.linalg import short_sum
from .._core.problem import Problem
from .._core.solution import Coefficients, Solution, Solved, coefficients_only, invalidated
from . import rank_revealing_qr
from .chunks import Chunk
from .iterative_refinement import refine_in_extra_precision
from .ladder import Request, climb


def solve(problem: Problem, request: Request) -> Solved:
    batch, of_design = problem.batch, problem.with_rows(y=problem.rows.X).batch
    axes = [axis for axis, size in enumerate(batch) if size > of_design[axis]]
    if not axes or 0 in batch or problem.rows.groups is not None:
        return _solve_stack(problem, request)
    return _solve_as_targets(problem, request, axes)


def solve_completely(
    problem: Problem, fast_path_only: bool, with_heavy_rows: bool = False
) -> Solution:
    solution = solve(problem, Request(True, fast_path_only, with_heavy_rows))
    assert isinstance(solution, Solution)
    return solution


def _solve_stack(problem: Problem, request: Request) -> Solved:
    def as_requested(solved: Solved) -> Solved:
        return solved if request.complete else coefficients_only(solved)

    def by_qr(chunk: Chunk) -> Solved:
        factor, own = chunk.r_factor(), chunk.without_rows()
        solution, is_rough = rank_revealing_qr.solve(factor, own)
        return as_requested(
            refine_in_extra_precision(chunk, solution, is_rough, own.ridge_if_any())
        )

    return climb(problem, request, as_requested, by_qr)


def _solve_as_targets(problem: Problem, request: Request, axes: list[int]) -> Solved:
    """Problems that differ only in y, along `axes`, become targets of one, and share its factor."""
    rows = problem.rows
    own_axes = rows.row_axis - len(axes)
    before_k = list(range(-len(axes) - 1, -1))
    y = jnp.moveaxis(dense(rows.y), axes, before_k)  # (own axes, n, axes, k)
    targets = y.shape[own_axes + 1 :]
    outer = [1 if axis in axes else size for axis, size in enumerate(rows.y.shape[:-2])]
    # With one target for each problem, this is the array as it lies.
    by_target = jnp.moveaxis(y, own_axes, -1).reshape(*outer, math.prod(targets), rows.n)
    solved = _solve_stack(
        problem.with_rows(y=Transposed(by_target), independent_targets=True), request
    )

    def unfold(array: Array) -> Array:
        array = jnp.squeeze(array, axes)
        return jnp.moveaxis(array.reshape(*array.shape[:-1], *targets), before_k, axes)

    solved = solved._replace(coef=unfold(solved.coef))
    if not isinstance(solved, Coefficients):
        solved = solved._replace(rss=unfold(solved.rss))
        if (heavy := solved.heavy) is not None:
            solved = solved._replace(heavy=heavy._replace(multipliers=unfold(heavy.multipliers)))
    return invalidated(solved, ~jnp.isfinite(short_sum(short_sum(abs(solved.coef)))))
