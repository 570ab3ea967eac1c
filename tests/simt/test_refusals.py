"""Source that cannot run on a device gets an error at the user's line."""

import platform

import pytest

import rutile
from tests.support import line_of

pytestmark = pytest.mark.needs_rust


def refusal(source):
    with pytest.raises(rutile.CompileError) as caught:
        rutile.compile(source)
    assert f"source.rs:{line_of(source, '// here')}:" in str(caught.value)
    return str(caught.value)


def test_rustcs_own_diagnostics_come_through_every_time():
    source = "#[kernel]\nfn k(y: &mut [f32]) {\n    y[thread::index_1d()] = 1u32; // here\n}"
    message = refusal(source)
    assert "error[E0308]: mismatched types" in message
    assert refusal(source) == message


HOST_ONLY = {
    "let v = vec![1u32; n]; v[n / 2]": "heap allocation",
    "Box::leak(Box::new(n as u32)) as *mut u32 as u32": "heap allocation",
    'format!("{n}").len() as u32': "heap allocation",
    'std::fs::File::open("x").is_ok() as u32': "I/O",
    "std::time::Instant::now().elapsed().subsec_nanos()": "operating system",
    'unsafe extern "C" { safe fn missing(n: usize) -> u32; } missing(n)': "`missing`, a symbol that nothing defines",
    'unsafe extern "C" { safe static ELSEWHERE: u32; } ELSEWHERE': "`ELSEWHERE`, a symbol that nothing defines",
    'unsafe { core::arch::asm!("nop") }; 1': "inline assembly",
    (
        "thread_local!(static X: core::cell::Cell<u32> = const { core::cell::Cell::new(1) }); X.replace(n as u32)"
    ): "thread-local",
}
if platform.machine() == "x86_64":
    HOST_ONLY["unsafe { core::arch::x86_64::_rdtsc() as u32 }"] = "an x86 instruction"


@pytest.mark.parametrize("code", HOST_ONLY)
def test_host_code_is_named_with_the_calls_that_reach_it(code):
    message = refusal(
        f"fn inner(n: usize) -> u32 {{\n {code} // here\n}}\nfn outer(n: usize) -> u32 {{ inner(n) + 1 }}\n"
        "#[kernel] fn k(n: usize, y: &mut [u32]) { y[thread::index_1d()] = outer(n); }"
    )
    assert HOST_ONLY[code] in message
    chain = message.partition("the calls that lead there")[2]
    assert (
        chain.index("kernels::k at source.rs:5")
        < chain.index("kernels::outer at source.rs:4")
        < chain.index("kernels::inner")
    )


def test_host_code_that_no_kernel_reaches_is_fine():
    kernels = rutile.compile('pub fn host() -> String { format!("{:?}", std::env::args()) }\n#[kernel] fn k() {}')
    assert ".entry k" in kernels.k.ptx()


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ("fn k(x: &f32) {}", "`x` cannot be passed .* references only as slice parameters"),
        ("fn k(x: Option<&mut [f32]>) {}", r"holds `&mut \[f32\]`"),
        ("fn k(x: &[&str]) {}", "holds `&str`"),
        ("fn k(x: fn()) {}", "`x` cannot be passed"),
        ("fn k(x: &[core::cell::Cell<u32>]) {}", "threads could race"),
        ("fn k(x: Vec<f32>) {}", "not plain data"),
        ("fn k(x: ThreadIndex) {}", "not plain data"),
        ("fn k(x: Option<DisjointSlice<f32>>) {}", "not plain data"),
        ("fn k(x: [f32; 2000]) {}", "8000 bytes"),
        ("fn k(x: impl Copy) {}", "impl Trait"),
        ("fn k() -> u32 { 1 }", "returns nothing"),
        ("struct K;", "goes on a function"),
        ("#[launch_bounds(2048)] fn k() {}", "from 1 to 1024"),
        ("#[launch_contract(domain = 1)] fn k() {}", "either `block` or"),
        ("#[launch_contract(domain = 1, domain = 2)] fn k() {}", "given twice"),
        ("#[launch_contract(domain = 1, blocks = 3)] fn k() {}", "`blocks` is not one of the keys"),
        ("#[launch_contract(domain = 1, block = (8, 8, 1))] fn k() {}", "outside `domain = 1`"),
        ("#[launch_bounds(32)] #[launch_contract(domain = 1, block = (64, 1, 1))] fn k() {}", "1 to 32 threads"),
        ("#[launch_contract(domain = 1, block = (8, 1, 1), requires = (m > 1))] fn k(n: u32) {}", "`m` in `requires`"),
        ("#[launch_contract(domain = 2, block = (8, 8, 1))] fn k(y: DisjointSlice<u8>) {}", "index space of `y`"),
        ('fn k() { gpu_printf!("{} {}", 1); }', "takes 2 arguments"),
        (
            "fn k(y: &mut [u32]) { let a = SharedArray::<u32, 4>::UNINIT; y[thread::index_1d()] = a[1]; }",
            "only initialise a `static mut`",
        ),
        (
            (
                "unsafe fn k(i: usize) { static mut S: SharedArray<f32, 60000> = SharedArray::UNINIT; "
                "unsafe { S[i] = 1.0 } }"
            ),
            "240000 bytes, and no GPU gives a block more than",
        ),
    ],
)
def test_bad_kernels(item, message):
    with pytest.raises(rutile.CompileError, match=message) as caught:
        rutile.compile(f"\n#[kernel] {item}")
    assert "source.rs:2:" in str(caught.value)


def test_a_kernel_that_needs_a_newer_gpu_says_so():
    kernel = rutile.compile(
        "#[kernel] #[launch_contract(domain = 1, block = (1, 1, 1), min_compute_capability = (9, 0))] fn k() {}"
    ).k
    assert ".target sm_90" in kernel.ptx("sm_90")
    with pytest.raises(rutile.CompileError, match=r"needs sm_90 .* the target is sm_80"):
        kernel.ptx("sm_80")
    with pytest.raises(rutile.SetupError, match=r"unknown architecture 'sm_60'; the choices are sm_75"):
        kernel.ptx("sm_60")


def test_a_compile_that_runs_away_is_stopped_in_time(monkeypatch):
    rutile.compile("")
    monkeypatch.setenv("RUTILE_COMPILE_SECONDS", "2")
    with pytest.raises(rutile.CompileError, match="limit of 2 s; RUTILE_COMPILE_SECONDS"):
        rutile.compile("#![allow(long_running_const_eval)] const N: u64 = loop {}; #[kernel] fn k() { assert!(N > 0) }")


def test_a_compile_that_runs_away_is_stopped_in_memory(monkeypatch):
    rutile.compile("")
    monkeypatch.setenv("RUTILE_COMPILE_MEGABYTES", "600")
    with pytest.raises(rutile.CompileError, match="limit of 600 MB; RUTILE_COMPILE_MEGABYTES"):
        rutile.compile("static BIG: [u64; 1 << 28] = [1; 1 << 28]; #[kernel] fn k(i: usize) { assert!(BIG[i] > 1) }")
