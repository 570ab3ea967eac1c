"""Nothing that the prover accepts may race in the checker. RUTILE_TEST_SEEDS asks for more batches of kernels."""

import os

import pytest

from race_trial import trial

KERNELS = 20


@pytest.mark.needs_rust
@pytest.mark.parametrize("batch", range(int(os.environ.get("RUTILE_TEST_SEEDS", "2"))))
def test_proven_kernels_pass_the_checker(batch):
    counts, unsound = trial(range(batch * KERNELS, (batch + 1) * KERNELS))
    assert not unsound, unsound[0]
    assert 0 < counts["race-free, accepted"] <= counts["race-free"] < KERNELS
