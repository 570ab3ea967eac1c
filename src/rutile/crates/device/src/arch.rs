//! What a kernel is being compiled for. A branch on these is settled first, so its other side may use what the target lacks.

use crate::intrinsics;

/// 80 for sm_80, and so on. The CPU device has models of Hopper's instructions, and says 90. Vulkan says 75.
pub fn compute_capability() -> u32 {
    intrinsics::architecture()
}

/// Whether the target is the CPU device.
pub fn is_cpu() -> bool {
    intrinsics::is_cpu()
}

/// Whether the target is a Vulkan device, which has none of NVIDIA's own instructions, and no promise that a block runs
/// while another waits for it.
pub fn is_vulkan() -> bool {
    intrinsics::is_vulkan()
}
