"""What the tile compiler does only for Vulkan: products on cooperative matrices."""
