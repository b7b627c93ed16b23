"""A fit as text."""

from typing import Any

import jax
import numpy as np

from ._arrays import to_host
from ._problem import Status


class Text(str):
    """Shows as itself at a prompt, not in quotes."""

    def __repr__(self) -> str:
        return str(self)


def _counts(status: np.ndarray) -> str:
    found = [f"{count} {s.name}" for s in Status if (count := np.count_nonzero(status == s))]
    return ", ".join(found) or "no problems"


def compact(fit: Any) -> str:
    if isinstance(fit.status, jax.core.Tracer) or not hasattr(fit.status, "__array__"):
        return f"Fit(coef={fit.coef!r})"
    status = to_host(fit.status)
    if status.ndim:
        return f"Fit(batch={status.shape}, coef shape={tuple(fit.coef.shape)}, {_counts(status)})"
    coef = np.array2string(to_host(fit.coef), precision=4, threshold=12, separator=", ")
    name = Status(int(status)).name
    return f"Fit(coef={' '.join(coef.split())}, nobs={int(fit.nobs)}, status={name})"


def _grid(header: list[str], labels: list[str], columns: list[np.ndarray]) -> list[str]:
    rows = [["", *header]]
    rows += [[label, *(f"{c[i]:.6g}" for c in columns)] for i, label in enumerate(labels)]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return [
        "  ".join([label.ljust(first), *map(str.rjust, cells, widths)]) for label, *cells in rows
    ]


def summary(fit: Any, names: tuple[str, ...] | None, stored: Any) -> str:
    status = to_host(fit.status)
    if status.ndim:
        return Text(
            f"{status.size} weighted least-squares fits, batch shape {status.shape}\n"
            f"{_counts(status)}\nfit[i].summary() shows one of them."
        )
    slopes = len(fit.coef) - stored.intercept
    labels = ["intercept"] * stored.intercept + list(names or (f"x{j}" for j in range(slopes)))
    columns = {"coef": to_host(fit.coef)}
    if stored.basis is not None:
        lower, upper = np.moveaxis(to_host(fit.conf_int()), -1, 0)
        tests = {"stderr": fit.stderr, "t": fit.tvalues, "p": fit.pvalues}
        columns |= {name: to_host(a) for name, a in tests.items()} | {"2.5%": lower, "97.5%": upper}
    groups = (
        ("dispersion", "r_squared", "adj_r_squared", "f_statistic"),
        ("log_likelihood", "aic", "bic"),
    )
    scalars = {name: to_host(getattr(fit, name)) for group in groups for name in group}
    lines = [
        f"Weighted least squares: {Status(int(status)).name}, nobs {int(fit.nobs)}, rank "
        f"{int(fit.rank)}, df_resid {to_host(fit.df_resid):.6g}"
        + ", robust standard errors"
        * (stored.meat is not None)
    ]
    for target in np.ndindex(tuple(fit.rss.shape)):
        lines += ["", *(f"target {j}" for j in target)]
        lines += _grid(list(columns), labels, [a[(..., *target)] for a in columns.values()])
        lines += ["", *(", ".join(f"{n} {scalars[n][target]:.6g}" for n in g) for g in groups)]
    return Text("\n".join(lines))
