"""Householder QR with complete pivoting; `_kernels/portable.py` states it in JAX."""

import numpy as np
from jax import Array

from ..._problem import Triangle
from .simd import (
    LANES,
    Pointer,
    absolute,
    allocate,
    as_doubles,
    as_ints,
    as_vectors,
    bits,
    first_set,
    inlined,
    largest,
    leading,
    maximum,
    padded,
    release,
    splat,
    total,
    where,
    write,
)
from .xla import OPTIONS, launch, operand, result, settings

DONE = -1.0  # in place of the size of a column that has been a pivot


@inlined
def _dot(left: Pointer, right: Pointer, registers: int) -> float:
    even = odd = splat(0.0)
    for i in range(registers >> 1):
        even += left[2 * i] * right[2 * i]
        odd += left[2 * i + 1] * right[2 * i + 1]
    if registers & 1:
        even += left[registers - 1] * right[registers - 1]
    return total(even + odd)


@inlined
def _reflect(column: Pointer, v: Pointer, amount: float, registers: int) -> float:
    """Subtract amount·v, clear the pivot row (the only |v| > 1), and return the largest entry."""
    size = splat(0.0)
    for i in range(registers):
        column[i] = where(absolute(v[i]) > 1.5, 0.0, column[i] - v[i] * amount)
        size = maximum(absolute(column[i]), size)
    return largest(size)


def triangularise_stack(frame: int, begin: int, end: int) -> None:
    source, P = operand(frame, 0), settings(frame)[OPTIONS]
    m, q = source.dims[source.rank], source.dims[source.rank + 1]
    height, width = padded(m), padded(P)
    registers = height // LANES
    memory = allocate((q + 2) * height + P * width + q)
    v, taken, inverse = memory + q * height, memory + (q + 1) * height, memory + (q + 2) * height
    sizes, V = inverse + P * width, as_vectors(v)
    tops, orders, leftovers = result(frame, 0), result(frame, 1), result(frame, 2)
    inverses = result(frame, 3)
    for problem in range(begin, end):
        A = as_doubles(source.array[0]) + problem * source.size
        top = as_doubles(tops.array[0]) + problem * tops.size
        order = as_ints(orders.array[0]) + problem * P
        for i in range(registers):
            V[i] = as_vectors(taken)[i] = splat(0.0)
        for j in range(q):
            as_vectors(memory)[(j + 1) * registers - 1] = splat(0.0)
        for i in range(m):
            for j in range(q):
                memory[j * height + i] = A[i * q + j]
        for j in range(q):
            sizes[j] = _reflect(as_vectors(memory + j * height), V, 0.0, registers)

        for t in range(P):
            pivot, row = 0, 0
            for j in range(1, P):
                pivot = j if sizes[j] > sizes[pivot] else pivot
            size, column = sizes[pivot], as_vectors(memory + pivot * height)
            order[t], sizes[pivot] = pivot, DONE
            scale = 1 / size if size > 0 else 0.0
            for i in range(registers - 1, -1, -1):
                V[i] = column[i] * scale
                here = (absolute(column[i]) == size) & (as_vectors(taken)[i] == 0.0)
                row = i * LANES + first_set(here) if bits(here) else row
            norm = np.sqrt(_dot(V, V, registers)) if size > 0 else 1.0
            sign = -1.0 if v[row] < 0 else 1.0
            head = sign * (abs(v[row]) + norm if size > 0 else 2.0)
            tau = 1 / (norm * abs(head))
            v[row], taken[row] = head, 1.0
            for j in range(q):
                entry = -sign * norm * size if j == pivot else 0.0
                if sizes[j] != DONE:
                    other = memory + j * height
                    amount = tau * _dot(V, as_vectors(other), registers)
                    entry = other[row] - amount * head
                    sizes[j] = _reflect(as_vectors(other), V, amount, registers)
                top[t * q + j] = entry

        for j in range(P, q):
            column = as_vectors(memory + j * height)
            leftover = as_doubles(leftovers.array[0]) + problem * leftovers.size
            leftover[j - P] = _dot(column, column, registers)
        for t in range(P if inverses.size else 0):
            pivot = order[t] + 0
            scale = 1 / top[t * q + pivot] if top[t * q + pivot] != 0 else 0.0
            for i in range(0, P, LANES):
                value = where(leading(pivot + 1 - i), where(leading(pivot - i), 0.0, 1.0), 0.0)
                for s in range(t):
                    value -= as_vectors(inverse + (s * width + i))[0] * top[s * q + pivot]
                value = as_vectors(inverse + (t * width + i))[0] = value * scale
                write(inverses.array, (problem * P + t) * P + i, P - i, value)
    release(memory)


def triangularise(A: Array, P: int, invert: bool) -> Triangle:
    *batch, m, q = A.shape
    top, order, leftover, inverse = launch(
        triangularise_stack,
        tuple(batch),
        [A],
        [
            ((P, q), np.float64),
            ((P,), np.int32),
            ((q - P,), np.float64),
            ((P, P), np.float64) if invert else None,
        ],
        cycles=P * q * (20 + m // 4),
        options=[P],
    )
    return Triangle(top, order, leftover, inverse.mT if invert else None)
