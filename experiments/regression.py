"""Time linear and generalized linear fits beside their peers: python -m experiments.regression

jaxreg's times include standard errors. Of the peers, only statsmodels' do.
"""

import argparse
import time
import tracemalloc
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import statsmodels.api as sm
import statsmodels.formula.api as smf
from glum import GeneralizedLinearRegressor
from sklearn.linear_model import LogisticRegression

import jaxreg
from jaxreg.losses import Binomial, Poisson
from jaxreg.models import Linear

_LOOPED = 200  # a loop is timed on so many datasets, and scaled up


class Contest(NamedTuple):
    name: str
    ours: Callable[[], jaxreg.Fit]
    peers: dict[str, Callable[[], Any]]  # each gives its coefficients, the intercept first
    loop_share: float = 1.0


def glum(family: str, x: Any, y: Any, **options: Any) -> dict[str, Callable[[], Any]]:
    def fit() -> np.ndarray:
        model = GeneralizedLinearRegressor(family=family, alpha=0, **options).fit(x, y)
        return np.append(model.intercept_, model.coef_)

    return {"glum": fit}


def scikit_learn(x: np.ndarray, y: np.ndarray) -> dict[str, Callable[[], Any]]:
    def fitter(solver: str) -> Callable[[], Any]:
        def fit() -> np.ndarray:
            model = LogisticRegression(C=np.inf, solver=solver).fit(x, y)
            return np.append(model.intercept_, model.coef_)

        return fit

    return {f"scikit-learn {s}": fitter(s) for s in ("lbfgs", "newton-cg", "newton-cholesky")}


def with_errors(result: Any) -> np.ndarray:
    assert np.isfinite(result.bse).all()
    return np.asarray(result.params)


def many(rng: np.random.Generator) -> Iterator[Contest]:
    count, rows = 20_000, 150
    x = rng.normal(size=(count, rows, 5))
    y = rng.poisson(np.exp(1 + (x * rng.normal(0, 0.3, (count, 1, 5))).sum(-1)))
    table = pd.DataFrame(x.reshape(-1, 5), columns=list("abcde"))
    table = table.assign(y=y.ravel(), gene=np.arange(count).repeat(rows))
    formula, family = "y ~ a + b + c + d + e", sm.families.Poisson()
    designs = [sm.add_constant(own) for own in x[:_LOOPED]]
    pairs, groups = list(zip(y, designs, strict=False)), table[: _LOOPED * rows].groupby("gene")
    yield Contest(
        "20,000 Poisson, 150 x 5, arrays",
        lambda: jaxreg.fit_batch(Linear(), jaxreg.each(x), y, loss=Poisson()),
        {
            "statsmodels GLM": lambda: [with_errors(sm.GLM(*p, family).fit()) for p in pairs],
            "statsmodels Poisson": lambda: [with_errors(sm.Poisson(*p).fit(disp=0)) for p in pairs],
        },
        _LOOPED / count,
    )
    yield Contest(
        "20,000 Poisson, 150 x 5, formula",
        lambda: jaxreg.regress(formula, table, by="gene", loss=Poisson()),
        {
            "statsmodels": lambda: [
                with_errors(smf.poisson(formula, g).fit(disp=0)) for _, g in groups
            ]
        },
        _LOOPED / count,
    )
    noisy = rng.normal(size=(count, rows)) + x[0] @ np.ones(5)
    yield Contest(
        "20,000 least squares, one 150 x 5 design",
        lambda: jaxreg.fit_batch(Linear(), x[0], noisy),
        {"NumPy lstsq": lambda: np.linalg.lstsq(designs[0], noisy.T)[0].T},
    )


def tall(rng: np.random.Generator) -> Iterator[Contest]:
    names = [f"x{j}" for j in range(50)]
    formula = "y ~ " + " + ".join(names)
    for label, correlation in (("independent", 0.0), ("correlated", 0.5)):
        x = rng.normal(size=(1_000_000, 50))
        x += np.sqrt(correlation / (1 - correlation)) * rng.normal(size=(len(x), 1))
        predictor = 0.5 + x @ rng.normal(0, 0.2, 50)
        y, outcome = rng.normal(predictor), 1.0 * (rng.logistic(predictor) > 0)
        if not correlation:
            yield Contest(
                "1,000,000 x 50 least squares, arrays",
                lambda x=x, y=y: jaxreg.fit(Linear(), x, y),
                glum("normal", x, y),
            )
            table = pd.DataFrame(x, columns=names).assign(y=y)
            yield Contest(
                "1,000,000 x 50 least squares, formula",
                lambda table=table: jaxreg.regress(formula, table),
                glum("normal", table, None, formula=formula),
            )
        yield Contest(
            f"1,000,000 x 50 logistic, {label} columns",
            lambda x=x, y=outcome: jaxreg.fit(Linear(), x, y, loss=Binomial()),
            glum("binomial", x, outcome) | scikit_learn(x, outcome),
        )


