"""Keeps the cache under its size, by deleting the entries that were used longest ago."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

_BUSY_SECONDS = 3600
"""A build may still be using a folder or a lock that it took this long ago. A bundle is read at once."""


def entries(folders: Iterable[Path]) -> Iterator[Path]:
    """Yields what Rutile has named in the cache's folders."""
    for folder in folders:
        names = os.listdir(folder)
        yield from (
            folder / name for name in names if re.fullmatch(r"[0-9a-f]{64}(\.rutile)?|\.[0-9a-f]{16}\.tmp", name)
        )


def remove(entry: Path) -> None:
    if entry.is_dir():
        shutil.rmtree(entry)
    else:
        entry.unlink(missing_ok=True)


def trim(folders: Iterable[Path], limit: int) -> None:
    """Deletes entries until the rest take at most `limit` bytes. Each use has touched its entry."""
    idle, busy_bytes = [], 0
    for entry in entries(folders):
        with contextlib.suppress(OSError):  # Another process may be trimming too.
            used, size = entry.stat().st_mtime, _size(entry)
            if entry.parent.name == "cargo" and entry.is_file():
                continue  # It is the wrapper, which Cargo would notice being touched. It has a few bytes.
            if entry.suffix == ".rutile" or entry.parent.name == "pipelines" or used < time.time() - _BUSY_SECONDS:
                idle.append((used, size, entry))
            else:
                busy_bytes += size
    # Folders that are in use and too large must not cost every kernel its place.
    room = max(limit - busy_bytes, limit // 4)
    for _, size, entry in sorted(idle, reverse=True):
        room -= size
        if room < 0:
            with contextlib.suppress(OSError):
                remove(entry)


def _size(entry: Path) -> int:
    files = (os.path.join(parent, name) for parent, _, names in os.walk(entry) for name in names)
    return entry.stat().st_size + sum(os.lstat(file).st_size for file in files)
