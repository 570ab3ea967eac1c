"""RUTILE_RUN_AS, on a mock of a Hopper's driver. Each case needs a process, since a GPU reads the setting once."""

import pytest

import rutile
from rutile.runtime.cuda import stand_in
from tests.support import BASIC, ROOT, python

LAUNCH = f"""
    import re, rutile
    from rutile.runtime import cuda
    from tests.runtime.mock_cuda import MockDriver

    mock, texts = MockDriver().install(), []
    load = mock.cuModuleLoadDataEx
    mock.cuModuleLoadDataEx = lambda text, *options: texts.append(text.decode()) or load(text, *options)
    rutile.load("{BASIC}").axpy(2.0, rutile.zeros(8), rutile.zeros(8))
    gpu, heading = cuda.device(0), re.findall(r"^.(?:version|target) (.*)", *texts, re.MULTILINE)
    print(gpu.model(), gpu.max_shared_bytes >> 10, gpu.targets[0], *heading)
"""


@pytest.mark.needs_rust
@pytest.mark.parametrize(
    ("card", "expected"),
    [
        pytest.param("sm_75", "Mock GPU as sm_75 64 sm_75 7.8 sm_75", marks=pytest.mark.slow),
        ("sm_120", "Mock GPU as sm_120 99 sm_90+sm_120 7.8 sm_90"),
    ],
)
def test_a_gpu_takes_the_code_and_the_limits_of_another(card, expected):
    done = python(LAUNCH, cwd=ROOT, RUTILE_RUN_AS=card, RUTILE_DEVICE="", RUTILE_CHECK="")
    assert done.stdout.strip() == expected, done.stderr


@pytest.mark.parametrize(
    ("card", "problem"),
    [("sm_120", "RTX lacks: clusters, TMA$"), ("sm_80", "163 KB of shared memory"), ("ampere", "choices are sm_75, ")],
)
def test_a_gpu_cannot_stand_in_for_one_that_has_more(monkeypatch, card, problem):
    monkeypatch.setenv("RUTILE_RUN_AS", card)
    with pytest.raises(rutile.SetupError, match=problem):
        stand_in.chosen("RTX", 86, 99 << 10)
