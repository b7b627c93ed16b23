"""Helpers for derivative rules that keep symbolic zeros."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from . import backends
from .batching import mapped_like, mapped_like_arguments
from .records import PyTree, Tree

Result = TypeVar("Result")


def replaced(values: Sequence, places: Sequence[int], new: Iterable) -> list:
    changes = dict(zip(places, new, strict=True))
    return [changes.get(i, value) for i, value in enumerate(values)]


def perturbed(tangents: Tree) -> Tree:
    """The tangents of a `custom_jvp` rule, with None for each symbolic zero."""
    zero = jax.custom_derivatives.SymbolicZero
    return jax.tree.map(lambda t: None if isinstance(t, zero) else t, tangents)


def is_perturbed(tangents: PyTree) -> bool:
    return bool(jax.tree.leaves(tangents))


def sparse_jvp(
    fun: Callable[..., Result], primals: tuple, tangents: tuple
) -> tuple[Result, Result]:
    """`jax.jvp`, holding fixed the leaves whose tangent is None: a made-up zero can become NaN."""
    leaves, tree = jax.tree.flatten(primals)
    flat_tangents = tree.flatten_up_to(tangents)  # type: ignore[attr-defined]
    places = [i for i, tangent in enumerate(flat_tangents) if tangent is not None]
    return jax.jvp(
        lambda *some: fun(*jax.tree.unflatten(tree, replaced(leaves, places, some))),
        [leaves[i] for i in places],
        [flat_tangents[i] for i in places],
    )


def accelerated(
    quick: Callable[..., Result], reference: Callable[..., Result], *args: PyTree
) -> Result:
    """`quick(*args)`; but where it is differentiated, `reference` gives both value and tangent."""
    portable = backends.portable_only.value

    def rule(args: tuple, tangents: tuple) -> tuple[Result, Result]:
        with backends.portable_only(portable):  # a rule may be traced long after its call
            value, tangent = sparse_jvp(reference, args, perturbed(tangents))
        return mapped_like(value, args), tangent

    call = jax.custom_jvp(mapped_like_arguments(quick))
    call.defjvp(rule, symbolic_zeros=True)
    return call(*args)


def with_tangent_of(
    reference: Callable[..., Result], quick: Callable[..., Result], *args: PyTree
) -> Result:
    """`quick(*args)`, with the derivatives of a `reference` that has the same value."""
    portable, call = backends.portable_only.value, jax.custom_jvp(mapped_like_arguments(quick))

    def rule(args: tuple, tangents: tuple) -> tuple[Result, Result]:
        with backends.portable_only(portable):
            return call(*args), sparse_jvp(reference, args, perturbed(tangents))[1]

    call.defjvp(rule, symbolic_zeros=True)
    return call(*args)


@jax.custom_jvp
@mapped_like_arguments
def tangent_only(values: Array) -> Array:
    """Zero, with the tangent of `values`: the counterpart of `stop_gradient`."""
    return jnp.zeros_like(values)


tangent_only.defjvp(lambda primals, tangents: (tangent_only(*primals), tangents[0]))
