"""Name the bad value behind a failed problem. This runs only once a call is known to have one."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.rows import Rows
from .arguments import Data
from .dispatch import entry_point
from .kinds import Accepted, is_known, is_tensor, is_true, to_host
from .options import Form, flag
from .problems import to_problem
from .pytorch import loading

ADVICE = "Pass check=False to get NaN and Status.INVALID_INPUT for that problem alone."
NOT_FINITE = "is not finite (NaN, infinite or missing)"


class Rule(NamedTuple):
    argument: str  # a field of `Data`; the rule applies if that was given
    cause: str
    is_broken: Callable[[Data], Array]  # for each place, given arrays with the same batch axes
    place: str = "row"  # what the last axis of that runs over


def _rows(arrays: Data) -> Rows:
    return Rows(arrays.X, arrays.y, arrays.w, arrays.groups)


def _finite_where_weighted(name: str) -> Rule:
    def is_broken(arrays: Data) -> Array:
        return ~jnp.isfinite(getattr(arrays, name)).all(-1) & _rows(arrays).have_weight()

    return Rule(name, f"{name} {NOT_FINITE}, and w is not 0,", is_broken)


# The first that is broken is reported.
RULES = (
    Rule("w", "w is negative", lambda a: a.w < 0),
    Rule("w", f"w {NOT_FINITE}", lambda a: ~jnp.isfinite(a.w)),
    Rule(
        "is_unlabelled",
        "the label of the group or cluster is missing (None, NaN, NaT or masked), and w is not 0,",
        lambda a: a.is_unlabelled & _rows(a).have_weight(),
    ),
    _finite_where_weighted("X"),
    _finite_where_weighted("y"),
    _finite_where_weighted("Z"),
    Rule(
        "groups",
        "the id in groups is outside 0..{last_group}",
        lambda a: _rows(a).are_stray(),
    ),
    Rule("ridge", "ridge is negative", lambda a: a.ridge < 0, "column"),
    Rule(
        "ridge", "ridge is not finite (NaN or infinite)", lambda a: ~jnp.isfinite(a.ridge), "column"
    ),
)


@entry_point
def _search(given: Data, *, form: Form, rule: Rule) -> tuple[Array, Array]:
    """Whether the rule is broken, and the index of the first place where it is."""
    problem, Z, is_unlabelled = to_problem(
        given, form, Z=(given.Z, 2), labels=(given.is_unlabelled, 1)
    )
    rows = problem.rows
    if is_unlabelled is not None and given.groups is not None:
        is_unlabelled = is_unlabelled[..., None, :]
    arrays = Data(
        rows.X, rows.y, rows.w, problem.ridge, rows.groups, Z, is_unlabelled=is_unlabelled
    )
    broken = rule.is_broken(arrays)
    broken = jnp.broadcast_to(broken, (*problem.with_rows(groups=None).batch, broken.shape[-1]))
    first = broken.argmax() if broken.size else 0
    index = jnp.stack(jnp.unravel_index(first, broken.shape))
    return broken.any(), index if given.groups is None else jnp.delete(index, -2)


def _is_checked(array: Accepted) -> bool:
    """Under `torch.compile` no call raises, whether it is inside a graph or between two."""
    return is_known(array) and not (is_tensor(array) and loading.tracing.is_between_graphs.get())


def must_raise(wanted: bool, failed: Accepted) -> bool:
    """Whether the user wants checks and `failed` is known to be true."""
    return flag("check", wanted) and _is_checked(failed) and is_true(failed)


def check(wanted: bool, failed: Accepted, given: Data, form: Form) -> None:
    if not must_raise(wanted, failed):
        return
    for rule in RULES:
        if (argument := getattr(given, rule.argument)) is None:
            continue
        is_broken, index = _search(given, form=form, rule=rule)
        if is_true(is_broken):
            *problem, last = to_host(index).tolist()
            where = []
            if problem:
                where.append(f"problem {problem[0] if len(problem) == 1 else tuple(problem)}")
            if rule.place == "row" or np.shape(argument)[-1:] not in ((), (1,)):
                where.append(f"{rule.place} {last}")
            cause = rule.cause.format(last_group=form.num_groups - 1)
            raise ValueError(f"{cause}{' in ' if where else ''}{', '.join(where)}. {ADVICE}")


def is_weight(values: np.ndarray) -> np.ndarray:
    return (values >= 0) & (values < np.inf)


def is_variance(values: np.ndarray) -> np.ndarray:
    return (values > 0) & (values < np.inf)


def require(
    name: str, values: Accepted, expected: str, holds: Callable[[np.ndarray], np.ndarray]
) -> None:
    """Raise if a small argument is known to break a rule."""
    if values is None or not _is_checked(values):
        return
    values = to_host(values)
    if not (fine := holds(values)).all():
        index = np.unravel_index(np.argmin(fine), values.shape)
        place = f"[{', '.join(map(str, index))}]" if index else ""
        raise ValueError(f"{name} must be {expected}, but {name}{place} is {values[index]}")
