"""Checks of what a fit assumes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxreg.analysis import findings, residuals
from jaxreg.analysis.common import (
    Test,
    as_tree,
    batched,
    beyond,
    by_dataset,
    estimated_places,
    flat_of,
    is_exact,
    span,
    unit_columns,
)
from jaxreg.analysis.resampling import block_length, units_of
from jaxreg.core.numerics import null_tolerance, special
from jaxreg.core.problem import Role
from jaxreg.losses import Binomial, BoxCox, NegativeBinomial, Poisson
from jaxreg.results.fit import Fit
from jaxreg.results.flat import Flat
from jaxreg.results.report import Report, as_html, as_text
from jaxreg.results.sample import Local, Sample, as_observations, samples


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis:
    """In a batch, figures have the batch's axes in front, and `findings` is an array of lists."""

    tests: dict[str, Test]
    vif: Any  # a tree like `init`
    leverage: np.ndarray  # laid out as the fit's residuals are
    cooks_distance: np.ndarray
    findings: Any
    _report: Report

    def __repr__(self) -> str:
        return as_text(self._report)

    def _repr_html_(self) -> str:
        return as_html(self._report)


def diagnose(fit: Fit) -> Diagnosis:
    """Tests of the residuals, measures of influence, and findings that name their remedy."""
    flat = flat_of(fit, "diagnose")
    count = flat.rows.size
    tests = {name: Test(*np.full((3, count), np.nan)) for name in _test_names(flat)}
    vif = np.full((count, len(estimated_places(flat))), np.nan)
    gates = findings.Gates(*np.full((len(findings.Gates._fields), count), np.nan))
    leverage, distance = [], []
    with np.errstate(all="ignore"):
        for sample in samples(flat, 2 * residuals.EXACT_BELOW):
            block = _Block(flat, sample)
            for name, whole in tests.items():
                for array, part in zip(whole, getattr(block, name)(), strict=True):
                    array[sample.places] = np.where(block.has_noise, part, np.nan)
            for array, part in zip(gates, block.gates(), strict=True):
                array[sample.places] = np.where(block.has_noise, part, np.nan)
            vif[sample.places] = block.vif()
            leverage.append((sample, np.where(block.is_used, block.leverage, np.nan)))
            distance.append((sample, block.distance))
    sentences, report = findings.conclude(flat, tests, gates, vif)
    return Diagnosis(
        {name: Test(*(batched(flat, figure) for figure in own)) for name, own in tests.items()},
        as_tree(flat, vif, np.nan),
        as_observations(flat, leverage),
        as_observations(flat, distance),
        batched(flat, sentences),
        report,
    )


def _test_names(flat: Flat) -> list[str]:
    loss = flat.job.settings.loss
    names = ["durbin_watson", "reset"]
    if loss.is_least_squares or isinstance(loss, BoxCox):
        names = ["breusch_pagan", "durbin_watson", "jarque_bera", "reset"]
    is_count = isinstance(loss, Poisson | Binomial) and not flat.job.loss_layout.size
    return [*names, "overdispersion"] if is_count or flat.job.has_sigma else names


