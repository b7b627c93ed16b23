"""What PyTorch's transforms do to a function from flat arrays to a list of arrays.

Each step has the new function, and its results' shapes. Saved programs hold the steps' names and
fields, so their meaning is fixed.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._jax.autodiff import replaced

Flat = Callable[..., list[Array]]
Places = tuple[int, ...]


class Type(NamedTuple):
    shape: tuple[Any, ...]  # of integers, which may be symbolic
    dtype: np.dtype


Types = Callable[[Sequence[Type]], list[Type]]  # those of the results, from those of the inputs


def is_differentiable(array: Array | Type) -> bool:
    return jnp.issubdtype(array.dtype, jnp.inexact)


def _of_some(fun: Flat, inputs: Sequence[Array], places: Places) -> Flat:
    return lambda *some: fun(*replaced(inputs, places, some))


def vjp(
    fun: Flat, inputs: Sequence[Array], perturbed: Places, live: Places | None = None
) -> tuple[list[Array], Any]:
    """The results, and the VJP of those that are `live`: by default, all that have one."""

    def split(*some: Array) -> tuple[list[Array], list[Array]]:
        results = _of_some(fun, inputs, perturbed)(*some)
        if live is None:
            return list(filter(is_differentiable, results)), results
        return [results[j] for j in live], results

    _, pullback, results = jax.vjp(split, *(inputs[i] for i in perturbed), has_aux=True)
    return results, pullback


def gradients(pullback: Callable, cotangents: Sequence[Array]) -> list[Array]:
    """PyTorch's complex gradients are the conjugates of JAX's."""
    return [g.conj() for g in pullback([c.conj() for c in cotangents])]


@dataclasses.dataclass(frozen=True)
class Vmap:
    """Map over the first axis of some inputs. JAX makes that a batch axis of one call."""

    name: ClassVar = "vmap"
    mapped: Places

    def apply(self, fun: Flat, *inputs: Array) -> list[Array]:
        return jax.vmap(_of_some(fun, inputs, self.mapped))(*(inputs[i] for i in self.mapped))

    def types(self, before: Types, inputs: Sequence[Type]) -> list[Type]:
        size = inputs[self.mapped[0]].shape[0]
        members = [Type(inputs[i].shape[1:], inputs[i].dtype) for i in self.mapped]
        results = before(replaced(inputs, self.mapped, members))
        return [Type((size, *t.shape), t.dtype) for t in results]


@dataclasses.dataclass(frozen=True)
class Jvp:
    """From the inputs and the tangents of the `perturbed` ones, those of the float results."""

    name: ClassVar = "jvp"
    perturbed: Places

    def apply(self, fun: Flat, *args: Array) -> list[Array]:
        inputs, given = args[: -len(self.perturbed)], args[-len(self.perturbed) :]
        primals = [inputs[i] for i in self.perturbed]
        tangents = [t.astype(a.dtype) for t, a in zip(given, primals, strict=True)]
        found = jax.jvp(_of_some(fun, inputs, self.perturbed), primals, tangents)[1]
        return list(filter(is_differentiable, found))

    def types(self, before: Types, inputs: Sequence[Type]) -> list[Type]:
        return list(filter(is_differentiable, before(inputs[: -len(self.perturbed)])))


@dataclasses.dataclass(frozen=True)
class Vjp:
    """From the inputs and the cotangents of the `live` results, the `perturbed` ones' gradients."""

    name: ClassVar = "vjp"
    perturbed: Places
    live: Places

    def apply(self, fun: Flat, *args: Array) -> list[Array]:
        inputs, cotangents = args[: -len(self.live)], args[-len(self.live) :]
        return gradients(vjp(fun, inputs, self.perturbed, self.live)[1], cotangents)

    def types(self, before: Types, inputs: Sequence[Type]) -> list[Type]:
        return [inputs[i] for i in self.perturbed]


@dataclasses.dataclass(frozen=True)
class Keep:
    """The results as a derivative will see them, and a ticket for `Reuse`: see `running.py`.

    An undifferentiated call may take a kernel that gives a `Fit` another, equivalent factor.
    """

    name: ClassVar = "keep"
    perturbed: Places

    def apply(self, fun: Flat, *inputs: Array) -> list[Array]:
        return [*vjp(fun, inputs, self.perturbed)[0], jnp.zeros((), jnp.int64)]

    def types(self, before: Types, inputs: Sequence[Type]) -> list[Type]:
        return [*before(inputs), Type((), np.dtype(np.int64))]


@dataclasses.dataclass(frozen=True)
class Reuse:
    """Take a ticket as a last input. It can save a `Vjp` work, and does not change its result."""

    name: ClassVar = "reuse"

    def apply(self, fun: Flat, *inputs: Array) -> list[Array]:
        return fun(*inputs[:-1])

    def types(self, before: Types, inputs: Sequence[Type]) -> list[Type]:
        return before(inputs[:-1])


Step = Vmap | Jvp | Vjp | Keep | Reuse
BY_NAME: dict[str, Callable[..., Step]] = {s.name: s for s in (Vmap, Jvp, Vjp, Keep, Reuse)}
