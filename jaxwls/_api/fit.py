"""`fit`: a solution with its statistics."""

import jax
import jax.numpy as jnp

from .._core import verdicts
from .._core.layouts import dense
from .._core.problem import Problem
from .._core.solution import Complete
from .._inputs import alignment, arguments, eager, labels, options, shapes
from .._inputs.arguments import Data
from .._inputs.dispatch import entry_point
from .._inputs.options import Form
from .._inputs.problems import to_problem
from .._inputs.pytorch.decorators import graph_break
from .._inputs.types import ArrayLike
from .._solver.entry import with_solution
from .._statistics.estimates import Estimates, estimate
from .._statistics.sandwich import Autocorrelated, Clustered, Covariance
from . import covariances
from .covariances import Cluster, NeweyWest
from .fit_result import Fit


@graph_break
def fit(
    X: ArrayLike,
    y: ArrayLike,
    w: ArrayLike | None = None,
    *,
    cov: str | Cluster | NeweyWest | None = "classical",
    ridge: ArrayLike = 0.0,
    intercept: bool = False,
    multi_target: bool = False,
    check: bool = True,
) -> Fit:
    """`solve`, with standard errors, intervals, predictions and the other statistics of a `Fit`.

    The conventions are those of R's `lm` and `sandwich`, but a row with `w = 0` is absent from
    every statistic.

    Args:
        X, y, w, ridge, intercept, multi_target, check: as for `solve`.
        cov: "classical", "HC0" to "HC3", `Cluster(ids)`, `Cluster(ids, second_ids)`,
            `NeweyWest(lags)`, or None to leave out all that is p × p.

    Returns:
        A `Fit` with the batch axes of the arguments.

    >>> import jaxwls
    >>> line = jaxwls.fit([[0], [1], [2], [3]], [1, 3, 2, 6], [1, 2, 3, 4], intercept=True)
    >>> line.coef.round(3), line.stderr.round(3)
    (array([0.5, 1.6]), array([1.768, 0.791]))
    """
    given, form = arguments.data(X, y, w, ridge), options.form(intercept, multi_target)
    return checked_fit({"X": X, "y": y, "w": w}, given, form, cov, check)


def checked_fit(
    rows: dict[str, object],
    given: Data,
    form: Form,
    cov: str | Cluster | NeweyWest | None,
    check: bool,
    group_names: tuple | None = None,
) -> Fit:
    """`rows` are X, y and w as the user passed them, with their labels."""
    if isinstance(cov, Cluster):
        given, cov = _with_clusters(given, cov, rows), None
    estimates = eager.run(_fit, given, form, check, cov=covariances.checked(cov))
    return Fit(estimates, alignment.column_names(rows["X"]), group_names)


def _with_clusters(given: Data, cov: Cluster, rows: dict[str, object]) -> Data:
    first = labels.cluster_ids(cov.ids, rows)
    given = given._replace(clusters=first.values).with_missing_labels(first.is_missing)
    if cov.second_ids is None:
        return given
    second = labels.cluster_ids(cov.second_ids, rows)
    return given._replace(second_clusters=second.values).with_missing_labels(second.is_missing)


@entry_point
def _fit(given: Data, *, form: Form, cov: str | NeweyWest | None, fast_path_only: bool) -> tuple:
    """If there are `given.clusters`, they take the place of `cov`."""
    problem, *ways = to_problem(
        given, form, clusters=(given.clusters, 1), second_clusters=(given.second_clusters, 1)
    )
    for ids in jax.tree.leaves((given.clusters, given.second_clusters)):
        shapes.per_row("the cluster ids", ids, problem.rows.X)
    ways = jax.tree.leaves(ways)
    for ids in ways:
        problem = _with_batch_of(ids, problem)
    kind: Covariance | None = Autocorrelated(cov.lags) if isinstance(cov, NeweyWest) else cov

    def finish(problem: Problem, solution: Complete, ways: list[jax.Array]) -> Estimates:
        return estimate(problem, solution, Clustered(ways) if ways else kind, form.multi_target)

    is_robust = bool(ways) or cov not in (None, "classical")
    allow_dual = cov is None and not ways  # a covariance is p × p
    found = with_solution(
        finish,
        problem,
        ways,
        uses_residuals=is_robust,
        allow_dual=allow_dual,
        fast_path_only=fast_path_only,
    )
    return found, verdicts.has_failed(found.status).any()


def _with_batch_of(ids: jax.Array, problem: Problem) -> Problem:
    """The clusters may have batch axes that no other argument has."""
    y, own = problem.rows.y, ids.shape[:-1] + (1,) * (problem.rows.groups is not None)
    shape = jnp.broadcast_shapes(y.shape[:-2], own) + y.shape[-2:]
    return problem if shape == y.shape else problem.with_rows(y=jnp.broadcast_to(dense(y), shape))
