"""`regress`, and the kinds of table that regression libraries are known to get wrong."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import jaxreg
from jaxreg import Status, regress
from jaxreg.losses import Binomial, Poisson
from jaxreg.models import Linear
from tests.curves import close, in_batch
from tests.test_linear import COUNT, agree, vector

X, Y = np.arange(1.0, 7), np.array([2.0, 3, 5, 4, 7, 9])
GROUP = np.array([0, 0, 0, 0, 1, 1, 1])
TREES = {"x": X, "y": Y, "tree": ["oak", "elm"] * 3}
KINDS_OF_TABLE = [dict, pd.DataFrame, pl.DataFrame, pa.table]


def by_formula(columns, y, **options):
    return regress("y ~ " + " + ".join(columns), columns | {"y": y}, **options)


def by_arrays(columns, y, **options):
    return jaxreg.fit(Linear(), pd.DataFrame(columns), y, **options)


def by_batch(columns, y, **options):
    return in_batch(Linear(), np.column_stack([*columns.values()]), np.array(y), None, **options)


def by_group(columns, y, **options):
    def twice(column):
        return np.tile(column, 2) if np.ndim(column) else column

    columns, options = ({k: twice(v) for k, v in d.items()} for d in (columns, options))
    return by_formula(columns, twice(y), by=np.repeat(["a", "b"], len(y)), **options)[1]


@pytest.fixture(params=[by_formula, by_arrays, by_batch, by_group])
def tabled(request):
    """Runs a test through each way to fit a table's columns."""
    return request.param


def rounded(actual, expected):
    close(actual, expected, 0, 5e-7)


def assert_plain_line(fit):
    rounded(vector(fit.params)[:2], [0.4, 1.314286])
    rounded(vector(fit.stderr)[1], 0.232115)
    rounded(fit.loglik, -7.120714)
    assert fit.dof == 4


def sales(groups=4, rows=30):
    rng, size = np.random.default_rng(0), groups * rows
    table = pd.DataFrame({"shop": rng.permutation(size) % groups, "x": rng.normal(size=size)})
    table["kind"], table["days"] = rng.choice(list("abc"), size), rng.integers(1, 5, size)
    table["y"] = rng.poisson(table["days"] * np.exp(1 + 0.3 * table["x"] + (table["kind"] == "b")))
    return table


# Hard cases


@pytest.mark.core
@pytest.mark.parametrize(
    ("loss", "y"), [(Binomial(), [0, 1, 0, 1, 1, 1, 1]), (Poisson(), [2, 3, 1, 4, 0, 0, 0])]
)
def test_quasi_separation(tabled, loss, y):
    if tabled in (by_formula, by_arrays):
        with pytest.raises(jaxreg.FitError) as caught:
            tabled({"g": GROUP}, y, loss=loss)
        fit = caught.value.fit
    else:
        fit = tabled({"g": GROUP}, y, loss=loss)
    assert fit.status == Status.UNBOUNDED
    assert f"{fit.names[1]} has no finite estimate" in fit.message


def test_firth_on_separated_data(tabled):
    fit = tabled({"g": GROUP}, [0, 1, 0, 1, 1, 1, 1], loss=Binomial(firth=True))
    rounded(vector(fit.params), [0, np.log(7)])


@pytest.mark.core
def test_collinear_columns(tabled):
    fit = tabled({"x": X, "double": 2 * X}, Y)
    assert_plain_line(fit)
    assert np.isnan(vector(fit.params)[2]) and list(vector(fit.identified)) == [True, True, False]
    new = pd.DataFrame({"x": [7.0], "double": [14.0]})
    close(fit.predict(new.to_numpy() if tabled is by_batch else new), [9.6])


def test_timestamps(tabled):
    fit = tabled({"x": X + 1.7e9}, Y)
    rounded([vector(fit.params)[1], vector(fit.stderr)[1]], [1.314286, 0.232115])


@pytest.mark.parametrize(
    ("loss", "errors"), [(None, [0.239075, 0.121180]), (Poisson(), [0.030103, 0.021674])]
)
def test_leverage_in_the_sandwich(tabled, loss, errors):
    fits = [tabled({"x": X}, Y, loss=loss, covariance=kind) for kind in ("HC3", "HC0")]
    rounded([vector(fit.stderr)[1] for fit in fits], errors)


def test_zero_weights(tabled):
    assert_plain_line(tabled({"x": np.arange(1, 9)}, [*Y, 50, 60], weights=[1] * 6 + [0] * 2))


