"""Solve every window of a series; `_estimators/window_blocks.py` is the general way.

Time is cut into stretches as long as the window, one to a lane. A window is a suffix of one stretch
and a prefix of the next. Each is a triangular factor that takes in one row at a time, by
Householder steps in the columns' own order. What is too ill-conditioned for that is left to QR.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..._core.rows import Rows
from ..._core.solution import Solution
from ..._core.verdicts import FULL_RANK, NEEDS_QR, RANK_DEFICIENT
from .. import passes
from ..results import Totals
from ..tolerances import Tolerances
from .buffers import Buffer, entry
from .bundles import apply_factor, dot, inflations, larger_ratio, scale_and_norm
from .calls import Input, Output, Result, launch, unpack
from .handler import FINISHED, NO_MEMORY, schedule
from .in_lanes import load_lanes, locate, locate_lanes
from .row_buffers import PLAIN_ROWS, RowArguments, open_rows, row_arguments
from .simd import (
    LANES,
    Lanes,
    Pointer,
    absolute,
    allocate,
    as_bytes,
    as_doubles,
    as_vectors,
    as_words,
    bits,
    is_null,
    jitable,
    lane,
    maximum,
    read_one,
    release,
    splat,
    sqrt,
    where,
)
from .solutions import SolutionOutputs, solution_outputs
from .tiles import TileShape

CHUNK = 128  # suffixes that are kept at a time; the others are rebuilt from checkpoints
# A heavy row that is not the pivot leaves its rounding in the light ones, eps over this share.
LEAST_PIVOT_SHARE = 1e-3
MOST_COLUMNS, MOST_TARGETS = 32, 16  # beyond these, a chunk of suffixes outgrows the cache
MOST_WITHOUT_SUFFIXES = 65  # with every lane in use; otherwise the blocks are quicker


class Call(NamedTuple):
    rows: RowArguments
    log_weights: Input
    ridge: Input
    log_decay: Input
    stretch: int
    by_series: bool  # whether each lane has a series of its own
    tolerances: Tolerances
    out: SolutionOutputs
    weight: Output
    largest_weight: Output
    mean: Output
    centred_squares: Output
    log_weight: Output
    levels: Output


class Series(NamedTuple):
    """What the lanes read: stretches of one series, or whole series of their own."""

    starts: Pointer  # the addresses of each lane's X, then of y, w and log w
    dtypes: tuple[int, int, int, int]
    n: int
    apart: int  # the time from one lane to the next


class LanePlaces(NamedTuple):
    """The windows that the lanes hold."""

    first: int
    stretch: int  # from one to the next
    used: int


class State(NamedTuple):
    """Offsets into a state, after the P × (P + k) factor of √W·[X y] and its k leftover squares."""

    weights: int  # Σ w, the largest w, and the k centred squares of y
    mean: int  # of each y
    counts: int  # nobs, Σ log w
    extremes: int  # the largest x and −x of each column
    size: int


@jitable
def _raise_largest(pivot: Pointer, B: Pointer, j: int, q: int, rows: int) -> None:
    """In each lane, swap into the `pivot` row whichever row of B is largest in column j."""
    for i in range(rows):
        row = B + i * q
        is_larger = absolute(row[j]) > absolute(pivot[j])
        for c in range(j, q):
            pivot[c], row[c] = (
                where(is_larger, row[c], pivot[c]),
                where(is_larger, pivot[c], row[c]),
            )


@jitable
def _absorb(T: Pointer, P: int, k: int, B: Pointer, rows: int) -> None:
    """Take the upper trapezoidal rows of B into the factor T. B is used up."""
    q = P + k
    for j in range(P):
        m, a = min(j + 1, rows), T[j * q + j]
        norm = sqrt(a * a + dot(B + j, q, B + j, q, m))
        if bits(absolute(a) < norm * LEAST_PIVOT_SHARE):
            _raise_largest(T + j * q, B, j, q, m)
            a = T[j * q + j]
        head = a + where(a < 0.0, 0.0 - norm, norm)
        tau = where(norm == 0.0, 0.0, 1.0 / (norm * absolute(head)))
        T[j * q + j] = a - head
        for c in range(j + 1, q):
            amount = (head * T[j * q + c] + dot(B + j, q, B + c, q, m)) * tau
            T[j * q + c] -= amount * head
            for i in range(m):
                B[i * q + c] -= amount * B[i * q + j]
    for c in range(k):
        T[P * q + c] += dot(B + (P + c), q, B + (P + c), q, rows)


@jitable
def _copy(to: Pointer, source: Pointer, L: TileShape, S: State, log_factor: float) -> None:
    """The state of the same rows, with their weights times exp(`log_factor`)."""
    root = np.exp(log_factor / 2) if log_factor else 1.0
    for i in range(S.weights - L.k):
        to[i] = source[i] * root
    for i in range(S.weights - L.k, S.mean):
        to[i] = source[i] * (root * root)
    for i in range(S.mean, S.size):
        to[i] = source[i]
    to[S.counts + 1] += to[S.counts] * log_factor


@jitable
def _merge(T: Pointer, B: Pointer, L: TileShape, S: State, rows: int) -> None:
    """Add the state B, whose factor has only `rows` rows, to T. B is used up."""
    _absorb(T, L.P, L.k, B, rows)
    old, new = T[S.weights], B[S.weights]
    per_weight = where(old + new > 0.0, 1.0 / (old + new), 0.0)
    for c in range(L.k):  # Chan's update, as in `_estimators/sufficient.py`
        rss, squares, mean = S.weights - 1 - c, S.weights + 2 + c, S.mean + c
        gap = B[mean] - T[mean]
        T[rss] += B[rss]
        T[squares] += B[squares] + old * per_weight * new * gap * gap
        T[mean] = where(
            old > new, T[mean] + new * per_weight * gap, B[mean] - old * per_weight * gap
        )
    T[S.weights], T[S.weights + 1] = old + new, maximum(T[S.weights + 1], B[S.weights + 1])
    for i in range(S.counts, S.size):
        T[i] = T[i] + B[i] if i < S.extremes else maximum(T[i], B[i])


@jitable
def _clear(T: Pointer, S: State) -> None:
    for i in range(S.size):
        T[i] = splat(0.0 if i < S.extremes else -np.inf)


@jitable
def _add_row(
    T: Pointer, B: Pointer, L: TileShape, S: State, series: Series, time: int, log_factor: float
) -> None:
    """Add the row at `time` in the first lane, and its counterparts in the others."""
    starts, dtypes = as_words(series.starts), series.dtypes
    P, q = L.P, L.P + L.k
    _clear(B, S)
    for b in range(LANES):
        at, own = time + b * series.apart, as_doubles(B) + b
        if not 0 <= at < series.n:
            continue
        X, Y = (starts[b], dtypes[0]), (starts[LANES + b], dtypes[1])
        W, logs = (starts[2 * LANES + b], dtypes[2]), (starts[3 * LANES + b], dtypes[3])
        w = read_one(W, at) if W[0] else 1.0
        if w != 0:
            own[0] = own[S.counts * LANES] = 1.0
            own[(S.counts + 1) * LANES], own[S.weights * LANES] = read_one(logs, at), w
            for j in range(L.p):
                own[(L.ones + j) * LANES] = read_one(X, at * L.p + j)
            for c in range(L.k):
                y = read_one(Y, at * L.k + c)
                own[(P + c) * LANES] = own[(S.mean + c) * LANES] = y
    present = B[S.counts] > 0.0
    for j in range((S.size - S.extremes) // 2):
        B[S.extremes + 2 * j] = where(present, B[j], -np.inf)
        B[S.extremes + 2 * j + 1] = where(present, 0.0 - B[j], -np.inf)
    root = sqrt(B[S.weights]) * (np.exp(log_factor / 2) if log_factor else 1.0)
    for j in range(q):
        B[j] *= root
    B[S.weights] = B[S.weights + 1] = root * root
    B[S.counts + 1] += B[S.counts] * log_factor
    _merge(T, B, L, S, 1)


@jitable
def _solve(
    T: Pointer, out: Pointer, ridge: Pointer, L: TileShape, S: State, limits: Tolerances
) -> Lanes:
    """Return the verdict. `out` gets coef, F, rss, diag(X'WX + Λ) and the cancellation."""
    P, k, q = L.P, L.k, L.P + L.k
    F, rss = out + P * k, out + P * q
    diagonal, zero = rss + k, splat(0.0)
    doubts, dead = zero, zero
    for j in range(P):
        diagonal[j] = dot(T + j, q, T + j, q, j + 1)
        dead += where(diagonal[j] == 0.0, 1.0, 0.0)
        doubts += where((diagonal[j] > 0.0) & (diagonal[j] < limits.smallest_moment), 1.0, 0.0)
        F[j * P + j] = inverse = 1.0 / where(diagonal[j] == 0.0, 1.0, T[j * q + j])
        for i in range(j):
            F[i * P + j] = (zero - dot(F + (i * P + i), 1, T + (i * q + j), q, j - i)) * inverse
            F[j * P + i] = zero
    for i in range(P):
        for c in range(k):
            out[i * k + c] = T[i * q + P + c]
    apply_factor(out, F, False, out, P, k)
    ratio = zero
    for c in range(k):
        rss[c] = T[P * q + c]
        squares = rss[c] + dot(T + (P + c), q, T + (P + c), q, P)
        for i in range(P):
            coef = out[i * k + c]
            rss[c] -= ridge[i] * coef * coef
            doubts += coef * 0.0
        doubts += rss[c] * 0.0
        rss[c] = maximum(rss[c], zero)
        ratio = larger_ratio(ratio, scale_and_norm(squares, out + c, k, diagonal, P)[0], rss[c])
    inflation = inflations(F, diagonal, P)[0]
    diagonal[P] = inflation + ratio
    trusted = (inflation < limits.inflation_for_qr) & (doubts == 0.0)
    if bits(trusted) != (1 << LANES) - 1:
        for i in range(P * q + k):
            out[i] = where(trusted, out[i], 0.0)
    return where(
        trusted, where(dead > 0.0, float(RANK_DEFICIENT), float(FULL_RANK)), float(NEEDS_QR)
    )


@jitable
def _store(out: Buffer, source: Pointer, size: int, lanes: LanePlaces) -> None:
    """Give each of the lanes' windows its `size` values."""
    for b in range(lanes.used):
        target = as_doubles(out.array[0]) + (lanes.first + b * lanes.stretch) * size
        for i in range(size):
            target[i] = as_doubles(source)[i * LANES + b]


def solve_stretches(frame: int, begin: int, end: int) -> int:
    """A unit is `LANES` stretches of one series; or one series, of which `LANES` go together."""
    call, parts = unpack(frame, Call), schedule(frame).parts
    data, stretch = open_rows(call.rows, call.out.coef), call.stretch
    L, n, P, k = data.L, data.n, data.L.P, data.L.k
    q, levels = P + k, call.levels.size // n
    counts = P * q + 3 * k + 2
    S = State(P * q + k, counts - k, counts, counts + 2, counts + 2 + 2 * levels)
    size, chunks = S.size, (stretch + CHUNK - 1) // CHUNK
    has_suffixes = stretch < n  # an expanding window has only a prefix
    kept = CHUNK + chunks if has_suffixes else 0
    memory = allocate(LANES * (4 + size * (5 + kept) + 2 * P))
    if is_null(memory):
        return NO_MEMORY
    prefix = as_vectors(memory) + 4
    window, spare, out = prefix + size, prefix + 2 * size, prefix + 3 * size
    ridge, suffixes = out + (size + P), out + (size + 2 * P)
    checkpoints = suffixes + CHUNK * size
    dtypes = data.X.array[1], data.y.array[1], data.w.array[1], call.log_weights.array[1]
    series = Series(memory, dtypes, n, 0 if call.by_series else stretch)
    for unit in range(begin, end, LANES if call.by_series else 1):
        problem, start = unit // parts, unit % parts * LANES * stretch
        problems = min(LANES, end - unit) if call.by_series else 1
        locate(memory, data, problem, problems)
        locate_lanes(memory + 3 * LANES, call.log_weights, data.batch, problem, problems)
        log_decay = read_one(entry(call.log_decay, data.batch, problem), 0)
        load_lanes(ridge, call.ridge, P, data.batch, problem, problems)
        # A ridge that neither decays nor leaves can be the first rows, once and for all.
        starts_with_ridge = call.ridge.size > 0 and log_decay == 0 and not has_suffixes
        _clear(prefix, S)
        for i in range(P if starts_with_ridge else 0):
            prefix[i * q + i] = sqrt(ridge[i])

        # The suffix for place s of a stretch holds the rows after s in the stretch before.
        _clear(window, S)
        for s in range(stretch - 1 if has_suffixes else -1, -1, -1):
            if s % CHUNK == CHUNK - 1 or s == stretch - 1:
                _copy(checkpoints + s // CHUNK * size, window, L, S, 0.0)
            if s < CHUNK:
                break
            age = stretch - 1 - s
            _add_row(window, spare, L, S, series, start - stretch + s, log_decay * age)

        for s in range(min(stretch, n - start)):
            if s % CHUNK == 0 and has_suffixes:
                last = min(s + CHUNK, stretch) - 1
                _copy(suffixes + (last - s) * size, checkpoints + s // CHUNK * size, L, S, 0.0)
                for i in range(last, s, -1):
                    longer, age = suffixes + (i - 1 - s) * size, stretch - 1 - i
                    _copy(longer, longer + size, L, S, 0.0)
                    _add_row(longer, spare, L, S, series, start - stretch + i, log_decay * age)
            if log_decay:
                _copy(prefix, prefix, L, S, log_decay)
            _add_row(prefix, spare, L, S, series, start + s, 0.0)
            _copy(window, prefix, L, S, 0.0)
            if has_suffixes:
                _copy(spare, suffixes + s % CHUNK * size, L, S, log_decay * (s + 1))
                _merge(window, spare, L, S, P)
            if call.ridge.size and not starts_with_ridge:
                _clear(spare, S)
                for i in range(P):
                    spare[i * q + i] = sqrt(ridge[i])
                _absorb(window, P, k, spare, P)
            verdict = _solve(window, out, ridge, L, S, call.tolerances)

            for j in range(levels):
                high, low = window[S.extremes + 2 * j], 0.0 - window[S.extremes + 2 * j + 1]
                window[S.extremes + j] = where(high == low, high, np.inf)
            count = max(problems, min(LANES, (n - start - s - 1) // stretch + 1))
            lanes = LanePlaces(problem * n + start + s, stretch, count)
            _store(call.out.coef, out, P * k, lanes)
            _store(call.out.inverse_factor, out + P * k, P * P, lanes)
            _store(call.out.rss, out + P * q, k, lanes)
            _store(call.out.cancellation, out + (P * q + k + P), np.int64(1), lanes)
            _store(call.out.nobs, window + S.counts, np.int64(1), lanes)
            _store(call.log_weight, window + (S.counts + 1), np.int64(1), lanes)
            _store(call.weight, window + S.weights, np.int64(1), lanes)
            _store(call.largest_weight, window + (S.weights + 1), np.int64(1), lanes)
            _store(call.centred_squares, window + (S.weights + 2), k, lanes)
            _store(call.mean, window + S.mean, k, lanes)
            _store(call.levels, window + S.extremes, levels, lanes)
            for b in range(count):
                at = lanes.first + b * stretch
                as_bytes(call.out.verdict.array[0])[at] = np.int8(lane(verdict, b))
                for i in range(P):
                    is_in_rank = lane(out[P * q + k + i], b) != 0
                    as_bytes(call.out.rank_mask.array[0])[at * P + i] = is_in_rank
    release(memory)
    return FINISHED


def _applies(rows: Rows, *_: object, window: int, **__: object) -> bool:
    if window >= rows.n and math.prod(rows.batch) >= LANES:
        return max(rows.P, rows.k) <= MOST_WITHOUT_SUFFIXES
    return rows.P <= MOST_COLUMNS and rows.k <= MOST_TARGETS


@passes.solve_windows.kernel("cpu", understands=PLAIN_ROWS, applies=_applies)
def solve_windows(
    rows: Rows,
    ridge: jax.Array | None,
    log_decay: jax.Array,
    *,
    window: int,
    tolerances: Tolerances,
    with_levels: bool,
) -> tuple[Solution, Totals]:
    n, P, k, stretch = rows.n, rows.P, rows.k, min(window, rows.n)
    batch, by_series = rows.batch_with(ridge, log_decay), stretch == n and log_decay.size == 1
    call = Call(
        rows=row_arguments(rows),
        log_weights=jnp.log(rows.weights()),
        ridge=ridge,
        log_decay=log_decay,
        stretch=stretch,
        by_series=by_series,
        tolerances=tolerances,
        out=solution_outputs(P, k, True, n),
        weight=Result((n,)),
        largest_weight=Result((n,)),
        mean=Result((n, k)),
        centred_squares=Result((n, k)),
        log_weight=Result((n,)),
        levels=Result((n, P if with_levels else 0)),
    )
    cycles, parts = n * (100 + P * P * (P + k) // 2), -(-n // (LANES * stretch))
    bundle = LANES if by_series else 1
    done = launch(solve_stretches, call, batch, cycles=cycles // bundle, parts=parts, bundle=bundle)
    totals = Totals(
        nobs=done.out.nobs,
        weight=done.weight,
        largest_weight=done.largest_weight,
        log_weight=done.log_weight,
        mean=done.mean,
        centred_squares=done.centred_squares,
        centred_sum=jnp.zeros_like(done.mean),
        levels=done.levels,
    )
    return Solution(**done.out._asdict()), totals
