"""Run a JAX function on PyTorch tensors: shared memory both ways, and autograd of any order."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch

from .._jax import backends
from .._jax.records import PyTree
from . import forking
from .kinds import Accepted

GPU_ALIGNMENT = 16  # bytes; XLA refuses an argument that starts elsewhere, such as y[1:]
ADVICE = {
    "cpu": 'If you set JAX_PLATFORMS, include "cpu" in it.',
    "cuda": "Install JAX's CUDA build, which the `cuda` extra of jaxwls does.",
    "rocm": "Install JAX's ROCm build, as JAX's installation guide describes, or use CPU tensors.",
}


@dataclasses.dataclass(frozen=True)
class Call:
    """A jitted function as a hashable function of flat arguments."""

    fun: Callable[..., PyTree]
    tree: jax.tree_util.PyTreeDef
    static: tuple
    portable: bool

    def __call__(self, *leaves: jax.Array) -> PyTree:
        with backends.portable_only(self.portable):
            return self.fun(*self.tree.unflatten(leaves), **dict(self.static))


def _vjp(
    fun: Callable[..., PyTree], inputs: Sequence[jax.Array], perturbed: tuple, live: tuple
) -> tuple:
    def some(*values: jax.Array) -> tuple[list, PyTree]:
        given = dict(zip(perturbed, values, strict=True))
        result = fun(*(given.get(i, a) for i, a in enumerate(inputs)))
        return [jax.tree.leaves(result)[j] for j in live], result

    return jax.vjp(some, *(inputs[i] for i in perturbed), has_aux=True)[1:]


@dataclasses.dataclass(frozen=True)
class Gradient:
    """The gradients of `fun` in its `perturbed` inputs, from its inputs and `live` cotangents."""

    fun: Callable[..., PyTree]
    perturbed: tuple[int, ...]
    live: tuple[int, ...]

    def __call__(self, *args: Accepted) -> PyTree:
        count = len(args) - len(self.live)
        return _vjp(self.fun, args[:count], self.perturbed, self.live)[0](list(args[count:]))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _forward(fun: Callable[..., PyTree], perturbed: tuple, *inputs: Accepted) -> tuple:
    """The result and, if it has one float array, what its backward pass needs besides the inputs.

    With more arrays, it is cheaper to wait and see which of them have a gradient.
    """
    if not perturbed:
        return fun(*inputs), None
    results = jax.tree.leaves(jax.eval_shape(fun, *inputs))
    real = tuple(j for j, r in enumerate(results) if jnp.issubdtype(r.dtype, jnp.floating))
    # The result must be the one that the backward pass will differentiate.
    vjp, result = _vjp(fun, inputs, perturbed, real)
    if len(real) != 1:
        return result, None
    places = {id(a): Input(i) for i, a in enumerate(inputs)}
    return result, jax.tree.map(lambda a: places.get(id(a), a), vjp)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Input:
    """Stands for an input among saved values, where returning the input would copy it."""

    place: int


@jax.jit
def _backward(vjp: PyTree, cotangent: jax.Array, *inputs: Accepted) -> tuple:
    def restore(a: PyTree) -> jax.Array:
        return inputs[a.place] if isinstance(a, Input) else a

    return jax.tree.map(restore, vjp, is_leaf=lambda a: isinstance(a, Input))([cotangent])


@functools.cache
def _start_jax(device_type: str) -> None:
    """JAX would reserve 75% of the GPU's memory on starting, unless the user has said otherwise."""
    platform = "rocm" if device_type == "cuda" and torch.version.hip else device_type
    chosen = any(name.startswith(("XLA_PYTHON_CLIENT_", "XLA_CLIENT_")) for name in os.environ)
    if not chosen:
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    try:
        jax.devices(platform)
    except RuntimeError as error:
        raise RuntimeError(f"JAX cannot use these tensors' device. {ADVICE[platform]}") from error
    finally:
        if not chosen:
            del os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"]


class OnHost:
    """A CPU tensor. If it is pinned, PyTorch would report it as CUDA's, and JAX would follow."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.__dlpack__ = tensor.__dlpack__

    def __dlpack_device__(self) -> tuple[int, int]:
        return torch.utils.dlpack.DLDeviceType.kDLCPU, 0


def _share(value: Accepted) -> Accepted:
    if not isinstance(value, torch.Tensor):
        return value
    tensor = value.detach().resolve_neg().contiguous()
    if tensor.device.type == "cpu":
        return jax.dlpack.from_dlpack(OnHost(tensor))
    with torch.cuda.device(tensor.device):  # PyTorch exports from the current device only
        is_aligned = tensor.data_ptr() % GPU_ALIGNMENT == 0
        return jax.dlpack.from_dlpack(tensor if is_aligned else tensor.clone())


def _run(fun: Callable[..., PyTree], *args: Accepted) -> PyTree:
    """JAX must be done reading before the caller may edit a tensor in place.

    On a GPU, `torch.from_dlpack` sees to that: it makes PyTorch's stream wait for the result.
    """
    forking.require_threads()  # a backward pass comes here directly
    with jax.core.eval_context(), jax.enable_x64(True):
        result = fun(*map(_share, args))
    on_gpu = any(isinstance(a, torch.Tensor) and a.is_cuda for a in args)
    return result if on_gpu else jax.block_until_ready(result)


class Bridge(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, fun: Callable[..., PyTree], perturbed: tuple, trees: list, *inputs: Accepted
    ) -> tuple:
        result, ctx.vjp = _run(functools.partial(_forward, fun, perturbed), *inputs)
        leaves, tree = jax.tree.flatten(result)
        trees.append(tree)
        outputs = tuple(map(torch.from_dlpack, leaves))
        ctx.fun, ctx.perturbed = fun, perturbed
        ctx.others = [None if isinstance(a, torch.Tensor) else a for a in inputs]
        ctx.save_for_backward(*(a if isinstance(a, torch.Tensor) else None for a in inputs))
        ctx.mark_non_differentiable(*(t for t in outputs if not t.is_floating_point()))
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple:
        inputs = [a if t is None else t for a, t in zip(ctx.others, ctx.saved_tensors, strict=True)]
        live = tuple(j for j, c in enumerate(cotangents) if c is not None)
        given = [cotangents[j] for j in live]
        if not live:
            found: Iterable = ()
        elif ctx.vjp is None or torch.is_grad_enabled():
            found = _apply(Gradient(ctx.fun, ctx.perturbed, live), [*inputs, *given])
        else:
            found = map(torch.from_dlpack, _run(_backward, ctx.vjp, *given, *inputs))
        gradients = dict(zip(ctx.perturbed, found, strict=False))
        return None, None, None, *map(gradients.get, range(len(inputs)))


def _apply(fun: Callable[..., PyTree], inputs: list) -> PyTree:
    wanted = (i for i, a in enumerate(inputs) if getattr(a, "requires_grad", False))
    trees: list = []
    outputs = Bridge.apply(fun, tuple(wanted) if torch.is_grad_enabled() else (), trees, *inputs)
    return trees[0].unflatten(outputs)


def call(fun: Callable[..., PyTree], args: tuple, static: dict[str, object]) -> PyTree:
    leaves, tree = jax.tree.flatten(args)
    devices = {a.device for a in leaves if isinstance(a, torch.Tensor)}
    if len(devices) > 1:
        raise ValueError(f"tensors must be on one device, but got {sorted(map(str, devices))}")
    (device,) = devices
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"tensors must be on a CPU or a CUDA device, but are on {device}")
    _start_jax(device.type)
    return _apply(Call(fun, tree, tuple(static.items()), backends.portable_only.value), leaves)
