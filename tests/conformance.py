"""Hold each kernel of a back end to its pass's reference, verdicts included.

`test_kernels.py` does that on the CPU and on a GPU, and `interpreted_cuda.py` in the interpreter.
"""

import contextlib
import importlib
from typing import NamedTuple

import jax
import numpy as np
from truth import sample, with_condition

from jaxwls._core import verdicts
from jaxwls._core.layouts import Borrowed, Transposed, dense
from jaxwls._core.rows import Groups, Rows
from jaxwls._jax import backends
from jaxwls._kernels import passes
from jaxwls._kernels.interface import Pass
from jaxwls._kernels.results import Fixed, Terms, Wanted
from jaxwls._kernels.tolerances import tolerances

PASSES = {name: value for name, value in vars(passes).items() if isinstance(value, Pass)}
BATCH = 12  # one problem of each kind in `_problems`


class Case(NamedTuple):
    n: int
    p: int
    k: int = 1
    dtype: str = "float32"
    ones: bool = False
    twist: str = ""  # one of `TWISTS`

    def __str__(self):
        return "-".join(str(field) for field in self if field not in ("", False))


def _borrowed(rows):
    def borrow(array):
        memory = np.concatenate([np.full(3, np.nan, array.dtype), array.ravel()])
        return Borrowed(memory[None], np.array([3], np.int32), array.shape[:1], array.shape[1:])

    return rows.replace(X=borrow(rows.X), y=borrow(rows.y), w=borrow(rows.w))


def _grouped(rows):
    ids = np.random.default_rng(0).integers(0, 2, (1, 1, rows.n), np.int32)
    return jax.tree.map(lambda a: a[:, None], rows).replace(groups=Groups(ids, 3))


def _partly_shared(rows):
    rows = jax.tree.map(lambda a: a.reshape(3, 4, *a.shape[1:]), rows)
    return rows.replace(X=rows.X[:, :1], y=rows.y[:1, :1])


def _transposed_X(rows):
    live = np.broadcast_to(np.arange(rows.X.shape[-1]) != 1, rows.X.shape[::2])
    return rows.replace(X=Transposed(rows.X.mT, live))


TWISTS = {
    "": lambda rows: rows,
    "unweighted": lambda rows: rows.replace(w=None),
    "borrowed": _borrowed,
    "grouped": _grouped,
    "shared": _partly_shared,
    "transposed X": _transposed_X,
    "transposed y": lambda rows: rows.replace(y=Transposed(rows.y.mT)),
    "independent": lambda rows: rows.replace(independent_targets=True),
}

# Sizes lie around the kernels' registers, tiles and splits.
CASES = [
    Case(1, 1),
    Case(13, 3, 2, "float16", ones=True),
    Case(41, 8, 1, "float64", ones=True),
    Case(37, 11, twist="unweighted"),
    Case(41, 4, 9, "float64", twist="transposed y"),
    Case(67, 17, 3, "float64", ones=True, twist="borrowed"),
    Case(131, 64, ones=True),
    Case(59, 41, 16, ones=True, twist="transposed X"),
    Case(521, 2, ones=True, twist="shared"),
    Case(521, 19, 2, "float64", ones=True),
    Case(97, 9, 1, "bfloat16", twist="grouped"),
    Case(33, 5, 3, twist="independent"),
    Case(29, 6, twist="borrowed"),
    Case(23, 3, twist="transposed X"),
]


def _problems(case):
    """A problem for each verdict and each kind of bad value, and their ridges."""
    n, p, k = case[:3]
    X, _, w = sample(n, BATCH, n, p)
    y, ridge = sample(p, BATCH, n, k)[0], np.zeros((BATCH, p + case.ones))
    X[0, -1], w[0, -1] = np.nan, 0  # padding
    X[1, :, 0] = 0
    w[2] = 0
    ridge[3, case.ones :] = 2
    w[4, 0], y[5, 0], ridge[6, -1] = -1, np.inf, -1
    X[7, :, -1] = X[7, :, 0]
    if n > 2 * p:
        X[8], y[8, :, 0], w[8] = with_condition(0, n, p, 30, 0.1)
        X[9], y[9, :, 0], w[9] = with_condition(1, n, p, 3e4, 0.1)
    if case.dtype == "float64":
        X[10, :, 0] *= 1e-110
        w[11] *= 1e307
    return Rows(*(a.astype(case.dtype) for a in (X, y, w)), ones=case.ones), ridge


