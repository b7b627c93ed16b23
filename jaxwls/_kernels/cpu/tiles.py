"""Copy a tile of a problem's rows into cache, as weighted float64."""

from typing import NamedTuple

from .compiler import routine
from .simd import (
    F32,
    LANES,
    Array,
    Lanes,
    Pointer,
    as_ints,
    as_vectors,
    as_words,
    bits,
    count_set,
    inlined,
    jitable,
    leading,
    load,
    padded,
    prefetch,
    read,
    read_one,
    skip,
    splat,
    sqrt,
    store,
    store_sequence,
    transpose,
    where,
)

TILE_DOUBLES = 3072  # half of a first-level cache
MOST_TILE_DOUBLES = 1 << 17  # a second-level cache
MOST_HEIGHT = 128  # longer sums would round worse than `tolerances.py` allows for


class TileShape(NamedTuple):
    """A row of a tile holds [1, x, y]; the 1 only if `ones`."""

    ones: int
    p: int
    k: int
    P: int  # ones + p
    width: int  # P, padded: the row stride of the moments
    stride: int  # of the tile
    height: int  # rows per tile


class RowRange(NamedTuple):
    X: Array
    y: Array
    y_stride: int  # between rows
    X_columns: int  # between columns if it lies transposed, else 0
    y_columns: int
    live: Array  # which columns of a transposed array to read; address 0 for all
    w: Array  # address 0 for unit weights
    order: int  # address of int32 row numbers, or 0 for the rows as they lie
    begin: int
    end: int


class Scratch(NamedTuple):
    vectors: Pointer  # three values per row of a tile
    tile: Pointer
    spare: Pointer  # a second tile
    transform: Pointer  # [F | −coef], with the tile's stride
    moments: Pointer  # [X y]'W X, on and below the diagonal
    squares: Pointer  # the diagonal of y'Wy
    end: Pointer


@jitable
def tile_shape(ones: int, p: int, k: int) -> TileShape:
    # RowRange are stored a register at a time, so the last store of X or y needs room to overrun.
    stride = padded(max(ones + padded(p), ones + p + (padded(k) if k > 1 else 1)))
    if stride % 64 == 0:
        stride += LANES  # or the rows of a tile would compete for a few cache sets
    # Each tile reads and writes all p² moments, so a wide one needs rows enough to pay for that.
    fitting, paying = TILE_DOUBLES // stride // LANES * LANES, max(32, padded(p // 2))
    most = max(LANES, MOST_TILE_DOUBLES // stride // LANES * LANES)
    height = min(max(fitting, paying), MOST_HEIGHT, most)
    return TileShape(ones, p, k, ones + p, padded(ones + p), stride, height)


@inlined
def tiles_size(L: TileShape) -> int:
    """For a task that needs nothing P × P. Its own memory starts at `Scratch.transform`."""
    return 3 * L.height + 2 * (L.height + 1) * L.stride + (LANES + 1) * LANES


@jitable
def scratch_size(L: TileShape) -> int:
    return tiles_size(L) + (1 + L.P + L.width) * L.stride + 2 * LANES


@jitable
def carve(memory: Pointer, L: TileShape) -> Scratch:
    tile = memory + 3 * L.height
    spare = tile + ((L.height + 1) * L.stride + LANES)
    transform = spare + ((L.height + 1) * L.stride + LANES * LANES)
    moments = transform + L.P * L.stride
    squares = moments + L.width * L.stride
    return Scratch(memory, tile, spare, transform, moments, squares, squares + (L.stride + LANES))


@inlined
def _copy(source: Array, step: int, count: int, ids: Pointer, roots: Pointer, to: tuple) -> None:
    """Scale up to a register of columns from each row. `step` is the source's row stride."""
    target, stride, rows, ahead = to
    for i in range(rows):
        index, root = ids[i] * step, splat(roots[i])
        prefetch(source, index + ahead)
        store(target + i * stride, where(root == 0.0, 0.0, read(source, index, count) * root))


@inlined
def column(source: Array, step: int, rows: RowRange, at: int, count: int, spare: Pointer) -> Lanes:
    """One value from each of the next `count` rows, up to a register."""
    if rows.order == 0 and step == 1:
        prefetch(source, at + 256)
        return read(source, at, count)
    for i in range(min(count, LANES)):
        spare[i] = read_one(source, step * (as_ints(rows.order)[at + i] if rows.order else at + i))
    return load(spare)


@routine
def _copy_transposed(
    source: Array, step: int, live: Array, shape: tuple[int, int], S: Scratch, at: tuple[int, int]
) -> int:
    """Like `_copy`, for all columns of an array that has them `step` apart."""
    (rows, columns), (offset, stride), block = shape, at, as_vectors(S.spare)
    for j in range(0, columns, LANES):
        wanted = leading(columns - j) if live[0] == 0 else read(live, j, columns - j) > 0.0
        for i in range(0, rows, LANES):
            for c in range(LANES):
                index = (j + c) * step + i
                prefetch(source, index + (rows if rows < step else 32 * step))
                block[c] = read(source, index, rows - i if bits(wanted) >> c & 1 else 0)
            transpose(block)
            for r in range(LANES):
                root = splat(S.vectors[i + r])
                store(
                    S.tile + (offset + (i + r) * stride + j),
                    where(root == 0.0, 0.0, block[r] * root),
                )
    return 0


@routine
def fill(rows: RowRange, at: int, count: int, L: TileShape, S: Scratch) -> int:
    """Put √w·[1, x, y] for `count` rows in the tile, zeros where w = 0; count the others.

    A negative weight has a NaN root, which marks its problem like any other bad value.
    """
    roots, targets, ids = S.vectors, S.vectors + L.height, as_words(S.vectors + 2 * L.height)
    present = 0
    for i in range(0, count, LANES):
        w = column(rows.w, 1, rows, at + i, count - i, roots + i) if rows.w[0] else splat(1.0)
        w = where(leading(count - i), w, 0.0)
        present += count_set(w > 0.0)
        root = sqrt(w)
        store(roots + i, root)
        if L.k == 1:
            y = column(rows.y, rows.y_stride, rows, at + i, count - i, targets + i)
            store(targets + i, where(w == 0.0, 0.0, y * root))
        store_sequence(ids + i, at + i)
    if rows.order:
        for i in range(count):
            ids[i] = as_ints(rows.order)[at + i]

    if rows.X_columns:
        shape, place = (count, L.p), (L.ones, L.stride)
        _copy_transposed(skip(rows.X, at), rows.X_columns, rows.live, shape, S, place)
    else:
        ahead = 0 if rows.order else max(L.height * L.p, 1024)  # entries to prefetch by
        for j in range(0, L.p, LANES):
            to, X = (S.tile + (L.ones + j), L.stride, count, ahead), skip(rows.X, j)
            if X[1] == F32:  # a copy of the loop that knows its dtype
                _copy((X[0], F32), L.p, L.p - j, ids, roots, to)
            else:
                _copy(X, L.p, L.p - j, ids, roots, to)

    if L.k == 1:
        for i in range(count):
            S.tile[i * L.stride + L.P] = targets[i]
    elif rows.y_columns:
        shape, place = (count, L.k), (L.P, L.stride)
        _copy_transposed(skip(rows.y, at), rows.y_columns, rows.live, shape, S, place)
    else:
        for j in range(0, L.k, LANES):
            to = (S.tile + (L.P + j), L.stride, count, 0)
            _copy(skip(rows.y, j), rows.y_stride, L.k - j, ids, roots, to)

    if L.ones:
        for i in range(count):
            S.tile[i * L.stride] = roots[i]
    return present
