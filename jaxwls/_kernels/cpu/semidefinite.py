"""Cholesky for a bundle of singular problems. `portable/semidefinite.py` explains the method.

Each lane has its own order of columns, with the basic ones first. So the factor stays triangular,
and the loops are only as long as the ranks ask.
"""

from typing import NamedTuple

import numpy as np

from ..tolerances import LEAST_PIVOT, MOST_MEAN_INFLATION, Tolerances
from .accumulate import RESIDUALS
from .bundles import dot, inflations
from .compiler import routine
from .normal_equations import Bundle, eliminate, first_step, gather_moments, judge, newton_step
from .row_buffers import RowBuffers, row_range
from .simd import (
    LANES,
    Lanes,
    Mask,
    Pointer,
    as_doubles,
    bits,
    inlined,
    jitable,
    lane,
    largest,
    load,
    maximum,
    splat,
    sqrt,
    total,
    where,
)
from .tiles import Scratch, fill


class Ranks(NamedTuple):
    each: Lanes
    least: int  # of the lanes that matter
    most: int


@inlined
def _swap(values: Pointer, a: int, b: int) -> None:
    values[a * LANES], values[b * LANES] = values[b * LANES], values[a * LANES]


@jitable
def _pivoted_factor(B: Bundle, P: int, ones: int, wanted: Mask) -> Ranks:
    """F is zero beyond the rank. The columns' order is left in the spare part."""
    order, shares, L = B.spare, B.spare + P, B.lower
    for i in range(P):
        order[i], shares[i] = splat(float(i)), where(B.diagonal[i] > 0.0, 1.0, 0.0)
    for i in range(P * P):
        B.F[i] = splat(0.0)
    rank, goes_on = splat(0.0), wanted
    for t in range(P):
        best, share = splat(float(t)), shares[t]
        for i in range(t + 1, P if t >= ones else 0):
            best, share = where(shares[i] > share, float(i), best), maximum(shares[i], share)
        goes_on = goes_on & (share > LEAST_PIVOT) & (B.nobs[0] > float(t))
        if not bits(goes_on):
            break
        for b in range(LANES):
            own, columns, gram = as_doubles(L) + b, as_doubles(order) + b, as_doubles(B.gram) + b
            other = int(lane(best, b))
            for j in range(t):
                _swap(own, t * P + j, other * P + j)
            _swap(columns, t, other)
            _swap(as_doubles(shares) + b, t, other)
            _swap(as_doubles(B.diagonal) + b, t, other)
            pivot = int(columns[t * LANES])
            for i in range(t, P):
                column = int(columns[i * LANES])
                own[(i * P + t) * LANES] = gram[
                    (max(column, pivot) * P + min(column, pivot)) * LANES
                ]
        eliminate(L, B.F, t, where(goes_on, 1.0 / sqrt(share * B.diagonal[t]), 0.0), P)
        for i in range(t + 1, P):
            part = L[i * P + t] * L[i * P + t] / B.diagonal[i]
            shares[i] = where(B.diagonal[i] > 0.0, shares[i] - part, 0.0)
        rank += where(goes_on, 1.0, 0.0)
    least = -largest(where(wanted, 0.0 - rank, -np.inf))
    return Ranks(rank, int(least), int(largest(rank)))


@jitable
def _reorder(B: Bundle, matrix: Pointer, P: int, width: int, to_pivoted: bool) -> None:
    """Put the rows of a matrix in the pivots' order, or back in the columns'."""
    order, old = as_doubles(B.spare), B.spare + 2 * P
    for j in range(width):
        for i in range(P):
            old[i] = matrix[i * width + j]
        for b in range(LANES):
            for i in range(P):
                column = int(order[i * LANES + b])
                to, source = (i, column) if to_pivoted else (column, i)
                as_doubles(matrix)[(to * width + j) * LANES + b] = as_doubles(old)[
                    source * LANES + b
                ]


@jitable
def _null_vectors(
    B: Bundle, limits: Tolerances, ranks: Ranks, inflation: Lanes, P: int, ones: int
) -> Mask:
    """Put them in F's columns beyond the rank. Return where they are accurate enough."""
    F, diagonal, tolerance = B.F, B.diagonal, B.rank_tolerance[0]
    rounding = limits.null_space_rounding * inflation
    data_noise = where(ranks.each < B.nobs[0], tolerance * tolerance * inflation, 0.0)
    lowest, highest, doubts = splat(np.inf), splat(0.0), splat(0.0)
    for j in range(ranks.least, P):
        is_null, basic, length = ranks.each < j + 0.5, min(j, ranks.most), diagonal[j]
        for i in range(basic):
            entry = 0.0 - dot(F + (i * P + i), 1, B.lower + (j * P + i), 1, basic - i)
            F[i * P + j] = where(is_null, entry, F[i * P + j])
            length += entry * entry * diagonal[i]
        F[j * P + j] = where(is_null, 1.0, F[j * P + j])
        for i in range(j + 1):
            size = F[i * P + j] * F[i * P + j] * diagonal[i]
            is_involved = is_null & (size > rounding * rounding * length)
            if i >= ones:
                highest = where(is_involved, maximum(diagonal[i], highest), highest)
                lowest = where(is_involved & (diagonal[i] < lowest), diagonal[i], lowest)
            if i < j:
                is_noise = is_null & (
                    size < maximum(rounding * rounding * length, data_noise * diagonal[j])
                )
                doubts += where(is_involved & is_noise, 1.0, 0.0)
                F[i * P + j] = where(is_noise, 0.0, F[i * P + j])
    most = where(doubts > 0.0, MOST_MEAN_INFLATION * P, limits.inflation_for_null_space)
    return inflation * maximum(highest / lowest, splat(1.0)) < most


