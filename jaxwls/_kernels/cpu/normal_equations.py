"""The steps of solving the normal equations for a bundle of problems, one in each lane."""

from typing import NamedTuple

from ..tolerances import Tolerances
from . import in_lanes
from .accumulate import PLAIN, PRECONDITIONED, RESIDUALS, Spacing, accumulate, set_transform
from .bundles import apply_factor, dot, four_dots, larger_ratio, scale_and_norm
from .compiler import routine
from .row_buffers import RowBuffers, row_range
from .simd import (
    LANES,
    Lanes,
    Pointer,
    Vectors,
    as_doubles,
    as_vectors,
    inlined,
    splat,
    sqrt,
    where,
)
from .tiles import Scratch

# Sums in lanes are not blocked, so their rounding error grows faster with the rows.
LONGEST_IN_LANES = 4096


class Bundle(NamedTuple):
    """Matrices whose entries are `Lanes`."""

    gram: Vectors
    F: Vectors  # the inverse factor
    lower: Vectors  # the factor itself
    cross: Vectors
    coef: Vectors
    step: Vectors
    rss: Vectors
    squares: Vectors
    ridge: Vectors
    diagonal: Vectors
    nobs: Vectors
    cancellation: Vectors
    rank_tolerance: Vectors
    spare: Vectors


@inlined
def bundle_size(P: int, k: int) -> int:
    """In doubles. The spare part serves `in_lanes`, and later three values for each column."""
    spare = LANES * (in_lanes.ADDRESS_REGISTERS + 3 * P) + in_lanes.SCRATCH
    return LANES * (3 * P * (P + k) + 2 * (P + k) + 3) + spare


@inlined
def carve_bundle(memory: Pointer, P: int, k: int) -> Bundle:
    square = as_vectors(memory)
    tall = square + 3 * P * P
    by_target = tall + 3 * P * k
    by_column = by_target + 2 * k
    return Bundle(
        gram=square,
        F=square + P * P,
        lower=square + 2 * P * P,
        cross=tall,
        coef=tall + P * k,
        step=tall + 2 * P * k,
        rss=by_target,
        squares=by_target + k,
        ridge=by_column,
        diagonal=by_column + P,
        nobs=by_column + 2 * P,
        cancellation=by_column + (2 * P + 1),
        rank_tolerance=by_column + (2 * P + 2),
        spare=by_column + (2 * P + 3),
    )


@inlined
def eliminate(L: Pointer, F: Pointer, j: int, inverse: Lanes, P: int) -> None:
    """Finish column j of the Cholesky factor L, which holds that of the matrix, and of F = L⁻ᵀ."""
    row, rest = L + j * P, P - (P - j - 1) % 4
    for i in range(j + 1, rest, 4):
        to = L + (i * P + j)
        a, b, c, d = four_dots(L + i * P, P, 1, row, 1, j)
        to[0], to[P] = (to[0] - a) * inverse, (to[P] - b) * inverse
        to[2 * P], to[3 * P] = (to[2 * P] - c) * inverse, (to[3 * P] - d) * inverse
    for i in range(rest, P):
        L[i * P + j] = (L[i * P + j] - dot(L + i * P, 1, row, 1, j)) * inverse

    F[j * P + j], scale = inverse, 0.0 - inverse
    for i in range(0, j - 3, 4):
        to = F + (i * P + j)
        a, b, c, d = four_dots(F + (i * P + i), P, 1, row + i, 1, j - i)
        to[0], to[P], to[2 * P], to[3 * P] = a * scale, b * scale, c * scale, d * scale
    for i in range(j & -4, j):
        F[i * P + j] = dot(F + (i * P + i), 1, row + i, 1, j - i) * scale
    for i in range(j + 1, P):
        F[i * P + j] = splat(0.0)


@routine
def factor(G: Vectors, L: Vectors, F: Vectors, P: int) -> int:
    """From the lower triangle of G, which may be L."""
    for j in range(P):
        for i in range(j, P):
            L[i * P + j] = G[i * P + j]
        row = L + j * P
        eliminate(L, F, j, 1.0 / sqrt(row[j] - dot(row, 1, row, 1, j)), P)
    return 0


@routine
def gather_moments(
    data: RowBuffers, S: Scratch, B: Bundle, first: int, count: int, mode: int
) -> int:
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
    return 0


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


@inlined
def gather_plain_moments(data: RowBuffers, S: Scratch, B: Bundle, first: int, count: int) -> None:
    is_plain = data.bounds.size + data.X_columns + data.y_columns == 0
    is_narrow = data.L.P + data.L.k <= in_lanes.MOST_COLUMNS and data.n <= LONGEST_IN_LANES
    if is_plain and is_narrow and 2 * count > LANES:
        _gather_in_lanes(data, B, first, count)
    else:
        gather_moments(data, S, B, first, count, PLAIN)
    for j in range(data.L.k):
        B.squares[j] = B.rss[j]


@routine
def newton_step(B: Bundle, P: int, k: int, mode: int) -> int:
    """Move `coef` to the minimum, given the moments of the residuals at `coef`."""
    for i in range(P):
        for j in range(k):
            of_ridge = 0.0 - B.ridge[i] * B.coef[i * k + j]
            B.step[i * k + j] = (
                of_ridge if mode == PRECONDITIONED else of_ridge + B.cross[i * k + j]
            )
    apply_factor(B.step, B.F, True, B.step, P, k)
    if mode == PRECONDITIONED:
        for i in range(P):
            for t in range(i + 1):
                B.lower[t] = B.ridge[t] * B.F[t * P + i]
            for j in range(i + 1):
                B.gram[i * P + j] += dot(B.lower, 1, B.F + j, P, j + 1)
            B.gram[i * P + i] = where(B.diagonal[i] == 0.0, 1.0, B.gram[i * P + i])
            for j in range(k):
                B.step[i * k + j] += B.cross[i * k + j]
        factor(B.gram, B.gram, B.lower, P)
        apply_factor(B.step, B.lower, True, B.step, P, k)
        apply_factor(B.lower, B.F, False, B.lower, P, P)
        for i in range(P * P):
            B.F[i] = B.lower[i]
    for j in range(k):
        B.rss[j] -= dot(B.step + j, k, B.step + j, k, P)
    apply_factor(B.step, B.F, False, B.step, P, k)
    for i in range(P):
        for j in range(k):
            step, coef = B.step[i * k + j], B.coef[i * k + j]
            B.rss[j] -= B.ridge[i] * step * (2.0 * coef + step)
            B.coef[i * k + j] = coef + step
    return 0


@inlined
def first_step(B: Bundle, P: int, k: int) -> None:
    for i in range(P * k):
        B.coef[i] = splat(0.0)
    for j in range(k):
        B.rss[j] = B.squares[j]
    newton_step(B, P, k, PLAIN)


@inlined
def judge(
    B: Bundle, limits: Tolerances, inflation: Lanes, variance: Lanes, P: int, k: int
) -> Lanes:
    """Note the cancellation. Return 1 where the coefficients need refinement, else 0."""
    ratio, is_inexact = splat(0.0), inflation > limits.inflation_for_refinement
    for j in range(k):
        scale, norm = scale_and_norm(B.squares[j], B.coef + j, k, B.diagonal, P)
        ratio = larger_ratio(ratio, scale, B.rss[j])
        is_inexact = is_inexact | (B.rss[j] < scale * limits.least_rss_share)
        is_inexact = is_inexact | (inflation * variance * scale * limits.drift > norm)
    B.cancellation[0] = inflation + ratio
    return where(is_inexact, 1.0, 0.0)
