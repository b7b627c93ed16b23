"""`fit`, `grouped`, `rolling` and `diagnostics`: solutions with their statistics."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from . import _arguments, _bad_values, _eager
from ._arguments import Data, Form
from ._arrays import accept, entry_point, frames, is_known, owned, to_host
from ._problem import Problem, Solution
from ._result import Fit
from ._solver.frozen import with_solution
from ._statistics import influence
from ._statistics.estimates import Estimates, estimate, output_for
from ._statistics.influence import Diagnostics
from ._statistics.rolling import fit_windows
from ._statistics.sandwich import HETEROSKEDASTIC, Cluster, NeweyWest


def _covariance(cov: Any, rows: dict[str, Any]) -> tuple[Any, Any]:
    """`cov` as a hashable option, and a cluster's ids."""
    if isinstance(cov, Cluster):
        ids = _arguments.labels("the cluster ids", cov.ids, **rows)
        if isinstance(ids, np.ndarray):
            if ids.dtype.kind == "f" and np.isnan(ids).any():
                raise ValueError("the cluster ids hold NaN; give every row a label")
            ids = np.unique(ids, return_inverse=True)[1].reshape(ids.shape).astype(np.int32)
        if np.ndim(ids) == 0:
            raise ValueError(f"the cluster ids must have shape (..., n), but are {ids!r}")
        return Cluster, accept(ids=ids)[0]
    if isinstance(cov, NeweyWest):
        return NeweyWest(_arguments.whole_number("lags", cov.lags, 0)), None
    if cov is not None and not (isinstance(cov, str) and cov in ("classical", *HETEROSKEDASTIC)):
        raise ValueError(
            "cov must be 'classical', 'HC0', 'HC1', 'HC2', 'HC3', Cluster(ids), NeweyWest(lags) "
            f"or None, not {cov!r}"
        )
    return cov, None


def without_rows(cov: Any, function: str) -> str | None:
    if cov is not None and not (isinstance(cov, str) and cov == "classical"):
        raise ValueError(
            f"{function} keeps no residuals, so cov must be 'classical' or None, not {cov!r}"
        )
    return cov


@entry_point
def _fit(given: Data, *, form: Form, cov: Any) -> tuple:
    problem, ids = _arguments.to_problem(given, form, clusters=(given.clusters, 1))
    if ids is not None:
        _arguments.per_row("the cluster ids", given.clusters, problem.X)
        own = ids.shape[:-1] + (1,) * (given.groups is not None)  # may be the only batch axes
        batch = jnp.broadcast_shapes(problem.y.shape[:-2], own)
        problem = problem.replace(y=jnp.broadcast_to(problem.y, batch + problem.y.shape[-2:]))

    def finish(problem: Problem, solution: Solution, ids: Array | None) -> Estimates:
        return estimate(problem, solution, cov if ids is None else Cluster(ids), form.multi_target)

    estimates = with_solution(finish, problem, ids, full=True, basis=cov is not None)
    return estimates, _bad_values.any_invalid(estimates.status)


def _checked_fit(rows: dict[str, Any], given: Data, form: Form, cov: Any, check: bool) -> Fit:
    cov, ids = _covariance(cov, rows)
    estimates = _eager.run(_fit, given._replace(clusters=ids), form, check, cov=cov)
    return Fit(estimates, frames.column_names(rows["X"]))


def fit(
    X: Any,
    y: Any,
    w: Any = None,
    *,
    cov: str | Cluster | NeweyWest | None = "classical",
    ridge: Any = 0.0,
    intercept: bool = False,
    multi_target: bool = False,
    check: bool = True,
) -> Fit:
    """`solve`, with standard errors, intervals, predictions and the other statistics of a `Fit`.

    `cov` is "classical", "HC0" to "HC3", `Cluster(ids)`, `NeweyWest(lags)`, or None to leave out
    all that is p × p. The other arguments are those of `solve`.

    >>> import jaxwls
    >>> line = jaxwls.fit([[0], [1], [2], [3]], [1, 3, 2, 6], [1, 2, 3, 4], intercept=True)
    >>> line.coef.round(3), line.stderr.round(3)
    (array([0.5, 1.6]), array([1.768, 0.791]))
    """
    given, form = _arguments.data(X, y, w, ridge), _arguments.form(intercept, multi_target)
    return _checked_fit({"X": X, "y": y, "w": w}, given, form, cov, check)


def _count_groups(groups: Any, w: Any) -> int:
    if not is_known(groups):
        raise ValueError("under jit or vmap, pass num_groups: it decides the shape of the result")
    ids = to_host(groups)
    if w is not None and is_known(w) and np.shape(w)[-1:] == ids.shape[-1:]:
        ids = np.where(to_host(w) != 0, ids, 0)  # padding adds no group
    return max(int(ids.max(initial=0)), 0) + 1


