"""The checker on Tile kernels, and what it offers to models of instructions."""

import subprocess

import numpy as np
import pytest

import rutile
from rutile.bundle.model import Code
from rutile.bundle.rules import Shape
from rutile.compiler.rustc import toolchain
from rutile.loading.cached import scheduler
from rutile.runtime import cpu
from rutile.runtime.arguments import binding
from rutile.runtime.device.loaded import Statics
from tests.safety.checker import KERNELS
from tests.support import python

pytestmark = pytest.mark.needs_rust

TILES = """#[cutile::module]
mod kernels {
    use cutile::core::*;

    #[cutile::entry]
    fn product(c: &mut Tensor<f32, { [32, 32] }>, a: &Tensor<f16, { [-1, -1] }>, b: &Tensor<f16, { [-1, -1] }>) {
        let (row, column, _) = get_tile_block_id();
        let (a, b) = (a.partition(const_shape![32, 32]), b.partition(const_shape![32, 32]));
        let mut total = constant(0.0f32, const_shape![32, 32]);
        for k in 0..num_tiles(&a, 1) {
            total = mmaf(a.load([row, k]), b.load([k, column]), total);
        }
        c.store(total);
    }
}
"""

POINTERS = """#[cutile::module]
mod kernels {
    use cutile::core::*;

    /// Reverses 256 elements in place. Blocks are `step` apart.
    #[cutile::entry]
    unsafe fn reverse(data: *mut i32, step: i32) {
        let shape = const_shape![256];
        let base: PointerTile<*mut i32, { [] }> = pointer_to_tile(data);
        let start = base.reshape(const_shape![1]).broadcast(shape).offset(get_tile_block_id().0 * step);
        let (order, scope, places) = (ordering::Weak, None::<scope::TileBlock>, iota::<i32, _>(shape));
        let (values, token): (Tile<i32, { [256] }>, Token) =
            load_ptr_tko(start.offset_tile(places), order, scope, None, None, None, Latency::<0>);
        let targets = start.offset_tile(constant(255, shape) - places);
        store_ptr_tko(targets, values, order, scope, None, Some(token), Latency::<0>);
    }
}
"""

# Compiles in its own process, to damage the lowering just before the checker's calls are added. Nothing is cached.
DAMAGED = """
    import numpy as np, rutile
    from rutile.bundle import cache
    from rutile.compiler.driver import client, worker
    from rutile.compiler import intrinsics
    from rutile.compiler.llvm.values import constant
    from rutile.compiler.targets.cpu import checker
    from rutile.loading import cached

    def damage(module, kernel, instrument=checker.instrument):
        for call in intrinsics.calls(module, *{names!r}):
            {change}
        instrument(module, kernel)

    cached.scheduler()
    client.run, checker.instrument, cache.write = worker.serve, damage, lambda *_: None
    a, c = np.ones((40, 264), "f2"), np.zeros((40, 40), "f4")
    try:
        rutile.compile({source!r}, check=True).product(c, a, np.ones((264, 40), "f2"))
        print("clean", np.unique(c))
    except rutile.CheckError as error:
        print(error.kind, error)
"""


@pytest.mark.parametrize(
    ("names", "change", "expected"),
    [
        ([], "pass", ["clean [264.]"]),
        (["sync_threads"], "call.erase()", ["race", "shared memory", "source.rs:11:"]),
        (["wait_copies"], "call.erase()", ["race", "starts an asynchronous write", "source.rs:11:"]),
        (["wait_copies"], "call.set_operand(0, constant(32, call.arguments[0].constant + 1))", ["race", "waits"]),
        (["copy_async_if_16"], "call.set_operand(2, constant(1, 1))", ["bounds", "source.rs:11:"]),
        ([f"store_global_{n}" for n in (4, 8, 16)], "call.set_operand(1, constant(1, 1))", ["source.rs:13:", "`c`"]),
    ],
    ids=["nothing", "barriers", "waits", "a late wait", "the mask of a copy", "the mask of a store"],
)
def test_damage_to_a_gpu_lowering_is_found(names, change, expected):
    done = python(DAMAGED.format(names=names, change=change, source=TILES), RUTILE_EMULATE="sm_80", RUTILE_PREBUILD="")
    assert all(part in done.stdout for part in expected), done.stdout + done.stderr


@pytest.mark.usefixtures("tile_device")
def test_raw_accesses_of_a_tile_kernel():
    reverse, data = rutile.compile(POINTERS, check=True).reverse, np.arange(512, dtype="i4")
    reverse[2](data, 256)
    assert data.tolist() == [*range(255, -1, -1), *range(511, 255, -1)]
    for step, message in ((255, "a race on element 255 of `data`"), (257, "out of bounds at element 512 of `data`")):
        with pytest.raises(rutile.CheckError, match=message + r".*\n  source.rs:1[35]:"):
            reverse[2](data, step)


@pytest.fixture(scope="module")
def run_models(tmp_path_factory):
    library = tmp_path_factory.mktemp("models") / "models.so"
    flags = ["--edition=2024", "--crate-type=cdylib", "-Cpanic=abort", "--cap-lints=allow"]
    subprocess.run([toolchain.require().rustc, *flags, KERNELS / "models.rs", "-o", library], check=True)
    kernel = rutile.compile("#[kernel] fn models(_fault: u32) {}").models._kernel
    code = Code(shared_bytes=144, stack_bytes=1 << 16, fibers=True)
    loaded = cpu.device().load(kernel, code, library.read_bytes(), Statics(), scheduler)

    def run(fault, check):
        try:
            cpu.device().launch(loaded, Shape((3, 1, 1), (64, 1, 1), 0), binding.bind(kernel, [fault]), check)
        except rutile.CheckError as error:
            return error.kind, str(error)
        return "clean", ""

    return run


def test_models_order_a_producer_and_its_consumers(run_models):
    kinds = ["clean", "race", "bounds", "race", "instruction", "alignment", "deadlock", "race", "race"]
    assert [run_models(fault, True)[0] for fault in range(9)] == kinds


def test_models_fail_and_deadlock_without_the_checker_too(run_models):
    kinds = ["clean"] * 4 + ["instruction", "alignment", "deadlock", "clean", "clean"]
    assert [run_models(fault, False)[0] for fault in range(9)] == kinds
    assert run_models(4, False)[1].endswith("thread (0, 0, 0): the descriptor has the stride 24")
