"""How a `Problem` crosses into a kernel, on both sides of the call."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._problem import Problem
from .simd import as_ints, inlined, jitable, skip
from .tiles import Layout, Rows, layout
from .xla import OPTIONS, Buffer, entry, operand, position, result, settings

EXTRA = 8  # position of the first operand that is a kernel's own
FLAGS = OPTIONS + 1  # position of the first setting that is a kernel's own


def _readable(array: Array | None) -> Array | None:
    """Kernels read the four common float types as they are; the rest is widened exactly."""
    if array is None or array.dtype in (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64):
        return array
    return array.astype(jnp.float32 if array.dtype.itemsize < 4 else jnp.float64)


def operands(problem: Problem, sorted_rows: tuple[Array, Array] | None = None) -> list:
    """A borrowed array goes as its memory, with an empty array to tell its shape."""
    memory, arrays = problem.memory or {}, {"X": problem.X, "y": problem.y, "w": problem.w}
    data = [
        np.zeros((*np.shape(a), 0)) if name in memory else _readable(a)
        for name, a in arrays.items()
    ]
    return [*data, *map(memory.get, arrays), *(sorted_rows or (None, None))]


def cycles_per_row(P: int, k: int) -> int:
    return 8 + (P + k) * (P + 16) // 32


class Data(NamedTuple):
    batch: Buffer
    X: Buffer
    y: Buffer
    w: Buffer
    order: Buffer  # row numbers, sorted by group
    bounds: Buffer  # where each group begins and ends among them
    n: int
    L: Layout


@jitable
def _array(frame: int, place: int, axes: int) -> Buffer:
    buffer, memory = operand(frame, place), operand(frame, place + 3)
    if memory.size == 0:
        return buffer
    size = buffer.dims[buffer.rank] * (buffer.dims[buffer.rank + 1] if axes == 2 else 1)
    array = skip(memory.array, memory.size - buffer.problems * size)
    return Buffer(array, buffer.dims, buffer.rank, buffer.problems, size)


@jitable
def open_data(frame: int) -> Data:
    X, y = _array(frame, 0, 2), _array(frame, 1, 2)
    L = layout(settings(frame)[OPTIONS], X.dims[X.rank + 1], y.dims[y.rank + 1])
    w, order, bounds = _array(frame, 2, 1), operand(frame, 6), operand(frame, 7)
    return Data(result(frame, 0), X, y, w, order, bounds, X.dims[X.rank], L)


@inlined
def rows_of(data: Data, problem: int) -> Rows:
    order, begin, end, batch = 0, 0, data.n, data.batch
    if data.bounds.size:
        order = data.order.array[0] + 4 * data.n * position(data.order, batch, problem)
        bounds = as_ints(data.bounds.array[0] + 8 * position(data.bounds, batch, problem))
        begin, end = bounds[0] + 0, bounds[1] + 0
    X, y, w = (
        entry(data.X, batch, problem),
        entry(data.y, batch, problem),
        entry(data.w, batch, problem),
    )
    return Rows(X, y, data.L.k, w, order, begin, end)


@inlined
def part_of(rows: Rows, part: int, parts: int, target: int) -> Rows:
    """One of `parts` ranges of the rows, with the targets from `target` on."""
    size = (rows.end - rows.begin + parts - 1) // parts
    begin = min(rows.begin + part * size, rows.end)
    y = skip(rows.y, target)
    return Rows(rows.X, y, rows.y_stride, rows.w, rows.order, begin, min(begin + size, rows.end))
