"""What safety costs: the time that a proof takes, and a proven kernel against its `unsafe` version."""

from __future__ import annotations

import functools
import re
import statistics
from collections.abc import Iterator

import rutile
from rutile.errors import Error
from rutile.loading.cached import Source
from rutile.loading.verdicts import judge
from rutile.tools.timing import device_time
from rutile_benchmarks.kernels import textbook
from rutile_benchmarks.machine import require_gpu, scratch
from rutile_benchmarks.measure import Row, check, interleaved

_MOST_SECONDS, _USUAL_SECONDS = 2.0, 0.3
_PLANES = "#[kernel] fn k(x: &[f32], y: &mut [f32]) { let i = thread::index_1d().get(); if i < x.len() { BODY } }"
_STATIC = (
    r"{ static mut S: SharedArray<\1, 1, 16> = SharedArray::UNINIT; "
    r"unsafe { &mut *SharedArray::as_raw_mut_ptr(&raw mut S) } }"
)


def unsafe_source() -> str:
    """Rewrites the textbook's kernels as `unsafe fn`s, whose shared memory is not zeroed unless it holds atomics."""
    text = textbook.SOURCE.read_text().replace("pub fn", "pub unsafe fn")
    return re.sub(r"shared!\((?!.*Atomic)(.*)\)(?=;)", _STATIC, text)


def proofs() -> Iterator[Row]:
    """Times the proof of each textbook kernel, and of two with many accesses.

    Each is compiled alone, so its time includes inlining, and loading the prover and Z3.
    """
    times = []
    with scratch():
        for name, kernel in textbook.kernel_sources().items():
            times.append(_seconds(textbook.preamble() + kernel))
            yield Row(f"proof: {name}", times[-1], "the limit", _MOST_SECONDS, charted=True)
    yield Row("proof: the median", statistics.median(times), "the limit", _USUAL_SECONDS, charted=True)
    for count in (40, 400):
        body = "".join(f"y[{plane} * x.len() + i] += x[i] * {plane}.5;\n" for plane in range(count))
        with scratch():
            seconds = _seconds(_PLANES.replace("BODY", body))
        yield Row(f"proof: {count} planes of a structure of arrays", seconds, "the limit", _MOST_SECONDS, charted=True)


def _seconds(source: str) -> float:
    (verdict,), _ = judge(Source(None, source.encode()))
    if verdict.error:
        raise Error(verdict.error)
    return verdict.seconds


def unsafe_baselines() -> Iterator[Row]:
    """Times each textbook kernel against the same code without a proof."""
    gpu = require_gpu()
    modules = rutile.load(textbook.SOURCE, device="cuda"), rutile.compile(unsafe_source(), device="cuda")
    with gpu.current():
        for make, (small, large) in textbook.SIZES.items():
            name, checked, timed = make.__name__, make(small), make(large)
            for module in modules:
                check(name, checked.run(module[name], "cuda"), checked.expected(), 1e-4)
            arguments = timed.on("cuda")
            launches = [functools.partial(module[name][timed.grid, timed.block], *arguments) for module in modules]
            ours, theirs = interleaved(15, *(functools.partial(device_time, launch) for launch in launches))
            yield Row(f"{name}, n = {large:,}", ours, "its unsafe twin", theirs, charted=True)
