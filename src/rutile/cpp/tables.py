"""Writes a bundle's manifest and code as C tables.

Each row follows the fields of its struct in `tables.h`, in order.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rutile.bundle import variants
from rutile.bundle.messages import Piece, Site, scalar_bytes
from rutile.bundle.model import Code, Kernel
from rutile.bundle.rules import Condition, Expression
from rutile.bundle.signature import Parameter
from rutile.bundle.targets import Variant
from rutile.cpp import types
from rutile.cpp.syntax import Literal, Unsupported, literal, string

_INFIX = ("&", "|", "^", "<", "<=", "==", "!=")
_FUNCTIONS = {
    "+": "add",
    "-": "subtract",
    "*": "multiply",
    "/": "divide",
    "%": "remainder",
    "<<": "left",
    ">>": "right",
}
_LETTERS = {"f16": "h", "bf16": "b", "bool": "B", "ptr": "u"}
_RADIXES = {"LowerHex": 16, "UpperHex": 16, "Pointer": 16, "Octal": 8, "Binary": 2}
_LINE_BYTES = 100


class Image(NamedTuple):
    """One kernel's code for one GPU and variant."""

    arch: int
    variant: Variant
    code: Code
    ptx: bytes
    cubin: bytes | None
    """A cubin takes the place of the PTX."""


class Tables:
    def __init__(self, prefix: str, constants: Sequence[str]) -> None:
        self._prefix, self._constants = prefix, constants
        self._statics: dict[str, int] = {}
        self._numbers = itertools.count()
        self._kernels: list[Literal] = []
        self._lines: list[str] = []

    def add(self, kernel: Kernel, images: Sequence[Image]) -> int:
        """Adds a kernel's row and all that it points to, and returns the kernel's number."""
        rules, inference, start = kernel.launch, kernel.launch.inference, len(self._lines)
        valid = [c for p in kernel.parameters if p.kind == "value" for c in types.validity(p.name, p.layout, p.offset)]
        if_inferred = [*valid] if rules.tiled else []
        if inference:
            if_inferred += inference.conditions
        assumed = variants.assumptions(kernel.parameters, "aligned") if rules.tiled else {}
        try:
            row: Literal = [
                *map(string, (kernel.name, kernel.symbol, rules.why_not_inferred)),
                *(rules.tiled, rules.flat, rules.cooperative),
                *(rules.block or (), rules.cluster or (1, 1, 1), rules.max_threads, rules.shared_bytes),
                rules.own_shared_bytes,
                *(next(iter(kernel.limit_slots()), -1), kernel.descriptor_slot(), self._list(kernel.slots())),
                self._extents(inference.extents) if inference and inference.extents else None,
                self._test(if_inferred),
                *(self._test([*valid, *rules.conditions]), self._test(rules.warnings)),
                *(len(kernel.parameters), len(images)),
                self._array("rutile_parameter", (_parameter(p, p.name in assumed) for p in kernel.parameters)),
                self._array("rutile_image", map(self._image, images)),
                self._array("rutile_site", map(self._site, kernel.sites)),
            ]
        except Unsupported:
            del self._lines[start:]
            raise
        self._kernels.append(row)
        return len(self._kernels) - 1

    def finish(self, name: str, identity: str) -> str:
        """Returns all the definitions, ending with a `rutile_source` of the given name."""
        kernels = self._array("rutile_kernel", self._kernels)
        source = literal([identity, len(self._kernels), len(self._statics), kernels])
        return "\n".join([*self._lines, f"static const rutile_source {name} = {source};"])

    def _image(self, image: Image) -> Literal:
        code, groups = image.code, image.code.groups
        descriptors = ([d.parameter, len(d.axes), d.swizzle, d.axes, d.box] for d in code.descriptors)
        return [
            *(self._code(image), image.arch, bool(image.cubin), code.is_specific, image.variant != "general"),
            *(b"rutile_link" in image.ptx, code.persistent, code.threads, code.dynamic_shared_bytes, code.split),
            code.needed_shared_bytes,
            -1 if code.paired_axis is None else code.paired_axis,
            groups.width if groups else 0,
            code.stack_bytes if code.recursive else -1,
            self._list(itertools.chain(*groups.bounds) if groups else ()),
            self._list(self._statics.setdefault(name, len(self._statics)) for name in code.statics),
            self._list([*self._constants, name].index(name) for name in code.constants),
            self._test([Condition(test, "") for test in code.conditions]),
            len(code.descriptors),
            self._array("rutile_descriptor", descriptors),  # type: ignore[arg-type]
        ]

    def _code(self, image: Image) -> str:
        cubin = image.cubin or b""
        parts = [cubin[at : at + _LINE_BYTES] for at in range(0, len(cubin), _LINE_BYTES)] or image.ptx.splitlines(True)
        return self._define("static const char {}[] __attribute__((aligned(16))) =", *map(string, parts), ";")

    def _site(self, site: Site) -> Literal:
        return [string(str(site.location)), len(site.pieces), self._array("rutile_piece", map(_piece, site.pieces))]

    def _extents(self, extents: Sequence[Expression]) -> str:
        """Defines the C function that computes the extents of an inferred launch."""
        lines = [f"call->extents[{axis}] = {_expression(extent)};" for axis, extent in enumerate(extents)]
        return self._define("static inline void {}(rutile_call *call) {{", *lines, "}")

    def _test(self, conditions: Sequence[Condition]) -> str | None:
        """Defines a C function that returns the message of the first condition that fails."""
        lines = [f"if (!rutile_holds(call, {_expression(c.test)})) return {string(c.message)};" for c in conditions]
        start = "static inline const char *{}(rutile_call *call) {{"
        return self._define(start, *lines, "return NULL;", "}") if lines else None

    def _list(self, numbers: Iterable[int]) -> str | None:
        """Defines an array of numbers that ends with -1."""
        return self._array("int", [", ".join(map(str, [*numbers, -1]))])

    def _array(self, kind: str, items: Iterable[Literal]) -> str | None:
        rows = [f"{literal(item)}," for item in items]
        return self._define(f"static const {kind} {{}}[] = {{{{", *rows, "};") if rows else None

    def _define(self, start: str, *rest: str) -> str:
        """Adds a definition under a new name, which replaces the `{}` in `start`, and returns that name."""
        name = f"rutile_{self._prefix}_{next(self._numbers)}"
        self._lines += [start.format(name), *(f"    {line}" for line in rest[:-1]), rest[-1]]
        return name


