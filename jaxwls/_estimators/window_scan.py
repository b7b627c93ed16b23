"""For each block of time, the sufficient statistics of the run of whole blocks before it."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._jax.tiles import map_batch
from . import sufficient
from .sufficient import SufficientStatistics

LONGEST_SCAN = 64  # steps; beyond that, two levels of √length steps are worth their compile time


class Span(NamedTuple):
    """Some rows and the time that they cover. Spans are stacked on their first axis."""

    rows: SufficientStatistics
    log_decay: Array  # by which its length scales the weights of what came before it


Join: TypeAlias = Callable[[Span, Span], Span]


def runs(blocks: Span, run: int | None, allowed: float) -> Span:
    """Of the `run` blocks before each, or of all: a suffix of one stretch, a prefix of the next."""
    count, join = len(blocks.log_decay), functools.partial(_join, allowed=allowed)
    if run is None:
        return _padded(_running(blocks, join), 1, count)
    stretches = -(-count // run)
    earlier, later = (_columns(_padded(blocks, gap, stretches * run), run) for gap in (run, 0))
    suffixes = _reversed(_running(_reversed(earlier), lambda newer, older: join(older, newer)))
    prefixes = _padded(_running(later, join), 1, run)
    return _padded(_flat(join(suffixes, prefixes)), 0, count)


def _join(older: Span, newer: Span, allowed: float) -> Span:
    def join(older: Span, newer: Span) -> Span:
        merged = sufficient.merge(sufficient.forget(older.rows, newer.log_decay), newer.rows)
        return Span(merged, older.log_decay + newer.log_decay)

    elements = 4 * older.rows.factor.R.size  # two factors of each of two spans
    batch = older.log_decay.shape
    return map_batch(join, older, newer, batch=batch, elements=elements, allowed=allowed)


def _running(spans: Span, join: Join) -> Span:
    """Each span joined to all before it."""
    length = len(spans.log_decay)
    if length <= LONGEST_SCAN:
        return _scan(spans, join)
    height = math.isqrt(length)
    columns = -(-length // height)
    inner = _scan(_columns(_padded(spans, 0, columns * height), height), join)
    before = _padded(_scan(jax.tree.map(lambda a: a[-1], inner), join), 1, columns)
    before = jax.tree.map(lambda a, b: jnp.broadcast_to(a, b.shape), before, inner)
    return _padded(_flat(join(before, inner)), 0, length)


def _scan(spans: Span, join: Join) -> Span:
    def step(so_far: Span, span: Span) -> tuple[Span, Span]:
        joined = join(so_far, span)
        return joined, joined

    return lax.scan(step, jax.tree.map(lambda a: jnp.zeros_like(a[0]), spans), spans)[1]


def _reversed(spans: Span) -> Span:
    return jax.tree.map(lambda a: a[::-1], spans)


def _padded(spans: Span, before: int, length: int) -> Span:
    """`before` empty spans and then these, cut or filled with empty ones to `length`."""

    def padded(array: Array) -> Array:
        return jnp.pad(array, [(before, length)] + [(0, 0)] * (array.ndim - 1))[:length]

    return jax.tree.map(padded, spans)


def _columns(spans: Span, height: int) -> Span:
    """Consecutive runs of `height` spans side by side: (height, runs, ...)."""

    def columns(array: Array) -> Array:
        return array.reshape(len(array) // height, height, *array.shape[1:]).swapaxes(0, 1)

    return jax.tree.map(columns, spans)


def _flat(spans: Span) -> Span:
    def flat(array: Array) -> Array:
        return array.swapaxes(0, 1).reshape(array.shape[0] * array.shape[1], *array.shape[2:])

    return jax.tree.map(flat, spans)
