"""`Stream`: a fit to rows that arrive in chunks."""

import dataclasses

import jax
import numpy as np

from .._core import verdicts
from .._estimators import streaming
from .._estimators.streaming import State
from .._inputs import alignment, arguments, bad_values, eager, options, shapes
from .._inputs.alignment import Names
from .._inputs.arguments import Data
from .._inputs.dispatch import entry_point
from .._inputs.options import Form
from .._inputs.problems import to_problem
from .._inputs.pytorch.decorators import container, graph_break
from .._inputs.types import ArrayLike
from .._jax.records import static
from . import covariances
from .fit_result import Fit


@container
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Stream:
    """All that a fit needs of the rows seen so far, in O(p²) memory. An immutable pytree.

    Chunks may have any size and come in any order. A stream can be the carry of `lax.scan`, and
    gradients flow through it to every chunk. Start with `Stream.empty`.

    >>> import jaxwls
    >>> stream = jaxwls.Stream.empty(1, intercept=True).update([[0], [1]], [1, 3], [1, 2])
    >>> stream.update([[2], [3]], [2, 6], [3, 4]).fit().coef.round(9)
    array([0.5, 1.6])
    """

    _state: State
    _form: Form = static()
    _names: Names = static(None)
    _target_names: Names = static(None)

    @classmethod
    @graph_break
    def empty(
        cls,
        p: int,
        *,
        intercept: bool = False,
        num_targets: int | None = None,
        batch_shape: tuple[int, ...] = (),
    ) -> "Stream":
        """A stream with no rows. Its first chunk decides the kind of array and the dtype.

        Args:
            p: the number of columns of X.
            intercept: as for `solve`.
            num_targets: if given, y is `(..., n, num_targets)`.
            batch_shape: batch axes grow by broadcasting, so this is needed only for a `scan`
                carry, which must keep its shape.

        >>> import jaxwls
        >>> jaxwls.Stream.empty(3, num_targets=2)
        Stream(p=3, intercept=False, num_targets=2, batch_shape=())
        """
        form = options.form(intercept, num_targets is not None)
        P = options.whole_number("p", p, 0) + form.intercept
        k = 1 if num_targets is None else options.whole_number("num_targets", num_targets, 1)
        return cls(streaming.empty(P, k, form.intercept, batch_shape), form)

    @graph_break
    def update(
        self, X: ArrayLike, y: ArrayLike, w: ArrayLike | None = None, *, check: bool = True
    ) -> "Stream":
        """Add a chunk of rows.

        Args:
            X, y, w, check: as for `solve`. An unchecked bad value spoils its stream for good.

        Returns:
            A new stream; this one is unchanged.

        >>> import jaxwls
        >>> int(jaxwls.Stream.empty(1).update([[1], [1], [1]], [2, 4, 9], [1, 1, 0]).fit().nobs)
        2
        """
        given = arguments.data(X, y, w)
        names = alignment.same_names(alignment.column_names(X), self._names)
        of_y = alignment.column_names(y) if self._form.multi_target else None
        target_names = alignment.same_names(of_y, self._target_names)
        is_on_host = isinstance(self._state.is_invalid, np.ndarray)
        passed = eager.borrowing(given) if is_on_host else given
        state, failed = _update(self._state, passed, form=self._form)
        bad_values.check(check, failed, given, self._form)
        return Stream(state, self._form, names, target_names)

    @graph_break
    def merge(self, other: "Stream") -> "Stream":
        """Combine two streams, such as those of two workers.

        Args:
            other: a stream with the same columns, intercept and targets. Batch axes broadcast.

        Returns:
            A new stream with the rows of both.

        >>> import jaxwls
        >>> a, b = (jaxwls.Stream.empty(1).update([[1]], [y]) for y in (2, 4))
        >>> a.merge(b).fit().coef.round(9)
        array([3.])
        """
        if not isinstance(other, Stream) or other._columns != self._columns:
            raise ValueError(
                f"cannot merge {self!r} with {other!r}: their columns or options differ"
            )
        names = alignment.same_names(other._names, self._names)
        target_names = alignment.same_names(other._target_names, self._target_names)
        return Stream(_merge(self._state, other._state), self._form, names, target_names)

    @graph_break
    def fit(
        self, *, ridge: ArrayLike = 0.0, cov: str | None = "classical", check: bool = True
    ) -> Fit:
        """Fit all rows so far. The stream can go on.

        Args:
            ridge, check: as for `solve`.
            cov: "classical", or None to leave out all that is p × p.

        Returns:
            The `Fit` that `jaxwls.fit` would give for those rows.

        >>> import jaxwls
        >>> jaxwls.Stream.empty(1).update([[1], [1]], [2, 4]).fit(ridge=1).coef.round(9)
        array([2.])
        """
        accepted, cov = (
            arguments.accept_ridge(ridge),
            covariances.checked_without_rows(cov, "a Stream"),
        )
        estimates, failed = _fit(self._state, accepted, form=self._form, cov=cov)
        if bad_values.must_raise(check, failed):
            bad_values.require("ridge", accepted, "finite and not negative", bad_values.is_weight)
            raise ValueError(
                "an unchecked update gave this stream a negative weight or a value that is not "
                f"finite. {bad_values.ADVICE}"
            )
        return Fit(estimates, self._names)

    @property
    def _columns(self) -> tuple:
        return self._form, tuple(self._state.rounded_factor.shape[-2:])

    def __repr__(self) -> str:
        *batch, P, columns = self._state.rounded_factor.shape
        intercept, targets = self._form.intercept, columns - P if self._form.multi_target else None
        settings = f"{intercept=}, num_targets={targets}, batch_shape={tuple(batch)}"
        return f"Stream(p={P - intercept}, {settings})"


@entry_point
def _update(state: State, given: Data, *, form: Form) -> tuple:
    problem, _ = to_problem(given, form, stream=(state.is_invalid, 0))
    P, columns = state.rounded_factor.shape[-2:]
    if (problem.rows.P, problem.rows.k) != (P, columns - P):
        raise ValueError(
            f"the stream is for {P - form.intercept} columns and {columns - P} target(s), but got "
            f"X of shape {given.X.shape} and y of shape {given.y.shape}"
        )
    return streaming.update(state, problem)


@entry_point
def _merge(state: State, other: State) -> State:
    shapes.aligned(stream=(state.is_invalid, 0), other=(other.is_invalid, 0))
    return streaming.merge(state, other)


@entry_point
def _fit(state: State, ridge: jax.Array | None, *, form: Form, cov: str | None) -> tuple:
    # The factor has the shape of the data, so it serves to check and align the ridge.
    R, P = state.rounded_factor, state.rounded_factor.shape[-2]
    shaped = Data(R[..., form.intercept : P], R[..., P:], ridge=ridge)
    (like,) = to_problem(shaped, form._replace(multi_target=True))
    estimates = streaming.fit(state, like, cov, form.multi_target)
    return estimates, verdicts.has_failed(estimates.status).any()
