// Application kernels, as they were first ported from CUDA. The benchmark holds the other twelve of this batch.

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Gas {
    density: f64,
    momentum: f64,
    energy: f64,
}

const GAMMA: f64 = 1.4;

impl Gas {
    fn pressure(self) -> f64 {
        (GAMMA - 1.0) * (self.energy - 0.5 * self.momentum * self.momentum / self.density)
    }

    fn flux(self) -> [f64; 3] {
        let (u, p) = (self.momentum / self.density, self.pressure());
        [self.momentum, self.momentum * u + p, (self.energy + p) * u]
    }

    fn fastest_wave(self) -> f64 {
        (self.momentum / self.density).abs() + (GAMMA * self.pressure() / self.density).sqrt()
    }
}

fn rusanov(left: Gas, right: Gas) -> [f64; 3] {
    let speed = left.fastest_wave().max(right.fastest_wave());
    let jump = [right.density - left.density, right.momentum - left.momentum, right.energy - left.energy];
    let (from_left, from_right) = (left.flux(), right.flux());
    core::array::from_fn(|k| 0.5 * (from_left[k] + from_right[k] - speed * jump[k]))
}

/// A finite-volume step of Euler's equations on a ring. The block computes each face's flux once.
#[kernel]
#[launch_contract(domain = 1, block = (128, 1, 1))]
pub fn euler_step(dt_over_dx: f64, old: &[Gas], new: &mut [Gas]) {
    let faces = shared!([[f64; 3]; 129]);
    let (i, t, n) = (thread::index_1d().get(), thread::threadIdx_x() as usize, old.len());
    if i < n {
        faces[t + 1] = rusanov(old[i], old[(i + 1) % n]);
        if t == 0 {
            faces[0] = rusanov(old[(i + n - 1) % n], old[i]);
        }
    }
    thread::sync_threads();
    if i < n {
        new[i] = Gas {
            density: old[i].density - dt_over_dx * (faces[t + 1][0] - faces[t][0]),
            momentum: old[i].momentum - dt_over_dx * (faces[t + 1][1] - faces[t][1]),
            energy: old[i].energy - dt_over_dx * (faces[t + 1][2] - faces[t][2]),
        };
    }
}

