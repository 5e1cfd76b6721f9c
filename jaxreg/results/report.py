"""A fit described for a reader, as text or HTML."""

import html
import math
import re
import textwrap
from typing import Any, NamedTuple

import numpy as np

from jaxreg.core.status import Status
from jaxreg.losses.linked import Linked
from jaxreg.results.flat import Flat

_MOST_ROWS = 40
_DEFAULT_ARGUMENTS = r"\((\w+=(None|False))?\)$"


class Report(NamedTuple):
    title: str
    table: list[list[str]]  # the first row is the header
    notes: list[str]


def describe(fit: Any, flat: Flat) -> Report:
    """`fit` is the `Fit` that presents `flat`."""
    job = flat.job
    loss = job.settings.loss
    method = f"{job.model_name}: loss {re.sub(_DEFAULT_ARGUMENTS, '', repr(loss))}"
    if isinstance(job.request.loss, Linked):
        method += f", link {job.request.loss.name}"
    if not job.direct:
        optimizer = type(job.settings.optimizer).__name__
        method += f", optimizer {'optax' if 'GradientTransformation' in optimizer else optimizer}"
    own = () if loss.is_family else job.loss_layout.names  # a family's have no errors to show
    names = [*job.layout.names, *(f"loss: {name}" for name in own)]
    table, notes = (_batch if fit.shape else _single)(fit, flat, names[:_MOST_ROWS])
    if len(names) > _MOST_ROWS:
        notes.insert(0, f"{len(names) - _MOST_ROWS:,} more parameters are not shown.")
    if not fit.shape:
        return Report(f"Fit of {method}", table, notes)
    shape = f" ({' x '.join(map(str, fit.shape))})" if len(fit.shape) > 1 else ""
    return Report(f"{math.prod(fit.shape):,} fits{shape} of {method}", table, notes)


def _single(fit: Any, flat: Flat, names: list[str]) -> tuple[list[list[str]], list[str]]:
    ending = f"{fit.status.name} after {fit.n_iter:,} steps. {fit.message}"
    if not flat.is_usable or flat.solution.errors is None:
        rows = [
            [name, f"{value:.6g}"] for name, value in zip(names, flat.last_params, strict=False)
        ]
        header = ["parameter", "estimate" if flat.is_usable else "last value"]
        notes = [f"{fit.n_obs:,} observations, deviance {2 * flat.solution.loss:.6g}", ending]
        return [header, *rows], notes
    (lower, upper), pvalues = flat.interval(0.95), flat.pvalues
    is_identified, is_at_bound = flat.identified[: len(names)], flat.at_bound[: len(names)]
    table = [["parameter", "estimate", "stderr", "95% lower", "95% upper", "p-value", ""]]
    for i, name in enumerate(names):
        estimate, stderr = flat.params[i], flat.stderr[i]
        remark = "fixed" if flat.job.is_fixed[i] else "at bound" if is_at_bound[i] else ""
        remark = remark if is_identified[i] else "not identified"
        name += " (shared)" * bool(flat.job.is_shared[i])
        digits = _digits(estimate, stderr)
        cells = [
            f"{stderr:.4g}",
            f"{lower[i]:.{digits}g}",
            f"{upper[i]:.{digits}g}",
            "<1e-300" if pvalues[i] < 1e-300 else f"{pvalues[i]:.3g}",
        ]
        table.append([name, f"{estimate:.{digits}g}", *([""] * 4 if remark else cells), remark])
    dropped = f" ({fit.n_dropped:,} missing)" if fit.n_dropped else ""
    if flat.job.joint is not None:
        return table, [
            f"{fit.n_obs:,} observations{dropped}, deviance {fit.deviance:.6g}",
            _joint(flat),
        ]
    notes = [
        f"{fit.n_obs:,} observations{dropped}, {fit.dof:,} degrees of freedom",
        _goodness(fit, flat),
    ]
    if flat.job.linear and (test := fit.f_test).statistic >= 0:
        notes.append(f"against the null model: {_described(test)}")
    if flat.job.settings.loss.is_family:
        for name, value in fit.loss_params.items():
            notes.append(f"{name} {value:.6g}, on which the errors are conditional")
    if (kind := flat.job.settings.covariance) not in (None, "quasi"):
        clusters = f" from {flat.errors.clusters:,} clusters" if kind == "cluster" else f" ({kind})"
        notes.append(f"robust errors{clusters}")
    if np.isfinite(fit.loglik):
        notes.append(f"log-likelihood {fit.loglik:.6g}, AIC {fit.aic:.6g}, BIC {fit.bic:.6g}")
    if not (flat.job.direct and fit.n_iter == 1):
        notes.append(f"Converged in {fit.n_iter:,} steps." if fit.converged else ending)
    if not is_identified.all() and flat.job.drops_collinear:
        notes.append("A column that is not identified repeats earlier ones, and was left out.")
    elif not is_identified.all():
        notes.append(
            "The data cannot determine the parameters that are not identified: other values fit "
            "as well. Hold some with fixed, or simplify the model."
        )
    if is_at_bound.any():
        notes.append("The errors are conditional on the parameters that are at a bound.")
    if flat.rival is not None and not np.isnan(flat.rival.loss):
        notes.append(_rival(flat, names))
    return table, notes


def _joint(flat: Flat) -> str:
    joint, scale = flat.job.joint, np.sqrt(np.fmax.reduce(flat.dispersion, None))
    deviance = joint.deviance if flat.job.loss_layout.size else 2 * joint.loss
    return (
        f"One joint fit of {joint.n_obs:,} observations, with {np.max(flat.dof):,} degrees of "
        f"freedom: deviance {deviance:.6g}, scale {scale:.6g}."
    )


