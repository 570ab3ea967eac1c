//! Kernels for Blackwell, which the tests can only assemble, and its descriptors, which any device can compute.

use cuda_device::{clc::*, tcgen05::*, wmma::*};

/// Multiplies 128 x 16 by 16 x 64 halves, which are already laid out in squares of 8 x 8.
#[kernel]
#[launch_bounds(128)]
pub unsafe fn product(factors: &[u16], out: &mut [[u32; 64]]) {
    static mut FACTORS: SharedArray<u16, 3072, 128> = SharedArray::UNINIT;
    static mut SLOT: SharedArray<u32, 1> = SharedArray::UNINIT;
    static mut DONE: Barrier = Barrier::UNINIT;
    let rank = thread::threadIdx_x() as usize;
    (rank..3072).step_by(128).for_each(|i| FACTORS[i] = factors[i]);
    if rank == 0 {
        barrier::mbarrier_init(&raw mut DONE, 1);
    }
    barrier::fence_proxy_async_shared_cta();
    let totals = TmemGuard::<TmemUninit, 64>::from_static(&raw mut SLOT[0]).alloc();
    if rank == 0 {
        let [a, b] = [(0, 128), (2048, 64)].map(|(start, rows)| {
            let address = cuda_device::shared::cvta_generic_to_shared_offset((&raw const FACTORS[start]).cast());
            Tcgen05SmemDescriptor::for_k_major(address, rows, 16, 2, Tcgen05SwizzleMode::None).raw()
        });
        let shape = Tcgen05InstructionDescriptor::builder().shape(Tcgen05MmaShape::M128_N64).build();
        tcgen05_mma_f16(totals.raw_address(), a, b, shape.raw(), false);
        tcgen05_commit((&raw mut DONE).cast());
    }
    barrier::mbarrier_wait_parity(&raw const DONE, 0);
    tcgen05_fence_after_thread_sync();
    let row = tcgen05_ld_32x32b_x64_raw(totals.raw_address() + (warp::warp_id() * 32 << 16));
    tcgen05_load_wait();
    out[rank] = row.to_array();
    totals.dealloc();
}

#[kernel]
#[cluster_launch(2)]
pub unsafe fn pair(map: *const TmaDescriptor, d: u32, a: u64, b: u64) {
    static mut STAGE: SharedArray<u8, 1024, 128> = SharedArray::UNINIT;
    static mut FULL: Barrier = Barrier::UNINIT;
    tcgen05_alloc_cg2((&raw mut STAGE).cast(), 32);
    tcgen05_relinquish_alloc_permit_cg2();
    tma::cp_async_bulk_tensor_2d_g2s_multicast_cg2(&raw mut STAGE[0], map, 0, 64, &raw mut FULL, 1);
    tcgen05_cp_32x128b_warpx4_cg2(d + 16, a);
    tcgen05_mma_scaled_shared::<3, 2>(d, a, b, 0, true, d + 16, d + 20);
    tcgen05_commit_multicast_cg2((&raw mut FULL).cast(), 3);
    tcgen05_st_16x32bx2_x2_unpack16::<8>(d, tcgen05_ld_16x32bx2_x2_pack16::<4>(d));
    tcgen05_dealloc_cg2(d, 32);
}

#[kernel]
pub unsafe fn steals(out: &mut [u32]) {
    static mut RESPONSE: SharedArray<u64, 2, 16> = SharedArray::UNINIT;
    static mut LANDED: Barrier = Barrier::UNINIT;
    barrier::mbarrier_init(&raw mut LANDED, 1);
    barrier::mbarrier_arrive_expect_tx(&raw const LANDED, 1, 16);
    clc_try_cancel((&raw mut RESPONSE).cast(), &raw mut LANDED);
    barrier::mbarrier_wait_parity(&raw const LANDED, 0);
    if clc_query_is_canceled(RESPONSE[0], RESPONSE[1]) == 1 {
        out[clc_query_get_first_ctaid_x(RESPONSE[0], RESPONSE[1]) as usize] = 1;
    }
}

#[kernel]
pub unsafe fn scaled(a: &[[u32; 4]], b: &[[u32; 2]], scales: &[u32], out: &mut [[f32; 4]]) {
    let lane = warp::lane_id() as usize;
    let (a, b, scales) = (a[lane], b[lane], Scales { bytes: scales[lane], byte: 0, lanes: 1 });
    let total = mma_m16n8k32_f32_e2m1_e3m2([0.0; 4], a, b);
    let total = mma_m16n8k32_scaled_f32_e4m3_e2m1_ue8m0(total, a, b, scales, scales);
    let total = mma_m16n8k64_scaled_f32_e2m1_e2m1_ue4m3(total, a, b, scales, scales);
    out[lane] =
        mma_sp_ordered_metadata_m16n8k128_scaled_f32_e2m1_e2m1_ue8m0(total, a, a, 0x4444_4444, 0, scales, scales);
}

#[kernel]
pub unsafe fn snippet() {
    ptx_asm!("tcgen05.fence::before_thread_sync;", clobber("memory"));
}

#[kernel]
pub unsafe fn descriptors(out: &mut [u64]) {
    let product = Tcgen05InstructionDescriptor::builder().m(64).n(136).a_type(Tcgen05ElementType::BF16);
    let product = product.accumulator_type(Tcgen05AccumulatorType::F16).sparse(true).negate_b(true).transpose_a(true);
    out[0] = product.b_reuse_shift(2).build().raw().into();
    out[1] = Tcgen05InstructionDescriptor::new_tf32().raw().into();
    out[2] = Tcgen05SmemDescriptor::from_bytes(0x4_0400, 32, 1024, Tcgen05SwizzleMode::Swizzle64B).raw();
    out[3] = Tcgen05SmemDescriptor::builder().base_offset(5).leading_dim_absolute(true).build().raw();
}