def categorical(rng: np.random.Generator) -> Iterator[Contest]:
    x, levels = rng.normal(size=(1_000_000, 5)), rng.integers(0, 300, 1_000_000)
    predictor = x @ rng.normal(0, 0.2, 5) + rng.normal(0, 0.3, 300)[levels]
    table = pd.DataFrame(x, columns=list("abcde"))
    table["g"] = pd.Categorical.from_codes(levels, [f"g{j:03}" for j in range(300)])
    formula = "y ~ a + b + c + d + e + g"
    for family, loss, y in (
        ("normal", None, rng.normal(predictor)),
        ("poisson", Poisson(), rng.poisson(np.exp(predictor))),
    ):
        own = table.assign(y=y)
        yield Contest(
            f"1,000,000 rows, 300 levels, {family}",
            lambda own=own, loss=loss: jaxreg.regress(formula, own, loss=loss),
            glum(family, own, None, formula=formula, drop_first=True),
        )


def small(rng: np.random.Generator) -> Iterator[Contest]:
    x = rng.normal(size=(200, 3))
    y, design = rng.poisson(np.exp(1 + x @ [0.3, -0.2, 0.1])), sm.add_constant(x)
    table, formula = pd.DataFrame(x, columns=list("abc")).assign(y=y), "y ~ a + b + c"
    for name, loss, arrays, formulas in (
        ("least squares", None, sm.OLS, smf.ols),
        ("Poisson", Poisson(), sm.Poisson, smf.poisson),
    ):
        quiet = {} if loss is None else {"disp": 0}
        yield Contest(
            f"200 x 3 {name}, arrays",
            lambda loss=loss: jaxreg.fit(Linear(), x, y, loss=loss),
            {"statsmodels": lambda make=arrays, q=quiet: with_errors(make(y, design).fit(**q))},
        )
        yield Contest(
            f"200 x 3 {name}, formula",
            lambda loss=loss: jaxreg.regress(formula, table, loss=loss),
            {
                "statsmodels": lambda make=formulas, q=quiet: with_errors(
                    make(formula, table).fit(**q)
                )
            },
        )


def run(contest: Contest, rounds: int) -> None:
    """The fitters take turns, so that a drift in the machine's speed touches all alike."""

    def ours() -> np.ndarray:
        fit = contest.ours()
        flat = [
            np.column_stack(
                [np.reshape(a, (np.prod(fit.shape, dtype=int), -1)) for a in tree.values()]
            )
            for tree in (fit.params, fit.stderr)
        ]
        return np.stack(flat)

    def timed(fitter: Callable[[], Any]) -> tuple[float, Any]:
        began = time.perf_counter()
        found = fitter()
        return time.perf_counter() - began, found

    def rested(fitter: Callable[[], Any], first: float) -> float:
        time.sleep(0.2)  # the last fitter's idle threads stop spinning
        return min(timed(fitter)[0] for _ in range(20 if first < 0.02 else 1))

    fitters = {"jaxreg": ours} | contest.peers
    cold, found = zip(*map(timed, fitters.values()), strict=True)
    quick = [timed(fitter)[0] for fitter in fitters.values()]
    times = np.median([list(map(rested, fitters.values(), quick)) for _ in range(rounds)], 0)
    times[1:] /= contest.loop_share
    params, stderr = found[0]
    print(f"{contest.name} (first call {cold[0]:.2f} s)")
    for (name, fitter), seconds, own in zip(fitters.items(), times, found, strict=True):
        tracemalloc.start()
        fitter()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        line = (
            f"  {name:30}{1000 * seconds:10.1f} ms{peak / 1e6:7.0f} MB{seconds / times[0]:9.2f} x"
        )
        if name != "jaxreg":
            own = np.atleast_2d(own)
            line += f"{np.max(abs(own - params[: len(own)]) / stderr[: len(own)]):10.1e} se apart"
        print(line, flush=True)


def main() -> None:
    makers = {make.__name__: make for make in (small, many, tall, categorical)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="group", help=", ".join(makers))
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    for name in args.names or makers:
        for contest in makers[name](np.random.default_rng(0)):
            run(contest, args.rounds)


if __name__ == "__main__":
    main()
