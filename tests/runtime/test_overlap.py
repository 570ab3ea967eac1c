"""What overlaps on a GPU: the launches of a recording, and copies of pinned memory. `test_mock_gpu.py` has more."""

import itertools
import random
import re

import numpy as np
import pytest

import rutile
from rutile.bundle import targets
from rutile.compiler.targets.nvidia import assembler
from rutile.runtime.launch import dependencies
from rutile.runtime.launch.dependencies import Access
from tests.support import TESTS, dev, on_gpu, panics


@pytest.fixture(scope="module")
def kernels():
    return rutile.load(TESTS / "runtime/kernels/overlap.rs")


def code_of(kernel, architecture=90):
    return kernel._code(targets.gpu_targets(architecture), "aligned")[0]


@pytest.mark.parametrize("window", [1024, 7])
def test_the_edges_order_every_conflict_and_nothing_else(monkeypatch, window):
    monkeypatch.setattr(dependencies, "WINDOW", window)
    choices = random.Random(window)

    def access():
        low = (1 << 63) + choices.randrange(60)
        return Access(low, low + choices.randrange(1, 6), choices.random() < 0.4)

    def conflict(first, second):
        pairs = itertools.product(first or (), second or ())
        return None in (first, second) or any(
            (a.writes or b.writes) and a.low < b.high and b.low < a.high for a, b in pairs
        )

    launches = [
        None if choices.random() < 0.03 else [access() for _ in range(choices.randrange(4))] for _ in range(200)
    ]
    ancestors = []
    for launch, direct in zip(launches, dependencies.predecessors(launches), strict=True):
        indirect = set().union(*(ancestors[each] for each in direct))
        conflicts = {number for number in range(len(ancestors)) if conflict(launches[number], launch)}
        assert indirect.isdisjoint(direct) and conflicts <= indirect | set(direct)
        assert conflicts >= set(direct) or window < len(launches)
        ancestors.append(indirect | set(direct))


def test_only_a_kernel_that_keeps_to_its_arrays_may_run_beside_others(kernels):
    names = ("mix", "combine", "count", "poke", "say", "meet")
    assert [name for name in names if code_of(kernels[name]).is_confined] == ["mix", "combine", "count"]
    assert code_of(kernels.mix, 80).is_confined and not code_of(kernels.mix, 80).waits_at_start


@pytest.mark.skipif(not assembler.find_tool("nvdisasm"), reason="there is no nvdisasm")
@pytest.mark.parametrize("name", ["mix", "combine"])
def test_machine_code_waits_before_it_touches_memory_or_ends(kernels, name):
    listing = assembler.disassemble(assembler.assemble(kernels[name].ptx("sm_90"), "sm_90").cubin)
    before, after = listing.split("ACQBULK")
    assert not re.search(r"\b(LDG|STG|LD|ST|ATOMG?|REDG?|EXIT)\b", before) and "LDG" in after
    assert ("UBLKPF" in before) == code_of(kernels[name]).takes_requests == (name == "combine")
    for part in (before, after):
        assert len(re.findall(r"@!?U?P\d PREEXIT", part)) == part.count("PREEXIT") == (name == "combine")


@pytest.mark.parametrize("seed", range(4))
def test_a_recording_gives_what_its_launches_would_in_order(kernels, seed):
    """The parts of one array overlap in many ways, and on a GPU some launches are far slower than others."""
    choices, size = random.Random(seed), (1 << 10 + 3 * seed if on_gpu() else 256)
    expected = np.random.default_rng(seed).integers(1 << 32, size=(17 + 4 * seed) * size, dtype="u4")
    memory, steps = dev(expected), []
    while len(steps) < 150:
        starts = [choices.randrange(expected.size // size * 2 - 1) * size // 2 for _ in range(3)]
        if all(abs(starts[0] - other) >= size for other in starts[1:]) and starts[0] > size:
            rounds = choices.choice([0, 1, 5000 if on_gpu() else 2])
            steps.append((choices.random() < 0.6, rounds, [slice(at, at + size) for at in starts]))

    def launch():
        for is_tiled, rounds, (y, a, b) in steps:
            if is_tiled:
                kernels.combine(rounds, memory[y], memory[a], memory[b])
            else:
                kernels.mix(rounds, memory[a], memory[y])

    recording = rutile.record(launch)
    for _ in range(3):
        recording()
        for is_tiled, rounds, (y, a, b) in steps:
            combined = (expected[a] ^ expected[b]) * pow(3, rounds, 1 << 32)
            expected[y] = combined if is_tiled else 3 * expected[y] + expected[a][::-1]
    assert (memory.numpy() == expected).all()


def test_launches_with_other_effects_keep_their_places(kernels, capfd):
    x, y, z = dev([1], "u4"), dev([0], "u4"), dev([5], "u4")
    addresses = dev([y._address], "u8")

    def launch():
        kernels.mix(20_000, x, y)
        kernels.poke[1, 1](addresses)
        kernels.mix(20_000, x, y)
        kernels.say[1, 1](y)
        kernels.say[1, 1](z)

    rutile.record(launch)()
    rutile.synchronize()
    assert capfd.readouterr().out == "7\n5\n"


@pytest.mark.parametrize("length", [0, 5, 1 << 22 if on_gpu() else 1000])
def test_chunks_stream_through_two_buffers(kernels, length):
    inputs, outputs = rutile.pinned((6, length), "u4"), rutile.pinned((6, length), np.uint32)
    assert type(inputs) is np.ndarray and not inputs.any()
    inputs[...] = np.arange(inputs.size).reshape(inputs.shape)
    x, y = rutile.zeros((2, 2, length), "u4")
    for chunk in range(6):
        x[chunk % 2].copy_from(inputs[chunk])
        y[chunk % 2].copy_from(inputs[0])
        kernels.mix(100, x[chunk % 2], y[chunk % 2])
        transfer = y[chunk % 2].copy_to(outputs[chunk])
    transfer.wait()
    assert (outputs == 3 * inputs[0] + inputs[:, ::-1]).all()
    x[0].copy_from(np.ones(length, "u4"))  # Any NumPy array will do, and it is kept alive.
    x[1].copy_from(inputs[1])
    x[1] = 7
    assert (x.numpy() == [[1], [7]]).all()


def test_waiting_for_a_copy_raises_a_panic_before_it(kernels):
    y = rutile.zeros(4, "u4")
    with panics("index out of bounds"):
        kernels.mix(0, rutile.zeros(2, "u4"), y)
        y.copy_to(rutile.pinned(4, "u4")).wait()
        pytest.fail("the wait hid the panic")


def test_a_copy_that_does_not_fit_says_why():
    array, host = rutile.zeros((4, 4)), rutile.pinned((4, 4))
    for copy, message in [
        (lambda: array.copy_from([1.0]), "takes a plain NumPy array, not a list"),
        (lambda: array.copy_from(host[:2]), r"float32 with the shape \(4, 4\), not float32 with \(2, 4\)"),
        (lambda: array.copy_to(host.view("i4")), "not int32"),
        (lambda: array.copy_to(host.T), "the NumPy array is not one"),
        (lambda: array[:, :2].copy_from(np.zeros((4, 2), "f4")), "the device array is not one"),
        (lambda: array[0].copy_to(np.broadcast_to(host[0], 4)), "read-only"),
        (lambda: rutile.pinned(-1), "negative size"),
    ]:
        with pytest.raises(rutile.LaunchError, match=message):
            copy()
