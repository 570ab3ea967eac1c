"""Arithmetic that the launch's ranges make cheaper, and that of short integers. It runs against native Rust.

RUTILE_TEST_SEEDS asks for more seeds.
"""

import os
import random
import re

import pytest

from tests.simt.opt.against_native import compare
from tests.simt.opt.loop_generator import PRELUDE

pytestmark = pytest.mark.needs_rust
CASES = [
    *((n, m, 400) for n, m in [(0, 0), (1, 1), (2, 3), (3, 0), (7, 2), (11, 5), (19, 19), (20, 2**32 - 1)]),
    *((n, 3, 400) for n in [2**30, 2**31 - 1, 2**31, 2**32 - 1, 2**32 + 2]),
    *((9, 4, length) for length in [0, 9, 30]),
]
BODIES = {
    "periodic": "for k in 0..6 { mix(a.words[m * n + (i + n + k - 3) % n] as u64); }",
    "euclid": "let (i, n) = (i as i32, n as i32); if i < n { for d in -1..=1 { "
    "mix(a.words[(i + d).rem_euclid(n) as usize] as u64 + ((i + d) % n) as u64); } }",
    "split": "mix((i % n + 9 * (i / n % m) + 81 * (i / (n * m))) as u64);",
    "clamped": "for d in [-2, 1] { mix(a.words[(i as isize + d).clamp(0, n as isize - 1) as usize] as u64); "
    "mix((i as i32 + 5 * d as i32).clamp(0, m as i32 - 1) as u64); }",
    "tested": "let t = a.doubles[i] as f32 * 2.5 - 3.0; "
    "if t < (n - 1) as f32 { mix(a.words[m * n + t as usize + 1] as u64); }",
    "neighbours": "let j = a.words[i] as usize + m; for k in [j + 1, j - 1, j, j - 3] { mix(a.bytes[k] as u64); } "
    "let j = j as i32 - 9; if j > 1 { for k in [j, j - 1, j + 2] { mix(a.words[k as usize] as u64); } }",
    "padded": "for k in 0..n % 32 { let c = a.words[k * m + i] as i32 - 4; "
    "if c >= 0 { mix(a.bytes[k + i] as u64 * a.words[2 * c as usize] as u64); } else if c == -4 { "
    "mix(a.bytes[k * 3] as u64); } }",
    "window": "for s in 0..20 { let mut cost = 0; for k in 0..14 { "
    "cost += a.bytes[i + k].abs_diff(a.bytes[i + n + k + 20 - s]) as u64; } mix(cost); }",
    "updated": "let (mut t, step) = ([1, 2, 3], [n, m, i]); for k in 0..n % 32 { let axis = a.words[k] as usize % 3; "
    "t[axis] += step[axis]; t[2 - axis] -= step[axis]; } mix((t[0] + 3 * t[1] + 9 * t[2]) as u64);",
    "inserted": "let mut t = [99; 4]; for &w in &a.words[i..i + n % 32] { let mut k = 3; "
    "while k > 0 && t[k - 1] > w { t[k] = t[k - 1]; k -= 1; } t[k] = w; } t.map(|w| mix(w as u64));",
    "folded": "mix(a.words[i..n % 32].iter().fold(0, |all, &w| 3 * all + a.bytes[w as usize] as u64));",
    "unrelated": "mix((m.saturating_sub(i) % n + i * m % n + (a.bytes[i] & 31) as usize % n) as u64);",
    "before": "for k in 0..n % 32 { let j = (k + i).wrapping_sub(3); "
    "if j < m { mix(a.bytes[a.words[j] as usize] as u64); } }",
    "lower": "for r in 0..m % 16 { for k in 0..=r { mix(a.words[r * m + k] as u64); } }",
    "causal": "for k in 0..m % 16 { if k < i { mix(a.words[i - k - 1] as u64 + a.bytes[i - k + 2] as u64); } }",
    "triangle": "let mut t = [i as u32; 36]; for r in 0..18 { for k in r + 1..36 { "
    "t[k] = t[k] * 3 + a.bytes[k - r - 1] as u32; mix(t[k] as u64); } }",
    "column": "for k in 0..16 { mix(a.words[k * m + i] as u64); } "
    "for k in 0..16 { mix(a.bytes[(15 - k) * n + i - 1] as u64); }",
    "fields": "let r = a.records[i + m]; if r.tag > 5 { mix(r.low as u64); }",
}
"""Each runs if `i < n`, but for `split`."""
DIVIDENDS = ["i + 1", "i + n - 1", "i + n + 2", "i - 1", "i + m", "2 * i + 1", "n - 1 - i", "i + 2 * n", "i / 2 - 2"]
USES = [
    "({x}) % n",
    "a.words[({x}) % n + m] as usize",
    "(({x}) as i32 % n as i32) as usize",
    "(({x}) as i32).rem_euclid(n as i32) as usize",
    "((({x}) as i64 % n as i64 + n as i64) % n as i64) as usize",
    "({x}) / m + ({x}) / (m * n)",
    "({x}).min(n - 1) + ({x}).max(m)",
    "(({x}) as isize).min(m as isize - 3) as usize",
    "(({x}) as isize / (m as isize - 4)) as usize",
    "(({x}) < m + n) as usize + ((({x}) as isize) < 2) as usize",
    "(({x}) as f32).to_bits() as usize + (({x}) as isize as f64).to_bits() as usize",
    "(({x}) as i32 >= 0 && (({x}) as i32) < m as i32) as usize",
]
SHORT = [
    *(f"({{a}} {sign} {{b}})" for sign in "+-*&|^"),
    *(f"{{a}}.{name}({{b}})" for name in ("min", "max", "saturating_sub", "saturating_add")),
    *("({a}.abs_diff({b}) as {t})", "{a}.wrapping_div({b} | 1)", "{a}.wrapping_rem({b} | 1)", "({a} / 7)"),
    *("({a} >> ({b} & 7))", "({a} << ({b} & 7))", "(if {a} < {b} {{ {b} }} else {{ 3 }})"),
    *("(({a} as f32 * 0.7) as {t})", "({a} as i8 as {t})", "({a} as u8 as {t})"),
    "(0..m % 5).fold({a}, |all, _| all / 3 + {b})",
]


