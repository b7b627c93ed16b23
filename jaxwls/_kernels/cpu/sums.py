"""Add up the moments of a problem's rows, a tile at a time."""

import numpy as np

from ..limits import LEAST_SLACK
from .compiler import routine
from .product import DENSE, multiply
from .simd import (
    LANES,
    Pointer,
    inlined,
    leading,
    load,
    splat,
    sqrt,
    store,
    total,
    where,
)
from .tiles import Layout, Rows, Scratch, fill

# What `accumulate` takes the moments of: [X y], [X r], [XF r], or the scores of a sandwich, which
# are r·XF divided by 1, √(1 − leverage) or 1 − leverage.
PLAIN, RESIDUALS, WHITENED, SCORES = range(4)


@routine
def squared_lengths(L: Layout, tile: Pointer, count: int, out: Pointer) -> int:
    """The sum of squares of the first `L.columns` entries of each row."""
    last = L.width - LANES
    for i in range(count):
        row, j = tile + i * L.stride, 0
        z = where(leading(L.columns - last), load(row + last), 0.0)
        squares = z * z
        while j < last:
            squares, j = squares + load(row + j) * load(row + j), j + LANES
        out[i] = total(squares)
    return 0


@inlined
def _to_scores(L: Layout, S: Scratch, count: int, power: int) -> None:
    scales = S.vectors
    if power:
        squared_lengths(L, S.spare, count, scales)
    for i in range(0, count, LANES):
        slack = 1.0 - load(scales + i) if power else splat(1.0)
        slack = where(slack > LEAST_SLACK, slack, np.nan)
        store(scales + i, 1.0 / (sqrt(slack) if power == 1 else slack))
    for i in range(count):
        row, j = S.spare + i * L.stride, 0
        scale = scales[i] * row[L.columns]
        while j < L.columns:
            store(row + j, load(row + j) * scale)
            j += LANES


@routine
def transform(L: Layout, S: Scratch, count: int, mode: int, band: int) -> int:
    """Replace y by the residuals, or if WHITENED put [X·basis, residuals] in the spare tile."""
    first, target = L.columns // LANES * LANES, S.tile
    if mode >= WHITENED:
        target = S.spare
        for i in range(count):
            j = first
            while j < L.columns + L.k:
                y = load(S.tile + (i * L.stride + j))
                store(target + (i * L.stride + j), where(leading(L.columns - j), 0.0, y))
                j += LANES
        X, shape = (S.tile, L.stride, 1), (count, first, L.columns)
        multiply((target, L.stride), X, (S.transform, L.stride), shape, False, DENSE, band)
    multiply(
        (target + first, L.stride),
        (S.tile, L.stride, 1),
        (S.transform + first, L.stride),
        (count, L.columns + L.k - first, L.columns),
        True,
        DENSE,
        DENSE,
    )
    return 0


@routine
def set_transform(
    L: Layout, S: Scratch, basis: Pointer, coef: Pointer, steps: tuple[int, int, int]
) -> int:
    """Lay out [basis | −coef] and return the lower bandwidth of the basis.

    `steps` is (whether there is a basis, row stride of coef, distance between entries).
    """
    whiten, coef_row, step = steps
    band = 0
    for i in range(L.columns):
        row = S.transform + i * L.stride
        for j in range(L.columns):
            row[j] = basis[(i * L.columns + j) * step] if whiten else 0.0
            if row[j] != 0:
                band = max(band, i - j)
        for j in range(L.k):
            row[L.columns + j] = -coef[(i * coef_row + j) * step]
    return band


@routine
def accumulate(rows: Rows, L: Layout, S: Scratch, mode: int, band: int) -> int:
    """Leave the moments of the rows in the scratch, and return the number of rows with w > 0.

    RESIDUALS skips X'WX, which is known from the plain pass.
    """
    first = L.columns // LANES * LANES if mode == RESIDUALS else 0
    q, nobs, at = L.columns + (L.k if mode < SCORES else 0), 0, rows.begin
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
        tile = S.spare if mode >= WHITENED else S.tile
        multiply(
            (S.moments + first * L.width, L.width),
            (tile + first, 1, L.stride),
            (tile, L.stride),
            (q - first, L.width, count),
            at > rows.begin,
            first,
            DENSE,
        )
        j = 0
        while q > L.width and j < L.k:
            even = odd = splat(0.0)
            store(tile + (count * L.stride + L.columns + j), 0.0)
            i = 0
            while i < count:
                upper = load(tile + (i * L.stride + L.columns + j))
                lower = load(tile + ((i + 1) * L.stride + L.columns + j))
                even, odd = even + upper * upper, odd + lower * lower
                i += 2
            store(S.squares + j, load(S.squares + j) + (even + odd))
            j += LANES
        at += count
        if at >= rows.end:
            break
    if q <= L.width:  # the squares came for free, in the padding
        for j in range(L.k):
            S.squares[j] = S.moments[(L.columns + j) * (L.width + 1)]
    return nobs
