"""The careful solver: rank, minimum norm and very uneven weights, by pivoted QR of a summary."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._algebra import divide, matmul, only
from .._kernels import triangularise
from .._problem import INVALID_INPUT, OK, RANK_DEFICIENT, Solution
from .summary import Summary

FIRST = 1024.0  # scales the intercept's column so that it is the first pivot
EXACT_NOISE = 4e-15


class Dependence(NamedTuple):
    """X = X[:, basic] · C, where C has a row for each basic column and zeros in the other rows."""

    C: Array
    rank: Array


def _lengths(A: Array) -> Array:
    """Column norms, without overflow or underflow."""
    size = abs(A).max(-2)
    return size * jnp.sqrt((divide(A, size[..., None, :]) ** 2).sum(-2))


def _dependence(A: Array, tolerance: Array, intercept: bool) -> Dependence:
    """Decide the rank from two views of the same columns, stacked on A's first axis.

    The rank is the larger of the two counts. A pivot counts while the combination of unit columns
    that it leaves over, scaled to unit length, is longer than the tolerance.
    """
    P = A.shape[-1]
    steps, lengths = jnp.arange(P), _lengths(A)
    boost = jnp.where((steps == 0) & intercept, FIRST, 1)
    top, order, _, inverse = triangularise(divide(A, lengths[..., None, :]) * boost, P, True)
    top, inverse = top / boost, inverse * boost[:, None]
    singular = divide(1, jnp.sqrt((inverse**2).sum(-2)))
    rank = jnp.where(singular > tolerance[..., None], P, steps).min(-1)
    kept = steps < rank[..., None]
    merit = rank + jnp.where(kept, singular, 1).min(-1) / 2
    top, order, inverse, lengths, rank, kept = jax.tree.map(
        lambda a: only(merit[0] >= merit[1], a[0], a[1]), (top, order, inverse, lengths, rank, kept)
    )

    inverse = jnp.where(kept[..., None, :], inverse, 0)
    C = matmul(inverse, top)
    # An entry within its rounding error of zero is zero. In the user's units that noise could
    # dominate the minimum norm, and it would hide which coefficients are identified.
    leftover = jnp.sqrt((only(~kept, top) ** 2).sum(-2))
    noise = jnp.clip(1000 * leftover, EXACT_NOISE, 2 * tolerance[..., None])
    error = jnp.sqrt((inverse**2).sum(-1))[..., None] * noise[..., None, :]
    C = jnp.where(abs(C) > error, C, 0) * divide(lengths[..., None, :], lengths[..., None])
    basic = ((order[..., None] == steps) & kept[..., None]).any(-2)
    return Dependence(jnp.where(basic[..., None, :], jnp.eye(P), C), rank)


def _coordinates(dependence: Dependence, intercept: bool) -> Array:
    """`rank` columns that span the minimum-norm solutions, then a basis of the null space."""
    C, P = dependence.C, dependence.C.shape[-1]
    identity = jnp.broadcast_to(jnp.eye(P), C.shape)
    if intercept:  # it stays outside the norm, and absorbs the constant part of the others
        constant = C[..., :1, :].at[..., 0].set(0)
        C = C.at[..., 0, 1:].set(0)
    top, order, _, inverse = triangularise(jnp.concatenate([C.mT, identity], -1), P, True)
    Q = top[..., P:].mT
    # C⁺ keeps the scale of the basic columns, which the columns of Q would mix.
    spans = matmul(Q, jnp.take_along_axis(inverse, order[..., None], -2, "clip").mT)
    T = jnp.where(jnp.arange(P) < dependence.rank[..., None, None], spans, Q)
    return T.at[..., :1, :].add(-matmul(constant, T)) if intercept else T


def solve(summary: Summary, ridge: Array | None, tolerance: Array, intercept: bool) -> Solution:
    """Solve a flat stack of problems. `ridge` is the diagonal of Λ."""
    P = summary.witness.shape[-1]
    X, y, invalid = summary.rows[..., :P], summary.rows[..., P:], summary.invalid
    # A column whose weights have all underflowed is gone, whatever the witness remembers.
    A, b, witness = X, y, jnp.where(X.any(-2, keepdims=True), summary.witness, 0)
    if ridge is not None:
        lengths = _lengths(witness)
        sizes = (ridge > 0) * jnp.where(lengths > 0, lengths, 1)
        A = jnp.concatenate([X, jnp.sqrt(ridge)[..., None] * jnp.eye(P)], -2)
        b = jnp.concatenate([y, jnp.zeros_like(y)], -2)
        witness = jnp.concatenate([witness, sizes[..., None] * jnp.eye(P)], -2)

    dependence = _dependence(jnp.stack([A, witness]), tolerance, intercept)
    T = _coordinates(dependence, intercept)
    kept = jnp.arange(P) < dependence.rank[..., None]
    reduced = jnp.where(kept[..., None, :], matmul(A, T), 0)
    top, _, leftover, inverse = triangularise(jnp.concatenate([reduced, b], -1), P, True)
    F = matmul(T, inverse)
    coef = matmul(F, top[..., P:])

    rss = leftover + (only(~kept, top[..., P:]) ** 2).sum(-2)
    if ridge is not None:  # that sum includes the penalty
        direct = ((y - matmul(X, coef)) ** 2).sum(-2)
        rss = only(ridge.any(-1), jnp.minimum(direct, rss), rss)
    status = jnp.where(invalid, INVALID_INPUT, jnp.where(kept.all(-1), OK, RANK_DEFICIENT))
    found = coef, jnp.where(kept[..., None, :], F, T), rss + summary.rss, summary.nobs
    coef, basis, rss, nobs = (only(~invalid, a) for a in found)
    return Solution(coef, status.astype(jnp.int8), basis, kept, rss, nobs)
