"""Finds the Rust toolchains that are installed, and keeps what their trials showed."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from rutile import settings
from rutile.bundle import archive, cache
from rutile.errors import SetupError

OLDEST = (1, 95)
TESTED = "1.95.0"
"""The release that runs all our tests, which we tell people to install and `scripts/with-rust` fetches."""
INSTALL = (
    f"install a stable Rust, with `rustup toolchain install {TESTED}` (https://rustup.rs) or "
    f"`conda install -c conda-forge rust={TESTED}`, or set RUTILE_RUSTC to one"
)
PASSED = "passed"
_FAILED = "failed: "


class Toolchain(NamedTuple):
    rustc: str
    sysroot: str
    version: str
    host: str
    llvm_path: str
    """Empty if it has no shared libLLVM."""

    @property
    def release(self) -> tuple[int, ...]:
        return _first_numbers(self.version)[:2]

    @property
    def identity(self) -> str:
        """Tells apart toolchains whose output may differ. A distribution can change LLVM under one rustc."""
        return f"{self.version} with {os.path.basename(self.llvm_path)}"

    def library(self, name: str, target: str = "") -> Path:
        """Finds a precompiled crate of the standard library, for a target or for this machine."""
        found = sorted(Path(self.sysroot, "lib", "rustlib", target or self.host, "lib").glob(f"lib{name}-*.rlib"))
        if not found:
            cure = INSTALL if target in ("", self.host) else f"run `rustup target add {target}`"
            raise SetupError(f"the Rust in {self.sysroot} has no `{name}` library for {target or self.host}; {cure}")
        return found[0]

    def cargo(self) -> str:
        found = shutil.which("cargo", path=str(Path(self.rustc).parent)) or shutil.which("cargo")
        if not found:
            raise SetupError(f"loading a crate needs cargo, which is not beside {self.rustc}; {INSTALL}")
        return found

    def linker(self, target: str = "") -> list[str]:
        """Gives the command that links for a target or for this machine. rustc's own serves for all."""
        lld = Path(self.sysroot, "lib", "rustlib", self.host, "bin", "rust-lld")
        if lld.exists():
            return [str(lld), "-flavor", "gnu"]
        if target in ("", self.host):
            return ["ld"]
        usual = f"{target.partition('-')[0]}-linux-gnu-ld"
        if found := shutil.which(usual) or shutil.which("ld.lld"):
            return [found]
        raise SetupError(f"kernels for {target} need a linker: install {usual} or ld.lld")

    @property
    def linker_variable(self) -> str:
        """The environment variable that gives Cargo its C linker."""
        return f"CARGO_TARGET_{self.host.upper().replace('-', '_')}_LINKER"

    def c_linker(self) -> str:
        """Finds the C compiler through which rustc links. Conda's comes beside rustc, under a longer name."""
        beside = sorted(Path(self.sysroot, "bin").glob(f"{self.host.partition('-')[0]}-*-cc"))
        for name in ("cc", os.environ.get(self.linker_variable, ""), *map(str, beside), "gcc", "clang"):
            if found := shutil.which(name):
                return found
        raise SetupError("rustc needs a C linker, and there is no `cc`: install gcc and the C library's headers")

    def llvm(self) -> Path:
        if not self.llvm_path:
            raise SetupError(f"the Rust in {self.sysroot} has no shared libLLVM; {INSTALL}")
        return Path(self.llvm_path)

    def trial_key(self) -> str:
        """Names the record of its trial, which holds for one version of our compiler."""
        return cache.digest("trial", self, cache.fingerprint("bundle", "compiler", "crates"))

    def outcome(self) -> str | None:
        """Gives PASSED, or the reason why it failed its trial, or None if it has not been tried."""
        with contextlib.suppress(OSError, ValueError):
            text = (settings.cache_folder() / "support" / self.trial_key()).read_text(encoding="utf-8")
            if text == PASSED or text.startswith(_FAILED):
                return text.removeprefix(_FAILED)
        return None

    def note_outcome(self, failure: str | None) -> None:
        text = PASSED if failure is None else _FAILED + failure
        cache.write_file("support", self.trial_key(), text.encode(errors="replace"))


def commands() -> Iterator[str]:
    """Yields each rustc in the order of preference. RUTILE_RUSTC, if it is set, names the only one.

    First comes a private Rust in this Python environment, then those on the PATH and in rustup's own folder, and then
    rustup's other toolchains: numbered releases from the newest, stable, beta and nightly.
    """
    if chosen := settings.rustc():
        yield from filter(None, [shutil.which(chosen)])
        return
    folders = [*_toolchains_in(Path(sys.prefix, "rust")), *os.get_exec_path(), os.path.expanduser("~/.cargo/bin")]
    folders += [os.path.join(sys.prefix, "bin"), *_toolchains_in(_rustup_home())]
    yield from filter(None, (shutil.which("rustc", path=folder) for folder in dict.fromkeys(folders)))


def locate() -> str | None:
    """Gives the first rustc, without asking whether it works."""
    return next(commands(), None)


