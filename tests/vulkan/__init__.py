"""Vulkan targets, and the Vulkan device."""