def grouped(
    X: Any,
    y: Any,
    w: Any = None,
    *,
    groups: Any,
    num_groups: int | None = None,
    cov: str | Cluster | NeweyWest | None = "classical",
    ridge: Any = 0.0,
    intercept: bool = False,
    multi_target: bool = False,
    check: bool = True,
) -> Fit:
    """One `fit` for each group of rows. The groups are the last batch axis of the result.

    `groups` is `(..., n)`, with ids from 0 to `num_groups − 1` in any order. `num_groups` is by
    default the largest id plus one, and must be given if `groups` is traced.

    >>> import jaxwls
    >>> jaxwls.grouped([[1], [1], [1], [1]], [2, 10, 4, 20], groups=[0, 1, 0, 1]).coef.round(9)
    array([[ 3.],
           [15.]])
    """
    rows = {"X": X, "y": y, "w": w}
    groups = _arguments.labels("groups", groups, **rows)
    if groups is None or (isinstance(groups, np.ndarray) and groups.dtype.kind not in "biu"):
        raise TypeError(
            "groups must be integers from 0; numpy.unique(labels, return_inverse=True) makes them"
        )
    given = _arguments.data(X, y, w, ridge)._replace(groups=accept(groups=groups)[0])
    if num_groups is None:
        num_groups = _count_groups(given.groups, given.w)
    count = _arguments.whole_number("num_groups", num_groups, 1)
    if isinstance(groups, np.ndarray) and groups.itemsize == 8:
        given = given._replace(
            groups=groups.clip(None, count).astype(np.int64).clip(-1).astype(np.int32)
        )
    return _checked_fit(rows, given, _arguments.form(intercept, multi_target, count), cov, check)


@entry_point
def _rolling(
    given: Data, decay: Array, *, form: Form, window: int | None, cov: str | None
) -> tuple:
    decay = _arguments.real("decay", decay)
    if decay.ndim:
        raise ValueError(f"decay must be a scalar, but has shape {decay.shape}; vmap over it")
    (problem,) = _arguments.to_problem(given, form)
    estimates = fit_windows(problem, decay, window=window, cov=cov, multi_target=form.multi_target)
    return estimates, _bad_values.any_invalid(estimates.status)


def rolling(
    X: Any,
    y: Any,
    w: Any = None,
    *,
    window: int | None = None,
    decay: Any = 1.0,
    cov: str | None = "classical",
    ridge: Any = 0.0,
    intercept: bool = False,
    multi_target: bool = False,
    check: bool = True,
) -> Fit:
    """One `fit` for each time t. Time is the last batch axis of the result, of length n.

    The fit at t uses the rows `t − window < i ≤ t`, or all `i ≤ t` if `window` is None, with the
    weights `w[i] · decay^(t − i)`. `decay` is in (0, 1], and differentiable. The first windows are
    short, and their `status` tells when they are too short.

    >>> import jaxwls
    >>> jaxwls.rolling([[1], [1], [1], [1]], [2, 4, 6, 10], window=2).coef[:, 0].round(9)
    array([2., 3., 5., 8.])
    """
    given, form = _arguments.data(X, y, w, ridge), _arguments.form(intercept, multi_target)
    window = None if window is None else _arguments.whole_number("window", window, 1)
    (decay,) = accept(decay=float(decay) if type(decay) is int else decay)
    if check or type(decay) is float:
        _bad_values.require("decay", decay, "above 0 and at most 1", lambda a: (a > 0) & (a <= 1))
    cov = without_rows(cov, "rolling")
    estimates, failed = _rolling(given, decay, form=form, window=window, cov=cov)
    _bad_values.check(check, failed, given, form)
    return Fit(estimates, frames.column_names(X))


@entry_point
def _diagnostics(given: Data, *, form: Form) -> tuple:
    def finish(problem: Problem, solution: Solution) -> tuple:
        output = output_for(problem, solution, form.multi_target)
        found = influence.diagnose(problem, solution)
        rounded = (output(a, name != "leverage") for name, a in found._asdict().items())
        return Diagnostics(*rounded), _bad_values.any_invalid(solution.status)

    return with_solution(finish, *_arguments.to_problem(given, form), full=True)


def diagnostics(
    X: Any,
    y: Any,
    w: Any = None,
    *,
    ridge: Any = 0.0,
    intercept: bool = False,
    multi_target: bool = False,
    check: bool = True,
) -> Diagnostics:
    """Fitted values, leverage and exact leave-one-out measures for each row; see `Diagnostics`.

    All are differentiable, so the leave-one-out error can be a loss for w or ridge. Unlike
    statsmodels', this leverage includes the weights. The arguments are those of `solve`.

    >>> import jaxwls
    >>> rows = jaxwls.diagnostics([[0], [1], [2], [3]], [1, 3, 2, 6], [1, 2, 3, 4], intercept=True)
    >>> rows.leverage.round(9)
    array([0.5, 0.4, 0.3, 0.8])
    """
    given, form = _arguments.data(X, y, w, ridge), _arguments.form(intercept, multi_target)
    return owned(_eager.run(_diagnostics, given, form, check))
