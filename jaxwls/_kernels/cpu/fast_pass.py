"""The whole fast pass for a stack of small problems; `_kernels/portable.py` states it in JAX.

Moments are added up one problem at a time. `LANES` problems are then factored together, one in
each lane, and refined while their rows are still in cache.
"""

from typing import NamedTuple

import numpy as np
from jax import Array

from ..._problem import INVALID_INPUT, OK, RANK_DEFICIENT, UNSETTLED, Problem, Solution
from ..limits import SMALLEST_MOMENT, limits
from . import narrow
from .bundles import dot, inflations
from .operands import EXTRA, Data, cycles_per_row, launch_on, open_data, rows_of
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
    jitable,
    lane,
    leading,
    read_one,
    release,
    splat,
    sqrt,
    where,
)
from .sums import PLAIN, RESIDUALS, WHITENED, accumulate, set_transform
from .tiles import Scratch, carve, scratch_size
from .xla import Buffer, entry, operand, result

TRUST, WHITEN, REFINE, CANCELLATION, DRIFT, OVERFLOW = range(6)  # the fields of `Limits`
# Sums in lanes are not blocked, so their rounding error grows faster with the rows.
LONGEST_IN_LANES = 4096


class Bundle(NamedTuple):
    """Matrices whose entries are `Lanes`."""

    gram: Pointer
    basis: Pointer
    correction: Pointer
    cross: Pointer
    coef: Pointer
    step: Pointer
    rss: Pointer
    squares: Pointer
    ridge: Pointer
    diagonal: Pointer
    nobs: Pointer
    spare: Pointer  # for `narrow`


@inlined
def _bundle(memory: Pointer, P: int, k: int) -> Bundle:
    a = as_vectors(memory)
    b = a + 3 * P * P
    c = b + 3 * P * k
    d = c + 2 * k
    square, tall = (a, a + P * P, a + 2 * P * P), (b, b + P * k, b + 2 * P * k)
    return Bundle(*(square + tall + (c, c + k, d, d + P, d + 2 * P, d + (2 * P + 1))))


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
def _gather_moments(data: Data, S: Scratch, B: Bundle, first: int, count: int, mode: int) -> None:
    L = data.L
    P, k = L.columns, L.k
    for b in range(count):
        band = 0
        if mode != PLAIN:
            basis, coef = as_doubles(B.basis) + b, as_doubles(B.coef) + b
            band = set_transform(L, S, basis, coef, (np.int64(mode == WHITENED), k, LANES + 0))
        as_doubles(B.nobs)[b] = accumulate(rows_of(data, first + b), L, S, mode, band)
        gram, cross, rss = as_doubles(B.gram) + b, as_doubles(B.cross) + b, as_doubles(B.rss) + b
        for i in range(P if mode != RESIDUALS else 0):
            for j in range(i + 1):
                gram[(i * P + j) * LANES] = S.moments[i * L.width + j]
        for j in range(k):
            rss[j * LANES] = S.squares[j]
            for i in range(P):
                cross[(i * k + j) * LANES] = S.moments[(P + j) * L.width + i]


@inlined
def _gather_in_lanes(data: Data, B: Bundle, first: int, count: int) -> None:
    P, k, addresses, found = data.L.columns, data.L.k, as_doubles(B.spare), B.spare + 7
    narrow.locate(addresses, data, first, count)
    dtypes = data.X.array[1], data.y.array[1], data.w.array[1]
    narrow.add_lanes(as_doubles(found), addresses, dtypes, data.n, data.L)
    B.nobs[0] = found[0]
    for i in range(P + k):
        row = found + (1 + i * narrow.MOST_COLUMNS)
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
            pull = 0.0 - B.ridge[i] * B.coef[i * k + j]
            B.step[i * k + j] = pull if mode == WHITENED else pull + B.cross[i * k + j]
    _apply(B.step, B.basis, True, B.step, P, k)
    if mode == WHITENED:
        for i in range(P):
            for t in range(i + 1):
                B.correction[t] = B.ridge[t] * B.basis[t * P + i]
            for j in range(i + 1):
                B.gram[i * P + j] += dot(B.correction, 1, B.basis + j, P, j + 1)
            B.gram[i * P + i] = where(B.diagonal[i] == 0.0, 1.0, B.gram[i * P + i])
            for j in range(k):
                B.step[i * k + j] += B.cross[i * k + j]
        _factor(B.gram, B.correction, P)
        _apply(B.step, B.correction, True, B.step, P, k)
        _apply(B.correction, B.basis, False, B.correction, P, P)
        for i in range(P * P):
            B.basis[i] = B.correction[i]
    for j in range(k):
        B.rss[j] -= dot(B.step + j, k, B.step + j, k, P)
    _apply(B.step, B.basis, False, B.step, P, k)
    for i in range(P):
        for j in range(k):
            step, coef = B.step[i * k + j], B.coef[i * k + j]
            B.rss[j] -= B.ridge[i] * step * (2.0 * coef + step)
            B.coef[i * k + j] = coef + step


