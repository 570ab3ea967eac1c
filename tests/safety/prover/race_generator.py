"""Makes random SIMT kernels over `&mut` slices and shared memory. Some race, and some do not.

Each array has an access pattern: an index that keeps threads apart in some launches. Most accesses follow it, some
miss it by a little, and a barrier lets the patterns change. So many kernels are right, and many are nearly right.
"""

import random
import re
from typing import NamedTuple

from tests.simt.opt import loop_generator

LENGTH = 1 << 14
"""The length of the arrays that the kernels take."""
SHARED_LENGTH = 1024
PARAMETERS = {
    "n": "usize",
    "m": "usize",
    "w": "usize",
    "table": "&[u32]",
    "a": "&mut [u32]",
    "b": "&mut [u32]",
    "c": "&mut [u32]",
    "sink": "&[DeviceAtomicU32]",
    "view": "View2D<u32>",
    "matrix": "ViewMut2D<u32>",
    "counts": "&[BlockAtomicU32]",
    "wrapped": "&[core::mem::ManuallyDrop<BlockAtomicU32>]",
    "reals": "&[f32]",
    "bytes": "&[u8]",
    "mask": "&[bool]",
    "codes": "&[u32]",
    "choices": "&[Choice]",
    "doubles": "&[f64]",
    "records": "&[Record]",
    "out": "&mut [u64]",
}
"""A kernel takes those that it names. `w` bounds no loop, so it can be large enough to make an index wrap. `mask` has
the bits of `bytes`, and `choices` those of `codes`. `sink` has the sum of the results, and counts failed `expect`s."""
PRELUDE = (
    loop_generator.PRELUDE
    + """use cuda_device::atomic::AtomicOrdering::Relaxed;
use cuda_device::cooperative_groups::{ops, this_thread_block, warp_reduce};
use cuda_device::thread::*;

#[derive(Clone, Copy)]
#[repr(u32)]
enum Choice { First, Second, Third }
#[derive(Clone, Copy)]
#[repr(usize)]
enum Source { Nothing, Number(usize), Entry(&'static u32) }
#[derive(Clone, Copy)]
#[repr(u8)]
enum Mixed { Count(u8), Flag(bool) }

fn put(array: &mut [u32], index: usize, value: u32) { array[index] = value; }
fn wait() { sync_threads(); }
fn expect(sink: &[DeviceAtomicU32], holds: bool) { if !holds { sink[1].fetch_add(1, Relaxed); } }
fn churn(part: &mut [u32], seed: u32) {
    if let Some((first, rest)) = part.split_first_mut() {
        let middle = rest.len() / 2;
        churn(&mut rest[..middle], seed + 1);
        *first += seed;
        churn(&mut rest[middle..], *first);
    }
}
fn total(part: &[u32]) -> u32 {
    if part.len() < 2 { part.iter().sum() } else { total(&part[..part.len() / 2]) * 3 + total(&part[part.len() / 2..]) }
}
fn keep<'a>(part: &'a mut [u32], place: &mut Option<&'a mut u32>) {
    if part.len() > 1 { keep(&mut part[1..], place); core::hint::black_box(0); } else { *place = part.first_mut(); }
}
"""
)
PANICS = ['panic!("stop");', "unreachable!();", 'panic!("stop at {g}");', "None::<u32>.unwrap();"]
_POSITIONS = """let (tx, ty) = (threadIdx_x() as usize, threadIdx_y() as usize);
let (bx, by) = (blockIdx_x() as usize, blockIdx_y() as usize);
let (width, height) = (blockDim_x() as usize, blockDim_y() as usize);
let (col, row, span) = (bx * width + tx, by * height + ty, gridDim_x() as usize * width);
let mut acc = tx as u32;"""


class Kernel(NamedTuple):
    name: str
    axes: int
    block: tuple[int, int, int] | None
    """The block that its contract declares, if it has one."""
    body: str
    helpers: str = ""
    most_threads: int | None = None
    """Its `launch_bounds`, if it may otherwise take too many registers for a large block."""
    is_cooperative: bool = False

    @property
    def parameters(self):
        return [name for name in PARAMETERS if re.search(rf"\b{name}\b", self.body)]

    def source(self, unsafe=False):
        contract = f"#[launch_contract(domain = {self.axes}, block = {self.block})]\n" if self.block else ""
        if self.most_threads:
            contract += f"#[launch_bounds({self.most_threads})]\n"
        if self.is_cooperative:
            contract += "#[cuda_device::cooperative_launch]\n"
        parameters = ", ".join(f"mut {name}: {PARAMETERS[name]}" for name in self.parameters)
        head = f"{'unsafe fn' if unsafe else 'fn'} {self.name}({parameters})"
        return f"{self.helpers}#[kernel]\n{contract}{head} {{\n{self.body}\n}}\n"


