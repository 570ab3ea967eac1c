"""Compiles `#[device]` functions to PTX that CUDA C++ can link.

The macro gives each a kernel that calls it. That goes through the usual steps, and then gets a wrapper with C's calling
convention. There is no host to report to, so a panic is printed by the device, and fails like a C `assert`.
"""

from __future__ import annotations

from dataclasses import replace

from rutile.bundle.messages import RUN_BYTES, Piece, scalar_bytes
from rutile.bundle.model import Bundle, Kernel
from rutile.bundle.signature import Layout, Parameter
from rutile.bundle.targets import GPUS, gpu_number
from rutile.compiler import intrinsics
from rutile.compiler.analysis import memory, source
from rutile.compiler.diagnostics import Diagnostic
from rutile.compiler.driver.kernels import compile_one, split
from rutile.compiler.driver.request import EXPORTED, RESULT, Request
from rutile.compiler.frontend import declarations, entry
from rutile.compiler.llvm import types
from rutile.compiler.llvm.api import llvm
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.types import Type
from rutile.compiler.llvm.values import Linkage, Op, Value, constant
from rutile.compiler.rustc.frontend import Emitted
from rutile.compiler.rustc.support import Support
from rutile.compiler.targets import architecture
from rutile.compiler.targets.job import Job
from rutile.compiler.targets.nvidia import ptx
from rutile.errors import CompileError

_MARK = "__rutile_export_"
_NO_LIMIT = 1 << 62


def compile_functions(emitted: Emitted, request: Request, support: Support) -> Bundle:
    """Compiles the exported functions into one blob of PTX, and describes each as if it were a kernel."""
    declared = [each for each in declarations.find(emitted.code) if _MARK in each.path]
    for name in request.exports:
        if (count := sum(each.path.endswith(_MARK + name) for each in declared)) != 1:
            raise CompileError(f"error: there is {'more than one' if count else 'no'} `#[device] fn {name}` to export")
    for dependency in emitted.dependencies:
        emitted.code.link(dependency)
    bundle, modules = Bundle(), []
    target, variant = request.targets[0]
    gpu = GPUS[gpu_number(target) or 0]
    for declaration, module in split(emitted.code, declared):
        name = declaration.path.rpartition(_MARK)[2]
        try:
            _refuse_cluster_shape(module)
            kernel = compile_one(module, declaration, emitted, request.options, support)
            _refuse_state(module)
        except Diagnostic as diagnostic:
            diagnostic.notes.append(f"note: in the exported function `{name}`")
            raise diagnostic.to_error(emitted.folder, declaration.location) from None
        kernel = replace(kernel, name=name, symbol=name)
        job = Job(kernel, target, variant, request.options, support)
        architecture.fold_queries(module, gpu)
        if error := architecture.unmet_need(kernel, module, gpu):
            raise CompileError(error)
        _fail_like_c(module, kernel)
        _wrap(module, kernel)
        bundle.kernels[name] = kernel
        modules.append(module)
    for module in modules[1:]:
        modules[0].link(module)
    bundle.blobs[EXPORTED] = ptx.lower(job, modules[0], gpu)[1]
    return bundle


def _refuse_cluster_shape(module: Module) -> None:
    if calls := intrinsics.calls(module, "cluster_x", "cluster_y", "cluster_z"):
        raise Diagnostic("an exported function cannot know the shape of its cluster", source.location(calls[0]))


def _refuse_state(module: Module) -> None:
    """Refuses what only a launcher of ours could provide."""
    if calls := intrinsics.calls(module, "print"):
        message = "an exported function cannot print, since the host does the formatting"
        raise Diagnostic(message, source.location(calls[0]))
    for variable in module.globals():
        if variable.is_read_only or variable.is_declaration:
            continue
        is_static = variable.section == memory.SHARED_SECTION and not variable.name.startswith("rutile_shared_")
        if not is_static and (user := source.first_instruction_using(variable)):
            message = (
                "an exported function cannot use `shared!`, constant memory or a mutable static, which need a launcher"
            )
            raise Diagnostic(message, source.location(user), ["help: take the memory as a parameter"])


def _fail_like_c(module: Module, kernel: Kernel) -> None:
    """Replaces each panic by a `printf` of its message and a failed `assert`."""
    for call in intrinsics.calls(module, "poll", "exit_if_panicked", "check_stack"):
        call.erase()
    for call in intrinsics.calls(module, "panic"):
        builder, site = Builder(call), kernel.sites[call.arguments[0].constant or 0]
        words = iter(call.arguments[1:])
        numbers: dict[int, Value] = {}
        word = 0
        for operand in words:  # A pointer and its length stand for a run of bytes.
            numbers[word] = operand
            word += 1 + RUN_BYTES // 8 if operand.type.is_pointer and next(words) else 1
        parts = [_conversion(builder, piece, numbers) for piece in site.pieces]
        values = [value for _, value in parts if value]
        buffer = Builder.at_entry(call.function).alloca(types.byte_array(8 * len(values) + 8), 8)
        for index, value in enumerate(values):
            builder.store(value, builder.offset(buffer, 8 * index))
        text = f"panicked at {site.location}:\n".replace("%", "%%") + "".join(text for text, _ in parts) + "\n"
        builder.call_named("vprintf", types.integer(32), [_string(module, text), buffer])
        message, file, function = (_string(module, each) for each in ("no Rust panic", site.location.file, kernel.name))
        place = [file, constant(32, site.location.line), function]
        builder.call_named("__assertfail", types.void(), [message, *place, constant(64, 1)])
        call.erase()


