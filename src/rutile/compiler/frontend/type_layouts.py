"""Reads the types of a kernel's parameters from rustc's debug information."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from rutile.bundle.signature import Access, Field, Layout, Parameter, ParameterKind, Part, Variant, align_up
from rutile.compiler.analysis.memory import CONSTANT_SECTION
from rutile.compiler.diagnostics import Diagnostic
from rutile.compiler.frontend.declarations import Declaration
from rutile.compiler.llvm import debug
from rutile.compiler.llvm.api import llvm
from rutile.compiler.llvm.debug import NAME, SCOPE, Node, Tag
from rutile.compiler.llvm.enums import Operand
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Value

_BASE, _ELEMENTS = Operand.BASE, Operand.ELEMENTS

_MAX_ARGUMENT_BYTES = 4000
"""A GPU takes 4,096 bytes of parameters, and we may add hidden ones."""

_HALVES = {
    "cuda_device::half::f16": "f16",
    "cuda_device::half::bf16": "bf16",
    **{f"cuda_device::narrow::{name}": name for name in ("tf32", "f8e4m3fn", "f8e5m2", "f8e5m3fnu", "f8e8m0fnu")},
    **{f"cuda_device::narrow::{name}": name for name in ("f4e2m1fn", "f4e2m1fnx2", "i4")},
    "half::binary16::f16": "f16",
    "half::bfloat::bf16": "bf16",
}
_WRAPPERS = (
    "core::num::",
    "core::mem::",
    "core::cell::UnsafeCell",
    "core::sync::atomic::",
    "cuda_device::atomic::",
    "cuda_device::uniform::",
)
_WRITTEN_BY_ALL = ("cutile::irregular::ScatterTensor<", "cutile::irregular::AtomicTensor<")
_SCATTERED = "cuda_device::irregular::ScatterSlice<"
_ARRAYS = ("cuda_device::disjoint::DisjointSlice<", "cuda_device::view::View", _SCATTERED)
_PAIRS: dict[str, tuple[Access, Access]] = {
    "cuda_device::irregular::Appender": ("appended", "count"),
    "cuda_device::irregular::SegmentsMut": ("segments", "offsets"),
}
"""Our own structs of two arrays, with what each array is for."""
_PLAIN = tuple(f"cuda_device::{module}::" for module in ("vector", "cusimd", "uniform", "tma"))


class Signature(NamedTuple):
    parameters: tuple[Parameter, ...]
    mutable: list[str]
    """The parameters that give every thread the same `&mut`, so that their accesses need a proof."""


class _Leaf(NamedTuple):
    """A parameter before it is classified: an argument, or a field of one that is a struct of arrays."""

    name: str
    spelling: str
    node: Node
    part: Part | None = None
    access: Access = ""


class _Unsupported(Exception):
    pass


def read_signature(layouts: Module, declaration: Declaration) -> Signature:
    """Reads a kernel's parameters from `layouts`, which is the crate with full debug information."""
    parameters, mutable, end = [], [], 0
    for name, spelling, node, part, purpose in _leaves(layouts, declaration):
        try:
            if declaration.is_tile and (tensor := _any_tensor(node, name, spelling, align_up(end, 8))):
                parameters.append(tensor)
                end = tensor.offset + tensor.size
                continue
            kind, layout, access, row_width = _classify(node)
            if declaration.is_tile and kind != "value" and not (kind == "pointer" and declaration.is_unsafe):
                raise _Unsupported("a Tile kernel takes tensors and values, and raw pointers if it is an `unsafe fn`")
            if declaration.is_tile and layout.borrows:
                raise _Unsupported("it borrows from the host; use a `move` closure")
        except _Unsupported as reason:
            raise Diagnostic(f"parameter `{name}` cannot be passed to a kernel: {reason}") from None
        offset = align_up(end, layout.align if kind == "value" else 8)
        writes = access != "reads" or (kind != "value" and layout.atomic)
        purpose = purpose or ("scattered" if path_of(node).startswith(_SCATTERED) else "")
        parameters.append(Parameter(name, spelling, kind, layout, offset, writes, row_width, access=purpose, part=part))
        if access == "needs proof":
            mutable.append(name)
        end = offset + parameters[-1].size
    if end > _MAX_ARGUMENT_BYTES:
        raise Diagnostic(
            f"the parameters take {end} bytes, and the limit is {_MAX_ARGUMENT_BYTES}: pass large data in a slice"
        )
    return Signature(tuple(parameters), mutable)


