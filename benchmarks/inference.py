"""What the statistics add to `solve`, and the same beside statsmodels."""

import jax
import statsmodels.api as sm

import jaxwls

from .stacks import SHAPES
from .tools import milliseconds, problems, ratio, row, size, table, to_jax

JOBS = {
    "`fit().coef`": lambda *a: jaxwls.fit(*a).coef,
    "`fit().stderr`": lambda *a: jaxwls.fit(*a).stderr,
    "HC3 `stderr`": lambda *a: jaxwls.fit(*a, cov="HC3").stderr,
    "`loo_residuals`": lambda *a: jaxwls.diagnostics(*a).loo_residuals,
    "all `diagnostics`": jaxwls.diagnostics,
}


def by_statsmodels(X, y, w):
    return sm.WLS(y, X, w).fit().bse


def statistics():
    table("Time over that of `solve`, under jit, float32", "batch × n × p", *JOBS)
    for shape in SHAPES:
        args = to_jax(*problems(*shape))
        base = milliseconds(jax.jit(jaxwls.solve), *args)
        row(size(shape), *(ratio(milliseconds(jax.jit(job), *args), base) for job in JOBS.values()))

    table(
        "Standard errors from float64 NumPy arrays, ms", "shape", "jaxwls", "statsmodels", "ratio"
    )
    peers = {
        (10_000, 128, 8): lambda *a: list(map(by_statsmodels, *a)),
        (1_000_000, 16): by_statsmodels,
    }
    for shape, peer in peers.items():
        arrays = problems(*shape, dtype=float)
        ours, theirs = milliseconds(JOBS["`fit().stderr`"], *arrays), milliseconds(peer, *arrays)
        row(size(shape), ours, theirs, ratio(theirs, ours))
