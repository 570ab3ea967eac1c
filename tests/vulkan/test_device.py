"""The Vulkan device itself. The rest of the suite runs on it too, with `RUTILE_DEVICE=vulkan`."""

import dataclasses
import gc
import itertools
import os
import pickle
import random
import shutil
import threading
import time

import numpy as np
import pytest

import rutile
from rutile.bundle import cache, eviction
from rutile.runtime.arguments import devices
from rutile.runtime.launch.launcher import Launcher
from tests.support import BASIC, NO_RUST, TESTS, command, dev, floats, in_process, panics, python

pytestmark = pytest.mark.needs_vulkan

SOURCE = TESTS / "vulkan/kernels/device.rs"
PROGRAM = f"""
import os, time, numpy as np, rutile
from rutile.runtime.arguments import devices
kernels = rutile.load({str(BASIC)!r})
x, y = rutile.zeros(8), rutile.zeros(4)
gpu = devices.get(x._device)
"""


@pytest.fixture(scope="module")
def kernels():
    return rutile.load(SOURCE)


@pytest.fixture
def gpu():
    return devices.get(rutile.zeros(1)._device)


def test_devices_are_named_and_pinned_as_cudas_are(basic, monkeypatch):
    x = dev([1, 2], "f4")
    assert x.device.startswith("vulkan:") and pickle.loads(pickle.dumps(x)).device == x.device
    with pytest.raises(rutile.LaunchError, match=f"`x` is on cpu, but `y` is on {x.device}"):
        basic.axpy(1, np.ones(2, "f4"), x)
    with pytest.raises(rutile.LaunchError, match=r"is pinned to vulkan, but parameter `x` is on cpu; rutile.to_device"):
        rutile.load(BASIC, device="vulkan").axpy(1, np.ones(2, "f4"), np.ones(2, "f4"))
    with pytest.raises(rutile.LaunchError, match=f"is pinned to cpu, but parameter `x` is on {x.device}"):
        rutile.load(BASIC, device="cpu").axpy(1, x, dev([1, 2], "f4"))
    with pytest.raises(rutile.SetupError, match="vulkan:99 is needed, but the last Vulkan device is"):
        rutile.zeros(1, device="vulkan:99")
    monkeypatch.delenv("RUTILE_DEVICE")
    assert not rutile.zeros(1).device.startswith("vulkan")
    basic.axpy(2, x, y := rutile.zeros(2, device=x.device))  # Without a pin, a kernel goes where its arrays are.
    assert y.numpy().tolist() == [2, 4]


def test_other_libraries_get_a_copy_or_a_reason():
    x = dev([1, 2], "f4")
    assert not hasattr(x, "__cuda_array_interface__")
    with pytest.raises(BufferError, match="cannot be shared with another library"):
        np.from_dlpack(x)
    assert np.from_dlpack(x, device="cpu").tolist() == np.asarray(x).tolist() == [1, 2]


@pytest.mark.parametrize("size", [0, 1, 6, 65536, 65540, (8 << 20) + 3, 13 << 20])
def test_copies_of_any_size_and_offset_arrive_whole(size):
    values = np.random.default_rng(size).integers(256, size=size, dtype="u1")
    whole, pinned = rutile.zeros(size + 2, "u1"), rutile.pinned(size + 5, "u1")
    whole[1:-1] = values
    whole.copy_to(pinned[3:]).wait()
    assert np.array_equal(dev(values).numpy(), values) and np.array_equal(pinned, np.pad(values, (4, 1)))


def test_arrays_never_share_memory_and_all_of_it_comes_back(gpu):
    choices, live = random.Random(0), {}
    gc.collect()
    rutile.zeros(1)
    in_use = lambda: sum(each.size for each in gpu._heap._buffers) - sum(size for size, _ in gpu._heap._runs)  # noqa: E731
    before = in_use()
    for step in range(600):
        if live and choices.random() < 0.45:
            del live[choices.choice(list(live))]
        else:
            size = choices.choice([0, 1, 256, 257, 5000, 1 << 20, *[3 << 20] * 3, *[40 << 20] * (step % 40 == 0)])
            live[step] = gpu.allocate(size), size
        spans = sorted((each.address, each.address + max(size, 1)) for each, size in live.values())
        assert all(end <= start and start % 256 == 0 for (_, end), (start, _) in itertools.pairwise(spans))
    live.clear()
    rutile.zeros(1)
    assert in_use() - before <= 512 * len(gpu._heap._buffers)  # The ends of a buffer may not be aligned.


