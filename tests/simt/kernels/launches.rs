use thread::{blockDim_x, blockIdx_x, gridDim_x, threadIdx_x};

#[kernel]
fn counted(n: u32, out: &mut [u32]) {
    let i = blockIdx_x() * blockDim_x() + threadIdx_x();
    if i < n {
        out[i as usize] += 1;
    }
}

#[kernel]
fn signed(n: i32, out: &mut [u32]) {
    let i = thread::index_1d().get() as i32;
    if i >= n {
        return;
    }
    out[i as usize] += 1;
}

pub struct Sizes {
    flag: u8,
    count: u32,
}

#[kernel]
fn in_a_struct(sizes: Sizes, out: &mut [u32]) {
    let i = thread::index_1d();
    if i < sizes.count as usize * 2 {
        out[i] += u32::from(sizes.flag);
    }
}

#[kernel]
fn interior(n: usize, out: &mut [u32]) {
    let i = thread::index_1d();
    if i > 0 && i + 1 < n {
        out[i] += 1;
    }
}

#[kernel]
fn first_only(out: &mut [u32]) {
    let i = thread::index_1d();
    if i == 0 {
        out[i] += 1;
    }
}

#[kernel]
fn two_guards(a: &mut [u32], mut b: DisjointSlice<u32>) {
    let i = thread::index_1d();
    if i < a.len() {
        a[i] += 1;
    }
    if let Some(element) = b.get_mut(i) {
        *element += 1;
    }
}

#[kernel]
fn unguarded(a: &mut [u32], b: &mut [u32]) {
    let i = thread::index_1d();
    a[i] += 1;
    b[i] += 1;
}

#[kernel]
fn checked_first(n: usize, out: &mut [u32]) {
    assert!(n < 1000);
    let i = thread::index_1d();
    if i < n {
        out[i] += 1;
    }
}

#[kernel]
fn matrix(rows: u32, cols: u32, out: &mut [u32]) {
    let (row, col) = (thread::index_2d_row() as u32, thread::index_2d_col() as u32);
    if row < rows && col < cols {
        out[(row * cols + col) as usize] += 1;
    }
}

#[kernel]
fn grid_stride(n: usize, counts: &[DeviceAtomicU32]) {
    for i in (thread::index_1d().get()..n).step_by((gridDim_x() * blockDim_x()) as usize) {
        counts[i].fetch_add(1, AtomicOrdering::Relaxed);
    }
}

#[kernel]
fn count_threads(count: &[DeviceAtomicU32]) {
    count[thread::index_1d() % 1].fetch_add(1, AtomicOrdering::Relaxed);
}

#[kernel]
fn place_in_block(out: &mut [u32]) {
    out[thread::index_1d()] = threadIdx_x();
}

#[launch_contract(domain = 1, block = (64, 1, 1), requires = (out.len() >= 2 * n, n != 7))]
#[kernel(launch_context = _context)]
fn contracted(n: usize, out: &mut [u32]) {
    out[thread::index_1d()] = threadIdx_x() + n as u32;
}

#[kernel]
#[launch_bounds(2 * 32, 1)]
fn bounded(mut out: DisjointSlice<u32>) {
    if let Some((element, _)) = out.get_mut_indexed() {
        *element += 1;
    }
}

#[kernel]
unsafe fn positions(out: *mut [u32; 12]) {
    use thread::*;
    let block = (blockIdx_z() * gridDim_y() + blockIdx_y()) * gridDim_x() + blockIdx_x();
    let thread = (threadIdx_z() * blockDim_y() + threadIdx_y()) * blockDim_x() + threadIdx_x();
    let (place, size) = ([threadIdx_x(), threadIdx_y(), threadIdx_z()], [blockDim_x(), blockDim_y(), blockDim_z()]);
    let rest = [blockIdx_x(), blockIdx_y(), blockIdx_z(), warp::lane_id(), index_1d().is_valid().into(), gridDim_z()];
    let all = core::array::from_fn(|k| {
        if k < 3 {
            place[k]
        } else if k < 6 {
            size[k - 3]
        } else {
            rest[k - 6]
        }
    });
    unsafe { *out.add((block * size.iter().product::<u32>() + thread) as usize) = all };
}

/// Each lane of a warp adds the length of the warp's row, and each thread of a block counts itself.
#[kernel]
#[launch_contract(domain = 1, block = (64, 1, 1))]
pub fn by_groups(starts: &[u32], lengths: &[DeviceAtomicU32], threads: &[DeviceAtomicU32]) {
    let (row, block) = (thread::index_1d().get() / 32, thread::blockIdx_x() as usize);
    if row + 1 < starts.len() {
        lengths[row].fetch_add(starts[row + 1] - starts[row], AtomicOrdering::Relaxed);
    }
    if block < threads.len() {
        threads[block].fetch_add(1, AtomicOrdering::Relaxed);
    }
}
