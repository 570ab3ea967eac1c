"""Takes float functions from NVIDIA's libdevice."""

from __future__ import annotations

from pathlib import Path

from rutile.compiler.analysis import source
from rutile.compiler.intrinsics import mathematics
from rutile.compiler.llvm import types
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.module import Module, machine
from rutile.compiler.llvm.types import TypeKind
from rutile.compiler.llvm.values import Linkage, Op
from rutile.errors import CompileError, SetupError

_APPROXIMATE = ("sinf", "cosf", "tanf", "expf", "exp10f", "logf", "log2f", "log10f", "powf")


def find() -> Path:
    from cuda import pathfinder

    try:
        return Path(pathfinder.find_bitcode_lib("device"))
    except pathfinder.BitcodeLibNotFoundError as error:
        raise SetupError("float functions on a GPU need libdevice: `pip install nvidia-nvvm`") from error


def _pair_sines_with_cosines(module: Module, suffix: str) -> None:
    """Has the sine and the cosine of one angle share its reduction, which is most of the work of either."""
    for sine in module.calls_of(f"__nv_sin{suffix}"):
        angle, block = sine.operand(0), sine.block
        cosines = (call for call in module.calls_of(f"__nv_cos{suffix}") if call.operand(0) == angle)
        if not (cosine := next((call for call in cosines if call.block == block), None)):
            continue
        builder = Builder(next(each for each in block.instructions() if each in (sine, cosine)))
        places = [Builder.at_entry(sine.function).alloca(angle.type, 8) for _ in range(2)]
        builder.call_named(f"__nv_sincos{suffix}", types.void(), [angle, *places])
        results = [builder.load(angle.type, place) for place in places]
        sine.erase(results[0])
        cosine.erase(results[1])


def link(module: Module, fast_math: bool) -> None:
    """Redirects the module's float functions to libdevice, and links what it then needs of that."""
    for instruction in list(module.instructions()):
        if instruction.op == Op.FREM:  # The back end's own expansion is inexact.
            name = "fmodf" if instruction.type.kind == TypeKind.FLOAT else "fmod"
            instruction.erase(Builder(instruction).call_named(name, instruction.type, instruction.operands))
    needed = any(function.name.startswith(mathematics.LIBDEVICE) for function in module.declarations())
    for function in module.declarations():
        if c_name := mathematics.library_name(function.name):
            prefix = "__nv_fast_" if fast_math and c_name in _APPROXIMATE else "__nv_"
            function.replace_uses(module.declare(prefix + c_name, function.value_type))
            needed = True
    for suffix in ("f", ""):
        _pair_sines_with_cosines(module, suffix)
    if not needed:
        return
    library = Module.read(find().read_bytes(), lazily=True)
    library.retarget(machine())
    for function in library.definitions():
        if not function.is_local:
            function.set_linkage(Linkage.LINK_ONCE)
    for function in module.declarations():
        known = library.find(function.name)
        if function.name.startswith(mathematics.LIBDEVICE) and (not known or known.value_type != function.value_type):
            problem = "has another signature in" if known else "is not a function of"
            raise CompileError(
                f"error: `{function.name}` {problem} libdevice\n --> {source.location(function.users[0])}"
            )
    module.link(library)
    for function in module.definitions():
        if function.name.startswith(("__nv_", "__internal_")):
            function.set_linkage(Linkage.INTERNAL)
    # libdevice asks whether square roots must be correctly rounded, and the default answer is no.
    module.add_flag("nvvm-reflect-prec-sqrt", 1)
