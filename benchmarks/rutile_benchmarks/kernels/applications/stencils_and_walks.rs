// More of the application kernels that the compiler may be tuned on.
// Each has a twin in `peers/applications/stencils_and_walks.cu`.

#[derive(Clone, Copy)]
#[repr(C, align(16))]
pub struct Float4 {
    x: f32,
    y: f32,
    z: f32,
    w: f32,
}

impl Float4 {
    fn plus(self, scale: f32, other: Self) -> Self {
        Self { x: self.x + scale * other.x, y: self.y + scale * other.y, z: self.z + scale * other.z, w: self.w }
    }

    fn dot(self, other: Self) -> f32 {
        self.x * other.x + self.y * other.y + self.z * other.z
    }

    fn unit(self) -> Self {
        let scale = 1.0 / self.dot(self).sqrt();
        Self { x: self.x * scale, y: self.y * scale, z: self.z * scale, w: self.w }
    }
}

fn weno5(a: f32, b: f32, c: f32, d: f32, e: f32) -> f32 {
    let weight = |ideal: f32, curve: f32, slope: f32| {
        let roughness = 1e-6 + 13.0 / 12.0 * curve * curve + 0.25 * slope * slope;
        ideal / (roughness * roughness)
    };
    let w0 = weight(0.1, a - 2.0 * b + c, a - 4.0 * b + 3.0 * c);
    let w1 = weight(0.6, b - 2.0 * c + d, b - d);
    let w2 = weight(0.3, c - 2.0 * d + e, 3.0 * c - 4.0 * d + e);
    let sum = w0 * (2.0 * a - 7.0 * b + 11.0 * c) + w1 * (5.0 * c - b + 2.0 * d) + w2 * (2.0 * c + 5.0 * d - e);
    sum / (6.0 * (w0 + w1 + w2))
}

/// Steps Burgers' equation along periodic rows, for positive speeds, with fifth-order WENO fluxes.
#[kernel]
pub fn weno_burgers(nx: usize, ny: usize, courant: f32, u: &[f32], next: &mut [f32]) {
    let (y, x) = (thread::index_2d_row(), thread::index_2d_col());
    if x >= nx || y >= ny {
        return;
    }
    let mut f = [0.0; 6];
    for k in 0..6 {
        let speed = u[y * nx + (x + nx + k - 3) % nx];
        f[k] = 0.5 * speed * speed;
    }
    let (left, right) = (weno5(f[0], f[1], f[2], f[3], f[4]), weno5(f[1], f[2], f[3], f[4], f[5]));
    next[y * nx + x] = u[y * nx + x] - courant * (right - left);
}

/// Computes Smagorinsky's eddy viscosity inside a cube of cells.
#[kernel]
pub fn eddy_viscosity(n: usize, factor: f32, u: &[f32], v: &[f32], w: &[f32], viscosity: &mut [f32]) {
    let (y, x) = (thread::index_2d_row(), thread::index_2d_col());
    let z = (thread::blockIdx_z() * thread::blockDim_z() + thread::threadIdx_z()) as usize;
    if x < 1 || y < 1 || z < 1 || x >= n - 1 || y >= n - 1 || z >= n - 1 {
        return;
    }
    let at = (z * n + y) * n + x;
    let gradient = |field: &[f32]| [1, n, n * n].map(|step| 0.5 * (field[at + step] - field[at - step]));
    let g = [gradient(u), gradient(v), gradient(w)];
    let mut sum = 0.0;
    for i in 0..3 {
        for j in 0..3 {
            let strain = 0.5 * (g[i][j] + g[j][i]);
            sum += strain * strain;
        }
    }
    viscosity[at] = factor * (2.0 * sum).sqrt();
}

const SPRINGS: [(i32, i32); 12] =
    [(1, 0), (-1, 0), (0, 1), (0, -1), (1, 1), (-1, 1), (1, -1), (-1, -1), (2, 0), (-2, 0), (0, 2), (0, -2)];

