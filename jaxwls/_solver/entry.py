"""The way into the solver: do the numerical work once, outside differentiation, in float64.

The solution then goes to a function of the caller's, where `derivatives.py` gives it tangents.
"""

import functools
from collections.abc import Callable
from typing import TypeAlias

import jax
from jax import lax

from .._core.axes import axes_of_leaves
from .._core.problem import Problem
from .._core.solution import Solved, invalidated
from .._jax.autodiff import Result, accelerated
from .._jax.bits import from_bits, to_bits
from .._jax.float64 import in_float64
from .._jax.partitioning import Rule
from .._jax.records import PyTree
from . import dual, factorisation, primal, tsqr
from .ladder import Request

MeshAxes: TypeAlias = tuple[str, ...]  # over which the rows are spread


def with_solution(
    finish: Callable[..., Result],
    problem: Problem,
    *extras: PyTree,
    complete: bool = True,
    allow_dual: bool = False,
    fast_path_only: bool = False,
) -> Result:
    """`finish(problem, solved, *extras)`, in float64.

    Unless it must be `complete`, `solved` is only `Coefficients` where nothing is differentiated.
    With `allow_dual`, a wide problem gets a `DualSolution`.
    """
    in_dual = allow_dual and dual.applies(problem)

    def run(problem: Problem, extras: tuple, complete: bool = True) -> Result:
        request = Request(complete, fast_path_only)
        solve = functools.partial(_solve, request=request, in_dual=in_dual)
        return _then(finish, solve, problem, extras, may_split_rows=not in_dual)

    if complete:
        return run(problem, extras)
    return accelerated(functools.partial(run, complete=False), run, problem, extras)


def with_r_factor(finish: Callable[..., Result], problem: Problem, *extras: PyTree) -> Result:
    """`finish(problem, its RFactor, *extras)`, in float64. The factor has no derivative."""

    def factorise(problem: Problem, axes: MeshAxes) -> tsqr.RFactor:
        if axes:
            return tsqr.merge(factorisation.gathered(problem, axes))
        return factorisation.r_factor(problem)

    return _then(finish, factorise, problem, extras, may_split_rows=True)


def _solve(problem: Problem, axes: MeshAxes, request: Request, in_dual: bool) -> Solved:
    if in_dual:
        return dual.solve(problem, request.complete)
    if axes:
        solved = factorisation.solve_gathered(problem, axes, request)
    else:
        solved = primal.solve(problem, request)
    if problem.rows.groups is not None:
        is_stray = problem.rows.are_stray().any(-1)
        solved = invalidated(solved, lax.psum(is_stray, axes) > 0 if axes else is_stray)
    return solved


def _then(
    finish: Callable[..., Result],
    work: Callable[[Problem, MeshAxes], PyTree],
    problem: Problem,
    extras: tuple,
    may_split_rows: bool,
) -> Result:
    """`finish(problem, work(problem), *extras)`, where `work` is held fixed.

    `work` sees the whole batch under `vmap`, and each device's own shard under sharding.
    """
    fixed = lax.stop_gradient(problem)
    if fixed.condensed is not None:
        fixed = fixed.replace(condensed=fixed.condensed.replace(moment_tangent=None))
        may_split_rows = False
    structure, has_x64 = jax.tree.structure(fixed), jax.enable_x64.value

    def packed(problem: Problem, axes: MeshAxes = ()) -> PyTree:
        return work(problem, axes) if has_x64 else to_bits(work(problem, axes))

    def over_rows(axes: MeshAxes) -> Callable[..., list]:
        return lambda *leaves: jax.tree.leaves(packed(jax.tree.unflatten(structure, leaves), axes))

    def unpacked(problem: Problem, found: PyTree, extras: tuple) -> Result:
        return finish(problem, from_bits(found), *extras)

    rule = Rule(
        operands=axes_of_leaves(fixed),
        trailing_batch=int(problem.rows.groups is not None),
        over_rows=over_rows if may_split_rows else None,
    )
    found = in_float64(packed, fixed, broadcasts=True, partition_rule=rule)
    return in_float64(unpacked, problem, found, extras)
