"""The score and the Hessian from their formulas, to compare with those from autodiff."""

from . import _model
from ._api.likelihood import evaluate
from ._inputs.pytorch.decorators import graph_node
from ._inputs.types import Array, ArrayLike

__all__ = ["hessian", "score"]


@graph_node("closed_form.score")
def score(
    coef: ArrayLike,
    X: ArrayLike,
    y: ArrayLike,
    w: ArrayLike | None = None,
    *,
    dispersion: ArrayLike = 1.0,
) -> Array:
    """X'W(y − Xβ)/φ, which `jaxwls.score` finds by autodiff.

    Args:
        coef, X, y, w, dispersion: as for `jaxwls.log_likelihood`.

    Returns:
        `(..., p)`.

    >>> import jaxwls
    >>> jaxwls.closed_form.score([4], [[1], [1], [1]], [2, 4, 10], [1, 2, 1])
    array([4.])
    """
    return evaluate(_model.score_formula, coef, X, y, w, dispersion)


@graph_node("closed_form.hessian")
def hessian(
    coef: ArrayLike,
    X: ArrayLike,
    y: ArrayLike,
    w: ArrayLike | None = None,
    *,
    dispersion: ArrayLike = 1.0,
) -> Array:
    """−X'WX/φ, which `jaxwls.hessian` finds by autodiff.

    Args:
        coef, X, y, w, dispersion: as for `jaxwls.log_likelihood`.

    Returns:
        `(..., p, p)`.

    >>> import jaxwls
    >>> jaxwls.closed_form.hessian([4], [[1], [1], [1]], [2, 4, 10], [1, 2, 1])
    array([[-4.]])
    """
    return evaluate(_model.hessian_formula, coef, X, y, w, dispersion)
