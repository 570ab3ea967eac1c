//! The demo's SIMT kernels: a vector add, a sum through shared memory, and a path tracer.

use core::ops::{Add, Mul, Sub};

#[kernel]
pub fn vector_add(a: &[f32], b: &[f32], c: &mut [f32]) {
    let i = thread::index_1d();
    if i < c.len() {
        c[i] = a[i] + b[i];
    }
}

/// Each warp adds with shuffles, the first warp adds the warps' sums, and one thread a block adds to the total.
#[kernel]
#[launch_contract(domain = 1, block = (256, 1, 1))]
pub fn sum(values: &[f32], total: &[DeviceAtomicF32]) {
    static mut PARTS: SharedArray<f32, 8> = SharedArray::UNINIT;
    let (lane, warp) = (warp::lane_id() as usize, warp::warp_id() as usize);
    let part = warp::reduce_sum_f32(values.get(thread::index_1d().get()).copied().unwrap_or(0.0));
    if lane == 0 {
        unsafe { PARTS[warp] = part };
    }
    thread::sync_threads();
    if warp == 0 {
        let block = warp::reduce_sum_f32(if lane < 8 { unsafe { PARTS[lane] } } else { 0.0 });
        if lane == 0 {
            total[0].fetch_add(block, AtomicOrdering::Relaxed);
        }
    }
}

#[derive(Clone, Copy)]
pub struct Vec3(f32, f32, f32);

impl Vec3 {
    fn dot(self, other: Self) -> f32 {
        self.0 * other.0 + self.1 * other.1 + self.2 * other.2
    }

    fn unit(self) -> Self {
        self * self.dot(self).sqrt().recip()
    }

    fn tint(self, other: Self) -> Self {
        Self(self.0 * other.0, self.1 * other.1, self.2 * other.2)
    }
}

impl Add for Vec3 {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self(self.0 + other.0, self.1 + other.1, self.2 + other.2)
    }
}

impl Sub for Vec3 {
    type Output = Self;
    fn sub(self, other: Self) -> Self {
        self + other * -1.0
    }
}

impl Mul<f32> for Vec3 {
    type Output = Self;
    fn mul(self, factor: f32) -> Self {
        Self(self.0 * factor, self.1 * factor, self.2 * factor)
    }
}

#[derive(Clone, Copy)]
pub enum Surface {
    Matte,
    Mirror,
    Chequered,
}

pub struct Sphere {
    centre: Vec3,
    radius: f32,
    colour: Vec3,
    surface: Surface,
}

struct Ray {
    origin: Vec3,
    direction: Vec3,
}

impl Ray {
    fn through_pixel(row: f32, col: f32, rows: usize, cols: usize) -> Self {
        let direction = Vec3(col - cols as f32 / 2.0, rows as f32 / 2.0 - row, rows as f32 * 1.3).unit();
        Self { origin: Vec3(0.0, 0.0, 0.0), direction }
    }

    fn first_hit<'a>(&self, spheres: &'a [Sphere]) -> Option<(f32, &'a Sphere)> {
        let distance = |sphere: &Sphere| {
            let offset = sphere.centre - self.origin;
            let along = offset.dot(self.direction);
            let aside = offset - self.direction * along;
            Some(along - (sphere.radius.powi(2) - aside.dot(aside)).sqrt()).filter(|&d| d > 1e-3)
        };
        spheres.iter().filter_map(|sphere| Some((distance(sphere)?, sphere))).min_by(|a, b| a.0.total_cmp(&b.0))
    }

    fn light(mut self, spheres: &[Sphere], rng: &mut Rng) -> Vec3 {
        let mut carried = Vec3(1.0, 1.0, 1.0);
        for _ in 0..6 {
            let Some((distance, sphere)) = self.first_hit(spheres) else {
                let height = 0.5 + 0.5 * self.direction.1;
                return carried.tint(Vec3(1.0, 0.95, 0.9) * (1.0 - height) + Vec3(0.45, 0.65, 1.0) * height);
            };
            let point = self.origin + self.direction * distance;
            let normal = (point - sphere.centre).unit();
            let direction = match sphere.surface {
                Surface::Mirror => self.direction - normal * (2.0 * self.direction.dot(normal)),
                _ => (normal + Vec3(rng.normal(), rng.normal(), rng.normal()).unit() * 0.999).unit(),
            };
            let is_dark =
                matches!(sphere.surface, Surface::Chequered) && (point.0.floor() + point.2.floor()) as i32 & 1 == 1;
            carried = carried.tint(sphere.colour) * if is_dark { 0.35 } else { 1.0 };
            self = Ray { origin: point + normal * 1e-3, direction };
        }
        Vec3(0.0, 0.0, 0.0)
    }
}

/// `depth` gets the distance to what each pixel's centre sees, which the demo checks against NumPy.
#[kernel]
pub fn render(spheres: &[Sphere], samples: u32, mut image: ViewMut2D<[u8; 3]>, mut depth: ViewMut2D<f32>) {
    let (row, col) = (thread::index_2d_row(), thread::index_2d_col());
    let (rows, cols) = (image.rows(), image.cols());
    if row < rows && col < cols {
        let mut rng = Rng::new(7, (row * cols + col) as u64);
        let total = (0..samples).fold(Vec3(0.0, 0.0, 0.0), |total, _| {
            let ray = Ray::through_pixel(row as f32 + rng.uniform(), col as f32 + rng.uniform(), rows, cols);
            total + ray.light(spheres, &mut rng)
        });
        image[(row, col)] = [total.0, total.1, total.2].map(|part| ((part / samples as f32).sqrt() * 255.0) as u8);
        let centre = Ray::through_pixel(row as f32 + 0.5, col as f32 + 0.5, rows, cols);
        depth[(row, col)] = centre.first_hit(spheres).map_or(f32::INFINITY, |(distance, _)| distance);
    }
}
