"""The records that pass between the layers: a batch of problems, and its solution.

Every array in a record has the same number of batch axes, each of full size or of size 1.
"""

import dataclasses
import enum
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


class Status(enum.IntEnum):
    """How one problem ended. The `status` arrays hold these values as int8."""

    OK = 0
    RANK_DEFICIENT = 1
    INVALID_INPUT = 2


OK, RANK_DEFICIENT, INVALID_INPUT = (int(status) for status in Status)
# What a fast pass may leave behind: a problem for the careful solver, one whose coefficients need
# refining, or one whose factor does too.
UNSETTLED, ROUGH, SKEWED = 3, 4, 5


def static(default: Any = dataclasses.MISSING) -> Any:
    """A dataclass field that belongs to a pytree's structure rather than to its leaves."""
    return dataclasses.field(default=default, metadata={"static": True})


def rank_tolerance(dtype: Any) -> float:
    """Relative size below which a singular value is rounding noise of data in `dtype`."""
    rounded = jnp.issubdtype(dtype, jnp.floating) and np.dtype(dtype).itemsize < 8
    return 2 * float(np.finfo(np.float32).eps) if rounded else 1e-13


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Source:
    """An array in the form in which it lies in memory. A kernel reads that, so XLA copies nothing.

    The array is the transpose of `array`, or else the tail of it (see `_arrays/borrow.py`).
    """

    array: Array
    live: Array | None = None
    transposed: bool = static(False)

    def value(self, shape: tuple[int, ...]) -> Array:
        if not self.transposed:
            return self.array[..., self.array.size - math.prod(shape) :].reshape(shape)
        return (
            self.array if self.live is None else jnp.where(self.live[..., None], self.array, 0)
        ).mT


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem:
    """Minimise Σ w (y − x'β)² + Σ ridge β² for each target. P counts the coefficients."""

    X: Array  # (..., n, p)
    y: Array  # (..., n, k)
    w: Array | None = None  # (..., n); None for unit weights
    ridge: Array | None = None  # (..., 1) or one per slope
    # (..., n) ids in 0..num_groups-1. The last batch axis then runs over the groups.
    groups: Array | None = None
    # (..., P, P + k). Its value is ignored; its tangent is added to that of X'W[X y].
    moments: Array | None = None
    # (..., m, P), if the first m rows are factors that stand for many: the `Summary.witness` of
    # those. Only the rank decision reads it.
    witness: Array | None = None
    rounding: Array | None = None  # (...): replaces `tolerance` where that is not static
    sources: dict[str, Source] | None = None  # for some of "X", "y" and "w"
    num_groups: int = static(1)
    intercept: bool = static(False)  # the first coefficient is outside the penalty and the norm
    ones: bool = static(False)  # its column is not in X
    # The targets are separate problems: a bad one gets NaN coefficients and spoils no other.
    separate: bool = static(False)
    hasty: bool = static(False)  # stop after the fast pass, and leave the rest UNSETTLED
    single: bool = static(False)  # results are rounded to float32
    tolerance: float = static(1e-13)  # of the rank decision

    def replace(self, **changes: Any) -> "Problem":
        sources = {name: s for name, s in (self.sources or {}).items() if name not in changes}
        changes.setdefault("sources", sources or None)
        return dataclasses.replace(self, **changes)

    def transposing(self, name: str, array: Array, live: Array | None = None) -> "Problem":
        """The problem whose X or y is the transpose of `array`, with zeros for rows not `live`."""
        source = Source(array, live, transposed=True)
        sources = (self.sources or {}) | {name: source}
        return dataclasses.replace(self, **{name: source.value(())}, sources=sources)  # type: ignore[arg-type]

    def from_sources(self) -> "Problem":
        """Make the arrays anew, so that a branch copies them only if it is taken."""
        sources = (self.sources or {}).items()
        return self.replace(**{name: s.value(getattr(self, name).shape) for name, s in sources})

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
    def dtype(self) -> Any:
        return jnp.float32 if self.single else jnp.float64

    @property
    def batch(self) -> tuple[int, ...]:
        rank = self.X.ndim - 2
        shape = np.broadcast_shapes(*(a.shape[:rank] for a in jax.tree.leaves(self)))
        return shape if self.groups is None else (*shape[:-1], self.num_groups)

    def design(self) -> Array:
        """X in float64, with the intercept's column."""
        X = self.X.astype(jnp.float64)
        return jnp.concatenate([jnp.ones((*X.shape[:-1], 1)), X], -1) if self.ones else X

    def weights(self) -> Array:
        return jnp.ones((*(1,) * (self.X.ndim - 2), self.n)) if self.w is None else wide(self.w)

    def rank_tolerance(self) -> Array:
        given = jnp.full((1,) * (self.X.ndim - 2), self.tolerance)
        return given if self.rounding is None else self.rounding

    def penalty(self) -> Array:
        """The diagonal of Λ, (..., P)."""
        ridge = jnp.zeros((1,) * (self.X.ndim - 1)) if self.ridge is None else wide(self.ridge)
        ridge = jnp.broadcast_to(ridge, (*ridge.shape[:-1], self.P - self.intercept))
        return jnp.pad(ridge, [(0, 0)] * (ridge.ndim - 1) + [(int(self.intercept), 0)])


def readable(array: Array | None) -> Array | None:
    """Kernels read the four common float types as they are; the rest is widened exactly."""
    if array is None or array.dtype in (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64):
        return array
    return array.astype(jnp.float32 if array.dtype.itemsize < 4 else jnp.float64)


def wide(array: Array) -> Array:
    return array.astype(jnp.float64)


class Solution(NamedTuple):
    """Solved problems in float64. One with invalid input holds zeros.

    The `kept` columns of `basis` form F, with FF' the inverse of X'WX + Λ that gives the minimum
    norm. The others span the null space, and are orthonormal apart from the intercept's row.
    All but `coef` and `status` are None unless the solution was asked for in full.
    """

    coef: Array  # (..., P, k)
    status: Array  # (...) int8
    basis: Any = None  # (..., P, P)
    kept: Any = None  # (..., P) bool
    rss: Any = None  # (..., k)
    nobs: Any = None  # (...) float64
    subspace: Any = None  # in place of `basis`, for a problem that was solved in its dual


class Moments(NamedTuple):
    gram: Array  # X'WX, (..., P, P)
    cross: Array  # X'Wy, (..., P, k)
    squares: Array  # y'Wy, (..., k)
    nobs: Array  # (...)


class Triangle(NamedTuple):
    """Q'[A B] for a pivoted QR of A, which has P columns."""

    top: Array  # its first P rows, columns in their given order
    order: Array  # (..., P): the column that was the pivot of each row
    leftover: Array  # per column of B, the sum of squares of the other rows
    inverse: Any  # of top[..., :P] if asked for; a zero pivot gives a zero column


class Totals(NamedTuple):
    """Sums over the rows with w > 0 that do not depend on the fit."""

    nobs: Array
    weight: Array  # Σ w
    log_weight: Array  # Σ log w
    mean: Array  # of y, weighted, (..., k)
    spread: Array  # Σ w (y − mean)²
    # Σ w (y − mean). It is zero, but if all weights are, it has the slope that `mean` cannot.
    pull: Array
    levels: Array  # each column's one value, or inf; no entries if there is an intercept
