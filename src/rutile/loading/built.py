"""A bundle that `rutile build` wrote. What is not in it cannot be had."""

from __future__ import annotations

import dataclasses
import hashlib
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rutile.bundle import archive, choice
from rutile.bundle.model import Code, GenericKernel, Kernel, instance_name, scheduler_name
from rutile.bundle.targets import Variant, is_cpu
from rutile.errors import SetupError


class Built:
    """The `Provider` of a built bundle."""

    def __init__(self, path: Path, content: bytes) -> None:
        self.path, self._content = path, content
        self.bundle = archive.from_bytes(content, str(path))
        self.identity = hashlib.sha256(content).hexdigest()

    def __reduce__(self) -> tuple[Any, ...]:
        return Built, (self.path, self._content)

    def instance(self, generic: GenericKernel, arguments: str) -> Kernel:
        name = instance_name(generic.name, arguments)
        if name not in self.bundle.kernels:
            raise self._missing(f"no instance `{name}`", instances=[name])
        return self.bundle.kernels[name]

    def code(self, kernel: Kernel, targets: Sequence[str], variant: Variant) -> tuple[Code, bytes]:
        if name := choice.choose(self.bundle, kernel, targets, variant):
            return self.bundle.code[name], self.bundle.blobs[name]
        names, own = list(choice.candidates(self.bundle, kernel, targets, variant)), targets[:1]
        codes = [self.bundle.code[name] for name in names]
        for name, code in zip(names, codes, strict=True):
            if code.refusal and (name.startswith(f"{own[0]}/") or is_cpu(own[0])):
                return code, b""  # Building it again would not help.
        if sizes := [code.needed_shared_bytes for code in codes if not code.refusal]:
            raise self._missing(
                f"no code of kernel `{kernel.name}` that fits in the shared memory of {own[0]} "
                f"(the smallest needs {min(sizes)} bytes)",
                targets=own,
            )
        missing = self._missing(f"no code for {own[0]}", targets=own)
        if not codes:
            raise missing
        return dataclasses.replace(codes[0], refusal=f"{codes[0].refusal}\n  = help: {missing}"), b""

    def scheduler(self) -> bytes:
        return self.bundle.blobs[scheduler_name()]

    def _missing(self, what: str, targets: Sequence[str] = (), instances: Sequence[str] = ()) -> SetupError:
        """Makes the error for something that the bundle lacks, with a command that adds it and keeps all the rest."""
        bundle = self.bundle
        command = ["rutile", "build", bundle.source, "-o", self.path.name]
        for target in dict.fromkeys([*(name.partition("/")[0] for name in bundle.code), *targets]):
            command += ["--arch", target]
        scheduled = (
            f"{kernel.name}+{schedule}"
            for kernel in bundle.kernels.values()
            for name in bundle.code
            if name.endswith(f"/{kernel.symbol}") and (schedule := name.split("/")[1].partition("+")[2])
        )
        for name in dict.fromkeys([*(name for name in bundle.kernels if "<" in name), *scheduled, *instances]):
            command += ["--instance", name]
        if not bundle.options.fuse:
            command.append("--no-fuse")
        if bundle.options.fast_math:
            command.append("--fast-math")
        if bundle.options.debug:
            command.append("--debug")
        return SetupError(f"{self.path} has {what}; where there is Rust, run: {shlex.join(command)}")
