"""The arrays of a call, before they are traced."""

from typing import NamedTuple

from . import frames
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


def data(
    X: ArrayLike,
    y: ArrayLike,
    w: ArrayLike | None = None,
    ridge: ArrayLike | None = None,
    Z: ArrayLike | None = None,
) -> Data:
    if X is None or y is None:
        raise TypeError(f"{'X' if X is None else 'y'} must be an array, but is None")
    frames.same_names(frames.labelled_entries(ridge), frames.column_names(X))
    X, y, w, Z = accept(X=X, y=y, w=w, Z=Z)
    return Data(X, y, w, accept_ridge(ridge), Z=Z)


def accept_ridge(ridge: ArrayLike | None) -> Accepted:
    """None for no ridge, which saves its work."""
    if type(ridge) is int or type(ridge) is float:
        return float(ridge) or None
    return accept(ridge=ridge)[0]
