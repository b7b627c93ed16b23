"""Passes that give a result for each row: the backward pass, and leverage."""

import math

import numpy as np
from jax import Array

from ..._problem import Problem
from .operands import EXTRA, cycles_per_row, open_data, operands, part_of, rows_of
from .product import DENSE, multiply
from .simd import (
    F32,
    LANES,
    Pointer,
    allocate,
    as_doubles,
    inlined,
    load,
    padded,
    read,
    release,
    skip,
    splat,
    store,
    write,
)
from .tiles import Rows, carve, fill, scratch_size, set_transform, squared_lengths
from .xla import PARTS, entry, launch, operand, result, settings, split_count


@inlined
def _unweighted(rows: Rows) -> Rows:
    return Rows(rows.X, rows.y, rows.y_stride, (0, 0), 0, rows.begin, rows.end)


@inlined
def _emit(out: tuple[int, int], source: Pointer, stride: int, rows: int, columns: int) -> None:
    for i in range(rows):
        j = 0
        while j < columns:
            write(out, i * columns + j, columns - j, load(source + (i * stride + j)))
            j += LANES


@inlined
def _weigh_rows(
    dots: tuple, Y: tuple, w: Pointer, dy: Pointer, dw: Pointer, count: int, k: int
) -> None:
    """Turn each row [Xβ Xu Xt] into w·[r Xu Xt], and note dy and dw."""
    for i in range(count):
        row, y, weight, slope = dots[0] + i * dots[1], Y[0] + i * Y[1], w[i], 0.0
        for j in range(k):
            r, Xu = y[j] - row[j], row[k + j]
            slope += r * Xu
            row[j] = weight * r
            row[k + j] = dy[i * k + j] = weight * Xu
            row[2 * k + j] *= weight
        if (slope + weight) * 0 != 0:  # padding, or a row of a failed problem
            slope = 0.0
            for j in range(k):
                row[j] = row[k + j] = row[2 * k + j] = dy[i * k + j] = 0.0
        dw[i] = slope


def pull_back_rows(frame: int, begin: int, end: int) -> None:
    """With r = y − Xβ: dX = wr·u' − wXu·β' + wXt·h', dy = wXu, dw = r·Xu."""
    data, parts = open_data(frame), settings(frame)[PARTS]
    L, batch = data.L, data.batch
    P, p, k, H = L.columns, L.p, L.k, L.height
    wide, terms = padded(3 * k), padded(p)
    memory = allocate(scratch_size(L) + (P + H) * wide + 3 * k * terms + H * (k + 2))
    S = carve(memory, L)
    right, dots = S.end, S.end + P * wide  # [β u t] and X times it
    left = dots + H * wide  # [u β h]'
    w, dw, dy = left + 3 * k * terms, left + (3 * k * terms + H), left + (3 * k * terms + 2 * H)
    states = operand(frame, EXTRA), operand(frame, EXTRA + 1)
    nulls = operand(frame, EXTRA + 2), operand(frame, EXTRA + 3)
    dX_all, dy_all, dw_all = batch, result(frame, 1), result(frame, 2)
    for unit in range(begin, end):
        problem = unit // parts if parts > 1 else unit
        rows = rows_of(data, problem)
        if parts > 1:
            rows = part_of(rows, unit % parts, parts, 0)
        coef = as_doubles(entry(states[0], batch, problem)[0])
        u = as_doubles(entry(states[1], batch, problem)[0])
        t = as_doubles(entry(nulls[0], batch, problem)[0])
        h = as_doubles(entry(nulls[1], batch, problem)[0])
        depth = 2 * k
        for i in range(P):
            for j in range(k):
                at = i * k + j
                row = right + (i * wide + j)
                row[0], row[k], row[2 * k] = coef[at], u[at], t[at]
                depth = 3 * k if h[at] != 0 else depth
                if i >= L.ones:
                    row = left + (j * terms + i - L.ones)
                    row[0], row[k * terms], row[2 * k * terms] = u[at], -coef[at], h[at]
        for at in range(rows.begin, rows.end, H):
            count = min(H, rows.end - at)
            fill(_unweighted(rows), at, count, L, S)
            X = (S.tile, L.stride, 1)
            multiply((dots, wide), X, (right, wide), (count, depth, P), False, DENSE, DENSE)
            for i in range(0, count, LANES):
                store(w + i, read(rows.w, at + i, count - i) if rows.w[0] else splat(1.0))
            Y = (S.tile + P, L.stride)
            if k == 1:  # a copy of the loop without its inner loops
                _weigh_rows((dots, wide), Y, w, dy, dw, count, 1)
            else:
                _weigh_rows((dots, wide), Y, w, dy, dw, count, k)
            first = problem * data.n + at
            if dy_all.size:
                _emit(skip(dy_all.array, first * k), dy, 0, 1, count * k)
            if dw_all.size:
                _emit(skip(dw_all.array, first), dw, 0, 1, count)
            if dX_all.size:
                A, shape = (dots, wide, 1), (count, p, depth)
                multiply((S.spare, L.stride), A, (left, terms), shape, False, DENSE, DENSE)
                dX = skip(dX_all.array, first * p)
                if dX[1] == F32:  # a copy of the loop that knows its dtype
                    _emit((dX[0], F32), S.spare, L.stride, count, p)
                else:
                    _emit(dX, S.spare, L.stride, count, p)
    release(memory)


def pull_back(problem: Problem, states: list[Array], dtypes: list) -> list:
    """Gradients in X, y and w over the whole batch, for those whose dtype is not None."""
    n, p, k = problem.n, problem.X.shape[-1], problem.k
    batch = np.broadcast_shapes(problem.batch, *(a.shape[:-2] for a in states))
    cycles = n * (16 + p + k * (4 + p // 2))
    shapes = (n, p), (n, k), (n,)
    return launch(
        pull_back_rows,
        batch,
        [*operands(problem), *states],
        [
            None if dtype is None else (shape, dtype)
            for shape, dtype in zip(shapes, dtypes, strict=True)
        ],
        cycles=cycles,
        parts=split_count(math.prod(batch), cycles),
        options=[problem.ones],
    )


def measure_rows(frame: int, begin: int, end: int) -> None:
    data, parts = open_data(frame), settings(frame)[PARTS]
    L, batch, P = data.L, data.batch, data.L.columns
    memory = allocate(scratch_size(L))
    S = carve(memory, L)
    bases, coefs, all_fitted = operand(frame, EXTRA), operand(frame, EXTRA + 1), result(frame, 1)
    for unit in range(begin, end):
        problem = unit // parts
        rows = _unweighted(part_of(rows_of(data, problem), unit % parts, parts, 0))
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
    return launch(
        measure_rows,
        batch,
        [*operands(problem), basis, coef],
        [((problem.n,), np.float64), ((problem.n, problem.k), np.float64)],
        cycles=cycles,
        parts=split_count(math.prod(batch), cycles),
        options=[problem.ones],
    )
