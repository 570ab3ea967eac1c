#[kernel]
pub fn smooth(nx: usize, ny: usize, x: &[f32], out: &mut [f32]) {
    let (row, col) = (thread::index_2d_row(), thread::index_2d_col());
    if row < ny && col < nx {
        let mut sum = 0.0;
        for (down, across) in [(0, -1), (0, 0), (0, 1), (-1, 0), (-1, 1), (1, -1)] {
            let (r, c) = (row as i32 + down, col as i32 + across);
            if r >= 0 && r < ny as i32 && c >= 0 && c < nx as i32 {
                sum += x[r as usize * nx + c as usize];
            }
        }
        out[row * nx + col] = sum;
    }
}

/// Only the guard on a remainder keeps the neighbour inside.
#[kernel]
pub fn rises(nx: usize, x: &[f32], out: &mut [f32]) {
    let i = thread::index_1d().get();
    if i < out.len() && i % nx + 1 < nx {
        out[i] = x[i + 1] - x[i];
    }
}

#[kernel]
pub fn resample(n: usize, m: usize, x: &[f32], out: &mut [f32]) {
    let i = thread::index_1d().get();
    if i < n {
        out[i] = x[i * m / n] + x[i * 48_271 % m];
    }
}

#[kernel]
pub fn gather(places: &[u32], x: &[f32], out: &mut [f32]) {
    let i = thread::index_1d();
    if i < out.len() {
        out[i] = x[places[i] as usize];
    }
}

/// Mixes the bytes from each start to the end of the text, as words of several widths.
#[kernel]
pub fn suffixes(starts: &[u32], text: &[u8], out: &mut [u64]) {
    let i = thread::index_1d();
    if i < out.len() {
        let mut hash = 0u64;
        for piece in text[starts[i] as usize..].chunks_exact(13) {
            let long = u64::from_le_bytes(piece[1..9].try_into().unwrap());
            let short = u32::from_le_bytes([piece[9], piece[10], piece[11], piece[12]]);
            hash = (hash * 31 + piece[0] as u64) * 33 + long + short as u64;
        }
        out[i] = hash;
    }
}

#[kernel]
pub fn brighten(gain: f32, pixels: &[[u8; 4]], out: &mut [[u8; 4]]) {
    let i = thread::index_1d();
    if i < out.len() {
        let [r, g, b, a] = pixels[i].map(|each| (each as f32 - 100.0) * gain);
        out[i] = [r.clamp(0.0, 255.0) as u8, g.clamp(-5.0, 300.0) as u8, b.clamp(1.0, 254.0) as u8, a.powi(3) as u8];
    }
}

/// A warp sums the rows of `x` that its places name, and passes the places round by shuffles.
#[kernel]
#[launch_contract(domain = 1, block = (64, 1, 1))]
pub fn bags(counts: &[u32], places: &[u32], x: &[u32], out: &mut [u32]) {
    let i = thread::index_1d().get();
    let (own, lane, mut sum) = (places[i], warp::lane_id() as usize, 0u32);
    for source in 0..counts[i / 32] {
        let row = warp::shuffle(own, source) as usize;
        sum = 3 * sum + x[64 * row + lane] + x[64 * row + lane + 32] + warp::shuffle_xor(own, source);
    }
    out[i] = sum;
}
