"""Blackwell's part of the table of intrinsics. None has a model, since the CPU device stands for a Hopper.

The PTX manual has them under "TensorCore 5th Generation Family Instructions", "clusterlaunchcontrol", "mma" and
"ldmatrix". Those of `tcgen05` end in the number of blocks that run them together.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from rutile.compiler.diagnostics import Diagnostic
from rutile.compiler.intrinsics.lowerings import Effect, Families, Intrinsic, NoModel, Ptx, qualifier, registers

FAMILIES = Families()

TENSOR_MEMORY, NARROW_MMA = (100, 103, 110), (120, 121)
"""The architectures that have `tcgen05`, and those whose `mma.sync` takes floats of 4 and 6 bits."""
_VERSION = 86
_NARROW = "(e4m3|e5m2|e3m2|e2m3|e2m1)"
_KINDS = ("f16", "tf32", "f8f6f4", "i8")
_SCALED_KINDS = (("mxf8f6f4", 32), ("mxf4", 32), ("mxf4nvf4", 32), ("mxf4nvf4", 16))
"""Each with the elements that share a scale."""
_USAGES = ("discard", "lastuse", "fill", "use")
_WORDS_FOR_EACH = {"16x64b": 1, "16x128b": 2, "16x256b": 4, "32x32b": 1, "16x32bx2": 1}


def _entry(
    text: str, constraints: str = "", on: Sequence[int] = TENSOR_MEMORY, version: int = _VERSION, is_warp: bool = False
) -> Intrinsic:
    """Makes an instruction that the architectures `on` have, or all from sm_100 on if there are none."""
    return Intrinsic(
        Effect.COLLECTIVE,
        Ptx(text, constraints, True, version),
        NoModel(),
        min(on, default=100),
        is_specific=bool(on),
        only_on=tuple(on),
        meeting="warp" if is_warp else "none",
    )


def _choice(parameter: str, number: str, choices: Sequence[object], first: int = 0) -> int:
    """Checks a const parameter that picks one of some choices, which are numbered from `first`."""
    if not 0 <= int(number) - first < len(choices):
        raise Diagnostic(f"`{parameter}` is from {first} to {first + len(choices) - 1}, not {number}")
    return int(number) - first


@FAMILIES.add(r"tcgen05_(alloc|dealloc|relinquish_alloc_permit)_([12])")
def _allocation(operation: str, group: str) -> Intrinsic:
    operands, constraints = {"alloc": (".shared::cta.b32 [$0], $1", "s,r"), "dealloc": (".b32 $0, $1", "r,r")}.get(
        operation, ("", "")
    )
    return _entry(f"tcgen05.{operation}.cta_group::{group}.sync.aligned{operands};", constraints, is_warp=True)


@FAMILIES.add(r"tcgen05_commit(_multicast)?_([12])")
def _commit(multicast: str, group: str) -> Intrinsic:
    opcode = f"tcgen05.commit.cta_group::{group}.mbarrier::arrive::one.shared::cluster"
    if multicast:
        return _entry(f"{opcode}.multicast::cluster.b64 [$0], $1;", "s,h")
    return _entry(f"{opcode}.b64 [$0];", "s")


@FAMILIES.add(r"tcgen05_fence_(before|after)_thread_sync")
def _fence(side: str) -> Intrinsic:
    return _entry(f"tcgen05.fence::{side}_thread_sync;")


@FAMILIES.add(r"tcgen05_wait_(ld|st)")
def _wait(access: str) -> Intrinsic:
    return _entry(f"tcgen05.wait::{access}.sync.aligned;", is_warp=True)


@FAMILIES.add(r"tcgen05_shift_([12])")
def _shift(group: str) -> Intrinsic:
    return _entry(f"tcgen05.shift.cta_group::{group}.down [$0];", "r")


@FAMILIES.add(r"tcgen05_cp_(\d+x\d+b)(_warpx4|_warpx2_01_23|_warpx2_02_13)?(_b4x16_p64|_b6x16_p32)?_([12])")
def _copy(shape: str, warps: str, packed: str, group: str) -> Intrinsic:
    forms = warps.replace("_", ".", 1).replace("x2_", "x2::") + qualifier(f"b8x16.{packed[1:]}", packed)
    return _entry(f"tcgen05.cp.cta_group::{group}.{shape}{forms} [$0], $1;", "r,l")


@FAMILIES.add(rf"tcgen05_(ld|st)_({'|'.join(_WORDS_FOR_EACH)})_x(\d+)_(raw|pack16|unpack16)")
def _access(access: str, shape: str, repeats: str, form: str) -> Intrinsic:
    """Makes a load, which takes the address and for `16x32bx2` an offset, or a store, which then takes the words."""
    opcode = f"tcgen05.{access}.sync.aligned.{shape}.x{repeats}{qualifier(f'{form[:-2]}::16b', form != 'raw')}.b32"
    count, place = _WORDS_FOR_EACH[shape] * int(repeats), ["r", "n"] if shape == "16x32bx2" else ["r"]
    first = count if access == "ld" else 0
    where = ", ".join([f"[${first}]", f"${first + 1}"][: len(place)])
    if access == "ld":
        return _entry(f"{opcode} {registers(0, count)}, {where};", ",".join(["=r"] * count + place), is_warp=True)
    return _entry(f"{opcode} {where}, {registers(len(place), count)};", ",".join(place + ["r"] * count), is_warp=True)


def _product(opcode: str, a: str, sparse: str, scaled: bool = False, masked: str = "") -> Intrinsic:
    """Makes a form of `tcgen05.mma`. It takes (D, A, B, descriptor, adds), then any metadata, scales and mask."""
    extras = itertools.count(5)
    operands = ["[$0]", "$1" if a == "shared" else "[$1]", "$2", *([f"[${next(extras)}]"] if sparse else []), "$3"]
    operands += [*(f"[${next(extras)}]" for _ in range(2 * scaled)), "$4", *([f"${next(extras)}"] if masked else [])]
    constraints = f"r,{'l' if a == 'shared' else 'r'},l,r,b" + ",r" * (bool(sparse) + 2 * scaled) + ",l" * bool(masked)
    on = (100, 110) if "kind::i8" in opcode else TENSOR_MEMORY
    return _entry(f"tcgen05.mma{opcode} {', '.join(operands)};", constraints, on, 88 if scaled else _VERSION)


def _group(number: str) -> str:
    return f".cta_group::{1 + _choice('CTA_GROUP', number, '12', 1)}"


@FAMILIES.add(r"tcgen05_mma(_sp)?_(shared|tensor)(_ashift)?_(\d+)_(\d+)_(\d+)")
def _mma(sparse: str, a: str, shifts: str, kind: str, group: str, usage: str) -> Intrinsic:
    collector = _USAGES[_choice("COLLECTOR_A", usage, _USAGES[:2] if shifts else _USAGES)]
    opcode = f"{qualifier('sp', sparse)}{_group(group)}.kind::{_KINDS[_choice('KIND', kind, _KINDS)]}"
    return _product(f"{opcode}{qualifier('ashift', shifts)}.collector::a::{collector}", a, sparse)


@FAMILIES.add(r"tcgen05_mma_ws(_sp)?_(shared|tensor)(_zero_col_mask)?_(\d+)_(\d+)_(\d+)")
def _weight_stationary(sparse: str, a: str, masked: str, kind: str, buffer: str, usage: str) -> Intrinsic:
    collector = f"b{_choice('B_BUFFER', buffer, range(4))}::{_USAGES[_choice('B_USAGE', usage, _USAGES)]}"
    opcode = f".ws{qualifier('sp', sparse)}.cta_group::1.kind::{_KINDS[_choice('KIND', kind, _KINDS)]}"
    return _product(f"{opcode}.collector::{collector}", a, sparse, masked=masked)


@FAMILIES.add(r"tcgen05_mma_scaled_(shared|tensor)_(\d+)_(\d+)")
def _scaled(a: str, kind: str, group: str) -> Intrinsic:
    name, block = _SCALED_KINDS[_choice("KIND", kind, _SCALED_KINDS)]
    return _product(f"{_group(group)}.kind::{name}.block_scale.block{block}", a, "", scaled=True)


@FAMILIES.add(r"tensor_load_across_(\d)")
def _load_for_a_pair(rank: str) -> Intrinsic:
    """Makes a multicast by TMA whose barrier may be in the other block of a pair. Its operands are `tensor_load`'s."""
    opcode = f"cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
    operands = f"[$2], [$1, {registers(4, int(rank))}], [$3], ${4 + int(rank)}"
    return _entry(f"@$0 {opcode}.cta_group::2 {operands};", f"b,p,s,s{',r' * int(rank)},h")


