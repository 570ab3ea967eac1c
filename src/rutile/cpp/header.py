"""Writes the header: C's types, a checked launcher for each kernel, and the code itself."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from rutile.bundle.model import Bundle, Kernel
from rutile.bundle.signature import Layout, Parameter
from rutile.compiler.driver.request import RESULT
from rutile.cpp.syntax import Names, Unsupported, comment, hiding_macros, identifier
from rutile.cpp.tables import Image, Tables
from rutile.cpp.types import Types
from rutile.version import __version__

_PARTS = ("interface", "tables", "panics", "loading", "rules", "arguments", "offsets", "launching")
_MAX_RANK, _MAX_SLOTS = 8, 1024
"""The sizes of arrays in the `.h` files."""
_WORD_NAMES = {"slice": ("len",), "rows": ("len", "width"), "view": ("rows", "columns", "row_stride", "column_stride")}
_LAUNCHER = "RUTILE_CHECKED static inline rutile_status"


def is_header(data: bytes) -> bool:
    """Says whether a file is a header that some version of Rutile wrote."""
    return bool(re.match(rb"(\xef\xbb\xbf)?/\* Written by Rutile \d\S* from ", data))


class Header:
    """Gathers the declarations of one header. `text` joins them to the launcher's own code."""

    def __init__(self, name: str, bundle: Bundle) -> None:
        self._prefix = re.sub(r"^(?![A-Za-z])|^(?=rutile)", "kernels_", identifier(name))
        self._bundle, self._names = bundle, Names()
        self._names.add_like(f"{self._prefix}_load")
        self._types, self._tables = Types(self._prefix, self._names), Tables(self._prefix, list(bundle.constants))
        self._identity = f"RUTILE_IDENTITY_{self._prefix}"
        self._launchers: list[str] = []
        self._functions: list[str] = []
        self.left_out: dict[str, str] = {}
        """The reason for each kernel or constant that C cannot have."""

    def add_kernels(self, images_of: Callable[[Kernel], Sequence[Image]]) -> int:
        """Adds a launcher for each kernel and a setter for each constant, and counts the kernels that C can launch."""
        for kernel in self._bundle.kernels.values():
            try:
                self._launchers.append(self._launcher(kernel, images_of))
            except Unsupported as reason:
                self.left_out[kernel.name] = str(reason)
        count = len(self._launchers)
        if not count:
            return 0
        for number, (path, layout) in enumerate(self._bundle.constants.items()):
            try:
                self._launchers.append(self._setter(number, path.partition("::")[2], layout))
            except Unsupported as reason:
                self.left_out[path.partition("::")[2]] = str(reason)
        return count

    def add_function(self, function: Kernel) -> None:
        """Declares an exported device function, or raises `Unsupported`.

        It takes the words of each array one by one.
        """
        names, parameters = self._names.inner(), list(function.parameters)
        result = parameters.pop().layout if parameters and parameters[-1].name == RESULT else None
        if result and (result.kind == "array" or not result.size):
            raise Unsupported("C cannot return what it returns; give the result through a `&mut` parameter")
        if Names().add_like(function.symbol) != function.symbol:
            raise Unsupported("C does not allow its name")
        declared = []
        for parameter in parameters:
            if not parameter.size:
                continue
            declared.append(self._declare(parameter, name := names.add_like(parameter.name)))
            for word in _WORD_NAMES.get(parameter.kind, ()):
                declared.append(f"{'ptrdiff_t' if 'stride' in word else 'size_t'} {names.add_like(f'{name}_{word}')}")
        start = f'extern "C" __device__ {self._types.name(result) if result else "void"} {function.symbol}'
        self._functions.append(f"{comment(str(function.location))}\n{start}({', '.join(declared)});")

    def text(self) -> str:
        parts = [*self._types.definitions]
        parts += (comment(f"`{name}` is left out: {reason}.") for name, reason in self.left_out.items())
        if self._functions:
            parts += ["#ifdef __CUDACC__", *self._functions, "#endif"]
        if self._launchers:
            source = f"rutile_{self._prefix}_source"
            tables = self._tables.finish(source, self._identity)
            parts += [
                f"#define {self._identity} 0x{_digest(tables)}u",
                comment("Loads the kernels in the current context, or else in the primary one of the first GPU.")
                + f"\n{_LAUNCHER} {self._prefix}_load(rutile_module **module);",
                *self._launchers,
                tables,
                f"static inline rutile_status {self._prefix}_load(rutile_module **module) {{\n"
                f"    return rutile_load(&{source}, module);\n}}",
            ]
        common = "\n".join(Path(__file__).with_name(f"{part}.h").read_text("utf-8") for part in _PARTS)
        return "\n\n".join(
            [
                comment(f"Written by Rutile {__version__} from {self._bundle.source}. Build it again to change it."),
                "#pragma once",
                f"#ifndef RUTILE_COMMON\n#define RUTILE_COMMON 0x{_digest(common)}u",
                common.rstrip(),
                f"#elif RUTILE_COMMON != 0x{_digest(common)}u\n"
                '#error "the headers in one file must come from the same version of Rutile"\n#endif',
                *self._types.imports,
                hiding_macros(self._names.chosen, "\n\n".join(parts)),
            ]
        )

    def _declare(self, parameter: Parameter, name: str) -> str:
        """Spells a parameter in C."""
        try:
            if len(parameter.shape) > _MAX_RANK:
                raise Unsupported(f"it has more than {_MAX_RANK} axes")
            if parameter.kind == "value":
                return self._value(parameter.layout, name)
            element = (self._types.pointee if parameter.kind == "pointer" else self._types.name)(parameter.layout)
        except Unsupported as reason:
            raise Unsupported(f"in parameter `{parameter.name}`, {reason}") from None
        return f"{element} *{name}" if parameter.writes else f"const {element} *{name}"

    def _value(self, layout: Layout, name: str) -> str:
        declaration = f"{self._types.name(layout)} {name}"
        return f"const {declaration}" if layout.kind == "array" else declaration

    def _launcher(self, kernel: Kernel, images_of: Callable[[Kernel], Sequence[Image]]) -> str:
        """Writes the C function that checks a kernel's arguments and launches it."""
        if site := next((site for site in kernel.sites if site.kind != "panic"), None):
            raise Unsupported(f"it prints at {site.location}, which needs Rust's formatting on the host")
        if len(kernel.slots()) >= _MAX_SLOTS:
            raise Unsupported(f"it has {_MAX_SLOTS} parameters or more")
        names = self._names.inner({"module", "launch", "call"})
        own = [(n, p, names.add_like(p.name)) for n, p in enumerate(kernel.parameters) if p.size]
        declared, steps = ["const rutile_module *module", "rutile_launch launch"], []
        for number, parameter, name in own:
            if parameter.access == "offsets":
                declared.append(f"const rutile_offsets *{name}")
                steps.append(f"rutile_put_offsets(&call, {number}, {name})")
                continue
            declared.append(self._declare(parameter, name) if parameter.access != "count" else f"uint32_t *{name}")
            if parameter.access == "count":
                steps.append(f"rutile_put_slice(&call, {number}, {name}, 1)")
                continue
            if parameter.kind in ("value", "pointer"):
                is_address = parameter.kind == "value" and parameter.layout.kind == "array"
                address = name if is_address else f"&{name}"
                steps.append(f"rutile_put_value(&call, {number}, {address})")
                continue
            how, kind, word = (
                ("slice", "size_t", "len") if parameter.kind == "slice" else ("layout", "rutile_layout", "layout")
            )
            declared.append(f"{kind} {(extra := names.add_like(f'{name}_{word}'))}")
            steps.append(f"rutile_put_{how}(&call, {number}, {name}, {extra})")
        start = f"rutile_begin(&call, module, {self._identity}, {self._tables.add(kernel, images_of(kernel))}, launch)"
        lines = [
            comment(*_description(kernel)),
            f"{_LAUNCHER} {self._names.add_like(f'{self._prefix}_{kernel.name}')}(",
            "    " + ",\n    ".join(declared) + ") {",
            "    rutile_call call;",
            "    if (" + " &&\n        ".join([start, *steps]) + ")",
            "        rutile_finish(&call);",
            "    return call.status;",
        ]
        return "\n".join([*lines, "}"])

    def _setter(self, number: int, path: str, layout: Layout) -> str:
        """Writes the C function that sets a constant."""
        value, name = self._value(layout, "value"), self._names.add_like(f"{self._prefix}_set_{path}")
        address = "value" if layout.kind == "array" else "&value"
        return (
            f"{comment(f'Sets the constant `{path}` for later launches. It waits for earlier ones.')}\n"
            f"{_LAUNCHER} {name}(rutile_module *module, {value}) {{\n"
            f"    return rutile_set(module, {self._identity}, {number}, {address}, {layout.size});\n}}"
        )


def _description(kernel: Kernel) -> Iterator[str]:
    """Yields the lines of the comment above a kernel's launcher."""
    rules = kernel.launch
    yield f"{kernel.name}({', '.join(map(': '.join, kernel.spellings().items()))}) at {kernel.location}"
    yield from (f"A null `{p.name}` is `None`, whatever its layout." for p in kernel.parameters if p.optional)
    if rules.why_not_inferred:
        yield f"Its shape must be given, because {rules.why_not_inferred}."
    if rules.block:
        yield f"Its block is {tuple(rules.block)}."
    if rules.shared_bytes:
        yield f"It declares {rules.shared_bytes} bytes of dynamic shared memory."
    yield from (f"It {condition.message}." for condition in rules.conditions)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
