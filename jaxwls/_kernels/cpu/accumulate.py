"""Add up the moments of a problem's rows, a tile at a time."""

from typing import NamedTuple

import numpy as np

from ..tolerances import LEAST_ONE_MINUS_LEVERAGE
from .compiler import routine
from .product import DENSE, multiply
from .simd import LANES, Pointer, inlined, leading, load, splat, sqrt, store, total, where
from .tiles import RowRange, Scratch, TileShape, fill

# What `accumulate` takes the moments of: [X y], [X r], [XF r], or the scores of a sandwich, which
# are r·XF divided by 1, √(1 − leverage) or 1 − leverage.
PLAIN, RESIDUALS, PRECONDITIONED, SCORES = range(4)


class Spacing(NamedTuple):
    """How F and coef lie in memory."""

    coef_row: int  # entries in a row of coef
    entry: int  # doubles from one entry to the next


@routine
def squared_lengths(L: TileShape, tile: Pointer, count: int, out: Pointer) -> int:
    """The sum of squares of the first `L.P` entries of each row."""
    last = L.width - LANES
    for i in range(count):
        row, j = tile + i * L.stride, 0
        z = where(leading(L.P - last), load(row + last), 0.0)
        squares = z * z
        while j < last:
            squares, j = squares + load(row + j) * load(row + j), j + LANES
        out[i] = total(squares)
    return 0


@inlined
def _to_scores(L: TileShape, S: Scratch, count: int, power: int) -> None:
    scales = S.vectors
    if power:
        squared_lengths(L, S.spare, count, scales)
    for i in range(0, count, LANES):
        left = 1.0 - load(scales + i) if power else splat(1.0)  # 1 − leverage
        left = where(left > LEAST_ONE_MINUS_LEVERAGE, left, np.nan)
        store(scales + i, 1.0 / (sqrt(left) if power == 1 else left))
    for i in range(count):
        row, j = S.spare + i * L.stride, 0
        scale = scales[i] * row[L.P]
        while j < L.P:
            store(row + j, load(row + j) * scale)
            j += LANES


@routine
def transform(L: TileShape, S: Scratch, count: int, mode: int, band: int) -> int:
    """Replace y by the residuals, or if PRECONDITIONED put [X·F, residuals] in the spare tile."""
    first, target = L.P // LANES * LANES, S.tile
    if mode >= PRECONDITIONED:
        target = S.spare
        for i in range(count):
            j = first
            while j < L.P + L.k:
                y = load(S.tile + (i * L.stride + j))
                store(target + (i * L.stride + j), where(leading(L.P - j), 0.0, y))
                j += LANES
        X, shape = (S.tile, L.stride, 1), (count, first, L.P)
        multiply((target, L.stride), X, (S.transform, L.stride), shape, False, DENSE, band)
    multiply(
        (target + first, L.stride),
        (S.tile, L.stride, 1),
        (S.transform + first, L.stride),
        (count, L.P + L.k - first, L.P),
        True,
        DENSE,
        DENSE,
    )
    return 0


@routine
def set_transform(
    L: TileShape, S: Scratch, F: Pointer, coef: Pointer, has_factor: bool, spacing: Spacing
) -> int:
    """Lay out [F | −coef] and return the lower bandwidth of F."""
    band = 0
    for i in range(L.P):
        row = S.transform + i * L.stride
        for j in range(L.P):
            row[j] = F[(i * L.P + j) * spacing.entry] if has_factor else 0.0
            if row[j] != 0:
                band = max(band, i - j)
        for j in range(L.k):
            row[L.P + j] = -coef[(i * spacing.coef_row + j) * spacing.entry]
    return band


@inlined
def _add_squares(L: TileShape, S: Scratch, tile: Pointer, count: int) -> None:
    """Add the tile's y'Wy, in two sums that hide the latency of an addition."""
    j = 0
    while j < L.k:
        even = odd = splat(0.0)
        store(tile + (count * L.stride + L.P + j), 0.0)
        i = 0
        while i < count:
            upper = load(tile + (i * L.stride + L.P + j))
            lower = load(tile + ((i + 1) * L.stride + L.P + j))
            even, odd = even + upper * upper, odd + lower * lower
            i += 2
        store(S.squares + j, load(S.squares + j) + (even + odd))
        j += LANES


@routine
def accumulate(rows: RowRange, L: TileShape, S: Scratch, mode: int, band: int) -> int:
    """Leave the moments of the rows in the scratch, and return the number of rows with w > 0.

    RESIDUALS skips X'WX, which is known from the plain pass.
    """
    first = L.P // LANES * LANES if mode == RESIDUALS else 0
    q, nobs, at = L.P + (L.k if mode < SCORES else 0), 0, rows.begin
    j = 0
    while j < L.k:
        store(S.squares + j, 0.0)
        j += LANES
    while True:
        count = min(L.height, rows.end - at)
        nobs += fill(rows, at, count, L, S)
        if mode != PLAIN:
            transform(L, S, count, mode, band)
        if mode >= SCORES:
            _to_scores(L, S, count, mode - SCORES)
        tile = S.spare if mode >= PRECONDITIONED else S.tile
        multiply(
            (S.moments + first * L.width, L.width),
            (tile + first, 1, L.stride),
            (tile, L.stride),
            (q - first, L.width, count),
            at > rows.begin,
            first,
            DENSE,
        )
        if q > L.width:
            _add_squares(L, S, tile, count)
        at += count
        if at >= rows.end:
            break
    if q <= L.width:  # the squares came for free, in the padding
        for j in range(L.k):
            S.squares[j] = S.moments[(L.P + j) * (L.width + 1)]
    return nobs