def test_missing_row_with_clusters(tabled):
    fit = tabled({"x": X}, np.where(X == 3, np.nan, Y), cluster=[0, 0, 1, 1, 2, 2])
    rounded([vector(fit.params)[1], vector(fit.stderr)[1]], [1.337209, 0.214874])
    assert (fit.n_obs, fit.n_dropped) == (5, 1)


@pytest.mark.parametrize("solve", [by_formula, by_arrays, by_group])
@pytest.mark.parametrize("table", KINDS_OF_TABLE)
def test_columns_in_another_order(solve, table):
    fit = solve({"u": X, "v": X**2}, Y)
    close(fit.predict(table({"v": X**2, "u": X})), np.polyval(np.polyfit(X, Y, 2), X))


@pytest.mark.parametrize("by", [None, [0, 0, 0, 1, 1, 1]])
def test_unseen_category(by):
    with pytest.raises(ValueError, match="ash"):
        regress("y ~ tree", TREES, by=by).predict({"tree": ["oak", "ash"]})


@pytest.mark.core
def test_nullable_types():
    table = pd.DataFrame(TREES).astype({"x": "Int64", "tree": "string"})
    table.loc[2, "x"] = pd.NA
    assert regress("y ~ tree", table).names == ["Intercept", "tree[T.oak]"]
    for solve in (by_formula, by_arrays):
        rounded(vector(solve({"x": table["x"]}, Y).params)[1], 1.337209)


@pytest.mark.parametrize("by", [None, [0] * 4])
def test_offset_at_predict(by):
    table = {"n": [3, 5, 12, 20], "e": [100, 200, 400, 900]}
    fit = regress("n ~ offset(log(e))", table, loss=Poisson(), by=by)
    close(np.ravel(fit.predict(table)), [2.5, 5, 10, 22.5])
    close(np.ravel(fit.predict({"e": [40]})), [1])


# Tables and groups


@pytest.mark.parametrize("table", KINDS_OF_TABLE)
def test_options_may_name_columns(table):
    own = sales()
    x = np.column_stack([own["x"], own["kind"] == "b", own["kind"] == "c"])
    for columns in ({"weights": "days", "cluster": "shop"}, {"sigma": "days"}):
        fit = regress("y ~ x + kind", table(own.to_dict("list")), **columns)
        agree(fit, jaxreg.fit(Linear(), x, own["y"], **{k: own[v] for k, v in columns.items()}))


def test_a_series_is_matched_by_label():
    table = sales()
    fit = regress("y ~ x", table, weights=table["days"][::-1])
    agree(fit, regress("y ~ x", table, weights="days"))


@pytest.mark.parametrize("groups", [4, COUNT])
def test_groups_that_lack_a_level(groups):
    table, formula = sales(groups), "y ~ x + kind + offset(log(days))"
    table = table.query("not (shop == 1 and kind == 'b' or shop == 2 and kind == 'a')")
    fits = regress(formula, table, loss=Poisson(), by="shop", tol=0)
    assert fits.converged.all() and list(fits.labels) == list(range(groups))
    assert np.isnan(fits.params["kind[T.b]"][1]) and np.isnan(fits.params["kind[T.c]"][2])
    for shop in range(4):
        fit, own = fits[shop], table[table["shop"] == shop]
        alone = regress(formula, own, loss=Poisson())
        close([fit.params["x"], fit.stderr["x"]], [alone.params["x"], alone.stderr["x"]])
        close([fit.aic, fit.dof, fit.r2], [alone.aic, alone.dof, alone.r2])
        close(fit.band(own), alone.band(own))


def test_a_bad_group_leaves_the_others_alone():
    table = sales().astype({"y": float})
    good = regress("y ~ x", table, loss=Poisson(), by="shop", tol=0)
    for shop, value in enumerate([-1, np.nan, 0]):
        table.loc[table["shop"] == shop, "y"] = value
    fits = regress("y ~ x", table, loss=Poisson(), by="shop", tol=0)
    assert list(fits.status[:3]) == [Status.BAD_DATA, Status.NO_DATA, Status.UNBOUNDED]
    agree(fits[3], good[3])


@pytest.mark.parametrize("options", [{}, {"loss": Poisson(), "covariance": "HC3"}], ids=str)
def test_a_sparse_design_matches_the_dense_one(options):
    table = sales(groups=60, rows=400)
    table.loc[::101, "x"] = np.nan
    table["size"] = table["shop"] % 5  # a sum of the shops' columns
    fit = regress("y ~ x + C(shop) + size", table, weights="days", **options)
    x = np.column_stack([table["x"], np.eye(60)[table["shop"], 1:], table["size"]])
    dense = jaxreg.fit(Linear(), x, table["y"], weights=table["days"], **options)
    agree(fit, dense)
    assert np.isnan(fit.params["size"])
    close(fit.band(table[:9]), dense.band(x[:9]))


