"""The table of intrinsics. It lists the plain ones, and joins the families of the other files to them."""

from __future__ import annotations

from collections.abc import Iterator

from rutile.compiler.intrinsics import (
    blackwell_instructions,
    cooperative_instructions,
    hopper_instructions,
    inline_ptx,
    matrix_instructions,
    number_instructions,
    scatter_instructions,
    warp_instructions,
)
from rutile.compiler.intrinsics.lowerings import (
    Effect,
    Half,
    Intrinsic,
    Model,
    PlaceField,
    Ptx,
    Register,
    Routine,
    Special,
    Spirv,
    Table,
    registers,
)

PREFIX = "rutile."
KERNEL = "rutile.kernel"
"""The kernel's own function, until a target names it."""


def _routine(effect: Effect, name: str, below: int = 0) -> Intrinsic:
    return Intrinsic(effect, Routine(name), Routine(name), below=below, vulkan=Routine(name))


def _collective(name: str, text: str, constraints: str = "") -> Intrinsic:
    lowerings = Ptx(text, constraints, name.startswith("sync")), Routine(f"cpu_{name}")
    return Intrinsic(
        Effect.COLLECTIVE, *lowerings, meeting="mask" if constraints else "block", vulkan=Routine(f"vulkan_{name}")
    )


AXES = "xyz"
MAX_BLOCK = (1024, 1024, 64)
MAX_GRID = ((1 << 31) - 1, 65535, 65535)

_POSITIONS = {
    "thread": ("tid", 0, MAX_BLOCK),
    "block": ("ctaid", 12, MAX_GRID),
    "block_dim": ("ntid", 24, [most + 1 for most in MAX_BLOCK]),
    "grid_dim": ("nctaid", 36, [most + 1 for most in MAX_GRID]),
}


