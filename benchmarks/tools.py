"""Data, a clock and tables."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import torch

ON_GPU = jax.default_backend() == "gpu"
SECONDS, CALLS, PATIENCE = 0.3, 21, 1.5  # time that long and that often, or 3 calls if too slow
BURST = 10


def problems(*shape, dtype=np.float32):
    """Gaussian X of `shape`, y with unit noise, and weights between 0.5 and 2."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal(shape, dtype)
    y = X.sum(-1) + rng.standard_normal(shape[:-1], dtype)
    return X, y, 0.5 + 1.5 * rng.random(shape[:-1], dtype)


def to_jax(*arrays):
    return jax.block_until_ready([jnp.array(a) for a in arrays])


def to_torch(*arrays, grad=False):
    device = "cuda" if ON_GPU else "cpu"
    return [torch.tensor(a, device=device, requires_grad=grad) for a in arrays]


def to_numpy(array):
    return array.numpy(force=True) if isinstance(array, torch.Tensor) else np.asarray(array)


def milliseconds(fun, *args):
    """The median time of a call, waiting for its result, after two calls to warm up.

    On a GPU, quick calls go out in bursts and only the last is waited for, as in a training loop.
    """

    def seconds(calls):
        start = time.perf_counter()
        for _ in range(calls):
            result = fun(*args)
        jax.block_until_ready(result)
        if ON_GPU:
            torch.cuda.synchronize()
        return time.perf_counter() - start

    time.sleep(0.1)  # lets another library's threads stop spinning
    seconds(1)
    calls = BURST if seconds(1) < 0.01 and ON_GPU else 1
    times = []
    while len(times) < 3 or sum(times) < (SECONDS if len(times) * calls >= CALLS else PATIENCE):
        times.append(seconds(calls))
    return 1e3 * np.median(times) / calls


def jax_gradient(fun):
    """The gradient of Σ result² in all arguments."""
    return jax.jit(lambda *args: jax.grad(lambda args: (fun(*args) ** 2).sum())(args))


def torch_gradient(fun):
    return lambda *args: torch.autograd.grad((fun(*args) ** 2).sum(), args)


def size(shape):
    return " × ".join(f"{n:,}" for n in shape)


def table(title, *header):
    print(f"\n{title}\n")
    row(*header)
    row(*["---"] * len(header))


def row(*cells):
    def shown(cell):
        if isinstance(cell, str):
            return cell
        return f"{cell:,.0f}" if cell >= 100 else f"{cell:.3g}"

    print("|", " | ".join(map(shown, cells)), "|", flush=True)


def ratio(top, bottom):
    return f"{top / bottom:.1f}×"
