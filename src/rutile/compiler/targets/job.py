"""One kernel on its way to one target."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from rutile import settings
from rutile.bundle.model import Code, Kernel, Options
from rutile.bundle.targets import Variant, gpu_number
from rutile.compiler.diagnostics import Refusal
from rutile.compiler.llvm.module import Module
from rutile.compiler.rustc.support import Support


@dataclass(frozen=True)
class Job:
    kernel: Kernel
    bitcode: bytes
    target: str
    variant: Variant
    options: Options
    support: Support
    dump: bool
    dumps: dict[str, str] = field(default_factory=dict)

    def run(self, lower: Callable[[Job, Module], tuple[Code, bytes]]) -> tuple[Code, bytes]:
        """A Tile kernel is first made into the code of one thread."""
        self.support.load_llvm()
        module = Module.read(self.bitcode)
        if not self.kernel.launch.tiled:
            return lower(self, module)
        from rutile.compiler.tile.lower import lower as lower_tiles

        arch = gpu_number(self.target.rpartition("+")[2])
        try:
            threads, shared_bytes, listing = lower_tiles(
                module, self.kernel, arch, self.variant, self.options, self.dump
            )
        except Refusal as refusal:
            refusal.notes.append(f"note: in kernel `{self.kernel.name}`, for {self.target}")
            raise refusal.to_error(None, self.kernel.location) from None
        self.dumps.update({"tile": listing} if self.dump else {})
        self.finished("threads", module)
        kernel = replace(self.kernel, launch=replace(self.kernel.launch, block=(threads, 1, 1)))
        code, blob = lower(replace(self, kernel=kernel), module)
        return replace(code, threads=threads, dynamic_shared_bytes=shared_bytes), blob

    def finished(self, stage: str, module: Module) -> None:
        if settings.verify_ir():
            module.verify(f"the stage `{stage}`")
        if self.dump:
            self.dumps[stage] = str(module)
