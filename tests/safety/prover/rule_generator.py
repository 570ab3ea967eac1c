"""Hazards for the prover's rules about tables, bits, divisions, planes, slices and the grid's barrier.

Each writes a statement for `hazard_generator.Generator`. It is right by the rule, or misses that by a little.
"""

from tests.safety.prover.race_generator import PANICS


def _right(own, right, *wrong):
    """Chooses the right form two times in three."""
    return right if own.chance(2 / 3) else own.pick(wrong)


def grid_barriers(own):
    own.is_cooperative = True
    everyone = "(span * height * gridDim_y() as usize)"

    def barrier():
        return _right(own, "cuda_device::grid::sync();", "wait();", "if m > 1 { cuda_device::grid::sync(); }")

    other = own.pick([f"(g + 1) % {everyone}", f"{everyone} - 1 - g", "table[g] as usize", "0"])
    step = f"c[g] += acc; {barrier()} acc += c[{other}];"
    leave = f"if g == m && n == 5 {{ {own.pick(PANICS)} }}"
    return own.pick(
        [
            f"{step} {barrier()} c[{everyone} - 1 - g] = acc;",
            f"{leave} {step}",
            own.loop("k", own.pick(["m", "2usize"]), f"{step} {barrier()}"),
            f"loop {{ if g == 0 {{ c[0] += 1; }} {barrier()} acc += c[0]; if c[0] > 3 {{ break; }} {barrier()} }}",
        ]
    )


def settled_flags(own):
    """The checker sees no race between atomics, so the kernel counts whether its threads left the loop together."""
    return (
        "let (flag, rounds) = (shared!(BlockAtomicU32), shared!(BlockAtomicU32)); let mut k = 0; "
        f"loop {{ if t == {own.pick(['0', 'size - 1'])} {{ flag.fetch_add(1, Relaxed); }} {_right(own, 'wait();', '')} "
        f"if flag.load(Relaxed) > 2 {{ break; }} k += 1; wait(); }} "
        "rounds.fetch_max(k, Relaxed); wait(); expect(sink, rounds.load(Relaxed) == k);"
    )


def tables(own):
    count = own.pick([3, 4, 7, 16])
    low = own.pick([0, 0, -2])
    entries = own.random.sample(range(low, low + count), count)
    if own.chance(1 / 3):
        entries[own.random.randrange(count)] = own.pick([entries[0], low + count, low - bool(low)])
    kind = own.pick(["i8", "i32", "isize"] if low else ["u8", "u16", "usize"])
    name, declaration = own.pick(
        [
            ("T[@]", f"const T: [{kind}; {count}] = {entries};"),
            ("T[@].1", f"static T: [(u8, {kind}); {count}] = {[(9, entry) for entry in entries]};"),
            ("local[@]", f"let local: [{kind}; {count}] = {entries};"),
            ("local[@]", f"let local = [{', '.join(f'm as isize + {entry}' for entry in entries)}];"),
            ("local[@]", f"let mut local: [{kind}; {count}] = {entries}; if m == 2 {{ local[0] = local[1]; }}"),
        ]
    )

    def entry(index):
        return f"(({name.replace('@', index)} as isize + {-low}) as usize)"

    return declaration + own.pick(
        [
            f"c[g / {count} * {count} + {entry(f'g % {count}')}] += acc;",
            own.loop("k", f"{count}usize", f"c[g * {count} + {entry('k')}] += acc;"),
            f"if g < n {{ for k in 0..{count} {{ c[{entry('k')} * n + g] += acc; }} }}",
            f"if g < n {{ for k in 0..{count} {{ c[k * n + (g + {entry('k')}) % n] += acc; }} }}",
        ]
    )


