"""The device of any maker's GPU, through the system's Vulkan driver. Importing it does not start Vulkan."""

from rutile.runtime.vulkan.gpu import VulkanGpu, VulkanLaunch, device, started

__all__ = ["VulkanGpu", "VulkanLaunch", "device", "started"]
