//! The SIMT kernels of the conformance suite. `simt.py` says what each must give.

use core::sync::atomic::{AtomicU32, Ordering};

#[kernel]
pub fn axpy(a: f32, x: &[f32], y: &mut [f32]) {
    let i = thread::index_1d();
    if i < x.len() {
        y[i] += a * x[i];
    }
}

#[kernel]
pub fn integers(a: &[u32], b: &[u32], out: &mut [[u32; 10]]) {
    let i = thread::index_1d();
    let (a, b) = (a[i], b[i]);
    out[i] = [
        a.wrapping_mul(b),
        a / (b >> 12 | 1),
        (a as i32 % ((b >> 20) as i32 + 1)) as u32,
        (a as i32 >> (b & 31)) as u32,
        a.rotate_left(b),
        a.count_ones(),
        (a >> (b & 31)).leading_zeros(),
        a.saturating_add(b),
        (a as u8).wrapping_mul(b as u8).into(),
        (a as i16).saturating_sub(b as i16) as u32,
    ];
}

#[kernel]
pub fn wide_integers(a: &[u64], b: &[u64], out: &mut [[u64; 4]]) {
    let i = thread::index_1d();
    let (a, b) = (a[i], b[i]);
    let product = u128::from(a) * u128::from(b);
    out[i] = [product as u64, (product >> 64) as u64, a / (b >> 24 | 1), (product % u128::from(a ^ b | 1)) as u64];
}

#[kernel]
pub fn rounding(a: &[f32], b: &[f32], out: &mut [[f32; 9]]) {
    let i = thread::index_1d();
    let (a, b) = (a[i], b[i]);
    let (half, brain) = (f16::from_f32(a).to_f32(), bf16::from_f32(a).to_f32());
    out[i] =
        [a + b, a * b, a / b, a.abs().sqrt(), a.floor(), a.round_ties_even(), (a * 1e8) as i32 as f32, half, brain];
}

macro_rules! functions {
    ($x:expr) => {{
        let (x, size) = ($x, $x.abs());
        [x.exp(), size.ln(), x.sin(), x.cos(), x.tan(), x.tanh(), x.atan(), size.powf(1.25), x.cbrt(), x.exp_m1()]
    }};
}

#[kernel]
pub fn functions_f32(x: &[f32], out: &mut [[f32; 10]]) {
    let i = thread::index_1d();
    out[i] = functions!(x[i]);
}

#[kernel]
pub fn functions_f64(x: &[f64], out: &mut [[f64; 10]]) {
    let i = thread::index_1d();
    out[i] = functions!(x[i]);
}

enum Shape {
    Point,
    Square(u32),
    Box { width: u32, height: u32 },
}

#[kernel]
pub fn ordinary_rust(rows: &[[u32; 8]], out: &mut [[u32; 2]]) {
    let i = thread::index_1d();
    let mut row = rows[i];
    for end in 1..row.len() {
        let place = row[..end].iter().position(|&each| each > row[end]).unwrap_or(end);
        (place..end).rev().for_each(|k| row.swap(k, k + 1));
    }
    let shape = match row[0] % 3 {
        0 => Shape::Point,
        1 => Shape::Square(row[1]),
        _ => Shape::Box { width: row[2], height: row[3] },
    };
    let area = match shape {
        Shape::Point => 0,
        Shape::Square(side) => side * side,
        Shape::Box { width, height } => width * height,
    };
    out[i] = [row[row[7] as usize % 8], area];
}

#[kernel]
pub fn transpose(x: View2D<f32>, mut out: ViewMut2D<f32>) {
    let (row, col) = (thread::index_2d_row(), thread::index_2d_col());
    if row < out.rows() && col < out.cols() {
        out[(row, col)] = x[(col, row)];
    }
}

#[kernel]
#[launch_contract(domain = 1, block = (128, 1, 1))]
pub fn warps(x: &[u32], out: &mut [[u32; 7]]) {
    let i = thread::index_1d();
    let x = x[i];
    let (other, lower, higher) = (warp::shuffle_xor(x, 5), warp::shuffle_up(x, 3), warp::shuffle_down(x, 2));
    let total = warp::reduce_sum_f32(x as f32) as u32;
    out[i] = [warp::lane_id(), warp::shuffle(x, 7), other, lower, higher, warp::ballot(x % 2 == 1), total];
}

#[kernel]
#[launch_contract(domain = 1, block = (256, 1, 1))]
pub fn reverse_blocks(x: &[u32], out: &mut [u32]) {
    let (i, rank, held) = (thread::index_1d(), block::rank() as usize, shared!([u32; 256]));
    held[rank] = x[i];
    thread::sync_threads();
    out[i] = held[255 - rank];
}

#[kernel]
#[launch_contract(domain = 1, block = (80, 1, 1))]
pub fn block_sums(x: &[u32], out: &mut [[u32; 2]]) {
    let i = thread::index_1d();
    out[i] = [block::reduce(x[i], u32::max), block::inclusive_scan(x[i], |a, b| a + b)];
}

#[kernel]
#[launch_contract(domain = 1, block = (256, 1, 1))]
pub fn histogram(x: &[u32], counts: &[DeviceAtomicU32]) {
    let own = shared!([AtomicU32; 256]);
    if let Some(&value) = x.get(thread::index_1d().get()) {
        own[value as usize % 256].fetch_add(1, Ordering::Relaxed);
    }
    thread::sync_threads();
    let bin = block::rank() as usize;
    counts[bin].fetch_add(own[bin].load(Ordering::Relaxed), AtomicOrdering::Relaxed);
}

#[kernel]
pub fn atomics(x: &[u32], words: &[AtomicU32], total: &[DeviceAtomicF32]) {
    let i = thread::index_1d();
    if i < x.len() {
        words[0].fetch_add(x[i], Ordering::Relaxed);
        words[1].fetch_max(x[i], Ordering::Relaxed);
        words[2].fetch_xor(x[i], Ordering::Relaxed);
        let _ = words[3].fetch_update(Ordering::Relaxed, Ordering::Relaxed, |old| Some((old + x[i]) % 1009));
        total[0].fetch_add(x[i] as f32, AtomicOrdering::Relaxed);
    }
}

#[kernel]
pub fn wide_atomics(x: &[u32], sum: &[DeviceAtomicU64], total: &[DeviceAtomicF64]) {
    let i = thread::index_1d();
    if i < x.len() {
        sum[0].fetch_add(u64::from(x[i]) << 30, AtomicOrdering::Relaxed);
        total[0].fetch_add(f64::from(x[i]) + 0.5, AtomicOrdering::Relaxed);
    }
}

#[kernel]
pub fn gather(table: &[u32], indices: &[u32], out: &mut [u32]) {
    let i = thread::index_1d();
    out[i] = table[indices[i] as usize];
}

#[kernel]
#[launch_contract(domain = 1, block = (256, 1, 1))]
pub fn panic_before_a_barrier(x: &[u32], out: &mut [u32]) {
    let i = thread::index_1d();
    assert!(x[i] != 300, "thread {} has {:.1}", i.get(), x[i] as f32);
    out[i] = block::reduce(x[i], |a, b| a + b);
}

#[kernel]
pub fn print(x: &[f32]) {
    let i = thread::index_1d();
    if i < x.len() && x[i] > 0.0 {
        println!("element {} is {:.2}", i.get(), x[i]);
    }
}
