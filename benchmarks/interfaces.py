"""Every way to fit through every interface, beside the jitted JAX that a user would write."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxwls

from .peers import bound, jax_cholesky
from .structure import by_segments
from .tools import milliseconds, problems, row, size, table, to_jax, to_torch


@jax.custom_jvp
def invert(A):
    return jax_cholesky(A, jnp.eye(len(A), dtype=A.dtype))


# Faster than JAX's own derivative, whose concurrent LAPACK calls can also deadlock on a CPU.
invert.defjvps(lambda change, inverse, _: -inverse @ change @ inverse)


def inverse_and_residuals(X, y, w):
    inverse = invert((X.T * w) @ X)
    coef = inverse @ (X.T @ (w * y))
    return inverse, coef, y - X @ coef


def stderr(X, y, w):
    inverse, _, r = inverse_and_residuals(X, y, w)
    return jnp.sqrt(jnp.diag(inverse) * (w @ r**2) / (len(y) - X.shape[1]))


def loo(X, y, w):
    inverse, _, r = inverse_and_residuals(X, y, w)
    return r / (1 - w * (X @ inverse * X).sum(1))


def windows(X, y, w):
    """Differences of running sums, which lose accuracy as the series goes on."""
    sums = jnp.cumsum((X * w[:, None])[:, :, None] * jnp.column_stack([X, y])[:, None], 0)
    sums = sums.at[20:].add(-sums[:-20])[19:]
    return jax_cholesky(sums[..., :-1], sums[..., -1:])[..., 0]


def ml_gamma(X, y, w):
    def loss(gamma):
        weights = jnp.exp(gamma * w)
        r = inverse_and_residuals(X, y, weights)[2]
        return jnp.log(weights @ r**2) - gamma * w.mean()

    def step(state, _):
        (value, slope), (gamma, memory) = jax.value_and_grad(loss)(state[0]), state
        update, memory = optax.lbfgs().update(
            slope, memory, gamma, value=value, grad=slope, value_fn=loss
        )
        return (gamma + update, memory), None

    start = jnp.zeros((), X.dtype)
    return jax.lax.scan(step, (start, optax.lbfgs().init(start)), length=10)[0][0]


def thirds(y):
    return np.arange(y.shape[-1], dtype=np.int32) % 3


# name: (jaxwls on a batch or one problem, the peer on one problem)
JOBS = {
    "solve": (jaxwls.solve, lambda X, y, w: jax_cholesky((X.T * w) @ X, X.T @ (w * y))),
    "fit": (lambda *a: jaxwls.fit(*a).stderr, stderr),
    "diagnostics": (lambda *a: jaxwls.diagnostics(*a).loo_residuals, loo),
    "grouped": (
        lambda X, y, w: jaxwls.grouped(X, y, w, groups=thirds(y), num_groups=3).coef,
        lambda X, y, w: by_segments(thirds(y), 3, X, y, w),
    ),
    "rolling": (lambda *a: jaxwls.rolling(*a, window=20).coef[..., 19:, :], windows),
    "Stream": (lambda *a: jaxwls.Stream.empty(a[0].shape[-1]).update(*a).fit().stderr, stderr),
    "fit_variance": (
        lambda X, y, w: jaxwls.fit_variance(X, y, w[..., None], method="ml").gamma,
        ml_gamma,
    ),
}


def sweep():
    header = "eager", "NumPy", "PyTorch", "jit", "vmap", "peer", "gradient", "peer's"
    for shape, dtype in [
        ((3, 45, 5), np.float32),
        ((3001, 150, 10), np.float32),
        ((3001, 150, 10), np.float64),
    ]:
        table(f"{size(shape)}, {np.dtype(dtype)}, ms", "function", *header)
        with jax.enable_x64(dtype == np.float64):
            for name, (ours, peer) in JOBS.items():
                count = 301 if name in ("rolling", "fit_variance") else None
                arrays = [a[:count] for a in problems(*shape, dtype=dtype)]
                kinds = to_jax(*arrays), arrays, to_torch(*arrays)
                cells = [milliseconds(ours, *args) for args in kinds]
                for fun in (ours, jax.vmap(ours), jax.vmap(peer)):
                    cells.append(milliseconds(*bound(("jax", fun), arrays)))
                cells.append(milliseconds(*bound(("jax", ours), arrays, True)))
                if name == "fit_variance":  # optax's line search has no reverse derivative
                    cells.append("none")
                else:
                    cells.append(milliseconds(*bound(("jax", jax.vmap(peer)), arrays, True)))
                row(
                    f"`{name}`" + (f", {count} problems" if count and shape[0] > count else ""),
                    *cells,
                )
            jax.clear_caches()
