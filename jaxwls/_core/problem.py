"""A batch of weighted least-squares problems."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from .._jax.float64 import to_float64
from .._jax.records import Record, static
from .axes import per_problem
from .rows import Rows


def rank_tolerance(dtype: DTypeLike) -> float:
    """Relative size below which a singular value is rounding noise of data in `dtype`.

    Rounding to float32 moves a unit column by up to eps/2, and a dependence involves a few columns.
    In float64 the solver's own rounding, some hundred eps on long columns, is the larger term.
    """
    is_rounded = jnp.issubdtype(dtype, jnp.floating) and np.dtype(dtype).itemsize < 8
    return 2 * float(np.finfo(np.float32).eps) if is_rounded else 1e-13


def uniform_tolerance(dtype: DTypeLike, batch_axes: int) -> Array:
    """`rank_tolerance` for a whole batch. It is float32, so that it can exist with x64 off."""
    return jnp.full((1,) * batch_axes, rank_tolerance(dtype), jnp.float32)


class Origin(Record):
    """What the rank decision needs to know of the rows that an R factor stands for."""

    # Their factor with every row scaled to one size. A few very heavy rows make R look
    # rank-deficient, but not this.
    equilibrated: Array = per_problem(2)
    root_weights: Array = per_problem(1)  # for each row of R, of the rows that make it up
    # A row is spare if no pivot has used it up, so its rounding stays in all later directions.
    spare_sizes: Array = per_problem(1)  # the largest term of such a row in each column of √W·X
    spare_root_weight: Array = per_problem(0)  # the largest
    intercept: bool = static()  # whether the first column is one

    def scaled(self, root: Array) -> "Origin":
        """For the same rows with their weights times `root`², which has an axis of size 1 last."""
        return self.replace(
            root_weights=self.root_weights * root,
            spare_sizes=self.spare_sizes * root,
            spare_root_weight=self.spare_root_weight * root[..., 0],
        )


class Condensed(Record):
    """Goes with a problem whose first rows are R factors, which stand for many rows."""

    origin: Origin  # at unit weight
    rss: Array = per_problem(1)  # that the factors have left behind, at their present weight
    # (..., P, P + k). It is zero, and carries the part of the tangent of X'W[X y] that the factors
    # cannot; see `_solver/factor_tangents.py`.
    moment_tangent: Array | None = per_problem(2, None)


class Problem(Record):
    """Minimise Σ w (y − x'β)² + Σ ridge β² for each target."""

    rows: Rows
    rank_tolerance: Array = per_problem(0)
    ridge: Array | None = per_problem(1, None)  # (..., 1), or one for each slope
    condensed: Condensed | None = None
    intercept: bool = static(False)  # the first coefficient is outside the penalty and the norm
    decays: bool = static(False)  # whether weights shrink over time, and so may underflow
    dtype: DTypeLike = static(np.float64)  # to which the results will be rounded
    y_dtype: DTypeLike = static(np.float64)  # in which the user held y

    @property
    def batch(self) -> tuple[int, ...]:
        return self.rows.batch_with(*jax.tree.leaves(self.replace(rows=None)))

    @property
    def is_single(self) -> bool:
        return self.dtype == np.float32

    @property
    def is_merged(self) -> bool:
        return self.decays or self.condensed is not None

    def with_rows(self, **changes: object) -> "Problem":
        return self.replace(rows=self.rows.replace(**changes))

    def ridge_diagonal(self) -> Array:
        """The diagonal of Λ, (..., P)."""
        batch_axes = self.rows.row_axis
        ridge = jnp.zeros((1,) * (batch_axes + 1)) if self.ridge is None else to_float64(self.ridge)
        ridge = jnp.broadcast_to(ridge, (*ridge.shape[:-1], self.rows.P - self.intercept))
        return jnp.pad(ridge, [(0, 0)] * batch_axes + [(int(self.intercept), 0)])

    def ridge_if_any(self) -> Array | None:
        return None if self.ridge is None else self.ridge_diagonal()
