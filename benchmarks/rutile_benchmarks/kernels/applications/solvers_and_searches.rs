// More of the application kernels that the compiler may be tuned on.
// Each has a twin in `peers/applications/solvers_and_searches.cu`.

/// Over-relaxes the cells of one colour of a 3-D Poisson problem, in place.
#[kernel]
pub fn red_black_sweep(nx: usize, ny: usize, nz: usize, colour: usize, omega: f32, rhs: &[f32], p: &mut [f32]) {
    let (x, y) = (thread::index_2d_col(), thread::index_2d_row());
    let z = (thread::blockIdx_z() * thread::blockDim_z() + thread::threadIdx_z()) as usize;
    if x < 1 || y < 1 || z < 1 || x >= nx - 1 || y >= ny - 1 || z >= nz - 1 || (x + y + z) % 2 != colour {
        return;
    }
    let i = (z * ny + y) * nx + x;
    let around = p[i - 1] + p[i + 1] + p[i - nx] + p[i + nx] + p[i - nx * ny] + p[i + nx * ny];
    p[i] += omega * ((around - rhs[i]) / 6.0 - p[i]);
}

const LEVELS: usize = 64;

/// Implicit vertical diffusion: each thread solves its column's tridiagonal system by Thomas's algorithm.
#[kernel]
pub fn diffuse_columns(columns: usize, diffusivity: &[f32], old: &[f32], new: &mut [f32]) {
    let column = thread::index_1d().get();
    if column >= columns {
        return;
    }
    let mut upper = [0.0f32; LEVELS];
    let mut right = [0.0f32; LEVELS];
    let (mut below, mut last_upper, mut last_right) = (0.0, 0.0, 0.0);
    for k in 0..LEVELS {
        let above = if k + 1 < LEVELS { diffusivity[k * columns + column] } else { 0.0 };
        let scale = 1.0 / (1.0 + below + above + below * last_upper);
        last_upper = -above * scale;
        last_right = (old[k * columns + column] + below * last_right) * scale;
        (upper[k], right[k]) = (last_upper, last_right);
        below = above;
    }
    let mut value = 0.0;
    for k in (0..LEVELS).rev() {
        value = right[k] - upper[k] * value;
        new[k * columns + column] = value;
    }
}

#[derive(Clone, Copy)]
#[repr(C, align(16))]
pub struct Float4 {
    x: f32,
    y: f32,
    z: f32,
    w: f32,
}

/// Lennard-Jones forces and energies in a periodic box. Neighbour `k` of atom `i` is `neighbours[k * atoms + i]`.
#[kernel]
pub fn lennard_jones(
    side: f32,
    cutoff: f32,
    atoms: &[Float4],
    counts: &[u32],
    neighbours: &[u32],
    forces: &mut [Float4],
) {
    let i = thread::index_1d().get();
    if i >= atoms.len() {
        return;
    }
    let own = atoms[i];
    let inverse_side = 1.0 / side;
    let nearest = |d: f32| d - side * (d * inverse_side).round_ties_even();
    let mut force = Float4 { x: 0.0, y: 0.0, z: 0.0, w: 0.0 };
    for k in 0..counts[i] as usize {
        let other = atoms[neighbours[k * atoms.len() + i] as usize];
        let (dx, dy, dz) = (nearest(own.x - other.x), nearest(own.y - other.y), nearest(own.z - other.z));
        let r2 = dx * dx + dy * dy + dz * dz;
        if r2 < cutoff * cutoff {
            let inverse2 = 1.0 / r2;
            let inverse6 = inverse2 * inverse2 * inverse2;
            let strength = 24.0 * inverse2 * inverse6 * (2.0 * inverse6 - 1.0);
            force.x += strength * dx;
            force.y += strength * dy;
            force.z += strength * dz;
            force.w += 2.0 * inverse6 * (inverse6 - 1.0);
        }
    }
    forces[i] = force;
}

/// Scales the columns of a CSR matrix, and then each row to a largest magnitude of 1, in place.
#[kernel]
pub fn equilibrate_rows(starts: &[u32], columns: &[u32], column_scales: &[f32], mut values: SegmentsMut<f32>) {
    let row = thread::index_1d();
    if row + 1 < starts.len() {
        let columns = &columns[starts[row] as usize..starts[row + 1] as usize];
        let values = values.get_mut(row).unwrap();
        let mut largest = 0.0f32;
        for (value, &column) in values.iter_mut().zip(columns) {
            *value *= column_scales[column as usize];
            largest = largest.max(value.abs());
        }
        let scale = 1.0 / largest;
        for value in values {
            *value *= scale;
        }
    }
}

const FEATURES: usize = 64;

