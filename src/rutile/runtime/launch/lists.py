"""Launches a Tile kernel for every item of some lists of tensors at once.

Each item is checked as a launch of its own. Its words then become a row of the table that the code for lists takes.
A later launch on arrays that are laid out alike keeps all of that, and changes only the addresses and the values.
"""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rutile.bundle import rules, variants
from rutile.bundle.model import MAX_ITEMS, Kernel, Table
from rutile.bundle.schedule import Schedule
from rutile.bundle.targets import Variant
from rutile.runtime.arguments import arrays, devices, lists, torch_modes
from rutile.runtime.arguments.lists import Item, Member
from rutile.runtime.arguments.values import BadValue, pack
from rutile.runtime.device import grids
from rutile.runtime.device.bound import Bound
from rutile.runtime.device.interface import Device, Mode, Prepared
from rutile.runtime.device.loaded import Loaded
from rutile.runtime.device.naming import CPU
from rutile.runtime.launch.fast_paths import common, tile
from rutile.runtime.launch.recording import is_recording
from rutile.runtime.launch.state import ModuleState

_MAX_REMEMBERED = 16


class Steps(NamedTuple):
    """The steps of a plain launch that a launch on lists takes too. `Launcher` describes them."""

    load: Callable[[Device, Mode, Variant], Loaded]
    prepare: Callable[[int, grids.Plan, Bound, grids.Request | None, Sequence[Any]], Prepared]
    submit: Callable[[int, Bound, Callable[[], Prepared]], None]
    warn_if_gpu_is_idle: Callable[[Bound], None]


class _Batch(NamedTuple):
    """As many items as one launch takes."""

    indices: list[int]
    shape: rules.Shape
    buffer: bytearray
    """The first item's arguments, followed by the table."""


class ListLauncher:
    """The launches of one kernel on lists."""

    def __init__(self, state: ModuleState, kernel: Kernel, schedule: Schedule, steps: Steps) -> None:
        self._state, self._kernel, self._schedule, self._steps = state, kernel, schedule, steps
        self._loaded: dict[Hashable, Loaded] = {}
        self._repeats = common.Memo[_Repeat](_MAX_REMEMBERED)
        own = self._kernel.launch
        conditions = (*own.warnings, *(own.inference.conditions if own.inference else ()))
        self._tested = {offset for condition in conditions for offset in rules.reads(condition.test)}
        """The buffer offsets that the launch rules read."""

    def launch(self, request: grids.Request | None, values: Sequence[Any]) -> None:
        key, given, addresses, packed = self._describe(request, values)
        if not ((repeat := self._repeats.get(key)) and repeat.try_launch(given, addresses, packed)):
            if (repeat := self._check_and_launch(request, values)) and key:
                self._repeats.remember(key, repeat)

    def _describe(
        self, request: grids.Request | None, values: Sequence[Any]
    ) -> tuple[Any, list[Any], list[int], dict[int, bytes]]:
        """Gives a launch's key, its arrays, their addresses, and its packed values by their offsets.

        The key is None if an argument is unusual. It has only the values that the rules test, so that a new learning
        rate does not change it.
        """
        listed, given, packed, tested = lists.lists_of(self._kernel, values), list[Any](), {}, []
        try:
            for parameter, value in zip(self._kernel.parameters, values, strict=True):
                if parameter.kind != "value":
                    given += value if parameter.name in listed else [value]
                    continue
                packed[parameter.offset] = pack(parameter.layout, value)
                if any(0 <= offset - parameter.offset < parameter.size for offset in self._tested):
                    tested.append(packed[parameter.offset])
            layouts, addresses = tile.key_and_addresses(request, given)
        except (BadValue, RuntimeError):  # The checks of the items explain either.
            return None, [], [], {}
        key = layouts and (layouts, *((name, len(each)) for name, each in listed.items()), *tested)
        return key, [each for each in given if each is not None], addresses, packed

    def _check_and_launch(self, request: grids.Request | None, values: Sequence[Any]) -> _Repeat | None:
        """Launches by the general path. Gives what can repeat the launch, if anything can."""
        kernel, steps = self._kernel, self._steps
        items = lists.bind_items(kernel, values, request)
        members = lists.members_of(kernel, values, items)
        number = devices.choose(kernel.name, self._state.pinned, [(m.name, m.array.device) for m in members])
        lists.require_apart(kernel, members)
        whole = Bound(bytearray(), [(member.parameter, member.array) for member in members])
        torch_modes.check_launch(f"kernel `{kernel.name}`", whole.arrays)
        if not (busy := {index: item for index, item in enumerate(items) if not item.plan.is_empty}):
            return None
        if number == CPU:
            steps.warn_if_gpu_is_idle(whole)
        device = devices.get(number)
        mode = device.mode(self._state.check)
        loaded = self._load(device, mode, list(busy.values()))
        if loaded is None or loaded.code.table is None:
            for own, bound, plan in busy.values():
                steps.submit(number, bound, functools.partial(steps.prepare, number, plan, bound, request, own))
            return None
        batches = list(_batches(loaded, loaded.code.table, busy))
        for batch in batches:
            bound = Bound(batch.buffer, [pair for index in batch.indices for pair in items[index].bound.arrays])
            steps.submit(number, bound, functools.partial(device.bind_launch, loaded, batch.shape, bound, mode))
        if len({member.array.library for member in members}) != 1:
            return None
        return _Repeat(self._state, device, loaded, loaded.code.table, batches, members)

    def _load(self, device: Device, mode: Mode, items: Sequence[Item]) -> Loaded | None:
        """Loads the code for lists, or what stands in for it. There is none where each item needs its own launch.

        The checker knows one array for each parameter, and blocks that work together must be of one item.
        """
        kernel = self._kernel
        if mode.check or kernel.launch.cluster or kernel.launch.cooperative:
            return None
        chosen = (variants.choose(kernel.parameters, bytes(item.bound.buffer)) for item in items)
        variant = variants.scheduled(variants.for_lists(kernel.parameters, chosen), self._schedule)
        if (key := (device.number, mode, variant)) not in self._loaded:
            self._loaded[key] = self._steps.load(device, mode, variant)
        if self._loaded[key].code.table is None:
            self._state.warn_once(
                f"kernel `{kernel.name}` is launched once for each item of its lists, which is slower, "
                "because the code for a whole list is compiled only from source"
            )
        return self._loaded[key]


