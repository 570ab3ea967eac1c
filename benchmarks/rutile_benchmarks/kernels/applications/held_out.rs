// The application kernels that are held out: do not read their machine code or profiles to tune the compiler.
// Each has a twin in `peers/applications/held_out.cu`.

use core::ops::{Add, Div, Mul, Sub};

/// Applies the Laplacian of a spectral element method. A block takes one element of 8 x 8 x 8 nodes.
#[kernel]
#[launch_contract(domain = 3, block = (8, 8, 8))]
pub fn spectral_laplacian(derivative: &[f64], metrics: &[[f64; 6]], u: &[f64], w: &mut [f64]) {
    let d = shared!([[f64; 8]; 8]);
    let nodes = shared!([[[f64; 8]; 8]; 8]);
    let fluxes = shared!([[[[f64; 8]; 8]; 8]; 3]);
    let (i, j, k) = (thread::threadIdx_x() as usize, thread::threadIdx_y() as usize, thread::threadIdx_z() as usize);
    let node = thread::blockIdx_x() as usize * 512 + (k * 8 + j) * 8 + i;
    if k == 0 {
        d[j][i] = derivative[j * 8 + i];
    }
    nodes[k][j][i] = u[node];
    thread::sync_threads();
    let (mut r, mut s, mut t) = (0.0, 0.0, 0.0);
    for l in 0..8 {
        r += d[i][l] * nodes[k][j][l];
        s += d[j][l] * nodes[k][l][i];
        t += d[k][l] * nodes[l][j][i];
    }
    let g = metrics[node];
    fluxes[0][k][j][i] = g[0] * r + g[1] * s + g[2] * t;
    fluxes[1][k][j][i] = g[1] * r + g[3] * s + g[4] * t;
    fluxes[2][k][j][i] = g[2] * r + g[4] * s + g[5] * t;
    thread::sync_threads();
    let mut sum = 0.0;
    for l in 0..8 {
        sum += d[l][i] * fluxes[0][k][j][l] + d[l][j] * fluxes[1][k][l][i] + d[l][k] * fluxes[2][l][j][i];
    }
    w[node] = sum;
}