/// A CSR matrix times a dense one. A warp takes a row, loads 32 entries at a time and passes them round.
#[kernel]
#[launch_contract(domain = 1, block = (128, 1, 1))]
pub fn sparse_times_dense(starts: &[u32], columns: &[u32], values: &[f32], dense: &[f32], product: &mut [f32]) {
    let row = thread::index_1d().get() / 32;
    let lane = warp::lane_id() as usize;
    if row + 1 >= starts.len() {
        return;
    }
    let (start, end) = (starts[row] as usize, starts[row + 1] as usize);
    let mut sums = [0.0f32; FEATURES / 32];
    for first in (start..end).step_by(32) {
        let (column, value) = if first + lane < end { (columns[first + lane], values[first + lane]) } else { (0, 0.0) };
        for source in 0..(end - first).min(32) as u32 {
            let column = warp::shuffle(column, source) as usize;
            let value = warp::shuffle_f32(value, source);
            for (k, sum) in sums.iter_mut().enumerate() {
                *sum += value * dense[column * FEATURES + k * 32 + lane];
            }
        }
    }
    for (k, sum) in sums.into_iter().enumerate() {
        product[row * FEATURES + k * 32 + lane] = sum;
    }
}

const UNSEEN: u32 = u32::MAX;

/// A top-down step of a breadth-first search. The thread that claims a vertex puts it in the next frontier.
#[kernel]
pub fn expand_frontier(
    depth: u32,
    starts: &[u32],
    targets: &[u32],
    frontier: &[u32],
    depths: &[DeviceAtomicU32],
    next: Appender<u32>,
) {
    let i = thread::index_1d();
    if i < frontier.len() {
        let v = frontier[i] as usize;
        for &target in &targets[starts[v] as usize..starts[v + 1] as usize] {
            let seen = &depths[target as usize];
            if seen.load(AtomicOrdering::Relaxed) == UNSEEN
                && seen.compare_exchange(UNSEEN, depth, AtomicOrdering::Relaxed, AtomicOrdering::Relaxed).is_ok()
            {
                next.push(target);
            }
        }
    }
}

type Vector = [f32; 3];

fn minus(a: Vector, b: Vector) -> Vector {
    [a[0] - b[0], a[1] - b[1], a[2] - b[2]]
}

fn inner(a: Vector, b: Vector) -> f32 {
    a[0] * b[0] + a[1] * b[1] + a[2] * b[2]
}