@FAMILIES.add(r"clc_try_cancel(_multicast)?")
def _try_cancel(multicast: str) -> Intrinsic:
    opcode = "clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes"
    text = f"{opcode}{qualifier('multicast::cluster::all', multicast)}.b128 [$0], [$1];"
    return _entry(text, "s,s", (*TENSOR_MEMORY, *NARROW_MMA) if multicast else ())


@FAMILIES.add(r"clc_query_(?:is_canceled|get_first_ctaid_([xyz]))")
def _query(axis: str) -> Intrinsic:
    query = "clusterlaunchcontrol.query_cancel"
    answer = f"{query}.is_canceled.pred.b128 p, whole; selp.u32 $0, 1, 0, p;"
    answer = f"{query}.get_first_ctaid::{axis}.b32.b128 $0, whole;" if axis else f".reg .pred p; {answer}"
    text = f"{{ .reg .b128 whole; mov.b128 whole, {registers(1, 2)}; {answer} }}"
    return Intrinsic(Effect.INTERNAL, Ptx(text, "=r,l,l", version=_VERSION), NoModel(), 100)


@FAMILIES.add(r"ldmatrix_m(8|16)n16_x([124])(_trans)?_(b8|b8x16_b4x16_p64|b8x16_b6x16_p32)")
def _load_bytes(rows: str, matrices: str, turned: str, form: str) -> Intrinsic:
    count = int(matrices) * int(rows) // 8
    opcode = (
        f"ldmatrix.sync.aligned.m{rows}n16.x{matrices}{qualifier('trans', turned)}.shared.{form.replace('_', '.', 1)}"
    )
    text = f"{opcode} {registers(0, count)}, [${count}];"
    return _entry(text, "=r," * count + "s", (*TENSOR_MEMORY, *NARROW_MMA), is_warp=True)


