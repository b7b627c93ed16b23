"""The operator, and its rules for autograd and `vmap`. Each rule calls it with one more step."""

from collections.abc import Callable
from typing import Any

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from ..._jax.autodiff import replaced
from . import fake, programs, running, tracing
from .decorators import graph_break
from .steps import Jvp, Keep, Places, Reuse, Vjp, Vmap

# Exported programs store this. If the meaning of any text in `programs.py` or `steps.py` has to
# change, define `call_v2` beside it.
SCHEMA = "call_v1(str program, Tensor[] inputs) -> Tensor[]"
Kernel = Callable[[str, Any], list[torch.Tensor]]

_library = torch.library.Library("jaxwls", "DEF")
_library.define(SCHEMA, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe))
call = torch.ops.jaxwls.call_v1.default


def _is_differentiable(tensor: torch.Tensor) -> bool:
    return tensor.dtype.is_floating_point or tensor.dtype.is_complex


def _places(values: tuple) -> tuple[int, ...]:
    return tuple(i for i, value in enumerate(values) if value is not None)


class Call(_SingleLevelFunction):
    """The derivatives, at one level of `torch.func` or outside it, as a built-in operator has them.

    `torch.library.register_autograd` has neither forward mode nor `torch.func`. An ordinary
    `autograd.Function` around the operator would not be in a compiled or exported graph.
    """

    @staticmethod
    def forward(ctx: Any, text: str, keep: Keep | None, beneath: Kernel, *inputs: Any) -> tuple:
        results = beneath(programs.extended(text, keep) if keep else text, inputs)
        ticket = results.pop() if keep else None
        ctx.text, ctx.keep = text, keep
        ctx.are_differentiable = list(map(_is_differentiable, results))
        ctx.save_for_backward(*inputs, ticket)
        ctx.save_for_forward(*inputs)
        ctx.set_materialize_grads(False)  # a made-up zero can become NaN
        return tuple(results)

    @staticmethod
    @graph_break  # a compiled training step may call `backward`
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple:
        *inputs, ticket = ctx.saved_tensors
        perturbed = tuple(i for i, is_needed in enumerate(ctx.needs_input_grad[3:]) if is_needed)
        gradients = {}
        if live := _places(cotangents):
            text = programs.differentiated(ctx.text, Vjp(perturbed, live))
            args: list = [*inputs, *(cotangents[j] for j in live)]
            if ctx.keep and ctx.keep.perturbed == perturbed:
                text, args = programs.extended(text, Reuse()), [*args, ticket]
            gradients = dict(zip(perturbed, apply(text, args), strict=True))
        return None, None, None, *map(gradients.get, range(len(inputs)))

    @staticmethod
    def jvp(ctx: Any, *given: torch.Tensor | None) -> tuple:
        tangents = given[3:]
        perturbed = _places(tangents)
        text = programs.differentiated(ctx.text, Jvp(perturbed))
        # Without this, an outer `jvp` would take these tangents for constants.
        with forward_ad._set_fwd_grad_enabled(True):
            primals = [forward_ad.unpack_dual(t, level=0).primal for t in ctx.saved_tensors]
            found = iter(call(text, [*primals, *(tangents[i] for i in perturbed)]))
        return tuple(next(found) if has_one else None for has_one in ctx.are_differentiable)


def _has_tangent(tensor: torch.Tensor) -> bool:
    # `forward_ad.unpack_dual` is slower, and does not know of a level that a graph has entered.
    return torch._unpack_dual(tensor, 0)[1] is not None


def _record(text: str, inputs: list, perturbed: Places, beneath: Kernel) -> list[torch.Tensor]:
    is_primal = all(isinstance(step, Vmap) for step in programs.parse(text).steps)
    keep = Keep(perturbed) if is_primal else None
    return list(Call.apply(text, keep, beneath, *inputs))  # type: ignore[attr-defined]


def _redispatch(text: str, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    with torch._C._AutoDispatchBelowAutograd():
        return call(text, inputs)


def _autograd(text: str, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    has_grad = torch.is_grad_enabled()
    perturbed = tuple(
        i for i, t in enumerate(inputs) if (has_grad and t.requires_grad) or _has_tangent(t)
    )
    if not perturbed:
        return _redispatch(text, inputs)

    def beneath(text: str, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        # A Function turns differentiation off, but the levels beneath this one need it.
        with torch.set_grad_enabled(has_grad), forward_ad._set_fwd_grad_enabled(True):
            return _redispatch(text, inputs)

    with enable_single_level_autograd_function():
        return _record(text, inputs, perturbed, beneath)


def apply(text: str, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    """The operator. In plain eager code, its trips through the dispatcher would only cost time."""
    if not tracing.is_plain_eager(inputs):
        return call(text, inputs)
    has_grad = torch.is_grad_enabled()
    perturbed = tuple(i for i, t in enumerate(inputs) if has_grad and t.requires_grad)
    return _record(text, inputs, perturbed, running.run) if perturbed else running.run(text, inputs)


def _vmap(info: object, in_dims: tuple, text: str, inputs: list[torch.Tensor]) -> tuple:
    axes = in_dims[1]
    moved = [
        t if axis is None else t.movedim(axis, 0) for t, axis in zip(inputs, axes, strict=True)
    ]
    results = call(programs.extended(text, Vmap(_places(axes))), moved)
    return results, [0] * len(results)


def _batched_cotangents(text: str, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    """`is_grads_batched` and `jacobian(vectorize=True)` use an older `vmap` than `torch.func`."""
    for level in range(1, 64):  # it has no more
        # A tensor that is not mapped at this level gets an axis of the given size, 0.
        stacks = [torch._remove_batch_dim(t, level, 0, 0) for t in inputs]
        if mapped := tuple(i for i, stack in enumerate(stacks) if len(stack)):
            break
    args = replaced(inputs, mapped, (stacks[i] for i in mapped))
    results = call(programs.extended(text, Vmap(mapped)), args)
    return [torch._add_batch_dim(result, 0, level) for result in results]


_library.impl(call, _batched_cotangents, "Batched")
_library.impl(call, graph_break(running.run), "CompositeExplicitAutograd")
_library.impl(call, graph_break(_autograd), "Autograd")
torch.library.register_fake(call, fake.run, lib=_library)
torch.library.register_vmap(call, _vmap, lib=_library)
