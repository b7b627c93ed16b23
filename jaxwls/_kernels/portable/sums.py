"""Sums over the rows, and the projections of each row. Every result has the whole batch's shape."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._core.batches import broadcast_batch
from ..._core.groups import regrouped, summed, ungrouped
from ..._core.layouts import dense
from ..._core.linalg import matmul
from ..._core.masking import divide, finite, masked
from ..._core.rows import Rows
from ..._jax.float64 import to_float64
from ..results import Moments, Projections, Totals
from ..tolerances import LEAST_ONE_MINUS_LEVERAGE

PAIRWISE_COLUMNS = 6  # up to here, a sum for each pair of columns is quicker than a product


def moments(rows: Rows, coef: Array | None, F: Array | None) -> Moments:
    """The moments of X and y; or of X and y − X·coef; or of X·F and y − X·coef.

    With `coef` but no F, the Gram matrix is known from the first pass, and comes back as zeros. A
    negative weight, or a value that is not finite on a row with w ≠ 0, spoils its moments. They
    need not have the whole batch's shape, as problems may share X and w.
    """
    found = summed(_moments, rows, coef, F)
    is_known = coef is not None and F is None
    return found._replace(gram=jnp.zeros_like(found.gram)) if is_known else found


def _moments(rows: Rows, coef: Array | None, F: Array | None) -> Moments:
    X, y, w = rows.design(), rows.targets(), rows.weights()
    is_present, is_bad, P = w != 0, w < 0, rows.P
    is_shared = X.shape[:-2] != jnp.broadcast_shapes(X.shape[:-2], w.shape[:-1])
    if is_shared:  # masking X by the weights would copy it for each problem
        is_bad |= is_present & ~jnp.isfinite(X).all(-1)
        X = finite(X)
    else:
        X = masked(is_present, X)
    y = masked(is_present, y)
    if coef is not None:
        y = y - matmul(X, coef)
    if F is not None:
        X, is_shared = matmul(X, F), False

    wy = w[..., None] * y
    if is_shared:
        gram = jnp.einsum("...n,...nij->...ij", w, X[..., :, None] * X[..., None, :])
        cross = X.mT @ wy
    elif 0 < P < P + rows.k <= PAIRWISE_COLUMNS:
        x = jnp.unstack(X, axis=-1)
        pair = {(i, j): (w * x[i] * x[j]).sum(-1) for i in range(P) for j in range(i + 1)}
        gram = jnp.stack([pair[max(i, j), min(i, j)] for i in range(P) for j in range(P)], -1)
        gram = gram.reshape(*gram.shape[:-1], P, P)
        cross = jnp.stack([(column[..., None] * wy).sum(-2) for column in x], -2)
    else:
        gram, cross = matmul(X.mT * w[..., None, :], X), matmul(X.mT, wy)
    gram, squares = (masked(~is_bad.any(-1), a, jnp.nan) for a in (gram, (wy * y).sum(-2)))
    return Moments(gram, cross, squares, to_float64((w > 0).sum(-1)))


def fitted_values(rows: Rows, coef: Array) -> Array:
    is_finite = jnp.isfinite(dense(rows.X)).all(-1)
    return masked(is_finite, matmul(rows.cleaned()[0], coef), jnp.nan)


def projections(rows: Rows, F: Array, coef: Array) -> Projections:
    """Of rows without groups. A length is arbitrary where x is not finite."""
    squared_lengths = (matmul(rows.cleaned()[0], F) ** 2).sum(-1)
    found = Projections(squared_lengths, fitted_values(rows, coef))
    return broadcast_batch(found, rows.batch_with(F, coef))


def times(rows: Rows, v: Array) -> Array:
    """X·v. Of the rows, only X counts, and w as a mask of 0 and 1."""
    return broadcast_batch(matmul(_live_design(rows), v), rows.batch_with(v))


def transpose_times(rows: Rows, F: Array | None) -> Array:
    """X'y, or X'·diag(y)·X·F for one target. Again w is a mask, which hides y too."""
    X, y = _live_design(rows), masked(rows.weights() > 0, rows.targets())
    return broadcast_batch(matmul(X.mT, y if F is None else y * matmul(X, F)), rows.batch_with(F))


def _live_design(rows: Rows) -> Array:
    return rows.design() if rows.w is None else masked(rows.weights() > 0, rows.design())


def sandwich_meat(rows: Rows, F: Array, coef: Array, *, power: int) -> Array:
    """Σ zz'·(w·r)² / (1 − w‖z‖²)^power, with z = F'x, for one target. NaN if that is 0/0."""

    def sums(rows: Rows, F: Array, coef: Array) -> Array:
        X, y, w = rows.cleaned()
        Z = matmul(X, F)
        one_minus_leverage = 1 - w * (Z**2).sum(-1) if power else jnp.ones_like(w)
        is_defined = one_minus_leverage > LEAST_ONE_MINUS_LEVERAGE
        scores = w * (y - matmul(X, coef))[..., 0]
        weights = divide(scores**2, masked(is_defined, one_minus_leverage) ** power)
        return masked(is_defined.all(-1), matmul(Z.mT * weights[..., None, :], Z), jnp.nan)

    return broadcast_batch(summed(sums, rows, F, coef), rows.batch_with(F, coef))


def totals(rows: Rows, *, with_levels: bool, with_targets: bool = True) -> Totals:
    k = rows.k if with_targets else 0

    def of_weights(rows: Rows) -> tuple[Array, Array, Array]:
        # Only a row with w = 0 can be valid and not finite, so the logarithms need no look at X.
        w, logs = rows.cleaned()[2], jnp.log(jnp.where(rows.weights() > 0, rows.weights(), 1))
        return to_float64((w > 0).sum(-1)), w.sum(-1), logs.sum(-1)

    def about(rows: Rows, centre: Array) -> tuple[Array, Array]:
        _, y, w = rows.cleaned()
        centred = y[..., :k] - centre[..., None, :]
        return (w[..., None] * centred).sum(-2), (w[..., None] * centred**2).sum(-2)

    nobs, weight, log_weight = summed(of_weights, rows)
    mean = jnp.zeros((*rows.batch, k))
    for _ in range(2):  # the second turn removes the rounding of the first
        mean = lax.stop_gradient(mean)
        mean += divide(summed(about, rows, mean)[0], weight[..., None])
    centred_sum, centred_squares = summed(about, rows, mean)
    largest = lax.stop_gradient(ungrouped(rows)[0]).cleaned()[2].max(-1, initial=0)
    found = Totals(
        nobs=nobs,
        weight=weight,
        largest_weight=jnp.maximum(regrouped(rows, largest, jax.ops.segment_max), 0),
        log_weight=log_weight,
        mean=mean,
        centred_squares=centred_squares,
        centred_sum=masked(weight == 0, centred_sum),
        levels=masked(nobs > 0, _levels(rows, with_levels)),
    )
    return broadcast_batch(found, rows.batch)


def _levels(rows: Rows, wanted: bool) -> Array:
    apart = ungrouped(rows)[0]
    X = lax.stop_gradient(to_float64(dense(apart.X)))[..., : None if wanted else 0]

    def largest(values: Array) -> Array:
        each = masked(apart.weights() > 0, values, -jnp.inf).max(-2, initial=-jnp.inf)
        return regrouped(rows, each, jax.ops.segment_max)

    highest, lowest = largest(X), -largest(-X)
    return jnp.where(highest == lowest, highest, jnp.inf)
