"""`rutile build`: compiles a source ahead of time, to a bundle or to files for C and C++."""

from __future__ import annotations

from pathlib import Path

from rutile import outputs
from rutile.bundle import archive
from rutile.bundle.model import Bundle, Options
from rutile.bundle.targets import DEFAULT_GPUS, is_cpu, is_vulkan, parse_target
from rutile.cli.console import warn
from rutile.cli.options import Destination
from rutile.errors import SetupError
from rutile.loading.api import open_source
from rutile.loading.cached import Cached, Source, every_variant

FORMS = ("bundle", "ptx", "cubin", "header")
_SUFFIXES = (".rutile", ".ptx", ".cubin", ".h", ".hpp", ".cuh")


def run(
    path: Path,
    output: Destination,
    architectures: list[str],
    with_cpu: bool,
    instances: list[str],
    options: Options,
    forms: list[str],
    exports: list[str],
) -> None:
    """Checks that the options agree with each other, and builds what they ask for."""
    if unknown := set(forms) - set(FORMS):
        raise SetupError(f"--emit takes {', '.join(FORMS)}, and not {min(unknown)!r}")
    cpus = [name for name in architectures if is_cpu(parse_target(name))]
    if cpus and not with_cpu:
        warn(f"--arch {cpus[0]} is built in spite of --no-cpu")
    targets = [*(architectures or DEFAULT_GPUS), *(["cpu"] if with_cpu else [])]

    names_a_file = not output.is_folder and (output.path.suffix or output.path.exists())
    if not exports and (not forms or (set(forms) == {"bundle"} and names_a_file)):
        build(path, output, targets, instances, options)
    elif not exports and set(forms) == {"bundle"}:
        build(path, output._replace(is_folder=True), targets, instances, options)
    elif not output.is_folder and output.path.suffix in _SUFFIXES:
        raise SetupError(f"with --emit or --export, -o names a folder, and {output.path} looks like a file")
    else:
        if cpus and "bundle" not in forms:
            warn(f"--arch {cpus[0]} is left out, since only a bundle holds code for a CPU")
        if (others := [*filter(is_vulkan, architectures)]) and "bundle" not in forms:
            warn(f"--arch {others[0]} is left out, since only a bundle holds code for Vulkan")
        if instances and not forms:
            warn("--instance is left out, since --export alone builds no kernel; add --emit header")
        build_files(path, output.path, targets, instances, options, forms, exports)


def build(path: Path, output: Destination, targets: list[str], instances: list[str], options: Options) -> None:
    """Writes one bundle."""
    source = _source(path)
    file = output.file(f"{Path(source.name).stem}.rutile")
    if file.suffix in (".rs", ".toml"):
        raise SetupError(f"the bundle would take the place of the source file {file}; give another name after -o")
    bundle = _export(source, targets, instances, options)
    if not bundle.kernels:
        raise SetupError(f"{path} has no kernel to build")
    outputs.write(file, data := archive.to_bytes(bundle), archive.is_bundle)
    built = ", ".join(dict(every_variant(targets)))
    print(f"{file}: {', '.join(bundle.kernels)} for {built} ({len(data) / 1e3:.0f} kB)")


def build_files(
    path: Path,
    folder: Path,
    targets: list[str],
    instances: list[str],
    options: Options,
    forms: list[str],
    exports: list[str],
) -> None:
    """Writes each of `forms`, and the PTX of the device functions that `exports` names."""
    from rutile.cpp import files

    source, gpus = _source(path), [target for target in targets if target.startswith("sm_")]
    if not gpus:
        raise SetupError("PTX, cubins and headers are for GPUs; name one with --arch, such as sm_90")
    stem = Path(source.name).stem
    bundle = _export(source, targets if "bundle" in forms else gpus, instances, options)
    if not bundle.kernels and not exports:
        raise SetupError(f"{path} has no kernel to build; --export names a `#[device]` function")
    functions = files.compile_functions(source, exports, gpus, options) if exports else None
    made, left_out = files.make(stem, bundle, functions, forms)
    for name, reason in left_out.items():
        warn(f"`{name}` is left out of the header: {reason}")
    wanted = {folder / name: outputs.Output(data, files.recogniser(name, source.name)) for name, data in made.items()}
    if "bundle" in forms:
        wanted[folder / f"{stem}.rutile"] = outputs.Output(archive.to_bytes(bundle), archive.is_bundle)
    outputs.write_all(wanted)
    print(*wanted, sep="\n")


def _source(path: Path) -> Source:
    if not isinstance(source := open_source(path), Source):
        raise SetupError(f"{path} is a bundle already; give the Rust source")
    return source


def _export(source: Source, targets: list[str], instances: list[str], options: Options) -> Bundle:
    """Compiles a bundle, and warns of all that was asked for and is not in it."""
    bundle = Cached(source, options).export(instances, every_variant(targets))
    for generic in bundle.generics:
        if not any(kernel.startswith(f"{generic}<") for kernel in bundle.kernels):
            warn(f"`{generic}` is generic, and no --instance names it, so it is left out")
    for kernel in bundle.kernels.values():
        codes = [(name.split("/")[0], code) for name, code in bundle.code.items() if name.endswith(f"/{kernel.symbol}")]
        served = {target for target, code in codes if not code.refusal}
        for target, refusal in {target: code.refusal for target, code in codes if target not in served}.items():
            warn(f"`{kernel.name}` has no code for {target}: {refusal.splitlines()[0].removeprefix('error: ')}")
    return bundle