/// Takes a Verlet step of a square cloth of masses and springs. `w` is the inverse of a mass.
#[kernel]
pub fn cloth_step(n: i32, stiffness: f32, dt: f32, before: &[Float4], now: &[Float4], next: &mut [Float4]) {
    let (y, x) = (thread::index_2d_row() as i32, thread::index_2d_col() as i32);
    if x >= n || y >= n {
        return;
    }
    let i = (y * n + x) as usize;
    let p = now[i];
    let mut force = Float4 { x: 0.0, y: 0.0, z: -9.81, w: 0.0 };
    for (dx, dy) in SPRINGS {
        let (qx, qy) = (x + dx, y + dy);
        if qx >= 0 && qx < n && qy >= 0 && qy < n {
            let d = now[(qy * n + qx) as usize].plus(-1.0, p);
            let rest = ((dx * dx + dy * dy) as f32).sqrt();
            force = force.plus(stiffness * (1.0 - rest / d.dot(d).sqrt()), d);
        }
    }
    next[i] = p.plus(0.99, p.plus(-1.0, before[i])).plus(dt * dt * p.w, force);
}

/// Counts the distances from each atom to each probe in a periodic unit box, for a radial distribution function.
#[kernel]
#[launch_contract(domain = 1, block = (256, 1, 1))]
pub fn pair_histogram(atoms: &[Float4], probes: &[Float4], histogram: &[DeviceAtomicU32]) {
    let tile = shared!([Float4; 256]);
    let bins = shared!([BlockAtomicU32; 256]);
    let (t, i) = (thread::threadIdx_x() as usize, thread::index_1d().get());
    let p = atoms[i.min(atoms.len() - 1)];
    for start in (0..probes.len()).step_by(256) {
        if start + t < probes.len() {
            tile[t] = probes[start + t];
        }
        thread::sync_threads();
        if i < atoms.len() {
            for j in 0..(probes.len() - start).min(256) {
                let d = tile[j].plus(-1.0, p);
                let [x, y, z] = [d.x, d.y, d.z].map(|d| d.abs().min(1.0 - d.abs()));
                let bin = ((x * x + y * y + z * z).sqrt() * 512.0) as usize;
                if bin < 256 {
                    bins[bin].fetch_add(1, AtomicOrdering::Relaxed);
                }
            }
        }
        thread::sync_threads();
    }
    histogram[t].fetch_add(bins[t].load(AtomicOrdering::Relaxed), AtomicOrdering::Relaxed);
}

/// Adds two CSR matrices by merging their sorted rows. The offsets of the sum's rows are known.
#[kernel]
pub fn add_sparse(
    a_starts: &[u32],
    a_columns: &[u32],
    a_values: &[f64],
    b_starts: &[u32],
    b_columns: &[u32],
    b_values: &[f64],
    starts: &[u32],
    columns: ScatterSlice<u32>,
    values: ScatterSlice<f64>,
) {
    let row = thread::index_1d().get();
    if row + 1 >= starts.len() {
        return;
    }
    let (mut a, a_end) = (a_starts[row] as usize, a_starts[row + 1] as usize);
    let (mut b, b_end) = (b_starts[row] as usize, b_starts[row + 1] as usize);
    let mut out = starts[row] as usize;
    while a < a_end || b < b_end {
        let a_column = if a < a_end { a_columns[a] } else { u32::MAX };
        let b_column = if b < b_end { b_columns[b] } else { u32::MAX };
        let mut sum = 0.0;
        if a_column <= b_column {
            sum += a_values[a];
            a += 1;
        }
        if b_column <= a_column {
            sum += b_values[b];
            b += 1;
        }
        columns.store(out, a_column.min(b_column));
        values.store(out, sum);
        out += 1;
    }
}

/// Runs a round of Jones and Plassmann's colouring. A vertex that outranks its uncoloured neighbours takes the first
/// free colour. The colour of an uncoloured vertex is negative.
#[kernel]
pub fn colour_vertices(starts: &[u32], targets: &[u32], ranks: &[u32], colours: &[i32], next: &mut [i32]) {
    let v = thread::index_1d().get();
    if v >= colours.len() {
        return;
    }
    let mut colour = colours[v];
    if colour < 0 {
        let (rank, mut used, mut is_first) = (ranks[v], 0u64, true);
        for edge in starts[v]..starts[v + 1] {
            let u = targets[edge as usize] as usize;
            if colours[u] >= 0 {
                used |= 1 << colours[u];
            } else if ranks[u] > rank {
                is_first = false;
                break;
            }
        }
        if is_first {
            colour = used.trailing_ones() as i32;
        }
    }
    next[v] = colour;
}

