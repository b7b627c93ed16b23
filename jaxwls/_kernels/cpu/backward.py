"""The backward pass over the rows. With r = y − Xβ:

dX = wr·u' − wXu·β' + wXt·h',   dy = wXu,   dw = r·Xu.

For the gradient of s·r'Wr as well, Xu gains 2sr in the first two and sr in the last.
"""

import math
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..._core.rows import Rows
from ..._jax.records import PyTree
from .. import passes
from ..results import RowTangents, ScoreCotangents, Wanted
from .buffers import entry
from .calls import Input, Output, Result, launch, split_count, unpack
from .handler import FINISHED, NO_MEMORY, schedule
from .in_lanes import HEIGHT, from_lanes, locate, locate_lanes, to_lanes
from .product import DENSE, multiply
from .row_buffers import RowArguments, open_rows, part_of, row_arguments, row_range
from .simd import (
    F32,
    F64,
    LANES,
    Array,
    Pointer,
    allocate,
    as_doubles,
    as_vectors,
    inlined,
    is_null,
    jitable,
    leading,
    load,
    padded,
    read,
    read_one,
    release,
    skip,
    splat,
    store,
    total,
    where,
    write,
)
from .tiles import Scratch, TileShape, carve, fill, scratch_size


class Call(NamedTuple):
    rows: RowArguments
    coef: Input
    u: Input
    t: Input
    h: Input
    s: Input
    run: int  # how many problems in a row share an X, and so a dX
    sums_dw: bool  # whether they share a w too
    dX: Output
    dy: Output
    dw: Output


class Space(NamedTuple):
    right: Pointer  # [β u t], P × row_length
    dots: Pointer  # X times that, for a tile
    left: Pointer  # [u −β h]', 3k × terms
    w: Pointer
    dw: Pointer
    dy: Pointer
    s: Pointer
    row_length: int
    terms: int


@inlined
def _lay_out(L: TileShape, B: Space, coef: Pointer, u: Pointer, t: Pointer, h: Pointer) -> int:
    """Fill `right` and `left`, and return how many terms dX has: h is zero at full rank."""
    k, depth = L.k, 2 * L.k
    for i in range(L.P):
        for j in range(k):
            at, row = i * k + j, B.right + (i * B.row_length + j)
            row[0], row[k], row[2 * k] = coef[at], u[at], t[at]
            depth = 3 * k if h[at] != 0 else depth
            if i >= L.ones:
                row = B.left + (j * B.terms + i - L.ones)
                row[0], row[k * B.terms], row[2 * k * B.terms] = u[at], -coef[at], h[at]
    return depth


@inlined
def _weigh_rows(L: TileShape, S: Scratch, B: Space, count: int) -> None:
    """Turn each row [Xβ Xu Xt] into w·[r Xu Xt], and note dy and dw."""
    k = L.k
    for i in range(count):
        row, y, w = B.dots + i * B.row_length, S.tile + (i * L.stride + L.P), B.w[i]
        if k == 1:
            r = y[0] - row[0]
            dw, Xu = r * (row[1] + B.s[0] * r), row[1] + 2 * B.s[0] * r
            row[0], row[1], row[2], B.dy[i] = w * r, w * Xu, w * row[2], w * Xu
        else:
            terms, j = splat(0.0), 0
            while j < k:
                at, is_target = row + j, leading(k - j)
                r, Xu, Xt = load(y + j) - load(at), load(at + k), load(at + 2 * k)
                sr = load(B.s + j) * r
                terms += where(is_target, r * (Xu + sr), 0.0)
                wXu = (Xu + 2.0 * sr) * w
                # Blends, since what lies beyond the last target must stay.
                store(at, where(is_target, r * w, load(at)))
                store(at + k, where(is_target, wXu, load(at + k)))
                store(at + 2 * k, where(is_target, Xt * w, load(at + 2 * k)))
                store(B.dy + (i * k + j), wXu)
                j += LANES
            dw = total(terms)
        if (dw + w) * 0 != 0:  # padding, or a row of a failed problem
            dw = 0.0
            for j in range(k):
                row[j] = row[k + j] = row[2 * k + j] = B.dy[i * k + j] = 0.0
        B.dw[i] = dw


