"""Every back end that can run here, against the portable references."""

import conformance
import jax
import numpy as np
import pytest

import jaxwls
from jaxwls._core import verdicts
from jaxwls._core.axes import per_row
from jaxwls._core.rows import Rows
from jaxwls._kernels import passes


@pytest.fixture(params=sorted({"cpu", jaxwls.backend_name()} - {"portable"}))
def backend(request):
    with jax.default_device(jax.devices(request.param)[0]):
        yield request.param


@pytest.mark.parametrize("case", conformance.CASES, ids=str)
def test_kernels_equal_their_references(backend, case):
    conformance.check(backend, case)


@pytest.mark.parametrize("name", ["cpu", "cuda"])
@pytest.mark.quick
def test_the_cases_reach_every_kernel_and_feature(name):
    conformance.check_coverage(name)


def test_the_cases_reach_every_verdict():
    _, args, options = next(conformance.calls(conformance.Case(41, 8, 1, "float64", ones=True)))
    with conformance.inside_a_region("portable"):
        found = jax.jit(lambda *args: passes.cholesky_solve(*args, **options))(*args).verdict
    known = {value for name, value in vars(verdicts).items() if name.isupper()}
    assert set(np.asarray(found).tolist()) == known


class RowsWithOffsets(Rows):
    offsets: jax.Array | None = per_row(1, None)


@pytest.mark.parametrize("name", ["cpu", "cuda"])
@pytest.mark.quick
def test_a_new_field_takes_the_portable_path(name):
    X, y = np.ones((9, 5, 2)), np.ones((9, 5, 1))
    step = passes.refined_solve if name == "cpu" else passes.cholesky_solve
    with conformance.inside_a_region(name):
        assert step.has_kernel(RowsWithOffsets(X, y), None)
        assert not step.has_kernel(RowsWithOffsets(X, y, offsets=y[..., 0]), None)
