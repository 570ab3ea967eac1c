"""`cargo rutile prebuild` and `publish`: put a package's kernels inside it, and the package in a registry."""

from __future__ import annotations

import subprocess
import tarfile
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from rutile.bundle import targets
from rutile.cargo import project
from rutile.cargo.registry import Registry
from rutile.cli.cargo_setup import METADATA, Cargo, ask, run_cargo
from rutile.compiler.rustc import toolchain
from rutile.compiler.rustc.packages import PACKAGES
from rutile.errors import SetupError

COMMANDS = {
    "prebuild": "Compile the kernels into the package, so that plain Cargo can build it",
    "publish": "Prebuild, and add the package and Rutile's crates to the registry in a folder",
}
_KEYS = ("instances", "targets", "host-features")
_MAX_FEATURE_SETS = 16
_SET_BY_US = (
    "--features",
    "-F",
    "--all-features",
    "--no-default-features",
    "--target",
    "--workspace",
    "--lib",
    "--bin",
    "--bins",
    "--all",
    "--all-targets",
    "--example",
    "--examples",
    "--test",
    "--tests",
    "--bench",
    "--benches",
)
_PACK = ("--no-verify", "--exclude-lockfile", "--allow-dirty", "--quiet")

Package = Mapping[str, Any]


def prebuild(cargo: Cargo, for_cargo: list[str]) -> bool:
    """Writes a package's prebuilt kernels, and tries a build that has only those. Says whether it has any."""
    from rutile.cargo import instances, prebuilt  # They import the compiler.

    package = _package(cargo)
    if given := [word for word in for_cargo if word.partition("=")[0] in _SET_BY_US]:
        raise SetupError(f"{given[0]} does not apply: the manifest's `targets` and `[features]` say what is prebuilt")
    said = _settings(package)
    triples = [name for name in said["targets"] if "-linux" in name]
    gpus = [targets.parse_target(name.removesuffix("a")) for name in said["targets"] if name not in triples]
    environment = {"RUTILE_ARCH": ",".join(gpus), **cargo.environment, "RUTILE_LISTING": "0"}
    host_features = {"default", *said["host-features"]}
    if not any(word.startswith(("--profile", "--release")) or word == "-r" for word in for_cargo):
        for_cargo = ["--release", *for_cargo]
    for_cargo = [*for_cargo, f"--package={package['name']}"]  # Or a workspace's root would build its `default-members`.
    own = toolchain.require().host
    builds = [
        [*for_cargo, *([] if triple == own else [f"--target={triple}"]), "--no-default-features", f"--features={names}"]
        for triple in triples or [own]
        for names in _feature_sets(package, host_features)
    ]

    def build_all(stage: str) -> None:
        for words in builds:
            if status := subprocess.call(cargo.command("build", *words), env=environment | {"RUTILE_STAGE": stage}):
                raise SystemExit(status)

    with tempfile.TemporaryDirectory(prefix="rutile-") as folder:
        build_all(folder)
        records = prebuilt.read_records(Path(folder))
        matched = {path for record in records for path in record.matched}
        if unknown := [name for name in said["instances"] if instances.parse(name)[0].path not in matched]:
            raise SetupError(f"`{unknown[0]}`, in the `instances` of {package['name']}, names none of its kernels")
        if records:
            prebuilt.write(cargo.folder, Path(folder), records, host_features)
    build_all(project.VERIFYING)
    if not records:
        return False
    size = sum(path.stat().st_size for path in (cargo.folder / project.PREBUILT).iterdir())
    print(f"prebuilt the kernels of {package['name']} in {cargo.folder / project.PREBUILT} ({size >> 10} KiB)")
    return True


def _package(cargo: Cargo) -> Package:
    if len({word for word in cargo.arguments if word.startswith("--package=")}) > 1:
        raise SetupError("packages are prebuilt one at a time; give -p once")
    for package in cargo.packages:
        if Path(package["manifest_path"]).parent == cargo.folder:
            return package
    raise SetupError(f"{cargo.folder} is a workspace; choose one of its packages with -p")


def _settings(package: Package) -> dict[str, list[str]]:
    """Reads and checks the table `package.metadata.rutile`."""
    table, where = (package["metadata"] or {}).get("rutile", {}), package["manifest_path"]
    if not isinstance(table, dict):
        raise SetupError(f"`package.metadata.rutile` in {where} must be a table")
    for key, names in table.items():
        if key not in _KEYS:
            raise SetupError(
                f"`package.metadata.rutile` in {where} has no key `{key}`; its keys are {', '.join(_KEYS)}"
            )
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise SetupError(f"`{key}` in {where} must be a list of strings")
    if unknown := sorted(set(table.get("host-features", [])) - package["features"].keys()):
        raise SetupError(f"`host-features` in {where} names `{unknown[0]}`, which is not one of its features")
    return {key: table.get(key, []) for key in _KEYS}


def _feature_sets(package: Package, host_features: Collection[str]) -> list[str]:
    """Lists each combination of the features that may change a kernel."""
    table = package["features"]

    def implied(name: str, seen: frozenset[str] = frozenset()) -> frozenset[str]:
        seen |= {name}  # Cargo lets features enable each other.
        for each in (each.partition("/")[0] for each in table[name]):
            if each in table and each not in seen:
                seen = implied(each, seen)
        return seen

    found = {frozenset[str]()}
    for name in sorted(table.keys() - set(host_features)):
        found |= {(names | implied(name)).difference(host_features) for names in found}
        if len(found) > _MAX_FEATURE_SETS:
            raise SetupError(
                f"{package['name']} has more than {_MAX_FEATURE_SETS} combinations of features, and each is prebuilt. "
                "List those that change no kernel as `host-features` under `[package.metadata.rutile]`"
            )
    return sorted(",".join(sorted(names)) for names in found)


def publish(cargo: Cargo, folder: Path, for_cargo: list[str]) -> None:
    """Adds a package to the registry in a folder, after those of Rutile's crates that the registry lacks."""
    from rutile.cargo import prebuilt  # It imports the compiler.

    package, registry = _package(cargo), Registry(folder)
    registry.require_new(package)
    registry.require_dependencies(package)
    has_kernels = prebuild(cargo, for_cargo)
    with tempfile.TemporaryDirectory(prefix="rutile-") as scratch:
        packed = Path(scratch, "package")
        arguments = [word for word in cargo.arguments if not word.startswith("--target-dir=")]
        _pack(*arguments, f"--package={package['name']}", f"--target-dir={scratch}")
        archive = packed / registry.archive(package).name
        with tarfile.open(archive) as files:
            held = {name.partition("/")[2] for name in files.getnames()}
        if has_kernels and (left := [name for name in prebuilt.needed_files(cargo.folder) if name not in held]):
            raise SetupError(f"the package leaves out {left[0]}; see its `include` and `exclude`, and `.gitignore`")

        project.copy_plain_crates(Path(scratch, project.COPY))
        manifest = f"--manifest-path={Path(scratch, project.COPY, 'Cargo.toml')}"
        ours = (each for each in ask(*METADATA, manifest)["packages"] if PACKAGES[each["name"]].is_published)
        if lacking := [each for each in ours if not registry.archive(each).exists()]:
            _pack(manifest, f"--target-dir={scratch}", *(f"--package={each['name']}" for each in lacking))
        for each in (*lacking, package):
            registry.add(each, packed / registry.archive(each).name)
    print(f"added {package['name']} {package['version']} to the registry whose index is {registry.url}")


def _pack(*words: str) -> None:
    """Runs `cargo package` in a way that asks no registry about anything."""
    run_cargo("package", *_PACK, *words)
