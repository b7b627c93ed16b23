"""The backward pass over the rows; `_solver/derivative.py` states it in JAX.

With r = y − Xβ:  dX = wr·u' − wXu·β' + wXt·h',  dy = wXu,  dw = r·Xu.
"""

import math
import operator
from typing import NamedTuple

import numpy as np
from jax import Array

from ..._problem import Problem
from .narrow import pull_back_lanes
from .operands import EXTRA, FLAGS, launch_on, open_data, part_of, rows_of
from .product import DENSE, multiply
from .simd import (
    F32,
    LANES,
    Pointer,
    allocate,
    as_array,
    as_doubles,
    inlined,
    jitable,
    leading,
    load,
    padded,
    read,
    release,
    skip,
    splat,
    store,
    total,
    where,
    write,
)
from .tiles import Layout, Scratch, carve, fill, scratch_size
from .xla import PARTS, entry, operand, result, settings, split_count


class Space(NamedTuple):
    right: Pointer  # [β u t], P × wide
    dots: Pointer  # X times that, for a tile
    left: Pointer  # [u −β h]', 3k × terms
    w: Pointer
    dw: Pointer
    dy: Pointer
    wide: int
    terms: int


@inlined
def _lay_out(L: Layout, B: Space, coef: Pointer, u: Pointer, t: Pointer, h: Pointer) -> int:
    """Fill `right` and `left`, and return how many terms dX has: h is zero at full rank."""
    k, depth = L.k, 2 * L.k
    for i in range(L.columns):
        for j in range(k):
            at, row = i * k + j, B.right + (i * B.wide + j)
            row[0], row[k], row[2 * k] = coef[at], u[at], t[at]
            depth = 3 * k if h[at] != 0 else depth
            if i >= L.ones:
                row = B.left + (j * B.terms + i - L.ones)
                row[0], row[k * B.terms], row[2 * k * B.terms] = u[at], -coef[at], h[at]
    return depth


@inlined
def _weigh_rows(L: Layout, S: Scratch, B: Space, count: int) -> None:
    """Turn each row [Xβ Xu Xt] into w·[r Xu Xt], and note dy and dw."""
    k = L.k
    for i in range(count):
        row, y, w = B.dots + i * B.wide, S.tile + (i * L.stride + L.columns), B.w[i]
        if k == 1:
            r, Xu = y[0] - row[0], row[1]
            slope, row[0], row[1], row[2], B.dy[i] = r * Xu, w * r, w * Xu, w * row[2], w * Xu
        else:
            slopes, j = splat(0.0), 0
            while j < k:
                rs, Xus = (
                    where(leading(k - j), load(y + j) - load(row + j), 0.0),
                    load(row + (k + j)),
                )
                Xts = load(row + (2 * k + j))
                slopes += where(leading(k - j), rs * Xus, 0.0)
                write(as_array(row), j, k - j, rs * w)
                write(as_array(row), k + j, k - j, Xus * w)
                write(as_array(row), 2 * k + j, k - j, Xts * w)
                store(B.dy + (i * k + j), Xus * w)
                j += LANES
            slope = total(slopes)
        if (slope + w) * 0 != 0:  # padding, or a row of a failed problem
            slope = 0.0
            for j in range(k):
                row[j] = row[k + j] = row[2 * k + j] = B.dy[i * k + j] = 0.0
        B.dw[i] = slope


@inlined
def _rounded(out: tuple[int, int], source: Pointer, stride: int, rows: int, columns: int) -> None:
    for i in range(rows):
        j = 0
        while j < columns:
            write(out, i * columns + j, columns - j, load(source + (i * stride + j)))
            j += LANES


@jitable
def _emit(out: tuple[int, int], source: Pointer, stride: int, rows: int, columns: int) -> None:
    if out[1] == F32:  # a copy of the loop that knows its dtype
        _rounded((out[0], F32), source, stride, rows, columns)
    else:
        _rounded(out, source, stride, rows, columns)


