"""Draw hard problems, and hold every function to exact arithmetic on them.

`test_uneven_weights.py` runs one batch. For a long run: python tests/hard_problems.py 100
"""

import functools
import sys
from fractions import Fraction
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from truth import rational, relative_error, solve_exactly

import jaxwls
from jaxwls import Status

N, P = 40, 3
CONTRAST = np.array([0.5, 1, -2, 3])
TOLERANCE = {np.float32: 1e-5, np.float64: 1e-9}


def _weights(rng):
    w, kind = rng.uniform(0.5, 2, N), rng.integers(5)
    if kind == 1:  # a softmax
        logits = rng.normal(size=N)
        w = 10 ** ((logits - logits.max()) / np.ptp(logits) * rng.uniform(0, 60) + 30)
    if kind == 2:  # constraints
        w[rng.choice(N, rng.integers(1, P + 2), replace=False)] *= 10 ** rng.uniform(2, 30)
    if kind == 3:  # a narrow kernel
        w = 10 ** np.maximum(
            30 - ((np.arange(N) - rng.uniform(0, N)) / rng.uniform(0.5, 3)) ** 2, -30
        )
    if kind == 4:
        w = 10 ** rng.uniform(-30, 30, N)
    return w


def draw(rng, dtype):
    """Dependence is exact, as the values lie on a grid."""
    X, w = np.round(rng.normal(size=(N, P)) * 1024) / 1024, _weights(rng)
    y = X.sum(-1) + rng.normal(size=N)
    twist, top = rng.integers(8), w.argmax()
    if twist == 1:
        X[:, 2] = X[:, 0]
    if twist == 2:
        X[:, 1] = 3
    if twist == 3:
        X[:, 0] += 512
    if twist == 4:
        X *= 2.0 ** rng.integers(-8, 8, P)
    if twist == 5:
        X[top, rng.choice(P, 2, replace=False)] = 0
    if rng.random() < 0.4:
        is_padding = rng.random(N) < rng.choice([0.2, 0.95])
        w[is_padding] = 0
        X[is_padding & (rng.random(N) < 0.5)] = np.nan
    return tuple(a.astype(dtype) for a in (X, y, w))


class Exact(NamedTuple):
    coef: np.ndarray
    rss: float
    rank: int
    gradients: tuple  # of CONTRAST·coef in X, y and w; only those in y and w if rank is lost
    rss_gradients: tuple


def exact(X, y, w):
    is_finite = np.isfinite(X).all(-1)
    X, y, w = rational(np.where(is_finite[:, None], X, 0)), rational(y), rational(w)
    X = np.insert(X, 0, Fraction(1), 1) * is_finite[:, None]
    A = (X.T * w) @ X
    coef, null = solve_exactly(A, X.T @ (w * y))
    to_least_norm = np.eye(P + 1, dtype=int)
    if null.size and w.any():
        slopes = null * (np.arange(P + 1) > 0)[:, None]
        inverse = [solve_exactly(slopes.T @ slopes, row)[0] for row in slopes]
        to_least_norm = to_least_norm - null @ np.array(inverse).T
    coef = to_least_norm @ coef
    u = solve_exactly(A, to_least_norm.T @ rational(CONTRAST))[0]
    r, Xu = (y - X @ coef) * is_finite, X @ u
    dX = np.outer(w * r, u) - np.outer(w * Xu, coef)
    of_coef = dX[:, 1:], w * Xu, r * Xu
    of_rss = np.outer(-2 * w * r, coef)[:, 1:], 2 * w * r, r * r
    floats = (tuple(a.astype(float) for a in each) for each in (of_coef, of_rss))
    return Exact(coef.astype(float), float(w @ r**2), P + 1 - null.shape[1], *floats)


def _streamed(X, y, w):
    stream = jaxwls.Stream.empty(P, intercept=True)
    for part in (slice(0, 2), slice(2, 21), slice(21, N)):
        stream = stream.update(X[:, part], y[:, part], w[:, part])
    return stream.fit()


def _grouped(X, y, w):
    groups, rows = np.arange(y.size) % len(y), (a.swapaxes(0, 1) for a in (X, y, w))
    rows = (a.reshape(y.size, *a.shape[2:]) for a in rows)
    return jaxwls.grouped(*rows, groups=groups, num_groups=len(y), intercept=True)


FUNCTIONS = {
    "fit": functools.partial(jaxwls.fit, intercept=True),
    "grouped": _grouped,
    "stream": _streamed,
    "rolling": lambda *data: jaxwls.rolling(*data, intercept=True)[:, -1],
}


@functools.cache
def _compiled(name):
    def run(*data):
        def results(*data):
            fit = FUNCTIONS[name](*data)
            return fit.coef @ CONTRAST.astype(fit.coef.dtype), fit.rss

        (contrast, _), pull = jax.vjp(results, *data)
        picks = jnp.eye(2, dtype=contrast.dtype)[..., None] * jnp.ones_like(contrast)[None, None]
        return FUNCTIONS[name](*data), jax.lax.map(lambda pick: pull(tuple(pick)), picks)

    return jax.jit(run)


def _gradient_error(got, want, w, has_full_rank):
    """In X, y and log w together, since a softmax passes on terms of one size."""
    got, want = ([*each[:2], each[2] * w.astype(float)] for each in (got, want))
    first = 0 if has_full_rank else 1
    return relative_error(*(np.concatenate([a.ravel() for a in g[first:]]) for g in (got, want)))


def faults(name, dtype, problems, truths):
    """A line for each result that is not right."""
    with jax.enable_x64(dtype == np.float64):
        fit, gradients = _compiled(name)(*map(np.stack, zip(*problems, strict=True)))
        fit, gradients = jax.tree.map(np.asarray, (fit, gradients))
    for i, ((_, _, w), want) in enumerate(zip(problems, truths, strict=True)):
        if fit.rank[i] != want.rank or (fit.status[i] == Status.OK) != (want.rank == P + 1):
            yield f"{name} {i}: rank {fit.rank[i]} for {want.rank}"
            continue
        of_coef, of_rss = ([g[j, i] for g in gradients] for j in range(2))
        errors = {
            "coef": relative_error(fit.coef[i], want.coef),
            "gradient": _gradient_error(of_coef, want.gradients, w, want.rank == P + 1),
        }
        if want.rss > 0:
            errors["rss"] = abs(fit.rss[i] / want.rss - 1)
            errors["rss gradient"] = _gradient_error(of_rss, want.rss_gradients, w, True)
        for what, error in errors.items():
            if not error < TOLERANCE[dtype] * (10 if what.startswith("rss") else 1):
                yield f"{name} {i}: {what} is off by {error:.0e}"


def batch(seed, dtype, size):
    rng = np.random.default_rng(seed)
    problems = [draw(rng, dtype) for _ in range(size)]
    return problems, [exact(*problem) for problem in problems]


if __name__ == "__main__":
    for seed in range(int(sys.argv[1])):
        for dtype in TOLERANCE:
            drawn = batch(seed, dtype, 32)
            for name in sys.argv[2:] or FUNCTIONS:
                for fault in faults(name, dtype, *drawn):
                    print(f"seed {seed}, {dtype.__name__}, {fault}", flush=True)
