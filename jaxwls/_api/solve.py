"""`solve`: the differentiable layer."""

from typing import Literal, overload

import jax

from .._core import verdicts
from .._core.problem import Problem
from .._core.solution import Solved
from .._inputs import arguments, eager, options
from .._inputs.arguments import Data
from .._inputs.dispatch import entry_point
from .._inputs.kinds import owned
from .._inputs.options import Form
from .._inputs.problems import to_problem
from .._inputs.pytorch.decorators import graph_node
from .._inputs.types import Array, ArrayLike
from .._solver import derivatives
from .._solver.entry import with_solution
from .._statistics.output import output_for


@overload
def solve(
    X: ArrayLike,
    y: ArrayLike,
    w: ArrayLike | None = ...,
    *,
    ridge: ArrayLike = ...,
    intercept: bool = ...,
    multi_target: bool = ...,
    check: bool = ...,
    return_status: Literal[False] = ...,
) -> Array: ...


@overload
def solve(
    X: ArrayLike,
    y: ArrayLike,
    w: ArrayLike | None = ...,
    *,
    ridge: ArrayLike = ...,
    intercept: bool = ...,
    multi_target: bool = ...,
    check: bool = ...,
    return_status: Literal[True],
) -> tuple[Array, Array]: ...


@graph_node("solve")
def solve(
    X: ArrayLike,
    y: ArrayLike,
    w: ArrayLike | None = None,
    *,
    ridge: ArrayLike = 0.0,
    intercept: bool = False,
    multi_target: bool = False,
    check: bool = True,
    return_status: bool = False,
) -> Array | tuple[Array, Array]:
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
            always under `jit`, `vmap` and `torch.compile`, such a problem gets NaN and
            `Status.INVALID_INPUT`.
        return_status: return `(coef, status)`.

    Returns:
        `(..., p)` or `(..., p, k)` coefficients, in the kind of array that came in.

    >>> import jaxwls
    >>> jaxwls.solve([[1, 0], [1, 1], [1, 2]], [1, 2, 2], [1, 2, 1]).round(12)
    array([1.25, 0.5 ])
    """
    given, form = arguments.data(X, y, w, ridge), options.form(intercept, multi_target)
    with_status = options.flag("return_status", return_status)
    return owned(eager.run(_solve, given, form, check, with_status=with_status))


@entry_point
def _solve(given: Data, *, form: Form, with_status: bool, fast_path_only: bool) -> tuple:
    def finish(problem: Problem, solved: Solved) -> tuple[jax.Array, jax.Array]:
        output = output_for(problem, solved, form.multi_target)
        coef = output.per_target(derivatives.coefficients(problem, solved))
        return coef, verdicts.to_status(solved.verdict)

    (problem,) = to_problem(given, form)
    coef, status = with_solution(
        finish, problem, complete=False, allow_dual=True, fast_path_only=fast_path_only
    )
    return (coef, status) if with_status else coef, verdicts.has_failed(status).any()
