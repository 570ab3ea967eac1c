"""The lowerings for GPUs other than Hopper: on the models of the CPU device, or on a GPU that stands in."""

import itertools
import os
import random

import numpy as np
import pytest

import rutile
from rutile.compiler.targets.nvidia import assembler
from tests.support import Strided, dev, on_gpu
from tests.tile.test_hopper import PLAIN, SOURCE, TYPES, check_chained, result, whole

pytestmark = pytest.mark.needs_rust


@pytest.fixture
def kernels_as(monkeypatch):
    """Gives the kernels as a GPU lowers them. RUTILE_RUN_AS chooses that GPU if the tests run on a real one."""

    def load(arch):
        if not (on_gpu() and os.environ.get("RUTILE_RUN_AS")):
            for name, value in {"RUTILE_EMULATE": arch, "RUTILE_DEVICE": "cpu", "RUTILE_CHECK": "1"}.items():
                monkeypatch.setenv(name, value)
        return rutile.load(SOURCE)

    return load


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_120"])
@pytest.mark.parametrize("seed", range(int(os.environ.get("RUTILE_TEST_SEEDS", "2"))))
def test_random_products(kernels_as, arch, seed):
    """They have from one step along K to more than there are stages, and either factor may be transposed."""
    choose = random.Random(f"{arch} {seed}").choice
    name = choose(["f16", "bf16", "tf32", "i8", "u8"])
    dtype, total = TYPES[name], "i32" if name in ("i8", "u8") else "f32"
    height, width = choose([(16, 64), (64, 32), (64, 64), (128, 32), (128, 128)])
    depth = choose([64, 128, 256]) // np.dtype(dtype).itemsize
    m, n, k = 2 * height - 8, width + 16, depth * choose([1, 2, 6]) - 16 * (depth > 16)
    schedule = {"stages": choose([None, 2, 3, 4]), "warps": choose([None, 4, 8]), "overlap": choose([None, 1, 1])}
    a, b = (whole(*shape, dtype=dtype, low=-2 * (name != "u8")) for shape in ((m, k), (k, n)))
    kernel = kernels_as(arch).product.specialize(E=name, T=total, O=total, BM=height, BN=width, BK=depth, **schedule)
    factors = [Strided(x.T.copy().T).array if name != "bf16" and choose([0, 1]) else dev(x) for x in (a, b)]
    kernel(c := dev(np.full((m, n), 77, total.replace("32", "4"))), *factors)
    np.testing.assert_array_equal(c.numpy(), a.astype("f8") @ b.astype("f8"))


@pytest.mark.parametrize(
    "arch", ["sm_80", *(pytest.param(arch, marks=pytest.mark.slow) for arch in ("sm_75", "sm_120"))]
)
def test_a_product_that_feeds_another(kernels_as, arch):
    check_chained(kernels_as(arch).chained.specialize(overlap=1, stages=3), blocks=3, steps=3)


@pytest.mark.slow
def test_a_long_product_of_multiply_adds_is_a_loop(kernels_as):
    a, b = whole(100, 200, dtype=TYPES["bf16"]), whole(200, 72, dtype=TYPES["bf16"])
    kernel = kernels_as("sm_75").product.specialize(**PLAIN | {"E": "bf16", "BK": 128})
    np.testing.assert_array_equal(result(kernel, (100, 72), a, b), a.astype("f4") @ b.astype("f4"))
    assert 0 < kernel.ptx("sm_75").count("fma.rn.f32") < 64 * 64 * 128 // 128


@pytest.mark.slow
def test_a_conversion_that_is_larger_than_shared_memory_goes_in_rounds(kernels_as):
    a, b = whole(120, 16), whole(16, 250)
    kernel = kernels_as("sm_75").product.specialize(**PLAIN | {"BM": 128, "BN": 256, "BK": 16})
    kernel((c := Strided(np.zeros((120, 251), "f4")[:, 1:])).array, dev(a), dev(b))
    np.testing.assert_array_equal(c.host(), a.astype("f4") @ b.astype("f4"))


@pytest.mark.parametrize(
    "arch", ["sm_120", *(pytest.param(arch, marks=pytest.mark.slow) for arch in ("sm_100", "sm_110", "sm_121"))]
)
def test_blackwell_fetches_with_tma_and_multiplies_with_mma_sync(arch):
    ptx = rutile.load(SOURCE).product.specialize(**PLAIN | {"BM": 128, "BN": 128}).ptx(arch)
    assert "cp.async.bulk.tensor" in ptx and "mma.sync" in ptx and "wgmma" not in ptx
    assert ("multicast" in ptx) == (arch < "sm_120")
    machine_code = assembler.disassemble(assembler.assemble(ptx, arch).cubin)
    products = machine_code[machine_code.index("HMMA") : machine_code.rindex("HMMA")]
    assert "LDL" not in products and "STL" not in products
    assert "UTMALDG" in machine_code and "CALL" not in machine_code


@pytest.mark.needs_gpu
@pytest.mark.filterwarnings("ignore:.*spills registers")
def test_the_tuner_sweeps_what_fits_the_gpu():
    """The largest tiles fit no GPU, and each smaller GPU has fewer stages for the others."""
    a, b, product = (
        whole(600, 1000),
        whole(1000, 520),
        rutile.load(SOURCE).product.specialize(E="f16", T="f32", O="f32"),
    )
    tiles = [
        dict(zip(("BM", "BN", "BK"), each, strict=True)) for each in ((64, 64, 32), (128, 128, 64), (128, 256, 64))
    ]
    expected = a.astype("f4") @ b.astype("f4")
    for tile, stages in itertools.product(tiles, (2, 5)):
        np.testing.assert_array_equal(result(product.specialize(**tile, stages=stages), (600, 520), a, b), expected)
    tuned = rutile.autotune(product, [*tiles, {"BM": 256, "BN": 256, "BK": 256}], stages=[2, 5])
    np.testing.assert_array_equal(result(tuned, (600, 520), a, b), expected)