/// The last pass of a counting sort by cell. Each cursor starts at its cell's first slot.
#[kernel]
pub fn bin_particles(side: u32, positions: &[[f32; 3]], cursors: &[DeviceAtomicU32], sorted: ScatterSlice<[f32; 3]>) {
    let i = thread::index_1d();
    if i < positions.len() {
        let [x, y, z] = positions[i].map(|p| ((p * side as f32) as u32).min(side - 1));
        let slot = cursors[((z * side + y) * side + x) as usize].fetch_add(1, AtomicOrdering::Relaxed);
        sorted.store(slot as usize, positions[i]);
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Spark {
    position: [f32; 3],
    velocity: [f32; 3],
    life: f32,
}

/// Moves sparks under gravity, and compacts those that are still alight and above the ground.
#[kernel]
pub fn keep_live_sparks(dt: f32, sparks: &[Spark], live: Appender<Spark>) {
    let i = thread::index_1d();
    if i < sparks.len() {
        let mut spark = sparks[i];
        spark.velocity[2] -= 9.81 * dt;
        for (position, velocity) in spark.position.iter_mut().zip(spark.velocity) {
            *position += velocity * dt;
        }
        spark.life -= dt;
        if spark.life > 0.0 && spark.position[2] > 0.0 {
            live.push(spark);
        }
    }
}

/// Moves each entry of a CSR matrix to its column of the CSC form. Each cursor starts at its column's first slot.
#[kernel]
pub fn transpose_csr(
    starts: &[u32],
    columns: &[u32],
    values: &[f64],
    cursors: &[DeviceAtomicU32],
    rows: ScatterSlice<u32>,
    moved: ScatterSlice<f64>,
) {
    let row = thread::index_1d().get();
    if row + 1 < starts.len() {
        for entry in starts[row] as usize..starts[row + 1] as usize {
            let slot = cursors[columns[entry] as usize].fetch_add(1, AtomicOrdering::Relaxed) as usize;
            rows.store(slot, row as u32);
            moved.store(slot, values[entry]);
        }
    }
}

/// A step of PageRank that pulls along incoming edges, and sums how much the ranks changed.
#[kernel]
#[launch_contract(domain = 1, block = (256, 1, 1))]
pub fn page_rank_step(
    damping: f64,
    starts: &[u32],
    sources: &[u32],
    degrees: &[u32],
    old: &[f64],
    change: &[DeviceAtomicF64],
    new: &mut [f64],
) {
    let v = thread::index_1d().get();
    let mut difference = 0.0;
    if v < old.len() {
        let incoming = &sources[starts[v] as usize..starts[v + 1] as usize];
        let pulled: f64 = incoming.iter().map(|&u| old[u as usize] / degrees[u as usize] as f64).sum();
        new[v] = (1.0 - damping) / old.len() as f64 + damping * pulled;
        difference = (new[v] - old[v]).abs();
    }
    let total = block::reduce(difference, |a, b| a + b);
    if thread::threadIdx_x() == 0 {
        change[0].fetch_add(total, AtomicOrdering::Relaxed);
    }
}

/// The third phase of blocked Floyd-Warshall: every tile outside the pivot's row and column, in place.
#[kernel]
#[launch_contract(domain = 2, block = (16, 16, 1))]
pub fn floyd_warshall_rest(pivot: usize, mut distances: ViewMut2D<f32>) {
    let to_pivot = shared!([[f32; 16]; 16]);
    let from_pivot = shared!([[f32; 16]; 16]);
    let (bx, by) = (thread::blockIdx_x() as usize, thread::blockIdx_y() as usize);
    if bx == pivot || by == pivot {
        return;
    }
    let (tx, ty) = (thread::threadIdx_x() as usize, thread::threadIdx_y() as usize);
    let (row, col) = (by * 16 + ty, bx * 16 + tx);
    to_pivot[ty][tx] = distances[(row, pivot * 16 + tx)];
    from_pivot[ty][tx] = distances[(pivot * 16 + ty, col)];
    thread::sync_threads();
    let mut best = distances[(row, col)];
    for k in 0..16 {
        best = best.min(to_pivot[ty][k] + from_pivot[k][tx]);
    }
    distances[(row, col)] = best;
}

fn torus_and_floor([x, y, z]: [f32; 3]) -> f32 {
    let ring = (x.hypot(z - 4.0) - 1.0).hypot(y) - 0.4;
    ring.min(y + 1.0)
}

/// Sphere tracing of a signed distance field, to an RGBA image that is shaded by depth.
#[kernel]
pub fn march_torus(width: usize, height: usize, rgba: &mut [u8]) {
    let (row, col) = (thread::index_2d_row(), thread::index_2d_col());
    if row >= height || col >= width {
        return;
    }
    let (u, v) = (col as f32 / width as f32 - 0.5, 0.2 - row as f32 / height as f32);
    let length = (u * u + v * v + 1.0).sqrt();
    let mut travelled = 0.0;
    for _ in 0..64 {
        let step = torus_and_floor([u * travelled / length, 1.0 + v * travelled / length, travelled / length]);
        travelled += step;
        if step < 1e-4 || travelled > 10.0 {
            break;
        }
    }
    let grey = (255.0 - 25.5 * travelled) as u8;
    let at = (row * width + col) * 4;
    rgba[at..at + 4].copy_from_slice(&[grey, grey, grey / 2, 255]);
}

/// The magnitude of Sobel's gradient. The block stages its tile and a halo of one pixel, clamped at the edges.
#[kernel]
#[launch_contract(domain = 2, block = (16, 16, 1))]
pub fn sobel(image: View2D<u8>, mut edges: ViewMut2D<f32>) {
    let tile = shared!([[f32; 18]; 18]);
    let (tx, ty) = (thread::threadIdx_x() as usize, thread::threadIdx_y() as usize);
    let (left, top) = (thread::blockIdx_x() as i32 * 16 - 1, thread::blockIdx_y() as i32 * 16 - 1);
    for k in (ty * 16 + tx..18 * 18).step_by(256) {
        let (y, x) = (k / 18, k % 18);
        let row = (top + y as i32).clamp(0, image.rows() as i32 - 1);
        let col = (left + x as i32).clamp(0, image.cols() as i32 - 1);
        tile[y][x] = image[(row as usize, col as usize)] as f32;
    }
    thread::sync_threads();
    let (row, col) = (thread::index_2d_row(), thread::index_2d_col());
    if row < edges.rows() && col < edges.cols() {
        let at = |y: usize, x: usize| tile[ty + y][tx + x];
        let gx = at(0, 2) + 2.0 * at(1, 2) + at(2, 2) - at(0, 0) - 2.0 * at(1, 0) - at(2, 0);
        let gy = at(2, 0) + 2.0 * at(2, 1) + at(2, 2) - at(0, 0) - 2.0 * at(0, 1) - at(0, 2);
        edges[(row, col)] = (gx * gx + gy * gy).sqrt();
    }
}

/// Converts to video's NV12. A thread takes 2 x 2 pixels, and writes their four lumas and their two chromas.
#[kernel]
pub fn rgb_to_nv12(width: usize, height: usize, rgb: &[[u8; 3]], luma: &mut [u8], chroma: &mut [u8]) {
    let (y, x) = (2 * thread::index_2d_row(), 2 * thread::index_2d_col());
    if y + 1 >= height || x + 1 >= width {
        return;
    }
    let (mut u, mut v) = (0, 0);
    for dy in 0..2 {
        for dx in 0..2 {
            let at = (y + dy) * width + x + dx;
            let [r, g, b] = rgb[at].map(i32::from);
            luma[at] = (((66 * r + 129 * g + 25 * b + 128) >> 8) + 16) as u8;
            u += -38 * r - 74 * g + 112 * b;
            v += 112 * r - 94 * g - 18 * b;
        }
    }
    chroma[y / 2 * width + x] = (((u + 512) >> 10) + 128) as u8;
    chroma[y / 2 * width + x + 1] = (((v + 512) >> 10) + 128) as u8;
}

fn quarter_round(x: &mut [u32; 16], a: usize, b: usize, c: usize, d: usize) {
    for (first, second) in [(16, 12), (8, 7)] {
        x[a] = x[a].wrapping_add(x[b]);
        x[d] = (x[d] ^ x[a]).rotate_left(first);
        x[c] = x[c].wrapping_add(x[d]);
        x[b] = (x[b] ^ x[c]).rotate_left(second);
    }
}

/// Encrypts words in place. A thread takes one block of 16, and the last block may be short.
#[kernel]
pub fn chacha20(key: [u32; 8], nonce: [u32; 3], words: &mut [u32]) {
    let block = thread::index_1d().get();
    if block * 16 >= words.len() {
        return;
    }
    let mut start = [0; 16];
    start[..4].copy_from_slice(&[0x6170_7865, 0x3320_646e, 0x7962_2d32, 0x6b20_6574]);
    start[4..12].copy_from_slice(&key);
    start[12] = block as u32;
    start[13..].copy_from_slice(&nonce);
    let mut x = start;
    for _ in 0..10 {
        for k in 0..4 {
            quarter_round(&mut x, k, 4 + k, 8 + k, 12 + k);
        }
        for k in 0..4 {
            quarter_round(&mut x, k, 4 + (k + 1) % 4, 8 + (k + 2) % 4, 12 + (k + 3) % 4);
        }
    }
    let end = (block * 16 + 16).min(words.len());
    for (k, word) in words[block * 16..end].iter_mut().enumerate() {
        *word ^= x[k].wrapping_add(start[k]);
    }
}

pub struct Bonds<'a> {
    prices: &'a [f64],
    coupons: &'a [f64],
    years: &'a [u32],
}

/// Each bond's yield to maturity, by Newton's method, and its modified duration. The face value is 100.
#[kernel]
pub fn bond_yields(bonds: Bonds, yields: &mut [f64], durations: &mut [f64]) {
    let stride = (thread::gridDim_x() * thread::blockDim_x()) as usize;
    for i in (thread::index_1d().get()..bonds.prices.len()).step_by(stride) {
        let mut rate = 0.05;
        for _ in 0..50 {
            let (mut value, mut slope, mut discount) = (0.0, 0.0, 1.0);
            for year in 1..=bonds.years[i] {
                let payment = bonds.coupons[i] + if year == bonds.years[i] { 100.0 } else { 0.0 };
                discount /= 1.0 + rate;
                value += payment * discount;
                slope -= year as f64 * payment * discount / (1.0 + rate);
            }
            let step = (value - bonds.prices[i]) / slope;
            rate -= step;
            durations[i] = -slope / value;
            if step.abs() < 1e-13 {
                break;
            }
        }
        yields[i] = rate;
    }
}

/// A block revalues one portfolio in 256 scenarios, sorts the profits by a bitonic network, and averages the worst 8.
#[kernel]
#[launch_contract(domain = 1, block = (256, 1, 1))]
pub fn expected_shortfall(holdings: View2D<f32>, returns: View2D<f32>, shortfalls: &mut [f32]) {
    let profits = shared!([f32; 256]);
    let (portfolio, t) = (thread::blockIdx_x() as usize, thread::threadIdx_x() as usize);
    profits[t] = (0..holdings.cols()).map(|asset| holdings[(portfolio, asset)] * returns[(asset, t)]).sum();
    thread::sync_threads();
    let mut size = 2;
    while size <= 256 {
        let mut stride = size / 2;
        while stride > 0 {
            let partner = t ^ stride;
            if partner > t && (profits[t] > profits[partner]) == (t & size == 0) {
                profits.swap(t, partner);
            }
            thread::sync_threads();
            stride /= 2;
        }
        size *= 2;
    }
    if t == 0 {
        shortfalls[portfolio] = -profits[..8].iter().sum::<f32>() / 8.0;
    }
}
