"""Errors that read like rustc's."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from rutile.bundle.messages import Location
from rutile.errors import CompileError

FOREIGN = ("/rustc/", "/rust/", "/rutile/", "/cargo/")
"""The folders that the standard library, our crates and registry crates are mapped to."""


class Refusal(Exception):
    """A reason not to compile a kernel. `to_error` adds the source text."""

    def __init__(
        self,
        message: str,
        location: Location | None = None,
        notes: Iterable[str] = (),
        kind: type[CompileError] = CompileError,
    ) -> None:
        super().__init__(message)
        self.message, self.location, self.notes, self.kind = message, location, list(notes), kind

    def to_error(self, root: Path | None, fallback: Location) -> CompileError:
        location = self.location or fallback
        margin = " " * len(str(location.line))
        lines = [f"error: {self.message}", f"{margin}--> {location}"]
        if root and (text := source_line(root / location.file, location.line)) is not None:
            indent = " " * len(text[: max(location.column - 1, 0)].expandtabs(4))
            lines += [f"{margin} |", f"{location.line} | {text.expandtabs(4)}", f"{margin} | {indent}^"]
        lines += [f"{margin} = {note}".replace("\n", f"\n{margin}     ") for note in self.notes]
        return self.kind("\n".join(lines))


def source_line(path: Path, number: int) -> str | None:
    try:
        return path.read_bytes().decode("utf-8-sig", errors="replace").split("\n")[number - 1].rstrip()
    except (OSError, IndexError):
        return None
