"""How a `Problem` crosses into a kernel, on both sides of the call."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from ..._problem import Problem, readable
from .simd import as_ints, inlined, jitable, skip
from .tiles import Layout, Rows, layout
from .xla import OPTIONS, Buffer, entry, launch, operand, position, settings

EXTRA = 9  # position of the first operand that is a kernel's own
FLAGS = OPTIONS + 3  # position of the first setting that is a kernel's own


def launch_on(
    problem: Problem,
    task: Callable[[int, int, int], None],
    results: list,
    *extras: Any,
    sorted_rows: tuple[Array, Array] | None = None,
    batch: tuple[int, ...] | None = None,
    flags: Sequence[int] = (),
    **schedule: int,
) -> list:
    """`launch` a task that starts with `open_data`. Its own `extras` and `flags` come after."""
    arrays: dict[str, Any] = {"X": problem.X, "y": problem.y, "w": problem.w}
    flat, transposed, live = {}, set(), None
    for name, source in (problem.sources or {}).items():
        if not source.transposed:  # an empty array tells its shape
            arrays[name], flat[name] = np.zeros((*arrays[name].shape, 0)), source.array
        elif name == "X" or problem.k > 1:
            arrays[name], live = source.array, source.live
            transposed.add(name)
    data = [*map(readable, [*arrays.values(), *map(flat.get, arrays), live])]
    operands = [*data, *(sorted_rows or (None, None)), *extras]
    options = [problem.ones, "X" in transposed, "y" in transposed, *flags]
    batch = problem.batch if batch is None else batch
    return launch(task, batch, operands, results, options=options, **schedule)


def cycles_per_row(P: int, k: int) -> int:
    return 8 + (P + k) * (P + 16) // 32


class Data(NamedTuple):
    batch: Buffer
    X: Buffer
    y: Buffer
    w: Buffer
    live: Buffer
    order: Buffer  # row numbers, sorted by group
    bounds: Buffer  # where each group begins and ends among them
    n: int
    X_columns: int
    y_columns: int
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
def open_data(frame: int, batch: Buffer) -> Data:
    """`batch` is any result that has the whole batch's shape."""
    X, y, w, options = (
        _array(frame, 0, 2),
        _array(frame, 1, 2),
        _array(frame, 2, 1),
        settings(frame) + OPTIONS,
    )
    flip_X, flip_y = options[1], options[2]
    n, p, k = X.dims[X.rank + flip_X], X.dims[X.rank + 1 - flip_X], y.dims[y.rank + 1 - flip_y]
    live, order, bounds = operand(frame, 6), operand(frame, 7), operand(frame, 8)
    return Data(
        batch, X, y, w, live, order, bounds, n, n * flip_X, n * flip_y, layout(options[0], p, k)
    )


@inlined
def rows_of(data: Data, problem: int) -> Rows:
    order, begin, end, batch = 0, 0, data.n, data.batch
    if data.bounds.size:
        order = data.order.array[0] + 4 * data.n * position(data.order, batch, problem)
        bounds = as_ints(data.bounds.array[0] + 8 * position(data.bounds, batch, problem))
        begin, end = bounds[0] + 0, bounds[1] + 0
    X, y = entry(data.X, batch, problem), entry(data.y, batch, problem)
    live, w = entry(data.live, batch, problem), entry(data.w, batch, problem)
    return Rows(X, y, data.L.k, data.X_columns, data.y_columns, live, w, order, begin, end)


@inlined
def part_of(rows: Rows, part: int, parts: int, target: int, weighted: bool) -> Rows:
    """One of `parts` ranges of the rows, with the targets from `target` on."""
    size = (rows.end - rows.begin + parts - 1) // parts
    begin = min(rows.begin + part * size, rows.end)
    y, end = skip(rows.y, target * max(rows.y_columns, 1)), min(begin + size, rows.end)
    live = skip(rows.live, target if rows.y_columns and rows.live[0] else 0)
    w = rows.w if weighted else (0, 0)
    return Rows(
        rows.X, y, rows.y_stride, rows.X_columns, rows.y_columns, live, w, rows.order, begin, end
    )
