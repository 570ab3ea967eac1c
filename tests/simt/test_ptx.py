"""The quality of the PTX, and that it assembles for every architecture."""

import re

import pytest

import rutile
from rutile.bundle import targets
from rutile.compiler import intrinsics
from rutile.compiler.targets.nvidia import assembler
from tests.simt import KERNELS
from tests.support import ROOT

pytestmark = pytest.mark.needs_rust

SOURCE = """
#[kernel] fn group_of_four(x: &[[f32; 4]], y: &mut [f32]) { let i = thread::index_1d(); y[i] = x[i].iter().sum(); }
#[derive(Clone, Copy)] #[repr(align(16))] struct Wide([u64; 4]);
#[kernel] fn whole_values(x: &[Wide], y: &mut [[Wide; 2]]) {
    let i = thread::index_1d();
    y[i][0] = x[i];
    y[i][1] = Wide([0; 4]);
}
#[kernel] fn small_array(k: usize, x: &[f32], y: &mut [f32]) {
    let i = thread::index_1d();
    let few = [x[i], x[i] * 2.0, x[i] * x[i], 1.0];
    y[i] = few.iter().take(k).sum();
}
#[kernel] fn dot(a: &[f32], b: &[f32], y: &mut [f32]) {
    let mut total = 0.0;
    let b = &b[..a.len()];
    for k in 0..a.len() { total += a[k] * b[k]; }
    y[thread::index_1d()] = total;
}
#[kernel] fn guarded_shuffle(n: u32, y: &mut [u32]) {
    let i = thread::index_1d();
    let mut v = 0;
    if i < n as usize { v = y[i]; }
    let w = warp::shuffle_xor(v, 1);
    if i < n as usize { y[i] = w; }
}
"""


@pytest.fixture(scope="module")
def kernels():
    return rutile.compile(SOURCE)


def test_source_lines_do_not_put_the_ptx_in_debug_mode(basic):
    for ptx in (basic.axpy.ptx("sm_80"), rutile.load(KERNELS / "language.rs", fuse=False).strings.ptx("sm_80")):
        assert re.search(r"^\.version 7\.8\n\.target sm_80\n", ptx, re.MULTILINE)
        assert "\t.loc\t" in ptx
        assert "trap;" not in ptx


def test_aligned_values_are_copied_and_cleared_16_bytes_at_a_time(kernels):
    found = re.findall(r"(?:ld|st)\.global[.nc]*\.(?:v4\.b32|v2\.b64)", kernels.whole_values.ptx())
    assert sorted(access.partition(".v")[0] for access in found) == ["ld.global.nc"] * 2 + ["st.global"] * 4


def test_an_aligned_group_is_one_read_only_load(kernels):
    assert re.findall(r"ld\.global\S*", kernels.group_of_four.ptx()) in (
        ["ld.global.nc.v4.b32"],
        ["ld.global.nc.v2.b64"],
    )


def test_a_small_array_stays_in_registers(kernels):
    assert ".local" not in kernels.small_array.ptx()


def test_a_loop_over_slices_of_one_length_has_no_checks(kernels):
    loops = re.findall(r"^(\$L__BB\w+):[^\n]*\n(?:(?!^\$L__BB).*\n)*?.*bra \s*\1;", kernels.dot.ptx(), re.MULTILINE)
    wait, *bodies = (kernels.dot.ptx().partition(f"\n{label}:")[2].partition(f"{label};")[0] for label in loops)
    assert bodies and "griddepcontrol.wait" in wait
    for body in bodies:
        assert (body.count("setp"), "fma" in body) == (1, True)


def test_a_shuffle_is_not_copied_into_branches(kernels):
    assert kernels.guarded_shuffle.ptx().count("shfl.sync") == 1


@pytest.mark.parametrize("arch", [f"sm_{number}" for number in targets.GPUS])
def test_every_architecture_assembles(arch):
    chosen = {
        "numbers.rs": ["narrow_f16", "narrow_bf16"],
        "cooperation.rs": ["shuffles", "every_atomic"],
        "panics.rs": ["recurse"],
    }
    for file, names in chosen.items():
        for name in names:
            assert assembler.assemble(rutile.load(KERNELS / file)[name].ptx(arch), arch).registers > 0


def test_the_crate_declares_only_intrinsics_of_the_table():
    declared = re.findall(
        r"^    (?:un)?safe fn (\w+)", (ROOT / "src/rutile/crates/device/src/intrinsics.rs").read_text(), re.MULTILINE
    )
    assert len(declared) > 30
    assert set(declared) <= intrinsics.TABLE.keys()