def _rival(flat: Flat, names: list[str]) -> str:
    values = flat.spread(flat.rival.params, flat.held)
    listed = ", ".join(
        f"{name if name.isprintable() else repr(name)} {value:.6g}"
        for name, value in zip(names, values, strict=False)
    )
    if flat.rival.is_same_curve:
        return f"Another optimum gives the same curve and fits equally well (fit.rival): {listed}."
    rise = 2 * (flat.rival.loss - flat.solution.loss)
    return (
        f"Another optimum fits about equally well, with a deviance {rise:.3g} higher (fit.rival): "
        f"{listed}. The errors do not allow for it. Choose between them with bounds."
    )


def _described(test: Any) -> str:
    pvalue = "<1e-300" if test.pvalue < 1e-300 else f"{test.pvalue:.3g}"
    if test.dof == np.inf:
        return f"chi-squared({test.df}) {test.statistic * test.df:.6g}, p-value {pvalue}"
    return f"F({test.df}, {test.dof:.0f}) {test.statistic:.6g}, p-value {pvalue}"


def _goodness(fit: Any, flat: Flat) -> str:
    per_dof = f" ({fit.deviance / fit.dof:.4g} per degree of freedom)" if fit.dof > 0 else ""
    if flat.job.has_sigma:
        return f"chi-squared {fit.rss:.6g}{per_dof}, R² {fit.r2:.6g}"
    loss = flat.job.settings.loss
    if loss.is_least_squares:
        r2 = f"R² {fit.r2:.6g}" + (f", adjusted {fit.adjusted_r2:.6g}" if flat.job.linear else "")
        return f"residual sum of squares {fit.rss:.6g}, scale {fit.scale:.6g}, {r2}"
    if loss.information == "expected":
        scale = "" if flat.job.is_scale_known else f", scale {fit.scale:.6g}"
        return f"deviance {fit.deviance:.6g}{per_dof}, null {fit.null_deviance:.6g}{scale}"
    return f"summed loss {fit.deviance / 2:.6g}, {loss.information} errors"


def _batch(fit: Any, flat: Flat, names: list[str]) -> tuple[list[list[str]], list[str]]:
    usable, has_errors = flat.is_usable, flat.solution.errors is not None
    table = [["parameter", "median", "5%", "95%"]]
    if has_errors:
        table[0] += ["median stderr", "at bound", "not identified"]
        stderr, is_at_bound, is_identified = flat.stderr, flat.at_bound, flat.identified
    for i, name in enumerate(names if usable.any() else []):
        values = flat.params[..., i][~np.isnan(flat.params[..., i])]
        quantiles = np.quantile(values if values.size else np.nan, [0.5, 0.05, 0.95])
        spread = np.fmin.reduce(stderr[..., i], None) if flat.job.is_shared[i] else 0
        digits = _digits(quantiles[0], spread or quantiles[2] - quantiles[1])
        name += " (shared)" * bool(flat.job.is_shared[i])
        table.append([name, *(f"{value:.{digits}g}" for value in quantiles)])
        if has_errors:
            finite = stderr[..., i][np.isfinite(stderr[..., i])]
            typical = f"{np.median(finite):.4g}" if finite.size else ""
            typical = "fixed" if flat.job.is_fixed[i] else typical
            odd = is_at_bound[..., i].sum(), (usable & ~is_identified[..., i]).sum()
            table[-1] += [typical, *(f"{count:,}" for count in odd)]
    counts = np.bincount(np.ravel(fit.status), minlength=len(Status))
    tried = counts.sum() - counts[Status.NO_DATA]
    notes = [f"{counts[Status.CONVERGED]:,} of {tried:,} converged"]
    if fit.converged.any() and not (flat.job.direct and flat.job.settings.loss.is_least_squares):
        notes[0] += f", in a median of {np.median(fit.n_iter[fit.converged]):g} steps"
    if flat.job.joint is not None and usable.any():
        notes.append(_joint(flat))
    for status in list(Status)[1:]:
        if counts[status]:
            verb = "skipped" if status == Status.NO_DATA else "ended"
            notes.append(f"{counts[status]:,} {verb} as {status.name}. {status.message}")
    if flat.rival is not None and (has_one := usable & ~np.isnan(flat.rival.loss)).any():
        same = (has_one & flat.rival.is_same_curve).sum()
        notes.append(
            f"{has_one.sum():,} have another optimum that fits about equally well (fits.rival), "
            f"{same:,} of them with the same curve."
        )
    if counts[Status.UNBOUNDED] and flat.job.request.loss.saturates:
        notes.append("That is usually separation; fits[i].message names the terms and the remedy.")
    return table, notes


def _digits(value: float, spread: float) -> int:
    """Six digits, or as many as it takes to show differences the size of `spread`."""
    if not (0 < spread < math.inf and 0 < abs(value) < math.inf):
        return 6
    return min(max(6, int(math.log10(abs(value)) - math.log10(spread)) + 3), 12)


def as_text(report: Report) -> str:
    table = [[cell if cell.isprintable() else repr(cell) for cell in row] for row in report.table]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    rows = [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in table
    ]
    notes = [textwrap.fill(note, 88, subsequent_indent="  ") for note in report.notes]
    return "\n".join([report.title, "", *rows, "", *notes])


def as_html(report: Report) -> str:
    def cells(tag: str, texts: list[str]) -> str:
        return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)

    header, *rows = report.table
    body = "".join(f"<tr>{cells('td', row)}</tr>" for row in rows)
    # The classes keep a notebook from reading dollar signs in a name as mathematics.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><p>{cells("strong", [report.title])}</p>'
        f"<table><thead><tr>{cells('th', header)}</tr></thead><tbody>{body}</tbody></table>"
        f"{cells('div', report.notes)}</div>"
    )
