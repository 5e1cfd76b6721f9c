"""Formulas and tables, up to the design matrix."""

import datetime
import decimal
import pickle
import tracemalloc

import formulaic
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array

from jaxreg.interop import formula as encoder
from jaxreg.interop.table import Table

SMALL = {
    "y": [2.0, 3.0, 5.0, 4.0, 7.0, 9.0],
    "x": [1, 2, 3, 4, 5, 6],
    "g": ["oak", "elm", "oak", "fir", "elm", "fir"],
}
KINDS = [dict, pd.DataFrame, pl.DataFrame, pl.LazyFrame, pa.table]
KINDS += [
    lambda data: pd.DataFrame(data).convert_dtypes(),
    lambda data: pd.DataFrame(data).convert_dtypes(dtype_backend="pyarrow"),
    lambda data: pd.DataFrame(data, dtype=object),
]


def learn(text, data=SMALL, is_wanted=None, allows_two_levels=False, **context):
    return encoder.learn(text, Table(data), context, is_wanted, allows_two_levels=allows_two_levels)


def matrix(formula, design):
    """The whole design, in the order of the names."""
    whole = np.ones((len(design.dense), len(formula.names)))
    places = range(formula.has_intercept, len(formula.names))
    whole[:, [place for place in places if place not in formula.sparse_positions]] = design.dense
    if formula.sparse_positions:
        whole[:, formula.sparse_positions] = design.sparse.toarray()
    return whole


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    numbers = {name: rng.uniform(1, 3, 80) for name in ("y", "x", "z", "a b")}
    labels = {"g": list("abc"), "h": list("uv"), "f": list("pqr"), "k": [2, 10, 1]}
    return pd.DataFrame(numbers | {name: rng.choice(pool, 80) for name, pool in labels.items()})


FORMULAS = [
    *("1", "x + g", "0 + g + h", "g * h * x", "g:h", "g:h:f - 1", "x:g", "g / x", "h + g:h:f"),
    *("(x + g + h)^2", "(x + z + g + h)**3 - x:z", "g/x", ". - k", "g:x + h + x"),
    *("center(x) * scale(z)", "poly(x, 3):g", "poly(x, 2, raw=True)", "bs(x, df=5) + C(k)"),
    *("bs(x, df=5, include_intercept=True)", "0 + cr(x, df=4)", "log(`a b`) + `a b` + {x * z}"),
    *("C(g, contr.sum) * h", "C(g, contr.helmert)", "C(k, contr.poly)", "C(g, contr.diff)"),
    *("C(g, Treatment('b'))", "C(g, levels=['c', 'a', 'b'])", "I(x > 2) + np.sqrt(z)"),
    *("cr(x, df=4, constraints='center')", "C(g, [[1, 0], [0, 2], [-1, -1]])", "Q('a b')"),
]


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("right", FORMULAS)
def test_agrees_with_formulaic(frame, right, is_sparse, monkeypatch):
    if is_sparse:
        monkeypatch.setattr(encoder, "_DENSE_COLUMNS", 0)
        monkeypatch.setattr(encoder, "_DENSE_ENTRIES", 0)
    expected = formulaic.model_matrix(f"y ~ {right}", frame, context={}).rhs
    formula, y, design = learn(f"y ~ {right}", frame)
    assert formula.names == tuple(expected.columns)
    assert_array_equal(y, frame["y"])
    assert_allclose(matrix(formula, design), expected.to_numpy(float), atol=1e-13)
    new = pl.from_pandas(frame.iloc[:5, :0:-1])
    again = pickle.loads(pickle.dumps(formula)).encode(Table(new))
    assert_allclose(matrix(formula, again), expected.to_numpy(float)[:5], atol=1e-13)


def test_terms_give_factors_and_places():
    formula, _, _ = learn("y ~ x * g + offset(x)")
    assert formula.terms == {
        "x": ({"x"}, (1,)),
        "g": ({"g"}, (2, 3)),
        "x:g": ({"x", "g"}, (4, 5)),
    }


