"""The score and the Hessian from their formulas, to compare with those from autodiff."""

from typing import Any

from . import _model

__all__ = ["hessian", "score"]


def score(coef: Any, X: Any, y: Any, w: Any = None, *, dispersion: Any = 1.0) -> Any:
    """X'W(y − Xβ)/φ, with the arguments of `jaxwls.log_likelihood`."""
    return _model.evaluate(_model.score_formula, coef, X, y, w, dispersion)


def hessian(coef: Any, X: Any, y: Any, w: Any = None, *, dispersion: Any = 1.0) -> Any:
    """−X'WX/φ, with the arguments of `jaxwls.log_likelihood`."""
    return _model.evaluate(_model.hessian_formula, coef, X, y, w, dispersion)
