//! The instructions of `cuda_device`, under the paths that cuda-oxide's crate of raw intrinsics gives them.
//!
//! ```
//! use cuda_device::kernel;
//! use cuda_intrinsics::sreg;
//!
//! #[kernel]
//! pub fn lanes(out: &mut [u32]) {
//!     out[cuda_device::thread::index_1d()] = sreg::lane_id();
//! }
//! ```
#![no_std]

pub use cuda_device::{async_copy, atomic, barrier, clc, cluster, debug, tcgen05, tma, warp, wgmma};
pub use cuda_device::{bf16, bf16x2, convert, dotprod, f16, f16x2, float, prmt};

/// Special registers.
pub mod sreg {
    pub use cuda_device::debug::{clock, clock64, globaltimer};
    pub use cuda_device::grid::{envreg1, envreg2};
    pub use cuda_device::shared::{dynamic_smem_size, total_smem_size};
    pub use cuda_device::thread::{blockDim_x as block_dim_x, blockDim_y as block_dim_y, blockDim_z as block_dim_z};
    pub use cuda_device::thread::{blockIdx_x as block_idx_x, blockIdx_y as block_idx_y, blockIdx_z as block_idx_z};
    pub use cuda_device::thread::{gridDim_x as grid_dim_x, gridDim_y as grid_dim_y, gridDim_z as grid_dim_z};
    pub use cuda_device::thread::{gridid, nsmid, smid, threadIdx_x as thread_idx_x};
    pub use cuda_device::thread::{threadIdx_y as thread_idx_y, threadIdx_z as thread_idx_z};
    pub use cuda_device::warp::{lane_id, nwarpid, warpid};
    pub use cuda_device::warp::{lanemask_eq, lanemask_ge, lanemask_gt, lanemask_le, lanemask_lt};
}

/// The products of a warp, and the loads and stores of their fragments.
pub mod matrix {
    pub use cuda_device::wmma::*;
    pub use {ldmatrix_x1 as ldmatrix_m8n8_x1_b16, ldmatrix_x1_trans as ldmatrix_m8n8_x1_trans_b16};
    pub use {ldmatrix_x2 as ldmatrix_m8n8_x2_b16, ldmatrix_x2_trans as ldmatrix_m8n8_x2_trans_b16};
    pub use {ldmatrix_x4 as ldmatrix_m8n8_x4_b16, ldmatrix_x4_trans as ldmatrix_m8n8_x4_trans_b16};
    pub use {stmatrix_x1 as stmatrix_m8n8_x1_b16, stmatrix_x1_trans as stmatrix_m8n8_x1_trans_b16};
    pub use {stmatrix_x2 as stmatrix_m8n8_x2_b16, stmatrix_x2_trans as stmatrix_m8n8_x2_trans_b16};
    pub use {stmatrix_x4 as stmatrix_m8n8_x4_b16, stmatrix_x4_trans as stmatrix_m8n8_x4_trans_b16};
}
