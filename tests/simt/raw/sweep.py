"""Tables of the variants of the instruction families, and the kernels that run each of them."""

import itertools
from typing import NamedTuple

from tests.simt.raw.fragments import BITS


def names(*parts):
    """Lists every name that takes one choice from each part. Choices have `|` between them."""
    return ["_".join(filter(None, each)) for each in itertools.product(*(part.split("|") for part in parts))]


ROUNDINGS, EXTREMES = "rn|rz|rm|rp", ("|nan", "|xorsign_abs")
ON_NUMBERS = {
    "f32": {
        "a": [
            *names("rcp|sqrt", ROUNDINGS, "|ftz", "f32"),
            *names("sin|cos|lg2|ex2|rsqrt|sqrt", "approx", "|ftz", "f32"),
            *names("tanh_approx|rcp_approx_ftz", "f32"),
            *names("cvt", "rna|rna_satfinite|rn|rz|rn_relu|rz_relu", "tf32_f32"),
        ],
        "a, b": [
            *names("add", ROUNDINGS, "|ftz", "|sat", "f32"),
            *names("mul|div", ROUNDINGS, "|ftz", "f32"),
            *names("min|max", "|ftz", *EXTREMES, "f32"),
            *names("cvt", "rn|rz", "|relu", "f16x2|bf16x2", "f32"),
            *names("cvt_rn_satfinite", "|relu", "e4m3x2|e5m2x2", "f32"),
        ],
        "a, b, c": names("fma", ROUNDINGS, "|ftz", "|sat", "f32"),
    },
    "f64": {
        "a": [*names("rcp|sqrt", ROUNDINGS, "f64"), "rcp_approx_ftz_f64", "rsqrt_approx_f64"],
        "a, b": names("add|mul|div", ROUNDINGS, "f64"),
        "a, b, c": names("fma", ROUNDINGS, "f64"),
    },
    "f16": {
        "a": names("neg|abs", "|ftz", "f16x2"),
        "a as u16": names("cvt_rn", "|relu", "f16x2", "e4m3x2|e5m2x2"),
        "a, b": [*names("add|sub|mul", "|ftz", "|sat", "f16x2"), *names("min|max", "|ftz", *EXTREMES, "f16x2")],
        "a as u16, b as u16": names("min|max", "|ftz", *EXTREMES, "f16"),
        "a, b, c": names("fma", "|ftz", "|sat|relu", "f16x2"),
    },
    "bf16": {
        "a": names("neg|abs", "bf16x2"),
        "a, b": [*names("add|sub|mul", "bf16x2"), *names("min|max", *EXTREMES, "bf16x2")],
        "a as u16, b as u16": names("min|max", *EXTREMES, "bf16"),
        "a, b, c": names("fma", "|relu", "bf16x2"),
    },
}
"""The numeric functions, by the type of their inputs and then by their arguments."""

OTHERS = [
    *names("match", "any|all", "|i64", "sync"),
    *names("redux_sync", "add|and|or|xor|min_u32|max_u32|min_i32|max_i32"),
    *names("ldmatrix|stmatrix", "x1|x2|x4", "|trans"),
    *names("dp2a|dp4a", "s32|u32"),
    *names("prmt", "|f4e|b4e|rc8|ecl|ecr|rc16"),
    *names("wgmma_n8", "f16_f16|s8_u8|e4m3_e5m2", "|sparse0"),
]
"""Members of the table's other families."""
NARROW = "e4m3|e5m2|e3m2|e2m3|e2m1"
OF_BLACKWELL = [
    *names("tcgen05", "alloc|dealloc|relinquish_alloc_permit|commit|commit_multicast|shift", "1"),
    *names("tcgen05", "fence_before_thread_sync|fence_after_thread_sync|wait_ld|wait_st"),
    *names("tcgen05_cp", "128x256b|4x256b|64x128b_warpx2_01_23|32x128b_warpx4", "|b4x16_p64|b6x16_p32", "1"),
    *names("tcgen05_ld", "32x32b|16x64b|16x128b|16x256b|16x32bx2", "x1|x8", "raw|pack16"),
    *names("tcgen05_st", "32x32b|16x64b|16x128b|16x256b|16x32bx2", "x1|x8", "raw|unpack16"),
    *names("tcgen05_mma", "|sp", "shared|tensor|tensor_ashift", "0|1|2|3", "1", "0|1"),
    *names("tcgen05_mma_ws", "|sp", "shared|tensor", "|zero_col_mask", "0|3", "0|3", "2|3"),
    *names("tcgen05_mma_scaled", "shared|tensor", "0|1|2|3", "1"),
    *names("clc", "try_cancel|try_cancel_multicast|query_is_canceled|query_get_first_ctaid_z"),
    *names("cvt", "rn|rz", "|relu", "satfinite_tf32_f32"),
    *names("ldmatrix", "m8n16_x1|m8n16_x4|m16n16_x1_trans|m16n16_x2_trans", "b8x16_b4x16_p64|b8x16_b6x16_p32"),
    *names("mma_narrow", "m16n8k32|sparse_m16n8k64", "f32|f16", "e3m2|e2m3|e2m1", NARROW),
    *names("mma_narrow", "m16n8k32|sparse_m16n8k64", "f32", NARROW, "e4m3|e2m1", "ue8m0"),
    *names("mma_narrow", "m16n8k64|sparse_m16n8k128", "f32_e2m1_e2m1", "ue8m0|ue4m3"),
]
"""Members of Blackwell's families. Those for a pair of blocks cannot be in one kernel with the others."""


