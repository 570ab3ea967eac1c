"""Makes random kernels whose threads branch apart, jump out of nested loops, meet in warps and pass barriers.

A variable `mask` names the lanes that run together, so every warp operation has a defined result.
"""

import random

PREAMBLE = """#![allow(unused, unreachable_code)]
fn mix(x: u32, y: u32) -> u32 { (x ^ y).wrapping_mul(0x9e3779b1).rotate_left(13) }
"""
KERNEL = """
#[kernel]
unsafe fn {name}(table: &[u32], scratch: *mut u32, out: *mut u32) {{
    static mut WORDS: SharedArray<u32, 128> = SharedArray::UNINIT;
    static mut OWN: SharedArray<u32, 512> = SharedArray::UNINIT;
    let (t, threads) = (thread::threadIdx_x() as usize, thread::blockDim_x() as usize);
    let i = thread::blockIdx_x() as usize * threads + t;
    let (mut x, mut same, mut local) = (mix(i as u32, 1), mix(thread::blockIdx_x(), 2), [7u32; 4]);
    let mask = u32::MAX >> (t | 31).saturating_sub(threads - 1);
    unsafe {{
        let places = [local.as_mut_ptr(), (&raw mut OWN).cast::<u32>().add(4 * t), scratch.add(4 * i)];
        places[1].write_bytes(1, 4);
        {body}
        *out.add(i) = x;
    }}
}}
"""
EXCHANGE = """WORDS[t] = x; thread::sync_threads(); x = mix(x, WORDS[(t + same as usize % 128) % threads]);
    thread::sync_threads();"""


class Generator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.labels = 0

    def kernel(self, name):
        return KERNEL.format(name=name, body=self.several(self.in_block, 3, 3))

    def several(self, make, depth, most=2, *arguments):
        return "\n".join(make(depth, *arguments) for _ in range(self.random.randint(most - 1, most)))

    def test(self, variable="x"):
        return f"({variable} >> {self.random.randrange(24)}) % {self.random.choice([2, 3, 5])} != 0"

    def in_block(self, depth):
        """Writes a statement that the whole block runs."""
        if depth == 0 or self.random.random() < 0.3:
            return f"{self.in_warp(min(depth + 1, 2))} same = mix(same, 3); {EXCHANGE}"
        first, second = self.several(self.in_block, depth - 1), self.in_block(0)
        return self.random.choice(
            [
                f"if {self.test('same')} {{ {first} }} else {{ {second} }}",
                f"for _ in 0..same % 4 {{ {first} }}",
                f"for _ in 0..same % 3 + 1 {{ {second} if {self.test('same')} {{ break; }} {first} }}",
            ]
        )

    def in_warp(self, depth):
        """Writes a statement that the lanes of `mask` run."""
        if depth == 0 or self.random.random() < 0.2:
            collective = self.random.choice(
                [
                    f"warp::ballot_sync(mask, {self.test()})",
                    "warp::shuffle_sync(mask, x, mask.trailing_zeros())",
                    "warp::shuffle_sync(mask, x, 31 - mask.leading_zeros())",
                    "warp::match_any_sync(mask, x % 3)",
                ]
            )
            return f"{self.alone(2, [])} x = mix(x, {collective});"
        first, second = self.several(self.in_warp, depth - 1), self.in_warp(0)
        leave = "if !test { break; } mask = taken;"
        split = f"let test = {self.test()}; let taken = warp::ballot_sync(mask, test);"
        return self.random.choice(
            [
                f"{{ {split} if test {{ let mask = taken; {first} }} else {{ let mask = mask & !taken; {second} }} }}",
                f"{{ let mut mask = mask; for _ in 0..same % 5 {{ {split} {leave} {first} }} }}",
            ]
        )

    def alone(self, depth, labels):
        """Writes a statement of one thread's, which may jump to the loops around it."""
        pick = self.random.choice
        if depth == 0:
            kind, count = pick([("u8", 16), ("u16", 8), ("u32", 4)])
            place = f"*places[x as usize % 3].cast::<{kind}>().add((x >> 8) as usize % {count})"
            jumps = [f"if {self.test()} {{ {pick(['break', 'continue'])} {label}; }}" for label in labels]
            return pick(
                [f"x = mix(x, {place} as u32); {place} = x as {kind};", "x = mix(x, table[x as usize % 1000]);", *jumps]
            )
        self.labels += 1
        label = f"'l{self.labels}"
        if self.random.random() < 0.5:
            return (
                f"{label}: for k in 0..x % 4 {{ x ^= k; {self.several(self.alone, depth - 1, 3, [*labels, label])} }}"
            )
        first, second = self.alone(depth - 1, labels), self.alone(0, labels)
        return pick(
            [
                f"if {self.test()} {pick(['&&', '||'])} {self.test()} {{ {first} }} else {{ {second} }}",
                f"match x % 7 {{ 0 | 4 => {{ {first} }} 1 => {{ {second} }} 2 => x += 9, _ => {{}} }}",
            ]
        )