def test_memory_that_is_dropped_is_reused_only_after_its_kernels(basic):
    x, y = dev(np.ones(256), "f4"), rutile.zeros(256)
    basic.slow_increment(50_000, x)
    basic.axpy(1.0, x, y)
    del x
    reuse = [dev(np.full(256, 9), "f4") for _ in range(4)]
    assert (y.numpy().tolist(), reuse[0].numpy().tolist()) == ([2] * 256, [9] * 256)


def test_too_much_memory_is_an_error_that_does_no_harm(gpu, monkeypatch):
    with pytest.raises(rutile.SetupError, match=r"cannot allocate 1125899906842624 bytes on vulkan:\d+: it"):
        rutile.zeros(1 << 50, "u1")
    with pytest.raises(rutile.SetupError, match="bytes of pinned memory for vulkan"):
        rutile.pinned(1 << 50, "u1")
    run, refusals = gpu._functions.run, [-2]
    monkeypatch.setattr(
        gpu._functions,
        "run",
        lambda name, *rest: refusals.pop() if name == "vkAllocateMemory" and refusals else run(name, *rest),
    )
    rutile.zeros(33 << 20, "u1")
    gpu.allocate(900 << 20)  # It is refused once, so the heap gives back what it does not use, and asks again.
    assert not refusals and not gpu._heap._unused
    gpu._heap.tidy(keeps_unused=False)
    refusals += [-2, -2]
    with pytest.raises(rutile.SetupError, match="the device is out of memory"):
        gpu.allocate(900 << 20)
    assert dev([1, 2]).numpy().tolist() == [1, 2]


def test_a_lost_device_says_so_at_every_use():
    program = """kernels.axpy(1, y, x); x.numpy()
calls = dict(gpu._queue._direct)
gpu._queue._direct["vkQueueSubmit"] = lambda *_: -4
for use in (x.numpy, lambda: kernels.axpy(1, y, x), rutile.synchronize, lambda: rutile.zeros(1)):
    try: use()
    except rutile.Error as error: print(error)
    gpu._queue._direct = calls"""
    done = python(PROGRAM + program)
    assert done.stdout.count("the device is lost") == done.stdout.count("cannot use the device again") == 4, done.stderr


def test_a_long_grid_is_folded(kernels, gpu, monkeypatch):
    monkeypatch.setattr(gpu, "_commands", gpu._commands._replace(most_blocks=min(gpu._commands.most_blocks, 65535)))
    out, data = rutile.zeros((2, 140_000), "u4"), rutile.zeros(4 * 70_000 + 1)
    kernels.places[(140_000, 2), 1](out)
    kernels.bump(data, 1.5)
    assert (out.numpy() == np.add(range(140_000), [[140_000], [140_007]])).all() and (data.numpy() == 1.5).all()


def test_a_block_that_the_device_cannot_hold_is_refused(gpu, monkeypatch):
    kernels, x = rutile.load(BASIC), rutile.zeros(8)
    with pytest.raises(rutile.LaunchError, match=rf"\.rs:\d+.* a block on this device has {gpu.max_shared_bytes}"):
        kernels.axpy[1, 8, gpu.max_shared_bytes + 1](1, x, rutile.zeros(8))
    monkeypatch.setattr(gpu.adapter.limits, "maxComputeWorkGroupInvocations", 128)
    with pytest.raises(rutile.LaunchError, match=r"can have blocks of 128 threads on .*, not \(999, 1, 1\)"):
        kernels.axpy[1, 999](1, x, rutile.zeros(8))


