"""Fitted values and the lengths behind leverage; `_kernels/portable.py` states them in JAX."""

import math

import numpy as np
from jax import Array

from ..._problem import Problem
from .operands import EXTRA, cycles_per_row, launch_on, open_data, part_of, rows_of
from .product import DENSE, multiply
from .simd import (
    allocate,
    as_doubles,
    release,
)
from .sums import set_transform, squared_lengths
from .tiles import carve, fill, scratch_size
from .xla import PARTS, entry, operand, result, settings, split_count


def measure_rows(frame: int, begin: int, end: int) -> None:
    data, parts = open_data(frame, result(frame, 0)), settings(frame)[PARTS]
    L, batch, P = data.L, data.batch, data.L.columns
    memory = allocate(scratch_size(L))
    S = carve(memory, L)
    bases, coefs, all_fitted = operand(frame, EXTRA), operand(frame, EXTRA + 1), result(frame, 1)
    for unit in range(begin, end):
        problem = unit // parts
        rows = part_of(rows_of(data, problem), unit % parts, parts, 0, False)
        basis, coef = entry(bases, batch, problem)[0], entry(coefs, batch, problem)[0]
        band = set_transform(L, S, as_doubles(basis), as_doubles(coef), (1, L.k, 1))
        for at in range(rows.begin, rows.end, L.height):
            count, first = min(L.height, rows.end - at), problem * data.n + at
            fill(rows, at, count, L, S)
            X, shape = (S.tile, L.stride, 1), (count, P + L.k, P)
            multiply((S.spare, L.stride), X, (S.transform, L.stride), shape, False, DENSE, band)
            squared_lengths(L, S.spare, count, as_doubles(batch.array[0]) + first)
            fitted = as_doubles(all_fitted.array[0]) + first * L.k
            for j in range(L.k):
                for i in range(count):
                    fitted[i * L.k + j] = -S.spare[i * L.stride + P + j]
    release(memory)


def lengths_and_fitted(problem: Problem, basis: Array, coef: Array) -> list[Array]:
    batch = np.broadcast_shapes(problem.batch, basis.shape[:-2], coef.shape[:-2])
    cycles = problem.n * cycles_per_row(problem.P, problem.k)
    return launch_on(
        problem,
        measure_rows,
        [((problem.n,), np.float64), ((problem.n, problem.k), np.float64)],
        basis,
        coef,
        batch=batch,
        cycles=cycles,
        parts=split_count(math.prod(batch), cycles),
    )
