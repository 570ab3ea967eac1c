"""A bundle as a file: a zip archive of `manifest.json` and the blobs."""

from __future__ import annotations

import dataclasses
import functools
import io
import json
import os
import types
import typing
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rutile.bundle.model import Bundle
from rutile.errors import SetupError

FORMAT = 3
"""The newest format that this release reads."""
_ZIP_HEADER_BYTES = 30


def to_bytes(bundle: Bundle) -> bytes:
    """Packs a bundle as a file. The same bundle always gives the same bytes."""
    manifest = json.dumps(
        {"format": bundle.format, **stored_fields(bundle)}, default=stored_fields, separators=(",", ":")
    )
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in [("manifest.json", manifest.encode()), *sorted(bundle.blobs.items())]:
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED, 1)
    return buffer.getvalue()


def from_bytes(data: bytes, name: str) -> Bundle:
    """Reads a bundle, and refuses one that is damaged or too new. `name` is for errors."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            blobs = {member: archive.read(member) for member in archive.namelist()}
        manifest = json.loads(blobs.pop("manifest.json"))
        if manifest["format"] > FORMAT:
            raise SetupError(
                f"{name} has bundle format {manifest['format']}, and this Rutile reads up to {FORMAT}: upgrade it"
            )
        bundle: Bundle = _decoder(Bundle)(manifest)
        if missing := bundle.code.keys() - blobs.keys():
            raise KeyError(min(missing))
    except (zipfile.BadZipFile, zlib.error, EOFError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise SetupError(f"{name} is damaged, or is not a Rutile bundle ({error}); build it again") from error
    bundle.blobs = blobs
    return bundle


def is_bundle(data: bytes) -> bool:
    """Says whether a file starts as `to_bytes` starts one, so that a bundle counts even if it was cut short."""
    header, _, manifest = data[:4096].partition(b"manifest.json")
    if not header.startswith(b"PK\x03\x04") or len(header) != _ZIP_HEADER_BYTES:
        return False
    try:
        return zlib.decompressobj(-zlib.MAX_WBITS).decompress(manifest, 64).startswith(b'{"format":')
    except zlib.error:
        return False


def write_atomically(path: Path, data: bytes) -> None:
    """Writes a file so that a reader sees the old contents or the new, never a part."""
    temporary = path.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        temporary.write_bytes(data)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def stored_fields(value: Any) -> dict[str, Any]:
    """Gives the fields of a dataclass that differ from their defaults."""
    stored = (f for f in dataclasses.fields(value) if not f.metadata)
    return {f.name: getattr(value, f.name) for f in stored if getattr(value, f.name) != f.default}


@functools.cache
def _decoder(kind: Any) -> Callable[[Any], Any]:
    """Makes a function from JSON data to the annotated type."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if dataclasses.is_dataclass(kind) and isinstance(kind, type):
        hints = typing.get_type_hints(kind)
        return lambda data: kind(**{name: _decoder(hint)(data[name]) for name, hint in hints.items() if name in data})
    if origin is tuple:
        return lambda data: tuple(map(_decoder(arguments[0]), data))
    if origin is dict:
        return lambda data: {key: _decoder(arguments[1])(value) for key, value in data.items()}
    if origin is types.UnionType and arguments[-1] is types.NoneType:
        return lambda data: None if data is None else _decoder(arguments[0])(data)
    if isinstance(kind, type) and issubclass(kind, tuple):
        return lambda data: kind(*data)
    return lambda data: data
