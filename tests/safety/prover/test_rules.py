"""The prover follows the grid's barrier, tables, bits, divisions, planes and slices, and refuses their near misses."""

import re
import warnings

import numpy as np
import pytest

import rutile
from tests.safety.prover import KERNELS
from tests.support import dev, panics, verdicts

PRELUDE = """use thread::*;
use atomic::AtomicOrdering::*;
use cuda_device::grid;
fn own() -> usize { index_1d().get() }
fn all() -> usize { gridDim_x() as usize * blockDim_x() as usize }
fn lane() -> usize { threadIdx_x() as usize }
fn churn(s: &mut [u32]) { if let [first, rest @ ..] = s { churn(rest); *first += 1; churn(rest) } }
fn total(s: &[u32]) -> u32 { if let [first, rest @ ..] = s { total(rest) * first + total(rest) } else { 1 } }
fn halve(v: &mut u32, n: usize) { if n > 0 { halve(v, n / 2); *v /= 2; halve(v, n / 3) } }
fn keep<'a>(s: &'a mut [u32], to: &mut Option<&'a mut u32>) {
    if s.len() > 1 { keep(&mut s[1..], to); core::hint::black_box(0); } else { *to = s.first_mut() }
}
fn spread(v: usize) -> usize { let v = (v | v << 4) & 0x0f0f; let v = (v | v << 2) & 0x3333; (v | v << 1) & 0x5555 }
const SHIFTS: [isize; 5] = [0, 1, 0, -1, 2];
const ORDER: [[u8; 8]; 2] = [[3, 0, 6, 1, 7, 5, 2, 4], [3, 0, 6, 1, 7, 5, 3, 4]];
"""
STAGE = "let s = shared!([u32; 1024]); let t = lane();"
RACES, UNPROVEN = "refused: threads race", "refused: cannot prove"

