"""`rolling`: a fit for each window of a series."""

import jax

from .._core import verdicts
from .._estimators.rolling import fit_windows
from .._estimators.window_blocks import Options
from .._inputs import alignment, arguments, bad_values, options, shapes
from .._inputs.arguments import Data
from .._inputs.dispatch import entry_point
from .._inputs.kinds import accept
from .._inputs.options import Form
from .._inputs.problems import to_problem
from .._inputs.pytorch.decorators import graph_break
from .._inputs.types import ArrayLike
from . import covariances
from .fit_result import Fit


@graph_break
def rolling(
    X: ArrayLike,
    y: ArrayLike,
    w: ArrayLike | None = None,
    *,
    window: int | None = None,
    decay: ArrayLike = 1.0,
    cov: str | None = "classical",
    ridge: ArrayLike = 0.0,
    intercept: bool = False,
    multi_target: bool = False,
    check: bool = True,
) -> Fit:
    """One `fit` for each time t, at a cost that does not depend on the window's length.

    The first windows are short, and their `status` tells when they are too short. Nothing is ever
    subtracted, so a row that has left a window leaves no trace in it.

    Args:
        X, y, w, ridge, intercept, multi_target, check: as for `solve`. The rows are in time order.
        window: the fit at t uses the rows `t − window < i ≤ t`; with None, all `i ≤ t`.
        decay: a scalar in (0, 1]. Row i has the weight `w[i] · decay^(t − i)`. Differentiable.
        cov: "classical", or None to leave out all that is p × p.

    Returns:
        A `Fit` whose last batch axis runs over the n times.

    >>> import jaxwls
    >>> jaxwls.rolling([[1], [1], [1], [1]], [2, 4, 6, 10], window=2).coef[:, 0].round(9)
    array([2., 3., 5., 8.])
    """
    given, form = arguments.data(X, y, w, ridge), options.form(intercept, multi_target)
    window = None if window is None else options.whole_number("window", window, 1)
    (decay,) = accept(decay=float(decay) if type(decay) is int else decay)
    if check or type(decay) is float:
        bad_values.require("decay", decay, "above 0 and at most 1", lambda a: (a > 0) & (a <= 1))
    cov = covariances.checked_without_rows(cov, "rolling")
    estimates, failed = _rolling(given, decay, form=form, window=window, cov=cov)
    bad_values.check(check, failed, given, form)
    return Fit(estimates, alignment.column_names(X))


@entry_point
def _rolling(
    given: Data, decay: jax.Array, *, form: Form, window: int | None, cov: str | None
) -> tuple:
    decay = shapes.real("decay", decay)
    if decay.ndim:
        raise ValueError(f"decay must be a scalar, but has shape {decay.shape}; vmap over it")
    (problem,) = to_problem(given, form)
    estimates = fit_windows(problem, decay, Options(window, cov, form.multi_target))
    return estimates, verdicts.has_failed(estimates.status).any()
