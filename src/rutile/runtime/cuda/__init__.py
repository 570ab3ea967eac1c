"""The device of an NVIDIA GPU. Importing it does not start CUDA."""

from rutile.runtime.cuda.gpu import Gpu, GpuLaunch, device, started

__all__ = ["Gpu", "GpuLaunch", "device", "started"]
