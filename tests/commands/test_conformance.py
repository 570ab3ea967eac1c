"""`rutile conformance`. Its workers import this file, so it must not import `tests.support`, which starts a GPU."""

import os
import re
import signal
import time

import numpy as np
import pytest

import rutile
from rutile.conformance import checks, operations, report, workers

HEAVY = bool(os.environ.get("RUTILE_TEST_HEAVY"))


def passes(bench):
    checks.equal("zeros", bench.zeros(3), [0, 0, 0])


def is_wrong(bench):
    checks.close("the sums", bench.put(np.array([1, 2, np.nan], "f4")), [1, 2.5, 3], 0.1)


def crashes(_):
    signal.raise_signal(signal.SIGKILL)


def hangs(_):
    time.sleep(60)


@pytest.mark.slow
def test_the_report_goes_on_after_a_failure_or_a_crash(capsys):
    assert not report.report({each.__name__: each for each in (crashes, is_wrong, passes)}, "cpu", 60)
    assert re.sub(r" +[\d.]+ s", "", capsys.readouterr().out).splitlines() == [
        "CRASHED  crashes",
        f"{'':20}Killed",
        "FAILED  is_wrong",
        f"{'':20}2 of the 3 elements of the sums are wrong; [1] is 2.0, not 2.5",
        "passed  passes",
        "",
        "Of 3 checks, in: 1 crashed, 1 failed, 1 passed.",
    ]


def test_a_check_that_hangs_is_stopped():
    assert workers.Worker("cpu", 0.2).run(hangs)[:2] == (workers.HUNG, "it was stopped after 0.2 s")


@pytest.mark.parametrize(("device", "verdict"), [("vulkan:0", workers.REFUSED), ("cuda:0", workers.FAILED)])
def test_only_vulkan_may_refuse_a_kernel(device, verdict):
    def is_refused(_):
        raise rutile.CompileError("the card has no `f64`")

    assert workers.attempt(is_refused, device).verdict == verdict


def test_a_name_that_no_check_has_is_an_error():
    with pytest.raises(rutile.SetupError, match="no check has 'atomcis' in its name; their groups are simt, "):
        report.run("cpu", ["atomcis"], 60)


@pytest.mark.needs_rust
@pytest.mark.slow
def test_the_command_reports_on_the_device_at_hand():
    from tests.support import command

    done = command("conformance", "--only", "warps", "--only", "products: f16")
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.match(r"(?s)Device .*\nTarget .*\nRust .*passed .* warps: .*: 2 passed.\n$", done.stdout)


@pytest.mark.skipif(not HEAVY, reason="it compiles many kernels")
@pytest.mark.parametrize("name", checks.CHECKS)
def test_each_check_passes(name):
    checks.CHECKS[name](checks.Bench(rutile.zeros(1).device))


@pytest.mark.skipif(not HEAVY, reason="it compiles many kernels")
@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("kind", ["f16", "bf16", "f32"])
@pytest.mark.parametrize("form", ["causal", "plain", "masked", "packed", "paged"])
def test_attention_fits_the_device_at_every_size(form, kind, size):
    """With RUTILE_RUN_AS, or with RUTILE_PREBUILD where there is no GPU, this holds each tiling to a smaller card."""
    bench = checks.Bench(rutile.zeros(1).device)
    if form in ("packed", "paged"):
        getattr(operations, f"{form}_attention")(bench, kind, size)
    else:
        operations.attention(bench, kind, size, form)
