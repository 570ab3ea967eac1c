#[kernel]
pub fn stack(x: &[u32], out: &mut [u32]) {
    let (i, mut counts) = (thread::index_1d(), [0; 40]);
    for &each in x {
        counts[each as usize] += 1;
    }
    out[i] = counts[i];
}

#[kernel]
pub fn checksum(text: &[u8], out: &mut [u8]) {
    let mut sum = text[0];
    for &byte in text {
        sum = sum.rotate_left(1) ^ byte;
    }
    out[thread::index_1d()] = sum;
}

#[kernel]
#[launch_bounds(1024)]
pub fn crowded(x: &[f32], out: &mut [f32]) {
    let mut sums = [0.0; 64];
    for &each in x {
        (0..64).for_each(|k| sums[k] = sums[k] * each + k as f32);
    }
    out[thread::index_1d()] = sums.iter().product();
}

#[kernel]
#[launch_contract(domain = 1, block = (3, 1, 1))]
pub fn turn(out: &mut [f32]) {
    let (sin, cos) = out[thread::index_1d()].sin_cos();
    out[thread::index_1d()] = sin - cos;
}

#[kernel]
pub fn by_index(starts: &[u32], columns: &[u32], x: &[f32], y: &mut [f32]) {
    let i = thread::index_1d().get();
    y[i] = (starts[i] as usize..starts[i + 1] as usize).map(|k| x[columns[k] as usize]).sum();
}

#[kernel]
pub fn by_iterator(starts: &[u32], columns: &[u32], x: &[f32], y: &mut [f32]) {
    let (i, mut sum) = (thread::index_1d().get(), 0.0);
    for &column in &columns[starts[i] as usize..starts[i + 1] as usize] {
        sum += x[column as usize];
    }
    y[i] = sum;
}

#[kernel]
pub fn forces(starts: &[u32], others: &[u32], bodies: &[[f32; 4]], out: &mut [f32]) {
    let (i, mut force) = (thread::index_1d().get(), 0.0);
    for k in starts[i]..starts[i + 1] {
        let [x, y, z, mass] = bodies[others[k as usize] as usize];
        if x * x + y * y < z {
            force += mass / z;
        }
    }
    out[i] = force;
}

#[kernel]
#[launch_contract(domain = 1, block = (3, 1, 1))]
pub fn lit(x: &[[f32; 4]], out: &mut [f32]) {
    let [facing, scale, _, power] = x[thread::index_1d()];
    if facing * scale > 0.0 {
        out[thread::index_1d()] = power.sqrt();
    }
}

#[kernel]
pub fn saturate(singles: &[f32], doubles: &[f64], out: &mut [[[u64; 8]; 2]]) {
    macro_rules! casts {
        ($x:expr) => { casts!($x; u8 i8 u16 i16 u32 i32 u64 i64) };
        ($x:expr; $($kind:ty)*) => { [$($x as $kind as u64),*] };
    }
    let i = thread::index_1d();
    out[i] = [casts!(singles[i]), casts!(doubles[i])];
}

#[kernel]
pub fn by_steps(x: &[f32], y: &mut [f32]) {
    let i = thread::index_1d().get();
    y[i] = x[i..].iter().step_by(y.len()).sum();
}

#[kernel]
pub fn by_chunks(n: usize, x: &[f32], y: &mut [f32]) {
    let (i, mut sum) = (thread::index_1d().get(), 0.0);
    for pair in x[i * n..][..n].chunks_exact(2) {
        sum += pair[0] * pair[1];
    }
    y[i] = sum;
}

/// Searches a binary heap depth first for its least leaf. The `continue` leaves `least` alone.
#[kernel]
pub fn least_leaf(heap: &[f32], out: &mut [f32]) {
    let i = thread::index_1d().get();
    if i >= out.len() {
        return;
    }
    let (mut stack, mut depth, mut least) = ([i + 1; 16], 1, f32::MAX);
    while depth > 0 {
        depth -= 1;
        let node = stack[depth];
        if heap[node] > least {
            continue;
        }
        if 2 * node >= heap.len() {
            least = heap[node];
        } else {
            stack[depth] = 2 * node;
            stack[depth + 1] = 2 * node + 1;
            depth += 2;
        }
    }
    out[i] = least;
}

