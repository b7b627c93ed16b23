"""The PyTorch operator under PyTorch's transforms, against layers written in PyTorch.

XLA compiles each new program, so the tests share one shape and as few programs as they can.
"""

import gc
import importlib
import inspect
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from test_process import run

import jaxwls
from jaxwls._inputs.dispatch import entry_point

torch = pytest.importorskip("torch")
make_fx = importlib.import_module("torch.fx.experimental.proxy_tensor").make_fx
func, forward_ad, close = torch.func, torch.autograd.forward_ad, torch.testing.assert_close
cases = pytest.mark.parametrize
OPERATOR = torch.ops.jaxwls.call_v1.default
# `solve(X, y, w, ridge=0.5, intercept=True)` with a dynamic batch. Never save it again: users have
# such files.
SAVED = Path(__file__).with_name("saved_program_v1.pt2")


def draw(seed=0, batch=4, n=9, grad=False):
    generator = torch.Generator().manual_seed(seed)
    arrays = [torch.rand(batch, n, *p, generator=generator).double() for p in [(2,), (), ()]]
    return tuple((a + 0.1).requires_grad_(grad) for a in arrays)


def inverse(X, w, ridge=0.0):
    """The tangent of `torch.linalg.solve` has wrong derivatives of its own."""
    penalty = torch.diag_embed(ridge * X.new_ones(X.shape[-1]))
    return torch.linalg.inv((X * w[..., None]).mT @ X + penalty)


def by_hand(X, y, w, ridge=0.0):
    return (inverse(X, w, ridge) @ X.mT @ (w * y)[..., None])[..., 0]


def residuals(X, y, w):
    return y - (X @ by_hand(X, y, w)[..., None])[..., 0]


def stderr(X, y, w):
    dispersion = (w * residuals(X, y, w) ** 2).sum(-1, keepdim=True) / (X.shape[-2] - X.shape[-1])
    return (dispersion * inverse(X, w).diagonal(0, -2, -1)).sqrt()


def fit_stderr(X, y, w):
    return jaxwls.fit(X, y, w).stderr


def loss_of(layer):
    return lambda *args: (layer(*args) ** 2).sum()


def with_gradients(loss, args):
    value = loss(*args)
    return value, torch.autograd.grad(value, args)


def compiled(fun, **options):
    torch.compiler.reset()
    return torch.compile(fun, **{"backend": "aot_eager"} | options)


class Layer(torch.nn.Module):
    def __init__(self, fun):
        super().__init__()
        self.fun = fun

    def forward(self, X, y, w):
        return self.fun(X, y, w)


def exported(fun, **options):
    return torch.export.export(Layer(fun), draw(), **options).module()


def test_opcheck():
    torch.library.opcheck(OPERATOR, ("solve(X, y, w)", list(draw(grad=True))))


def test_inductor_compiles_one_graph_for_all_sizes():
    step = compiled(loss_of(jaxwls.solve), backend="inductor", fullgraph=True, dynamic=True)
    for stance, args in [
        ("default", draw(grad=True)),
        ("fail_on_recompile", draw(1, 5, 7, grad=True)),
    ]:
        with torch.compiler.set_stance(stance):
            close(with_gradients(step, args), with_gradients(loss_of(by_hand), args))


def test_a_ridge_of_any_kind_stays_in_the_graph():
    layer = compiled(lambda ridge: jaxwls.solve(*args, ridge=ridge), fullgraph=True)
    args = draw()
    # More floats than `torch.compile` would recompile for
    for ridge in [*(i / 8 for i in range(1, 11)), 2, np.array(0.5), torch.tensor(0.5).double()]:
        close(layer(ridge), by_hand(*args, torch.as_tensor(ridge)))


def forward_over_reverse(layer):
    def product(X, y, w):
        w = w.clone().requires_grad_()
        with forward_ad.dual_level():
            (gradient,) = torch.autograd.grad(loss_of(layer)(X, y, forward_ad.make_dual(w, y)), w)
            return forward_ad.unpack_dual(gradient).tangent

    return product


TRANSFORMS = {
    "vmap of grad, with X shared": lambda f: (
        lambda X, y, w: func.vmap(func.grad(loss_of(f), 0), (None, 1, 0))(X[0], y.T, w)
    ),
    "hessian": lambda f: func.hessian(loss_of(f), 2),
    "jvp of jvp": lambda f: (
        lambda X, y, w: func.jvp(
            lambda w: func.jvp(lambda w: f(X, y, w), (w,), (y,))[1], (w,), (y,)
        )
    ),
    "forward over reverse": forward_over_reverse,
    "vectorised jacobian": lambda f: (
        lambda X, y, w: torch.autograd.functional.jacobian(lambda w: f(X, y, w), w, vectorize=True)
    ),
}


