"""Both passes of Cholesky for a stack of small problems, in one kernel.

Moments are added up one problem at a time. `LANES` problems are then factored together, one in
each lane, and refined while their rows are still in cache.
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
from . import in_lanes
from .accumulate import PLAIN, PRECONDITIONED, RESIDUALS, Spacing, accumulate, set_transform
from .buffers import Buffer, entry
from .bundles import dot, inflations, larger_ratio, scale_and_norm
from .calls import Input, launch, split_count, unpack
from .handler import FINISHED, NO_MEMORY
from .row_buffers import (
    ANY_ROWS,
    RowArguments,
    RowBuffers,
    cycles_per_row,
    open_rows,
    row_arguments,
    row_range,
)
from .simd import (
    LANES,
    Lanes,
    Pointer,
    allocate,
    as_bytes,
    as_doubles,
    as_vectors,
    bits,
    inlined,
    is_null,
    jitable,
    lane,
    leading,
    read_one,
    release,
    splat,
    sqrt,
    where,
)
from .solutions import SolutionOutputs, solution_outputs
from .tiles import Scratch, carve, scratch_size

MOST_COLUMNS, MOST_TARGETS = 160, 64  # beyond these, a bundle of problems outgrows the cache
# Sums in lanes are not blocked, so their rounding error grows faster with the rows.
LONGEST_IN_LANES = 4096


class Call(NamedTuple):
    rows: RowArguments
    ridge: Input
    tolerances: Tolerances
    out: SolutionOutputs


class Bundle(NamedTuple):
    """Matrices whose entries are `Lanes`."""

    gram: Pointer
    F: Pointer  # the inverse factor
    correction: Pointer
    cross: Pointer
    coef: Pointer
    step: Pointer
    rss: Pointer
    squares: Pointer
    ridge: Pointer
    diagonal: Pointer
    nobs: Pointer
    cancellation: Pointer
    spare: Pointer  # for `in_lanes`


@inlined
def _bundle(memory: Pointer, P: int, k: int) -> Bundle:
    square = as_vectors(memory)
    tall = square + 3 * P * P
    by_target = tall + 3 * P * k
    by_column = by_target + 2 * k
    return Bundle(
        gram=square,
        F=square + P * P,
        correction=square + 2 * P * P,
        cross=tall,
        coef=tall + P * k,
        step=tall + 2 * P * k,
        rss=by_target,
        squares=by_target + k,
        ridge=by_column,
        diagonal=by_column + P,
        nobs=by_column + 2 * P,
        cancellation=by_column + (2 * P + 1),
        spare=by_column + (2 * P + 2),
    )


@jitable
def _apply(out: Pointer, F: Pointer, transpose: bool, v: Pointer, P: int, k: int) -> None:
    """out = Fv or F'v for upper triangular F, in an order that lets `out` be `v`."""
    for turn in range(P):
        i = P - 1 - turn if transpose else turn
        for j in range(k):
            if transpose:
                out[i * k + j] = dot(F + i, P, v + j, k, i + 1)
            else:
                out[i * k + j] = dot(F + (i * P + i), 1, v + (i * k + j), k, P - i)


@jitable
def _factor(G: Pointer, F: Pointer, P: int) -> None:
    """F = L⁻ᵀ for the Cholesky factor L, which overwrites the lower triangle of G."""
    for j in range(P):
        row = G + j * P
        inverse = 1.0 / sqrt(row[j] - dot(row, 1, row, 1, j))
        F[j * P + j] = inverse
        for i in range(j + 1, P):
            G[i * P + j] = (G[i * P + j] - dot(G + i * P, 1, row, 1, j)) * inverse
            F[i * P + j] = splat(0.0)
        for i in range(j):
            F[i * P + j] = (0.0 - dot(row + i, 1, F + (i * P + i), 1, j - i)) * inverse


@jitable
def _gather_moments(
    data: RowBuffers, S: Scratch, B: Bundle, first: int, count: int, mode: int
) -> None:
    L = data.L
    P, k = L.P, L.k
    for b in range(count):
        band = 0
        if mode != PLAIN:
            F, coef = as_doubles(B.F) + b, as_doubles(B.coef) + b
            band = set_transform(L, S, F, coef, mode == PRECONDITIONED, Spacing(k, LANES))
        as_doubles(B.nobs)[b] = accumulate(row_range(data, first + b), L, S, mode, band)
        gram, cross, rss = as_doubles(B.gram) + b, as_doubles(B.cross) + b, as_doubles(B.rss) + b
        if mode != RESIDUALS:
            for i in range(P):
                for j in range(i + 1):
                    gram[(i * P + j) * LANES] = S.moments[i * L.width + j]
        for j in range(k):
            rss[j * LANES] = S.squares[j]
            for i in range(P):
                cross[(i * k + j) * LANES] = S.moments[(P + j) * L.width + i]


