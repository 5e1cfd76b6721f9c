"""Several fits to the same observations, side by side."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxreg.analysis.common import (
    as_table,
    beyond,
    by_dataset,
    flat_of,
    is_robust,
    span,
    unit_columns,
    wald_test,
)
from jaxreg.losses import NegativeBinomial, Poisson
from jaxreg.results.fit import Fit
from jaxreg.results.flat import Flat
from jaxreg.results.joint import Joint
from jaxreg.results.sample import Sample, samples
from jaxreg.tracing.fingerprint import freeze

_FIGURES = ("edf", "dof", "deviance", "loglik", "aic", "bic")


def compare(*fits: Fit) -> Any:
    """A pandas table of criteria, in which each fit is tested against the one before it.

    The test is F where the scale is estimated, and otherwise the likelihood ratio. The column
    `test` names it, or says why there is none.
    """
    flats = [flat_of(fit, "compare", allows_shared=True) for fit in fits]
    if len(flats) < 2:
        raise TypeError("compare takes two or more fits: compare(small, large).")
    with np.errstate(all="ignore"):
        for number, flat in enumerate(flats[1:], 2):
            for earlier in flats[: number - 1 if flat.shape else 1]:  # a dataset may fail in some
                _check_observations(earlier, flat, number)
        if any(flat.job.joint is not None for flat in flats):
            return _as_wholes(flats)
        steps = [_step(flats, i) for i in range(len(flats))]
    figures = {
        name: [by_dataset(flat, getattr(Fit(flat), name)) for flat in flats] for name in _FIGURES
    }
    figures |= {name: [step[name] for step in steps] for name in steps[0]}
    return as_table(flats[0], "model", [_name(flat) for flat in flats], figures)


def _as_wholes(flats: list[Flat]) -> Any:
    """One row for each batch, which is how to ask whether a parameter should be shared."""
    import pandas as pd

    wholes = [Joint.of(flat) for flat in flats]
    for flat, whole in zip(flats, wholes, strict=True):
        if flat.rows.size != math.prod(flat.job.batch_shape) or whole.n_obs != wholes[0].n_obs:
            raise ValueError(
                "With shared parameters, compare needs whole batches in which the same datasets "
                "have estimates. Leave out the datasets that fail, and fit again."
            )
    edf, size, n_estimated, deviance, loglik = (
        np.array([getattr(whole, name) for whole in wholes])
        for name in ("edf", "size", "n_estimated", "deviance", "loglik")
    )
    n_obs, largest = wholes[0].n_obs, edf.argmax()
    variance, dof = wholes[largest].misfit / (n_obs - edf[largest]), n_obs - edf[largest]
    gain = -np.diff(deviance)
    if any(flat.job.loss_layout.size for flat in flats):
        gain, dof = 2 * np.diff(loglik), np.inf
    elif flats[0].job.is_scale_known:
        dof = np.inf
    else:
        gain = gain / variance
    gain, df = gain * np.sign(np.diff(size)), abs(np.diff(size))
    kind = "likelihood ratio" if dof == np.inf else "F"
    pairs = zip(flats, flats[1:], np.diff(size), strict=False)
    may_nest = [_shares_more(*(own if more > 0 else own[::-1])) for *own, more in pairs]
    names = np.where((df > 0) & (gain > -1e-3) & may_nest, kind, "none: not nested").tolist()
    names = [_obstacle(*pair) or name for *pair, name in zip(flats, flats[1:], names, strict=False)]
    found = wald_test(np.maximum(gain, 0), df, dof)
    criteria = (cost * n_estimated - 2 * loglik for cost in (2, np.log(n_obs)))
    columns = dict(zip(_FIGURES, (edf, n_obs - edf, deviance, loglik, *criteria), strict=True))
    for name in ("df", "statistic", "pvalue"):
        columns[name] = [np.nan, *np.where(np.array(names) == kind, getattr(found, name), np.nan)]
    return pd.DataFrame({"model": list(map(_name, flats))} | columns | {"test": ["", *names]})


def _shares_more(small: Flat, large: Flat) -> bool:
    """False where `large` shares a parameter that `small` leaves to each dataset."""
    is_own = ~(small.job.is_shared | small.job.is_fixed)
    own = itertools.compress(small.job.layout.names, is_own)
    return set(own).isdisjoint(itertools.compress(large.job.layout.names, large.job.is_shared))


def _name(flat: Flat) -> str:
    name, shared = flat.job.model_name, flat.job.request.shared
    return f"{name}, shared {', '.join(shared)}" if shared else name


def _used(flat: Flat, other: Flat, read: Callable[[Sample], np.ndarray]) -> np.ndarray:
    """The used observations' values, end to end, of the datasets that both fits have."""
    is_wanted, owners, pieces = by_dataset(other, other.is_usable), [np.empty(0)], [np.empty(0)]
    for sample in samples(flat):
        is_used = sample.observed.is_used & is_wanted[sample.places, None]
        owners.append(sample.places.repeat(is_used.sum(1)))
        pieces.append(np.broadcast_to(read(sample), is_used.shape)[is_used])
    return np.concatenate(pieces)[np.argsort(np.concatenate(owners), kind="stable")]


