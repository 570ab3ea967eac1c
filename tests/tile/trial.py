"""Runs generated Tile kernels on every lowering, and compares each result with its NumPy twin's.

    python -m tests.tile.trial --seeds 0:250 --jobs 16 --seconds 300

Each seed makes one source of several kernels. They run on the CPU device, under the checker as lowered for sm_80 and
for sm_90, and on the GPU if there is one, or on a Vulkan device with `RUTILE_DEVICE=vulkan`.
"""

import argparse
import collections
import concurrent.futures
import itertools
import multiprocessing
import os
import tempfile
import time
import traceback
import warnings
from unittest import mock

import numpy as np

import rutile
from rutile.bundle import cache
from rutile.compiler.driver import worker
from rutile.loading import cached
from tests.support import Strided, on_gpu, on_vulkan
from tests.tile.generator import INPUTS, STATIC_SHAPE, WRITTEN, Panic, TileGenerator

KERNELS = 8
LAUNCHES = 2
DTYPES = {"i32": "i4", "f16": "f2", "f32": "f4"}
SCHEDULES = {"warps": [8], "stages": [2], "overlap": [0], "persistent": [0]}
LOWERINGS = {
    "cpu": ({"RUTILE_DEVICE": "cpu"}, False),
    "sm_75": ({"RUTILE_DEVICE": "cpu", "RUTILE_EMULATE": "sm_75"}, True),
    "sm_80": ({"RUTILE_DEVICE": "cpu", "RUTILE_EMULATE": "sm_80"}, True),
    "sm_90": ({"RUTILE_DEVICE": "cpu", "RUTILE_EMULATE": "sm_90"}, True),
    "gpu": ({}, False),
}
"""The settings of each way to run a kernel, and whether that is under the checker."""


