"""Run a jitted function on tensors, with memory shared both ways."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import torch
from torch.utils.dlpack import DLDeviceType, to_dlpack

from ..._jax.records import PyTree
from .. import forking

GPU_ALIGNMENT = 16  # bytes; XLA refuses an argument that starts elsewhere, such as y[1:]
LEAST_SHARED_BYTES = 1 << 17  # below this, a copy of a result is quicker than DLPack
NUMPY_FLOATS = torch.float16, torch.float32, torch.float64
ADVICE = {
    "cpu": 'If you set JAX_PLATFORMS, include "cpu" in it.',
    "cuda": "Install JAX's CUDA build, which the `cuda` extra of jaxwls does.",
    "rocm": "Install JAX's ROCm build, as JAX's installation guide describes, or use CPU tensors.",
}


@functools.cache
def start_jax(device_type: str) -> jax.Device:
    """JAX would reserve 75% of the GPU's memory on starting, unless the user has said otherwise."""
    platform = "rocm" if device_type == "cuda" and torch.version.hip else device_type
    chosen = any(name.startswith(("XLA_PYTHON_CLIENT_", "XLA_CLIENT_")) for name in os.environ)
    if not chosen:
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    try:
        return jax.local_devices(backend=platform)[0]
    except RuntimeError as error:
        raise RuntimeError(f"JAX cannot use these tensors' device. {ADVICE[platform]}") from error
    finally:
        if not chosen:
            del os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"]


class OnHost:
    """A CPU tensor. If it is pinned, PyTorch would report it as CUDA's, and JAX would follow."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    def __dlpack__(self, **options: object) -> Any:
        return to_dlpack(self.tensor)

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLDeviceType.kDLCPU, 0


def _share(tensor: torch.Tensor) -> jax.Array | np.ndarray:
    tensor = tensor.contiguous()
    if tensor.is_cpu:
        # `jit` reads a NumPy view in place, in a tenth of the time that JAX takes to import a
        # tensor. `Tensor.numpy` would forbid resizing the tensor from then on.
        if tensor.dtype.is_floating_point and tensor.dtype not in NUMPY_FLOATS:
            return jax.dlpack.from_dlpack(OnHost(tensor))
        return np.from_dlpack(OnHost(tensor))
    with torch.cuda.device(tensor.device):  # PyTorch exports from the current device only
        is_aligned = tensor.data_ptr() % GPU_ALIGNMENT == 0
        return jax.dlpack.from_dlpack(tensor.detach() if is_aligned else tensor.detach().clone())


def _from_cpu(array: jax.Array) -> torch.Tensor:
    view = np.asarray(array.block_until_ready())
    if view.nbytes < LEAST_SHARED_BYTES and view.dtype.isbuiltin == 1:
        return torch.from_numpy(view.copy())
    return torch.from_dlpack(array)


def device_of(tensors: Sequence[torch.Tensor]) -> torch.device:
    """Where the operator runs. Numbers and NumPy arrays reach it as CPU tensors, and follow."""
    return next((t.device for t in tensors if not t.is_cpu), tensors[0].device)


def run(
    fun: Callable[..., tuple[list[jax.Array], PyTree]], tensors: Sequence[torch.Tensor]
) -> tuple[list[torch.Tensor], PyTree]:
    """`fun` gives its results, which become tensors, and something else.

    JAX must be done reading before the caller may edit a tensor in place. On a GPU,
    `torch.from_dlpack` sees to that: it makes PyTorch's stream wait for the result.
    """
    forking.require_threads()  # a backward pass comes here directly
    device_type = device_of(tensors).type
    if device_type not in ("cpu", "cuda"):
        raise ValueError(f"tensors must be on a CPU or a CUDA device, but are on {device_type}")
    default = start_jax(device_type)
    with jax.core.eval_context(), jax.enable_x64(True), jax.default_device(default):
        results, other = fun(*map(_share, tensors))
    return list(map(_from_cpu if device_type == "cpu" else torch.from_dlpack, results)), other