# Each has a body, a change that makes it race, and what is said of that.
PAIRS = {
    "grid_barrier": ("y[own()] = 1; grid::sync(); assert!(y[own() + 1] > 0)", "grid::sync", "sync_threads", RACES),
    "grid_barrier_in_a_loop": (
        "for _ in 0..n { let v = y[own() + 1]; grid::sync(); y[own()] = v; grid::sync() }",
        "v; grid::sync()",
        "v; sync_threads()",
        RACES,
    ),
    "grid_until_converged": (
        "loop { if own() == 0 { y[0] /= 2 } grid::sync(); if y[0] == 0 { break } grid::sync() }",
        "if y[0] == 0",
        "if y[0] == blockIdx_x()",
        "refused: cannot prove that all threads of a grid",
    ),
    "atomic_flag": (
        "let c = shared!(BlockAtomicU32); "
        "loop { c.fetch_add(1, Relaxed); sync_threads(); if c.load(Relaxed) > 99 { break } sync_threads() } "
        "y[own()] = 1",
        "} sync_threads() }",
        "} }",
        "refused: cannot prove that all threads of a block",
    ),
    "table_of_shifts": (
        "let i = own(); if i < n { for q in 0..5 { y[q * n + (i + n).wrapping_add_signed(SHIFTS[q]) % n] = x[q] } }",
        "SHIFTS[q]",
        "SHIFTS[i % 5]",
        RACES,
    ),
    "table_that_permutes": ("y[own() / 8 * 8 + ORDER[0][own() % 8] as usize] = 1", "ORDER[0]", "ORDER[1]", RACES),
    "local_table": (
        "let at = [2 * n, 0, n]; if own() < 3 * n { y[at[own() % 3] + own() / 3] = 1 }",
        "[2 * n,",
        "[2 * n - 1,",
        RACES,
    ),
    "bit_reversal": ("if own() < 256 { y[(own() as u32).reverse_bits() as usize >> 24] = 1 }", "24", "25", RACES),
    "gray_code": ("y[own() ^ own() >> 1] = 1", "^", "|", RACES),
    "morton_code": (
        "let (r, c) = (index_2d_row(), index_2d_col()); if r < 256 && c < 256 { y[spread(r) << 1 | spread(c)] = 1 }",
        "<< 1",
        "<< 2",
        "refused",
    ),
    "butterfly": (
        "assert!(n.is_power_of_two()); let j = 2 * own() - (own() & (n - 1)); y.swap(j, j + n)",
        "j + n",
        "j + 2 * n",
        RACES,
    ),
    "merged_signs": (
        "let (r, c) = (index_2d_row() as i32 - 1, index_2d_col() as i32 - 1); "
        "if r >= 0 && c >= 0 && c < 9 { y[(r * 9 + c + 1) as usize] = 1 }",
        "c >= 0",
        "c >= -1",
        RACES,
    ),
    "flat_index": (
        "let (i, m) = (own(), x.len()); y[((i / (n * m) + 1) * (m + 2) + i / n % m + 1) * (n + 2) + i % n + 1] = 1",
        "(n * m)",
        "(2 * n * m)",
        RACES,
    ),
    "red_and_black": (
        "let (i, c, r) = (own(), own() % n, own() / n); "
        "if c > 0 && c + 1 < n && (c + r) % 2 == 0 { y[i] = y[i + 1] + y[i + n] }",
        "c > 0 && c + 1 < n && ",
        "",
        RACES,
    ),
    "first_and_last_row": (
        "if own() < n { y[own()] = 0; y[(x.len() - 1) * n + own()] = 0 }",
        "* n + own()",
        "* n + own() + 1",
        RACES,
    ),
    "diagonal": (
        "let m = &mut y[blockIdx_x() as usize * n * n..][..n * n]; let t = lane(); "
        "for k in 0..n { if t > k && t < n { m[t * n + k] /= m[k * n + k] } }",
        "t > k",
        "t >= k",
        RACES,
    ),
    "even_shares": ("for j in own() * n / all()..(own() + 1) * n / all() { y[j] += 1 }", "+ 1)", "+ 2)", RACES),
    "chunks_as_planes": (
        "for plane in y.chunks_mut(n) { if own() < plane.len() { plane[own()] += 1 } }",
        "plane[own()]",
        "plane[own() / 2]",
        RACES,
    ),
    "reversal_of_any_size": (
        "assert!(n.is_power_of_two()); if own() < n { y[own().reverse_bits() >> (64 - n.ilog2())] = 1 }",
        "own() < n",
        "own() <= n",
        RACES,
    ),
    "table_by_value": (
        "for (k, at) in ORDER[0].into_iter().enumerate() "
        "{ y[own() * 8 + at as usize] = (x[k] as f32).sin().exp().ln().cos().tan().powf(0.3) as u32 }",
        "own() * 8",
        "own() * 7",
        "refused",
    ),
    "reversal_behind_a_range": (
        "let (i, k) = (own() as u32, n as u32); "
        "if k > 0 && k < 20 && i < 1 << k { y[(i.reverse_bits() >> (32 - k)) as usize] = i }",
        "i < 1",
        "i <= 1",
        RACES,
    ),
    "return_outside_a_range": ("if n == 0 || n >= 20 { return } y[own()] = 1", "own()", "own() / 2", RACES),
    "barrier_behind_a_range": (
        "if n == 0 || n >= 20 { return } if n > 3 { sync_threads() } y[own()] = 1",
        "n > 3",
        "n > own()",
        "refused: this barrier is reached by only some",
    ),
    "triangle": (
        "let (r, c) = (index_2d_row(), index_2d_col()); if c <= r && r < n { y[r * (r + 1) / 2 + c] = 1 }",
        "c <= r ",
        "c <= r + 1 ",
        RACES,
    ),
    "ghost_rows": (
        "let (i, w) = (own() + 1, n + 2); if i <= n { y[i * w] = y[w + i] }",
        "w + i",
        "w + i + 2",
        RACES,
    ),
    "list_that_grows": (
        "let mut at = own() * n; for k in 0..n { if x[k] != 7 { y[at] = 1; at += 1 } }",
        "own() * n",
        "own() * (n / 2)",
        "refused",
    ),
    "grid_stride_iterator": ("for v in y.iter_mut().skip(own()).step_by(all()) { *v += 1 }", "all()", "3", RACES),
    "planes": (
        "let i = own(); if i < n { " + "".join(f"y[{j} * n + i] += {j + 1}; " for j in range(60)) + "}",
        "y[47 * n + i]",
        "y[47 * n + i + 1]",
        RACES,
    ),
    "index_through_nested_loops": (
        "let mut at = own() * n * n * x.len(); for _ in 0..n { for _ in 0..n { for v in x { y[at] += v; at += 1 } } }",
        "_ in 0..n { for v",
        "_ in 0..n + 1 { for v",
        "refused",
    ),
    "three_buffers": (
        "let (s, t) = (shared!([[u32; 1025]; 3]), lane()); let (mut p, mut q, mut r) = (0, 1, 2); "
        "for _ in 0..n { s[r][t] = s[p][t + 1] + s[q][t + 1] + 1; sync_threads(); (p, q, r) = (q, r, p) } "
        "y[own()] = s[0][t]",
        "(0, 1, 2)",
        "(0, 0, 2)",
        RACES,
    ),
    "three_way_comparison": (
        "y[(2 * own()).wrapping_add_signed((own() as i32 - 5).cmp(&0) as isize * 2 + 2)] = 1",
        "* 2 + 2",
        "* -2 + 2",
        RACES,
    ),
    "array_of_slices": (
        "let (a, b) = y.split_at_mut(n); if own() < n { [a, b][x[own()] as usize][own()] = 1 }",
        "[a, b][x[own()] as usize][own()]",
        "[a, b][x[own()] as usize][own() / 2]",
        UNPROVEN,
    ),
    "array_of_shared_buffers": (
        "let (s, t) = ([shared!([u32; 1025]), shared!([u32; 1025])], lane()); "
        "for k in 0..n { s[(k + 1) % 2][t] = s[k % 2][t + 1] + 1; sync_threads() } y[own()] = s[0][t]",
        "(k + 1)",
        "(k + n)",
        RACES,
    ),
    "vote_on_a_reduction": (
        "while warp::any(warp::reduce_max_f32(y[own()] as f32) > 9.0) { y[own()] /= 2 }",
        "warp::any",
        "",
        "refused: cannot prove that all threads of a warp",
    ),
    "recursion_in_a_row": ("churn(&mut y[own() * n..][..n])", "[..n]", "[..n + 1]", UNPROVEN),
    "recursion_in_an_element": ("halve(&mut y[own()], n)", "own()", "own() / 2", UNPROVEN),
    "pieces_of_a_row": (
        "for part in y[own() * n..][..n].split_mut(|v| *v == 0) { part.iter_mut().step_by(2).for_each(|v| *v += 1) }",
        "own() * n",
        "own()",
        "refused",
    ),
    "a_row_until_the_barrier": (
        f"{STAGE} churn(&mut s[t * n..][..n]); sync_threads(); y[own()] = total(&s[..n * 2])",
        "sync_threads();",
        "",
        UNPROVEN,
    ),
    "a_row_kept_past_the_barrier": (
        f"{STAGE} let (mut kept, (low, high)) = (None, s.split_at_mut(t * n)); keep(&mut high[..n], &mut kept); "
        "sync_threads(); kept.map(|v| *v += 1); y[own()] = low.len() as u32",
        "low.len() as u32",
        "*low.last().unwrap_or(&0)",
        UNPROVEN,
    ),
    "a_row_used_around_a_barrier": (
        f"{STAGE} fn work(row: &mut [u32]) {{ sync_threads(); churn(row) }} "
        "work(&mut s[t * n..][..n]); sync_threads(); y[own()] = s[0]",
        "; sync_threads(); y",
        "; y",
        UNPROVEN,
    ),
}

