"""Holds the prover against the checker on generated kernels.

`python tests/race_trial.py FIRST COUNT` tries the kernels of COUNT seeds, and exits with 1 if a verdict is unsound.
"""

import collections
import functools
import itertools
import sys
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np

import race_generator
import rutile
from race_generator import LENGTH, Generator
from rutile.bundle import archive
from rutile.bundle.model import scheduler_name
from rutile.compiler.request import Request
from rutile.loading.cached import every_variant, run_compiler, scheduler

BATCH = 50


@functools.cache
def _table(seed):
    return np.random.default_rng(seed).integers(12, size=LENGTH, dtype="u4")


class Launch(NamedTuple):
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    n: int
    m: int
    w: int

    def arguments(self):
        table = _table(self.n)
        return *self[2:], table, np.tile(table[:64], LENGTH // 64), np.ones(LENGTH, "u4"), np.zeros(1, "u4")

    @property
    def axes(self):
        return max(axis + 1 for axis in range(3) if not axis or self.grid[axis] * self.block[axis] > 1)


def launches(kernel):
    """Those that it was written for, and others that its proof had better rule out if they race."""
    grids = [(1, 1, 1), (2, 1, 1), (5, 1, 1), (3, 2, 1), (1, 3, 1), (2, 1, 2)]
    blocks = [(1, 1, 1), (2, 1, 1), (7, 1, 1), (32, 1, 1), (96, 1, 1), (300, 1, 1), (8, 4, 1), (3, 5, 1), (4, 1, 2)]
    numbers = itertools.cycle([(100, 3), (1000, 2), (5, 1), (37, 0), (16, 7), (1, 2), (300, 4)])
    factors = itertools.cycle([1, 1 << 31, 100, 1 << 63, 3, 1 << 32, 0, 2**64 - 1, 1 << 27, 2**32 - 1, 9])
    for grid, block in itertools.product(grids, [kernel.block] * 7 if kernel.block else blocks):
        launch = Launch(grid, block, *next(numbers), next(factors))
        if not kernel.block or launch.axes <= kernel.axes:
            yield launch


def generate(seeds):
    return [Generator(seed).kernel(f"k{seed}") for seed in seeds]


def observe(kernels, unsafe):
    """For each kernel that compiles, the end of each launch: a kind of fault, `clean`, `panic` or `refused`."""
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(folder, "generated.rs"), Path(folder, "generated.rutile")
        source.write_text(race_generator.source(kernels, unsafe))
        bundle = run_compiler(Request(source, targets=every_variant(["cpu+check"]), verdicts=not unsafe))
        bundle.blobs[scheduler_name()] = scheduler()
        built.write_bytes(archive.to_bytes(bundle))
        module = rutile.load(built, check=True)

    def outcome(kernel, launch):
        try:
            with warnings.catch_warnings(action="error"):  # A barrier that is not proven may only warn.
                module[kernel.name][launch.grid, launch.block](*launch.arguments())
        except rutile.CheckError as error:
            return error.kind
        except (rutile.KernelPanic, rutile.LaunchError, UserWarning) as error:
            return "panic" if isinstance(error, rutile.KernelPanic) else "refused"
        return "clean"

    compiled = (kernel for kernel in kernels if kernel.name in bundle.kernels)
    return {kernel.name: {launch: outcome(kernel, launch) for launch in launches(kernel)} for kernel in compiled}


def judge(kernels, twins, proven):
    """Counts the verdicts, and describes the unsound ones. A proof may change its kernel, so both versions count."""
    counts, unsound = collections.Counter(), []
    for kernel in kernels:
        seen = twins[kernel.name]
        admitted = {launch: end for launch, end in proven.get(kernel.name, {}).items() if end != "refused"}
        meant = {launch for launch in seen if launch.axes == kernel.axes and seen[launch] != "panic"}
        is_free = {seen[launch] for launch in meant} == {"clean"}
        counts.update(
            {
                "kernels": 1,
                "accepted": int(kernel.name in proven),
                "launches in a proved class": len(admitted),
                "of those, panicked": list(admitted.values()).count("panic"),
                "race-free": int(is_free),
                "race-free, accepted": int(is_free and bool(meant & admitted.keys())),
                "race-free, accepted for all its launches": int(is_free and meant <= admitted.keys()),
            }
        )
        if wrong := [launch for launch, end in admitted.items() if not {end, seen[launch]} <= {"clean", "panic"}]:
            ends = f"{admitted[wrong[0]]} as proven, and {seen[wrong[0]]} as unsafe"
            unsound.append(f"{ends}, in {wrong[0]}:\n{kernel.source()}")
    return counts, unsound


def trial(seeds):
    kernels = generate(seeds)
    return judge(kernels, observe(kernels, unsafe=True), observe(kernels, unsafe=False))


def main(first, count):
    total, faults = collections.Counter(), 0
    for start in range(first, first + count, BATCH):
        counts, unsound = trial(range(start, min(start + BATCH, first + count)))
        total, faults = total + counts, faults + len(unsound)
        print(*unsound, f"{faults} unsound; {dict(total)}", sep="\n", flush=True)
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
