//! Memory fences. Each orders this thread's earlier accesses before its later ones, as seen from a scope.

use crate::intrinsics::{fence, scope};

/// A fence for the threads of this block.
pub fn threadfence_block() {
    fence(scope::BLOCK);
}

/// A fence for all threads on this device.
pub fn threadfence() {
    fence(scope::DEVICE);
}

/// A fence for all devices and the host.
pub fn threadfence_system() {
    fence(scope::SYSTEM);
}
