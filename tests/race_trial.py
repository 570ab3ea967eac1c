"""Holds the prover against the checker on generated kernels.

`python tests/race_trial.py FIRST COUNT` tries the kernels of COUNT seeds, and exits with 1 if a verdict is unsound.
"""

import collections
import itertools
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

import race_generator
import rutile
from race_generator import LENGTH, Generator
from rutile.runtime import arguments, shapes

BATCH = 50


class Launch(NamedTuple):
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    n: int
    m: int

    def arguments(self):
        table = np.random.default_rng(self.n).integers(12, size=LENGTH, dtype="u4")
        return self.n, self.m, table, np.tile(table[:64], LENGTH // 64), np.ones(LENGTH, "u4"), np.zeros(1, "u4")

    @property
    def axes(self):
        return max(axis + 1 for axis in range(3) if not axis or self.grid[axis] * self.block[axis] > 1)


def launches(kernel):
    """Those that it was written for, and others that its proof had better rule out if they race."""
    grids = [(1, 1, 1), (2, 1, 1), (5, 1, 1), (3, 2, 1), (1, 3, 1), (2, 1, 2)]
    blocks = [(1, 1, 1), (2, 1, 1), (7, 1, 1), (32, 1, 1), (96, 1, 1), (300, 1, 1), (8, 4, 1), (3, 5, 1), (4, 1, 2)]
    numbers = itertools.cycle([(100, 3), (1000, 2), (5, 1), (37, 0), (16, 7), (1, 2), (300, 4)])
    for grid, block in itertools.product(grids, [kernel.block] * 7 if kernel.block else blocks):
        launch = Launch(grid, block, *next(numbers))
        if not kernel.block or launch.axes <= kernel.axes:
            yield launch


def generate(seeds, **options):
    return [Generator(seed, **options).kernel(f"k{seed}") for seed in seeds]


def observe(kernels, unsafe=True):
    """For each kernel, what the checker finds in each launch: a kind of fault, `clean`, `panic` or `refused`."""
    with mock.patch.dict(os.environ, RUTILE_PREBUILD="cpu+check"):  # One run of the compiler serves all the kernels.
        module = rutile.compile(race_generator.source(kernels, unsafe), check=True)

    def outcome(kernel, launch):
        try:
            module[kernel.name][launch.grid, launch.block](*launch.arguments())
        except rutile.CheckError as error:
            return error.kind
        except (rutile.KernelPanic, rutile.LaunchError) as error:
            return "panic" if isinstance(error, rutile.KernelPanic) else "refused"
        return "clean"

    return {kernel.name: {launch: outcome(kernel, launch) for launch in launches(kernel)} for kernel in kernels}


def prove(kernels):
    """The compiled kernels that the prover accepts, by name."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "generated.rs")
        path.write_text(race_generator.source(kernels))
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
        done = subprocess.run([sys.executable, __file__, path], env=environment, stdout=subprocess.PIPE, check=True)
    return pickle.loads(done.stdout)


def _prove_each(path):
    from rutile.compiler import kernels
    from rutile.compiler.request import Request
    from rutile.compiler.rustc import frontend, toolchain
    from rutile.compiler.rustc.support import Support

    support, accepted = Support.of(toolchain.require()), {}
    with frontend.start(path, (), support) as running:
        emitted = running.finish()
    declared = kernels.declarations.find(emitted.code)
    for dependency in emitted.dependencies:
        emitted.code.link(dependency)
    from rutile.compiler.simt.pipeline import compile_kernel

    for declaration, module in kernels._split(emitted.code, declared):
        try:
            accepted[declaration.name] = compile_kernel(
                module, declaration, emitted.layouts, Request().options, support
            )
        except kernels.Refusal as refusal:
            assert refusal.kind is rutile.RaceError, refusal
    return accepted


def admits(compiled, launch):
    """Whether the launcher finds a launch to be in the proved class."""
    buffer = bytes(arguments.bind(compiled, launch.arguments()).buffer)
    try:
        shapes.plan(compiled, buffer, shapes.Request(launch.grid, launch.block, None))
    except rutile.LaunchError:
        return False
    return True


def judge(kernels, observed, accepted):
    """Counts the verdicts, and describes the unsound ones."""
    counts, unsound = collections.Counter(), []
    for kernel in kernels:
        seen, compiled = observed[kernel.name], accepted.get(kernel.name)
        admitted = [launch for launch in seen if compiled and admits(compiled, launch)]
        faulty = [launch for launch, outcome in seen.items() if outcome not in ("clean", "panic")]
        meant = [launch for launch in seen if launch.axes == kernel.axes and seen[launch] != "panic"]
        is_free = bool(meant) and not set(meant) & set(faulty)
        counts.update(
            {
                "kernels": 1,
                "accepted": bool(compiled),
                "launches in a proved class": len(admitted),
                "of those, panicked": sum(seen[launch] == "panic" for launch in admitted),
                "race-free": is_free,
                "race-free and accepted": is_free and bool(set(meant) & set(admitted)),
                "race-free and accepted for all launches meant": is_free and set(meant) <= set(admitted),
            }
        )
        if wrong := [launch for launch in admitted if launch in faulty]:
            unsound.append(f"{seen[wrong[0]]} in {wrong[0]}:\n{kernel.source()}")
    return counts, unsound


def main(first, count):
    total, faults = collections.Counter(), 0
    for start in range(first, first + count, BATCH):
        kernels = generate(range(start, min(start + BATCH, first + count)))
        counts, unsound = judge(kernels, observe(kernels), prove(kernels))
        total, faults = total + counts, faults + len(unsound)
        print(*unsound, f"{faults} unsound; {dict(total)}", sep="\n", flush=True)
    return bool(faults)


if __name__ == "__main__":
    if len(sys.argv) == 2:
        sys.stdout.buffer.write(pickle.dumps(_prove_each(Path(sys.argv[1]))))
    else:
        sys.exit(main(*map(int, sys.argv[1:])))
