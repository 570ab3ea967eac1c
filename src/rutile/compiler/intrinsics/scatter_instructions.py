"""The stores and sums with which any block may write any element. `crates/routines/src/scatters.rs` has the models.

Each takes an address, a predicate, and its elements packed into 32-bit words. See the PTX manual's "st" and "red".
"""

from __future__ import annotations

from rutile.compiler.intrinsics.lowerings import Effect, Families, Intrinsic, Model, Ptx, Special, registers

FAMILIES = Families()
_STORE_TYPES = {1: "u8", 2: "u16", 4: "b32", 8: "v2.b32", 16: "v4.b32"}
_VECTOR_PTX_VERSION = 81


@FAMILIES.add(r"scatter_(\d)_x(\d+)")
def _scatter(element_bytes: str, count: str) -> Intrinsic:
    """Stores some elements of a size. It is relaxed, so that of two stores to an element one is kept whole."""
    size = int(element_bytes) * int(count)
    words = max(size // 4, 1)
    kind, operand = _STORE_TYPES[size], registers(2, words)
    if element_bytes == "8":
        halves = [f"mov.b64 d{n}, {registers(2 + 2 * n, 2)};" for n in range(int(count))]
        kind, operand = ("b64", "d0") if count == "1" else ("v2.b64", "{d0, d1}")
        text = f"{{ .reg .b64 d<2>; {' '.join(halves)} @$1 st.relaxed.gpu.global.{kind} [$0], {operand}; }}"
    else:
        text = f"@$1 st.relaxed.gpu.global.{kind} [$0], {operand};"
    model = Model("scatter", (int(element_bytes), int(count)))
    return Intrinsic(Effect.MEMORY, Ptx(text, "l,b" + ",r" * words, True), model, vulkan=Special())


@FAMILIES.add(r"sum_(f32|f16|bf16)_x(\d)")
def _sum(element: str, count: str) -> Intrinsic:
    """Adds some elements atomically, each on its own."""
    element_bytes = 4 if element == "f32" else 2
    words = element_bytes * int(count) // 4
    opcode = "@$1 red.relaxed.gpu.global.add" + ("" if element == "f32" else ".noftz")
    kind = element if element == "f32" else f"{element}x2"
    if words == 0:
        text = f"{{ .reg .b16 h; cvt.u16.u32 h, $2; {opcode}.{element} [$0], h; }}"
    elif words == 1:
        text = f"{opcode}.{kind} [$0], $2;"
    else:
        text = f"{opcode}.v{words}.{kind} [$0], {registers(2, words)};"
    ptx = Ptx(text, "l,b" + ",r" * max(words, 1), True, _VECTOR_PTX_VERSION if words > 1 else 0)
    model = Model("sum", (element_bytes, int(count), int(element == "bf16")))
    return Intrinsic(Effect.MEMORY, ptx, model, 90 if words > 1 or element == "bf16" else 75, vulkan=Special())
