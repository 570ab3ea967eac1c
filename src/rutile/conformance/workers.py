"""Runs checks in other processes, so that one that crashes, hangs or loses the device does not end the rest."""

from __future__ import annotations

import contextlib
import multiprocessing
import signal
import time
import warnings
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import NamedTuple

import numpy as np

import rutile
from rutile.conformance.checks import Bench, Check, Wrong

PASSED, REFUSED, FAILED, CRASHED, HUNG = "passed", "refused", "FAILED", "CRASHED", "HUNG"


class Outcome(NamedTuple):
    verdict: str
    detail: str = ""
    seconds: float = 0


class Worker:
    """A process that runs one check at a time. Another takes its place after any check that did not pass."""

    def __init__(self, device: str, most_seconds: float) -> None:
        self._device, self._most_seconds = device, most_seconds
        self._running: tuple[BaseProcess, Connection] | None = None

    def run(self, check: Check) -> Outcome:
        started = time.monotonic()
        process, pipe = self._running = self._running or self._start()
        try:
            pipe.send(check)
            is_done = pipe.poll(self._most_seconds)
            outcome = pipe.recv() if is_done else Outcome(HUNG, f"it was stopped after {self._most_seconds:g} s")
        except (EOFError, OSError):
            process.join()
            status = process.exitcode or 0
            outcome = Outcome(CRASHED, signal.strsignal(-status) or "" if status < 0 else f"exit status {status}")
        if outcome.verdict not in (PASSED, REFUSED):
            self.stop()
        return Outcome(outcome.verdict, outcome.detail, time.monotonic() - started)

    def stop(self) -> None:
        if running := self._running:
            self._running = None
            running[0].kill()
            running[0].join()

    def _start(self) -> tuple[BaseProcess, Connection]:
        context = multiprocessing.get_context("spawn")  # A forked child cannot use a GPU that its parent has started.
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, self._device), daemon=True)
        process.start()
        theirs.close()
        return process, ours


def _serve(pipe: Connection, device: str) -> None:
    warnings.simplefilter("ignore")  # Those about speed are not what the report is for.
    np.seterr(all="ignore")
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            pipe.send(attempt(pipe.recv(), device))


def attempt(check: Check, device: str) -> Outcome:
    """Runs a check in this process."""
    try:
        check(Bench(device))
        rutile.synchronize()
    except Wrong as error:
        return Outcome(FAILED, str(error))
    except Exception as error:
        # Vulkan lets a card lack some types and features. Every other device must run everything.
        is_refusal = isinstance(error, rutile.CompileError) and device.startswith("vulkan")
        return Outcome(REFUSED, str(error)) if is_refusal else Outcome(FAILED, f"{type(error).__name__}: {error}")
    return Outcome(PASSED)