#[kernel]
pub fn by_skip_and_take(n: usize, x: &[f32], out: &mut [f32]) {
    let i = thread::index_1d().get();
    for each in x.iter().skip(i * n).take(n) {
        out[i] += each;
    }
}

/// Both ways to clamp a float, the second under an inclusive range, and a rounding.
#[kernel]
pub fn sample(n: usize, reach: i32, at: &[f32], table: &[f32], out: &mut [f32]) {
    let i = thread::index_1d().get();
    if i < out.len() {
        let mut sum = table[at[i].clamp(0.0, (n - 1) as f32) as usize];
        for step in -reach..=reach {
            sum += table[(at[i] + step as f32).max(0.0).min(n as f32 - 1.001) as usize + 1];
        }
        out[i] = sum + at[i].round();
    }
}

/// Keeps the four least in order, and adds to the one that the last names.
#[kernel]
pub fn least_four(x: &[u32], out: &mut [[u32; 4]]) {
    let mut least = [u32::MAX; 4];
    for &each in x {
        if each < least[3] {
            let mut k = 3;
            while k > 0 && least[k - 1] > each {
                (least[k], k) = (least[k - 1], k - 1);
            }
            least[k] = each;
        }
    }
    least[least[3] as usize % 4] += 100;
    out[thread::index_1d()] = least;
}

#[kernel]
#[launch_contract(domain = 1, block = (32, 1, 1))]
pub fn halo(x: &[f32], out: &mut [f32]) {
    let (tile, t) = (shared!([f32; 40]), thread::threadIdx_x() as usize);
    for k in (t..40).step_by(32) {
        tile[k] = x[thread::blockIdx_x() as usize * 32 + k];
    }
    thread::sync_threads();
    out[thread::index_1d()] = tile[t] + tile[t + 8];
}

#[kernel]
pub fn row_sums(x: View2D<f32>, out: &mut [f32]) {
    let row = thread::index_1d().get();
    if row < x.rows() {
        out[row] = (0..x.cols()).map(|col| x[(row, col)]).sum();
    }
}

/// Sums a tree, in which node `k` has the children `2k + 1` and `2k + 2`, with each node weighted by its level.
/// With `PEEK` above zero, it also reads an entry that it may not have pushed.
#[kernel]
pub fn walk<const PEEK: usize>(x: &[u32], out: &mut [u32]) {
    let (i, mut stack, mut depth, mut total) = (thread::index_1d(), [(0u32, 0u32); 40], 1, 0);
    stack[0] = (i.get() as u32, 1);
    while depth > 0 {
        depth -= 1;
        let (node, level) = stack[depth];
        total += x[node as usize] * level + if PEEK > 0 { stack[depth + PEEK].1 } else { 0 };
        for child in [2 * node + 1, 2 * node + 2] {
            if (child as usize) < x.len() {
                stack[depth] = (child, level + 1);
                depth += 1;
            }
        }
    }
    out[i] = total;
}

#[kernel]
pub fn by_windows(starts: &[u32], x: &[u32], out: &mut [u32]) {
    let i = thread::index_1d();
    for window in x[starts[i] as usize..].windows(3) {
        out[i] ^= window[0] * window[1] + window[2];
    }
}

#[kernel]
pub fn weighted_blocks(n: usize, at: &[u32], blocks: &[[f64; 9]], weights: &[[f64; 3]], out: &mut [[f64; 3]]) {
    let (i, mut sums) = (thread::index_1d(), [0.0; 3]);
    for k in i.get()..n {
        let weight = weights[at[k] as usize];
        (0..9).for_each(|j| sums[j / 3] += blocks[k][j] * weight[j % 3]);
    }
    out[i] = sums;
}
