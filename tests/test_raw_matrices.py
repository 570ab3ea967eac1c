"""The raw track's tensor cores, against NumPy. The layouts are written out from the PTX manual."""

import ml_dtypes
import numpy as np
import pytest

import rutile
from rutile.bench import raw
from rutile.compiler import assembler, intrinsics
from support import KERNELS, dev, floats, needs_hopper

pytestmark = needs_hopper
F16, BF16, E4M3, E5M2 = np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2


@pytest.fixture(scope="module")
def kernels():
    return rutile.load(KERNELS / "raw_matrices.rs")


def small(dtype, *shape):
    """Whole numbers, whose products and sums are exact in every type."""
    return np.random.default_rng(shape).integers(0 if dtype == np.uint8 else -4, 5, shape).astype(dtype)


def fragment(matrix, count):
    """Lanes go along rows of 16 bytes. A lane's registers go down by 8 rows, and then across by 16 bytes."""
    words = np.ascontiguousarray(matrix).view(np.uint32)
    lanes = words.reshape(len(words) // 8, 8, -1, 4).transpose(1, 3, 2, 0).reshape(32, -1)
    return np.pad(lanes, [(0, 0), (0, count - lanes.shape[1])])


def totals(matrix):
    """By thread: each warp has 16 rows, and a lane has two neighbours in each 8 x 8 square."""
    rows, columns = matrix.shape
    return matrix.reshape(rows // 16, 2, 8, columns // 8, 4, 2).transpose(0, 2, 4, 3, 1, 5).reshape(2 * rows, -1)


@pytest.mark.parametrize(
    ("kind", "a_type", "b_type", "depth"),
    [
        (0, F16, F16, 16),
        (1, BF16, BF16, 16),
        (2, np.float32, np.float32, 8),
        (3, F16, F16, 8),
        (4, BF16, BF16, 8),
        (5, np.float32, np.float32, 4),
        (6, E4M3, E5M2, 32),
        (7, np.int8, np.int8, 32),
        (8, np.uint8, np.int8, 16),
    ],
)
def test_products_of_a_warp(kernels, kind, a_type, b_type, depth):
    total = np.int32 if b_type == np.int8 else np.float32
    a, b, c = small(a_type, 16, depth), small(b_type, 8, depth), small(total, 16, 8)
    out = dev(totals(c).view(np.uint32))
    kernels.warp_product[1, 32](kind, dev(fragment(a, 4)), dev(fragment(b, 2)), out)
    np.testing.assert_array_equal(out.numpy().view(total), totals(c + a.astype(total) @ b.astype(total).T))


def test_a_product_of_doubles(kernels):
    a, b, c = (floats(8, n, seed=seed).astype(np.float64) / 3 for seed, n in enumerate((4, 4, 8)))
    out = dev(c.reshape(32, 2))
    kernels.double_product[1, 32](dev(a), dev(b), out)
    np.testing.assert_allclose(out.numpy().reshape(8, 8), c + a @ b.T, rtol=0, atol=1e-15)


def test_fragments_are_loaded_turned_and_stored(kernels):
    x = np.arange(256, dtype=np.uint16).reshape(4, 8, 8)
    loaded, stored, turned = rutile.zeros((32, 8), np.uint32), rutile.zeros((32, 2, 4), np.uint32), x.swapaxes(1, 2)
    kernels.fragments[1, 32](dev(x.view(np.uint32).reshape(32, 4)), loaded, stored)
    np.testing.assert_array_equal(
        loaded.numpy(), np.hstack([fragment(m, 1) for m in (*x, *turned[:2], x[0], turned[3])])
    )
    first, second = stored.numpy().view(np.uint16).swapaxes(0, 1).reshape(2, 4, 8, 8)
    np.testing.assert_array_equal(first, turned)
    np.testing.assert_array_equal(second, [*x[2:], *turned[2:]])


def in_shared(matrix, swizzle, is_transposed):
    """8 KiB in the manual's canonical layout for an M x K or N x K matrix, and its leading and stride offsets."""
    width = max(swizzle, 16)
    if is_transposed:  # Panels of 16 rows of K.
        image = np.ascontiguousarray(matrix.T).view(np.uint8).reshape(16, -1, width).swapaxes(0, 1)
        offsets = (16 * width, 8 * width) if swizzle else (128, 256)
    elif swizzle:
        image, offsets = np.pad(matrix.view(np.uint8), [(0, 0), (0, width - 32)]), (16, 8 * width)
    else:  # Squares of 8 rows of 16 bytes.
        image, offsets = matrix.view(np.uint8).reshape(-1, 8, 2, 16).swapaxes(1, 2), (128, 256)
    chunks = np.arange(512)
    whole = np.pad(image.ravel(), (0, 8192 - image.size)).reshape(512, 16)
    return whole[chunks ^ chunks // 8 % (width // 16)].view(np.uint32), offsets


@pytest.mark.parametrize(
    ("kind", "a_type", "b_type", "width", "swizzle"),
    [
        *((0, F16, F16, 8, swizzle) for swizzle in (0, 32, 64, 128)),
        (1, BF16, BF16, 40, 64),
        *((2, BF16, BF16, 64, swizzle) for swizzle in (0, 32, 64, 128)),
        (3, np.float32, np.float32, 24, 0),
        (4, E4M3, E5M2, 248, 32),
        (5, np.uint8, np.int8, 48, 128),
        (6, BF16, BF16, 64, 0),
    ],
)
def test_products_of_a_warpgroup(kernels, kind, a_type, b_type, width, swizzle):
    total, depth = np.int32 if b_type == np.int8 else np.float32, 32 // np.dtype(a_type).itemsize
    a, b = small(a_type, 64, depth), small(b_type, width + 1, depth)[1:]
    (first, offsets), (second, _) = (in_shared(matrix, swizzle, kind == 2) for matrix in (a, b))
    registers, out = np.vstack([fragment(rows, 4) for rows in np.split(a, 4)]), rutile.zeros(64 * width, np.uint32)
    kernels.group_product[1, 128](kind, dev([first, second]), (*offsets, swizzle), dev(registers), out)
    expected = totals(2 * a.astype(total) @ b.astype(total).T)
    np.testing.assert_array_equal(out.numpy().view(total).reshape(128, -1), expected)


@pytest.mark.needs_rust
def test_every_shape_of_wgmma_assembles():
    pairs = [("f16", "f16"), ("bf16", "bf16"), ("tf32", "tf32"), ("e5m2", "e4m3"), ("s8", "u8")]
    lines = []
    for (a, b), width in ((pair, width) for pair in pairs for width in range(8, 257, 8)):
        if a != "s8" or width <= 24 or width % 16 == 0:
            ptx = intrinsics.TABLE[f"wgmma_n{width}_{a}_{b}{'_registers' * (width % 24 == 0)}"].gpu
            letters = [letter.strip("=") for letter in ptx.constraints.split(",")]
            text = ptx.text
            for number, letter in reversed(list(enumerate(letters))):
                text = text.replace(f"${number}", "0" if letter == "n" else f"%{letter}{number}")
            lines.append(text)
    declarations = ".reg .f32 %f<300>; .reg .b32 %r<300>; .reg .b64 %l<300>; .reg .pred %b<300>;"
    entry = f".version 8.4\n.target sm_90a\n.address_size 64\n.entry k() {{ {declarations} {' '.join(lines)} ret; }}"
    assert len(lines) == 4 * 32 + 18
    assert assembler.assemble(entry, "sm_90").cubin


@pytest.mark.parametrize(
    ("m", "n", "k", "blocks", "check"),
    [(300, 264, 136, 4, False), pytest.param(130, 72, 320, 2, True, marks=pytest.mark.needs_rust)],
)
def test_the_example_product(m, n, k, blocks, check):
    device = "cpu" if check else None
    a, b, c = small(BF16, m, k), small(BF16, k, n), rutile.zeros((m, n), BF16, device)
    kernels = rutile.load(raw.SOURCE, check=check)
    raw.prepare(kernels, rutile.to_device(a, device), rutile.to_device(b, device), c, blocks)()
    np.testing.assert_array_equal(c.numpy(), (a.astype(np.float32) @ b.astype(np.float32)).astype(BF16))


@pytest.mark.needs_rust
def test_the_example_keeps_its_totals_in_registers_and_needs_hopper_itself():
    gemm = rutile.load(raw.SOURCE).gemm
    assert assembler.assemble(gemm.ptx("sm_90"), "sm_90").local_bytes == 0
    with pytest.raises(rutile.CompileError, match=r"needs sm_90 for `\w+`, and the target is sm_100"):
        gemm.ptx("sm_100")
