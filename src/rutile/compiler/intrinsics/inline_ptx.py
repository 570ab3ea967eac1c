"""`ptx_asm!`. Each snippet is an intrinsic of its own, whose name holds all that there is to know of it."""

from __future__ import annotations

import re
from collections.abc import Iterable

from rutile.compiler.diagnostics import Diagnostic
from rutile.compiler.intrinsics.blackwell_instructions import NARROW_MMA, TENSOR_MEMORY
from rutile.compiler.intrinsics.lowerings import Effect, Families, Intrinsic, NoModel, Ptx

FAMILIES = Families()
PREFIX = "ptx_asm\x1f"
_VERSION, _BLACKWELL_VERSION = 84, 88
_SPECIFIC = {
    r"\bwgmma\.": (90,),
    r"\btcgen05\.|\.cta_group::": TENSOR_MEMORY,
    r"\bmma\.\S*\.kind::": NARROW_MMA,
    r"\bsetmaxnreg\.": (90, *TENSOR_MEMORY, *NARROW_MMA),
}
"""The architectures that have the instructions which take a target with an `a`."""
_CALL = f"{PREFIX}memory,call="
_HEADING = re.compile(r"\.version\s+(\d+)\.(\d)\s+\.target\s+sm_(\d+)(a?).*")


def call_name(function: str, constraints: str, template: str, definitions: str) -> str:
    """Names the snippet that calls a function of CUDA C++."""
    return "\x1f".join((_CALL + function, constraints, template, definitions))


def describe(name: str) -> str:
    """Says what to call a snippet in an error."""
    if not name.startswith(_CALL):
        return "`ptx_asm!`"
    function = name.removeprefix(_CALL).partition("\x1f")[0]
    return f"`{function}` of CUDA C++"


def definitions(names: Iterable[str]) -> str:
    """Gives the PTX of the functions of CUDA C++ that some intrinsics call."""
    texts = dict.fromkeys(name.rpartition("\x1f")[2] for name in names if name.startswith(_CALL))
    return "".join(_HEADING.sub("", text) for text in texts)


@FAMILIES.add(rf"(?s){PREFIX}(.*)")
def _snippet(fields: str) -> Intrinsic:
    """Makes a snippet's entry from its options, its constraints, its template, and the text of each `C` operand."""
    options, listed, template, *spliced = fields.split("\x1f")
    given, texts = list(filter(None, listed.split(","))), iter(spliced)
    constraints: list[str] = []
    operands = []
    for constraint in given:
        if constraint == "C":
            operands.append(next(texts).rstrip("\0").replace("$", "$$"))
        else:
            operands.append(f"${len(constraints)}")
            constraints.append("i" if constraint == "n" else constraint.replace("+", "="))
    constraints += [str(number) for number, constraint in enumerate(given) if constraint.startswith("+")]

    def translate(match: re.Match[str]) -> str:
        if not match[1]:
            return {"%%": "%", "$": "$$"}[match[0]]
        if int(match[1]) >= len(operands):
            raise Diagnostic(f"this `ptx_asm!` names the operand `{match[0]}`, but has only {len(operands)}")
        return operands[int(match[1])]

    text = re.sub(r"%%|\$|%(\d+)", translate, template)
    if f"{PREFIX}{fields}".startswith(_CALL) and (heading := _HEADING.search(spliced[0])):
        ptx = Ptx(text, ",".join(constraints), True, int(heading[1] + heading[2]))
        return Intrinsic(
            Effect.COLLECTIVE, ptx, NoModel(), min_arch=int(heading[3]), is_specific=bool(heading[4]), meeting="none"
        )
    only_on = next((numbers for pattern, numbers in _SPECIFIC.items() if re.search(pattern, text)), ())
    ptx = Ptx(
        text,
        ",".join(constraints),
        "memory" in options,
        _BLACKWELL_VERSION if only_on and only_on[0] > 90 else _VERSION,
        "register_only" not in options,
    )
    # The prover takes a pure result to be the same in all threads, which a snippet's need not be.
    effect = Effect.INTERNAL if "may_diverge" in options else Effect.COLLECTIVE
    return Intrinsic(
        effect,
        ptx,
        NoModel(),
        min_arch=min(only_on, default=75),
        is_specific=bool(only_on),
        only_on=only_on,
        meeting="none",
    )