@jitable
def _solve_bundle(
    data: Data, S: Scratch, B: Bundle, limit: Pointer, first: int, count: int
) -> Lanes:
    """Solve `count` problems and return their status."""
    P, k = data.L.columns, data.L.k
    plain = data.bounds.size + data.X_columns + data.y_columns == 0
    if plain and P + k <= narrow.MOST_COLUMNS and 2 * count > LANES and data.n <= LONGEST_IN_LANES:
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
        tiny += where((diagonal > 0.0) & (diagonal < SMALLEST_MOMENT), 1.0, 0.0)
        B.gram[i * P + i] = where(diagonal == 0.0, 1.0, diagonal)
    _factor(B.gram, B.basis, P)
    inflation, variance = inflations(B.basis, B.diagonal, P)
    for i in range(P * k):
        B.coef[i] = zero
    for j in range(k):
        size += B.rss[j]
        B.squares[j] = B.rss[j]
    _newton_step(B, P, k, np.int64(PLAIN))

    finite = size * 0.0 == 0.0
    trusted = finite & (inflation < limit[TRUST]) & (tiny == 0.0) & (bad_ridge == 0.0)
    whiten, rough = inflation > limit[WHITEN], inflation > limit[REFINE]
    for j in range(k):
        scale, norm = B.squares[j], zero
        for i in range(P):
            square = B.coef[i * k + j] * B.coef[i * k + j]
            scale, norm = scale + square * B.diagonal[i], norm + square
        rough = rough | (B.rss[j] < scale * limit[CANCELLATION])
        rough = rough | (inflation * variance * scale * limit[DRIFT] > norm)
    if bits(rough & trusted & leading(count)):
        mode = WHITENED if bits(whiten & trusted & leading(count)) else RESIDUALS
        _gather_moments(data, S, B, first, count, mode)
        _newton_step(B, P, k, mode)

    status = where(dead > 0.0, float(RANK_DEFICIENT), float(OK))
    status = where(trusted, status, float(UNSETTLED))
    status = where(finite, status, float(UNSETTLED if limit[OVERFLOW] else INVALID_INPUT))
    return where(bad_ridge == 0.0, status, float(INVALID_INPUT))


@jitable
def _scatter(out: Buffer, source: Pointer, status: Lanes, first: int, count: int) -> None:
    for b in range(count):
        target = as_doubles(out.array[0]) + (first + b) * out.size
        solved, i = lane(status, b) < INVALID_INPUT, 0
        while i < out.size:
            target[i] = as_doubles(source)[i * LANES + b] if solved else 0.0
            i += 1


def solve_stack(frame: int, begin: int, end: int) -> None:
    data = open_data(frame, result(frame, 0))
    P, k = data.L.columns, data.L.k
    ridge, limit = operand(frame, EXTRA), as_doubles(operand(frame, EXTRA + 1).array[0])
    registers = 3 * P * (P + k) + 2 * (P + k) + 8
    memory = allocate(scratch_size(data.L) + LANES * registers + narrow.SCRATCH)
    S = carve(memory, data.L)
    B = _bundle(S.end, P, k)
    coef, status, basis = data.batch, result(frame, 1), result(frame, 2)
    kept, rss, nobs = result(frame, 3), result(frame, 4), result(frame, 5)
    for first in range(begin, end, LANES):
        count = min(LANES, end - first)
        for i in range(P):
            B.ridge[i] = splat(0.0)
        for b in range(count if ridge.size else 0):
            penalty = entry(ridge, data.batch, first + b)
            for i in range(P):
                as_doubles(B.ridge + i)[b] = read_one(penalty, i)
        verdict = _solve_bundle(data, S, B, limit, first, count)
        _scatter(coef, B.coef, verdict, first, count)
        for b in range(count):
            as_bytes(status.array[0])[first + b] = np.int8(lane(verdict, b))
        if basis.size:
            for j in range(k):
                B.rss[j] = where(B.rss[j] > 0.0, B.rss[j], 0.0)
            _scatter(basis, B.basis, verdict, first, count)
            _scatter(rss, B.rss, verdict, first, count)
            _scatter(nobs, B.nobs, verdict, first, count)
            for b in range(count):
                for i in range(P):
                    as_bytes(kept.array[0])[(first + b) * P + i] = lane(B.diagonal[i], b) != 0
    release(memory)


def fast_pass(problem: Problem, sorted_rows: tuple[Array, Array] | None, full: bool) -> Solution:
    P, k, batch = problem.P, problem.k, problem.batch
    limit = np.array(limits(problem, full)).reshape(*(1,) * len(batch), -1)
    ridge = None if problem.ridge is None else problem.penalty()
    extras = [((P, P), np.float64), ((P,), np.bool_), ((k,), np.float64), ((), np.float64)]
    rows = problem.n // problem.num_groups
    coef, status, *rest = launch_on(
        problem,
        solve_stack,
        [((P, k), np.float64), ((), np.int8), *(e if full else None for e in extras)],
        ridge,
        limit,
        sorted_rows=sorted_rows,
        cycles=100 + (rows + P) * cycles_per_row(P, k),
        bundle=LANES if np.prod(batch) >= 8 * LANES else min(LANES, max(1, P // 16)),
    )
    return Solution(coef, status, *rest)
