"""Solve a problem with far more columns than rows, with nothing P × P.

The solution lies in the span of S·X', for S the identity or the inverse of a per-column ridge.
The primal solver, run on X' with weights S, finds F such that S·X'F is an orthonormal basis of
that span. In those coordinates the problem has n columns, and the primal solver does the rest.
A per-column ridge takes two such blocks: one for its zeros, one for its positive entries.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .. import _kernels
from .._algebra import divide, finite
from .._problem import INVALID_INPUT, OK, RANK_DEFICIENT, Problem, Solution, rank_tolerance, wide
from . import primal

LEAST_COLUMNS = 66


class Subspace(NamedTuple):
    live: Array  # (..., n): the rows of X that span it
    factors: list[Array]  # F for each block, (..., n, n)
    basis: Array  # of the reduced problem
    kept: Array
    lengths: Array  # x'(X'WX + Λ)⁻¹x for the live rows


def applies(problem: Problem) -> bool:
    plain = problem.groups is None and problem.witness is None
    return plain and max(problem.n + 2, LEAST_COLUMNS) <= problem.P and problem.n > 0


def _blocks(problem: Problem) -> list[tuple[Array | None, Array]]:
    """For each block, S (None for the identity) and the ridge in its coordinates, (..., 1)."""
    zero = jnp.zeros((1,) * (problem.X.ndim - 1))
    ridge = zero if problem.ridge is None else jnp.maximum(finite(wide(problem.ridge)), 0)
    if ridge.shape[-1] == 1:
        return [(None, ridge)]
    return [(wide(ridge == 0), zero), (divide(1, ridge), zero + 1)]


def _live_rows(problem: Problem) -> Array:
    """The rows of X that some problem uses. A bad one in a shared X must not fail the others."""
    X, present = problem.X, problem.weights() != 0
    shared = [i for i, size in enumerate(X.shape[:-2]) if size < present.shape[i]]
    live = jnp.broadcast_to(present.any(shared, keepdims=True), X.shape[:-1])
    return live & jnp.isfinite(X).all(-1) if shared else live


def _times(X: Array, live: Array, v: Array) -> Array:
    """X·v over the live rows. It is a cross moment, so X is read as it lies."""
    return _kernels.moments(Problem(v, v).transposing("y", X, live)).cross.mT


def _transposed_times(X: Array, live: Array, v: Array) -> Array:
    return _kernels.moments(Problem(v, X, live)).cross.mT


def _scaled(S: Array | None, v: Array) -> Array:
    return v if S is None else S[..., None] * v


def _lift(problem: Problem, subspace: Subspace, z: Array) -> Array:
    """Coefficients from reduced coordinates."""
    first, factors = int(problem.ones), subspace.factors
    parts = jnp.split(z[..., first:, :], len(factors), -2)
    slopes = sum(
        _scaled(S, _transposed_times(problem.X, subspace.live, F @ part))
        for (S, _), F, part in zip(_blocks(problem), factors, parts, strict=True)
    )
    return jnp.concatenate([z[..., :first, :], slopes], -2)


def apply_inverse(problem: Problem, subspace: Subspace, v: Array, null: bool) -> Array:
    """The inverse of X'WX + Λ, or the projector on its null space, applied to v."""
    first, blocks = int(problem.ones), _blocks(problem)
    constant, v = v[..., :first, :], v[..., first:, :]
    parts = [
        F.mT @ _times(problem.X, subspace.live, _scaled(S, v))
        for (S, _), F in zip(blocks, subspace.factors, strict=True)
    ]
    basis = jnp.where((subspace.kept != null)[..., None, :], subspace.basis, 0)
    inside = basis @ (basis.mT @ jnp.concatenate([constant, *parts], -2))
    # Outside a block's span only the ridge acts; without one, all of that is null.
    gains = [(wide(ridge == 0) if null else divide(1, ridge))[..., None] for _, ridge in blocks]
    within = jnp.concatenate([gain * part for gain, part in zip(gains, parts, strict=True)], -2)
    outside = sum(gain * _scaled(S, v) for gain, (S, _) in zip(gains, blocks, strict=True))
    lifted = _lift(problem, subspace, inside.at[..., first:, :].add(-within))
    return lifted.at[..., first:, :].add(outside)


def solve(problem: Problem, full: bool) -> Solution:
    *batch, n, p = problem.X.shape
    live, no_target = _live_rows(problem), jnp.zeros((*(1,) * len(batch), p, 1), jnp.float32)
    penalty = problem.penalty()
    invalid = ~((penalty >= 0) & jnp.isfinite(penalty)).all(-1)
    invalid |= ((problem.weights() != 0) & ~live).any(-1)
    factors, columns, ridges, hidden, usable = [], [], [], 0, True
    for S, ridge in _blocks(problem):
        # Under a ridge, what looks like rounding noise in the rows still moves the solution.
        rounding = jnp.where(ridge[..., 0] > 0, rank_tolerance(jnp.float64), problem.tolerance)
        rows = Problem(no_target, no_target, S, rounding=rounding, single=problem.single)
        span = primal.solve(rows.transposing("X", problem.X, live), True)
        usable &= span.status != INVALID_INPUT
        factors.append(jnp.where(span.kept[..., None, :], span.basis, 0))
        columns.append(jnp.where(span.kept[..., None, :], _kernels.invert(span.basis).mT, 0))
        ridges.append(ridge * jnp.ones(n))
        hidden += (ridge[..., 0] > 0) * ((p if S is None else (S > 0).sum(-1)) - n)

    reduced = problem.replace(X=jnp.concatenate(columns, -1), ridge=jnp.concatenate(ridges, -1))
    small = primal.solve(reduced, True)
    shared = [i for i, size in enumerate(batch) if size == 1]
    live &= jnp.all(usable, shared, keepdims=True)[..., None]
    lengths = jnp.where(small.kept[..., None, :], reduced.design() @ small.basis, 0) ** 2
    lengths = jnp.broadcast_to(lengths.sum(-1), (*problem.batch, n))
    subspace = Subspace(live, factors, small.basis, small.kept, lengths)
    coef = _lift(problem, subspace, small.coef)

    def refined() -> Array:
        first, w = int(problem.ones), problem.weights()[..., None]
        fitted = _times(problem.X, live, coef[..., first:, :]) + coef[..., :first, :].sum(
            -2, keepdims=True
        )
        pulls = finite(w * (problem.y - fitted))
        constant = pulls.sum(-2, keepdims=True)[..., :first, :]
        score = jnp.concatenate([constant, _transposed_times(problem.X, live, pulls)], -2)
        return coef + apply_inverse(
            problem, subspace, score - finite(penalty)[..., None] * coef, False
        )

    # Lifting loses κ·eps in norm, which can be all of the coefficient of a large column.
    sizes = (
        abs(F).max((-2, -1)) * abs(Z).max((-2, -1)) for F, Z in zip(factors, columns, strict=True)
    )
    coef = lax.cond(jnp.stack([(s > 1e3).any() for s in sizes]).any(), refined, lambda: coef)

    rank = small.kept.sum(-1) + hidden
    status = jnp.where(rank == problem.P, OK, RANK_DEFICIENT).astype(jnp.int8)
    kept = jnp.arange(problem.P) < rank[..., None]
    solution = Solution(coef, status, None, kept, small.rss, small.nobs, subspace)
    invalid |= (small.status == INVALID_INPUT) | jnp.logical_not(usable)
    return primal.trimmed(primal.spoiled(solution, invalid), full)
