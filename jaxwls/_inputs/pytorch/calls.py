"""From a Python call to the operator, and back. `torch.compile` traces the public calls."""

from collections.abc import Callable, Sequence
from operator import index
from typing import Any

import jax
import numpy as np
import torch
from torch.utils._pytree import register_pytree_node

from ..._jax import backends
from ..._jax.records import PyTree
from . import decorators, fake, operator, programs
from .programs import LocalCall

# What `torch.export` makes of a dynamic size, or of `item()`
SYMBOLS: tuple[Any, ...] = torch.SymInt, torch.SymFloat

# By call and dtypes. The operator returns a flat list, and sizes never change a result's structure.
_result_trees: dict[tuple, jax.tree_util.PyTreeDef] = {}


def _require_one_device(values: Sequence[object]) -> None:
    devices = {a.device for a in values if isinstance(a, torch.Tensor)}
    if len(devices) > 1:
        raise ValueError(f"tensors must be on one device, but got {sorted(map(str, devices))}")


def _to_tensor(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    if torch.compiler.is_dynamo_compiling():
        if type(value) is float:
            # As a factor it stays a variable of the graph, so a new value does not recompile that.
            return torch.ones((), dtype=torch.float64, device="cpu") * value
        return torch.from_numpy(np.asarray(value))
    if type(value) is float or isinstance(value, SYMBOLS):
        return torch.scalar_tensor(value, dtype=torch.float64, device="cpu")
    array = np.asarray(value)
    # PyTorch takes no read-only memory, no negative strides and none of NumPy's extension floats.
    dtype = np.float32 if array.dtype.kind == "V" else array.dtype.newbyteorder("=")
    return torch.from_numpy(np.array(array, dtype, order="C"))


def _is_option(value: object) -> bool:
    return value is None or isinstance(value, (bool, int, str, np.bool_, np.integer))


def _literal(option: Any) -> object:
    if type(option) is int:
        return index(option)  # `torch.compile` may hold it as a symbol
    return option.item() if isinstance(option, (np.bool_, np.integer)) else option


def _is_array(value: object) -> bool:
    if isinstance(value, (list, tuple)):
        return all(isinstance(item, (int, float)) for item in value)
    is_number = isinstance(value, (float, np.floating, *SYMBOLS))
    return is_number or isinstance(value, torch.Tensor) or type(value) is np.ndarray


def can_store(positional: tuple[str, ...], args: tuple, kwargs: dict[str, object]) -> bool:
    """Whether a well-formed call has a tensor, and otherwise only plain arrays and literals."""
    values = [*args, *kwargs.values()]
    return (
        len(args) <= len(positional)
        and not any(name in kwargs for name in positional[: len(args)])
        and any(isinstance(value, torch.Tensor) for value in values)
        and all(_is_option(value) or _is_array(value) for value in values)
    )


def call_public(
    name: str, arguments: dict[str, Any], defaults: dict[str, float]
) -> list[torch.Tensor]:
    """`defaults` are those that are floats."""
    _require_one_device(list(arguments.values()))
    options, arrays = {}, {}
    for argument, value in arguments.items():
        if argument in defaults and type(value) in (int, float):
            if value != defaults[argument]:  # a zero ridge is left out, which saves its work
                arrays[argument] = _to_tensor(value * 1.0)
        elif _is_option(value):
            options[argument] = _literal(value)
        else:
            arrays[argument] = _to_tensor(value)
    return operator.call(programs.public_text(name, list(arrays), options), list(arrays.values()))


def call_entry(entry: Callable[..., PyTree], args: tuple, static: dict[str, object]) -> PyTree:
    leaves, tree = jax.tree.flatten(args)
    _require_one_device(leaves)
    floats = tuple(i for i, a in enumerate(leaves) if type(a) is float)
    call = LocalCall(entry, tree, tuple(static.items()), floats, backends.portable_only.value)
    inputs = list(map(_to_tensor, leaves))
    text = programs.local_text(call)
    results = operator.apply(text, inputs)
    key = text, *[t.dtype for t in inputs]
    if key not in _result_trees:
        _result_trees[key] = jax.tree.structure(fake.example_result(call, inputs))
    return _result_trees[key].unflatten(results)


for _class in decorators.containers:
    register_pytree_node(_class, jax.tree.flatten, lambda leaves, tree: tree.unflatten(leaves))