def _conversion(builder: Builder, piece: Piece, numbers: dict[int, Value]) -> tuple[str, Value | None]:
    """Gives `printf`'s format and argument for a piece of a message. It shows numbers of up to 64 bits."""
    if piece.shape == "constant" or not piece.scalar:
        return piece.text.replace("%", "%%"), None
    bits = 8 * scalar_bytes(piece.scalar)
    if piece.shape != "one" or bits > 64 or piece.scalar in ("f16", "bf16", "char"):
        return "{..}", None
    value = builder.resize(numbers[piece.word], bits)
    if piece.scalar[0] == "f":
        value = builder.cast(Op.BITCAST, value, types.floating(piece.scalar))
        return "%g", builder.cast(Op.FPEXT, value, types.floating("f64"))
    is_signed = piece.scalar[0] == "i"
    return "%lld" if is_signed else "%llu", builder.cast(Op.SEXT if is_signed else Op.ZEXT, value, types.integer(64))


def _string(module: Module, text: str) -> Value:
    data = text.encode()
    variable = module.add_global(
        "rutile_text", Value(llvm.ConstStringInContext2(llvm.context, data, len(data), False)), 1
    )
    llvm.SetExternallyInitialized(variable, False)
    llvm.SetGlobalConstant(variable, True)
    return variable


def _is_struct(layout: Layout) -> bool:
    """Tells whether C passes a type as a struct, as it does a 16-bit float."""
    return layout.kind in ("struct", "union") or layout.scalar in ("f16", "bf16")


def _c_type(layout: Layout) -> Type:
    if _is_struct(layout):
        return types.array_of(types.integer(8 * min(layout.align, 16)), layout.size // min(layout.align, 16))
    if layout.scalar == "ptr" or layout.kind == "array":
        return types.pointer()
    is_float = layout.scalar in ("f32", "f64", "tf32")
    return types.floating(f"f{8 * layout.size}") if is_float else types.integer(8 * layout.size)


def _extend(function: Value, layout: Layout, index: int) -> None:
    """Marks a parameter or a result that C widens to 32 bits."""
    if not _is_struct(layout) and layout.kind != "array" and layout.size < 4:
        scalar = layout.scalar or layout.fields[0].layout.scalar
        function.add_attribute("signext" if scalar[0] == "i" else "zeroext", index=index)


def _wrap(module: Module, kernel: Kernel) -> None:
    """Wraps a kernel in a function with C's calling convention, and leaves the module with only that."""
    inner, own = module.get(intrinsics.KERNEL), [p for p in kernel.parameters if p.size and p.name != RESULT]
    result = next((p.layout for p in kernel.parameters if p.name == RESULT and p.layout.size), None)
    words: list[tuple[Parameter, Type]] = []
    for parameter in own:
        kinds = [_c_type(parameter.layout)] if parameter.kind == "value" else entry.slot_types(parameter)
        words += [(parameter, kind) for kind in kinds]
    if other := module.find(kernel.symbol):
        other.rename(f"{kernel.symbol}_")
    signature = types.function(_c_type(result) if result else types.void(), [kind for _, kind in words])
    function = module.declare(kernel.symbol, signature)
    function.add_attribute("convergent")
    llvm.SetSubprogram(function, llvm.GetSubprogram(inner))
    llvm.SetSubprogram(inner, None)
    builder, arguments = Builder.in_new_block(function), list[Value]()
    for (parameter, _), given, wanted in zip(words, function.parameters, inner.parameters, strict=False):
        if parameter.kind == "value" and parameter.layout.kind != "array":
            _extend(function, parameter.layout, len(arguments) + 1)
            builder.store(given, place := builder.alloca(given.type, parameter.layout.align))
            given = place if entry.is_in_memory(parameter) else builder.load(wanted.type, place)
        arguments.append(given)
    if any(p.name == RESULT for p in kernel.parameters):
        arguments.append(place := builder.alloca(types.byte_array(result.size if result else 1), 128))
    builder.call(inner, [*arguments, *[constant(64, _NO_LIMIT)] * len(kernel.limit_slots())])
    builder.ret(builder.load(signature.result, place) if result else None)
    if result:
        _extend(function, result, 0)
    inner.add_attribute("alwaysinline")
    module.keep_only([function])
    module.run("always-inline,globaldce")
    for variable in module.globals():
        if variable.section == memory.SHARED_SECTION:  # Functions that name one static share it.
            variable.set_linkage(Linkage.LINK_ONCE)
