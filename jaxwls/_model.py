"""The model y ~ N(x'β, φ/w), for one problem. Padding has w = 0, and zeros in X and y."""

import jax
import jax.numpy as jnp
from jax import Array


def log_likelihood(coef: Array, X: Array, y: Array, w: Array, dispersion: Array) -> Array:
    n = (w > 0).sum()
    Q = w @ (y - X @ coef) ** 2
    log_w = jnp.log(jnp.where(w > 0, w, 1))
    return -n / 2 * jnp.log(2 * jnp.pi * dispersion) + log_w.sum() / 2 - Q / (2 * dispersion)


score = jax.grad(log_likelihood)
hessian = jax.hessian(log_likelihood)


# What those two must come to. The solver finds the root of this score.


def score_formula(coef: Array, X: Array, y: Array, w: Array, dispersion: Array) -> Array:
    return X.T @ (w * (y - X @ coef)) / dispersion


def hessian_formula(coef: Array, X: Array, y: Array, w: Array, dispersion: Array) -> Array:
    return -(X.T * w) @ X / dispersion
