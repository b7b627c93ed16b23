"""Real training loops: short, singular and ill-conditioned problems, and other losses."""

import functools
import itertools
import math

import jax.numpy as jnp
import numpy as np
import torch

import jaxwls

from .peers import torch_cholesky, torch_lu
from .structure import compare, dual_ridge, many_targets, random
from .tools import problems, size

JITTER = 1e-4  # what a peer adds to the diagonal of a singular problem


def library(array):
    return torch if isinstance(array, torch.Tensor) else jnp


def identity(count, like):
    return torch.eye(count, device=like.device)


def in_torch(fun):
    """On a CPU, JAX's batched LAPACK calls are slower, and several at once can deadlock."""
    return [("torch", functools.partial(fun, solve)) for solve in (torch_cholesky, torch_lu)]


def jittered(solve, X, y, w):
    weighted = (X * w[..., None]).mT
    return solve(weighted @ X + JITTER * identity(X.shape[-1], X), weighted @ y[..., None])[..., 0]


def short(*shape):
    return problems(*shape)


def dummies(*shape):
    """A constant, and four dummies that add up to it."""
    X, y, w = problems(*shape)
    X[..., :4], X[..., 4] = np.eye(4)[np.random.default_rng(1).integers(0, 4, y.shape)], 1
    return X, y, w


def padded(batch, n, p):
    X, y, w = problems(batch, n, p)
    return X, y, w * (np.arange(n) < np.random.default_rng(1).integers(0, n + 1, (batch, 1)))


def polynomials(*shape):
    _, y, w = problems(*shape)
    x = np.random.default_rng(1).random(y.shape, np.float32)
    return x[..., None] ** np.arange(shape[-1], dtype=np.float32), y, w


def with_targets(batch, n, p, k):
    return random((batch, n, p), (batch, n, k), (batch, n))


def solves():
    for make, shapes in {
        short: [(8000, 9, 15), (3001, 13, 22)],
        dummies: [(4000, 100, 8), (1501, 170, 13)],
        padded: [(20_000, 33, 8), (9001, 50, 5)],
        polynomials: [(4000, 100, 8)],
    }.items():
        for shape in shapes:
            yield f"{make.__name__}, {size(shape)}", jaxwls.solve, in_torch(jittered), make(*shape)

    targets = functools.partial(jaxwls.solve, multi_target=True)
    for shape in [(1000, 25, 64), (8, 25, 1600), (100, 50, 300)]:
        name, head = f"ridge head, {size(shape)}, 5 targets", functools.partial(targets, ridge=1.0)
        yield name, head, in_torch(dual_ridge), with_targets(*shape, 5)
    for *shape, k in [(64, 512, 64, 64), (8, 1024, 128, 200)]:
        yield (
            f"{size(shape)}, {k} targets",
            targets,
            in_torch(many_targets),
            with_targets(*shape, k),
        )
    for shape in [(16, 1000, 200), (4, 2000, 500)]:
        yield size(shape), jaxwls.solve, in_torch(jittered), problems(*shape)

    ridges = np.geomspace(1e-3, 1e3, 50, dtype=np.float32)[:, None, None]

    def path(solve, X, y, w):
        weighted, penalties = (
            (X * w[..., None]).mT,
            torch.asarray(ridges[..., None], device=X.device),
        )
        gram = weighted @ X + penalties * identity(X.shape[-1], X)
        return solve(gram, (weighted @ y[..., None]) + 0 * gram[..., :1])

    ours = functools.partial(jaxwls.solve, ridge=ridges)
    yield "50 ridges, 20 × 5,000 × 12", ours, in_torch(path), problems(20, 5000, 12)


def residuals(solve, X, y, w):
    return y - (X @ jittered(solve, X, y, w)[..., None])[..., 0]


def leave_one_out(solve, X, y, w):
    weighted = (X * w[..., None]).mT
    inverse = solve(weighted @ X, identity(X.shape[-1], X) + 0 * X[..., :1, :])
    fitted = (X @ (inverse @ (weighted @ y[..., None])))[..., 0]
    return (y - fitted) / (1 - w * (X @ inverse * X).sum(-1))


def reml(X, y, w):
    weighted, count = (X * w[..., None]).mT, X.shape[-2] - X.shape[-1]
    factor = torch.linalg.cholesky_ex(weighted @ X)[0]
    coef = torch.cholesky_solve(weighted @ y[..., None], factor)
    rss = (w * (y - (X @ coef)[..., 0]) ** 2).sum(-1)
    of_rows = w.log().sum(-1) - count * (torch.log(2 * math.pi * rss / count) + 1)
    return of_rows / 2 - factor.diagonal(0, -2, -1).log().sum(-1)


def losses():
    for shape in [(4000, 100, 8), (20_011, 30, 3)]:
        for name, ours, peers in [
            ("residuals", lambda *a: jaxwls.diagnostics(*a).residuals, in_torch(residuals)),
            (
                "leave-one-out",
                lambda *a: jaxwls.diagnostics(*a).loo_residuals,
                in_torch(leave_one_out),
            ),
            ("REML", lambda *a: jaxwls.fit(*a).reml_log_likelihood, [("torch", reml)]),
        ]:
            yield f"{name}, {size(shape)}", ours, peers, problems(*shape)


def log_likelihood(coef, X, y, w):
    squares = w * (y - (X @ coef[..., None])[..., 0]) ** 2
    return (library(w).log(w / (2 * math.pi)) - squares).sum(-1) / 2


def score(coef, X, y, w):
    return (X.mT @ (w[..., None] * (y[..., None] - X @ coef[..., None])))[..., 0]


def hessian(coef, X, y, w):
    return -(X * w[..., None]).mT @ X + 0 * (coef[..., :1] + y[..., :1])[..., None]


def model():
    for shape in [(4000, 100, 8), (301, 700, 21)]:
        X, y, w = problems(*shape)
        for peer in (log_likelihood, score, hessian):
            name, peers = peer.__name__, [("jax", peer), ("torch", peer)]
            yield f"`{name}`, {size(shape)}", getattr(jaxwls, name), peers, (X[:, 0], X, y, w)


def running_sums(solve, X, Y, w):
    weighted = (X * w[..., None])[..., None]
    gram = (weighted * X[..., None, :]).cumsum(-3) + identity(X.shape[-1], X)
    return solve(gram, (weighted * Y[..., None, :]).cumsum(-3))


def sequences():
    def ours(*arrays):
        return jaxwls.rolling(*arrays, ridge=1.0, multi_target=True, cov=None).coef

    peers = in_torch(running_sums)
    for *shape, k in [(64, 512, 8, 1), (16, 256, 16, 16), (4, 128, 64, 64)]:
        yield f"expanding, {size(shape)}, k = {k}", ours, peers, with_targets(*shape, k)


def ratios():
    compare("Real work", itertools.chain(solves(), losses(), model(), sequences()))
