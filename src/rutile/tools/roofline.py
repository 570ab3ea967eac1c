"""Times a user's own kernel for `rutile bench`, and compares it with the device's measured limits."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import rutile
from rutile.bundle.instances import find_instance, split_schedule
from rutile.bundle.model import Options
from rutile.errors import LaunchError, SetupError
from rutile.loading.api import open_source
from rutile.loading.cached import Cached, Source
from rutile.runtime.arguments import devices
from rutile.runtime.launch.launcher import Launcher
from rutile.runtime.launch.state import ModuleState
from rutile.tools import inputs, timing


class Shape(NamedTuple):
    """A launch's shape, as the options of the command line give it."""

    grid: str | None
    block: str | None
    shared_bytes: int | None


def run(path: Path, name: str, values: Sequence[str], shape: Shape, moved: str | None, operations: str | None) -> None:
    """Times a kernel, and prints its rates against those of a copy and of a matmul, as in a roofline model.

    `moved` and `operations` are the bytes and the floating-point operations of one launch.
    """
    kernel = _find(path, name)
    arguments, launch = list(_arguments(kernel, values)), _with_shape(kernel, shape)
    size = sum(getattr(each, "nbytes", 0) for each in arguments) if moved is None else inputs.count("--bytes", moved)
    flops = 0 if operations is None else inputs.count("--flops", operations)
    meter = timing.meter()
    launch(*arguments)
    rutile.synchronize()
    times = meter.times(functools.partial(launch, *arguments))
    low, seconds, high = statistics.quantiles(times, n=4)
    print(f"{kernel.name} on {meter.name}")
    if shapes := [f"{name} {'x'.join(map(str, each.shape))}" for name, each in _arrays(kernel, arguments)]:
        print(f"  arrays      {', '.join(shapes)}")
    middle = f"half took {low * 1e6:,.1f} to {high * 1e6:,.1f}"
    print(f"  time        {seconds * 1e6:,.1f} µs, the median of {len(times)}; {middle}")
    floors = {"memory": size / (bandwidth := meter.bandwidth())}
    share = f"{floors['memory'] / seconds:.0%} of a copy's {bandwidth / 1e9:,.1f}"
    print(f"  memory      {size / seconds / 1e9:,.1f} GB/s, {share}{'' if moved else '; each array counts once'}")
    if operations is not None:
        rate, kind = meter.matrix_rate()
        floors["arithmetic"] = flops / rate
        share = f"{flops / rate / seconds:.0%} of a matrix product's {rate / 1e12:,.4g} in {kind}"
        print(f"  arithmetic  {flops / seconds / 1e12:,.4g} TFLOP/s, {share}")
        limit = max(floors, key=floors.__getitem__)
        print(f"  floor       {floors[limit] * 1e6:,.1f} µs, set by {limit}")


def _find(path: Path, name: str) -> Launcher:
    """Finds the one kernel or generic instance that a name, with any schedule, stands for."""
    source, (name, schedule) = open_source(path), split_schedule(name)
    provider = Cached(source, Options()) if isinstance(source, Source) else source
    bundle = provider.bundle
    found = [kernel for kernel in bundle.kernels.values() if f"::{kernel.name}".endswith(f"::{name}")]
    if "<" in name:
        found = [provider.instance(*find_instance(bundle.generics, name, bundle.source))]
    if len(found) != 1:
        generics = (f"{generic.name}<{', '.join(generic.generics)}>" for generic in bundle.generics.values())
        raise SetupError(f"name one kernel of {path}: {', '.join([*bundle.kernels, *generics]) or 'it has none'}")
    if str(schedule) and not found[0].launch.tiled:
        raise SetupError(f"`{name}` is no Tile kernel, so it takes no schedule")
    return Launcher(ModuleState(provider, devices.parse(None), False), found[0], schedule)


def _with_shape(kernel: Launcher, shape: Shape) -> Callable[..., None]:
    """Applies the launch's shape, if the options give one."""
    if shape == (None, None, None):
        return kernel
    if kernel._kernel.launch.tiled:
        if not shape.grid or shape.block is not None or shape.shared_bytes is not None:
            raise LaunchError("a Tile kernel takes only --grid")
        return kernel[inputs.sizes("--grid", shape.grid)]
    if not shape.grid or not shape.block:
        raise LaunchError("give both --grid and --block, or neither")
    grid, block = inputs.sizes("--grid", shape.grid), inputs.sizes("--block", shape.block)
    return kernel[grid, block] if shape.shared_bytes is None else kernel[grid, block, shape.shared_bytes]


def _arguments(kernel: Launcher, values: Sequence[str]) -> Iterator[Any]:
    """Makes the kernel's arguments from words such as `a=2.0` and `x=4096x4096`."""
    given, parameters = dict(value.partition("=")[::2] for value in values), kernel._kernel.parameters
    if part := next((parameter.part for parameter in parameters if parameter.part), None):
        raise LaunchError(f"`{part.path[0]}: {part.spelling}` holds several arrays, which a command line cannot give")
    if len(given) != len(values) or given.keys() != {parameter.name for parameter in parameters}:
        wanted = (f"{p.name}={'VALUE' if p.kind == 'value' else 'SHAPE'}" for p in parameters)
        raise LaunchError(f"{repr(kernel)[1:-1]} takes: {' '.join(wanted)}")
    generator = np.random.default_rng(0)
    for parameter in parameters:
        text = given[parameter.name]
        if parameter.kind == "value":
            yield inputs.value(parameter.name, text)
        elif parameter.optional and text == "None":
            yield None
        else:
            yield rutile.to_device(inputs.array(parameter, text, generator))


def _arrays(kernel: Launcher, arguments: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    for parameter, argument in zip(kernel._kernel.parameters, arguments, strict=True):
        if parameter.kind != "value" and argument is not None:
            yield parameter.name, argument
