"""The lowering for sm_90, on the GPU if there is one, and on the CPU device's models under the checker."""

import os
import random
import re

import ml_dtypes
import numpy as np
import pytest

import rutile
from rutile.bundle import choice, targets
from rutile.bundle.schedule import CHOICES
from rutile.compiler.targets.nvidia import assembler
from rutile.ops import operation
from tests.support import Strided, command, dev, line_of, panics, python, skipping_what_only_hopper_fits
from tests.support.sass import early_uses
from tests.tile import KERNELS

pytestmark = pytest.mark.filterwarnings("ignore:.*runs without TMA")
SOURCE = KERNELS / "hopper.rs"
TYPES = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f8e4m3fn": ml_dtypes.float8_e4m3fn,
    "tf32": np.float32,
    "i8": np.int8,
    "f8e5m2": ml_dtypes.float8_e5m2,
    "u8": np.uint8,
}
PLAIN = {"E": "f16", "T": "f32", "O": "f32", "BM": 64, "BN": 64, "BK": 64}


@pytest.fixture
def kernels(hopper_device):
    return rutile.load(SOURCE)


def whole(*shape, dtype=np.float16, low=-2):
    return np.random.default_rng(shape).integers(low, 3, shape).astype(dtype)


def result(kernel, shape, *arguments, start=np.nan):
    c = dev(np.full(shape, start, "f4"))
    kernel(c, *(dev(x) if isinstance(x, np.ndarray) else x for x in arguments))
    return c.numpy()


@pytest.mark.parametrize("seed", range(int(os.environ.get("RUTILE_TEST_SEEDS", "9"))))
def test_random_products(kernels, seed):
    """Of any type, tiling and schedule, with either operand or the result transposed."""
    choose = random.Random(seed).choice
    name = list(TYPES)[seed % len(TYPES)] if seed < 14 else choose([*TYPES, "f16", "bf16", "bf16"])
    dtype, total = TYPES[name], "i32" if name in ("i8", "u8") else "f32"
    height, width = choose([(64, 8), (64, 32), (128, 16), (128, 64), (256, 32), (64, 256), (128, 128), (16, 64)])
    depth = choose([32, 64, 128, 256]) // np.dtype(dtype).itemsize
    m, n, k = (size * choose([1, 2, 3, 4]) - 16 * (size > 16) for size in (height, max(width, 16), max(depth, 16)))
    schedule = {
        each: choose([None, *CHOICES[each][:4]]) for each in ("stages", "band", "resident", "persistent", "cluster")
    }
    output = choose(["f16", "f32"] if total == "f32" else ["i32"])

    def laid_out(array):
        turned = choose([False, True]) and array.dtype.kind in "fiu" and array.dtype.str[1:] != "f1"
        return Strided(array.T.copy().T) if turned else dev(array)

    a, b = (whole(*shape, dtype=dtype, low=-2 * (name != "u8")) for shape in ((m, k), (k, n)))
    arrays = [laid_out(x) for x in (np.full((m, n), 77, output.replace("32", "4").replace("16", "2")), a, b)]
    kernel = kernels.product.specialize(
        E=name, T=total, O=output, BM=height, BN=width, BK=depth, warps=choose([None, 4, 8]), **schedule
    )
    with skipping_what_only_hopper_fits():
        kernel(*(getattr(x, "array", x) for x in arrays))
    found = arrays[0].host() if isinstance(arrays[0], Strided) else arrays[0].numpy()
    np.testing.assert_array_equal(found, a.astype("f8") @ b.astype("f8"))


@pytest.mark.parametrize(("bits", "limit"), [(0b1011011, 9), (0, 9), (0b1111111, 3), (1, 0)])
def test_loads_under_conditions(kernels, bits, limit):
    a, b = whole(256, 448), whole(448, 72)
    used = np.repeat([bits >> k & 1 and k < limit for k in range(7)], 64)
    np.testing.assert_array_equal(result(kernels.some_steps, (256, 72), a, b, bits, limit), a * used @ b.astype("f4"))


def test_a_table_of_pages(kernels):
    a, b, table = whole(100, 256), whole(192, 128), np.array([2, -1, 0, 1 << 26], "i4")
    expected = a[:, :64] @ b[128:].astype("f4") + a[:, 128:192] @ b[:64].astype("f4") + 5
    np.testing.assert_array_equal(result(kernels.paged, (100, 128), a, b, table, start=5), expected)