class _Block:
    """The figures of some datasets. A test's method has the test's name."""

    def __init__(self, flat: Flat, sample: Sample) -> None:
        self.flat, self.sample, self.is_used = flat, sample, sample.observed.is_used
        self.local: Local = sample.linearized()
        self.roles = by_dataset(flat, flat.errors.roles)[sample.places, : self.local.rows.shape[2]]
        self.rows = unit_columns(self.local.rows) * (self.roles <= Role.ENTANGLED)[:, None]
        self.basis = span(self.rows) * self.is_used[..., None]
        self.n, self.rank = self.is_used.sum(1), residuals.rank(self.basis)
        self.dof = self.n - self.rank
        self.has_noise = (self.dof > 0) & ~is_exact(flat, self.local)
        self.residuals = self.local.residuals
        self.added = residuals.bends(self.local.predictor, self.local.roots, self.basis)

        self.leverage = np.minimum((self.basis**2).sum(2), 1)
        is_judged = self.is_used & self.has_noise[:, None]
        is_judged &= self.leverage < 1 - 1e3 * np.finfo(self.leverage.dtype).eps
        self.share_left = np.where(is_judged, 1 - self.leverage, np.nan)
        self.dispersion = (self.residuals**2).sum(1, keepdims=True) / self.dof[:, None]
        unit = 1 if flat.job.is_scale_known else self.dispersion
        self.distance = (self.residuals / self.share_left) ** 2 * self.leverage
        self.distance /= unit * self.rank[:, None]

    def breusch_pagan(self) -> Test:
        design = self.rows / np.where(self.is_used, self.local.roots, 1)[..., None]
        return residuals.breusch_pagan(self.residuals, design, self.is_used)

    def durbin_watson(self) -> Test:
        # Used observations first, and a complex series' real parts before its imaginary ones.
        is_imaginary = np.arange(self.sample.length) % 2 * self.flat.job.is_complex
        order = np.argsort(2 * ~self.is_used + is_imaginary, axis=1, kind="stable")
        at = np.arange(len(order))[:, None], order
        return residuals.durbin_watson(self.residuals[at], self.basis[at], self.n)

    def jarque_bera(self) -> Test:
        return residuals.jarque_bera(self.residuals, self.is_used)

    def reset(self) -> Test:
        return residuals.reset(self.residuals, self.added, self.dof)

    def overdispersion(self) -> Test:
        loss, (y, weights) = self.flat.job.settings.loss, self.sample.observed[:2]
        skew, shares = np.zeros_like(y), np.ones_like(y)
        if not loss.is_least_squares:  # the variance is mean + bend * mean**2
            bend = 1 / (loss.theta or 1) if isinstance(loss, NegativeBinomial) else 0
            bend, mean = -1 if isinstance(loss, Binomial) else bend, self.local.mean
            skew = (1 + 2 * bend * mean) / np.sqrt(weights * mean * (1 + bend * mean))
            skew = np.where(np.isfinite(skew), skew, 0)
            shares = np.where(self.is_used, np.maximum(1 + bend / weights, 0), 0)
        found = residuals.overdispersion(self.residuals, skew, shares, self.leverage, self.is_used)
        # Outcomes of 0 and 1 cannot be overdispersed, and their weights are frequencies.
        is_binary = isinstance(loss, Binomial) & (~self.is_used | (y == 0) | (y == 1)).all(1)
        return found._replace(pvalue=np.where(is_binary, np.nan, found.pvalue))

    def vif(self) -> np.ndarray:
        """How far each variance exceeds what it would be beside the intercept alone."""
        job, tolerance = self.flat.job, null_tolerance(self.rows.dtype)
        constant = unit_columns(self.local.roots)[..., None]
        constant = self.rows[..., :1] if job.linear and job.has_constant else constant
        spreads = (beyond(constant, beyond(constant, self.rows)) ** 2).sum(1)  # twice, for rounding
        is_counted = self.roles <= Role.ENTANGLED
        is_constant = (spreads < tolerance**4) & is_counted
        spreads = np.where(is_constant.any(1, keepdims=True), spreads, 1)
        inverse = np.linalg.pinv(self.basis.mT @ np.nan_to_num(self.rows), 1e-15)
        vif = np.where(is_constant | ~is_counted, np.nan, spreads * (inverse**2).sum(2))
        return np.where(np.isin(self.roles, (Role.ENTANGLED, Role.REDUNDANT)), np.inf, vif)

    def gates(self) -> findings.Gates:
        flat, members = self.flat, np.arange(len(self.n))
        reset = np.zeros(len(members))
        if flat.job.settings.covariance is not None:
            units, sizes = units_of(flat, self.sample)
            groups = units // block_length(flat, sizes)[:, None]
            reset = residuals.robust_reset(self.residuals, self.added, self.leverage, groups).pvalue
        elif flat.job.is_scale_known:  # sparse counts can leave hardly any residual to divide by
            gain = residuals.explained(self.added, self.residuals)
            reset = special("chdtrc", residuals.rank(self.added), gain)

        # Is the most influential observation also an outlier, by the scale of the others?
        worst = members, np.nan_to_num(self.distance).argmax(1)
        square = self.residuals[worst] ** 2 / self.share_left[worst]
        variance = (self.dispersion[:, 0] * self.dof - square) / (self.dof - 1)
        loss = flat.job.settings.loss
        if loss.information == "expected" and "jarque_bera" not in _test_names(flat):
            deviance = 2 * self.sample.losses(members, self.sample.params)[worst]
            square = np.minimum(square, deviance / self.share_left[worst])  # nearer to normal
        variance = np.maximum(variance, 1 if flat.job.is_scale_known else 0)
        outlier = self.n * special("fdtrc", 1, self.dof - 1, square / variance)
        position = worst[1] // (2 if flat.job.is_complex else 1)
        is_positive = (~self.is_used | (self.sample.observed.y > 0)).all(1)
        return findings.Gates(reset, outlier, self.distance[worst], position, is_positive)
