"""Run a jitted function of JAX arrays on NumPy arrays and PyTorch tensors too."""

import functools
import inspect
from collections.abc import Callable

import jax
import numpy as np

from .._jax.double_float import ready_for_float32
from .._jax.records import PyTree
from . import forking, host_data, meshes
from .kinds import is_tensor, to_host
from .pytorch import loading


def entry_point(fun: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`fun` takes pytrees of arrays by position, and hashable options by keyword only.

    The kind of array that goes in decides the kind that comes out.
    """
    options = inspect.getfullargspec(fun).kwonlyargs
    lenient = jax.numpy_dtype_promotion("standard")(jax.numpy_rank_promotion("allow")(fun))
    jitted = jax.jit(meshes.automatic(host_data.unpacking(lenient)), static_argnames=options)

    @functools.wraps(fun)
    def call(*args: PyTree, **static: object) -> PyTree:
        forking.require_threads()
        leaves = jax.tree.leaves(args)
        others = [a for a in leaves if not isinstance(a, jax.Array | float)]
        has_jax = any(isinstance(a, jax.Array) for a in leaves)
        if any(map(is_tensor, others)):
            if has_jax:
                raise TypeError("got both JAX arrays and PyTorch tensors; convert to one kind")
            return loading.calls.call_entry(jitted, args, static)
        if has_jax:
            if others and not jax.enable_x64.value:
                args = host_data.pack(ready_for_float32(args))
            return jitted(*args, **static)
        with jax.core.eval_context(), jax.enable_x64(True):
            views = jax.tree.map(lambda a: a.view() if isinstance(a, np.ndarray) else a, args)
            return jax.tree.map(to_host, jitted(*views, **static))

    return call
