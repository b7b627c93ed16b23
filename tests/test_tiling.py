"""Large calls work on tiles. That must bound their memory, and change no result."""

import jax
import numpy as np
import pytest
from truth import assert_same_statistics, sample
from workloads import WORKLOADS, working_memory

import jaxwls
from jaxwls._core import tiling
from jaxwls._estimators import rolling
from jaxwls._jax import tiles


@pytest.mark.parametrize("name", WORKLOADS)
def test_working_memory(name, each_backend):
    workload = WORKLOADS[name]
    assert working_memory(jax.jit(workload.fun).lower(*workload.args).compile()) <= workload.memory


@pytest.fixture
def both_ways(monkeypatch):
    """A function's result from tiles of a few hundred numbers, and from one tile."""

    def run(fun):
        whole, loops = fun(), []
        jax.clear_caches()
        monkeypatch.setattr(tiling, "LEAST_ELEMENTS", 300)
        monkeypatch.setattr(rolling, "STRETCHES", 2)
        monkeypatch.setattr(rolling, "KERNEL_ROOM", 1)
        monkeypatch.setattr(tiles, "fold", _recording(tiles.fold, loops))
        tiled = fun()
        jax.clear_caches()
        assert loops
        return tiled, whole

    return run


def _recording(fun, calls):
    return lambda *args: calls.append(args) or fun(*args)


def awkward(*shape):
    """With padding, an offset that needs refinement, and a stretch of rows that lose rank."""
    X, y, w = sample(5, *shape)
    X[..., 0] += 1e3
    X[..., 7, :], w[..., 7] = np.nan, 0
    X[..., 100:150, 1] = X[..., 100:150, 2]
    return X, y, w


@pytest.mark.parametrize("shape", [(11, 37, 6), (2, 307, 6)], ids=["problems", "rows"])
@pytest.mark.parametrize("cov", ["HC3", "cluster", "lags"])
@pytest.mark.parametrize("in_groups", [False, True], ids=["", "grouped"])
def test_covariances(shape, cov, in_groups, both_ways):
    rng, n = np.random.default_rng(0), shape[1]
    # One cluster is longer than a tile.
    clusters = jaxwls.Cluster(rng.integers(0, 20, shape[:2]).clip(8))
    cov = {"cluster": clusters, "lags": jaxwls.NeweyWest(3)}.get(cov, cov)
    options = {"groups": rng.integers(0, 2, n)} if in_groups else {}
    with jaxwls.backend("portable"):
        fit = jaxwls.grouped if in_groups else jaxwls.fit
        tiled, whole = both_ways(lambda: fit(*awkward(*shape), cov=cov, **options))
    assert np.isfinite(whole.stderr).all()
    assert_same_statistics(tiled, whole, 1e-9)


@pytest.mark.parametrize(
    ("shape", "window"), [((401, 3), 21), ((401, 3), 170), ((401, 3), None), ((23, 53, 3), 21)]
)
def test_windows(shape, window, each_backend, both_ways):
    X, y, w = awkward(*shape)
    y[..., -4] = np.inf
    options = {"window": window, "decay": 0.99, "intercept": True, "check": False}
    tiled, whole = both_ways(lambda: jaxwls.rolling(X, y, w, **options))
    np.testing.assert_array_equal(tiled.status, whole.status)
    assert_same_statistics(tiled[..., 6:], whole[..., 6:], 1e-8)
