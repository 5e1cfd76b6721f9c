"""R's reading of collinear columns: the later one is dropped, which determines the others."""

from typing import Any, NamedTuple

import numpy as np

from jaxreg.core.numerics import namespace
from jaxreg.core.problem import Errors, Role
from jaxreg.results.job import Job


class Resolved(NamedTuple):
    errors: Errors
    estimates: Any  # with each dropped column at zero
    is_dropped: Any
    is_void: Any  # dropped, or no longer what its name says


def resolve(job: Job, params: Any, errors: Errors) -> Resolved:
    xp, (stderr, basis, roles, _) = namespace(params), errors
    is_redundant = roles == Role.REDUNDANT.value
    if not job.drops_collinear or (xp is np and not is_redundant.any()):
        return Resolved(errors, params, *[xp.zeros_like(is_redundant)] * 2)
    touches = (basis != 0) & is_redundant[..., None, :]
    # Moving along a direction that a bound limits could leave the bounds.
    is_dropped = is_redundant & ~(touches & job.is_bounded[~job.is_fixed, None]).any(-2)
    dropped = is_dropped[..., None, :]
    shares = xp.where(
        is_dropped, params / xp.where(is_dropped, xp.diagonal(basis, 0, -2, -1), 1), 0
    )
    estimates = params - (xp.where(dropped, basis, 0) * shares[..., None, :]).sum(-1)
    is_void = is_dropped | (touches & dropped & _rivals(job)).any(-1)
    is_settled = (roles == Role.ENTANGLED.value) & ~is_void & ~(touches & ~dropped).any(-1)
    lengths = xp.sqrt((xp.where(is_redundant[..., None, :], 0, basis) ** 2).sum(-1))
    errors = errors._replace(
        stderr=xp.where(is_settled, lengths, stderr), roles=xp.where(is_settled, 0, roles)
    )
    return Resolved(errors, estimates, is_dropped, is_void)


def _rivals(job: Job) -> np.ndarray:
    """The pairs of one term's columns. A group that lacks the reference level rebases them all."""
    terms = np.arange(len(job.is_fixed))
    if job.groups is not None and job.linear is not None:
        for _, places in (job.linear.terms or {}).values():
            terms[list(places)] = places[:1]
    return terms[~job.is_fixed] == terms[~job.is_fixed, None]
