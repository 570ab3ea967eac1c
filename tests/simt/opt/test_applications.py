"""The benchmark's application kernels are proven safe, and their optimised code computes what their plain code does."""

import numpy as np
import pytest

import rutile
from rutile_benchmarks.kernels.applications import FOLDER, SETS
from rutile_benchmarks.measure import check


def result(work, kernel, device):
    values = work.on(device, kernel)
    work.launch(kernel, values)()
    return work.result(values)


@pytest.mark.slow
@pytest.mark.needs_rust
@pytest.mark.parametrize("which", SETS)
def test_a_gpus_code_agrees_with_the_cpus(which, monkeypatch):
    works = {make.__name__: make(1024) for make in SETS[which]}
    kernels = rutile.load(FOLDER / f"{which}.rs", device="cpu")
    expected = {name: result(work, kernels[name], "cpu") for name, work in works.items()}
    device = rutile.zeros(1).device
    monkeypatch.setenv("RUTILE_EMULATE", "sm_90")
    kernels = rutile.load(FOLDER / f"{which}.rs")
    for name, work in works.items():
        check(name, result(work, kernels[name], device), expected[name].astype(np.float64), work.tolerance)
        assert {variant for _, variant in kernels[name]._loaded} >= {"aligned"}, name
