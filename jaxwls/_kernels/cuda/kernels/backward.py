"""The backward pass over the rows; `portable/score.py` states it in JAX.

With r = y − Xβ:  dX = wr·u' − wXu·β' + wXt·h',  dy = wXu,  dw = r·Xu.
"""

import triton
import triton.language as tl

from .operands import load_weights, position, read_sizes


@triton.jit
def _is_finite(values: tl.tensor) -> tl.tensor:
    return values * 0 == 0


@triton.jit
def _load_blocks(
    pointer: tl.tensor, COLUMNS: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr
) -> tl.tuple:
    """`COLUMNS` entries from each pointer on, as float64 blocks of `WIDTH`."""
    blocks = ()
    for first in tl.static_range(0, COLUMNS, WIDTH):
        j = first + tl.arange(0, WIDTH)[None, :]
        blocks = blocks + (tl.load(pointer + j * STRIDE, j < COLUMNS, 0.0).to(tl.float64),)
    return blocks


@triton.jit
def _fitted(x: tl.tuple, slopes: tl.tuple, first: tl.tensor, ONES: tl.constexpr) -> tl.tensor:
    """x'v for each row. If there is an intercept, `first` points to its entry of v."""
    terms = x[0] * slopes[0]
    for b in tl.static_range(1, len(x)):
        terms += x[b] * slopes[b]
    value = tl.sum(terms, 1, keep_dims=True)
    return value + tl.load(first) if ONES else value


@triton.jit
def backward(
    X: tl.tensor,
    Y: tl.tensor,
    W: tl.tensor,
    COEF: tl.tensor,
    U: tl.tensor,
    T: tl.tensor,
    H: tl.tensor,
    TABLE: tl.tensor,
    SIZES: tl.tensor,
    DX: tl.tensor,
    DY: tl.tensor,
    DW: tl.tensor,
    COLUMNS: tl.constexpr,
    K: tl.constexpr,
    ONES: tl.constexpr,
    SHARING: tl.constexpr,
    WANTED: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A program takes `ROWS` rows in a run, whichever problems they belong to."""
    sizes = read_sizes(SIZES)
    start = tl.program_id(0).to(tl.int64) * ROWS
    # Spare lanes repeat the last row, and so store what is stored anyway.
    spare = tl.minimum(sizes.problems * sizes.n - start, ROWS).to(tl.int32)
    step = tl.minimum(tl.arange(0, ROWS)[:, None], spare - 1)
    # Only one division for each program needs 64 bits.
    first_problem = start // sizes.n
    beyond = (start - first_problem * sizes.n).to(tl.uint32) + step.to(tl.uint32)
    problem = first_problem + beyond // sizes.n.to(tl.uint32)
    place = start + step
    row = place - problem * sizes.n

    X += (position(TABLE, problem, SHARING[0]) * sizes.n + row) * COLUMNS
    Y += (position(TABLE + sizes.problems, problem, SHARING[1]) * sizes.n + row) * K
    W += position(TABLE + 2 * sizes.problems, problem, SHARING[2]) * sizes.n + row
    x, w = _load_blocks(X, COLUMNS, WIDTH, 1), load_weights(W, step >= 0, SHARING[2]).to(tl.float64)

    dx, dy, dw = (), (), tl.zeros((ROWS, 1), tl.float64)
    for _ in tl.static_range(len(x)):
        dx = dx + (tl.zeros((ROWS, WIDTH), tl.float64),)
    for c in tl.static_range(K):
        first = problem * (COLUMNS + ONES) * K + c
        coef = _load_blocks(COEF + first + ONES * K, COLUMNS, WIDTH, K)
        u = _load_blocks(U + first + ONES * K, COLUMNS, WIDTH, K)
        r = tl.load(Y + c).to(tl.float64) - _fitted(x, coef, COEF + first, ONES)
        Xu = _fitted(x, u, U + first, ONES)
        dy, dw = dy + (w * Xu,), dw + r * Xu
        if WANTED[0]:
            t = _load_blocks(T + first + ONES * K, COLUMNS, WIDTH, K)
            h = _load_blocks(H + first + ONES * K, COLUMNS, WIDTH, K)
            Xt, new = _fitted(x, t, T + first, ONES), ()
            for b in tl.static_range(len(x)):
                new = new + (dx[b] + (w * r) * u[b] - dy[c] * coef[b] + (w * Xt) * h[b],)
            dx = new

    known = _is_finite(dw + w)  # else the row is padding, or its problem failed
    if WANTED[0]:
        for b in tl.static_range(len(x)):
            j = b * WIDTH + tl.arange(0, WIDTH)[None, :]
            tl.store(DX + place * COLUMNS + j, tl.where(known, dx[b], 0.0), j < COLUMNS)
    if WANTED[1]:
        for c in tl.static_range(K):
            tl.store(DY + place * K + c, tl.where(known, dy[c], 0.0))
    if WANTED[2]:
        tl.store(DW + place, tl.where(known, dw, 0.0))
