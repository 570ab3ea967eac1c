"""The kernels of a CUDA textbook compile with no `unsafe`, and their broken twins are refused."""

import numpy as np
import pytest

import rutile
from rutile.bench import textbook
from support import verdicts
from textbook import CASES, TWINS, launch, twins_source


@pytest.fixture(scope="module")
def kernels():
    return rutile.load(textbook.SOURCE)


@pytest.fixture(scope="module")
def refusals():
    return verdicts(twins_source())


def test_every_kernel_is_safe_and_has_a_case_and_a_twin():
    sources = textbook.kernel_sources()
    assert sources.keys() == CASES.keys() == {twin["of"] for twin in TWINS.values()}
    assert not any("unsafe" in source for source in sources.values())


@pytest.mark.parametrize("name", CASES)
def test_the_answer_is_right(kernels, name):
    np.testing.assert_allclose(launch(kernels[name], CASES[name]), CASES[name].expected(), rtol=1e-4, atol=1e-4)


@pytest.mark.needs_rust
@pytest.mark.parametrize("name", TWINS)
def test_a_broken_twin_is_refused(refusals, name):
    assert TWINS[name]["says"] in refusals[name].error
