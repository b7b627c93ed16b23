"""The kind of array that goes in decides the kind that comes out.

Each public function `accept`s its arguments, then runs one `entry_point`: a jitted function of JAX
arrays, which also serves NumPy arrays and PyTorch tensors.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._pairs import ready_for_float32
from . import frames, meshes


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _accept(name: str, value: Any) -> Any:
    if value is None or isinstance(value, jax.Array) or type(value) is float:
        return value
    if is_tensor(value):
        if value.is_complex():
            raise TypeError(f"{name} is complex ({value.dtype}); jaxwls fits real data only")
        return value
    if frames.is_frame(value):
        return frames.to_numpy(name, value)
    if isinstance(value, np.ma.MaskedArray):
        value = np.ma.filled(value.astype(np.promote_types(value.dtype, np.float32)), np.nan)
    try:
        array = np.asarray(value)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not rectangular; pad its rows with w = 0: {error}") from None
    if array.dtype.kind in "OSUTMm":
        held = type(value).__name__ if array.ndim == 0 else f"dtype {array.dtype}"
        raise TypeError(f"{name} must be a dense array of numbers, but got {held}")
    if not array.dtype.isnative or (array.dtype.kind == "f" and array.itemsize > 8):
        return array.astype(f"{array.dtype.kind}{min(array.itemsize, 8)}")
    # JAX caches its conversion of an array object, whatever x64 was at the time.
    return array.view()


def accept(**arguments: Any) -> list:
    """Each argument as a JAX array, NumPy array, tensor, float or None."""
    frames.check_indexes(arguments)
    return [_accept(name, value) for name, value in arguments.items()]


def is_known(array: Any) -> bool:
    """Whether the values are at hand: under `grad` they are, under `jit` and `vmap` not."""
    return not isinstance(array, jax.core.Tracer) or array.to_concrete_value() is not None


def to_host(array: Any) -> np.ndarray:
    if is_tensor(array):
        return (array.double() if array.is_floating_point() else array).numpy(force=True)
    return np.asarray(array.to_concrete_value() if isinstance(array, jax.core.Tracer) else array)


def is_true(flag: Any) -> bool:
    return is_known(flag) and bool(to_host(flag))


def _without_wrapping(leaf: Any) -> Any:
    """With x64 off, JAX would cut large integers to their low 32 bits."""
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "iu" and leaf.itemsize == 8:
        return leaf if (leaf.astype(np.int32) == leaf).all() else leaf.astype(np.float32)
    return leaf


def entry_point(fun: Callable[..., Any]) -> Callable[..., Any]:
    """`fun` takes pytrees of arrays by position, and hashable options by keyword only."""
    options = inspect.getfullargspec(fun).kwonlyargs
    lenient = jax.numpy_dtype_promotion("standard")(jax.numpy_rank_promotion("allow")(fun))
    jitted = jax.jit(meshes.automatic(lenient), static_argnames=options)

    @functools.wraps(fun)
    def call(*args: Any, **static: Any) -> Any:
        leaves = jax.tree.leaves(args)
        others = [a for a in leaves if not isinstance(a, jax.Array | float)]
        has_jax = any(isinstance(a, jax.Array) for a in leaves)
        if any(map(is_tensor, others)):
            if has_jax:
                raise TypeError("got both JAX arrays and PyTorch tensors; convert to one kind")
            from . import tensors

            return tensors.call(jitted, args, static)
        if has_jax:
            if others and not jax.enable_x64.value:
                args = jax.tree.map(_without_wrapping, ready_for_float32(args))
            return jitted(*args, **static)
        with jax.core.eval_context(), jax.enable_x64(True):
            views = jax.tree.map(lambda a: a.view() if isinstance(a, np.ndarray) else a, args)
            return jax.tree.map(np.asarray, jitted(*views, **static))

    return call


def owned(result: Any) -> Any:
    """NumPy results view JAX's memory, and are read-only. These are the caller's to edit."""
    return jax.tree.map(lambda a: a.copy() if isinstance(a, np.ndarray) else a, result)
