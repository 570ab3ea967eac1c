"""`rutile inspect`: shows each kernel's launch rules and resources, and a stage of its compilation."""

from __future__ import annotations

import functools
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from rutile.bundle import targets, variants
from rutile.bundle.instances import split_schedule
from rutile.bundle.model import Bundle, Code, Kernel, Options, instance_name
from rutile.bundle.targets import Variant
from rutile.cli.console import warn
from rutile.compiler.diagnostics import FOREIGN, source_line
from rutile.compiler.driver.request import Request, dump_name
from rutile.compiler.targets.nvidia import assembler, slow_spots
from rutile.errors import CompileError, SetupError
from rutile.loading.api import open_source
from rutile.loading.cached import Cached, Source, run_compiler
from rutile.runtime.launch.provider import Provider

_COMPILER_STAGES = ("rustc", "shared", "passes", "tile", "threads", "lowered", "optimized")
_COMMENT_MARKS = {None: "", "ptx": "// ", "sass": "// ", "asm": "# "}
"""What starts a comment at each stage. The others have LLVM's `;`."""
_MOST_LINES = 8
_assembled = functools.lru_cache(maxsize=1)(assembler.assemble)


def inspect(path: Path, name: str | None, stage: str | None, arch: str, variant: Variant, options: Options) -> None:
    """Prints a summary of the kernel that `name` means, or of all kernels, each followed by its code at `stage`."""
    target = targets.parse_target(arch)
    number = targets.gpu_number(target)
    last = ("ptx", "sass") if number else ("asm",) if targets.is_cpu(target) else ("structured", "spirv")
    stages = (*_COMPILER_STAGES, *last)
    if stage not in (None, *stages):
        raise SetupError(f"there is no stage {stage!r} for {target}; the stages are {', '.join(stages)}")
    if targets.is_cpu(target) and "+" not in target:  # Plain code for a CPU has only one variant.
        variant = "general"
    name, schedule = split_schedule(name or "")
    variant = variants.scheduled(variant, schedule)
    source = open_source(path)
    if not isinstance(source, Source):
        _warn_of_unused_options(path, options, source.bundle.options)
    provider: Provider = Cached(source, options) if isinstance(source, Source) else source

    kernels, instances = list(provider.bundle.kernels.values()), list[tuple[str, str]]()
    if name and "<" in name and isinstance(provider, Cached):
        generic, arguments = provider.parse_instance(name)
        kernels, instances = [provider.instance(generic, arguments)], [(generic.identity, arguments)]
    elif name:
        kernels = [k for k in kernels if f"::{k.name}".replace(" ", "").endswith(f"::{name}".replace(" ", ""))]
    generics = [instance_name(g.name, ", ".join(g.generics)) for g in provider.bundle.generics.values()]
    if name and not kernels:
        raise SetupError(
            f"{path} has no kernel `{name}`; its kernels are: "
            f"{', '.join([*provider.bundle.kernels, *generics]) or 'none'}"
        )

    if str(schedule) and (simt := [kernel.name for kernel in kernels if not kernel.launch.tiled]):
        raise SetupError(f"`{simt[0]}` is no Tile kernel, so it takes no schedule")
    if not kernels and not generics:
        print(f"{path} has no kernels")
    if generics and stage and not name:
        advice = f"generic, so name an instance to see its stage `{stage}`: {', '.join(generics)}"
        if not kernels:
            raise SetupError(f"every kernel of {path} is {advice}")
        warn(advice)

    dumps = Bundle()
    if stage in (*_COMPILER_STAGES, "structured", "asm"):
        if not isinstance(source, Source):
            raise SetupError(f"a bundle does not keep the stage `{stage}`; inspect its source")
        dumps = run_compiler(
            Request(source.path, provider.bundle.options, tuple(instances), targets=((target, variant),), dump=True)
        )
    for kernel in kernels:
        code, blob = provider.code(kernel, targets.gpu_targets(number) if number else [target], variant)
        if code.refusal:
            raise CompileError(code.refusal)
        comment = _COMMENT_MARKS.get(stage, "; ")
        print("\n".join(comment + line for line in _summary(kernel, code, blob, target)))
        if stage == "ptx":
            print(blob.decode())
        elif stage == "sass":
            print(assembler.disassemble(_assembled(blob.decode(), target).cubin))
        elif stage == "spirv" and code.shader:
            print(_disassembled(blob[: code.shader.module_bytes]))
        elif stage in ("passes", "tile", "threads") and not kernel.launch.tiled:
            print("It is no Tile kernel.")
        elif stage in ("passes", "tile") and isinstance(source, Source) and source.path:
            print(_with_rust_lines(dumps.blobs[dump_name(stage, kernel.symbol)].decode(), source.path))
        elif stage:
            print(dumps.blobs[dump_name(stage, kernel.symbol)].decode())
    if generics and not name and not stage:
        print(f"generic, so name an instance to inspect it: {', '.join(generics)}")


