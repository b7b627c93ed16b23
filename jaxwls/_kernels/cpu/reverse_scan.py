"""The backward pass of running moments. A row meets the cotangents of all later windows."""

from typing import NamedTuple

from jax import Array

from .. import passes
from .buffers import doubles_of, trailing_size
from .calls import Input, Output, Result, launch, unpack
from .handler import FINISHED, NO_MEMORY
from .simd import allocate, is_null, release


class Call(NamedTuple):
    rows: Input
    w: Input
    decay: Input
    of_moments: Input
    of_squares: Input
    d_rows: Output
    dw: Output


def scan_backwards(frame: int, begin: int, end: int) -> int:
    call = unpack(frame, Call)
    batch, n = call.dw, call.dw.size
    P, q = trailing_size(call.of_moments, 1), trailing_size(call.of_moments, 2)
    later = allocate((P + 1) * q)  # the sum of those of the moments, then of the squares
    if is_null(later):
        return NO_MEMORY
    for problem in range(begin, end):
        decay = doubles_of(call.decay, batch, problem)[0]
        for i in range((P + 1) * q):
            later[i] = 0.0
        for t in range(n - 1, -1, -1):
            m, d_row = (
                doubles_of(call.rows, batch, problem),
                doubles_of(call.d_rows, batch, problem),
            )
            m, d_row = m + t * q, d_row + t * q
            own = doubles_of(call.of_moments, batch, problem) + t * P * q
            own_squares = doubles_of(call.of_squares, batch, problem) + (t * (q - P) - P)
            for j in range(P):
                d_row[j] = 0.0
            for j in range(P, q):
                later[P * q + j] = decay * later[P * q + j] + own_squares[j]
                d_row[j] = 2 * later[P * q + j] * m[j]
            for i in range(P):
                along, x = 0.0, m[i]
                for j in range(q):
                    later[i * q + j] = total = decay * later[i * q + j] + own[i * q + j]
                    along += total * m[j]
                    d_row[j] += total * x
                d_row[i] += along
            twice_dw, w = 0.0, doubles_of(call.w, batch, problem)[t]
            for j in range(q):  # the moments are quadratic in the row
                twice_dw += d_row[j] * m[j]
                d_row[j] *= w
            doubles_of(call.dw, batch, problem)[t] = twice_dw / 2
    release(later)
    return FINISHED


@passes.running_cotangents.kernel("cpu")
def running_cotangents(
    rows: Array, w: Array, decay: Array, of_moments: Array, of_squares: Array
) -> tuple[Array, Array]:
    *batch, n, q = rows.shape
    call = Call(rows, w, decay, of_moments, of_squares, Result((n, q)), Result((n,)))
    done = launch(scan_backwards, call, tuple(batch), cycles=4 * n * q * of_moments.shape[-2])
    return done.d_rows, done.dw
