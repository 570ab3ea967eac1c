"""The Tile interface, the ways to launch its kernels, and the tools around them."""

import re
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rutile
from rutile import partition
from rutile.bundle import targets
from rutile.compiler.targets.nvidia import assembler
from rutile.ops import operation, tilings
from tests.support import NO_RUST, Strided, command, dev, floats, line_of, panics, python
from tests.tile import KERNELS

pytestmark = pytest.mark.filterwarnings("error")
every_lowering, needs_rust = pytest.mark.usefixtures("tile_device"), pytest.mark.needs_rust

SOURCE = KERNELS / "interface.rs"


@pytest.fixture(scope="module")
def kernels():
    return rutile.load(SOURCE)


@every_lowering
def test_a_shape_comes_from_the_partition_or_from_specialize(kernels):
    before, after = floats(9, 21), floats(21, 9, seed=1).T
    first, second = rutile.zeros(before.shape), rutile.zeros(before.shape)
    kernels.fading(partition(first, (4, 8)), dev(before), Strided(after).array)
    kernels.fading.specialize(S=(4, 8))[3, 3](second, dev(before), Strided(after).array)
    assert_array_equal([first.numpy(), second.numpy()], [(before - after).clip(0)] * 2)


@every_lowering
def test_one_launcher_takes_other_types_and_partitions_in_turn(kernels):
    for dtype, slab in [("f4", 16), ("f2", 16), ("f4", 64), ("f4", 16)]:
        average = dev(np.ones(100), dtype)
        kernels.follow(0.25, dev(np.arange(100), dtype), partition(average, slab))
        assert_array_equal(average.numpy(), 0.75 + np.arange(100) / 4)


@every_lowering
@pytest.mark.parametrize("shape", [(0, 5), (5, 0)])
def test_empty_tensors(kernels, shape):
    kernels.fading(partition(rutile.zeros(shape), (4, 8)), rutile.zeros(shape), rutile.zeros(shape))
    before, loss = floats(5, 5), rutile.zeros((5, 5))
    kernels.fading(partition(loss, (4, 8)), dev(before), rutile.zeros(shape))
    assert_array_equal(loss.numpy(), before.clip(0))


def test_generics_follow_through_aliases_and_older_spellings_work(kernels):
    x, y = np.arange(5 * 21, dtype="i4").reshape(5, 21), rutile.zeros((1, 21), "i4")
    kernels.column_sums(partition(y, (1, 8)), dev(x))
    assert_array_equal(y.numpy(), x.sum(0, keepdims=True))


def test_launches_that_do_not_fit_say_why(kernels):
    z, x = rutile.zeros((9, 21)), rutile.zeros((9, 21))
    for launch, message in [
        (lambda: kernels.fading(z, x, x), "nothing settles `S`"),
        (lambda: kernels.fading(partition(z, 4), x, x), r"\[4\]"),
        (lambda: kernels.fading(partition(z, (4, 8)), x.reshape(189), x), "2 axes"),
        (lambda: kernels.fading(partition(z, (4, 8)), partition(x, (4, 8)), x), "takes no partition"),
        (lambda: kernels.fading(partition(z, (4, 8), blocks=2), x, x), "takes no map or blocks"),
        (lambda: kernels.fading(partition(z, (4, 8)), z, x), "`loss`.*`before`"),
        (lambda: kernels.fading[4, 3](partition(z, (4, 8)), x, x), "grid"),
        (lambda: kernels.fading[2, 3](partition(z, (4, 8)), x, x), "grid"),
        (lambda: kernels.fading.specialize(S=(4, 8))(partition(z, (4, 4)), x, x), r"\[4, 8\].*\[4, 4\]"),
        (lambda: kernels.distort(z, x), r"\[-1, 16\].*\(9, 21\)"),
        (lambda: kernels.announce(rutile.zeros(4), 1), "grid"),
    ]:
        with pytest.raises(rutile.LaunchError, match=message):
            launch()


@every_lowering
def test_two_products_with_a_static_depth(kernels):
    warnings.filterwarnings("ignore", ".*for sm_120, which is ignored")  # The kernel has hints for that GPU.
    samples, (first, second) = floats(40, 72).astype("f2"), floats(2, 72, 56, seed=1).astype("f2")
    scores = dev(np.ones((40, 56)), "f4")
    kernels.bilinear.specialize(STEP=16)(dev(samples), dev(first), dev(second), partition(scores, (32, 32)))
    exact = samples.astype("f8")
    assert_allclose(scores.numpy(), 1 - (exact @ first) * (exact @ second), atol=2e-3)


