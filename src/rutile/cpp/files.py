"""The files that `rutile build` writes for other languages, by name."""

from __future__ import annotations

from collections.abc import Sequence

from rutile.bundle.model import Bundle, Kernel, Options
from rutile.bundle.targets import gpu_number
from rutile.compiler import assembler
from rutile.compiler.request import EXPORTED, Request
from rutile.cpp.header import Header
from rutile.cpp.syntax import Unsupported
from rutile.cpp.tables import Image
from rutile.errors import CompileError, SetupError
from rutile.loading.cached import Source, run_compiler


def compile_functions(source: Source, names: Sequence[str], gpus: Sequence[str], options: Options) -> Bundle:
    """For the oldest of the GPUs, since the program's own build takes PTX to any later one."""
    if options.debug:
        raise SetupError("an exported function has no debug build; debug it through a kernel that calls it")
    oldest = min(gpus, key=lambda target: gpu_number(target) or 0)
    return run_compiler(Request(source.path, options, targets=((oldest, "general"),), exports=tuple(names)))


def make(
    stem: str, bundle: Bundle, functions: Bundle | None, forms: Sequence[str]
) -> tuple[dict[str, bytes], dict[str, str]]:
    """Also gives the reason for each kernel that the header lacks."""
    files: dict[str, bytes] = {}
    images: dict[str, list[Image]] = {kernel.symbol: [] for kernel in bundle.kernels.values()}
    for name, code in bundle.code.items():
        target, variant, symbol = name.split("/")
        if code.refusal or not (arch := gpu_number(target)):
            continue
        ptx = bundle.blobs[name]
        cubin = assembler.assemble(ptx.decode(), target).cubin if "cubin" in forms else None
        start = f"{symbol}.{target}" + f".{variant}" * (variant != "general")
        files |= {f"{start}.{form}": data for form, data in (("ptx", ptx), ("cubin", cubin)) if data and form in forms}
        held = [cubin] if "ptx" not in forms else dict.fromkeys([cubin, None])
        images[symbol] += (Image(arch, variant, code, ptx, each) for each in held)
    if "header" not in forms and not functions:
        return files, {}

    def best_first(kernel: Kernel) -> list[Image]:
        """A schedule that was asked for goes before the usual one."""
        return sorted(images[kernel.symbol], key=lambda image: (-image.arch, "+" not in image.variant))

    header = Header(stem, bundle)
    if "header" in forms and not header.add_kernels(best_first) and not functions:
        reasons = "".join(f"\n  `{name}`: {reason}" for name, reason in header.left_out.items())
        raise CompileError(f"error: C can launch no kernel of {bundle.source}:{reasons}")
    for function in functions.kernels.values() if functions else ():
        try:
            header.add_function(function)
        except Unsupported as reason:
            raise CompileError(
                f"error: `{function.name}` cannot be exported: {reason}\n --> {function.location}"
            ) from None
    files |= {f"{stem}_device.ptx": functions.blobs[EXPORTED]} if functions else {}
    return files | {f"{stem}.h": header.text().encode()}, header.left_out
