use core::sync::atomic::{AtomicU32, Ordering};
use cuda_device::cooperative_groups::*;

#[derive(Clone, Copy)]
pub enum Mode {
    Add = 3,
    Multiply = 200,
}

/// Rust reorders these fields.
#[derive(Clone, Copy)]
pub struct Step {
    mode: Mode,
    amount: f64,
    float: [i16; 2],
}

#[kernel]
pub fn axpy(a: f32, x: &[f32], y: &mut [f32]) {
    let i = thread::index_1d();
    if i < x.len() {
        y[i] += a * x[i];
    }
}

#[kernel]
pub fn apply(step: Step, default: &mut [f64]) {
    let value = &mut default[thread::index_1d()];
    *value = match step.mode {
        Mode::Add => *value + step.amount,
        Mode::Multiply => *value * step.amount,
    } + f64::from(step.float[1]);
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
pub fn copy(from: View2D<f32>, mut to: ViewMut2D<f32>) {
    let (row, column) = (thread::index_2d_row(), thread::index_2d_col());
    if row < to.rows() && column < to.cols() {
        to[(row, column)] = from[(row, column)];
    }
}

#[kernel]
#[launch_contract(domain = 1, block = (64, 1, 1), requires = (data.len() >= 64))]
pub fn reverse(data: &mut [u32]) {
    let stage: &mut [u32; 64] = shared!([u32; 64]);
    let (i, t) = (thread::index_1d().get(), thread::threadIdx_x() as usize);
    stage[t] = data[i];
    thread::sync_threads();
    data[i] = stage[63 - t];
}

/// Goes through the last word of its dynamic shared memory, and across the grid.
#[kernel]
#[cooperative_launch]
pub unsafe fn relay(out: *mut u32) {
    let words = cuda_device::shared::dynamic_smem_size() / 4;
    let (stage, block) = (DynamicSharedArray::<u32>::get(), thread::blockIdx_x() as usize);
    unsafe {
        stage.add(words as usize - 1).write_volatile(words);
        out.add(block).write(stage.add(words as usize - 1).read_volatile());
        this_grid().sync();
        out.add(2 + block).write(out.add(1 - block).read() + 1);
    }
}

static LAUNCHES: AtomicU32 = AtomicU32::new(100);
#[constant]
static OFFSET: ConstantMemory<u32> = ConstantMemory::UNINIT;

#[kernel]
pub fn bump() {
    LAUNCHES.fetch_add(1, Ordering::Relaxed);
}

fn fibonacci(n: u32) -> u32 {
    if n < 2 { n } else { fibonacci(n - 1) + fibonacci(n - 2) }
}

#[kernel]
pub fn report(n: u32, out: &mut [u32]) {
    out[thread::index_1d()] = LAUNCHES.load(Ordering::Relaxed) + OFFSET.get() + fibonacci(n);
}

#[kernel]
pub fn complain(small: i8, x: f32, wide: f64, words: &[u16]) {
    let (large, name, half) = (i128::from(small) << 100, ["one", "two"][words.len() % 2], f16::from_f32(x));
    panic!("{small} {small:x} {large} {x} {x:?} {wide} {wide:.2} {half} {} {words:?} {name} ??/ \"", small < 0);
}

#[kernel]
pub fn greet() {
    println!("hello");
}

#[kernel]
pub fn maybe(value: Option<u32>, out: &mut [u32]) {
    out[thread::index_1d()] = value.unwrap_or(0);
}

#[cutile::module]
mod tiles {
    use cutile::core::*;

    #[cutile::entry]
    fn double(out: &mut Tensor<f32, { [16, 16] }>, x: &Tensor<f32, { [-1, -1] }>) {
        out.store(load_tile_like(x, out) * 2.0);
    }

    #[cutile::entry]
    fn fill(out: &mut Tensor<f32, { [1, 1, -1, 4] }>, x: Option<&Tensor<f32, { [-1, 4] }>>) {
        let row = x.map_or(constant(1.0, const_shape![1, 4]), |x| x.load_tile(const_shape![1, 4], [0, 0]));
        out.partition_mut(const_shape![1, 1, 1, 4]).store(row.reshape(const_shape![1, 1, 1, 4]), [0; 4]);
    }

    /// On a GPU with clusters, each of the three parts is a block. A sum's digits show the order of the parts.
    #[cutile::entry]
    fn split_sums(sums: &mut Tensor<i32, { [1, 4] }>, x: &Tensor<i32, { [-1, -1] }>) {
        let part = |part| x.load_tile(const_shape![1, 4], [get_tile_block_id().0, part]);
        sums.store(split_reduce(3, part, |before, own| before * 10 + own));
    }

    #[cutile::entry]
    fn fold(sums: &AtomicTensor<f32, { [-1, -1] }>, x: &Tensor<f32, { [-1, -1] }>) {
        sums.add_at(x.load_tile(const_shape![1, 4], [get_tile_block_id().0, 0]), [0, 0]);
    }
}

#[derive(Clone, Copy)]
#[repr(C, align(16))]
pub struct Wide {
    low: u8,
    high: f64,
}

#[device]
fn mix(a: i8, b: u16, c: bool, d: Wide, e: f16, mode: Mode, table: &[f32; 4], view: View2D<f32>) -> Wide {
    let extra = f32::from(a) + f32::from(b) + e.to_f32() + table[d.low as usize] + view[(1, 2)];
    Wide { low: if c { mode as u8 } else { 0 }, high: d.high + f64::from(extra.sin()) }
}

#[device]
fn narrow(x: f32) -> i8 {
    x as i8
}

#[device]
fn counts() {
    LAUNCHES.fetch_add(1, Ordering::Relaxed);
}

/// Sums each run into its first element, and lists the runs that are empty.
#[kernel]
pub fn sum_runs(mut runs: SegmentsMut<u32>, empty: Appender<u32>) {
    match runs.get_mut(thread::index_1d()) {
        Some([]) => empty.push(thread::index_1d().get() as u32),
        Some(run) => run[0] = run.iter().sum(),
        None => {}
    }
}