@jitable
def _rows_agree(data: RowBuffers, S: Scratch, B: Bundle, problem: int, b: int, rank: int) -> bool:
    """Whether each row of the problem in lane b is orthogonal to each of its null vectors."""
    L, rows, tolerance = data.L, row_range(data, problem), lane(B.rank_tolerance[0], b)
    order, F = as_doubles(B.spare) + b, as_doubles(B.F) + b
    for j in range(rank, L.P):
        for i in range(L.width):
            place = int(order[i * LANES]) if i < L.P else i
            S.transform[j * L.stride + place] = F[(i * L.P + j) * LANES] if i < L.P else 0.0
    for at in range(rows.begin, rows.end, L.height):
        count, excess = min(L.height, rows.end - at), 0.0
        fill(rows, at, count, L, S)
        for j in range(rank, L.P):
            for i in range(count):
                sums = squares = splat(0.0)
                for c in range(0, L.P, LANES):
                    null = load(S.transform + (j * L.stride + c))
                    terms = where(null == 0.0, 0.0, null * load(S.tile + (i * L.stride + c)))
                    sums, squares = sums + terms, squares + terms * terms
                excess = max(excess, total(sums * total(sums) - squares * (tolerance * tolerance)))
        if excess > 0:
            return False
    return True


@jitable
def _remove_part(
    along: Pointer, v: Pointer, step: int, rows: tuple[int, int], P: int, is_null: Mask
) -> None:
    """Make v orthogonal to a unit column of F, in the `rows` from the first slope to its end."""
    first, end = rows
    amount = where(is_null, dot(along + first * P, P, v + first * step, step, end - first), 0.0)
    for i in range(end):
        v[i * step] -= amount * along[i * P]


@jitable
def _to_least_norm(B: Bundle, ranks: Ranks, P: int, k: int, ones: int, complete: bool) -> None:
    """Modified Gram-Schmidt on the null vectors, which takes their part out of all else too."""
    for j in range(ranks.least, P):
        is_null, along, rows = ranks.each < j + 0.5, B.F + j, (ones, j + 1)
        squares = dot(along + ones * P, P, along + ones * P, P, j + 1 - ones)
        scale = where(is_null, 1.0 / sqrt(squares), 1.0)
        for i in range(j + 1):
            along[i * P] *= scale
        for c in range(P):
            if c > j or (complete and c < min(j, ranks.most)):
                _remove_part(along, B.F + c, P, rows, P, is_null)
        for c in range(k):
            _remove_part(along, B.coef + c, k, rows, P, is_null)


@routine
def solve_singular(
    data: RowBuffers,
    S: Scratch,
    B: Bundle,
    limits: Tolerances,
    problems: tuple[int, int],
    complete: bool,
) -> int:
    """From the plain moments, for the lanes that have a rank tolerance.

    Returns a bit for each lane that is solved. The diagonal is left as the rank mask.
    """
    wanted = B.rank_tolerance[0] > 0.0
    (first, count), P, k, ones = problems, data.L.P, data.L.k, data.L.ones
    pivoted, as_given = np.bool_(True), np.bool_(False)
    ranks = _pivoted_factor(B, P, ones, wanted)
    inflation, variance = inflations(B.F, B.diagonal, P)
    wanted = wanted & (ranks.each < float(P)) & (inflation < limits.inflation_for_null_space)
    if not bits(wanted):
        return 0
    _reorder(B, B.cross, P, k, pivoted)
    first_step(B, P, k)
    has_residuals = ranks.each < B.nobs[0]
    for j in range(k):  # a fit through all its rows needs no second pass for its rss
        B.rss[j] = where(has_residuals, B.rss[j], np.inf)
    if bits(wanted & (judge(B, limits, inflation, variance, P, k) > 0.0)):
        _reorder(B, B.coef, P, k, as_given)
        gather_moments(data, S, B, first, count, RESIDUALS)
        _reorder(B, B.coef, P, k, pivoted)
        _reorder(B, B.cross, P, k, pivoted)
        newton_step(B, P, k, RESIDUALS)
    B.cancellation[0] = where(has_residuals, B.cancellation[0], np.inf)
    for j in range(k):
        B.rss[j] = where(has_residuals, B.rss[j], 0.0)

    solved = bits(wanted & _null_vectors(B, limits, ranks, inflation, P, ones))
    for b in range(count):
        is_in_doubt = (solved & bits(has_residuals)) >> b & 1
        if is_in_doubt and not _rows_agree(data, S, B, first + b, b, int(lane(ranks.each, b))):
            solved -= 1 << b
    _to_least_norm(B, ranks, P, k, ones, complete)
    _reorder(B, B.coef, P, k, as_given)
    _reorder(B, B.F, P, P if complete else 0, as_given)
    for i in range(P):
        B.diagonal[i] = where(ranks.each > float(i), 1.0, 0.0)
    return solved
