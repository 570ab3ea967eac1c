"""A bundle that was built from a source, which is compiled only for what the bundle lacks."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

from rutile.bundle import choice
from rutile.bundle.model import Bundle, Code, GenericKernel, Kernel, code_name, instance_name, scheduler_name
from rutile.bundle.targets import Variant
from rutile.compiler.rustc import toolchain
from rutile.errors import SetupError
from rutile.loading import cached
from rutile.loading.built import Built


class Preloaded:
    """The `Provider` of such a pair. `cure` says what to do about a kernel that neither can give."""

    def __init__(self, built: Built, source: Path, cure: str) -> None:
        self.bundle, self.identity = built.bundle, built.identity
        self._built, self._path, self._cure = built, source, cure

    @functools.cached_property
    def _source(self) -> cached.Cached:
        return cached.Cached(cached.Source(self._path, self._path.read_bytes()), self.bundle.options)

    def instance(self, generic: GenericKernel, arguments: str) -> Kernel:
        if (name := instance_name(generic.name, arguments)) in self.bundle.kernels:
            return self.bundle.kernels[name]
        with self._compiling(f"`{name}`") as source:
            return source.instance(generic, arguments)

    def code(self, kernel: Kernel, targets: Sequence[str], variant: Variant) -> tuple[Code, bytes]:
        name: str | None = code_name(kernel, targets[0], variant)
        if name not in self.bundle.code and toolchain.locate() is None:
            name = choice.choose(self.bundle, kernel, targets, variant)
        if name in self.bundle.code:
            return self.bundle.code[name], self.bundle.blobs[name]
        with self._compiling(f"`{kernel.name}` for {targets[0]} and these layouts") as source:
            if "<" in kernel.name:
                source.named_instance(kernel.name)
            return source.code(kernel, targets, variant)

    def scheduler(self) -> bytes:
        return self.bundle.blobs.get(scheduler_name()) or cached.scheduler()

    def compiled_so_far(self, kernel: Kernel) -> Bundle:
        """Gives a bundle with all the code of one kernel that is at hand."""
        part = self.bundle.part_of(kernel)
        if "_source" in vars(self):
            part.merge(self._source.compiled_so_far(kernel))
        return part

    @contextlib.contextmanager
    def _compiling(self, wanted: str) -> Iterator[cached.Cached]:
        """Gives the source, which needs Rust unless the cache has what is wanted."""
        try:
            yield self._source
        except SetupError:
            if toolchain.locate():
                raise
            problem = f"{self._built.path} lacks {wanted}, and there is no Rust to compile it"
            raise SetupError(f"{problem}; {self._cure}") from None
