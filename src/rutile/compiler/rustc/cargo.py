"""Has Cargo build a crate's dependencies as device code, and learns how it would compile the crate itself."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rutile.bundle import cache
from rutile.compiler.rustc import arguments, cargo_config, invoke
from rutile.compiler.rustc.crate import Crate
from rutile.compiler.rustc.dependency_wrapper import ROOT_FLAG
from rutile.compiler.rustc.packages import CRATES, PACKAGES, patch_flags, registry_flags
from rutile.compiler.rustc.support import Support
from rutile.errors import CompileError, SetupError

_IMPLICIT_CRATES = ("cuda_device", "cuda_core", "cutile")
"""What a crate gets without asking, if its manifest names none of them."""

_WRAPPER = "rutile.compiler.rustc.dependency_wrapper"
_SCRIPT_OUTPUTS = ("output", "run/stdout")
"""Where Cargo keeps what a build script printed, in its old layout and in its new one."""


def build_dependencies(folder: Path, support: Support, target: Path, features: Sequence[str] = ()) -> Crate:
    """Builds a crate's dependencies, and gives its own command.

    `target` is Cargo's output folder, which the caller has locked.
    """
    described = _start_cargo(support, folder, {}, "metadata", "--format-version=1", "--no-deps")
    _require_success(described, folder)
    workspace = json.loads(described.stdout)
    root = Path(workspace["workspace_root"])
    package = next((p for p in workspace["packages"] if Path(p["manifest_path"]).parent.samefile(folder)), None)
    if package is None:
        members = ", ".join(os.path.dirname(p["manifest_path"]) for p in workspace["packages"])
        raise CompileError(f"{folder} is a workspace; load one of its crates: {members}")

    # A crate may name our packages by version or by path.
    ours = [each for each in package["dependencies"] if each["name"] in PACKAGES and each["kind"] is None]
    is_implicit = not any(PACKAGES[each["name"]].crate in _IMPLICIT_CRATES for each in ours)
    folders = {root: ".", cargo_config.home(): "/cargo", CRATES: "/rutile", target: "/cargo/target"}
    flags = [f"--remap-path-prefix={real}={shown}" for real, shown in folders.items()]
    flags.append("-Zinline-mir=no")  # So that the functions of `half` and `libm` are still there to replace.
    if is_implicit:
        flags += support.externs(*_IMPLICIT_CRATES)

    record = target / "root"
    variables = {"CARGO_PROFILE_RELEASE_PANIC": "abort", "CARGO_PROFILE_RELEASE_LTO": "false"}
    variables |= {"CARGO_TARGET_DIR": str(target), "CARGO_BUILD_BUILD_DIR": str(target)}
    common = ["--release", *patch_flags(ours)]
    device = f"--target={support.toolchain.host}"
    known = _prepare_target(target, lambda ids: _clean(support, folder, variables, common, ids))
    try:
        variables["RUSTC_WRAPPER"] = str(_write_wrapper(target, record, flags))
        build = ("rustc", "--lib", "--crate-type=rlib", "--message-format=json-render-diagnostics", device, *common)
        chosen = f"--features={','.join(features)}"
        done = _start_cargo(support, folder, variables, *build, chosen, "--", arguments.spell(*ROOT_FLAG))
        messages = [json.loads(line) for line in done.stdout.splitlines() if line.startswith('{"reason":')]
        local = known | {message["package_id"] for message in messages if _is_local(message)}
        (target / "local").write_text(json.dumps(sorted(local)))
        _require_success(done, folder)

        command, overrides, environment = json.loads(record.read_text())
        environment.pop("CARGO_MAKEFLAGS", None)  # Its job server has ended.
        crate = Crate([*_without_outputs(command), *flags], root, environment, [], overrides=overrides)
        if is_implicit:
            crate.dependencies += support.crates()
        crate.files += [folder / "Cargo.toml", root / "Cargo.toml", root / "Cargo.lock", folder / "build.rs"]
        _add_units(crate, messages, package["id"], target / support.toolchain.host)
        (target / "inputs").write_text(json.dumps({str(path): cache.file_hash(path) for path in crate.files}))
    finally:
        record.unlink(missing_ok=True)
        cache.seal(target)
    return crate


def _write_wrapper(target: Path, record: Path, flags: list[str]) -> Path:
    """Writes the program that Cargo runs in place of rustc. Its Python skips the site's hooks, which may print."""
    wrapper, flags_file = target / "wrapper", target / "flags"
    flags_file.write_text(json.dumps([*invoke.DEVICE_FLAGS, "-Clinker-plugin-lto", *flags]))
    start = f"import sys; sys.path.append({str(cache.PACKAGE.parent)!r}); from {_WRAPPER} import main; main()"
    command = shlex.join([sys.executable, "-P", "-S", "-c", start, str(flags_file), str(record)])
    text = os.fsencode(f'#!/bin/sh\nexec {command} "$@"\n')
    if not wrapper.exists() or wrapper.read_bytes() != text:  # Cargo asks rustc about itself again after each write.
        wrapper.write_bytes(text)
        wrapper.chmod(0o755)
    return wrapper


