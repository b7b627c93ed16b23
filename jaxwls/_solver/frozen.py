"""Do the numerical work once, outside differentiation, and hand its result to what follows."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from .._autodiff import accelerated
from .._float64 import in_float64
from .._pairs import from_bits, to_bits
from .._partition import Rule
from .._problem import Problem, Solution
from . import condensed, dual, primal
from .summary import Summary, condense

Axes = tuple[str, ...]  # the mesh axes over which the rows are spread
_TRAILING = {
    "X": 2,
    "y": 2,
    "w": 1,
    "ridge": 1,
    "groups": 1,
    "witness": 2,
    "rounding": 0,
    "sources": 1,
}


def _freeze(fun: Callable[[Problem, Axes], Any], problem: Problem, split_rows: bool) -> Any:
    problem = lax.stop_gradient(problem.replace(moments=None))
    tree = jax.tree.structure(problem)
    pack = (lambda result: result) if jax.enable_x64.value else to_bits

    def over_rows(axes: Axes) -> Callable[..., list]:
        return lambda *leaves: jax.tree.leaves(pack(fun(jax.tree.unflatten(tree, leaves), axes)))

    names = [path[0].name for path, _ in jax.tree.leaves_with_path(problem)]
    operands = tuple(
        (_TRAILING[name], name not in ("ridge", "rounding", "sources")) for name in names
    )
    rule = Rule(operands, int(problem.groups is not None), over_rows if split_rows else None)
    return in_float64(lambda p: pack(fun(p, ())), problem, broadcasts=True, partitioning=rule)


def _solve(problem: Problem, axes: Axes, full: bool, in_dual: bool) -> Solution:
    if in_dual:
        return dual.solve(problem.replace(hasty=False), full)
    if axes:
        whole = condensed.gathered(problem, axes)
        solution = primal.solve(condensed.as_problem(whole, problem), full)
        if full:
            solution = solution._replace(rss=solution.rss + whole.rss, nobs=whole.nobs)
    else:
        solution = primal.solve(problem, full)
    if problem.groups is not None:
        stray = ((problem.groups == problem.num_groups) & (problem.weights() != 0)).any(-1)
        solution = primal.spoiled(solution, lax.psum(stray, axes) > 0 if axes else stray)
    return solution


def with_solution(
    finish: Callable[..., Any], problem: Problem, *extras: Any, full: bool, basis: bool = False
) -> Any:
    """`finish(problem, solution, *extras)` in float64, differentiable through `derivative.py`.

    Unless `full`, the solution has only `coef` and `status` where nothing is differentiated.
    Unless `basis`, a wide problem is solved in its dual.
    """
    in_dual = dual.applies(problem) and not basis

    def run(full: bool, problem: Problem, extras: tuple) -> Any:
        frozen = _freeze(
            functools.partial(_solve, full=full, in_dual=in_dual), problem, not in_dual
        )
        return in_float64(lambda p, s, e: finish(p, from_bits(s), *e), problem, frozen, extras)

    if full:
        return run(True, problem, extras)
    return accelerated(functools.partial(run, False), functools.partial(run, True), problem, extras)


def with_summary(finish: Callable[..., Any], problem: Problem, *extras: Any) -> Any:
    """`finish(problem, summary, *extras)` in float64. The summary has no derivative."""

    def summarise(problem: Problem, axes: Axes) -> Summary:
        return condense(condensed.gathered(problem, axes)) if axes else condensed.summarise(problem)

    frozen = _freeze(summarise, problem, True)
    return in_float64(lambda p, s, e: finish(p, from_bits(s), *e), problem, frozen, extras)
