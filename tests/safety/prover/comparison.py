"""Runs generated SIMT kernels in every way that is at hand, and compares what they do.

What the prover accepts must pass the checker: as it is, and as lowered for sm_80 and for sm_90. Those runs, and one on
a GPU if there is one, must all panic or all give the same arrays.
"""

import functools
import itertools
import os
import random
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

import rutile
from rutile.bundle import archive, targets
from rutile.bundle.model import scheduler_name
from rutile.compiler.driver.request import Request
from rutile.loading.cached import run_compiler, scheduler
from rutile.runtime.arguments import devices
from tests.safety.prover import race_generator
from tests.safety.prover.race_generator import LENGTH, PARAMETERS
from tests.support import Strided, on_gpu, on_vulkan

LAUNCHES = 6
"""The most launches of a kernel that are compared."""
_GRIDS = [(1, 1, 1), (2, 1, 1), (3, 1, 1), (2, 2, 1), (1, 3, 1), (2, 1, 2)]
_BLOCKS = [
    (1, 1, 1),
    (2, 1, 1),
    (7, 1, 1),
    (32, 1, 1),
    (48, 1, 1),
    (96, 1, 1),
    (300, 1, 1),
    (8, 4, 1),
    (3, 5, 1),
    (4, 1, 2),
]
_NUMBERS = [(100, 3), (1000, 2), (5, 1), (37, 0), (16, 7), (1, 2), (300, 4)]
_FACTORS = [1, 1 << 31, 100, 1 << 63, 3, 1 << 32, 0, 2**64 - 1, 1 << 27, 2**32 - 1, 9]
_WRITTEN = ("a", "b", "c", "sink", "matrix", "counts", "wrapped", "out")
_VIEWS = [lambda x: x, lambda x: x.T, lambda x: x[::-1, ::-1], lambda x: x[::2, 3:]]


class Launch(NamedTuple):
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    n: int
    m: int
    w: int
    layout: int
    """Chooses the strides of the views. In some, `choices` also has invalid values."""

    @property
    def axes(self):
        return max(axis + 1 for axis in range(3) if not axis or self.grid[axis] * self.block[axis] > 1)


class Result(NamedTuple):
    seed: int
    is_accepted: bool = False
    launches: int = 0
    """How many launches ran, each in every way."""
    panics: int = 0
    difference: str = ""


def launches(seed, kernel):
    """Lists the launches that a kernel was written for, and others that its proof must rule out if they race."""
    choices = random.Random(seed)
    shapes = list(itertools.product(_GRIDS, [kernel.block] * 5 if kernel.block else _BLOCKS))
    choices.shuffle(shapes)
    found = (
        Launch(*shape, *choices.choice(_NUMBERS), choices.choice(_FACTORS), choices.randrange(5)) for shape in shapes
    )
    return [launch for launch in found if not kernel.block or launch.axes <= kernel.axes]


