"""The ladder's Cholesky rungs for a stack of small problems, in one kernel.

Moments are added up one problem at a time. `LANES` problems are then factored together, one in
each lane, and refined or checked while their rows are still in cache.
"""

import math
from typing import NamedTuple

import numpy as np
from jax import Array

from ..._core.rows import Rows
from ..._core.solution import Coefficients, Solution
from ..._core.verdicts import FULL_RANK, INVALID, NEEDS_QR, RANK_DEFICIENT
from .. import passes
from ..tolerances import Tolerances
from .accumulate import PLAIN, PRECONDITIONED, RESIDUALS
from .buffers import Buffer
from .bundles import inflations
from .calls import Input, launch, split_count, unpack
from .handler import FINISHED, NO_MEMORY
from .in_lanes import load_lanes
from .normal_equations import (
    Bundle,
    bundle_size,
    carve_bundle,
    factor,
    first_step,
    gather_moments,
    gather_plain_moments,
    judge,
    newton_step,
)
from .row_buffers import (
    ANY_ROWS,
    RowArguments,
    RowBuffers,
    cycles_per_row,
    open_rows,
    row_arguments,
)
from .semidefinite import solve_singular
from .simd import (
    LANES,
    Lanes,
    Mask,
    Pointer,
    allocate,
    as_bytes,
    as_doubles,
    bits,
    inlined,
    is_null,
    lane,
    leading,
    release,
    splat,
    where,
)
from .solutions import SolutionOutputs, solution_outputs
from .tiles import Scratch, carve, scratch_size

MOST_COLUMNS, MOST_TARGETS = 160, 64  # beyond these, a bundle of problems outgrows the cache
CYCLES_TO_FACTOR_APART = 30_000  # what a problem costs where XLA factors it


class Call(NamedTuple):
    rows: RowArguments
    ridge: Input
    rank_tolerance: Input
    tolerances: Tolerances
    out: SolutionOutputs


class Outcome(NamedTuple):
    verdict: Lanes
    may_be_singular: Mask
    mode: int  # of the moments that the bundle now holds


@inlined
def _solve_bundle(
    data: RowBuffers, S: Scratch, B: Bundle, limits: Tolerances, first: int, count: int
) -> Outcome:
    P, k, zero, mode = data.L.P, data.L.k, splat(0.0), int(PLAIN)
    size, tiny, dead, bad_ridge, ridges = zero, zero, zero, zero, zero
    for i in range(P):
        diagonal = B.diagonal[i] = B.gram[i * P + i] + B.ridge[i]
        size += diagonal
        bad_ridge += where(B.ridge[i] < 0.0, 1.0, B.ridge[i] * 0.0)
        ridges += where(B.ridge[i] == 0.0, 0.0, 1.0)
        dead += where(diagonal == 0.0, 1.0, 0.0)
        tiny += where((diagonal > 0.0) & (diagonal < limits.smallest_moment), 1.0, 0.0)
        B.gram[i * P + i] = where(diagonal == 0.0, 1.0, diagonal)
    for j in range(k):
        size += B.squares[j]
    finite = size * 0.0 == 0.0
    is_sound = finite & (tiny == 0.0) & (bad_ridge == 0.0) & leading(count)
    has_null_space = is_sound & (ridges == 0.0) & (B.rank_tolerance[0] > 0.0) & (B.nobs[0] > 0.0)
    if bits(has_null_space & (B.nobs[0] + dead < float(P))) == bits(leading(count)):
        return Outcome(splat(float(NEEDS_QR)), has_null_space, mode)

    factor(B.gram, B.lower, B.F, P)
    inflation, variance = inflations(B.F, B.diagonal, P)
    first_step(B, P, k)
    trusted = is_sound & (inflation < limits.inflation_for_qr)
    if bits(trusted & (judge(B, limits, inflation, variance, P, k) > 0.0)):
        needs_factor = trusted & (inflation > limits.inflation_for_cholesky_qr2)
        mode = PRECONDITIONED if bits(needs_factor) else RESIDUALS
        gather_moments(data, S, B, first, count, mode)
        newton_step(B, P, k, mode)

    verdict = where(dead > 0.0, float(RANK_DEFICIENT), float(FULL_RANK))
    verdict = where(trusted, verdict, float(NEEDS_QR))
    verdict = where(finite, verdict, float(NEEDS_QR if limits.may_overflow else INVALID))
    verdict = where(bad_ridge == 0.0, verdict, float(INVALID))
    return Outcome(verdict, has_null_space & (verdict == float(NEEDS_QR)), mode)


