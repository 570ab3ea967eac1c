//! Tensor cores. The tests lay out the fragments and the shared memory.

use cuda_device::wgmma::*;
use cuda_device::wmma::*;

#[kernel]
pub unsafe fn warp_product(kind: u32, a: &[[u32; 4]], b: &[[u32; 2]], c: &mut [[u32; 4]]) {
    let lane = warp::lane_id() as usize;
    let (a, b, floats, integers) = (a[lane], b[lane], c[lane].map(f32::from_bits), c[lane].map(|bits| bits as i32));
    let (short_a, short_b) = ([a[0], a[1]], [b[0]]);
    c[lane] = unsafe {
        match kind {
            0 => mma_m16n8k16_f32_f16(floats, a, b).map(f32::to_bits),
            1 => mma_m16n8k16_f32_bf16(floats, a, b).map(f32::to_bits),
            2 => mma_m16n8k8_f32_tf32(floats, a, b).map(f32::to_bits),
            3 => mma_m16n8k8_f32_f16(floats, short_a, short_b).map(f32::to_bits),
            4 => mma_m16n8k8_f32_bf16(floats, short_a, short_b).map(f32::to_bits),
            5 => mma_m16n8k4_f32_tf32(floats, short_a, short_b).map(f32::to_bits),
            6 => mma_m16n8k32_f32_e4m3_e5m2(floats, a, b).map(f32::to_bits),
            7 => mma_m16n8k32_s32_s8(integers, a, b).map(i32::cast_unsigned),
            _ => mma_m16n8k16_s32_u8_s8(integers, short_a, short_b).map(i32::cast_unsigned),
        }
    };
}

#[kernel]
pub unsafe fn double_product(a: &[f64], b: &[f64], c: &mut [[f64; 2]]) {
    let lane = warp::lane_id() as usize;
    c[lane] = unsafe { mma_m8n8k4_f64(c[lane], a[lane], b[lane]) };
}

/// `x` is four matrices of 8 x 8.
#[kernel]
pub unsafe fn fragments(x: &[[u32; 4]], loaded: &mut [[u32; 8]], stored: &mut [[[u32; 4]; 2]]) {
    static mut ROWS: SharedArray<[u32; 4], 32, 16> = SharedArray::UNINIT;
    let lane = warp::lane_id() as usize;
    unsafe {
        ROWS[lane] = x[lane];
        warp::sync_mask(u32::MAX);
        let row = (&raw mut ROWS).cast::<u32>().add(4 * lane);
        let (all, turned, first) = (ldmatrix_x4(row), ldmatrix_x2_trans(row), ldmatrix_x1(row));
        loaded[lane] = [all[0], all[1], all[2], all[3], turned[0], turned[1], first, movmatrix_trans_b16(all[3])];
        warp::sync_mask(u32::MAX);
        stmatrix_x4_trans(row, all);
        warp::sync_mask(u32::MAX);
        stored[lane][0] = ROWS[lane];
        warp::sync_mask(u32::MAX);
        stmatrix_x2(row, [all[2], all[3]]);
        warp::sync_mask(u32::MAX);
        stored[lane][1] = ROWS[lane];
    }
}

/// Runs a product twice, of which the first replaces the totals.
unsafe fn twice<A: Element, B: Element<Kin = A::Kin, Total = A::Total>, const COUNT: usize>(
    start: A::Total,
    a: impl Operand,
    b: impl Operand,
    out: &mut [u32],
) {
    let mut totals = [start; COUNT];
    hold(&mut totals);
    wgmma_fence();
    unsafe {
        mma::<A, B, COUNT>(&mut totals, a, b, false);
        mma::<A, B, COUNT>(&mut totals, a, b, true);
    }
    wgmma_commit_group();
    wgmma_wait_group::<0>();
    hold(&mut totals);
    unsafe { out.as_mut_ptr().cast::<[A::Total; COUNT]>().add(thread::threadIdx_x() as usize).write(totals) };
}

/// `image` has A in its first 8 KiB, and B after that. `offsets` are the leading one, the stride and the swizzle.
#[kernel]
#[launch_bounds(128)]
pub unsafe fn group_product(kind: u32, image: &[u32], offsets: [u32; 3], registers: &[[u32; 4]], out: &mut [u32]) {
    static mut OPERANDS: SharedArray<u32, 4096, 1024> = SharedArray::UNINIT;
    let (t, [leading, stride, swizzle]) = (thread::threadIdx_x() as usize, offsets);
    unsafe {
        (t..4096).step_by(128).for_each(|i| OPERANDS[i] = image[i]);
        barrier::fence_proxy_async_shared_cta();
        thread::sync_threads();
        let [a, b] = [0, 8192]
            .map(|at| matrix_descriptor((&raw const OPERANDS).cast::<u8>().add(at), leading, stride, swizzle & 0xe0));
        match kind {
            0 => twice::<f16, f16, 4>(7.0, a, b, out),
            1 => twice::<bf16, bf16, 20>(7.0, registers[t], b, out),
            2 => twice::<bf16, bf16, 32>(7.0, Transposed(a), Transposed(b), out),
            3 => twice::<Tf32, Tf32, 12>(7.0, a, b, out),
            4 => twice::<E4m3, E5m2, 124>(7.0, a, b, out),
            5 => twice::<u8, i8, 24>(7, registers[t], b, out),
            _ => {
                let mut totals = zero_accumulator();
                wgmma_fence();
                wgmma_mma_m64n64k16_f32_bf16(&mut totals, a, b);
                wgmma_mma_m64n64k16_f32_bf16(&mut totals, a, b);
                wgmma_commit_group();
                wgmma_wait_group::<0>();
                out.as_mut_ptr().cast::<Acc64x64>().add(t).write(totals);
            }
        }
    }
}