@every_lowering
@pytest.mark.parametrize("blocks", [None, 1, 5, 1000])
def test_products_into_a_mapped_output(kernels, blocks):
    edges, walks = (floats(70, 70) > 0.5).astype("f4"), rutile.zeros((70, 70))
    kernels.short_walks(dev(edges), partition(walks, (16, 16), map=(2, 1), blocks=blocks))
    assert_array_equal(walks.numpy(), edges @ edges + edges)


@every_lowering
def test_a_map_sets_the_order_of_tiles(kernels):
    z = rutile.zeros((2, 3, 5), "i4")
    kernels.owners(partition(z, (1, 1, 2), map=(1, 2, 2), blocks=7))
    plane = np.array([[0, 1, 4], [2, 3, 5], [6, 7, 8]]).repeat(2, 1)[:, :5]
    assert_array_equal(z.numpy(), np.array([plane, plane + 9]) % 7)


@every_lowering
def test_a_reduction_warns_only_where_padding_spoils_it(kernels):
    levels, ratios = floats(6, 32), rutile.zeros((6, 32))
    kernels.over_the_quietest(dev(levels), partition(ratios, (4, 32)))
    assert_allclose(ratios.numpy(), np.exp(levels - levels.min(1, keepdims=True)), rtol=1e-5)
    with pytest.warns(UserWarning, match=r"zeros that pad axis 1 of `levels`.*\.padded") as caught:
        kernels.over_the_quietest(dev(levels[:, :17]), partition(rutile.zeros((6, 16 + 1)), (4, 32)))
    assert f"interface.rs:{line_of(SOURCE, '// The least.')}" in str(caught[0].message)


