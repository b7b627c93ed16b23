"""Terms that only a second derivative can see, at no cost to a gradient."""

import functools
from collections.abc import Callable

import jax

from .autodiff import Result, accelerated
from .batching import mapped_like_arguments
from .float64 import linear_map
from .records import PyTree
from .tiles import zeros_like_result


def beyond_first_order(fun: Callable[..., Result], constants: tuple, zeros: tuple) -> Result:
    """`fun(*constants, *zeros)`, for a function whose value and first derivative vanish at zero."""

    def vanishing(reference: Callable[..., PyTree]) -> Callable[..., PyTree]:
        def nothing(*args: PyTree) -> PyTree:
            return zeros_like_result(lambda: reference(*args))

        return functools.partial(accelerated, nothing, reference)

    def tangent(at: tuple, tangents: tuple) -> Result:
        return jax.jvp(functools.partial(fun, *at[0]), at[1], tangents)[1]

    def cotangents(at: tuple, cotangent: Result) -> tuple:
        return jax.vjp(functools.partial(fun, *at[0]), *at[1])[1](cotangent)

    @jax.custom_jvp
    @mapped_like_arguments
    def value(constants: tuple, zeros: tuple) -> Result:
        return zeros_like_result(lambda: fun(*constants, *zeros))

    @value.defjvp
    def rule(at: tuple, tangents: tuple) -> tuple[Result, Result]:
        return value(*at), linear_map(vanishing(tangent), vanishing(cotangents), at, tangents[1])

    return value(constants, zeros)
