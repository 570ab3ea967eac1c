"""A kernel as Python sees it, and the general path of a launch.

That path binds the arguments, chooses the device, plans the grid, loads the best variant of the code, and launches.
"""

from __future__ import annotations

import functools
import inspect
import keyword
import re
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np

from rutile.bundle import targets, variants
from rutile.bundle.model import Code, Kernel
from rutile.bundle.rules import ONE_BLOCK, Shape
from rutile.bundle.schedule import NAMES, Schedule
from rutile.bundle.targets import Variant
from rutile.errors import CompileError, LaunchError, SetupError
from rutile.runtime.arguments import binding, devices, dtypes, structs, tensors, torch_modes
from rutile.runtime.cuda import descriptors
from rutile.runtime.device import grids, notices
from rutile.runtime.device.bound import Bound
from rutile.runtime.device.interface import Device, Mode, Prepared, QueuedDevice
from rutile.runtime.device.loaded import Loaded
from rutile.runtime.device.naming import CPU
from rutile.runtime.launch.recording import Launch, deferrer, is_recording, keep, recorders, storages_of
from rutile.runtime.launch.state import ModuleState

if TYPE_CHECKING:
    from rutile.runtime.launch.fast_paths.common import FastPath
    from rutile.runtime.launch.lists import ListLauncher

_MOST_LOCAL_BYTES = 256
"""The local memory of a thread above which a Tile kernel is said to spill."""


def _no_fast_path(request: grids.Request | None, values: Sequence[Any]) -> bool:
    return False


def python_name(name: str) -> str:
    """Spells a Rust name as a Python identifier."""
    return name if name.isidentifier() and not keyword.iskeyword(name) else re.sub(r"\W", "_", name) + "_"


def python_names(names: Sequence[str], taken: Sequence[str] = ()) -> list[str]:
    """Spells each name for Python, and keeps them distinct. One that Python can spell already goes first."""
    kept = {name for name in names if python_name(name) == name and name not in taken}
    chosen: list[str] = []
    for name in names:
        spelt = python_name(name)
        while spelt in chosen or spelt in taken or (spelt != name and spelt in kept):
            spelt += "_"
        chosen.append(spelt)
    return chosen


class Launchable:
    """Anything that is launched like a kernel.

    `kernel(...)` infers the launch, and `kernel[grid, block](...)` or a Tile `kernel[grid](...)` gives it.
    """

    def __init__(self, name: str, spellings: dict[str, str], tiled: bool) -> None:
        self.name = name
        self._spellings = spellings
        self._parse = grids.parse_grid if tiled else grids.parse
        self._fast_path: FastPath = _no_fast_path
        self._last_request: tuple[Any, str, Callable[..., None]] | None = None

    def __call__(self, /, *values: Any, **named: Any) -> None:
        if named or recorders or not self._fast_path(None, values):
            self._launch_or_defer(None, binding.in_order(self.name, self._spellings, values, named))

    def __getitem__(self, items: Any) -> Callable[..., None]:
        last = self._last_request
        # Equal is not enough: 1.0 and True equal 1.
        if last and type(items) is tuple and (items is last[0] or repr(items) == last[1]):
            return last[2]
        launch = functools.partial(self._launch_as, self._parse(self.name, items))
        is_fixed = type(items) is tuple and not any(isinstance(item, list) for item in items)
        self._last_request = items if is_fixed else None, repr(items), launch
        return launch

    __iter__ = None

    def __repr__(self) -> str:
        return f"<kernel {self.name}({', '.join(f'{name}: {spelling}' for name, spelling in self._spellings.items())})>"

    @property
    def __signature__(self) -> inspect.Signature:
        """Describes the parameters, for completion in a notebook.

        What Python cannot spell goes by position, and so does all before it.
        """
        last = max((n for n, name in enumerate(self._spellings) if python_name(name) != name), default=-1)
        names = python_names(list(self._spellings))
        by_position, either = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
        return inspect.Signature(
            [
                inspect.Parameter(names[n], by_position if n <= last else either, annotation=spelling)
                for n, spelling in enumerate(self._spellings.values())
            ]
        )

    def __deepcopy__(self, memo: Any) -> Self:
        """Gives the kernel itself, as copying a function does."""
        return self

    def _launch_as(self, request: grids.Request, /, *values: Any, **named: Any) -> None:
        if named or recorders or not self._fast_path(request, values):
            self._launch_or_defer(request, binding.in_order(self.name, self._spellings, values, named))

    def _launch_or_defer(self, request: grids.Request | None, values: Sequence[Any]) -> None:
        if defer := deferrer():
            defer(self._launch, request, values)
        else:
            torch_modes.untraced(self._launch)(request, values)

    def _launch(self, request: grids.Request | None, values: Sequence[Any]) -> None:
        """Launches by the general path."""
        raise NotImplementedError

    def _bind(self, request: grids.Request | None, values: Sequence[Any]) -> tuple[Bound, int, grids.Plan]:
        """Checks a launch without running it, and gives its arguments, its device and its plan."""
        raise NotImplementedError


