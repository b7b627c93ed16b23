"""`log_likelihood`, `score` and `hessian`: the model, for any batch and any kind of array."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from .. import _model
from .._core.batches import each_problem
from .._core.masking import finite, masked
from .._core.rows import Rows
from .._inputs import alignment, arguments, bad_values, shapes
from .._inputs.arguments import Data
from .._inputs.dispatch import entry_point
from .._inputs.kinds import accept, owned
from .._inputs.options import Form
from .._inputs.problems import result_dtype, to_problem
from .._inputs.pytorch.decorators import graph_node
from .._inputs.types import Array, ArrayLike
from .._jax.autodiff import tangent_only
from .._jax.float64 import in_float64, to_float64
from .._jax.records import PyTree
from .._solver import row_sums


@graph_node("log_likelihood")
def log_likelihood(
    coef: ArrayLike,
    X: ArrayLike,
    y: ArrayLike,
    w: ArrayLike | None = None,
    *,
    dispersion: ArrayLike = 1.0,
) -> Array:
    """ℓ(β, φ) = −(n/2) log 2πφ + ½ Σ log w − Σ w (y − x'β)² / 2φ, over the n rows with w > 0.

    Args:
        coef: β, `(..., p)`. There is no `intercept` option, so give X a column of ones for one.
        X, y, w: as for `solve`, with one target.
        dispersion: φ, `(...)`: the variance of a row with weight 1.

    Returns:
        One value for each problem.

    >>> import jaxwls
    >>> jaxwls.log_likelihood([5], [[1], [1], [1]], [2, 4, 10], [1, 2, 1]).round(4).item()
    -20.4102
    """
    return evaluate(_model.log_likelihood, coef, X, y, w, dispersion)


@graph_node("score")
def score(
    coef: ArrayLike,
    X: ArrayLike,
    y: ArrayLike,
    w: ArrayLike | None = None,
    *,
    dispersion: ArrayLike = 1.0,
) -> Array:
    """The gradient of `log_likelihood` in `coef`, by `jax.grad`. It is zero at `solve`'s result.

    Args:
        coef, X, y, w, dispersion: as for `log_likelihood`.

    Returns:
        `(..., p)`.

    >>> import jaxwls
    >>> jaxwls.score([4], [[1], [1], [1]], [2, 4, 10], [1, 2, 1])
    array([4.])
    """
    return evaluate(_model.score, coef, X, y, w, dispersion)


@graph_node("hessian")
def hessian(
    coef: ArrayLike,
    X: ArrayLike,
    y: ArrayLike,
    w: ArrayLike | None = None,
    *,
    dispersion: ArrayLike = 1.0,
) -> Array:
    """The Hessian of `log_likelihood` in `coef`, by `jax.hessian`.

    Args:
        coef, X, y, w, dispersion: as for `log_likelihood`.

    Returns:
        `(..., p, p)`.

    >>> import jaxwls
    >>> jaxwls.hessian([4], [[1], [1], [1]], [2, 4, 10], [1, 2, 1])
    array([[-4.]])
    """
    return evaluate(_model.hessian, coef, X, y, w, dispersion)


def evaluate(
    formula: Callable,
    coef: ArrayLike,
    X: ArrayLike,
    y: ArrayLike,
    w: ArrayLike | None,
    dispersion: ArrayLike,
) -> PyTree:
    """A function of `_model.py` for each problem."""
    alignment.same_names(alignment.labelled_entries(coef), alignment.column_names(X))
    given, (coef, dispersion) = arguments.data(X, y, w), accept(coef=coef, dispersion=dispersion)
    values, failed = _evaluate(coef, given, dispersion, formula=formula)
    bad_values.check(True, failed, given, Form())
    bad_values.require("dispersion", dispersion, "positive and finite", bad_values.is_variance)
    return owned(values)


@entry_point
def _evaluate(coef: jax.Array, given: Data, dispersion: jax.Array, *, formula: Callable) -> tuple:
    X, coef = shapes.matrix("X", given.X), shapes.real("coef", coef)
    if coef.shape[-1:] != X.shape[-1:]:
        raise ValueError(
            f"coef must have shape (..., {X.shape[-1]}) to match X of shape {X.shape}, but has "
            f"shape {coef.shape}"
        )
    dispersion = shapes.real("dispersion", dispersion)
    problem, coef, dispersion = to_problem(
        given, Form(), coef=(coef, 1), dispersion=(dispersion, 0)
    )
    rows = problem.rows
    dtype = result_dtype(coef, rows.X, rows.y, rows.w)

    def for_each(rows: Rows, coef: jax.Array, dispersion: jax.Array) -> tuple:
        is_variance = (dispersion > 0) & jnp.isfinite(dispersion)
        is_valid = is_variance & jnp.isfinite(coef).all(-1)
        coef, dispersion = (
            finite(to_float64(coef)),
            jnp.where(is_variance, to_float64(dispersion), 1),
        )
        is_valid &= in_float64(_are_valid, *lax.stop_gradient((rows, coef)), broadcasts=True)

        def one(rows: Rows, coef: jax.Array, dispersion: jax.Array, is_valid: jax.Array) -> PyTree:
            values = formula(_gated(is_valid, coef), rows, _gated(is_valid, dispersion))
            return jax.tree.map(lambda a: masked(is_valid, a, jnp.nan).astype(dtype), values)

        return each_problem(one, rows.row_axis, rows, coef, dispersion, is_valid), is_valid

    values, is_valid = in_float64(for_each, rows, coef, dispersion)
    return values, ~is_valid.all()


def _are_valid(rows: Rows, coef: jax.Array) -> jax.Array:
    """A bad value shows in the sum of squares, which is needed anyway. But so does an overflow."""
    is_finite = jnp.isfinite(row_sums.squares(rows, coef[..., None]))[..., 0]

    def by_rows() -> jax.Array:
        w = rows.cleaned()[2]
        return is_finite | ((w == rows.weights()) & (w >= 0)).all(-1)

    return lax.cond(is_finite.all(), lambda: is_finite, by_rows)


def _gated(is_valid: jax.Array, values: jax.Array) -> jax.Array:
    """The same values, through which a failed problem's NaN cannot reach a gradient."""
    return lax.stop_gradient(values) + tangent_only(masked(is_valid, values))
