#[kernel]
pub fn scatter<T: Copy>(places: &[u32], x: &[T], out: ScatterSlice<T>) {
    let i = thread::index_1d();
    if i < places.len() {
        out.store(places[i] as usize, x[i]); // stores
    }
}

#[kernel]
pub fn keep_positive(x: &[f32], kept: Appender<f32>) {
    if let Some(&value) = x.get(thread::index_1d().get())
        && value > 0.0
    {
        kept.push(value);
    }
}

#[kernel]
pub fn sort_runs(mut runs: SegmentsMut<u32>) {
    if let Some(run) = runs.get_mut(thread::index_1d()) {
        run.sort_unstable();
    }
}

#[derive(Clone, Copy)]
pub struct Step {
    dt: f32,
    drift: [f64; 2],
}

pub struct Particles<'a> {
    flip: bool,
    position: [&'a mut [f32]; 2],
    velocity: &'a [f32],
    step: Step,
    escaped: Appender<'a, u32>,
}

#[kernel]
#[launch_bounds(256)]
#[launch_contract(domain = 1, requires = (p.position.1.len() >= p.velocity.len()))]
pub fn advance(limit: f32, p: Particles) {
    let i = thread::index_1d().get();
    if i < p.velocity.len() {
        let moved = p.step.dt * if p.flip { -p.velocity[i] } else { p.velocity[i] };
        p.position[0][i] += moved;
        p.position[1][i] += p.step.drift[1] as f32;
        if moved > limit {
            p.escaped.push(i as u32);
        }
    }
}

#[kernel]
pub fn extremes(bins: &[u32], x: &[f32], most: &[DeviceAtomicF32], least: &[DeviceAtomicF64]) {
    let i = thread::index_1d();
    if i < x.len() {
        most[bins[i] as usize].fetch_max(x[i], AtomicOrdering::Relaxed);
        least[bins[i] as usize].fetch_min(x[i].into(), AtomicOrdering::AcqRel);
    }
}

/// The sum of vectors; the first thread with a negative number, which has padding and invalid bits; and sums of bytes.
#[kernel]
#[launch_contract(domain = 1, block = (72, 1, 1))]
pub fn combine(v: &[[f32; 3]], sums: &mut [[f32; 3]], first: &mut [i64], bytes: &mut [u8]) {
    let i = thread::index_1d().get();
    sums[i] = block::reduce(v[i], |a, b| [a[0] + b[0], a[1] + b[1], a[2] + b[2]]);
    let found = block::inclusive_scan((v[i][0] < 0.0).then_some((i as i64, 0u8)), Option::or);
    first[i] = found.map_or(-1, |(at, _)| at);
    bytes[i] = block::exclusive_scan(bytes[i], 7, u8::wrapping_add);
}

#[kernel]
#[launch_contract(domain = 1, block = (256, 1, 1))]
pub fn reverse_large(x: &mut [[f64; 2]]) {
    let (large, small) = (shared!([[f64; 2]; 3584]), shared!([f64; 512]));
    let (start, t) = (thread::blockIdx_x() as usize * 3584, thread::threadIdx_x() as usize);
    for row in 0..14 {
        large[row * 256 + t] = x[start + row * 256 + t];
    }
    small[t] = 1.0;
    thread::sync_threads();
    for row in 0..14 {
        let [a, b] = large[3583 - row * 256 - t];
        x[start + row * 256 + t] = [a + small[2 * t], b];
    }
}
