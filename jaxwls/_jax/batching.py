"""Make a function and its `custom_jvp` rule agree on which results `vmap` maps.

JAX maps the two apart, and fails if only one of them finds that a result depends on a mapped
argument. A stored value does not, where its tangent does.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .records import PyTree, Tree


def mapped_like_arguments(fun: Callable[..., Tree]) -> Callable[..., Tree]:
    """`fun`, with all its results mapped wherever any of its arguments is."""

    @functools.wraps(fun)
    def call(*args: PyTree) -> Tree:
        return mapped_like(fun(*args), args)

    return call


def mapped_like(results: Tree, arguments: PyTree) -> Tree:
    leaves, structure = jax.tree.flatten(results)
    tracers = [a for a in jax.tree.leaves(arguments) if isinstance(a, jax.core.Tracer)]
    return jax.tree.unflatten(structure, _tie_p.bind(*leaves, *tracers, count=len(leaves)))


# The identity on its first `count` operands.
_tie_p = Primitive("mapped_like")
_tie_p.multiple_results = True
_tie_p.def_impl(lambda *args, count: args[:count])
_tie_p.def_abstract_eval(lambda *avals, count: avals[:count])
mlir.register_lowering(_tie_p, lambda ctx, *args, count: args[:count])


def _batch(args: Sequence[Array], axes: Sequence[int | None], *, count: int) -> tuple:
    size = next(a.shape[axis] for a, axis in zip(args, axes, strict=True) if axis is not None)
    results = [
        jnp.broadcast_to(a, (size, *a.shape)) if axis is None else a
        for a, axis in zip(args[:count], axes, strict=False)
    ]
    tied = _tie_p.bind(*results, *args[count:], count=count)
    return tied, [axis or 0 for axis in axes[:count]]


def _jvp(primals: Sequence[Array], tangents: Sequence, *, count: int) -> tuple:
    return _tie_p.bind(*primals, count=count), list(tangents[:count])


def _transpose(cotangents: Sequence, *args: PyTree, count: int) -> list:
    given = [*cotangents, *[None] * (len(args) - count)]
    return [c if ad.is_undefined_primal(a) else None for c, a in zip(given, args, strict=True)]


batching.primitive_batchers[_tie_p] = _batch
ad.primitive_jvps[_tie_p] = _jvp
ad.primitive_transposes[_tie_p] = _transpose
