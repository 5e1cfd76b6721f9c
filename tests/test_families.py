"""Generalized linear models: the routes to them, separation, and prediction bands."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special, stats

import jaxreg
from jaxreg import Status, each
from jaxreg.losses import (
    Binomial,
    BoxCox,
    Gamma,
    InverseGaussian,
    NegativeBinomial,
    Poisson,
    SquaredError,
    Tweedie,
)
from jaxreg.models import Linear
from jaxreg.optimizers import LevenbergMarquardt
from tests.curves import close
from tests.test_linear import COUNT, ROWS, agree, assert_lanes_match, awkward, vector

STEPS = np.arange(1.0, 9)
LOSSES = {
    "normal": SquaredError(),
    "binomial": Binomial(),
    "firth": Binomial(firth=True),
    "poisson": Poisson(),
    "negative_binomial": NegativeBinomial(),
    "gamma": Gamma(),
    "inverse_gaussian": InverseGaussian(),
    "tweedie": Tweedie(1.5),
    "box_cox": BoxCox(),
}
NOISE = {
    "normal": lambda rng, mean: rng.normal(mean, 0.5),
    "binomial": lambda rng, mean: rng.binomial(1, mean / (4 + mean)),
    "firth": lambda rng, mean: rng.binomial(1, mean / (4 + mean)),
    "poisson": lambda rng, mean: rng.poisson(mean),
    "negative_binomial": lambda rng, mean: rng.poisson(rng.gamma(3, mean / 3)),
    "gamma": lambda rng, mean: rng.gamma(5, mean / 5),
    "inverse_gaussian": lambda rng, mean: rng.wald(mean, 20),
    "tweedie": lambda rng, mean: rng.gamma(rng.poisson(mean**0.5), mean**0.5),
    "box_cox": lambda rng, mean: rng.lognormal(np.log(mean), 0.3),
}


def simulate(family, shape=(ROWS,), seed=0):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, (*shape, 3))
    return x, NOISE[family](rng, np.exp(1.5 + x @ [0.6, -0.4, 0.1])).astype(float)


# Routes


@pytest.mark.parametrize("family", sorted(LOSSES.keys() - {"normal"}))
def test_a_large_batch_matches_single_fits(family):
    # Some families also try a covariance, which spares a compilation for each.
    options = {
        "gamma": {"weights": np.arange(ROWS) % 4, "covariance": "HC3"},
        "inverse_gaussian": {"covariance": "HAC"},
        "tweedie": {"cluster": np.arange(ROWS) % 9},
    }.get(family, {})
    x, y = awkward(*simulate(family, (COUNT, ROWS)))
    y[8, 0] = -1
    fits = assert_lanes_match(Linear(), x, y, loss=LOSSES[family], **options)
    assert fits.status[8] == Status.BAD_DATA and fits.converged.sum() == COUNT - 3


@pytest.mark.parametrize("family", ["firth", "box_cox"])
def test_an_optimizer_reaches_the_direct_answer(family):
    problem, loss = (Linear(), *simulate(family)), LOSSES[family]
    agree(
        jaxreg.fit(*problem, loss=loss, optimizer=LevenbergMarquardt()),
        jaxreg.fit(*problem, loss=loss),
    )


def growth(p, x):
    return jnp.exp(p["intercept"] + x @ p["coef"])


@pytest.mark.parametrize("family", ["tweedie", "gamma"])
def test_a_link_written_as_a_nonlinear_model(family):
    x, y = simulate(family)
    fit = jaxreg.fit(growth, x, y, {"intercept": 1.0, "coef": np.zeros(3)}, loss=LOSSES[family])
    linear = jaxreg.fit(Linear(), x, y, loss=LOSSES[family])
    agree(fit, linear)
    close(fit.band(x[:3], "prediction"), linear.band(x[:3], "prediction"), 1e-5)


def test_box_cox_transforms_both_sides_of_a_nonlinear_model():
    x, y = simulate("box_cox")

    def gaps(v):
        z, fitted = (special.boxcox(a, v[4]) for a in (y, np.exp(v[0] + x @ v[1:4])))
        return (z - fitted) / stats.gmean(y) ** (v[4] - 1)

    best = optimize.least_squares(gaps, [1, 0, 0, 0, 1], "3-point", ftol=1e-15, xtol=1e-15)
    fit = jaxreg.fit(growth, x, y, {"intercept": 1.0, "coef": np.zeros(3)}, loss=BoxCox())
    close([*vector(fit.params), fit.loss_params["lambda"]], best.x, 1e-5)
    close(fit.loglik, stats.norm.logpdf(best.fun, 0, np.sqrt(np.mean(best.fun**2))).sum())
    given = best.jac[:, :4]
    variances = np.linalg.inv(given.T @ given).diagonal() * (best.fun**2).sum() / fit.dof
    close(vector(fit.stderr), np.sqrt(variances), 1e-5)


@pytest.mark.parametrize(("family", "has_gaps"), [("binomial", False), ("gamma", True)])
def test_a_tall_fit_matches_its_repeated_rows(family, has_gaps):
    rng, repeats = np.random.default_rng(0), 1100
    x = rng.uniform(-1, 1, (120, 17))
    y = NOISE[family](rng, np.exp(1.5 + 0.5 * x[:, 0])).astype(float)
    if has_gaps:
        x[3, 2] = y[5] = np.nan
    rows, loss = rng.permutation(np.arange(120).repeat(repeats)), LOSSES[family]
    tall, small = (jaxreg.fit(Linear(), x[at], y[at], loss=loss) for at in (rows, slice(None)))
    close(vector(tall.params), vector(small.params))
    close(vector(tall.stderr) / tall.scale, vector(small.stderr) / small.scale / repeats**0.5)
    close(tall.deviance, small.deviance * repeats)
    assert tall.n_dropped == 2 * repeats * has_gaps


# Properties


@pytest.mark.parametrize("family", LOSSES)
def test_units_order_and_missing_rows_do_not_matter(family):
    loss = LOSSES[family]
    for seed in range(5):
        (x, y), rng = simulate(family, seed=seed), np.random.default_rng(seed)
        fit = jaxreg.fit(Linear(), x, y, loss=loss)
        order, units = rng.permutation(ROWS), 10 ** rng.uniform(-12, 12, 3)
        agree(jaxreg.fit(Linear(), x[order], y[order], loss=loss), fit)
        gapped = np.insert(x, [4, 9], [[0, np.nan, 0], [1e6] * 3], 0)
        agree(jaxreg.fit(Linear(), gapped, np.insert(y, [4, 9], [1, np.nan]), loss=loss), fit)
        scaled = jaxreg.fit(Linear(), x * units, y, loss=loss)
        close(scaled.params["coef"] * units, fit.params["coef"])
        close(scaled.stderr["coef"] * units, fit.stderr["coef"])
        if not loss.has_unit_scale:
            scaled = jaxreg.fit(Linear(), x, y * units[0], loss=loss)
            close(scaled.fitted, fit.fitted * units[0])
            close(scaled.pvalues["coef"], fit.pvalues["coef"], 1e-5)


@pytest.mark.core
def test_trials_stand_for_their_outcomes():
    x, successes, trials = np.arange(4.0), np.array([1, 2, 5, 6]), np.array([5, 6, 8, 7])
    outcomes = np.concatenate([np.arange(n) < k for k, n in zip(successes, trials, strict=True)])
    for loss in (Binomial(), Binomial(firth=True)):
        grouped = jaxreg.fit(Linear(), x, successes / trials, weights=trials, loss=loss)
        single = jaxreg.fit(Linear(), x.repeat(trials), outcomes, loss=loss)
        close(vector(grouped.params), vector(single.params))
        close(grouped.cov, single.cov)


@pytest.mark.core
def test_theta_is_infinite_without_overdispersion():
    x, y = np.arange(8.0), [3, 4, 4, 5, 6, 6, 8, 9]
    fit, poisson = (jaxreg.fit(Linear(), x, y, loss=f()) for f in (NegativeBinomial, Poisson))
    assert fit.converged and fit.loss_params == {"theta": np.inf}
    close(vector(fit.params), vector(poisson.params))
    close(fit.cov, poisson.cov)
    close(fit.loglik, poisson.loglik)


@pytest.mark.parametrize("family", sorted(LOSSES.keys() - {"firth", "binomial"}))
def test_prediction_bands_cover(family):
    x, y = simulate(family, (42_000,))
    if family == "normal":
        y = np.random.default_rng(1).normal(x[:, 0])
    fit = jaxreg.fit(Linear(), x[:2000], y[:2000], loss=LOSSES[family])
    (lower, upper), new = fit.band(x[2000:], "prediction", 0.8), y[2000:]
    # A count may fall on an end, so the share at or beyond it is the one that must reach 10%.
    assert max(np.mean(new < lower), np.mean(new > upper)) < 0.125
    assert min(np.mean(new <= lower), np.mean(new >= upper)) > 0.075


@pytest.mark.parametrize(("family", "weight"), [("binomial", 40), ("poisson", 2.5), ("gamma", 4)])
def test_prediction_bands_follow_the_new_weights(family, weight):
    x, y = simulate(family, (200_000,))
    fit = jaxreg.fit(Linear(), x, y, loss=LOSSES[family])
    mean, shape = fit.predict(x[:5]), weight / fit.scale**2
    totals = {
        "binomial": lambda: stats.binom(weight, mean),
        "poisson": lambda: stats.poisson(weight * mean),
        "gamma": lambda: stats.gamma(shape, scale=weight * mean / shape),
    }[family]()
    close(
        fit.band(x[:5], "prediction", weights=weight),
        np.divide(totals.interval(0.95), weight),
        1e-3,
    )


# Separation


def is_separated(x, y, top):
    """Whether some direction moves observations only towards the edges that they lie on."""
    is_used = ~np.isnan(y)
    design, y = np.column_stack([np.ones(len(y)), x])[is_used], y[is_used]
    signs = (y == top) * 1 - (y == 0)
    edged, inner = (design * signs[:, None])[signs != 0], design[signs == 0]
    limits = -edged, np.zeros(len(edged)), inner, np.zeros(len(inner))
    return optimize.linprog(-edged.sum(0), *limits, bounds=(-1, 1)).fun < -1e-7


def on_the_brink(family, seed=0):
    """Short datasets, of which about half are separated. Whole numbers make for ties."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(COUNT, ROWS, 3))
    x[::2] = x[::2].round()
    x[::3, :, 2] = rng.random((len(x[::3]), ROWS)) < 0.2
    eta = np.einsum("bnp,bp->bn", x, rng.normal(0, 1.5, (COUNT, 3)))
    if family == "binomial":
        y = rng.binomial(1, special.expit(eta))
    else:
        y = rng.poisson(np.exp(np.minimum(eta - 2, 4)))
    x[0, -1, 0] = np.nan  # as in the other batches, whose compilation this shares
    return x, np.where(np.arange(ROWS) < rng.integers(8, 30, (COUNT, 1)), y, np.nan)


