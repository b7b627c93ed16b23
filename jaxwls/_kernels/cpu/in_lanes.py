"""Read and sum problems with very few columns, one problem in each lane.

Their rows would fill only a part of a register, and a short problem would be mostly overhead.
"""

import numpy as np
from numba import types
from numba.core import cgutils

from .buffers import Buffer, entry
from .compiler import routine
from .row_buffers import RowBuffers
from .simd import (
    F32,
    FUSED,
    INT,
    LANES,
    VECTOR,
    Array,
    Builder,
    Pointer,
    Value,
    as_doubles,
    as_vectors,
    as_words,
    inlined,
    instruction,
    jitable,
    prefetch,
    read,
    read_one,
    skip,
    splat,
    transpose,
    where,
    write,
)
from .tiles import TileShape

MOST_COLUMNS = 7  # of [1 X y]: their 28 sums fit the registers
HEIGHT = 32  # rows at a time, so that all their registers stay in the first-level cache
ADDRESS_REGISTERS = 7  # where X, y and w start in each lane, and then where their columns lie
SCRATCH = LANES * (HEIGHT * (MOST_COLUMNS + 1) + 3 + MOST_COLUMNS**2)


@jitable
def locate_lanes(addresses: Pointer, buffer: Buffer, batch: Buffer, first: int, count: int) -> None:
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
def locate(addresses: Pointer, data: RowBuffers, first: int, count: int) -> None:
    """The addresses of X, then of y, then of w."""
    locate_lanes(addresses, data.X, data.batch, first, count)
    locate_lanes(addresses + LANES, data.y, data.batch, first, count)
    locate_lanes(addresses + 2 * LANES, data.w, data.batch, first, count)


@jitable
def load_lanes(
    to: Pointer, source: Buffer, size: int, batch: Buffer, first: int, count: int
) -> None:
    """`size` values for each problem, or zeros if the array was left out."""
    for b in range(LANES):
        own = entry(source, batch, first + min(b, count - 1))
        for i in range(size):
            as_doubles(to + i)[b] = read_one(own, i) if source.size else 0.0


@inlined
def _to_lanes(to: Pointer, starts: Pointer, dtype: int, offset: int, count: int) -> None:
    ahead = starts[LANES - 1] - starts[0] + starts[1] - starts[0]  # bytes to the next bundle
    for at in range(0, count, LANES):
        for b in range(LANES):
            prefetch((starts[b] + ahead, dtype), offset + at)
            to[at + b] = read((starts[b], dtype), offset + at, count - at)
        transpose(to + at)


@routine
def to_lanes(to: Pointer, addresses: Pointer, dtype: int, offset: int, count: int) -> int:
    """Register i gets element `offset` + i of each problem; or ones, if the address is 0."""
    if as_words(addresses)[0] == 0:
        for i in range(count):
            as_vectors(to)[i] = splat(1.0)
    elif dtype == F32:  # a copy of the loop that knows its dtype
        _to_lanes(as_vectors(to), as_words(addresses), F32, offset, count)
    else:
        _to_lanes(as_vectors(to), as_words(addresses), dtype, offset, count)
    return 0


def _emit_sums(b: Builder, q: int, sums: Value, w: Value, columns: Value, rows: Value) -> None:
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
def _add_sums(b: Builder, q: Value, *args: Value) -> None:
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
    scratch: Pointer, addresses: Pointer, dtypes: tuple[int, int, int], n: int, L: TileShape
) -> int:
    """Sum the problems whose X, y and w are at `addresses`.

    The scratch then starts with nobs, and the lower triangle of [X y]'W[X y] in a square matrix.
    """
    nobs, sums = as_vectors(scratch), as_vectors(scratch) + 1
    w, columns = sums + (MOST_COLUMNS**2 + 2), as_words(addresses + 3 * LANES)
    X, y = w + HEIGHT, w + HEIGHT * (1 + L.p)
    w[-1], nobs[0] = splat(1.0), splat(0.0)
    for i in range(L.P + L.k):
        if i < L.ones:
            place, step = -1, 0
        elif i < L.P:
            place, step = HEIGHT + i - L.ones, L.p
        else:
            place, step = HEIGHT * (1 + L.p) + i - L.P, L.k
        columns[2 * i], columns[2 * i + 1] = place, step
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
        _add_sums(L.P + L.k, sums, w, columns, rows)
    return 0


@inlined
def from_lanes(out: Array, source: Pointer, step: int, problems: int, count: int) -> None:
    """The reverse of `to_lanes`, for problems that are `step` apart."""
    for at in range(0, count, LANES):
        transpose(source + at)
        for b in range(problems):
            write(out, b * step + at, count - at, source[at + b])
