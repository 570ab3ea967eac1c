"""A Rust host on a Vulkan device. `host/` has its own tests."""

import pytest

import rutile
from rutile.runtime.arguments import devices
from tests.hosts.test_cargo import cargo_rutile, run, succeeds, target
from tests.support import TESTS

pytestmark = [pytest.mark.needs_vulkan, pytest.mark.needs_rust, pytest.mark.needs_registry]

PACKAGE = TESTS / "vulkan/host"


def test_a_rust_host_runs_both_tracks_and_sees_the_device_as_python_does():
    build = {"cwd": PACKAGE, "RUTILE_ARCH": "cpu", "RUTILE_DEVICE": "vulkan"}  # The feature adds the portable target.
    said = succeeds(cargo_rutile("test", **build))
    assert "7 passed" in said and "warning" not in said
    succeeds(cargo_rutile("build", **build))
    program, own = str(target() / "debug/vulkan-host"), devices.get(rutile.zeros(1, device="vulkan")._device)
    assert run(program, PATH="")[:2] == (0, f"{own.adapter.target.name}\nhello from 0\n")
    status, _, errors = run(program, "never-wait")
    assert status == 1 and "without seeing this error" in errors and "the len is 4" in errors
    status, _, errors = run(program, VK_DRIVER_FILES="/nowhere.json")
    assert status == 1 and "no Vulkan driver starts" in errors


@pytest.mark.slow
def test_the_primitives_run_though_a_sorts_tile_would_not_fit():
    flags = ("-p", "primitives", "--lib", "--features", "rutile-core/vulkan")
    assert "4 passed" in succeeds(cargo_rutile("test", *flags, RUTILE_ARCH="cpu", RUTILE_DEVICE="vulkan"))