/// Walks at random from each seed, along weighted edges. `cumulative` rises to 1 over the edges of each vertex.
#[kernel]
pub fn random_walks(
    steps: usize,
    starts: &[u32],
    targets: &[u32],
    cumulative: &[f32],
    seeds: &[u32],
    paths: &mut [u32],
) {
    let (i, n) = (thread::index_1d().get(), seeds.len());
    if i >= n {
        return;
    }
    let (mut v, mut state) = (seeds[i] as usize, (i as u32).wrapping_mul(0x9e37_79b9));
    for step in 0..steps {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        let draw = (state >> 8) as f32 / 16_777_216.0;
        let (mut low, mut high) = (starts[v] as usize, starts[v + 1] as usize - 1);
        while low < high {
            let middle = (low + high) / 2;
            if cumulative[middle] <= draw {
                low = middle + 1;
            } else {
                high = middle;
            }
        }
        v = targets[low] as usize;
        paths[step * n + i] = v as u32;
    }
}

/// Shades the hits of rays from the origin under point lights, with the GGX model. The `w` of a normal is a
/// roughness, that of an albedo a reflectance, and that of a light its power.
#[kernel]
pub fn shade_hits(
    points: &[Float4],
    normals: &[Float4],
    materials: &[u32],
    albedos: &[Float4],
    lights: &[Float4],
    radiance: &mut [Float4],
) {
    let i = thread::index_1d();
    if i >= points.len() {
        return;
    }
    let black = Float4 { x: 0.0, y: 0.0, z: 0.0, w: 1.0 };
    let (p, normal, albedo) = (points[i], normals[i].unit(), albedos[materials[i] as usize]);
    let view = black.plus(-1.0, p).unit();
    let (nv, a2, k) = (normal.dot(view).max(1e-4), normal.w * normal.w, 0.5 * normal.w);
    let (mut diffuse, mut specular) = (0.0, 0.0);
    for light in lights {
        let towards = light.plus(-1.0, p);
        let l = towards.unit();
        let nl = normal.dot(l);
        if nl <= 0.0 {
            continue;
        }
        let h = l.plus(1.0, view).unit();
        let d = normal.dot(h).powi(2) * (a2 - 1.0) + 1.0;
        let fresnel = albedo.w + (1.0 - albedo.w) * (1.0 - h.dot(view)).powi(5);
        let irradiance = light.w * nl / towards.dot(towards);
        diffuse += irradiance * (1.0 - fresnel);
        specular += irradiance * fresnel * a2 / (4.0 * d * d * (nl * (1.0 - k) + k) * (nv * (1.0 - k) + k));
    }
    radiance[i] = Float4 { x: specular, y: specular, z: specular, w: 1.0 }.plus(diffuse, albedo);
}

#[derive(Clone, Copy)]
#[repr(C, align(4))]
pub struct Rgba {
    channels: [u8; 4],
}

/// Resamples an image through a homography, bilinearly. What falls outside the image is transparent.
#[kernel]
pub fn warp_perspective(width: usize, height: usize, m: &[f32], image: &[Rgba], warped: &mut [Rgba]) {
    let (y, x) = (thread::index_2d_row(), thread::index_2d_col());
    if x >= width || y >= height {
        return;
    }
    let (xf, yf) = (x as f32, y as f32);
    let scale = 1.0 / (m[6] * xf + m[7] * yf + m[8]);
    let (u, v) = ((m[0] * xf + m[1] * yf + m[2]) * scale, (m[3] * xf + m[4] * yf + m[5]) * scale);
    let mut channels = [0; 4];
    if u >= 0.0 && v >= 0.0 && u < (width - 1) as f32 && v < (height - 1) as f32 {
        let (at, fu, fv) = (v as usize * width + u as usize, u - u.floor(), v - v.floor());
        let corners = [image[at], image[at + 1], image[at + width], image[at + width + 1]];
        for c in 0..4 {
            let [p, q, r, s] = corners.map(|pixel| pixel.channels[c] as f32);
            let (top, bottom) = (p + fu * (q - p), r + fu * (s - r));
            channels[c] = (top + fv * (bottom - top) + 0.5) as u8;
        }
    }
    warped[y * width + x] = Rgba { channels };
}

