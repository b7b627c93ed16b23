"""The fast pass for up to 8 columns: several problems to a warp, each moment in its own register.

Matrices are tuples, built in order. Row i of a lower triangle starts at i·(i + 1) / 2.
"""

import triton
import triton.language as tl

from .common import (
    ABSENT,
    FULL,
    MOMENTS,
    column_state,
    position,
    usable,
    values,
    verdict,
    weights,
)


@triton.jit
def _inverse_factor(gram: tl.tuple, pivots: tl.tuple, P: tl.constexpr) -> tl.tuple:
    """L⁻¹ for the Cholesky factor L of `gram`, with `pivots` in place of its diagonal."""
    L, M = (), ()
    for i in tl.static_range(P):
        pivot = pivots[i]
        for j in tl.static_range(i):
            entry = gram[i * (i + 1) // 2 + j]
            for t in tl.static_range(j):
                entry -= L[i * (i + 1) // 2 + t] * L[j * (j + 1) // 2 + t]
            entry *= M[j * (j + 1) // 2 + j]
            pivot -= entry * entry
            L = L + (entry,)
        scale = 1 / tl.sqrt(pivot)
        L = L + (pivot,)
        for j in tl.static_range(i):
            entry = tl.zeros_like(pivot)
            for t in tl.static_range(j, i):
                entry -= L[i * (i + 1) // 2 + t] * M[t * (t + 1) // 2 + j]
            M = M + (entry * scale,)
        M = M + (scale,)
    return M


@triton.jit
def narrow(
    X: tl.tensor,
    Y: tl.tensor,
    W: tl.tensor,
    RIDGE: tl.tensor,
    INDEX: tl.tensor,
    COEF: tl.tensor,
    STATUS: tl.tensor,
    BASIS: tl.tensor,
    KEPT: tl.tensor,
    RSS: tl.tensor,
    NOBS: tl.tensor,
    PROBLEMS: tl.constexpr,
    N: tl.constexpr,
    COLUMNS: tl.constexpr,
    K: tl.constexpr,
    ONES: tl.constexpr,
    SPLITS: tl.constexpr,
    MODES: tl.constexpr,
    OUTPUT: tl.constexpr,
    LIMITS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    P: tl.constexpr = COLUMNS + ONES
    TRIANGLE: tl.constexpr = P * (P + 1) // 2
    SPAN: tl.constexpr = (N + SPLITS - 1) // SPLITS
    unit = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    active = unit < PROBLEMS * SPLITS
    problem = tl.minimum(unit // SPLITS, PROBLEMS - 1)
    lane = tl.arange(0, ROWS)[None, :]
    first = (unit % SPLITS * SPAN)[:, None] + lane
    X += (position(INDEX, problem, MODES[0])[:, None] * N + first) * COLUMNS
    Y += (position(INDEX + PROBLEMS, problem, MODES[1])[:, None] * N + first) * K
    W += position(INDEX + 2 * PROBLEMS, problem, MODES[2])[:, None] * N + first

    # The lower triangle of X'WX; then for each target, X'Wy and y'Wy.
    sums, present = (), tl.zeros((BLOCK, ROWS), tl.int32)
    for _ in tl.static_range(TRIANGLE + K * (P + 1)):
        sums = sums + (tl.zeros((BLOCK, ROWS), tl.float64),)
    for at in range(0, SPAN, ROWS):
        inside = tl.full((BLOCK, ROWS), 1, tl.int1)
        if SPAN % ROWS != 0 or N % SPLITS != 0:
            inside = (at + lane < SPAN) & (at + first < N)
        w = weights(W + at, inside, MODES[2])
        present += (w > 0).to(tl.int32)
        x, new = (), ()
        if ONES:
            x = x + (tl.full((BLOCK, ROWS), 1, tl.float64),)
        for j in tl.static_range(COLUMNS):
            x = x + (values(X + (at * COLUMNS + j), inside, w),)
        for i in tl.static_range(P):
            for j in tl.static_range(i + 1):
                new = new + (sums[i * (i + 1) // 2 + j] + (w * x[i]) * x[j],)
        for c in tl.static_range(K):
            y = values(Y + (at * K + c), inside, w)
            for j in tl.static_range(P):
                new = new + (sums[TRIANGLE + c * (P + 1) + j] + (w * y) * x[j],)
            new = new + (sums[TRIANGLE + c * (P + 1) + P] + (w * y) * y,)
        sums = new
    moments, nobs = (), tl.sum(present, 1).to(tl.float64)
    for i in tl.static_range(TRIANGLE + K * (P + 1)):
        moments = moments + (tl.sum(sums[i], 1),)

    if OUTPUT == MOMENTS:
        tl.store(NOBS + unit, nobs, active)
        for i in tl.static_range(P):
            for j in tl.static_range(i + 1):
                tl.store(BASIS + (unit * P + i) * P + j, moments[i * (i + 1) // 2 + j], active)
                tl.store(BASIS + (unit * P + j) * P + i, moments[i * (i + 1) // 2 + j], active)
        for c in tl.static_range(K):
            tl.store(RSS + unit * K + c, moments[TRIANGLE + c * (P + 1) + P], active)
            for j in tl.static_range(P):
                tl.store(COEF + (unit * P + j) * K + c, moments[TRIANGLE + c * (P + 1) + j], active)
    else:
        zero = tl.zeros((BLOCK,), tl.float64)
        ridges, diagonals, pivots, size, state = (), (), (), zero, tl.zeros((BLOCK,), tl.int32)
        RIDGE += position(INDEX + 3 * PROBLEMS, problem, MODES[3]) * P
        for i in tl.static_range(P):
            ridge = zero if MODES[3] == ABSENT else tl.load(RIDGE + i)
            diagonal = moments[i * (i + 1) // 2 + i] + ridge
            size, state = size + diagonal, tl.maximum(state, column_state(diagonal, ridge))
            ridges, diagonals = ridges + (ridge,), diagonals + (diagonal,)
            pivots = pivots + (tl.where(diagonal == 0, 1.0, diagonal),)
        M = _inverse_factor(moments, pivots, P)
        inflation, variance = zero, zero
        for j in tl.static_range(P):
            length = zero
            for i in tl.static_range(j, P):
                length += M[i * (i + 1) // 2 + j] * M[i * (i + 1) // 2 + j]
            inflation += length * diagonals[j]
            variance += tl.where(diagonals[j] == 0, 0.0, length)

        coefs, residual_sums, rough = (), (), zero != 0
        for c in tl.static_range(K):
            z, rss = (), moments[TRIANGLE + c * (P + 1) + P]
            size, scale, norm = size + rss, rss, zero
            for i in tl.static_range(P):
                entry = zero
                for j in tl.static_range(i + 1):
                    entry += M[i * (i + 1) // 2 + j] * moments[TRIANGLE + c * (P + 1) + j]
                z, rss = z + (entry,), rss - entry * entry
            for j in tl.static_range(P):
                coef = zero
                for i in tl.static_range(j, P):
                    coef += M[i * (i + 1) // 2 + j] * z[i]
                coefs, norm = coefs + (coef,), norm + coef * coef
                rss, scale = rss - ridges[j] * coef * coef, scale + diagonals[j] * coef * coef
            rough |= (rss < scale * LIMITS[3]) | (inflation * variance * scale * LIMITS[4] > norm)
            residual_sums = residual_sums + (tl.maximum(rss, 0.0),)

        status = verdict(state, size, inflation, rough, LIMITS[0], LIMITS[1], LIMITS[2], LIMITS[5])
        good = usable(status)
        tl.store(STATUS + unit, status, active)
        for c in tl.static_range(K):
            for j in tl.static_range(P):
                tl.store(COEF + (unit * P + j) * K + c, tl.where(good, coefs[c * P + j], 0), active)
        if OUTPUT == FULL:
            tl.store(NOBS + unit, tl.where(good, nobs, 0), active)
            for c in tl.static_range(K):
                tl.store(RSS + unit * K + c, tl.where(good, residual_sums[c], 0), active)
            for j in tl.static_range(P):
                tl.store(KEPT + unit * P + j, (diagonals[j] != 0).to(tl.int8), active)
                for i in tl.static_range(P):
                    entry = zero
                    if i >= j:
                        entry = tl.where(good, M[i * (i + 1) // 2 + j], 0)
                    tl.store(BASIS + (unit * P + j) * P + i, entry, active)
