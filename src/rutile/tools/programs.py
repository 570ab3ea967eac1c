"""Finds a tool, and runs a program under it."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from rutile.errors import SetupError
from rutile.runtime.arguments import devices

_HOMES = {
    "ncu": "Nsight Compute",
    "compute-sanitizer": "the CUDA toolkit",
    "cuda-gdb": "the CUDA toolkit",
    "gdb": "your system's package `gdb`",
}


def find(tool: str) -> str | None:
    """Looks for a tool on the PATH, and then in the CUDA toolkit."""
    toolkits = filter(None, (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"))
    return shutil.which(tool, path=os.pathsep.join([*os.get_exec_path(), *(f"{each}/bin" for each in toolkits)]))


def require(tool: str) -> str:
    if (found := find(tool)) is None:
        raise SetupError(f"this needs {tool}, which is not on the PATH; it comes with {_HOMES[tool]}")
    return found


def uses_gpu(device: str | None) -> bool:
    """Says whether a program's kernels would run on a CUDA GPU. `device` is as for `rutile.load`."""
    if devices.is_vulkan(number := devices.default(devices.parse(device))):
        raise SetupError("this tool does not work on a Vulkan device; the same kernels run on cpu and on cuda")
    return number != devices.CPU


def resolve(command: Sequence[str]) -> list[str]:
    """Completes a command with its program's path. A Python script runs in this Python, which has Rutile."""
    if not command:
        raise SetupError("give the program and its arguments after `--`")
    program, *arguments = command
    if program.endswith(".py") and Path(program).is_file():
        return [sys.executable, *command]
    if found := shutil.which(program) or shutil.which(f"./{program}"):
        return [found, *arguments]
    raise SetupError(f"`{program}` is neither a Python script nor an executable")


def run(command: Sequence[str], variables: Mapping[str, str | None]) -> int:
    """Runs a command, and returns its exit status as a shell would. A variable that is None is left as it is."""
    environment = {**os.environ, **{name: value for name, value in variables.items() if value is not None}}
    sys.stdout.flush()
    try:
        process = subprocess.Popen(command, env=environment)
    except OSError as error:
        raise SetupError(f"cannot run {command[0]}: {error.strerror}") from None
    usual = signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the tool, which may well go on after it.
    try:
        status = process.wait()
    finally:
        signal.signal(signal.SIGINT, usual)
    return status if status >= 0 else 128 - status
