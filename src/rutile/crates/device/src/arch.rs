//! What a kernel is being compiled for. A branch on these is settled first, so its other side may use what the target lacks.

use crate::intrinsics;

/// 80 for sm_80, and so on. The CPU device has models of Hopper's instructions, and says 90.
pub fn compute_capability() -> u32 {
    intrinsics::architecture()
}

/// Whether the target is the CPU device.
pub fn is_cpu() -> bool {
    intrinsics::is_cpu()
}
