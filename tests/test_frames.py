"""Data as people hold it: frames, labels, masks and coordinates."""

from decimal import Decimal

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from truth import assert_near, exact_coef, sample

import jaxwls

X, y, w = sample(0, 12, 2)
ROW = np.arange(12)
FIRM = (2 - ROW) % 3
NAMES = np.array(["a", "b", "c"])[FIRM]
DAYS = np.datetime64("2024-01-01", "D") + FIRM
TABLES = {
    "pandas": pd.DataFrame,
    "nullable": lambda columns: pd.DataFrame(columns).convert_dtypes(),
    "polars": pl.DataFrame,
    "arrow": pa.table,
    "record batch": pa.record_batch,
}


@pytest.mark.parametrize("kind", TABLES)
def test_frames(kind):
    table, weights = TABLES[kind], w * (ROW != 3)
    columns = {
        "dose": [Decimal(f"{x:.3f}") for x in X[:, 0]],
        "treated": [None if i == 3 else bool(x > 0) for i, x in enumerate(X[:, 1])],
        "count": [1, 5, 2, None, 7, 3, 3, 9, 4, 1, 0, 2],
    }
    frame, swapped = table(columns), table(dict(reversed(columns.items())))
    fit = jaxwls.fit(frame, pl.Series(y), pd.Index(weights))
    assert_near(fit.coef, exact_coef(np.array(list(columns.values()), float).T, y, weights), 1e-13)
    assert "treated" in fit.summary()
    with pytest.raises(ValueError, match=r"X is not finite.*missing.*row 3"):
        jaxwls.solve(frame, y)
    for column in (list("abcdefghijkl"), DAYS):
        with pytest.raises(TypeError, match="column 'city' of X"):
            jaxwls.solve(table({"city": column}), y)
    with pytest.raises(ValueError, match="in that order"):
        fit.predict(swapped)
    with pytest.raises(ValueError, match="in that order"):
        jaxwls.solve([frame, swapped], y, weights)
    with pytest.raises(ValueError, match="in that order"):
        jaxwls.Stream.empty(3).update(frame, y, weights).update(swapped, y)


def test_pandas_columns_may_repeat_a_name_or_be_sparse():
    repeated = pd.DataFrame(X, columns=["x", "x"])
    sparse = pd.DataFrame(X).astype(pd.SparseDtype(float, 0))
    assert_near(jaxwls.solve([repeated] * 2, y, w)[1], exact_coef(X, y, w), 1e-13)
    assert_near(jaxwls.solve(sparse, y, w), exact_coef(X, y, w), 1e-13)
    assert jaxwls.solve(pd.DataFrame(X).astype("float16"), np.float32(y)).dtype == np.float32


@pytest.mark.parametrize("kind", ["pandas", "polars", "arrow"])
def test_the_narrowest_column_sets_the_rank_tolerance(kind):
    celsius = np.float32(15 + 8 * X[:, 0])
    frame = TABLES[kind]({"c": celsius, "f": celsius * 1.8 + 32, "flag": FIRM < 1})
    stream = jaxwls.Stream.empty(3, intercept=True).update(frame, y)
    assert jaxwls.fit(frame, y, intercept=True).rank == 3
    assert stream.fit().rank == 3


def test_indexes_must_agree():
    frame, series = pd.DataFrame(X), pd.Series(y)
    with pytest.raises(ValueError, match="indexes of X and w differ"):
        jaxwls.solve(frame, series, pd.Series(w)[::-1])
    with pytest.raises(ValueError, match="indexes of y and groups differ"):
        jaxwls.grouped(X, series, groups=pd.Series(FIRM)[::-1])
    with pytest.raises(ValueError, match="indexes of X and y differ"):
        jaxwls.solve([frame, frame], [series, series[::-1]])
    both = jaxwls.solve([frame, frame[::-1]], [series, series[::-1]])
    assert_near(both[0], both[1], 1e-13)


def test_coordinates_must_agree():
    sites = np.stack([X + i for i in ROW])
    design = xr.DataArray(sites, {"site": ROW, "time": ROW, "term": ["u", "v"]})
    targets = xr.DataArray(sites[..., 0] * y, {"site": ROW, "time": ROW})
    fit = jaxwls.fit(design, targets)
    assert_near(fit.coef[4], exact_coef(sites[4], sites[4, :, 0] * y, np.ones(12)), 1e-13)
    for wrong in (targets[::-1], targets[:, ::-1], targets.T, pd.Series(y)[::-1]):
        with pytest.raises(ValueError, match="indexes of X and y differ"):
            jaxwls.solve(design, wrong)
    with pytest.raises(ValueError, match="in that order"):
        fit.predict(design[..., ::-1])


def test_masks_inside_lists_count():
    masked = np.ma.array(y, mask=ROW == 4)
    for targets in ([y, masked], [[y], [masked]], [list(y), list(masked)]):
        with pytest.raises(ValueError, match=r"y is not finite.*row 4"):
            jaxwls.solve(X, targets)


LABELS = {
    "list": list(NAMES),
    "strings": NAMES.astype(np.dtypes.StringDType()),
    "index": pd.Index(NAMES),
    "multi-index": pd.MultiIndex.from_arrays([NAMES, FIRM]),
    "extension array": pd.Series(NAMES).values,
    "one column": pd.DataFrame({"firm": NAMES}),
    "dates": DAYS,
    "zoned dates": pd.DatetimeIndex(DAYS, tz="UTC"),
    "categories": pd.Categorical(10**10 - FIRM, 10**10 - np.arange(4)),
    "polars dates": pl.Series(DAYS),
    "polars categories": pl.Series(NAMES, dtype=pl.Categorical),
    "enum": pl.Series(np.array(["z", "y", "x"])[FIRM], dtype=pl.Enum(["z", "y", "x"])),
    "arrow": pa.array(NAMES),
    "dictionary": pa.array(NAMES).dictionary_encode(),
    "xarray": xr.DataArray(NAMES),
}