@cases("name", TRANSFORMS)
def test_transforms(name):
    close(TRANSFORMS[name](jaxwls.solve)(*draw()), TRANSFORMS[name](by_hand)(*draw()))


def test_vmap_makes_one_call_and_does_not_copy_a_shared_X():
    X, y, w = draw()
    layer = Layer(func.vmap(jaxwls.solve, (None, 0, 0)))
    graph = make_fx(layer, tracing_mode="fake")(X[0], y, w).graph
    (node,) = graph.find_nodes(op="call_function", target=OPERATOR)
    assert [a.meta["val"].shape for a in node.args[1]] == [X[0].shape, y.shape, w.shape]


TRACERS = {
    "compile": compiled,
    "make_fx": lambda f: make_fx(Layer(f))(*draw()),
    "jit.trace": lambda f: torch.jit.trace(Layer(f), draw()),
    "export": exported,
}


@cases("name", TRACERS)
@cases(("layer", "truth"), [(jaxwls.solve, by_hand), (fit_stderr, stderr)], ids=["solve", "fit"])
def test_a_trace_follows_new_data(name, layer, truth):
    args = draw(1, grad=True)
    traced = TRACERS[name](layer)
    close(with_gradients(loss_of(traced), args), with_gradients(loss_of(truth), args))


def test_a_compiled_step_may_call_backward_after_a_graph_break():
    args = draw(grad=True)
    compiled(lambda *a: loss_of(fit_stderr)(*a).backward())(*args)
    close(tuple(a.grad for a in args), with_gradients(loss_of(stderr), args)[1])


def test_a_fit_leaves_vmap():
    close(func.vmap(jaxwls.fit)(*draw()).stderr, stderr(*draw()))


def test_a_named_tuple_leaves_one_graph():
    close(compiled(jaxwls.diagnostics, fullgraph=True)(*draw()).residuals, residuals(*draw()))


def test_every_function_of_arrays_is_known_to_the_compiler():
    functions = [getattr(jaxwls, name) for name in jaxwls.__all__]
    functions += [getattr(jaxwls.closed_form, name) for name in jaxwls.closed_form.__all__]
    for function in filter(inspect.isfunction, functions):
        if "X" in inspect.signature(function).parameters:
            assert hasattr(function, "__wrapped__"), f"{function} needs graph_node or graph_break"


def test_export_finds_which_sizes_go_together():
    batch, n, p = map(torch.export.Dim, ("batch", "n", "p"))
    sizes = {0: batch, 1: n, 2: p}, {0: batch, 1: n}, {0: batch, 1: n}
    layer = Layer(lambda *args: jaxwls.solve(*args, intercept=True))
    program = torch.export.export(layer, draw(batch=9), dynamic_shapes=sizes)
    X, *_, coef, _ = (node.meta.get("val") for node in program.graph.nodes)
    assert list(map(str, coef.shape)) == [str(X.shape[0]), str(X.shape[2] + 1)]


@cases(
    "ridge",
    [lambda X: X.shape[0], lambda X: 1 / X.shape[0], lambda X: X.mean().item()],
    ids=["size", "ratio", "item"],
)
def test_an_exported_ridge_may_follow_a_size_or_a_value(ridge):
    layer = Layer(lambda X, y, w: jaxwls.solve(X, y, w, ridge=ridge(X)))
    sizes = [{0: torch.export.Dim("batch")}] * 3
    program = torch.export.export(layer, draw(1, batch=9), dynamic_shapes=sizes)
    args = draw()
    close(program.module()(*args), by_hand(*args, ridge(args[0])))


def test_numpy_scalars_are_stored_by_name():
    layer = Layer(lambda *a: jaxwls.solve(*a, ridge=np.float32(0.5), intercept=np.True_))
    graph = torch.export.export(layer, draw()).graph
    (node,) = graph.find_nodes(op="call_function", target=OPERATOR)
    assert node.args[0] == "solve(X, y, w, ridge, intercept=True)"


def test_a_new_entry_point_may_take_complex_tensors_and_a_callable():
    @entry_point
    def entry(a, b, *, then):
        return then(a * b.conj()), abs(a)

    def layer(a, b):
        return entry(a, b, then=jnp.exp)

    args = [torch.complex(y[0], w[0]).requires_grad_() for _, y, w in (draw(0), draw(1))]
    assert torch.autograd.gradcheck(layer, args, check_forward_ad=True, check_batched_grad=True)


