"""What a back end is given: one kernel, and the target that it is wanted for."""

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
    target: str
    variant: Variant
    options: Options
    support: Support
    dump: bool = False
    dumps: dict[str, str] = field(default_factory=dict)
    """The text of each stage, if `dump` is set."""
    has_descriptors: bool = False
    """Whether the kernel takes TMA descriptors after its own parameters."""
    has_table: bool = False
    """Whether it takes the table of some lists there, which is larger than PTX allowed before version 8.1."""
    may_prefetch: bool = False
    """Whether it is a SIMT kernel with aligned slices, whose threads take one element each."""

    def finished(self, stage: str, module: Module) -> None:
        """Ends a stage by verifying its IR and keeping its text, where those were asked for."""
        if settings.verify_ir():
            module.verify(f"the stage `{stage}`")
        if self.dump:
            self.dumps[stage] = str(module)
