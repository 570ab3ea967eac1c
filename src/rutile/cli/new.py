"""`rutile new`: a Cargo project in which plain `cargo build`, `run` and `test` compile kernels."""

from __future__ import annotations

import re
from pathlib import Path

from rutile.cargo import project
from rutile.compiler.rustc.packages import NO_REGISTRY, PACKAGES
from rutile.errors import SetupError
from rutile.version import __version__

_TEMPLATES = Path(project.__file__).with_name("templates")
_DEPENDENCIES = {"simt": ("core", "device", "host"), "tile": ("async", "core", "tile")}
_TAKEN = ("build", "core", "crate", "cutile", "deps", "examples", "incremental", "self", "std", "super", "test")

_MANIFEST = """[package]
name = "{name}"
version = "0.1.0"
edition = "2024"
exclude = ["/.cargo", "/.rutile"]

# Rutile's crates are in no public registry. With `registry-index`, a packaged copy of this file does not look there.
{dependencies}[workspace]
exclude = ["{copy}"]
"""
_CONFIG = f"""[build]
rustc-wrapper = "{project.CONFIG}"

# `cargo package` takes Rutile's crates from the project's copy.
[source.rutile]
registry = "{NO_REGISTRY}"
replace-with = "rutile-crates"

[source.rutile-crates]
directory = "{project.COPY}"
"""
_DEPENDENCY = f"""[dependencies.rutile-{{name}}]
path = "{project.COPY}/{{name}}"
version = "{__version__.rpartition(".")[0]}"
registry-index = "{NO_REGISTRY}"

"""


def new(folder: Path, track: str) -> None:
    """Writes a project whose first kernel is of the given track, `simt` or `tile`."""
    name = folder.resolve().name
    if not re.fullmatch(r"[A-Za-z_][\w-]*", name, re.ASCII):
        raise SetupError(f"{name!r} cannot name a package: use letters, digits, - and _, and start with a letter")
    if name in _TAKEN or name.replace("_", "-") in PACKAGES or name.startswith(("cuda_", "cuda-")):
        raise SetupError(f"{name!r} is a name that Rust, Cargo or Rutile already uses; choose another")
    if folder.exists() and (not folder.is_dir() or any(path.name != ".git" for path in folder.iterdir())):
        raise SetupError(f"{folder} already exists, and is not an empty folder")
    dependencies = "".join(_DEPENDENCY.format(name=each) for each in _DEPENDENCIES[track])
    files = {
        "Cargo.toml": _MANIFEST.format(name=name, dependencies=dependencies, copy=project.COPY.parent),
        ".cargo/config.toml": _CONFIG,
        ".gitattributes": f"/{project.CONFIG} eol=lf\n",  # A script with CRLF does not start.
        ".gitignore": "/target\n/.venv\n/*.ptx\n",
        str(project.CONFIG): (_TEMPLATES / "rutile-rustc").read_text(),
        "src/main.rs": (_TEMPLATES / f"{track}.rs").read_text(),
    }
    try:
        for path, text in files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(text)
        (folder / project.CONFIG).chmod(0o755)
        project.copy_crates(folder)
    except OSError as error:
        raise SetupError(f"cannot write {error.filename}: {error.strerror}") from None
    print(f"made {folder}; try `cargo run` and `cargo test` there")
