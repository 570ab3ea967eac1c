use cuda_device::{kernel, thread};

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

#[kernel]
#[launch_contract(domain = 1, block = (32, 1, 1))]
pub fn divide_then_load(a: &[f32], b: &[f32], out: &mut [f32]) {
    let i = thread::index_1d().get();
    if 2 * i + 1 < a.len().min(b.len()) && i < out.len() {
        let quotient = a[2 * i] / a[2 * i + 1];
        out[i] = quotient + b[2 * i];
    }
}

#[kernel]
pub fn choose_a_quotient(sizes: [f32; 3], turns: &[u8], out: &mut [f32]) {
    let (i, steps) = (thread::index_1d().get(), sizes.map(|size| 1.0 / size));
    if i < out.len() {
        let mut sum = 0.0;
        for &turn in turns {
            sum = 2.0 * sum + steps[turn as usize % 3];
        }
        out[i] = sum;
    }
}
