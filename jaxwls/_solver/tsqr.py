"""R factors: any number of rows condensed to O(P²) numbers, and merged, by orthogonal steps."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from .._core.linalg import short_sum
from .._core.masking import divide, masked
from .._core.rows import Rows
from .._jax.float64 import to_float64
from .._kernels import passes


class RFactor(NamedTuple):
    """Once merged, it has P rows. They are triangular only up to the order of the columns."""

    R: Array  # (..., P, P + k), with the same least-squares problem as √W·[X y]
    # (..., P, P): the same for X with every row scaled to one size. A few very heavy rows make R
    # look rank-deficient, but not this.
    equilibrated: Array
    rss: Array  # (..., k): the part of y that no coefficients can fit
    nobs: Array
    is_invalid: Array

    @property
    def P(self) -> int:
        return self.equilibrated.shape[-1]

    @property
    def X(self) -> Array:
        return self.R[..., : self.P]

    @property
    def y(self) -> Array:
        return self.R[..., self.P :]


def equilibrate(X: Array) -> Array:
    """Rows scaled to the same size, whatever the units of the columns."""
    scales = divide(1, short_sum(abs(X), -2))
    return X * divide(1, short_sum(abs(X) * scales[..., None, :]))[..., None]


def of_rows(rows: Rows, factors: tuple[Array, Array] | None = None) -> RFactor:
    """The rows as they are, yet to be merged.

    If some come from an R factor, `factors` is their mask and their rows of its `equilibrated`.
    """
    X, y, w = rows.design(), rows.targets(), rows.weights()
    is_fine = jnp.isfinite(X).all(-1) & jnp.isfinite(w) & (w > 0)
    if not rows.independent_targets:
        is_fine &= jnp.isfinite(y).all(-1)
    X, y, roots = masked(is_fine, X), masked(is_fine, y), jnp.sqrt(jnp.where(is_fine, w, 0))
    if factors is None:
        equilibrated = equilibrate(X)
    else:  # equilibrating a factor would turn its rounding noise into rank
        is_factor, known = factors
        equilibrated = masked(is_factor, known, equilibrate(masked(~is_factor, X)))
    return RFactor(
        R=jnp.concatenate([X, y], -1) * roots[..., None],
        equilibrated=equilibrated,
        rss=jnp.zeros((*y.shape[:-2], rows.k)),
        nobs=to_float64(is_fine.sum(-1)),
        is_invalid=(~is_fine & (w != 0)).any(-1),
    )


def merge(*parts: RFactor) -> RFactor:
    """The factor of all the parts' rows, of which each may have any number."""
    P = parts[0].P

    def qr(blocks: list[Array]) -> tuple[Array, Array]:
        stacked = jnp.concatenate(blocks, -2)
        missing = [(0, 0)] * (stacked.ndim - 2) + [(0, max(P - stacked.shape[-2], 0)), (0, 0)]
        found = passes.pivoted_qr(jnp.pad(stacked, missing), P=P, invert=False)
        return found.top, found.leftover

    R, leftover = qr([part.R for part in parts])
    return RFactor(
        R=R,
        equilibrated=qr([part.equilibrated for part in parts])[0],
        rss=sum((part.rss for part in parts), leftover),
        nobs=sum((part.nobs for part in parts[1:]), parts[0].nobs),
        is_invalid=jnp.stack([part.is_invalid for part in parts]).any(0),
    )
