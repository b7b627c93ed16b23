"""Sums over the rows that do not depend on the fit; `_kernels/portable.py` states them in JAX."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._problem import Problem, Totals
from .operands import FLAGS, launch_on, open_data, rows_of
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
    leading,
    mantissa,
    product,
    read_one,
    release,
    skip,
    splat,
    total,
    where,
)
from .tiles import Rows, column
from .xla import result, settings


@inlined
def _weights(rows: Rows, at: int, spare: Pointer) -> Lanes:
    w = column(rows.w, 1, rows, at, rows.end - at, spare) if rows.w[0] else splat(1.0)
    return where(leading(rows.end - at) & (w > 0.0), w, 0.0)


@inlined
def _level(rows: Rows, p: int, j: int) -> float:
    level, seen = 0.0, False
    for at in range(rows.begin, rows.end):
        row = as_ints(rows.order)[at] + 0 if rows.order else at
        if rows.w[0] == 0 or read_one(rows.w, row) > 0:
            x = read_one(rows.X, row * p + j)
            if seen and x != level:
                return np.inf
            level, seen = x, True
    return level


def add_totals(frame: int, begin: int, end: int) -> None:
    data, spare = open_data(frame, result(frame, 0)), allocate(LANES)
    k, levels = data.L.k, settings(frame)[FLAGS]
    for problem in range(begin, end):
        rows = rows_of(data, problem)
        out = as_doubles(data.batch.array[0]) + problem * data.batch.size
        # One logarithm per problem: multiply the mantissas and add the exponents.
        nobs, weight, fraction, power = 0, splat(0.0), splat(1.0), splat(0.0)
        for at in range(rows.begin, rows.end, LANES):
            w = _weights(rows, at, spare)
            nobs, weight = nobs + count_set(w > 0.0), weight + w
            w = where(w > 0.0, w, 1.0)
            fraction *= mantissa(w)
            fraction, power = mantissa(fraction), power + (exponent(w) + exponent(fraction))
        out[0], out[1] = nobs, total(weight)
        out[2] = np.log(product(fraction)) + np.log(2.0) * total(power)
        for j in range(k):
            mean, squares = 0.0, 0.0
            for _ in range(2):  # about zero, then about the mean
                first, second = splat(0.0), splat(0.0)
                for at in range(rows.begin, rows.end, LANES):
                    w = _weights(rows, at, spare)
                    y = column(skip(rows.y, j), k, rows, at, rows.end - at, spare)
                    y = where(w > 0.0, y - mean, 0.0)
                    first, second = first + w * y, second + w * y * y
                shift = total(first) / out[1] if nobs else 0.0
                mean, squares = mean + shift, total(second) - shift * total(first)
            out[3 + j], out[3 + k + j] = mean, max(squares, 0.0)
        for j in range(levels):
            out[3 + 2 * k + j] = _level(rows, data.L.p, j)
    release(spare)


def totals(problem: Problem, sorted_rows: tuple[Array, Array] | None) -> Totals:
    k, columns = problem.k, 0 if problem.intercept else problem.P
    (out,) = launch_on(
        problem,
        add_totals,
        [((3 + 2 * k + columns,), np.float64)],
        sorted_rows=sorted_rows,
        flags=[columns],
        cycles=200 + 2 * k * problem.n // problem.num_groups,
    )
    sums = out[..., 0], out[..., 1], out[..., 2]
    mean, spread, levels = jnp.split(out[..., 3:], [k, 2 * k], -1)
    return Totals(*sums, mean, spread, jnp.zeros_like(mean), levels)
