// The application kernels that the compiler may be tuned on. Each has a twin in `peers/applications/tuning.cu`.

const DIRECTIONS: [(i32, i32); 9] = [(0, 0), (1, 0), (0, 1), (-1, 0), (0, -1), (1, 1), (-1, 1), (-1, -1), (1, -1)];
const WEIGHTS: [f32; 9] =
    [4.0 / 9.0, 1.0 / 9.0, 1.0 / 9.0, 1.0 / 9.0, 1.0 / 9.0, 1.0 / 36.0, 1.0 / 36.0, 1.0 / 36.0, 1.0 / 36.0];

/// One step of a D2Q9 lattice Boltzmann fluid on a periodic grid, with a plane for each direction.
#[kernel]
pub fn lattice_boltzmann(nx: usize, ny: usize, omega: f32, old: &[f32], new: &mut [f32]) {
    let (x, y) = (thread::index_2d_col(), thread::index_2d_row());
    if x >= nx || y >= ny {
        return;
    }
    let behind = |at: usize, step: i32, n: usize| match step {
        1 if at == 0 => n - 1,
        1 => at - 1,
        -1 if at + 1 == n => 0,
        -1 => at + 1,
        _ => at,
    };
    let mut f = [0.0; 9];
    let (mut density, mut u, mut v) = (0.0, 0.0, 0.0);
    for (q, &(dx, dy)) in DIRECTIONS.iter().enumerate() {
        f[q] = old[q * nx * ny + behind(y, dy, ny) * nx + behind(x, dx, nx)];
        density += f[q];
        u += dx as f32 * f[q];
        v += dy as f32 * f[q];
    }
    let (u, v) = (u / density, v / density);
    for q in 0..9 {
        let along = 3.0 * (DIRECTIONS[q].0 as f32 * u + DIRECTIONS[q].1 as f32 * v);
        let equilibrium = WEIGHTS[q] * density * (1.0 + along + 0.5 * along * along - 1.5 * (u * u + v * v));
        new[q * nx * ny + y * nx + x] = f[q] + omega * (equilibrium - f[q]);
    }
}

fn lerp(a: f32, b: f32, t: f32) -> f32 {
    a + t * (b - a)
}

/// Interpolates a cube of side `n` at a point, which is clamped to it.
fn trilinear(field: &[f32], n: usize, point: [f32; 3]) -> f32 {
    let [x, y, z] = point.map(|p| p.max(0.0).min(n as f32 - 1.001));
    let (i, j, k) = (x as usize, y as usize, z as usize);
    let row = |j: usize, k: usize| lerp(field[(k * n + j) * n + i], field[(k * n + j) * n + i + 1], x - i as f32);
    let plane = |k: usize| lerp(row(j, k), row(j + 1, k), y - j as f32);
    lerp(plane(k), plane(k + 1), z - k as f32)
}

