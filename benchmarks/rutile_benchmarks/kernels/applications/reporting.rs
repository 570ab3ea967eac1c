// The application kernels that are held out: do not read their machine code or profiles to tune the compiler.
// Each has a twin in `peers/applications/reporting.cu`.

const GRAVITY: f32 = 9.81;

/// Rusanov's flux between two cells, each a depth and two momenta, along the axis of momentum `axis`.
fn rusanov(left: [f32; 3], right: [f32; 3], axis: usize) -> [f32; 3] {
    let flux = |cell: [f32; 3]| {
        let speed = cell[axis] / cell[0];
        let mut flux = cell.map(|each| each * speed);
        flux[axis] += 0.5 * GRAVITY * cell[0] * cell[0];
        (flux, speed.abs() + (GRAVITY * cell[0]).sqrt())
    };
    let ((from_left, a), (from_right, b)) = (flux(left), flux(right));
    core::array::from_fn(|k| 0.5 * (from_left[k] + from_right[k] - a.max(b) * (right[k] - left[k])))
}

/// One finite-volume step of the shallow water equations, with open edges.
#[kernel]
pub fn shallow_water(nx: usize, ny: usize, ratio: f32, old: &[[f32; 3]], new: &mut [[f32; 3]]) {
    let (x, y) = (thread::index_2d_col(), thread::index_2d_row());
    if x < nx && y < ny {
        let at = |x: usize, y: usize| old[y * nx + x];
        let here = at(x, y);
        let (west, east) = (rusanov(at(x.saturating_sub(1), y), here, 1), rusanov(here, at((x + 1).min(nx - 1), y), 1));
        let (south, north) =
            (rusanov(at(x, y.saturating_sub(1)), here, 2), rusanov(here, at(x, (y + 1).min(ny - 1)), 2));
        new[y * nx + x] = core::array::from_fn(|k| here[k] - ratio * (east[k] - west[k] + north[k] - south[k]));
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Body {
    x: f32,
    y: f32,
    z: f32,
    mass: f32,
}

/// The density at each particle of a smoothed-particle fluid. Its neighbours are a column of `neighbours`.
#[kernel]
pub fn sph_density(radius: f32, bodies: &[Body], counts: &[u32], neighbours: &[u32], density: &mut [f32]) {
    let (i, n) = (thread::index_1d().get(), density.len());
    if i < n {
        let me = bodies[i];
        let mut total = 0.0;
        for k in 0..counts[i] as usize {
            let other = bodies[neighbours[k * n + i] as usize];
            let (x, y, z) = (me.x - other.x, me.y - other.y, me.z - other.z);
            let gap = radius * radius - (x * x + y * y + z * z);
            if gap > 0.0 {
                total += other.mass * gap * gap * gap;
            }
        }
        density[i] = total;
    }
}

/// Spreads each particle's mass over the eight nearest points of a periodic mesh.
#[kernel]
pub fn cloud_in_cell(n: usize, bodies: &[Body], mesh: &[DeviceAtomicF32]) {
    let i = thread::index_1d().get();
    if i < bodies.len() {
        let body = bodies[i];
        let sides = |p: f32| [(p as usize, 1.0 - p.fract()), ((p as usize + 1) % n, p.fract())];
        for (z, wz) in sides(body.z) {
            for (y, wy) in sides(body.y) {
                for (x, wx) in sides(body.x) {
                    mesh[(z * n + y) * n + x].fetch_add(body.mass * wz * wy * wx, AtomicOrdering::Relaxed);
                }
            }
        }
    }
}

/// A sparse matrix of 3 x 3 blocks, as in elasticity, times a vector.
#[kernel]
pub fn block_product(starts: &[u32], columns: &[u32], blocks: &[[[f64; 3]; 3]], x: &[[f64; 3]], y: &mut [[f64; 3]]) {
    let i = thread::index_1d().get();
    if i < y.len() {
        let mut sum = [0.0; 3];
        for k in starts[i] as usize..starts[i + 1] as usize {
            let (block, x) = (&blocks[k], x[columns[k] as usize]);
            for row in 0..3 {
                for column in 0..3 {
                    sum[row] += block[row][column] * x[column];
                }
            }
        }
        y[i] = sum;
    }
}

/// One round of Bellman and Ford's shortest paths: each reached vertex offers its neighbours a distance.
#[kernel]
pub fn relax_edges(starts: &[u32], targets: &[u32], weights: &[u32], old: &[u32], new: &[DeviceAtomicU32]) {
    let vertex = thread::index_1d().get();
    if vertex < old.len() && old[vertex] != u32::MAX {
        for edge in starts[vertex]..starts[vertex + 1] {
            let (target, distance) = (targets[edge as usize] as usize, old[vertex] + weights[edge as usize]);
            if distance < old[target] {
                new[target].fetch_min(distance, AtomicOrdering::Relaxed);
            }
        }
    }
}

/// A bottom-up step of a breadth-first search: each unvisited vertex looks for a parent in the frontier's bitmap.
#[kernel]
pub fn find_parents(starts: &[u32], targets: &[u32], frontier: &[u32], old: &[i32], parents: &mut [i32]) {
    let vertex = thread::index_1d().get();
    if vertex < parents.len() {
        parents[vertex] = if old[vertex] >= 0 {
            old[vertex]
        } else {
            let neighbours = &targets[starts[vertex] as usize..starts[vertex + 1] as usize];
            neighbours.iter().find(|&&v| frontier[v as usize / 32] >> (v % 32) & 1 == 1).map_or(-1, |&v| v as i32)
        };
    }
}

/// A box of a bounding volume hierarchy. A leaf has no children, which it marks with 0.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Node {
    low: [f32; 3],
    left: u32,
    high: [f32; 3],
    right: u32,
}

/// The distance along each ray, an origin and a direction, to the nearest leaf of a hierarchy.
#[kernel]
pub fn traverse_boxes(nodes: &[Node], rays: &[[[f32; 3]; 2]], distances: &mut [f32]) {
    let i = thread::index_1d().get();
    if i >= distances.len() {
        return;
    }
    let [origin, direction] = rays[i];
    let inverse = direction.map(|d| 1.0 / d);
    let (mut stack, mut depth, mut nearest) = ([0u32; 32], 1, 100.0f32);
    while depth > 0 {
        depth -= 1;
        let node = nodes[stack[depth] as usize];
        let (mut enter, mut leave) = (0.0f32, nearest);
        for k in 0..3 {
            let (a, b) = ((node.low[k] - origin[k]) * inverse[k], (node.high[k] - origin[k]) * inverse[k]);
            enter = enter.max(a.min(b));
            leave = leave.min(a.max(b));
        }
        if enter > leave {
            continue;
        }
        if node.left == 0 {
            nearest = enter;
        } else {
            stack[depth] = node.right;
            stack[depth + 1] = node.left;
            depth += 2;
        }
    }
    distances[i] = nearest;
}

const RADIUS: usize = 3;
const SPAN: usize = 16 + 2 * RADIUS;

/// A bilateral filter of 7 x 7, from a tile in shared memory.
#[kernel]
#[launch_contract(domain = 2, block = (16, 16, 1))]
pub fn bilateral_filter(width: usize, height: usize, sharpness: f32, image: &[f32], out: &mut [f32]) {
    let tile = shared!([[f32; SPAN]; SPAN]);
    let (tx, ty) = (thread::threadIdx_x() as usize, thread::threadIdx_y() as usize);
    let (left, top) = (thread::blockIdx_x() as usize * 16, thread::blockIdx_y() as usize * 16);
    for row in (ty..SPAN).step_by(16) {
        for column in (tx..SPAN).step_by(16) {
            let x = (left + column).saturating_sub(RADIUS).min(width - 1);
            let y = (top + row).saturating_sub(RADIUS).min(height - 1);
            tile[row][column] = image[y * width + x];
        }
    }
    thread::sync_threads();
    let (x, y) = (left + tx, top + ty);
    if x < width && y < height {
        let centre = tile[ty + RADIUS][tx + RADIUS];
        let (mut sum, mut total) = (0.0, 0.0);
        for dy in 0..=2 * RADIUS {
            for dx in 0..=2 * RADIUS {
                let value = tile[ty + dy][tx + dx];
                let distance = (dx.abs_diff(RADIUS).pow(2) + dy.abs_diff(RADIUS).pow(2)) as f32;
                let weight = (-0.1 * distance - sharpness * (value - centre) * (value - centre)).exp();
                sum += weight * value;
                total += weight;
            }
        }
        out[y * width + x] = sum / total;
    }
}

/// JPEG's cosine transform and quantisation of blocks of 8 x 8 pixels. The image's sides are multiples of 32.
#[kernel]
#[launch_contract(domain = 2, block = (32, 8, 1))]
pub fn block_dct(width: usize, basis: &[[f32; 8]], steps: &[[f32; 8]], image: &[u8], out: &mut [i16]) {
    let (pixels, rows) = (shared!([[f32; 32]; 8]), shared!([[f32; 32]; 8]));
    let (tx, ty) = (thread::threadIdx_x() as usize, thread::threadIdx_y() as usize);
    let (x, y) = (thread::index_2d_col(), thread::index_2d_row());
    assert!(x < width);
    pixels[ty][tx] = image[y * width + x] as f32 - 128.0;
    thread::sync_threads();
    rows[ty][tx] = (0..8).map(|k| basis[tx % 8][k] * pixels[ty][tx / 8 * 8 + k]).sum();
    thread::sync_threads();
    let coefficient: f32 = (0..8).map(|k| basis[ty][k] * rows[k][tx]).sum();
    out[y * width + x] = (coefficient / steps[ty][tx % 8]).round() as i16;
}

/// Looks up 128-bit keys in a table with linear probing, whose size is a power of two. An empty slot's key is zero.
#[kernel]
pub fn hash_lookup(keys: &[[u32; 4]], values: &[u32], queries: &[[u32; 4]], found: &mut [u32]) {
    let i = thread::index_1d().get();
    if i < found.len() {
        let query = queries[i];
        let hash = query.iter().fold(0u32, |hash, &word| (hash.rotate_left(5) ^ word).wrapping_mul(0x9e37_79b1));
        let mut slot = (hash >> 4) as usize & (keys.len() - 1);
        found[i] = loop {
            if keys[slot] == query {
                break values[slot];
            }
            if keys[slot] == [0; 4] {
                break u32::MAX;
            }
            slot = (slot + 1) & (keys.len() - 1);
        };
    }
}

/// The normal distribution function, by Abramowitz and Stegun's polynomial.
fn normal_cdf(d: f32) -> f32 {
    let k = 1.0 / (1.0 + 0.231_641_9 * d.abs());
    let terms = [1.330_274_4, -1.821_256, 1.781_477_9, -0.356_563_78, 0.319_381_53];
    let tail = 0.398_942_3 * (-0.5 * d * d).exp() * terms.iter().fold(0.0, |sum, term| (sum + term) * k);
    if d > 0.0 { 1.0 - tail } else { tail }
}

/// Black and Scholes's prices of a call and a put for each option: its spot, strike, years and volatility.
#[kernel]
pub fn black_scholes(rate: f32, options: &[[f32; 4]], prices: &mut [[f32; 2]]) {
    let i = thread::index_1d().get();
    if i < prices.len() {
        let [spot, strike, years, volatility] = options[i];
        let spread = volatility * years.sqrt();
        let d1 = ((spot / strike).ln() + (rate + 0.5 * volatility * volatility) * years) / spread;
        let discounted = strike * (-rate * years).exp();
        let call = spot * normal_cdf(d1) - discounted * normal_cdf(d1 - spread);
        prices[i] = [call, call - spot + discounted];
    }
}

/// The payoff of an Asian call on one Monte Carlo path for each thread, with two days in each step.
#[kernel]
pub fn asian_option(steps: u32, drift: f32, volatility: f32, strike: f32, payoffs: &mut [f32]) {
    let i = thread::index_1d().get();
    if i < payoffs.len() {
        let mut state = (i as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let mut uniform = || {
            state ^= state << 13;
            state ^= state >> 7;
            state ^= state << 17;
            ((state >> 40) as f32 + 0.5) / 16_777_216.0
        };
        let (mut price, mut sum) = (100.0f32, 0.0);
        for _ in 0..steps {
            let length = (-2.0 * uniform().ln()).sqrt();
            let (sin, cos) = (core::f32::consts::TAU * uniform()).sin_cos();
            for normal in [length * cos, length * sin] {
                price *= (drift + volatility * normal).exp();
                sum += price;
            }
        }
        payoffs[i] = (sum / (2 * steps) as f32 - strike).max(0.0);
    }
}
