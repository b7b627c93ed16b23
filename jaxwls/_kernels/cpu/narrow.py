"""The passes over the rows of problems with very few columns, one problem in each lane.

Their rows would fill only a part of a register, and a short problem would be mostly overhead.
"""

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils

from .compiler import routine
from .operands import EXTRA, Data, open_data
from .simd import (
    F32,
    F64,
    FUSED,
    INT,
    LANES,
    VECTOR,
    Array,
    Pointer,
    allocate,
    as_doubles,
    as_vectors,
    as_words,
    inlined,
    instruction,
    jitable,
    padded,
    prefetch,
    read,
    release,
    skip,
    splat,
    transpose,
    where,
    write,
)
from .tiles import Layout
from .xla import Buffer, entry, operand, result

MOST_COLUMNS = 7  # of [1 X y]: their 28 sums fit the registers
HEIGHT = 32
SCRATCH = LANES * (HEIGHT * (MOST_COLUMNS + 1) + 3 + MOST_COLUMNS**2)


@jitable
def _locate(addresses: Pointer, buffer: Buffer, batch: Buffer, first: int, count: int) -> None:
    """Note where each lane's problem starts. Spare lanes repeat the last one."""
    if buffer.problems == batch.problems and buffer.size and count == LANES:
        start, step = (
            skip(buffer.array, first * buffer.size)[0],
            skip((0, buffer.array[1]), buffer.size)[0],
        )
        for b in range(LANES):
            as_words(addresses)[b] = start + b * step
    else:
        for b in range(LANES):
            as_words(addresses)[b] = entry(buffer, batch, first + min(b, count - 1))[0]


@inlined
def locate(addresses: Pointer, data: Data, first: int, count: int) -> None:
    """The addresses of X, then of y, then of w."""
    _locate(addresses, data.X, data.batch, first, count)
    _locate(addresses + LANES, data.y, data.batch, first, count)
    _locate(addresses + 2 * LANES, data.w, data.batch, first, count)


@inlined
def _to_lanes(to: Any, starts: Any, dtype: int, offset: int, count: int) -> None:
    ahead = starts[LANES - 1] - starts[0] + starts[1] - starts[0]  # bytes to the next bundle
    for at in range(0, count, LANES):
        for b in range(LANES):
            prefetch((starts[b] + ahead, dtype), offset + at)
            to[at + b] = read((starts[b], dtype), offset + at, count - at)
        transpose(to + at)


@routine
def to_lanes(to: Pointer, addresses: Pointer, dtype: int, offset: int, count: int) -> int:
    """Register i gets element `offset` + i of each problem; or ones, if the address is 0."""
    for i in range(count if as_words(addresses)[0] == 0 else 0):
        as_vectors(to)[i] = splat(1.0)
    if dtype == F32 and as_words(addresses)[0]:  # a copy of the loop that knows its dtype
        _to_lanes(as_vectors(to), as_words(addresses), F32, offset, count)
    elif as_words(addresses)[0]:
        _to_lanes(as_vectors(to), as_words(addresses), dtype, offset, count)
    return 0


def _emit_sums(b: Any, q: int, sums: Any, w: Any, columns: Any, rows: Any) -> None:
    pairs = [(i, j) for i in range(q) for j in range(i + 1)]
    places = [b.gep(sums, [INT(i * MOST_COLUMNS + j)]) for i, j in pairs]
    totals = [cgutils.alloca_once_value(b, b.load(place)) for place in places]
    words = [b.load(b.gep(columns, [INT(i)])) for i in range(2 * q)]
    with cgutils.for_range(b, rows) as loop:
        weight = b.load(b.gep(w, [loop.index]))
        absent = b.fcmp_ordered("==", weight, VECTOR(None))
        indices = (b.add(words[2 * i], b.mul(words[2 * i + 1], loop.index)) for i in range(q))
        x = [b.select(absent, VECTOR(None), b.load(b.gep(w, [index]))) for index in indices]
        weighted = [b.fmul(weight, value) for value in x]
        for (i, j), total in zip(pairs, totals, strict=True):
            term = b.fmul(weighted[i], x[j], flags=FUSED)
            b.store(b.fadd(b.load(total), term, flags=FUSED), total)
    for place, total in zip(places, totals, strict=True):
        b.store(b.load(total), place)


@instruction(types.void)
def _add_sums(b: Any, q: Any, *args: Any) -> None:
    """sums[i, j] += Σ w·x_i·x_j in registers. `columns` has each x's place after w, and step."""
    done = b.append_basic_block()
    switch = b.switch(q, done)
    for size in range(2, MOST_COLUMNS + 1):
        b.position_at_end(case := b.append_basic_block())
        switch.add_case(size, case)
        _emit_sums(b, size, *args)
        b.branch(done)
    b.position_at_end(done)