# None of these races, and none can be proven.
REASONS = {
    "the_first_ticket": (
        "if shared!(BlockAtomicU32).fetch_add(1, Relaxed) == 0 { y[0] = lane() as u32 }",
        "whether threads get here depends on data",
    ),
    "a_float": ("y[(own() as f64 * 2.0) as usize] = 1", "a float"),
    "a_shuffled_guard": ("if warp::shuffle_xor(lane() as u32, 1) == 0 && lane() < 32 { y[0] = 1 }", "depends on data"),
    "a_broadcast": ("if warp::shuffle(x[own()], 0) > 0 { y[own()] = warp::ballot(true) }", "make the test a vote"),
    "a_geometric_step": ("let mut at = 2 * own() + 1; while at < n { y[at] = 1; at *= 2 }", "a loop's variable"),
    "a_cube": ("let i = own(); if i < 1000 { y[i * i * i * i + 7 * i * i * i] = 1 }", "products"),
    "a_panic_in_a_branch": (
        "if n > 0 { assert!(own() == 0) } else { assert!(own() == 1) } y[0] = x[own()]",
        "the checks",
    ),
}


def kernel(name, body):
    attribute = "#[cuda_device::cooperative_launch]" if "grid::" in body else ""
    return f"#[kernel] {attribute} fn {name}(n: usize, x: &[u32], y: &mut [u32]) {{\n    {body}\n}}\n"