def verdicts(x, y, family):
    top = 1 if family == "binomial" else np.inf
    found = [is_separated(*dataset, top) for dataset in zip(x, y, strict=True)]
    assert 0.15 < np.mean(found) < 0.85
    return np.where(found, Status.UNBOUNDED, Status.CONVERGED)


@pytest.mark.parametrize(
    ("family", "link"),
    [("binomial", "logit"), ("binomial", "probit"), ("binomial", "cloglog"), ("poisson", "log")],
)
def test_separation_agrees_with_a_linear_program(family, link):
    x, y = on_the_brink(family)
    options = {"loss": LOSSES[family], "on_failure": "return"}
    fits = [
        jaxreg.fit(Linear(link=link), *dataset, **options) for dataset in zip(x, y, strict=True)
    ]
    np.testing.assert_array_equal([fit.status for fit in fits], verdicts(x, y, family))


@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_separation_in_a_large_batch(family):
    x, y = on_the_brink(family, seed=1)
    fits = jaxreg.fit_batch(Linear(), each(x), y, loss=LOSSES[family])
    np.testing.assert_array_equal(fits.status, verdicts(x, y, family))
    assert np.isnan(fits.params["coef"][~fits.converged]).all()
    assert "Separation" in fits[int(np.argmin(fits.converged))].message


