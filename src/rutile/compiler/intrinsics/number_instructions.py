"""The families of intrinsics that compute on numbers. `crates/routines/src/{packed,floats}.rs` have the models."""

from __future__ import annotations

from dataclasses import replace

from rutile.compiler.intrinsics.lowerings import Effect, Families, Intrinsic, Model, Ptx, Routine, Spirv, qualifier

FAMILIES = Families()

# In the orders that the models number them.
_FORMATS = ("f16", "bf16", "tf32", "e4m3", "e5m2")
_OPERATIONS = ("add", "sub", "mul", "fma", "min", "max", "neg", "abs")
_MODIFIERS = ("ftz", "sat", "relu", "nan", "xorsign_abs", "rz", "rna", "satfinite")
_PERMUTATIONS = ("", "f4e", "b4e", "rc8", "ecl", "ecr", "rc16")
_ROUNDED = ("add", "mul", "div", "fma", "rcp", "sqrt")
_ROUNDINGS = ("rn", "rz", "rm", "rp")
_APPROXIMATE: dict[str, Spirv | Routine] = {
    "sin": Spirv("glsl.Sin"),
    "cos": Spirv("glsl.Cos"),
    "lg2": Spirv("glsl.Log2"),
    "ex2": Spirv("glsl.Exp2"),
    "tanh": Routine("vulkan_tanh_f32"),
    "rcp": Routine("vulkan_rough_reciprocal"),
    "rsqrt": Spirv("glsl.InverseSqrt"),
    "sqrt": Spirv("glsl.Sqrt"),
}
"""The approximate functions, each with its form for `f32` on Vulkan."""


def _pure(
    opcode: str, constraints: str, model: Model, min_arch: int = 75, order: str = "", version: int = 0
) -> Intrinsic:
    operands = ", ".join(f"${n}" for n in order or range(constraints.count(",") + 1))
    ptx = Ptx(f"{opcode} {operands};", constraints, version=version)
    return Intrinsic(Effect.PURE, ptx, model, min_arch, vulkan=model)


def _modifiers(text: str) -> int:
    """Gives the modifiers in a name as the bits that the models take."""
    return sum(1 << bit for bit, name in enumerate(_MODIFIERS) if f"_{name}_" in f"_{text}_")


@FAMILIES.add(r"(add|sub|mul|fma|min|max|neg|abs)((?:_ftz|_sat|_relu|_nan|_xorsign_abs)*)_(b?f16)(x2)?")
def _arithmetic(operation: str, modifiers: str, kind: str, pair: str) -> Intrinsic:
    rounds = operation in ("add", "sub", "mul", "fma")  # Naming the rounding keeps ptxas from fusing.
    opcode = f"{operation}{qualifier('rn', rounds)}{modifiers.replace('_', '.').replace('nan', 'NaN')}.{kind}{pair}"
    letter, inputs = "r" if pair else "h", {"fma": 3, "neg": 1, "abs": 1}.get(operation, 2)
    if "xorsign" in modifiers:
        min_arch = 86
    elif kind == "bf16" and operation in ("add", "sub", "mul"):
        min_arch = 90
    elif kind == "bf16" or operation in ("min", "max") or "relu" in modifiers:
        min_arch = 80
    else:
        min_arch = 75
    model = Model("packed", (_OPERATIONS.index(operation), _FORMATS.index(kind), _modifiers(modifiers), inputs))
    return _pure(opcode, f"={letter}" + f",{letter}" * inputs, model, min_arch)


def _on_floats(name: str, inputs: int, model: Model, min_arch: int = 75) -> Intrinsic:
    opcode = name.replace("_", ".").replace("nan", "NaN")
    return _pure(opcode, "=" + ",".join(("f" if name.endswith("f32") else "d") * (1 + inputs)), model, min_arch)


