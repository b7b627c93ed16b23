"""Rank, minimum norm and very uneven weights, by pivoted QR of an R factor."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._core import verdicts
from .._core.linalg import column_lengths, matmul
from .._core.masking import divide, masked, masked_columns
from .._core.problem import Problem
from .._core.solution import Solution
from .._jax.tiles import zeros_like_result
from .._kernels import passes
from .._kernels.portable.cholesky import cancellation
from . import drowning
from .iterative_refinement import is_worthwhile
from .tsqr import RFactor, after_qr, weighted_qr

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


class Attempt(NamedTuple):
    solution: Solution
    needs_refinement: Array  # for each target
    drowned: Array  # a direction that must be given up, or zeros


def _dependence(views: Array, tolerance: Array, intercept: bool) -> Dependence:
    """Decide the rank from two views of the same columns, stacked on the first axis.

    The rank is the larger of the two counts. A pivot counts while the combination of unit columns
    that it leaves over, scaled to unit length, is longer than the tolerance.
    """
    P = views.shape[-1]
    steps, lengths = jnp.arange(P), column_lengths(views)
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


def _with_ridge(factor: RFactor, ridge: Array | None) -> RFactor:
    """The ridge as P more rows. A column that has underflowed is gone in both views."""
    origin = factor.origin
    origin = origin.replace(equilibrated=masked_columns(factor.X.any(-2), origin.equilibrated))
    if ridge is None:
        return factor._replace(origin=origin)

    def appended(rows: Array, diagonal: Array) -> Array:
        return jnp.concatenate([rows, diagonal[..., None] * jnp.eye(factor.P, rows.shape[-1])], -2)

    lengths = column_lengths(origin.equilibrated)
    sizes = (ridge > 0) * jnp.where(lengths > 0, lengths, 1)
    # The weight that an ordinary row would need to say as much as the ridge.
    heaviest = origin.root_weights.max(-1, keepdims=True)
    typical = divide(column_lengths(factor.X), heaviest)
    root_weights = jnp.minimum(divide(jnp.sqrt(ridge), typical, 1), jnp.maximum(heaviest, 1))
    origin = origin.replace(
        equilibrated=appended(origin.equilibrated, sizes),
        root_weights=jnp.concatenate([origin.root_weights, root_weights], -1),
    )
    return factor._replace(R=appended(factor.R, jnp.sqrt(ridge)), origin=origin)


def _solve_within(views: Array, factor: RFactor, problem: Problem) -> Attempt:
    """At the rank that the `views` show."""
    P, origin = factor.P, factor.origin
    dependence = _dependence(views, problem.rank_tolerance, problem.intercept)
    T = _coordinates(dependence, problem.intercept)
    rank_mask = jnp.arange(P) < dependence.rank[..., None]
    reduced = jnp.concatenate([masked_columns(rank_mask, matmul(factor.X, T)), factor.y], -1)
    qr = weighted_qr(reduced, origin, ~T[..., 1:, :].any(-2))
    F = matmul(T, qr.inverse)
    coef, lengths = matmul(F, qr.top[..., P:]), column_lengths(factor.R)[..., None]
    rss = qr.leftover + (masked(~rank_mask, qr.top[..., P:]) ** 2).sum(-2) + factor.rss
    inflation = ((F * lengths[..., :P, :]) ** 2).sum((-2, -1))
    scale = lengths[..., P:, 0] ** 2 + ((coef * lengths[..., :P, :]) ** 2).sum(-2)
    solution = Solution(
        coef=coef,
        verdict=verdicts.by_rank(rank_mask.all(-1)),
        inverse_factor=masked_columns(rank_mask, F, T),
        rank_mask=rank_mask,
        rss=rss,
        nobs=factor.nobs,
        cancellation=cancellation(inflation, scale, rss),
    )
    origin = after_qr(origin, factor.X, qr, F)
    error = drowning.qr_error(problem, solution, origin).max(-2)
    is_drowned = drowning.drowned(problem, solution, origin, inflation)
    direction = drowning.first_direction(is_drowned, factor, qr, T)
    return Attempt(solution, is_worthwhile(error, inflation), direction)


def solve(factor: RFactor, problem: Problem) -> tuple[Solution, Array]:
    """The solutions of a flat stack of problems, from their factors, and what to refine."""
    ridge = problem.ridge_if_any()
    whole = _with_ridge(factor, ridge)
    views = jnp.stack([whole.X, whole.origin.equilibrated])

    within = jax.jit(lambda *a: _solve_within(*a), inline=True)  # traced once, for its shapes too

    def again(state: tuple[Array, Array, Attempt]) -> tuple[Array, Array, Attempt]:
        turn, views, last = state
        views = drowning.without(last.drowned, views, problem.intercept)
        return turn + 1, views, within(views, whole, problem)

    def is_unfinished(state: tuple[Array, Array, Attempt]) -> Array:
        turn, _, last = state
        return (turn == 0) | (last.drowned.any() & (turn <= factor.P))

    nothing = zeros_like_result(lambda: within(views, whole, problem))
    solution, needs_refinement, _ = lax.while_loop(
        is_unfinished, again, (jnp.int32(0), views, nothing)
    )[2]

    if ridge is not None:  # its rss includes the penalty
        direct = ((factor.y - matmul(factor.X, solution.coef)) ** 2).sum(-2) + factor.rss
        rss = masked(ridge.any(-1), jnp.minimum(direct, solution.rss), solution.rss)
        solution = solution._replace(rss=rss)
    valid = jax.tree.map(lambda a: masked(~factor.is_invalid, a, jnp.zeros_like(a)), solution)
    verdict = jnp.where(factor.is_invalid, verdicts.INVALID, solution.verdict)
    return valid._replace(verdict=verdict), needs_refinement
