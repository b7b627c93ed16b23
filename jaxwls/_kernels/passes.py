"""Every hot pass. Its reference states what it computes, and `interface.py` who computes it."""

import functools
from collections.abc import Callable

import jax
from jax import Array

from .._core import tiling
from .._core.masking import masked
from .._core.rows import Rows
from .._core.solution import Coefficients, Solution, coefficients_only
from .._jax.float64 import in_float64
from .._jax.records import PyTree, Tree
from .interface import Pass
from .portable import cholesky, householder, score, semidefinite, sorting, sums, windows
from .results import Fixed, Terms
from .tolerances import Tolerances


def _even_under_vmap(in_tiles: Callable[..., Tree]) -> Callable[..., Tree]:
    """Tiles must see the whole batch. The solver does anyway, but statistics are mapped."""

    def run(reference: Callable[..., Tree], *args: PyTree) -> Tree:
        return in_float64(functools.partial(in_tiles, reference), *args, broadcasts=True)

    return run


def _unless_given_by_row(
    reference: Callable[..., Tree], rows: Rows, at: Fixed, given: Terms
) -> Tree:
    if given.fitted is None and given.squared_lengths is None:
        return tiling.assemble_rows(reference, rows, at, given)
    return reference(rows, at, given)


moments = Pass(sums.moments, in_tiles=tiling.sum_rows)
totals = Pass(sums.totals, differentiable=True)
sandwich_meat = Pass(
    sums.sandwich_meat, in_tiles=_even_under_vmap(tiling.sum_rows), differentiable=True
)
projections = Pass(sums.projections, in_tiles=_even_under_vmap(tiling.assemble_rows))
times = Pass(sums.times, in_tiles=_even_under_vmap(tiling.assemble_rows), differentiable=True)
transpose_times = Pass(
    sums.transpose_times, in_tiles=_even_under_vmap(tiling.sum_rows), differentiable=True
)
row_cotangents = Pass(score.row_cotangents, in_tiles=_unless_given_by_row, differentiable=True)
inverse_factor = cholesky.inverse_factor  # other references use it
pivoted_qr = Pass(householder.pivoted_qr)
sort_ids = Pass(sorting.sort_ids)
queue = Pass(sorting.queue)
solve_windows = Pass(windows.solve_windows)
running_cotangents = Pass(windows.running_cotangents, differentiable=True)


def _cholesky_solve(
    rows: Rows, ridge: Array | None, *, tolerances: Tolerances, complete: bool
) -> Solution | Coefficients:
    """Solve the normal equations, and judge the result. `ridge` is the diagonal of Λ."""
    solution = cholesky.solve(rows, moments(rows, None, None), ridge, tolerances)
    return solution if complete else coefficients_only(solution)


def _refined_solve(
    rows: Rows,
    ridge: Array | None,
    rank_tolerance: Array | None,
    *,
    tolerances: Tolerances,
    complete: bool,
) -> Solution | Coefficients:
    """`cholesky_solve` and a second pass; then, given a tolerance, the singular problems."""
    first = cholesky.solve(rows, moments(rows, None, None), ridge, tolerances)
    solution = cholesky.refine(first, ridge, functools.partial(moments, rows))
    if rank_tolerance is not None:
        row_sums = semidefinite.RowSums(
            n=rows.n,
            moments=lambda coef: moments(rows, coef, None),
            violations=lambda null: semidefinite.violations(rows, null, rank_tolerance),
        )
        singular = semidefinite.solve(rows, row_sums, rank_tolerance, tolerances)
        wanted = semidefinite.may_apply(solution.verdict, ridge)
        solution = jax.tree.map(functools.partial(masked, wanted), singular, solution)
    return solution if complete else coefficients_only(solution)


cholesky_solve = Pass(_cholesky_solve)
refined_solve = Pass(_refined_solve)
