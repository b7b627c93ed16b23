"""The hot passes, each sent to the back end that is being traced for.

`portable.py` and `normal.py` define them in plain JAX. `cpu` and `cuda` replace some of them, and
are imported only when a program needs them.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .. import _backend
from .._autodiff import accelerated
from .._float64 import in_float64
from .._problem import Moments, Problem, Solution, Totals, Triangle
from .._tiling import map_rows, summed_in_tiles
from . import cuda, normal, portable

FUSED_COLUMNS, FUSED_TARGETS = 160, 64  # beyond these, a bundle of problems outgrows the cache


def _cpu(*arrays: Array | None) -> Any:
    """The CPU kernels if they apply. They take an empty array for one that was left out."""
    if _backend.target.value != "cpu" or any(a is not None and a.size == 0 for a in arrays):
        return None
    from . import cpu

    return cpu


def _cpu_for(problem: Problem) -> Any:
    return _cpu(problem.X, problem.y, problem.w, problem.ridge) if problem.num_groups else None


def sort_by_group(groups: Array, count: int) -> list[Array]:
    return (_cpu(groups) or portable).sort_by_group(groups, count)


def flagged_first(flagged: Array) -> tuple[Array, Array]:
    """The places of a flat mask's true entries, padded to its length, and their number."""
    if cpu := _cpu(flagged):
        places, ends = cpu.sort_by_group((~flagged).astype(jnp.int32), 2)
        return places, ends[0]
    return portable.flagged_first(flagged)


def sorted_rows(problem: Problem) -> tuple[Array, Array] | None:
    """Row numbers sorted by group, and the (begin, end) of each group among them."""
    if problem.groups is None:
        return None
    order, ends = sort_by_group(problem.groups, problem.num_groups + 1)
    ends = ends[..., 0, :-1]
    begins = jnp.concatenate([jnp.zeros_like(ends[..., :1]), ends[..., :-1]], -1)
    return order, jnp.stack([begins, ends], -1)


def moments(problem: Problem, coef: Array | None = None, basis: Array | None = None) -> Moments:
    if cpu := _cpu_for(problem):
        return cpu.moments(problem, sorted_rows(problem), coef, basis)
    return portable.moments(problem, coef, basis)


def reads_rows_in_place(problem: Problem) -> bool:
    """Whether `moments` is a kernel, which needs no copy of the rows."""
    return _cpu_for(problem) is not None


def refines_in_fast_pass(problem: Problem) -> bool:
    """Whether `fast_pass` is the fused CPU kernel, which leaves nothing ROUGH or SKEWED."""
    if not (cpu := _cpu_for(problem)) or problem.P > FUSED_COLUMNS or problem.k > FUSED_TARGETS:
        return False
    if problem.separate:
        return False
    return cpu.split_count(math.prod(problem.batch), problem.n * (problem.P + problem.k)) < 4


def first_pass(problem: Problem, basis: bool, full: bool) -> Solution:
    if _backend.target.value == "cuda" and cuda.applies(problem):
        return cuda.first_pass(problem, basis, full)
    return normal.first_pass(problem, moments(problem), full)


def fast_pass(problem: Problem, full: bool) -> Solution:
    """Solve by the normal equations. The status tells what is left to refinement and beyond."""
    if refines_in_fast_pass(problem):
        return _cpu_for(problem).fast_pass(problem, sorted_rows(problem), full)
    return first_pass(problem, full or not problem.single, full)


def windows(problem: Problem) -> Any:
    """The fast pass over all windows of a series, or None if there is none."""
    cpu = _cpu_for(problem)
    return cpu.windows if cpu and 0 < problem.P <= 32 and problem.k <= 16 else None


def triangularise(A: Array, P: int, invert: bool = False) -> Triangle:
    return (_cpu(A, A[..., :P]) or portable).triangularise(A, P, invert)


def pull_back(
    reference: Callable[..., tuple], wanted: list[bool], problem: Problem, *states: Array
) -> tuple:
    """The backward pass over the rows."""
    kernels = cuda if _backend.target.value == "cuda" else _cpu_for(problem)

    def quickly(problem: Problem, *states: Array) -> tuple:
        if kernels and kernels.can_pull_back(problem, states[1].shape[:-2], wanted):
            return kernels.pull_back(problem, states, wanted)
        per_row = problem.k * (1 if problem.groups is None else problem.P) + problem.P
        return map_rows(reference, problem, *states, per_row=per_row)

    return accelerated(quickly, reference, problem, *states)


def _over_batch(reference: Callable[..., Any]) -> Callable[..., Any]:
    """Kernels give every result for the whole batch, so their references must too."""

    def call(problem: Problem, *states: Array) -> Any:
        batch = jnp.broadcast_shapes(problem.batch, *(a.shape[:-2] for a in states))
        results = reference(problem, *states)
        return jax.tree.map(lambda a: jnp.broadcast_to(a, batch + a.shape[len(batch) :]), results)

    return call


def totals(problem: Problem) -> Totals:
    reference = _over_batch(portable.totals)
    if cpu := _cpu_for(problem):
        return accelerated(lambda p: cpu.totals(p, sorted_rows(p)), reference, problem)
    return reference(problem)


def lengths_and_fitted(problem: Problem, basis: Array, coef: Array) -> list[Array]:
    args = problem.replace(w=None, ridge=None), basis, coef
    reference = _over_batch(portable.lengths_and_fitted)
    if (cpu := _cpu_for(problem)) and problem.n > 1:
        return accelerated(cpu.lengths_and_fitted, reference, *args)
    tiled = functools.partial(map_rows, reference, per_row=problem.P + problem.k)
    return accelerated(functools.partial(in_float64, tiled, broadcasts=True), reference, *args)


def fitted(problem: Problem, coef: Array) -> Array:
    """x'·coef for each row; not finite where x is not."""
    if _cpu_for(problem) and problem.P <= FUSED_COLUMNS:
        return lengths_and_fitted(
            problem, jnp.zeros((*(1,) * (coef.ndim - 2), problem.P, problem.P)), coef
        )[1]
    return portable.lengths_and_fitted(problem, coef[..., :0], coef)[1]


def score_moments(problem: Problem, basis: Array, coef: Array, power: int) -> Array:
    reference = _over_batch(functools.partial(portable.score_moments, power=power))

    def quickly(problem: Problem, basis: Array, coef: Array) -> Array:
        if cpu := _cpu_for(problem):
            return cpu.score_moments(problem, sorted_rows(problem), basis, coef, power)
        per_row = portable.row_elements(problem)
        tiled = functools.partial(summed_in_tiles, reference, per_row=per_row)
        return in_float64(tiled, problem, basis, coef, broadcasts=True)

    return accelerated(quickly, reference, problem, basis, coef)
