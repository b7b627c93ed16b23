"""The backward pass over the rows, with the names of `portable/score.py`.

For V = [β u B U t h], one product gives x'V for each row. Those values are turned into the weights
of V's columns in dx, and a second product adds them up.
"""

from typing import NamedTuple

from .buffers import Buffer, doubles_of, entry
from .calls import Input, Output, unpack
from .columns import SPARE, column_height, copy_matrix, from_columns, set_column, to_columns
from .handler import FINISHED, NO_MEMORY, schedule
from .product import DENSE, multiply
from .row_buffers import RowArguments, open_rows, part_of, row_range
from .simd import (
    LANES,
    Pointer,
    allocate,
    inlined,
    is_null,
    load,
    padded,
    read_one,
    release,
    skip,
    splat,
    store,
    where,
)


class Call(NamedTuple):
    rows: RowArguments
    coef: Input
    u: Input
    t: Input
    h: Input
    s: Input
    B: Input
    U: Input
    rank_mask: Input
    a: Input
    c: Input
    run: int  # how many problems in a row share an X, and so a dX
    sums_dw: bool  # whether they share a w too
    dX: Output
    dy: Output
    dw: Output


class Space(NamedTuple):
    """A problem's V, s and rank mask, and the columns of a tile."""

    V: Pointer
    s: Pointer
    rank_mask: Pointer
    X: Pointer
    dots: Pointer
    y: Pointer  # and then dy
    w: Pointer  # and then dw
    a: Pointer
    c: Pointer
    height: int
    k: int
    m: int  # the columns of B and of U


@inlined
def _lay_out(M: Space, P: int, call: Call, batch: Buffer, problem: int) -> int:
    """Return how many of V's columns count: h is zero at full rank."""
    k, m, width = M.k, M.m, 4 * M.k + 2 * M.m
    coef, u = doubles_of(call.coef, batch, problem), doubles_of(call.u, batch, problem)
    h, depth = doubles_of(call.h, batch, problem), 2 * (k + m)
    for i in range(P):
        for j in range(k):
            M.V[i * width + j], M.V[i * width + k + j] = coef[i * k + j], u[i * k + j]
            depth = width if h[i * k + j] != 0 else depth
    if m:
        copy_matrix((M.V + 2 * k, width), (doubles_of(call.B, batch, problem), m), (P, m))
        copy_matrix((M.V + (2 * k + m), width), (doubles_of(call.U, batch, problem), m), (P, m))
    if depth == width:
        t = doubles_of(call.t, batch, problem)
        copy_matrix((M.V + (width - 2 * k), width), (t, k), (P, k))
        copy_matrix((M.V + (width - k), width), (h, k), (P, k))
    for j in range(call.s.size):
        M.s[j] = doubles_of(call.s, batch, problem)[j]
    for j in range(call.rank_mask.size):
        M.rank_mask[j] = read_one(entry(call.rank_mask, batch, problem), j)
    return depth


@inlined
def _weigh(M: Space, i: int, has_null_term: bool) -> None:
    """For the register of rows that starts at i."""
    k, m, H, w = M.k, M.m, M.height, load(M.w + i)
    Xb, y, c = M.dots + i, M.y + i, M.c + i
    Xu, XB, XU, Xt = Xb + k * H, Xb + 2 * k * H, Xb + (2 * k + m) * H, Xb + 2 * (k + m) * H
    has_x, dw = load(Xb) * 0.0 == 0.0, splat(0.0)
    for j in range(k):
        r = load(y + j * H) - load(Xb + j * H)
        dw += r * (load(Xu + j * H) + M.s[j] * r)
    is_fine = (dw + w) * 0.0 == 0.0  # not padding, nor a row of a failed problem
    for j in range(k):
        r = load(y + j * H) - load(Xb + j * H)
        dy = where(is_fine, w * (load(Xu + j * H) + 2 * M.s[j] * r), 0.0)
        store(Xb + j * H, where(has_x, load(c + j * H), 0.0) - dy)
        store(Xu + j * H, where(is_fine, w * r, 0.0))
        store(y + j * H, dy)
    for j in range(m):
        z, v = load(XB + j * H), load(XU + j * H)
        dw += z * v
        of_length = where(has_x, 2 * M.rank_mask[j] * load(M.a + i) * z, 0.0)
        store(XB + j * H, where(is_fine, w * v, 0.0) + of_length)
        store(XU + j * H, where(is_fine, w * z, 0.0))
    for j in range(k if has_null_term else 0):
        store(Xt + (k + j) * H, where(is_fine, w * load(Xt + j * H), 0.0))
        store(Xt + j * H, 0.0)
    store(M.w + i, where(is_fine, dw, 0.0))


