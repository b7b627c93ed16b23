"""The inverse Cholesky factor of one matrix at a time, for those that are too large for a bundle.

Elimination turns [A I] into [L' L⁻¹]. A block of rows first takes in all rows above it, by one
product, and is then finished row by row.
"""

from typing import NamedTuple

import numpy as np
from jax import Array

from ..._core.batches import batch_shape
from ..._jax.float64 import to_float64
from .. import passes
from .buffers import doubles_of, trailing_size
from .calls import Input, Output, Result, launch, unpack
from .columns import BLOCK, SPARE, copy_matrix, from_columns, set_column
from .handler import FINISHED, NO_MEMORY
from .product import DENSE, multiply
from .simd import LANES, Pointer, allocate, inlined, is_null, load, padded, release, skip, store

ROWS = 24  # in a block; a multiple of every `BLOCK`


class Call(NamedTuple):
    A: Input
    added: Input
    F: Output


@inlined
def _scale(row: Pointer, begin: int, end: int, scale: float) -> None:
    for j in range(begin & -LANES, end, LANES):
        store(row + j, load(row + j) * scale)


def factor_matrices(frame: int, begin: int, end: int) -> int:
    call = unpack(frame, Call)
    P = trailing_size(call.A, 0)
    stride = padded(P) | LANES  # rows that are a power of two apart would share cache sets
    size = (padded(P) + LANES) * stride
    spare = allocate(SPARE + 2 * size + ROWS * stride)
    if is_null(spare):
        return NO_MEMORY
    upper, inverse, negated = spare + SPARE, spare + (SPARE + size), spare + (SPARE + 2 * size)
    set_column(upper, 2 * size, 0.0)
    for problem in range(begin, end):
        copy_matrix((upper, stride), (doubles_of(call.A, call.F, problem), P), (P, P))
        for i in range(P):
            upper[i * stride + i] += doubles_of(call.added, call.F, problem)[i]
        for first in range(0, P, ROWS):
            rows, block = min(ROWS, P - first), first * stride
            for t in range(first):
                for i in range(0, rows, LANES):
                    store(negated + (t * ROWS + i), 0.0 - load(upper + (t * stride + first + i)))
            right, left = upper + first, (negated, 1, ROWS)
            shape = rows, P - first, first
            multiply((right + block, stride), left, (right, stride), shape, True, DENSE, DENSE)
            for j in range(0, first, BLOCK):  # L⁻¹ has zeros above row j
                C, B = (inverse + (block + j), stride), (inverse + (j * stride + j), stride)
                left, shape = (negated + j * ROWS, 1, ROWS), (rows, BLOCK, first - j)
                multiply(C, left, B, shape, False, DENSE, DENSE)
            for i in range(first, first + rows):
                own, done = upper + i * stride, i - first
                set_column(inverse + (i * stride + first), padded(rows), 0.0)
                inverse[i * stride + i] = 1.0
                for t in range(done):
                    negated[t] = -upper[block + t * stride + i]
                for matrix, start, stop in ((upper, i & -LANES, P), (inverse, np.int64(0), i + 1)):
                    C, B = (matrix + (i * stride + start), 0), (matrix + (block + start), stride)
                    multiply(C, (negated, 0, 1), B, (1, stop - start, done), True, DENSE, DENSE)
                scale = 1 / np.sqrt(own[i])
                _scale(own, i, P, scale)
                _scale(inverse + i * stride, 0, i + 1, scale)
        from_columns(skip(call.F.array, problem * P * P), inverse, stride, (P, P), spare)
    release(spare)
    return FINISHED


@passes.inverse_factor.kernel("cpu")
def inverse_factor(A: Array, added: Array) -> Array:
    P, batch = A.shape[-1], batch_shape((A, added), A.ndim - 2)
    call = Call(A, to_float64(added), Result((P, P)))
    return launch(factor_matrices, call, batch, cycles=100 * P + P**3 // 16).F
