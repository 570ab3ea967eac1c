"""Makes random loops over arrays, each a plain function of its thread, so that native Rust can run it too."""

import random

PRELUDE = """#![allow(unused, unconditional_panic, arithmetic_overflow)]
#[derive(Clone, Copy)]
#[repr(C, align(16))]
pub struct Record { tag: u8, low: u16, word: u32, wide: u64 }
pub struct Arrays<'a> { bytes: &'a [u8], words: &'a [u32], doubles: &'a [f64], records: &'a [Record] }
"""
KERNEL = """#[kernel]
fn k{number}(n: usize, m: usize, bytes: &[u8], words: &[u32], doubles: &[f64], records: &[Record], out: &mut [u64]) {{
    let i = {index};
    if i < out.len() {{
        f{number}(i, n, m, &Arrays {{ bytes, words, doubles, records }}, &mut out[i]);
    }}
}}
"""
INDICES = [
    "thread::index_1d().get()",
    "(thread::blockIdx_x() * thread::blockDim_x() + thread::threadIdx_x()) as usize",
    "(thread::blockIdx_x() * thread::blockDim_x() + thread::threadIdx_x()) as i32 as usize",
]
LOOPS = [
    "for {k} in 0..n {{ {body} }}",
    "for {k} in i..n + m {{ {body} }}",
    "for {k} in (i..n).step_by(m + 1) {{ {body} }}",
    "for {k} in (0..n).step_by(3) {{ {body} }}",
    "for {k} in (2..40).step_by(8) {{ {body} }}",
    "for {k} in (0..n).rev() {{ {body} }}",
    "for {k} in m..=n {{ {body} }}",
    "for {k} in 0..3 {{ {body} }}",
    "for {k} in -2..n as i32 {{ let {k} = ({k} + i as i32 + m as i32) as usize; {body} }}",
    "for {k} in (a.bytes[i] as u32..a.words[i] + n as u32).step_by(4) {{ let {k} = {k} as usize; {body} }}",
    "for {k} in (u32::MAX - n as u32..u32::MAX).step_by(5) {{ let {k} = !{k} as usize; {body} }}",
    "let mut {k} = i; while {k} < n {{ {body} {k} += m + 1; }}",
    "let mut {k} = i; loop {{ {body} {k} += 2; if {k} >= n {{ break; }} }}",
    "let mut t = [0; 70]; for {k} in 0..n {{ for j in 0..70 {{ t[j] = t[j] * 3 + (*out >> j % 9); }} {body} }}"
    "*out ^= t.iter().fold(0, |all, each| all * 5 + each);",
    "for &{k} in &a.words[i..i + n] {{ let {k} = {k} as usize; {body} }}",
    "for (&{k}, r) in a.bytes[m..].iter().zip(a.records).take(n).rev() {{ let {k} = {k} as usize + r.tag as usize; "
    "{body} }}",
    "for {k} in -(m as i32)..=n as i32 {{ let {k} = ({k} + i as i32).max(0) as usize; {body} }}",
    "for {k} in 0..20 {{ {body} }}",
    "for &{k} in a.words[i..i + 3 * n].iter().step_by(m + 1) {{ let {k} = {k} as usize; {body} }}",
    "for (j, &{k}) in a.words.iter().enumerate().skip(i * m).take(n) {{ let {k} = {k} as usize + j % 2; {body} }}",
    "for {k} in (i % 8..19).step_by(8) {{ {body} }}",
    "let mut t = [[1u32, 2], [3, 4]]; for {k} in i..=n {{ t[{k} % 2][*out as usize % 2] += {k} as u32; {body} }}"
    "*out ^= u64::from(t[i % 2][0] * 9 + t[1][1]);",
]
COUNTING_LOOPS = [
    "for {k} in 0..{end} {{ {body} }}",
    "for {k} in 1..={end} {{ let {k} = {k} - 1; {body} }}",
    "for {k} in (0..{end}).rev() {{ {body} }}",
    "for {k} in (0..2 * ({end})).step_by(2) {{ let {k} = {k} / 2; {body} }}",
    "for {k} in -1..({end}) as i32 - 1 {{ let {k} = ({k} + 1) as usize; {body} }}",
    "for ({k}, _) in table[..{end}].iter().enumerate() {{ {body} }}",
    "for {k} in (0..).take_while(|&each| each < {end}) {{ {body} }}",
    "{{ let mut next = 0; while next < {end} {{ let {k} = next; next += 1; {body} }} }}",
    "{{ let mut left = {end}; while left != 0 {{ left -= 1; let {k} = left; {body} }} }}",
    "{{ let mut next = 0; loop {{ if next >= {end} {{ break; }} let {k} = next; next += 1; {body} }} }}",
    "{{ let mut bit = 1usize; while bit < 1 << ({end}) {{ let {k} = bit.ilog2() as usize; bit <<= 1; {body} }} }}",
    "{{ let mut all = 0..{end}; while let Some({k}) = all.next() {{ {body} }} }}",
]
"""Each runs its body once for every number below `end`, and allows `break` and `continue` in it."""
READS = [
    "a.bytes[{}] as u64",
    "a.words[{}] as u64",
    "a.words[{}] as u64",
    "a.doubles[{}].to_bits()",
    "{{ let r = a.records[{}]; r.tag as u64 + r.low as u64 * r.word as u64 + r.wide }}",
    "a.words.get({}).map_or(5, |&w| w as u64)",
]