def arranged(way, values):
    """The values in one of the ways that arrays lie in memory, inside a larger array of 99s."""
    rows, columns = values.shape[:: -1 if way == "transposed" else 1]
    whole = np.full((2 * rows + 1, (2 * columns + 16) // 8 * 8), 99, values.dtype)
    view = {
        "shifted": whole[1 : rows + 1, 1 : columns + 1],
        "transposed": whole[:rows, :columns].T,
        "stepped": whole[: 2 * rows : 2, : 2 * columns : 2],
        "reversed": whole[:rows, :columns][::-1, ::-1],
    }.get(way, whole[:rows, :columns])
    view[...] = values
    return view


class Launch:
    """Random arguments for one kernel, and what its twin makes of them. `expected` is None if it must panic."""

    def __init__(self, rng, slab, twin):
        step = rng.choice([1, 8, 8])
        ways = ["aligned"] if rng.random() < 0.6 else ["aligned", "shifted", "transposed", "stepped", "reversed"]
        a, b = (rng.integers(-6, 7, rng.integers(1, 150 // step, 2) * step) for _ in range(2))
        fixed = rng.integers(-6, 7, STATIC_SHAPE)
        self.arrays = dict(
            zip(INPUTS, (a, b, a, b, np.where(rng.random(a.shape) < 0.02, np.nan, a), fixed, fixed), strict=True)
        )
        self.ways = rng.choice(ways, 1 + len(INPUTS))
        self.shape = [max(int(rng.integers(1, 2 * n + 2)) // step * step, 1) for n in slab]
        if self.shape[0] > 3 * slab[0] or self.shape[1] > 3 * slab[1]:
            self.shape = [min(extent, 3 * n) for extent, n in zip(self.shape, slab, strict=True)]
        self.schedule = {name: rng.choice([None, None, *values]) for name, values in SCHEDULES.items()}
        self.counts = [int(n) for n in rng.choice(6, LAUNCHES, replace=False)]
        self.written = {name: rng.integers(-6, 7, rng.integers(1, 64 // step, 2) * step) for name in WRITTEN}
        self.written_ways = rng.choice(ways, len(WRITTEN))
        self.expected = {n: self._expected(slab, twin, n) for n in self.counts}

    def _expected(self, slab, twin, n):
        grid = [range(-(-extent // size)) for extent, size in zip(self.shape, slab, strict=True)]
        written = {name: values.copy() for name, values in self.written.items()}
        try:
            blocks = {(x, y): twin(self.arrays | written, n, x, y) for x, y in itertools.product(*grid)}
        except Panic:
            return None
        out = np.block([[blocks[x, y] for y in grid[1]] for x in grid[0]])[: self.shape[0], : self.shape[1]]
        return {"out": out, **written}

    def difference(self, kernel, n):
        """Says how a launch differs from the twin, if it does."""
        outputs = {"out": Strided(arranged(self.ways[0], np.full(self.shape, -99, np.int32)))}
        for way, (name, values) in zip(self.written_ways, self.written.items(), strict=True):
            outputs[name] = Strided(arranged(way, values.astype(np.int32)))
        inputs = [
            Strided(arranged(way, self.arrays[name].astype(DTYPES[element])))
            for way, (name, (element, _)) in zip(self.ways[1:], INPUTS.items(), strict=True)
        ]
        expected, panic = self.expected[n], None
        try:
            kernel(*(each.array for each in (*outputs.values(), *inputs)), n)
            rutile.synchronize()
        except rutile.KernelPanic as error:
            panic = error
        except rutile.Error as error:
            return f"{type(error).__name__}: {error}"
        for name, output in outputs.items():
            if (output.whole() != 99).sum() != (output.host() != 99).sum():
                return f"something outside `{name}` was written"
        if (panic is None) != (expected is not None):
            return f"it panicked: {panic}" if panic else "it did not panic"
        for name, values in (expected or {}).items():
            if wrong := (outputs[name].host() != values).sum():
                return f"{wrong} of the {values.size} elements of `{name}` are wrong"
        return None


def trial(seed, lowerings, count=KERNELS):
    """Gives counts, and a description of each difference."""
    generator, rng = TileGenerator(seed), np.random.default_rng(seed)
    programs = [generator.kernel(f"k{number}") for number in range(count)]
    source = "#[cutile::module] mod m { use cutile::core::*;" + "".join(p[0] for p in programs) + "}"
    launches = [Launch(rng, slab, twin) for _, slab, twin in programs]
    counts, differences = collections.Counter(kernels=count), []
    for name in lowerings:
        settings, is_checked = LOWERINGS[name]
        with mock.patch.dict(os.environ, settings), warnings.catch_warnings(action="ignore"):
            kernels = rutile.compile(source, check=is_checked)
            for number, launch in enumerate(launches):
                for n in launch.counts:
                    counts[f"launches on {name}"] += 1
                    counts["of them to a panic"] += launch.expected[n] is None
                    if problem := launch.difference(kernels[f"k{number}"].specialize(**launch.schedule), n):
                        differences.append(f"seed {seed}, k{number}, {name}, n = {n}: {problem}{programs[number][0]}")
    return counts, differences


def _trial_with_own_compiler(seed, lowerings):
    """Compiles in this process and into a cache of its own, which spares starting the compiler for each kernel."""
    cached.scheduler()
    lowerings = lowerings or ["cpu", "sm_80", "sm_90", *(["gpu"] if on_gpu() or on_vulkan() else [])]
    with tempfile.TemporaryDirectory() as folder:
        for shared in ("support", "toolchains"):
            os.symlink(cache.writable(shared), f"{folder}/{shared}")
        with mock.patch.dict(os.environ, RUTILE_CACHE=folder), mock.patch.object(cached, "run_compiler", worker.serve):
            try:
                return trial(seed, lowerings)
            except Exception:
                return collections.Counter(), [f"seed {seed}: {traceback.format_exc(limit=-6)}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", default="0:10", help="FIRST:END")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--seconds", type=float, default=3600, help="starts no seed after this long")
    parser.add_argument("--on", nargs="+", choices=LOWERINGS, help="the lowerings to run")
    arguments = parser.parse_args()
    seeds, deadline = range(*map(int, arguments.seeds.split(":"))), time.monotonic() + arguments.seconds
    totals, context = collections.Counter(), multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(arguments.jobs, context, max_tasks_per_child=20) as pool:
        futures = [pool.submit(_trial_with_own_compiler, seed, arguments.on) for seed in seeds]
        for seed, future in zip(seeds, futures, strict=True):
            if time.monotonic() > deadline:
                for waiting in futures:
                    waiting.cancel()
            if not future.cancelled():
                counts, differences = future.result()
                totals.update(counts, differences=len(differences))
                print(*differences, f"up to seed {seed}: {dict(totals)}", sep="\n", flush=True)
    raise SystemExit(totals["differences"] > 0)


if __name__ == "__main__":
    main()
