"""Makes random Tile kernels over small integers, each with a NumPy twin that computes one block."""

import math
import random

import numpy as np

MOST = 4096
PRIME = 13


def dims(shape):
    return f"{{ [{', '.join(map(str, shape))}] }}"


def shape_of(shape):
    return f"const_shape![{', '.join(map(str, shape))}]"


def tile_at(array, shape, index, padding=0):
    piece = array[tuple(slice(i * n, (i + 1) * n) for i, n in zip(index, shape, strict=True))]
    return np.pad(piece, [(0, n - m) for n, m in zip(shape, piece.shape, strict=True)], constant_values=padding)


class TileGenerator:
    """A step is a line of Rust, and a function of the inputs `a` and `b`, the block, and the earlier tiles."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.lines, self.shapes, self.twins = [], [], []

    def kernel(self, name):
        self.lines, self.shapes, self.twins = [], [], []
        self.load()
        steps = [self.load, self.binary, self.binary, self.permute, self.reshape, self.reduce, self.reduce, self.scan]
        for step in self.random.choices([*steps, self.cat, self.extract, self.product, self.product, self.branch], k=7):
            step(len(self.shapes) - 1)
        slab = self.factor(math.prod(self.shapes[-1]), 2)
        self.to(len(self.shapes) - 1, slab)
        tensor, body = "&Tensor<i32, { [-1, -1] }>", "\n        ".join(self.lines)
        halves = tensor.replace("i32", "f16")
        source = f"""
    #[cutile::entry]
    fn {name}(out: &mut Tensor<i32, {dims(slab)}>, a: {tensor}, b: {tensor}, ha: {halves}, n: i32) {{
        let (x, y, _) = get_tile_block_id();
        {body}
        out.store(t{len(self.shapes) - 1});
    }}"""
        twins = self.twins

        def twin(a, b, n, x, y):
            tiles = []
            for step in twins:
                tiles.append(np.fmod(step({"a": a, "b": b, "n": n, "x": x, "y": y}, tiles), PRIME))
            return tiles[-1]

        return source, slab, twin

    def add(self, shape, rust, twin):
        self.lines.append(f"let u: Tile<i32, {dims(shape)}> = {rust}; let t{len(self.shapes)} = u % {PRIME};")
        self.shapes.append(tuple(shape))
        self.twins.append(twin)
        return len(self.shapes) - 1

    def factor(self, size, rank):
        cuts = sorted(self.random.randint(0, size.bit_length() - 1) for _ in range(rank - 1))
        return tuple(1 << high - low for low, high in zip([0, *cuts], [*cuts, size.bit_length() - 1], strict=True))

    def to(self, t, shape):
        return self.add(shape, f"t{t}.reshape({shape_of(shape)})", lambda _, v: v[t].reshape(shape))

    def load(self, _=None, shape=None):
        shape, name = shape or self.factor(1 << self.random.randint(3, 11), 2), self.random.choice("ab")
        index, padding = self.random.choice([("x", "y"), ("y", "0"), ("0", "x")]), self.random.choice([0, 5])
        rust = f"{name}.load_tile({shape_of(shape)}, [{', '.join(index)}])" + ".padded(5)" * bool(padding)
        return self.add(shape, rust, lambda s, _: tile_at(s[name], shape, [s.get(i, 0) for i in index], padding))

    def like(self, shape):
        """Another tile of the shape: an earlier one, a count, or a broadcast row or column."""
        earlier = [t for t, other in enumerate(self.shapes[:-1]) if math.prod(other) == math.prod(shape)]
        if earlier and self.random.random() < 0.6:
            return self.to(self.random.choice(earlier), shape)
        small = tuple(self.random.choice([1, n, n]) for n in shape)
        if self.random.random() < 0.3:
            t = self.add(small, f"iota({shape_of(small)})", lambda *_: np.arange(math.prod(small)).reshape(small))
        else:
            t = self.to(self.load(shape=self.factor(math.prod(small), 2)), small)
        return self.add(shape, f"t{t}.broadcast({shape_of(shape)})", lambda _, v: np.broadcast_to(v[t], shape))

    def binary(self, t):
        shape = self.shapes[t]
        other = self.like(shape)
        rust, f = self.random.choice(
            [
                ("{} + {}", np.add),
                ("{} * 2 - {}", lambda a, b: 2 * a - b),
                ("select(lt_tile({0}, {1}), {1}, -{0})", lambda a, b: np.where(a < b, b, -a)),
                ("{}.zip_map({}, |a, b| a / (b * b + 1) + b)", lambda a, b: np.trunc(a / (b * b + 1)).astype(int) + b),
            ]
        )
        self.add(shape, rust.format(f"t{t}", f"t{other}"), lambda _, v: f(v[t], v[other]))

    def permute(self, t):
        order = self.random.sample(range(len(self.shapes[t])), len(self.shapes[t]))
        rust = f"permute(t{t}, const_array![{', '.join(map(str, order))}])"
        self.add([self.shapes[t][k] for k in order], rust, lambda _, v: v[t].transpose(order))

    def reshape(self, t):
        self.to(t, self.factor(math.prod(self.shapes[t]), self.random.randint(1, 4)))

    def reduce(self, t):
        shape, axis = self.shapes[t], self.random.randrange(len(self.shapes[t]))
        kept = (*shape[:axis], 1, *shape[axis + 1 :])
        last_nonzero = f"reduce({{}}, {{}}, 0, |a, b| if b != 0 {{{{ b }}}} else {{{{ a }}}}).reshape({shape_of(kept)})"
        rust, f = self.random.choice(
            [
                ("reduce_sum({}, {})", np.sum),
                ("reduce_max({}, {})", np.max),
                (last_nonzero, lambda v, axis: np.apply_along_axis(lambda line: [0, *line[line != 0]][-1], axis, v)),
            ]
        )
        r = self.add(kept, rust.format(f"t{t}", axis), lambda _, v: f(v[t], axis=axis).reshape(kept))
        if math.prod(kept) < 8 or self.random.random() < 0.6:
            self.add(shape, f"t{t} + t{r}.broadcast({shape_of(shape)})", lambda _, v: v[t] + v[r])

    def scan(self, t):
        axis, direction = self.random.randrange(len(self.shapes[t])), self.random.choice(["Forward", "Reverse"])
        flip = (lambda v: np.flip(v, axis)) if direction == "Reverse" else (lambda v: v)
        self.add(
            self.shapes[t],
            f"scan_sum(t{t}, {axis}, reverse::{direction}, 0)",
            lambda _, v: flip(flip(v[t]).cumsum(axis)),
        )

    def cat(self, t):
        shape, axis = self.shapes[t], self.random.randrange(len(self.shapes[t]))
        if 2 * math.prod(shape) <= MOST:
            other, joined = self.like(shape), [n << (k == axis) for k, n in enumerate(shape)]
            self.add(joined, f"cat(t{t}, t{other}, {axis})", lambda _, v: np.concatenate([v[t], v[other]], axis))

    def extract(self, t):
        pieces = [self.random.choice([1, min(n, 2), min(n, 4)]) for n in self.shapes[t]]
        shape = [n // count for n, count in zip(self.shapes[t], pieces, strict=True)]
        index = ", ".join(f"scalar_to_tile((x + n) % {count})" for count in pieces)
        self.add(
            shape,
            f"extract(t{t}, [{index}])",
            lambda s, v: tile_at(v[t], shape, [(s["x"] + s["n"]) % c for c in pieces]),
        )

    def product(self, t):
        """A loop of products, with the tile on one side and a loaded one on the other."""
        m, k = self.factor(math.prod(self.shapes[t]), 2)
        if k > 128:
            m, k = m * k // 32, 32
        n, t = min(1 << self.random.randint(0, 6), MOST // m, MOST // k), self.to(t, (m, k))
        kind, total = self.random.choice(
            [("f16", "f32"), ("f16", "f32"), ("bf16", "f32"), ("i8", "i32"), ("f32", "f32"), ("tf32", "f32")]
        )
        turned = self.random.random() < 0.5
        shape = (n, k) if turned else (k, n)
        loaded = f"ha.load_tile({shape_of(shape)}, [i, y]).cast::<{kind}>()" + ".transpose()" * turned
        rust = f"(0..n).fold(constant(0{total}, {shape_of((m, n))}), |c, i| mma(t{t}.cast(), {loaded}, c)).cast()"

        def twin(s, v):
            others = (tile_at(s["a"], shape, (i, s["y"])) for i in range(s["n"]))
            return sum((v[t] @ (other.T if turned else other) for other in others), np.zeros((m, n), int))

        self.add((m, n), rust, twin)

    def branch(self, t):
        other = self.like(self.shapes[t])
        rust = (
            f"{{ let mut c = t{t}; for i in 0..n {{ match (i + x) % 3 {{ 0 => c += t{other}, 1 => c = -c, "
            f"_ => {{}} }} }} c }}"
        )

        def twin(s, v):
            c = v[t]
            for i in range(s["n"]):
                c = [c + v[other], -c, c][(i + s["x"]) % 3]
            return c

        self.add(self.shapes[t], rust, twin)
