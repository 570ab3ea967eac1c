"""Reports our errors and warnings as rustc does, so that Cargo counts them and an editor shows them at their lines."""

from __future__ import annotations

import json
import re
import sys
from pathlib import Path

from rutile.cargo.units import Unit


def report(unit: Unit, text: str) -> None:
    """Prints a diagnostic that has been laid out like rustc's, in the format that Cargo has asked for."""
    if unit.value("--error-format") == "json":
        text = json.dumps({"$message_type": "diagnostic", **_parse(text, Path(unit.folder)), "rendered": text + "\n"})
    print(text, file=sys.stderr)


def _parse(text: str, folder: Path) -> dict[str, object]:
    level, summary = re.findall(r"\A(?:(error|warning)(?:\[\w+\])?: )?(.*)", text)[0]
    notes = re.findall(r"^ *= (note|help): (.*(?:\n {5,}[^ =].*)*)", text, re.MULTILINE)
    children = [_message(kind, re.sub(r"\n +", "\n", words), [], []) for kind, words in notes]
    place = re.search(r"^ *--> (.*):(\d+):(\d+)$", text, re.MULTILINE)
    spans = _spans(folder, place[1], int(place[2]), int(place[3])) if place else []
    return _message(level or "error", summary, spans, children)


def _message(level: str, words: str, spans: list[dict[str, object]], children: object) -> dict[str, object]:
    return {"message": words, "code": None, "level": level, "spans": spans, "children": children, "rendered": None}


def _spans(folder: Path, file: str, line: int, column: int) -> list[dict[str, object]]:
    """Marks a line from a column to the end of the word or place there, if the line can be read."""
    try:
        *before, text = (folder / file).read_bytes().decode(errors="replace").split("\n")[: max(line, 1)]
    except OSError:
        return []
    column = max(column, 1)
    marked = re.findall(r"\A\*?[\w.:]*(?:\[[^][]*\])?", text[column - 1 :])[0] or " "
    start, end = len("\n".join([*before, text[: column - 1]]).encode()), column + len(marked)
    span: dict[str, object] = {"file_name": file, "byte_start": start, "byte_end": start + len(marked.encode())}
    span |= {"line_start": line, "line_end": line, "column_start": column, "column_end": end, "is_primary": True}
    span |= {"text": [{"text": text, "highlight_start": column, "highlight_end": end}]}
    return [span | dict.fromkeys(("label", "suggested_replacement", "suggestion_applicability", "expansion"))]