class Pattern(NamedTuple):
    """An index into an array, with the code that makes it differ between threads."""

    index: str
    around: tuple[str, ...] = ()
    """The guards and loops that it needs, outermost first, each with `@` for its body."""


def source(kernels, unsafe=False):
    return PRELUDE + "".join(kernel.source(unsafe) for kernel in kernels)


class Generator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = self.random.choice

    def chance(self, probability):
        return self.random.random() < probability

    def kernel(self, name):
        self.axes = self.pick([1, 1, 2])
        blocks = [(32, 1, 1), (64, 1, 1), (44, 1, 1)] if self.axes == 1 else [(8, 4, 1), (8, 8, 1), (7, 5, 1)]
        self.block = self.pick([None, None, *blocks])
        self.sloppiness = self.pick([0, 0.1, 0.25])
        shared = self.pick([[], ["s"], ["s"], ["s", "u"]])
        self.arrays = [*self.pick([["a"], ["a", "b"]]), *shared, *shared]
        self.patterns, self.counters, self.is_cooperative = {}, [], False
        own = ["index_1d().get()", "col", "(blockIdx_x() * blockDim_x() + threadIdx_x()) as usize"]
        lines = [
            *(f"let {array}: &mut [u32; {SHARED_LENGTH}] = shared!([u32; {SHARED_LENGTH}]);" for array in shared),
            _POSITIONS,
            "let (t, size) = " + ("(tx, width);" if self.axes == 1 else "(ty * width + tx, width * height);"),
            "let g = " + (f"{self.pick(own)};" if self.axes == 1 else "row * span + col;"),
            *self.statements(),
            "sink[0].fetch_add(acc, Relaxed);",
        ]
        return Kernel(name, self.axes, self.block, "\n".join(lines), is_cooperative=self.is_cooperative)

    def statements(self):
        return [self.statement(2, is_uniform=True) for _ in range(self.random.randint(2, 4))]

    def loop(self, counter, end, body):
        return self.pick(loop_generator.COUNTING_LOOPS).format(k=counter, end=end, body=body)

    def statement(self, depth, is_uniform):
        """Writes a statement. `is_uniform` says whether every thread of the block reaches it."""
        choice = self.random.random()
        if choice < 0.2 and (is_uniform or self.chance(2 * self.sloppiness)):
            return self.barrier() + " " + self.access()
        if choice < 0.3:
            return self.pick([self.tree, self.exchange, self.leave])() if is_uniform else self.access()
        if choice < 0.34:
            return f"if {self.guard(False)} && m == 7 {{ {self.access()} {self.pick(PANICS)} }}"
        if choice < 0.68 or not depth:
            return self.access()
        stays_uniform = self.chance(0.5)

        def body():
            return " ".join(self.statement(depth - 1, is_uniform and stays_uniform) for _ in range(self.pick([1, 2])))

        if choice < 0.84:
            branch, otherwise = f"if {self.guard(stays_uniform)} {{ {body()} }}", body()
            return f"{branch} else {{ {otherwise} }}" if self.chance(0.3) else branch
        counter, before = f"r{depth}", dict(self.patterns)
        self.counters.append(counter)
        inside = body()
        if self.chance(0.2):
            inside += f" if {self.guard(stays_uniform)} {{ {self.pick(['break', 'continue'])}; }} {body()}"
        if any(self.patterns.get(array) != pattern for array, pattern in before.items()) or "sync" in inside:
            inside += " " + self.barrier()
        self.counters.pop()
        self.patterns = {array: pattern for array, pattern in self.patterns.items() if counter not in str(pattern)}
        ends = ["2", "3", "m", "n.min(3)", "bx % 3", "table[bx] as usize % 3"] if stays_uniform else ["t % 3", "g & 3"]
        return self.loop(counter, f"({self.pick(ends)})", inside)

    def barrier(self):
        """Writes a barrier, or sometimes too weak a one.

        After it shared memory gets new patterns, and at times so does global memory, which is rarely right.
        """
        self.patterns = {
            array: pattern for array, pattern in self.patterns.items() if array in "ab" and self.chance(0.9)
        }
        if self.chance(self.sloppiness):
            return self.pick(["", "", "warp::sync_mask(u32::MAX);", "threadfence();"])
        return self.pick(["sync_threads();", "sync_threads();", "wait();"])

    def leave(self):
        return f"if {self.guard(self.chance(0.6))} {{ return; }}"

    def exchange(self):
        """Writes a warp operation that only some lanes may reach."""
        operation = self.pick(["acc += warp::shuffle_xor(acc, 1);", "acc += warp::ballot(acc > 2);"])
        guard = self.pick(["true", "t < 32", "t / 32 == 1", "t < 16", "t % 2 == 0", "t < n", "g < n"])
        return f"if {guard} {{ {operation} }}"

    def tree(self):
        """Writes a tree reduction or a scan."""
        array = self.pick(self.arrays)

        def x(index):
            return f"{array}[bx * size + {index}]" if array in "ab" else f"{array}[{index}]"

        start, below = self.barrier(), "<=" if self.chance(self.sloppiness) else "<"
        end = self.barrier()
        return start + self.pick(
            [
                f" let mut d = size / 2; while d > 0 {{ if t {below} d {{ {x('t')} += {x('t + d')}; }} "
                f"{end} d /= 2; }}",
                f" let mut d = 1; while d < size {{ if t % ({self.pick(['2', '2', '1'])} * d) == 0 && t + d < size "
                f"{{ {x('t')} += {x('t + d')}; }} {end} d *= 2; }}",
                f" let mut d = 1; while d < size {{ let v = if t >= d {{ {x('t - d')} }} else {{ 0 }}; "
                f"{self.barrier()} {x('t')} += v; {end} d <<= 1; }}",
            ]
        )

    def access(self):
        """Writes a read or a write of one array, which most often follows the array's pattern."""
        array = self.pick(self.arrays)
        if array not in self.patterns or self.chance(self.sloppiness / 2):
            self.patterns[array] = self.global_pattern() if array in "ab" else self.shared_pattern()
        index, around = self.spoil(self.patterns[array]) if self.chance(self.sloppiness) else self.patterns[array]
        other = self.pick([name for name in self.arrays if name != array] or ["table"])
        forms = [
            *[f"{array}[i] = acc;", f"{array}[i] += acc + 1;", f"acc = acc * 3 + {array}[i];"] * 3,
            f"put(&mut {array}[..], i, acc);",
            f"(|v: u32| {array}[i] ^= v)(acc);",
            f"if let Some(x) = {array}.get_mut(i) {{ *x = acc; }}",
            f"{array}[i..i + 1].copy_from_slice(&[acc]);",
            f"acc += {array}[i..i + 1].iter().sum::<u32>();",
        ]
        if self.chance(self.sloppiness):
            forms = [
                f"{array}[i..i + {self.pick(['2', 'm'])}].fill(acc);",
                f"{array}.swap(i, i + 1);",
                f"{array}.copy_within(i..i + 1, {self.expression(1)} % 64);",
                f"acc += {array}[i..].iter().take(m).sum::<u32>();",
                f"*(if {self.guard(False)} {{ &mut {array}[i] }} else {{ &mut {array}[i + 1] }}) = acc;",
                f"{array}[i] = {other}[i % 1024];",
            ]
        text = f"{{ let i = {index}; if i < {array}.len() - 16 {{ {self.pick(forms)} }} }}"
        if self.chance(0.3):
            text = f"{{ let i = {index}; {self.pick(forms)} }}"
        for outer in reversed(around):
            text = outer.replace("@", text)
        return text

    def spoil(self, pattern):
        """Changes a pattern a little, which does not always make a race."""
        index, around = pattern
        if around and self.chance(0.5):
            position = self.random.randrange(len(around))
            old, new = self.pick(
                [(" < ", " <= "), ("..", "..="), ("==", ">="), ("if ", "if m == 2 || "), ("+= ", "+= 1 + ")]
            )
            return Pattern(index, (*around[:position], around[position].replace(old, new, 1), *around[position + 1 :]))
        changes = ["({}) + 1", "({}) - 1", "({}) ^ 1", "({}) / 2", "({}) % 48", "({}) + m", "({}).min(n)", "({}) * w"]
        changes += ["({}) as u8 as usize", "(({}) as u32).wrapping_mul(1 << 27) as usize >> 27", "({}) | 1"]
        changes += [f"({{}}) + {counter}" for counter in self.counters]
        return Pattern(self.pick(changes).format(index), around)

    def global_pattern(self):
        k, c = self.pick([2, 3, 4]), self.pick([0, 1, 5])
        patterns = [
            *[Pattern("g"), Pattern("g", ("if g < n { @ }",))] * 2,
            Pattern(f"g * {k} + {c}"),
            Pattern("g + w"),
            Pattern("g * w", ("if w > 0 { @ }",)),
            Pattern("n - 1 - g", ("if g < n { @ }",)),
            Pattern(f"g ^ {k}"),
            Pattern(f"g / {k}", (f"if g % {k} == 0 {{ @ }}",)),
            Pattern(f"g * {k} + k", (f"for k in 0..{k} {{ @ }}",)),
            Pattern("g * m + k", ("for k in 0..m { @ }",)),
            Pattern("k * n + g", ("if g < n { @ }", f"for k in 0..{k} {{ @ }}")),
            Pattern(f"{c}", ("if g == 0 { @ }",)),
            Pattern("(g + m) % n", ("if g < n { @ }",)),
            Pattern("(g as u32).wrapping_mul(w as u32) as usize", ("if w > 0 { @ }",)),
        ]
        if self.axes == 1:
            patterns += [
                Pattern("j", ("let mut j = g; while j < n { @ j += span; }",)),
                Pattern("j", ("for j in (g..n).step_by(span) { @ }",)),
                Pattern(f"(bx * {k} + k) * size + t", (f"for k in 0..{k} {{ @ }}",)),
                Pattern("bx * n + j", ("let mut j = t; while j < n { @ j += size; }",)),
                Pattern("bx", ("if t == 0 { @ }",)),
                Pattern("bx * size + (size - 1 - t)"),
                Pattern("t", ("if bx == 0 { @ }",)),
            ]
        else:
            patterns += [
                *[Pattern("row * n + col", ("if col < n { @ }",))] * 2,
                Pattern("(row as u32 * w as u32 + col as u32) as usize", ("if col < w { @ }",)),
                Pattern("row * w + col", ("if col < w { @ }",)),
                Pattern("col * m + row", ("if row < m { @ }",)),
                Pattern("row * 16 + col", ("if col < 16 { @ }",)),
                Pattern("by * gridDim_x() as usize + bx", ("if t == 0 { @ }",)),
                Pattern("col", ("if row == 1 { @ }",)),
            ]
        return self.wild_pattern() if self.chance(self.sloppiness + 0.03) else self.pick(patterns)

    def shared_pattern(self):
        k = self.pick([2, 3, 4])
        patterns = [
            *[Pattern("t")] * 3,
            Pattern("size - 1 - t"),
            Pattern(f"(t + {k}) % size"),
            Pattern(f"t ^ {k}"),
            Pattern(f"t * {k} + k", (f"for k in 0..{k} {{ @ }}",)),
            Pattern("k * size + t", (f"for k in 0..{k} {{ @ }}",)),
            Pattern("j", ("let mut j = t; while j < 100 { @ j += size; }",)),
            Pattern("t / 32", ("if t % 32 == 0 { @ }",)),
            Pattern(f"{k}", (f"if t == {self.pick(['0', 'm', 'size - 1'])} {{ @ }}",)),
            Pattern("tx * (height + 1) + ty"),
            Pattern("t + m"),
            Pattern("t * w", ("if w > 0 { @ }",)),
        ]
        return self.wild_pattern() if self.chance(self.sloppiness + 0.03) else self.pick(patterns)

    def wild_pattern(self):
        index, guard = self.expression(2), f"if {self.guard(False)} {{ @ }}"
        return Pattern(index, (guard,) if self.chance(0.5) else ())

    def expression(self, depth, is_uniform=False):
        if not depth:
            same = ["n", "m", "bx", "size", *map(str, (0, 1, 2, 3, 7, 32)), "(table[m] as usize)"]
            own = ["t", "t", "g", "g", "tx", "col", "(table[t] as usize)", "(acc as usize % 4)", *self.counters]
            return self.pick(same if is_uniform or self.chance(0.35) else own)
        a, b = (self.expression(self.random.randrange(depth), is_uniform) for _ in range(2))
        small = self.pick([2, 3, 4, 8, 32])
        forms = [f"({a} {operator} {b})" for operator in "++*-^&|"] + [
            f"({a} {operator} {small})" for operator in "*/%"
        ]
        forms += [f"({a} << 1)", f"({a} >> 1)", f"usize::min({a}, {b})", f"usize::saturating_sub({a}, {b})"]
        forms += [f"(({a} as i32 - {small}).unsigned_abs() as usize)", f"(if {a} < {b} {{ {a} }} else {{ {small} }})"]
        return self.pick(forms)

    def guard(self, is_uniform):
        is_uniform = is_uniform and not self.chance(self.sloppiness)
        a, b = self.expression(self.pick([0, 0, 1]), is_uniform), self.expression(0, is_uniform=True)
        text = f"{a} {self.pick(['<', '<', '==', '!=', '>='])} {b}"
        return f"({text} {self.pick(['&&', '||'])} {self.guard(is_uniform)})" if self.chance(0.2) else f"({text})"
