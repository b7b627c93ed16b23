"""A `Solution` as the outputs of a task."""

from typing import NamedTuple

import numpy as np

from ..._core.solution import Coefficients, Solution
from .calls import Output, Result


class SolutionOutputs(NamedTuple):
    coef: Output
    verdict: Output
    inverse_factor: Output = None
    rank_mask: Output = None
    rss: Output = None
    nobs: Output = None
    cancellation: Output = None

    def solved(self) -> Solution | Coefficients:
        if self.inverse_factor is None:
            return Coefficients(self.coef, self.verdict)
        return Solution(**self._asdict())


def solution_outputs(P: int, k: int, complete: bool, *leading: int) -> SolutionOutputs:
    outputs = SolutionOutputs(Result((*leading, P, k)), Result(leading, np.int8))
    if not complete:
        return outputs
    return outputs._replace(
        inverse_factor=Result((*leading, P, P)),
        rank_mask=Result((*leading, P), np.bool_),
        rss=Result((*leading, k)),
        nobs=Result(leading),
        cancellation=Result(leading),
    )
