"""C's counterparts of the types that kernels take."""

from __future__ import annotations

from collections.abc import Iterator

from rutile.bundle.rules import Condition, Expression
from rutile.bundle.signature import Layout, align_up
from rutile.cpp.syntax import Names, Unsupported, comment, identifier

_SCALARS = {
    **{f"i{bits}": f"int{bits}_t" for bits in (8, 16, 32, 64)},
    **{f"u{bits}": f"uint{bits}_t" for bits in (8, 16, 32, 64)},
    "i128": "rutile_int",
    "u128": "rutile_uint",
    "isize": "ptrdiff_t",
    "usize": "size_t",
    "char": "uint32_t",
    "f32": "float",
    "f64": "double",
    "tf32": "float",
    "bool": "bool",
    "ptr": "rutile_address",
    **dict.fromkeys(("f8e4m3fn", "f8e5m2", "f8e5m3fnu", "f8e8m0fnu", "f4e2m1fn", "f4e2m1fnx2", "i4"), "uint8_t"),
}
_HALVES = {"f16": ("cuda_fp16.h", "__half"), "bf16": ("cuda_bf16.h", "__nv_bfloat16")}
_HALF = """#ifndef RUTILE_HAS_{0}
#define RUTILE_HAS_{0}
#ifdef __cplusplus
#include <{1}>
typedef {2} rutile_{0};
#else
typedef struct {{ uint16_t bits; }} rutile_{0};
#endif
#endif"""


class Types:
    """Names each type, and gathers the definitions that those names need."""

    def __init__(self, prefix: str, names: Names) -> None:
        self._prefix, self._names = prefix, names
        self._known: dict[Layout, str] = {}
        self.imports: list[str] = []
        """The definitions that include other headers."""
        self.definitions: list[str] = []

    def name(self, layout: Layout) -> str:
        """Returns a type's name in C, and defines it if it is new."""
        if layout.scalar in _SCALARS:
            return _SCALARS[layout.scalar]
        if layout not in self._known:
            self._known[layout] = self._define(layout)
        return self._known[layout]

    def pointee(self, layout: Layout) -> str:
        """Names what a raw pointer points to.

        A type that C lacks becomes `void`, since the pointer's author vouches for it.
        """
        try:
            return self.name(layout)
        except Unsupported:
            return "void"

    def _define(self, layout: Layout) -> str:
        if layout.scalar in _HALVES:
            self.imports.append(_HALF.format(layout.scalar, *_HALVES[layout.scalar]))
            return f"rutile_{layout.scalar}"
        if not layout.size:
            raise Unsupported(f"`{layout.name}` has no size, which C does not allow")
        if any(variant.fields for variant in layout.variants):
            raise Unsupported(f"`{layout.name}` is an enum with data, which C lacks; use a struct with a tag")
        if layout.kind == "array":
            start, end = self.name(layout.fields[0].layout), f"[{layout.count}]"
        else:
            start, end = self.name(layout.fields[0].layout) if layout.kind == "enum" else self._members(layout), ""
        name = self._names.add_like(f"{self._prefix}_{identifier(layout.name)}")
        lines = [comment(layout.name), f"typedef {start} {name}{end};"]
        lines += (
            f"#define {self._names.add_macro_like(f'{name}_{v.name}')} (({name}){v.tag}u)" for v in layout.variants
        )
        self.definitions.append("\n".join(lines))
        return name

    def _members(self, layout: Layout) -> str:
        """Writes the body of a struct or a union.

        Its fields are in the order of memory, which Rust is free to choose.
        """
        fields = sorted((f for f in layout.fields if f.layout.size), key=lambda f: f.offset)
        names, end = self._names.inner(), 0
        attribute = f"__attribute__((aligned({layout.align}))) " if _is_overaligned(layout) else ""
        lines = [f"{layout.kind} {attribute}{{"]
        for field in fields:
            natural = align_up(end, field.layout.align) if layout.kind == "struct" else 0
            if field.offset != natural or field.layout.align > layout.align:
                raise Unsupported(
                    f"`{layout.name}` is packed or padded in a way of its own; give it `#[repr(C)]` alone"
                )
            end = field.offset + field.layout.size
            lines.append(f"    {self.name(field.layout)} {names.add_like(field.name)};")
        if align_up(max(field.offset + field.layout.size for field in fields), layout.align) != layout.size:
            raise Unsupported(f"`{layout.name}` has padding at its end that C would not add")
        return "\n".join([*lines, "}"])


def _is_overaligned(layout: Layout) -> bool:
    return layout.align > max(field.layout.align for field in layout.fields if field.layout.size)


def validity(name: str, layout: Layout, offset: int) -> Iterator[Condition]:
    """Yields the conditions under which an argument is a valid value of its Rust type.

    C's integers can hold bits that are no value of an enum, a `char` or a `NonZero`.
    """
    bits: Expression = ["read", offset, layout.size]
    test: Expression = 0
    if layout.kind == "enum" and layout.size:
        for variant in layout.variants:
            test = ["|", test, ["==", bits, variant.tag]]
    elif layout.scalar == "char":
        test = ["&", ["<", bits, 0x110000], ["!=", [">>", bits, 11], 0xD800 >> 11]]
    elif layout.nonzero:
        test = ["!=", bits, 0]
    elif layout.kind == "array":
        element = layout.fields[0].layout
        if element.size:
            for index in range(layout.count):
                yield from validity(name, element, offset + index * element.size)
    elif layout.kind == "struct":
        for field in layout.fields:
            yield from validity(name, field.layout, offset + field.offset)
    if test:
        yield Condition(test, f"needs a valid `{layout.name}` in parameter `{name}`")
