"""The back end for Vulkan. `shader.py` lists its steps."""