def test_an_operand_that_stays_for_many_stores(kernels):
    a, b = whole(330, 64), whole(64, 200)
    np.testing.assert_array_equal(result(kernels.stationary, (330, 200), a, b), a @ b.astype("f4"))


@pytest.mark.parametrize("shift", [1, 2])
def test_tiles_of_one_slab_are_stored_in_order(kernels, shift):
    a, b = whole(100, 64), whole(64, 64)
    product, slab = a.astype("f4") @ b.astype("f4"), np.full((100, 96), np.nan, "f4")
    slab[:, :64] = product
    slab[:, 32 * shift :][:, :32] = product[:, :32] + 1
    found = result(kernels.side_by_side.specialize(SHIFT=shift), (100, 176), a, b)
    np.testing.assert_array_equal(found, np.tile(slab, 2)[:, :176])


@pytest.mark.needs_rust
@pytest.mark.parametrize("shift", [1, 2])
def test_tma_stores_the_tiles_of_a_slab_only_if_they_are_apart(shift):
    ptx = rutile.load(SOURCE).side_by_side.specialize(SHIFT=shift).ptx()
    assert (".global.shared::cta.bulk_group" in ptx, "st.global.v" in ptx) == (shift == 2, shift == 1)


def test_computed_operands(kernels):
    a, b = whole(128, 128), whole(192, 128)
    expected = (a[:, :64] + a[:, 64:]) @ (2 * b[:64] + 2 * b[64:128] + b[128:]).astype("f4")
    np.testing.assert_array_equal(result(kernels.computed, (128, 128), a, b), expected)


def check_chained(kernel, blocks, steps):
    """Runs the kernel `chained`, whose block `n` takes `n` steps, and then makes it go past the last."""
    x, w = whole(128 * blocks, 64), whole(128, 64 * steps)
    expected = np.ones(x.shape)
    for k in range(blocks):
        first, second = np.split(w[:, 64 * k : 64 * k + 64].astype("f8"), 2)
        rows = slice(128 * k + 128, None)
        expected[rows] = expected[rows] / 2 + np.maximum(x[rows] @ first, 0) @ second.T
    np.testing.assert_array_equal(result(kernel, x.shape, x, w, 0), expected)
    with panics(f"axis 1 has {steps} tiles but the index is {steps}"):
        result(kernel, x.shape, x, w, 4)


@pytest.mark.parametrize("schedule", [{}, {"overlap": 0}, {"turns": 0, "persistent": 0}], ids=str)
def test_a_product_that_feeds_another(kernels, schedule):
    check_chained(kernels.chained.specialize(warps=8, stages=2, **schedule), blocks=5, steps=6)


def test_control_that_depends_on_tiles(kernels):
    a, b = np.ones((64, 512), "f2"), np.ones((512, 64), "f2")
    np.testing.assert_array_equal(result(kernels.until_large, (64, 64), a, b), 128)


def test_a_long_fp8_product_keeps_its_precision(kernels):
    a = whole(64, 16384, dtype=TYPES["f8e4m3fn"], low=1)
    a[:, :128] = 64
    kernel = kernels.product.specialize(**PLAIN | {"E": "f8e4m3fn", "BK": 128})
    np.testing.assert_array_equal(result(kernel, (64, 64), a, a.T.copy()), a.astype("f8") @ a.astype("f8").T)


def test_one_block_of_a_pair_panics(kernels):
    kernel, b = kernels.product.specialize(**PLAIN), whole(640, 64)
    with panics("axis 0 has 3 tiles but the index is 3"):
        result(kernel, (256, 64), whole(192, 640), b)
    np.testing.assert_array_equal(result(kernel, (256, 64), a := whole(256, 640), b), a @ b.astype("f4"))


@pytest.mark.parametrize("tma", [0, 1])
def test_loops_that_start_at_a_branch(kernels, tma):
    a, b = whole(128, 320), whole(320, 128)
    both = sum(np.hsplit(b.astype("f4"), 2))
    expected = np.vstack([a[:64] @ both, a[64:, :64] @ both[:64]])
    np.testing.assert_array_equal(result(kernels.bare_loops.specialize(tma=tma), (128, 64), a, b), expected)