def test_firth_always_has_an_answer():
    x, y = on_the_brink("binomial", seed=1)
    fits = assert_lanes_match(Linear(), x, y, loss=Binomial(firth=True))
    assert fits.converged.all()


@pytest.mark.core
@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
@pytest.mark.parametrize("culprits", [["dose"], ["dose", "mass"]])
def test_separation_is_named(link, culprits):
    rng = np.random.default_rng(0)
    table = dict(zip(("dose", "mass"), rng.normal(size=(2, 40)), strict=True))
    table["y"] = sum(table[name] for name in culprits) > 0.2
    with pytest.raises(jaxreg.FitError, match="Separation") as caught:
        jaxreg.regress("y ~ dose + mass", table, loss=Binomial(), link=link)
    fit = caught.value.fit
    assert fit.status == Status.UNBOUNDED and "firth" in fit.message
    assert [name for name in ("dose", "mass") if name in fit.message] == culprits


@pytest.mark.parametrize("overlap", [1e-2, 1e-6])
def test_the_slightest_overlap_has_an_estimate(overlap):
    x, y = np.array([-3, -2, -1, overlap, -overlap, 1, 2, 3]), np.arange(8) > 3
    slope = optimize.brentq(lambda b: x @ (y - special.expit(b * x)), 0, 100, xtol=1e-12)
    close(vector(jaxreg.fit(Linear(), x, y, loss=Binomial()).params), [0, slope], atol=1e-8)


