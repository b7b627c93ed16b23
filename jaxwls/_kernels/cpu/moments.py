"""Moments alone, for problems so few or so large that their rows are split over the threads."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._problem import Moments, Problem
from .operands import EXTRA, FLAGS, cycles_per_row, open_data, operands, part_of, rows_of
from .simd import allocate, as_doubles, release
from .tiles import (
    PLAIN,
    RESIDUALS,
    WHITENED,
    accumulate,
    carve,
    layout,
    scratch_size,
    set_transform,
)
from .xla import PARTS, entry, launch, operand, result, settings, split_count


def add_moments(frame: int, begin: int, end: int) -> None:
    data, chosen = open_data(frame), settings(frame)
    mode, chunk, chunks = chosen[FLAGS], chosen[FLAGS + 1], chosen[FLAGS + 2]
    parts, P, k = chosen[PARTS], data.L.columns, data.L.k
    L = layout(data.L.ones, data.L.p, chunk)
    memory = allocate(scratch_size(L))
    S = carve(memory, L)
    for unit in range(begin, end):
        problem, part, band = unit // parts, unit % parts, 0
        target = min(part % chunks * chunk, k - chunk)  # the last chunk overlaps its neighbour
        rows = part_of(rows_of(data, problem), part // chunks, parts // chunks, target)
        if mode != PLAIN:
            basis = as_doubles(entry(operand(frame, EXTRA), data.batch, problem)[0])
            coef = as_doubles(entry(operand(frame, EXTRA + 1), data.batch, problem)[0])
            band = set_transform(L, S, basis, coef + target, (np.int64(mode == WHITENED), k, 1))
        as_doubles(result(frame, 2).array[0])[unit] = accumulate(rows, L, S, mode, band)
        out = as_doubles(data.batch.array[0]) + unit * (P + chunk) * P
        for i in range(P + chunk):
            for j in range(P):
                known = j <= i and (i >= P or mode != RESIDUALS)
                out[i * P + j] = S.moments[i * L.width + j] if known else 0.0
        for j in range(chunk):
            as_doubles(result(frame, 1).array[0])[unit * chunk + j] = S.squares[j]
    release(memory)


def moments(
    problem: Problem,
    sorted_rows: tuple[Array, Array] | None,
    coef: Array | None,
    basis: Array | None,
) -> Moments:
    P, k, batch = problem.P, problem.k, problem.batch
    chunks = -(-k // max(256, 8 * P))
    chunk = -(-k // chunks)
    cycles = problem.n // problem.num_groups * cycles_per_row(P, k)
    splits = min(split_count(math.prod(batch) * chunks, cycles // chunks), max(1, problem.n // P))
    mode = PLAIN if coef is None else RESIDUALS if basis is None else WHITENED
    lower, squares, nobs = launch(
        add_moments,
        batch,
        [*operands(problem, sorted_rows), basis, coef],
        [((splits, chunks, *tail), np.float64) for tail in ((P + chunk, P), (chunk,), ())],
        cycles=cycles,
        parts=splits * chunks,
        options=[problem.ones, mode, chunk, chunks],
    )

    def targets(parts: Array) -> Array:
        """Join the chunks of (..., splits, chunks, chunk, any)."""
        whole = parts.sum(-4)
        leading = whole[..., :-1, :, :].reshape(*batch, (chunks - 1) * chunk, whole.shape[-1])
        return jnp.concatenate([leading[..., : k - chunk, :], whole[..., -1, :, :]], -2)

    gram = lower[..., 0, :P, :].sum(-3)
    return Moments(
        gram + jnp.tril(gram, -1).mT,
        targets(lower[..., P:, :]).mT,
        targets(squares[..., None])[..., 0],
        nobs[..., 0].sum(-1),
    )