@routine
def add_lanes(
    scratch: Pointer, addresses: Pointer, dtypes: tuple[int, int, int], n: int, L: Layout
) -> int:
    """Sum the problems whose X, y and w are at `addresses`.

    The scratch then starts with nobs, and the lower triangle of [X y]'W[X y] in a square matrix.
    """
    nobs, sums = as_vectors(scratch), as_vectors(scratch) + 1
    w, columns = sums + (MOST_COLUMNS**2 + 2), as_words(addresses + 3 * LANES)
    X, y = w + HEIGHT, w + HEIGHT * (1 + L.p)
    w[-1], nobs[0] = splat(1.0), splat(0.0)
    for i in range(L.columns + L.k):
        j, c = i - L.ones, i - L.columns
        columns[2 * i] = -1 if j < 0 else HEIGHT + j if c < 0 else HEIGHT * (1 + L.p) + c
        columns[2 * i + 1] = 0 if j < 0 else L.p if c < 0 else L.k
        for j in range(i + 1):
            sums[i * MOST_COLUMNS + j] = splat(0.0)
    for at in range(0, n, HEIGHT):
        rows = min(HEIGHT, n - at)
        to_lanes(as_doubles(w), addresses + 2 * LANES, dtypes[2], at, rows)
        to_lanes(as_doubles(X), addresses, dtypes[0], at * L.p, rows * L.p)
        to_lanes(as_doubles(y), addresses + LANES, dtypes[1], at * L.k, rows * L.k)
        present = nobs[0]
        for i in range(rows):
            present += where(w[i] > 0.0, 1.0, 0.0)
            w[i] = where(w[i] < 0.0, np.nan, w[i])
        nobs[0] = present
        _add_sums(L.columns + L.k, sums, w, columns, rows)
    return 0


@inlined
def _from_lanes(out: Array, source: Any, step: int, problems: int, count: int) -> None:
    """The reverse of `to_lanes`, for problems that are `step` apart."""
    for at in range(0, count, LANES):
        transpose(source + at)
        for b in range(problems):
            write(out, b * step + at, count - at, source[at + b])


def pull_back_lanes(frame: int, begin: int, end: int) -> None:
    """`backward.pull_back_rows` for problems with one target and their own X."""
    dX_all, dy_all, dw_all = result(frame, 0), result(frame, 1), result(frame, 2)
    data = open_data(frame, dy_all)
    n, p, ones, P = data.n, data.L.p, data.L.ones, data.L.columns
    memory = allocate(LANES * (3 + 4 * padded(P) + HEIGHT * (p + 2)))
    coef = as_vectors(memory) + 3
    u, t, h, w = coef + padded(P), coef + 2 * padded(P), coef + 3 * padded(P), coef + 4 * padded(P)
    y, X, constant = w + HEIGHT, w + 2 * HEIGHT, 1.0 if ones else 0.0
    for first in range(begin, end, LANES):
        count = min(LANES, end - first)
        for i in range(4):
            _locate(memory, operand(frame, EXTRA + i), data.batch, first, count)
            to_lanes(as_doubles(coef + i * padded(P)), memory, F64, 0, P)
        locate(memory, data, first, count)
        for at in range(0, n, HEIGHT):
            rows, place = min(HEIGHT, n - at), first * n + at
            to_lanes(as_doubles(X), memory, data.X.array[1], at * p, rows * p)
            to_lanes(as_doubles(y), memory + LANES, data.y.array[1], at, rows)
            to_lanes(as_doubles(w), memory + 2 * LANES, data.w.array[1], at, rows)
            for i in range(rows):
                x, weight = X + (i * p - ones), w[i]
                r, Xu, Xt = y[i] - coef[0] * constant, u[0] * constant, t[0] * constant
                for j in range(ones, P):
                    r, Xu, Xt = r - x[j] * coef[j], Xu + x[j] * u[j], Xt + x[j] * t[j]
                fine = (r * Xu + weight) * 0.0 == 0.0  # not padding, nor a row of a failed problem
                wr, wXt = where(fine, weight * r, 0.0), where(fine, weight * Xt, 0.0)
                y[i], w[i] = where(fine, weight * Xu, 0.0), where(fine, r * Xu, 0.0)
                for j in range(ones, P):
                    x[j] = wr * u[j] - y[i] * coef[j] + wXt * h[j]
            if dX_all.size:
                _from_lanes(skip(dX_all.array, place * p), X, n * p, count, rows * p)
            if dy_all.size:
                _from_lanes(skip(dy_all.array, place), y, n, count, rows)
            if dw_all.size:
                _from_lanes(skip(dw_all.array, place), w, n, count, rows)
    release(memory)
