"""Solve a problem with far more columns than rows, with nothing P × P.

The solution lies in the span of S·X', for S the identity or the inverse of a per-column ridge.
The primal solver, run on X' with weights S, finds F such that S·X'F is an orthonormal basis of
that span. In those coordinates the problem has n columns, and the primal solver does the rest.
A per-column ridge takes two such blocks: one for its zeros, one for its positive entries.

A basis that is known only as S·X'F is too rough if a few columns dwarf the others. Then the n
largest columns are picked out as coordinates of their own, and the span is that of the rest.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .. import _backend, _kernels
from .._algebra import divide, finite, gather, only, scatter
from .._problem import (
    INVALID_INPUT,
    OK,
    RANK_DEFICIENT,
    UNSETTLED,
    Problem,
    Solution,
    rank_tolerance,
    wide,
)
from . import primal
from .square import invert

LEAST_COLUMNS = 66  # up to here, the fused kernels are quicker in P × P


class Block(NamedTuple):
    ridge: Array  # (..., 1), in this block's coordinates
    S: Array  # (..., p), with zeros for the picked columns
    factor: Array  # F, (..., n, n)
    picked: Array  # (..., n) column numbers
    scales: Array  # (..., n): their √S, or 0 if none were picked


class Subspace(NamedTuple):
    """Coordinates run over the intercept, then each block's span, then each block's picks."""

    live: Array  # (..., n): the rows of X that span it
    blocks: list[Block]
    basis: Array  # of the reduced problem
    kept: Array
    lengths: Array  # x'(X'WX + Λ)⁻¹x for the live rows


def applies(problem: Problem) -> bool:
    plain = problem.groups is None and problem.witness is None
    return plain and max(problem.n + 2, LEAST_COLUMNS) <= problem.P and problem.n > 0


def _metrics(problem: Problem) -> list[tuple[Array, Array]]:
    """S and the ridge of each block."""
    *batch, _, p = problem.X.shape
    zero = jnp.zeros((*(1,) * len(batch), 1))
    ridge = zero if problem.ridge is None else jnp.maximum(finite(wide(problem.ridge)), 0)
    if ridge.shape[-1] == 1:
        return [(zero + jnp.ones(p), ridge)]
    return [(wide(ridge == 0), zero), (divide(1, ridge), zero + 1)]


def _live_rows(problem: Problem) -> Array:
    """The rows of X that some problem uses. A bad one in a shared X must not fail the others."""
    X, present = problem.X, problem.weights() != 0
    shared = [i for i, size in enumerate(X.shape[:-2]) if size < present.shape[i]]
    live = jnp.broadcast_to(present.any(shared, keepdims=True), X.shape[:-1])
    return live & jnp.isfinite(X).all(-1) if shared else live


def _side_by_side(arrays: list[Array], axis: int) -> Array:
    batch = jnp.broadcast_shapes(*(a.shape[:-2] for a in arrays))
    return jnp.concatenate([jnp.broadcast_to(a, batch + a.shape[-2:]) for a in arrays], axis)


def _lift(problem: Problem, subspace: Subspace, z: Array) -> Array:
    """Coefficients from reduced coordinates. X'·v is a cross moment, so X is read as it lies."""
    first, blocks, slopes = int(problem.ones), subspace.blocks, jnp.zeros(())
    parts = jnp.split(z[..., first:, :], 2 * len(blocks), -2)
    for block, span, picks in zip(blocks, parts, parts[len(blocks) :], strict=False):
        rows = Problem(block.factor @ span, problem.X, subspace.live)
        slopes += block.S[..., None] * _kernels.moments(rows).cross.mT
        slopes += scatter(block.picked, block.scales[..., None] * picks, problem.X.shape[-1])
    return jnp.concatenate([z[..., :first, :], slopes], -2)


def apply_inverse(problem: Problem, subspace: Subspace, v: Array, null: bool) -> Array:
    """The inverse of X'WX + Λ, or the projector on its null space, applied to v."""
    first, blocks = int(problem.ones), subspace.blocks
    constant, v = v[..., :first, :], v[..., first:, :]
    spans, picks, within, outside = [], [], [], jnp.zeros(())
    for block in blocks:
        scaled = block.S[..., None] * v
        columns = Problem(scaled, scaled).transposing("y", problem.X, subspace.live)
        spans.append(block.factor.mT @ _kernels.moments(columns).cross.mT)
        picks.append(block.scales[..., None] * gather(block.picked, v))
        # Outside a block's span only the ridge acts; without one, all of that is null.
        gain = (wide(block.ridge == 0) if null else divide(1, block.ridge))[..., None]
        within.append(gain * spans[-1])
        outside += gain * scaled
    basis = jnp.where((subspace.kept != null)[..., None, :], subspace.basis, 0)
    inside = basis @ (basis.mT @ jnp.concatenate([constant, *spans, *picks], -2))
    inside -= jnp.concatenate([0 * constant, *within, *(0 * a for a in picks)], -2)
    return _lift(problem, subspace, inside).at[..., first:, :].add(outside)


