use cuda_device::prelude::*;

#[derive(Clone, Copy)]
pub struct Reordered {
    pub small: u8,
    pub wide: u128,
    #[cfg(debug_assertions)]
    pub _only_when_debugging: u64,
    pub middle: Option<u16>,
}

/// The two builds disagree on its size.
#[derive(Clone, Copy, Default)]
pub struct Padded {
    pub value: u32,
    #[cfg(rutile_device)]
    pub _only_on_the_device: u32,
}

#[kernel]
pub fn outside_a_module<const N: u32>(x: &[u32], mut out: DisjointSlice<u32>) {
    let i = thread::index_1d();
    if let Some(place) = out.get_mut(i) {
        *place = x[i] + N;
    }
}

#[cuda_module]
pub mod all {
    use super::*;

    /// Reverses each run, notes which run starts with each number, and lists the runs that are empty.
    #[kernel]
    pub fn reverse_runs(mut runs: SegmentsMut<u32>, owners: ScatterSlice<u32>, empty: Appender<u32>) {
        let i = thread::index_1d();
        match runs.get_mut(i) {
            Some([]) => empty.push(i.get() as u32),
            Some(run) => {
                owners.store(run[0] as usize, i.get() as u32);
                run.reverse();
            }
            None => {}
        }
    }

    #[constant]
    static WEIGHTS: ConstantMemory<[u32; 2]> = ConstantMemory::UNINIT;
    static LAUNCHES: DeviceAtomicU32 = DeviceAtomicU32::new(0);

    #[kernel]
    pub fn axpy(a: f32, x: &[f32], y: &mut [f32]) {
        let i = thread::index_1d();
        if i < x.len() {
            y[i] += a * x[i];
        }
    }

    #[kernel]
    pub fn unpack(flag: bool, value: Reordered, _nothing: (), last: u16, out: &mut [u64]) {
        if thread::index_1d() == 0 {
            let Reordered { small, wide, middle, .. } = value;
            out.copy_from_slice(&[flag.into(), small.into(), (wide >> 64) as u64, middle.unwrap().into(), last.into()]);
        }
    }

    #[kernel]
    pub fn steps(data: &mut [u32]) {
        let i = thread::index_1d();
        if i < data.len() {
            data[i] = plain::collatz_steps(data[i]) * WEIGHTS.get()[0] + WEIGHTS.get()[1];
        }
    }

    /// Takes long enough for a launch that is not ordered after it to overtake it.
    #[kernel]
    pub fn slow_copy(rounds: u32, from: &[u32], to: &mut [u32]) {
        let i = thread::index_1d();
        if i < to.len() {
            let late = (0..rounds).fold(1u32, |x, _| x.wrapping_mul(x | 3).rotate_left(5) | 1);
            // It is never that number, but the compiler cannot tell.
            to[i] = from[i.get() + usize::from(late == 0x1234_5679)];
        }
    }

    #[kernel]
    #[cuda_device::cooperative_launch]
    #[launch_contract(domain = 2, block = (8, 4, 1), dynamic_shared_range = (64, 128), min_compute_capability = (7, 5), coordinates = u32)]
    pub fn declared() {}

    #[kernel]
    #[launch_contract(domain = 1, block = (64, 1, 1), requires = (data.len() >= blocks * 64))]
    pub fn reverse(blocks: usize, data: &mut [u32]) {
        let stage: &mut [u32; 64] = shared!([u32; 64]);
        let (i, t) = (thread::index_1d().get(), thread::threadIdx_x() as usize);
        stage[t] = data[i];
        thread::sync_threads();
        data[i] = stage[63 - t] + blocks as u32;
    }

    #[kernel]
    pub fn cube(n: u32, out: &mut [u32]) {
        let (n, y, x) = (n as usize, thread::index_2d_row(), thread::index_2d_col());
        let z = (thread::blockIdx_z() * thread::blockDim_z() + thread::threadIdx_z()) as usize;
        if x < n && y < n && z < n {
            out[(z * n + y) * n + x] = 1;
        }
    }

    #[kernel]
    pub fn copy_matrix(from: View2D<u32>, mut to: ViewMut2D<u32>) {
        let (row, column) = (thread::index_2d_row(), thread::index_2d_col());
        if row < to.rows() && column < to.cols() {
            to[(row, column)] = from[(row, column)];
        }
    }

    #[kernel]
    pub fn number_rows(mut out: DisjointSlice<u32, Runtime2DIndex>) {
        if let Some(place) = thread::index_2d_runtime(&out).and_then(|index| out.get_mut(index)) {
            *place = thread::index_2d_row() as u32;
        }
    }

    #[kernel]
    pub fn say(a: i16, b: f64, text: &[u8], fails: bool) {
        if thread::index_1d() == 0 {
            gpu_printf!("{:+06d}|{:.2f}|{:#x}|{:08b}|{:s}\n", a, b, 255, 5, "end");
            println!("{a:>+6}|{a:#06x}|{b:e}|{b:*^9.2}|{b:?}|{text:02X?}|{fails:5}|{:?}", 'é');
            assert!(!fails, "failed with {a}");
        }
    }

    #[kernel]
    pub unsafe fn race(out: &mut [u32]) {
        out[0] = thread::threadIdx_x();
    }

    #[kernel]
    pub fn tally(hits: &[DeviceAtomicU32], misses: &[DeviceAtomicU32]) {
        hits[0].fetch_add(1, AtomicOrdering::Relaxed);
        misses[0].fetch_add(2, AtomicOrdering::Relaxed);
    }

    /// Has the name of a launcher of `tally`, and parameters in the less usual spellings.
    #[kernel]
    pub(crate) fn tally_auto<'a>((a, b): (u32, u32), _: u8, mut r#type: u32, out: &'a mut [Padded]) {
        if thread::index_1d() == 0 {
            r#type += a * b;
            out[0].value = r#type;
        }
    }

    #[cfg(any())]
    #[kernel]
    pub fn absent(missing: Missing) {}

    pub mod counting {
        use super::*;

        #[kernel]
        pub fn count<const BY: u32>(out: &mut [u32]) {
            if thread::index_1d() == 0 {
                out[0] = LAUNCHES.fetch_add(BY, AtomicOrdering::Relaxed) + BY;
            }
        }
    }
}
