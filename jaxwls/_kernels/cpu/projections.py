"""Fitted values, and the lengths behind leverage."""

import math
from typing import NamedTuple

from jax import Array

from ..._core.rows import Rows
from .. import passes
from ..results import Projections
from .accumulate import Spacing, set_transform, squared_lengths
from .buffers import entry
from .calls import Input, Output, Result, launch, split_count, unpack
from .handler import FINISHED, NO_MEMORY, schedule
from .product import DENSE, multiply
from .row_buffers import (
    PLAIN_ROWS,
    RowArguments,
    cycles_per_row,
    open_rows,
    part_of,
    row_arguments,
    row_range,
)
from .simd import allocate, as_doubles, is_null, release
from .tiles import carve, fill, scratch_size


class Call(NamedTuple):
    rows: RowArguments
    F: Input
    coef: Input
    squared_lengths: Output
    fitted: Output


def project_rows(frame: int, begin: int, end: int) -> int:
    call, parts = unpack(frame, Call), schedule(frame).parts
    data = open_rows(call.rows, call.fitted)
    L, P = data.L, data.L.P
    memory = allocate(scratch_size(L))
    if is_null(memory):
        return NO_MEMORY
    S = carve(memory, L)
    for unit in range(begin, end):
        problem = unit // parts
        rows = part_of(row_range(data, problem), unit % parts, parts, 0, False)
        F = as_doubles(entry(call.F, data.batch, problem)[0])
        coef = as_doubles(entry(call.coef, data.batch, problem)[0])
        band = set_transform(L, S, F, coef, True, Spacing(L.k, 1))
        for at in range(rows.begin, rows.end, L.height):
            count, first = min(L.height, rows.end - at), problem * data.n + at
            fill(rows, at, count, L, S)
            X, shape = (S.tile, L.stride, 1), (count, P + L.k, P)
            multiply((S.spare, L.stride), X, (S.transform, L.stride), shape, False, DENSE, band)
            squared_lengths(L, S.spare, count, as_doubles(call.squared_lengths.array[0]) + first)
            fitted = as_doubles(call.fitted.array[0]) + first * L.k
            for j in range(L.k):
                for i in range(count):
                    fitted[i * L.k + j] = -S.spare[i * L.stride + P + j]
    release(memory)
    return FINISHED


# For one row to a problem, as `ungrouped` makes, laying out F would be all of the work.
@passes.projections.kernel("cpu", understands=PLAIN_ROWS, applies=lambda rows, *_: rows.n > 1)
def projections(rows: Rows, F: Array, coef: Array) -> Projections:
    batch, cycles = rows.batch_with(F, coef), rows.n * cycles_per_row(rows.P, rows.k)
    call = Call(row_arguments(rows), F, coef, Result((rows.n,)), Result((rows.n, rows.k)))
    parts = split_count(math.prod(batch), cycles)
    done = launch(project_rows, call, batch, cycles=cycles, parts=parts)
    return Projections(done.squared_lengths, done.fitted)
