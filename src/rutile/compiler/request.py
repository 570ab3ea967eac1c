"""What the compiler's child process is asked to do. Its answer is a bundle, or an error."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from rutile.bundle.model import Bundle, Options
from rutile.bundle.targets import Variant


@dataclass(frozen=True)
class Request:
    source: Path | None = None
    """A Rust file or a crate's folder."""
    options: Options = field(default_factory=Options)
    instances: tuple[tuple[str, str], ...] = ()
    """Generic kernels by identity, with their arguments. If there are any, the plain kernels are left out."""
    compiled: Bundle | None = None
    """In place of a source: kernels that an earlier request took as far as the shared IR."""
    targets: tuple[tuple[str, Variant], ...] = ()
    scheduler: bool = False
    dump: bool = False
    """Adds the text of each stage, as blobs named by `dump_name`."""


def dump_name(stage: str, symbol: str) -> str:
    return f"dump/{stage}/{symbol}"
