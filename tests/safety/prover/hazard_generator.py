"""Makes small SIMT kernels around one hazard each, such as a panic, a view, a borrow or a short warp.

Most hazards come in forms that are right and forms that race. Where a result could be wrong without a race, the kernel
works it out a second time in plain code, and `expect`s the two to agree.
"""

from tests.safety.prover import race_generator, rule_generator
from tests.safety.prover.race_generator import PANICS, Kernel
from tests.simt.opt import loop_generator

RULES = 1_000_000
_BLOCK = "(bx + gridDim_x() as usize * (by + gridDim_y() as usize * blockIdx_z() as usize))"
_ENUMS = [  # The type, a value and the pattern of its field, another value, and the number that the field stands for.
    ("Source", "Source::Entry(&7)", "Source::Entry(field)", "Source::Number(64)", "**field"),
    ("Mixed", "Mixed::Flag(true)", "Mixed::Flag(field)", "Mixed::Count(200)", "[3, 5][*field as usize]"),
    ("Option<&'static u32>", "Some(&7)", "Some(field)", "None", "**field"),
    ("Option<&'static [u32]>", "Some(&[7, 8][..])", "Some(field)", "None", "field[0]"),
    ("Option<(&'static u32, &'static u32)>", "Some((&7, &8))", "Some((field, _))", "None", "**field"),
    ("Option<core::num::NonZeroU32>", "7.try_into().ok()", "Some(field)", "None", "field.ilog2()"),
]