def test_meta_tensors():
    X, y, w = (a.to("meta", torch.bfloat16) for a in draw(grad=True))
    coef, status = jaxwls.solve(X, X, multi_target=True, intercept=True, return_status=True)
    assert (coef.shape, coef.dtype, coef.is_meta) == ((4, 3, 2), torch.float32, True)
    assert (status.shape, status.dtype) == ((4,), torch.int8)
    assert torch.autograd.grad(coef.sum(), X)[0].shape == X.shape
    assert "meta" in repr(jaxwls.fit(X, y, w))
    with pytest.raises(ValueError, match="y must have shape"):
        jaxwls.solve(X, y[:, 1:])


@cases("layer", [jaxwls.solve, lambda *args: jaxwls.fit(*args).coef], ids=["solve", "fit"])
def test_a_bad_value_raises_only_in_eager_code(layer):
    X, y, w = draw()
    want = by_hand(X, y, w)
    w[1, 2], want[1] = -1, torch.nan
    for transform in compiled, func.vmap:
        close(transform(layer)(X, y, w), want, equal_nan=True)
    with pytest.raises(ValueError, match="w is negative in problem 1, row 2"):
        layer(X, y, w)


def test_advice_for_sparse_tensors_and_lists_of_parameters():
    X, y, w = draw(grad=True)
    with pytest.raises(TypeError, match=r"X\.to_dense"):
        jaxwls.solve(X.detach().to_sparse(), y)
    with pytest.raises(TypeError, match=r"w is a list .* torch\.stack"):
        jaxwls.solve(X, y, list(w))


def test_a_bad_value_raises_under_grad():
    X, y, w = draw()
    with pytest.raises(ValueError, match="w is negative"):
        func.grad(loss_of(jaxwls.solve), 2)(X, y, -w)


def test_a_compiled_backward_pass_reuses_the_forward_pass_and_then_frees_it(monkeypatch):
    from jaxwls._inputs.pytorch import running

    gc.collect()
    args, before = draw(grad=True), set(running._kept)
    loss = compiled(loss_of(jaxwls.solve))(*args)
    monkeypatch.delattr(running, "_jitted")  # which would solve again
    close(torch.autograd.grad(loss, args), with_gradients(loss_of(by_hand), args)[1])
    assert set(running._kept) == before


def test_the_stored_format_keeps_its_meaning():
    assert str(OPERATOR._schema) == "jaxwls::call_v1(str program, Tensor[] inputs) -> Tensor[]"
    X, y, w = args = draw()
    coef, pullback = func.vjp(by_hand, *args)
    found, ticket = OPERATOR("solve(X, y, w); keep((0, 1, 2))", args)
    close(found, coef)
    for number in ticket, torch.tensor(0):
        text = "solve(X, y, w); vjp((0, 1, 2), (0,)); reuse()"
        close(OPERATOR(text, [*args, coef, number]), pullback(coef))
    close(OPERATOR("solve(X, y, w); vmap((0, 1, 2))", args), [coef])
    tangent = func.jvp(lambda w: by_hand(X, y, w), (w,), (y,))[1]
    close(OPERATOR("solve(X, y, w); jvp((2,))", [*args, y]), [tangent])


@cases("text", ["", "print(X)", "solve(X, y, w); later()", "solve(X, y, w, check=print())"])
def test_an_unknown_program_is_refused(text):
    with pytest.raises(ValueError, match="cannot read the program"):
        OPERATOR(text, draw())


def test_a_fit_from_another_process_is_refused():
    with pytest.raises(RuntimeError, match="traced in another process"):
        OPERATOR("local('0123456789abcdef')", draw())


def test_a_saved_program_runs_in_a_process_that_imports_jaxwls_first():
    script = f"""
import importlib.util, sys, jax, jaxwls
jax.config.update("jax_disable_most_optimizations", True)
assert importlib.util.find_spec("torch") and "torch" not in sys.modules
import torch
assert "jaxwls" not in repr((sys.meta_path, torch.__spec__.loader, torch.__loader__))
X, y, w = (torch.rand(3, 9, *p, dtype=torch.float64) for p in [(2,), (), ()])
coef = torch.export.load({str(SAVED)!r}).module()(X, y, w)
X = torch.cat([torch.ones(3, 9, 1), X], -1)
gram = (X.mT * w[:, None]) @ X + torch.diag(torch.tensor([0, 0.5, 0.5]))
torch.testing.assert_close(coef, torch.linalg.solve(gram, X.mT @ (w * y)[..., None])[..., 0])
"""
    run(script)


def test_export_may_be_the_first_call_in_a_process_that_imports_torch_first():
    script = """
import sys, torch, jaxwls
assert torch.ops.jaxwls.call_v1.default and not {"sympy", "torch._dynamo"} & set(sys.modules)
class Layer(torch.nn.Module):
    def forward(self, X, y):
        return jaxwls.solve(X, y)
torch.export.export(Layer(), (torch.ones(3, 2), torch.ones(3)))
"""
    run(script)
