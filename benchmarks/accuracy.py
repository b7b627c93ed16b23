"""Error against the exact answer."""

import json
from fractions import Fraction
from pathlib import Path

import numpy as np
import scipy.linalg
import statsmodels.api as sm

import jaxwls

from .peers import NORMAL, ORTHOGONAL, bound
from .tools import milliseconds, row, size, table, to_numpy

EVERYONE = {"jaxwls": ("jax", jaxwls.solve)} | NORMAL | ORTHOGONAL
SAMPLE = 32


def error(coef, X, y, w):
    """The median relative error of the first problems, for float32 data.

    float64 QR of the same numbers stands for the exact answer: it is good to 1e-10 here.
    """
    X, y, w = (a[:SAMPLE].astype(float) for a in (X, y, w))
    Q, R = np.linalg.qr(X * np.sqrt(w)[..., None])
    exact = np.linalg.solve(R, Q.mT @ (y * np.sqrt(w))[..., None])[..., 0]
    errors = np.linalg.norm(to_numpy(coef)[:SAMPLE] - exact, axis=1) / np.linalg.norm(exact, axis=1)
    return np.median(np.nan_to_num(errors, nan=np.inf))


def conditioned(kappa, batch, n, p):
    rng = np.random.default_rng(0)
    U, V = (np.linalg.qr(rng.normal(size=(batch, rows, p)))[0] for rows in (n, p))
    w = rng.uniform(0.5, 2, (batch, n))
    X = U * np.geomspace(1, 1 / kappa, p) @ V / np.sqrt(w)[..., None]
    y = X.sum(-1) + 1e-4 * rng.normal(size=(batch, n))
    return [a.astype(np.float32) for a in (X, y, w)]


def by_condition():
    kappas = 1e1, 1e2, 1e3, 1e4, 1e5
    table("Relative error, float32, 256 × 16", "solver", *(f"κ = {k:.0e}" for k in kappas))
    for name, peer in EVERYONE.items():
        cells = []
        for kappa in kappas:
            arrays = conditioned(kappa, SAMPLE, 256, 16)
            fun, *args = bound(peer, arrays)
            cells.append(f"{error(fun(*args), *arrays):.0e}".replace("inf", "NaN"))
        row(name, *cells)


def chart(path):
    import matplotlib.pyplot as plt

    shape = 2048, 256, 16
    arrays = conditioned(1e3, *shape)
    figure, axes = plt.subplots(figsize=(7.5, 3.6), layout="constrained")
    for (name, peer), marker in zip(EVERYONE.items(), "*oosso^vD", strict=True):
        fun, *args = bound(peer, arrays)
        point = milliseconds(fun, *args), error(fun(*args), *arrays)
        axes.loglog(*point, marker, label=name, markersize=16 if name == "jaxwls" else 7)
    axes.set(
        xlabel="milliseconds", ylabel="relative error", title=f"{size(shape)}, float32, κ = 1,000"
    )
    axes.grid(alpha=0.3)
    figure.legend(loc="outside center right", frameon=False, fontsize=9)
    figure.savefig(path, dpi=110)


def nist(folder):
    """Each JSON file has x (rows), y and coef as decimal strings, and intercept and degree."""
    solvers = {
        "jaxwls": jaxwls.solve,
        "NumPy lstsq": lambda X, y: np.linalg.lstsq(X, y)[0],
        "SciPy lstsq": lambda X, y: scipy.linalg.lstsq(X, y)[0],
        "statsmodels OLS": lambda X, y: sm.OLS(y, X).fit().params,
    }
    table("Correct digits of the worst coefficient, at most 15", "problem", *solvers)
    for path in sorted(Path(folder).glob("*.json")):
        case = json.loads(path.read_text())
        x = np.vectorize(Fraction)(case["x"])
        x = x ** np.arange(1, case["degree"] + 1).astype(object) if case["degree"] else x
        X = np.column_stack([np.ones((len(x), case["intercept"] * 1)), x.astype(float)])
        y, certified = np.array(case["y"], float), np.array(case["coef"], float)
        errors = [abs(solve(X, y) / certified - 1).max() for solve in solvers.values()]
        row(path.stem, *(f"{abs(np.log10(np.clip(e, 1e-15, 1))):.1f}" for e in errors))
