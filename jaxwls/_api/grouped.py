"""`grouped`: a fit for each group of rows."""

from .._inputs import arguments, labels, options
from .._inputs.pytorch.decorators import graph_break
from .._inputs.types import ArrayLike
from .covariances import Cluster, NeweyWest
from .fit import checked_fit
from .fit_result import Fit


@graph_break
def grouped(
    X: ArrayLike,
    y: ArrayLike,
    w: ArrayLike | None = None,
    *,
    groups: ArrayLike,
    num_groups: int | None = None,
    cov: str | Cluster | NeweyWest | None = "classical",
    ridge: ArrayLike = 0.0,
    intercept: bool = False,
    multi_target: bool = False,
    check: bool = True,
) -> Fit:
    """One `fit` for each group of rows, without padding the groups to one length.

    Args:
        X, y, w, ridge, intercept, multi_target, check: as for `solve`. All groups have one ridge.
        groups: `(..., n)` ids from 0 to `num_groups − 1`, in any order. A group may be empty.
            Or text, dates or categories: the result's `groups` lists them in the order of its fits.
        num_groups: by default, one more than the largest id on a row with weight. It must be given
            if `groups` is traced, or if it exceeds n by more than 100,000.
        cov: as for `fit`.

    Returns:
        A `Fit` whose last batch axis runs over the groups.

    >>> import jaxwls
    >>> jaxwls.grouped([[1], [1], [1], [1]], [2, 10, 4, 20], groups=[0, 1, 0, 1]).coef.round(9)
    array([[ 3.],
           [15.]])
    """
    rows: dict[str, object] = {"X": X, "y": y, "w": w}
    ids, given = labels.group_ids(groups, rows), arguments.data(X, y, w, ridge)
    values, count = labels.counted(ids, given.w, num_groups)
    given = given._replace(groups=values).with_missing_labels(ids.is_missing)
    form = options.form(intercept, multi_target, count)
    names = None if ids.names is None else tuple(ids.names)
    return checked_fit(rows, given, form, cov, check, names)
