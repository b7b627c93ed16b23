"""Helpers for derivative rules that keep symbolic zeros."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from . import _backend


def replaced(values: Sequence[Any], places: Sequence[int], new: Sequence[Any]) -> list:
    changes = dict(zip(places, new, strict=True))
    return [changes.get(i, value) for i, value in enumerate(values)]


def moving(tangents: Any) -> Any:
    """The tangents of a `custom_jvp` rule, with None for each symbolic zero."""
    zero = jax.custom_derivatives.SymbolicZero
    return jax.tree.map(lambda t: None if isinstance(t, zero) else t, tangents)


def sparse_jvp(fun: Callable[..., Any], primals: tuple, tangents: tuple) -> tuple[Any, Any]:
    """`jax.jvp`, holding fixed the leaves whose tangent is None: a made-up zero can become NaN."""
    leaves, tree = jax.tree.flatten(primals)
    slopes = tree.flatten_up_to(tangents)  # type: ignore[attr-defined]
    places = [i for i, slope in enumerate(slopes) if slope is not None]
    return jax.jvp(
        lambda *some: fun(*jax.tree.unflatten(tree, replaced(leaves, places, some))),
        [leaves[i] for i in places],
        [slopes[i] for i in places],
    )


def accelerated(quick: Callable[..., Any], reference: Callable[..., Any], *args: Any) -> Any:
    """`quick(*args)`; but where it is differentiated, `reference` gives both value and slope."""
    portable = _backend.portable_only.value

    def rule(args: tuple, slopes: tuple) -> tuple:
        with _backend.portable_only(portable):  # a rule may be traced long after its call
            return sparse_jvp(reference, args, moving(slopes))

    call = jax.custom_jvp(quick)
    call.defjvp(rule, symbolic_zeros=True)
    return call(*args)
