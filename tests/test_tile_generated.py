"""Random tile programs on random shapes and strides, against NumPy. RUTILE_TEST_SEEDS asks for more seeds."""

import itertools
import os

import numpy as np
import pytest

import rutile
from support import Strided
from tile_generator import TileGenerator

KERNELS = 4


def arranged(rng, values):
    """The values in one of the ways that arrays lie in memory, inside a larger array of 99s."""
    way = rng.choice(["aligned", "aligned", "shifted", "transposed", "stepped", "reversed"])
    rows, columns = values.shape[:: -1 if way == "transposed" else 1]
    whole = np.full((2 * rows + 1, (2 * columns + 16) // 8 * 8), 99, values.dtype)
    view = {
        "shifted": whole[1 : rows + 1, 1 : columns + 1],
        "transposed": whole[:rows, :columns].T,
        "stepped": whole[: 2 * rows : 2, : 2 * columns : 2],
        "reversed": whole[:rows, :columns][::-1, ::-1],
    }.get(way, whole[:rows, :columns])
    view[...] = values
    return view


@pytest.mark.filterwarnings("ignore:.*over zeros that pad")
@pytest.mark.parametrize("seed", range(int(os.environ.get("RUTILE_TEST_SEEDS", "4"))))
def test_generated_tile_kernels_match_numpy(seed, tile_device):
    generator, rng = TileGenerator(seed), np.random.default_rng(seed)
    programs = [generator.kernel(f"k{number}") for number in range(KERNELS)]
    kernels = rutile.compile("#[cutile::module] mod m { use cutile::core::*;" + "".join(p[0] for p in programs) + "}")
    for number, (source, slab, twin) in enumerate(programs):
        step = rng.choice([1, 8])
        a, b = (rng.integers(-6, 7, rng.integers(1, 150 // step, 2) * step, np.int32) for _ in range(2))
        shape, rounds = [max(int(rng.integers(1, 2 * n + 2)) // step * step, 1) for n in slab], int(rng.integers(0, 6))
        out = Strided(arranged(rng, np.full(shape, -99, np.int32)))
        inputs = [Strided(arranged(rng, values)) for values in (a, b, a.astype("f2"))]
        kernels[f"k{number}"](out.array, *(each.array for each in inputs), rounds)

        grid = [range(-(-extent // size)) for extent, size in zip(shape, slab, strict=True)]
        blocks = {(x, y): twin(a, b, rounds, x, y) for x, y in itertools.product(*grid)}
        expected = np.block([[blocks[x, y] for y in grid[1]] for x in grid[0]])[: shape[0], : shape[1]]
        np.testing.assert_array_equal(out.host(), expected, source)
        assert (out.whole() != 99).sum() == expected.size, "something outside the output was written"