def test_large_arguments_stay_with_their_launch(kernels):
    tables, out = np.arange(300, dtype="u4").reshape(3, 100) ** 2, rutile.zeros(100, "u4")
    recording = rutile.record(lambda: [kernels.look_up(table.tolist(), out) for table in tables])
    for table in tables:
        kernels.look_up(table.tolist(), out)
    recording()
    recording()
    assert (out.numpy() == 3 * tables.sum(0)).all()


def test_kernels_share_their_sources_statics():
    first, second, out = rutile.load(SOURCE), rutile.load(SOURCE), rutile.zeros(2, "u4")
    first.count_launch[1, 1](2)
    first.count_launch[1, 1](0)
    first.read_launches(out[:1])
    second.read_launches(out[1:])
    assert out.numpy().tolist() == [19, 10]


def test_later_launches_take_the_fast_paths_and_share_submissions(basic, kernels, gpu, monkeypatch):
    x, y = dev(np.ones(64), "f4"), rutile.zeros(64)
    basic.axpy(0.0, x, y)
    kernels.bump(y, 1.0)
    monkeypatch.setattr(Launcher, "_launch", lambda *_: pytest.fail("it took the general path"))
    monkeypatch.setattr("rutile.runtime.vulkan.queue._SECONDS_BETWEEN_SUBMISSIONS", 1.0)
    before = gpu._queue.submit()
    for step in range(100):
        basic.axpy(float(step), x, y)
        kernels.bump(y, 1.0)
    assert gpu._queue.submit() - before <= 3
    assert (y.numpy() == 101 + sum(range(100))).all()


def test_a_recording_has_barriers_only_between_launches_that_conflict(basic, gpu, monkeypatch):
    x, (a, b, c), barriers = dev(np.ones(64), "f4"), (rutile.zeros(64) for _ in range(3)), []
    work = lambda: (basic.axpy(1, x, a), basic.axpy(2, x, b), basic.add(a, b, c), basic.axpy(5, x, a))  # noqa: E731
    work()
    barrier = gpu._queue.barrier
    monkeypatch.setattr(gpu._queue, "barrier", lambda *given: (barriers.append(given), barrier(*given)))
    gpu.synchronize()
    barriers.clear()
    recording = rutile.record(work)
    assert len(barriers) == 2 + 2  # The command buffer has one at each end.
    recording()
    assert [each.numpy()[0] for each in (a, b, c)] == [12, 4, 11]


def test_threads_launch_copy_and_allocate_at_once(basic):
    results = {}

    def work(number):
        total = rutile.zeros(1001)
        for _ in range(30):
            basic.axpy(1.0, dev(np.full(1001, number), "f4"), total)
            results[number] = set(total.numpy())

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert results == {number: {30 * number} for number in range(4)}


def test_the_last_launches_run_and_print_without_a_wait(basic, capsys):
    basic.greet(1)
    basic.greet(1)
    shown, deadline = "", time.monotonic() + 30
    while shown.count("\n") < 2 and time.monotonic() < deadline:
        time.sleep(0.05)
        shown += capsys.readouterr().out
    assert shown == "hello from 0\n" * 2


def test_a_panic_comes_once_and_the_device_goes_on(basic):
    x, y = dev(np.ones(8), "f4"), rutile.zeros(8)
    with panics("the len is 4") as caught:
        basic.axpy(1.0, x, rutile.zeros(4))
    assert caught.value.line == 5
    basic.axpy(1.0, x, y)
    assert y.numpy().tolist() == [1] * 8
    done = python(PROGRAM + "kernels.axpy(1, x, y); print('the end')")
    assert (done.returncode, done.stdout, "the len is 4" in done.stderr) == (1, "the end\n", True), done.stderr


def test_a_forked_child_gets_a_clear_message():
    program = """kernels.axpy(1, y, x); kernels.axpy(1, y, x); x.numpy()
if os.fork(): os.wait()
try: kernels.axpy(1, y, x); print("launched", flush=True)
except rutile.SetupError as error: print(error, flush=True); os._exit(0)"""
    done = python(PROGRAM + program)
    assert done.stdout.endswith('start workers with the "spawn" method\nlaunched\n'), done.stderr