class Launcher(Launchable):
    """A plain kernel, or one instance of a generic one, with its schedule."""

    def __init__(self, state: ModuleState, kernel: Kernel, schedule: Schedule | None = None) -> None:
        super().__init__(kernel.name, kernel.spellings(), kernel.launch.tiled)
        self._split = structs.splitter(kernel)
        self._state, self._kernel, self._schedule = state, kernel, schedule or Schedule()
        self._scheduled: dict[Schedule, Launcher] = {self._schedule: self}
        self._loaded: dict[tuple[Hashable, Variant], Loaded] = {}
        """The code that has been loaded, by its device and mode, and by its variant."""
        self._fast_paths: dict[Hashable, FastPath | None] = {}
        if kernel.launch.proven_for.startswith(ONE_BLOCK):
            state.warn_once(
                f"kernel `{kernel.name}` is proven safe for one block only: it never reads its block's index, so two "
                "blocks would race. If one block is what you meant, start it with `assert!(thread::gridDim_x() == 1)`"
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self._state, self.name, self._schedule)

    def ptx(self, arch: str = "sm_90") -> str:
        """Gives the PTX that runs when all arrays are 16-byte aligned. It needs no GPU."""
        number = targets.gpu_number(targets.parse_target(str(arch)))
        if number is None:
            raise SetupError(f"PTX is for CUDA GPUs, and {arch!r} is not one")
        variant = variants.scheduled("aligned", self._schedule)
        return self._code(targets.gpu_targets(number), variant)[1].decode()

    def dtype(self, parameter: str) -> np.dtype[Any]:
        """Gives the NumPy dtype of a parameter, or of its elements."""
        for candidate in self._kernel.parameters:
            if candidate.name == str(parameter):
                return dtypes.dtype_of(candidate.layout)
        raise LaunchError(f"kernel `{self.name}` has no parameter `{parameter}`, only {', '.join(self._spellings)}")

    def specialize(self, /, **choices: Any) -> Launcher:
        """Gives a Tile kernel with some choices of its schedule fixed."""
        for name in choices:
            if name not in NAMES or not self._kernel.launch.tiled:
                raise LaunchError(f"kernel `{self.name}` has no generic parameter `{name}` left to give")
        if (schedule := self._schedule.changed(**choices)) not in self._scheduled:
            self._scheduled[schedule] = Launcher(self._state, self._kernel, schedule)
        return self._scheduled[schedule]

    def _code(self, names: Sequence[str], variant: Variant) -> tuple[Code, bytes]:
        """Fetches the best code for some targets, and raises its refusal or shows its warnings."""
        code, blob = self._state.provider.code(self._kernel, names, variant)
        if code.refusal:
            raise CompileError(code.refusal)
        for message in code.warnings:
            self._state.warn_once(f"kernel `{self.name}` {message}")
        return code, blob

    def _resolve(self, values: Sequence[Any]) -> Launcher:
        return self

    def _bind(self, request: grids.Request | None, values: Sequence[Any]) -> tuple[Bound, int, grids.Plan]:
        bound = binding.bind(self._kernel, self._split(values) if self._split else values)
        device = devices.choose(
            self.name, self._state.pinned, [(parameter.name, array.device) for parameter, array in bound.arrays]
        )
        plan = grids.plan(self._kernel, bytes(bound.buffer), request)
        return bound, device, plan

    def _launch(self, request: grids.Request | None, values: Sequence[Any]) -> None:
        values = self._split(values) if self._split else values
        pairs = zip(self._kernel.parameters, values, strict=True)
        if any(parameter.kind == "tensor" and tensors.is_list(value) for parameter, value in pairs):
            self._list_launcher.launch(request, values)
            return
        bound, device, plan = self._bind(request, values)
        torch_modes.check_launch(f"kernel `{self.name}`", bound.arrays)
        if not plan.is_empty:
            self._submit(device, bound, functools.partial(self._prepare, device, plan, bound, request, values))

    @functools.cached_property
    def _list_launcher(self) -> ListLauncher:
        from rutile.runtime.launch.lists import ListLauncher, Steps

        steps = Steps(self._load, self._prepare, self._submit, self._warn_if_gpu_is_idle)
        return ListLauncher(self._state, self._kernel, self._schedule, steps)

    def _submit(self, device: int, bound: Bound, prepare: Callable[[], Prepared]) -> None:
        """Prepares a launch that has been checked. Then it records it, or tells PyTorch what it writes and runs it."""
        written = [
            (parameter, array.owner)
            for parameter, array in bound.arrays
            if parameter.writes and array.library == "torch"
        ]
        for parameter, tensor in written:
            if tensor.requires_grad and sys.modules["torch"].is_grad_enabled():
                notices.warn(
                    f"kernel `{self.name}` writes `{parameter.name}`, which requires grad, "
                    "and autograd will not know how"
                )
        run = prepare()
        if is_recording() and keep(Launch(device, bound, run, self._state.statics, storages_of(bound))):
            return
        for _, tensor in written:  # Before the launch, since a kernel that panics may have written a part.
            sys.modules["torch"].autograd.graph.increment_version(tensor)
        run()

    def _prepare(
        self, number: int, plan: grids.Plan, bound: Bound, request: grids.Request | None, values: Sequence[Any]
    ) -> Prepared:
        """Loads the code for a launch and fixes its shape."""
        if number == CPU:
            self._warn_if_gpu_is_idle(bound)
        device, is_tiled = devices.get(number), self._kernel.launch.tiled
        mode = device.mode(self._state.check)
        variant = self._variant(plan, bound) if is_tiled or mode.runs_aligned_simt else "general"
        place = (number, mode)
        loaded = self._code_for(place, variant, plan, bound, functools.partial(self._load, device, mode))
        if not request and not is_tiled:
            plan = device.with_best_block(loaded, plan, bytes(bound.buffer))
        shape = device.fitted(loaded, _shape_for(loaded, plan, bound))
        if number != CPU:
            gpu = cast(QueuedDevice, device)
            if is_tiled:
                self._teach_tile_fast_path(gpu, loaded, shape, request, values, bound)
            elif variant == "aligned":
                self._use_simt_fast_path(gpu, self._loaded[place, variant], values, bound)
        return device.bind_launch(loaded, shape, bound, mode)

    def _warn_if_gpu_is_idle(self, bound: Bound) -> None:
        """Warns of a launch that is on the CPU only because another library's arrays are."""
        if self._state.pinned is None and any(array.library not in ("rutile", "xla") for _, array in bound.arrays):
            devices.warn_of_idle_gpu()

    def _load(self, device: Device, mode: Mode, variant: Variant) -> Loaded:
        code, blob = self._code(mode.targets, variant)
        loaded = device.load(self._kernel, code, blob, self._state.statics, self._state.provider.scheduler)
        self._warn_of_spills(device, loaded)
        return loaded

    def _warn_of_spills(self, device: Device, loaded: Loaded) -> None:
        """Warns of a Tile kernel that the driver's assembler has spilled, though the compiler did not foresee it."""
        if not self._kernel.launch.tiled or self._state.provider.bundle.options.debug:
            return
        if any(message.startswith("spills registers") for message in loaded.code.warnings):
            return
        if (size := device.local_bytes(loaded)) > _MOST_LOCAL_BYTES:
            self._state.warn_once(
                f"kernel `{self.name}` at {self._kernel.location} spills registers, which is slower: each thread keeps "
                f"{size} bytes in local memory; use smaller tiles, or more warps",
                subject=(self.name, "spills"),
            )

    def _code_for(
        self, place: Hashable, variant: Variant, plan: grids.Plan, bound: Bound, load: Callable[[Variant], Loaded]
    ) -> Loaded:
        """Loads a variant's code, or a more general one if it asks more of a launch than this one gives."""
        if (place, variant) not in self._loaded:
            self._loaded[place, variant] = load(variant)
        loaded = self._loaded[place, variant]
        if not plan.meets(loaded.code, bound.buffer):
            return self._code_for(place, "general", plan, bound, load)
        if descriptors.can_describe(self._kernel, loaded.code, bound.buffer):
            return loaded
        return self._code_for(place, variants.scheduled(variant, self._schedule.changed(tma=0)), plan, bound, load)

    def _variant(self, plan: grids.Plan, bound: Bound) -> Variant:
        """Chooses the most specialised variant whose assumptions these arguments meet."""
        if self._kernel.launch.tiled:
            return variants.scheduled(variants.choose(self._kernel.parameters, bytes(bound.buffer)), self._schedule)
        return "aligned" if bound.is_aligned and (plan.is_flat or not self._kernel.launch.flat) else "general"

    def _teach_tile_fast_path(
        self,
        gpu: QueuedDevice,
        loaded: Loaded,
        shape: Shape,
        request: grids.Request | None,
        values: Sequence[Any],
        bound: Bound,
    ) -> None:
        from rutile.runtime.launch.fast_paths import common, tile

        fast_path = self._fast_paths.get("tile") or self._fast_paths.setdefault("tile", tile.TileFastPath())
        assert isinstance(fast_path, tile.TileFastPath)
        fast_path.remember(gpu, loaded, shape, request, values, bound)
        self._fast_path = common.in_context(gpu, fast_path)

    def _use_simt_fast_path(self, gpu: QueuedDevice, aligned: Loaded, values: Sequence[Any], bound: Bound) -> None:
        """Has later launches try the fast path for these types of arguments, which is written when first needed."""
        from rutile.runtime.launch.fast_paths import common, simt

        values = self._split(values) if self._split else values
        types = (gpu.number, *map(type, values))
        if types not in self._fast_paths:
            self._fast_paths[types] = simt.build(gpu, aligned, values, bound)
        if fast_path := self._fast_paths[types]:
            self._fast_path = launch = common.in_context(gpu, fast_path)
            if split := self._split:
                count = len(self._spellings)
                self._fast_path = lambda request, given: len(given) == count and launch(request, split(given))


def _restore(state: ModuleState, name: str, schedule: Schedule) -> Launcher:
    """Finds a pickled kernel again in its source."""
    bundle, (path, _, generics) = state.provider.bundle, name.removesuffix(">").partition("<")
    kernel = state.provider.instance(bundle.generics[path], generics) if generics else bundle.kernels[name]
    return Launcher(state, kernel, schedule)


def _shape_for(loaded: Loaded, plan: grids.Plan, bound: Bound) -> Shape:
    """Gives the shape with which some code is launched, and writes the hidden extents into the arguments."""
    plan = plan.in_groups(loaded.code, bound.buffer)
    bound.buffer[len(bound.buffer) - len(plan.limits) :] = plan.limits
    return plan.for_code(loaded.code)
