"""`Fit`: a solved batch. Statistics are computed when they are asked for."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from .._core.batches import prepend_axes
from .._inputs import alignment, bad_values, shapes
from .._inputs.dispatch import entry_point
from .._inputs.kinds import Accepted, accept, is_known, owned, to_host
from .._inputs.pytorch.decorators import container, graph_break
from .._inputs.types import Array, ArrayLike
from .._jax.double_float import ready_for_float32
from .._jax.float64 import in_float64
from .._statistics import inference
from .._statistics.estimates import Estimates, WorkingEstimates
from . import fit_text

INTERVALS = inference.conf_int, inference.mean_interval, inference.observation_interval


@container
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
    _groups: tuple | None = None

    @property
    def coef(self) -> Array:
        """As from `solve`. It is rounded, so prefer `predict` to `X @ coef`."""
        return self._estimates.coef.high

    @property
    def status(self) -> Array:
        """A `Status` for each problem."""
        return self._estimates.status

    @property
    def groups(self) -> np.ndarray | None:
        """The labels along the last batch axis, if `grouped` was given any but integers."""
        if not self._groups:
            return None
        return np.array(self._groups, object if isinstance(self._groups[0], tuple) else None)

    @property
    def rank(self) -> Array:
        """The rank of X'WX + Λ."""
        return self._estimates.rank

    @property
    def nobs(self) -> Array:
        """The number of rows with w > 0."""
        return self._estimates.nobs

    @property
    def rss(self) -> Array:
        """Σ w·residual², without the penalty."""
        return self._estimates.rss

    @property
    def df_resid(self) -> Array:
        """`nobs` minus the trace of the hat matrix."""
        return self._estimates.df_resid

    @property
    def dispersion(self) -> Array:
        """`rss / df_resid`: the variance of a row with w = 1."""
        return self._estimates.dispersion

    @property
    def cov(self) -> Array:
        """The covariance of `coef`, `(..., p, p)`."""
        return self._compute(inference.cov)

    @property
    def stderr(self) -> Array:
        """The standard errors of `coef`; NaN for one that the data do not identify."""
        return self._compute(inference.stderr)

    @property
    def tvalues(self) -> Array:
        """`coef / stderr`."""
        return self._compute(inference.tvalues)

    @property
    def pvalues(self) -> Array:
        """Two-sided, from Student's t on `df_resid`, or on G − 1 with G clusters."""
        return self._compute(inference.pvalues)

    @property
    def r_squared(self) -> Array:
        """R², centred if the model has a constant."""
        return self._compute(inference.r_squared)

    @property
    def adj_r_squared(self) -> Array:
        """R², adjusted for the degrees of freedom."""
        return self._compute(inference.adj_r_squared)

    @property
    def f_statistic(self) -> Array:
        """The Wald test of all coefficients but the constant, under the fit's `cov`."""
        return self._compute(inference.f_statistic)

    @property
    def log_likelihood(self) -> Array:
        """At its maximum over the dispersion."""
        return self._compute(inference.log_likelihood)

    @property
    def reml_log_likelihood(self) -> Array:
        """The marginal likelihood, with the ridge as a prior. It can be a loss for the ridge."""
        return self._compute(inference.reml_log_likelihood)

    @property
    def aic(self) -> Array:
        """Akaike's criterion. The dispersion counts as a parameter, as in R."""
        return self._compute(inference.aic)

    @property
    def bic(self) -> Array:
        """Schwarz's criterion. The dispersion counts as a parameter, as in R."""
        return self._compute(inference.bic)

    def conf_int(self, level: ArrayLike = 0.95) -> Array:
        """Confidence intervals for `coef`, from Student's t.

        Args:
            level: the coverage, a scalar between 0 and 1.

        Returns:
            The shape of `coef`, with a last axis (lower, upper).

        >>> import jaxwls
        >>> jaxwls.fit([[1], [1], [1]], [1, 2, 3]).conf_int(0.9).round(3)
        array([[0.314, 3.686]])
        """
        return self._compute(inference.conf_int, level=level)

    def predict(self, X: ArrayLike) -> Array:
        """x'β for new rows, from the unrounded coefficients.

        Args:
            X: `(..., m, p)`, without the intercept's column. Batch axes broadcast with the fit's.

        Returns:
            `(..., m)`, or `(..., m, k)` with `multi_target`.

        >>> import jaxwls
        >>> jaxwls.fit([[0], [1], [2]], [1, 3, 5], intercept=True).predict([[10]]).round(9)
        array([21.])
        """
        return self._compute(inference.predict, X)

    def predict_interval(
        self,
        X: ArrayLike,
        w: ArrayLike | None = None,
        *,
        level: ArrayLike = 0.95,
        kind: str = "observation",
    ) -> Array:
        """Intervals around `predict`. A row that the data do not determine gets NaN.

        Args:
            X: as for `predict`.
            w: `(..., m)`, the weights of the new observations; 1 by default.
            level: as for `conf_int`.
            kind: "observation" for a new y, or "mean" for its expected value.

        Returns:
            The shape of `predict`'s result, with a last axis (lower, upper).

        >>> import jaxwls
        >>> jaxwls.fit([[1], [1], [1]], [1, 2, 3]).predict_interval([[1]], level=0.9).round(3)
        array([[-1.372,  5.372]])
        """
        if kind not in ("observation", "mean"):
            raise ValueError(f"kind must be 'observation' or 'mean', not {kind!r}")
        if kind == "mean":
            return self._compute(inference.mean_interval, X, None, level)
        return self._compute(inference.observation_interval, X, w, level)

    @graph_break
    def summary(self) -> str:
        """Describe the fit.

        Returns:
            A table of the coefficients; for a batch, the counts by status.

        >>> import jaxwls
        >>> jaxwls.fit([[1], [1], [1]], [1, 2, 3]).summary().splitlines()[0]
        'Weighted least squares: OK, nobs 3, rank 1, df_resid 2'
        """
        return fit_text.summary(self._estimates, self._names, self._compute)

    @graph_break
    def __repr__(self) -> str:
        return fit_text.compact(self._estimates)

    @graph_break
    def __getitem__(self, index: object) -> "Fit":
        parts, batch = index if isinstance(index, tuple) else (index,), tuple(self.status.shape)
        groups = None
        if all(map(is_known, parts)):
            # JAX would clamp an index that is out of range, and any array would index into p.
            on_host = tuple(to_host(a) if hasattr(a, "shape") else a for a in parts)
            try:
                np.broadcast_to(0, batch)[on_host]
            except IndexError as error:
                raise IndexError(f"this Fit has the batch shape {batch}: {error}") from None
            groups = self._groups_at(on_host)

        def pick(array: Accepted) -> Accepted:
            picked = array[(*parts, *(slice(None),) * (array.ndim - len(batch)))]
            return np.asarray(picked) if isinstance(array, np.ndarray) else picked

        return Fit(jax.tree.map(pick, self._estimates), self._names, groups)

    def _groups_at(self, index: tuple) -> tuple | None:
        """None unless each place on the last axis of `self[index]` is of one group."""
        # A transformation may have taken the axis of groups away.
        if not self._groups or self.status.shape[-1:] != (len(self._groups),):
            return None
        places = np.broadcast_to(np.arange(len(self._groups)), self.status.shape)[index]
        if places.ndim == 0 or places.size == 0:
            return None
        first = places[(0,) * (places.ndim - 1)]
        return tuple(self._groups[i] for i in first) if (places == first).all() else None

    def tree_flatten(self) -> tuple[tuple[Estimates], tuple]:
        return (ready_for_float32(self._estimates),), (self._names, self._groups)

    @classmethod
    def tree_unflatten(cls, labels: tuple, children: tuple[Estimates]) -> "Fit":
        return cls(children[0], *labels)

    @graph_break
    def _compute(
        self,
        statistic: Callable,
        X: ArrayLike | None = None,
        w: ArrayLike | None = None,
        level: ArrayLike | None = None,
    ) -> Array:
        alignment.same_names(alignment.column_names(X), self._names)
        args = accept(X=X, w=w, level=level)
        is_traced = any(isinstance(a, jax.core.Tracer) for a in args)
        if isinstance(self.status, np.ndarray) and not is_traced:  # then no derivative is lost
            args = [to_host(a) if isinstance(a, jax.Array) else a for a in args]
        X, w, level = args
        bad_values.require("level", level, "between 0 and 1", lambda a: (a > 0) & (a < 1))
        bad_values.require("w", w, "finite and not negative", bad_values.is_weight)
        return owned(_evaluate(self._estimates, X, w, level, statistic=statistic))


