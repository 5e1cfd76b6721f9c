"""Time `fit_batch` beside its peers: python -m experiments.benchmark [workload ...]

Everything is float64, from NumPy arrays to NumPy estimates and standard errors.
"""

import argparse
import os
import platform
from typing import NamedTuple

import jax
import numpy as np

from experiments import peers, reference, timing, workloads
from experiments.compiled_lm import compiled


class Timing(NamedTuple):
    rate: float  # fits per second, once compiled
    compile_seconds: float
    params: np.ndarray
    stderr: np.ndarray


def side_by_side(fitters: list[peers.Fitter], rounds: int) -> list[Timing]:
    return [
        Timing(len(found[0]) / seconds, compile_seconds, *found)
        for seconds, compile_seconds, found in timing.side_by_side(fitters, rounds)
    ]


def measure(workload: workloads.Workload, rounds: int, with_slow_peers: bool) -> dict[str, str]:
    def ours() -> tuple[np.ndarray, np.ndarray]:
        fits = workload.fit()
        return fits.params, fits.stderr

    own, numba = side_by_side([ours, compiled(workload)], rounds)
    is_converged = np.isfinite(own.params).all(1)
    with np.errstate(all="ignore"):
        is_apart = (abs(own.params - numba.params) > 0.02 * own.stderr).any(1)
    own_loss, numba_loss = (peers.deviance(workload, fitter.params) for fitter in (own, numba))
    row = {
        "fits/s": f"{own.rate:,.0f}",
        "compile s": f"{own.compile_seconds:.1f}",
        "converged": f"{is_converged.mean():.3%}",
        "Numba fits/s": f"{numba.rate:,.0f}",
        "Numba compile s": f"{numba.compile_seconds:.1f}",
        "x Numba": f"{own.rate / numba.rate:.2f}",
        "within 0.02 se": f"{np.mean(is_converged & ~is_apart):.3%}",
        "loss 0.1% lower": f"{np.mean(~(numba_loss <= 1.001 * own_loss) & is_converged):.3%}",
        "loss 0.1% higher": f"{np.mean(own_loss > 1.001 * numba_loss):.3%}",
    }
    if with_slow_peers:
        (scipy,) = side_by_side([peers.scipy_loop(workload.sample(300))], 1)
        row["x SciPy"] = f"{own.rate / scipy.rate:,.0f}"
        if workload.bounds is None:
            fitters = [peers.optimistix_vmap(workload.sample(4000), chunk) for chunk in (None, 64)]
            whole, chunked = side_by_side(fitters, 3)
            row["x Optimistix"] = f"{own.rate / whole.rate:,.0f}"
            row["  in chunks of 64"] = f"{own.rate / chunked.rate:,.0f}"
    return row


def main() -> None:
    makers = {make.__name__: make for make in workloads.SIMULATED + workloads.REAL}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="workload", help=", ".join(makers))
    parser.add_argument("--fits", type=int, default=200_000, help="in a simulated workload")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--numba-only", action="store_true", help="leave out the slow peers")
    args = parser.parse_args()
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}", end=", ")
    print(f"{os.cpu_count()} {platform.machine()} cores, median of {args.rounds} rounds")
    columns = {}
    for name in args.names or makers:
        is_real = makers[name] in workloads.REAL
        if is_real and reference.folder() is None:
            print(f"{name} is left out: {reference.ABSENT}")
            continue
        workload = makers[name]() if is_real else makers[name](args.fits)
        columns[name] = measure(workload, args.rounds, not args.numba_only)
    print(" " * 18 + "".join(name.rjust(15) for name in columns))
    for figure in dict.fromkeys(figure for column in columns.values() for figure in column):
        print(
            figure.ljust(18) + "".join(own.get(figure, "-").rjust(15) for own in columns.values())
        )


if __name__ == "__main__":
    main()
