"""Bring float64 NumPy arrays to the solver whole, beside JAX arrays and with x64 off.

JAX would round them to float32, which makes a timestamp two minutes wide. So they cross as pairs of
32-bit words, the call runs in a float64 region, and its results are rounded instead.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._jax.double_float import is_double_float, join, split
from .._jax.float64 import in_float64, to_float64
from .._jax.records import PyTree
from .arguments import Data
from .kinds import Accepted


class Packed(NamedTuple):
    words: Accepted  # (..., 2): the lower and the upper half of each float64


def _is_packed(node: object) -> bool:
    return isinstance(node, Packed)


def _pack(array: Accepted) -> Accepted:
    if not isinstance(array, np.ndarray) or array.itemsize < 8 or array.dtype.kind not in "fiu":
        return array
    if array.dtype.kind != "f" and (array.astype(np.int32) == array).all():
        return array
    return Packed(np.asarray(array, "<f8", order="C")[..., None].view("<u4"))


def pack(args: tuple) -> tuple:
    """Only what the user passed: a `Fit` or a `Stream` keeps its own precision."""
    return tuple(Data(*map(_pack, a)) if isinstance(a, Data) else _pack(a) for a in args)


def _unpack(node: PyTree) -> PyTree:
    if not _is_packed(node):
        return node
    bitcast = functools.partial(lax.bitcast_convert_type, new_dtype=jnp.float64)
    return lax.platform_dependent(node.words, default=bitcast, tpu=_unpack_on_tpu)


def _unpack_on_tpu(words: Array) -> Array:
    """XLA:TPU has no 64-bit bitcast, and its float64 has the range of float32."""
    lower, upper = words[..., 0], words[..., 1]
    mantissa = 1 + to_float64(upper & 0xFFFFF) * 2.0**-20 + to_float64(lower) * 2.0**-52
    exponent = jnp.clip((upper >> 20 & 0x7FF).astype(jnp.int32) - 1023 + 127, 0, 255)
    scale = to_float64(lax.bitcast_convert_type(exponent << 23, jnp.float32))
    return jnp.where(upper >> 31, -mantissa, mantissa) * scale


def _narrowed(result: PyTree) -> PyTree:
    if is_double_float(result):
        return split(join(result), jnp.float32)
    return result.astype(f"{result.dtype.kind}4") if result.dtype.itemsize == 8 else result


def unpacking(fun: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`fun`, for arguments that may be packed."""

    @functools.wraps(fun)
    def call(*args: PyTree, **static: object) -> PyTree:
        if not any(map(_is_packed, jax.tree.leaves(args, _is_packed))):
            return fun(*args, **static)

        def widened(*args: PyTree) -> PyTree:
            results = fun(*jax.tree.map(_unpack, args, is_leaf=_is_packed), **static)
            return jax.tree.map(_narrowed, results, is_leaf=is_double_float)

        # Under `jit` the words are constants, which XLA would take minutes to fold.
        def guarded(node: PyTree) -> PyTree:
            return lax.optimization_barrier(node) if _is_packed(node) else node

        return in_float64(widened, *jax.tree.map(guarded, args, is_leaf=_is_packed))

    return call