@functools.cache
def _inputs(n):
    table = np.random.default_rng(n).integers(12, size=LENGTH, dtype="u4")
    some_bytes = np.array([0, 0, 0, 1, 1, 1, 2, 3, 16, 128, 254, 255], "u1")[table]
    return {
        "table": table,
        "a": np.tile(table[:64], LENGTH // 64),
        "reals": np.array([np.nan, np.inf, -np.inf, -0.0, *range(8)], "f4")[table],
        "bytes": some_bytes,
        "mask": some_bytes.view(bool),
        "doubles": table / 3,
        "records": np.tile(table, 4),
        "sink": np.zeros(2, "u4"),
        "out": np.ones(LENGTH, "u8"),
        **dict.fromkeys(("b", "c", "counts", "wrapped"), np.ones(LENGTH, "u4")),
    }


def _argument(kernel, name, launch):
    if PARAMETERS[name] == "usize":
        return getattr(launch, name)
    inputs = _inputs(launch.n)
    if name in ("view", "matrix"):
        whole = inputs["table"][: 40 * 30].reshape(40, 30).copy()
        if name == "view" and launch.layout == len(_VIEWS):
            return np.broadcast_to(whole[:1, :1], whole.shape)
        return _VIEWS[launch.layout % len(_VIEWS)](whole)
    if name in ("codes", "choices"):
        return inputs["table"] if launch.layout == 0 else inputs["table"] % 3
    if name == "records":
        return inputs[name].view(kernel.dtype(name))
    return inputs[name].copy() if name in _WRITTEN else inputs[name]


def run(kernel, names, launch, is_on_gpu):
    """Gives how a launch ended, and the arrays that it may have written if it ended well."""
    given = {name: _argument(kernel, name, launch) for name in names}
    if is_on_gpu:
        given = {name: _on_gpu(name, value) for name, value in given.items()}
    try:
        with warnings.catch_warnings(action="error"):  # A barrier that is not proven may only warn.
            kernel[launch.grid, launch.block](*(getattr(each, "array", each) for each in given.values()))
            if is_on_gpu:
                rutile.synchronize()
    except rutile.CheckError as error:
        return f"the checker's `{error.kind}`", {}
    except rutile.KernelPanic:
        return "a panic", {}
    except (rutile.LaunchError, UserWarning):
        return "a refusal", {}
    written = {name: given[name] for name in _WRITTEN if name in given}
    if is_on_gpu:
        written = {name: each.host() if name == "matrix" else each.numpy() for name, each in written.items()}
    return "a wrong value" if "sink" in written and written["sink"][1] else "success", written


def _on_gpu(name, value):
    if name in ("view", "matrix"):
        return Strided(value)
    return rutile.to_device(value) if isinstance(value, np.ndarray) else value


def _build(kernels, folder):
    """Compiles the kernels that the prover accepts into one bundle. Gives its path and their names."""
    source, built = Path(folder, "generated.rs"), Path(folder, "generated.rutile")
    source.write_text(race_generator.source(kernels))
    checked = targets.parse_target("cpu+check")
    wanted = [(checked, "general"), (f"{checked}+sm_80", "general"), (f"{checked}+sm_90", "aligned")]
    if on_gpu() or on_vulkan():
        gpu = devices.get(rutile.zeros(1)._device).mode(False).targets[0]
        wanted += [(gpu, variant) for variant in targets.variants(gpu)]
    bundle = run_compiler(Request(source, targets=tuple(wanted), verdicts=True))
    bundle.blobs[scheduler_name()] = scheduler()
    built.write_bytes(archive.to_bytes(bundle))
    return built, set(bundle.kernels)


def _outcomes(kernel, launch, checked, on_device):
    """Yields the name of each way of running a launch, with how that ended and what it wrote."""
    for emulated in ("", "sm_80", "sm_90"):
        try:
            with mock.patch.dict(os.environ, RUTILE_EMULATE=emulated):
                outcome = run(checked[kernel.name], kernel.parameters, launch, False)
        except rutile.SetupError as error:
            # The general variant ran as sm_80. A launch that the aligned one declines has nothing more to show.
            if emulated != "sm_90" or "has no code" not in str(error):
                raise
        else:
            yield emulated or "the CPU device", *outcome
    if on_device:
        yield "the GPU", *run(on_device[kernel.name], kernel.parameters, launch, True)


def _compare(seed, kernel, checked, on_device):
    """Runs one kernel's launches in every way, up to the first difference."""
    result = Result(seed, is_accepted=True)
    for launch in launches(seed, kernel):
        outcomes = _outcomes(kernel, launch, checked, on_device)
        first, end, written = next(outcomes)
        if end == "a refusal":
            continue
        result = result._replace(launches=result.launches + 1, panics=result.panics + (end == "a panic"))
        if end not in ("success", "a panic"):
            return result._replace(difference=f"{end} on {first}, in {launch}")
        for way, other_end, other_written in outcomes:
            if other_end != end:
                return result._replace(difference=f"{end} on {first} but {other_end} on {way}, in {launch}")
            for name in written:
                if not np.array_equal(written[name], other_written[name]):
                    return result._replace(difference=f"`{name}` differs between {first} and {way}, in {launch}")
        if result.launches == LAUNCHES:
            break
    return result


def compare(kernels):
    """Yields the `Result` of each kernel, given them by their seeds."""
    with tempfile.TemporaryDirectory() as folder:
        built, accepted = _build(kernels.values(), folder)
        checked = rutile.load(built, check=True)
        on_device = rutile.load(built, device=rutile.zeros(1).device, check=False) if on_gpu() or on_vulkan() else None
    for seed, kernel in kernels.items():
        yield _compare(seed, kernel, checked, on_device) if kernel.name in accepted else Result(seed)