def test_pipelines_are_cached_and_a_damaged_entry_is_made_again(empty_cache):
    program = PROGRAM + "kernels.axpy(2, rutile.to_device(np.ones(4, 'f4')), y); print(y.numpy())"
    assert python(program).stdout == "[2. 2. 2. 2.]\n"
    (entry,) = (empty_cache / "pipelines").iterdir()
    first = entry.stat().st_ino
    assert (python(program).stdout, entry.stat().st_ino) == ("[2. 2. 2. 2.]\n", first)
    entry.write_bytes(damaged := entry.read_bytes()[:-1] + b"damage")
    assert python(program).stdout == "[2. 2. 2. 2.]\n" and entry.read_bytes() != damaged
    assert entry in eviction.entries(cache.folders())


def test_a_portable_bundle_runs_without_rust_and_says_what_a_device_lacks(tmp_path, gpu, monkeypatch):
    in_process("build", SOURCE, "--arch", "vulkan", "--no-cpu", "-o", path := tmp_path / "k.rutile")
    program = f"import rutile; x = rutile.zeros(9); rutile.load({str(path)!r}).bump(x, 2.0); print(x.numpy().sum())"
    assert python(program, **NO_RUST).stdout == "18.0\n"
    target = gpu.adapter.target
    monkeypatch.setattr(gpu.adapter, "target", dataclasses.replace(target, features=target.features - {"float64"}))
    with pytest.raises(rutile.SetupError, match=r"kernel `halve` at .*device.rs:\d+.* needs float64, which"):
        rutile.load(path).halve(dev(floats(4), "f8"))


def test_a_bundle_without_vulkan_code_says_how_to_add_it(tmp_path, gpu):
    in_process("build", BASIC, "--arch", "cpu", "-o", path := tmp_path / "k.rutile")
    with pytest.raises(rutile.SetupError, match=r"run: rutile build basic.rs .*--arch vulkan"):
        rutile.load(path).axpy(1, rutile.zeros(1), rutile.zeros(1))


def test_the_commands_know_vulkan(tmp_path, gpu, capsys):
    in_process("demo", "--device", "vulkan", "-o", tmp_path / "picture.png")
    assert capsys.readouterr().out.count("matches NumPy") == 5
    done = command("doctor")
    assert f"target {gpu.adapter.target.name}; a test kernel ran" in done.stdout and not done.returncode, done.stdout
    in_process("bench", BASIC, "axpy", "a=2.0", "x=4096", "y=4096")
    assert f"axpy on {gpu.name} through Vulkan" in capsys.readouterr().out
    if shutil.which("spirv-dis"):
        in_process("inspect", BASIC, "axpy", "--arch", "vulkan", "--stage", "spirv")
        assert "OpEntryPoint GLCompute" in capsys.readouterr().out


def test_the_doctor_offers_a_real_gpu_where_there_is_no_cuda_one(gpu, monkeypatch):
    from rutile.cli import doctor

    monkeypatch.delenv("RUTILE_DEVICE")
    for is_gpu, has_cuda in itertools.product([False, True], repeat=2):
        for adapter in doctor.adapters.adapters():
            monkeypatch.setattr(adapter, "is_gpu", is_gpu)
        monkeypatch.setattr(doctor.driver, "device_count", lambda count=has_cuda: count)
        assert ("set RUTILE_DEVICE=vulkan" in doctor._vulkan_devices()) == (is_gpu and not has_cuda)


@pytest.mark.skipif("validation" not in os.environ.get("VK_INSTANCE_LAYERS", ""), reason="nothing validates")
def test_the_validation_layers_end_a_process_that_misuses_vulkan():
    program = (
        "from rutile.runtime.vulkan import structures\ngpu._functions.create('Buffer', structures.BufferCreateInfo())"
    )
    done = python(PROGRAM + program)
    assert done.returncode and "VUID-VkBufferCreateInfo" in done.stdout + done.stderr
