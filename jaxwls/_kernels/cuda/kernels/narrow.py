"""The first pass for up to 8 columns: a few lanes to a problem, each moment in its own register.

A value is a vector with an entry for each lane, and a matrix is a tuple of them, built in order.
Row i of a lower triangle starts at i·(i + 1) / 2.
"""

import triton
import triton.language as tl

from .operands import ABSENT, MOMENTS, SOLUTION, checked_weights, load_weights, masked
from .verdict import (
    column_state,
    is_usable,
    judge,
    needs_refinement,
    read_tolerances,
    scale_over_rss,
    zero_unless,
)


@triton.jit
def _load_columns(pointer: tl.tensor, inside: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """The `COUNT` entries from each pointer on, in loads as wide as their alignment allows."""
    columns = ()
    WIDTH: tl.constexpr = 4 if COUNT % 4 == 0 else 2 if COUNT % 2 == 0 else 1
    for j in tl.static_range(0, COUNT, WIDTH):
        if WIDTH == 1:
            columns = columns + (tl.load(pointer + j, inside, 0.0),)
        else:
            offsets = j + tl.arange(0, WIDTH)[None, :]
            values = tl.load(pointer[:, None] + offsets, inside[:, None], 0.0)
            if WIDTH == 2:
                first, second = tl.split(values)
                columns = columns + (first, second)
            else:
                even, odd = tl.split(tl.reshape(values, (inside.shape[0], 2, 2)))
                first, third = tl.split(even)
                second, fourth = tl.split(odd)
                columns = columns + (first, second, third, fourth)
    return columns


@triton.jit
def _store(pointer: tl.tensor, values: tl.tuple, LANES: tl.constexpr) -> None:
    """All lanes of a problem hold all its values, so each can store a different one."""
    lane = tl.arange(0, pointer.shape[0]) % LANES
    for first in tl.static_range(0, len(values), LANES):
        chosen = tl.where(lane == 0, values[first], 0)
        for i in tl.static_range(first + 1, min(first + LANES, len(values))):
            chosen = tl.where(lane == i - first, values[i], chosen)
        tl.store(pointer + (first + lane), chosen, first + lane < len(values))


@triton.jit
def _total(values: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """The sum over each problem's lanes, in all of them."""
    by_problem = tl.reshape(values, (values.shape[0] // LANES, LANES))
    sums = tl.broadcast_to(tl.sum(by_problem, 1, keep_dims=True), by_problem.shape)
    return tl.reshape(sums, values.shape)


@triton.jit
def _sum_moments(
    rows: tl.tuple,
    span: tl.tensor,
    COLUMNS: tl.constexpr,
    K: tl.constexpr,
    ONES: tl.constexpr,
    WEIGHTS: tl.constexpr,
    LANES: tl.constexpr,
    STEPS: tl.constexpr,
) -> tl.tuple:
    """The lower triangle of X'WX, then X'Wy by rows, y'Wy and the number of rows with weight."""
    P: tl.constexpr = COLUMNS + ONES
    TRIANGLE: tl.constexpr = P * (P + 1) // 2
    SHAPE: tl.constexpr = (rows.count.shape[0],)
    sums, present = (), tl.zeros(SHAPE, tl.int32)
    for _ in tl.static_range(TRIANGLE + (P + 1) * K):
        sums = sums + (tl.zeros(SHAPE, tl.float64),)
    for start in range(0, span.to(tl.int32), STEPS * LANES):
        # All loads come first, so that several are in flight.
        loaded = ()
        for step in tl.static_range(STEPS):
            row = start + step * LANES + tl.arange(0, SHAPE[0]) % LANES
            inside = row < rows.count
            weights = load_weights(rows.w + row, inside, WEIGHTS)
            columns = _load_columns(rows.X + row * COLUMNS, inside, COLUMNS)
            loaded = loaded + ((weights, columns, _load_columns(rows.y + row * K, inside, K)),)
        for step in tl.static_range(STEPS):
            weights, columns, targets = loaded[step]
            present += (weights > 0).to(tl.int32)
            w, x, y, new = checked_weights(weights), (), (), ()
            if ONES:
                x = x + (tl.full(SHAPE, 1, tl.float64),)
            for j in tl.static_range(COLUMNS):
                x = x + (masked(columns[j], weights),)
            for c in tl.static_range(K):
                y = y + (masked(targets[c], weights),)
            for i in tl.static_range(P):
                for j in tl.static_range(i + 1):
                    new = new + (sums[len(new)] + (w * x[i]) * x[j],)
            for i in tl.static_range(P):
                for c in tl.static_range(K):
                    new = new + (sums[len(new)] + (w * x[i]) * y[c],)
            for c in tl.static_range(K):
                new = new + (sums[len(new)] + (w * y[c]) * y[c],)
            sums = new
    gram, cross, squares = (), (), ()
    for i in tl.static_range(TRIANGLE):
        gram = gram + (_total(sums[i], LANES),)
    for i in tl.static_range(P * K):
        cross = cross + (_total(sums[TRIANGLE + i], LANES),)
    for c in tl.static_range(K):
        squares = squares + (_total(sums[TRIANGLE + P * K + c], LANES),)
    return gram, cross, squares, _total(present, LANES).to(tl.float64)


@triton.jit
def _inverse_factor(gram: tl.tuple, diagonal: tl.tuple, P: tl.constexpr) -> tl.tuple:
    """M = L⁻¹ for the Cholesky factor L of `gram` with this diagonal. A zero in it counts as 1."""
    L, M = (), ()
    for i in tl.static_range(P):
        pivot = tl.where(diagonal[i] == 0, 1.0, diagonal[i])
        for j in tl.static_range(i):
            entry = gram[i * (i + 1) // 2 + j]
            for t in tl.static_range(j):
                entry -= L[i * (i + 1) // 2 + t] * L[j * (j + 1) // 2 + t]
            entry *= M[j * (j + 1) // 2 + j]
            pivot -= entry * entry
            L = L + (entry,)
        scale = tl.rsqrt(pivot)
        L = L + (pivot,)
        for j in tl.static_range(i):
            entry = -L[i * (i + 1) // 2 + j] * M[j * (j + 1) // 2 + j]
            for t in tl.static_range(j + 1, i):
                entry -= L[i * (i + 1) // 2 + t] * M[t * (t + 1) // 2 + j]
            M = M + (entry * scale,)
        M = M + (scale,)
    return M


@triton.jit
def _solve(
    moments: tl.tuple,
    RIDGE: tl.tensor,
    results: tl.tuple,
    output: tl.tensor,
    limit: tl.tuple,
    P: tl.constexpr,
    K: tl.constexpr,
    RIDGES: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    gram, cross, squares, nobs = moments
    zero = tl.zeros_like(nobs)
    ridge, diagonal, size, state = (), (), zero, zero.to(tl.int32)
    for i in tl.static_range(P):
        ridge = ridge + (zero if RIDGES == ABSENT else tl.load(RIDGE + i),)
        diagonal = diagonal + (gram[i * (i + 1) // 2 + i] + ridge[i],)
        size, state = (
            size + diagonal[i],
            tl.maximum(state, column_state(limit, diagonal[i], ridge[i])),
        )
    M = _inverse_factor(gram, diagonal, P)
    inflation, variance = zero, zero
    for j in tl.static_range(P):
        length = zero
        for i in tl.static_range(j, P):
            length += M[i * (i + 1) // 2 + j] * M[i * (i + 1) // 2 + j]
        inflation += length * diagonal[j]
        variance += tl.where(diagonal[j] == 0, 0.0, length)

    # z = M·X'Wy and coef = M'z, both by rows.
    z, coef = (), ()
    for i in tl.static_range(P):
        for c in tl.static_range(K):
            entry = zero
            for j in tl.static_range(i + 1):
                entry += M[i * (i + 1) // 2 + j] * cross[j * K + c]
            z = z + (entry,)
    for j in tl.static_range(P):
        for c in tl.static_range(K):
            entry = zero
            for i in tl.static_range(j, P):
                entry += M[i * (i + 1) // 2 + j] * z[i * K + c]
            coef = coef + (entry,)

    scales, residual_sums, is_inexact = (), (), zero != 0
    for c in tl.static_range(K):
        rss, scale, norm = squares[c], squares[c], zero
        for j in tl.static_range(P):
            square = coef[j * K + c] * coef[j * K + c]
            rss -= z[j * K + c] * z[j * K + c] + ridge[j] * square
            scale, norm = scale + diagonal[j] * square, norm + square
        size += squares[c]
        is_inexact |= needs_refinement(limit, rss, scale, norm, inflation * variance)
        scales = scales + (scale,)
        residual_sums = residual_sums + (tl.maximum(rss, 0.0),)

    verdict = judge(limit, state, size, inflation, is_inexact)
    usable = is_usable(verdict)
    _store(results.verdict, (verdict,), LANES)
    _store(results.coef, zero_unless(usable, coef), LANES)
    if output == SOLUTION:
        factor, rank_mask = (), ()
        for j in tl.static_range(P):
            rank_mask = rank_mask + ((diagonal[j] != 0).to(tl.int8),)
            for i in tl.static_range(P):
                factor = factor + (M[i * (i + 1) // 2 + j] if i >= j else zero,)
        _store(results.inverse_factor, zero_unless(usable, factor), LANES)
        _store(results.rank_mask, rank_mask, LANES)
        _store(results.rss, zero_unless(usable, residual_sums), LANES)
        _store(results.nobs, zero_unless(usable, (nobs,)), LANES)
        ratio = zero
        for c in tl.static_range(K):
            ratio = tl.maximum(ratio, scale_over_rss(scales[c], residual_sums[c]))
        _store(results.cancellation, zero_unless(usable, (inflation + ratio,)), LANES)


@triton.jit
def narrow(
    rows: tl.tuple,
    results: tl.tuple,
    sizes: tl.tuple,
    TOLERANCES: tl.tensor,
    COLUMNS: tl.constexpr,
    K: tl.constexpr,
    ONES: tl.constexpr,
    SHARING: tl.constexpr,
    LANES: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    P: tl.constexpr = COLUMNS + ONES
    moments = _sum_moments(rows, sizes.span, COLUMNS, K, ONES, SHARING[2], LANES, STEPS)
    if sizes.output == MOMENTS:
        gram, cross, squares, nobs = moments
        whole = ()
        for i in tl.static_range(P):
            for j in tl.static_range(P):
                whole = whole + (gram[max(i, j) * (max(i, j) + 1) // 2 + min(i, j)],)
        _store(results.inverse_factor, whole, LANES)
        _store(results.coef, cross, LANES)
        _store(results.rss, squares, LANES)
        _store(results.nobs, (nobs,), LANES)
    else:
        limit = read_tolerances(TOLERANCES)
        _solve(moments, rows.ridge, results, sizes.output, limit, P, K, SHARING[3], LANES)
