"""Marks the slices that a kernel hands to its functions, for the race proof.

Inlining leaves only addresses, and loses the promise that `row.sort_unstable()` stays inside `row`. So before it, each
slice that a call takes or returns goes through `rutile.slice(address, length, element_size, may_write, is_given_back)`,
which gives the address back. If the function has no way to keep the slice, `rutile.slice_end(address)` follows the
call. A reference that is passed to a recursive function is marked as a slice of one element.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from rutile.compiler import intrinsics
from rutile.compiler.analysis import calls, memory
from rutile.compiler.frontend import inline
from rutile.compiler.frontend.type_layouts import path_of, size_of
from rutile.compiler.intrinsics import KERNEL, PREFIX
from rutile.compiler.llvm import debug, types
from rutile.compiler.llvm.builder import Builder
from rutile.compiler.llvm.debug import Node, Tag
from rutile.compiler.llvm.enums import Operand, TypeKind
from rutile.compiler.llvm.module import Module
from rutile.compiler.llvm.values import Op, Value, constant


class _Borrow(NamedTuple):
    """A parameter that is a slice or a reference."""

    position: int
    """That of its address among the function's parameters in the IR."""
    is_slice: bool
    element: Node
    is_mutable: bool


def mark(module: Module, layouts: Module) -> None:
    """Marks the slices in every call whose function `layouts` describes, but for those that `#[kernel]` wrote."""
    recursive = set(calls.in_cycles(calls.direct_calls(module)))
    for function in module.definitions():
        twin = layouts.find(function.name)
        if not (twin and (described := debug.subprogram(twin)) and twin.value_type == function.value_type):
            continue
        result, *parameters = debug.signature(described) or [None]
        sites = [call for call in function.calls if "__rutile_" not in call.function.name]
        if result and (returned := _as_slice(result, 0)) and size_of(returned.element):
            for call in sites:
                _mark_result(call, returned)
        for index, borrow in _borrows(function, parameters):
            if (borrow.is_slice or function in recursive) and size_of(borrow.element):
                others = [each for each in (*parameters[:index], *parameters[index + 1 :]) if each]
                is_given_back = not (result and _addresses(result)) and not any(map(_can_store_address, others))
                for call in sites:
                    _mark_argument(call, borrow, is_given_back and not _addresses(borrow.element))


def _borrows(function: Value, parameters: list[Node | None]) -> Iterator[tuple[int, _Borrow]]:
    """Yields the borrows among a function's parameters, as far as it is certain how each is passed."""
    position = int(bool(function.parameters) and function.has_attribute("sret", 1))
    for index, node in enumerate(parameters):
        if node is None:
            return
        name = node.text(debug.NAME)
        if borrow := _as_slice(node, position):
            yield index, borrow
            position += 2
        elif node.tag == Tag.POINTER:
            if name.startswith("&") and (element := node.child(Operand.BASE)):
                yield index, _Borrow(position, False, element, name.startswith("&mut "))
            position += 1
        elif size_of(node):
            if node.tag not in (Tag.BASE, Tag.ENUMERATION):
                return
            position += 1


def _as_slice(node: Node, position: int) -> _Borrow | None:
    name, members = node.text(debug.NAME), _members(node)
    is_slice = node.tag == Tag.STRUCT and name.startswith(("&[", "&mut [")) and len(members) == 2
    element = members[0].child(Operand.BASE) if is_slice else None
    return _Borrow(position, True, element, name.startswith("&mut ")) if element else None


def _members(node: Node) -> list[Node]:
    """Gives the types of a type's fields, elements or variants."""
    if node.tag == Tag.ARRAY:
        return list(filter(None, [node.child(Operand.BASE)]))
    if node.tag not in (Tag.STRUCT, Tag.UNION, Tag.VARIANT_PART):
        return []
    parts = node.children(Operand.ELEMENTS)
    return list(filter(None, (part.child(Operand.BASE) if part.tag == Tag.MEMBER else part for part in parts)))


def _parts(node: Node) -> Iterator[Node]:
    yield node
    for member in _members(node):
        yield from _parts(member)


def _addresses(node: Node) -> list[Node]:
    return [part for part in _parts(node) if part.tag == Tag.POINTER]


def _can_store_address(node: Node) -> bool:
    """Tells whether a function may leave an address in what a parameter of this type points to."""
    targets = (address.child(Operand.BASE) for address in _addresses(node))
    return any(
        target is None
        or _addresses(target)
        or any(part.text(debug.NAME).startswith(("dyn ", "(dyn ", "()")) for part in _parts(target))
        for target in targets
    )


def _mark_argument(call: Value, borrow: _Borrow, is_given_back: bool) -> None:
    words = call.arguments[borrow.position :][: 1 + borrow.is_slice] + [constant(64, 1)] * (not borrow.is_slice)
    if len(words) == 2 and words[0].type.is_pointer and words[1].type.bits == 64:
        marked = _mark(Builder(call), words[0], words[1], borrow, is_given_back)
        call.set_operand(borrow.position, marked)
        if is_given_back:
            Builder(call.following).call_named(PREFIX + "slice_end", types.void(), [marked])


def _mark_result(call: Value, borrow: _Borrow) -> None:
    kind, users = call.type, call.users
    if kind.kind == TypeKind.STRUCT and kind.member(0).is_pointer and kind.member(1).bits == 64:
        builder = Builder(call.following)
        marked = builder.insert(
            call, _mark(builder, builder.extract(call, 0), builder.extract(call, 1), borrow, False), 0
        )
        for user in users:
            for index in [index for index, operand in enumerate(user.operands) if operand == call]:
                user.set_operand(index, marked)


def _mark(builder: Builder, address: Value, length: Value, borrow: _Borrow, is_given_back: bool) -> Value:
    has_cells = any(path_of(part).startswith("core::cell::UnsafeCell<") for part in _parts(borrow.element))
    flags = [constant(1, borrow.is_mutable or has_cells), constant(1, is_given_back)]
    operands = [address, length, constant(64, size_of(borrow.element)), *flags]
    marked = builder.call_named(PREFIX + "slice", types.pointer(), operands)
    marked.add_attribute("nonnull", index=0)
    return marked


def keep_only(module: Module, arrays: set[Value]) -> None:
    """Erases the marks that cannot be on a part of these arrays or of shared memory, once the kernel is inlined."""
    kernel = module.get(KERNEL)

    def may_matter(root: Value) -> bool:
        return root in arrays or memory.is_shared(root) or (not memory.is_traced(root) and root.op != Op.INTTOPTR)

    def idle() -> list[Value]:
        marks = intrinsics.calls(module, "slice")
        return [m for m in marks if m.function != kernel or not any(map(may_matter, memory.roots(m.arguments[0])))]

    while marks := idle():
        while marks:
            _erase(marks)
            marks = idle()
        inline.simplify(module)


def erase(module: Module) -> bool:
    """Erases all marks, and tells whether there were any."""
    marks, ends = (intrinsics.calls(module, name) for name in ("slice", "slice_end"))
    for end in ends:
        end.erase()
    _erase(marks)
    if marks or ends:
        inline.simplify(module)
    return bool(marks or ends)


def _erase(marks: list[Value]) -> None:
    for each in marks:
        for user in each.users:
            if intrinsics.name_of(user) == "slice_end":
                user.erase()
        each.erase(each.arguments[0])