@pytest.mark.parametrize("kind", KINDS)
def test_nulls_in_any_table(kind):
    data = {
        "y": [2.0, 3.0, 5.0, 4.0, None, 9.0, 1.0],
        "x": [1, 2, None, 4, 5, 6, 7],
        "g": ["oak", "elm", "ash", None, "elm", "oak", "oak"],
        "b": [True, False, True, True, True, False, None],
        "unused": [None, [1], None, None, None, None, None],
    }
    formula, y, design = learn("y ~ center(x) + g + b", kind(data))
    assert formula.names == ("Intercept", "center(x)", "g[T.oak]", "b")
    assert_array_equal(y, [2, 3, 5, 4, np.nan, 9, 1])
    assert_array_equal(np.flatnonzero(design.is_missing), [2, 3, 6])
    expected = [[-2, 1, 1], [-1, 0, 0], [2, 0, 1], [3, 1, 0]]
    assert_array_equal(design.dense[~design.is_missing], expected)
    assert np.isfinite(design.dense).all()
    assert learn("y ~ C(x) + C(b)", kind(data))[0].names[1:] == (
        *("C(x)[T.2]", "C(x)[T.4]", "C(x)[T.6]", "C(b)[T.True]"),
    )
    table = Table(kind(data))
    assert_array_equal(table.column("x", "weights"), [1, 2, np.nan, 4, 5, 6, 7])
    assert_array_equal(table.column("b", "by"), [1, 0, 1, 1, 1, 0, np.nan])
    assert table.column("g", "by").tolist() == data["g"]
    assert Table(kind(SMALL)).column("x", "by").dtype == np.int64


@pytest.mark.parametrize(
    "x",
    [
        pl.Series([1, 2, np.nan, 4, 5, 6], strict=False),
        pa.array([1, 2, np.nan, 4, 5, 6]),
        np.ma.masked_equal([1, 2, 3, 4, 5, 6], 3),
        np.array([1, 2, np.nan, 4, 5, 6], np.float16),
        [1, 2, pd.NA, 4.0, 5, 6],
        [None if value == 3 else decimal.Decimal(value) for value in range(1, 7)],
    ],
)
def test_other_ways_to_be_missing(x):
    _, _, design = learn("y ~ center(x)", SMALL | {"x": x})
    assert_array_equal(np.flatnonzero(design.is_missing), [2])
    assert_allclose(design.dense[[0, 5], 0], [-2.6, 2.4])


def test_only_fitted_rows_teach(frame):
    text = "scale(y) ~ poly(x, 2) + bs(z, df=4) + g + log(x)"
    data = frame.assign(g=pd.Categorical(frame["g"], ["new", "a", "b", "c"]))
    data.loc[:3, ["x", "z"]] = 2.0
    data.loc[0, "g"], data.loc[1, "z"], data.loc[2, "x"] = "new", 50.0, -1.0
    formula, y, design = learn(text, data, np.arange(80) > 3)
    expected, expected_y, alone = learn(text, data[4:])
    assert formula.names == expected.names
    assert_array_equal(design.dense[4:], alone.dense)
    assert_array_equal(y[4:], expected_y)
    assert_array_equal(np.flatnonzero(design.is_missing), [0, 1, 2])
    assert_array_equal(design.dense[3:4], expected.encode(Table(data[3:4])).dense)


@pytest.mark.parametrize(
    ("g", "names"),
    [
        (pd.Categorical(SMALL["g"], ["ash", "oak", "fir", "elm"]), ("g[T.fir]", "g[T.elm]")),
        (pl.Series(SMALL["g"], dtype=pl.Enum(["oak", "fir", "elm"])), ("g[T.fir]", "g[T.elm]")),
        (pa.array(SMALL["g"]).dictionary_encode(), ("g[T.elm]", "g[T.fir]")),
        (pl.Series(SMALL["g"], dtype=pl.Categorical), ("g[T.fir]", "g[T.oak]")),
        (np.array(SMALL["g"]), ("g[T.fir]", "g[T.oak]")),
    ],
)
def test_reference_level(g, names):
    assert learn("y ~ g", SMALL | {"g": g})[0].names[1:] == names


def test_arithmetic_is_in_float64():
    data = SMALL | {"x": np.arange(100, 106, dtype=np.int8), "b": np.ones(6, bool)}
    _, _, design = learn("y ~ I(x**2) + I((x + 1)^2) + I(b + b) + exp(b) + exp10(x - 98)", data)
    assert_allclose(design.dense[0], [10000, 10201, 2, np.e, 100], rtol=1e-15)


def test_jax_functions_and_negated_conditions():
    _, _, design = learn("y ~ jnp.log(x) + I(-(x > 2))", jnp=jnp)
    assert_allclose(design.dense[5], [np.log(6), -1], rtol=1e-15)


