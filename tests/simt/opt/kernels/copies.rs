// Each thread works on its own row of 80 elements.
const ROW: usize = 80;

#[kernel]
pub fn gather_records(order: &[u32], x: &[[f64; 9]], out: &mut [[f64; 9]]) {
    let i = thread::index_1d().get();
    if i < out.len() {
        out[i] = x[order[i] as usize];
    }
}

#[kernel]
pub fn through_shared(x: &[[u16; 300]], out: &mut [[u16; 300]]) {
    assert!(thread::gridDim_x() == 1);
    let (stage, t) = (shared!([[u16; 300]; 4]), thread::threadIdx_x() as usize);
    stage[t] = x[t];
    thread::sync_threads();
    out[t] = stage[3 - t];
}

/// Copies, moves, fills and compares runs whose starts and lengths come from `plans`.
#[kernel]
pub fn runs<T: Copy + Ord + Default>(plans: &[[u32; 3]], x: &[T], rows: &mut [[T; ROW]], verdicts: &mut [[i8; 3]]) {
    let i = thread::index_1d().get();
    if i < plans.len() {
        let ([from, to, length], row) = (plans[i].map(|each| each as usize), &mut rows[i]);
        row[to..to + length].copy_from_slice(&x[from..from + length]);
        row.copy_within(to..to + length, from);
        let (ours, theirs) = (&row[to..to + length], &x[from..from + length]);
        verdicts[i] = [(ours == theirs) as i8, ours.cmp(theirs) as i8, (row[..12] == x[..12]) as i8];
        // SAFETY: the run is inside the row, and any bytes are an integer.
        unsafe { row[from / 2..][..length / 2].as_mut_ptr().write_bytes(length as u8, length / 2) };
    }
}

#[kernel]
pub fn equal_keys(keys: &[[u32; 8]], out: &mut [[u32; 6]]) {
    let i = thread::index_1d().get();
    if i < out.len() {
        out[i] = if keys[i] == keys[0] { [u32::MAX; 6] } else { [0; 6] };
    }
}
