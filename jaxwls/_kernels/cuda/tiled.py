"""The fast pass for up to 64 columns: one problem to a program, on the float64 tensor cores.

X is one or two blocks of columns. With two, only the lower three tiles of X'WX are formed, and
the elimination, which is slow, sees two tiles of a quarter of the size. The intercept has no
column in a tile: it is eliminated first, from the sums Σw, Σwx and Σwy.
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
def _product(A: tl.tensor, B: tl.tensor) -> tl.tensor:
    return tl.dot(A, B, out_dtype=tl.float64)


@triton.jit
def _inverse_factor(G: tl.tensor, STEPS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """L⁻¹ for the Cholesky factor L. Elimination leaves its multipliers where it makes zeros."""
    c = tl.arange(0, BLOCK)
    i, j = c[:, None], c[None, :]
    for k in range(STEPS):
        row = tl.sum(tl.where(i == k, G, 0.0), 0)
        multipliers = tl.where(c > k, row * (1 / tl.sum(tl.where(c == k, row, 0.0))), 0.0)
        G = tl.where((j == k) & (i > k), 0.0, G)
        G -= multipliers[:, None] * tl.where(c == k, 1.0, row)[None, :]
    scales = 1 / tl.sqrt(tl.sum(tl.where(i == j, G, 0.0), 1))
    return scales[:, None] * tl.where(i > j, G, tl.where(i == j, 1.0, 0.0))


@triton.jit
def _row(tile: tl.tensor, c: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, tile.shape[0])[:, None] == c, tile, 0.0), 0)


@triton.jit
def _times(tiles: tl.tuple, v: tl.tuple, TRANSPOSED: tl.constexpr) -> tl.tuple:
    """M·v or M'·v, for M given by its lower tiles and v by its blocks."""
    if len(v) == 1:
        out = (tl.sum((tl.trans(tiles[0]) if TRANSPOSED else tiles[0]) * v[0][None, :], 1),)
    elif TRANSPOSED:
        upper = tl.sum(tiles[0] * v[0][:, None] + tiles[1] * v[1][:, None], 0)
        out = (upper, tl.sum(tiles[2] * v[1][:, None], 0))
    else:
        lower = tl.sum(tiles[1] * v[0][None, :] + tiles[2] * v[1][None, :], 1)
        out = (tl.sum(tiles[0] * v[0][None, :], 1), lower)
    return out


