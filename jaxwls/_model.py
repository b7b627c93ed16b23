"""The model y ~ N(x'β, φ/w): its log-likelihood, and the derivatives of that by autodiff."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from . import _arguments, _bad_values
from ._algebra import clean_rows, divide, each_problem, finite, only
from ._arguments import Data, Form
from ._arrays import accept, entry_point, owned
from ._float64 import in_float64
from ._problem import Problem, wide

# One problem, in float64, with zeros for padding.


def _log_likelihood(coef: Array, X: Array, y: Array, w: Array, dispersion: Array) -> Array:
    n = (w > 0).sum()
    Q = w @ (y - X @ coef) ** 2
    log_w = jnp.log(jnp.where(w > 0, w, 1))
    return -n / 2 * jnp.log(2 * jnp.pi * dispersion) + log_w.sum() / 2 - Q / (2 * dispersion)


_score = jax.grad(_log_likelihood)
_hessian = jax.hessian(_log_likelihood)


def score_formula(coef: Array, X: Array, y: Array, w: Array, dispersion: Array) -> Array:
    return X.T @ (w * (y - X @ coef)) / dispersion


def hessian_formula(coef: Array, X: Array, y: Array, w: Array, dispersion: Array) -> Array:
    return -(X.T * w) @ X / dispersion


class DerivativeCheck(NamedTuple):
    """How far autodiff is from the closed forms, relative to the size of the terms they sum."""

    score_error: Any
    hessian_error: Any
    ok: Any  # for each problem, whether both errors are below 1e-10


def _errors(coef: Array, X: Array, y: Array, w: Array, dispersion: Array) -> tuple[Array, Array]:
    args, sizes = (coef, X, y, w, dispersion), (-abs(coef), abs(X), abs(y), w, dispersion)

    def error(automatic: Callable, formula: Callable) -> Array:
        gap = abs(automatic(*args) - formula(*args))
        return divide(gap, abs(formula(*sizes))).max(initial=0)

    return error(_score, score_formula), error(_hessian, hessian_formula)


# Any batch, of any kind of array.


@entry_point
def _batched(coef: Array, given: Data, dispersion: Array, *, formula: Callable) -> tuple:
    X, coef = _arguments.matrix("X", given.X), _arguments.real("coef", coef)
    if coef.shape[-1:] != X.shape[-1:]:
        raise ValueError(
            f"coef must have shape (..., {X.shape[-1]}) to match X of shape {X.shape}, but has "
            f"shape {coef.shape}"
        )
    dispersion = _arguments.real("dispersion", dispersion)
    problem, *rest = _arguments.to_problem(
        given, Form(), coef=(coef, 1), dispersion=(dispersion, 0)
    )
    problem = problem.replace(single=_arguments.is_single(coef, X, problem.y, problem.w))

    def one(problem: Problem, coef: Array, dispersion: Array) -> tuple:
        (X, y, w), given_w = clean_rows(problem), problem.weights()
        possible = (dispersion > 0) & jnp.isfinite(dispersion)
        valid = ((w == given_w) & (w >= 0)).all() & possible & jnp.isfinite(coef).all()
        values = formula(
            finite(wide(coef)), X, y[:, 0], w, jnp.where(possible, wide(dispersion), 1)
        )
        return jax.tree.map(lambda a: only(valid, a, jnp.nan).astype(problem.dtype), values), valid

    values, valid = in_float64(
        functools.partial(each_problem, one, problem.X.ndim - 2), problem, *rest
    )
    return values, ~valid.all()


def evaluate(formula: Callable, coef: Any, X: Any, y: Any, w: Any, dispersion: Any) -> Any:
    given, (coef, dispersion) = _arguments.data(X, y, w), accept(coef=coef, dispersion=dispersion)
    values, failed = _batched(coef, given, dispersion, formula=formula)
    _bad_values.check(True, failed, given, Form())
    _bad_values.require("dispersion", dispersion, "positive and finite", _bad_values.is_variance)
    return owned(values)


def log_likelihood(coef: Any, X: Any, y: Any, w: Any = None, *, dispersion: Any = 1.0) -> Any:
    """ℓ(β, φ) = −(n/2) log 2πφ + ½ Σ log w − Σ w (y − x'β)² / 2φ, over the n rows with w > 0.

    `coef` is `(..., p)` and `dispersion`, which is φ, is `(...)`. X, y and w are as for `solve`.

    >>> import jaxwls
    >>> jaxwls.log_likelihood([5], [[1], [1], [1]], [2, 4, 10], [1, 2, 1]).round(4).item()
    -20.4102
    """
    return evaluate(_log_likelihood, coef, X, y, w, dispersion)


def score(coef: Any, X: Any, y: Any, w: Any = None, *, dispersion: Any = 1.0) -> Any:
    """The gradient of `log_likelihood` in `coef`, `(..., p)`, by `jax.grad`.

    >>> import jaxwls
    >>> jaxwls.score([4], [[1], [1], [1]], [2, 4, 10], [1, 2, 1])
    array([4.])
    """
    return evaluate(_score, coef, X, y, w, dispersion)


def hessian(coef: Any, X: Any, y: Any, w: Any = None, *, dispersion: Any = 1.0) -> Any:
    """The Hessian of `log_likelihood` in `coef`, `(..., p, p)`, by `jax.hessian`."""
    return evaluate(_hessian, coef, X, y, w, dispersion)


def check_derivatives(
    coef: Any, X: Any, y: Any, w: Any = None, *, dispersion: Any = 1.0
) -> DerivativeCheck:
    """Compare `score` and `hessian` with those of `jaxwls.closed_form`, before any rounding."""
    score_error, hessian_error = evaluate(_errors, coef, X, y, w, dispersion)
    return DerivativeCheck(
        score_error, hessian_error, (score_error < 1e-10) & (hessian_error < 1e-10)
    )