def _check_observations(first: Flat, other: Flat, number: int) -> None:
    def refusal(what: str) -> ValueError:
        return ValueError(
            f"compare needs fits to the same observations, but fit {number} has other {what}. "
            "Give each the same y and weights, and first drop the rows that any of them lacks."
        )

    if first.shape != other.shape or not np.array_equal(first.labels, other.labels):
        raise refusal("datasets")
    if ((first.solution.n_obs != other.solution.n_obs) & first.is_usable & other.is_usable).any():
        raise refusal("rows")
    readers: dict[str, Callable[[Sample], np.ndarray]] = {}
    if first.job.request.y.shape == other.job.request.y.shape:
        readers["rows"] = lambda sample: np.arange(sample.length)
    readers["values of y"] = lambda sample: sample.observed.y
    readers["weights"] = lambda sample: sample.observed.weights
    for what, read in readers.items():
        rounding = 0 if what == "rows" else 1000 * _eps(first, other)
        if not np.allclose(_used(first, other, read), _used(other, first, read), rounding, 0):
            raise refusal(what)


def _eps(*flats: Flat) -> float:
    return max(float(np.finfo(flat.job.settings.dtype).eps) for flat in flats)


def _step(flats: list[Flat], i: int) -> dict[str, np.ndarray]:
    """The test between fit `i` and the one before, whichever is the larger in each dataset."""
    blank = np.full(flats[0].rows.size, np.nan)
    step = {"df": blank, "statistic": blank, "pvalue": blank, "test": np.full(len(blank), "")}
    if i == 0:
        return step
    one, other = flats[i - 1], flats[i]
    if obstacle := _obstacle(one, other):
        return step | {"test": np.full(len(blank), obstacle)}
    sizes = [by_dataset(flat, _size(flat)) for flat in (one, other)]
    df, sign = abs(sizes[1] - sizes[0]), np.sign(sizes[1] - sizes[0])
    if one.job.loss_layout.size or other.job.loss_layout.size:  # their deviances differ in unit
        gain, dof = 2 * by_dataset(one, Fit(other).loglik - Fit(one).loglik), np.inf
    else:
        variance, dof = _noise([flat for flat in flats if not _obstacle(flat, other)])
        gain = by_dataset(one, Fit(one).deviance - Fit(other).deviance) / variance
    gain = sign * gain
    is_nested = (df > 0) & ~(gain < -1e-3)  # a batch stops a little short of the optimum
    is_nested &= np.where(
        sign > 0, _contains(other, one, sign > 0), _contains(one, other, sign < 0)
    )
    found = wald_test(np.where(is_nested, np.maximum(gain, 0), np.nan), df, dof)
    name, pvalue = np.where(dof == np.inf, "likelihood ratio", "F"), found.pvalue
    if {type(flat.job.settings.loss) for flat in (one, other)} == {Poisson, NegativeBinomial}:
        # Poisson is on the edge of the negative binomial: half the time theta is estimated there.
        fewer = np.nan_to_num(wald_test(found.statistic, df - 1, np.inf).pvalue)
        name = np.array("boundary likelihood ratio")
        pvalue = np.where(found.statistic < 1e-9, 1, (pvalue + fewer) / 2)
        is_nested &= sign == (1 if other.job.loss_layout.size else -1)
    name = np.where(is_nested, name, "none: not nested")
    name = np.where(by_dataset(one, one.is_usable & other.is_usable), name, "none: a fit failed")
    figures = {"df": df, "statistic": found.statistic, "pvalue": pvalue}
    return {key: np.where(is_nested, own, np.nan) for key, own in figures.items()} | {"test": name}


