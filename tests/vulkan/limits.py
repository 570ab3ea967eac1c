"""What the device-independent tests need and a Vulkan device may lack. Such tests are skipped there."""

import re

from tests.support import flushes_subnormals

REFUSAL = re.compile(
    r"neither a CPU nor a CUDA GPU \(DLPack type 7\)|is pinned to vulkan, but parameter .* is on cpu"
    r"|only CUDA has .*|Vulkan has no stack|Vulkan does not promise .*|TMA needs CUDA|runs in clusters"
    r"|largest allocation"
)
"""The refusals that are by design, of other libraries' arrays among them.

Any other, such as of an instruction that LLVM made, is a failure.
"""

SHORTAGE = re.compile(r"shared memory, and (this device|a block on (this device|vulkan\S*)) has \d+")
"""A test's own kernel may need more than the device has. The operations must fit every device."""

WITH_SUBNORMALS = (
    "ops/test_primitives.py::test_histogram[x3-",
    "ops/test_primitives.py::test_histogram[x4-",
    "simt/test_language.py::test_matches_native_rust[exact_floats]",
    "simt/test_numbers.py::test_narrow_floats_round_once[bf16",
    "simt/raw/test_numbers.py::test_arithmetic_on_halves",
    "simt/raw/test_numbers.py::test_conversions",
    "simt/raw/test_sweep.py::test_each_rounding_is_exact",
    "simt/raw/test_sweep.py::test_extremes_of_floats",
    "simt/raw/test_sweep.py::test_approximations_are_as_close_as_promised",
    "tile/test_numbers.py::test_every_half_and_every_tie_narrows_once[at hand]",
)
"""The tests whose operands or results are subnormal numbers of `f32`, `f64` or `bf16`."""


def excuse(test, error):
    """Gives the reason for which a test's error is by design, if it is."""
    if test.startswith("tests/vulkan/"):
        return None
    found = REFUSAL.search(str(error)) or (not test.startswith("tests/ops/") and SHORTAGE.search(str(error)))
    return found and found[0]


def needs_subnormals(test):
    return test.removeprefix("tests/").startswith(WITH_SUBNORMALS) and flushes_subnormals()
