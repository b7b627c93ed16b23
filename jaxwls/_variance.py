"""`fit_variance`: learn the weights along with the coefficients."""

from typing import Any, NamedTuple

from . import _arguments, _bad_values
from ._arguments import Data, Form
from ._arrays import entry_point, frames, owned
from ._result import Fit
from ._statistics import variance
from ._statistics.variance import Search


class VarianceFit(NamedTuple):
    """The result of `fit_variance`, with the batch axes first."""

    gamma: Any  # (..., m)
    weights: Any  # exp(Zγ), times w if that was given; (..., n)
    dispersion: Any  # the method's estimate: rss / nobs for "ml", rss / df_resid for "reml"
    log_likelihood: Any  # the method's, at the optimum
    fit: Fit  # with those weights, treated as known
    converged: Any


@entry_point
def _fit_variance(given: Data, *, form: Form, search: Search) -> tuple:
    X, Z = _arguments.matrix("X", given.X), _arguments.matrix("Z", given.Z, "m")
    if Z.shape[-2] != X.shape[-2] or Z.shape[-1] == 0:
        raise ValueError(
            f"Z must have shape (..., {X.shape[-2]}, m), m > 0, to match X of shape {X.shape}, but "
            f"has shape {Z.shape}"
        )
    problem, Z = _arguments.to_problem(given, form, Z=(Z, 2))
    problem = problem.replace(single=_arguments.is_single(X, problem.y, problem.w, Z))
    found = variance.fit_variance(problem, Z, search)
    return found, _bad_values.any_invalid(found.estimates.status)


def fit_variance(
    X: Any,
    y: Any,
    Z: Any,
    *,
    method: str = "reml",
    optimizer: Any = None,
    max_steps: int | None = None,
    w: Any = None,
    ridge: Any = 0.0,
    intercept: bool = False,
    check: bool = True,
) -> VarianceFit:
    """Fit y on X with weights that are estimated too, as `log w = Zγ`.

    The result is differentiable at the optimum, without unrolling the optimiser.

    Args:
        Z: `(..., n, m)`. It needs no constant column, since the dispersion plays that part.
        method: "reml" or "ml".
        optimizer: an optax optimiser; L-BFGS by default. It sees standardised Z and the
            log-likelihood per row. Reuse one object, as each new one is compiled.
        max_steps: by default 200 for L-BFGS, and 10,000 for an optimiser that was passed.
        w: known factors of the weights. Zero marks padding.

    The other arguments are those of `solve`. Always look at `converged`.

    >>> import jaxwls
    >>> noisy = [[0], [0], [0], [0], [1], [1], [1], [1]]
    >>> found = jaxwls.fit_variance([[1]] * 8, [1, -1, 1, -1, 2, -2, 2, -2], noisy, method="ml")
    >>> found.weights.round(6)
    array([1.  , 1.  , 1.  , 1.  , 0.25, 0.25, 0.25, 0.25])
    """
    if not isinstance(method, str) or method not in ("reml", "ml"):
        raise ValueError(f"method must be 'reml' or 'ml', not {method!r}")
    if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"optimizer must be one such as optax.adam(0.1), not {optimizer!r}")
    if Z is None:
        raise TypeError("Z must be an array, but is None")
    if max_steps is None:
        max_steps = 200 if optimizer is None else 10_000
    search = Search(method, optimizer, _arguments.whole_number("max_steps", max_steps, 0))
    given, form = _arguments.data(X, y, w, ridge, Z), _arguments.form(intercept, False)
    (*arrays, estimates, converged), failed = _fit_variance(given, form=form, search=search)
    _bad_values.check(check, failed, given, form)
    return VarianceFit(*owned(arrays), Fit(estimates, frames.column_names(X)), converged)  # type: ignore[call-arg]
