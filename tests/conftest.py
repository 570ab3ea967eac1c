"""One suite for every device: arrays go where `rutile.to_device` puts them, which is the GPU if there is one.

With `RUTILE_DEVICE=vulkan` it is a Vulkan device.
"""

import os

import pytest

import rutile
from rutile.bundle import cache
from rutile.compiler.rustc import toolchain
from rutile.loading.cached import Cached
from rutile.runtime.arguments import devices
from tests.support import BASIC, on_gpu, on_vulkan, reaches_registry, sass
from tests.vulkan import limits

os.environ["RUTILE_VERIFY_IR"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("needs_rust") and toolchain.locate() is None:
        pytest.skip("there is no Rust")
    if item.get_closest_marker("needs_registry") and not os.environ.get("CI") and not reaches_registry():
        pytest.skip("the crate registry is out of reach")
    if item.get_closest_marker("needs_gpu") and not on_gpu():
        pytest.skip("there is no GPU")
    if item.get_closest_marker("needs_vulkan") and not on_vulkan():
        pytest.skip("RUTILE_DEVICE is not vulkan")
    if limits.needs_subnormals(item.nodeid):
        pytest.skip("this Vulkan device flushes subnormal numbers")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Skips a test of any device whose kernel a Vulkan device refuses by design."""
    try:
        return (yield)
    except rutile.Error as error:
        if (reason := limits.excuse(item.nodeid, error)) and on_vulkan():
            pytest.skip(reason)
        raise


@pytest.fixture(autouse=True)
def no_panic_left_behind():
    """Waits for the GPU after each test, so that a late panic fails the test that caused it."""
    yield
    rutile.synchronize()


@pytest.fixture(scope="session")
def basic():
    return rutile.load(BASIC)


@pytest.fixture
def host_arrays(monkeypatch):
    """Lets a test launch on arrays in the host's memory, without the warning that a GPU stands idle."""
    monkeypatch.setattr(devices, "warn_of_idle_gpu", lambda: None)


@pytest.fixture
def empty_cache(tmp_path_factory, monkeypatch):
    """Gives the test a cache that holds only what is built once for a toolchain."""
    folder = tmp_path_factory.mktemp("cache")
    (folder / "support").symlink_to(cache.writable("support"))
    monkeypatch.setenv("RUTILE_CACHE", str(folder))
    monkeypatch.delenv("RUTILE_PREBUILD", raising=False)
    return folder


@pytest.fixture(
    params=[
        None,
        *(pytest.param(arch, marks=[pytest.mark.needs_rust, pytest.mark.slow]) for arch in ("sm_75", "sm_80")),
        pytest.param("sm_90", marks=pytest.mark.needs_rust),
    ]
)
def tile_device(request, monkeypatch):
    """Runs a test on the device at hand, and then on the CPU device with each GPU's lowering."""
    if request.param:
        monkeypatch.setenv("RUTILE_EMULATE", request.param)
        monkeypatch.setenv("RUTILE_DEVICE", "cpu")
    if request.param == "sm_90":
        request.getfixturevalue("machine_code_searched")
    return request.param


@pytest.fixture(params=[False, pytest.param(True, marks=pytest.mark.needs_rust)], ids=["at hand", "modelled"])
def hopper_device(request, monkeypatch):
    """The device at hand, and then the CPU device's models of sm_90 under the checker."""
    if request.param:
        request.getfixturevalue("machine_code_searched")
        for name, value in {"RUTILE_EMULATE": "sm_90", "RUTILE_DEVICE": "cpu", "RUTILE_CHECK": "1"}.items():
            monkeypatch.setenv(name, value)


@pytest.fixture
def machine_code_searched(monkeypatch):
    """Assembles each kernel that runs on the models of TMA and `wgmma`, and checks the waits in its machine code."""
    find = Cached.code

    def also_assemble(provider, kernel, targets, variant):
        code, blob = find(provider, kernel, targets, variant)
        if code.descriptors and targets[0].endswith("+sm_90"):
            assert sass.early_uses_in(find(provider, kernel, ["sm_90"], variant)[1].decode()) == []
        return code, blob

    monkeypatch.setattr(Cached, "code", also_assemble)
