//! CUDA's positions. A workgroup has one axis, and a wide grid is several dispatches.

unsafe extern "Rust" {
    #[link_name = "rutile.spirv.builtin"]
    safe fn builtin(which: u32, component: u32) -> u32;
    #[link_name = "rutile.spirv.specialized"]
    safe fn specialized(id: u32) -> u32;
    #[link_name = "rutile.spirv.pushed.i32"]
    safe fn pushed(offset: u32) -> u32;
    #[link_name = "rutile.spirv.clock"]
    safe fn clock() -> u64;
}

const WORKGROUPS: u32 = 24;
const WORKGROUP: u32 = 26;
const LOCAL_INVOCATION: u32 = 27;
const SUBGROUP_INVOCATION: u32 = 41;

/// The thread's number in its block.
pub(super) fn rank() -> u32 {
    builtin(LOCAL_INVOCATION, 0)
}

pub(super) fn threads() -> u32 {
    specialized(0)
}

pub(super) fn subgroup_lane() -> u32 {
    builtin(SUBGROUP_INVOCATION, 0)
}

fn extent(axis: u32) -> core::num::NonZeroU32 {
    // SAFETY: a block has at least one thread along each axis.
    unsafe { core::num::NonZeroU32::new_unchecked(specialized(1 + axis)) }
}

// The driver folds each test of the block's shape, when it makes a pipeline.
routines! {
    fn vulkan_thread_x() -> u32 {
        if extent(0).get() == threads() { rank() } else { rank() % extent(0) }
    }

    fn vulkan_thread_y() -> u32 {
        if extent(2).get() == 1 { rank() / extent(0) } else { rank() / extent(0) % extent(1) }
    }

    fn vulkan_thread_z() -> u32 {
        if extent(2).get() == 1 { 0 } else { rank() / extent(0) / extent(1) }
    }

    fn vulkan_block_dim_x() -> u32 { extent(0).get() }
    fn vulkan_block_dim_y() -> u32 { extent(1).get() }
    fn vulkan_block_dim_z() -> u32 { extent(2).get() }
    fn vulkan_block_x() -> u32 { builtin(WORKGROUP, 0).wrapping_add(pushed(12)) }
    fn vulkan_block_y() -> u32 { builtin(WORKGROUP, 1) }
    fn vulkan_block_z() -> u32 { builtin(WORKGROUP, 2) }
    fn vulkan_grid_dim_x() -> u32 { pushed(8) }
    fn vulkan_grid_dim_y() -> u32 { builtin(WORKGROUPS, 1) }
    fn vulkan_grid_dim_z() -> u32 { builtin(WORKGROUPS, 2) }
    fn vulkan_lane() -> u32 { rank() % 32 }
    fn vulkan_warpid() -> u32 { rank() / 32 }
    fn vulkan_clock() -> u32 { clock() as u32 }
    fn vulkan_clock64() -> u64 { clock() }
    fn vulkan_dynamic_shared_size() -> u32 { specialized(4) }
}