def short(choose, kind, depth):
    if not depth:
        return f"({choose(['a.words[i] * 2477', 'a.words[i + 1] * 9 + 100', 'a.bytes[i]', 'n'])}) as {kind}".join("()")
    return choose(SHORT).format(a=short(choose, kind, depth - 1), b=short(choose, kind, depth - 1), t=kind)


def functions(bodies):
    """The assertion keeps the kernels from being vectorised, which would leave their indices in 64 bits."""
    start = "assert!(a.words.get(i) != Some(&99)); let mut mix = |x: u64| *out = out.wrapping_mul(31).wrapping_add(x);"
    return PRELUDE + "".join(
        f"fn f{number}(i: usize, n: usize, m: usize, a: &Arrays, out: &mut u64) {{\n    {start}\n    {body}\n}}\n"
        for number, body in enumerate(bodies)
    )


@pytest.mark.slow
def test_common_idioms_are_right_and_cheap(monkeypatch):
    bodies = [body if name == "split" else f"if i < n {{ {body} }}" for name, body in BODIES.items()]
    kernels = compare(functions(bodies), range(len(bodies)), CASES, monkeypatch)
    ptx = {name: kernels[f"k{number}"].ptx("sm_90") for number, name in enumerate(BODIES)}
    assert not re.search(r"\b(rem|div)\.[us]", ptx["periodic"] + ptx["euclid"])
    assert "cvt.rzi.u64" not in ptx["tested"]
    assert re.search(r"nc\.b32\s.*\+-4\]", ptx["neighbours"])
    assert len(re.findall(r"\b(?:rem|div)\.[us]", ptx["unrelated"])) >= 3
    assert len(re.findall(r"@%p\d+ ld\.global\.nc", ptx["padded"])) >= 12
    assert not re.search(r"\.[us]16\s", ptx["window"])
    assert ".local" not in ptx["updated"] + ptx["inserted"]
    assert ".local" not in ptx["triangle"] and ptx["triangle"].count("mad.lo") < 200
    assert "ld.global.nc.b16" not in ptx["fields"]


@pytest.mark.parametrize("seed", range(int(os.environ.get("RUTILE_TEST_SEEDS", "1"))))
def test_random_expressions(seed, monkeypatch):
    choose, bodies = random.Random(seed).choice, []
    for kind in ("u8", "i8", "u16", "i16") if seed else ("u8", "i16"):
        values = [choose(USES).format(x=choose(DIVIDENDS)) for _ in range(3)]
        values += [short(choose, kind, depth) for depth in (1, 2, 3)]
        bodies.append("if i < n {\n" + "".join(f"mix(({value}) as u64);\n" for value in values) + "}")
    compare(functions(bodies), range(len(bodies)), CASES, monkeypatch)
