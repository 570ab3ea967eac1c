"""`cargo rutile`: runs Cargo with the wrapper that compiles kernels, on a crate that has no set-up of its own."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from pathlib import Path

from rutile.cargo import project
from rutile.cli import cargo_publishing, cargo_setup, cargo_tools
from rutile.cli.console import reporting_failures, warn
from rutile.errors import SetupError

_BUILDS = {
    "run": "Build a program and run it, in its package's folder",
    "build": "Build",
    "test": "Build the tests and run them",
    "bench": "Build the benchmarks and run them",
    "check": "Check the Rust and the kernels, without making code",
    "clippy": "Run clippy",
    "inspect": "Build, and print the PTX",
    "doc": "Build the documentation",
    **cargo_tools.COMMANDS,
    **cargo_publishing.COMMANDS,
}
_OTHERS = {"clean": "Remove what builds have left", "update": "Renew a project's copy of Rutile's crates"}
_AS_RUTILE = {"new": "Make a project", "doctor": "Check the installation"}

_NOT_OURS = {
    "--emit-nvvm-ir": "Rutile makes PTX with no NVVM",
    "--materialize-cubin": "executables embed PTX, which the driver assembles once and caches",
    "--device-codegen-crate": "every crate with kernels is compiled",
    "--device-cfg": "the host and the device must see the same types",
}


def _parser(command: str) -> argparse.ArgumentParser:
    commands = "\n".join(f"  {name:10}{text}" for name, text in (_BUILDS | _OTHERS | _AS_RUTILE).items())
    parser = argparse.ArgumentParser(
        "cargo rutile",
        usage="cargo rutile COMMAND [options] [Cargo's options] [-- arguments]",
        description=f"Cargo, with kernels compiled and embedded.\n\ncommands:\n{commands}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("command", choices=[*_BUILDS, *_OTHERS, *_AS_RUTILE], metavar="COMMAND", help=argparse.SUPPRESS)
    parser.add_argument("--arch", action="append", help="A target such as sm_90; repeat it. By default, all GPUs.")
    for flag, (variable, _, text) in cargo_setup.SWITCHES.items():
        spellings = [flag, "-v"] if flag == "--verbose" else [flag]
        parser.add_argument(*spellings, dest=variable, action="store_true", help=text)
    parser.add_argument("--lineinfo", action="store_true", help="Kernels always have their source lines.")
    parser.add_argument("--target-dir", "--cargo-target-dir", type=_path, help="Where to build.")
    parser.add_argument("--manifest-path", type=_path, help="The package's Cargo.toml.")
    parser.add_argument("-p", "--package", action="append", default=[], help="A package of the workspace.")
    cargo_tools.add_options(parser, command)
    if command == "publish":
        parser.add_argument("--to", type=_path, required=True, metavar="FOLDER", help="The registry. It may be new.")
    return parser


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def _run(words: list[str]) -> int:
    """Carries out a command line, and returns the exit status unless Cargo replaces this process."""
    end = words.index("--") if "--" in words else len(words)
    if words and words[0] in _AS_RUTILE:
        return subprocess.call([sys.executable, "-P", "-m", "rutile", *words])
    options, rest = _parser("".join(words[:1])).parse_known_args(words[:end])
    for word in rest:
        flag = word.partition("=")[0]
        if flag in _NOT_OURS:
            raise SetupError(f"{flag} does not apply: {_NOT_OURS[flag]}")
    if options.command in (*cargo_tools.COMMANDS, "publish") and options.command != words[0]:
        raise SetupError(f"`{options.command}` goes before the options")
    if options.command == "update":  # Before Cargo reads the manifests, which may be what is missing.
        if unused := [*rest, *words[end + 1 :], *options.package]:
            raise SetupError(f"`cargo rutile update` takes only --manifest-path, not {unused[0]!r}; try `cargo update`")
        return _update((options.manifest_path or Path("Cargo.toml")).resolve().parent)
    cargo = cargo_setup.prepare(options)
    if options.command in cargo_tools.COMMANDS:
        return cargo_tools.run(cargo, options, rest, words[end + 1 :])
    if options.command == "publish":
        cargo_publishing.publish(cargo, options.to, rest)
        return 0
    if options.command == "prebuild":
        if not cargo_publishing.prebuild(cargo, rest):
            raise SetupError(f"the package in {cargo.folder} has no kernel to prebuild, and lists no instance of one")
        return 0
    if options.command == "clean" and not {"--dry-run", "-n"} & set(rest):
        for listing in cargo.listings():
            listing.unlink()
    # After `--` come the program's arguments. Where nothing runs, cuda-oxide has Cargo's there.
    rest += words[end + 1 :] if options.command in ("build", "inspect") else words[end:]
    if options.command != "inspect":
        if options.command == "run":
            os.chdir(cargo.folder)
        command = cargo.command(options.command, *rest)
        os.execve(command[0], command, cargo.environment)
    return _inspect(cargo, rest)


def _inspect(cargo: cargo_setup.Cargo, rest: list[str]) -> int:
    """Builds the package, and prints its PTX."""
    # A fresh build would leave the listing as it is: gone, or that of other features.
    status = subprocess.call(
        cargo.command("build", *rest), env={**cargo.environment, "RUTILE_INSPECTION": os.urandom(8).hex()}
    )
    if status:
        return status
    listings = [path for path in cargo.listings() if path.is_relative_to(cargo.folder)]
    if not listings:
        warn(f"the build left no PTX in {cargo.folder}: it has no kernels, or RUTILE_LISTING is 0")
    for listing in listings:
        print(listing.read_text(encoding="utf-8"), end="")
    return 0


def _update(start: Path) -> int:
    """Renews the copy of Rutile's crates in the project that a folder is in."""
    for folder in (start, *start.parents):
        if (folder / project.CONFIG).exists():
            project.copy_crates(folder)
            print(f"renewed {folder / project.COPY}")
            return 0
    raise SetupError(f"{start} is not in a project from `rutile new`, so it has no copy of the crates to renew")


def main() -> None:
    words = sys.argv[1:]
    if words[:1] == ["rutile"]:  # Cargo passes a subcommand its own name first.
        words = words[1:]
    with reporting_failures():
        sys.exit(_run(words))


if __name__ == "__main__":
    main()