def test_dates_can_be_converted():
    days = [None, *(datetime.date(2020, 1, day) for day in range(1, 6))]
    text = "y ~ I((t - origin) / np.timedelta64(1, 'D'))"
    _, _, design = learn(
        text, pl.DataFrame(SMALL | {"t": days}), origin=np.datetime64("2020-01-01")
    )
    assert_array_equal(design.dense[~design.is_missing, 0], np.arange(5))


def test_integer_levels_match_across_types():
    formula, _, _ = learn("y ~ C(x)", SMALL | {"x": [1, 2, 2, 1, np.nan, 2]})
    for dtype in (np.int8, np.float32):
        assert formula.encode(Table({"x": np.array([2, 1], dtype)})).dense.tolist() == [[1], [0]]
    assert len(learn("y ~ C(x)", SMALL | {"x": 2**60 + np.arange(6)})[0].names) == 6


def test_offsets_add_up():
    formula, _, design = learn("y ~ offset(log(x)) + offset(2 * x)")
    assert formula.names == ("Intercept",)
    assert_allclose(design.offset, np.log(SMALL["x"]) + 2 * np.array(SMALL["x"]))
    new = formula.encode(Table({"x": [1, None]}))
    assert (new.offset[0], new.is_missing.tolist()) == (2, [False, True])


@pytest.mark.parametrize("right", ["cr(x, df=4)", "cc(x, df=4) * g", "0 + cr(x, 4) + cr(z, 4)"])
def test_splines_have_full_rank(frame, right):
    formula, _, design = learn(f"y ~ {right}", frame)
    whole = matrix(formula, design)
    with_ones = np.column_stack([whole, np.ones(80)])
    assert np.linalg.matrix_rank(whole) == np.linalg.matrix_rank(with_ones) == len(formula.names)


def test_a_repeated_transform_keeps_its_state():
    formula, _, _ = learn("y ~ I(center(`a b`) * center(`a b`))", SMALL | {"a b": SMALL["x"]})
    assert formula.encode(Table({"a b": [5.5]})).dense.tolist() == [[4]]


def test_awkward_names():
    data = SMALL | {"Sepal.Length": SMALL["x"], "class": SMALL["g"], "C": SMALL["x"]}
    formula, _, design = learn("y ~ log(Sepal.Length) + C(`class`) + C", data, log=3)
    assert formula.names[1:3] == ("log(Sepal.Length)", "C(`class`)[T.fir]")
    assert_allclose(design.dense[5], [np.log(6), 1, 0, 6])


def test_categorical_response():
    data = SMALL | {"y": ["no", "yes", None, "yes", "no", "no"]}
    assert_array_equal(learn("y ~ x", data, allows_two_levels=True)[1], [0, 1, np.nan, 1, 0, 0])
    assert_array_equal(learn("I(y == 'no') ~ x", data)[1], [1, 0, np.nan, 0, 1, 1])
    with pytest.raises(ValueError, match="Binomial"):
        learn("y ~ x", data)


def test_context():
    context = {"k": 2, "numpy": np, "x": "hidden", "w": np.arange(6.0), "junk": lambda: None}
    formula, _, design = learn("y ~ numpy.power(x, k) + w", SMALL, np.arange(6) > 0, **context)
    assert_array_equal(design.dense[3], [16, 3])
    formula = pickle.loads(pickle.dumps(formula))
    assert formula.encode(Table({"x": [3], "w": [7], "k": [5]})).dense.tolist() == [[9, 7]]
    with pytest.raises(ValueError, match="'w', which is not a column"):
        formula.encode(Table(SMALL))


def test_series_are_matched_by_label():
    w = pd.Series(np.arange(6.0))[::-1]
    assert_array_equal(learn("y ~ w", pd.DataFrame(SMALL), w=w)[2].dense[:, 0], np.arange(6))


@pytest.mark.parametrize("term", ["I(x - x.mean())", "I(x - x.min() - 2.5)", "I(stored['x'])"])
def test_terms_that_read_other_rows_are_not_reused(term):
    formula, _, design = learn(f"y ~ {term}", stored={"x": np.arange(6) - 2.5})
    assert_array_equal(design.dense[:, 0], np.arange(6) - 2.5)
    with pytest.raises(ValueError, match="other rows"):
        formula.encode(Table(SMALL))


