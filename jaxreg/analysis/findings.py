"""From a diagnosis's figures to sentences that name the remedy."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from jaxreg.analysis.common import Test, by_dataset, estimated_places, is_robust
from jaxreg.analysis.wald import terms_of
from jaxreg.losses import Poisson
from jaxreg.models import Linear
from jaxreg.results.flat import Flat
from jaxreg.results.report import Report

# Together these leave about one sound dataset in forty with a finding. Jarque-Bera's is lower
# because its p-value is too small in small samples.
_LEVEL, _NORMALITY_LEVEL = 0.0075, 0.001
_MOST_DISTANCE, _MOST_VIF = 0.5, 10


class Gates(NamedTuple):
    """What findings rest on besides the tests, for each dataset."""

    reset: np.ndarray  # its p-value under the fit's covariance option or known scale, if any
    outlier: np.ndarray  # the Bonferroni p-value of the most influential observation
    distance: np.ndarray  # its Cook's distance
    position: np.ndarray
    is_positive: np.ndarray  # whether all of y is


class _Finding(NamedTuple):
    problem: str
    is_found: np.ndarray
    evidence: Callable[[int], str]
    remedy: Callable[[int], str]


def conclude(
    flat: Flat, tests: dict[str, Test], gates: Gates, vif: np.ndarray
) -> tuple[np.ndarray, Report]:
    """Each dataset's list of sentences, and the report."""
    count, usable = flat.rows.size, int(flat.is_usable.sum())
    sentences, notes = np.fromiter(([] for _ in range(count)), object, count), []
    for problem, is_found, evidence, remedy in _findings(flat, tests, gates, vif):
        for i in (found := np.flatnonzero(is_found).tolist()):
            sentences[i].append(f"{problem} ({evidence(i)}). {remedy(i)}")
        if found:
            notes.append(f"{problem} in {len(found):,} of {usable:,} datasets. {remedy(found[0])}")
    if not flat.shape:
        rows = [[n, f"{t.statistic[0]:.6g}", f"{t.pvalue[0]:.3g}"] for n, t in tests.items()]
        table = [["test", "statistic", "p-value"], *rows]
        is_tested = np.isfinite(gates.is_positive[0])
        quiet = "No findings." if is_tested else "The fit is exact, so there is no noise to test."
        return sentences, Report("Diagnosis", table, list(sentences[0]) or [quiet])
    table = [["test", "tested", "p < 0.05", "p < 0.01"]]
    for name, test in tests.items():
        table.append([name, *(f"{(test.pvalue < cut).sum():,}" for cut in (np.inf, 0.05, 0.01))])
    chance = "Chance alone gives each finding in about 1% of datasets." if notes else "No findings."
    return sentences, Report(f"Diagnosis of {count:,} fits", table, [*notes, chance])


def _findings(
    flat: Flat, tests: dict[str, Test], gates: Gates, vif: np.ndarray
) -> Iterator[_Finding]:
    job, loss, covariance = flat.job, flat.job.settings.loss, flat.job.settings.covariance
    is_gaussian = loss.is_least_squares
    robust_loss = "loss=optax.huber_loss, with y in units of its noise,"

    def failing(name: str, label: str, level: float = _LEVEL) -> tuple[np.ndarray, Callable]:
        statistic, pvalue, _ = tests[name]
        return pvalue < level, lambda i: f"{label} {statistic[i]:.3g}, p = {pvalue[i]:.2g}"

    def box_cox(i: int) -> str:
        can_transform = is_gaussian and not job.has_sigma and job.request.noise_cov is None
        return " Or transform y with loss=BoxCox()." * bool(can_transform and gates.is_positive[i])

    is_bent, evidence = failing("reset", "RESET")
    bend = "Add a term such as a Polynomial, or bs(x, df=4) or an interaction in a formula."
    yield _Finding(
        "The model misses a nonlinear pattern in the mean",
        is_bent & (gates.reset < _LEVEL),
        evidence,
        lambda i: bend + box_cox(i),
    )
    if "breusch_pagan" in tests and not is_robust(flat):
        yield _Finding(
            "The residuals' variance is not constant",
            *failing("breusch_pagan", "Breusch-Pagan"),
            lambda i: f'Use covariance="HC3", or weights= if you know how it varies.{box_cox(i)}',
        )
    if covariance not in ("HAC", "cluster"):
        known = ", or noise_cov= if you know the correlation" * (is_gaussian and not job.has_sigma)
        yield _Finding(
            "Neighbouring residuals are correlated",
            *failing("durbin_watson", "Durbin-Watson"),
            lambda _: (
                f'Use covariance="HAC" for a series, cluster= for groups of rows{known}. '
                "In sorted rows, a missing term looks the same."
            ),
        )
    if "jarque_bera" in tests and not is_robust(flat):
        yield _Finding(
            "The residuals are not normal",
            *failing("jarque_bera", "Jarque-Bera", _NORMALITY_LEVEL),
            lambda i: (
                "Prediction bands and small samples' intervals are then off: take intervals from "
                f"bootstrap, or use {robust_loss} against heavy tails.{box_cox(i)}"
            ),
        )
    if "overdispersion" in tests and covariance is None:
        mend = 'Use covariance="quasi"' + ", or loss=NegativeBinomial()" * isinstance(loss, Poisson)
        mend = "Pass weights=1 / sigma**2 instead of sigma" if job.has_sigma else mend
        yield _Finding(
            f"The data vary more than {'sigma' if job.has_sigma else repr(loss)} allows",
            *failing("overdispersion", "overdispersion"),
            lambda _: f"The standard errors are too small. {mend}.",
        )
    if loss.information == "expected":
        most = _MOST_DISTANCE * (2 if covariance else 1)  # which allows for large residuals
        yield _Finding(
            "An influential outlier sways the estimates",
            (gates.outlier < _LEVEL) & (gates.distance > most),
            lambda i: f"position {gates.position[i]:.0f}, Cook's distance {gates.distance[i]:.3g}",
            lambda _: (
                "Check it, and remove it with a zero in weights= if it is wrong."
                + f" Or use {robust_loss} to limit its pull." * is_gaussian
            ),
        )

    names = np.array(job.layout.names)[estimated_places(flat)]
    is_open = ~by_dataset(flat, flat.identified)[:, estimated_places(flat)] & (vif == np.inf)
    yield _Finding(
        "The data cannot determine every parameter",
        is_open.any(1),
        lambda i: _listed(names[is_open[i]]),
        lambda _: "Drop the collinear terms, or hold parameters with fixed=.",
    )
    is_inflated = (vif > _MOST_VIF) & ~is_open & _is_lone_predictor(flat, len(names))
    yield _Finding(
        "Predictors are nearly collinear",
        is_inflated.any(1),
        lambda i: f"{_listed(names[is_inflated[i]])}: VIF up to {vif[i, is_inflated[i]].max():.3g}",
        lambda _: "Drop or combine some, hold one with fixed=, or test them together with test.",
    )


def _is_lone_predictor(flat: Flat, count: int) -> np.ndarray:
    """Curves, polynomials, dummies and interactions are collinear by construction."""
    is_lone, linear = np.zeros(count, bool), flat.job.linear
    if linear is not None and (linear.terms or isinstance(flat.job.request.model, Linear)):
        terms = terms_of(flat).values()
        for factors, places in terms:
            is_shared = sum(bool(factors & other) for other, _ in terms) > 1
            is_lone[list(places)] = len(places) == 1 and not is_shared
    return is_lone


def _listed(names: np.ndarray) -> str:
    return ", ".join(names[:6]) + f" and {len(names) - 6} more" * (len(names) > 6)