@inlined
def _rounded(out: Array, source: Pointer, stride: int, rows: int, columns: int) -> None:
    """A row's last register runs over into the next row, which is written after it."""
    for i in range(rows):
        j = 0
        while j < columns:
            write(out, i * columns + j, (rows - i) * columns - j, load(source + (i * stride + j)))
            j += LANES


@jitable
def _emit(out: Array, source: Pointer, stride: int, rows: int, columns: int) -> None:
    if out[1] == F32:  # a copy of the loop that knows its dtype
        _rounded((out[0], F32), source, stride, rows, columns)
    else:
        _rounded(out, source, stride, rows, columns)


def backward_by_tiles(frame: int, begin: int, end: int) -> int:
    """A unit is a range of one problem's rows; or, if `run` problems share X, a range of those.

    It then leaves the sum of their dX, and of their dw if they share w too.
    """
    call, parts = unpack(frame, Call), schedule(frame).parts
    data, run = open_rows(call.rows, call.dy), call.run
    L, batch, n = data.L, data.batch, data.n
    P, p, k, H = L.P, L.p, L.k, L.height
    row_length, terms, summed = padded(3 * k), padded(p), padded(n) if run > 1 else 0
    sizes = (P + H) * row_length + 3 * k * terms + H * (k + 2) + padded(k) + LANES
    memory = allocate(scratch_size(L) + sizes + summed * (terms + 1))
    if is_null(memory):
        return NO_MEMORY
    S = carve(memory, L)
    left = S.end + (P + H) * row_length
    w = left + 3 * k * terms
    s = w + (H * (k + 2) + LANES)
    B = Space(S.end, S.end + P * row_length, left, w, w + H, w + 2 * H, s, row_length, terms)
    dX_sum, dw_sum = S.end + sizes, S.end + (sizes + summed * terms)
    for unit in range(begin, end):
        owner, part = (unit // parts, unit % parts) if parts > 1 else (unit, 0)
        first, last, row_part, row_parts = owner, owner + 1, part, parts
        if run > 1:
            first, last = owner * run + part * run // parts, owner * run + (part + 1) * run // parts
            row_part, row_parts = 0, 1
            for i in range(0, summed * (terms + 1), LANES):
                store(dX_sum + i, 0.0)
        for problem in range(first, last):
            whole = row_range(data, problem)
            rows = part_of(whole, row_part, row_parts, 0, False)
            coef, u = entry(call.coef, batch, problem)[0], entry(call.u, batch, problem)[0]
            t, h = entry(call.t, batch, problem)[0], entry(call.h, batch, problem)[0]
            depth = _lay_out(L, B, as_doubles(coef), as_doubles(u), as_doubles(t), as_doubles(h))
            for j in range(k):
                s[j] = read_one(entry(call.s, batch, problem), j) if call.s.size else 0.0
            for at in range(rows.begin, rows.end, H):
                count, place = min(H, rows.end - at), problem * n + at
                fill(rows, at, count, L, S)
                X = (S.tile, L.stride, 1)
                multiply(
                    (B.dots, row_length),
                    X,
                    (B.right, row_length),
                    (count, depth, P),
                    False,
                    DENSE,
                    DENSE,
                )
                for i in range(0, count, LANES):
                    store(w + i, read(whole.w, at + i, count - i) if whole.w[0] else splat(1.0))
                _weigh_rows(L, S, B, count)
                if call.dy.size:
                    _emit(skip(call.dy.array, place * k), B.dy, 0, 1, count * k)
                if call.sums_dw:
                    for i in range(0, count, LANES):
                        store(dw_sum + (at + i), load(dw_sum + (at + i)) + load(B.dw + i))
                elif call.dw.size:
                    _emit(skip(call.dw.array, place), B.dw, 0, 1, count)
                if call.dX.size:
                    dX = (dX_sum + at * terms, terms) if run > 1 else (S.spare, L.stride)
                    A, shape = (B.dots, row_length, 1), (count, p, depth)
                    multiply(dX, A, (B.left, terms), shape, run > 1, DENSE, DENSE)
                    if run == 1:
                        _emit(skip(call.dX.array, place * p), S.spare, L.stride, count, p)
        if run > 1 and call.dX.size:
            _emit(skip(call.dX.array, unit * n * p), dX_sum, terms, n, p)
        if call.sums_dw:
            _emit(skip(call.dw.array, unit * n), dw_sum, 0, 1, n)
    release(memory)
    return FINISHED


def backward_in_lanes(frame: int, begin: int, end: int) -> int:
    """For narrow problems with one target and their own X, one problem in each lane."""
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


def _shared_axes(shape: tuple[int, ...], batch: tuple[int, ...]) -> list[int]:
    return [i for i, size in enumerate(batch) if shape[i] != size]


def _owners(rows: Rows, batch: tuple[int, ...]) -> tuple[int, ...]:
    """The batch with its last axes, as far as they share X, reduced to 1."""
    own = max((i + 1 for i, size in enumerate(rows.X.shape[:-2]) if size > 1), default=0)
    return batch[:own] + (1,) * (len(batch) - own)


def _applies(rows: Rows, *states: PyTree, wanted: Wanted) -> bool:
    """Not if that would take a dX for every problem that shares an X."""
    return (
        not wanted.X
        or _owners(rows, rows.batch_with(*jax.tree.leaves(states))) == rows.X.shape[:-2]
    )


@passes.row_cotangents.kernel("cpu", understands=("w", "ones"), applies=_applies)
def row_cotangents(rows: Rows, states: ScoreCotangents, *, wanted: Wanted) -> RowTangents:
    return _backward(rows, states, None, wanted)


@passes.squares_cotangents.kernel("cpu", understands=("w", "ones"), applies=_applies)
def squares_cotangents(rows: Rows, coef: jax.Array, s: jax.Array, *, wanted: Wanted) -> RowTangents:
    zeros = jnp.zeros((*(1,) * rows.row_axis, rows.P, rows.k))
    return _backward(rows, ScoreCotangents(coef, zeros, zeros, zeros), s, wanted)


def _backward(
    rows: Rows, states: ScoreCotangents, s: jax.Array | None, wanted: Wanted
) -> RowTangents:
    n, p, k, batch = rows.n, rows.X.shape[-1], rows.k, rows.batch_with(*states, s)
    owners = _owners(rows, batch) if wanted.X else batch
    run, cycles = math.prod(batch) // math.prod(owners), n * (16 + p + k * (4 + p // 2))
    parts = split_count(math.prod(owners), run * cycles)
    X, y, w = wanted.of(rows)
    sums_dw = run > 1 and w is not None and all(map(operator.le, w.shape, owners))
    in_lanes = k == run == parts == 1 and p <= LANES and math.prod(batch) >= 8 * LANES

    def result(array: jax.Array | None, is_summed: bool) -> Result:
        if array is None:
            return Result((0,), np.float32, owners if is_summed else batch)
        shape = array.shape[len(batch) :]
        if is_summed and run > 1:
            return Result((parts, *shape), np.float64, owners)
        is_summed_later = bool(_shared_axes(array.shape, batch))
        return Result(
            shape, np.float64 if is_summed_later or array.dtype == np.float64 else np.float32
        )

    call = Call(
        row_arguments(rows),
        **states._asdict(),
        s=s,
        run=run,
        sums_dw=sums_dw,
        dX=result(X, True),
        dy=result(y, False),
        dw=result(w, sums_dw),
    )
    task, bundle = (backward_in_lanes, LANES) if in_lanes else (backward_by_tiles, 1)
    done = launch(task, call, batch, cycles=run * cycles, parts=parts, bundle=bundle)

    def reduced(array: jax.Array | None, gradient: jax.Array) -> jax.Array | None:
        if array is None:
            return None
        gradient = gradient.sum(len(batch)) if gradient.ndim > array.ndim else gradient
        return gradient.sum(_shared_axes(array.shape, batch), keepdims=True).astype(array.dtype)

    return RowTangents(reduced(X, done.dX), reduced(y, done.dy), reduced(w, done.dw))
