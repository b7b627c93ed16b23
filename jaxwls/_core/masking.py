"""Masks that keep NaN and infinity out of values, and out of their gradients too."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


def masked(mask: Array, values: Array, otherwise: ArrayLike = 0) -> Array:
    """`values` where `mask` holds. The mask covers the leading axes."""
    trailing = (1,) * (values.ndim - mask.ndim)
    return jnp.where(mask.reshape(*mask.shape, *trailing), values, otherwise)


def masked_columns(mask: Array, matrix: Array, otherwise: ArrayLike = 0) -> Array:
    """The columns of `matrix` for which `mask` holds, such as a factor's within its rank."""
    return jnp.where(mask[..., None, :], matrix, otherwise)


def divide(top: ArrayLike, bottom: Array, otherwise: ArrayLike = 0) -> Array:
    """top / bottom where bottom > 0. Masked before the division too, to keep gradients finite."""
    return jnp.where(bottom > 0, top / jnp.where(bottom > 0, bottom, 1), otherwise)


def root(values: Array) -> Array:
    """The square root, with a derivative of zero at zero."""
    return jnp.where(values > 0, jnp.sqrt(jnp.where(values > 0, values, 1)), 0)


def finite(values: Array) -> Array:
    return jnp.where(jnp.isfinite(values), values, 0)
