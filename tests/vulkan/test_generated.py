"""Generated kernels with warps and barriers, against the CPU device. RUTILE_TEST_SEEDS asks for more seeds."""

import dataclasses
import os

import numpy as np
import pytest

import rutile
from rutile.runtime import vulkan
from tests.support import panics
from tests.vulkan.generator import PREAMBLE, Generator

pytestmark = pytest.mark.needs_vulkan


def run(kernel, device, threads, table):
    arrays = [rutile.to_device(each, device) for each in (table, *np.zeros((2, 12 * threads), "u4"))]
    kernel[3, threads](*arrays)
    return np.stack([each.numpy() for each in arrays[1:]])


@pytest.mark.parametrize("seed", range(int(os.environ.get("RUTILE_TEST_SEEDS", "4"))))
def test_results_are_the_cpu_devices_and_a_panic_ends_the_launch(seed, monkeypatch):
    """Every other seed has neither native warps nor views of shared memory, as the portable target has not."""
    if seed % 2:
        own = vulkan.device(0).adapter.target
        poorer = dataclasses.replace(own, subgroup_size=0, features=own.features - {"explicit_shared_layout"})
        monkeypatch.setenv("RUTILE_VULKAN_TARGET", poorer.name)
    source, threads = PREAMBLE + Generator(seed).kernel("k"), [64, 40, 96, 7][seed // 2 % 4]
    ours, reference = (rutile.compile(source, device=device).k for device in ("vulkan", "cpu"))
    table = np.random.default_rng(seed).integers(2**32, size=1000, dtype="u4")
    np.testing.assert_array_equal(run(ours, "vulkan", threads, table), run(reference, "cpu", threads, table))
    try:
        run(reference, "cpu", threads, table[:900])
    except rutile.KernelPanic:
        with panics("the len is 900"):
            run(ours, "vulkan", threads, table[:900])
