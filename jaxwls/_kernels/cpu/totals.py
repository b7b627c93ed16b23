"""Sums over the rows that do not depend on the fit."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from ..._core.rows import Rows
from .. import passes
from ..results import Totals
from .calls import Output, Result, launch, unpack
from .handler import FINISHED, NO_MEMORY
from .row_buffers import PLAIN_ROWS, RowArguments, open_rows, row_arguments, row_range
from .simd import (
    LANES,
    Lanes,
    Pointer,
    allocate,
    as_doubles,
    as_ints,
    count_set,
    exponent,
    inlined,
    is_null,
    largest,
    leading,
    mantissa,
    maximum,
    product,
    read_one,
    release,
    skip,
    splat,
    total,
    where,
)
from .tiles import RowRange, column


class Call(NamedTuple):
    rows: RowArguments
    nobs: Output
    weight: Output
    largest_weight: Output
    log_weight: Output
    mean: Output
    centred_squares: Output
    levels: Output


@inlined
def _weights(rows: RowRange, at: int, spare: Pointer) -> Lanes:
    w = column(rows.w, 1, rows, at, rows.end - at, spare) if rows.w[0] else splat(1.0)
    return where(leading(rows.end - at) & (w > 0.0), w, 0.0)


@inlined
def _level(rows: RowRange, p: int, j: int) -> float:
    level, seen = 0.0, False
    for at in range(rows.begin, rows.end):
        row = as_ints(rows.order)[at] + 0 if rows.order else at
        if rows.w[0] == 0 or read_one(rows.w, row) > 0:
            x = read_one(rows.X, row * p + j)
            if seen and x != level:
                return np.inf
            level, seen = x, True
    return level


def add_totals(frame: int, begin: int, end: int) -> int:
    call = unpack(frame, Call)
    spare = allocate(LANES)
    if is_null(spare):
        return NO_MEMORY
    data = open_rows(call.rows, call.nobs)
    k, levels = call.mean.size, call.levels.size
    for problem in range(begin, end):
        rows = row_range(data, problem)
        # One logarithm per problem: multiply the mantissas and add the exponents.
        nobs, weight, heaviest = 0, splat(0.0), splat(0.0)
        fraction, power = splat(1.0), splat(0.0)
        for at in range(rows.begin, rows.end, LANES):
            w = _weights(rows, at, spare)
            nobs, weight, heaviest = nobs + count_set(w > 0.0), weight + w, maximum(w, heaviest)
            w = where(w > 0.0, w, 1.0)
            fraction *= mantissa(w)
            fraction, power = mantissa(fraction), power + (exponent(w) + exponent(fraction))
        as_doubles(call.nobs.array[0])[problem] = nobs
        as_doubles(call.weight.array[0])[problem] = total(weight)
        as_doubles(call.largest_weight.array[0])[problem] = largest(heaviest)
        log_weight = np.log(product(fraction)) + np.log(2.0) * total(power)
        as_doubles(call.log_weight.array[0])[problem] = log_weight
        for j in range(k):
            mean, squares = 0.0, 0.0
            for turn in range(3):  # about zero, about the mean, and again if its rounding shows
                first, second = splat(0.0), splat(0.0)
                for at in range(rows.begin, rows.end, LANES):
                    w = _weights(rows, at, spare)
                    y = column(skip(rows.y, j), k, rows, at, rows.end - at, spare)
                    y = where(w > 0.0, y - mean, 0.0)
                    first, second = first + w * y, second + w * y * y
                shift = total(first) / total(weight) if nobs else 0.0
                mean, squares = mean + shift, total(second) - shift * total(first)
                if turn > 0 and squares >= total(second) / 2:
                    break
            as_doubles(call.mean.array[0])[problem * k + j] = mean
            as_doubles(call.centred_squares.array[0])[problem * k + j] = max(squares, 0.0)
        for j in range(levels):
            as_doubles(call.levels.array[0])[problem * levels + j] = _level(rows, data.L.p, j)
    release(spare)
    return FINISHED


@passes.totals.kernel("cpu", understands=(*PLAIN_ROWS, "groups"))
def totals(rows: Rows, *, with_levels: bool, with_targets: bool = True) -> Totals:
    one, each = Result(()), Result((rows.k if with_targets else 0,))
    levels = Result((rows.X.shape[-1] if with_levels else 0,))
    call = Call(
        row_arguments(rows), one, one, one, one, mean=each, centred_squares=each, levels=levels
    )
    done = launch(add_totals, call, rows.batch, cycles=200 + 2 * rows.k * rows.n // rows.num_groups)
    return Totals(
        nobs=done.nobs,
        weight=done.weight,
        largest_weight=done.largest_weight,
        log_weight=done.log_weight,
        mean=done.mean,
        centred_squares=done.centred_squares,
        centred_sum=jnp.zeros_like(done.mean),
        levels=done.levels,
    )
