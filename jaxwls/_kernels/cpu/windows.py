"""A fast pass for every window of a series; `_statistics/windows.py` is the general way.

Time is cut into stretches as long as the window, one to a lane. A window is a suffix of one stretch
and a prefix of the next. Each is a triangular factor that takes in one row at a time, by unpivoted
Householder steps. What is too ill-conditioned for that is left UNSETTLED.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._problem import OK, RANK_DEFICIENT, UNSETTLED, Problem, Solution, Totals
from ..limits import SMALLEST_MOMENT, limits
from .bundles import dot, inflations
from .operands import EXTRA, FLAGS, launch_on, open_data, rows_of
from .simd import (
    LANES,
    Lanes,
    Pointer,
    absolute,
    allocate,
    as_bytes,
    as_doubles,
    as_vectors,
    jitable,
    lane,
    maximum,
    read_one,
    release,
    splat,
    sqrt,
    where,
)
from .tiles import Layout
from .xla import PARTS, entry, operand, result, settings

CHUNK = 128  # suffixes that are kept at a time; the others are rebuilt from checkpoints


class State(NamedTuple):
    """Offsets into a state, after the P × (P + k) factor of √W·[X y] and its k leftover squares."""

    mean: int  # the same for √W·[1 y], which gives the mean and the spread
    counts: int  # nobs, Σ log w
    extremes: int  # the largest x and −x of each column
    size: int


@jitable
def _absorb(T: Pointer, P: int, k: int, B: Pointer, rows: int) -> None:
    """Take the upper trapezoidal rows of B into the factor T. B is used up."""
    q = P + k
    for j in range(P):
        m, a = min(j + 1, rows), T[j * q + j]
        norm = sqrt(a * a + dot(B + j, q, B + j, q, m))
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
def _copy(to: Pointer, source: Pointer, L: Layout, S: State, log_fade: float) -> None:
    """The state of the same rows, with their weights times exp(`log_fade`)."""
    root = np.exp(log_fade / 2) if log_fade else 1.0
    for i in range(S.size):
        to[i] = source[i] * root if i < S.counts else source[i]
    for c in range(L.k if log_fade else 0):
        to[S.mean - 1 - c] *= root
        to[S.counts - 1 - c] *= root
    to[S.counts + 1] += to[S.counts] * log_fade


@jitable
def _merge(T: Pointer, B: Pointer, L: Layout, S: State, rows: int) -> None:
    """Add the state B, whose factor has only `rows` rows, to T. B is used up."""
    _absorb(T, L.columns, L.k, B, rows)
    _absorb(T + S.mean, 1, L.k, B + S.mean, 1)
    for c in range(L.k):
        T[S.mean - 1 - c] += B[S.mean - 1 - c]
        T[S.counts - 1 - c] += B[S.counts - 1 - c]
    for i in range(S.counts, S.size):
        T[i] = T[i] + B[i] if i < S.extremes else maximum(T[i], B[i])


@jitable
def _clear(T: Pointer, S: State) -> None:
    for i in range(S.size):
        T[i] = splat(0.0 if i < S.extremes else -np.inf)


@jitable
def _add_row(
    T: Pointer, B: Pointer, L: Layout, S: State, series: tuple, time: int, log_fade: float
) -> None:
    """Add the row at `time` in the first lane, and those a stretch apart in the others."""
    rows, logs, stretch = series
    P, q = L.columns, L.columns + L.k
    _clear(B, S)
    for b in range(LANES):
        at, own = time + b * stretch, as_doubles(B) + b
        if not 0 <= at < rows.end:
            continue
        w = read_one(rows.w, at) if rows.w[0] else 1.0
        if w != 0:
            own[0] = own[S.mean * LANES] = own[S.counts * LANES] = 1.0
            own[(S.counts + 1) * LANES], own[S.size * LANES] = read_one(logs, at), w
            for j in range(L.p):
                own[(L.ones + j) * LANES] = read_one(rows.X, at * L.p + j)
            for c in range(L.k):
                own[(P + c) * LANES] = own[(S.mean + 1 + c) * LANES] = read_one(
                    rows.y, at * L.k + c
                )
    present = B[S.counts] > 0.0
    for j in range((S.size - S.extremes) // 2):
        B[S.extremes + 2 * j] = where(present, B[j], -np.inf)
        B[S.extremes + 2 * j + 1] = where(present, 0.0 - B[j], -np.inf)
    root = sqrt(where(present, B[S.size], 0.0)) * (np.exp(log_fade / 2) if log_fade else 1.0)
    for j in range(q):
        B[j] *= root
    for j in range(1 + L.k):
        B[S.mean + j] *= root
    B[S.counts + 1] += B[S.counts] * log_fade
    _merge(T, B, L, S, 1)


@jitable
def _solve(T: Pointer, out: Pointer, ridge: Pointer, L: Layout, S: State, trust: float) -> Lanes:
    """Put coef, the basis, rss and the diagonal of X'WX + Λ in `out`, and return the status."""
    P, k, q = L.columns, L.k, L.columns + L.k
    F, rss = out + P * k, out + P * q
    diagonal, zero = rss + k, splat(0.0)
    doubts, dead = zero, zero
    for j in range(P):
        diagonal[j] = dot(T + j, q, T + j, q, j + 1)
        dead += where(diagonal[j] == 0.0, 1.0, 0.0)
        doubts += where((diagonal[j] > 0.0) & (diagonal[j] < SMALLEST_MOMENT), 1.0, 0.0)
        F[j * P + j] = inverse = 1.0 / where(diagonal[j] == 0.0, 1.0, T[j * q + j])
        for i in range(j):
            F[i * P + j] = (zero - dot(F + (i * P + i), 1, T + (i * q + j), q, j - i)) * inverse
            F[j * P + i] = zero
    for c in range(k):
        rss[c] = T[P * q + c]
        for i in range(P):
            coef = out[i * k + c] = dot(F + (i * P + i), 1, T + (i * q + P + c), q, P - i)
            rss[c] -= ridge[i] * coef * coef
            doubts += coef * 0.0
        doubts += rss[c] * 0.0
        rss[c] = maximum(rss[c], zero)
    trusted = (inflations(F, diagonal, P)[0] < trust) & (doubts == 0.0)
    return where(trusted, where(dead > 0.0, float(RANK_DEFICIENT), float(OK)), float(UNSETTLED))


