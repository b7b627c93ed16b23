"""The middle rungs for a chunk of problems, where no kernel takes them for the whole batch."""

import jax.numpy as jnp
from jax import Array

from .._core.solution import Coefficients, Solution, coefficients_only
from .._jax.float64 import to_float64
from .._kernels import passes
from .._kernels.portable import cholesky, semidefinite
from .._kernels.results import Moments
from .._kernels.tolerances import Tolerances
from .chunks import Chunk


def refine_chunk(chunk: Chunk, first: Solution | Coefficients) -> Solution | Coefficients:
    """Cholesky QR twice, which also serves where refinement would, and saves compiling that."""

    def moments(coef: Array | None, F: Array | None) -> Moments:
        return chunk.sum(lambda rows: passes.moments.on_tile(rows, coef, F))

    ridge = chunk.without_rows().ridge_if_any()
    if isinstance(first, Solution):
        return cholesky.cholesky_qr2(first, ridge, moments)
    plain = moments(None, None)
    F, diagonal = cholesky.factor(plain.gram, ridge)
    factored = Solution(
        first.coef, first.verdict, F, diagonal != 0, plain.squares, plain.nobs, jnp.zeros(())
    )
    return coefficients_only(cholesky.cholesky_qr2(factored, ridge, moments))


def solve_singular_chunk(
    limits: Tolerances, chunk: Chunk, first: Solution | Coefficients
) -> Solution | Coefficients:
    own = chunk.without_rows()
    tolerance = to_float64(own.rank_tolerance)
    sums = semidefinite.RowSums(
        n=chunk.problem.rows.n,
        moments=lambda coef: chunk.sum(lambda rows: passes.moments.on_tile(rows, coef, None)),
        violations=lambda null: chunk.sum(
            lambda rows: semidefinite.violations(rows, null, tolerance)
        ),
    )
    solution = semidefinite.solve(own.rows, sums, tolerance, limits)
    return solution if isinstance(first, Solution) else coefficients_only(solution)
