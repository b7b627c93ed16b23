"""Compile Numba functions once, keep them on disk, and let them call each other by name.

Numba optimises a callee again inside each of its callers. A `routine` is compiled once instead,
and every kernel shares its machine code.
"""

import contextlib
import functools
import gc
import hashlib
import pickle
import typing
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import llvmlite.binding
import numba
from numba import types
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc

from .simd import INT, Pointer, Vectors, call, doubles, instruction, vectors

_routines: dict[str, Callable[..., int]] = {}


def is_record(hint: object) -> bool:
    return hasattr(hint, "_fields")


def numba_type(hint: Any) -> types.Type:
    if is_record(hint):
        fields = [numba_type(h) for h in hint.__annotations__.values()]
        return types.BaseTuple.from_types(fields, hint)
    if typing.get_origin(hint) is tuple:
        return types.BaseTuple.from_types([numba_type(h) for h in typing.get_args(hint)])
    scalars: dict[Any, types.Type] = {
        int: types.int64,
        float: types.float64,
        bool: types.boolean,
        None: types.void,
    }
    return (scalars | {Pointer: doubles, Vectors: vectors})[hint]


@functools.cache
def _version() -> str:
    """A digest of all that a kernel can compile in: its own layer, and those that it may import."""
    package = Path(__file__).parents[2]
    layers = "_kernels", "_core", "_jax"
    sources = sorted(path for layer in layers for path in (package / layer).rglob("*.py"))
    return hashlib.sha256(b"".join(f.read_bytes() for f in sources)).hexdigest()[:12]


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """A sixth of a compile would go to searching JAX's many objects for garbage."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@functools.cache
def compiled(function: Callable) -> CFunc:
    """`function` as a C function with the types of its annotations."""
    *args, result = (numba_type(h) for h in function.__annotations__.values())
    # Numba's disk cache watches a function's own file only, but also goes by its name.
    function.__qualname__ = f"{function.__name__}_{_version()}"
    cfunc: Any = numba.cfunc
    build = functools.partial(cfunc, result(*args), _nrt=False, error_model="numpy")
    with _collector_paused():
        try:
            return _through_disk_cache(function, build(cache=True))
        except (RuntimeError, OSError):  # no folder is writable, or the disk is full
            return build()(function)


def _through_disk_cache(function: Callable, build: Callable[[Callable], CFunc]) -> CFunc:
    try:
        return build(function)
    except (EOFError, pickle.UnpicklingError):  # a file was cut short
        FunctionCache(function).flush()
        return build(function)


def routine(function: Callable[..., int]) -> Callable[..., int]:
    """Declare a function that Numba code calls with exactly its annotated types."""
    symbol = f"jaxwls_{function.__name__}"
    _routines[symbol] = function
    return instruction(types.int64)(lambda b, *args: call(b, symbol, INT, *args))


def link_routines() -> None:
    """Must precede the loading of a caller. Callees are declared, so linked, before callers."""
    for symbol, function in _routines.items():
        llvmlite.binding.add_symbol(symbol, compiled(function).address)
