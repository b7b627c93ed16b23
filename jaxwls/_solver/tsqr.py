"""R factors: any number of rows condensed to O(P²) numbers, and merged, by orthogonal steps."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from .._core.batches import concatenate
from .._core.linalg import matmul, short_sum
from .._core.masking import divide, masked
from .._core.problem import Origin
from .._core.rows import Rows
from .._jax.float64 import to_float64
from .._kernels import passes
from .._kernels.results import PivotedQR

# A pivot is only rounding if the terms that cancel in it are this many times larger. That is the
# rank tolerance of float64.
MOST_CANCELLATION = 1e13


class RFactor(NamedTuple):
    """Once merged, it has P rows. They are triangular only up to the order of the columns."""

    R: Array  # (..., P, P + k), with the same least-squares problem as √W·[X y]
    origin: Origin
    rss: Array  # (..., k): the part of y that no coefficients can fit
    nobs: Array
    is_invalid: Array

    @property
    def P(self) -> int:
        return self.origin.equilibrated.shape[-1]

    @property
    def X(self) -> Array:
        return self.R[..., : self.P]

    @property
    def y(self) -> Array:
        return self.R[..., self.P :]


def equilibrate(X: Array) -> Array:
    """Rows scaled to the same size, whatever the units of the columns."""
    scales = divide(1, short_sum(abs(X), -2))
    return X * divide(1, short_sum(abs(X) * scales[..., None, :]))[..., None]


def plain_origin(equilibrated: Array, root_weights: Array, intercept: bool) -> Origin:
    """Of rows of which none is spare yet."""
    *batch, _, P = equilibrated.shape
    return Origin(equilibrated, root_weights, jnp.zeros((*batch, P)), jnp.zeros(batch), intercept)


def of_rows(rows: Rows, intercept: bool, factors: tuple[Array, Origin] | None = None) -> RFactor:
    """The rows as they are, yet to be merged.

    If some come from an R factor, `factors` is their mask and their origin, in the same places.
    """
    X, y, w = rows.design(), rows.targets(), rows.weights()
    is_fine = jnp.isfinite(X).all(-1) & jnp.isfinite(w) & (w > 0)
    if not rows.independent_targets:
        is_fine &= jnp.isfinite(y).all(-1)
    X, y, roots = masked(is_fine, X), masked(is_fine, y), jnp.sqrt(jnp.where(is_fine, w, 0))
    if factors is None:
        origin = plain_origin(equilibrate(X), roots, intercept)
    else:  # equilibrating a factor would turn its rounding noise into rank
        is_factor, known = factors
        known = known.scaled(masked(is_factor, roots).max(-1, keepdims=True))
        origin = known.replace(
            equilibrated=masked(is_factor, known.equilibrated, equilibrate(masked(~is_factor, X))),
            root_weights=jnp.where(is_factor, known.root_weights, roots),
        )
    return RFactor(
        R=jnp.concatenate([X, y], -1) * roots[..., None],
        origin=origin,
        rss=jnp.zeros((*y.shape[:-2], rows.k)),
        nobs=to_float64(is_fine.sum(-1)),
        is_invalid=(~is_fine & (w != 0)).any(-1),
    )


def weighted_qr(A: Array, origin: Origin, is_intercept: Array) -> PivotedQR:
    """The QR of rows with this origin. The column that `is_intercept` marks is the first pivot.

    That centres the others. Otherwise a column with a large offset would leave the intercept as
    small as light rows are, and the mean weights would not tell the two kinds of direction apart.
    """
    P, weights = is_intercept.shape[-1], origin.root_weights**2
    if not origin.intercept:
        return passes.pivoted_qr(A, weights, P=P, invert=True)
    sizes = abs(A[..., :P]).max(-2)
    boost = jnp.where(is_intercept, divide(2 * sizes.max(-1, keepdims=True), sizes, 1), 1)
    boosts = jnp.concatenate([boost, jnp.ones_like(A[..., 0, P:])], -1)[..., None, :]
    qr = passes.pivoted_qr(A * boosts, weights, P=P, invert=True)
    return qr._replace(top=qr.top / boosts, inverse=qr.inverse * boost[..., None])


def after_qr(origin: Origin, X: Array, qr: PivotedQR, F: Array, R: Array | None = None) -> Origin:
    """The origin of the rows of `qr.top`, from that of the rows X. F is its inverse factor.

    Given X = QR, the size of a row is |Q|·|R|, as the reflections fill in its zeros too.
    """
    # An entry of Q above 1 is rounding.
    sizes = abs(X) if R is None else matmul(jnp.fmin(abs(matmul(X, F)), 1), abs(R))
    own = jnp.take_along_axis(sizes, qr.rows[..., None], -2, "clip")
    cancellation = short_sum(own * abs(F.mT))
    used_up = jnp.where((cancellation > 0) & (cancellation < MOST_CANCELLATION), qr.rows, -1)
    is_spare = (jnp.arange(X.shape[-2])[:, None] != used_up[..., None, :]).all(-1) & X.any(-1)
    return origin.replace(
        root_weights=jnp.sqrt(qr.mean_weights),
        spare_sizes=jnp.maximum(origin.spare_sizes, masked(is_spare, sizes).max(-2, initial=0)),
        spare_root_weight=jnp.maximum(
            origin.spare_root_weight, masked(is_spare, origin.root_weights).max(-1, initial=0)
        ),
    )


def merge(*parts: RFactor) -> RFactor:
    """The factor of all the parts' rows, of which each may have any number."""
    P, batch, origins = parts[0].P, parts[0].R.shape[:-2], [part.origin for part in parts]

    def stacked(blocks: list[Array]) -> Array:
        rows = concatenate(blocks, len(batch), len(batch))
        missing = [(0, 0)] * rows.ndim
        missing[len(batch)] = (0, max(P - rows.shape[len(batch)], 0))
        return jnp.pad(rows, missing)

    equilibrated = stacked([origin.equilibrated for origin in origins])
    origin = origins[0].replace(
        equilibrated=passes.pivoted_qr(equilibrated, P=P, invert=False).top,
        root_weights=stacked([origin.root_weights for origin in origins]),
        spare_sizes=functools.reduce(jnp.maximum, [o.spare_sizes for o in origins]),
        spare_root_weight=functools.reduce(jnp.maximum, [o.spare_root_weight for o in origins]),
    )
    rows = stacked([part.R for part in parts])
    qr = weighted_qr(rows, origin, (jnp.arange(P) == 0) & origin.intercept)
    return RFactor(
        R=qr.top,
        origin=after_qr(origin, rows[..., :P], qr, qr.inverse, qr.top[..., :P]),
        rss=sum((part.rss for part in parts), qr.leftover),
        nobs=sum((part.nobs for part in parts[1:]), parts[0].nobs),
        is_invalid=jnp.stack([part.is_invalid for part in parts]).any(0),
    )
