"""The subcommands and their options. Each imports what it needs, so that `--help` is quick."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from rutile.cli import tools
from rutile.cli.console import reporting_failures
from rutile.cli.options import Command, Destination, expand_home
from rutile.errors import SetupError
from rutile.version import __version__

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

SourceArgument = Annotated[Path, typer.Argument(help="A Rust file, or the folder of a Cargo library.")]
Instances = Annotated[list[str] | None, typer.Option(help="A generic instance, such as 'scale<f32, 4>'; repeat it.")]
Fuse = Annotated[bool, typer.Option(help="Round `a * b + c` once.")]
FastMath = Annotated[bool, typer.Option(help="Allow approximate functions and reordered sums.")]
Debug = Annotated[bool, typer.Option("--debug", help="Compile for a debugger.")]


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"rutile {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """GPU kernels in real Rust."""


@app.command(cls=Command)
def demo(
    output: Annotated[str | None, typer.Option("--output", "-o", help="By default rutile-demo.png.")] = None,
    device: Annotated[
        str | None, typer.Option(help="cpu, cuda, cuda:N, vulkan or vulkan:N. By default a CUDA GPU, if there is one.")
    ] = None,
) -> None:
    """Compile and run some kernels, check their results, and write a picture."""
    from rutile.demo.run import run

    run(Destination.parse(output).file("rutile-demo.png"), device)


@app.command(cls=Command)
def doctor() -> None:
    """Say what is found, what is missing, and the cure."""
    from rutile.cli.doctor import examine

    raise typer.Exit(0 if examine() else 1)


@app.command(cls=Command)
def conformance(
    device: Annotated[
        str | None, typer.Option(help="Such as cuda:1 or vulkan. By default the CUDA GPU, if there is one.")
    ] = None,
    only: Annotated[list[str] | None, typer.Option(help="Part of a check's name, such as atomics; repeat it.")] = None,
    timeout: Annotated[float, typer.Option(min=1, max=86400, help="The seconds that one check may take.")] = 180,
) -> None:
    """Check that a device computes what Rust and NumPy do, and print a report. Fails if a check does."""
    from rutile.conformance.report import run

    raise typer.Exit(0 if run(device, only or [], timeout) else 1)


@app.command(cls=Command)
def new(
    folder: Annotated[Path, typer.Argument(help="The project's folder, which gives it its name.")],
    tile: Annotated[bool, typer.Option("--tile/--simt", help="The track of its first kernel.")] = False,
) -> None:
    """Make a Cargo project with its kernels and its host in one Rust file."""
    from rutile.cli.new import new

    new(expand_home(folder), "tile" if tile else "simt")


@app.command(cls=Command)
def build(
    source: SourceArgument,
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", help="The bundle, by default NAME.rutile; or the folder for --emit."),
    ] = None,
    arch: Annotated[
        list[str] | None, typer.Option(help="A GPU, such as sm_90; repeat it. By default sm_75, sm_80 and sm_90.")
    ] = None,
    instance: Instances = None,
    cpu: Annotated[bool, typer.Option(help="Include code for this machine's kind of CPU.")] = True,
    fuse: Fuse = True,
    fast_math: FastMath = False,
    debug: Debug = False,
    emit: Annotated[list[str] | None, typer.Option(help="Any of bundle, ptx, cubin and header, with commas.")] = None,
    export: Annotated[list[str] | None, typer.Option(help="A #[device] function for CUDA C++; repeat it.")] = None,
) -> None:
    """Write a bundle that runs where there is no Rust, or files for C and C++. Needs no GPU."""
    from rutile.bundle.model import Options
    from rutile.cli.build import run

    options, forms = Options(fuse, fast_math, debug), [form.strip() for each in emit or [] for form in each.split(",")]
    exports = list(dict.fromkeys(export or []))
    run(source, Destination.parse(output), arch or [], cpu, instance or [], options, forms, exports)


@app.command(cls=Command)
def stubs(
    source: Annotated[Path, typer.Argument(help="A Rust file, the folder of a Cargo library, or a bundle.")],
    output: Annotated[str | None, typer.Option("--output", "-o", help="By default NAME.py, beside it.")] = None,
) -> None:
    """Write a Python module that loads the kernels, with signatures for editors and type checkers."""
    from rutile.cli.stubs import write_stubs

    write_stubs(source, None if output is None else Destination.parse(output))


@app.command(cls=Command)
def inspect(
    source: Annotated[Path, typer.Argument(help="A Rust file, the folder of a Cargo library, or a bundle.")],
    kernel: Annotated[str | None, typer.Argument(help="One kernel, or an instance such as 'scale<f32, 4>'.")] = None,
    stage: Annotated[
        str | None,
        typer.Option(
            help="rustc, shared, passes, tile, threads, lowered, optimized; then ptx or sass; "
            "structured or spirv for Vulkan; or asm for a CPU."
        ),
    ] = None,
    arch: Annotated[str, typer.Option(help="A GPU, vulkan or cpu.")] = "sm_90",
    aligned: Annotated[
        bool, typer.Option("--aligned/--general", help="The variant for 16-byte aligned arrays, or for any.")
    ] = True,
    fuse: Fuse = True,
    fast_math: FastMath = False,
    debug: Debug = False,
) -> None:
    """Show each kernel's launch rules, registers and spills, and a stage of its compilation."""
    from rutile.bundle.model import Options
    from rutile.cli.inspect import inspect

    inspect(source, kernel, stage, arch, "aligned" if aligned else "general", Options(fuse, fast_math, debug))


