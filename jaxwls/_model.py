"""The model y ~ N(x'β, φ/w), for one problem. A row with w = 0 is absent."""

import jax
import jax.numpy as jnp
from jax import Array

from ._core.rows import Rows
from ._kernels import passes
from ._solver import row_sums


def log_likelihood(coef: Array, rows: Rows, dispersion: Array) -> Array:
    totals = passes.totals(rows, with_levels=False, with_targets=False)
    n, sum_log_w = totals.nobs, totals.log_weight
    (Q,) = row_sums.squares(rows, coef[:, None])
    return -n / 2 * jnp.log(2 * jnp.pi * dispersion) + sum_log_w / 2 - Q / (2 * dispersion)


score = jax.grad(log_likelihood)
hessian = jax.hessian(log_likelihood)


# What those two must come to. The solver finds the root of this score.


def score_formula(coef: Array, rows: Rows, dispersion: Array) -> Array:
    X, y, w = rows.cleaned()
    return X.T @ (w * (y[:, 0] - X @ coef)) / dispersion


def hessian_formula(coef: Array, rows: Rows, dispersion: Array) -> Array:
    X, _, w = rows.cleaned()
    return -(X.T * w) @ X / dispersion
