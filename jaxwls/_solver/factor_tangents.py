"""Give an R factor derivatives, at any rank and without squaring the condition number.

A fit depends on its rows m = [x y] only through their moments Σ w·mm' = R'R + E. The tangent of
the moments themselves would lose κ², and that of a triangular R does not exist where rank is lost.
But R need not stay triangular. Split each row as m = R'z + e, where e is what the factor leaves
over, and hold z and e fixed. Then

    dR = Σ z·(w·dm + dw·(m + e)/2)'
    dE = Σ dw·ee' + w·(dm·e' + e·dm')

add up to the tangent of the moments. Each term has a small factor, z or e, and none has a root.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._core.batches import batch_shape, concatenate
from .._core.linalg import column_lengths, matmul
from .._core.masking import divide, finite, masked, masked_columns
from .._core.problem import Origin
from .._jax.autodiff import accelerated, tangent_only
from .._jax.higher_order import beyond_first_order
from .multipliers import balance
from .tsqr import RFactor, weighted_qr

# In a direction in which more than this cancels, z would have less than ten digits. It is left in
# e, which by then has lost the large part of m.
MOST_CANCELLATION = 1e6
LEAST_DIGITS = 4  # weights that span fewer leave z and e at least twelve


class FactorTangents(NamedTuple):
    """All of these are zero, and carry tangents."""

    R: Array
    moments: Array  # the first P rows of E
    squares: Array  # the rest of its diagonal


class Split(NamedTuple):
    z: Array
    e: Array


def _are_sound(F: Array, origin: Origin) -> Array:
    """For each direction, whether it stands out from the rounding of the rows."""
    terms = column_lengths(matmul(abs(origin.equilibrated), abs(F)))
    is_distinct = MOST_CANCELLATION * column_lengths(matmul(origin.equilibrated, F)) >= terms
    return is_distinct & (column_lengths(origin.spare_sizes[..., None] * F) < MOST_CANCELLATION)


def _split(rows: Array, w: Array, factor: RFactor) -> Split:
    P, origin, q = factor.P, factor.origin, rows.shape[-1]
    identity = jnp.broadcast_to(jnp.eye(P), factor.X.shape)
    is_intercept = (jnp.arange(P) == 0) & origin.intercept
    qr = weighted_qr(jnp.concatenate([factor.R, identity], -1), origin, is_intercept)
    R, rotation = qr.top[..., :q], qr.top[..., q:]
    F = masked_columns(_are_sound(qr.inverse, origin), qr.inverse)

    levels = jnp.concatenate([origin.root_weights, origin.spare_root_weight[..., None]], -1)
    lowest = jnp.where(levels > 0, levels, jnp.inf).min(-1)
    digits = finite(2 * (jnp.log10(levels.max(-1)) - jnp.log10(lowest)))
    z = matmul(rows[..., :P], F)

    def balanced() -> Split:
        found = balance(rows[..., :P], w, F, jnp.zeros((P, P)), digits)
        e = rows - matmul(found.whitened, R)
        weighted_e = found.weighted_residuals(e, jnp.zeros(()))
        return Split(divide(found.weighted, found.w, z), divide(weighted_e, found.w, e))

    is_uneven = (digits > LEAST_DIGITS).any()
    z, e = lax.cond(is_uneven, balanced, lambda: Split(z, rows - matmul(z, R)))
    # If the pivots have used up all rows, nothing is left of them. Rounding in its place would show
    # once far lighter rows arrive.
    is_used_up = factor.nobs <= F.any(-2).sum(-1)
    return Split(matmul(z, rotation), masked(~(is_used_up[..., None] & (w > 0)), e))


def factor_tangents(X: Array, y: Array, w: Array, factor: RFactor) -> FactorTangents:
    """For finite rows, and their `factor`, which is held fixed."""

    def nothing(X: Array, y: Array, w: Array, factor: RFactor) -> FactorTangents:
        batch = batch_shape((X, y, w, factor.R), X.ndim - 2)
        R = jnp.zeros((*batch, *factor.R.shape[-2:]))
        return FactorTangents(R, R, jnp.zeros((*batch, y.shape[-1])))

    return accelerated(nothing, _factor_tangents, X, y, w, lax.stop_gradient(factor))


def _factor_tangents(X: Array, y: Array, w: Array, factor: RFactor) -> FactorTangents:
    rows, w, P = concatenate([X, y], X.ndim - 2, -1), jnp.where(w >= 0, w, 0), factor.P
    m, fixed_w, factor = lax.stop_gradient((rows, w, factor))
    z, e = _split(m, fixed_w, factor)
    dm, dw, fixed_w = tangent_only(rows), tangent_only(w)[..., None], fixed_w[..., None]
    dR = matmul(z.mT, fixed_w * dm + dw * (m + e) / 2)

    def symmetric(a: Array, b: Array) -> tuple[Array, Array]:
        """The moments and the squares of a'b + b'a."""
        moments = matmul(a[..., :P].mT, b) + matmul(b[..., :P].mT, a)
        return moments, 2 * (a[..., P:] * b[..., P:]).sum(-2)

    def remainder(m: Array, w: Array, dm: Array, dw: Array, dR: Array) -> tuple[Array, ...]:
        of_rows, of_factor = symmetric(dm, dw * m + (w + dw) * dm / 2), symmetric(dR, dR / 2)
        return tuple(map(jnp.subtract, of_rows, of_factor))

    first = symmetric(e, fixed_w * dm + dw * e / 2)
    higher = beyond_first_order(remainder, (m, fixed_w), (dm, dw, dR))
    return FactorTangents(*map(tangent_only, (dR, *map(jnp.add, first, higher))))
