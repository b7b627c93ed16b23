"""Tell the kinds of array apart, and turn what users hold into one of them."""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.records import Tree
from . import alignment, frames
from .pytorch import loading
from .pytorch.loading import is_tensor

# What `accept` gives: a JAX array or tracer, a NumPy array, a tensor, a float or None. Inside an
# entry point it is a JAX array. No one static type follows a value through both.
Accepted: TypeAlias = Any


def _holds_more_than_values(value: object) -> bool:
    """Whether this is a list with masked arrays or frames, whose masks NumPy would drop."""
    if not isinstance(value, list | tuple):
        return False
    kinds = set(map(type, value))
    if any(issubclass(kind, np.ma.MaskedArray) for kind in kinds) or frames.is_stack(value):
        return True
    return not kinds.isdisjoint((list, tuple)) and any(map(_holds_more_than_values, value))


def _accept(name: str, value: Any) -> Accepted:
    if value is None or isinstance(value, jax.Array) or type(value) is float:
        return value
    if is_tensor(value):
        if value.is_complex():
            raise TypeError(f"{name} is complex ({value.dtype}); jaxwls fits real data only")
        if value.is_sparse or value.is_sparse_csr:
            raise TypeError(f"{name} is a sparse tensor; pass {name}.to_dense()")
        return value
    if isinstance(value, list | tuple) and any(getattr(a, "requires_grad", False) for a in value):
        raise TypeError(f"{name} is a list of tensors with gradients; join them with torch.stack")
    if (frame := frames.read(value)) is not None:
        return frames.to_numpy(name, frame)
    if _holds_more_than_values(value):
        value = [_accept(name, item) for item in value]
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


def accept(**arguments: object) -> list[Accepted]:
    alignment.check_rows(arguments)
    return [_accept(name, value) for name, value in arguments.items()]


def is_known(array: Accepted) -> bool:
    """Whether the values are at hand: under `grad` they are, under `jit` and `vmap` not."""
    if is_tensor(array):
        return loading.tracing.is_known(array)
    return not isinstance(array, jax.core.Tracer) or array.to_concrete_value() is not None


def to_host(array: Accepted) -> np.ndarray:
    if is_tensor(array):
        return loading.tracing.to_host(array)
    if isinstance(array, jax.core.Tracer):
        array = array.to_concrete_value()
    if isinstance(array, jax.Array):
        array.block_until_ready()  # raises if the call failed, where NumPy would wait for good
    return np.asarray(array)


def is_true(flag: Accepted) -> bool:
    return is_known(flag) and bool(flag if is_tensor(flag) else to_host(flag))


def owned(result: Tree) -> Tree:
    """NumPy results view JAX's memory, and are read-only. These are the caller's to edit."""
    return jax.tree.map(lambda a: a.copy() if isinstance(a, np.ndarray) else a, result)
