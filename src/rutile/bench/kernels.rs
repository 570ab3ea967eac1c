//! Each kernel has a twin of the same algorithm in `twins.cu`. Every index here is checked.

#[kernel]
pub fn vector_add(a: &[f32], b: &[f32], c: &mut [f32]) {
    let i = thread::index_1d();
    if i < c.len() {
        c[i] = a[i] + b[i];
    }
}

#[kernel]
#[launch_contract(domain = 1, block = (256, 1, 1))]
pub fn block_sums(values: &[f32], mut sums: DisjointSlice<f32>) {
    static mut PARTS: SharedArray<f32, 256> = SharedArray::UNINIT;
    let (i, t) = (thread::index_1d(), thread::threadIdx_x() as usize);
    unsafe { PARTS[t] = if i < values.len() { values[i] } else { 0.0 } };
    thread::sync_threads();
    let mut half = 128;
    while half > 0 {
        if t < half {
            unsafe { PARTS[t] += PARTS[t + half] };
        }
        thread::sync_threads();
        half /= 2;
    }
    if t == 0 {
        let block = thread::blockIdx_x() as usize;
        assert!(block < sums.len());
        unsafe { *sums.get_unchecked_mut(block) = PARTS[0] };
    }
}

const TILE: usize = 32;

/// `c = a * b`, all `n` by `n`, where `n` is a multiple of the tile.
#[kernel]
#[launch_contract(domain = 2, block = (32, 32, 1))]
pub fn sgemm(n: usize, a: &[f32], b: &[f32], c: &mut [f32]) {
    static mut A: SharedArray<f32, { TILE * TILE }> = SharedArray::UNINIT;
    static mut B: SharedArray<f32, { TILE * TILE }> = SharedArray::UNINIT;
    let (x, y) = (thread::threadIdx_x() as usize, thread::threadIdx_y() as usize);
    let (row, col) = (thread::index_2d_row(), thread::index_2d_col());
    let mut total = 0.0;
    for tile in 0..n / TILE {
        unsafe {
            A[y * TILE + x] = a[row * n + tile * TILE + x];
            B[y * TILE + x] = b[(tile * TILE + y) * n + col];
        }
        thread::sync_threads();
        for k in 0..TILE {
            total += unsafe { A[y * TILE + k] * B[k * TILE + x] };
        }
        thread::sync_threads();
    }
    if row < n && col < n {
        c[row * n + col] = total;
    }
}

#[derive(Clone, Copy)]
#[repr(C, align(16))]
pub struct Body {
    x: f32,
    y: f32,
    z: f32,
    mass: f32,
}

#[kernel]
pub fn nbody(bodies: &[Body], accelerations: &mut [[f32; 3]]) {
    let i = thread::index_1d();
    if i < bodies.len() {
        let own = bodies[i];
        let mut total = [0.0; 3];
        for j in 0..bodies.len() {
            let other = bodies[j];
            let (dx, dy, dz) = (other.x - own.x, other.y - own.y, other.z - own.z);
            let inverse = 1.0 / (dx * dx + dy * dy + dz * dz + 1e-4).sqrt();
            let pull = other.mass * inverse * inverse * inverse;
            total = [total[0] + dx * pull, total[1] + dy * pull, total[2] + dz * pull];
        }
        accelerations[i] = total;
    }
}
