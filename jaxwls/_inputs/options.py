"""Check the options that must be known when a call is traced."""

import operator
from typing import NamedTuple, SupportsIndex

import numpy as np


class Form(NamedTuple):
    """How the arrays of a call are to be read."""

    intercept: bool = False
    multi_target: bool = False
    num_groups: int = 1


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}; under jit, make it static")
    return bool(value)


def whole_number(name: str, value: SupportsIndex, least: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(
            f"{name} must be an integer, not {value!r}; under jit, make it static"
        ) from None
    if number < least or isinstance(value, bool):
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")
    return number


def form(intercept: bool, multi_target: bool, num_groups: int = 1) -> Form:
    return Form(flag("intercept", intercept), flag("multi_target", multi_target), num_groups)
