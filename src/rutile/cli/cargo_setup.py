"""Works out how `cargo rutile` runs Cargo: its arguments, its environment, and the wrapper around rustc."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import shlex
import subprocess
import sys
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from rutile.bundle import cache, targets
from rutile.cargo import embedding
from rutile.cli.console import warn
from rutile.compiler.rustc import cargo_config, toolchain
from rutile.compiler.rustc.packages import PACKAGES, patch_flags, registry_flags
from rutile.errors import SetupError
from rutile.loading import trust

SWITCHES = {
    "--no-fmad": ("RUTILE_NO_FMAD", "CUDA_OXIDE_NO_FMA", "Do not fuse multiplies and adds."),
    "--fast-math": ("RUTILE_FAST_MATH", "", "Allow approximate functions and reordered sums."),
    "--device-debug": ("RUTILE_DEBUG", "", "Compile kernels for a debugger."),
    "--unchecked-indexing": ("RUTILE_UNCHECKED_INDEXING", "CUDA_OXIDE_UNCHECKED_INDEXING", "Drop all index checks."),
    "--check": ("RUTILE_CHECK", "", "Run kernels on the CPU device, under the checker."),
    "--verbose": ("RUTILE_VERBOSE", "CUDA_OXIDE_VERBOSE", "Name each kernel as it is compiled, and run Cargo with -v."),
}
"""For each flag: the variable that it sets, cuda-oxide's name for that variable, and its help."""

METADATA = ("metadata", "--format-version=1", "--no-deps")

# Cargo builds everything again when the answer to `-vV` changes. It parses the answer to its query about a crate named
# `___`, so Python, which may print as it starts, stays out of that.
_WRAPPER = """#!/bin/sh
case "$*" in
*" -vV") {wrapper} "$@" && echo "extra flags: {flags_digest}" ;;
*" --crate-name ___ "*) exec "$@" {flags} ;;
*) exec {wrapper} "$@" {flags} ;;
esac
"""


class Cargo(NamedTuple):
    """How to run Cargo on one package."""

    arguments: list[str]
    """The arguments that follow any subcommand."""
    environment: dict[str, str]
    workspace: Path
    packages: list[dict[str, Any]]
    folder: Path
    """The folder of the package."""

    def command(self, subcommand: str, *more: str) -> list[str]:
        return [toolchain.require().cargo(), subcommand, *self.arguments, *more]

    def listings(self) -> list[Path]:
        """Finds the files of PTX that builds have left beside the workspace's manifests."""
        folders = (Path(package["manifest_path"]).parent for package in self.packages)
        return [path for folder in folders for path in sorted(folder.glob("*.ptx")) if embedding.is_listing(path)]


def prepare(options: argparse.Namespace) -> Cargo:
    """Finds the workspace and the package that the options mean, and sets Cargo up for them."""
    rust = toolchain.require() if options.command in ("check", "clippy", "clean") else trust.trusted()
    arguments = [f"--manifest-path={options.manifest_path.resolve()}"] if options.manifest_path else []

    workspace = ask(*METADATA, *arguments)
    root, packages = Path(workspace["workspace_root"]), workspace["packages"]
    named = [package["manifest_path"] for package in packages if package["name"] in options.package]
    manifest = Path(named[0] if named else ask("locate-project", *arguments)["root"])
    arguments = [f"--manifest-path={manifest}", *(f"--package={name}" for name in options.package)]
    if options.target_dir:
        arguments.append(f"--target-dir={options.target_dir.resolve()}")
    if options.RUTILE_VERBOSE:
        arguments.append("--verbose")
    arguments += [*registry_flags(cache.empty_folder()), *patch_flags(_our_packages(packages))]
    # Or rustup would choose a compiler for each dependency, by any `rust-toolchain.toml` in its folder.
    environment = {"RUSTC": rust.rustc, **cargo_config.linker_setting(Path.cwd(), rust)}
    file = _defaults(manifest.parent, root)
    extra_flags = [word for flag in file.get("extra-rustflags", []) for word in flag.split()]
    environment |= {**_variables(options, file), "RUSTC_WRAPPER": str(_wrapper(extra_flags))}
    return Cargo(arguments, environment, root, packages, manifest.parent)