def _disassembled(spirv: bytes) -> str:
    if (tool := shutil.which("spirv-dis")) is None:
        raise SetupError("this needs spirv-dis, which is not on the PATH; it comes with the package spirv-tools")
    done = subprocess.run([tool, "-"], input=spirv, capture_output=True)
    if done.returncode:
        raise SetupError(f"spirv-dis failed, and may be too old: {done.stderr.decode().strip()}")
    return done.stdout.decode()


def _warn_of_unused_options(path: Path, asked: Options, built: Options) -> None:
    unused = {
        "--no-fuse": built.fuse and not asked.fuse,
        "--fast-math": asked.fast_math and not built.fast_math,
        "--debug": asked.debug and not built.debug,
    }
    for flag, is_unused in unused.items():
        if is_unused:
            warn(f"{path} was built without {flag}, and is shown as it is; inspect its source")


def _with_rust_lines(listing: str, path: Path) -> str:
    """Replaces each location in a listing of tile IR with a comment that quotes that line of Rust."""

    def line(match: re.Match[str]) -> str:
        text = source_line((path if path.is_dir() else path.parent) / match[1], int(match[2]))
        return f"// {match[1]}:{match[2]}: {(text or '').strip()}"

    return re.sub(r"@ (.*):(\d+)$", line, listing, flags=re.MULTILINE)


def _summary(kernel: Kernel, code: Code, blob: bytes, target: str) -> list[str]:
    """Describes a kernel's signature, its launch rules and its resources."""
    rules = kernel.launch
    lines = [
        f"{kernel.name}({', '.join(map(': '.join, kernel.spellings().items()))}) at {kernel.location}",
        "  launch: " + (f"explicit, because {rules.why_not_inferred}" if rules.why_not_inferred else "inferred"),
    ]
    if rules.proven_for:
        lines.append(f"  proven safe for these launches: {rules.proven_for}")
    if rules.block:
        lines.append(f"  block: {rules.block}")
    if rules.tiled:
        lines.append(f"  block: {code.threads} threads, {code.dynamic_shared_bytes} bytes of dynamic shared memory")
    if reasons := dict.fromkeys(condition.message for condition in rules.conditions):
        lines += ["  each launch is checked, and these are the reasons for which one may be refused:"]
        lines += [f"    it {reason}" for reason in reasons]
    lines += [f"  warning: it {warning}" for warning in code.warnings]
    lines.append(f"  {target}: {_resources(code, blob, target)}")
    return [*lines, *(_slow_spots(blob.decode(), target) if targets.gpu_number(target) else ())]


def _slow_spots(ptx: str, target: str) -> Iterator[str]:
    """Names the lines at which a GPU's code does something that is known to be slow."""
    spills = []
    if assembler.find_tool("ptxas") and assembler.find_tool("nvdisasm") and _assembled(ptx, target).spilled_bytes:
        spills = slow_spots.spills(assembler.disassemble(assembler.assemble(ptx, target, keeps_lines=True).cubin))
    found = {
        "spills registers": spills,
        "uses an array in local memory": slow_spots.local_arrays(ptx),
        "loops over single bytes": slow_spots.byte_loops(ptx),
    }
    for what, lines in found.items():
        if own := [f"{Path(line.file).name}:{line.number}" for line in lines if not line.file.startswith(FOREIGN)]:
            more = f" and {len(own) - _MOST_LINES} more" if len(own) > _MOST_LINES else ""
            yield f"  slow: it {what} at {', '.join(own[:_MOST_LINES])}{more}"


def _resources(code: Code, blob: bytes, target: str) -> str:
    """Describes the registers and the memory that code uses, as far as the installed tools can tell."""
    if code.shader:
        arguments = (
            "by address" if code.shader.is_indirect else f"in {8 * len(code.shader.words)} bytes of push constants"
        )
        return f"{code.shader.module_bytes} bytes of SPIR-V, {code.shared_bytes} bytes shared, arguments {arguments}"
    if not targets.gpu_number(target):
        threads = "a fiber for each thread" if code.fibers else "a loop over threads"
        return f"{threads}, {code.shared_bytes} bytes shared"
    if assembler.find_tool("ptxas") is None:
        local = sum(map(int, re.findall(r"__local_depot\d+\[(\d+)\]", blob.decode())))
        advice = "for registers and spills, `pip install nvidia-cuda-nvcc`"
        return f"{code.shared_bytes} bytes shared, {local} bytes local; {advice}"
    _, registers, shared, local, spilled = _assembled(blob.decode(), target)
    return f"{registers} registers, {spilled} bytes spilled, {local} bytes local, {shared} bytes shared"