class Generator:
    def __init__(self, seed):
        self.random = random.Random(seed)

    def function(self, number, form):
        """Writes a function around the loop `LOOPS[form]`, or with no loop if `form` is past the last.

        Each iteration updates `out`, which so shows how far a thread came before any panic.
        """
        if form < len(LOOPS):
            body = self.loop(["i"], LOOPS[form])
        else:
            body = " ".join(self.mix(self.random.choice(READS[:4]).format("i")) for _ in range(2))
        return f"fn f{number}(i: usize, n: usize, m: usize, a: &Arrays, out: &mut u64) {{\n    {body}\n}}\n"

    @staticmethod
    def kernel(number):
        """Writes the kernel that calls the function of the same number."""
        return KERNEL.format(number=number, index=INDICES[number % len(INDICES)])

    def loop(self, names, form):
        name = f"k{len(names)}"
        statements = (self.statement([*names, name]) for _ in range(self.random.choice([1, 1, 2])))
        return form.format(k=name, body="\n        ".join(statements))

    def statement(self, names):
        choice = self.random.random()
        if choice < 0.15 and len(names) < 3:
            return self.loop(names, self.random.choice([each for each in LOOPS if "let mut t" not in each]))
        if choice < 0.25:
            return f"if {self.read(names)} % 11 == 0 {{ break; }} {self.mix(self.read(names))}"
        if choice < 0.35:
            return f"if {self.index(names)} < n {{ {self.mix(self.read(names))} }}"
        if choice < 0.45:
            return self.mix(f"({self.index(names)}) as u64 / (m as u64 + 1) + {self.read(names)}")
        if choice < 0.6:  # Neighbours, whose checks become one.
            array, near = self.random.choice(READS[:4]), ["", " + 1", " + m", " + m + 1", " + n * m + 2", " - 1"]
            index = self.index(names)
            return self.mix(" ^ ".join(f"({array.format(index + each)})" for each in self.random.sample(near, 4)))
        return self.mix(self.read(names))

    def mix(self, value):
        return f"*out = out.wrapping_mul(31).wrapping_add({value});"

    def read(self, names):
        return "(" + self.random.choice(READS).format(self.index(names)) + ")"

    def index(self, names):
        """Writes an index from the induction variables in `names`. It may be out of bounds."""
        k, other = names[-1], self.random.choice(names)
        forms = [
            *(k, f"{other} * n + {k}", f"{k} * m + {other}", f"n + m - {k}", f"{k} + {other} - m", f"{k} * {k} / 4"),
            *(f"({k} as u32 * m as u32 + 1) as usize", f"({k} << 31 | {other}) >> 30", f"({k} ^ n).min(m + 90)"),
            *(f"a.words[{k}] as usize", f"a.bytes[{k} + {other}] as usize + m", f"a.words[{k}] as usize * n"),
            *(
                f"usize::saturating_sub({k}, m).min(n - 1)",
                f"({k} + {other}) % (n + 1)",
                f"({k} as i32 - m as i32) as usize",
            ),
            *(f"if {k} == 0 {{ n - 1 }} else {{ {k} - 1 }}", f"({k} as f32 * 1.5 - 2.0).min(n as f32) as usize"),
            *(f"Some(({k} as f32 * {scale}) as usize).filter(|&j| j < n).unwrap_or(1)" for scale in (0.7, 1e9)),
        ]
        return f"({self.random.choice(forms)})"
