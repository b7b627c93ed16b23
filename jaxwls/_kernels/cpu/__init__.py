"""The CPU kernels: Numba functions that XLA calls on its own threads. Importing registers them."""

from . import (  # noqa: F401
    backward,
    cholesky,
    counting_sort,
    householder,
    inverse_factor,
    moments,
    products,
    projections,
    reverse_scan,
    totals,
    windows,
)
