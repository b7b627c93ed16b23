"""A training step in PyTorch, eager and compiled, beside a hand-written layer and the JAX call."""

import torch

import jaxwls

from .peers import bound, normal_equations, torch_cholesky, torch_lu
from .tools import milliseconds, problems, row, size, table, to_torch

BY_HAND = normal_equations(torch_cholesky), normal_equations(torch_lu)


def step_time(layer, arrays, is_compiled):
    def loss(*args):
        return (layer(*args) ** 2).sum()

    torch.compiler.reset()
    loss = torch.compile(loss, fullgraph=True) if is_compiled else loss
    args = to_torch(*arrays, grad=True)
    return milliseconds(lambda: torch.autograd.grad(loss(*args), args))


def steps():
    header = "jaxwls", "by hand", "speed-up", "jaxwls in JAX", "time over JAX's"
    table("Forward and backward in PyTorch, float32, ms", "batch × n × p", "mode", *header)
    for shape in (32, 64, 6), (8192, 128, 8), (1024, 512, 32):
        arrays = problems(*shape)
        in_jax = milliseconds(*bound(("jax", jaxwls.solve), arrays, gradient=True))
        for mode, is_compiled in ("eager", False), ("compiled", True):
            ours = step_time(jaxwls.solve, arrays, is_compiled)
            peer = min(step_time(layer, arrays, is_compiled) for layer in BY_HAND)
            cells = ours, peer, f"{peer / ours:.2f}×", in_jax, f"{ours / in_jax:.2f}×"
            row(size(shape), mode, *cells)
