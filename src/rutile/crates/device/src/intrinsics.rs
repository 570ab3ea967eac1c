//! Functions that the compiler supplies. Its table of intrinsics knows each as `rutile.<name>`.

intrinsics! {
    safe fn thread_x() -> u32;
    safe fn thread_y() -> u32;
    safe fn thread_z() -> u32;
    safe fn block_x() -> u32;
    safe fn block_y() -> u32;
    safe fn block_z() -> u32;
    safe fn block_dim_x() -> u32;
    safe fn block_dim_y() -> u32;
    safe fn block_dim_z() -> u32;
    safe fn grid_dim_x() -> u32;
    safe fn grid_dim_y() -> u32;
    safe fn grid_dim_z() -> u32;
    safe fn global_x() -> usize;
    safe fn global_y() -> usize;
    safe fn index_1d() -> usize;
    safe fn is_2d() -> bool;
    safe fn lane() -> u32;
    safe fn cluster_x() -> u32;
    safe fn cluster_y() -> u32;
    safe fn cluster_z() -> u32;
    safe fn architecture() -> u32;
    safe fn is_cpu() -> bool;
    safe fn is_vulkan() -> bool;

    unsafe fn instruction(name: &[crate::instruction::Piece], operands: *const u8, results: *mut u8);
    safe fn unroll(factor: u32);
    safe fn freeze(word: core::mem::MaybeUninit<u32>) -> u32;
    safe fn exit_if_panicked();

    safe fn sync_threads();
    safe fn sync_warp(mask: u32);
    safe fn shuffle_idx(mask: u32, value: u32, lane: u32) -> u32;
    safe fn shuffle_bfly(mask: u32, value: u32, lanes: u32) -> u32;
    safe fn shuffle_up(mask: u32, value: u32, delta: u32) -> u32;
    safe fn shuffle_down(mask: u32, value: u32, delta: u32) -> u32;
    safe fn ballot(mask: u32, predicate: bool) -> u32;

    safe fn fence(scope: u32);
    unsafe fn atomic_16(operation: u32, scope: u32, ordering: u32, address: *mut u16, value: u16) -> u16;
    unsafe fn atomic_32(operation: u32, scope: u32, ordering: u32, address: *mut u32, value: u32) -> u32;
    unsafe fn atomic_64(operation: u32, scope: u32, ordering: u32, address: *mut u64, value: u64) -> u64;
    unsafe fn compare_exchange_32(scope: u32, ordering: u32, address: *mut u32, current: u32, new: u32) -> u32;
    unsafe fn compare_exchange_64(scope: u32, ordering: u32, address: *mut u64, current: u64, new: u64) -> u64;

    safe fn shared_storage(size: usize, alignment: usize, is_fresh: bool, has_niche: bool, kind: fn()) -> *mut u8;
    safe fn dynamic_shared(alignment: usize) -> *mut u8;
    safe fn dynamic_shared_size() -> u32;

    safe fn f16_to_f32(bits: u16) -> f32;
    safe fn f32_to_f16(value: f32) -> u16;
    safe fn f32_to_bf16(value: f32) -> u16;

    safe fn printf(arguments: core::fmt::Arguments<'_>);
}

/// The address that marks the initialiser of a shared static. The alignment that it asks for is added to it.
#[cfg(rutile_device)]
pub const SHARED_MARKER: *const u8 = {
    unsafe extern "Rust" {
        #[link_name = "rutile.shared"]
        static MARKER: u8;
    }
    &raw const MARKER
};
#[cfg(not(rutile_device))]
pub const SHARED_MARKER: *const u8 = core::ptr::null();

/// Which threads an atomic or a fence orders memory for.
pub mod scope {
    pub const BLOCK: u32 = 0;
    pub const DEVICE: u32 = 1;
    pub const SYSTEM: u32 = 2;
}
