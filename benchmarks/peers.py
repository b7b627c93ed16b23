"""What a user would write instead of `jaxwls.solve`, on the arrays of each library."""

import jax
import jax.numpy as jnp
import lineax
import numpy as np
import torch
from jax.scipy.linalg import cho_solve

from .tools import ON_GPU, jax_gradient, milliseconds, to_jax, to_torch, torch_gradient


def jax_cholesky(A, b):
    return cho_solve((jnp.linalg.cholesky(A), True), b)


def torch_cholesky(A, b):
    return torch.cholesky_solve(b, torch.linalg.cholesky_ex(A)[0])


def torch_lu(A, b):
    return torch.linalg.solve_ex(A, b)[0]


def normal_equations(solve):
    def fit(X, y, w):
        weighted = (X * w[..., None]).mT
        return solve(weighted @ X, weighted @ y[..., None])[..., 0]

    return fit


def scaled_rows(solve):
    return lambda X, y, w: solve(X * w[..., None] ** 0.5, y * w**0.5)


def lineax_qr(A, b):
    return lineax.linear_solve(lineax.MatrixLinearOperator(A), b, lineax.QR(), throw=False).value


def torch_lstsq(A, b):
    return torch.linalg.lstsq(A, b[..., None], driver="gels").solution[..., 0]


# name: (library, function)
NORMAL = {
    "JAX normal equations, Cholesky": ("jax", normal_equations(jax_cholesky)),
    "JAX normal equations, LU": ("jax", normal_equations(jnp.linalg.solve)),
    "PyTorch normal equations, Cholesky": ("torch", normal_equations(torch_cholesky)),
    "PyTorch normal equations, LU": ("torch", normal_equations(torch_lu)),
    "NumPy normal equations": ("numpy", normal_equations(np.linalg.solve)),
}
ORTHOGONAL = {
    "jnp.linalg.lstsq": ("jax", scaled_rows(jax.vmap(lambda A, b: jnp.linalg.lstsq(A, b)[0]))),
    "lineax QR": ("jax", scaled_rows(jax.vmap(lineax_qr))),
    "torch.linalg.lstsq": ("torch", scaled_rows(torch_lstsq)),
}


def bound(peer, arrays, gradient=False):
    """A function and its arguments, ready to be timed."""
    library, fun = peer
    if library == "jax":
        return (jax_gradient if gradient else jax.jit)(fun), *to_jax(*arrays)
    if library == "torch":
        return torch_gradient(fun) if gradient else fun, *to_torch(*arrays, grad=gradient)
    return fun, *arrays


def fastest(peers, arrays, gradient=False):
    able = (peer for peer in peers if peer[0] != "numpy" or not (gradient or ON_GPU))
    return min(milliseconds(*bound(peer, arrays, gradient)) for peer in able)