def test_tiles_on_the_way_to_a_panic(kernels):
    x, w = whole(64, 64), whole(128, 192)
    steps = [x @ first @ second for first, second in map(np.vsplit, np.hsplit(w.astype("f8"), 3), [2] * 3)]
    np.testing.assert_array_equal(result(kernels.gives_up, (64, 64), x, w, 3), sum(steps))
    with panics("too far"):
        result(kernels.gives_up, (64, 64), x, w, 2)


def test_a_block_does_not_print_for_its_neighbour(kernels, capfd):
    with panics("second row"):
        result(kernels.last_words, (128, 64), whole(128, 128), whole(128, 64))
    assert capfd.readouterr().out == "goodbye\n"


def test_strides_that_strain_a_descriptor(kernels):
    kernel, a, b = kernels.product.specialize(**PLAIN), whole(128, 64), whole(64, 64)
    for view in (a[::-1], np.broadcast_to(a[:1], a.shape)):
        np.testing.assert_array_equal(result(kernel, (128, 64), Strided(view).array, b), view @ b.astype("f4"))
    np.testing.assert_array_equal(result(kernel, (128, 64), a[:, :0], b[:0]), 0)


def test_each_launch_describes_its_own_arrays(kernels):
    kernel, b = kernels.product.specialize(**PLAIN), dev(np.eye(64, dtype="f2"))
    pairs = [(rutile.zeros((64, 64)), dev(np.full((64, 64), n, "f2"))) for n in range(3)]
    for c, a in pairs * 2:
        kernel(c, a, b)
    assert [np.unique(c.numpy()).tolist() for c, _ in pairs] == [[0], [1], [2]]


@pytest.mark.needs_rust
def test_hoppers_instructions_are_used_where_they_can_be():
    kernels = rutile.load(SOURCE)
    for name in ("some_steps", "paged", "stationary", "computed", "chained", "until_large"):
        assert all(word in kernels[name].ptx() for word in ("wgmma.mma_async", "cp.async.bulk.tensor")), name
    ptx = kernels.product.specialize(**PLAIN).ptx()
    assert all(word in ptx for word in ("setmaxnreg", "multicast::cluster", ".global.shared::cta.bulk_group"))
    assert assembler.assemble(ptx, "sm_90").spilled_bytes == 0
    assert "fence.acq_rel.cluster" in ptx
    assert "multicast" not in kernels.last_words.ptx()
    assert "wgmma" not in kernels.product.specialize(**PLAIN, tma=0).ptx()


@pytest.mark.needs_rust
def test_a_kernel_that_leaves_the_fast_path_says_why_once():
    kernel, reason = rutile.load(SOURCE).gives_up, "tiles are used on the way to a panic, at hopper.rs:"
    with pytest.warns(UserWarning, match=f"runs without TMA and wgmma on sm_90.*{reason}") as caught:
        assert "wgmma" not in kernel.ptx() + kernel.ptx()
    assert len(caught) == 1
    assert (
        f"Without TMA and wgmma, because {reason}" in command("inspect", SOURCE, "gives_up", "--stage", "tile").stdout
    )


@pytest.mark.needs_rust
def test_a_load_in_a_helper_is_blamed_with_its_call_site():
    reason = f"tensor is chosen as the kernel runs.*called from hopper.rs:{line_of(SOURCE, '// The call site.')}:"
    with pytest.warns(UserWarning, match=reason):
        rutile.load(SOURCE).either.ptx()


@pytest.mark.needs_rust
def test_a_kernel_whose_tiles_overflow_its_registers_says_where():
    kernel = rutile.load(SOURCE).product.specialize(**PLAIN | {"BM": 256, "BN": 256, "BK": 16}, warps=4)
    with pytest.warns(UserWarning, match=r"spills registers on sm_90.*hopper.rs:\d+.*take 512 in each thread"):
        kernel.ptx()
    shown = command("inspect", SOURCE, "product<f16, f32, f32, 256, 256, 16>+warps=4").stdout
    assert "warning: it spills registers on sm_90" in shown


@pytest.mark.needs_rust
def test_the_search_of_machine_code_sees_a_missing_wait():
    ptx = rutile.load(SOURCE).product.specialize(**PLAIN).ptx()
    listing = assembler.disassemble(assembler.assemble(ptx, "sm_90").cubin)
    assert early_uses(listing.replace("gsb0, 0x0", "gsb0, 0x1"))