@every_lowering
def test_a_slab_that_is_no_power_of_two(kernels):
    steps, walk = floats(3, 200).astype("f2"), rutile.zeros((3, 200), "f2")
    kernels.carry_forward.specialize(PIECE=64)(dev(steps), walk)
    earlier = np.stack([steps[:, : column // 64 * 64].sum(1, "f8") for column in range(200)], axis=1)
    assert_allclose(walk.numpy(), (steps + earlier) / 200**0.5, rtol=1e-3, atol=1e-5)


@every_lowering
@pytest.mark.parametrize("past_only", [False, True])
def test_a_permuted_partition_masks_and_a_bool_generic(kernels, past_only):
    readings, means = floats(2, 3, 16, 40), rutile.zeros((6, 40, 16))
    kernels.smooth.specialize(SPAN=16, PAST_ONLY=past_only)(0.8, dev(readings), partition(means, (1, 16, 16)))
    weights = 0.8 ** abs(np.subtract.outer(range(40), range(40)))
    weights = np.tril(weights) if past_only else weights
    expected = weights @ readings.reshape(6, 16, 40).mT / weights.sum(1, keepdims=True)
    assert_allclose(means.numpy(), expected, atol=1e-5)


@every_lowering
def test_an_order_of_axes_as_a_generic(kernels):
    key, cube = np.arange(512, dtype="i4").reshape(4, 8, 16), dev(np.full((16, 4, 8), 0x155), "i4")
    kernels.scramble.specialize(AXES=(2, 0, 1))(dev(key), partition(cube, cube.shape))
    assert_array_equal(cube.numpy(), key.transpose(2, 0, 1) ^ 0x155)


@every_lowering
def test_aliases_constants_and_functions_of_another_module(kernels):
    bands, output = floats(3, 16), rutile.zeros((3, 16))
    kernels.distort(output, dev(bands))
    audible = bands.astype("f8") - bands.clip(-0.5, 0.5)
    assert_allclose(output.numpy(), audible**3 - (audible**2).sum(1, keepdims=True), atol=1e-5)


@every_lowering
def test_each_block_has_its_place(kernels):
    y = rutile.zeros((2, 3, 5), "i4")
    kernels.places(y)
    assert_array_equal(y.numpy(), np.tensordot([10000, 100, 1], np.indices(y.shape), 1))


@every_lowering
def test_print_and_assert(kernels, capsys):
    kernels.announce[2](dev(np.arange(6), "f4"), 2)
    rutile.synchronize()
    assert sorted(capsys.readouterr().out.splitlines()) == [
        "table 1 of 2 scored [0.0, 1.0, 2.0, 3.0]",
        "table 2 of 2 scored [4.0, 5.0, 0.0, 0.0]",
    ]
    with panics("too many tables"):
        kernels.announce[2](dev(np.arange(6), "f4"), 1)


@every_lowering
def test_views_of_raw_pointers(kernels):
    x, y = floats(70, 24) - 9, rutile.zeros((70, 21))
    kernels.dim.specialize(B=16)[2, 2](y, dev(x), 70, 21, 24)
    assert_array_equal(y.numpy(), np.hstack([part - part.max(1)[:, None] for part in (x[:, :16], x[:, 16:21])]))


@every_lowering
def test_gather_and_scatter(kernels):
    x, picks = floats(50), np.random.default_rng(0).permutation(50).astype("i4") - 5
    y, z, scattered = rutile.zeros(50), rutile.zeros(50), np.zeros(50)
    kernels.gather_scatter(y, z, dev(x), dev(picks))
    scattered[picks[picks >= 0]] = x[picks >= 0]
    assert_array_equal([y.numpy(), z.numpy()], [np.where(picks < 0, -1, x[picks]), scattered])


@every_lowering
def test_atomics_happen_once_for_each_element(kernels):
    x = np.random.default_rng(0).integers(-999, 999, 256, "i4")
    tickets, winners, cells = (rutile.zeros(shape, "i4") for shape in (256, 256, (4, 8)))
    sums, narrow = rutile.zeros(8), rutile.zeros(8, "f2")
    kernels.atomics(tickets, winners, cells, sums, narrow, dev(x))
    for number, mine in enumerate(x % 8 == np.arange(8)[:, None]):
        assert sorted(tickets.numpy()[mine]) == list(range(mine.sum()))
        assert winners.numpy()[mine].sum() == 1
        assert cells.numpy()[:, number].tolist() == [mine.sum(), x[mine].max(), x[mine].min(), 1]
        assert (sums.numpy()[number], narrow.numpy()[number]) == (x[mine].sum(), mine.sum() * (number % 2))


@every_lowering
def test_bitwise_unsigned_and_exchanging_atomics(kernels):
    x = np.random.default_rng(0).integers(-999, 999, 96, "i4")
    swapped, cells = rutile.zeros(96, "i4"), dev([-1, 0, 0, 0, -1, 5000], "i4")
    kernels.bit_atomics(swapped, cells, dev(x))
    *found, last = cells.numpy().tolist()
    unsigned = x.view("u4")
    bitwise = [np.bitwise_and.reduce(x | 5), np.bitwise_or.reduce(x & 0x0F0F), np.bitwise_xor.reduce(x)]
    assert found == [*bitwise, x[unsigned.argmax()], x[unsigned.argmin()]]
    assert sorted([*swapped.numpy(), last]) == sorted([*x, 5000])


@every_lowering
def test_loading_by_an_index_object(kernels):
    x, z = np.arange(190, dtype="i4").reshape(10, 19), rutile.zeros((10, 19), "i4")
    kernels.copy_by_index(z, dev(x))
    assert_array_equal(z.numpy(), x)


def test_a_long_printed_tile_is_marked_as_cut(kernels, capsys):
    kernels.print_bytes[1]()
    rutile.synchronize()
    assert capsys.readouterr().out == f"[{', '.join(map(str, range(32)))}, ..]\n"


@needs_rust
@pytest.mark.parametrize("arch", [f"sm_{number}" for number in targets.GPUS])
def test_every_architecture_assembles(kernels, arch):
    operations = rutile.load(KERNELS / "operations.rs")
    products = [
        operations.product.specialize(I=inner, E=given, O=total, M=16, N=8, K=32)
        for inner, given, total in [("bf16", "bf16", "f32"), ("tf32", "f32", "f32"), ("i8", "i8", "i32")]
    ]
    bilinear = kernels.bilinear.specialize(E="f16", SAMPLES=32, PAIRS=32, STEP=16, FEATURES=72)
    if arch == "sm_120":
        with pytest.warns(UserWarning, match="for sm_120, which is ignored"):
            bilinear.ptx(arch)
    for kernel in (*products, bilinear, kernels.atomics, kernels.announce, operations.conversions):
        assert assembler.assemble(kernel.ptx(arch), arch).registers > 0
    assert "mma.sync" in bilinear.ptx(arch)
    assert ("cp.async" in bilinear.ptx(arch)) == (arch != "sm_75")


@needs_rust
@pytest.mark.parametrize("arch", [f"sm_{number}" for number in targets.GPUS])
def test_the_library_assembles_for_every_architecture(arch):
    kernels = rutile.load(operation.SOURCE)
    for kernel in (
        kernels.matmul.specialize(E="bf16", BM=64, BN=64, BK=64),
        kernels.attention.specialize(E="f16", BM=64, BN=64, D=64, CAUSAL=True),
        kernels.softmax.specialize(E="f32", R=2, N=1024, WHOLE=True),
    ):
        assert assembler.assemble(kernel.ptx(arch), arch).registers > 0


@needs_rust
@pytest.mark.parametrize(("kind", "arch"), [("f32", "sm_75"), ("f16", "sm_86")])
def test_the_widest_attention_fits_the_smallest_shared_memory(kind, arch):
    tiling = tilings.attention(kind, 1024, 256, True, False)
    assert ".entry" in rutile.load(operation.SOURCE).attention.specialize(E=kind, D=256, CAUSAL=True, **tiling).ptx(
        arch
    )


@needs_rust
def test_inspect_shows_tiles_against_their_lines():
    done = command("inspect", SOURCE, "over_the_quietest<4, 32>", "--stage", "tile")
    assert re.search(rf"interface\.rs:{line_of(SOURCE, '// The least.')}\b.*\n.*= reduce .*axis 1", done.stdout), done
    assert "f32[4, 32] = load" in done.stdout


@needs_rust
def test_a_kernel_calls_into_another_crate(tmp_path):
    package = '[package]\nname = "{}"\nversion = "0.1.0"\nedition = "2024"\n[lib]\npath = "lib.rs"\n'
    files = {
        "helper/Cargo.toml": package.format("helper"),
        "helper/lib.rs": """#[inline(never)] pub fn cube(x: f32) -> f32 { x * x * x }
            pub fn twice<T: Copy + core::ops::Add<Output = T>>(x: T) -> T { x + x }""",
        "gpu/Cargo.toml": package.format("gpu") + '[dependencies]\nhelper = { path = "../helper" }',
        "gpu/lib.rs": """#[cutile::module] mod m {
            use cutile::core::*;
            #[cutile::entry] fn k(y: &mut Tensor<f32, { [4] }>) {
                let t = y.load();
                y.store(helper::twice(t.map(helper::cube)));
            }
        }""",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    y = dev([1, 2, 3], "f4")
    rutile.load(tmp_path / "gpu").k(y)
    assert y.numpy().tolist() == [2, 16, 54]


@needs_rust
def test_a_bundle_of_tile_kernels_runs_without_rust(tmp_path):
    source, bundle = tmp_path / "small.rs", tmp_path / "small.rutile"
    source.write_text("""#[cutile::module] mod small {
        use cutile::core::*;
        #[cutile::entry] fn double<const S: [i32; 2]>(y: &mut Tensor<f32, S>, x: &Tensor<f32, { [-1, -1] }>) {
            y.store(load_tile_like(x, y) * 2.0);
        }
    }""")
    done = command("build", source, "--arch", "sm_80", "--instance", "double<2, 4>", "-o", bundle)
    assert done.returncode == 0, done.stderr
    program = f"""
        import numpy as np, rutile
        double, x = rutile.load({str(bundle)!r}, device="cpu").double, np.arange(64, dtype="f4").reshape(8, 8)
        for view in (x, x.T, x[1:, 1:6], x[::2, ::2]):
            y = np.zeros(view.shape, "f4")
            double(rutile.partition(y, (2, 4)), view)
            print((y == 2 * view).all())
        print(".target sm_80" in double.specialize(S=(2, 4)).ptx("sm_89"))
    """
    done = python(program, RUTILE_CACHE=tmp_path / "none", **NO_RUST)
    assert (done.stdout, done.stderr) == ("True\n" * 5, "")
