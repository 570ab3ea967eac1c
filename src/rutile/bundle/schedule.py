"""The choices in lowering a Tile kernel that change its speed, and not what it computes."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Mapping
from typing import Any

from rutile.errors import LaunchError

_SWITCH = (0, 1)
CHOICES = {
    "warps": (1, 2, 4, 8, 16, 32),
    "stages": tuple(range(2, 17)),
    "band": (1, 2, 4, 8, 16, 32, 64),
    "tma": _SWITCH,
    "resident": tuple(range(1, 17)),
    "persistent": _SWITCH,
    "cluster": (1, 2),
    "turns": _SWITCH,
    "overlap": _SWITCH,
}
ALIASES = {"ping_pong": "turns"}
"""Other names that users may give for a choice. Variants, tuning results and pickles hold the name in `CHOICES`."""
NAMES = CHOICES.keys() | ALIASES.keys()


def resolve_aliases(choices: Mapping[str, Any]) -> dict[str, Any]:
    """Gives each choice under the name that is stored."""
    for alias, name in ALIASES.items():
        if alias in choices and name in choices:
            raise LaunchError(f"`{alias}` is another name for `{name}`; give only one of them")
    return {ALIASES.get(name, name): value for name, value in choices.items()}


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The choices that a user has fixed.

    The compiler makes those that are None. Each is a wish, which a kernel or a GPU may have no use for.
    """

    warps: int | None = None
    stages: int | None = None
    band: int | None = None
    tma: int | None = None
    resident: int | None = None
    persistent: int | None = None
    cluster: int | None = None
    turns: int | None = None
    overlap: int | None = None

    def __str__(self) -> str:
        return ",".join(f"{name}={value}" for name, value in vars(self).items() if value is not None)

    @classmethod
    def parse(cls, text: str) -> Schedule:
        """Reads a schedule that is written `warps=8,stages=4`."""
        pairs = [part.partition("=") for part in "".join(text.split()).split(",") if part]
        if len({name for name, _, _ in pairs}) < len(pairs):
            raise LaunchError(f"the schedule `{text}` makes one choice twice; `warps=4|8` asks for both")
        return cls().changed(**{name: int(value) if value.isdecimal() else value for name, _, value in pairs})

    def changed(self, /, **choices: Any) -> Schedule:
        """Checks some choices, and gives the schedule with them made."""
        for name, value in choices.items():
            if name not in NAMES:
                raise LaunchError(f"`{name}` is not a choice of the schedule, which are {', '.join(CHOICES)}")
            allowed = CHOICES[ALIASES.get(name, name)]
            if value is not None and not (isinstance(value, numbers.Integral) and value in allowed):
                raise LaunchError(f"`{name}` is one of {', '.join(map(str, allowed))}, not {value!r}")
        changes = {name: None if value is None else int(value) for name, value in resolve_aliases(choices).items()}
        return dataclasses.replace(self, **changes)
