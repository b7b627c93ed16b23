"""From a float64 result to what users see."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from .._core import verdicts
from .._core.masking import masked
from .._core.problem import Problem
from .._core.solution import Solved


class Output(NamedTuple):
    """Rounds, puts NaN where a problem failed, and drops the last axis of a single target."""

    valid: Array
    dtype: DTypeLike
    multi_target: bool

    def unrounded(self, values: Array) -> Array:
        values = masked(self.valid, values, jnp.nan)
        return values if self.multi_target else values[..., 0]

    def per_target(self, values: Array) -> Array:
        return self.unrounded(values).astype(self.dtype)

    def for_all_targets(self, values: Array) -> Array:
        return masked(self.valid, values, jnp.nan).astype(self.dtype)


def output_for(problem: Problem, solved: Solved, multi_target: bool) -> Output:
    return Output(verdicts.is_solved(solved.verdict), problem.dtype, multi_target)
