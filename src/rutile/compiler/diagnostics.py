"""Errors that read like rustc's."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from rutile.bundle.messages import Location
from rutile.errors import CompileError

FOREIGN = ("/rustc/", "/rust/", "/rutile/", "/cargo/")
"""The folders that the standard library, our crates and registry crates are mapped to."""


class Label(NamedTuple):
    """Words under a piece of source."""

    location: Location
    text: str
    is_main: bool = True


class Diagnostic(Exception):
    """A reason not to compile a kernel. `to_error` adds the source text."""

    def __init__(
        self,
        message: str,
        location: Location | None = None,
        notes: Iterable[str] = (),
        kind: type[CompileError] = CompileError,
        labels: Iterable[Label] = (),
    ) -> None:
        super().__init__(message)
        self.message, self.notes, self.kind, self.labels = message, list(notes), kind, list(dict.fromkeys(labels))
        self.location = location or next((label.location for label in self.labels), None)

    def to_error(self, root: Path | None, fallback: Location) -> CompileError:
        """Lays the diagnostic out, with the lines of the sources under `root` if they can be read."""
        location = self.location or fallback
        labels = self.labels or [Label(location, "")]
        margin = " " * len(str(max(label.location.line for label in labels)))
        lines, last = [f"error: {self.message}", f"{margin}--> {location}"], location._replace(line=0)
        for place, words, is_main in sorted(labels, key=lambda each: (each[0].file != location.file, each[0][:2])):
            if not root or (text := source_line(root / place.file, place.line)) is None:
                if words:
                    lines.append(f"{margin} = {place}: {words}")
                continue
            if place[:2] != last[:2]:
                if place.file != last.file:
                    lines.append(f"{margin}::: {place}")
                if place.file != last.file or not last.line or place.line > last.line + 1:
                    lines.append("..." if last.line and place.file == last.file else f"{margin} |")
                lines.append(f"{place.line:{len(margin)}} | {text.expandtabs(4)}")
            start, last = max(place.column - 1, 0), place
            marks = ("^" if is_main else "-") * (_extent(text[start:]) if words else 1)
            lines.append(f"{margin} | {' ' * len(text[:start].expandtabs(4))}{marks} {words}".rstrip())
        lines += [f"{margin} = {note}".replace("\n", f"\n{margin}     ") for note in self.notes]
        return self.kind("\n".join(lines))


class MayOwnSlices(Diagnostic):
    """A refusal by the race proof that may not stand once the proof sees the slices that the kernel hands on."""

    is_vague = False
    """Whether the proof gave up before it had looked at any access, so that a second refusal says more."""


def _extent(text: str) -> int:
    """Measures the place or the call that the text starts with. Debug information has only its column."""
    depth = 0
    for index, letter in enumerate(text):
        depth += (letter in "([") - (letter in ")]")
        if depth < 0 or (depth == 0 and not (letter.isalnum() or letter in "_.:!)]" or (letter == "*" and not index))):
            return max(index, 1)
    return max(len(text), 1)


def source_line(path: Path, number: int) -> str | None:
    try:
        return path.read_bytes().decode("utf-8-sig", errors="replace").split("\n")[number - 1].rstrip()
    except (OSError, IndexError):
        return None