def backward_pass(frame: int, begin: int, end: int) -> int:
    """A unit is a range of one problem's rows; or, if `run` problems share X, a range of those.

    It then leaves the sum of their dX, and of their dw if they share w too.
    """
    call, parts = unpack(frame, Call), schedule(frame).parts
    data, run = open_rows(call.rows, call.dy), call.run
    batch, n, ones, p, P, k = data.batch, data.n, data.L.ones, data.L.p, data.L.P, data.L.k
    m = call.B.size // P
    width, summed = 4 * k + 2 * m, padded(n) + LANES if run > 1 else 0
    H, columns = column_height(P + 3 * k + 2 * m), padded(p) + padded(width) + 2 * padded(k) + 3
    of_problem = padded((P + LANES) * width + k + m)
    spare = allocate(SPARE + columns * H + of_problem + summed * (padded(p) + 1))
    if is_null(spare):
        return NO_MEMORY
    X = spare + SPARE
    dots = X + (1 + padded(p)) * H
    y = dots + padded(width) * H
    c, w = y + padded(k) * H, y + 2 * padded(k) * H
    s = w + 2 * H
    M = Space(s + (k + m), s, s + k, X, dots, y, w, w + H, c, H, k, m)
    dw_sum, dX_sum = s + of_problem, s + (of_problem + summed)
    set_column(c, (padded(k) + 2) * H + of_problem, 0.0)  # for the terms that were left out
    set_column(X, H, 1.0)
    for unit in range(begin, end):
        owner, part = (unit // parts, unit % parts) if parts > 1 else (unit, 0)
        first, last, row_part, row_parts = owner, owner + 1, part, parts
        if run > 1:
            first, last = owner * run + part * run // parts, owner * run + (part + 1) * run // parts
            row_part, row_parts = 0, 1
            set_column(dw_sum, summed * (padded(p) + 1), 0.0)
        for problem in range(first, last):
            rows = row_range(data, problem)
            if row_parts > 1:
                rows = part_of(rows, row_part, row_parts, 0, True)
            depth = _lay_out(M, P, call, batch, problem)
            for at in range(rows.begin, rows.end, H):
                count, place = min(H, rows.end - at), problem * n + at
                to_columns(X + H, H, skip(rows.X, at * p), (count, p), spare)
                to_columns(y, H, skip(rows.y, at * k), (count, k), spare)
                to_columns(w, H, skip(rows.w, at if rows.w[0] else 0), (count, 1), spare)
                if call.a.size:
                    to_columns(M.a, H, skip(entry(call.a, batch, problem), at), (count, 1), spare)
                if call.c.size:
                    to_columns(c, H, skip(entry(call.c, batch, problem), at * k), (count, k), spare)
                design = X + (1 - ones) * H, H
                multiply((dots, H), (M.V, 1, width), design, (depth, count, P), False, DENSE, DENSE)
                for i in range(0, count, LANES):
                    _weigh(M, i, depth == width)
                if call.dy.size:
                    from_columns(skip(call.dy.array, place * k), y, H, (count, k), spare)
                if call.sums_dw:
                    for i in range(0, count, LANES):
                        store(dw_sum + (at + i), load(dw_sum + (at + i)) + load(w + i))
                elif call.dw.size:
                    from_columns(skip(call.dw.array, place), w, H, (count, 1), spare)
                if call.dX.size:
                    dX = (dX_sum + at, summed) if run > 1 else (X + H, H)
                    slopes, shape = (M.V + ones * width, width, 1), (p, count, depth)
                    multiply(dX, slopes, (dots, H), shape, run > 1, DENSE, DENSE)
                    if run == 1:
                        from_columns(skip(call.dX.array, place * p), X + H, H, (count, p), spare)
        if run > 1 and call.dX.size:
            from_columns(skip(call.dX.array, unit * n * p), dX_sum, summed, (n, p), spare)
        if call.sums_dw:
            from_columns(skip(call.dw.array, unit * n), dw_sum, summed, (n, 1), spare)
    release(spare)
    return FINISHED