def _parameter(parameter: Parameter, is_assumed: bool) -> Literal:
    rank = 2 if parameter.kind in ("rows", "view") else len(parameter.shape)
    return [
        *(string(parameter.name), f"RUTILE_{parameter.kind.upper()}", parameter.offset),
        *(parameter.layout.size, parameter.layout.align, parameter.writes, parameter.role != "input"),
        *(parameter.optional, is_assumed, rank, parameter.shape),
    ]


def _piece(piece: Piece) -> Literal:
    if piece.shape == "constant" or not piece.scalar:
        return ["RUTILE_TEXT", string(piece.text), 0, 0, 0, 0, 0, 0, False]
    return [
        *(f"RUTILE_{piece.shape.upper()}", None, f"'{_LETTERS.get(piece.scalar, piece.scalar[0])}'"),
        *(scalar_bytes(piece.scalar), piece.count, piece.word, _RADIXES.get(piece.trait, 10)),
        *(-1 if piece.precision is None else piece.precision, piece.trait == "Debug"),
    ]


def _expression(expression: Expression) -> str:
    """Translates an expression of the launch rules to C, with the checked operators of `rules.h`."""
    match expression:
        case int() if abs(expression) < 1 << 63:
            return str(int(expression))
        case int() if abs(expression) < 1 << 127:
            return "rutile_wide({:#x}u, {:#x}u)".format(*divmod(expression % (1 << 128), 1 << 64))
        case int():
            raise Unsupported("its launch rules have numbers of more than 127 bits")
        case ["read", offset, size]:
            read = f"rutile_read(call, {offset}, {size})"
            return read if size < 16 else f"rutile_wrap(call, 128, {read})"
        case ["threads", axis]:
            return f"((rutile_int)call->launch.grid[{axis}] * call->launch.block[{axis}])"
        case ["grid" | "block" as what, axis]:  # After a mere cast, GCC would warn that `0 <= size` is always true.
            return f"rutile_max(call, call->launch.{what}[{axis}], 0)"
        case ["shared"]:
            return "(rutile_int)call->launch.shared_bytes"
    operator, operands = expression[0], list(map(_expression, expression[1:]))
    if operator in _INFIX:
        return f"(rutile_int)((rutile_int){operands[0]} {operator} {operands[1]})"
    if operator == "if":
        return "({} != 0 ? (rutile_int){} : {})".format(*operands)
    while len(operands) > 2:
        operands[:2] = [f"rutile_{_FUNCTIONS.get(operator, operator)}(call, {operands[0]}, {operands[1]})"]
    return f"rutile_{_FUNCTIONS.get(operator, operator)}(call, {', '.join(operands)})"