def generate(seed):
    """Makes a seed's kernel. Of ten seeds, six have a hazard, three are the race generator's, and one has loops.

    From `RULES` on, each seed has a hazard of the rule generator.
    """
    name, kind = f"k{seed}", seed % 10
    if kind < 6 or seed >= RULES:
        return Generator(seed).kernel(name)
    if kind < 9:
        return race_generator.Generator(seed).kernel(name)
    function = loop_generator.Generator(seed).function(seed, seed // 10 % len(loop_generator.LOOPS))
    call = f"f{seed}(i, n % 24, m, &Arrays {{ bytes, words: table, doubles, records }}, &mut out[i]);"
    most_threads = 320 if "let mut t = [" in function else None  # Its local array takes 140 registers.
    return Kernel(name, 1, None, f"let i = index_1d().get();\nif i < n {{ {call} }}", function, most_threads)


class Generator(race_generator.Generator):
    def __init__(self, seed):
        super().__init__(seed)
        self.hazard = HAZARDS[(seed // 10 * 6 + seed % 10) % len(HAZARDS)]
        if seed >= RULES:
            self.hazard = rule_generator.HAZARDS[seed % len(rule_generator.HAZARDS)]

    def statements(self):
        self.sloppiness = 0
        before, after = ([self.access()] if self.chance(0.3) else [] for _ in range(2))
        return [*before, self.hazard(self), *after]

    def write_before_panic(self):
        end = self.pick(["m", "(m + 1)", "n.min(5)"])
        test = self.pick(
            [f"g + k == {end}", f"g + k == {end}", f"t + k == {end}", "g == 2 * k + 40", "table[g + k] > 11"]
        )
        index = self.pick(["g + k", "g + k", "g", f"g + {end} - k"])
        leave = f"if {test} {{ c[{index}] = acc; {self.pick(PANICS)} }}"
        loop = self.pick(
            [
                f"let mut k = 0; while k < {end} {{ {leave} k += 1; }}",
                f"let mut k = 0; while k != {end} {{ {leave} k += 1; }}",
                f"let mut k = 0; loop {{ {leave} if k >= {end} {{ break; }} k += 1; }}",
                f"{self.loop('k', end, leave)} let k = {end};",
            ]
        )
        return f"{loop} c[{index}] = 1;"

    def views(self):
        first, second = self.random.sample(["(0, 0)", "(0, 1)", "(1, 0)"], 2)
        first, second = (f"(&raw const view[{place}])" for place in (first, second))
        test = self.pick([f"{first} == {second}", f"{first} < {second}", f"{first}.addr() + 4 != {second}.addr()"])
        row, col = ("g / 7", "g % 7") if self.axes == 1 else ("row", "col")
        other = self.pick([f"{row}, {col}", f"{row}, {col}", f"{col}, {row}", f"{row} / 2, {col}"])
        return self.pick(
            [
                *[f"if {test} {{ c[{self.pick(['0', 'g / 2', 'g'])}] = acc; }} else {{ c[g] = 1; }}"] * 3,
                f"if let Some(&x) = view.get({col}, {row}) {{ c[g] = x; }}",
                f"if let Some(x) = matrix.get_mut({row}, {col}) {{ *x += view[(m, 1)]; }} "
                f"acc += matrix.get({other}).map_or(0, |&x| x);",
                f"if g < matrix.rows() {{ {self.loop('k', 'm', 'matrix[(g, k + 1)] += matrix[(g, k)];')} }}",
            ]
        )

    def block_atomics(self):
        counter = f"{self.pick(['counts', 'wrapped', 'wrapped'])}[{self.pick([_BLOCK, _BLOCK, 'bx', '0', 't'])}]"
        update = f"{counter}.{self.pick(['fetch_add', 'fetch_max', 'fetch_xor'])}(acc + 1, Relaxed);"
        return self.loop("k", "m", update) if self.chance(0.4) else update

    def shared_enums(self):
        kind, value, pattern, other, number = self.pick(_ENUMS)
        start = f"let items = shared!([{kind}; 512]);"
        read = f"if let {pattern} = &copy {{ acc += {number}; }}"
        if self.chance(0.5):
            step = f"items[t] = copy; wait(); copy = items[size - 1 - t]; wait(); {read}"
            first = f"let mut copy: {kind} = if t % 3 == 0 {{ {value} }} else {{ {other} }};"
            return f"{start} {first} {self.loop('k', 'm', step)}"
        change = f"if let Some(item) = writer {{ *item = {self.pick([other, other, value])}; }}"
        return (
            f"{start} let item = &mut items[0]; if t == 0 {{ *item = {value}; }} wait(); "
            "let (mut reader, mut writer) = (None, None); "
            f"if t == 1 {{ writer = Some(item); }} else if let {pattern} = item {{ reader = Some(&*field); }} "
            f"wait(); {change if self.chance(0.8) else ''} wait(); if let Some(field) = reader {{ acc += {number}; }}"
        )

    def short_warps(self):
        lanes = self.pick([32, 32, 8, 16])
        tile = f"&this_thread_block().tiled_partition::<{lanes}>()"
        values = "table[group].iter()"
        forms = [(f"warp_reduce::<u32, ops::Sum, {lanes}>({tile}, table[rank])", f"{values}.sum::<u32>()")]
        if lanes == 32:
            forms += [
                ("warp::reduce_sum_f32(table[rank] as f32) as u32", f"{values}.sum::<u32>()"),
                ("warp::reduce_sum_f64(table[rank] as f64) as u32", f"{values}.sum::<u32>()"),
                (
                    "warp::reduce_max_f32(reals[rank]) as u32",
                    "reals[group].iter().fold(f32::NAN, |most, &x| most.max(x)) as u32",
                ),
                ("warp::popc(table[rank] > 4)", f"{values}.filter(|&&x| x > 4).count() as u32"),
                ("warp::shuffle_down(table[rank], 5)", "table[if rank + 5 < group.end { rank + 5 } else { rank }]"),
                ("warp::shuffle_xor(table[rank], 8)", "table[if rank ^ 8 < group.end { rank ^ 8 } else { rank }]"),
                ("block::reduce(table[rank], |x, y| x + y)", "table[..all].iter().sum::<u32>()"),
                ("block::exclusive_scan(table[rank], 0, |x, y| x + y)", "table[..rank].iter().sum::<u32>()"),
            ]
        found, wanted = self.pick(forms)
        return (
            "let (rank, all) = (block::rank() as usize, block::size() as usize); "
            f"let group = rank / {lanes} * {lanes}..all.min((rank / {lanes} + 1) * {lanes}); "
            f"let found = {found}; expect(sink, found == {wanted}); acc += found;"
        )

    def any_bits(self):
        index = self.pick(["g", "g + m", "table[g] as usize", "n - 1"])
        found, wanted = self.pick(
            [
                ("mask[i] as u32", "(bytes[i] != 0) as u32"),
                ("if mask[i] { 3 } else { 5 }", "if bytes[i] != 0 { 3 } else { 5 }"),
                ("(mask[i] == mask[i + 1]) as u32", "((bytes[i] == 0) == (bytes[i + 1] == 0)) as u32"),
                (
                    "mask[i..i + m].iter().filter(|&&set| set).count() as u32",
                    "bytes[i..i + m].iter().filter(|&&byte| byte != 0).count() as u32",
                ),
                ("table[..3][choices[i] as usize]", "table[codes[i] as usize % 3]"),
                (
                    "match choices[i] { Choice::First => 4, Choice::Second => 5, Choice::Third => 6 }",
                    "4 + codes[i] % 3",
                ),
            ]
        )
        return f"if g < n {{ let i = {index}; c[g] = {found}; expect(sink, c[g] == {wanted}); }}"

    def not_a_number(self):
        unordered = self.pick(["g", "g", "0"])
        return self.pick(
            [
                f"let x = reals[g]; c[if x < 4.0 || x >= 4.0 {{ g }} else {{ {unordered} }}] = x as u32;",
                f"let x = reals[g]; if x == x {{ c[g] = x.min(3.0) as u32; }} else {{ c[{unordered}] = 9; }}",
                f"if !(reals[{unordered}] >= 2.0) {{ wait(); }} c[g] = reals[g].clamp(1.0, 5.0) as u32;",
            ]
        )

    def ragged_edge(self):
        run = self.pick([3, 4, 5])
        length = self.pick([run, run, run, run + 1])
        write = f"if g * {run} + k < n {{ c[g * {run} + k] += table[n - 1 - g * {run} - k]; }}"
        return self.pick(
            [
                f"if g * {run} < n {{ c[g * {run}..n.min(g * {run} + {length})].fill(acc); }}",
                f"for j in (g * {run}..n).take({length}) {{ c[j] += acc; }}",
                self.loop("k", f"{length}usize", write),
            ]
        )

    def local_atomics(self):
        update = self.pick(["fetch_add(2, Relaxed)", "swap(2, Relaxed)", "compare_exchange(0, 2, Relaxed, Relaxed)"])
        return (
            "let own = [DeviceAtomicU32::new(0), DeviceAtomicU32::new(0)]; "
            f"let _ = own[m % 2].{update}; "
            "(if t % 3 == 0 { &sink[0] } else { &own[t % 2] }).fetch_add(0, Relaxed); "
            "expect(sink, own[t % 2].load(Relaxed) == if t % 2 == m % 2 { 2 } else { 0 });"
        )


HAZARDS = [
    Generator.write_before_panic,
    Generator.views,
    Generator.block_atomics,
    Generator.shared_enums,
    Generator.short_warps,
    Generator.any_bits,
    Generator.not_a_number,
    Generator.ragged_edge,
    Generator.local_atomics,
    Generator.write_before_panic,
    Generator.shared_enums,
]