def calls(case):
    """Arguments and options for each pass."""
    rows, ridge = _problems(case)
    rows, rng = TWISTS[case.twist](rows), np.random.default_rng(1)
    ridge = ridge.reshape(*((3, 4) if case.twist == "shared" else rows.X.shape[:-2]), -1)
    F = np.triu(rng.normal(0, 0.01 / rows.P, (*rows.batch, rows.P, rows.P)))
    coef, u, t, h = rng.normal(0, 0.01, (4, *rows.batch, rows.P, rows.k))
    for complete in (True, False):
        limits = tolerances(rows, is_single=case.dtype != "float64", complete=complete)
        options = {"tolerances": limits, "complete": complete}
        yield "cholesky_solve", (rows, ridge), options
        yield "refined_solve", (rows, ridge, np.full((1,) * rows.row_axis, 1e-7)), options
    for states in ((None, None), (coef, None), (coef, F)):
        yield "moments", (rows, *states), {}
    yield "totals", (rows,), {"with_levels": not case.ones, "with_targets": case.p != 11}
    yield "projections", (rows, F, coef), {}
    wanted = Wanted(case.twist != "shared", case.twist != "shared", rows.w is not None)
    yield "row_cotangents", (rows, Fixed(coef, t), Terms(u, h)), {"wanted": wanted}
    c = rng.normal(size=(*rows.batch, rows.n, rows.k))
    at, given = Fixed(coef, t, F, u[..., 0] > 0), Terms(u, h, u[..., 0, :], F.mT, c[..., 0], c)
    yield "row_cotangents", (rows, at, given), {"wanted": wanted}
    if isinstance(rows.X, np.ndarray | Borrowed) and rows.groups is None:
        design = rows.replace(w=None if rows.w is None else np.asarray(dense(rows.w)) > 0)
        yield "times", (design, coef), {}
        yield "transpose_times", (design, F if rows.k == 1 else None), {}
    for power in range(3 if rows.k == 1 else 0):
        yield "sandwich_meat", (rows, F, coef), {"power": power}
    if rows.n < 100 and rows.groups is None:
        options = {"window": 4 * rows.P, "tolerances": limits, "with_levels": not case.ones}
        yield "solve_windows", (rows, abs(ridge), np.array([-0.01] * len(ridge))), options
        if case.p == 6:  # a series in each lane
            yield "solve_windows", (rows, abs(ridge), np.zeros(1)), options | {"window": rows.n}

    A = rng.normal(size=(4, max(case.n % 20, case.p), case.p + case.k))
    A[1, :, 0], A[2, :, : case.p] = 0, 0
    yield (
        "pivoted_qr",
        (A, abs(A[..., -1]) if case.k > 1 else None),
        {"P": case.p, "invert": case.ones},
    )
    yield "inverse_factor", (A.mT @ A, 1 + abs(A[:1, 0])), {}
    if case.p < 10:
        cotangents = (
            rng.normal(size=(*A.shape[:2], *s)) for s in ((case.p, A.shape[2]), (case.k,))
        )
        yield "running_cotangents", (A, abs(A[..., -1]), rng.random(4), *cotangents), {}
    yield "sort_ids", (rng.integers(0, case.p, (2, case.n), np.int32),), {"count": case.p + 1}
    yield "queue", (np.arange(case.n) % 3 == 0,), {}


