"""The operator on tensors that have values.

A backward pass should not solve again, but what it needs of the forward pass is private, and has
shapes that no tracer could foresee. So that stays here, and the graph carries a *ticket*: a number
in a tensor. What is kept lives as long as the ticket's memory. A ticket that finds nothing, as
after a copy to another process, only costs the time to solve again.
"""

import dataclasses
import functools
import itertools
import secrets
import weakref
from collections.abc import Callable

import jax
import numpy as np
import torch
from jax import Array

from ..._jax.autodiff import replaced
from . import memory, programs, steps
from .steps import Flat, Keep, Reuse

_tickets = itertools.count(1 + secrets.randbits(62))  # unlike those of any other process
_kept: dict[int, Callable] = {}


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Backward:
    """Leaves `jit` as a constant, and so is made once for each compiled forward pass."""

    fun: Callable  # from the residuals, the inputs and the cotangent


def _backward(pullback: Callable, inputs: tuple[Array, ...]) -> tuple[Backward, list[Array]]:
    """The pullback as a function and its residuals. `jit` would copy inputs, so they stay out."""
    leaves, tree = jax.tree.flatten(pullback)
    place_of = {id(a): i for i, a in enumerate(inputs)}
    sources = [place_of.get(id(a)) for a in leaves]
    own = [j for j, source in enumerate(sources) if source is None]

    def backward(residuals: list[Array], *args: Array) -> tuple[list[Array], None]:
        shared = [None if source is None else args[source] for source in sources]
        restored = jax.tree.unflatten(tree, replaced(shared, own, residuals))
        return steps.gradients(restored, args[-1:]), None

    return Backward(jax.jit(backward)), [leaves[j] for j in own]


def _keeping(fun: Flat, perturbed: steps.Places, *inputs: Array) -> tuple:
    """With several float results, it is cheaper to wait and see which of them have a gradient."""
    results, pullback = steps.vjp(fun, inputs, perturbed)
    has_one = sum(map(steps.is_differentiable, results)) == 1
    return results, _backward(pullback, inputs) if has_one else None


@functools.cache
def _jitted(text: str) -> Callable:
    program = programs.parse(text)
    if program.steps and isinstance(last := program.steps[-1], Keep):
        before = program._replace(steps=program.steps[:-1])
        return jax.jit(functools.partial(_keeping, before.flat(), last.perturbed))
    return jax.jit(lambda *inputs: (program.flat()(*inputs), None))


def _ticket(kept: tuple[Backward, list[Array]] | None) -> torch.Tensor:
    number = next(_tickets)
    ticket = np.array(number, np.int64)
    if kept is not None:
        backward, residuals = kept
        _kept[number] = functools.partial(backward.fun, residuals)
        weakref.finalize(ticket, _kept.pop, number)
    return torch.from_numpy(ticket)


def run(text: str, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    program = programs.parse(text)
    if program.ends_with(Reuse) and (backward := _kept.get(int(inputs[-1]))):
        return memory.run(backward, inputs[:-1])[0]
    results, kept = memory.run(_jitted(text), inputs)
    return [*results, _ticket(kept)] if program.ends_with(Keep) else results