@app.command(cls=Command)
def check(
    source: Annotated[Path, typer.Argument(help="A Rust file, the folder of a Cargo library, or a bundle.")],
    instance: Instances = None,
) -> None:
    """Prove each kernel free of races, and show the launches that it is proven for. Fails if one is refused."""
    from rutile.cli.check import check

    raise typer.Exit(0 if check(source, instance or []) else 1)


@app.command(cls=Command)
def bench(
    source: Annotated[
        Path | None, typer.Argument(help="A Rust file, a crate or a bundle with your own kernel.")
    ] = None,
    kernel: Annotated[str, typer.Argument(help="Its name, or an instance such as 'scale<f32, 4>'.")] = "",
    values: Annotated[
        list[str] | None, typer.Argument(help="Each parameter: a=2.0, or x=4096x4096 or x=data.npy for an array.")
    ] = None,
    grid: Annotated[str | None, typer.Option(help="Such as 64x64. By default it is inferred.")] = None,
    block: Annotated[str | None, typer.Option(help="Such as 16x16.")] = None,
    shared: Annotated[int | None, typer.Option(help="The bytes of dynamic shared memory.")] = None,
    moved: Annotated[
        str | None, typer.Option("--bytes", help="What it reads and writes. By default each array once.")
    ] = None,
    flops: Annotated[str | None, typer.Option(help="Its arithmetic, such as '2*4096**3'.")] = None,
    only: Annotated[
        list[str] | None, typer.Option(help="One part, such as kernels, launch or rows; repeat it.")
    ] = None,
    chart: Annotated[str | None, typer.Option(help="Draw the main figures, as an SVG file.")] = None,
) -> None:
    """Time your own kernel against the device's limits; or, without one, Rutile beside nvcc, PyTorch and NumPy."""
    misplaced = (only or None, chart) if source else (grid, block, shared, moved, flops)
    if any(option is not None for option in misplaced):
        raise SetupError("--only and --chart are for Rutile's own benchmark, and the other options for your kernel")
    if source:
        from rutile.tools import roofline

        roofline.run(source, kernel, values or [], roofline.Shape(grid, block, shared), moved, flops)
    else:
        from rutile_benchmarks.run import run

        run(only or [], None if chart is None else Destination.parse(chart).file("speed.svg"))


for _tool in (tools.profile, tools.debug, tools.sanitize):
    app.command(cls=Command, context_settings={"allow_interspersed_args": False})(_tool)


@app.command(cls=Command)
def cache(clear: Annotated[bool, typer.Option("--clear", help="Delete all but tuning results.")] = False) -> None:
    """Show the cache's place and size."""
    from rutile.bundle import cache
    from rutile.settings import cache_folder

    if clear:
        cache.clear()
    sizes = [path.stat().st_size for folder in cache.folders() for path in folder.rglob("*") if path.is_file()]
    print(
        f"{cache_folder()}: {len(list(cache_folder().glob('bundles/*.rutile')))} bundles, "
        f"{sum(sizes) / 1e6:.1f} MB in all"
    )


def main() -> None:
    with reporting_failures():
        app(prog_name="rutile")
