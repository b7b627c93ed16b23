"""The types of the public functions' arrays."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol, TypeAlias

import jax
import numpy as np


class SupportsArray(Protocol):
    """Such as a data frame or a series."""

    def __array__(self) -> np.ndarray: ...


if TYPE_CHECKING:
    import torch

    Array: TypeAlias = jax.Array | np.ndarray | torch.Tensor
    """A result: of the kind of array that went in."""
else:  # importing PyTorch takes seconds
    Array = jax.Array | np.ndarray

ArrayLike: TypeAlias = Array | SupportsArray | Sequence | float
"""An argument: a JAX array, NumPy array, tensor, data frame, series, list or number."""