def _global_accesses() -> Iterator[tuple[str, Intrinsic]]:
    """Yields the predicated loads and stores.

    `load_global_N(address, enabled, words..)` gives back the words if it is not enabled. N is in bytes.
    """
    for size, suffix in {1: "u8", 2: "u16", 4: "b32", 8: "v2.b32", 16: "v4.b32"}.items():
        words = max(size // 4, 1)
        constraints = ",".join(["=r"] * words + ["l", "b", *map(str, range(words))])
        for name, space in (("load_global", "global"), ("load_constant", "global.nc")):
            text = f"@${words + 1} ld.{space}.{suffix} {registers(0, words)}, [${words}];"
            yield (
                f"{name}_{size}",
                Intrinsic(Effect.MEMORY, Ptx(text, constraints, True), Model("load", (size,)), vulkan=Special()),
            )
        if size == 16:  # It reads what is needed only once, and leaves the L1 cache to other data.
            once = Ptx(text.replace(".nc.", ".nc.L1::no_allocate."), constraints, True, version=74)
            yield "load_once_16", Intrinsic(Effect.MEMORY, once, Model("load", (size,)))
        store = Ptx(f"@$1 st.global.{suffix} [$0], {registers(2, words)};", "l,b" + ",r" * words, True)
        yield f"store_global_{size}", Intrinsic(Effect.MEMORY, store, Model("store", (size,)), vulkan=Special())
    load = Ptx("@$2 ld.global.nc.b64 $0, [$1];", "=l,l,b,0", True)  # It takes and gives one number of 64 bits.
    yield "load_constant_u64", Intrinsic(Effect.MEMORY, load, Model("load_u64"), vulkan=Special())


def _asynchronous_copies() -> Iterator[tuple[str, Intrinsic]]:
    """Yields the forms of `cp.async`.

    `copy_async_N(shared, global, bytes)` copies `bytes`, and fills the rest of N with zeros.
    `copy_async_if_N(shared, global, is_read)` copies all N or none, and spares a loop the arithmetic on `bytes`.
    """
    for name, cache, size in (("4", "ca", 4), ("8", "ca", 8), ("16", "cg", 16), ("cached_16", "ca", 16)):
        copy = Ptx(f"cp.async.{cache}.shared.global [$0], [$1], {size}, $2;", "s,p,r", True)
        yield f"copy_async_{name}", Intrinsic(Effect.MEMORY, copy, Model("copy_async", (size,)), 80)
        if name.isdecimal():
            text = f"{{ .reg .pred skips; not.pred skips, $2; {copy.text.replace('$2', 'skips')} }}"
            whole = Ptx(text, "s,p,b", True, version=75)
            yield f"copy_async_if_{name}", Intrinsic(Effect.MEMORY, whole, Model("copy_async_if", (size,)), 80)
    yield "commit_copies", Intrinsic(Effect.MEMORY, Ptx("cp.async.commit_group;", "", True), Model("commit_copies"), 80)
    yield "wait_copies", Intrinsic(Effect.MEMORY, Ptx("cp.async.wait_group $0;", "n", True), Model("wait_copies"), 80)


def _observers() -> Iterator[tuple[str, Intrinsic]]:
    """Yields the registers that may differ at each read, and the effects that only a profiler or a debugger sees."""
    for name in ("smid", "nsmid", "warpid", "nwarpid", "clock", "gridid", "clock64", "globaltimer"):
        bits, letter = (64, "l") if name in ("gridid", "clock64", "globaltimer") else (32, "r")
        model = Model("clock" if "clock" in name or "timer" in name else name)
        vulkan = Routine(f"vulkan_{name}") if name in ("warpid", "clock", "clock64") else None
        yield name, Intrinsic(Effect.INTERNAL, Ptx(f"mov.u{bits} $0, %{name};", f"={letter}"), model, vulkan=vulkan)
    yield "breakpoint", Intrinsic(Effect.INTERNAL, Ptx("brkpt;"), Model("nothing"), vulkan=Model("nothing"))
    yield "prof_trigger", Intrinsic(Effect.INTERNAL, Ptx("pmevent $0;", "n"), Model("nothing"), vulkan=Model("nothing"))
    yield (
        "prefetch_l2",
        Intrinsic(Effect.INTERNAL, Ptx("prefetch.L2 [$0];", "l"), Model("nothing"), vulkan=Model("nothing")),
    )
    yield (
        "nanosleep",
        Intrinsic(Effect.INTERNAL, Ptx("nanosleep.u32 $0;", "r"), Model("nothing"), vulkan=Model("nothing")),
    )


_TILE_OPERATIONS = """
    splat iota scalar valid map access reshape broadcast permute extract cat reduce scan mma load store
    flip zip field sort publish fetch
"""
_IRREGULAR_ACCESSES = ("load_at", "store_at", "gather", "scatter")
_TILE_MARKERS = ("typed", "refuse", "warn", "atomic_scope", "writable", "on_words")

_ENTRIES: dict[str, Intrinsic] = {
    **dict(_global_accesses()),
    **dict(_asynchronous_copies()),
    **dict(_observers()),
    **warp_instructions.TABLE,
    **hopper_instructions.TABLE,
    **{
        f"tile_{name}": Intrinsic(Effect.TILE)
        for name in (*_TILE_OPERATIONS.split(), *_IRREGULAR_ACCESSES, *_TILE_MARKERS)
    },
    **{
        f"tile_{name}": Intrinsic(Effect.PURE)
        for name in ("block", "grid", "slab", "checks_indices", "entry_is_unsafe", "multiple_of")
    },
    **{f"tile_{name}": Intrinsic(Effect.INTERNAL) for name in ("splits", "split_part", "split_meet", "split_leave")},
    **{f"tile_{name}": Intrinsic(Effect.INTERNAL) for name in ("alloca", "scratch", "prefetch")},
    "exp2_flushed": Intrinsic(
        Effect.PURE, Ptx("ex2.approx.ftz.f32 $0, $1;", "=f,f"), Routine("cpu_exp2_flushed"), vulkan=Spirv("glsl.Exp2")
    ),
    "divide_approximately": Intrinsic(
        Effect.PURE,
        Ptx("div.full.ftz.f32 $0, $1, $2;", "=f,f,f"),
        Routine("cpu_divide_flushed"),
        vulkan=Spirv("spirv.FDiv"),
    ),
    **{
        f"{name}_{axis}": Intrinsic(
            Effect.PURE,
            Register(f"{register}.{axis}"),
            PlaceField(at + 4 * i),
            below=ends[i],
            vulkan=Routine(f"vulkan_{name}_{axis}"),
        )
        for name, (register, at, ends) in _POSITIONS.items()
        for i, axis in enumerate(AXES)
    },
    **{f"global_{a}": _routine(Effect.PURE, f"global_{a}", MAX_GRID[i] * MAX_BLOCK[i]) for i, a in enumerate(AXES)},
    "index_1d": _routine(Effect.PURE, "index_1d"),
    "is_2d": _routine(Effect.PURE, "is_2d"),
    "lane": Intrinsic(Effect.PURE, Register("laneid"), Routine("cpu_lane"), below=32, vulkan=Routine("vulkan_lane")),
    "shared_storage": Intrinsic(Effect.INTERNAL),
    **{name: Intrinsic(Effect.INTERNAL) for name in ("slice", "slice_end")},
    **{name: Intrinsic(Effect.PURE) for name in ("architecture", "is_cpu", "is_vulkan")},
    **{name: Intrinsic(Effect.PURE) for name in ("cluster_x", "cluster_y", "cluster_z")},
    **{name: Intrinsic(Effect.INTERNAL) for name in ("instruction", "unroll", "keep")},
    "total_shared_size": Intrinsic(Effect.PURE, Ptx("mov.u32 $0, %total_smem_size;", "=r"), Model("total_shared_size")),
    **{f"envreg{n}": Intrinsic(Effect.PURE, Ptx(f"mov.u32 $0, %envreg{n};", "=r"), Model("gridid")) for n in (1, 2)},
    "sync_grid": Intrinsic(Effect.COLLECTIVE, Routine("sync_grid"), Model("sync_grid"), meeting="block"),
    **{
        f"atom_add_{kind}": Intrinsic(
            Effect.ATOMIC, Ptx(f"atom.add.noftz.{kind} $0, [$1], $2;", "=r,p,r", True), min_arch=arch, vulkan=Special()
        )
        for kind, arch in (("f16x2", 75), ("bf16x2", 90))
    },
    # It has the system's scope, which serves for any.
    "atom_add_bf16": Intrinsic(
        Effect.ATOMIC, Ptx("atom.relaxed.sys.add.noftz.bf16 $0, [$1], $2;", "=h,p,h", True), min_arch=90
    ),
    "dynamic_shared": Intrinsic(Effect.PURE, vulkan=Special()),
    "dynamic_shared_size": Intrinsic(
        Effect.PURE,
        Ptx("mov.u32 $0, %dynamic_smem_size;", "=r"),
        PlaceField(64),
        vulkan=Routine("vulkan_dynamic_shared_size"),
    ),
    "same_in_block": Intrinsic(Effect.PURE, vulkan=Special()),
    "f16_to_f32": Intrinsic(Effect.PURE, Half("f16", True), Half("f16", True), vulkan=Special()),
    "f32_to_f16": Intrinsic(Effect.PURE, Half("f16", False), Half("f16", False), vulkan=Special()),
    "f32_to_bf16": Intrinsic(
        Effect.PURE, Half("bf16", False), Routine("cpu_f32_to_bf16"), vulkan=Routine("cpu_f32_to_bf16")
    ),
    "sync_threads": _collective("sync_threads", "bar.sync 0;"),
    "sync_threads_any": Intrinsic(
        Effect.COLLECTIVE,
        Ptx("{ .reg .pred any; bar.red.or.pred any, 0, $1; selp.u32 $0, 1, 0, any; }", "=r,b", True),
        meeting="block",
    ),
    "sync_warp": _collective("sync_warp", "bar.warp.sync $0;", "r"),
    **{
        f"shuffle_{mode}": _collective(f"shuffle_{mode}", f"shfl.sync.{mode}.b32 $0, $2, $3, {last}, $1;", "=r,r,r,r")
        for mode, last in {"idx": 31, "bfly": 31, "down": 31, "up": 0}.items()
    },
    **{  # The last operand is the last lane that the warp has.
        f"shuffle_{mode}_within": Intrinsic(
            Effect.COLLECTIVE, Ptx(f"shfl.sync.{mode}.b32 $0, $2, $3, $4, $1;", "=r,r,r,r,r"), meeting="mask"
        )
        for mode in ("idx", "bfly", "down")
    },
    "ballot": _collective("ballot", "vote.sync.ballot.b32 $0, $2, $1;", "=r,r,b"),
    **{
        name: Intrinsic(Effect.ATOMIC)
        for name in ("fence", "atomic_16", "atomic_32", "atomic_64", "compare_exchange_32", "compare_exchange_64")
    },
    **{name: Intrinsic(Effect.REPORT, vulkan=Special()) for name in ("panic", "panic_and_resume", "print", "printf")},
    "poll": _routine(Effect.INTERNAL, "poll"),
    "exit_if_panicked": _routine(Effect.INTERNAL, "exit_if_panicked"),
    "freeze": Intrinsic(Effect.PURE),
    "check_stack": _routine(Effect.INTERNAL, "check_stack"),
    "exit": Intrinsic(Effect.INTERNAL, Ptx("exit;", touches_memory=True), Routine("cpu_exit"), vulkan=Special()),
    "pause": Intrinsic(Effect.INTERNAL, Ptx(""), Routine("cpu_pause"), vulkan=Model("nothing")),
    "wait_for_launch": Intrinsic(Effect.INTERNAL, cpu=Model("nothing"), min_arch=90),
    "stack_used": Intrinsic(Effect.INTERNAL, cpu=Routine("cpu_stack_used")),
}
_FAMILY_MODULES = (
    blackwell_instructions,
    warp_instructions,
    matrix_instructions,
    number_instructions,
    scatter_instructions,
    cooperative_instructions,
    inline_ptx,
)
TABLE = Table(_ENTRIES, (family for module in _FAMILY_MODULES for family in module.FAMILIES))
