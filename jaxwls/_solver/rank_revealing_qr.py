"""Rank, minimum norm and very uneven weights, by pivoted QR of an R factor."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._core import verdicts
from .._core.linalg import matmul
from .._core.masking import divide, masked, masked_columns
from .._core.solution import Solution
from .._kernels import passes
from .tsqr import RFactor

# The largest entry of a unit column is at least 1/√P. Scaled by this, the intercept's column is
# therefore the first pivot, up to a million columns. A power of two scales without rounding.
INTERCEPT_BOOST = 1024.0
# What a dependence leaves over is one draw of its noise, so the bound on that noise has a margin.
NOISE_MARGIN = 1000
LEAST_NOISE = 4e-15  # the QR's own rounding, some 20 eps, even where the dependence is exact


class Dependence(NamedTuple):
    """X = X[:, basic] · C, where C has a row for each basic column and zeros in the other rows."""

    C: Array
    rank: Array


def _lengths(A: Array) -> Array:
    """Column norms, without overflow or underflow."""
    size = abs(A).max(-2)
    return size * jnp.sqrt((divide(A, size[..., None, :]) ** 2).sum(-2))


def _dependence(views: Array, tolerance: Array, intercept: bool) -> Dependence:
    """Decide the rank from two views of the same columns, stacked on the first axis.

    The rank is the larger of the two counts. A pivot counts while the combination of unit columns
    that it leaves over, scaled to unit length, is longer than the tolerance.
    """
    P = views.shape[-1]
    steps, lengths = jnp.arange(P), _lengths(views)
    boost = jnp.where((steps == 0) & intercept, INTERCEPT_BOOST, 1)
    qr = passes.pivoted_qr(divide(views, lengths[..., None, :]) * boost, P=P, invert=True)
    top, inverse = qr.top / boost, qr.inverse * boost[:, None]
    singular_values = divide(1, jnp.sqrt((inverse**2).sum(-2)))
    rank = jnp.where(singular_values > tolerance[..., None], P, steps).min(-1)
    rank_mask = steps < rank[..., None]
    # Of two views with one rank, the better conditioned wins.
    merit = rank + jnp.where(rank_mask, singular_values, 1).min(-1) / 2
    top, pivots, inverse, lengths, rank, rank_mask = jax.tree.map(
        lambda both: masked(merit[0] >= merit[1], both[0], both[1]),
        (top, qr.pivots, inverse, lengths, rank, rank_mask),
    )

    inverse = masked_columns(rank_mask, inverse)
    C = matmul(inverse, top)
    # An entry within its rounding error of zero is zero. In the user's units that noise could
    # dominate the minimum norm, and it would hide which coefficients are identified.
    leftover = jnp.sqrt((masked(~rank_mask, top) ** 2).sum(-2))
    noise = jnp.clip(NOISE_MARGIN * leftover, LEAST_NOISE, 2 * tolerance[..., None])
    error = jnp.sqrt((inverse**2).sum(-1))[..., None] * noise[..., None, :]
    C = jnp.where(abs(C) > error, C, 0) * divide(lengths[..., None, :], lengths[..., None])
    is_basic = ((pivots[..., None] == steps) & rank_mask[..., None]).any(-2)
    return Dependence(masked_columns(is_basic, jnp.eye(P), C), rank)


def _coordinates(dependence: Dependence, intercept: bool) -> Array:
    """`rank` columns that span the minimum-norm solutions, then a basis of the null space."""
    C, P = dependence.C, dependence.C.shape[-1]
    identity = jnp.broadcast_to(jnp.eye(P), C.shape)
    if intercept:  # it stays outside the norm, and absorbs the constant part of the others
        constant = C[..., :1, :].at[..., 0].set(0)
        C = C.at[..., 0, 1:].set(0)
    qr = passes.pivoted_qr(jnp.concatenate([C.mT, identity], -1), P=P, invert=True)
    Q = qr.top[..., P:].mT
    # C⁺ keeps the scale of the basic columns, which the columns of Q would mix.
    spans = matmul(Q, jnp.take_along_axis(qr.inverse, qr.pivots[..., None], -2, "clip").mT)
    T = masked_columns(jnp.arange(P) < dependence.rank[..., None], spans, Q)
    return T.at[..., :1, :].add(-matmul(constant, T)) if intercept else T


def solve(factor: RFactor, ridge: Array | None, tolerance: Array, intercept: bool) -> Solution:
    """Solve a flat stack of problems. `ridge` is the diagonal of Λ."""
    P, A, b = factor.P, factor.X, factor.y
    # A column whose weights have all underflowed is gone, whatever the second view remembers.
    equilibrated = masked_columns(factor.X.any(-2), factor.equilibrated)
    if ridge is not None:
        lengths = _lengths(equilibrated)
        sizes = (ridge > 0) * jnp.where(lengths > 0, lengths, 1)
        A = jnp.concatenate([A, jnp.sqrt(ridge)[..., None] * jnp.eye(P)], -2)
        b = jnp.concatenate([b, jnp.zeros_like(b)], -2)
        equilibrated = jnp.concatenate([equilibrated, sizes[..., None] * jnp.eye(P)], -2)

    dependence = _dependence(jnp.stack([A, equilibrated]), tolerance, intercept)
    T = _coordinates(dependence, intercept)
    rank_mask = jnp.arange(P) < dependence.rank[..., None]
    reduced = masked_columns(rank_mask, matmul(A, T))
    qr = passes.pivoted_qr(jnp.concatenate([reduced, b], -1), P=P, invert=True)
    F = matmul(T, qr.inverse)
    coef = matmul(F, qr.top[..., P:])

    rss = qr.leftover + (masked(~rank_mask, qr.top[..., P:]) ** 2).sum(-2)
    if ridge is not None:  # that sum includes the penalty
        direct = ((factor.y - matmul(factor.X, coef)) ** 2).sum(-2)
        rss = masked(ridge.any(-1), jnp.minimum(direct, rss), rss)
    is_valid = ~factor.is_invalid
    return Solution(
        coef=masked(is_valid, coef),
        verdict=jnp.where(is_valid, verdicts.by_rank(rank_mask.all(-1)), verdicts.INVALID),
        inverse_factor=masked(is_valid, masked_columns(rank_mask, F, T)),
        rank_mask=rank_mask,
        rss=masked(is_valid, rss + factor.rss),
        nobs=masked(is_valid, factor.nobs),
        cancellation=jnp.zeros_like(factor.nobs),
    )
