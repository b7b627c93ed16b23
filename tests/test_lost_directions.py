"""A direction that only negligible rows identify is solved exactly, or reported as lost."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from truth import assert_near, exact_coef, sample

import jaxwls
from jaxwls import Status

N = 60
ROW = np.arange(N)
SPANS = [1e6, 1e9, 1e12, 1e16, 1e20, 1e30, 1e60]


def problem(kind, span):
    X, y, w = sample(len(kind), N, 3)
    is_heavy = ROW % 42 == 5
    if kind in ("repeated", "repeated constraint"):
        X[47] = X[5]
        y[47] = y[5] + (kind == "repeated")
    elif kind == "sparse constraints":
        X[:, 0] = is_heavy
    elif kind != "constraints":
        is_heavy = ROW >= 20
        X[:, 0] = ~is_heavy if kind == "switched off" else is_heavy
    if kind == "switched on, with timestamps":
        X[:, 1] = 1.7e9 + ROW
    return X, y, np.where(is_heavy, span, 1) * w


# For each kind, the span up to which it must be solved even without going back to the rows.
KINDS = {
    "constraints": 1e60,
    "sparse constraints": 1e60,
    "switched off": 1e60,
    "repeated constraint": 1e20,
    "repeated": 1e9,
    "switched on": 1e9,
    "switched on, with timestamps": 1e9,
}
CASES = [(kind, span) for kind in KINDS for span in SPANS]


def streamed(X, y, w):
    stream = jaxwls.Stream.empty(3, intercept=True)
    for part in np.split(ROW, 3):
        stream = stream.update(X[:, part], y[:, part], w[:, part])
    return stream.fit()


def sharded(*arrays):
    mesh = jax.make_mesh((2,), ("rows",), (AxisType.Auto,), devices=jax.devices("cpu"))
    with jax.enable_x64(True):
        arrays = jax.device_put(arrays, NamedSharding(mesh, PartitionSpec(None, "rows")))
        return jax.tree.map(np.asarray, jaxwls.fit(*arrays, intercept=True))


WAYS = {
    "fit": lambda *arrays: jaxwls.fit(*arrays, intercept=True),
    "rolling": lambda *arrays: jaxwls.rolling(*arrays, intercept=True)[:, -1],
    "stream": streamed,
    "sharded": sharded,
}


@pytest.mark.parametrize("way", WAYS)
def test_ok_means_right(way):
    problems = [problem(*case) for case in CASES]
    fit = WAYS[way](*map(np.stack, zip(*problems, strict=True)))
    for (kind, span), arrays, coef, status in zip(
        CASES, problems, fit.coef, fit.status, strict=True
    ):
        want = exact_coef(*arrays, intercept=True)
        if status == Status.OK:
            assert_near(coef[1:], want[1:], 1e-5)
            continue
        assert span > max(KINDS[kind], 1e16 if way == "fit" else 0), kind
        X, is_heavy = arrays[0], arrays[2] > 10
        assert_near(*(X[is_heavy] @ b[1:] + b[0] for b in (coef, want)), 1e-6)
        if kind.startswith("switched on"):
            assert_near(coef[2:], want[2:], 1e-6)


@pytest.mark.parametrize(("dtype", "backend"), [(np.float32, "auto"), (np.float64, "portable")])
def test_weights_that_underflow_under_decay(dtype, backend):
    n, decay = 400, 2.0**-3
    X, y, _ = sample(0, n, 2)
    X[:, 0] = np.arange(n) < 20
    X, y = X.astype(dtype), y.astype(dtype)
    weights = np.stack([np.ones(n), np.arange(n) < 40]).astype(dtype)  # the second stops
    with jaxwls.backend(backend):
        fits = jaxwls.rolling(X, y, weights, decay=decay, intercept=True)
    is_ok = fits.status[:, 30:] == Status.OK
    errors = fits.stderr[:, 30:]
    assert (np.isfinite(errors) & (errors > 0))[is_ok].all()
    assert fits.rank[:, -1].tolist() == [2, 0]
    assert np.isnan(fits.stderr[0, -1]).tolist() == [False, True, False]
    for w, coef, ok in zip(weights, fits.coef, is_ok, strict=True):
        end = 31 + np.flatnonzero(ok)[-1]
        decayed = w[:end] * (2.0**500 * decay ** np.arange(end - 1, -1, -1.0))
        assert_near(coef[end - 1], exact_coef(X[:end], y[:end], decayed, intercept=True), 1e-6)


def test_repeated_heavy_rows_whose_zeros_fill_in():
    X, y = np.array([[0, 0], [0, 0], [1, 1], [1, 0], [0, 1.0]]), np.array([1, 2, 3, 2, 2.5])
    weights = np.array([[2 * span, span, 3 * span, 1, 1] for span in SPANS])
    coef, status = jaxwls.solve(X, y, weights, intercept=True, return_status=True)
    for span, w, got, is_ok in zip(SPANS, weights, coef, status == Status.OK, strict=True):
        want = exact_coef(X, y, w, intercept=True)
        assert is_ok or span > 1e16
        assert_near(*((got, want) if is_ok else (X[:3] @ got[1:], X[:3] @ want[1:])), 1e-9)
