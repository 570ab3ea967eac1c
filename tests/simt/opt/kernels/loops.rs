//! Loops that each suit one optimisation.

#[kernel]
pub fn stepped(start: usize, end: usize, step: usize, x: &[u32], out: &mut [u32]) {
    let i = thread::index_1d();
    if i < out.len() {
        for k in (start + i..end).step_by(step % 64 + 1) {
            out[i] += x[k];
        }
    }
}

/// This index has no range at the launch, so each thread tests its own.
#[kernel]
pub fn strided(first: i32, stride: i32, count: i32, x: &[u32], out: &mut [u32]) {
    let i = thread::index_1d();
    for k in 0..count {
        out[i] += x[(first + k * stride) as usize];
    }
}

#[kernel]
pub fn gathered(places: &[u32], x: &[u32], out: &mut [u32]) {
    let i = thread::index_1d();
    for k in 0..places.len() {
        out[i] += x[places[k] as usize];
    }
}

#[kernel]
pub fn sized(n: usize, m: usize, seed: usize, out: &mut [usize]) {
    let i = thread::index_1d().get();
    if i < out.len() {
        for k in 0..3 + i {
            out[i] += if k + n < m { (n + n + k) / 3 } else { seed % (k + 2) };
        }
    }
}

#[kernel]
pub fn local_array(x: &[u32], out: &mut [u32]) {
    let i = thread::index_1d();
    let mut totals = [0; 128];
    for &value in x {
        for j in 0..128 {
            totals[j] = totals[j] * 3 + (value >> (j % 32)) + j as u32;
        }
    }
    out[i] = totals.iter().fold(0, |all, total| all * 5 + total);
}
