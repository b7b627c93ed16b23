"""`Fit`: a solved batch. Statistics are computed when they are asked for."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from . import _arguments, _bad_values, _table
from ._arrays import accept, entry_point, frames, is_known, owned, to_host
from ._float64 import in_float64
from ._pairs import ready_for_float32
from ._statistics import inference
from ._statistics.estimates import Estimates, Opened

INTERVALS = inference.conf_int, inference.mean_interval, inference.observation_interval


@entry_point
def _evaluate(stored: Estimates, X: Any, w: Any, level: Any, *, statistic: Callable) -> Array:
    args: list = []
    if X is not None:
        X = _arguments.matrix("X", X)
        p = stored.coef.high.shape[stored.status.ndim] - stored.intercept
        if X.shape[-1] != p:
            advice = "; leave out the intercept's column" * stored.intercept
            raise ValueError(
                f"X must have {p} columns as in the fit, but has shape {X.shape}{advice}"
            )
        w = None if w is None else _arguments.per_row("w", w, X)
        X, w, status = _arguments.aligned(X=(X, 2), w=(w, 1), fit=(stored.status, 0))
        stored = jax.tree.map(lambda a: a[(None,) * (status.ndim - stored.status.ndim)], stored)
        args = [X] if w is None else [X, w]
    if level is not None:
        if jnp.ndim(level):
            raise ValueError(f"level must be a scalar, but has shape {jnp.shape(level)}")
        args.insert(0, _arguments.real("level", level))

    def compute(stored: Estimates, args: list) -> Array:
        fit = Opened(stored)
        values = statistic(fit, *args)
        if statistic in INTERVALS:
            return jnp.stack([fit.output(bound) for bound in values], -1)
        return fit.output(values)

    return in_float64(compute, stored, args)


def _stored(name: str, doc: str) -> Any:
    return property(lambda fit: getattr(fit._estimates, name), doc=doc)


def _derived(statistic: Callable, doc: str) -> Any:
    return property(lambda fit: fit._compute(statistic), doc=doc)


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """The result of `fit`, `grouped`, `rolling` and `Stream.fit`: an immutable pytree.

    It holds no rows of data. Every value has the batch axes first; with `multi_target`, those that
    depend on y gain a last axis k. What is undefined is NaN. `fit[i]` picks from the batch.
    `docs/statistics.md` defines each value.
    """

    _estimates: Estimates
    _names: tuple[str, ...] | None = None

    status = _stored("status", "A `Status` for each problem.")
    rank = _stored("rank", "The rank of X'WX + Λ.")
    nobs = _stored("nobs", "The number of rows with w > 0.")
    rss = _stored("rss", "Σ w·residual², without the penalty.")
    df_resid = _stored("df_resid", "`nobs` minus the trace of the hat matrix.")
    dispersion = _stored("dispersion", "`rss / df_resid`: the variance of a row with w = 1.")
    cov = _derived(inference.cov, "The covariance of `coef`, (..., p, p).")
    stderr = _derived(inference.stderr, "NaN for a coefficient that the data do not identify.")
    tvalues = _derived(inference.tvalues, "`coef / stderr`.")
    pvalues = _derived(inference.pvalues, "Two-sided, from Student's t on `df_resid`.")
    r_squared = _derived(inference.r_squared, "Centred if the model has a constant.")
    adj_r_squared = _derived(inference.adj_r_squared, "R², adjusted for the degrees of freedom.")
    f_statistic = _derived(inference.f_statistic, "The classical test of all slopes.")
    log_likelihood = _derived(inference.log_likelihood, "At its maximum over the dispersion.")
    reml_log_likelihood = _derived(inference.reml_log_likelihood, "The restricted likelihood.")
    aic = _derived(inference.aic, "The dispersion counts as a parameter, as in R.")
    bic = _derived(inference.bic, "The dispersion counts as a parameter, as in R.")

    @property
    def coef(self) -> Any:
        """As from `solve`. It is rounded, so prefer `predict` to `X @ coef`."""
        return self._estimates.coef.high

    def _compute(self, statistic: Callable, X: Any = None, w: Any = None, level: Any = None) -> Any:
        frames.same_names(frames.column_names(X), self._names)
        args = accept(X=X, w=w, level=level)
        if isinstance(
            self.status, np.ndarray
        ):  # answer in NumPy, unless a derivative would be lost
            traced = any(isinstance(a, jax.core.Tracer) for a in args)
            args = [np.asarray(a) if isinstance(a, jax.Array) and not traced else a for a in args]
        _bad_values.require("level", args[2], "between 0 and 1", lambda a: (a > 0) & (a < 1))
        _bad_values.require("w", args[1], "finite and not negative", _bad_values.is_weight)
        return owned(_evaluate(self._estimates, *args, statistic=statistic))

    def conf_int(self, level: Any = 0.95) -> Any:
        """Confidence intervals for `coef`, with a last axis (lower, upper)."""
        return self._compute(inference.conf_int, level=level)

    def predict(self, X: Any) -> Any:
        """x'β for new rows `(..., m, p)`, from the unrounded coefficients."""
        return self._compute(inference.predict, X)

    def predict_interval(
        self, X: Any, w: Any = None, *, level: Any = 0.95, kind: str = "observation"
    ) -> Any:
        """Intervals for a new "observation" of weight w (default 1), or for its "mean".

        The last axis is (lower, upper). A row that the data do not determine gets NaN.
        """
        if kind not in ("observation", "mean"):
            raise ValueError(f"kind must be 'observation' or 'mean', not {kind!r}")
        if kind == "mean":
            return self._compute(inference.mean_interval, X, None, level)
        return self._compute(inference.observation_interval, X, w, level)

    def summary(self) -> str:
        """A table of the coefficients; for a batch, the counts by status."""
        return _table.summary(self, self._names, self._estimates)

    def __repr__(self) -> str:
        return _table.compact(self)

    def __getitem__(self, index: Any) -> "Fit":
        parts, batch = index if isinstance(index, tuple) else (index,), tuple(self.status.shape)
        if all(map(is_known, parts)):
            # JAX would clamp an index that is out of range, and any array would index into p.
            on_host = (to_host(a) if hasattr(a, "shape") else a for a in parts)
            try:
                np.broadcast_to(0, batch)[tuple(on_host)]
            except IndexError as error:
                raise IndexError(f"this Fit has the batch shape {batch}: {error}") from None

        def pick(array: Any) -> Any:
            picked = array[(*parts, *(slice(None),) * (array.ndim - len(batch)))]
            return np.asarray(picked) if isinstance(array, np.ndarray) else picked

        return Fit(jax.tree.map(pick, self._estimates), self._names)

    def tree_flatten(self) -> tuple[tuple, Any]:
        return (ready_for_float32(self._estimates),), self._names

    @classmethod
    def tree_unflatten(cls, names: Any, children: tuple) -> "Fit":
        return cls(children[0], names)
