"""Converts between the layouts of Rust types and NumPy's dtypes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from rutile.bundle.signature import Field, Layout
from rutile.runtime.device.bound import DType

NAMES = {
    **{
        f"{letter}{bits}": f"{word}{bits}" for letter, word in (("i", "int"), ("u", "uint")) for bits in (8, 16, 32, 64)
    },
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "bf16": "bfloat16",
    "bool": "bool",
    **{f"f8{form}": f"float8_{form}" for form in ("e4m3fn", "e5m2", "e5m3fnu", "e8m0fnu")},
    "f4e2m1fn": "float4_e2m1fn",
    "i4": "int4",
}
"""The NumPy name of each Rust primitive that has one of its own."""

_FP4_PAIRS = "float4_e2m1fn_x2"
"""PyTorch's name for two FP4 numbers in one byte. NumPy has none, and holds them as `uint8`."""

RUST_NAMES = {numpy: rust for rust, numpy in NAMES.items()} | {_FP4_PAIRS: "f4e2m1fnx2"}
_STORED_AS = {**NAMES, "usize": "uint64", "isize": "int64", "char": "uint32", "ptr": "uint64", "tf32": "float32"}
_STORED_AS["f4e2m1fnx2"] = "uint8"


def describe(dtype: np.dtype[Any]) -> DType:
    """Gives the `DType` of a NumPy dtype."""
    if dtype.names is not None:
        return dtype
    return dtype.name if dtype.isnative else dtype.str


def as_numpy(dtype: Any) -> np.dtype[Any]:
    """Makes a NumPy dtype from anything that NumPy takes for one, from `"bfloat16"`, or from a PyTorch dtype."""
    if type(dtype).__module__ == "torch":
        dtype = str(dtype).removeprefix("torch.")
    if isinstance(dtype, str) and dtype == _FP4_PAIRS:
        return np.dtype("uint8")
    if isinstance(dtype, str) and dtype.startswith(("bfloat16", "float8_", "float4_", "int4")):
        import ml_dtypes

        dtype = getattr(ml_dtypes, dtype, dtype)
    return np.dtype(dtype)  # type: ignore[no-any-return]


def dtype_of(layout: Layout) -> np.dtype[Any]:
    """Makes the NumPy dtype of a Rust type.

    An enum with data has a `tag`, and overlapping fields named after its variants.
    """
    if name := plain_name(layout):
        return as_numpy(name)
    if layout.kind == "scalar":
        return np.dtype([("low", "u8"), ("high", f"{layout.scalar[0]}8")])
    if layout.kind == "array":
        return np.dtype((dtype_of(layout.fields[0].layout), (layout.count,))) if layout.size else np.dtype([])
    variants = [
        (variant.name, _structure(variant.fields, layout.size)) for variant in layout.variants if variant.fields
    ]
    return _structure(layout.fields, layout.size, variants)


def _structure(fields: Sequence[Field], size: int, overlays: Sequence[tuple[str, np.dtype[Any]]] = ()) -> np.dtype[Any]:
    """Makes a structured dtype. The `overlays` are further members, which all start at offset 0."""
    members = [(field.name, dtype_of(field.layout), field.offset) for field in fields if field.layout.size]
    members += [(name, dtype, 0) for name, dtype in overlays]
    names = [name for name, _, _ in members]
    formats = [dtype for _, dtype, _ in members]
    offsets = [offset for _, _, offset in members]
    return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": size})


def plain_name(layout: Layout) -> str | None:
    """Names the dtype of a primitive, or of an enum that is nothing but a number, such as `Option<NonZeroU32>`."""
    if layout.kind == "enum" and layout.fields and layout.fields[0].layout.size == layout.size:
        return plain_name(layout.fields[0].layout)
    return _STORED_AS.get(layout.scalar)


def element_forms(layout: Layout) -> list[tuple[DType, tuple[int, ...]]]:
    """Lists the dtypes that an array of this element may have, each with the trailing axes of one element.

    PyTorch has no structured dtypes. So a struct of like fields can also be an axis, and any struct a row of bytes.
    """
    if name := plain_name(layout):
        return [(name, ()), (_FP4_PAIRS, ())] if layout.scalar == "f4e2m1fnx2" else [(name, ())]
    if layout.kind == "array":
        return [(dtype, (layout.count, *axes)) for dtype, axes in element_forms(layout.fields[0].layout)]
    forms: list[tuple[DType, tuple[int, ...]]] = [(dtype_of(layout), ())]
    fields = [field for field in layout.fields if field.layout.size]
    if layout.kind == "struct" and fields and all(f.layout == fields[0].layout for f in fields):
        step = fields[0].layout.size
        if [f.offset for f in fields] == list(range(0, layout.size, step)):
            own = (len(fields),) if len(fields) > 1 else ()
            forms += [(dtype, (*own, *axes)) for dtype, axes in element_forms(fields[0].layout)]
            if len(fields) == 2 and fields[0].layout.scalar in ("f32", "f64"):
                forms.append((f"complex{16 * step}", ()))
    return [*forms, ("uint8", (layout.size,))]


def same(a: DType, b: DType) -> bool:
    """Tells whether two dtypes are equal, without NumPy trying to parse a name."""
    return isinstance(a, str) == isinstance(b, str) and a == b