def bit_permutations(own):
    bits = own.pick([4, 6, 8])
    mask, shift = (1 << bits) - 1, own.random.randint(1, 3)
    forms = [
        (f"(i as u32).reverse_bits() as usize >> {32 - bits}", f"(i as u32).reverse_bits() as usize >> {33 - bits}"),
        (f"i ^ i >> {shift}", f"i {own.pick('|&')} i >> {shift}"),
        (f"(i ^ i << {shift}) & {mask}", f"(i ^ i << {shift}) & {mask - 2}"),
        (f"(i << {shift} | i >> {bits - shift}) & {mask}", f"(i << {shift} | i >> {bits - shift + 1}) & {mask}"),
        ("(i & 0x55) << 1 | (i & 0xaa) >> 1", "(i & 0x55) << 1 | (i & 0xaa) >> 2"),
        (
            f"(i as u8).rotate_{own.pick(['left', 'right'])}(m as u32) as usize",
            "(i as u8).rotate_left(i as u32) as usize",
        ),
        ("(i as u16).swap_bytes() as usize >> 8", "(i as u16).swap_bytes() as usize >> 9"),
        ("i ^ (i >> 1).count_ones() as usize & 1", "i ^ i.count_ones() as usize & 1"),
        ("if i > 0 { i ^ ((1 << i.ilog2()) - 1) } else { 0 }", "i ^ (i | 64).trailing_zeros() as usize"),
    ]
    steps = "".join(f"let i = {_right(own, *own.pick(forms))}; " for _ in range(own.pick([1, 1, 2])))
    is_power = _right(
        own, own.pick(["h.is_power_of_two()", "h > 0 && h & (h - 1) == 0"]), "h > 0", "h.count_ones() < 3"
    )
    signs = _right(own, "x >= 0 && y >= 0", "x >= 0 || y >= 0", "(x < 0 || y < 0)")
    return own.pick(
        [
            *[f"if g {_right(own, '<', '<=')} {1 << bits} {{ let i = g; {steps} c[i] += acc; }}"] * 4,
            f"let h = m; if {is_power} {{ let j = 2 * g - (g & (h - 1)); c[j] += 1; c[j + h] += acc; }}",
            f"let h = m; if {is_power} && g & h == 0 {{ c.swap(g, g + h); }}",
            f"let (x, y) = (g as i32 % 8 - 3, g as i32 / 8 - 1); if {signs} {{ c[(y * 5 + x + 9) as usize] += acc; }}",
        ]
    )


def nested_divisions(own):
    kind = own.pick(["usize", "u32", "i32"])
    y = _right(own, own.pick(["i / p % q", "i % (p * q) / p", "(i - z * p * q) / p"]), "i / q % p", "i / p % (q + 1)")
    z = _right(own, own.pick(["i / (p * q)", "i / p / q"]), "i / (p * q + 1)", "i / (2 * p * q)", "i / (p * p)")
    index = own.pick(
        [
            f"(z * {_right(own, '(q + 1)', '(q - 1)')} + y) * (p + 2) + x + 1",
            f"(z * p + x) * {_right(own, 'q', 'p')} + y",
            f"(z * q + y) * (z * q + y {_right(own, '+ 1', '- 1')}) / 2 + x",
        ]
    )
    guard = f"if x {_right(own, '<=', '- 1 <=')} z * q + y" if "/ 2" in index else ""
    return (
        f"let (i, p, q) = (g as {kind}, (n % 8) as {kind}, m as {kind}); "
        f"if p > 0 && q > 0 && i < 100 {{ let z = {z}; let (x, y) = (i % p, {y}); "
        f"{guard} {{ c[({index}) as usize] += acc; }} }}"
    )


