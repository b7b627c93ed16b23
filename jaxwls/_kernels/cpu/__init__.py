"""The CPU kernels: Numba functions that XLA calls on its own threads."""

from .backward import can_pull_back, pull_back
from .fast_pass import fast_pass
from .groups import sort_by_group
from .householder import triangularise
from .leverage import lengths_and_fitted
from .moments import moments, score_moments
from .totals import totals
from .windows import windows
from .xla import split_count

__all__ = [
    "can_pull_back",
    "fast_pass",
    "lengths_and_fitted",
    "moments",
    "pull_back",
    "score_moments",
    "sort_by_group",
    "split_count",
    "totals",
    "triangularise",
    "windows",
]
