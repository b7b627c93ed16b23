"""Tell rounding noise from findings."""

import jax.numpy as jnp
from jax.typing import DTypeLike


def rounding(dtype: DTypeLike) -> float:
    """The relative noise in the residuals of an exact fit, for results in `dtype`.

    In float32 it is that of y, which a few operations made. In float64 the solver adds its own.
    """
    return (2 if dtype == jnp.float32 else 32) * float(jnp.finfo(dtype).eps)
