"""Accuracy on the reference problems, with default settings: python -m experiments.accuracy"""

import sys
from typing import NamedTuple

import numpy as np

import jaxreg
from experiments import peers, reference, workloads


class Run(NamedTuple):
    name: str
    digits: float
    stderr_digits: float


def nist_runs() -> list[Run]:
    runs = []
    for name, (model, x, y, facts) in reference.curves("nist/nonlinear.json").items():
        for start in ("start1", "start2"):
            fit = jaxreg.fit(model, x, y, np.array(facts[start]), on_failure="return")
            pairs = (fit.params, facts["certified"]), (fit.stderr, facts["certified_sd"])
            runs.append(Run(name, *(reference.digits(*pair) for pair in pairs)))
    return runs


def hard_problems_solved() -> dict[str, bool]:
    solved = {}
    for name, (model, x, y, facts) in reference.curves("hard.json").items():
        fit = jaxreg.fit(model, x, y, np.array(facts["start"]), on_failure="return")
        solved[name] = bool(fit.rss <= facts["rss"] * (1 + 1e-5) + 1e-20)
    return solved


def against_scipy(workload: workloads.Workload) -> float:
    """The share of fits with a verified optimum that is no worse than SciPy's."""
    theirs = peers.deviance(workload, peers.scipy_loop(workload)()[0])
    return float(np.mean(workload.fit().rss <= np.nan_to_num(theirs, nan=np.inf) * (1 + 1e-5)))


def main() -> None:
    if reference.folder() is None:
        sys.exit(reference.ABSENT)
    runs = nist_runs()
    digits = [run.digits for run in runs]
    errors = min(run.stderr_digits for run in runs if run.name != "Lanczos1")
    print(f"NIST, {len(runs)} runs: digits at least {min(digits):.1f}, mean {np.mean(digits):.2f};")
    print(f"  standard errors at least {errors:.1f}, Lanczos1 aside")
    solved = hard_problems_solved()
    unsolved = ", ".join(name for name in solved if not solved[name]) or "none"
    print(f"Hard problems: {sum(solved.values())} of {len(solved)}; unsolved: {unsolved}")
    for make in workloads.REAL:
        workload = make()
        print(f"{make.__name__}: {workload.fit().converged.mean():.2%} converged", end=", ")
        print(f"{against_scipy(workload):.2%} no worse than SciPy")


if __name__ == "__main__":
    main()