@triton.jit
def tiled(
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
    BLOCKS: tl.constexpr = (COLUMNS + BLOCK - 1) // BLOCK
    TARGETS: tl.constexpr = 1 if K == 1 else 16
    SPAN: tl.constexpr = (N + SPLITS - 1) // SPLITS
    unit = tl.program_id(0).to(tl.int64)
    problem, first = unit // SPLITS, unit % SPLITS * SPAN
    r, c, t = tl.arange(0, ROWS), tl.arange(0, BLOCK), tl.arange(0, TARGETS)
    X += (position(INDEX, problem, MODES[0]) * N + first) * COLUMNS
    Y += (position(INDEX + PROBLEMS, problem, MODES[1]) * N + first) * K
    W += position(INDEX + 2 * PROBLEMS, problem, MODES[2]) * N + first
    COEF += unit * P * K
    BASIS += unit * P * P

    # Sums over the rows of a tile wait until the end, as each would take an exchange of data.
    grams, crosses, columns = (), (), ()
    for b in tl.static_range(BLOCKS):
        crosses = crosses + (tl.zeros((ROWS if K == 1 else TARGETS, BLOCK), tl.float64),)
        columns = columns + (tl.zeros((ROWS if ONES else 1, BLOCK), tl.float64),)
        for _ in tl.static_range(b + 1):
            grams = grams + (tl.zeros((BLOCK, BLOCK), tl.float64),)
    w_sums, present = tl.zeros((ROWS, 1), tl.float64), tl.zeros((ROWS, 1), tl.int32)
    y_sums, squares = tl.zeros((ROWS, TARGETS), tl.float64), tl.zeros((ROWS, TARGETS), tl.float64)
    for at in range(0, SPAN, ROWS):
        row = (at + r)[:, None]
        inside = tl.full((ROWS, 1), 1, tl.int1)
        if SPAN % ROWS != 0 or N % SPLITS != 0:
            inside = (row < SPAN) & (row + first < N)
        w = weights(W + row, inside, MODES[2])
        y = values(Y + (row * K + t[None, :]), inside & (t < K)[None, :], w)
        w_sums, present = w_sums + w, present + (w > 0).to(tl.int32)
        y_sums, squares = y_sums + w * y, squares + w * y * y
        x, new_grams, new_crosses, new_columns = (), (), (), ()
        for b in tl.static_range(BLOCKS):
            j = (b * BLOCK + c)[None, :]
            x = x + (values(X + (row * COLUMNS + j), inside & (j < COLUMNS), w),)
            weighted = w * x[b]
            for a in tl.static_range(b + 1):
                tile = tl.dot(tl.trans(weighted), x[a], grams[b + a], out_dtype=tl.float64)
                new_grams = new_grams + (tile,)
            if K == 1:
                cross = crosses[b] + weighted * y
            else:
                cross = tl.dot(tl.trans(y), weighted, crosses[b], out_dtype=tl.float64)
            new_crosses = new_crosses + (cross,)
            new_columns = new_columns + (columns[b] + weighted if ONES else columns[b],)
        grams, crosses, columns = new_grams, new_crosses, new_columns
    weight, nobs = tl.sum(w_sums), tl.sum(present).to(tl.float64)
    y_sum, y_squares = tl.sum(y_sums, 0), tl.sum(squares, 0)
    x_sum, cross_rows = (), ()
    for b in tl.static_range(BLOCKS):
        x_sum = x_sum + (tl.sum(columns[b], 0),)
        cross_rows = cross_rows + (tl.sum(crosses[b], 0)[None, :] if K == 1 else crosses[b],)

    if OUTPUT == MOMENTS:
        tl.store(NOBS + unit, nobs)
        tl.store(RSS + unit * K + t, y_squares, t < K)
        if ONES:
            tl.store(BASIS, weight)
            tl.store(COEF + t, y_sum, t < K)
        for b in tl.static_range(BLOCKS):
            own = ONES + b * BLOCK + c
            tl.store(
                COEF + own[None, :] * K + t[:, None],
                cross_rows[b],
                (own < P)[None, :] & (t < K)[:, None],
            )
            if ONES:
                tl.store(BASIS + own, x_sum[b], own < P)
                tl.store(BASIS + own * P, x_sum[b], own < P)
            for a in tl.static_range(b + 1):
                other = (ONES + a * BLOCK + c)[None, :]
                wanted = (own[:, None] < P) & (other <= own[:, None])
                tl.store(BASIS + own[:, None] * P + other, grams[b + a], wanted)
                tl.store(BASIS + other * P + own[:, None], grams[b + a], wanted)
    else:
        RIDGE += position(INDEX + 3 * PROBLEMS, problem, MODES[3]) * P
        size, state, lead = tl.sum(y_squares), tl.zeros((), tl.int32), weight * 0
        if ONES:
            size, state = size + weight, column_state(weight, lead)
            lead = tl.where(weight == 0, 0.0, 1 / weight)
        ridges, diagonals, means, G = (), (), (), ()
        same = c[:, None] == c[None, :]
        for b in tl.static_range(BLOCKS):
            real = b * BLOCK + c < COLUMNS
            ridge = tl.zeros((BLOCK,), tl.float64)
            if MODES[3] != ABSENT:
                ridge = tl.load(RIDGE + ONES + b * BLOCK + c, real, 0.0)
            diagonal = tl.sum(tl.where(same, grams[2 * b], 0.0), 0) + ridge
            size += tl.sum(diagonal)
            state = tl.maximum(state, tl.max(tl.where(real, column_state(diagonal, ridge), 0)))
            ridges, diagonals = ridges + (ridge,), diagonals + (diagonal,)
            means = means + (x_sum[b] * lead,)
            for a in tl.static_range(b + 1):
                tile = grams[b + a]
                if a == b:
                    tile = tl.where(same, tl.where(diagonal == 0, 1.0, diagonal)[None, :], tile)
                G = G + (tile - means[b][:, None] * x_sum[a][None, :] if ONES else tile,)

        M = (_inverse_factor(G[0], min(COLUMNS, BLOCK) - 1, BLOCK),)
        lengths = (tl.sum(M[0] * M[0], 0),)
        if BLOCKS == 2:
            L = _product(G[1], tl.trans(M[0]))
            last = _inverse_factor(G[2] - _product(L, tl.trans(L)), COLUMNS - BLOCK - 1, BLOCK)
            M = M + (-_product(last, _product(L, M[0])), last)
            lengths = (lengths[0] + tl.sum(M[1] * M[1], 0), tl.sum(last * last, 0))
        inflation, variance, border = weight * 0, weight * 0, means
        if ONES:
            border, variance = _times(M, means, False), lead
            for b in tl.static_range(BLOCKS):
                variance += tl.sum(border[b] * border[b])
            inflation = variance * weight
        for b in tl.static_range(BLOCKS):
            inflation += tl.sum(lengths[b] * diagonals[b])
            variance += tl.sum(tl.where(diagonals[b] == 0, 0.0, lengths[b]))

        coefs, constants, residual_sums, rough = (), (), (), nobs < 0
        for target in tl.static_range(K):
            scale, total = (
                tl.sum(tl.where(t == target, y_squares, 0.0)),
                tl.sum(tl.where(t == target, y_sum, 0.0)),
            )
            centred, constant, rss, norm = (), total * lead, scale - total * total * lead, lead * 0
            for b in tl.static_range(BLOCKS):
                centred = centred + (_row(cross_rows[b], target) - means[b] * total,)
            z = _times(M, centred, False)
            coef = _times(M, z, True)
            for b in tl.static_range(BLOCKS):
                coefs, square = coefs + (coef[b],), coef[b] * coef[b]
                rss -= tl.sum(z[b] * z[b] + ridges[b] * square)
                scale, norm = scale + tl.sum(diagonals[b] * square), norm + tl.sum(square)
                if ONES:
                    constant -= tl.sum(means[b] * coef[b])
            scale, norm = scale + weight * constant * constant, norm + constant * constant
            rough |= (rss < scale * LIMITS[3]) | (inflation * variance * scale * LIMITS[4] > norm)
            constants = constants + (constant,)
            residual_sums = residual_sums + (tl.maximum(rss, 0.0),)

        status = verdict(state, size, inflation, rough, LIMITS[0], LIMITS[1], LIMITS[2], LIMITS[5])
        good = usable(status)
        tl.store(STATUS + unit, status)
        for target in tl.static_range(K):
            if ONES:
                tl.store(COEF + target, tl.where(good, constants[target], 0.0))
            for b in tl.static_range(BLOCKS):
                own = ONES + b * BLOCK + c
                tl.store(
                    COEF + own * K + target,
                    tl.where(good, coefs[target * BLOCKS + b], 0.0),
                    own < P,
                )
            if OUTPUT == FULL:
                tl.store(RSS + unit * K + target, tl.where(good, residual_sums[target], 0.0))
        if OUTPUT == FULL:
            tl.store(NOBS + unit, tl.where(good, nobs, 0.0))
            if ONES:
                tl.store(KEPT + unit * P, (weight != 0).to(tl.int8))
                tl.store(BASIS, tl.where(good, tl.where(weight == 0, 1.0, tl.sqrt(lead)), 0.0))
            for b in tl.static_range(BLOCKS):
                own = ONES + b * BLOCK + c
                tl.store(KEPT + unit * P + own, (diagonals[b] != 0).to(tl.int8), own < P)
                if ONES:
                    tl.store(BASIS + own, tl.where(good, -border[b], 0.0), own < P)
                    tl.store(BASIS + own * P, 0.0, own < P)
                for a in tl.static_range(BLOCKS):
                    other = (ONES + a * BLOCK + c)[None, :]
                    tile = tl.zeros((BLOCK, BLOCK), tl.float64)
                    if a <= b:
                        tile = tl.where(good, M[b + a], 0.0)
                    tl.store(
                        BASIS + other * P + own[:, None], tile, (own[:, None] < P) & (other < P)
                    )
