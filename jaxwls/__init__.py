"""Batched, differentiable weighted least squares on JAX."""

from . import closed_form
from ._api.backend import backend, backend_name
from ._api.covariances import Cluster, NeweyWest
from ._api.derivative_check import DerivativeCheck, check_derivatives
from ._api.diagnostics import Diagnostics, diagnostics
from ._api.fit import fit
from ._api.fit_result import Fit
from ._api.fit_variance import VarianceFit, fit_variance
from ._api.grouped import grouped
from ._api.likelihood import hessian, log_likelihood, score
from ._api.rolling import rolling
from ._api.solve import solve
from ._api.stream import Stream
from ._core.status import Status
from ._inputs.pytorch.loading import load_with_torch as _load_with_torch
from ._inputs.types import Array, ArrayLike

_load_with_torch()

__version__ = "0.1.0"

__all__ = [
    "Array",
    "ArrayLike",
    "Cluster",
    "DerivativeCheck",
    "Diagnostics",
    "Fit",
    "NeweyWest",
    "Status",
    "Stream",
    "VarianceFit",
    "backend",
    "backend_name",
    "check_derivatives",
    "closed_form",
    "diagnostics",
    "fit",
    "fit_variance",
    "grouped",
    "hessian",
    "log_likelihood",
    "rolling",
    "score",
    "solve",
]
