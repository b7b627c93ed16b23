"""`Stream`: a fit to rows that arrive in chunks."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from . import _arguments, _bad_values, _eager
from ._arguments import Data, Form
from ._arrays import entry_point, frames, is_true
from ._fit import without_rows
from ._float64 import in_float64
from ._pairs import Pair, join, split
from ._problem import Problem, Solution, Totals, rank_tolerance, static
from ._result import Fit
from ._solver import condensed
from ._solver.frozen import with_solution, with_summary
from ._solver.summary import Summary
from ._statistics import digest
from ._statistics.digest import Digest
from ._statistics.estimates import Estimates, estimate

State = Any  # a `Digest` with a `Pair` for each of its float arrays


def _store(rows: Digest, single: bool) -> State:
    """Pairs in either dtype, so that a float64 state survives being rounded to float32."""

    def pair(values: Array) -> Any:
        if values.dtype == bool:
            return values
        if single:
            return split(values, jnp.float32)
        high = jax.lax.reduce_precision(jax.lax.stop_gradient(values), 11, 23)
        low = jax.lax.stop_gradient(jnp.where(jnp.isfinite(high), values - high, 0))
        return Pair(values - low, low)

    return jax.tree.map(pair, rows)


def _load(state: State) -> Digest:
    def value(leaf: Any) -> Array:
        if not isinstance(leaf, Pair):
            return leaf
        return leaf.high + leaf.low if leaf.high.dtype == jnp.float64 else join(leaf)

    return jax.tree.map(value, state, is_leaf=lambda leaf: isinstance(leaf, Pair))


def _with_rank(state: State, rank: int) -> State:
    return jax.tree.map(lambda a: a[(None,) * (rank - state.summary.invalid.ndim)], state)


@entry_point
def _update(state: State, rounding: Array, given: Data, *, form: Form) -> tuple:
    problem, invalid = _arguments.to_problem(given, form, stream=(state.summary.invalid, 0))
    P, columns = state.summary.rows.high.shape[-2:]
    if (problem.P, problem.k) != (P, columns - P):
        raise ValueError(
            f"the stream is for {P - form.intercept} columns and {columns - P} target(s), but got "
            f"X of shape {given.X.shape} and y of shape {given.y.shape}"
        )
    single = not jax.enable_x64.value

    def finish(problem: Problem, summary: Summary, state: State) -> tuple:
        merged = digest.merge(_load(state), digest.of_problem(problem, summary))
        return _store(merged, single), summary.invalid.any()

    state, failed = with_summary(finish, problem, _with_rank(state, invalid.ndim))
    return state, jnp.maximum(rounding, jnp.asarray(problem.tolerance, problem.dtype)), failed


@entry_point
def _merge(first: tuple, second: tuple) -> tuple:
    (a, a_rounding), (b, b_rounding), single = first, second, not jax.enable_x64.value
    invalid, _ = _arguments.aligned(stream=(a.summary.invalid, 0), other=(b.summary.invalid, 0))
    states = _with_rank(a, invalid.ndim), _with_rank(b, invalid.ndim)
    merged = in_float64(lambda a, b: _store(digest.merge(_load(a), _load(b)), single), *states)
    return merged, jnp.maximum(a_rounding, b_rounding)


@entry_point
def _fit(state: State, rounding: Array, ridge: Any, *, form: Form, cov: str | None) -> tuple:
    X, y = jnp.split(state.summary.rows.high, [state.summary.rows.high.shape[-2]], -1)
    given = Data(X[..., form.intercept :], y, None, ridge)
    (shaped,) = _arguments.to_problem(given, form._replace(multi_target=True))
    like = shaped.replace(X=None, y=None, single=rounding.dtype == jnp.float32)
    rank = shaped.X.ndim - 2

    def finish(problem: Problem, solution: Solution, behind: tuple) -> Estimates:
        return estimate(problem, solution, cov, form.multi_target, behind)

    def compute(like: Problem, state: State, rounding: Array) -> Estimates:
        rows = _load(state)
        summary, rounding = jax.lax.stop_gradient(
            (rows.summary, rounding[(None,) * (rank - rounding.ndim)])
        )
        problem = condensed.as_problem(summary, like, moments=rows.moments, rounding=rounding)
        behind = rows.totals, digest.leftover(rows._replace(summary=summary))
        return with_solution(finish, problem, behind, full=True, basis=True)

    estimates = in_float64(compute, like, _with_rank(state, rank), rounding)
    return estimates, _bad_values.any_invalid(estimates.status)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Stream:
    """All that a fit needs of the rows seen so far, in O(p²) memory. An immutable pytree.

    Chunks may have any size and come in any order. A stream can be the carry of `lax.scan`, and
    gradients flow through it to every chunk.

    >>> import jaxwls
    >>> stream = jaxwls.Stream.empty(1, intercept=True).update([[0], [1]], [1, 3], [1, 2])
    >>> stream.update([[2], [3]], [2, 6], [3, 4]).fit().coef.round(9)
    array([0.5, 1.6])
    """

    _state: State
    # The rank tolerance of the coarsest chunk. Its dtype is that of the results; it starts weak,
    # so the first chunk decides that, in a `scan` too.
    _rounding: Any
    _form: Form = static()
    _names: tuple[str, ...] | None = static(None)

    @classmethod
    def empty(
        cls,
        p: int,
        *,
        intercept: bool = False,
        num_targets: int | None = None,
        batch_shape: tuple[int, ...] = (),
    ) -> "Stream":
        """A stream with no rows, for X with p columns.

        With `num_targets`, y is `(..., n, num_targets)`. Batch axes grow by broadcasting, so
        `batch_shape` is needed only for a `scan` carry, which must keep its shape.
        """
        form = _arguments.form(intercept, num_targets is not None)
        P = _arguments.whole_number("p", p, 0) + form.intercept
        k = 1 if num_targets is None else _arguments.whole_number("num_targets", num_targets, 1)

        def zeros(*shape: int) -> Any:
            return Pair._make(np.zeros((*batch_shape, *shape)) for _ in range(2))

        invalid: Any = np.zeros(batch_shape, bool)
        summary = Summary(zeros(P, P + k), zeros(P, P), zeros(k), zeros(), invalid)
        totals = Totals(
            zeros(), zeros(), zeros(), zeros(k), zeros(k), zeros(k), zeros(0 if intercept else P)
        )
        state = Digest(summary, zeros(P, P + k), zeros(k), totals)
        return cls(state, rank_tolerance(np.float64), form)

    def update(self, X: Any, y: Any, w: Any = None, *, check: bool = True) -> "Stream":
        """The stream with these rows added. The arguments are those of `solve`."""
        given, names = (
            _arguments.data(X, y, w),
            frames.same_names(frames.column_names(X), self._names),
        )
        on_host = isinstance(self._state.summary.invalid, np.ndarray)
        passed = _eager.borrowing(given) if on_host else given
        state, rounding, failed = _update(self._state, self._rounding, passed, form=self._form)
        _bad_values.check(check, failed, given, self._form)
        return Stream(state, rounding, self._form, names)

    def merge(self, other: "Stream") -> "Stream":
        """The stream with the rows of both."""
        if not isinstance(other, Stream) or other._columns != self._columns:
            raise ValueError(
                f"cannot merge {self!r} with {other!r}: their columns or options differ"
            )
        names = frames.same_names(other._names, self._names)
        state, rounding = _merge((self._state, self._rounding), (other._state, other._rounding))
        return Stream(state, rounding, self._form, names)

    def fit(self, *, ridge: Any = 0.0, cov: str | None = "classical", check: bool = True) -> Fit:
        """The `fit` of all rows so far. `cov` is "classical" or None."""
        ridge, cov = _arguments.penalty(ridge), without_rows(cov, "a Stream")
        estimates, failed = _fit(self._state, self._rounding, ridge, form=self._form, cov=cov)
        if _arguments.flag("check", check) and is_true(failed):
            _bad_values.require("ridge", ridge, "finite and not negative", _bad_values.is_weight)
            raise ValueError(
                "an unchecked update gave this stream a negative weight or a value that is not "
                f"finite. {_bad_values.ADVICE}"
            )
        return Fit(estimates, self._names)

    @property
    def _columns(self) -> tuple:
        return self._form, tuple(self._state.summary.rows.high.shape[-2:])

    def __repr__(self) -> str:
        *batch, P, q = self._state.summary.rows.high.shape
        intercept, targets = self._form.intercept, q - P if self._form.multi_target else None
        options = f"{intercept=}, num_targets={targets}, batch_shape={tuple(batch)}"
        return f"Stream(p={P - intercept}, {options})"