def pull_back_rows(frame: int, begin: int, end: int) -> None:
    """A unit is a range of one problem's rows; or, if `run` problems share X, a range of those.

    It then leaves the sum of their dX, and of their dw if they share w too.
    """
    dX_all, dy_all, dw_all, chosen = (
        result(frame, 0),
        result(frame, 1),
        result(frame, 2),
        settings(frame),
    )
    data, parts, run, sums_dw = (
        open_data(frame, dy_all),
        chosen[PARTS],
        chosen[FLAGS],
        chosen[FLAGS + 1],
    )
    L, batch, n = data.L, data.batch, data.n
    P, p, k, H = L.columns, L.p, L.k, L.height
    wide, terms, summed = padded(3 * k), padded(p), padded(n) if run > 1 else 0
    sizes = (P + H) * wide + 3 * k * terms + H * (k + 2) + LANES
    memory = allocate(scratch_size(L) + sizes + summed * (terms + 1))
    S = carve(memory, L)
    left = S.end + (P + H) * wide
    w = left + 3 * k * terms
    B = Space(S.end, S.end + P * wide, left, w, w + H, w + 2 * H, wide, terms)
    dX_sum, dw_sum = S.end + sizes, S.end + (sizes + summed * terms)
    coefs, us = operand(frame, EXTRA), operand(frame, EXTRA + 1)
    ts, hs = operand(frame, EXTRA + 2), operand(frame, EXTRA + 3)
    for unit in range(begin, end):
        owner, part = (unit // parts, unit % parts) if parts > 1 else (unit, 0)
        first, last = owner, owner + 1
        if run > 1:
            first, last = owner * run + part * run // parts, owner * run + (part + 1) * run // parts
            for i in range(0, summed * (terms + 1), LANES):
                store(dX_sum + i, 0.0)
        for problem in range(first, last):
            whole = rows_of(data, problem)
            rows = part_of(whole, 0 if run > 1 else part, 1 if run > 1 else parts, 0, False)
            coef, u = entry(coefs, batch, problem)[0], entry(us, batch, problem)[0]
            t, h = entry(ts, batch, problem)[0], entry(hs, batch, problem)[0]
            depth = _lay_out(L, B, as_doubles(coef), as_doubles(u), as_doubles(t), as_doubles(h))
            for at in range(rows.begin, rows.end, H):
                count, place = min(H, rows.end - at), problem * n + at
                fill(rows, at, count, L, S)
                X = (S.tile, L.stride, 1)
                multiply((B.dots, wide), X, (B.right, wide), (count, depth, P), False, DENSE, DENSE)
                for i in range(0, count, LANES):
                    store(w + i, read(whole.w, at + i, count - i) if whole.w[0] else splat(1.0))
                _weigh_rows(L, S, B, count)
                if dy_all.size:
                    _emit(skip(dy_all.array, place * k), B.dy, 0, 1, count * k)
                for i in range(0, count if sums_dw else 0, LANES):
                    store(dw_sum + (at + i), load(dw_sum + (at + i)) + load(B.dw + i))
                if dw_all.size and not sums_dw:
                    _emit(skip(dw_all.array, place), B.dw, 0, 1, count)
                if dX_all.size:
                    dX = (dX_sum + at * terms, terms) if run > 1 else (S.spare, L.stride)
                    A, shape = (B.dots, wide, 1), (count, p, depth)
                    multiply(dX, A, (B.left, terms), shape, run > 1, DENSE, DENSE)
                    if run == 1:
                        _emit(skip(dX_all.array, place * p), S.spare, L.stride, count, p)
        if run > 1 and dX_all.size:
            _emit(skip(dX_all.array, unit * n * p), dX_sum, terms, n, p)
        if sums_dw:
            _emit(skip(dw_all.array, unit * n), dw_sum, 0, 1, n)
    release(memory)


def _sharing(array: Array, batch: tuple[int, ...]) -> list[int]:
    return [i for i, size in enumerate(batch) if array.shape[i] != size]


def _owners(X: Array, batch: tuple[int, ...]) -> tuple[int, ...]:
    """The batch with its last axes, as far as they share X, reduced to 1."""
    own = max((i + 1 for i, size in enumerate(X.shape[:-2]) if size > 1), default=0)
    return batch[:own] + (1,) * (len(batch) - own)


def can_pull_back(problem: Problem, batch: tuple[int, ...], wanted: list[bool]) -> bool:
    """Not if that would take a dX for every problem that shares an X."""
    return problem.groups is None and not (
        wanted[0] and _owners(problem.X, batch) != problem.X.shape[:-2]
    )


def pull_back(problem: Problem, states: list[Array], wanted: list[bool]) -> tuple:
    """The gradients in those of X, y and w that are wanted, from the states β, u, t and h."""
    n, p, k = problem.n, problem.X.shape[-1], problem.k
    batch = np.broadcast_shapes(problem.batch, *(a.shape[:-2] for a in states))
    owners = _owners(problem.X, batch) if wanted[0] else batch
    run, cycles = math.prod(batch) // math.prod(owners), n * (16 + p + k * (4 + p // 2))
    parts = split_count(math.prod(owners), run * cycles)
    X, y, w = (
        a if on else None for a, on in zip((problem.X, problem.y, problem.w), wanted, strict=True)
    )
    sums_dw = run > 1 and w is not None and all(map(operator.le, w.shape, owners))

    in_lanes = k == run == parts == 1 and p <= LANES and math.prod(batch) >= 8 * LANES

    def spec(array: Array | None, tail: tuple[int, ...], summed: bool) -> tuple:
        if array is None:
            return (0,), np.float32, owners if summed else batch
        if summed and run > 1:
            return (parts, *tail), np.float64, owners
        return tail, np.float64 if _sharing(
            array, batch
        ) or array.dtype == np.float64 else np.float32

    found = launch_on(
        problem,
        pull_back_lanes if in_lanes else pull_back_rows,
        [spec(X, (n, p), True), spec(y, (n, k), False), spec(w, (n,), sums_dw)],
        *states,
        batch=batch,
        flags=[run, sums_dw],
        cycles=run * cycles,
        parts=parts,
        bundle=LANES if in_lanes else 1,
    )

    def reduced(array: Array, gradient: Array) -> Array:
        gradient = gradient.sum(len(batch)) if gradient.ndim > array.ndim else gradient
        return gradient.sum(_sharing(array, batch), keepdims=True).astype(array.dtype)

    return tuple(
        None if a is None else reduced(a, g) for a, g in zip((X, y, w), found, strict=True)
    )