def neighbours(own):
    """Cells read their neighbours in a flat index, or push to them unless a mask forbids it."""
    inside = _right(own, "x > 0 && x + 1 < p", "true", "x > 0")
    step = _right(own, own.pick(["1", "p"]), "2", "p + 1", "2 * p")
    other = _right(own, "(i + 1) % p", "(i + 2) % p", "i")
    shift = own.pick(["64 - h.ilog2()", "h.leading_zeros() + 1", "64 - h.trailing_zeros()"])
    return "let (i, p) = (g, n % 9 + 1); let (x, y) = (i % p, i / p); " + own.pick(
        [
            f"if {inside} && y > 1 && (x + y) % 2 == m % 2 {{ c[i] += c[i + {step}] + c[i - ({step})]; }}",
            f"if i < p && table[i] > 3 {{ c[if table[{other}] > 3 {{ (i + 1) % p }} else {{ p + i }}] += acc; "
            f"if table[(i + p - 1) % p] {_right(own, '<=', '!=')} 3 {{ c[i] += 1; }} }}",
            f"for part in c[..50].chunks_mut(p) {{ if i {_right(own, '<', '<=')} part.len() "
            "{ part[i % part.len()] += acc; } }",
            f"if i < p {{ c[i * {_right(own, '(p + 1)', 'p', '(p - 1)')}] += acc; if i > 0 {{ c[i * p] += 1; }} }}",
            f"let h = {own.pick(['n', 'm', '(m + 1)'])}; if {_right(own, 'h.is_power_of_two()', 'h > 0')} && i < h "
            f"{{ c[i.reverse_bits() >> {shift}] += acc; }}",
            f"let k = m as u32; if k > 0 && k < 20 && i {_right(own, '<', '<=')} 1 << k "
            "{ c[((i as u32).reverse_bits() >> (32 - k)) as usize] += acc; }",
            f"let at = m as u32; let j = (i >> at << (at + {_right(own, '1', '0')})) + (i & ((1 << at) - 1)); "
            "c[j] += 1; c[j + (1 << at)] += acc;",
            f"for j in i * n / (m + 9)..(i + 1) * n / (m + {_right(own, '9', '8')}) {{ c[j] += acc; }}",
        ]
    )


def growing_variables(own):
    keep = own.pick(["table[g + k] > 1", "(g + k) % 4 != 0", "k != 9"])
    step = _right(own, "1", "2", "table[k] as usize % 3")
    return own.pick(
        [
            f"let mut at = g * m; for k in 0..m {{ if {keep} {{ c[at] = acc; at += {step}; }} }}",
            f"let mut at = g * m + m; for k in 0..m {{ if {keep} {{ at -= {step}; c[at] = acc; }} }}",
            f"let mut at = g * 6; for _ in 0..2 {{ for k in 0..3 {{ if {keep} {{ c[at] = acc; at += {step}; }} }} }}",
            f"if g < n {{ let mut at = g; for k in 0..m "
            f"{{ if {keep} {{ c[at] = acc; at += {_right(own, 'n', 'm')}; }} }} }}",
            f"let mut at = 0; for k in 0..n.min(9) {{ if at {_right(own, '<', '<=')} w {{ c[g * w + at] = acc; }} "
            "at = at * 2 + table[k] as usize % 2; }",
            f"let mut at = g as u8; for k in 0..m {{ if {keep} {{ at += 64; }} }} if g < {_right(own, '1', '256')} "
            "{ c[at as usize] = acc; }",
        ]
    )


def planes(own):
    count, kind = own.pick([6, 11, 14]), own.pick(["usize", "u32"])
    form = own.pick(
        ["@ * p + i", "(@ * 2 + i / 64) * p + i % 64", "(@ * p + i) * 2", "@ * p + (i + @) % p", "i * 20 + @"]
    )
    indices = [form.replace("@", str(plane)) for plane in range(count)]
    if own.chance(0.5):
        plane = own.random.randrange(count)
        indices[plane] = own.pick([f"{indices[plane]} + 2", f"{indices[plane]} + p / 2", form.replace("@", "20")])
    writes = " ".join(f"c[({index}) as usize] += acc * {3 + 2 * plane};" for plane, index in enumerate(indices))
    return f"let (i, p) = (g as {kind}, n.min(100) as {kind}); if i {_right(own, '<', '<', '<=')} p {{ {writes} }}"


