//! Kernels whose proofs take more than arithmetic on one index, to be run.

#[kernel]
fn sort_rows(n: usize, y: &mut [u32]) {
    y[thread::index_1d().get() * n..][..n].sort_unstable();
}

/// Moves each element one place down in each round. The thread `failing` panics first.
#[kernel]
#[cuda_device::cooperative_launch]
fn rotate(rounds: u32, failing: usize, y: &mut [u32]) {
    let i = thread::index_1d().get();
    assert!(i != failing, "stopped");
    for _ in 0..rounds {
        let next = y[(i + 1) % y.len()];
        cuda_device::grid::sync();
        y[i] = next;
        cuda_device::grid::sync();
    }
}

/// Numbers the cells of a box that has a border of one cell.
#[kernel]
fn interior(nx: i32, ny: i32, nz: i32, cells: &mut [u32]) {
    let id = thread::index_1d().get() as i32;
    if id < nx * ny * nz {
        let (x, y, z) = (id % nx, id / nx % ny, id / (nx * ny));
        cells[(((z + 1) * (ny + 2) + y + 1) * (nx + 2) + x + 1) as usize] = id as u32;
    }
}

#[kernel]
fn forgets_its_block(y: &mut [u32]) {
    y[thread::threadIdx_x() as usize] = 1;
}

#[kernel]
fn means_one_block(y: &mut [u32]) {
    assert!(thread::gridDim_x() == 1);
    y[thread::threadIdx_x() as usize] = 1;
}

/// With `n` zero, every thread would write from element 0 on.
#[kernel]
fn all_but_the_last(n: usize, y: &mut [u32]) {
    for k in 0..n - 1 {
        y[thread::index_1d().get() * n + k] = 1;
    }
}

/// Gives each plane its share of the total, and then doubles the plane that the data names.
#[kernel]
fn share_out(favourites: &[u32], planes: [&mut [f32]; 19]) {
    let i = thread::index_1d();
    if i < favourites.len() {
        let total: f32 = planes.iter().map(|plane| plane[i]).sum();
        for k in 0..19 {
            planes[k][i] /= total;
        }
        planes[favourites[i] as usize][i] *= 2.0;
    }
}