@FAMILIES.add(rf"mma_narrow(_sparse)?_m16n8k(\d+)_(f32|f16)_{_NARROW}_{_NARROW}(?:_(ue8m0|ue4m3))?")
def _narrow_mma(sparse: str, depth: str, total: str, a: str, b: str, scale: str) -> Intrinsic:
    """Makes a warp's `mma`. It takes A, B, the accumulator, any metadata and selector, and then any scales."""
    count, letter = (4, "f") if total == "f32" else (2, "r")
    counts = count, 4, 4 if sparse else 2, count
    *starts, end = itertools.accumulate(counts, initial=0)
    operands = list(map(registers, starts, counts))
    constraints = [f"={letter}"] * count + ["r"] * (counts[1] + counts[2]) + [letter] * count
    if sparse:
        operands, constraints, end = [*operands, f"${end}", f"${end + 1}"], [*constraints, "r", "n"], end + 2
    kind = "f8f6f4"
    if scale:
        has_nibbles = int(depth) == (128 if sparse else 64)
        kind, scales = ("mxf8f6f4", 1) if not has_nibbles else ("mxf4", 2) if scale == "ue8m0" else ("mxf4nvf4", 4)
        kind += f".block_scale.scale_vec::{scales}X"
        operands += [each for first in (end, end + 3) for each in (f"${first}", registers(first + 1, 2))]
        constraints += ["r", "h", "h"] * 2
    opcode = f"mma{qualifier('sp::ordered_metadata', sparse)}.sync.aligned.m16n8k{depth}.row.col.kind::{kind}"
    text = f"{opcode}.{total}.{a}.{b}.{total}{qualifier(scale, scale)} {', '.join(operands)};"
    ptx = Ptx(text, ",".join(constraints), version=87)
    return Intrinsic(
        Effect.COLLECTIVE, ptx, NoModel(), 120, is_specific=True, only_on=NARROW_MMA, constants_below=bool(sparse)
    )
