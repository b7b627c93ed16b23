"""The first pass for up to 64 columns: a warp to a problem, on the float64 tensor cores.

A matrix is a tuple of 16 × 16 tiles, of which only the lower triangle is formed; row b of them
starts at b·(b + 1) / 2. The targets and the intercept's column of ones share one more block of
columns, the *side*. The intercept is eliminated first, so it takes no place in the tiles.
"""

import triton
import triton.language as tl

from .operands import ABSENT, MOMENTS, SOLUTION, checked_weights, load, load_weights, masked
from .verdict import (
    column_state,
    is_usable,
    judge,
    needs_refinement,
    read_tolerances,
    scale_over_rss,
    zero_unless,
)

TILE = tl.constexpr(16)


@triton.jit
def _fragment(WIDTH: tl.constexpr) -> tl.tuple:
    """The row and the column of each entry of a block of 16 rows, as it is loaded.

    In this order, each lane loads just the entries that the tensor cores want from it, so that
    the block does not pass through shared memory. Any other order would only be slower.
    """
    entry = tl.arange(0, TILE * WIDTH)
    return entry // (4 * WIDTH) * 4 + entry % 4, entry // 4 % WIDTH


@triton.jit
def _load_block(
    pointer: tl.tensor,
    count: tl.tensor,
    FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """`WIDTH` columns from `FIRST` on, with zeros past `count` rows, as (4, WIDTH / 8, 8, 4)."""
    row, column = _fragment(WIDTH)
    inside = row < count
    if FIRST + WIDTH > COLUMNS:
        inside &= FIRST + column < COLUMNS
    values = load(pointer + (row * COLUMNS + column + FIRST), inside)
    return tl.reshape(values, (4, WIDTH // 8, 8, 4))


@triton.jit
def _by_columns(block: tl.tensor) -> tl.tensor:
    """A loaded block as (columns, 16 rows)."""
    return tl.reshape(tl.permute(block, (1, 2, 0, 3)), (8 * block.shape[1], TILE))


@triton.jit
def _column_sums(partial: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.sum(partial, 2), (8 * partial.shape[0],))


@triton.jit
def _product(A: tl.tensor, B: tl.tensor, plus: tl.tensor) -> tl.tensor:
    return tl.dot(A, B, plus, out_dtype=tl.float64)


@triton.jit
def _sum_moments(
    rows: tl.tuple,
    COLUMNS: tl.constexpr,
    K: tl.constexpr,
    ONES: tl.constexpr,
    WEIGHTS: tl.constexpr,
    SIDE: tl.constexpr,
    STEPS: tl.constexpr,
) -> tl.tuple:
    """The tiles of X'WX and X'WS for the side S; Σ w·S and Σ w·S²; the rows with weight."""
    BLOCKS: tl.constexpr = (COLUMNS + TILE - 1) // TILE
    gram, cross = (), ()
    for b in tl.static_range(BLOCKS):
        cross = cross + (tl.zeros((TILE, SIDE), tl.float64),)
        for _ in tl.static_range(b + 1):
            gram = gram + (tl.zeros((TILE, TILE), tl.float64),)
    sums, squares = tl.zeros((SIDE // 8, 8, 4), tl.float64), tl.zeros((SIDE // 8, 8, 4), tl.float64)
    present = tl.zeros((1, 8, 4), tl.int32)
    row = _fragment(8)[0]
    is_ones = tl.reshape(_fragment(SIDE)[1] == K, (4, SIDE // 8, 8, 4))
    for start in range(0, rows.count, TILE * STEPS):
        loaded = ()
        for step in tl.static_range(STEPS):
            at = start + step * TILE
            left, blocks = rows.count - at, ()
            for b in tl.static_range(BLOCKS):
                blocks = blocks + (
                    _load_block(rows.X + at * COLUMNS, left, b * TILE, TILE, COLUMNS),
                )
            weights = tl.reshape(load_weights(rows.w + at + row, row < left, WEIGHTS), (4, 1, 8, 4))
            side = _load_block(rows.y + at * K, left, 0, SIDE, K)
            loaded = loaded + ((weights, side, blocks),)
        for step in tl.static_range(STEPS):
            weights, side, blocks = loaded[step]
            w = checked_weights(weights)
            if ONES:
                side = tl.where(is_ones, 1.0, side)
            side = masked(side, weights)
            present += tl.sum((weights > 0).to(tl.int32), 0)
            squares += tl.sum(w * side * side, 0)
            if ONES:
                sums += tl.sum(w * side, 0)
            x, new_gram, new_cross = (), (), ()
            for b in tl.static_range(BLOCKS):
                block = masked(blocks[b], weights)
                weighted = _by_columns(w * block)
                x = x + (tl.trans(_by_columns(block)),)
                for a in tl.static_range(b + 1):
                    new_gram = new_gram + (_product(weighted, x[a], gram[len(new_gram)]),)
                new_cross = new_cross + (_product(weighted, tl.trans(_by_columns(side)), cross[b]),)
            gram, cross = new_gram, new_cross
    nobs = tl.max(_column_sums(present)).to(tl.float64)
    return gram, cross, _column_sums(sums), _column_sums(squares), nobs


@triton.jit
def _side_column(tile: tl.tensor, COLUMN: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, tile.shape[1])[None, :] == COLUMN, tile, 0.0), 1)


@triton.jit
def _tile_inverse_factor(G: tl.tensor, STEPS: tl.constexpr) -> tl.tensor:
    """L⁻¹ for the Cholesky factor L. Elimination leaves its multipliers where it makes zeros."""
    i, j = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    one = tl.full((), 1, tl.float64)
    for k in range(STEPS):
        # Products with a unit vector pick row and column k in half the instructions of a select.
        at_row, at_column = tl.where(i == k, one, 0.0), tl.where(j == k, one, 0.0)
        row = tl.sum(G * at_row, 0, keep_dims=True)
        column = tl.sum(G * at_column, 1, keep_dims=True)
        pivot = tl.sum(row * at_column, 1, keep_dims=True)
        multipliers = tl.where(i > k, column * (1 / pivot), 0.0)
        G = tl.where((j == k) & (i > k), 0.0, G) - multipliers * tl.where(j == k, 1.0, row)
    scales = tl.rsqrt(tl.sum(tl.where(i == j, G, 0.0), 1, keep_dims=True))
    return scales * tl.where(i > j, G, tl.where(i == j, 1.0, 0.0))


@triton.jit
def _inverse_factor(G: tl.tuple, COLUMNS: tl.constexpr) -> tl.tuple:
    """M = L⁻¹ for the Cholesky factor L, a row of tiles at a time."""
    zero, M = tl.zeros((TILE, TILE), tl.float64), ()
    for b in tl.static_range((COLUMNS + TILE - 1) // TILE):
        L, rest = (), G[b * (b + 1) // 2 + b]
        for a in tl.static_range(b):
            tile = zero
            for t in tl.static_range(a + 1):
                tile = _product(G[b * (b + 1) // 2 + t], tl.trans(M[a * (a + 1) // 2 + t]), tile)
            L, rest = L + (tile,), _product(-tile, tl.trans(tile), rest)
        last = _tile_inverse_factor(rest, min(COLUMNS - b * TILE, TILE) - 1)
        for a in tl.static_range(b):
            tile = zero
            for t in tl.static_range(a, b):
                tile = _product(L[t], M[t * (t + 1) // 2 + a], tile)
            M = M + (_product(-last, tile, zero),)
        M = M + (last,)
    return M


@triton.jit
def _store_tiles(
    pointer: tl.tensor, tiles: tl.tuple, P: tl.constexpr, ONES: tl.constexpr, MIRROR: tl.constexpr
) -> None:
    """Store the transpose of a lower triangle. Below it go its mirror image, or zeros."""
    for b in tl.static_range((P - ONES + TILE - 1) // TILE):
        i = ONES + b * TILE + tl.arange(0, TILE)[:, None]
        for a in tl.static_range(b + 1):
            j = ONES + a * TILE + tl.arange(0, TILE)[None, :]
            tile = tiles[b * (b + 1) // 2 + a]
            tl.store(pointer + (j * P + i), tile, (i < P) & (j <= i))
            tl.store(pointer + (i * P + j), tile if MIRROR else 0.0, (i < P) & (j < i))


@triton.jit
def _store_targets(
    pointer: tl.tensor,
    first: tl.tensor,
    tiles: tl.tuple,
    P: tl.constexpr,
    K: tl.constexpr,
    ONES: tl.constexpr,
) -> None:
    """Store a P × K matrix, given the intercept's row and the tiles of the others."""
    s = tl.arange(0, first.shape[0])
    if ONES:
        tl.store(pointer + s, first, s < K)
    for b in tl.static_range(len(tiles)):
        i = ONES + b * TILE + tl.arange(0, TILE)[:, None]
        tl.store(pointer + (i * K + s[None, :]), tiles[b], (i < P) & (s[None, :] < K))


@triton.jit
def _store_moments(
    moments: tl.tuple, results: tl.tuple, P: tl.constexpr, K: tl.constexpr, ONES: tl.constexpr
) -> None:
    gram, cross, sums, squares, nobs = moments
    s = tl.arange(0, sums.shape[0])
    _store_tiles(results.inverse_factor, gram, P, ONES, True)
    _store_targets(results.coef, sums, cross, P, K, ONES)
    tl.store(results.rss + s, squares, s < K)
    tl.store(results.nobs, nobs)
    if ONES:
        tl.store(results.inverse_factor, tl.sum(tl.where(s == K, sums, 0.0)))
        for b in tl.static_range(len(cross)):
            i, column_sums = 1 + b * TILE + tl.arange(0, TILE), _side_column(cross[b], K)
            tl.store(results.inverse_factor + i, column_sums, i < P)
            tl.store(results.inverse_factor + i * P, column_sums, i < P)


@triton.jit
def _solve(
    moments: tl.tuple,
    RIDGE: tl.tensor,
    results: tl.tuple,
    output: tl.tensor,
    limit: tl.tuple,
    P: tl.constexpr,
    K: tl.constexpr,
    ONES: tl.constexpr,
    RIDGES: tl.constexpr,
) -> None:
    gram, cross, sums, squares, nobs = moments
    BLOCKS: tl.constexpr = len(cross)
    c, s = tl.arange(0, TILE), tl.arange(0, sums.shape[0])
    on_diagonal, zero = c[:, None] == c[None, :], tl.zeros((), tl.float64)
    size, state, weight, inverse_weight = tl.sum(squares), zero.to(tl.int32), zero, zero
    if ONES:
        weight = tl.sum(tl.where(s == K, sums, 0.0))
        state, inverse_weight = (
            column_state(limit, weight, zero),
            tl.where(weight == 0, 0.0, 1 / weight),
        )

    # Add the ridge and centre. The means take the place of the ones in the side.
    ridge, diagonal, column_sums, means, G, centred = (), (), (), (), (), ()
    for b in tl.static_range(BLOCKS):
        i = ONES + b * TILE + c
        ridge = ridge + (
            tl.zeros((TILE,), tl.float64) if RIDGES == ABSENT else tl.load(RIDGE + i, i < P, 0.0),
        )
        own = tl.sum(tl.where(on_diagonal, gram[b * (b + 1) // 2 + b], 0.0), 1)
        diagonal = diagonal + (own + ridge[b],)
        size += tl.sum(diagonal[b])
        state = tl.maximum(
            state, tl.max(tl.where(i < P, column_state(limit, diagonal[b], ridge[b]), 0))
        )
        side = cross[b]
        if ONES:
            column_sums = column_sums + (_side_column(side, K),)
            means = means + (column_sums[b][:, None] * inverse_weight,)
            side = tl.where(s[None, :] == K, means[b], side - means[b] * sums[None, :])
        centred = centred + (side,)
        for a in tl.static_range(b + 1):
            tile = gram[len(G)]
            if a == b:
                pivots = tl.where(diagonal[b] == 0, 1.0, diagonal[b])
                tile = tl.where(on_diagonal, pivots[:, None], tile)
            G = G + (tile - means[b] * column_sums[a][None, :] if ONES else tile,)
    M = _inverse_factor(G, P - ONES)

    z, coef = (), ()
    for b in tl.static_range(BLOCKS):
        tile = tl.zeros_like(centred[b])
        for a in tl.static_range(b + 1):
            tile = _product(M[b * (b + 1) // 2 + a], centred[a], tile)
        z = z + (tile,)
    for a in tl.static_range(BLOCKS):
        tile = tl.zeros_like(z[a])
        for b in tl.static_range(a, BLOCKS):
            tile = _product(tl.trans(M[b * (b + 1) // 2 + a]), z[b], tile)
        coef = coef + (tile,)

    # Sums over the slopes, for each column of the side. Each waits for its last step until all
    # blocks are in, as that step is an exchange between lanes.
    nothing = tl.zeros_like(z[0])
    explained, penalty, scale, norm, offset = nothing, nothing, nothing, nothing, nothing
    inflations, variances = tl.zeros((TILE,), tl.float64), tl.zeros((TILE,), tl.float64)
    for a in tl.static_range(BLOCKS):
        square = coef[a] * coef[a]
        explained, penalty = explained + z[a] * z[a], penalty + ridge[a][:, None] * square
        scale, norm = scale + diagonal[a][:, None] * square, norm + square
        if ONES:
            offset += means[a] * coef[a]
        tile = tl.zeros((TILE, TILE), tl.float64)
        for b in tl.static_range(a, BLOCKS):
            tile += M[b * (b + 1) // 2 + a] * M[b * (b + 1) // 2 + a]
        lengths = tl.sum(tile, 0)
        inflations += lengths * diagonal[a]
        variances += tl.where(diagonal[a] == 0, 0.0, lengths)
    inflation, variance = tl.sum(inflations), tl.sum(variances)
    constant = sums * inverse_weight - tl.sum(offset, 0)
    rss = squares - sums * inverse_weight * sums - tl.sum(explained + penalty, 0)
    if ONES:
        of_constant = inverse_weight + tl.sum(tl.where(s == K, tl.sum(explained, 0), 0.0))
        inflation, variance = inflation + of_constant * weight, variance + of_constant
    scales = squares + tl.sum(scale, 0) + weight * constant * constant
    norms = tl.sum(norm, 0) + constant * constant
    is_inexact = needs_refinement(limit, rss, scales, norms, inflation * variance) & (s < K)

    verdict = judge(limit, state, size, inflation, tl.max(is_inexact.to(tl.int32)) > 0)
    usable = is_usable(verdict)
    tl.store(results.verdict, verdict)
    _store_targets(
        results.coef, tl.where(usable, constant, 0.0), zero_unless(usable, coef), P, K, ONES
    )
    if output == SOLUTION:
        tl.store(results.nobs, tl.where(usable, nobs, 0.0))
        ratio = tl.max(tl.where(s < K, scale_over_rss(scales, rss), 0.0))
        tl.store(results.cancellation, tl.where(usable, inflation + ratio, 0.0))
        tl.store(results.rss + s, tl.where(usable, tl.maximum(rss, 0.0), 0.0), s < K)
        _store_tiles(results.inverse_factor, zero_unless(usable, M), P, ONES, False)
        if ONES:
            tl.store(results.rank_mask, (weight != 0).to(tl.int8))
            first = tl.where(weight == 0, 1.0, tl.sqrt(inverse_weight))
            tl.store(results.inverse_factor, tl.where(usable, first, 0.0))
        for b in tl.static_range(BLOCKS):
            i = ONES + b * TILE + c
            tl.store(results.rank_mask + i, (diagonal[b] != 0).to(tl.int8), i < P)
            if ONES:
                tl.store(
                    results.inverse_factor + i, tl.where(usable, -_side_column(z[b], K), 0.0), i < P
                )
                tl.store(results.inverse_factor + i * P, 0.0, i < P)


@triton.jit
def tiled(
    rows: tl.tuple,
    results: tl.tuple,
    sizes: tl.tuple,
    TOLERANCES: tl.tensor,
    COLUMNS: tl.constexpr,
    K: tl.constexpr,
    ONES: tl.constexpr,
    SHARING: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    P: tl.constexpr = COLUMNS + ONES
    SIDE: tl.constexpr = 8 if K + ONES <= 8 else 16 if K + ONES <= 16 else 32
    moments = _sum_moments(rows, COLUMNS, K, ONES, SHARING[2], SIDE, STEPS)
    if sizes.output == MOMENTS:
        _store_moments(moments, results, P, K, ONES)
    else:
        limit = read_tolerances(TOLERANCES)
        _solve(moments, rows.ridge, results, sizes.output, limit, P, K, ONES, SHARING[3])