@jitable
def _spread(out: int, source: Pointer, size: int, first: int, stretch: int, count: int) -> None:
    for b in range(count):
        target = as_doubles(out) + (first + b * stretch) * size
        for i in range(size):
            target[i] = as_doubles(source)[i * LANES + b]


def solve_windows(frame: int, begin: int, end: int) -> None:
    data, chosen = open_data(frame, result(frame, 0)), settings(frame)
    L, n, parts, stretch, levels = data.L, data.n, chosen[PARTS], chosen[FLAGS], chosen[FLAGS + 1]
    P, k, q = L.columns, L.k, L.columns + L.k
    counts = P * q + 3 * k + 1
    S = State(P * q + k, counts, counts + 2, counts + 2 + 2 * levels)
    size, chunks = S.size + 1, (stretch + CHUNK - 1) // CHUNK
    memory = allocate(LANES * (size * (5 + CHUNK + chunks) + 2 * P))
    prefix = as_vectors(memory)
    window, spare, out = prefix + size, prefix + 2 * size, prefix + 3 * size
    ridge, suffixes = out + (size + P), out + (size + 2 * P)
    checkpoints, ridges = suffixes + CHUNK * size, operand(frame, EXTRA)
    coefs, bases, sums = data.batch.array[0], result(frame, 1).array[0], result(frame, 2).array[0]
    totals, statuses = result(frame, 3).array[0], as_bytes(result(frame, 4).array[0])
    kept = as_bytes(result(frame, 5).array[0])
    for unit in range(begin, end):
        problem, start = unit // parts, unit % parts * LANES * stretch
        series = (
            rows_of(data, problem),
            entry(operand(frame, EXTRA + 1), data.batch, problem),
            stretch,
        )
        numbers = entry(operand(frame, EXTRA + 2), data.batch, problem)
        log_decay, trust = read_one(numbers, 0), read_one(numbers, 1)
        for i in range(P):
            ridge[i] = splat(
                read_one(entry(ridges, data.batch, problem), i) if ridges.size else 0.0
            )
        # The state for place s of a stretch holds the rows after s in the stretch before.
        _clear(prefix, S)
        _clear(window, S)
        for s in range(stretch - 1, -1, -1):
            if s % CHUNK == CHUNK - 1 or s == stretch - 1:
                _copy(checkpoints + s // CHUNK * size, window, L, S, 0.0)
            if s < CHUNK or stretch >= n:
                break
            _add_row(
                window, spare, L, S, series, start - stretch + s, log_decay * (stretch - 1 - s)
            )
        for s in range(min(stretch, n - start)):
            if s % CHUNK == 0 and stretch < n:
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
            if stretch < n:
                _copy(spare, suffixes + s % CHUNK * size, L, S, log_decay * (s + 1))
                _merge(window, spare, L, S, P)
            if ridges.size:
                _clear(spare, S)
                for i in range(P):
                    spare[i * q + i] = sqrt(ridge[i])
                _absorb(window, P, k, spare, P)
            status = _solve(window, out, ridge, L, S, trust)
            first, count = problem * n + start + s, min(LANES, (n - start - s - 1) // stretch + 1)
            _spread(coefs, out, P * k, first, stretch, count)
            _spread(bases, out + P * k, P * P, first, stretch, count)
            _spread(sums, out + P * q, k, first, stretch, count)
            for j in range(levels):
                high, low = window[S.extremes + 2 * j], 0.0 - window[S.extremes + 2 * j + 1]
                window[S.extremes + j] = where(high == low, high, np.inf)
            _spread(totals, window + S.mean, S.extremes + levels - S.mean, first, stretch, count)
            for b in range(count):
                statuses[first + b * stretch] = np.int8(lane(status, b))
                for i in range(P):
                    kept[(first + b * stretch) * P + i] = lane(out[P * q + k + i], b) != 0
    release(memory)


def windows(problem: Problem, log_decay: Array, window: int) -> tuple[Solution, Totals]:
    """Both have time as their last batch axis."""
    n, P, k = problem.n, problem.P, problem.k
    stretch, levels = min(window, n), 0 if problem.intercept else P
    tails = (P, k), (P, P), (k,), (2 * k + 3 + levels,)
    coef, basis, rss, sums, status, kept = launch_on(
        problem,
        solve_windows,
        [*(((n, *tail), np.float64) for tail in tails), ((n,), np.int8), ((n, P), np.bool_)],
        None if problem.ridge is None else problem.penalty(),
        jnp.log(problem.weights()),
        jnp.stack([log_decay, jnp.full_like(log_decay, limits(problem, True).trust)], -1),
        batch=jnp.broadcast_shapes(problem.batch, log_decay.shape),
        flags=[stretch, levels],
        cycles=n * (100 + P * P * (P + k) // 2),
        parts=-(-n // (LANES * stretch)),
    )
    root, scaled_mean, spread, nobs, logs, values = jnp.split(sums, np.cumsum([1, k, k, 1, 1]), -1)
    mean = jnp.where(root == 0, 0, scaled_mean / root)
    totals = Totals(nobs[..., 0], root[..., 0] ** 2, logs[..., 0], mean, spread, 0 * mean, values)
    return Solution(coef, status, basis, kept, rss, totals.nobs), totals