@entry_point
def _evaluate(
    stored: Estimates,
    X: jax.Array | None,
    w: jax.Array | None,
    level: jax.Array | None,
    *,
    statistic: Callable,
) -> jax.Array:
    if X is not None:
        stored, X, w = _aligned_with_rows(stored, X, w)
    if level is not None:
        if jnp.ndim(level):
            raise ValueError(f"level must be a scalar, but has shape {jnp.shape(level)}")
        level = shapes.real("level", level)

    def compute(stored: Estimates, args: dict[str, jax.Array]) -> jax.Array:
        fit = WorkingEstimates(stored)
        values = statistic(fit, **args)
        if statistic in INTERVALS:
            return jnp.stack([fit.output.per_target(bound) for bound in values], -1)
        return fit.output.per_target(values)

    given = {"X": X, "w": w, "level": level}
    return in_float64(compute, stored, {name: a for name, a in given.items() if a is not None})


def _aligned_with_rows(
    stored: Estimates, X: jax.Array, w: jax.Array | None
) -> tuple[Estimates, jax.Array, jax.Array | None]:
    X = shapes.matrix("X", X)
    p = stored.coef.high.shape[stored.status.ndim] - stored.intercept
    if X.shape[-1] != p:
        advice = "; leave out the intercept's column" if stored.intercept else ""
        raise ValueError(f"X must have {p} columns as in the fit, but has shape {X.shape}{advice}")
    w = None if w is None else shapes.per_row("w", w, X)
    X, w, status = shapes.aligned(X=(X, 2), w=(w, 1), fit=(stored.status, 0))
    return prepend_axes(stored, status.ndim - stored.status.ndim), X, w