def _size(flat: Flat) -> Any:
    """A parameter that ended on a bound was free to leave it, so it counts."""
    return flat.edf + flat.at_bound[..., : flat.job.layout.size].sum(-1) + flat.job.loss_layout.size


def _obstacle(one: Flat, other: Flat) -> str:
    """Why the classical test does not hold for these two, if it does not."""
    jobs = one.job, other.job
    losses = [job.settings.loss for job in jobs]
    if is_robust(one) or is_robust(other):
        return "none: robust covariance, use jaxreg.test"
    if any(loss.information == "sandwich" or loss.firth for loss in losses):
        return "none: no plain likelihood, use jaxreg.test"
    first, second = (getattr(loss, "logpdf", loss) for loss in losses)
    frees_theta = NegativeBinomial() in losses and all(isinstance(own, Poisson) for own in losses)
    if not (first == second or frees_theta):
        return "none: different losses"
    links = {getattr(job.request.loss, "name", "identity") for job in jobs if job.linear}
    if len(links) > 1:
        return "none: different links"
    if jobs[0].is_scale_known != jobs[1].is_scale_known or not np.array_equal(
        *(job.request.noise_cov for job in jobs)
    ):
        return "none: different noise"
    spreads = (freeze(jax.tree.map(_unwrapped, job.request.x_sigma)) for job in jobs)
    if len(set(spreads)) > 1:
        return "none: different x_sigma"
    return ""


def _unwrapped(value: Any) -> Any:
    return getattr(value, "value", value)


def _noise(flats: list[Flat]) -> tuple[Any, Any]:
    """The dispersion of the largest model, and its degrees of freedom."""
    if flats[0].job.is_scale_known:
        return 1.0, np.inf
    dofs = np.array([by_dataset(flat, flat.if_usable(flat.test_dof, np.inf)) for flat in flats])
    variances = np.array([by_dataset(flat, flat.dispersion) for flat in flats])
    return np.take_along_axis(variances, dofs.argmin(0)[None], 0)[0], dofs.min(0)


def _contains(large: Flat, small: Flat, is_asked: np.ndarray) -> np.ndarray:
    """False where `large` is linear and cannot reproduce the predictor of `small`."""
    contains = np.ones(len(is_asked), bool)
    if not is_asked.any() or large.job.linear is None or small.job.linear is None:
        return contains
    request = large.job.request  # its rows may be whitened, or at another x than the predictor
    if request.noise_cov is not None or request.x_sigma is not None:
        return contains
    is_costly = large.job.layout.size * large.job.plan.shape[0] > 2**22
    has_terms = large.job.linear.terms and not large.job.is_fixed.any()
    if is_costly and has_terms and set(small.job.layout.names) <= set(large.job.layout.names):
        return contains
    predictors = _used(small, large, lambda sample: sample.linearized().predictor)
    counts = by_dataset(large, np.where(large.is_usable & small.is_usable, large.solution.n_obs, 0))
    starts = np.cumsum(counts) - counts
    for sample in samples(large) if predictors.size else ():
        local = sample.linearized()
        at = starts[sample.places, None] + sample.observed.is_used.cumsum(1) - 1
        target = local.roots * predictors.take(at, mode="clip")
        gap = target - local.roots * local.predictor
        left = beyond(span(unit_columns(local.rows)), gap[..., None])[..., 0]
        left, gap, target = (np.linalg.norm(a, axis=1) for a in (left, gap, target))
        contains[sample.places] = left <= _eps(large, small) ** 0.5 * (10 * gap + 0.01 * target)
    return contains
