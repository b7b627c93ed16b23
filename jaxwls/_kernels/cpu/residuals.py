"""The score and the sum of squares of one target, which are too little work for `multiply`."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._core.rows import Rows
from ..results import Moments
from .buffers import doubles_of
from .bundles import dot, four_dots
from .calls import MOST_SPLITS, Input, Output, Result, add_splits, launch, split_count, unpack
from .columns import SPARE, column_height, set_column, to_columns
from .handler import FINISHED, NO_MEMORY, schedule
from .product import DENSE, multiply
from .row_buffers import RowArguments, open_rows, part_of, row_arguments, row_range
from .simd import (
    LANES,
    allocate,
    as_doubles,
    as_vectors,
    bits,
    count_set,
    is_null,
    leading,
    load,
    padded,
    read,
    release,
    skip,
    splat,
    store,
    total,
    where,
)


class Call(NamedTuple):
    rows: RowArguments
    coef: Input
    sums: Output  # for each range of rows: X'Wr, then r'Wr and nobs


def add_residuals(frame: int, begin: int, end: int) -> int:
    call, parts = unpack(frame, Call), schedule(frame).parts
    data = open_rows(call.rows, call.sums)
    p, P, H = data.L.p, data.L.P, column_height(data.L.P + 1)
    spare = allocate(SPARE + (2 + padded(p)) * H + P * LANES)
    if is_null(spare):
        return NO_MEMORY
    X, wr = spare + (SPARE + H), spare + SPARE
    design, score, apart = (
        X + (1 - data.L.ones) * H,
        as_vectors(X + (1 + padded(p)) * H),
        H // LANES,
    )
    set_column(X, H, 1.0)
    for unit in range(begin, end):
        problem = unit // parts
        rows = part_of(row_range(data, problem), unit % parts, parts, 0, True)
        coef, squares, nobs = doubles_of(call.coef, data.batch, problem), splat(0.0), 0
        set_column(as_doubles(score), P * LANES, 0.0)
        for at in range(rows.begin, rows.end, H):
            count, of_tile = min(H, rows.end - at), splat(0.0)
            to_columns(X + H, H, skip(rows.X, at * p), (count, p), spare)
            multiply((wr, H), (coef, 0, 1), (design, H), (1, count, P), False, DENSE, DENSE)
            for i in range(0, count, LANES):
                w = read(rows.w, at + i, count - i) if rows.w[0] else splat(1.0)
                w = where(leading(count - i), where(w < 0.0, np.nan, w), 0.0)
                r = where(w == 0.0, 0.0, read(rows.y, at + i, count - i) - load(wr + i))
                store(wr + i, w * r)
                of_tile, nobs = of_tile + w * r * r, nobs + count_set(w > 0.0)
                for j in range(1, 1 + p if bits(w == 0.0) else 0):  # padding may hold NaN
                    store(X + (j * H + i), where(w == 0.0, 0.0, load(X + (j * H + i))))
            squares, registers = squares + of_tile, padded(count) // LANES
            for j in range(0, P - 3, 4):
                to, columns = score + j, as_vectors(design + j * H)
                a, b, c, d = four_dots(columns, apart, 1, as_vectors(wr), 1, registers)
                to[0], to[1], to[2], to[3] = to[0] + a, to[1] + b, to[2] + c, to[3] + d
            for j in range(P & -4, P):
                score[j] += dot(as_vectors(design + j * H), 1, as_vectors(wr), 1, registers)
        sums = as_doubles(call.sums.array[0]) + unit * (P + 2)
        for j in range(P):
            sums[j] = total(score[j])
        sums[P], sums[P + 1] = total(squares), nobs
    release(spare)
    return FINISHED


def residual_moments(rows: Rows, coef: Array) -> Moments:
    P, batch, cycles = rows.P, rows.batch_with(coef), 100 + rows.n * (3 + rows.P)
    parts = min(split_count(math.prod(batch), cycles), MOST_SPLITS)
    call = Call(row_arguments(rows), coef, Result((parts, P + 2)))
    done = launch(add_residuals, call, batch, cycles=cycles, parts=parts)
    score, squares, nobs = jnp.split(add_splits(done.sums, len(batch)), [P, P + 1], -1)
    return Moments(jnp.zeros((*batch, P, P)), score[..., None], squares, nobs[..., 0])