/// Semi-Lagrangian advection of smoke in a cube.
#[kernel]
pub fn advect(n: usize, dt: f32, velocity: &[[f32; 4]], smoke: &[f32], out: &mut [f32]) {
    let cell = thread::index_1d().get();
    if cell < out.len() {
        let (x, y, z) = (cell % n, cell / n % n, cell / (n * n));
        let [u, v, w, _] = velocity[cell];
        out[cell] = trilinear(smoke, n, [x as f32 - dt * u, y as f32 - dt * v, z as f32 - dt * w]);
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Particle {
    position: [f64; 3],
    velocity: [f64; 3],
}

fn cross(a: [f64; 3], b: [f64; 3]) -> [f64; 3] {
    [a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]]
}

/// Boris's push of charged particles, each in the electric and magnetic fields of its cell.
#[kernel]
pub fn boris_push(step: f32, cells: &[u32], fields: &[[[f64; 3]; 2]], particles: &mut [Particle]) {
    let i = thread::index_1d().get();
    if i < particles.len() {
        let (mut p, half) = (particles[i], 0.5 * step as f64);
        let [electric, magnetic] = fields[cells[i] as usize];
        let t = magnetic.map(|b| half * b);
        let scale = 2.0 / (1.0 + t.iter().map(|t| t * t).sum::<f64>());
        let before: [f64; 3] = core::array::from_fn(|k| p.velocity[k] + half * electric[k]);
        let turn = cross(before, t);
        let turn = cross(core::array::from_fn(|k| before[k] + turn[k]), t);
        for k in 0..3 {
            p.velocity[k] = before[k] + scale * turn[k] + half * electric[k];
            p.position[k] += 2.0 * half * p.velocity[k];
        }
        particles[i] = p;
    }
}

/// A sparse matrix in compressed rows, times a vector.
#[kernel]
pub fn csr_product(starts: &[u32], columns: &[u32], values: &[f64], x: &[f64], y: &mut [f64]) {
    let i = thread::index_1d().get();
    if i < y.len() {
        let row = starts[i] as usize..starts[i + 1] as usize;
        y[i] = columns[row.clone()].iter().zip(&values[row]).map(|(&column, value)| value * x[column as usize]).sum();
    }
}

/// The product of two dense matrices of 32 features, at the nonzero places of a sparse one.
#[kernel]
pub fn sampled_product(places: &[[u32; 2]], a: &[[f32; 32]], b: &[[f32; 32]], out: &mut [f32]) {
    let i = thread::index_1d().get();
    if i < out.len() {
        let [row, column] = places[i];
        out[i] = a[row as usize].iter().zip(&b[column as usize]).map(|(a, b)| a * b).sum();
    }
}

/// Counts the triangles on each edge of a graph, by merging two sorted lists of neighbours.
#[kernel]
pub fn count_triangles(starts: &[u32], sources: &[u32], targets: &[u32], counts: &mut [u32]) {
    let edge = thread::index_1d().get();
    if edge < counts.len() {
        let neighbours = |v: u32| &targets[starts[v as usize] as usize..starts[v as usize + 1] as usize];
        let (a, b) = (neighbours(sources[edge]), neighbours(targets[edge]));
        let (mut i, mut j, mut count) = (0, 0, 0);
        while i < a.len() && j < b.len() {
            let (x, y) = (a[i], b[j]);
            count += (x == y) as u32;
            i += (x <= y) as usize;
            j += (y <= x) as usize;
        }
        counts[edge] = count;
    }
}

/// Shades the nearest sphere that each pixel's ray hits. A sphere is its centre and its radius.
#[kernel]
pub fn trace_spheres(width: usize, height: usize, spheres: &[[f32; 4]], image: &mut [f32]) {
    let (x, y) = (thread::index_2d_col(), thread::index_2d_row());
    if x >= width || y >= height {
        return;
    }
    let (u, v) = (x as f32 / width as f32 - 0.5, y as f32 / height as f32 - 0.5);
    let norm = 1.0 / (u * u + v * v + 1.0).sqrt();
    let ray = [u * norm, v * norm, norm];
    let mut nearest: Option<(f32, usize)> = None;
    for (index, &[cx, cy, cz, radius]) in spheres.iter().enumerate() {
        let along = cx * ray[0] + cy * ray[1] + cz * ray[2];
        let square = along * along - (cx * cx + cy * cy + cz * cz) + radius * radius;
        if square > 0.0 {
            let distance = along - square.sqrt();
            if distance > 0.0 && nearest.is_none_or(|(best, _)| distance < best) {
                nearest = Some((distance, index));
            }
        }
    }
    image[y * width + x] = nearest.map_or(0.0, |(distance, index)| {
        let [_, _, cz, radius] = spheres[index];
        ((cz - distance * ray[2]) / radius).max(0.0)
    });
}

/// Marches a ray for each pixel through a cube of densities, until it is nearly opaque.
#[kernel]
pub fn march_volume(side: usize, n: usize, volume: &[f32], image: &mut [f32]) {
    let (x, y) = (thread::index_2d_col(), thread::index_2d_row());
    if x >= side || y >= side {
        return;
    }
    let scale = n as f32 / side as f32;
    let (mut light, mut clear) = (0.0, 1.0);
    for step in 0..n {
        let depth = step as f32;
        let density = trilinear(volume, n, [x as f32 * scale + 0.1 * depth, y as f32 * scale - 0.05 * depth, depth]);
        light += clear * density * depth;
        clear *= 1.0 - density;
        if clear < 0.01 {
            break;
        }
    }
    image[y * side + x] = light;
}

/// The median of each pixel's 3 x 3 neighbourhood, with the edges repeated.
#[kernel]
pub fn median_filter(width: i32, height: i32, image: &[u8], out: &mut [u8]) {
    let (x, y) = (thread::index_2d_col(), thread::index_2d_row());
    if x >= width as usize || y >= height as usize {
        return;
    }
    let mut window = [0u8; 9];
    for dy in -1..=1 {
        for dx in -1..=1 {
            let (column, row) = ((x as i32 + dx).clamp(0, width - 1), (y as i32 + dy).clamp(0, height - 1));
            window[(3 * dy + dx + 4) as usize] = image[(row * width + column) as usize];
        }
    }
    for i in 0..5 {
        for j in i + 1..9 {
            (window[i], window[j]) = (window[i].min(window[j]), window[i].max(window[j]));
        }
    }
    out[y * width as usize + x] = window[4];
}

/// SHA-256's compression of one block for each message. The host gives the first state and the rounds' constants.
#[kernel]
pub fn sha256(first: &[u32], constants: &[u32], messages: &[[u8; 64]], digests: &mut [[u32; 8]]) {
    let i = thread::index_1d().get();
    if i >= digests.len() {
        return;
    }
    let mut w = [0u32; 64];
    for (word, bytes) in w.iter_mut().zip(messages[i].chunks_exact(4)) {
        *word = u32::from_be_bytes(bytes.try_into().unwrap());
    }
    for t in 16..64 {
        let s0 = w[t - 15].rotate_right(7) ^ w[t - 15].rotate_right(18) ^ (w[t - 15] >> 3);
        let s1 = w[t - 2].rotate_right(17) ^ w[t - 2].rotate_right(19) ^ (w[t - 2] >> 10);
        w[t] = w[t - 16].wrapping_add(s0).wrapping_add(w[t - 7]).wrapping_add(s1);
    }
    let mut state = [0u32; 8];
    state.copy_from_slice(&first[..8]);
    for t in 0..64 {
        let [a, b, c, d, e, f, g, h] = state;
        let s1 = e.rotate_right(6) ^ e.rotate_right(11) ^ e.rotate_right(25);
        let t1 = h.wrapping_add(s1).wrapping_add((e & f) ^ (!e & g)).wrapping_add(constants[t]).wrapping_add(w[t]);
        let s0 = a.rotate_right(2) ^ a.rotate_right(13) ^ a.rotate_right(22);
        let t2 = s0.wrapping_add((a & b) ^ (a & c) ^ (b & c));
        state = [t1.wrapping_add(t2), a, b, c, d.wrapping_add(t1), e, f, g];
    }
    digests[i] = core::array::from_fn(|k| state[k].wrapping_add(first[k]));
}

/// Eight minimum hashes over the four-byte shingles of each document.
#[kernel]
pub fn min_hash(starts: &[u32], text: &[u8], signatures: &mut [[u32; 8]]) {
    let i = thread::index_1d().get();
    if i < signatures.len() {
        let mut least = [u32::MAX; 8];
        for shingle in text[starts[i] as usize..starts[i + 1] as usize].windows(4) {
            let hash = shingle.iter().fold(0x811c_9dc5u32, |hash, &byte| (hash ^ byte as u32).wrapping_mul(16_777_619));
            for (k, least) in least.iter_mut().enumerate() {
                *least = (*least).min(hash.wrapping_mul(0x9e37_79b1 + 2 * k as u32).rotate_left(13));
            }
        }
        signatures[i] = least;
    }
}

const STEPS: usize = 255;

/// Prices an American put on a binomial tree, with a block for each option: its spot, strike, years and volatility.
#[kernel]
#[launch_contract(domain = 1, block = (256, 1, 1))]
pub fn binomial_tree(rate: f32, options: &[[f32; 4]], prices: &mut [f32]) {
    let values = shared!([f32; STEPS + 1]);
    let (option, node) = (thread::blockIdx_x() as usize, thread::threadIdx_x() as usize);
    let [spot, strike, years, volatility] = options[option];
    let dt = years / STEPS as f32;
    let jump = volatility * dt.sqrt();
    let (up, discount) = (jump.exp(), (-rate * dt).exp());
    let chance = (1.0 / discount - 1.0 / up) / (up - 1.0 / up);
    let mut price = spot * (jump * (2.0 * node as f32 - STEPS as f32)).exp();
    let mut value = (strike - price).max(0.0);
    for step in (0..STEPS).rev() {
        values[node] = value;
        thread::sync_threads();
        if node <= step {
            price *= up;
            value = (discount * (chance * values[node + 1] + (1.0 - chance) * value)).max(strike - price);
        }
        thread::sync_threads();
    }
    if node == 0 {
        prices[option] = value;
    }
}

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
