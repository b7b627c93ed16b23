"""Householder QR with complete pivoting."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from .. import passes
from ..results import PivotedQR
from .buffers import trailing_size
from .calls import Input, Output, Result, launch, unpack
from .handler import FINISHED, NO_MEMORY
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
    is_null,
    largest,
    leading,
    load,
    maximum,
    padded,
    read,
    release,
    skip,
    splat,
    total,
    where,
    write,
)

DONE = -1.0  # in place of the size of a column that has been a pivot


class Call(NamedTuple):
    A: Input
    weights: Input
    P: int
    top: Output
    pivots: Output
    rows: Output
    mean_weights: Output
    leftover: Output
    inverse: Output  # transposed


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


@inlined
def _mean_weight(call: Call, problem: int, v: Pointer, norm: float) -> float:
    weights, mean = skip(call.weights.array, problem * call.weights.size), splat(0.0)
    for i in range(0, call.weights.size, LANES):
        share = load(v + i) * (1 / norm)
        mean += share * read(weights, i, call.weights.size - i) * share
    return total(mean)


@inlined
def _invert(call: Call, problem: int, top: Pointer, order: Pointer, inverse: Pointer) -> None:
    """Back substitution, a column of the inverse at a time."""
    P, q, width = call.P, trailing_size(call.A, 1), padded(call.P)
    for t in range(P):
        pivot = order[t] + 0
        scale = 1 / top[t * q + pivot] if top[t * q + pivot] != 0 else 0.0
        for i in range(0, P, LANES):
            value = where(leading(pivot + 1 - i), where(leading(pivot - i), 0.0, 1.0), 0.0)
            for s in range(t):
                value -= as_vectors(inverse + (s * width + i))[0] * top[s * q + pivot]
            value = as_vectors(inverse + (t * width + i))[0] = value * scale
            write(call.inverse.array, (problem * P + t) * P + i, P - i, value)


def householder_qr(frame: int, begin: int, end: int) -> int:
    """Works on a copy of A that lies by columns, each padded to whole registers."""
    call = unpack(frame, Call)
    P, m, q = call.P, trailing_size(call.A, 0), trailing_size(call.A, 1)
    height, width = padded(m), padded(P)
    registers = height // LANES
    memory = allocate((q + 2) * height + P * width + q)
    if is_null(memory):
        return NO_MEMORY
    v, taken, inverse = memory + q * height, memory + (q + 1) * height, memory + (q + 2) * height
    sizes, V = inverse + P * width, as_vectors(v)
    for problem in range(begin, end):
        A = as_doubles(call.A.array[0]) + problem * call.A.size
        top = as_doubles(call.top.array[0]) + problem * call.top.size
        order = as_ints(call.pivots.array[0]) + problem * P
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
            if size == 0:
                v[row] = 1.0
            norm = np.sqrt(_dot(V, V, registers))
            as_ints(call.rows.array[0])[problem * P + t] = row
            mean_weight = _mean_weight(call, problem, v, norm)
            as_doubles(call.mean_weights.array[0])[problem * P + t] = mean_weight
            sign = -1.0 if v[row] < 0 else 1.0
            head = sign * (abs(v[row]) + norm)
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
            leftover = as_doubles(call.leftover.array[0]) + problem * call.leftover.size
            leftover[j - P] = _dot(column, column, registers)
        if call.inverse.size:
            _invert(call, problem, top, order, inverse)
    release(memory)
    return FINISHED


@passes.pivoted_qr.kernel("cpu", applies=lambda *_, P, invert: P > 0)
def pivoted_qr(A: Array, weights: Array | None = None, *, P: int, invert: bool) -> PivotedQR:
    batch, (m, q) = A.shape[:-2], A.shape[-2:]
    call = Call(
        A,
        None if weights is None else jnp.broadcast_to(weights, (*batch, m)),
        P,
        top=Result((P, q)),
        pivots=Result((P,), np.int32),
        rows=Result((P,), np.int32),
        mean_weights=Result((P,)),
        leftover=Result((q - P,)),
        inverse=Result((P, P)) if invert else None,
    )
    done = launch(householder_qr, call, batch, cycles=P * q * (20 + m // 4))
    inverse = done.inverse.mT if invert else jnp.zeros((*batch, 0, 0))
    return PivotedQR(done.top, done.pivots, done.rows, done.mean_weights, done.leftover, inverse)