def numbers_source():
    text = """use cuda_device::{bf16::*, bf16x2::*, convert::*, f16::*, f16x2::*, float::*};
        unsafe fn put<T>(place: &mut u64, value: T) { unsafe { (&raw mut *place).cast::<T>().write(value) } }
    """
    for kind, families in ON_NUMBERS.items():
        calls = [f"{name}({arguments})" for arguments, family in families.items() for name in family]
        text += f"""#[kernel] unsafe fn on_{kind}(x: &[[{"u32" if BITS[kind] == 16 else kind}; 3]], out: &mut [[u64; {len(calls)}]]) {{
            let ([a, b, c], out) = (x[thread::index_1d()], &mut out[thread::index_1d()]);
            {" ".join(f"put(&mut out[{n}], {call});" for n, call in enumerate(calls))}
        }}"""  # noqa: E501
    return text


class Mma(NamedTuple):
    """One variant of `mma` or `wgmma`."""

    m: int
    n: int
    k: int
    accumulator: str
    a: str
    b: str
    form: str = ""
    """For a warp, the end of the name. For a warpgroup, which of its operands are in registers or transposed."""
    sparsity: str = ""
    selector: int = 0
    swizzle: int = 0

    @property
    def name(self):
        types = self.a if self.a == self.b else f"{self.a}_{self.b}"
        accumulator = "" if self.accumulator == "f64" else self.accumulator
        return names("mma", self.sparsity, f"m{self.m}n{self.n}k{self.k}", accumulator, types, self.form)[0]

    @property
    def entry(self):
        """Names a warp's `mma` as the table of intrinsics does."""
        form = "half" if self.accumulator == "f16" else self.form.removesuffix("_popc")
        sparsity = self.sparsity.replace("sp", "sparse").removesuffix("_metadata")
        return names(f"mma_m{self.m}n8k{self.k}", self.a, self.b, form, sparsity)[0]


def _pairs(kinds):
    return list(itertools.product(kinds.split("|"), repeat=2))


def _of_a_warp():
    for accumulators, kinds, forms, dense, sparse in [
        ("f32|f16", "f16", "", [(16, 8), (16, 16)], {16: 4, 32: 2}),
        ("f32", "bf16", "", [(16, 8), (16, 16)], {16: 4, 32: 2}),
        ("f32", "tf32", "", [(16, 4), (16, 8)], {8: 4, 16: 2}),
        ("f32", "e4m3|e5m2", "", [(16, 16), (16, 32)], {64: 1}),
        ("f16", "e4m3|e5m2", "", [(16, 16), (16, 32)], {}),
        ("s32", "s8|u8", "|satfinite", [(8, 16), (16, 16), (16, 32)], {32: 2, 64: 1}),
        ("s32", "s4|u4", "|satfinite", [(8, 32), (16, 32), (16, 64)], {64: 2, 128: 1}),
        ("s32", "b1", "xor_popc|and_popc", [(8, 128), (16, 128), (16, 256)], {}),
        ("f64", "f64", "", [(8, 4), (16, 4), (16, 8), (16, 16)], {}),
    ]:
        for accumulator, (a, b), form in itertools.product(names(accumulators), _pairs(kinds), names(forms)):
            yield from (Mma(m, 8, k, accumulator, a, b, form) for m, k in dense)
            for sparsity, (k, selectors) in itertools.product(("sp", "sp_ordered_metadata"), sparse.items()):
                yield from (Mma(16, 8, k, accumulator, a, b, form, sparsity, each) for each in range(selectors))


OF_A_WARP = list(_of_a_warp())
_READING = """use cuda_device::{wgmma::*, wmma::*};
    unsafe fn get<T>(words: &[u32]) -> T { unsafe { words.as_ptr().cast::<T>().read_unaligned() } }
    unsafe fn put<T>(value: T, words: &mut [u32]) { unsafe { words.as_mut_ptr().cast::<T>().write_unaligned(value) } }
"""


