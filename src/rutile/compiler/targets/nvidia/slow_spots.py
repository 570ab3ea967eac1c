"""Finds the lines of Rust at which a kernel's code spills, keeps an array in local memory, or loops over bytes."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterator
from typing import NamedTuple

_LOCAL = re.compile(r"\b(ld|st)(\.volatile)?\.local\.")
_BYTE = re.compile(r"\b(ld|st)(\.global|\.shared|\.local)?(\.nc)?\.[bsu]8\s")
_BRANCH = re.compile(r"\s*(@\S+\s+)?bra(?:\.uni)?\s+(\S+);")
_LARGE_ANGLE = "0f47CE4780"
"""The angle from which libdevice reduces with a local array of its own, which ordinary angles never touch."""


class Line(NamedTuple):
    file: str
    number: int


class _Instruction(NamedTuple):
    text: str
    line: Line | None
    column: int


def local_arrays(ptx: str) -> list[Line]:
    """Gives the lines that access a variable in local memory."""
    instructions = list(_instructions(ptx))
    library = {each[1:] for each in instructions if _LARGE_ANGLE in each.text}
    return sorted({e.line for e in instructions if e.line and _LOCAL.search(e.text) and e[1:] not in library})


def byte_loops(ptx: str) -> list[Line]:
    """Gives the lines that load or store single bytes inside a loop."""
    blocks, successors = [list[_Instruction]()], collections.defaultdict[object, list[object]](list)
    for each in _instructions(ptx):
        number, text = len(blocks) - 1, each.text.strip()
        blocks[-1].append(each)
        branch, is_label = _BRANCH.match(text), text.endswith(":")
        if branch:
            successors[number].append(branch[2])
        if is_label:
            successors[text[:-1]].append(number + 1)
        if is_label or (branch and branch[1]):
            successors[number].append(number + 1)
        if is_label or branch or text in ("ret;", "exit;"):
            blocks.append([])

    def is_in_loop(start: int) -> bool:
        seen, pending = set[object](), list(successors[start])
        while pending and start not in seen:
            if (place := pending.pop()) not in seen:
                seen.add(place)
                pending += successors[place]
        return start in seen

    lines = ({each.line for each in block if each.line and _BYTE.search(each.text)} for block in blocks)
    return sorted({line for number, found in enumerate(lines) if found and is_in_loop(number) for line in found})


def spills(sass: str) -> list[Line]:
    """Gives the lines that spill a register or load it again, from a listing with lines.

    The nvdisasm of CUDA 13.0 does not mark spills, so with that every access to local memory counts.
    """
    found, line = set[Line](), None
    mark = re.compile("SpillRefill" if "SpillRefill" in sass else r"\b(STL|LDL)\b")
    for text in sass.splitlines():
        if place := re.search(r'//## File "(.*?)", line (\d+)', text):
            line = Line(place[1], int(place[2]))
        elif mark.search(text) and line and line.number:
            found.add(line)
    return sorted(found)


def _instructions(ptx: str) -> Iterator[_Instruction]:
    files = dict(re.findall(r'^\s*\.file\s+(\d+) "(.*?)"', ptx, re.MULTILINE))
    line, column = None, 0
    for text in ptx.splitlines():
        if place := re.match(r"\s*\.loc\s+(\d+) (\d+) (\d+)", text):
            line, column = Line(files[place[1]], int(place[2])) if int(place[2]) else line, int(place[3]) or column
        elif text.startswith("}"):
            line = None
        else:
            yield _Instruction(text.partition("//")[0], line, column)