@pytest.mark.core
@pytest.mark.parametrize("by", [None, "shop"])
def test_a_pickled_fit_still_predicts(by):
    table, formula = sales(), "y ~ center(x) * kind + offset(log(days))"
    fit = regress(formula, table, loss=Poisson(), by=by)
    copy = pickle.loads(pickle.dumps(fit))
    assert str(copy) == str(fit)
    close(copy.band(table[:3]), fit.band(table[:3]), 0)
    close(copy.residuals, fit.residuals, 0)


@pytest.mark.parametrize(
    ("formula", "options", "name"),
    [
        ("y ~ height", {}, "height"),
        ("tree ~ x", {}, "tree"),
        ("y ~ x", {"weights": "mass"}, "mass"),
        ("y ~ x", {"weights": "tree"}, "weights"),
        ("y ~ x", {"weights": [1, 2]}, "weights"),
        ("y ~ x", {"by": "plot"}, "plot"),
        ("y ~ x", {"link": "exp"}, "link"),
        ("y ~ x", {"fixed": {"slope": 1}}, "slope"),
        ("y ~ x", {"family": "poisson"}, "family"),
        ("y ~ x", {"progress": True}, "progress"),
        ("y ~ x", {"loss": Binomial()}, "trials"),
    ],
)
def test_refusals(formula, options, name):
    with pytest.raises((TypeError, ValueError), match=name):
        regress(formula, TREES, **options)


def test_saturated_models_converge():
    rng = np.random.default_rng(0)
    for trials in rng.integers(50, 5000, (40, 2)):
        shares = rng.binomial(trials, 0.2) / trials
        test = {"g": ["A", "B"], "p": shares, "n": trials}
        close(jaxreg.regress("p ~ g", test, weights="n", loss=Binomial()).fitted, shares, 1e-9)
        cells = {"a": list("uuvv"), "b": list("pqpq"), "count": rng.poisson(trials[0], 4)}
        close(jaxreg.regress("count ~ a * b", cells, loss=Poisson()).fitted, cells["count"], 1e-9)


def test_saturated_groups_converge_in_a_large_batch():
    counts = np.random.default_rng(0).integers(1, 3000, 599)
    table = {"count": counts, "x": np.arange(599) % 2, "g": np.arange(599) // 2}
    fits = jaxreg.regress("count ~ x", table, by="g", loss=Poisson(), tol=0)
    close(fits.fitted, counts)


@pytest.mark.parametrize("link", ["inverse", "inverse_squared"])
def test_no_mean_is_infinite(link):
    table = {"x": np.arange(1, 7), "y": [1, 1.2, 1.5, 2.5, 12, 30]}
    fit = jaxreg.regress("y ~ x", table, loss=jaxreg.losses.InverseGaussian(), link=link)
    power = -1 if link == "inverse" else -2
    scores = (table["y"] - fit.fitted) * fit.fitted ** (-2 - power)
    close([scores.sum(), scores @ table["x"]], 0, atol=1e-6)


def test_a_group_without_the_reference_level_has_no_contrasts():
    table = {"g": list("aaaaaabbbb"), "k": list("ppqqrrqqrr")}
    table["y"] = [0, 0.1, 1, 1.1, 5, 5.1, 1, 1.1, 5, 5.1]
    fits = jaxreg.regress("y ~ k", table, by="g")
    close(fits.params["k[T.q]"], [1, np.nan])
    assert fits.identified["k[T.q]"].tolist() == [True, False] and "nan" not in str(fits)
    close(fits.residuals, [-0.05, 0.05] * 5)


def test_an_infinite_term_fails_only_its_group():
    table = {"g": [0] * 3 + [1] * 3, "e": [1, 2, 4, 0, 2, 4], "y": [1, 2, 4, 1, 2, 4]}
    fits = jaxreg.regress("y ~ offset(log(e))", table, by="g", loss=Poisson())
    assert fits.status.tolist() == [jaxreg.Status.CONVERGED, jaxreg.Status.BAD_DATA]
    close(fits[0].fitted, [1, 2, 4])


def test_a_bound_elsewhere_leaves_the_later_collinear_column_dropped():
    table = {"x": np.arange(1, 7), "z": [1, 0, 0, 1, 0, 1], "y": [2, 3, 5, 4, 7, 9]}
    fit = jaxreg.regress("y ~ x + I(2 * x) + z", table, bounds={"z": (-9, None)})
    free = jaxreg.regress("y ~ x + I(2 * x) + z", table)
    close(fit.params, free.params)
    close(fit.stderr, free.stderr)
