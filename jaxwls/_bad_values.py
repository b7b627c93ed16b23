"""Name the bad value behind a failed problem. This runs only once a call is known to have one."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ._arguments import Data, Form, flag, to_problem
from ._arrays import entry_point, is_known, is_true, to_host
from ._problem import INVALID_INPUT

ADVICE = "Pass check=False to get NaN and Status.INVALID_INPUT for that problem alone."


def any_invalid(status: Array) -> Array:
    """Or unsettled, which only a hasty call can leave."""
    return (status >= INVALID_INPUT).any()


@entry_point
def _search(given: Data, *, form: Form) -> list[tuple[Array, Array]]:
    """For each of `_causes`: whether it occurs, and the first place where it does."""
    problem, Z = to_problem(given, form, Z=(given.Z, 2))
    batch, fine = problem.replace(groups=None).batch, jnp.zeros((), bool)
    w = jnp.ones(problem.n) if problem.w is None else problem.w
    ridge = jnp.zeros(1) if problem.ridge is None else problem.ridge
    present = w != 0
    faults = [
        w < 0,
        ~jnp.isfinite(w),
        *(
            fine if a is None else present & ~jnp.isfinite(a).all(-1)
            for a in (problem.X, problem.y, Z)
        ),
        fine if problem.groups is None else present & (problem.groups == form.num_groups),
        ridge < 0,
        ~jnp.isfinite(ridge),
    ]
    found = []
    for fault in faults:
        fault = jnp.broadcast_to(fault, (*batch, fault.shape[-1] if fault.ndim else 1))
        first = fault.argmax() if fault.size else 0
        found.append((fault.any(), jnp.stack(jnp.unravel_index(first, fault.shape))))
    return found


def _causes(form: Form) -> list[str]:
    data = "is not finite (NaN, infinite or missing), and w is not 0,"
    return [
        "w is negative",
        "w is not finite (NaN, infinite or missing)",
        *(f"{name} {data}" for name in "XyZ"),
        f"the id in groups is outside 0..{form.num_groups - 1}",
        "ridge is negative",
        "ridge is not finite (NaN or infinite)",
    ]


def is_weight(values: Any) -> Any:
    return (values >= 0) & (values < np.inf)


def is_variance(values: Any) -> Any:
    return (values > 0) & (values < np.inf)


def require(name: str, values: Any, expected: str, holds: Callable[[Any], Any]) -> None:
    """Raise if a small argument is known to break a rule."""
    if values is None or not is_known(values):
        return
    values = to_host(values)
    if not (fine := holds(values)).all():
        index = np.unravel_index(np.argmin(fine), values.shape)
        place = f"[{', '.join(map(str, index))}]" if index else ""
        raise ValueError(f"{name} must be {expected}, but {name}{place} is {values[index]}")


def check(wanted: Any, failed: Any, given: Data, form: Form) -> None:
    """Raise if the user wants checks and `failed` is known to be true."""
    if not (flag("check", wanted) and is_true(failed)):
        return
    for cause, (occurs, place) in zip(_causes(form), _search(given, form=form), strict=True):
        if is_true(occurs):
            *index, last = to_host(place).tolist()
            index = index if given.groups is None else index[:-1]
            where = [f"problem {index[0] if len(index) == 1 else tuple(index)}"] if index else []
            if not cause.startswith("ridge"):
                where.append(f"row {last}")
            elif np.shape(given.ridge)[-1:] not in ((), (1,)):
                where.append(f"column {last}")
            raise ValueError(f"{cause}{' in ' * bool(where)}{', '.join(where)}. {ADVICE}")