def usable(problems: list[str]) -> Iterator[Toolchain]:
    """Yields the toolchains that start and are new enough, and adds to `problems` what is wrong with the others."""
    seen: set[str] = set()
    for command in commands():
        try:
            found = _describe(command)
        except SetupError as error:
            problems.append(str(error))
            continue
        if (sysroot := os.path.realpath(found.sysroot)) in seen:
            continue
        seen.add(sysroot)
        if found.release < OLDEST:
            problems.append(f"{found.rustc} is {found.version}, and Rutile needs 1.{OLDEST[1]} or newer")
        else:
            yield found


def find() -> Toolchain | None:
    """Gives the first usable toolchain that has not failed its trial. It may not have had one yet."""
    return next((each for each in usable([]) if each.outcome() in (PASSED, None)), None)


def require() -> Toolchain:
    """Gives a toolchain for host code. Kernels are compiled only by one from `loading.trust`."""
    problems: list[str] = []
    if found := find() or next(usable(problems), None):
        return found
    raise none_works(problems)


def none_works(problems: list[str]) -> SetupError:
    if problems:
        return SetupError("\n".join([*problems, f"To compile kernels, {INSTALL}"]))
    where = f"RUTILE_RUSTC names {settings.rustc()}, which is no program" if settings.rustc() else "there is no rustc"
    return SetupError(f"compiling needs Rust, and {where}; {INSTALL}")


def _describe(command: str) -> Toolchain:
    """Asks a rustc about itself.

    That takes longer than a cache hit, so the answer is kept until a file that decides it changes.
    """
    default = os.environ.get("RUSTUP_TOOLCHAIN"), cache.file_hash(_rustup_home() / "settings.toml")
    key = cache.digest("toolchain", command, _stamp(command), str(_rustup_home()), default)
    with contextlib.suppress(OSError, ValueError, TypeError):
        seal, *fields = json.loads((settings.cache_folder() / "toolchains" / key).read_text())
        if seal == _seal(kept := Toolchain(*fields)):
            return kept
    sysroot, about = _output(command, "--print", "sysroot").strip(), _output(command, "-vV")
    version, host = re.search(r"^rustc \d+\.\d+.*", about, re.M), re.search(r"^host: (\S+)", about, re.M)
    if not version or not host:
        raise SetupError(f"{command} does not answer `-vV` as rustc does")
    rustc = shutil.which("rustc", path=f"{sysroot}/bin") or os.path.abspath(command)
    found = Toolchain(rustc, sysroot, version[0], host[1], _find_llvm(rustc, sysroot))
    with contextlib.suppress(OSError, SetupError):
        archive.write_atomically(cache.writable("toolchains") / key, json.dumps([_seal(found), *found]).encode())
    return found


def _find_llvm(rustc: str, sysroot: str) -> str:
    for path in sorted(Path(sysroot, "lib").glob("libLLVM*.so*")):
        if path.is_file() and path.stat().st_size > 1 << 20:  # One of them is a linker script.
            return str(path.resolve())  # It may find its own dependencies beside it.
    with contextlib.suppress(SetupError):
        for word in _output("ldd", rustc).split():  # A distribution's rustc uses the system's LLVM.
            if word.startswith("/") and "libLLVM" in word:
                return os.path.realpath(word)
    return ""


def _rustup_home() -> Path:
    return Path(os.environ.get("RUSTUP_HOME") or os.path.expanduser("~/.rustup"))


def _toolchains_in(home: Path) -> list[str]:
    def preference(folder: Path) -> tuple[object, ...]:
        name = folder.parent.name
        numbers = _first_numbers(name) if name[0].isdigit() else ()
        return numbers, name.startswith("stable"), name.startswith("beta"), name

    return [str(folder) for folder in sorted(home.glob("toolchains/*/bin"), key=preference, reverse=True)]


def _first_numbers(text: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", text)[:3])


def _seal(found: Toolchain) -> str:
    """Gives a digest that changes with the toolchain's files, and with any damage to its record."""
    return cache.digest(found, [_stamp(path) for path in (found.rustc, f"{found.sysroot}/lib", found.llvm_path)])


def _stamp(path: str) -> list[int]:
    try:
        status = os.stat(path)
    except OSError:
        return []
    return [status.st_size, status.st_mtime_ns, status.st_ino]


def _output(*command: str) -> str:
    import subprocess

    try:
        # From the root folder, so that a project's `rust-toolchain.toml` does not choose for us.
        done = subprocess.run(
            [os.path.abspath(command[0]) if os.sep in command[0] else command[0], *command[1:]],
            capture_output=True,
            text=True,
            errors="replace",
            cwd="/",
            stdin=subprocess.DEVNULL,
            check=False,
        )
    except OSError as error:
        raise SetupError(f"{command[0]} does not start: {error.strerror}") from None
    if done.returncode:
        raise SetupError(f"`{' '.join(command)}` failed:\n{done.stderr.strip()}")
    return done.stdout