@FAMILIES.add(rf"(({'|'.join(_ROUNDED)})_(r[nzmp])((?:_ftz|_sat)*)_(f32|f64))")
def _rounded(name: str, operation: str, rounding: str, modifiers: str, kind: str) -> Intrinsic:
    inputs = {"fma": 3, "rcp": 1, "sqrt": 1}.get(operation, 2)
    constants = _ROUNDED.index(operation), _ROUNDINGS.index(rounding), _modifiers(modifiers), inputs
    entry = _on_floats(name, inputs, Model(f"rounded_{kind}", constants))
    return replace(entry, vulkan=Routine(f"vulkan_directed_{inputs}_{kind}", constants[:3]))


@FAMILIES.add(rf"(({'|'.join(_APPROXIMATE)})_approx(_ftz)?_(f32|f64))")
def _approximation(name: str, function: str, modifiers: str, kind: str) -> Intrinsic:
    entry = _on_floats(
        name, 1, Model(f"approximate_{kind}", (list(_APPROXIMATE).index(function), _modifiers(modifiers)))
    )
    return replace(entry, vulkan=_APPROXIMATE[function]) if kind == "f32" else entry


@FAMILIES.add(r"((min|max)((?:_ftz|_nan|_xorsign_abs)*)_f32)")
def _extreme(name: str, operation: str, modifiers: str) -> Intrinsic:
    min_arch = 86 if "xorsign" in modifiers else 80 if "nan" in modifiers else 75
    return _on_floats(name, 2, Model("extreme_f32", (operation == "max", _modifiers(modifiers))), min_arch)


@FAMILIES.add(r"cvt((?:_rna|_rn|_rz|_satfinite|_relu)+)_(b?f16|tf32|e4m3|e5m2)(x2)?_f32")
def _narrowing(modifiers: str, kind: str, pair: str) -> Intrinsic:
    """Makes a conversion from `f32`. A pair takes its low half first, where PTX takes it last."""
    opcode = f"cvt{modifiers.replace('_', '.')}.{kind}{pair}.f32"
    model = Model("narrow", (_FORMATS.index(kind), _modifiers(modifiers), 2 if pair else 1))
    if not pair and "satfinite" in modifiers:
        min_arch, version = (80, 81) if "rna" in modifiers else (100, 86)
        return _pure(opcode, "=r,f", model, min_arch, version=version)
    if not pair:
        return _pure(opcode, "=r,f", model, 80 if modifiers == "_rna" else 90)
    if kind.endswith("f16"):
        return _pure(opcode, "=r,f,f", model, 80, "021")
    return _pure(opcode, "=h,f,f", model, 89, "021", 81)


@FAMILIES.add(r"cvt_rn_satfinite_(e4m3|e5m2)x2_f16x2")
def _narrowing_halves(kind: str) -> Intrinsic:
    model = Model("narrow_halves", (_FORMATS.index(kind),))
    return _pure(f"cvt.rn.satfinite.{kind}x2.f16x2", "=h,r", model, 89, version=81)


@FAMILIES.add(r"cvt_rn(_relu)?_f16x2_(e4m3|e5m2)x2")
def _widening(relu: str, kind: str) -> Intrinsic:
    model = Model("widen", (_FORMATS.index(kind), _modifiers(relu)))
    return _pure(f"cvt.rn{qualifier('relu', relu)}.f16x2.{kind}x2", "=r,h", model, 89, version=81)


@FAMILIES.add(r"dp([24])a_([su]32)")
def _dot_product(count: str, kind: str) -> Intrinsic:
    opcode = f"dp{count}a{qualifier('lo', count == '2')}.{kind}.{kind}"
    return _pure(opcode, "=r,r,r,r", Model("dot_product", (int(count), kind == "s32")))


@FAMILIES.add(r"lop3_(\d+)")
def _logic(table: str) -> Intrinsic:
    """Makes a function of three words, bit by bit, from its truth table."""
    model = Model("logic", (int(table),))
    return Intrinsic(Effect.PURE, Ptx(f"lop3.b32 $0, $1, $2, $3, {table};", "=r,r,r,r"), model, vulkan=model)


@FAMILIES.add(r"prmt(?:_(f4e|b4e|rc8|ecl|ecr|rc16))?")
def _permutation(mode: str) -> Intrinsic:
    return _pure(f"prmt.b32{qualifier(mode, mode)}", "=r,r,r,r", Model("permute", (_PERMUTATIONS.index(mode),)))
