"""Moments alone, for problems so few or so large that their rows are split over the threads."""

import math
from typing import NamedTuple

from jax import Array

from ..._core.rows import Rows
from .. import passes
from ..results import Moments
from .accumulate import PLAIN, PRECONDITIONED, RESIDUALS, SCORES, Spacing, accumulate, set_transform
from .buffers import entry
from .calls import MOST_SPLITS, Input, Output, Result, add_splits, launch, split_count, unpack
from .handler import FINISHED, NO_MEMORY
from .residuals import residual_moments
from .row_buffers import (
    ANY_ROWS,
    PLAIN_ROWS,
    RowArguments,
    cycles_per_row,
    open_rows,
    part_of,
    row_arguments,
    row_range,
)
from .simd import allocate, as_doubles, is_null, release
from .tiles import carve, scratch_size, tile_shape

LEAST_TARGETS_PER_CHUNK = 256  # and 8P, so that summing X'WX again for each chunk costs little


class Call(NamedTuple):
    rows: RowArguments
    F: Input
    coef: Input
    mode: int
    splits: int  # ranges of rows, each with sums of its own
    chunks: int  # of targets, so that a tile stays in the cache
    chunk: int  # targets in each
    gram: Output
    cross: Output
    squares: Output
    nobs: Output


def add_moments(frame: int, begin: int, end: int) -> int:
    call = unpack(frame, Call)
    data, mode = open_rows(call.rows, call.gram), call.mode
    P, k = data.L.P, data.L.k
    L = tile_shape(data.L.ones, data.L.p, call.chunk)
    memory = allocate(scratch_size(L))
    if is_null(memory):
        return NO_MEMORY
    S = carve(memory, L)
    for unit in range(begin, end):
        split, first = unit // call.chunks, unit % call.chunks * call.chunk
        problem = split // call.splits
        target = min(first, k - call.chunk)  # the last chunk overlaps its neighbour
        rows = part_of(row_range(data, problem), split % call.splits, call.splits, target, True)
        band = 0
        if mode != PLAIN:
            F = as_doubles(entry(call.F, data.batch, problem)[0])
            coef = as_doubles(entry(call.coef, data.batch, problem)[0])
            band = set_transform(L, S, F, coef + target, mode >= PRECONDITIONED, Spacing(k, 1))
        present = accumulate(rows, L, S, mode, band)

        if first == 0:
            as_doubles(call.nobs.array[0])[split] = present
            gram = as_doubles(call.gram.array[0]) + split * P * P
            for i in range(P):
                for j in range(i + 1):
                    value = 0.0 if mode == RESIDUALS else S.moments[i * L.width + j]
                    gram[i * P + j] = gram[j * P + i] = value
        if mode < SCORES:
            squares = as_doubles(call.squares.array[0]) + (split * k + target)
            cross = as_doubles(call.cross.array[0]) + (split * P * k + target)
            for j in range(first - target, call.chunk):
                squares[j] = S.squares[j]
                for i in range(P):
                    cross[i * k + j] = S.moments[(P + j) * L.width + i]
    release(memory)
    return FINISHED


def _sums(rows: Rows, mode: int, F: Array | None, coef: Array | None) -> Moments:
    P, k, batch = rows.P, rows.k, rows.batch_with(F, coef)
    chunks = -(-k // max(LEAST_TARGETS_PER_CHUNK, 8 * P))
    cycles = rows.n // rows.num_groups * cycles_per_row(P, k)
    wanted = split_count(math.prod(batch) * chunks, cycles // chunks)
    splits = min(wanted, max(1, rows.n // (4 * P)), MOST_SPLITS)
    call = Call(
        rows=row_arguments(rows),
        F=F,
        coef=coef,
        mode=mode,
        splits=splits,
        chunks=chunks,
        chunk=-(-k // chunks),
        gram=Result((splits, P, P)),
        cross=Result((splits, P, k)),
        squares=Result((splits, k)),
        nobs=Result((splits,)),
    )
    done = launch(add_moments, call, batch, cycles=cycles, parts=splits * chunks)
    sums = done.gram, done.cross, done.squares, done.nobs
    return Moments(*(add_splits(each, len(batch)) for each in sums))


@passes.moments.kernel("cpu", understands=(*ANY_ROWS, "independent_targets"))
def moments(rows: Rows, coef: Array | None, F: Array | None) -> Moments:
    if coef is None:
        return _sums(rows, PLAIN, None, None)
    if F is None and rows.k == 1 and rows.features <= set(PLAIN_ROWS):
        return residual_moments(rows, coef)
    return _sums(rows, RESIDUALS if F is None else PRECONDITIONED, F, coef)


@passes.sandwich_meat.kernel("cpu", understands=ANY_ROWS)
def sandwich_meat(rows: Rows, F: Array, coef: Array, *, power: int) -> Array:
    return _sums(rows, SCORES + power, F, coef).gram
