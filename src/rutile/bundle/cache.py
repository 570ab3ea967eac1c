"""The cache: bundles by the hash of what made them."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import hashlib
import json
import os
import zlib
from collections.abc import Iterator
from pathlib import Path

from rutile import settings
from rutile.bundle import archive
from rutile.bundle.model import Bundle, Inputs, scheduler_name
from rutile.errors import SetupError
from rutile.version import __version__

PACKAGE = Path(__file__).parent.parent
_SEAL = "checksums.json"


def digest(*parts: object) -> str:
    """Hashes values that JSON can spell."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def file_hash(path: Path) -> str:
    """Hashes a file, or all that is in a folder. A file that cannot be read gives an empty string."""
    try:
        if path.is_dir():
            return digest({child.name: file_hash(child) for child in sorted(path.iterdir())})
        return hashlib.sha256(path.read_bytes()).hexdigest()
    except OSError:
        return ""


@functools.cache
def fingerprint(*folders: str) -> str:
    """Hashes our version and some of our own folders, so that work on the compiler leaves no stale entry."""
    total = hashlib.sha256(__version__.encode())
    for folder in folders:
        for parent, children, files in os.walk(PACKAGE / folder):
            children[:] = sorted(child for child in children if child not in ("__pycache__", "target"))
            for name in sorted(name for name in files if name.endswith((".py", ".rs"))):
                total.update(Path(parent, name).read_bytes())
    return total.hexdigest()


def scheduler_key() -> str:
    """Gives the key of the entry with the CPU device's scheduler, which Python and Cargo builds share."""
    return digest(scheduler_name(), fingerprint("crates/cpu"))


def changed_input(inputs: Inputs, root: Path) -> str | None:
    """Names the first file or variable that differs from what a compile read."""
    files = (name for name, known in inputs.files.items() if file_hash(root / name) != known)
    variables = (f"${name}" for name, known in inputs.environment.items() if os.environ.get(name) != known)
    return next(files, None) or next(variables, None)


def writable(name: str) -> Path:
    """Gives a folder of the cache, and makes it if need be."""
    folder = settings.cache_folder() / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise _unwritable(error) from error
    note_use(folder)
    return folder


def empty_folder() -> Path:
    return writable(f"cargo/{digest('empty')}")


@contextlib.contextmanager
def locked(key: str) -> Iterator[None]:
    """Lets one thread of one process at a time work on `key`, so that many that start together compile once."""
    try:
        lock = (writable("locks") / key).open("w")
    except OSError as error:
        raise _unwritable(error) from error
    with lock:
        with contextlib.suppress(OSError):  # Some network file systems have no locks. Writes are atomic all the same.
            fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # Closing would not do: a child forked meanwhile shares the lock.
                fcntl.flock(lock, fcntl.LOCK_UN)


def read(key: str) -> Bundle | None:
    """Reads an entry, or gives None if it is missing or damaged."""
    note_use(path := settings.cache_folder() / "bundles" / f"{key}.rutile")
    try:
        return archive.from_bytes(path.read_bytes(), key)
    except (OSError, SetupError):
        return None


def write(key: str, bundle: Bundle) -> None:
    write_file("bundles", f"{key}.rutile", archive.to_bytes(bundle))


def write_file(folder: str, name: str, data: bytes) -> None:
    try:
        archive.write_atomically(writable(folder) / name, data)
    except OSError as error:
        raise _unwritable(error) from error
    note_growth(len(data))


def seal(folder: Path) -> None:
    """Records a checksum of each file in a folder, whose contents are now complete."""
    (folder / _SEAL).write_text(json.dumps(_checksums(folder)))
    note_growth(sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()))


def unseal(folder: Path) -> None:
    """Marks a folder as incomplete, before its contents change."""
    (folder / _SEAL).unlink(missing_ok=True)


def is_intact(folder: Path) -> bool:
    """Says whether a folder is as it was sealed. A crash can leave a file of the right size full of zeros."""
    try:
        return bool(json.loads((folder / _SEAL).read_text()) == _checksums(folder))
    except (OSError, ValueError):
        return False


def _checksums(folder: Path) -> dict[str, int]:
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != _SEAL)
    return {str(path.relative_to(folder)): zlib.crc32(path.read_bytes()) for path in files}


def _unwritable(error: OSError) -> SetupError:
    return SetupError(
        f"cannot write the cache in {settings.cache_folder()} ({error.strerror}); set RUTILE_CACHE to another folder"
    )


def folders() -> list[Path]:
    """Lists the cache's own folders. RUTILE_CACHE may name a folder that holds other things too."""
    names = ("bundles", "cargo", "locks", "peers", "pipelines", "support", "toolchains")
    return [folder for name in names if (folder := settings.cache_folder() / name).is_dir()]


def clear() -> None:
    """Deletes the entries, and nothing that Rutile did not name. Tuning results stay."""
    from rutile.bundle import eviction

    for entry in eviction.entries(folders()):
        eviction.remove(entry)


def note_use(entry: Path) -> None:
    """Puts an entry last in the queue for eviction. A cache that cannot be written serves all the same."""
    with contextlib.suppress(OSError):
        os.utime(entry)


def note_growth(size: int) -> None:
    """Trims the cache if it has grown by a sixteenth of its limit since it was last trimmed.

    All processes count in the length of one file, to which each adds a byte for each 4,096th of the limit.
    """
    limit, tally = settings.cache_megabytes() << 20, writable("locks") / "growth"
    with contextlib.suppress(OSError), tally.open("ab", buffering=0) as marks:
        marks.write(bytes(1 + min(size * 4096 // limit, 256)))
        if marks.tell() >= 256:
            from rutile.bundle import eviction

            marks.truncate(0)
            eviction.trim(folders(), limit - limit // 16)
