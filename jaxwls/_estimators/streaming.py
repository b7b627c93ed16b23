"""Fit rows that arrive in chunks, by merging their sufficient statistics."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from .._core.batches import prepend_axes
from .._core.problem import Origin, Problem, rank_tolerance
from .._core.solution import Solution
from .._jax.double_float import DoubleFloat, join_all, split_durably
from .._jax.float64 import in_float64
from .._jax.records import PyTree
from .._kernels.results import Totals
from .._solver import factorisation
from .._solver.entry import with_r_factor, with_solution
from .._solver.tsqr import RFactor
from .._statistics.estimates import Estimates, Underlying, estimate
from . import sufficient
from .sufficient import SufficientStatistics


class State(NamedTuple):
    stored: PyTree  # `SufficientStatistics`, with a `DoubleFloat` for each float array
    # That of the coarsest chunk. Its dtype is that of the results; it starts as a Python float, so
    # the first chunk decides that, in a `scan` too.
    rank_tolerance: Array | float

    @property
    def rounded_factor(self) -> Array:
        return self.stored.factor.R.high

    @property
    def is_invalid(self) -> Array:
        return self.stored.factor.is_invalid

    def with_batch_axes(self, count: int) -> PyTree:
        return prepend_axes(self.stored, count - self.is_invalid.ndim)


def empty(P: int, k: int, intercept: bool, batch: tuple[int, ...]) -> State:
    """In NumPy, so that the first chunk decides the kind of array."""

    def zeros(*shape: int) -> PyTree:
        return DoubleFloat._make(np.zeros((*batch, *shape)) for _ in range(2))

    is_invalid: PyTree = np.zeros(batch, bool)
    origin = Origin(zeros(P, P), zeros(P), zeros(P), zeros(), intercept)
    factor = RFactor(zeros(P, P + k), origin, zeros(k), zeros(), is_invalid)
    levels = zeros(0 if intercept else P)
    totals = Totals(zeros(), zeros(), zeros(), zeros(), zeros(k), zeros(k), zeros(k), levels)
    stored = SufficientStatistics(factor, zeros(P, P + k), zeros(k), totals)
    return State(stored, rank_tolerance(np.float64))


def _store(statistics: SufficientStatistics, dtype: DTypeLike) -> PyTree:
    return jax.tree.map(lambda a: a if a.dtype == bool else split_durably(a, dtype), statistics)


def _widest_float() -> DTypeLike:
    """As the caller sees it: inside a region, x64 is always on."""
    return jnp.float64 if jax.enable_x64.value else jnp.float32


def update(state: State, problem: Problem) -> tuple[State, Array]:
    """The state with the problem's rows, and whether any of those is bad."""
    dtype = _widest_float()

    def finish(problem: Problem, factor: RFactor, stored: PyTree) -> tuple[PyTree, Array]:
        merged = sufficient.merge(join_all(stored), sufficient.of_problem(problem, factor))
        return _store(merged, dtype), factor.is_invalid.any()

    stored, failed = with_r_factor(finish, problem, state.with_batch_axes(problem.rows.row_axis))
    tolerance = problem.rank_tolerance.reshape(()).astype(problem.dtype)
    return State(stored, jnp.maximum(state.rank_tolerance, tolerance)), failed


def merge(a: State, b: State) -> State:
    dtype, batch_axes = _widest_float(), max(a.is_invalid.ndim, b.is_invalid.ndim)

    def merged(a: PyTree, b: PyTree) -> PyTree:
        return _store(sufficient.merge(join_all(a), join_all(b)), dtype)

    stored = in_float64(merged, a.with_batch_axes(batch_axes), b.with_batch_axes(batch_axes))
    return State(stored, jnp.maximum(a.rank_tolerance, b.rank_tolerance))


def fit(state: State, like: Problem, cov: str | None, multi_target: bool) -> Estimates:
    """`like` gives the ridge, the intercept and the number of batch axes. Its rows are not read."""
    tolerance, batch_axes = jnp.asarray(state.rank_tolerance), like.rows.row_axis
    dtype = np.float32 if tolerance.dtype == np.float32 else np.float64
    like = like.replace(
        rows=None,
        rank_tolerance=prepend_axes(lax.stop_gradient(tolerance), batch_axes - tolerance.ndim),
        dtype=dtype,
        y_dtype=dtype,
    )

    def finish(problem: Problem, solution: Solution, underlying: Underlying) -> Estimates:
        return estimate(problem, solution, cov, multi_target, underlying)

    def compute(like: Problem, stored: PyTree) -> Estimates:
        known = join_all(stored)
        problem = factorisation.as_problem(known.differentiable_factor, like, known.moment_tangent)
        return with_solution(finish, problem, known.underlying())

    return in_float64(compute, like, state.with_batch_axes(batch_axes))
