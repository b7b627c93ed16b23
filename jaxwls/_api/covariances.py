"""`Cluster` and `NeweyWest`, and what the option `cov` may be."""

import dataclasses

import jax

from .._inputs.options import whole_number
from .._inputs.pytorch.decorators import container
from .._inputs.types import ArrayLike
from .._jax.records import static
from .._statistics.sandwich import HETEROSKEDASTIC


@container
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Cluster:
    """`cov=Cluster(ids)`: errors may be correlated between rows that have the same id.

    Args:
        ids: `(..., n)`: any integers, or labels of any kind in a NumPy array, list or series.
        second_ids: a second way to cluster the rows, such as years beside firms.

    With G clusters (the smaller G, of two), tests and intervals have G − 1 degrees of freedom.

    >>> import jaxwls
    >>> by_site = jaxwls.Cluster(["a", "a", "b", "b"])
    >>> jaxwls.fit([[1], [1], [1], [1]], [1, 3, 5, 7], cov=by_site).stderr.round(9)
    array([2.])
    """

    ids: ArrayLike
    second_ids: ArrayLike | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class NeweyWest:
    """`cov=NeweyWest(lags)`: errors may be correlated between rows that are close in time.

    Args:
        lags: how far apart such rows may be. A row with zero weight is a gap in time.

    >>> import jaxwls
    >>> jaxwls.fit([[1], [1], [1], [1]], [1, 3, 5, 7], cov=jaxwls.NeweyWest(1)).stderr.round(9)
    array([1.25])
    """

    lags: int = static()


def checked(cov: str | NeweyWest | None) -> str | NeweyWest | None:
    """Any `cov` but a `Cluster`, as a hashable option."""
    if isinstance(cov, NeweyWest):
        return NeweyWest(whole_number("lags", cov.lags, 0))
    if cov is not None and not (isinstance(cov, str) and cov in ("classical", *HETEROSKEDASTIC)):
        raise ValueError(
            "cov must be 'classical', 'HC0', 'HC1', 'HC2', 'HC3', Cluster(ids), NeweyWest(lags) "
            f"or None, not {cov!r}"
        )
    return cov


def checked_without_rows(cov: str | None, function: str) -> str | None:
    if cov is not None and not (isinstance(cov, str) and cov == "classical"):
        raise ValueError(
            f"{function} keeps no residuals, so cov must be 'classical' or None, not {cov!r}"
        )
    return cov