@pytest.fixture(scope="module")
def found():
    source = PRELUDE + "".join(kernel(name, body) for name, (body, _) in REASONS.items())
    for name, (body, old, new, _) in PAIRS.items():
        assert body.count(old) == 1, name
        source += kernel(name, body) + kernel(f"{name}_broken", body.replace(old, new))
    return verdicts(source)


@pytest.mark.needs_rust
@pytest.mark.parametrize("name", PAIRS)
def test_a_kernel_is_proven_and_its_near_miss_refused(found, name):
    assert found[name].summary in ("proven; launches: 1-D", "proven; launches: 2-D"), found[name].error
    assert found[f"{name}_broken"].summary.startswith(PAIRS[name][3]), found[f"{name}_broken"].error


@pytest.mark.needs_rust
@pytest.mark.parametrize("name", REASONS)
def test_threads_that_do_not_race_are_not_said_to(found, name):
    assert found[name].summary.startswith(UNPROVEN)
    assert REASONS[name][1] in found[name].error


@pytest.mark.needs_rust
def test_no_rule_is_too_generous():
    source = (KERNELS / "unsound_rules.rs").read_text()
    refused = [verdict.kernel for verdict in verdicts(source).values() if verdict.summary.startswith(UNPROVEN)]
    assert sorted(refused) == sorted(re.findall(r"#\[kernel\]\s+(?:#.*\s+)?fn (\w+)", source))


@pytest.fixture(scope="module")
def loading():
    with warnings.catch_warnings(record=True, action="always") as caught:
        return rutile.load(KERNELS / "rules.rs"), [str(each.message) for each in caught]


@pytest.fixture(scope="module")
def kernels(loading):
    return loading[0]


def test_a_kernel_for_one_block_says_so_when_it_loads(loading):
    (message,) = (each for each in loading[1] if "one block" in each)
    assert message.startswith("kernel `forgets_its_block` is proven safe for one block only")


def test_each_thread_sorts_its_row(kernels):
    x = np.random.default_rng(0).integers(1000, size=(96, 70), dtype="u4")
    y = dev(x)
    kernels.sort_rows[3, 32](70, y)
    np.testing.assert_array_equal(y.numpy(), np.sort(x))


def test_a_loop_and_the_data_choose_among_slices(kernels):
    x, favourites = np.random.default_rng(0).random((19, 300), "f4"), np.arange(300, dtype="u4") * 7 % 19
    y = dev(x.copy())
    kernels.share_out(dev(favourites), [y[k] for k in range(19)])
    np.testing.assert_allclose(y.numpy(), x / x.sum(0) * (1 + (favourites == np.arange(19)[:, None])), 1e-6)


def test_blocks_exchange_across_the_barrier_of_the_grid(kernels):
    y = dev(np.arange(8 * 64), "u4")
    kernels.rotate[8, 64](100, 1 << 20, y)
    np.testing.assert_array_equal(y.numpy(), np.roll(np.arange(8 * 64), -100))


@pytest.mark.parametrize("failing", [0, 64, 77])
def test_no_thread_passes_a_barrier_of_the_grid_that_a_panic_has_broken(kernels, failing):
    """The first thread of each block waits for the others. If it is gone, nobody may go on to write."""
    y = dev(np.arange(8 * 64), "u4")
    with panics("stopped"):
        kernels.rotate[8, 64](1, failing, y)
    if failing % 64 == 0:
        np.testing.assert_array_equal(y.numpy(), np.arange(8 * 64))


def test_a_size_that_the_proof_took_to_be_positive_is_checked(kernels):
    y = rutile.zeros((4, 4, 5), "u4")
    with pytest.raises(rutile.LaunchError, match=r"not negative|would wrap"):
        kernels.interior[1, 32](-3, -2, 2, y)
    kernels.interior[1, 32](3, 2, 2, y)
    np.testing.assert_array_equal(y.numpy(), np.pad(np.arange(12).reshape(2, 2, 3), 1))


def test_a_difference_that_the_proof_took_not_to_wrap_names_its_argument(kernels):
    y = rutile.zeros((2, 3), "u4")
    with pytest.raises(rutile.LaunchError, match=r"proven safe only if `n` is at least 1 \(here n = 0\)"):
        kernels.all_but_the_last[1, 2](0, y)
    kernels.all_but_the_last[1, 2](3, y)
    assert y.numpy().tolist() == [[1, 1, 0]] * 2
