"""The backward pass of narrow problems, for which a tile of their own would be mostly overhead."""

from .backward_task import Call
from .calls import unpack
from .handler import FINISHED, NO_MEMORY
from .in_lanes import HEIGHT, from_lanes, locate, locate_lanes, to_lanes
from .row_buffers import open_rows
from .simd import (
    F64,
    LANES,
    allocate,
    as_doubles,
    as_vectors,
    is_null,
    padded,
    release,
    skip,
    splat,
    where,
)


def backward_in_lanes(frame: int, begin: int, end: int) -> int:
    """One problem in each lane, with one target, its own X, and no term in U, a or c."""
    call = unpack(frame, Call)
    data = open_rows(call.rows, call.dy)
    n, p, ones, P = data.n, data.L.p, data.L.ones, data.L.P
    memory = allocate(LANES * (3 + LANES + 4 * padded(P) + HEIGHT * (p + 2)))
    if is_null(memory):
        return NO_MEMORY
    s = as_vectors(memory) + 3
    coef, s[0] = s + LANES, splat(0.0)
    u, t, h, w = coef + padded(P), coef + 2 * padded(P), coef + 3 * padded(P), coef + 4 * padded(P)
    y, X, constant = w + HEIGHT, w + 2 * HEIGHT, 1.0 if ones else 0.0
    for first in range(begin, end, LANES):
        count = min(LANES, end - first)
        for state, registers in ((call.coef, coef), (call.u, u), (call.t, t), (call.h, h)):
            locate_lanes(memory, state, data.batch, first, count)
            to_lanes(as_doubles(registers), memory, F64, 0, P)
        if call.s.size:
            locate_lanes(memory, call.s, data.batch, first, count)
            to_lanes(as_doubles(s), memory, F64, 0, 1)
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
                dw, Xu = r * (Xu + s[0] * r), Xu + 2.0 * s[0] * r
                fine = (dw + weight) * 0.0 == 0.0  # not padding, nor a row of a failed problem
                wr, wXt = where(fine, weight * r, 0.0), where(fine, weight * Xt, 0.0)
                y[i], w[i] = where(fine, weight * Xu, 0.0), where(fine, dw, 0.0)
                for j in range(ones, P):
                    x[j] = wr * u[j] - y[i] * coef[j] + wXt * h[j]
            if call.dX.size:
                from_lanes(skip(call.dX.array, place * p), X, n * p, count, rows * p)
            if call.dy.size:
                from_lanes(skip(call.dy.array, place), y, n, count, rows)
            if call.dw.size:
                from_lanes(skip(call.dw.array, place), w, n, count, rows)
    release(memory)
    return FINISHED
