"""How `Rows` cross into a task, on both sides of the call."""

from typing import NamedTuple

import jax
import numpy as np

from ..._core import layouts
from ..._core.rows import Rows
from ..interface import readable
from ..sorted_rows import sorted_rows
from .buffers import Buffer, buffer, entry, position, trailing_size
from .calls import Input
from .simd import as_ints, inlined, jitable, skip
from .tiles import RowRange, TileShape, tile_shape

# The features of `Rows` that every task understands, and all that `row_range` does.
PLAIN_ROWS = ("w", "ones", "Borrowed")
ANY_ROWS = (*PLAIN_ROWS, "groups", "Transposed")


class Stored(NamedTuple):
    """One of X, y and w, as it lies in memory."""

    memory: Input
    is_transposed: bool = False
    live: Input = None
    offset: Input = None  # if it is borrowed; and then `shape` is its true one
    shape: Input = None


class RowArguments(NamedTuple):
    X: Stored
    y: Stored
    w: Stored
    ones: int
    order: Input
    bounds: Input


def _stored(array: jax.Array | layouts.Layout | None) -> Stored:
    if array is None:
        return Stored(None)
    if isinstance(array, layouts.Transposed):
        live = None if array.live is None else readable(array.live)
        return Stored(readable(array.memory), is_transposed=True, live=live)
    if isinstance(array, layouts.Borrowed):
        shape = np.array(array.shape, np.int64).reshape(*array.offset.shape, -1)
        return Stored(array.memory, offset=array.offset, shape=shape)
    return Stored(readable(array))


def row_arguments(rows: Rows) -> RowArguments:
    y = rows.y
    if isinstance(y, layouts.Transposed) and rows.k == 1:  # one target is read as a plain column
        y = y.dense()
    order, bounds = sorted_rows(rows) or (None, None)
    return RowArguments(_stored(rows.X), _stored(y), _stored(rows.w), rows.ones, order, bounds)


def cycles_per_row(P: int, k: int) -> int:
    """A rough fit to the time that `accumulate` takes."""
    return 8 + (P + k) * (P + 16) // 32


class RowBuffers(NamedTuple):
    batch: Buffer
    X: Buffer
    y: Buffer
    w: Buffer
    live: Buffer  # the columns to read of whichever array is transposed
    order: Buffer  # row numbers, sorted by group
    bounds: Buffer  # where each group begins and ends among them
    n: int
    X_columns: int  # the distance between its columns if it is transposed, else 0
    y_columns: int
    L: TileShape


@jitable
def _opened(stored: Stored, trailing: int) -> Buffer:
    if stored.offset.size == 0:
        return stored.memory
    array = skip(stored.memory.array, as_ints(stored.offset.array[0])[0] + 0)
    return buffer(array, stored.shape.array[0], stored.shape.size, stored.shape.size - trailing)


@inlined
def open_rows(rows: RowArguments, batch: Buffer) -> RowBuffers:
    """`batch` is any result that has the whole batch's shape."""
    two, one = np.int64(2), np.int64(1)  # not literals, each of which would get its own compile
    X, y, w = _opened(rows.X, two), _opened(rows.y, two), _opened(rows.w, one)
    n, p, k = trailing_size(X, 0), trailing_size(X, 1), trailing_size(y, 1)
    live, X_columns, y_columns = rows.y.live, 0, 0
    if rows.X.is_transposed:
        n, p = p, n
        live, X_columns = rows.X.live, n
    if rows.y.is_transposed:
        k, y_columns = trailing_size(y, 0), n
    L = tile_shape(rows.ones, p, k)
    return RowBuffers(batch, X, y, w, live, rows.order, rows.bounds, n, X_columns, y_columns, L)


@inlined
def row_range(data: RowBuffers, problem: int) -> RowRange:
    """All rows of one problem."""
    order, begin, end, batch = 0, 0, data.n, data.batch
    if data.bounds.size:
        order = data.order.array[0] + 4 * data.n * position(data.order, batch, problem)
        bounds = as_ints(data.bounds.array[0] + 8 * position(data.bounds, batch, problem))
        begin, end = bounds[0] + 0, bounds[1] + 0
    X, y = entry(data.X, batch, problem), entry(data.y, batch, problem)
    live, w = entry(data.live, batch, problem), entry(data.w, batch, problem)
    return RowRange(X, y, data.L.k, data.X_columns, data.y_columns, live, w, order, begin, end)


@inlined
def part_of(rows: RowRange, part: int, parts: int, target: int, weighted: bool) -> RowRange:
    """One of `parts` ranges of the rows, with the targets from `target` on."""
    size = (rows.end - rows.begin + parts - 1) // parts
    begin = min(rows.begin + part * size, rows.end)
    y, end = skip(rows.y, target * max(rows.y_columns, 1)), min(begin + size, rows.end)
    live = skip(rows.live, target if rows.y_columns and rows.live[0] else 0)
    w = rows.w if weighted else (0, 0)
    return RowRange(
        rows.X, y, rows.y_stride, rows.X_columns, rows.y_columns, live, w, rows.order, begin, end
    )
