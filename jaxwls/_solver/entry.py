"""The way into the solver: do the numerical work once, outside differentiation, in float64.

The solution then goes to a function of the caller's, where `derivatives.py` gives it tangents.
"""

import functools
from collections.abc import Callable

import jax
from jax import Array, lax

from .._core.axes import axes_of_leaves
from .._core.problem import Problem
from .._core.solution import Coefficients, Complete, Solution, Solved, invalidated
from .._jax import backends
from .._jax.autodiff import Result, accelerated
from .._jax.bits import from_bits, to_bits
from .._jax.float64 import in_float64
from .._jax.partitioning import Rule
from .._jax.records import PyTree
from . import dual, factorisation, heavy_rows, primal, tsqr
from .heavy_rows import MeshAxes
from .ladder import Request


def with_solution(
    finish: Callable[..., Result],
    problem: Problem,
    *extras: PyTree,
    complete: bool = True,
    uses_residuals: bool = False,
    allow_dual: bool = False,
    fast_path_only: bool = False,
) -> Result:
    """`finish(problem, solved, *extras)`, in float64.

    Unless it must be `complete`, `solved` is only `Coefficients` where nothing is differentiated.
    It has its heavy rows where something is, or if `finish` `uses_residuals` or leverages.
    With `allow_dual`, a wide problem gets a `DualSolution`.
    """
    in_dual = allow_dual and dual.applies(problem)

    def run(problem: Problem, extras: tuple, complete: bool, with_heavy_rows: bool) -> Result:
        with_heavy_rows &= heavy_rows.are_possible(problem)
        stores = in_dual or fast_path_only or not _is_sure_to_run_on_one_cpu(problem)
        request = Request(complete, fast_path_only, with_heavy_rows and stores)
        solve = functools.partial(_solve, request=request, in_dual=in_dual)
        found = _held_fixed(solve, problem, may_split_rows=not in_dual)
        if with_heavy_rows and not fast_path_only:
            return _finished(functools.partial(_branch, finish), problem, found, extras)
        if fast_path_only:  # it has left problems with heavy rows unsolved
            return _finished(functools.partial(_without_heavy_rows, finish), problem, found, extras)
        return _finished(finish, problem, found, extras)

    in_full = functools.partial(run, complete=True, with_heavy_rows=True)
    if uses_residuals:
        return in_full(problem, extras)
    quickly = functools.partial(run, complete=complete, with_heavy_rows=False)
    return accelerated(quickly, in_full, problem, extras)


def _is_sure_to_run_on_one_cpu(problem: Problem) -> bool:
    """There, a branch can find the heavy rows when they are needed. Either way is right anywhere.

    Elsewhere a branch waits for the host or for other devices, so the solver's own stores them.
    """
    is_sharded = any(jax.typeof(a).sharding.mesh.size > 1 for a in jax.tree.leaves(problem))
    may_be_for_gpu = backends.for_platform("cuda") == "cuda"
    is_on_cpu = backends.for_default_device() == "cpu" and not may_be_for_gpu
    return is_on_cpu and not (is_sharded or backends.partitioned.value)


def _have_heavy_rows(problem: Problem, solution: Complete) -> Array:
    if solution.heavy is not None:
        return solution.heavy.places[..., 0] != heavy_rows.NO_ROW
    assert isinstance(solution, Solution)
    return heavy_rows.present(problem, solution, heavy_rows.least_ratio(problem))


def _without_heavy_rows(
    finish: Callable[..., Result], problem: Problem, solved: Solved, *extras: PyTree
) -> Result:
    plain = solved if isinstance(solved, Coefficients) else solved._replace(heavy=None)
    return finish(problem, plain, *extras)


def _branch(
    finish: Callable[..., Result], problem: Problem, solution: Complete, *extras: PyTree
) -> Result:
    """`finish`, with heavy rows only if some problem has any, also under `vmap`."""
    if solution.heavy is not None and not backends.branches_are_free():
        return finish(problem, solution, *extras)

    def look(problem: Problem, solution: Complete) -> tuple[Array, Array]:
        wanted = _have_heavy_rows(problem, solution)
        return wanted, wanted.any(keepdims=True)

    def with_heavy_rows(
        problem: Problem, solution: Complete, wanted: Array, *extras: PyTree
    ) -> Result:
        if solution.heavy is None:
            fixed = lax.stop_gradient((problem, solution))
            heavy = in_float64(heavy_rows.find, *fixed, wanted, broadcasts=True)
            solution = solution._replace(heavy=heavy)
        return finish(problem, solution, *extras)

    wanted, is_any = in_float64(look, *lax.stop_gradient((problem, solution)), broadcasts=True)
    # As regions, the branches keep nothing for a backward pass, which the other would have to fill.
    return lax.cond(
        is_any.reshape(()),
        lambda: in_float64(with_heavy_rows, problem, solution, wanted, *extras),
        lambda: in_float64(
            functools.partial(_without_heavy_rows, finish), problem, solution, *extras
        ),
    )


def with_r_factor(finish: Callable[..., Result], problem: Problem, *extras: PyTree) -> Result:
    """`finish(problem, its RFactor, *extras)`, in float64. The factor has no derivative."""

    def factorise(problem: Problem, axes: MeshAxes) -> tsqr.RFactor:
        if axes:
            return tsqr.merge(factorisation.gathered(problem, axes))
        return factorisation.r_factor(problem)

    return _finished(finish, problem, _held_fixed(factorise, problem, True), extras)


def _solve(problem: Problem, axes: MeshAxes, request: Request, in_dual: bool) -> Solved:
    if in_dual:
        return dual.solve(problem, request)
    if axes:
        solved = factorisation.solve_gathered(problem, axes, request)
    else:
        solved = primal.solve(problem, request)
    if problem.rows.groups is not None:
        is_stray = problem.rows.are_stray().any(-1)
        solved = invalidated(solved, lax.psum(is_stray, axes) > 0 if axes else is_stray)
    return solved


def _held_fixed(
    work: Callable[[Problem, MeshAxes], PyTree], problem: Problem, may_split_rows: bool
) -> PyTree:
    """`work(problem)` without tangents, and as bits if x64 is off.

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

    rule = Rule(
        operands=axes_of_leaves(fixed),
        trailing_batch=int(problem.rows.groups is not None),
        over_rows=over_rows if may_split_rows else None,
    )
    return in_float64(packed, fixed, broadcasts=True, partition_rule=rule)


def _finished(
    finish: Callable[..., Result], problem: Problem, found: PyTree, extras: tuple
) -> Result:
    def unpacked(problem: Problem, found: PyTree, extras: tuple) -> Result:
        return finish(problem, from_bits(found), *extras)

    return in_float64(unpacked, problem, found, extras)