@contextlib.contextmanager
def inside_a_region(backend):
    with (
        jax.enable_x64(True),
        backends.target(backend),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield


def served(backend, case):
    with inside_a_region(backend):
        return [(n, a, o) for n, a, o in calls(case) if PASSES[n].has_kernel(*a, **o)]


def check(backend, case):
    chosen = served(backend, case)

    def run(way, target):
        def each(all_args):
            return [
                way(PASSES[name])(*a, **o) for (name, _, o), a in zip(chosen, all_args, strict=True)
            ]

        with inside_a_region(target):
            return jax.tree.map(np.asarray, jax.jit(each)([args for _, args, _ in chosen]))

    results = run(lambda each: each.kernels[backend].run, backend)
    references = run(lambda each: each.reference, "portable")
    for (name, args, _), got, want in zip(chosen, results, references, strict=True):
        try:
            COMPARISONS.get(name, _same_where_valid)(got, want, *args)
        except AssertionError as error:
            raise AssertionError(f"{name} on {backend}: {error}") from None


def check_coverage(backend):
    """Some case must reach each kernel, with each feature that it claims to understand."""
    importlib.import_module(f"jaxwls._kernels.{backend}")
    reached = {}
    for name, args, _ in (call for case in CASES for call in served(backend, case)):
        reached.setdefault(name, set()).update(getattr(args[0], "features", ()))
    claims = {n: p.kernels[backend].understands for n, p in PASSES.items() if backend in p.kernels}
    assert claims
    assert reached == claims, {n: claims[n] - reached.get(n, set()) for n in claims}


def _close(got, want, where, tolerance=1e-10):
    """For each problem `where` asks, relative to its largest entry."""
    assert (got.shape[where.ndim :], got.dtype) == (want.shape[where.ndim :], want.dtype)
    if got.dtype.itemsize < 8 and got.dtype.kind not in "biu":
        tolerance = float(jax.numpy.finfo(got.dtype).eps)
    got, want = (
        np.broadcast_to(a, where.shape + a.shape[where.ndim :])[where] for a in (got, want)
    )
    for a, b, rtol in zip(got, want, np.broadcast_to(tolerance, where.shape)[where], strict=True):
        a, b = np.asarray(a, float), np.asarray(b, float)
        np.testing.assert_allclose(a, b, rtol, rtol * abs(b[np.isfinite(b)]).max(initial=1e-3))


def _is_valid(rows):
    """For each problem, whether its rows hold neither a bad value nor an overflow."""
    with inside_a_region("portable"):
        moments = jax.jit(passes.moments.reference)(rows, None, None)
    size = abs(np.asarray(moments.gram)).sum((-2, -1)) + np.asarray(moments.squares).sum(-1)
    return np.broadcast_to(size < 1e300, rows.batch)


def _same_where_valid(got, want, rows, *_):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        _close(a, b, _is_valid(rows))


def _same_moments(got, want, rows, coef, F):
    _same_where_valid(got, want, rows)
    if coef is None:  # and a bad value must show
        sizes = [m.gram.sum((-2, -1)) + m.squares.sum(-1) for m in (got, want)]
        np.testing.assert_array_equal(*np.isfinite(np.broadcast_arrays(*sizes)))


def _same_projections(got, want, *_):
    is_finite = np.isfinite(want.fitted[..., 0])
    np.testing.assert_array_equal(np.isfinite(got.fitted[..., 0]), is_finite)
    for a, b in zip(got, want, strict=True):
        _close(a, b, is_finite)


def _same_solutions(got, want, *_, where=True):
    np.testing.assert_array_equal(*(np.where(where, a.verdict, 0) for a in (got, want)))
    is_usable = where & ~np.isin(want.verdict, [verdicts.INVALID, verdicts.NEEDS_QR])
    assert not got.coef[where & ~is_usable].any()
    # Ill-conditioned problems agree only as far as a first pass can tell.
    tolerance = np.where(verdicts.needs_second_pass(want.verdict), 1e-4, 1e-7)
    for name in set(want._fields) - {
        "verdict",
        "inverse_factor",
        "rank_mask",
        "cancellation",
        "heavy",
    }:
        _close(getattr(got, name), getattr(want, name), is_usable, tolerance)
    if "inverse_factor" in want._fields:  # the basis of the range and of the null space are free
        _close(got.rank_mask.sum(-1), want.rank_mask.sum(-1), is_usable)
        for part in (True, False):
            bases = (a.inverse_factor * (a.rank_mask == part)[..., None, :] for a in (got, want))
            _close(*(basis @ basis.mT for basis in bases), is_usable, tolerance)
        is_regular = is_usable & (want.verdict != verdicts.RANK_DEFICIENT)
        _close(*(np.minimum(a.cancellation, 1e10) for a in (got, want)), is_regular, 1e-2)


def _same_windows(got, want, rows, *_):
    """A kernel that works by QR has moments of its own, so a short window may go either way."""
    is_long = np.arange(rows.n) > 2 * rows.P
    is_tame = (np.arange(BATCH) <= 8)[:, None] & is_long
    _same_solutions(got[0], want[0], where=is_tame)
    is_solved = is_tame & verdicts.is_solved(want[0].verdict)
    for name, a, b in zip(want[1]._fields, got[1], want[1], strict=True):
        _close(a, b, is_solved & ((want[1].nobs > 0) | (name != "levels")))


def _same_everywhere(got, want, *_):
    for a, b in zip(got, want, strict=True):
        _close(a, b, np.array(True))


def _same_queue(got, want, _):
    assert got.length == want.length
    np.testing.assert_array_equal(got.places[: got.length], want.places[: want.length])


COMPARISONS = {
    "cholesky_solve": _same_solutions,
    "refined_solve": _same_solutions,
    "solve_windows": _same_windows,
    "moments": _same_moments,
    "projections": _same_projections,
    "pivoted_qr": _same_everywhere,
    "inverse_factor": _same_everywhere,
    "running_cotangents": _same_everywhere,
    "sort_ids": _same_everywhere,
    "queue": _same_queue,
}