/// Computes Harris's corner response over windows of 5 by 5, from a tile with a halo in shared memory.
#[kernel]
#[launch_contract(domain = 2, block = (32, 8, 1))]
pub fn harris_corners(width: usize, height: usize, image: &[f32], response: &mut [f32]) {
    let tile = shared!([[f32; 38]; 14]);
    let (tx, ty) = (thread::threadIdx_x() as usize, thread::threadIdx_y() as usize);
    let (left, top) = (thread::blockIdx_x() as usize * 32, thread::blockIdx_y() as usize * 8);
    for k in (ty * 32 + tx..14 * 38).step_by(256) {
        let (row, col) = (k / 38, k % 38);
        let (y, x) = ((top + row).saturating_sub(3).min(height - 1), (left + col).saturating_sub(3).min(width - 1));
        tile[row][col] = image[y * width + x];
    }
    thread::sync_threads();
    let (x, y) = (left + tx, top + ty);
    if x < width && y < height {
        let (mut xx, mut xy, mut yy) = (0.0, 0.0, 0.0);
        for dy in 1..6 {
            for dx in 1..6 {
                let (row, col) = (ty + dy, tx + dx);
                let (gx, gy) = (tile[row][col + 1] - tile[row][col - 1], tile[row + 1][col] - tile[row - 1][col]);
                xx += gx * gx;
                xy += gx * gy;
                yy += gy * gy;
            }
        }
        response[y * width + x] = xx * yy - xy * xy - 0.04 * (xx + yy) * (xx + yy);
    }
}

/// Hashes each string of a column with the 32-bit MurmurHash3.
#[kernel]
pub fn hash_strings(seed: u32, starts: &[u32], text: &[u8], hashes: &mut [u32]) {
    let i = thread::index_1d().get();
    if i >= hashes.len() {
        return;
    }
    let scramble = |word: u32| word.wrapping_mul(0xcc9e_2d51).rotate_left(15).wrapping_mul(0x1b87_3593);
    let string = &text[starts[i] as usize..starts[i + 1] as usize];
    let mut words = string.chunks_exact(4);
    let mut hash = seed;
    for word in &mut words {
        hash ^= scramble(u32::from_le_bytes([word[0], word[1], word[2], word[3]]));
        hash = hash.rotate_left(13).wrapping_mul(5).wrapping_add(0xe654_6b64);
    }
    let mut tail = 0;
    for (k, &byte) in words.remainder().iter().enumerate() {
        tail |= (byte as u32) << (8 * k);
    }
    hash ^= scramble(tail) ^ string.len() as u32;
    hash = (hash ^ hash >> 16).wrapping_mul(0x85eb_ca6b);
    hash = (hash ^ hash >> 13).wrapping_mul(0xc2b2_ae35);
    hashes[i] = hash ^ hash >> 16;
}

/// Discounts the monthly cash flows of mortgages, which are repaid sooner when rates fall below their coupons.
#[kernel]
pub fn mortgage_values(rates: &[f64], balances: &[f64], coupons: &[f64], terms: &[u32], values: &mut [f64]) {
    let i = thread::index_1d();
    if i >= values.len() {
        return;
    }
    let (mut balance, coupon, term) = (balances[i], coupons[i], terms[i] as usize);
    let mut payment = balance * coupon / (1.0 - (1.0 + coupon).powf(-(term as f64)));
    let (mut discount, mut value) = (1.0, 0.0);
    for month in 0..term {
        let seasoning = ((month + 1) as f64 / 30.0).min(1.0);
        let prepaid = seasoning * (0.02 + 0.01 * (1200.0 * (coupon - rates[month])).atan());
        balance += balance * coupon - payment;
        discount /= 1.0 + rates[month];
        value += discount * (payment + prepaid * balance);
        balance *= 1.0 - prepaid;
        payment *= 1.0 - prepaid;
    }
    values[i] = value;
}
