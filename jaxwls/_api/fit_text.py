"""A fit as text."""

import functools
from collections.abc import Callable

import jax
import numpy as np

from .._core.status import Status
from .._inputs.kinds import is_known, to_host
from .._inputs.types import Array
from .._statistics import inference
from .._statistics.estimates import Estimates

LINES_BELOW = (
    ("dispersion", "r_squared", "adj_r_squared", "f_statistic"),
    ("log_likelihood", "aic", "bic"),
)


class Text(str):
    """Shows as itself at a prompt, not in quotes."""

    def __repr__(self) -> str:
        return str(self)


def _counts(status: np.ndarray) -> str:
    found = [f"{count} {s.name}" for s in Status if (count := np.count_nonzero(status == s))]
    return ", ".join(found) or "no problems"


def compact(fit: Estimates) -> str:
    is_traced = isinstance(fit.status, jax.core.Tracer) or not is_known(fit.status)
    if is_traced or not hasattr(fit.status, "__array__"):
        return f"Fit(coef={fit.coef.high!r})"
    status = to_host(fit.status)
    if status.ndim:
        return (
            f"Fit(batch={status.shape}, coef shape={tuple(fit.coef.high.shape)}, {_counts(status)})"
        )
    coef = np.array2string(to_host(fit.coef.high), precision=4, threshold=12, separator=", ")
    name = Status(int(status)).name
    return f"Fit(coef={' '.join(coef.split())}, nobs={int(fit.nobs)}, status={name})"


def _grid(header: list[str], labels: list[str], columns: list[np.ndarray]) -> list[str]:
    rows = [["", *header]]
    rows += [[label, *(f"{c[i]:.6g}" for c in columns)] for i, label in enumerate(labels)]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return [
        "  ".join([label.ljust(first), *map(str.rjust, cells, widths)]) for label, *cells in rows
    ]


def summary(fit: Estimates, names: tuple[str, ...] | None, compute: Callable[..., Array]) -> str:
    """`compute(statistic)` evaluates a function of `inference.py` for this fit."""
    status = to_host(fit.status)
    if status.ndim:
        return Text(
            f"{status.size} weighted least-squares fits, batch shape {status.shape}\n"
            f"{_counts(status)}\nfit[i].summary() shows one of them."
        )

    @functools.cache
    def value(name: str) -> np.ndarray:
        return to_host(
            fit.dispersion if name == "dispersion" else compute(getattr(inference, name))
        )

    labels = list(names or (f"x{j}" for j in range(len(fit.coef.high) - fit.intercept)))
    if fit.intercept:
        labels.insert(0, "intercept")
    columns = {"coef": to_host(fit.coef.high)}
    if fit.inverse_factor is not None:
        lower, upper = np.moveaxis(to_host(compute(inference.conf_int, level=0.95)), -1, 0)
        columns |= {"stderr": value("stderr"), "t": value("tvalues"), "p": value("pvalues")}
        columns |= {"2.5%": lower, "97.5%": upper}

    title = (
        f"Weighted least squares: {Status(int(status)).name}, nobs {int(fit.nobs)}, rank "
        f"{int(fit.rank)}, df_resid {to_host(fit.df_resid):.6g}"
    )
    lines = [title]
    if fit.robust is not None:
        lines.append(f"Robust tests, on {to_host(fit.robust.df_test):.6g} degrees of freedom")
    if not to_host(fit.constant).any():
        lines.append("R² is uncentred, as the model has no constant")
    for target in np.ndindex(tuple(fit.rss.shape)):
        lines += ["", *(f"target {j}" for j in target)]
        lines += _grid(list(columns), labels, [a[(..., *target)] for a in columns.values()])
        lines.append("")
        for line in LINES_BELOW:
            lines.append(", ".join(f"{name} {value(name)[target]:.6g}" for name in line))
    return Text("\n".join(lines))