def _leaves(layouts: Module, declaration: Declaration) -> Iterator[_Leaf]:
    """Yields a kernel's arguments, with each struct of arrays replaced by its fields."""
    kinds = _parameter_types(layouts, declaration)
    for position, (name, spelling) in enumerate(declaration.parameters):
        node = kinds[position]
        if declaration.is_tile or not _holds_arrays(node):
            yield _Leaf(name, spelling, node)
        else:
            whole = Part((name,), 0, spelling, size_of(node), llvm.DITypeGetAlignInBits(node) // 8)
            yield from _leaves_of(node, whole)


def _leaves_of(node: Node, part: Part) -> Iterator[_Leaf]:
    name, spelling = ".".join(part.path), _shown(node)
    if not _holds_arrays(node):
        yield _Leaf(name, spelling, node, part)
        return
    fields = [
        (kind, dataclasses.replace(part, path=(*part.path, field), offset=part.offset + offset))
        for field, offset, kind in _own_fields(node)
    ]
    if purposes := _PAIRS.get(path_of(node).partition("<")[0]):
        (first, first_part), (second, second_part) = fields
        yield _Leaf(name, spelling, first, first_part, purposes[0])
        yield _Leaf(".".join(second_part.path), _shown(second), second, second_part, purposes[1])
    else:
        for field in fields:
            yield from _leaves_of(*field)


def _own_fields(node: Node) -> Iterator[tuple[str, int, Node]]:
    """Yields the name, the offset and the type of each field of a struct, or element of an array, that has a size."""
    if node.tag == Tag.ARRAY and size_of(node):
        element = child_of(node, _BASE)
        yield from ((str(n), at, element) for n, at in enumerate(range(0, size_of(node), size_of(element))))
    elif node.tag == Tag.STRUCT:
        for member in node.children(_ELEMENTS):
            if member.tag == Tag.MEMBER and size_of(member):
                yield _field_name(member), offset_of(member), child_of(member, _BASE)


def _holds_arrays(node: Node) -> bool:
    """Tells whether a type is a struct, a tuple or an array with a slice or a view somewhere inside it."""
    if _is_array(node) or node.text(NAME).startswith("{closure_env"):
        return False
    if node.tag == Tag.ARRAY:
        kinds = [child_of(node, _BASE)] if size_of(node) else []
    else:
        kinds = [kind for _, _, kind in _own_fields(node)]
    is_foreign = path_of(node).startswith(("core::", "alloc::", "std::", "cuda_device::", "cutile::"))
    if is_foreign and path_of(node).partition("<")[0] not in _PAIRS:  # Their fields are private, and have invariants.
        return False
    return any(_is_array(kind) or _holds_arrays(kind) for kind in kinds)


def _is_slice(node: Node) -> bool:
    return node.tag == Tag.STRUCT and node.text(NAME).startswith(("&[", "&mut ["))


def _is_array(node: Node) -> bool:
    return _is_slice(node) or path_of(node).startswith(_ARRAYS)


def _shown(node: Node) -> str:
    return re.sub(r"\b(\w+::)+", "", node.text(NAME))


def _field_name(member: Node) -> str:
    return re.sub(r"^__(?=\d+$)", "", member.text(NAME))


def _parameter_types(layouts: Module, declaration: Declaration) -> dict[int | None, Node]:
    """Gives the type of each parameter, by its position."""
    return {
        call.arguments[-1].constant: kind
        for call in layouts.get(declaration.entry).instructions()
        if "__rutile_argument" in call.callee_name and (kind := type_argument(call.callee))
    }


def type_argument(function: Value) -> Node | None:
    """Gives the first generic argument of a function, if debug information describes it."""
    described = debug.subprogram(function)
    arguments = described.children(Operand.TEMPLATE_PARAMETERS) if described else []
    return arguments[0].child(Operand.TEMPLATE_TYPE) if arguments else None


def data_types(layouts: Module, declaration: Declaration, parameters: tuple[Parameter, ...]) -> dict[Parameter, Node]:
    """Gives the type of each parameter that is a value, and the element type of each that is a slice or a view."""
    return {
        parameter: leaf.node if parameter.kind == "value" else _element_type(leaf.node)
        for parameter, leaf in zip(parameters, _leaves(layouts, declaration), strict=True)
        if parameter.kind not in ("pointer", "tensor")
    }


def _element_type(array: Node) -> Node:
    members = _members(array)
    return child_of(members["data_ptr" if "data_ptr" in members else "ptr"], _BASE)


def _members(node: Node) -> dict[str, Node]:
    return {member.text(NAME): child_of(member, _BASE) for member in node.children(_ELEMENTS)}


def read_constants(layouts: Module) -> dict[str, Layout]:
    """Reads the `T` of each `#[constant] static X: ConstantMemory<T>`."""
    found = {}
    for variable in layouts.globals():
        if variable.section == CONSTANT_SECTION and (node := debug.variable_type(variable)):
            with contextlib.suppress(_Unsupported):
                if path_of(node).startswith("cuda_device::constant::ConstantMemory<"):
                    cell = child_of(node.children(_ELEMENTS)[0], _BASE)
                    found[variable.path] = _layout(child_of(cell.children(_ELEMENTS)[0], _BASE))
    return found


def _any_tensor(node: Node, name: str, spelling: str, offset: int) -> Parameter | None:
    """Reads a tensor parameter, which may be inside an `Option`."""
    if not path_of(node).startswith("core::option::Option<"):
        return _tensor(node, name, spelling, offset)
    some = _members(node.children(_ELEMENTS)[0])["Some"]
    if (tensor := _tensor(_members(some)["__0"], name, spelling, offset)) is None:
        return None
    if tensor.role != "input":
        raise _Unsupported("an output gives the grid, so it cannot be optional")
    return dataclasses.replace(tensor, optional=True)


def _tensor(node: Node, name: str, spelling: str, offset: int) -> Parameter | None:
    role: Literal["input", "slab", "mapped"]
    if node.tag == Tag.POINTER and node.text(NAME).startswith("&"):
        role, tensor = "slab" if node.text(NAME).startswith("&mut") else "input", child_of(node, _BASE)
    elif path_of(node).startswith("cutile::mapped::MappedPartitionMut<"):
        role, tensor = "mapped", child_of(node.children(_ELEMENTS)[0], _BASE)
    else:
        return None
    is_written_by_all = path_of(tensor).startswith(_WRITTEN_BY_ALL)
    if is_written_by_all:  # It is shaped as an input is, and gives no grid.
        role, tensor = "input", child_of(tensor.children(_ELEMENTS)[0], _BASE)
    if not path_of(tensor).startswith("cutile::strided::Tensor<"):
        return None
    element = _layout(child_of(child_of(tensor.children(_ELEMENTS)[0], _BASE), _BASE))
    lists = re.findall(r"Dims\d(?:<([-\d, ]*)>)?", (node if role == "mapped" else tensor).text(NAME))
    shape, *order = (tuple(map(int, re.findall(r"-?\d+", text))) for text in lists)
    if any(extent < -1 or (extent == 0 and role != "input") for extent in shape):
        raise _Unsupported(f"its shape is {list(shape)}, and an extent is positive, or -1 for any")
    if role == "mapped" and not 1 <= len(shape) <= 3:
        raise _Unsupported(f"a mapped output has from 1 to 3 axes, and its shape is {list(shape)}")
    if role == "slab" and not shape:
        raise _Unsupported("an output has from 1 to 6 axes, and its shape is []")
    writes = role != "input" or is_written_by_all
    return Parameter(name, spelling, "tensor", element, offset, writes, 0, shape, role, order[0] if order else ())


def _classify(node: Node) -> tuple[ParameterKind, Layout, str, int]:
    """Gives a parameter's kind, its own or its elements' layout, how it is accessed, and any width of its rows."""
    name, path = node.text(NAME), path_of(node)
    if node.tag == Tag.POINTER and name.startswith("*"):
        return "pointer", _pointee(node), "writes" if name.startswith("*mut") else "reads", 0
    if not _is_array(node):
        layout = _layout(node)
        if layout.atomic:
            raise _Unsupported("each thread would get a copy of the atomic; take a slice of it")
        return "value", layout, "reads", 0
    element = _layout(_element_type(node))
    if path.startswith(_SCATTERED):
        return "slice", element, "writes", 0
    if name.startswith("DisjointSlice<"):
        width = re.search(r"Index2D<(\d+)>>$", name)
        return "rows" if size_of(_members(node)["data"]) else "slice", element, "writes", int(width[1]) if width else 0
    return (
        "slice" if _is_slice(node) else "view",
        element,
        "needs proof" if name.startswith(("&mut", "ViewMut")) else "reads",
        0,
    )


def _pointee(pointer: Node) -> Layout:
    """Describes what a raw pointer points to.

    That is its author's business, so a type that we cannot describe takes any array.
    """
    try:
        if not path_of(child_of(pointer, _BASE)).startswith("core::ffi::c_void"):
            return _layout(child_of(pointer, _BASE))
    except _Unsupported:
        pass
    return Layout("struct", "()", 0, 1)


def _layout(node: Node, in_atomic: bool = False) -> Layout:
    name, path, size = node.text(NAME), path_of(node), size_of(node)
    align = llvm.DITypeGetAlignInBits(node) // 8 or size or 1
    shown = _shown(node)
    if node.tag == Tag.POINTER and not size:  # A named function, which its type alone stands for.
        return Layout("struct", shown, 0, 1)
    if name.startswith("&") or (node.tag == Tag.POINTER and not name.startswith("*")):
        raise _Unsupported(f"it is or holds `{shown}`, and a kernel takes references only as slice parameters")
    if path.startswith(("cuda_device::", "cutile::", "alloc::", "std::")) and not path.startswith(
        ("cuda_device::atomic", "cuda_device::half", "cuda_device::narrow", *_PLAIN)
    ):
        raise _Unsupported(f"it is or holds `{shown}`, which is not plain data")
    if node.tag == Tag.POINTER:
        return Layout("scalar", shown, size, align, "ptr")
    if path in _HALVES or (node.tag == Tag.BASE and size):
        return Layout("scalar", shown, size, align, _HALVES.get(path, name))
    if path in ("core::sync::atomic::AtomicBool", "core::sync::atomic::Atomic<bool>"):  # It holds a `u8`.
        return Layout("scalar", shown, size, align, "bool", atomic=True)
    if node.tag == Tag.BASE:
        return Layout("struct", shown, 0, 1)
    if node.tag == Tag.ARRAY:
        element = _layout(child_of(node, _BASE), in_atomic)
        length = node.children(_ELEMENTS)[0].number(Operand.COUNT) or 0
        return Layout(
            "array",
            f"[{element.name}; {length}]",
            size,
            align,
            fields=(Field("", 0, element),),
            count=length,
            atomic=element.atomic,
        )
    if node.tag == Tag.ENUMERATION:
        variants = tuple(
            Variant(item.text(Operand.ENUMERATOR_NAME), enumerator_value(item) % (1 << 8 * size))
            for item in node.children(_ELEMENTS)
        )
        tag = (Field("tag", 0, _layout(child_of(node, _BASE))),) if size else ()
        return Layout("enum", shown, size, align, fields=tag, variants=variants)

    in_atomic |= path.startswith(("core::sync::atomic::", "cuda_device::atomic::"))
    is_cell = path.startswith("core::cell::UnsafeCell<")
    if is_cell and not in_atomic:
        raise _Unsupported("it holds a `Cell` or an `UnsafeCell`, through which threads could race; use an atomic")
    members = node.children(_ELEMENTS)
    if members and members[0].tag == Tag.VARIANT_PART:
        return _enum(members[0], shown, size, align)
    fields = tuple(_fields(node, in_atomic))
    atomic = is_cell or any(field.layout.atomic for field in fields)
    filled = [field for field in fields if field.layout.size]
    if path.startswith(_WRAPPERS) and len(filled) == 1 and filled[0].layout.size == size:
        nonzero = filled[0].layout.nonzero or name.startswith("NonZero")
        return dataclasses.replace(filled[0].layout, name=shown, align=align, nonzero=nonzero, atomic=atomic)
    return Layout("union" if node.tag == Tag.UNION else "struct", shown, size, align, fields=fields, atomic=atomic)


def _enum(part: Node, name: str, size: int, align: int) -> Layout:
    discriminator = part.child(Operand.DISCRIMINATOR)
    tag = (Field("tag", offset_of(discriminator), _layout(child_of(discriminator, _BASE))),) if discriminator else ()
    variants = []
    for member in part.children(_ELEMENTS):
        value = member.number(Operand.EXTRA)
        bits = value % (1 << 8 * tag[0].layout.size) if tag and value is not None else None
        variants.append(Variant(member.text(NAME), bits, tuple(_fields(child_of(member, _BASE), False))))
    atomic = any(field.layout.atomic for variant in variants for field in variant.fields)
    return Layout("enum", name, size, align, fields=tag, variants=tuple(variants), atomic=atomic)


def _fields(node: Node, in_atomic: bool) -> Iterator[Field]:
    for member in node.children(_ELEMENTS):
        if member.tag == Tag.MEMBER:
            kind, name = child_of(member, _BASE), _field_name(member)
            if node.text(NAME).startswith("{closure_env") and kind.tag == Tag.POINTER and kind.text(NAME)[:1] == "&":
                layout = Layout("scalar", f"&{_layout(child_of(kind, _BASE)).name}", 8, 8, "ptr")
            else:
                layout = _layout(kind, in_atomic)
            yield Field(name, offset_of(member), layout)


def enumerator_value(node: Node) -> int:
    """Reads an enumerator's value, which the C API shows only in the node's text."""
    return int(re.findall(r"value: (-?\d+)", str(Value(llvm.MetadataAsValue(llvm.context, node))))[0])


def path_of(node: Node) -> str:
    parent = node.child(SCOPE)
    return f"{path_of(parent)}::{node.text(NAME)}" if parent else node.text(NAME)


def child_of(node: Node, field: Operand) -> Node:
    if (child := node.child(field)) is None:
        raise _Unsupported("rustc does not describe its type")
    return child


def size_of(node: Node) -> int:
    return int(llvm.DITypeGetSizeInBits(node)) // 8


def offset_of(node: Node) -> int:
    return int(llvm.DITypeGetOffsetInBits(node)) // 8
