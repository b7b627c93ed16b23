"""NumPy arrays and PyTorch tensors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from truth import assert_near, exact_coef, sample, single

import jaxwls
from jaxwls._core.layouts import Borrowed
from jaxwls._inputs.borrowing import borrow

X, y, w = sample(0, 10, 2)
LONG = np.arange(40) % 10


def test_a_numpy_call_inside_a_trace_runs_at_once_in_float64():
    seen = []

    def step(scale):
        seen.append(jaxwls.solve(X, y, w))
        return scale * jaxwls.solve(X, y * scale, w)

    assert_near(jax.jit(step)(2.0), 4 * exact_coef(X, y, w), 1e-6)
    assert isinstance(seen[0], np.ndarray)
    assert seen[0].flags.writeable
    assert_near(seen[0], exact_coef(X, y, w), 1e-14)


def test_a_numpy_fit_keeps_its_accuracy_inside_jit():
    times = (1.7e9 + 128 * np.arange(10))[:, None]
    fit = jaxwls.fit(times, y, intercept=True)
    assert_near(jax.jit(fit.predict)(*single(times)), fit.predict(times), 1e-6)
    assert_near(jax.jit(jaxwls.Fit.predict)(fit, *single(times)), fit.predict(times), 1e-6)
    assert isinstance(fit.predict(*single(times)), np.ndarray)


def test_large_integers_do_not_wrap_around():
    times = 1_700_000_000_000 + 2**30 * np.arange(10)[:, None]
    assert_near(jaxwls.solve(times, *single(y)), exact_coef(times, y), 1e-6)


def at_offset(array, dtype, offset):
    """A copy that starts `offset` bytes into a page, amid NaN."""
    memory = np.full(array.size + 2048, np.nan, dtype)
    start = (-memory.ctypes.data % 4096 + offset) // memory.itemsize
    memory[start : start + array.size] = array.ravel()
    return memory[start : start + array.size].reshape(array.shape)


@pytest.fixture
def on_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_large_numpy_arrays_are_read_in_place(dtype, monkeypatch, on_cpu):
    from jaxwls._kernels.cpu import row_buffers

    handed, hand = [], row_buffers._stored
    monkeypatch.setattr(row_buffers, "_stored", lambda a: handed.append(a) or hand(a))
    X, y, w = (at_offset(a, dtype, 24) for a in sample(1, 3001, 23, 3))
    X[-1, :, 2] = X[-1, :, 1]
    coefs = jaxwls.solve(X, y, w), jaxwls.Stream.empty(3).update(X, y, w).fit().coef
    for b in (0, -2, -1):
        assert_near(tuple(coef[b] for coef in coefs), [exact_coef(X[b], y[b], w[b])] * 2, 1e-7)

    assert [type(a) for a in handed[:3]] == [Borrowed] * 3
    memory = borrow(X).memory
    with jax.enable_x64(True):
        assert jax.device_put(memory).unsafe_buffer_pointer() == X.ctypes.data - 24


def test_one_program_serves_every_address(on_cpu):
    views = [
        borrow(at_offset(np.ones((3001, 23)), np.float32, offset)) for offset in range(0, 64, 4)
    ]
    assert len({view.memory.shape for view in views}) == 1


def test_borrowing_reads_no_page_beyond_the_array(on_cpu):
    array = at_offset(np.ones((1 << 17) - 8), np.float32, 16)
    memory = borrow(array).memory
    assert memory.ctypes.data + memory.nbytes == array.ctypes.data - 16 + (1 << 19)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.quick
def test_torch_first_and_second_derivatives(torch):
    args = [torch.tensor(a, requires_grad=True) for a in (X[:5], y[:5], w[:5], np.float64(0.5))]

    def layer(X, y, w, ridge):
        return jaxwls.solve(X, y, w, ridge=ridge)

    assert torch.autograd.gradcheck(layer, args)
    assert torch.autograd.gradgradcheck(layer, args)


def test_torch_through_the_other_functions(torch):
    def results(X, y, w):
        stream = jaxwls.Stream.empty(2).update(X[:4], y[:4], w[:4]).update(X[4:], y[4:], w[4:])
        return (
            jaxwls.fit(X, y, w).predict_interval(X[:2]).sum()
            + jaxwls.rolling(X[LONG], y[LONG], w[LONG], window=8).stderr[-1].sum()
            + jaxwls.grouped(X, y, w, groups=np.arange(10) % 2).coef.sum()
            + jaxwls.log_likelihood(stream.fit().coef, X, y, w)
        )

    tensors = [torch.tensor(a, requires_grad=True) for a in (X, y, w)]
    results(*tensors).backward()
    direction = sample(2, 10, 2)
    low, high = (
        results(*(a + t * d for a, d in zip((X, y, w), direction, strict=True)))
        for t in (-1e-6, 1e-6)
    )
    slope = sum((t.grad.numpy() * d).sum() for t, d in zip(tensors, direction, strict=True))
    assert_near(slope, (high - low) / 2e-6, 1e-7)


def test_torch_views_half_precision_and_later_edits(torch):
    design = torch.tensor(X.T.copy(), dtype=torch.bfloat16).T.requires_grad_()
    targets = torch.tensor(np.append(0, y), dtype=torch.float32)[1:].expand(3, 10)
    coef = jaxwls.solve(design, targets)
    want = exact_coef(design.detach().float().numpy(), targets[0].numpy())
    coef.sum().backward(retain_graph=True)
    assert (coef.dtype, design.grad.dtype) == (torch.float32, torch.bfloat16)
    targets[0].zero_()
    assert_near(coef.detach().numpy(), [want] * 3, 1e-6)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        coef.sum().backward()
    with pytest.raises(TypeError, match="both JAX arrays and PyTorch tensors"):
        jaxwls.solve(design, jnp.ones(10))


def test_torch_tensors_without_plain_memory(torch):
    design, targets = torch.tensor(X), torch.tensor(y)
    negated = torch.complex(targets, -targets).conj().imag  # only a flag negates it
    assert_near(jaxwls.solve(design, negated).numpy(), exact_coef(X, y), 1e-14)
    assert_near(jaxwls.solve(design, y[::-1].copy()[::-1]).numpy(), exact_coef(X, y), 1e-14)
    assert jaxwls.solve(design[:0], targets[:0]).tolist() == [0, 0]
    design.untyped_storage().resize_(0)  # as FSDP does with a parameter that has been used


def test_a_pinned_tensor_stays_on_the_cpu(torch, monkeypatch):
    design = torch.tensor(X)
    if torch.cuda.is_available():
        design = design.pin_memory()
    else:
        monkeypatch.setattr(torch.Tensor, "is_pinned", lambda tensor: True)
    assert_near(jaxwls.solve(design, y).numpy(), exact_coef(X, y), 1e-14)


def test_rocm_users_are_sent_to_jaxs_rocm_build(torch, monkeypatch):
    from jaxwls._inputs.pytorch import memory

    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.raises(RuntimeError, match="ROCm build"):
        memory.start_jax.__wrapped__("cuda")


@pytest.fixture
def gpus(torch):
    if not (torch.cuda.is_available() and jax.default_backend() == "gpu"):
        pytest.skip("needs a GPU")
    return [torch.device("cuda", i) for i in range(torch.cuda.device_count())]


def test_unaligned_views_on_each_gpu(torch, gpus):
    for gpu in gpus:
        leaves = [torch.tensor(a, device=gpu).float().requires_grad_() for a in (X, y, w)]
        coef = jaxwls.solve(*(a[1:] for a in leaves))
        coef.backward(torch.ones(3, device=gpu)[1:])
        assert coef.device == gpu
        want, pull = jax.vjp(lambda *data: jaxwls.solve(*(a[1:] for a in data)), *single(X, y, w))
        got = coef, *(a.grad for a in leaves)
        assert_near(tuple(a.numpy(force=True) for a in got), (want, *pull(jnp.ones(2))), 1e-6)


def test_a_gpu_tensor_may_be_edited_once_the_call_returns(torch, gpus):
    design = torch.randn(20_000, 512, 8, device=gpus[0])
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        for slope in range(1, 6):
            targets = (slope * design.sum(-1)).requires_grad_()
            coef = jaxwls.solve(design, targets, check=False)
            (gradient,) = torch.autograd.grad(coef.sum(), targets)
            total = (gradient * targets).sum(-1)
            design.normal_()
            assert torch.allclose(coef, torch.full_like(coef, slope), rtol=1e-5)
            assert torch.allclose(total, coef.sum(-1), rtol=1e-4)
