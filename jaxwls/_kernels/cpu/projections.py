"""X times some vectors: fitted values, and the lengths behind leverage."""

import math
from typing import NamedTuple

from jax import Array

from ..._core.rows import Rows
from .. import passes
from ..results import Projections
from .buffers import doubles_of
from .calls import Input, Output, Result, launch, split_count, unpack
from .columns import SPARE, column_height, copy_matrix, from_columns, set_column, to_columns
from .handler import FINISHED, NO_MEMORY, schedule
from .product import DENSE, multiply
from .row_buffers import PLAIN_ROWS, RowArguments, open_rows, part_of, row_arguments, row_range
from .simd import LANES, allocate, is_null, load, padded, read, release, skip, splat, store, where


class Call(NamedTuple):
    rows: RowArguments
    F: Input
    coef: Input
    fitted: Output
    squared_lengths: Output


def project_rows(frame: int, begin: int, end: int) -> int:
    call, parts = unpack(frame, Call), schedule(frame).parts
    data = open_rows(call.rows, call.fitted)
    batch, n, p, P = data.batch, data.n, data.L.p, data.L.P
    m, k = call.F.size // P, call.coef.size // P
    H, columns = column_height(P + m + k), 1 + padded(p) + m + padded(k) + LANES
    spare = allocate(SPARE + columns * H + P * (m + k) + LANES)
    if is_null(spare):
        return NO_MEMORY
    X, V = spare + SPARE, spare + (SPARE + columns * H)
    Z, fitted = X + (1 + padded(p)) * H, X + (1 + padded(p) + m) * H
    set_column(X, H, 1.0)
    for unit in range(begin, end):
        problem = unit // parts
        rows = part_of(row_range(data, problem), unit % parts, parts, 0, True)
        copy_matrix((V, m + k), (doubles_of(call.F, batch, problem), m), (P, m))
        copy_matrix((V + m, m + k), (doubles_of(call.coef, batch, problem), k), (P, k))
        for at in range(rows.begin, rows.end, H):
            count, place = min(H, rows.end - at), problem * n + at
            to_columns(X + H, H, skip(rows.X, at * p), (count, p), spare)
            design = X + (1 - data.L.ones) * H, H
            multiply((Z, H), (V, 1, m + k), design, (m + k, count, P), False, DENSE, DENSE)
            for i in range(0, count if rows.w[0] else 0, LANES):
                is_live = read(rows.w, at + i, count - i) > 0.0
                for j in range(k):
                    store(fitted + (j * H + i), where(is_live, load(fitted + (j * H + i)), 0.0))
            from_columns(skip(call.fitted.array, place * k), fitted, H, (count, k), spare)
            if m:
                for i in range(0, count, LANES):
                    squares = splat(0.0)
                    for j in range(m):
                        squares += load(Z + (j * H + i)) * load(Z + (j * H + i))
                    store(Z + i, squares)
                from_columns(skip(call.squared_lengths.array, place), Z, H, (count, 1), spare)
    release(spare)
    return FINISHED


def _launch(rows: Rows, F: Array | None, coef: Array) -> Call:
    batch, k = rows.batch_with(F, coef), coef.shape[-1]
    cycles = 100 + rows.n * (2 + rows.P * (4 + k + (0 if F is None else rows.P)) // 8)
    lengths = None if F is None else Result((rows.n,))
    call = Call(row_arguments(rows), F, coef, Result((rows.n, k)), lengths)
    parts = split_count(math.prod(batch), cycles)
    return launch(project_rows, call, batch, cycles=cycles, parts=parts)


@passes.projections.kernel("cpu", understands=PLAIN_ROWS)
def projections(rows: Rows, F: Array, coef: Array) -> Projections:
    done = _launch(rows.replace(w=None), F, coef)
    return Projections(done.squared_lengths, done.fitted)


@passes.times.kernel("cpu", understands=PLAIN_ROWS)
def times(rows: Rows, v: Array) -> Array:
    return _launch(rows, None, v).fitted