fn cross(a: Vector, b: Vector) -> Vector {
    [a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]]
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Ray {
    origin: Vector,
    direction: Vector,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Triangle {
    corner: Vector,
    edges: [Vector; 2],
}

impl Triangle {
    /// The distance along the ray, by Möller and Trumbore's test.
    fn hit(&self, ray: &Ray) -> Option<f32> {
        let p = cross(ray.direction, self.edges[1]);
        let determinant = inner(self.edges[0], p);
        if determinant.abs() < 1e-8 {
            return None;
        }
        let inverse = 1.0 / determinant;
        let s = minus(ray.origin, self.corner);
        let u = inner(s, p) * inverse;
        if !(0.0..=1.0).contains(&u) {
            return None;
        }
        let q = cross(s, self.edges[0]);
        let v = inner(ray.direction, q) * inverse;
        let distance = inner(self.edges[1], q) * inverse;
        (v >= 0.0 && u + v <= 1.0 && distance > 0.0).then_some(distance)
    }
}

/// Tests each ray against every triangle. The triangles pass through shared memory, 128 at a time.
#[kernel]
#[launch_contract(domain = 1, block = (128, 1, 1))]
pub fn nearest_triangle(far: f32, triangles: &[Triangle], rays: &[Ray], distances: &mut [f32]) {
    let staged = shared!([Triangle; 128]);
    let (i, t) = (thread::index_1d().get(), thread::threadIdx_x() as usize);
    let ray = rays[i.min(rays.len() - 1)];
    let mut nearest = far;
    for batch in triangles.chunks(128) {
        if t < batch.len() {
            staged[t] = batch[t];
        }
        thread::sync_threads();
        for triangle in &staged[..batch.len()] {
            if let Some(distance) = triangle.hit(&ray) {
                nearest = nearest.min(distance);
            }
        }
        thread::sync_threads();
    }
    if i < rays.len() {
        distances[i] = nearest;
    }
}

/// Walks each ray from voxel to voxel, as Amanatides and Woo do, and gives the first solid one or -1.
#[kernel]
pub fn walk_voxels(side: i32, solid: &[u8], origins: &[[f32; 3]], directions: &[[f32; 3]], hits: &mut [i32]) {
    let i = thread::index_1d();
    if i >= hits.len() {
        return;
    }
    let (origin, direction) = (origins[i], directions[i]);
    let mut cell = origin.map(|x| x as i32);
    let step = direction.map(|d| if d < 0.0 { -1 } else { 1 });
    let delta = direction.map(|d| 1.0 / d.abs());
    let mut next: [f32; 3] =
        core::array::from_fn(|a| ((cell[a] + (step[a] > 0) as i32) as f32 - origin[a]) / direction[a]);
    let mut hit = -1;
    while cell.iter().all(|&c| c >= 0 && c < side) {
        let voxel = (cell[2] * side + cell[1]) * side + cell[0];
        if solid[voxel as usize] != 0 {
            hit = voxel;
            break;
        }
        let axis = if next[0] < next[1] && next[0] < next[2] {
            0
        } else if next[1] < next[2] {
            1
        } else {
            2
        };
        cell[axis] += step[axis];
        next[axis] += delta[axis];
    }
    hits[i] = hit;
}

const DISPARITIES: usize = 32;
const RADIUS: usize = 2;

/// Block matching: the shift of the right image with the least sum of absolute differences over a window.
#[kernel]
pub fn stereo_disparity(width: usize, height: usize, left: &[u8], right: &[u8], disparities: &mut [u8]) {
    let (y, x) = (thread::index_2d_row(), thread::index_2d_col());
    if y >= height || x >= width {
        return;
    }
    let (mut best, mut least) = (0, u32::MAX);
    if y >= RADIUS && y + RADIUS < height && x >= RADIUS + DISPARITIES && x + RADIUS < width {
        for shift in 0..DISPARITIES {
            let mut cost = 0;
            for dy in 0..=2 * RADIUS {
                for dx in 0..=2 * RADIUS {
                    let at = (y + dy - RADIUS) * width + x + dx - RADIUS;
                    cost += left[at].abs_diff(right[at - shift]) as u32;
                }
            }
            if cost < least {
                (best, least) = (shift, cost);
            }
        }
    }
    disparities[y * width + x] = best as u8;
}

const EMPTY: u32 = 0;

fn scramble(mut h: u32) -> u32 {
    h = (h ^ (h >> 16)).wrapping_mul(0x85eb_ca6b);
    h = (h ^ (h >> 13)).wrapping_mul(0xc2b2_ae35);
    h ^ (h >> 16)
}

/// Inserts distinct keys by linear probing, in a table whose length is a power of two.
#[kernel]
pub fn hash_insert(keys: &[u32], values: &[u64], table: &[DeviceAtomicU32], stored: ScatterSlice<u64>) {
    let i = thread::index_1d();
    if i < keys.len() {
        let mask = table.len() - 1;
        let mut slot = scramble(keys[i]) as usize & mask;
        while table[slot].compare_exchange(EMPTY, keys[i], AtomicOrdering::Relaxed, AtomicOrdering::Relaxed).is_err() {
            slot = (slot + 1) & mask;
        }
        stored.store(slot, values[i]);
    }
}

const SECTOR_WORDS: usize = 128;

/// The CRC-32 of each sector of 512 bytes, by a table that the block builds in shared memory.
#[kernel]
#[launch_contract(domain = 1, block = (256, 1, 1))]
pub fn crc32_sectors(words: &[u32], checksums: &mut [u32]) {
    let table = shared!([u32; 256]);
    let t = thread::threadIdx_x();
    table[t as usize] = (0..8).fold(t, |c, _| if c & 1 != 0 { 0xedb8_8320 ^ (c >> 1) } else { c >> 1 });
    thread::sync_threads();
    let sector = thread::index_1d().get();
    if sector < checksums.len() {
        let mut crc = u32::MAX;
        for &word in &words[sector * SECTOR_WORDS..(sector + 1) * SECTOR_WORDS] {
            crc ^= word;
            for _ in 0..4 {
                crc = table[(crc & 0xff) as usize] ^ (crc >> 8);
            }
        }
        checksums[sector] = !crc;
    }
}

const RATES: usize = 40;
const EXPIRY: usize = 20;

/// A path of the LIBOR market model, and the discounted payoff of a swaption on it.
#[kernel]
pub fn libor_swaption(
    period: f32,
    strike: f32,
    initial: &[f32],
    volatilities: &[f32],
    normals: &[f32],
    payoffs: &mut [f32],
) {
    let (path, paths) = (thread::index_1d().get(), payoffs.len());
    if path >= paths {
        return;
    }
    let mut rates = [0.0f32; RATES];
    rates.copy_from_slice(initial);
    for n in 0..EXPIRY {
        let shock = period.sqrt() * normals[n * paths + path];
        let mut drift = 0.0;
        for i in n + 1..RATES {
            let volatility = volatilities[i - n - 1];
            let scaled = period * volatility;
            drift += scaled * rates[i] / (1.0 + period * rates[i]);
            rates[i] *= (scaled * drift + volatility * (shock - 0.5 * scaled)).exp();
        }
    }
    let (mut bond, mut annuity) = (1.0, 0.0);
    for rate in &rates[EXPIRY..] {
        bond /= 1.0 + period * rate;
        annuity += period * bond;
    }
    let growth: f32 = rates[..EXPIRY].iter().map(|rate| 1.0 + period * rate).product();
    payoffs[path] = 100.0 * (1.0 - bond - strike * annuity).max(0.0) / growth;
}
