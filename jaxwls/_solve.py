"""`solve`: the differentiable layer."""

from typing import Any

from jax import Array

from . import _arguments, _bad_values, _eager
from ._arguments import Data, Form
from ._arrays import entry_point, owned
from ._problem import Problem, Solution
from ._solver import derivative
from ._solver.frozen import with_solution
from ._statistics.estimates import output_for


@entry_point
def _solve(given: Data, *, form: Form, with_status: bool) -> tuple:
    def finish(problem: Problem, solution: Solution) -> tuple[Array, Array]:
        output = output_for(problem, solution, form.multi_target)
        return output(derivative.coefficients(problem, solution)), solution.status

    coef, status = with_solution(finish, *_arguments.to_problem(given, form), full=False)
    return (coef, status) if with_status else coef, _bad_values.any_invalid(status)


def solve(
    X: Any,
    y: Any,
    w: Any = None,
    *,
    ridge: Any = 0.0,
    intercept: bool = False,
    multi_target: bool = False,
    check: bool = True,
    return_status: bool = False,
) -> Any:
    """The coefficients that minimise `Σ w (y − x'β)² + Σ ridge β²`, for each problem in a batch.

    Differentiable to any order in X, y, w and ridge. Where the minimum is not unique, the result
    is the one of least norm. Unlike `numpy.polyfit`'s, these weights multiply *squared* residuals.

    Args:
        X: `(..., n, p)`. The leading axes of all arguments broadcast.
        y: `(..., n)`, or `(..., n, k)` with `multi_target`.
        w: `(..., n)` precisions. A row with `w = 0` is absent, even if it holds NaN.
        ridge: a scalar, or `(..., 1)` or `(..., p)`.
        intercept: also fit an unpenalised constant, which comes first in the result.
        multi_target: y has a last axis of targets that share X and w.
        check: raise on a negative weight or ridge, or a value that is not finite. If False, and
            always under `jit` and `vmap`, such a problem gets NaN and `Status.INVALID_INPUT`.
        return_status: return `(coef, status)`.

    Returns:
        `(..., p)` or `(..., p, k)` coefficients, in the kind of array that came in.

    >>> import jaxwls
    >>> jaxwls.solve([[1, 0], [1, 1], [1, 2]], [1, 2, 2], [1, 2, 1]).round(12)
    array([1.25, 0.5 ])
    """
    given, form = _arguments.data(X, y, w, ridge), _arguments.form(intercept, multi_target)
    with_status = _arguments.flag("return_status", return_status)
    return owned(_eager.run(_solve, given, form, check, with_status=with_status))
