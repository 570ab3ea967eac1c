"""Runs NVIDIA's assembler, to see what PTX turns into. Launches do not need it: the driver assembles."""

from __future__ import annotations

import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from rutile.errors import CompileError, SetupError

_PACKAGES = {"ptxas": "nvidia-cuda-nvcc", "nvcc": "nvidia-cuda-nvcc", "nvdisasm": "nvidia-cuda-nvdisasm"}


class Assembled(NamedTuple):
    cubin: bytes
    registers: int
    shared_bytes: int
    local_bytes: int
    spilled_bytes: int


def find_tool(name: str) -> str | None:
    """Looks for one of NVIDIA's tools in its Python packages, then a conda environment, then the CUDA toolkit."""
    import shutil

    from cuda import pathfinder

    return pathfinder.find_nvidia_binary_utility(name) or shutil.which(name)


def require_tool(name: str) -> str:
    if (found := find_tool(name)) is None:
        raise SetupError(f"this needs {name}: `pip install {_PACKAGES[name]}`")
    return found


def assemble(ptx: str, arch: str, keeps_lines: bool = False) -> Assembled:
    if f".target {arch}a" in ptx:
        arch += "a"
    with tempfile.TemporaryDirectory(prefix="rutile-") as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        command = [require_tool("ptxas"), "--verbose", f"--gpu-name={arch}", "kernel.ptx", "-o", "kernel.cubin"]
        command += ["--generate-line-info"] * keeps_lines
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        if done.returncode:
            raise CompileError(f"ptxas refused the PTX:\n{done.stderr}")
        patterns = (
            r"Used (\d+) registers",
            r"(\d+) bytes smem",
            r"(\d+) bytes stack frame",
            r"(\d+) bytes spill stores",
        )
        figures = (max(map(int, re.findall(pattern, done.stdout + done.stderr)), default=0) for pattern in patterns)
        return Assembled(Path(folder, "kernel.cubin").read_bytes(), *figures)


def disassemble(cubin: bytes) -> str:
    """Lists the machine code, with its source lines if the cubin has kept them."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        return subprocess.run(
            [require_tool("nvdisasm"), "--print-code", "--print-line-info", file.name],
            capture_output=True,
            text=True,
            check=True,
        ).stdout
