"""Solve a problem with far more columns than rows, with nothing P × P.

The solution lies in the span of S·X', for S the identity or the inverse of a per-column ridge.
The primal solver, run on X' with weights S, finds F such that S·X'F is an orthonormal basis of
that span. In those coordinates the problem has n columns, and the primal solver does the rest.
A per-column ridge takes two such blocks: one for its zeros, one for its positive entries.

A basis that is known only as S·X'F is too rough if a few columns dwarf the others. Then the n
largest columns are picked out as coordinates of their own, and the span is that of the rest. That
way is right for every problem, so it is the only one that climbs the whole ladder.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._core import verdicts
from .._core.batches import concatenate, gather, scatter
from .._core.layouts import Transposed, dense
from .._core.masking import divide, finite, masked, masked_columns
from .._core.problem import Problem, rank_tolerance
from .._core.rows import Rows, design_only
from .._core.solution import Block, DualSolution, Solved, Subspace, coefficients_only, invalidated
from .._jax.float64 import to_float64
from .._kernels import passes
from . import dual_ridge, primal
from .ladder import Request
from .square import invert

LEAST_COLUMNS = 66  # up to 64 columns and an intercept, the fused kernels are quicker in P × P
LEAST_COLUMNS_UNDER_A_RIDGE = 48  # as `dual_ridge.py` factors only once

# Coefficients that are lifted through S·X'F have an error of eps times that span's inflation.
# These keep it below float32's rounding, and in float64 within a digit of QR up to κ = 30.
MOST_INFLATION_IN_FLOAT32, MOST_MEAN_INFLATION_IN_FLOAT64 = 1e7, 1e3


def applies(problem: Problem) -> bool:
    rows = problem.rows
    is_plain = rows.groups is None and problem.condensed is None
    least = max(rows.n + 2, LEAST_COLUMNS)
    if dual_ridge.applies(problem):
        least = min(least, max(2 * rows.n, LEAST_COLUMNS_UNDER_A_RIDGE))
    return is_plain and rows.n > 0 and least <= rows.P


def solve(problem: Problem, request: Request) -> Solved:
    live, ridge = _live_rows(problem.rows), problem.ridge_diagonal()
    invalid = ((problem.rows.weights() != 0) & ~live).any(-1)
    invalid |= ~((ridge >= 0) & jnp.isfinite(ridge)).all(-1)
    reduced = functools.partial(_solve_reduced, problem, live, request.with_heavy_rows)

    def lifted(found: DualSolution) -> Solved:
        found = found._replace(coef=_lift(problem.rows, found.subspace, found.coef))
        solved = invalidated(found, invalid | (found.verdict == verdicts.INVALID))
        return solved if request.complete else coefficients_only(solved)

    if dual_ridge.applies(problem):
        first, needs_picks = dual_ridge.solve(problem, live, request)
    else:
        first, needs_picks = reduced(pick=False)
    if request.fast_path_only:
        verdict = jnp.where(needs_picks, verdicts.NEEDS_QR, first.verdict)
        return lifted(first._replace(verdict=verdict))
    thorough = jax.jit(lambda: lifted(reduced(pick=True)[0]), inline=True)  # traced once
    shapes = jax.eval_shape(thorough)

    def quick() -> Solved:
        return jax.tree.map(lambda a, like: jnp.broadcast_to(a, like.shape), lifted(first), shapes)

    return lax.cond(needs_picks, thorough, quick)


def _live_rows(rows: Rows) -> Array:
    """The rows of X that some problem uses. A bad one in a shared X must not fail the others."""
    is_present = rows.weights() != 0
    shared = [i for i, size in enumerate(rows.X.shape[:-2]) if size < is_present.shape[i]]
    live = jnp.broadcast_to(is_present.any(shared, keepdims=True), rows.X.shape[:-1])
    return live & jnp.isfinite(dense(rows.X)).all(-1) if shared else live


def _metrics(problem: Problem) -> list[tuple[Array, Array]]:
    """S and the ridge of each block."""
    zero = jnp.zeros((1,) * (problem.rows.row_axis + 1))
    ridge = zero if problem.ridge is None else jnp.maximum(finite(to_float64(problem.ridge)), 0)
    if ridge.shape[-1] == 1:
        return [(zero + jnp.ones(problem.rows.X.shape[-1]), ridge)]
    return [(to_float64(ridge == 0), zero), (divide(1, ridge), zero + 1)]


class _Span(NamedTuple):
    block: Block
    columns: Array  # X in the block's orthonormal basis: X·S·X'F
    picked_columns: Array | None
    verdict: Array
    inflation: Array


def _span(problem: Problem, live: Array, S: Array, ridge: Array, pick: bool) -> _Span:
    X = dense(problem.rows.X)
    *own, n, p = X.shape
    batch = jnp.broadcast_shapes(tuple(own), S.shape[:-1], ridge.shape[:-1])
    picked, scales, picked_columns = jnp.zeros((*batch, n), jnp.int32), jnp.zeros((*batch, n)), None
    if pick:
        clean = masked(live, finite(X))
        picked += lax.top_k(jnp.sqrt(S) * abs(clean).max(-2), n)[1]
        scales = jnp.sqrt(gather(picked, S))
        picked_columns = gather(picked, clean.mT).mT * scales[..., None, :]
        S = jnp.where(scatter(picked, jnp.ones_like(picked), p) > 0, 0, S)

    # Under a ridge, what looks like rounding noise in the rows still moves the solution.
    tolerance = jnp.where(ridge[..., 0] > 0, rank_tolerance(jnp.float64), problem.rank_tolerance)
    transposed = Problem(
        design_only(Transposed(X, live)).replace(w=S), tolerance, dtype=problem.dtype
    )
    found = primal.solve_completely(transposed, fast_path_only=not pick)
    F = masked_columns(found.rank_mask, found.inverse_factor)
    columns = masked_columns(found.rank_mask, invert(found.inverse_factor).mT)
    block = Block(ridge, jnp.broadcast_to(S, (*batch, p)), F, picked, scales)
    inflation = ((F**2).sum(-1) * (columns**2).sum(-1)).sum(-1)
    return _Span(block, columns, picked_columns, found.verdict, inflation)


def _solve_reduced(
    problem: Problem, live: Array, with_heavy_rows: bool, pick: bool
) -> tuple[DualSolution, Array]:
    """The solution in reduced coordinates, and whether it has to be found again, with picks."""
    n, batch_axes, metrics = problem.rows.n, problem.rows.row_axis, _metrics(problem)
    spans = [_span(problem, live, S, ridge, pick) for S, ridge in metrics]
    blocks = [span.block for span in spans]

    picks = [span.picked_columns for span in spans if span.picked_columns is not None]
    sets = 2 if pick else 1  # of n coordinates in each block
    ridges = [block.ridge * jnp.ones(n) for block in blocks] * sets
    reduced = problem.with_rows(X=concatenate([s.columns for s in spans] + picks, batch_axes, -1))
    reduced = reduced.replace(ridge=concatenate(ridges, batch_axes, -1))
    small = primal.solve_completely(reduced, not pick, with_heavy_rows)
    projected = masked_columns(small.rank_mask, reduced.rows.design() @ small.inverse_factor)

    is_usable, needs_picks = jnp.ones((), bool), (small.verdict == verdicts.NEEDS_QR).any()
    most = MOST_INFLATION_IN_FLOAT32 if problem.is_single else MOST_MEAN_INFLATION_IN_FLOAT64 * n
    for span in spans:
        is_usable &= span.verdict != verdicts.INVALID
        needs_picks |= ((span.verdict == verdicts.NEEDS_QR) | (span.inflation > most)).any()
    shared = [axis for axis, size in enumerate(problem.rows.X.shape[:-2]) if size == 1]
    live &= jnp.all(is_usable, shared, keepdims=True)[..., None]

    # A ridge also gives rank to a block's directions outside the reduced coordinates.
    rank = small.rank_mask.sum(-1)
    for S, ridge in metrics:
        rank += (ridge[..., 0] > 0) * ((S > 0).sum(-1) - n * sets)
    is_valid = is_usable & (small.verdict != verdicts.INVALID)

    def filled(array: Array, *axes: int) -> Array:
        """With zeros for the picks if there were none, as both ways must give one shape."""
        widths = [(0, 0)] * array.ndim
        for axis in axes:
            widths[axis] = (0, (2 - sets) * n * len(blocks))
        return jnp.pad(array, widths)

    heavy = small.heavy
    inverse_factor, rank_mask = filled(small.inverse_factor, -2, -1), filled(small.rank_mask, -1)
    solution = DualSolution(
        coef=filled(small.coef, -2),
        verdict=jnp.where(is_valid, verdicts.by_rank(rank == problem.rows.P), verdicts.INVALID),
        subspace=Subspace(live, blocks, inverse_factor, rank_mask, (projected**2).sum(-1)),
        rank_mask=jnp.arange(problem.rows.P) < rank[..., None],
        rss=small.rss,
        nobs=small.nobs,
        cancellation=sum((span.inflation for span in spans), small.cancellation),
        heavy=heavy and heavy._replace(weighted_factor=filled(heavy.weighted_factor, -1)),
    )
    return solution, needs_picks


def _lift(rows: Rows, subspace: Subspace, z: Array) -> Array:
    """Coefficients from reduced coordinates."""
    first, blocks, slopes = int(rows.ones), subspace.blocks, jnp.zeros(())
    parts = jnp.split(z[..., first:, :], 2 * len(blocks), -2)
    for block, span, picks in zip(blocks, parts, parts[len(blocks) :], strict=False):
        dual_coef = passes.times(design_only(block.factor), span)
        slopes += block.S[..., None] * passes.transpose_times(
            Rows(rows.X, dual_coef, subspace.live), None
        )
        slopes += scatter(block.picked, block.scales[..., None] * picks, rows.X.shape[-1])
    return jnp.concatenate([z[..., :first, :], slopes], -2)


def apply_inverse(
    rows: Rows, subspace: Subspace, v: Array, null: bool, extra: Array | int
) -> tuple[Array, Array]:
    """The inverse of X'WX + Λ, or the projector on its null space, applied to v.

    Halfway, v is in the coordinates of the reduced factor. That is returned too, and gains `extra`.
    """
    first, design = int(rows.ones), design_only(rows.X, subspace.live)
    constant, v = v[..., :first, :], v[..., first:, :]
    spans, picks, within, outside = [], [], [], jnp.zeros(())
    for block in subspace.blocks:
        scaled = block.S[..., None] * v
        spans.append(passes.transpose_times(Rows(block.factor, passes.times(design, scaled)), None))
        picks.append(block.scales[..., None] * gather(block.picked, v))
        # Outside a block's span only the ridge acts; without one, all of that is null.
        gain = (to_float64(block.ridge == 0) if null else divide(1, block.ridge))[..., None]
        within.append(gain * spans[-1])
        outside += gain * scaled
    B, reduced = subspace.inverse_factor, jnp.concatenate([constant, *spans, *picks], -2)
    whitened = masked(subspace.rank_mask != null, passes.transpose_times(Rows(B, reduced), None))
    inside = passes.times(design_only(B), whitened + extra)
    inside -= jnp.concatenate([0 * constant, *within, *(0 * a for a in picks)], -2)
    return _lift(rows, subspace, inside).at[..., first:, :].add(outside), whitened
