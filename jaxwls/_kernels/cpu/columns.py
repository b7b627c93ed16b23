"""Tiles that hold one *row* in each lane, for the passes that work on each row on its own.

Such a tile is the transpose of the array: each column is a run of registers, `height` values long.
"""

from llvmlite import ir
from numba import types
from numba.core import cgutils

from .compiler import routine
from .product import WIDTH
from .simd import (
    F32,
    F64,
    INT,
    LANES,
    VECTOR,
    Array,
    Builder,
    Pointer,
    Value,
    as_vectors,
    emit_transpose,
    inlined,
    instruction,
    load,
    prefetch,
    read,
    splat,
    store,
    transpose,
    write,
)
from .tiles import TILE_DOUBLES

BLOCK = WIDTH * LANES  # the rows that a block of `multiply` takes at once
LEAST_HEIGHT, MOST_HEIGHT = 48, 144  # to pay for a tile's calls; to keep its sums short
SPARE = LANES * LANES  # doubles that `to_columns` and `from_columns` need for themselves


@inlined
def column_height(columns: int) -> int:
    """For a task that works on this many columns in all."""
    return min(max(TILE_DOUBLES // columns // BLOCK * BLOCK, LEAST_HEIGHT), MOST_HEIGHT)


def _emit_square(b: Builder, outwards: bool, *args: Value) -> None:
    """Move a whole square between a tile and a float32 or float64 array."""
    tile, height, array, index, width = args
    address, dtype = cgutils.unpack_tuple(b, array)

    def places(start: Value, step: Value, kind: ir.Type) -> list[Value]:
        offsets = (b.mul(step, INT(i)) for i in range(LANES))
        return [b.bitcast(b.gep(start, [offset]), kind.as_pointer()) for offset in offsets]

    with b.if_else(b.icmp_signed("==", dtype, INT(F32)), likely=True) as branches:
        for branch, element in zip(branches, (ir.FloatType(), ir.DoubleType()), strict=True):
            with branch:
                kind, start = (
                    ir.VectorType(element, LANES),
                    b.inttoptr(address, element.as_pointer()),
                )
                rows, columns = (
                    places(b.gep(start, [index]), width, kind),
                    places(tile, height, VECTOR),
                )
                sources, targets = (columns, rows) if outwards else (rows, columns)
                values = [b.fpext(b.load(at, align=1), VECTOR) for at in sources]
                for value, at in zip(emit_transpose(b, values), targets, strict=True):
                    b.store(b.fptrunc(value, kind) if outwards else value, at, align=1)


_read_square = instruction(types.void)(lambda b, *args: _emit_square(b, False, *args))
_write_square = instruction(types.void)(lambda b, *args: _emit_square(b, True, *args))


@routine
def to_columns(
    tile: Pointer, height: int, source: Array, shape: tuple[int, int], spare: Pointer
) -> int:
    """Zeros fill the last register. Unless there is one column, up to `padded` ones are written.

    A source at the address 0 is one column of ones.
    """
    rows, width = shape
    size, square = rows * width, as_vectors(spare)
    if width == 1:
        for i in range(0, rows, LANES):
            prefetch(source, i + 2 * MOST_HEIGHT)
            store(tile + i, read(source, i, rows - i) if source[0] else splat(1.0))
        return 0
    # A register may run over into the next row, but not past the last one.
    last = size - (LANES - 1) * width - LANES if source[1] == F32 or source[1] == F64 else -1
    for i in range(0, rows, LANES):
        for j in range(0, width, LANES):
            at, to = i * width + j, tile + (j * height + i)
            prefetch(source, size + i * width + j * LANES)  # the next tile
            if at <= last:
                _read_square(to, height, source, at, width)
                continue
            for r in range(LANES):
                square[r] = read(source, at + r * width, size - at - r * width)
            transpose(square)
            for r in range(LANES):
                store(to + r * height, square[r])
    return 0


@routine
def from_columns(
    out: Array, tile: Pointer, height: int, shape: tuple[int, int], spare: Pointer
) -> int:
    """The reverse, into a float32 or float64 array."""
    rows, width = shape
    size, square = rows * width, as_vectors(spare)
    if width == 1:
        for i in range(0, rows, LANES):
            write(out, i, rows - i, load(tile + i))
        return 0
    last = size - (LANES - 1) * width - LANES
    for i in range(0, rows, LANES):
        # From the right, as a row's last register runs over into the next row.
        for j in range((width - 1) & -LANES, -1, -LANES):
            at, source = i * width + j, tile + (j * height + i)
            if at <= last:
                _write_square(source, height, out, at, width)
                continue
            for r in range(LANES):
                square[r] = load(source + r * height)
            transpose(square)
            for r in range(min(LANES, rows - i)):
                write(out, at + r * width, size - at - r * width, square[r])
    return 0


@inlined
def set_column(column: Pointer, height: int, value: float) -> None:
    for i in range(0, height, LANES):
        store(column + i, value)


@routine
def copy_matrix(
    to: tuple[Pointer, int], source: tuple[Pointer, int], shape: tuple[int, int]
) -> int:
    """Each is a pointer and a row stride."""
    for i in range(shape[0]):
        row, other, j = to[0] + i * to[1], source[0] + i * source[1], 0
        while j + LANES <= shape[1]:
            store(row + j, load(other + j))
            j += LANES
        while j < shape[1]:
            row[j] = other[j]
            j += 1
    return 0