/// A step of the Cahn-Hilliard equation, by which two fluids separate between walls.
#[kernel]
pub fn separate_phases(mobility: f32, tension: f32, old: View2D<f32>, mut new: ViewMut2D<f32>) {
    let (row, col) = (thread::index_2d_row(), thread::index_2d_col());
    if row >= old.rows() || col >= old.cols() {
        return;
    }
    let phase = |dy: i32, dx: i32| {
        let y = (row as i32 + dy).clamp(0, old.rows() as i32 - 1);
        let x = (col as i32 + dx).clamp(0, old.cols() as i32 - 1);
        old[(y as usize, x as usize)]
    };
    let potential = |dy: i32, dx: i32| {
        let c = phase(dy, dx);
        let laplacian = phase(dy - 1, dx) + phase(dy + 1, dx) + phase(dy, dx - 1) + phase(dy, dx + 1) - 4.0 * c;
        c * c * c - c - tension * laplacian
    };
    let around = potential(-1, 0) + potential(1, 0) + potential(0, -1) + potential(0, 1);
    new[(row, col)] = phase(0, 0) + mobility * (around - 4.0 * potential(0, 0));
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Vec3 {
    x: f32,
    y: f32,
    z: f32,
}

impl Add for Vec3 {
    type Output = Vec3;
    fn add(self, other: Vec3) -> Vec3 {
        Vec3 { x: self.x + other.x, y: self.y + other.y, z: self.z + other.z }
    }
}

impl Sub for Vec3 {
    type Output = Vec3;
    fn sub(self, other: Vec3) -> Vec3 {
        Vec3 { x: self.x - other.x, y: self.y - other.y, z: self.z - other.z }
    }
}

impl Mul<f32> for Vec3 {
    type Output = Vec3;
    fn mul(self, factor: f32) -> Vec3 {
        Vec3 { x: self.x * factor, y: self.y * factor, z: self.z * factor }
    }
}

impl Vec3 {
    fn dot(self, other: Vec3) -> f32 {
        self.x * other.x + self.y * other.y + self.z * other.z
    }

    fn cross(self, other: Vec3) -> Vec3 {
        Vec3 {
            x: self.y * other.z - self.z * other.y,
            y: self.z * other.x - self.x * other.z,
            z: self.x * other.y - self.y * other.x,
        }
    }
}

/// The pairs of atoms in water whose distance is fixed, and its square.
const BONDS: [(usize, usize, f32); 3] = [(0, 1, 1.0), (0, 2, 1.0), (1, 2, 2.5)];
const INVERSE_MASSES: [f32; 3] = [0.0625, 1.0, 1.0];

/// SHAKE: moves the three atoms of each water molecule along its old bonds, until the bonds have their lengths again.
#[kernel]
pub fn shake_waters(tolerance: f32, old: &[Vec3], moved: &[Vec3], new: &mut [Vec3]) {
    let molecule = thread::index_1d().get();
    if molecule >= old.len() / 3 {
        return;
    }
    let first = 3 * molecule;
    let before = [old[first], old[first + 1], old[first + 2]];
    let mut atoms = [moved[first], moved[first + 1], moved[first + 2]];
    for _ in 0..50 {
        let mut is_done = true;
        for (a, b, square) in BONDS {
            let (bond, old_bond) = (atoms[a] - atoms[b], before[a] - before[b]);
            let error = square - bond.dot(bond);
            if error.abs() > tolerance * square {
                let force = error / (2.0 * (INVERSE_MASSES[a] + INVERSE_MASSES[b]) * bond.dot(old_bond));
                atoms[a] = atoms[a] + old_bond * (force * INVERSE_MASSES[a]);
                atoms[b] = atoms[b] - old_bond * (force * INVERSE_MASSES[b]);
                is_done = false;
            }
        }
        if is_done {
            break;
        }
    }
    new[first..first + 3].copy_from_slice(&atoms);
}

/// A sweep of Jacobi's method. The matrix is in sliced ELLPACK form: 32 rows at a time are stored by columns.
#[kernel]
pub fn jacobi_sliced(starts: &[u32], columns: &[u32], values: &[f64], b: &[f64], x: &[f64], next: &mut [f64]) {
    let row = thread::index_1d().get();
    if row >= b.len() {
        return;
    }
    let (start, end) = (starts[row / 32] as usize, starts[row / 32 + 1] as usize);
    let (mut diagonal, mut sum) = (0.0, 0.0);
    for entry in (start + row % 32..end).step_by(32) {
        let column = columns[entry] as usize;
        if column == row {
            diagonal += values[entry];
        } else {
            sum += values[entry] * x[column];
        }
    }
    next[row] = (b[row] - sum) / diagonal;
}

/// Multiplies by the stiffness matrix of linear elasticity without assembling it. A thread takes one tetrahedron.
#[kernel]
pub fn elastic_forces(
    lambda: f32,
    mu: f32,
    tetrahedra: &[[u32; 4]],
    points: &[Vec3],
    displacements: &[Vec3],
    forces: &[DeviceAtomicF32],
) {
    let element = thread::index_1d();
    if element >= tetrahedra.len() {
        return;
    }
    let corners = tetrahedra[element].map(|corner| corner as usize);
    let [a, b, c] = [1, 2, 3].map(|k| points[corners[k]] - points[corners[0]]);
    let determinant = a.dot(b.cross(c));
    let [ga, gb, gc] = [b.cross(c), c.cross(a), a.cross(b)].map(|normal| normal * (1.0 / determinant));
    let gradients = [(ga + gb + gc) * -1.0, ga, gb, gc].map(|g| [g.x, g.y, g.z]);
    let mut strain = [[0.0f32; 3]; 3];
    for (corner, gradient) in corners.iter().zip(&gradients) {
        let Vec3 { x, y, z } = displacements[*corner];
        for (i, u) in [x, y, z].into_iter().enumerate() {
            for j in 0..3 {
                strain[i][j] += u * gradient[j];
            }
        }
    }
    let pressure = lambda * (strain[0][0] + strain[1][1] + strain[2][2]);
    let volume = determinant.abs() / 6.0;
    for (corner, gradient) in corners.iter().zip(&gradients) {
        for i in 0..3 {
            let mut force = pressure * gradient[i];
            for j in 0..3 {
                force += mu * (strain[i][j] + strain[j][i]) * gradient[j];
            }
            forces[3 * corner + i].fetch_add(volume * force, AtomicOrdering::Relaxed);
        }
    }
}

/// A round of k-core decomposition: the largest k, up to 31, such that k neighbours have an estimate of at least k.
#[kernel]
pub fn refine_cores(starts: &[u32], targets: &[u32], cores: &[u32], refined: &mut [u32]) {
    let vertex = thread::index_1d().get();
    if vertex >= cores.len() {
        return;
    }
    let mut core = cores[vertex].min(31);
    let mut counts = [0u32; 32];
    for edge in starts[vertex]..starts[vertex + 1] {
        let neighbour = targets[edge as usize] as usize;
        counts[cores[neighbour].min(core) as usize] += 1;
    }
    let mut at_least = counts[core as usize];
    while at_least < core {
        core -= 1;
        at_least += counts[core as usize];
    }
    refined[vertex] = core;
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Ray {
    origin: Vec3,
    direction: Vec3,
}

/// A spherical surface that crosses the z axis at `vertex`. `ratio` is the refractive index before it over that after.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Surface {
    vertex: f32,
    curvature: f32,
    aperture: f32,
    ratio: f32,
}

fn refract(ray: Ray, surface: &Surface) -> Option<Ray> {
    let (from, c) = (Vec3 { z: ray.origin.z - surface.vertex, ..ray.origin }, surface.curvature);
    let f = c * from.dot(from) - 2.0 * from.z;
    let g = ray.direction.z - c * from.dot(ray.direction);
    let square = g * g - c * f;
    if square < 0.0 {
        return None;
    }
    let cosine = square.sqrt();
    let hit = from + ray.direction * (f / (g + cosine));
    let bent = 1.0 - surface.ratio * surface.ratio * (1.0 - square);
    if hit.x * hit.x + hit.y * hit.y > surface.aperture * surface.aperture || bent < 0.0 {
        return None;
    }
    let normal = Vec3 { x: -c * hit.x, y: -c * hit.y, z: 1.0 - c * hit.z };
    Some(Ray {
        origin: Vec3 { z: hit.z + surface.vertex, ..hit },
        direction: ray.direction * surface.ratio + normal * (bent.sqrt() - surface.ratio * cosine),
    })
}

/// Follows rays through a system of lenses to the film. A ray that is stopped gives zeros.
#[kernel]
pub fn trace_lenses(film: f32, surfaces: &[Surface], rays: &[Ray], spots: &mut [[f32; 2]]) {
    let i = thread::index_1d();
    if i < rays.len() {
        spots[i] = match surfaces.iter().try_fold(rays[i], refract) {
            Some(Ray { origin, direction }) => {
                let spot = origin + direction * ((film - origin.z) / direction.z);
                [spot.x, spot.y]
            }
            None => [0.0, 0.0],
        };
    }
}

/// Back projection of fan-beam tomography. Each view has the cosine and sine of its angle, and a row of readings.
#[kernel]
pub fn back_project(n: usize, bins: usize, source: f32, views: &[[f32; 2]], readings: &[f32], image: &mut [f32]) {
    let (row, col) = (thread::index_2d_row(), thread::index_2d_col());
    if row >= n || col >= n {
        return;
    }
    let (x, y) = (col as f32 - 0.5 * n as f32, row as f32 - 0.5 * n as f32);
    let mut sum = 0.0;
    for (view, &[cos, sin]) in views.iter().enumerate() {
        let zoom = source / (source + x * sin - y * cos);
        let at = (x * cos + y * sin) * zoom + 0.5 * bins as f32;
        if at >= 0.0 && at < (bins - 1) as f32 {
            let bin = at as usize;
            let (left, right) = (readings[view * bins + bin], readings[view * bins + bin + 1]);
            sum += zoom * zoom * (left + (at - bin as f32) * (right - left));
        }
    }
    image[row * n + col] = sum;
}

/// Fills in the colours of a 12-bit RGGB sensor, by the filters of Malvar, He and Cutler. The border is left alone.
#[kernel]
pub fn demosaic(width: usize, height: usize, raw: &[u16], rgba: &mut [[u16; 4]]) {
    let (y, x) = (thread::index_2d_row(), thread::index_2d_col());
    if x < 2 || y < 2 || x + 2 >= width || y + 2 >= height {
        return;
    }
    let at = |y: usize, x: usize| raw[y * width + x] as i32;
    let centre = at(y, x);
    let (across, down) = (at(y, x - 1) + at(y, x + 1), at(y - 1, x) + at(y + 1, x));
    let (far_across, far_down) = (at(y, x - 2) + at(y, x + 2), at(y - 2, x) + at(y + 2, x));
    let corners = at(y - 1, x - 1) + at(y - 1, x + 1) + at(y + 1, x - 1) + at(y + 1, x + 1);
    let green = 8 * centre + 4 * (across + down) - 2 * (far_across + far_down);
    let opposite = 12 * centre + 4 * corners - 3 * (far_across + far_down);
    let of_row = 10 * centre + 8 * across - 2 * (corners + far_across) + far_down;
    let of_column = 10 * centre + 8 * down - 2 * (corners + far_down) + far_across;
    let colour = match (y % 2, x % 2) {
        (0, 0) => [16 * centre, green, opposite],
        (0, _) => [of_row, 16 * centre, of_column],
        (_, 0) => [of_column, 16 * centre, of_row],
        _ => [opposite, green, 16 * centre],
    };
    let [r, g, b] = colour.map(|value| (value >> 4).clamp(0, 4095) as u16);
    rgba[y * width + x] = [r, g, b, 4095];
}

fn to_565([r, g, b]: [i32; 3]) -> u32 {
    ((r >> 3) << 11 | (g >> 2) << 5 | b >> 3) as u32
}

/// Compresses a texture to BC1. A thread takes 4 x 4 pixels, and places them on the diagonal of their colours' box.
#[kernel]
pub fn compress_texture(blocks_across: usize, blocks_down: usize, rgba: &[[u8; 4]], blocks: &mut [[u32; 2]]) {
    let (by, bx) = (thread::index_2d_row(), thread::index_2d_col());
    if by >= blocks_down || bx >= blocks_across {
        return;
    }
    let mut pixels = [[0u8; 4]; 16];
    for y in 0..4 {
        for x in 0..4 {
            pixels[y * 4 + x] = rgba[(by * 4 + y) * blocks_across * 4 + bx * 4 + x];
        }
    }
    let (mut low, mut high) = ([255; 3], [0; 3]);
    for pixel in &pixels {
        for c in 0..3 {
            low[c] = low[c].min(pixel[c] as i32);
            high[c] = high[c].max(pixel[c] as i32);
        }
    }
    let length: i32 = (0..3).map(|c| (high[c] - low[c]) * (high[c] - low[c])).sum();
    let mut codes = 0;
    for (k, pixel) in pixels.iter().enumerate() {
        let along: i32 = (0..3).map(|c| 6 * (pixel[c] as i32 - low[c]) * (high[c] - low[c])).sum();
        let code = if along >= 5 * length {
            0
        } else if along >= 3 * length {
            2
        } else if along >= length {
            3
        } else {
            1
        };
        codes |= code << (2 * k);
    }
    blocks[by * blocks_across + bx] = [to_565(high) | to_565(low) << 16, codes];
}

#[rustfmt::skip]
const ROUND_CONSTANTS: [u64; 24] = [
    0x0000000000000001, 0x0000000000008082, 0x800000000000808a, 0x8000000080008000, 0x000000000000808b,
    0x0000000080000001, 0x8000000080008081, 0x8000000000008009, 0x000000000000008a, 0x0000000000000088,
    0x0000000080008009, 0x000000008000000a, 0x000000008000808b, 0x800000000000008b, 0x8000000000008089,
    0x8000000000008003, 0x8000000000008002, 0x8000000000000080, 0x000000000000800a, 0x800000008000000a,
    0x8000000080008081, 0x8000000000008080, 0x0000000080000001, 0x8000000080008008,
];
const ROTATIONS: [u32; 25] =
    [0, 1, 62, 28, 27, 36, 44, 6, 55, 20, 3, 10, 43, 25, 39, 41, 45, 15, 21, 8, 18, 2, 61, 56, 14];

fn keccak(a: &mut [u64; 25]) {
    for constant in ROUND_CONSTANTS {
        let mut parities = [0; 5];
        for x in 0..5 {
            parities[x] = a[x] ^ a[x + 5] ^ a[x + 10] ^ a[x + 15] ^ a[x + 20];
        }
        let mut b = [0; 25];
        for x in 0..5 {
            let d = parities[(x + 4) % 5] ^ parities[(x + 1) % 5].rotate_left(1);
            for y in 0..5 {
                b[y + 5 * ((2 * x + 3 * y) % 5)] = (a[x + 5 * y] ^ d).rotate_left(ROTATIONS[x + 5 * y]);
            }
        }
        for y in 0..5 {
            for x in 0..5 {
                a[x + 5 * y] = b[x + 5 * y] ^ (!b[(x + 1) % 5 + 5 * y] & b[(x + 2) % 5 + 5 * y]);
            }
        }
        a[0] ^= constant;
    }
}

/// A level of a Merkle tree: each parent is the SHA3-256 of its two children.
#[kernel]
pub fn merkle_level(children: &[[u64; 4]], parents: &mut [[u64; 4]]) {
    let i = thread::index_1d().get();
    if i < parents.len() {
        let mut state = [0; 25];
        state[..4].copy_from_slice(&children[2 * i]);
        state[4..8].copy_from_slice(&children[2 * i + 1]);
        state[8] = 6;
        state[16] = 1 << 63;
        keccak(&mut state);
        parents[i] = [state[0], state[1], state[2], state[3]];
    }
}

#[derive(Clone, Copy)]
struct Complex(f32, f32);

impl Add for Complex {
    type Output = Complex;
    fn add(self, other: Complex) -> Complex {
        Complex(self.0 + other.0, self.1 + other.1)
    }
}

impl Sub for Complex {
    type Output = Complex;
    fn sub(self, other: Complex) -> Complex {
        Complex(self.0 - other.0, self.1 - other.1)
    }
}

impl Mul for Complex {
    type Output = Complex;
    fn mul(self, other: Complex) -> Complex {
        Complex(self.0 * other.0 - self.1 * other.1, self.0 * other.1 + self.1 * other.0)
    }
}

impl Div for Complex {
    type Output = Complex;
    fn div(self, other: Complex) -> Complex {
        (self * Complex(other.0, -other.1)).scale(1.0 / other.square_norm())
    }
}

impl Complex {
    fn scale(self, factor: f32) -> Complex {
        Complex(self.0 * factor, self.1 * factor)
    }

    fn square_norm(self) -> f32 {
        self.0 * self.0 + self.1 * self.1
    }

    fn exp(self) -> Complex {
        let (sin, cos) = self.1.sin_cos();
        Complex(cos, sin).scale(self.0.exp())
    }

    fn ln(self) -> Complex {
        Complex(0.5 * self.square_norm().ln(), self.1.atan2(self.0))
    }

    /// The square root of a number whose real part is positive.
    fn sqrt(self) -> Complex {
        let real = (0.5 * (self.square_norm().sqrt() + self.0)).sqrt();
        Complex(real, 0.5 * self.1 / real)
    }
}

/// Prices calls on a forward of 1 in Heston's model, by Lewis's integral. Each node has its abscissa and weight.
#[kernel]
pub fn heston_calls(
    variance: f32,
    reversion: f32,
    mean: f32,
    volatility: f32,
    correlation: f32,
    nodes: &[[f32; 2]],
    strikes: &[f32],
    expiries: &[f32],
    prices: &mut [f32],
) {
    let i = thread::index_1d();
    if i >= strikes.len() {
        return;
    }
    let (strike, expiry) = (strikes[i], expiries[i]);
    let (one, square, moneyness) = (Complex(1.0, 0.0), volatility * volatility, -strike.ln());
    let mut integral = 0.0;
    for &[u, weight] in nodes {
        let damping = u * u + 0.25;
        let b = Complex(reversion - 0.5 * correlation * volatility, -correlation * volatility * u);
        let d = (b * b + Complex(square * damping, 0.0)).sqrt();
        let g = (b - d) / (b + d);
        let decay = d.scale(-expiry).exp();
        let drift = (b - d).scale(expiry) - ((one - g * decay) / (one - g)).ln().scale(2.0);
        let spread = (b - d) * (one - decay) / (one - g * decay);
        let exponent = drift.scale(reversion * mean / square) + spread.scale(variance / square);
        integral += weight * (exponent + Complex(0.0, u * moneyness)).exp().0 / damping;
    }
    prices[i] = 1.0 - strike.sqrt() * integral * core::f32::consts::FRAC_1_PI;
}
