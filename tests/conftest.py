"""One suite for either device: arrays go where `rutile.to_device` puts them, which is the GPU if there is one."""

import os

import pytest

import rutile
from rutile.bundle import cache
from rutile.compiler.rustc import toolchain
from support import KERNELS, on_gpu

os.environ["RUTILE_VERIFY_IR"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("needs_rust") and toolchain.locate() is None:
        pytest.skip("there is no Rust")
    if item.get_closest_marker("needs_gpu") and not on_gpu():
        pytest.skip("there is no GPU")


@pytest.fixture(autouse=True)
def no_panic_left_behind():
    yield
    rutile.synchronize()


@pytest.fixture(scope="session")
def basic():
    return rutile.load(KERNELS / "basic.rs")


@pytest.fixture
def empty_cache(tmp_path_factory, monkeypatch):
    """Keeps only what is built once for a toolchain."""
    folder = tmp_path_factory.mktemp("cache")
    (folder / "support").symlink_to(cache.writable("support"))
    monkeypatch.setenv("RUTILE_CACHE", str(folder))
    monkeypatch.delenv("RUTILE_PREBUILD", raising=False)
    return folder


@pytest.fixture(
    params=[None, *(pytest.param(arch, marks=pytest.mark.needs_rust) for arch in ("sm_75", "sm_80", "sm_90"))]
)
def tile_device(request, monkeypatch):
    """The device at hand, and then the CPU device running what is lowered for a GPU."""
    if request.param:
        monkeypatch.setenv("RUTILE_EMULATE", request.param)
        monkeypatch.setenv("RUTILE_DEVICE", "cpu")
    return request.param
