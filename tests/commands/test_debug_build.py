"""A debug build computes the same, and a debugger can follow it."""

import re

import numpy as np
import pytest

import rutile
from rutile.compiler.targets.nvidia import assembler
from rutile.ops import operation
from tests.commands import KERNELS
from tests.support import dev, floats, line_of, panics

SOURCE = KERNELS / "debugged.rs"


@pytest.fixture(scope="module")
def debugged():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RUTILE_DEBUG", "1")
        return rutile.load(SOURCE)


def test_results_and_panics(debugged):
    points, out = np.array([(3, 4), (6, 8)], debugged.dtype("Point")), dev([0, 0], np.float32)
    debugged.lengths(2.0, dev(points), out)
    assert out.numpy().tolist() == [60, 120]
    points[1] = (np.nan, 0)
    with panics("the total is NaN") as caught:
        debugged.lengths(2.0, dev(points), out)
    assert (caught.value.file, caught.value.line) == ("debugged.rs", line_of(SOURCE, "assert!"))

    data = dev(np.arange(128), np.uint32)
    debugged.reverse(data)
    assert (data.numpy() == np.arange(128).reshape(2, 64)[:, ::-1].ravel()).all()
    with pytest.raises(rutile.LaunchError, match="declares the block"):
        debugged.reverse[4, 32](data)

    x, out = floats(300), rutile.zeros(300, "float32")
    debugged.waves(out, dev(x), 2)
    np.testing.assert_allclose(out.numpy(), np.sin(np.sin(x)) + 0.5, atol=1e-6)


def test_the_ready_made_kernels_stay_fast(monkeypatch):
    monkeypatch.setenv("RUTILE_DEBUG", "1")
    assert not rutile.load(operation.SOURCE).matmul._state.provider.bundle.options.debug


@pytest.mark.needs_rust
def test_a_race_is_still_refused(monkeypatch):
    monkeypatch.setenv("RUTILE_DEBUG", "1")
    with pytest.raises(rutile.RaceError):
        rutile.compile("#[kernel] fn k(out: &mut [u32]) { let t = thread::threadIdx_x(); out[t as usize / 2] = t; }")


@pytest.mark.needs_rust
def test_only_a_debug_build_is_marked_and_both_have_the_users_lines(debugged, monkeypatch):
    monkeypatch.setenv("RUTILE_WITHOUT", "unroll_loops")  # The square root must be hoisted out of a loop.
    usual = rutile.load(SOURCE)
    for name in ("lengths", "waves"):
        assert ", debug" in debugged[name].ptx() and ", debug" not in usual[name].ptx()
        assert b".debug_info" in assembler.assemble(debugged[name].ptx(), "sm_90").cubin
        assert re.findall(r'\.file\s+\d+ "(.*)"', usual[name].ptx()) == [str(SOURCE)]
    hoisted = re.findall(r"\.loc\s+1 (\d+)", usual.lengths.ptx().partition("sqrt.rn")[0])[-1]
    assert int(hoisted) == line_of(SOURCE, "total +=")
    assert f".loc\t1 {line_of(SOURCE, 'sin(tile)')} " in usual.waves.ptx()
