"""`fit_variance`: learn the weights along with the coefficients."""

from typing import TYPE_CHECKING, NamedTuple

from .._core import verdicts
from .._estimators import variance
from .._estimators.variance import Search
from .._inputs import alignment, arguments, bad_values, options, shapes
from .._inputs.arguments import Data
from .._inputs.dispatch import entry_point
from .._inputs.kinds import owned
from .._inputs.options import Form
from .._inputs.problems import result_dtype, to_problem
from .._inputs.pytorch.decorators import graph_break
from .._inputs.types import Array, ArrayLike
from .fit_result import Fit

if TYPE_CHECKING:
    import optax


class VarianceFit(NamedTuple):
    """The result of `fit_variance`, with the batch axes first."""

    gamma: Array  # (..., m)
    weights: Array  # exp(Zγ), times w if that was given; (..., n)
    dispersion: Array  # the one that maximises the method's likelihood
    log_likelihood: Array  # the method's, at the optimum
    fit: Fit  # with those weights, treated as known
    converged: Array


@graph_break
def fit_variance(
    X: ArrayLike,
    y: ArrayLike,
    Z: ArrayLike,
    *,
    method: str = "reml",
    optimizer: "optax.GradientTransformation | None" = None,
    max_steps: int | None = None,
    w: ArrayLike | None = None,
    ridge: ArrayLike = 0.0,
    intercept: bool = False,
    check: bool = True,
) -> VarianceFit:
    """Fit y on X with weights that are estimated too, as `log w = Zγ`.

    The result is differentiable at the optimum, without unrolling the optimiser.

    Args:
        X, y, ridge, intercept, check: as for `solve`, with one target.
        Z: `(..., n, m)`. It needs no constant column, since the dispersion plays that part.
        method: "reml" or "ml".
        optimizer: an optax optimiser; L-BFGS by default. It sees standardised Z and the
            log-likelihood per row. Reuse one object, as each new one is compiled.
        max_steps: by default 200 for L-BFGS, and 10,000 for an optimiser that was passed.
        w: known factors of the weights. Zero marks padding.

    Returns:
        A `VarianceFit`. Always look at its `converged`.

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
    search = Search(method, optimizer, options.whole_number("max_steps", max_steps, 0))
    given, form = arguments.data(X, y, w, ridge, Z), options.form(intercept, False)
    found, failed = _fit_variance(given, form=form, search=search)
    bad_values.check(check, failed, given, form)
    return VarianceFit(
        gamma=owned(found.gamma),
        weights=owned(found.weights),
        dispersion=owned(found.dispersion),
        log_likelihood=owned(found.log_likelihood),
        fit=Fit(found.estimates, alignment.column_names(X)),
        converged=found.converged,
    )


@entry_point
def _fit_variance(given: Data, *, form: Form, search: Search) -> tuple:
    X, Z = shapes.matrix("X", given.X), shapes.matrix("Z", given.Z, "m")
    if Z.shape[-2] != X.shape[-2] or Z.shape[-1] == 0:
        raise ValueError(
            f"Z must have shape (..., {X.shape[-2]}, m), m > 0, to match X of shape {X.shape}, but "
            f"has shape {Z.shape}"
        )
    problem, Z = to_problem(given, form, Z=(Z, 2))
    problem = problem.replace(dtype=result_dtype(X, problem.rows.y, problem.rows.w, Z))
    found = variance.fit_variance(problem, Z, search)
    return found, verdicts.has_failed(found.estimates.status).any()
