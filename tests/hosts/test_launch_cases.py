"""The Python and the C launcher follow the table of launch cases. `launch_cases.rs` holds the Rust one to it."""

import ctypes
import math
import re

import numpy as np
import pytest

import rutile
from rutile.runtime.device import grids
from tests.hosts.test_cpp import NVCC, aligned, folder, kernels, mocked  # noqa: F401
from tests.support import TESTS

LINES = (TESTS / "hosts/cargo/simt/src/launch_cases.txt").read_text().splitlines()
CASES = [[part.strip() for part in line.split("|")] for line in LINES if not line.startswith("#")]


def numbers(text):
    return tuple(map(int, re.split("[, ]", text)))


def launch_of(name, shape, launch):
    """Gives what stands between the square brackets, and the arguments."""
    dtype = np.uint32 if name in ("reverse", "cube") else np.float32
    first, second = (aligned(math.prod(numbers(shape)) + 1, dtype=dtype)[1:].reshape(numbers(shape)) for _ in range(2))
    values = {"axpy": (2.0, first, second), "copy": (first, second), "reverse": (first,), "cube": (first.size, first)}
    return None if launch == "inferred" else tuple(map(numbers, launch.split())), values[name]


def require(expected, sizes, refusal):
    if expected.startswith("refused: "):
        assert expected.removeprefix("refused: ") in refusal and not sizes
    else:
        assert (sizes, refusal) == (() if expected == "nothing" else numbers(expected), "")


@pytest.mark.parametrize(("name", "shape", "launch", "expected"), CASES)
def test_python(kernels, name, shape, launch, expected):  # noqa: F811
    items, values = launch_of(name, shape, launch)
    sizes, refusal = (), ""
    try:
        plan = kernels[name]._bind(items and grids.parse(name, items), values)[2]
        if not plan.is_empty:
            sizes = (*plan.shape.grid, *plan.shape.block)
    except rutile.LaunchError as error:
        refusal = str(error)
    require(expected, sizes, refusal)


@pytest.mark.skipif(not NVCC, reason="there is no nvcc, which has cuda.h")
@pytest.mark.parametrize(("name", "shape", "launch", "expected"), CASES)
def test_c(mocked, name, shape, launch, expected):  # noqa: F811
    items, values = launch_of(name, shape, launch)
    (code := ctypes.c_void_p.in_dll(mocked.library, "last_code")).value = None
    refusal = mocked.launch(name, items, *values)[1]
    sizes = tuple((ctypes.c_uint * 6).in_dll(mocked.library, "last_configuration")) if code.value else ()
    require(expected, sizes, refusal)
