"""Kernels in the form that a Rust host reads. `crates/core/src/host/program/mod.rs` has the other side."""

from __future__ import annotations

import hashlib
import json
import struct
from collections.abc import Mapping
from typing import Any

from rutile.bundle.archive import stored_fields
from rutile.bundle.model import Bundle, Kernel, scheduler_name
from rutile.bundle.signature import Parameter, align_up, end_of


def to_bytes(name: str, bundle: Bundle, keys: Mapping[str, int] | None = None) -> bytes:
    """Packs a program: its manifest's length, the manifest, and the blobs.

    `keys` has the number by which a host asks for each kernel.
    """
    blobs = bytearray()

    def place(blob: str) -> tuple[int, int]:
        blobs.extend(bundle.blobs[blob])
        return len(blobs) - len(bundle.blobs[blob]), len(blobs)

    def describe(kernel: Kernel) -> dict[str, Any]:
        parts = ((whole, *whole.split("/")) for whole in bundle.code)
        code = [
            {"target": target, "variant": variant, "image": place(whole), **stored_fields(bundle.code[whole])}
            for whole, target, variant, symbol in parts
            if symbol == kernel.symbol
        ]
        return {
            **stored_fields(kernel),
            "parameters": [_describe_parameter(parameter) for parameter in kernel.parameters],
            "key": f"{(keys or {}).get(kernel.name, 0):x}",
            "end": end_of(kernel.parameters),
            "slots": kernel.slots(),
            "code": code,
        }

    manifest: dict[str, Any] = {
        "format": bundle.format,
        "name": name,
        "kernels": [*map(describe, bundle.kernels.values())],
    }
    if scheduler_name() in bundle.blobs:
        manifest["scheduler"] = place(scheduler_name())
    # JSON's readers lose the digits of a number past 63 bits, so it goes as a string.
    plain = json.loads(json.dumps(manifest, default=stored_fields), parse_int=lambda n: n if len(n) > 18 else int(n))
    text = json.dumps(plain, separators=(",", ":")).encode()
    return struct.pack("<Q", len(text)) + text + blobs


def _describe_parameter(parameter: Parameter) -> dict[str, Any]:
    """Describes a parameter with little of its layout, since rustc has checked a host's types."""
    layout = parameter.layout
    return {
        **stored_fields(parameter),
        "layout": {"size": layout.size, "align": layout.align, "scalar": layout.scalar},
        "size": parameter.size,
        "holds_pointer": any(part.scalar == "ptr" for part in layout.parts()),
    }


def as_object(programs: list[bytes], machine: str) -> bytes:
    """Makes an ELF object whose sections `rutile_programs` have each program, behind its length.

    Each is in a COMDAT group that is named by its digest, so the linker keeps one copy of what several objects hold.
    """
    program_bits, symbol_table, string_table, group, comdat = 1, 2, 3, 17, 1
    allocated_grouped_retained, header_bytes, symbol_bytes = 0x20_0202, 64, 24
    signatures = [b"rutile_" + hashlib.sha256(program).hexdigest().encode() for program in programs]
    names = b"\0".join(
        [b"", b"rutile_programs", b".note.GNU-stack", b".group", b".symtab", b".strtab", *signatures, b""]
    )
    content, headers = bytearray(), [bytes(header_bytes)]

    def add(name: bytes, kind: int, data: bytes, flags: int = 0, link: int = 0, info: int = 0, entry: int = 0) -> None:
        place = header_bytes + len(content)
        headers.append(
            struct.pack("<2I4Q2I2Q", names.index(name), kind, flags, 0, place, len(data), link, info, 8, entry)
        )
        content.extend(_padded(data))

    strings, symbols, first_group = 1, 2, 4
    each = (struct.pack("<I2xH16x", names.index(name), first_group + 2 * k) for k, name in enumerate(signatures))
    add(b".strtab", string_table, names)
    add(b".symtab", symbol_table, bytes(symbol_bytes) + b"".join(each), 0, strings, len(programs) + 1, symbol_bytes)
    add(b".note", program_bits, b"")
    for number, program in enumerate(map(_padded, programs), 1):
        add(b".group", group, struct.pack("<2I", comdat, len(headers) + 1), 0, symbols, number, 4)
        add(b"rutile_programs", program_bits, struct.pack("<Q", len(program)) + program, allocated_grouped_retained)
    identity = b"\x7fELF\x02\x01\x01\x03"  # 64 bits, little-endian, and GNU's flags.
    start = struct.pack("<16s2HI16xQ", identity, 1, {"x86_64": 62, "aarch64": 183}[machine], 1, 64 + len(content))
    return start + struct.pack("<4xH4x3H", 64, header_bytes, len(headers), strings) + content + b"".join(headers)


def _padded(data: bytes) -> bytes:
    return data.ljust(align_up(len(data), 8), b"\0")


def as_library(programs: list[bytes], machine: str) -> bytes:
    """Makes a static library of that object. Its index is empty, so it must be linked whole."""
    members = {"/": bytes(4), "kernels.o/": as_object(programs, machine)}
    headed = (
        f"{name:16}{0:<12}{0:<6}{0:<6}{644:<8}{len(data):<10}`\n".encode() + data for name, data in members.items()
    )
    return b"!<arch>\n" + b"".join(headed)