def warp_source():
    """Writes a kernel in which each block runs the `mma` of its number.

    A lane's `x` has A, B at 16, and its metadata at 24.
    """
    arms = []
    for number, each in enumerate(OF_A_WARP):
        sparse = f", metadata, {each.selector}" if each.sparsity else ""
        arms.append(f"{number} => put({each.name}(get(c), get(a), get(b){sparse}), c),")
    return f"""{_READING} #[kernel] unsafe fn products(x: &[[u32; 25]], totals: &mut [[u32; 8]]) {{
        let (a, c) = (&x[thread::index_1d()], &mut totals[thread::index_1d()]);
        let (b, metadata) = (&a[16..], a[24]);
        match thread::blockIdx_x() {{ {" ".join(arms)} _ => {{}} }}
    }}"""


def _of_a_warpgroup(accumulator, kinds):
    """Yields a `wgmma` of every width. The other choices take turns."""
    bits = BITS[kinds.split("|")[0]]
    widths = [n for n in range(8, 257, 8) if accumulator != "s32" or n <= 24 or n % 16 == 0]
    forms = ["", "registers"]
    if bits == 16:
        forms += ["registers, transposed", "both transposed"]
    sparsities = [("", 0), *[("sp", each) for each in range(2 if bits >= 16 else bits // 8)]]
    ways = list(itertools.product(sparsities, forms))
    for number, (n, (a, b)) in enumerate(zip(widths, itertools.cycle(_pairs(kinds)))):
        turn = number + number // len(ways)
        (sparsity, selector), form = ways[turn % len(ways)]
        swizzle = (0, 32, 64, 128)[(number + number // 4 + turn // 8) % 4]
        k = (512 if sparsity else 256) // bits
        yield Mma(64, n, k, accumulator, a, b, form, sparsity, selector, swizzle)


OF_A_WARPGROUP = [
    *(list(_of_a_warpgroup("f32", kinds)) for kinds in ("f16", "bf16", "tf32", "e4m3|e5m2")),
    *(list(_of_a_warpgroup("f16", kinds)) for kinds in ("f16", "e4m3|e5m2")),
    *(list(_of_a_warpgroup("s32", kinds)) for kinds in ("s8|u8", "b1")),
]
A_BYTES, B_BYTES = 8 << 10, 32 << 10


def _warpgroup_arm(number, product):
    def rust(kind):
        return {"s8": "i8", "f16": kind, "bf16": kind, "u8": kind}.get(kind, kind.capitalize())

    a = "get::<[u32; 4]>(x)" if "registers" in product.form else "Transposed(a)" if "both" in product.form else "a"
    a = f"Sparse::<_, {product.selector}>({a}, x[4])" if product.sparsity else a
    b = "Transposed(b)" if "transposed" in product.form else "b"
    call, count = ("mma_f16_totals", product.n // 4) if product.accumulator == "f16" else ("mma", product.n // 2)
    return f"{number} => run(c, {a}, |c, a| {call}::<{rust(product.a)}, {rust(product.b)}, {count}>(c, a, {b}, true)),"


def warpgroup_source(products):
    """Writes a kernel in which each block runs the `wgmma` of its number.

    A thread's `x` has its registers of A and its metadata.
    """
    words = (A_BYTES + B_BYTES) // 4
    return f"""{_READING}
    unsafe fn run<T: Total, A, const COUNT: usize>(c: &mut [u32], a: A, product: impl Fn(&mut [T; COUNT], A)) {{
        let mut totals = get(c);
        hold(&mut totals);
        wgmma_fence();
        product(&mut totals, a);
        wgmma_commit_group();
        wgmma_wait_group::<0>();
        hold(&mut totals);
        put(totals, c);
    }}

    #[kernel] #[launch_bounds(128)]
    unsafe fn products(images: &[[u32; {words}]], offsets: &[[[u32; 3]; 2]], x: &[[u32; 5]], c: &mut [[u32; 128]]) {{
        static mut IMAGE: SharedArray<u32, {words}, 1024> = SharedArray::UNINIT;
        let (block, x, c) = (thread::blockIdx_x() as usize, &x[thread::index_1d()], &mut c[thread::index_1d()]);
        (thread::threadIdx_x() as usize..{words}).step_by(128).for_each(|i| IMAGE[i] = images[block][i]);
        barrier::fence_proxy_async_shared_cta();
        thread::sync_threads();
        let [a, b] = [0, 1].map(|n| {{
            let [leading, stride, swizzle] = offsets[block][n];
            matrix_descriptor((&raw const IMAGE).cast::<u8>().add({A_BYTES} * n), leading, stride, swizzle)
        }});
        match block {{ {" ".join(itertools.starmap(_warpgroup_arm, enumerate(products)))} _ => {{}} }}
    }}"""
