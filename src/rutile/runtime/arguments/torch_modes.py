"""Finds out whether PyTorch is tracing or transforming a program, so that it must see each operation on a tensor.

A launch goes past PyTorch's dispatcher. These questions have no public answers, so they use private names.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from rutile.errors import LaunchError
from rutile.runtime.device import notices

if TYPE_CHECKING:
    from rutile.bundle.signature import Parameter
    from rutile.runtime.device.bound import Array

_HARMLESS_MODES = ("torch.utils._device", "rutile.frameworks.torch_traces")


@functools.cache
def interception_test() -> Callable[[], Any]:
    """Gives a quick test for a dispatch mode, a tracer, a transform or forward mode. PyTorch must be imported."""
    torch = sys.modules["torch"]
    count_modes, is_tracing = torch._C._len_torch_dispatch_stack, torch._C._is_tracing
    is_transforming = torch._C._are_functorch_transforms_active
    forward_ad, dispatch = torch.autograd.forward_ad, torch.utils._python_dispatch

    def is_intercepting() -> Any:
        return (
            count_modes()
            or dispatch._is_in_torch_dispatch_mode  # The modes that come before the dispatcher are not counted.
            or is_tracing()
            or is_transforming()
            or forward_ad._current_level >= 0
        )

    return is_intercepting


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Inside `torch.compile`, gives a function that runs as it is written. Dynamo would rewrite its calls of NumPy."""
    if "torch._dynamo" not in sys.modules:
        return function
    torch = sys.modules["torch"]
    is_compiled = torch.compiler.is_dynamo_compiling() or torch._C._dynamo.eval_frame.get_eval_frame_callback()
    return torch.compiler.disable(function) if is_compiled else function


def has_function_mode() -> bool:
    """Says whether a function mode is active, other than Rutile's own and the one that sets the default device."""
    torch = sys.modules["torch"]
    if not torch._C._is_torch_function_mode_enabled():
        return False
    modes = torch.overrides._get_current_function_mode_stack()
    return any(type(mode).__module__ not in _HARMLESS_MODES for mode in modes)


def has_tangent(tensor: Any) -> bool:
    """Says whether a tensor is dual. Inside the `forward` of a `torch.autograd.Function`, none is."""
    torch = sys.modules["torch"]
    forward_ad = torch.autograd.forward_ad
    if forward_ad._current_level < 0 or not torch._C._is_fwd_grad_enabled():
        return False
    return forward_ad.unpack_dual(tensor).tangent is not None


def has_memory(tensor: Any) -> bool:
    """Says whether a tensor's elements are at its address, which is not so for a fake tensor or a wrapper."""
    torch = sys.modules["torch"]
    if isinstance(tensor, torch._subclasses.FakeTensor):
        return False
    try:
        # A view of a wrapper gives its offset as its address.
        return not tensor.numel() or bool(tensor.data_ptr() > tensor.storage_offset() * tensor.element_size())
    except RuntimeError:
        return False


def check_launch(title: str, arrays: Iterable[tuple[Parameter, Array]]) -> None:
    """Refuses a launch on tensors if PyTorch would go wrong by missing it."""
    if "torch" not in sys.modules:
        return
    tensors = [(parameter.name, array.owner) for parameter, array in arrays if array.library == "torch"]
    if not tensors or not interception_test()():
        return
    if tracer := _active_tracer():
        raise LaunchError(
            f"{title} is launched while {tracer} is tracing, and the graph would leave it out: use `rutile.torch_op`"
        )
    for name, tensor in tensors:
        if has_tangent(tensor):
            raise LaunchError(
                f"{title}: parameter `{name}` got a dual tensor, whose tangent a launch would ignore: "
                "launch it from a `torch.autograd.Function` that has a `jvp`"
            )
    if (mode := sys.modules["torch"].utils._python_dispatch._get_current_dispatch_mode()) is not None:
        notices.warn(f"{title} is launched unseen by the dispatch mode {type(mode).__name__}: use `rutile.torch_op`")


def _active_tracer() -> str | None:
    torch = sys.modules["torch"]
    proxy = torch._C._TorchDispatchModeKey.PROXY
    if torch._C._get_dispatch_mode(proxy) or torch._ops._get_dispatch_mode_pre_dispatch(proxy):
        return "`make_fx` or `torch.export`"
    # This tracer keeps a `torch.autograd.Function` as a call of Python, and forward mode is off inside one.
    is_in_function = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
    if torch._C._is_tracing() and not is_in_function:
        return "`torch.jit.trace`"
    return None
