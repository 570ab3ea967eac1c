"""One kernel on its way to one target."""

from __future__ import annotations

from dataclasses import dataclass, field

from rutile import settings
from rutile.bundle.model import Kernel, Options
from rutile.bundle.targets import Variant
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

    def read(self) -> Module:
        self.support.load_llvm()
        return Module.read(self.bitcode)

    def finished(self, stage: str, module: Module) -> None:
        if settings.verify_ir():
            module.verify(f"the stage `{stage}`")
        if self.dump:
            self.dumps[stage] = str(module)
