"""Whether PyTorch is tracing or compiling, and whether a tensor's values may be read."""

import contextvars
import functools
from collections.abc import Callable, Sequence
from operator import or_
from typing import Any

import numpy as np
import torch
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import get_proxy_mode

is_between_graphs = contextvars.ContextVar("is_between_graphs", default=False)


def _key_bits(*names: str) -> int:
    keys = [torch.DispatchKeySet(getattr(torch.DispatchKey, name)) for name in names]
    return functools.reduce(or_, keys).raw_repr()


# The dispatcher's keys that mean nothing to the operator but reverse mode and the device. A
# subclass, a lazy negation, a transform, a mode and a tracer each have another one.
PLAIN_KEYS = _key_bits(
    "CPU", "CUDA", "AutogradCPU", "AutocastCPU", "AutocastCUDA", "ADInplaceOrView", "BackendSelect"
)


def is_plain_eager(tensors: Sequence[torch.Tensor]) -> bool:
    bits = torch._C._dispatch_tls_local_include_set().raw_repr()
    for tensor in tensors:
        bits |= torch._C._dispatch_keys(tensor).raw_repr()
    return not bits & ~PLAIN_KEYS and forward_ad._current_level < 0


def is_traced() -> bool:
    """Whether operators are being recorded, to run later on other values."""
    return (
        torch.compiler.is_dynamo_compiling()
        or torch.jit.is_tracing()
        or get_proxy_mode() is not None
    )


def is_in_compiled_code() -> bool:
    """Also in a part of it that `torch.compile` has given up tracing."""
    return torch.compiler.is_dynamo_compiling() or get_eval_frame_callback() is not None


@torch._disable_dynamo  # `torch.compiler.disable` would take a second to import the compiler
def between_graphs(fun: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
    token = is_between_graphs.set(True)
    try:
        return fun(*args, **kwargs)
    finally:
        is_between_graphs.reset(token)


def is_known(tensor: torch.Tensor) -> bool:
    """Under `grad` and `jvp` the values are at hand. Under `vmap` and in a trace they are not."""
    inner = torch.func.debug_unwrap(tensor)
    has_values = not (inner.is_meta or (type(inner) is not torch.Tensor and is_fake(inner)))
    return has_values and inner.ndim == tensor.ndim and not is_traced()


def to_host(tensor: torch.Tensor) -> np.ndarray:
    with torch._C._DisableFuncTorch():  # or any operation would wrap the values again
        values = torch.func.debug_unwrap(tensor)
        return (values.double() if values.is_floating_point() else values).numpy(force=True)
