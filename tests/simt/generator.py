"""Makes random Rust functions from a number to a number. Some of them panic for some inputs."""

import random

INTEGERS = [f"{sign}{bits}" for sign in "iu" for bits in (8, 16, 32, 64, 128)]
FLOATS = ["f32", "f64"]


class Generator:
    def __init__(self, seed, flushes=False):
        """With `flushes`, a subnormal result becomes zero, as it does on some Vulkan devices."""
        self.random, self.flushes = random.Random(seed), flushes
        self.variables = []

    def function(self, name):
        """Writes a function whose result depends on every variable that it declares."""
        self.variables = [("x", "u64")]
        body = [self.statement(2) for _ in range(self.random.randint(4, 8))]
        results = [
            f"if {v}.is_nan() {{ 1 }} else {{ ({v} + 0.0).to_bits() as u64 }}" if t in FLOATS else f"{v} as u64"
            for v, t in self.variables
        ]
        digest = f"[{', '.join(results)}].into_iter().fold(0u64, |a, b| a.rotate_left(9) ^ b)"
        return f"pub fn {name}(mut x: u64) -> u64 {{\n" + "".join(f"    {line}\n" for line in (*body, digest)) + "}\n"

    def statement(self, depth, may_declare=True):
        choice = self.random.random()
        if may_declare and choice < 0.5:
            name, kind = f"v{len(self.variables)}", self.random.choice(INTEGERS + FLOATS * 2)
            text = f"let mut {name}: {kind} = {self.value(kind, 3)};"
            self.variables.append((name, kind))
            return text
        if depth == 0 or choice < 0.7:
            name, kind = self.random.choice(self.variables)
            return f"{name} = {self.value(kind, 2)};"
        first, second = (self.statement(depth - 1, may_declare=False) for _ in range(2))
        return self.random.choice(
            [
                f"if {self.test(2)} {{ {first} }} else {{ {second} }}",
                f"for _ in 0..{self.value('u8', 1)} % 6 {{ {first} if {self.test(1)} {{ break; }} {second} }}",
                f"for k in (0..9u64).step_by({self.value('u8', 1)} as usize % 3 + 1) {{ x ^= k; {first} }}",
                f"match {self.value('u8', 1)} % 5 {{ 0 => {{ {first} }} 1 | 3 => {{ {second} }} _ => {{}} }}",
            ]
        )

    def test(self, depth):
        """Writes a condition."""
        kind = self.random.choice(INTEGERS + FLOATS)
        text = (
            f"({self.value(kind, depth)}) {self.random.choice(['<', '<=', '==', '!=', '>'])} "
            f"({self.value(kind, depth)})"
        )
        if depth and self.random.random() < 0.3:
            return f"({text}) {self.random.choice(['&&', '||', '^'])} ({self.test(0)})"
        return text

    def value(self, kind, depth):
        """Writes an expression of the type `kind`, nested at most `depth` deep."""
        pick = self.random.choice
        if depth == 0:
            if self.random.random() < 0.75:
                return f"({pick(self.variables)[0]} as {kind})"
            return f"({pick(['0.1', '2.5', '-1e-3', '3e30'] if kind in FLOATS else ['0', '1', '3', '100'])}{kind})"
        a, b, other = self.value(kind, depth - 1), self.value(kind, depth - 1), pick(INTEGERS + FLOATS)
        forms = [
            f"({self.value(other, depth - 1)} as {kind})",
            f"(if {self.test(0)} {{ {a} }} else {{ {b} }})",
            f"[{a}, {b}, {kind}::MAX, {kind}::MIN][{self.value('u8', 0)} as usize % {pick([4] * 12 + [5])}]",
            f"(|p: {kind}| p * {b})({a})",
        ]
        if kind in FLOATS:
            forms += [f"({a} {op} {b})" for op in "+-*/%"] + [f"({a}.{m}({b}) + 0.0)" for m in ("min", "max")]
            forms += [f"{a}.{pick(['abs', 'sqrt', 'floor', 'ceil', 'round', 'trunc'])}()", f"{a}.mul_add({b}, {a})"]
        else:
            forms += [f"({a} {op} {b})" for op in "+-*&|^"] + [
                f"({a} {pick('/%')} {pick([b, f'({b} | 1)', f'({b} | 1)'])})"
            ]
            forms += [f"{a}.{pick(['saturating_add', 'saturating_sub', 'saturating_mul', 'min', 'max'])}({b})"]
            forms += [
                f"{a}.{pick(['checked_add', 'checked_mul', 'checked_div', 'checked_rem_euclid'])}({b}).unwrap_or(7)"
            ]
            forms += [f"{a}.{pick(['wrapping_shl', 'wrapping_shr', 'rotate_left'])}({b} as u32)"]
            forms += [
                f"({a}.{pick(['count_ones', 'leading_zeros', 'trailing_zeros', 'swap_bytes', 'reverse_bits'])}() as "
                f"{kind})"
            ]
        if self.flushes and kind in FLOATS:
            flush = f"|r: {kind}| if r.abs() < {kind}::MIN_POSITIVE {{ 0{kind}.copysign(r) }} else {{ r }}"
            return f"({flush})({pick(forms)})"
        return pick(forms)
