"""Memory beyond input and output, by the size of the batch: python -m experiments.memory

It reads the process's peak resident memory, which only Linux lets it reset.
"""

import re
from pathlib import Path

import jax

from experiments import workloads


def resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def main() -> None:
    workloads.decay(100_000).fit()  # compiles
    for count in (100_000, 1_000_000, 4_000_000):
        workload = workloads.decay(count)
        Path("/proc/self/clear_refs").write_text("5")
        before = resident("VmRSS")
        fits = workload.fit()
        output = sum(leaf.nbytes for leaf in jax.tree.leaves(fits))
        beyond = max(resident("VmHWM") - before - output, 0)
        sizes = {"input": workload.y.nbytes, "output": output, "beyond": beyond}
        print(f"{count:>9,} fits:", ", ".join(f"{k} {v / 1e6:,.0f} MB" for k, v in sizes.items()))
        del fits, workload


if __name__ == "__main__":
    main()
