"""How a kernel finds and reads the rows of its problems."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..protocol import Output, Sharing, Sizes

ABSENT = tl.constexpr(Sharing.ABSENT.value)
OWN = tl.constexpr(Sharing.OWN.value)
INDEXED = tl.constexpr(Sharing.INDEXED.value)
SOLUTION = tl.constexpr(Output.SOLUTION.value)
MOMENTS = tl.constexpr(Output.MOMENTS.value)
SIZES = tl.constexpr(len(Sizes._fields))


class Rows(NamedTuple):
    """Pointers to the first of `count` rows, for one problem or for a vector of problems."""

    X: tl.tensor
    y: tl.tensor
    w: tl.tensor
    ridge: tl.tensor
    count: tl.tensor


class Results(NamedTuple):
    """Pointers to a `Solution`. Moments use the same memory, in the fields of their shape."""

    coef: tl.tensor
    verdict: tl.tensor
    inverse_factor: tl.tensor
    rank_mask: tl.tensor
    rss: tl.tensor
    nobs: tl.tensor
    cancellation: tl.tensor


@triton.jit
def load_each(pointer: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    values = ()
    for i in tl.static_range(COUNT):
        values = values + (tl.load(pointer + i),)
    return values


@triton.jit
def read_sizes(pointer: tl.tensor) -> tl.tuple:
    return Sizes(*load_each(pointer, SIZES))


@triton.jit
def position(table: tl.tensor, problem: tl.tensor, SHARING: tl.constexpr) -> tl.tensor:
    """Which of an operand's own problems serves `problem`."""
    own = problem
    if SHARING == INDEXED:
        own = tl.load(table + problem).to(tl.int64)
    elif SHARING != OWN:
        own = problem * 0
    return own


@triton.jit
def load(pointer: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Float32 or float64 values, with zeros where they are not `inside`."""
    values = tl.load(pointer, inside, 0.0)
    if values.dtype.primitive_bitwidth < 32:
        # Triton sizes a dot's operands by the narrowest load behind them, and then cannot compile
        # float64. It does not look past a sum, unless that has only one term.
        values = tl.sum(tl.join(values.to(tl.float32), tl.zeros(values.shape, tl.float32)), -1)
    return values


@triton.jit
def load_weights(pointer: tl.tensor, inside: tl.tensor, SHARING: tl.constexpr) -> tl.tensor:
    return inside.to(tl.float32) if SHARING == ABSENT else load(pointer, inside)


@triton.jit
def checked_weights(w: tl.tensor) -> tl.tensor:
    """A negative weight becomes NaN, which marks its problem like any other bad value."""
    return tl.where(w < 0, float("nan"), w).to(tl.float64)


@triton.jit
def masked(values: tl.tensor, w: tl.tensor) -> tl.tensor:
    """Float64, with zeros on padding. Masking after the load lets it start before w arrives."""
    return tl.where(w != 0, values, 0.0).to(tl.float64)