def test_new_data():
    formula, _, _ = learn("y ~ bs(x, df=3) + g")
    assert formula.encode(Table({"x": [None], "g": [None]})).is_missing.tolist() == [True]
    assert formula.encode(Table({"x": [], "g": []})).dense.shape == (0, 5)
    with pytest.raises(ValueError, match="g has the level 'ash'"):
        formula.encode(Table({"x": [2], "g": ["ash"]}))
    with pytest.raises(ValueError, match=r"bs\(x, df=3\).*extrapolation"):
        formula.encode(Table({"x": [20], "g": ["oak"]}))
    with pytest.raises(TypeError, match="term x"):
        learn("y ~ x")[0].encode(Table({"x": ["2"]}))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("y ~ x + x^2", r"I\(x\*\*2\)"),
        ("y ~ x**0.5", r"I\(x\*\*0.5\)"),
        ("y ~ g:offset(x)", "interaction"),
        ("y ~ g - offset(x)", "subtracted"),
        ("y ~ offset(g)", "numbers"),
        ("y ~ x | g", "several parts"),
        ("y ~ x + (1 | g)", "random effects"),
        ("y ~ ", "no right side"),
        ("y ~ lag(x)", "shifted column"),
        ("x + g", "no response"),
        ("~ x", "no response"),
        ("y + x ~ g", "proportion"),
        ("cbind(y, x) ~ g", "proportion"),
        ("y ~ x +", "syntax"),
        ("y ~ log(x", "syntax"),
        ("y ~ I(x +* 2)", "syntax"),
        ("y ~ 2 * x", "not a term"),
        ("y ~ (x - 1)", "parentheses"),
        ("y ~ 0", "no coefficient"),
        ("y ~ X", "'X'.*Did you mean 'x'"),
        ("y ~ x - dya", "'dya'.*'day'"),
        ("y ~ centre(x)", "function.*'center'"),
        ("y ~ log(x - 1)", r"log\(x - 1\).*not finite"),
        ("log(y - 4) ~ x", r"log\(y - 4\).*not finite"),
        ("y ~ I(1 / huge)", "'huge' is infinite"),
        ("y ~ day", "dates or times.*timedelta64"),
        ("y ~ clock", "dates or times"),
        ("y ~ mixed", "mixture"),
        ("y ~ Intercept", "named 'Intercept'"),
        ("y ~ one", "only the level"),
        ("y ~ x + nothing", "'nothing' is missing throughout"),
        ("y ~ short", "6 rows"),
        ("y ~ poly(x, 6)", "distinct"),
        ("y ~ bs(x, df=5000)", "2,000"),
        ("y ~ C(g, Treatment('ash'))", "contrasts of"),
        ("y ~ C(g, levels=['oak', 'elm'])", "'fir'"),
        ("g ~ x", "3 level"),
    ],
)
def test_refusals(text, message):
    data = SMALL | {
        "huge": [1, 2, 3, 4, 5, np.inf],
        "day": [datetime.date(2020, 1, day) for day in range(1, 7)],
        "clock": [datetime.time(hour) for hour in range(6)],
        "mixed": [1.5, "NA", 2, 3, 4, 5],
        "Intercept": SMALL["x"],
        "one": ["a"] * 6,
        "nothing": [None] * 6,
        "short": [1, 2],
    }
    with pytest.raises((ValueError, TypeError), match=message):
        learn(text, data, allows_two_levels=True)


def test_table_refusals():
    with pytest.raises(ValueError, match=r"weights names 'X'.*'x'"):
        Table(SMALL).column("X", "weights")
    with pytest.raises(TypeError, match="data must be"):
        Table(np.ones((3, 2)))


@pytest.mark.parametrize("right", ["C(a)", "C(b):C(c)", ".^5"])
def test_too_many_coefficients(right):
    rows = np.arange(3000)
    data = {"y": rows, "a": rows, "b": rows % 50, "c": rows % 49}
    with pytest.raises(ValueError, match="limit of 2,000"):
        learn(f"y ~ {right}", data | {f"x{i}": rows for i in range(40)})


def test_many_levels_are_sparse():
    rows = np.arange(50_000)
    x = np.where(rows == 7, np.nan, rows)
    data = {"y": rows, "x": x, "g": rows % 300}
    tracemalloc.start()
    formula, _, design = learn("y ~ C(g) * x", data)
    again = formula.encode(Table(data))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert isinstance(design.sparse, csr_array)
    assert peak < 20e6  # a dense block of levels has 120 MB
    assert formula.sparse_positions == (*range(1, 300), *range(301, 600))
    expected = np.where((rows % 300 == 0) | (rows == 7), 0, 1 + x)
    assert_array_equal(design.sparse.sum(axis=1), expected)
    assert design.sparse[305, 299 + 4] == 305
    assert (design.sparse != again.sparse).nnz == 0
