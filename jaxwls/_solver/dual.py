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
from .._algebra import clean_rows, divide, finite, matmul, only
from .._problem import INVALID_INPUT, OK, RANK_DEFICIENT, Problem, Solution, rank_tolerance, wide
from . import primal

LEAST_COLUMNS = 66


class Subspace(NamedTuple):
    factors: list[Array]  # F for each block, (..., n, n)
    basis: Array  # of the reduced problem
    kept: Array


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


def _rows(problem: Problem) -> Array:
    """X without the rows that are absent from every problem that shares them."""
    X, present = problem.X, problem.weights() > 0
    shared = [i for i, size in enumerate(X.shape[:-2]) if size == 1]
    return only(present.any(shared, keepdims=True) & jnp.isfinite(X).all(-1), X)


def _scaled(S: Array | None, v: Array) -> Array:
    return v if S is None else S[..., None] * v


def _lift(problem: Problem, factors: list[Array], z: Array) -> Array:
    """Coefficients from reduced coordinates."""
    first, X = int(problem.ones), _rows(problem)
    pieces = zip(
        _blocks(problem), factors, jnp.split(z[..., first:, :], len(factors), -2), strict=True
    )
    slopes = sum(_scaled(S, _kernels.transposed_times(X, F @ part)) for (S, _), F, part in pieces)
    return jnp.concatenate([z[..., :first, :], slopes], -2)


def apply_inverse(problem: Problem, subspace: Subspace, v: Array, null: bool) -> Array:
    """The inverse of X'WX + Λ, or the projector on its null space, applied to v."""
    first, X, blocks = int(problem.ones), _rows(problem), _blocks(problem)
    constant, v = v[..., :first, :], v[..., first:, :]
    parts = [
        F.mT @ matmul(X, _scaled(S, v)) for (S, _), F in zip(blocks, subspace.factors, strict=True)
    ]
    batch = jnp.broadcast_shapes(*(part.shape[:-2] for part in parts))
    z = jnp.concatenate([jnp.broadcast_to(a, batch + a.shape[-2:]) for a in (constant, *parts)], -2)
    basis = jnp.where((subspace.kept != null)[..., None, :], subspace.basis, 0)
    inside = basis @ (basis.mT @ z)
    # Outside a block's span only the ridge acts; without one, all of that is null.
    gains = [(wide(ridge == 0) if null else divide(1, ridge))[..., None] for _, ridge in blocks]
    for b, (gain, part) in enumerate(zip(gains, parts, strict=True)):
        inside = inside.at[..., first + b * problem.n : first + (b + 1) * problem.n, :].add(
            -gain * part
        )
    outside = sum(gain * _scaled(S, v) for gain, (S, _) in zip(gains, blocks, strict=True))
    return _lift(problem, subspace.factors, inside).at[..., first:, :].add(outside)


def solve(problem: Problem, full: bool) -> Solution:
    n, p = problem.X.shape[-2:]
    X, blocks, ones = _rows(problem), _blocks(problem), (1,) * (problem.X.ndim - 2)
    factors, columns, ridges, hidden = [], [], [], 0
    for S, ridge in blocks:
        # Under a ridge, what looks like rounding noise in the rows still moves the solution.
        rounding = jnp.where(ridge[..., 0] > 0, rank_tolerance(jnp.float64), problem.tolerance)
        transposed = Problem(X.mT, jnp.zeros((*ones, p, 1), X.dtype), S, rounding=rounding)
        span = primal.solve(transposed.replace(single=problem.single), True)
        inverse = _kernels.invert(span.basis)
        factors.append(jnp.where(span.kept[..., None, :], span.basis, 0))
        columns.append(jnp.where(span.kept[..., None, :], inverse.mT, 0))  # X·S·X'F
        ridges.append(ridge * jnp.ones(n))
        hidden += (ridge[..., 0] > 0) * ((p if S is None else (S > 0).sum(-1)) - n)

    reduced = problem.replace(X=jnp.concatenate(columns, -1), ridge=jnp.concatenate(ridges, -1))
    small = primal.solve(reduced, True)
    subspace = Subspace(factors, small.basis, small.kept)
    coef = _lift(problem, factors, small.coef)

    def refined() -> Array:
        X, y, w = clean_rows(problem)
        score = X.mT @ (w[..., None] * (y - X @ coef)) - finite(problem.penalty())[..., None] * coef
        return coef + apply_inverse(problem, subspace, score, False)

    # Lifting loses κ·eps in norm, which can be all of the coefficient of a large column.
    sizes = (
        abs(F).max((-2, -1)) * abs(Z).max((-2, -1)) for F, Z in zip(factors, columns, strict=True)
    )
    coef = lax.cond(jnp.stack([(s > 1e3).any() for s in sizes]).any(), refined, lambda: coef)

    rank = small.kept.sum(-1) + hidden
    status = jnp.where(rank == problem.P, OK, RANK_DEFICIENT).astype(jnp.int8)
    kept = jnp.arange(problem.P) < rank[..., None]
    solution = Solution(coef, status, None, kept, small.rss, small.nobs, subspace)
    ridge = problem.penalty()
    invalid = (
        (small.status == INVALID_INPUT)
        | ((problem.weights() != 0) & ~jnp.isfinite(problem.X).all(-1)).any(-1)
        | ~((ridge >= 0) & jnp.isfinite(ridge)).all(-1)
    )
    return primal.trimmed(primal.spoiled(solution, invalid), full)
