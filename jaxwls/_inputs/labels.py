"""The labels of groups and clusters."""

import numpy as np

from . import frames
from .kinds import Accepted, accept, is_known, to_host
from .options import whole_number

# Ids this far beyond the number of rows are names, such as dates, and would fill memory with empty
# fits. Five-digit codes still pass.
MOST_SPARE_GROUPS = 100_000


def _as_labels(name: str, value: Accepted, rows: dict[str, object]) -> Accepted:
    """Ids for the `rows`, without turning integers into floats."""
    if frames.is_frame(value):
        frames.check_indexes(rows | {name: value})
        return frames.labels(name, value)
    return np.asarray(value) if isinstance(value, list | tuple | range) else value


def cluster_ids(ids: object, rows: dict[str, object]) -> Accepted:
    """`rows` are the call's other arguments that have rows, by name."""
    found = _as_labels("the cluster ids", ids, rows)
    if isinstance(found, np.ndarray):
        if found.dtype.kind == "f" and np.isnan(found).any():
            raise ValueError("the cluster ids hold NaN; give every row a label")
        found = np.unique(found, return_inverse=True)[1].reshape(found.shape).astype(np.int32)
    if np.ndim(found) == 0:
        raise ValueError(f"the cluster ids must have shape (..., n), but are {found!r}")
    return accept(ids=found)[0]


def group_ids(groups: object, rows: dict[str, object]) -> Accepted:
    found = _as_labels("groups", groups, rows)
    if found is None or (isinstance(found, np.ndarray) and found.dtype.kind not in "biu"):
        raise TypeError(
            "groups must be integers from 0; numpy.unique(labels, return_inverse=True) makes them"
        )
    return accept(groups=found)[0]


def counted(ids: Accepted, w: Accepted, num_groups: int | None) -> tuple[Accepted, int]:
    """The ids, such that JAX cannot wrap a large one into range, and the number of groups."""
    count = whole_number("num_groups", _count(ids, w) if num_groups is None else num_groups, 1)
    if isinstance(ids, np.ndarray) and ids.itemsize == 8:
        ids = ids.clip(None, count).astype(np.int64).clip(-1).astype(np.int32)
    return ids, count


def _count(ids: Accepted, w: Accepted) -> int:
    if not is_known(ids):
        raise ValueError("under jit or vmap, pass num_groups: it decides the shape of the result")
    ids = to_host(ids)
    if w is not None and is_known(w) and np.shape(w)[-1:] == ids.shape[-1:]:
        ids = np.where(to_host(w) != 0, ids, 0)  # padding adds no group
    largest, rows = int(ids.max(initial=0)), ids.shape[-1] if ids.ndim else 0
    if largest >= rows + MOST_SPARE_GROUPS:
        raise ValueError(
            f"groups holds the id {largest:,} but has {rows:,} rows, and each id from 0 gets a "
            "fit. Number the groups with numpy.unique(groups, return_inverse=True)[1], or pass "
            "num_groups if you want that many"
        )
    return largest + 1
