"""The operator on fake and meta tensors: the shapes and dtypes of its results.

JAX finds them for fixed sizes. It cannot for symbolic ones, as the solver picks its method by size.
But each size of a result is fixed or follows one of the inputs, and trying other sizes tells which.
"""

import builtins
import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import torch

from ..._jax.records import PyTree
from . import memory, programs
from .programs import LocalCall, PublicCall
from .steps import Keep, Type, Types

UNKNOWN_SIZE = 16  # stands for one that depends on data; any but 0 and 1, which broadcast, would do
BUILTINS = max, min, math.pow
Symbols = tuple[str, ...]


@functools.cache
def _jax_dtype(dtype: torch.dtype) -> np.dtype:
    return jnp.dtype(str(dtype).removeprefix("torch."))


def _type_of(tensor: torch.Tensor) -> Type:
    return Type(tuple(tensor.shape), _jax_dtype(tensor.dtype))


def _seen(size: int | torch.SymInt) -> int:
    if isinstance(size, int):
        return size
    from torch.fx.experimental.symbolic_shapes import optimization_hint  # brings SymPy, slowly

    return optimization_hint(size, UNKNOWN_SIZE)


def _example(inputs: Sequence[Type], grown: Symbols = ()) -> tuple[Type, ...]:
    """With fixed sizes: those that the tracer saw, plus 1 for the symbols that have `grown`."""

    def fixed(size: int | torch.SymInt) -> int:
        return _seen(size) + (str(size) in grown)

    return tuple(Type(tuple(map(fixed, t.shape)), t.dtype) for t in inputs)


@contextlib.contextmanager
def _original_builtins() -> Iterator[None]:
    """`torch.export` replaces these as it traces, and Numba can then neither load nor compile."""
    replacements = builtins.max, builtins.min, math.pow
    builtins.max, builtins.min, math.pow = BUILTINS
    try:
        yield
    finally:
        builtins.max, builtins.min, math.pow = replacements


@functools.lru_cache(4096)
def _result_of(call: PublicCall | LocalCall, inputs: tuple[Type, ...]) -> PyTree:
    """The call's result, with a `jax.ShapeDtypeStruct` for each array."""
    with _original_builtins(), jax.core.eval_context(), jax.enable_x64(True):
        return jax.eval_shape(lambda *a: call(*a), *(jax.ShapeDtypeStruct(*t) for t in inputs))


def example_result(call: LocalCall, inputs: Sequence[torch.Tensor]) -> PyTree:
    return _result_of(call, _example(list(map(_type_of, inputs))))


def _growths(
    call: PublicCall | LocalCall, inputs: Sequence[Type], symbols: Symbols
) -> Iterator[tuple[Symbols, list]]:
    """The smallest sets of symbols that may grow together, as the rows of X, y and w do.

    Each comes with the call's results then. Shapes that do not match raise early, and cost little.
    """
    free = set(symbols)
    for count in range(1, len(symbols) + 1):
        for group in itertools.combinations(sorted(free), count):
            if not free.issuperset(group):
                continue
            try:
                results = _result_of(call, _example(inputs, group))
            except (TypeError, ValueError):
                continue
            free.difference_update(group)
            yield group, jax.tree.leaves(results)


def _call_types(call: PublicCall | LocalCall, inputs: Sequence[Type]) -> list[Type]:
    results = jax.tree.leaves(_result_of(call, _example(inputs)))
    shapes = [list(result.shape) for result in results]
    # How far each symbol is from its size in the example
    offsets = {
        str(size): size - _seen(size)
        for t in inputs
        for size in t.shape
        if isinstance(size, torch.SymInt)
    }
    for group, grown in _growths(call, inputs, tuple(offsets)):
        offset, *others = (offsets.pop(symbol) for symbol in group)
        for other in others:
            torch._check(other == offset)
        for shape, before, after in zip(shapes, results, grown, strict=True):
            for axis in np.flatnonzero(np.subtract(after.shape, before.shape)):
                shape[axis] += (after.shape[axis] - before.shape[axis]) * offset
    for offset in offsets.values():  # these must match a fixed size
        torch._check(offset == 0)
    return [Type(tuple(shape), r.dtype) for shape, r in zip(shapes, results, strict=True)]


def run(text: str, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    program = programs.parse(text)
    types: Types = functools.partial(_call_types, program.call)
    for step in program.steps:
        types = functools.partial(step.types, types)
    results = types(list(map(_type_of, inputs)))
    devices = [memory.device_of(inputs)] * len(results)
    if program.ends_with(Keep):
        devices[-1] = torch.device("cpu")  # where a ticket can be read without waiting
    return [
        torch.empty(t.shape, dtype=getattr(torch, t.dtype.name), device=device)
        for t, device in zip(results, devices, strict=True)
    ]
