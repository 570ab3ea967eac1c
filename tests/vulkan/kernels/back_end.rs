use core::sync::atomic::{AtomicI8, AtomicU16, AtomicU32, AtomicU64, Ordering::*};

#[kernel]
fn narrow_atomics(bytes: &[AtomicI8], shorts: &[AtomicU16], longs: &[AtomicU64]) {
    let i = thread::index_1d().get();
    bytes[i % 3].fetch_add(1, Relaxed);
    bytes[3].fetch_min(-((i % 100) as i8), Relaxed);
    shorts[i % 2].fetch_xor(i as u16 * 7, Relaxed);
    longs[0].fetch_add((i as u64) << 28, Relaxed);
}

/// Each thread writes one byte of shared memory, so four of them share a word.
#[kernel]
#[launch_contract(domain = 1, block = (64, 1, 1))]
fn reverse_bytes(data: &mut [u8]) {
    let (stage, t, i) = (shared!([u8; 64]), thread::threadIdx_x() as usize, thread::index_1d());
    stage[t] = data[i];
    thread::sync_threads();
    data[i] = stage[63 - t];
}

/// One more warp returns in each round. The others' barriers must still hold.
#[kernel]
unsafe fn leave_early(rounds: u32, out: *mut u32) {
    static mut WORDS: SharedArray<u32, 128> = SharedArray::UNINIT;
    let (t, mut x) = (thread::threadIdx_x() as usize, thread::threadIdx_x());
    for round in 0..rounds as usize {
        if t < 32 * round {
            return;
        }
        unsafe { WORDS[t] = x };
        thread::sync_threads();
        x += unsafe { WORDS[127 - t % 32] };
        thread::sync_threads();
        unsafe { *out.add(t) = x };
    }
}

#[kernel]
unsafe fn locked(lock: &[AtomicU32], total: *mut u32) {
    for _ in 0..2 {
        while lock[0].compare_exchange(0, 1, Acquire, Relaxed).is_err() {}
        unsafe { *total += thread::index_1d().get() as u32 };
        lock[0].store(0, Release);
    }
}

/// A driver once left the upper half of such a clamp undefined.
#[kernel]
fn clamped(last: usize, out: &mut [u64]) {
    let place = thread::blockIdx_x() as usize * 16 + thread::threadIdx_x() as usize;
    out[thread::index_1d()] = place.saturating_sub(3).min(last) as u64;
}

/// The operands are packed, so each is made of two words.
#[kernel]
fn long_quotients(operands: &[[[u32; 2]; 2]], out: &mut [[u64; 4]]) {
    let i = thread::index_1d();
    let [a, b] = operands[i].map(|[low, high]| u64::from(high) << 32 | u64::from(low));
    out[i] = [a / b, a % b, (a as i64 / b as i64) as u64, (a as i64 % b as i64) as u64];
}

/// A driver once got these wrong, or failed to compile them. It gave the second remainder the value of the first.
#[kernel]
fn idioms(operands: &[[u64; 2]], table: &[u32], out: &mut [[u64; 10]]) {
    let i = thread::index_1d();
    let [a, b] = operands[i];
    out[i][0] = table[a as usize % 4001].into();
    out[i][1] = table[b as usize % 4001].into();
    out[i][2] = a.saturating_add(b);
    out[i][3] = b.saturating_sub(1 << 54);
    out[i][4] = (a as u16).swap_bytes().into();
    out[i][5] = a / (u64::MAX - 6);
    out[i][6] = (a as i64 / -7) as u64;
    out[i][7] = (b as i64 % 1024) as u64;
    out[i][8] = a.cmp(&b) as u64;
    out[i][9] = (a as i32).cmp(&(b as i32)) as u32 as u64;
}

/// Each iteration has enough loads for them to be tied together, and a check, after which the lanes must meet again.
#[kernel]
fn weighted_rows(counts: &[u32], rows: &[[f32; 7]], weights: &[f64], out: &mut [f64]) {
    let i = thread::index_1d();
    out[i] = (0..counts[i] as usize).map(|n| rows[n].iter().sum::<f32>() as f64 * weights[n]).sum();
}

#[kernel]
fn round_trips(x: &[u32], out: &mut [[u64; 3]]) {
    let i = thread::index_1d();
    let (whole, small) = (x[i], x[i] as f32 / 1e6);
    out[i] = [whole as f32 as u64, f16::from_f32(small).to_f32().to_bits().into(), (whole as f64 as f32) as f64 as u64];
}

#[kernel]
fn element_or_seven(at: usize, x: &[u32], out: &mut [u32]) {
    out[thread::index_1d()] = x.get(at).copied().unwrap_or(7);
}