def owned_slices(own):
    def work(part):
        return own.pick(
            [
                f"churn(&mut {part}, acc);",
                f"for v in {part}.iter_mut().step_by(2) {{ *v += acc; }}",
                f"for v in {part}.rchunks_mut(2).skip(1) {{ v.reverse(); v[0] += acc; }}",
                f"for v in {part}.split_mut(|v| *v == 3) {{ churn(v, acc); }}",
            ]
        )

    length = _right(own, "m", "m + 1", "2")
    row, stage = f"c[g * m..][..{length}]", "let stage = shared!([u32; 4096]);"
    mine, barrier = f"stage[t * m..][..{length}]", _right(own, "wait();", "")
    read = "acc += stage[(size - 1 - t) * m];"
    return own.pick(
        [
            work(row),
            f"{row}.{own.pick(['sort_unstable()', 'rotate_right(m / 2)'])};",
            f"{work(row)} acc += total(&c[{_right(own, 'g * m', 'g')}..][..m]);",
            f"if g {_right(own, '==', '<=')} m {{ {work('c[..n.min(20)]')} }}",
            f"{stage} {work(mine)} {barrier} {read}",
            f"{stage} stage[t] = acc; {barrier} acc += total(&stage[..m]);",
            f"{stage} for _ in 0..2 {{ {work(mine)} wait(); {read} {barrier} }}",
            # These use the slice after a barrier, where an access at the call would seem to be ordered.
            f"{stage} let (mut kept, (low, high)) = (None, stage.split_at_mut(t * m)); "
            "keep(&mut high[..m], &mut kept); "
            f"wait(); if let Some(v) = kept {{ *v += 1; }} {own.pick(['acc += low.last().unwrap_or(&0);', ''])}",
            f"{stage} let (low, high) = stage.split_at_mut(t * m); let walk = high[..m].iter_mut().rev().step_by(2); "
            f"wait(); for v in walk {{ *v += 1; }} {barrier} acc += low.last().unwrap_or(&0);",
        ]
    )


def arrays_of_slices(own):
    choice = own.pick(["m % 3", "g % 3", "table[g] as usize % 3"])
    parts = "let (p, q) = c.split_at_mut(40); let (q, r) = q.split_at_mut(40); let mut parts = [p, q, r];"
    at, other = _right(own, "g", "g / 2", "g + 1"), _right(own, "k + 1", "k", "k + m")
    return own.pick(
        [
            f"{parts} if g < 30 {{ parts[{choice}][g] += acc; acc += parts[m % 3][{at}]; }}",
            f"{parts} if g < 30 {{ for part in parts.iter_mut().take(m) {{ part[g] += part[{at}] + acc; }} }}",
            "let stages = [shared!([u32; 1025]), shared!([u32; 1025])]; for k in 0..m "
            f"{{ stages[({other}) % 2][t] = stages[k % 2][t + 1] + acc; wait(); }} acc += stages[0][t];",
        ]
    )


def running_indices(own):
    """An index runs on through nested loops, buffers take turns, or a comparison moves an index."""
    inner = own.pick(
        [
            "0..m",
            "(0..m).rev()",
            "&table[..m]",
            "-1..m as i32 - 1",
            "(0..2 * m).step_by(2)",
            "0..=m",
            "k..m",
            "0..m + k",
        ]
    )
    leave = _right(own, "", "if table[g] > 2 { at += 1; }", "if at % 3 == 0 { break; }")
    start, step = own.pick([("g * p * m", "1"), ("g", "40")])
    return own.pick(
        [
            *[
                f"let (p, mut at) = (n % 4, 0); at += {start}; if g {_right(own, '<', '<=')} 40 "
                f"{{ for k in 0..p {{ for _ in {inner} {{ c[at] += acc; at += {step}; {leave} }} }} }}"
            ]
            * 3,
            "let stages = shared!([[u32; 1025]; 3]); "
            f"let (mut p, mut q, mut r) = {_right(own, '(0, 1, 2)', '(0, 0, 2)', '(m % 3, 1, 2)')}; for _ in 0..m "
            "{ stages[r][t] = stages[p][t + 1] + stages[q][t + 1] + acc; wait(); "
            f"(p, q, r) = {_right(own, '(q, r, p)', '(q, r, r)', '(r, q, q)')}; }} acc += stages[0][t];",
            f"let side = {own.pick(['g.cmp(&m)', '(g as i32 - 9).cmp(&-1)', '(g as u32 - 9).cmp(&3)'])} as isize; "
            f"c[(g + 1).wrapping_add_signed({_right(own, 'side', '-side')})] += acc;",
        ]
    )


HAZARDS = [
    grid_barriers,
    tables,
    bit_permutations,
    owned_slices,
    nested_divisions,
    growing_variables,
    planes,
    settled_flags,
    neighbours,
    arrays_of_slices,
    running_indices,
    owned_slices,
]