@pytest.mark.parametrize("kind", LABELS)
def test_labels_act_as_their_places(kind):
    by_id = jaxwls.fit(X, y, cov=jaxwls.Cluster(FIRM))
    assert_near(jaxwls.fit(X, y, cov=jaxwls.Cluster(LABELS[kind])).stderr, by_id.stderr, 1e-13)
    fit = jaxwls.grouped(X, y, w, groups=LABELS[kind])
    assert len(fit.groups) == 3
    for firm in range(3):
        assert_near(fit.coef[firm], exact_coef(X, y, w * (firm == FIRM)), 1e-12)


def test_large_ids_do_not_merge_beside_a_jax_array():
    def stderr(ids):
        return jaxwls.fit(jnp.asarray(X), jnp.asarray(y), cov=jaxwls.Cluster(ids)).stderr

    np.testing.assert_array_equal(stderr(pd.Index(10**10 + FIRM)), stderr(FIRM))


def test_the_names_of_groups_follow_an_index():
    fit = jaxwls.grouped(X, np.stack([y, w]), groups=NAMES)
    assert list(fit.groups) == list(fit[1].groups) == ["a", "b", "c"]
    assert list(jax.jit(lambda fit: fit[:, ::-2])(fit).groups) == ["c", "a"]
    assert fit[0, 1].groups is None


ABSENT = ROW == 5
WITH_A_HOLE = {
    "None": [None if hole else name for hole, name in zip(ABSENT, NAMES, strict=True)],
    "NaN": [np.nan if hole else name for hole, name in zip(ABSENT, NAMES, strict=True)],
    "masked": np.ma.array(FIRM, mask=ABSENT),
    "masked rows": [np.ma.array(FIRM, mask=ABSENT)],
    "NaT": np.where(ABSENT, np.datetime64("NaT", "D"), DAYS),
    "NA": pd.Index(pd.Series(FIRM, dtype="Int64").mask(ABSENT)),
    "category": pd.Series(NAMES, dtype="category").mask(ABSENT),
    "polars": pl.Series(FIRM).scatter(5, None),
    "arrow": pa.array(NAMES, mask=ABSENT),
}


@pytest.mark.parametrize("kind", WITH_A_HOLE)
def test_a_missing_label_is_bad_only_on_a_row_with_weight(kind):
    for call in (
        lambda w, ids, **options: jaxwls.fit(X, y, w, cov=jaxwls.Cluster(ids), **options),
        lambda w, ids, **options: jaxwls.grouped(X, y, w, groups=ids, **options),
    ):
        ids = WITH_A_HOLE[kind]
        with pytest.raises(ValueError, match=r"label .* is missing.*row 5"):
            call(w, ids)
        assert (call(w, ids, check=False).status == jaxwls.Status.INVALID_INPUT).all()
        found, want = (call(w * ~ABSENT, labels).stderr for labels in (ids, FIRM))
        assert_near(found.reshape(want.shape), want, 1e-13)


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda: jaxwls.solve(pd.Series(y), y), r"X\.to_frame\(\)"),
        (lambda: jaxwls.solve(X, pd.DataFrame(y)), "from a frame by its name"),
        (lambda: jaxwls.solve(X, X, X**2, multi_target=True), "make the targets a batch"),
        (lambda: jaxwls.fit(X, y, cov=jaxwls.Cluster((FIRM, ROW))), r"Cluster\(a, b\)"),
        (lambda: jaxwls.fit(X, y, cov=jaxwls.Cluster(pd.DataFrame(X))), r"Cluster\(a, b\)"),
        (lambda: jaxwls.fit(X, y, cov=jaxwls.Cluster(np.c_[FIRM, ROW])), r"Cluster\(a, b\)"),
    ],
)
def test_advice_fits_what_was_passed(call, advice):
    with pytest.raises(ValueError, match=advice):
        call()


def test_a_frame_of_targets_may_be_transposed_into_a_batch():
    frame, Y = pd.DataFrame(X, index=ROW + 5), pd.DataFrame({"u": y, "v": -y}, index=ROW + 5)
    coef = jaxwls.solve(frame, Y.T, ridge=np.array([[1.0], [2]]))
    assert_near(coef, np.stack([exact_coef(X, y, ridge=1), exact_coef(X, -y, ridge=2)]), 1e-12)
    with pytest.raises(ValueError, match="indexes of X and y differ"):
        jaxwls.solve(frame, Y[::-1].T)


def test_targets_and_coefficients_must_keep_their_order():
    frame, Y = pd.DataFrame(X, columns=["a", "b"]), pd.DataFrame({"u": y, "v": -y})
    stream = jaxwls.Stream.empty(2, num_targets=2).update(frame, Y)
    with pytest.raises(ValueError, match=r"expected \['u', 'v'\]"):
        stream.update(frame, Y[["v", "u"]])
    with pytest.raises(ValueError, match=r"expected \['a', 'b'\]"):
        jaxwls.log_likelihood(pd.Series({"b": 2.0, "a": 1.0}), frame, y)


def test_labels_that_numpy_would_cut_short_stay_apart():
    ids = [[2**63 + 1, 2**63 + 2, 5][i] for i in FIRM]
    assert_near(*(jaxwls.fit(X, y, cov=jaxwls.Cluster(a)).stderr for a in (ids, FIRM)), 1e-12)
    groups = pd.Categorical(NAMES, categories=["a", "b", "c", "absent"])
    assert jaxwls.grouped(X, y, groups=groups).groups.tolist() == ["a", "b", "c"]
