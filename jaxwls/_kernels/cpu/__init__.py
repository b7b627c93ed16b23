"""The CPU kernels: Numba functions that XLA calls on its own threads."""

from .fast_pass import fast_pass
from .groups import sort_by_group
from .householder import triangularise
from .moments import moments, score_moments
from .rowwise import lengths_and_fitted, pull_back
from .totals import totals
from .xla import split_count

__all__ = [
    "fast_pass",
    "lengths_and_fitted",
    "moments",
    "pull_back",
    "score_moments",
    "sort_by_group",
    "split_count",
    "totals",
    "triangularise",
]
