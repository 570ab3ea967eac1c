"""Has Mesa's driver for AMD compile the kernels of the conformance checks, and generated ones, with no AMD GPU.

    RADV_FORCE_FAMILY=vega10 python -m tests.vulkan.radv [words that choose among the checks]

RADV up to Mesa 25 then offers a device of that family, which compiles pipelines but has no memory and runs nothing. So
lavapipe must be installed too, to hold the arrays. No kernel runs, and no result is looked at.
"""

import contextlib
import os
import sys
import tempfile
from unittest import mock

import rutile
from rutile.conformance import checks, report, workers  # noqa: F401 (the report imports every check)
from rutile.runtime import vulkan
from rutile.runtime.vulkan import adapters, pipelines
from tests.vulkan.generator import PREAMBLE, Generator

DEVICE = "vulkan:1"
SUBGROUPS = {"polaris10": 64, "vega10": 64, "navi10": 32, "navi21": 32, "navi31": 32}
"""The size that we should choose for each family. The later ones offer both, and take 64 unless they are asked."""
FUSING = ("navi21", "navi31")
"""The families whose listing of a `mul_add`, under `RADV_DEBUG=shaders`, has a fused instruction."""


def generated(bench, seed):
    threads, source = [64, 40, 96, 7][seed % 4], PREAMBLE + Generator(seed).kernel("k")
    rutile.compile(source, device=bench.device).k[3, threads](*(bench.zeros(12 * threads, "u4") for _ in range(3)))


def nothing(*_):
    pass


def compile_for(amd):
    """Makes lavapipe's device take the properties and the compiler of another. Gives a record of its pipelines."""
    gpu = vulkan.device(1)
    gpu.adapter, gpu.max_shared_bytes = amd, amd.target.shared_bytes
    gpu._pipelines = mock.Mock(wraps=pipelines.Pipelines(amd.open(), amd))
    gpu._commands = gpu._commands._replace(bind=nothing, push=nothing, dispatch=nothing)
    gpu._close = checks._require = nothing
    pipelines._read = lambda _: b""  # A pipeline from the cache would not be compiled.
    return gpu._pipelines.make


def attempt(check):
    """Runs a check for the sake of its pipelines. ACO only prints the faults that it finds in its own code."""

    def unchecked(bench):
        with contextlib.suppress(checks.Wrong):  # A panic that never came.
            check(bench)

    with tempfile.TemporaryFile("w+") as log:
        own = os.dup(2)
        os.dup2(log.fileno(), 2)
        outcome = workers.attempt(unchecked, DEVICE)
        os.dup2(own, 2)
        os.close(own)
        log.seek(0)
        errors = log.read()
    return workers.Outcome(workers.FAILED, errors[:500]) if "ERROR" in errors else outcome


def main(words):
    amd, family = adapters.require(0), os.environ["RADV_FORCE_FAMILY"]
    assert family.upper() in amd.name and amd.target.subgroup_size == SUBGROUPS[family], (amd.name, amd.target)
    assert bool(amd.max_subgroups) == (SUBGROUPS[family] == 32) and bool(amd.target.matrices) == (family == "navi31")
    assert ("fusing" in amd.target.features) == (family in FUSING) and "special_values" in amd.target.features
    print(f"{amd.name}, {amd.driver}: {amd.target.name}")
    checks.check("generated: seed {}", [(n,) for n in range(int(os.environ.get("RUTILE_TEST_SEEDS", "4")))])(generated)
    made, failures = compile_for(amd), 0
    for name in (name for name in checks.CHECKS if not words or any(word in name for word in words)):
        print(name, end=": ", flush=True)  # A fault of the driver's compiler may end the process.
        before, outcome = made.call_count, attempt(checks.CHECKS[name])
        print(f"{made.call_count - before} pipelines" if outcome.verdict == workers.PASSED else outcome.detail)
        lacks_halves = outcome.verdict == workers.REFUSED and "float16" not in amd.target.features
        failures += outcome.verdict != workers.PASSED and not lacks_halves
    print(f"{made.call_count} pipelines, {failures} failures")
    return bool(failures) or not made.call_count


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