@inlined
def _put(out: Buffer, problem: int, source: Pointer, b: int, is_solved: bool) -> None:
    target, i = as_doubles(out.array[0]) + problem * out.size, 0
    while i < out.size:
        target[i] = as_doubles(source)[i * LANES + b] if is_solved else 0.0
        i += 1


@inlined
def _store(out: SolutionOutputs, B: Bundle, problem: int, b: int, verdict: int) -> None:
    """The results in lane b."""
    is_solved = verdict != NEEDS_QR and verdict != INVALID
    as_bytes(out.verdict.array[0])[problem] = verdict
    _put(out.coef, problem, B.coef, b, is_solved)
    if out.inverse_factor.size:
        for j in range(out.rss.size):
            B.rss[j] = where(B.rss[j] > 0.0, B.rss[j], 0.0)
        _put(out.inverse_factor, problem, B.F, b, is_solved)
        _put(out.rss, problem, B.rss, b, is_solved)
        _put(out.nobs, problem, B.nobs, b, is_solved)
        _put(out.cancellation, problem, B.cancellation, b, is_solved)
        rank_mask = as_bytes(out.rank_mask.array[0]) + problem * out.rank_mask.size
        for i in range(out.rank_mask.size):
            rank_mask[i] = as_doubles(B.diagonal)[i * LANES + b] != 0


def solve_stack(frame: int, begin: int, end: int) -> int:
    call = unpack(frame, Call)
    data, out, limits = open_rows(call.rows, call.out.coef), call.out, call.tolerances
    P, k = data.L.P, data.L.k
    memory = allocate(scratch_size(data.L) + bundle_size(P, k))
    if is_null(memory):
        return NO_MEMORY
    S = carve(memory, data.L)
    B = carve_bundle(S.end, P, k)
    for first in range(begin, end, LANES):
        count = min(LANES, end - first)
        if first == begin or call.ridge.problems > 1:
            load_lanes(B.ridge, call.ridge, P, data.batch, first, count)
        if first == begin or call.rank_tolerance.problems > 1:
            load_lanes(B.rank_tolerance, call.rank_tolerance, np.int64(1), data.batch, first, count)
        gather_plain_moments(data, S, B, first, count)
        verdict, may_be_singular, mode = _solve_bundle(data, S, B, limits, first, count)
        left = bits(may_be_singular)
        lanes, solved = (1 << count) - 1 - left, 0
        while True:  # twice if any may be singular, so that the stores are compiled only once
            for b in range(count):
                if lanes >> b & 1:
                    found = RANK_DEFICIENT if solved >> b & 1 else int(lane(verdict, b))
                    _store(out, B, first + b, b, found)
            if not left:
                break
            if mode != PLAIN:
                gather_moments(data, S, B, first, count, PLAIN)
            tolerance, complete = B.rank_tolerance[0], out.inverse_factor.size > 0
            B.rank_tolerance[0] = where(may_be_singular, tolerance, 0.0)
            solved = solve_singular(data, S, B, limits, (first, count), complete)
            B.rank_tolerance[0], lanes, left = tolerance, left, 0
    release(memory)
    return FINISHED


def _applies(rows: Rows, ridge: Array | None, *_: object, **__: object) -> bool:
    """Not to problems so few and so tall that the cores must share their rows.

    Nor to long ones that differ only in their ridge, whose moments need summing only once.
    """
    problems, cycles = math.prod(rows.batch_with(ridge)), rows.n * cycles_per_row(rows.P, rows.k)
    if problems > 2 * math.prod(rows.batch) and cycles > CYCLES_TO_FACTOR_APART * rows.num_groups:
        return False
    splits = split_count(problems, rows.n * (rows.P + rows.k))
    return rows.P <= MOST_COLUMNS and rows.k <= MOST_TARGETS and splits < 4


@passes.refined_solve.kernel("cpu", understands=ANY_ROWS, applies=_applies)
def refined_solve(
    rows: Rows,
    ridge: Array | None,
    rank_tolerance: Array | None,
    *,
    tolerances: Tolerances,
    complete: bool,
) -> Solution | Coefficients:
    P, k, batch = rows.P, rows.k, rows.batch_with(ridge, rank_tolerance)
    outputs = solution_outputs(P, k, complete)
    call = Call(row_arguments(rows), ridge, rank_tolerance, tolerances, outputs)
    cycles = 100 + (rows.n // rows.num_groups + P) * cycles_per_row(P, k)
    # A small batch leaves lanes empty so that all threads have work, the more so if P is small.
    bundle = LANES if math.prod(batch) >= 8 * LANES else min(LANES, max(1, P // 16))
    return launch(solve_stack, call, batch, cycles=cycles, bundle=bundle).out.solved()
