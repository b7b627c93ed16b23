"""`check_derivatives`: autodiff against the closed forms."""

from collections.abc import Callable
from typing import NamedTuple

import jax

from .. import _model
from .._core.masking import divide
from .._core.rows import Rows
from .._inputs.pytorch.decorators import graph_node
from .._inputs.types import Array, ArrayLike
from .likelihood import evaluate

TOLERANCE = 1e-10  # a million times float64's rounding, which leaves room for any number of rows


class DerivativeCheck(NamedTuple):
    """How far autodiff is from the closed forms, relative to the size of the terms they sum."""

    score_error: Array
    hessian_error: Array
    ok: Array  # for each problem, whether both errors are below 1e-10


@graph_node("check_derivatives", returns=DerivativeCheck)
def check_derivatives(
    coef: ArrayLike,
    X: ArrayLike,
    y: ArrayLike,
    w: ArrayLike | None = None,
    *,
    dispersion: ArrayLike = 1.0,
) -> DerivativeCheck:
    """Compare `score` and `hessian` with those of `jaxwls.closed_form`, before any rounding.

    Args:
        coef, X, y, w, dispersion: as for `log_likelihood`.

    Returns:
        A `DerivativeCheck` with one entry for each problem.

    >>> import jaxwls
    >>> bool(jaxwls.check_derivatives([4], [[1], [1], [1]], [2, 4, 10], [1, 2, 1]).ok)
    True
    """
    of_score, of_hessian = evaluate(_errors, coef, X, y, w, dispersion)
    return DerivativeCheck(of_score, of_hessian, (of_score < TOLERANCE) & (of_hessian < TOLERANCE))


def _errors(coef: jax.Array, rows: Rows, dispersion: jax.Array) -> tuple[jax.Array, jax.Array]:
    args, sizes = (
        (coef, rows, dispersion),
        rows.replace(X=abs(rows.design()), y=abs(rows.targets())),
    )
    without_cancellation = -abs(coef), sizes, dispersion

    def error(automatic: Callable, formula: Callable) -> jax.Array:
        gap = abs(automatic(*args) - formula(*args))
        return divide(gap, abs(formula(*without_cancellation))).max(initial=0)

    return error(_model.score, _model.score_formula), error(_model.hessian, _model.hessian_formula)
