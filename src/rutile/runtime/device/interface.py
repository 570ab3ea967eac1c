"""The `Device` protocol: all that launchers, arrays and the autotuner ask of the CPU device or of a GPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from rutile.bundle.model import Code, Descriptor, Kernel
from rutile.bundle.rules import Shape
from rutile.runtime.device.bound import Bound
from rutile.runtime.device.grids import Plan
from rutile.runtime.device.loaded import Loaded, Statics
from rutile.runtime.device.reports import Mailbox


class Mode(NamedTuple):
    """Which code a device runs, under the settings of one launch."""

    targets: tuple[str, ...]
    """The targets whose code it can run, best first."""
    runs_aligned_simt: bool
    """Whether it runs the `aligned` variant of a SIMT kernel. A Tile kernel's variants run on every device."""
    check: bool = False
    """Whether the code runs under the checker."""


Span = tuple[int, int]
"""An address, and the address after the last byte."""


class Allocation:
    """Memory on a device, which is freed when this object is dropped."""

    is_used = False
    """Whether any work that may still run has been given its address."""
    is_lent = False
    """Whether another library has been given its address."""
    on_use: Callable[[Allocation, Span], None] | None = None
    """What must be told before a part is used, once the memory has been in a copy that runs beside kernels."""

    def __init__(self, address: int, storage: Any = None) -> None:
        self.address = address
        self._storage = storage
        self.history: dict[tuple[Span, int | None], Any] = {}
        """When each thread last used each part, as `on_use` notes it."""


class DescribedTensor(NamedTuple):
    """A tensor that TMA reaches, with its axes in the descriptor's order."""

    descriptor: Descriptor
    address: int
    extents: list[int]
    strides: list[int]
    """The stride of each axis, in bytes."""


class Copy(NamedTuple):
    """A copy of bytes within a device's memory."""

    destination: int
    source: int
    size: int


Stopwatch = Callable[[Sequence[Copy], Callable[[], object]], float]
"""Makes some copies, then runs a launch, and gives the seconds that the launch alone took."""


class Prepared(Protocol):
    """A launch that is ready. Calling it runs it, as often as wanted."""

    @property
    def loaded(self) -> Loaded: ...

    @property
    def shape(self) -> Shape: ...

    def __call__(self) -> None: ...


class Device(Protocol):
    """Something that runs kernels. `cuda.Gpu`, `vulkan.VulkanGpu` and `cpu.Cpu` implement it."""

    number: int
    """As `naming.py` gives it."""

    def model(self) -> str:
        """Names the kind of device. Devices of one kind share their tuning results."""

    # Launches, in the order of their steps.

    def mode(self, check: bool | None) -> Mode:
        """Says which code to run now. If `check` is None, the environment decides on the checker."""

    def load(self, kernel: Kernel, code: Code, blob: bytes, statics: Statics, scheduler: Callable[[], bytes]) -> Loaded:
        """Loads code, or finds it loaded. `scheduler` gives the library that runs threads on a CPU."""

    def local_bytes(self, loaded: Loaded) -> int:
        """Gives the memory that each thread uses for what does not fit in its registers, or 0 if that is unknown."""

    def with_best_block(self, loaded: Loaded, plan: Plan, arguments: bytes) -> Plan:
        """Gives an inferred SIMT launch the block that uses this device best."""

    def fitted(self, loaded: Loaded, shape: Shape) -> Shape:
        """Limits the grid of persistent code to the blocks that should run at once."""

    def bind_launch(self, loaded: Loaded, shape: Shape, bound: Bound, mode: Mode) -> Prepared:
        """Makes a launch of the code ready."""

    def stopwatch(self, kernel: str, bound: Bound) -> Stopwatch:
        """Waits for earlier work on the arrays, and gives a function that times launches on them."""

    # Memory.

    def allocate(self, size: int, zeroed: bool = False) -> Allocation:
        """Allocates bytes at a multiple of 256."""

    def copy_to_host(self, host_address: int, address: int, size: int) -> None:
        """Copies bytes to the host after all launches so far, and raises a pending `KernelPanic`."""

    def copy_from_host(self, address: int, host_address: int, size: int) -> None:
        """Copies bytes from the host after the launches on Rutile's own arrays, and waits for the copy."""

    def allocate_pinned(self, size: int) -> Allocation:
        """Allocates host memory for copies that run beside kernels."""

    def start_copy(self, allocation: Allocation, part: Span, host: Any, is_upload: bool) -> Callable[[], None]:
        """Starts a copy from or to a contiguous NumPy array, after the work on either side.

        Gives a function that waits for the copy, and raises a pending `KernelPanic`.
        """

    def encode_descriptor(self, tensor: DescribedTensor) -> bytes:
        """Encodes a TMA descriptor in the form that this device reads."""


class Arguments(Protocol):
    """A launch's packed arguments, which a fast path changes in place."""

    data: Any
    pointers: Any
    """What `launch_kernel` takes for them."""
    descriptors: int
    """The address of the first TMA descriptor."""


class QueuedDevice(Device, Protocol):
    """A device whose launches return before they have run, which is any but the CPU. The fast paths serve these."""

    name: str
    multiprocessors: int
    max_shared_bytes: int
    mailbox: Mailbox
    needs_attention: bool

    @property
    def launch_kernel(self) -> Callable[[Any, Any, Any, None], int]:
        """Enqueues a launch, given its configuration, its function and its arguments. Gives 0 if it did."""

    def configuration(self, loaded: Loaded, shape: Shape, stream: int) -> Any:
        """Describes launches of one shape for `launch_kernel`."""

    def argument_buffer(self, loaded: Loaded, arguments: bytes | bytearray) -> Arguments: ...

    def synchronize(self) -> None:
        """Waits for all work, shows what kernels printed, and raises a pending `KernelPanic`."""
