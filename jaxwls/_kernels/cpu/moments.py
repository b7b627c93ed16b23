"""Moments alone, for problems so few or so large that their rows are split over the threads."""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._problem import Moments, Problem
from .operands import EXTRA, FLAGS, cycles_per_row, launch_on, open_data, part_of, rows_of
from .simd import allocate, as_doubles, release
from .sums import PLAIN, RESIDUALS, SCORES, WHITENED, accumulate, set_transform
from .tiles import carve, layout, scratch_size
from .xla import PARTS, entry, operand, result, settings, split_count


def add_moments(frame: int, begin: int, end: int) -> None:
    data, chosen = open_data(frame, result(frame, 0)), settings(frame)
    mode, chunk, chunks = chosen[FLAGS], chosen[FLAGS + 1], chosen[FLAGS + 2]
    parts, P, k = chosen[PARTS], data.L.columns, data.L.k
    L = layout(data.L.ones, data.L.p, chunk)
    memory = allocate(scratch_size(L))
    S = carve(memory, L)
    bases, coefs = operand(frame, EXTRA), operand(frame, EXTRA + 1)
    grams, crosses = as_doubles(data.batch.array[0]), as_doubles(result(frame, 1).array[0])
    squares, nobs = as_doubles(result(frame, 2).array[0]), as_doubles(result(frame, 3).array[0])
    for unit in range(begin, end):
        problem, part, band = unit // parts, unit % parts, 0
        split, first = problem * (parts // chunks) + part // chunks, part % chunks * chunk
        target = min(first, k - chunk)  # the last chunk overlaps its neighbour
        rows = part_of(rows_of(data, problem), part // chunks, parts // chunks, target, True)
        if mode != PLAIN:
            basis = as_doubles(entry(bases, data.batch, problem)[0])
            coef = as_doubles(entry(coefs, data.batch, problem)[0])
            band = set_transform(L, S, basis, coef + target, (np.int64(mode >= WHITENED), k, 1))
        present = accumulate(rows, L, S, mode, band)
        if first == 0:
            nobs[split], gram = present, grams + split * P * P
            for i in range(P):
                for j in range(i + 1):
                    value = 0.0 if mode == RESIDUALS else S.moments[i * L.width + j]
                    gram[i * P + j] = gram[j * P + i] = value
        for j in range(first - target, chunk if mode < SCORES else 0):
            squares[split * k + target + j] = S.squares[j]
            for i in range(P):
                crosses[(split * P + i) * k + target + j] = S.moments[(P + j) * L.width + i]
    release(memory)


def _sums(problem: Problem, sorted_rows: Any, mode: int, *states: Array | None) -> Moments:
    P, k, batch = problem.P, problem.k, problem.batch
    chunks = -(-k // max(256, 8 * P))
    chunk = -(-k // chunks)
    cycles = problem.n // problem.num_groups * cycles_per_row(P, k)
    splits = min(
        split_count(math.prod(batch) * chunks, cycles // chunks), max(1, problem.n // (4 * P)), 32
    )
    parts = launch_on(
        problem,
        add_moments,
        [((splits, *tail), np.float64) for tail in ((P, P), (P, k), (k,), ())],
        *states,
        sorted_rows=sorted_rows,
        flags=[mode, chunk, chunks],
        cycles=cycles,
        parts=splits * chunks,
    )
    # XLA adds whole arrays much faster than it sums over an axis that is not the last.
    return Moments(*(functools.reduce(jnp.add, jnp.unstack(a, axis=len(batch))) for a in parts))


def moments(problem: Problem, sorted_rows: Any, coef: Array | None, basis: Array | None) -> Moments:
    mode = PLAIN if coef is None else RESIDUALS if basis is None else WHITENED
    return _sums(problem, sorted_rows, mode, basis, coef)


def score_moments(
    problem: Problem, sorted_rows: Any, basis: Array, coef: Array, power: int
) -> Array:
    return _sums(problem, sorted_rows, SCORES + power, basis, coef).gram
