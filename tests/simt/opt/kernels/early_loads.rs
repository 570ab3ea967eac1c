use cuda_device::{kernel, thread, warp};

/// Walks down a column, and reads three rows at each step.
#[kernel]
pub fn march(width: usize, steps: usize, x: &[f64], out: &mut [f64]) {
    let i = thread::index_1d().get();
    if i < out.len() {
        let mut sum = 0.0;
        for row in 1..=steps {
            let at = row * width + i;
            sum = 2.0 * sum + x[at - width] - 3.0 * x[at] + 5.0 * x[at + width];
        }
        out[i] = sum;
    }
}

/// Slides a window backwards over bytes.
#[kernel]
pub fn slide(shifts: usize, pattern: [u8; 4], x: &[u8], out: &mut [u32]) {
    let i = thread::index_1d().get();
    if i < out.len() {
        let mut least = u32::MAX;
        for shift in 0..shifts {
            least = least.min((0..4).map(|k| x[i + shifts + k - shift].abs_diff(pattern[k]) as u32).sum());
        }
        out[i] = least;
    }
}

/// Each lane names a row, and all lanes add up the first `count` of those.
#[kernel]
#[launch_contract(domain = 1, block = (32, 1, 1))]
pub fn share_rows(count: u32, rows: &[u32], x: &[u32], out: &mut [u32]) {
    let (i, lane) = (thread::index_1d().get(), warp::lane_id() as usize);
    let (own, mut sum) = (rows[i], 0u32);
    for source in 0..count {
        sum = sum.wrapping_mul(3).wrapping_add(x[warp::shuffle(own, source) as usize * 32 + lane]);
    }
    out[i] = sum;
}

#[kernel]
#[launch_contract(domain = 1, block = (32, 1, 1))]
pub fn divide_then_load(a: &[f32], b: &[f32], out: &mut [f32]) {
    let i = thread::index_1d().get();
    if 2 * i + 1 < a.len().min(b.len()) && i < out.len() {
        let quotient = a[2 * i] / a[2 * i + 1];
        out[i] = quotient + b[2 * i];
    }
}
