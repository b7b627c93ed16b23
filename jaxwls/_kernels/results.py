"""What the passes take and give, besides `Rows` and a `Solution`."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from .._core.layouts import dense
from .._core.rows import Rows
from .._jax.records import IfAsked


class Moments(NamedTuple):
    gram: Array  # X'WX, (..., P, P)
    cross: Array  # X'Wy, (..., P, k)
    squares: Array  # y'Wy, (..., k)
    nobs: Array


class Totals(NamedTuple):
    """Sums over the rows with w > 0 that do not depend on the fit."""

    nobs: Array
    weight: Array  # Σ w
    largest_weight: Array
    log_weight: Array  # Σ log w
    # Of y, weighted, (..., k). If y is constant or one row has all the weight, it is that value.
    mean: Array
    centred_squares: Array  # Σ w (y − mean)²
    # Σ w (y − mean). It is zero, but if all weights are, it has the tangent that `mean` cannot.
    centred_sum: Array
    # Each column's one value, or inf; 0 or inf if there is no row. No entries unless asked for.
    levels: Array


class Projections(NamedTuple):
    squared_lengths: Array  # ‖F'x‖² for each row, (..., n)
    fitted: Array  # x'β, (..., n, k); not finite where x is not


class PivotedQR(NamedTuple):
    """Q'[A B] for a pivoted QR of A, which has P columns."""

    top: Array  # its first P rows, with the columns in their given order
    pivots: Array  # (..., P): the column that was the pivot of each row
    rows: Array  # (..., P): the row of A in which that pivot was
    # (..., P): for each pivot column, the mean of the rows' `weights` by their shares of its
    # squares. Zeros if there are no weights.
    mean_weights: Array
    leftover: Array  # for each column of B, the sum of squares of the other rows
    inverse: Array  # of top[..., :P]; empty unless asked for. A zero pivot gives a zero column.


class SortedIds(NamedTuple):
    order: Array  # the places of the ids, stably sorted by id
    ends: Array  # where the run of each id ends among them


class Queue(NamedTuple):
    places: Array  # of the true entries of a mask; the rest of the array is arbitrary
    length: Array


class Fixed(NamedTuple):
    """What is held fixed while the rows change."""

    coef: Array  # β, (..., P, k)
    t: IfAsked = None  # (..., P, k); zero at full rank
    B: IfAsked = None  # (..., P, m)
    rank_mask: IfAsked = None  # the columns of B that form F


class Terms(NamedTuple):
    """Tangents or cotangents of all that a fit takes from its rows. None stands for zero."""

    score: IfAsked = None  # of X'W(y − Xβ)
    null: IfAsked = None  # of X'·(WXt), with WXt held fixed
    squares: IfAsked = None  # of Σ w (y − x'β)², (..., k)
    gram: IfAsked = None  # of X'WX·B
    squared_lengths: IfAsked = None  # and these two as in `Projections`
    fitted: IfAsked = None

    @property
    def names(self) -> frozenset[str]:
        return frozenset(name for name, term in self._asdict().items() if term is not None)


def score_states(at: Fixed, given: Terms) -> tuple[Array, Array, Array, Array]:
    """β, the score's cotangent, t and the null term's cotangent, with zeros written out."""
    zeros = jnp.zeros((*(1,) * (at.coef.ndim - 2), *at.coef.shape[-2:]))
    u, t, h = (zeros if state is None else state for state in (given.score, at.t, given.null))
    return at.coef, u, t, h


class RowTangents(NamedTuple):
    """Or cotangents. None stands for one that is zero, or not wanted."""

    X: Array | None
    y: Array | None
    w: Array | None


class Wanted(NamedTuple):
    X: bool
    y: bool
    w: bool

    @classmethod
    def where(cls, tangents: RowTangents) -> "Wanted":
        return cls(*(tangent is not None for tangent in tangents))

    def of(self, rows: Rows) -> RowTangents:
        """Those arrays of `rows`, which have the shapes and dtypes of their cotangents."""
        data = dense(rows.X), dense(rows.y), None if rows.w is None else dense(rows.w)
        return RowTangents(*(a if on else None for a, on in zip(data, self, strict=True)))
