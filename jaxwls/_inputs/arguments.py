"""The arrays of a call, before they are traced."""

from typing import NamedTuple

import numpy as np

from . import alignment, frames
from .kinds import Accepted, accept
from .types import ArrayLike


class Data(NamedTuple):
    """As the user shaped them."""

    X: Accepted
    y: Accepted
    w: Accepted = None
    ridge: Accepted = None
    groups: Accepted = None
    Z: Accepted = None
    clusters: Accepted = None
    second_clusters: Accepted = None
    is_unlabelled: Accepted = None  # for each row, whether its group or cluster is missing
    rank_tolerance: Accepted = None  # a float, if it is not that of X's dtype

    def with_missing_labels(self, is_missing: np.ndarray | None) -> "Data":
        if is_missing is None:
            return self
        earlier = False if self.is_unlabelled is None else self.is_unlabelled
        return self._replace(is_unlabelled=is_missing | earlier)


def data(
    X: ArrayLike,
    y: ArrayLike,
    w: ArrayLike | None = None,
    ridge: ArrayLike | None = None,
    Z: ArrayLike | None = None,
) -> Data:
    if X is None or y is None:
        raise TypeError(f"{'X' if X is None else 'y'} must be an array, but is None")
    alignment.same_names(alignment.labelled_entries(ridge), alignment.column_names(X))
    tolerance = frames.coarse_tolerance(X)
    X, y, w, Z = accept(X=X, y=y, w=w, Z=Z)
    return Data(X, y, w, accept_ridge(ridge), Z=Z, rank_tolerance=tolerance)


def accept_ridge(ridge: ArrayLike | None) -> Accepted:
    """None for no ridge, which saves its work."""
    if type(ridge) is int or type(ridge) is float:
        return float(ridge) or None
    return accept(ridge=ridge)[0]
