"""The rows of a batch of problems: all that a pass over the data sees."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._jax.float64 import to_float64
from .._jax.records import Record, static
from .axes import map_arrays, per_row
from .layouts import Layout, dense
from .masking import masked


class Groups(Record):
    """Each group of rows is a problem. The last batch axis runs over them, and has size 1 here."""

    ids: Array = per_row(1)  # from 0; `count` itself marks an id that was out of range
    count: int = static()


class Rows(Record):
    """P counts the coefficients, and k the targets. A row with w = 0 is absent."""

    X: Array | Layout = per_row(2)  # (..., n, p)
    y: Array | Layout = per_row(2)  # (..., n, k)
    w: Array | Layout | None = per_row(1, None)  # None for unit weights
    groups: Groups | None = None
    ones: bool = static(False)  # a first column of ones is implied, and is not in X
    # Each target is a problem of its own: a bad one gets NaN coefficients and spoils no other.
    independent_targets: bool = static(False)

    @property
    def n(self) -> int:
        return self.X.shape[-2]

    @property
    def P(self) -> int:
        return self.X.shape[-1] + self.ones

    @property
    def k(self) -> int:
        return self.y.shape[-1]

    @property
    def row_axis(self) -> int:
        """Also the number of batch axes."""
        return len(self.X.shape) - 2

    @property
    def num_groups(self) -> int:
        return 1 if self.groups is None else self.groups.count

    @property
    def batch(self) -> tuple[int, ...]:
        arrays = jax.tree.leaves(self, is_leaf=_is_layout)
        shape = np.broadcast_shapes(*(a.shape[: self.row_axis] for a in arrays))
        return shape if self.groups is None else (*shape[:-1], self.groups.count)

    @property
    def features(self) -> frozenset[str]:
        """The optional fields and the layouts in use. A kernel must understand all of them."""
        names = set()
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            value = getattr(self, field.name)
            if field.default is not dataclasses.MISSING and value is not field.default:
                names.add(field.name)
            if _is_layout(value):
                names.add(type(value).__name__)
        return frozenset(names)

    def have_weight(self) -> Array | bool:
        return True if self.w is None else dense(self.w) != 0

    def are_stray(self) -> Array:
        """For each row, whether it has weight but a group id that was out of range."""
        assert self.groups is not None
        return (self.groups.ids == self.groups.count) & self.have_weight()

    def batch_with(self, *states: Array | None) -> tuple[int, ...]:
        shapes = (state.shape[: self.row_axis] for state in states if state is not None)
        return np.broadcast_shapes(self.batch, *shapes)

    def dense(self) -> "Rows":
        return jax.tree.map(dense, self, is_leaf=_is_layout)

    def map_rows(self, fun: Callable[[Array], Array]) -> "Rows":
        """Apply `fun` to each array that has an axis of rows."""
        return map_arrays(lambda a, axes: fun(a) if axes.has_rows else a, self.dense())

    def design(self) -> Array:
        """X in float64, with the intercept's column."""
        X = to_float64(dense(self.X))
        return jnp.concatenate([jnp.ones((*X.shape[:-1], 1)), X], -1) if self.ones else X

    def targets(self) -> Array:
        return to_float64(dense(self.y))

    def stored_weights(self) -> Array:
        """In their own dtype, for what would otherwise keep a float64 copy of them all."""
        if self.w is None:
            return jnp.ones((*(1,) * self.row_axis, self.n), jnp.float32)
        return dense(self.w)

    def weights(self) -> Array:
        return to_float64(self.stored_weights())

    def cleaned(self) -> tuple[Array, Array, Array]:
        """X, y and w in float64, with zeros in place of what is not finite.

        Such a row is padding, or belongs to a failed problem; its weight is 0, with no tangent. X
        keeps its own batch shape, so a shared X is not copied.
        """
        X, y, w = self.design(), self.targets(), self.weights()
        good_X, good_y = jnp.isfinite(X).all(-1), jnp.isfinite(y).all(-1)
        w = jnp.where(good_X & good_y & jnp.isfinite(w), w, 0)
        return masked(good_X, X), masked(good_y, y), w


def design_only(X: Array | Layout, live: Array | None = None, ones: bool = False) -> Rows:
    """For a pass that reads no targets. The rows that are not `live` count as zero."""
    *batch, n, _ = X.shape
    return Rows(X, jnp.zeros((*(1,) * len(batch), n, 1), jnp.float32), live, ones=ones)


def _is_layout(node: object) -> bool:
    return isinstance(node, Layout)
