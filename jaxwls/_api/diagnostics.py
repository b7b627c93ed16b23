"""`diagnostics`: measures for each row."""

from typing import NamedTuple

import jax

from .._core import verdicts
from .._core.problem import Problem
from .._core.solution import Complete
from .._inputs import arguments, eager, options
from .._inputs.arguments import Data
from .._inputs.dispatch import entry_point
from .._inputs.kinds import owned
from .._inputs.options import Form
from .._inputs.problems import to_problem
from .._inputs.pytorch.decorators import graph_node
from .._inputs.types import Array, ArrayLike
from .._solver.entry import with_solution
from .._statistics.influence import influence
from .._statistics.output import output_for


class Diagnostics(NamedTuple):
    """One value per row, and per target if there are several; `leverage` has no target axis.

    On a row with zero weight, `fitted` and `residuals` are those of a new point and the rest is 0.
    """

    fitted: Array
    residuals: Array  # y − fitted, not weighted
    leverage: Array  # w·x'(X'WX + Λ)⁻¹x
    loo_residuals: Array  # y minus the prediction of the fit without the row
    studentized: Array  # √w·residual over its standard deviation, estimated without the row
    cooks_distance: Array


@graph_node("diagnostics", returns=Diagnostics)
def diagnostics(
    X: ArrayLike,
    y: ArrayLike,
    w: ArrayLike | None = None,
    *,
    ridge: ArrayLike = 0.0,
    intercept: bool = False,
    multi_target: bool = False,
    check: bool = True,
) -> Diagnostics:
    """Fitted values, leverage and exact leave-one-out measures for each row.

    All are differentiable, so the leave-one-out error can be a loss for w or ridge. Unlike
    statsmodels', this leverage includes the weights.

    Args:
        X, y, w, ridge, intercept, multi_target, check: as for `solve`.

    Returns:
        `Diagnostics`, each `(..., n)`. With `multi_target`, all but `leverage` are `(..., n, k)`.

    >>> import jaxwls
    >>> rows = jaxwls.diagnostics([[0], [1], [2], [3]], [1, 3, 2, 6], [1, 2, 3, 4], intercept=True)
    >>> rows.leverage.round(9)
    array([0.5, 0.4, 0.3, 0.8])
    """
    given, form = arguments.data(X, y, w, ridge), options.form(intercept, multi_target)
    return owned(eager.run(_diagnostics, given, form, check))


@entry_point
def _diagnostics(given: Data, *, form: Form, fast_path_only: bool) -> tuple:
    def finish(problem: Problem, solution: Complete) -> tuple[Diagnostics, jax.Array]:
        output, found = (
            output_for(problem, solution, form.multi_target),
            influence(problem, solution),
        )
        shown = {
            name: output.per_target(a) for name, a in found._asdict().items() if name != "leverage"
        }
        failed = ~verdicts.is_solved(solution.verdict).all()
        return Diagnostics(leverage=output.for_all_targets(found.leverage), **shown), failed

    (problem,) = to_problem(given, form)
    return with_solution(
        finish, problem, uses_residuals=True, allow_dual=True, fast_path_only=fast_path_only
    )