def ask(*words: str) -> Any:
    """Runs a Cargo command that answers in JSON, and returns the answer."""
    return json.loads(run_cargo(*words, *registry_flags(cache.empty_folder())))


def run_cargo(*words: str) -> str:
    """Runs a Cargo command, and returns what it prints. If it fails, the error has Cargo's own message."""
    command = [toolchain.require().cargo(), *words]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise SetupError(done.stderr.strip())
    return done.stdout


def _our_packages(members: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Yields the dependencies on Rutile's packages of the workspace, and of the packages that it reaches by a path."""
    waiting = list(members)
    seen = {Path(package["manifest_path"]) for package in members}
    while waiting:
        package = waiting.pop()
        for each in package["dependencies"]:
            if each["kind"] == "dev" and package not in members:
                continue
            if each["name"] in PACKAGES:
                yield each
            elif "path" in each and (manifest := Path(each["path"], "Cargo.toml")) not in seen:
                seen.add(manifest)
                with contextlib.suppress(SetupError):  # The build will say what is wrong with it, if anything is.
                    found = ask(*METADATA, f"--manifest-path={manifest}")["packages"]
                    waiting += (other for other in found if other["name"] == each["name"])


def _variables(options: argparse.Namespace, file: Mapping[str, Any]) -> dict[str, str]:
    """Makes Cargo's environment. Flags override the present environment, which overrides cuda-oxide's file."""
    variables = {**{name: str(value) for name, value in file.get("env", {}).items()}, **os.environ}
    for ours, theirs, _ in SWITCHES.values():
        if getattr(options, ours) or (not variables.get(ours) and variables.get(theirs) == "1"):
            variables[ours] = "1"
    if variables.get("CUDA_OXIDE_DEBUG") == "full":
        variables.setdefault("RUTILE_DEBUG", "1")
    given = " ".join(options.arch or []) or variables.get("RUTILE_ARCH") or variables.get("CUDA_OXIDE_TARGET")
    if names := (given or file.get("default-arch", "")).replace(",", " ").split():
        # The compiler adds the `a` of `sm_90a` itself, where a kernel needs it.
        chosen = [targets.parse_target(name.removesuffix("a")) for name in names]
        variables["RUTILE_ARCH"] = ",".join(chosen)
    if folder := variables.get("CARGO_TARGET_DIR"):  # `run` starts Cargo in another folder.
        variables["CARGO_TARGET_DIR"] = os.path.abspath(folder)
    variables.setdefault("RUTILE_LISTING", "1")
    return variables


def _defaults(*folders: Path) -> Mapping[str, Any]:
    """Reads cuda-oxide's file of settings, from the first folder that has one."""
    path = next((path for folder in folders if (path := folder / ".cargo" / "cuda-oxide.toml").exists()), None)
    if path is None:
        return {}
    try:
        file = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise SetupError(f"{path} is not valid TOML: {error}") from None
    flags, variables = file.get("extra-rustflags", []), file.get("env", {})
    if not isinstance(file.get("default-arch", ""), str):
        raise SetupError(f'`default-arch` in {path} must be a string, such as "sm_90"')
    if not isinstance(flags, list) or not all(isinstance(flag, str) for flag in flags):
        raise SetupError(f'`extra-rustflags` in {path} must be a list of strings, such as ["--cfg=fast"]')
    if not isinstance(variables, dict) or not all(type(value) in (str, int, float) for value in variables.values()):
        raise SetupError(f"`env` in {path} must be a table of strings")
    for key in sorted(file.keys() - {"default-arch", "extra-rustflags", "env"}):
        warn(f"`{key}` in {path} is ignored")
    return file


def _wrapper(extra_flags: list[str]) -> Path:
    """Writes a program that runs this very installation's wrapper, whatever is on the PATH.

    It adds the extra flags itself: in RUSTFLAGS, they would make Cargo drop those of its configuration.
    """
    text = _WRAPPER.format(
        wrapper=f"{shlex.quote(sys.executable)} -P -m rutile.cargo.wrapper",
        flags=shlex.join(extra_flags),
        flags_digest=cache.digest(extra_flags),
    )
    path = cache.writable("cargo") / cache.digest(text, cache.fingerprint())
    if not os.access(path, os.X_OK) or path.read_bytes() != os.fsencode(text):
        cache.write_file("cargo", path.name, os.fsencode(text))
        path.chmod(0o755)
    return path