@inlined
def _gather_in_lanes(data: RowBuffers, B: Bundle, first: int, count: int) -> None:
    P, k, addresses, found = (
        data.L.P,
        data.L.k,
        as_doubles(B.spare),
        B.spare + in_lanes.ADDRESS_REGISTERS,
    )
    in_lanes.locate(addresses, data, first, count)
    dtypes = data.X.array[1], data.y.array[1], data.w.array[1]
    in_lanes.add_lanes(as_doubles(found), addresses, dtypes, data.n, data.L)
    B.nobs[0] = found[0]
    for i in range(P + k):
        row = found + (1 + i * in_lanes.MOST_COLUMNS)
        for j in range(min(i + 1, P)):
            if i < P:
                B.gram[i * P + j] = row[j]
            else:
                B.cross[j * k + i - P] = row[j]
        if i >= P:
            B.rss[i - P] = row[i]


@jitable
def _newton_step(B: Bundle, P: int, k: int, mode: int) -> None:
    """Move `coef` to the minimum, given the moments of the residuals at `coef`."""
    for i in range(P):
        for j in range(k):
            of_ridge = 0.0 - B.ridge[i] * B.coef[i * k + j]
            B.step[i * k + j] = (
                of_ridge if mode == PRECONDITIONED else of_ridge + B.cross[i * k + j]
            )
    _apply(B.step, B.F, True, B.step, P, k)
    if mode == PRECONDITIONED:
        for i in range(P):
            for t in range(i + 1):
                B.correction[t] = B.ridge[t] * B.F[t * P + i]
            for j in range(i + 1):
                B.gram[i * P + j] += dot(B.correction, 1, B.F + j, P, j + 1)
            B.gram[i * P + i] = where(B.diagonal[i] == 0.0, 1.0, B.gram[i * P + i])
            for j in range(k):
                B.step[i * k + j] += B.cross[i * k + j]
        _factor(B.gram, B.correction, P)
        _apply(B.step, B.correction, True, B.step, P, k)
        _apply(B.correction, B.F, False, B.correction, P, P)
        for i in range(P * P):
            B.F[i] = B.correction[i]
    for j in range(k):
        B.rss[j] -= dot(B.step + j, k, B.step + j, k, P)
    _apply(B.step, B.F, False, B.step, P, k)
    for i in range(P):
        for j in range(k):
            step, coef = B.step[i * k + j], B.coef[i * k + j]
            B.rss[j] -= B.ridge[i] * step * (2.0 * coef + step)
            B.coef[i * k + j] = coef + step


@jitable
def _solve_bundle(
    data: RowBuffers, S: Scratch, B: Bundle, limits: Tolerances, first: int, count: int
) -> Lanes:
    """Solve `count` problems and return their verdicts."""
    P, k = data.L.P, data.L.k
    plain = data.bounds.size + data.X_columns + data.y_columns == 0
    if (
        plain
        and P + k <= in_lanes.MOST_COLUMNS
        and 2 * count > LANES
        and data.n <= LONGEST_IN_LANES
    ):
        _gather_in_lanes(data, B, first, count)
    else:
        _gather_moments(data, S, B, first, count, np.int64(PLAIN))
    zero = splat(0.0)
    size, tiny, dead, bad_ridge = zero, zero, zero, zero
    for i in range(P):
        diagonal = B.diagonal[i] = B.gram[i * P + i] + B.ridge[i]
        size += diagonal
        bad_ridge += where(B.ridge[i] < 0.0, 1.0, B.ridge[i] * 0.0)
        dead += where(diagonal == 0.0, 1.0, 0.0)
        tiny += where((diagonal > 0.0) & (diagonal < limits.smallest_moment), 1.0, 0.0)
        B.gram[i * P + i] = where(diagonal == 0.0, 1.0, diagonal)
    _factor(B.gram, B.F, P)
    inflation, variance = inflations(B.F, B.diagonal, P)
    for i in range(P * k):
        B.coef[i] = zero
    for j in range(k):
        size += B.rss[j]
        B.squares[j] = B.rss[j]
    _newton_step(B, P, k, np.int64(PLAIN))

    finite = size * 0.0 == 0.0
    trusted = finite & (inflation < limits.inflation_for_qr) & (tiny == 0.0) & (bad_ridge == 0.0)
    needs_factor = inflation > limits.inflation_for_cholesky_qr2
    is_inexact = inflation > limits.inflation_for_refinement
    ratio = zero
    for j in range(k):
        scale, norm = scale_and_norm(B.squares[j], B.coef + j, k, B.diagonal, P)
        ratio = larger_ratio(ratio, scale, B.rss[j])
        is_inexact = is_inexact | (B.rss[j] < scale * limits.least_rss_share)
        is_inexact = is_inexact | (inflation * variance * scale * limits.drift > norm)
    B.cancellation[0] = inflation + ratio
    if bits(is_inexact & trusted & leading(count)):
        mode = PRECONDITIONED if bits(needs_factor & trusted & leading(count)) else RESIDUALS
        _gather_moments(data, S, B, first, count, mode)
        _newton_step(B, P, k, mode)

    verdict = where(dead > 0.0, float(RANK_DEFICIENT), float(FULL_RANK))
    verdict = where(trusted, verdict, float(NEEDS_QR))
    verdict = where(finite, verdict, float(NEEDS_QR if limits.may_overflow else INVALID))
    return where(bad_ridge == 0.0, verdict, float(INVALID))


