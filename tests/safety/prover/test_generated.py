"""What the prover accepts must pass the checker, and do the same on every device. RUTILE_TEST_SEEDS adds batches."""

import os

import pytest

from tests.safety.prover import rule_generator
from tests.safety.prover.claims import check_claims
from tests.safety.prover.comparison import compare
from tests.safety.prover.hazard_generator import RULES, generate

KERNELS = 20


@pytest.mark.needs_rust
@pytest.mark.parametrize("batch", range(int(os.environ.get("RUTILE_TEST_SEEDS", "2"))))
def test_proven_kernels_pass_the_checker(batch):
    results = list(compare({seed: generate(seed) for seed in range(batch * KERNELS, (batch + 1) * KERNELS)}))
    assert {result.seed: result.difference for result in results if result.difference} == {}
    assert 0 < sum(result.is_accepted for result in results) < KERNELS
    assert sum(result.launches - result.panics for result in results) > KERNELS


@pytest.mark.slow
@pytest.mark.needs_rust
@pytest.mark.parametrize("check", [compare, check_claims])
def test_the_checker_agrees_about_tables_bits_slices_and_the_grid(check):
    count = len(rule_generator.HAZARDS)
    results = list(check({seed: generate(seed) for seed in range(RULES, RULES + count)}))
    assert {result.seed: result.difference for result in results if result.difference} == {}
    assert 0 < sum(result.is_accepted for result in results) < count
    assert any(result.launches > result.panics for result in results)
