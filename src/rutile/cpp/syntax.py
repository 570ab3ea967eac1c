"""Names and literals of C."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import TypeAlias

Literal: TypeAlias = "bool | int | str | Iterable[Literal] | None"
"""A string is an expression as it stands, and a sequence goes in braces."""

_RESERVED = re.compile(
    r"""align(as|of)|and|asm|assert|auto|bit(and|or)|bool|break|case|catch|char|class|compl|concept|const(eval|expr|init)?
    |continue|decltype|default|delete|do|double|else|enum|errno|explicit|export|extern|false|float|for|friend|goto|if
    |inline|int|linux|long|mutable|namespace|new|noexcept|not|nullptr|operator|or|private|protected|public|register
    |requires|restrict|return|short|signed|sizeof|static|std(in|out|err)|struct|switch|template|this|throw|true|try
    |type(def|id|name|of)|union|unix|unsigned|using|virtual|void|volatile|while|xor|I|NULL|EOF|\w+_t|\w+_cast|rutile_\w*""",
    re.VERBOSE,
)


class Unsupported(Exception):
    """Why something cannot be offered to C."""


def identifier(text: str) -> str:
    """For a part of a name: `scale<f32, 4>` gives `scale_f32_4`."""
    return "_".join(re.findall(r"[A-Za-z0-9_]+", re.sub(r"-(?=\d)", "m", text)))


class Names(set[str]):
    """Those that a scope has."""

    def add_like(self, wanted: str) -> str:
        name = identifier(wanted)
        name = name if name and not name[0].isdigit() else f"_{name}"
        name += "_" * bool(_RESERVED.fullmatch(name))
        while name in self:
            name += "_"
        self.add(name)
        return name


def string(text: str | bytes) -> str:
    data = text.encode() if isinstance(text, str) else text
    short = {b"\n": b"\\n", b"\t": b"\\t", b'"': b'\\"'}
    # A question mark may start a trigraph.
    return '"' + re.sub(rb'[^ -~]|["?\\]', lambda m: short.get(m[0]) or b"\\%03o" % m[0][0], data).decode() + '"'


def comment(*lines: str) -> str:
    return "/* " + "\n   ".join(line.replace("*/", "* /").replace("/*", "/ *") for line in lines) + " */"


def literal(value: Literal) -> str:
    match value:
        case None:
            return "NULL"
        case bool():
            return str(value).lower()
        case int() | str():
            return str(value)
    return "{" + (", ".join(map(literal, value)) or "0") + "}"
