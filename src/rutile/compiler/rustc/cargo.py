"""Has Cargo build a crate's dependencies as device code, and learns how it would compile the crate itself."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path
from typing import Any

from rutile.bundle import cache
from rutile.compiler.rustc import invoke
from rutile.compiler.rustc.crate import Crate
from rutile.compiler.rustc.support import CRATES, Support
from rutile.errors import CompileError

_OUR_PACKAGES = {"rutile-device": "device", "rutile-core": "core", "rutile-tile": "tile"}

# Code for the device is compiled with `--target`; build scripts and macros are not. The root crate is only recorded.
_WRAPPER = """#!/bin/sh
case " $* " in
*" --cfg=rutile_root "*) printf '%s\\0' "$@" > {command}; env -0 > {environment} ;;
*" --target "*" -C metadata="* | *" -C metadata="*" --target "*) RUSTC_BOOTSTRAP=1 exec "$@" {flags} ;;
*) exec "$@" ;;
esac
"""


def build_dependencies(folder: Path, support: Support, target: Path) -> Crate:
    """`target` is Cargo's output folder, which the caller has locked."""
    workspace = json.loads(_cargo(support, folder, {}, "metadata", "--format-version=1", "--no-deps"))
    root = Path(workspace["workspace_root"])
    package = next((p for p in workspace["packages"] if Path(p["manifest_path"]).parent.samefile(folder)), None)
    if package is None:
        members = ", ".join(os.path.dirname(p["manifest_path"]) for p in workspace["packages"])
        raise CompileError(f"{folder} is a workspace; load one of its crates: {members}")

    # A crate may name our packages by version or by path. If it does not name them at all, it gets them anyway.
    named = [d for d in package["dependencies"] if d["name"] in _OUR_PACKAGES and d["kind"] is None]
    patches = [
        f"patch.crates-io.{d['name']}.path={json.dumps(str(CRATES / _OUR_PACKAGES[d['name']]), ensure_ascii=False)}"
        for d in named
        if d["source"]
    ]
    cargo_home = os.environ.get("CARGO_HOME") or Path.home() / ".cargo"
    folders = {root: ".", cargo_home: "/cargo", CRATES: "/rutile", target: "/cargo/target"}
    flags = [f"--remap-path-prefix={real}={shown}" for real, shown in folders.items()]
    flags.append("-Zinline-mir=no")  # So that the functions of `half` and `libm` are still there to replace.
    flags += [] if named else support.externs("cuda_device", "cuda_core", "cutile")

    command, environment, wrapper = target / "command", target / "environment", target / "wrapper"
    command.unlink(missing_ok=True)
    dependency_flags = shlex.join([*invoke.DEVICE_FLAGS, "-Clinker-plugin-lto", *flags])
    wrapper.write_text(
        _WRAPPER.format(
            command=shlex.quote(str(command)), environment=shlex.quote(str(environment)), flags=dependency_flags
        )
    )
    wrapper.chmod(0o755)
    _forget_if_changed(target)
    output = _cargo(
        support,
        folder,
        {"RUSTC_WRAPPER": str(wrapper), "CARGO_PROFILE_RELEASE_PANIC": "abort", "CARGO_PROFILE_RELEASE_LTO": "false"},
        *("rustc", "--lib", "--release", "--crate-type=rlib", "--message-format=json-render-diagnostics"),
        *(f"--target={support.toolchain.host}", f"--target-dir={target}", *(f"--config={patch}" for patch in patches)),
        *("--", "--cfg=rutile_root"),
    )

    variables = dict(entry.split("=", 1) for entry in _words(environment))
    variables.pop("CARGO_MAKEFLAGS", None)  # Its job server has ended.
    crate = Crate([*_without_outputs(_words(command)), *flags], root, variables, [])
    crate.dependencies += [] if named else support.crates()
    crate.files += [folder / "Cargo.toml", root / "Cargo.toml", root / "Cargo.lock", root / ".cargo" / "config.toml"]
    crate.files.append(folder / "build.rs")
    folders_by_id: dict[str, Path] = {}
    fixed_units = []
    for line in (line for line in output.splitlines() if line.startswith("{")):
        message = json.loads(line)
        is_local = message.get("package_id", "").startswith("path+")
        fixed_units += [] if is_local else re.findall(r"-([0-9a-f]{16})\b", line)
        if message["reason"] == "compiler-artifact":
            folders_by_id[message["package_id"]] = Path(message["manifest_path"]).parent
            if message["package_id"] != package["id"] or message["target"]["kind"] == ["custom-build"]:
                _add_artifact(crate, message, is_local, target / support.toolchain.host)
        elif message["reason"] == "build-script-executed" and is_local:
            _add_script_inputs(
                crate, Path(message["out_dir"]).with_name("output"), folders_by_id[message["package_id"]]
            )
    (target / "fixed").write_text(" ".join(fixed_units))
    (target / "inputs").write_text(json.dumps({str(path): cache.file_hash(path) for path in crate.files}))
    return crate


