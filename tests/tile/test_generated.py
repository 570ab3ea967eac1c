"""Random Tile kernels on random shapes and strides, against NumPy. `trial.py` runs many more of them."""

import os

import pytest

from tests.support import on_gpu, on_vulkan
from tests.tile.trial import trial


@pytest.mark.parametrize(
    "lowering",
    ["cpu", "gpu", *(pytest.param(arch, marks=pytest.mark.needs_rust) for arch in ("sm_75", "sm_80", "sm_90"))],
)
@pytest.mark.parametrize("seed", range(int(os.environ.get("RUTILE_TEST_SEEDS", "3"))))
def test_generated_tile_kernels_match_numpy(seed, lowering):
    if lowering == "gpu" and not (on_gpu() or on_vulkan()):
        pytest.skip("there is no GPU")
    _, differences = trial(seed, [lowering], count=3)
    assert not differences, "\n".join(differences)