def test_one_rare_column_separates_a_tall_fit():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(130_000, 17)), rng.random(130_000) < 0.5
    x[:, 9] = y & (rng.random(130_000) < 1e-4)
    with pytest.raises(jaxreg.FitError, match=r"coef\[9\]"):
        jaxreg.fit(Linear(), x, y, loss=Binomial())


@pytest.mark.parametrize(
    ("loss", "link", "y"),
    [
        (Poisson(), "identity", [0, 0, 0, 1, 3, 6, 8, 12]),
        (Binomial(), "log", [0, 0, 1, 0] + [1] * 4),
    ],
    ids=["poisson", "binomial"],
)
def test_an_optimum_on_the_edge_of_the_mean_is_no_separation(loss, link, y):
    fit = jaxreg.fit(Linear(link=link), STEPS, y, loss=loss, on_failure="return")
    assert "Separation" not in str(fit)


def test_a_positive_mean_has_no_optimum_for_negative_data():
    assert not jaxreg.fit(Linear(link="log"), STEPS, -STEPS, on_failure="return").converged


@pytest.mark.parametrize(
    "y",
    [1000 + STEPS + np.sin(STEPS), 1e9 / np.sqrt(STEPS + np.sin(STEPS) / 10)],
    ids=["flat", "large"],
)
def test_box_cox_is_right_or_fails_where_the_power_loses_digits(y):
    fit = jaxreg.fit(Linear(), STEPS, y, loss=BoxCox(), on_failure="return")
    if fit.converged:
        close(fit.fitted, y[0] * jaxreg.fit(Linear(), STEPS, y / y[0], loss=BoxCox()).fitted)


# Refusals


@pytest.mark.core
@pytest.mark.parametrize(
    ("family", "value"),
    [
        ("binomial", 2),
        ("poisson", -1),
        ("negative_binomial", -1),
        ("gamma", 0),
        ("inverse_gaussian", 0),
        ("tweedie", -1),
        ("box_cox", 0),
    ],
)
def test_y_outside_the_family_is_refused(family, value):
    with pytest.raises(ValueError, match=r"\by\b"):
        jaxreg.fit(Linear(), [1, 2, 3, 4], [1, 0.5, value, 1], loss=LOSSES[family])


@pytest.mark.parametrize(
    ("make", "value", "name"),
    [(Binomial, "probit", "firth"), (NegativeBinomial, 0, "theta"), (Tweedie, 0.5, "power")],
)
def test_a_family_checks_its_argument(make, value, name):
    with pytest.raises((TypeError, ValueError), match=name):
        make(value)
