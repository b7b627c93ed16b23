"""A field that is added to a record reaches every chunk and tile, or is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conformance import inside_a_region

from jaxwls._core import tiling
from jaxwls._core.axes import axes_of_leaves, per_problem, per_row
from jaxwls._core.problem import Problem
from jaxwls._core.rows import Rows
from jaxwls._solver.chunks import redo

pytestmark = pytest.mark.quick


class RowsWithOffsets(Rows):
    offsets: jax.Array | None = per_row(1, None)


class ProblemWithPrior(Problem):
    prior: jax.Array | None = per_problem(1, None)


X, OFFSETS, PRIOR = np.ones((4, 5, 2)), np.arange(20.0).reshape(4, 5), np.array([[100.0, 200]])
PROBLEM = ProblemWithPrior(RowsWithOffsets(X, X, offsets=OFFSETS), np.zeros(1), prior=PRIOR)


def test_chunks_and_tiles_carry_new_fields():
    def total(chunk, _):
        offsets = chunk.fold(lambda tile: tile.rows.offsets.sum(-1), None)
        return offsets + chunk.without_rows().prior.sum(-1)

    with inside_a_region("portable"):
        sums = jax.jit(lambda p: redo(p, jnp.arange(4) % 2 == 1, jnp.zeros(4), total))(PROBLEM)
        tile = tiling.take_rows(PROBLEM.rows, 1, 2)
    np.testing.assert_array_equal(sums, [0, 335, 0, 385])
    np.testing.assert_array_equal(tile.offsets, OFFSETS[:, 1:3])


def test_sharding_knows_the_axes_of_new_fields():
    assert axes_of_leaves(PROBLEM) == ((2, True), (2, True), (1, True), (0, False), (1, False))


def test_a_field_without_axes_is_refused():
    class Careless(Rows):
        offsets: jax.Array | None = None

    with pytest.raises(TypeError, match=r"declare Careless\.offsets"):
        Careless(X, X, offsets=OFFSETS).map_rows(abs)
