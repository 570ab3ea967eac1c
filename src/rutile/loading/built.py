"""A bundle that `rutile build` wrote. What is not in it cannot be had."""

from __future__ import annotations

import hashlib
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rutile.bundle import archive
from rutile.bundle.model import Code, GenericKernel, Kernel, instance_name, scheduler_name, stand_ins
from rutile.bundle.targets import Variant
from rutile.errors import SetupError


class Built:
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
        if name := next(stand_ins(self.bundle, kernel, targets, variant), None):
            return self.bundle.code[name], self.bundle.blobs[name]
        raise self._missing(f"no code for {targets[0]}", targets=targets[:1])

    def scheduler(self) -> bytes:
        return self.bundle.blobs[scheduler_name()]

    def _missing(self, what: str, targets: Sequence[str] = (), instances: Sequence[str] = ()) -> SetupError:
        """The command keeps all that the bundle has now."""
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
        command += ["--no-fuse"] * (not bundle.options.fuse) + ["--fast-math"] * bundle.options.fast_math
        command += ["--debug"] * bundle.options.debug
        return SetupError(f"{self.path} has {what}; where there is Rust, run: {shlex.join(command)}")