def _prepare_target(target: Path, clean: Callable[[Sequence[str]], bool]) -> set[str]:
    """Removes what Cargo would wrongly take for fresh, and gives the local packages that still have outputs.

    Cargo goes by the time of a change. So it misses a source that was replaced by an older one, and a damaged output.
    """
    with contextlib.suppress(OSError, ValueError):
        if cache.is_intact(target):
            cache.unseal(target)
            local = set(json.loads((target / "local").read_text()))
            inputs = target / "inputs"
            hashes = json.loads(inputs.read_text()) if inputs.exists() else None
            inputs.unlink(missing_ok=True)  # A run that fails may have built from other sources.
            if hashes is not None and all(cache.file_hash(Path(name)) == known for name, known in hashes.items()):
                return local
            if not local or clean(sorted(local)):
                return set()
    shutil.rmtree(target)
    target.mkdir()
    return set()


def _clean(support: Support, folder: Path, variables: dict[str, str], common: list[str], ids: Sequence[str]) -> bool:
    """Has Cargo remove some packages' outputs, for the host and for the device. Says whether it could."""
    packages = [f"--package={each}" for each in ids]
    runs = (["clean", *common, *packages, *side] for side in ([], [f"--target={support.toolchain.host}"]))
    return all(_start_cargo(support, folder, variables, *words).returncode == 0 for words in runs)


def _is_local(message: dict[str, Any]) -> bool:
    """Says whether a message of Cargo's is about a package that the user can edit."""
    is_ours = Path(message.get("manifest_path", "")).is_relative_to(CRATES)
    return bool(message.get("package_id", "").startswith("path+")) and not is_ours


def _add_units(crate: Crate, messages: list[dict[str, Any]], root_id: str, device_folder: Path) -> None:
    """Adds the bitcode of what Cargo built, and the files and variables that the local packages read."""
    folders: dict[str, Path] = {}
    for message in messages:
        if message["reason"] == "compiler-artifact":
            folders[message["package_id"]] = Path(message["manifest_path"]).parent
            if message["package_id"] != root_id or message["target"]["kind"] == ["custom-build"]:
                _add_artifact(crate, message, device_folder)
        elif message["reason"] == "build-script-executed" and _is_local(message):
            _add_script_inputs(crate, Path(message["out_dir"]).parent, folders[message["package_id"]])


def target_folder(folder: Path, support: Support) -> Path:
    return cache.writable(f"cargo/{cache.digest(str(folder), support.folder.name)}")


def _add_artifact(crate: Crate, message: dict[str, Any], device_folder: Path) -> None:
    file = Path(message["filenames"][0])
    stem = file.stem.removeprefix("lib")
    if file.is_relative_to(device_folder):
        crate.dependencies.append(file.with_name(f"{stem}.bc"))
    if _is_local(message):
        manifest = Path(message["manifest_path"])
        crate.files += [manifest, manifest.with_name("build.rs")]  # Cargo would find a script that is added later.
        for listing in file.parent.glob("*.d" if message["target"]["kind"] == ["custom-build"] else f"{stem}.d"):
            files, variables = invoke.read_dependencies(listing, crate.folder)
            crate.files += files
            crate.variables += variables


def _add_script_inputs(crate: Crate, run: Path, package: Path) -> None:
    """Adds what a build script says that it reads. If it says nothing, that is its whole package, as for Cargo."""
    output = next((run / name for name in _SCRIPT_OUTPUTS if (run / name).is_file()), None)
    if output is None:
        raise SetupError(f"this Cargo keeps the output of {package}'s build script in a new place; upgrade Rutile")
    lines = output.read_text(errors="replace").splitlines()
    said = [line.removeprefix("cargo:").removeprefix(":").partition("=") for line in lines]
    files = [package / value for key, _, value in said if key == "rerun-if-changed"]
    variables = [value for key, _, value in said if key == "rerun-if-env-changed"]
    if not files and not variables:
        files = [path for path in package.iterdir() if path.name != "target" and not path.name.startswith(".")]
    crate.files += files
    crate.variables += variables


def _without_outputs(command: list[str]) -> list[str]:
    outputs = ("--out-dir", "--emit", "--error-format", "--json", "--diagnostic-width", "--color")
    return [word for word in command if not word.startswith((*outputs, "-Cextra-filename", "-Zembed-metadata"))]


def _start_cargo(
    support: Support, folder: Path, variables: dict[str, str], command: str, *words: str
) -> subprocess.CompletedProcess[str]:
    rust = support.toolchain
    neutral = {"RUSTC": rust.rustc, "RUSTC_WRAPPER": "", "RUSTC_WORKSPACE_WRAPPER": ""}
    return subprocess.run(
        [rust.cargo(), "--quiet", "--color=never", command, *registry_flags(cache.empty_folder()), *words],
        cwd=folder,
        env={**os.environ, **neutral, **cargo_config.linker_setting(folder, rust), **variables},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )


def _require_success(done: subprocess.CompletedProcess[str], folder: Path) -> None:
    if done.returncode and invoke.is_out_of_memory(done.stderr):
        raise MemoryError(done.stderr)
    if done.returncode:
        raise CompileError(f"cargo could not build {folder}:\n{done.stderr.strip()}")