def _batches(loaded: Loaded, table: Table, items: dict[int, Item]) -> Iterator[_Batch]:
    """Shares out the items among as few launches as the table and the grid allow."""
    indices: list[int] = []
    blocks = 0
    for index, item in items.items():
        if len(indices) == table.capacity or blocks + item.plan.shape.grid[0] > grids.MAX_GRID[0]:
            yield _batch(loaded, table, items, indices)
            indices, blocks = [], 0
        indices.append(index)
        blocks += item.plan.shape.grid[0]
    yield _batch(loaded, table, items, indices)


def _batch(loaded: Loaded, table: Table, items: dict[int, Item], indices: list[int]) -> _Batch:
    """Packs the arguments of one launch."""
    plans = [items[index].plan for index in indices]
    buffers = [
        items[index].bound.buffer[: -len(plan.limits)] + plan.limits for index, plan in zip(indices, plans, strict=True)
    ]
    *starts, blocks = itertools.accumulate((plan.shape.grid[0] for plan in plans), initial=0)
    first_blocks = np.array(starts + [0xFFFF_FFFF] * (MAX_ITEMS - len(starts)), "<u4").tobytes()
    rows = b"".join(buffer[offset : offset + 8] for buffer in buffers for offset in table.offsets)
    buffer = buffers[0].ljust(loaded.kernel.descriptor_slot(), b"\0") + (first_blocks + rows).ljust(table.size, b"\0")
    return _Batch(indices, plans[0].for_code(loaded.code)._replace(grid=(blocks, 1, 1)), buffer)


class _Repeat:
    """All that is known of a launch on lists, but for its addresses and its values. It holds no array."""

    def __init__(
        self,
        state: ModuleState,
        device: Device,
        loaded: Loaded,
        table: Table,
        batches: list[_Batch],
        members: list[Member],
    ) -> None:
        self._state, self._device, self._loaded, self._batches = state, device, loaded, batches
        self._pinned, self._mode = self._state.pinned, device.mode(self._state.check)
        self._first_parameter, self._is_torch = members[0].parameter, members[0].array.library == "torch"
        self._written = [number for number, member in enumerate(members) if member.parameter.writes]
        filled = {number: member for number, member in enumerate(members) if not member.array.is_empty}
        self._filled = np.array(list(filled), np.intp)
        self._is_written = np.array([member.parameter.writes for member in filled.values()], bool)
        spans = [np.subtract(member.array.span(), member.array.address) for member in filled.values()]
        self._lows, self._highs = np.array(spans, np.int64).reshape(-1, 2).T
        numbers = {(member.parameter.offset, member.position): number for number, member in filled.items()}
        self._places = [_address_places(loaded.kernel, table, batch, numbers) for batch in batches]

    def try_launch(self, given: list[Any], addresses: list[int], packed: dict[int, bytes]) -> bool:
        """Launches on arrays with the same key, unless the general path must see them. Says whether it did."""
        state, device = self._state, self._device
        if is_recording() or (state.pinned, device.mode(state.check)) != (self._pinned, self._mode):
            return False
        written = [given[number] for number in self._written]
        if torch := common.torch_calls() if self._is_torch else None:
            is_tracked = sys.modules["torch"].is_grad_enabled() and any(tensor.requires_grad for tensor in written)
            if is_tracked or torch.is_intercepting():
                return False
        every = np.array(addresses, np.int64)
        if lists.may_overlap(every[self._filled] + self._lows, every[self._filled] + self._highs, self._is_written):
            return False
        if torch:
            torch.bump_versions(written)
        first = [(self._first_parameter, arrays.read(given[0]))]  # The arrays have one library, and so one stream.
        for batch, (words, numbers) in zip(self._batches, self._places, strict=True):
            buffer = bytearray(batch.buffer)
            np.frombuffer(buffer, np.int64)[words] = every[numbers]
            for offset, value in packed.items():
                buffer[offset : offset + len(value)] = value
            device.bind_launch(self._loaded, batch.shape, Bound(buffer, first), self._mode)()
        return True


def _address_places(kernel: Kernel, table: Table, batch: _Batch, numbers: dict[tuple[int, int | None], int]) -> Any:
    """Gives the words of a batch's buffer that are addresses, and the number of the array of each.

    `numbers` has each array by its parameter's offset, and by its position if it is in a list.
    """
    cells = enumerate(itertools.product(batch.indices, table.offsets), (kernel.descriptor_slot() + 4 * MAX_ITEMS) // 8)
    found = ((word, numbers.get((offset, index), numbers.get((offset, None)))) for word, (index, offset) in cells)
    return np.array([pair for pair in found if pair[1] is not None], np.intp).reshape(-1, 2).T
