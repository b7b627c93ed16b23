"""Batched, differentiable weighted least squares on JAX."""

from . import closed_form
from ._backend import backend, backend_name
from ._fit import diagnostics, fit, grouped, rolling
from ._model import DerivativeCheck, check_derivatives, hessian, log_likelihood, score
from ._problem import Status
from ._result import Fit
from ._solve import solve
from ._statistics.influence import Diagnostics
from ._statistics.sandwich import Cluster, NeweyWest
from ._stream import Stream
from ._variance import VarianceFit, fit_variance

__version__ = "0.1.0"

__all__ = [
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
