"""Products of a matrix and a vector: their results, their early loads, and how few instructions they take."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rutile
from rutile.bundle import targets, variants
from rutile.compiler.targets.nvidia import assembler
from tests.support import dev, on_gpu, panics
from tests.tile import KERNELS


@pytest.fixture(scope="module")
def kernels():
    return rutile.load(KERNELS / "vectors.rs")


def numbers(dtype, *shapes):
    return [np.random.default_rng(seed).integers(-9, 9, shape).astype(dtype) for seed, shape in enumerate(shapes)]


def code_of(kernel):
    return kernel._code(targets.gpu_targets(90), variants.scheduled("aligned", kernel._schedule))[0]


@pytest.mark.usefixtures("hopper_device")
def test_loads_that_move_to_the_start_keep_their_conditions():
    """An absent tensor has an address that cannot be read."""
    project = rutile.load(KERNELS / "vectors.rs").project
    matrix, x, extra = numbers("i4", (44, 200), 200, 44)
    y = rutile.zeros(44, "i4")
    project(y, dev(x), dev(matrix), None, 0)
    assert_array_equal(y.numpy(), matrix @ x)
    project(y, dev(x), dev(matrix), dev(extra), 2)
    assert_array_equal(y.numpy(), 9 * (matrix @ x + extra))
    with panics("-1 rounds"):
        project(y, dev(x), dev(matrix), None, -1)


@pytest.mark.usefixtures("hopper_device")
def test_the_blocks_of_a_cluster_load_early_too():
    kernel = rutile.load(KERNELS / "vectors.rs").in_halves
    (matrix, x), y = numbers("i4", (44, 200), 200), rutile.zeros(44, "i4")
    kernel(y, dev(x), dev(matrix))
    assert_array_equal(y.numpy(), matrix @ x)
    assert code_of(kernel).split == 2 and len(code_of(kernel).early_slots) == 1


@pytest.mark.usefixtures("hopper_device")
def test_a_factor_is_loaded_as_the_tensor_cores_take_it():
    kernel = rutile.load(KERNELS / "vectors.rs").on_tensor_cores.specialize(tma=0)
    (matrix, x), y = numbers("f2", (2, 40, 64), (2, 1, 64)), rutile.zeros(40)
    kernel(y, dev(x), dev(matrix))
    assert_array_equal(y.numpy(), (matrix.astype("f4") * x).sum((0, 2)))
    assert code_of(kernel).dynamic_shared_bytes < matrix.nbytes / 8


@pytest.mark.skipif(not assembler.find_tool("nvdisasm"), reason="there is no nvdisasm")
def test_only_the_early_inputs_are_read_before_the_last_wait(kernels):
    slots = [parameter.request_slot for parameter in kernels.project._kernel.parameters]
    assert code_of(kernels.project).early_slots == (slots[2], slots[3])
    listing = assembler.disassemble(assembler.assemble(kernels.project.ptx("sm_90"), "sm_90").cubin)
    *parts, rest = listing.split("ACQBULK")
    accesses = [re.findall(r"\b(?:LDG(?:\.E\.NA\.128)?|STG|LD|ST|ATOMG?|EXIT)\b", part) for part in parts]
    assert accesses == [[], ["LDG.E.NA.128"] * 8, ["LDG"]] and "LDG.E.128" in rest
    # Each thread has a part of 8 rows. Its 5 steps of shuffles would otherwise take 8 each.
    assert rest.count("SHFL") == 4 + 2 + 1 + 1 + 1 + 1


def test_a_recorded_launch_waits_for_a_matrix_that_another_writes(kernels):
    """On a GPU, the launches that write are slow, and each lets the next start."""
    rounds, factor = (20_000, pow(3, 20_000, 1 << 32)) if on_gpu() else (1, 3)
    tall, square, x = numbers("u4", (64 * 64, 64), (64, 64), 64)
    weights, fixed, vector = (dev(each.view("i4")) for each in (tall, square, x))
    made, y = rutile.zeros((64, 64), "i4"), rutile.zeros(64, "i4")

    def step():
        kernels.project(made.reshape(-1), vector, weights, None, rounds)
        kernels.project(y, vector, fixed, None, 0)
        kernels.project(made[0], y, fixed, None, rounds)
        kernels.project(vector, y, made, y, 0)

    recording = rutile.record(step)
    for _ in range(3):
        recording()
        matrix, between = (tall @ x * np.uint32(factor)).reshape(64, 64), square @ x
        matrix[0] = square @ between * np.uint32(factor)
        x = matrix @ between + between
        assert_array_equal(vector.numpy().view("u4"), x)