@pytest.mark.needs_rust
def test_a_later_gpu_is_not_given_hoppers_code():
    kernel = rutile.load(SOURCE).stationary
    bundle = kernel._state.provider.export([], (("sm_90", "aligned"), ("sm_90", "general")))
    first = [choice.choose(bundle, kernel._kernel, targets.gpu_targets(n), "aligned") for n in (90, 100)]
    assert [name.rpartition("/")[0] for name in first] == ["sm_90/aligned", "sm_90/general"]


# Compiles in its own process, to damage the lowering just before the checker's calls are added. Nothing is cached.
DAMAGED = """
    import numpy as np, rutile
    from rutile.bundle import cache
    from rutile.compiler.driver import client, worker
    from rutile.compiler import intrinsics
    from rutile.compiler.llvm.builder import Builder
    from rutile.compiler.llvm.values import Op, constant
    from rutile.compiler.targets.cpu import checker
    from rutile.loading import cached

    def changed(call, index, op, number):
        old = call.arguments[index]
        call.set_operand(index, Builder(call).binary(op, old, constant(old.type.bits, number)))

    cached.scheduler()
    client.run, cache.write, instrument = worker.serve, lambda *_: None, checker.instrument
    a, b = np.random.default_rng(0).integers(-2, 3, (2, 256, 256)).astype("f2")
    for name, change in {damages}:
        def damage(module, kernel):
            for call in intrinsics.calls(module, name):
                eval(change)
            instrument(module, kernel)

        checker.instrument, c = damage, np.zeros((64, 256), "f4")
        try:
            rutile.load({source!r}, check=True).product.specialize(**{generics}, stages=2, resident=1)(c, a[:64], b)
            print("right" if (c == a[:64] @ b.astype("f4")).all() else "wrong")
        except rutile.CheckError as error:
            print(error.kind)
"""


@pytest.mark.needs_rust
def test_the_models_find_damage_to_the_lowering():
    product = "wgmma_n64_f16_f16"
    damages = {
        ("nothing", "None"): "right",
        ("barrier_wait", "call.erase()"): "race",
        ("barrier_wait", "changed(call, 1, Op.AND, 0)"): "deadlock",
        ("barrier_expect", "changed(call, 1, Op.ADD, 16)"): "deadlock",
        ("wgmma_wait", "call.erase()"): "race",
        ("wgmma_wait", "changed(call, 0, Op.ADD, 1)"): "race",
        ("wgmma_fence", "call.erase()"): "instruction",
        ("wait_stores_read", "call.erase()"): "race",
        ("tensor_load_2", "changed(call, 4, Op.ADD, 1)"): "alignment",
        (product, "changed(call, 32, Op.XOR, 3 << 62)"): "wrong",
        (product, "changed(call, 36, Op.XOR, 1)"): "race",
    }
    script = DAMAGED.format(damages=list(damages), source=str(SOURCE), generics=PLAIN)
    done = python(script, RUTILE_EMULATE="sm_90", RUTILE_PREBUILD="")
    assert done.stdout.split() == list(damages.values()), done.stderr


@pytest.mark.needs_rust
def test_a_loop_of_three_products_keeps_the_tensor_cores_busy():
    instance = "attention_grad_q<bf16, 128, 64, 128, true>"
    ptx = rutile.load(operation.SOURCE).attention_grad_q.specialize(E="bf16", BM=128, BN=64, D=128, CAUSAL=True).ptx()
    assert "wgmma.wait_group.sync.aligned 2" in ptx, "a product was sunk past the mask's branch"
    assert re.search(r"\bbar(rier)?\.arrive", ptx), "a conversion in the loop put an end to the turns"
    assert "by TMA in 4 stages" in command("inspect", operation.SOURCE, instance, "--stage", "tile").stdout


@pytest.mark.needs_rust
def test_products_do_not_overlap_where_ptxas_would_wait_for_each():
    kernel = rutile.load(operation.SOURCE).attention_grad_kv.specialize(E="bf16", BM=64, BN=128, D=128, CAUSAL=True)
    listing = assembler.disassemble(assembler.assemble(kernel.ptx(), "sm_90").cubin)
    assert listing.count("WARPGROUP.DEPBAR") < listing.count("HGMMA") / 2