def _forget_if_changed(target: Path) -> None:
    """Makes Cargo build the local packages again, unless their files are as they were after its last run.

    Cargo itself goes by the time of a change, and so misses a file that was replaced by an older one.
    """
    unchanged, fixed_units = False, []
    with contextlib.suppress(OSError, ValueError):
        fixed_units = (target / "fixed").read_text().split()
        hashes = json.loads((target / "inputs").read_text())
        unchanged = all(cache.file_hash(Path(name)) == known for name, known in hashes.items())
    (target / "inputs").unlink(missing_ok=True)  # A run that fails may have built some of them.
    for unit in () if unchanged else (*target.glob("release/.fingerprint/*"), *target.glob("*/release/.fingerprint/*")):
        if unit.name.rpartition("-")[2] not in fixed_units:
            shutil.rmtree(unit)


def target_folder(folder: Path, support: Support) -> Path:
    return cache.writable(f"cargo/{cache.digest(str(folder), support.folder.name)}")


def _add_artifact(crate: Crate, message: dict[str, Any], is_local: bool, device_folder: Path) -> None:
    file = Path(message["filenames"][0])
    stem = file.stem.removeprefix("lib")
    if file.is_relative_to(device_folder):
        crate.dependencies.append(file.with_name(f"{stem}.bc"))
    if is_local and not Path(message["manifest_path"]).is_relative_to(CRATES):
        manifest = Path(message["manifest_path"])
        crate.files += [manifest, manifest.with_name("build.rs")]  # Cargo would find a script that is added later.
        for listing in file.parent.glob("*.d" if message["target"]["kind"] == ["custom-build"] else f"{stem}.d"):
            files, variables = invoke.read_dependencies(listing, crate.folder)
            crate.files += files
            crate.variables += variables


def _add_script_inputs(crate: Crate, output: Path, package: Path) -> None:
    """What a build script says that it reads. If it says nothing, that is its whole package, as for Cargo."""
    lines = output.read_text(errors="replace").splitlines()
    said = [line.removeprefix("cargo:").removeprefix(":").partition("=") for line in lines]
    files = [package / value for key, _, value in said if key == "rerun-if-changed"]
    variables = [value for key, _, value in said if key == "rerun-if-env-changed"]
    if not files and not variables:
        files = [path for path in package.iterdir() if path.name != "target" and not path.name.startswith(".")]
    crate.files += files
    crate.variables += variables


def _without_outputs(command: list[str]) -> list[str]:
    words, kept = iter(command), []
    for word in words:
        if word in ("--out-dir", "-C"):
            value = next(words)
            kept += [word, value] if word == "-C" and not value.startswith(("extra-filename", "incremental")) else []
        elif not word.startswith(("--emit", "--error-format", "--json", "--diagnostic-width")):
            kept.append(word)
    return kept


def _words(path: Path) -> list[str]:
    return os.fsdecode(path.read_bytes()).split("\0")[:-1]


def _cargo(support: Support, folder: Path, variables: dict[str, str], *arguments: str) -> str:
    neutral = {"RUSTC": support.toolchain.rustc, "RUSTC_WORKSPACE_WRAPPER": "", "CARGO_ENCODED_RUSTFLAGS": ""}
    done = subprocess.run(
        [support.toolchain.cargo(), "--quiet", "--color=never", *arguments],
        cwd=folder,
        env={**os.environ, **neutral, **variables},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    if done.returncode:
        raise CompileError(f"cargo could not build {folder}:\n{done.stderr.strip()}")
    return done.stdout
