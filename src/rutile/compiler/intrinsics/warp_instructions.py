"""The intrinsics that a warp runs together. `crates/routines/src/{lanes,instructions}.rs` have the models."""

from __future__ import annotations

from rutile.compiler.intrinsics.lowerings import Effect, Families, Intrinsic, Model, Ptx, Routine, qualifier, registers

FAMILIES = Families()

_REDUCTIONS = ("add", "and", "or", "xor", "min_u32", "max_u32", "min_i32", "max_i32")


def _masked(text: str, constraints: str, model: Model, arch: int = 75, vulkan: Routine | None = None) -> Intrinsic:
    return Intrinsic(Effect.COLLECTIVE, Ptx(text, constraints), model, arch, meeting="mask", vulkan=vulkan)


@FAMILIES.add(r"match_(any|all)(_i64)?_sync")
def _match(mode: str, wide: str) -> Intrinsic:
    text = f"match.{mode}.sync.b{64 if wide else 32} $0, $2, $1;"
    vulkan = Routine(f"vulkan_match_{mode}{wide}_sync")
    return _masked(text, f"=r,r,{'l' if wide else 'r'}", Model("match", (mode == "all",)), vulkan=vulkan)


@FAMILIES.add(rf"redux_sync_({'|'.join(_REDUCTIONS)})")
def _reduction(name: str) -> Intrinsic:
    operation, _, kind = name.partition("_")
    kind = kind.replace("i", "s") or ("u32" if operation == "add" else "b32")
    text, number = f"redux.sync.{operation}.{kind} $0, $2, $1;", (_REDUCTIONS.index(name),)
    return _masked(text, "=r,r,r", Model("redux", number), 80, Routine("vulkan_redux", number))


@FAMILIES.add(r"(ld|st)matrix_x([124])(_trans)?")
def _matrix_access(direction: str, number: str, transposed: str) -> Intrinsic:
    count = int(number)
    opcode = f"{direction}matrix.sync.aligned.m8n8.x{count}{qualifier('trans', transposed)}.shared.b16"
    model = Model(f"{direction}matrix", (count, bool(transposed)))
    if direction == "ld":
        load = Ptx(f"{opcode} {registers(0, count)}, [${count}];", "=r," * count + "s", True)
        return Intrinsic(Effect.COLLECTIVE, load, model)
    return Intrinsic(
        Effect.COLLECTIVE, Ptx(f"{opcode} [$0], {registers(1, count)};", "s" + ",r" * count, True), model, 90
    )


def _match_byte() -> Intrinsic:
    """Finds the lanes with the same byte by a vote on each bit, since `match.any` takes a step for each value.

    Spelt so, ptxas takes all the predicates from the byte at once, and inverts the votes in the multiplier's pipeline,
    which is idle. It would not if it knew `ones` for a constant.
    """
    votes = [
        f"and.b32 v{n}, $2, {1 << n}; setp.ne.u32 p, v{n}, 0; vote.sync.ballot.b32 v{n}, p, $1; "
        f"@!p mad.lo.s32 v{n}, v{n}, ones, ones;"
        for n in range(8)
    ]
    joins = [f"lop3.b32 v0, v0, v{n}, v{n + 1}, 0x80;" for n in (1, 3, 5)]
    start = (
        ".reg .pred p; .reg .b32 v<8>, ones; mov.u32 v0, %lanemask_le; mov.u32 v1, %lanemask_gt; or.b32 ones, v0, v1;"
    )
    text = f"{{ {start} {' '.join(votes + joins)} lop3.b32 $0, v0, v7, $1, 0x80; }}"
    return _masked(text, "=r,r,r", Model("match", (False,)), vulkan=Routine("vulkan_match_byte"))


TABLE = {
    "match_byte": _match_byte(),
    "active_mask": Intrinsic(
        Effect.COLLECTIVE,
        Ptx("activemask.b32 $0;", "=r"),
        Model("active_mask", is_numbered=True),
        meeting="none",
        vulkan=Routine("vulkan_active_mask"),
    ),
    "elect_sync": _masked("elect.sync $0|$1, $2;", "=r,=b,r", Model("elect_among"), 90),
    "movmatrix_trans_b16": Intrinsic(
        Effect.COLLECTIVE, Ptx("movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;", "=r,r"), Model("movmatrix")
    ),
}
