"""The transpose of a problem's X times some vectors."""

import math
from typing import NamedTuple

from jax import Array

from ..._core.rows import Rows
from .. import passes
from .buffers import doubles_of
from .calls import MOST_SPLITS, Input, Output, Result, add_splits, launch, split_count, unpack
from .columns import copy_matrix, from_columns
from .handler import FINISHED, NO_MEMORY, schedule
from .product import DENSE, multiply
from .row_buffers import PLAIN_ROWS, RowArguments, open_rows, part_of, row_arguments, row_range
from .simd import LANES, allocate, is_null, load, padded, release, skip, store
from .tiles import carve, fill, tiles_size


class Call(NamedTuple):
    rows: RowArguments
    sums: Output  # for each range of rows
    F: Input


def add_products(frame: int, begin: int, end: int) -> int:
    call, parts = unpack(frame, Call), schedule(frame).parts
    data = open_rows(call.rows, call.sums)
    L, P = data.L, data.L.P
    m = call.sums.size // (parts * P)
    memory = allocate(tiles_size(L) + padded(m) * L.width + (P * L.width if call.F.size else 0))
    if is_null(memory):
        return NO_MEMORY
    S = carve(memory, L)
    sums, F = (S.transform, L.width), (S.transform + padded(m) * L.width, L.width)
    for unit in range(begin, end):
        problem = unit // parts
        rows = part_of(row_range(data, problem), unit % parts, parts, 0, True)
        if call.F.size:
            copy_matrix(F, (doubles_of(call.F, data.batch, problem), P), (P, P))
        for at in range(rows.begin, max(rows.end, rows.begin + 1), L.height):
            count, left = min(L.height, rows.end - at), (S.tile + P, 1, L.stride)
            fill(rows, at, count, L, S)
            if call.F.size:
                X, left = (S.tile, L.stride, 1), (S.spare, 1, L.stride)
                multiply((S.spare, L.stride), X, F, (count, P, P), False, DENSE, DENSE)
                for i in range(count):
                    row, y = S.spare + i * L.stride, S.tile[i * L.stride + P]
                    for j in range(0, P, LANES):
                        store(row + j, load(row + j) * y)
            multiply(sums, left, (S.tile, L.stride), (m, P, count), at > rows.begin, DENSE, DENSE)
        from_columns(skip(call.sums.array, unit * P * m), sums[0], L.width, (P, m), S.spare)
    release(memory)
    return FINISHED


@passes.transpose_times.kernel("cpu", understands=PLAIN_ROWS)
def transpose_times(rows: Rows, F: Array | None) -> Array:
    batch, columns = rows.batch_with(F), rows.k if F is None else rows.P
    cycles = 100 + rows.n * (8 + rows.P * (4 + columns) // 8)
    parts = min(split_count(math.prod(batch), cycles), MOST_SPLITS)
    call = Call(row_arguments(rows), Result((parts, rows.P, columns)), F)
    sums = launch(add_products, call, batch, cycles=cycles, parts=parts).sums
    return add_splits(sums, len(batch))