def _reduce(problem: Problem, live: Array, pick: bool) -> tuple[Solution, Array]:
    """The solution in reduced coordinates, and whether it has to be found again, with picks."""
    # Each branch waits for the host on an accelerator, so there the first try makes none.
    hasty = not pick and _backend.target.value != "cpu"
    *batch, n, p = problem.X.shape
    no_target = jnp.zeros((*(1,) * len(batch), p, 1), jnp.float32)
    blocks, spans, picks = [], [], []
    hidden, usable, inflation = jnp.zeros((), int), jnp.ones((), bool), jnp.zeros(())
    unsettled = jnp.zeros((), bool)
    for S, ridge in _metrics(problem):
        hidden += (ridge[..., 0] > 0) * ((S > 0).sum(-1) - n * (1 + pick))
        shape = jnp.broadcast_shapes(tuple(batch), S.shape[:-1], ridge.shape[:-1])
        picked, scales = jnp.zeros((*shape, n), jnp.int32), jnp.zeros((*shape, n))
        if pick:
            X = only(live, finite(problem.X))
            picked += lax.top_k(jnp.sqrt(S) * abs(X).max(-2), n)[1]
            scales = jnp.sqrt(gather(picked, S))
            picks.append(gather(picked, X.mT).mT * scales[..., None, :])
            S = jnp.where(scatter(picked, jnp.ones_like(picked), p) > 0, 0, S)
        # Under a ridge, what looks like rounding noise in the rows still moves the solution.
        rounding = jnp.where(ridge[..., 0] > 0, rank_tolerance(jnp.float64), problem.tolerance)
        rows = Problem(no_target, no_target, S, rounding=rounding, single=problem.single)
        rows = rows.replace(hasty=hasty)
        span = primal.solve(rows.transposing("X", problem.X, live), True)
        F, columns = (
            jnp.where(span.kept[..., None, :], a, 0) for a in (span.basis, invert(span.basis).mT)
        )
        blocks.append(Block(ridge, jnp.broadcast_to(S, (*shape, p)), F, picked, scales))
        spans.append(columns)  # X·S·X'F
        usable &= span.status != INVALID_INPUT
        unsettled |= (span.status == UNSETTLED).any()
        inflation = jnp.maximum(
            inflation, ((F**2).sum(-1) * (columns**2).sum(-1)).sum(-1).max(initial=0)
        )

    ridges = [block.ridge[..., None] * jnp.ones(n) for block in blocks] * (1 + pick)
    reduced = problem.replace(
        X=_side_by_side(spans + picks, -1), ridge=_side_by_side(ridges, -1)[..., 0, :]
    )
    small = primal.solve(reduced.replace(hasty=hasty), True)
    lengths = (jnp.where(small.kept[..., None, :], reduced.design() @ small.basis, 0) ** 2).sum(-1)
    live &= jnp.all(usable, [i for i, size in enumerate(batch) if size == 1], keepdims=True)[
        ..., None
    ]

    def filled(array: Array, *axes: int) -> Array:
        """With zeros for the picks if there were none, as both ways must give one shape."""
        extra = 0 if pick else n * len(blocks)
        return jnp.pad(array, [(0, extra * (i - array.ndim in axes)) for i in range(array.ndim)])

    subspace = Subspace(live, blocks, filled(small.basis, -2, -1), filled(small.kept, -1), lengths)
    rank = small.kept.sum(-1) + hidden
    status = jnp.where(rank == problem.P, OK, RANK_DEFICIENT).astype(jnp.int8)
    status = jnp.where(usable & (small.status != INVALID_INPUT), status, INVALID_INPUT)
    kept = jnp.arange(problem.P) < rank[..., None]
    solution = Solution(filled(small.coef, -2), status, None, kept, small.rss, small.nobs, subspace)
    rough = inflation > (1e7 if problem.single else 1e3 * problem.n)
    return solution, rough | unsettled | (small.status == UNSETTLED).any()


def solve(problem: Problem, full: bool) -> Solution:
    live, penalty = _live_rows(problem), problem.penalty()
    plain, rough = _reduce(problem, live, False)
    solution = lax.cond(
        rough, lambda: _reduce(problem.from_sources(), live, True)[0], lambda: plain
    )
    solution = solution._replace(coef=_lift(problem, solution.subspace, solution.coef))
    invalid = (solution.status == INVALID_INPUT) | ((problem.weights() != 0) & ~live).any(-1)
    invalid |= ~((penalty >= 0) & jnp.isfinite(penalty)).all(-1)
    return primal.trimmed(primal.spoiled(solution, invalid), full)
