"""The second pass for a chunk of problems, where no kernel can make it for the whole batch."""

import jax
import jax.numpy as jnp
from jax import Array

from .._core.solution import Coefficients, Solution, coefficients_only
from .._kernels import passes
from .._kernels.portable import cholesky
from .._kernels.results import Moments
from .chunks import Chunk, Tile


def refine_chunk(chunk: Chunk, first: Solution | Coefficients) -> Solution | Coefficients:
    """Cholesky QR twice, which also serves where refinement would, and saves compiling that."""

    def moments(coef: Array | None, F: Array | None) -> Moments:
        def of_tile(tile: Tile) -> Moments:
            return passes.moments(tile.rows, coef, F)

        return chunk.fold(of_tile, lambda sums, tile: jax.tree.map(jnp.add, sums, of_tile(tile)))

    ridge = chunk.without_rows().ridge_if_any()
    if isinstance(first, Solution):
        return cholesky.cholesky_qr2(first, ridge, moments)
    plain = moments(None, None)
    F, diagonal = cholesky.factor(plain.gram, ridge)
    factored = Solution(
        first.coef, first.verdict, F, diagonal != 0, plain.squares, plain.nobs, jnp.zeros(())
    )
    return coefficients_only(cholesky.cholesky_qr2(factored, ridge, moments))