@jitable
def _scatter(out: Buffer, source: Pointer, verdict: Lanes, first: int, count: int) -> None:
    for b in range(count):
        target = as_doubles(out.array[0]) + (first + b) * out.size
        solved, i = lane(verdict, b) == FULL_RANK or lane(verdict, b) == RANK_DEFICIENT, 0
        while i < out.size:
            target[i] = as_doubles(source)[i * LANES + b] if solved else 0.0
            i += 1


def solve_stack(frame: int, begin: int, end: int) -> int:
    call = unpack(frame, Call)
    data, out = open_rows(call.rows, call.out.coef), call.out
    P, k = data.L.P, data.L.k
    registers = 3 * P * (P + k) + 2 * (P + k + 1) + in_lanes.ADDRESS_REGISTERS
    memory = allocate(scratch_size(data.L) + LANES * registers + in_lanes.SCRATCH)
    if is_null(memory):
        return NO_MEMORY
    S = carve(memory, data.L)
    B = _bundle(S.end, P, k)
    for first in range(begin, end, LANES):
        count = min(LANES, end - first)
        for i in range(P):
            B.ridge[i] = splat(0.0)
        if call.ridge.size:
            for b in range(count):
                ridge = entry(call.ridge, data.batch, first + b)
                for i in range(P):
                    as_doubles(B.ridge + i)[b] = read_one(ridge, i)
        verdict = _solve_bundle(data, S, B, call.tolerances, first, count)
        _scatter(out.coef, B.coef, verdict, first, count)
        for b in range(count):
            as_bytes(out.verdict.array[0])[first + b] = np.int8(lane(verdict, b))
        if out.inverse_factor.size:
            for j in range(k):
                B.rss[j] = where(B.rss[j] > 0.0, B.rss[j], 0.0)
            _scatter(out.inverse_factor, B.F, verdict, first, count)
            _scatter(out.rss, B.rss, verdict, first, count)
            _scatter(out.nobs, B.nobs, verdict, first, count)
            _scatter(out.cancellation, B.cancellation, verdict, first, count)
            rank_mask = as_bytes(out.rank_mask.array[0]) + first * P
            for b in range(count):
                for i in range(P):
                    rank_mask[b * P + i] = lane(B.diagonal[i], b) != 0
    release(memory)
    return FINISHED


def _applies(rows: Rows, ridge: Array | None, **_: object) -> bool:
    """Not to problems so few and so tall that the cores must share their rows."""
    splits = split_count(math.prod(rows.batch_with(ridge)), rows.n * (rows.P + rows.k))
    return rows.P <= MOST_COLUMNS and rows.k <= MOST_TARGETS and splits < 4


@passes.refined_solve.kernel("cpu", understands=ANY_ROWS, applies=_applies)
def refined_solve(
    rows: Rows, ridge: Array | None, *, tolerances: Tolerances, complete: bool
) -> Solution | Coefficients:
    P, k, batch = rows.P, rows.k, rows.batch_with(ridge)
    call = Call(row_arguments(rows), ridge, tolerances, solution_outputs(P, k, complete))
    cycles = 100 + (rows.n // rows.num_groups + P) * cycles_per_row(P, k)
    # A small batch leaves lanes empty so that all threads have work, the more so if P is small.
    bundle = LANES if math.prod(batch) >= 8 * LANES else min(LANES, max(1, P // 16))
    return launch(solve_stack, call, batch, cycles=cycles, bundle=bundle).out.solved()
