fn lookup(table: &[u32], at: usize) -> u32 {
    table[at] // helper
}

#[derive(Debug, PartialEq)]
struct Opaque(u32);

#[kernel]
fn fail(case: u32, n: usize, data: &[u32]) {
    let value = match case {
        0 => lookup(data, n),
        1 => 10 / (n as u32 - 9),                                     // divide
        2 => data[2..n][0],                                           // range
        3 => data.get(n).copied().expect("no such element"),          // expect
        4 => u8::try_from(n * 100).map_err(|_| n).unwrap().into(),    // unwrap
        5 => (0..4).step_by(n - 9).count() as u32,                    // inside core
        6 => panic!("{} of {:.1} and {:?}", n, n as f32, &data[..2]), // values
        7 => panic!("{}", ["even", "odd"][n % 2]),                    // string
        8 => panic!("{:?}!", Opaque(n as u32)),                       // opaque
        9 => {
            assert_eq!(data[0], n as u32, "case {case}"); // assert_eq
            0
        }
        10 => {
            gpu_assert!(n < 3, "too {large}"); // gpu_assert
            0
        }
        _ => unreachable!(), // unreachable
    };
    assert!(value != 77);
}

#[kernel]
fn one_thread_fails(x: u32, y: u32, z: u32) {
    use thread::*;
    let block = [blockIdx_x(), blockIdx_y(), blockIdx_z()];
    assert!(block != [2, 1, 3] || [threadIdx_x(), threadIdx_y(), threadIdx_z()] != [x, y, z]);
}

/// The thread that would end the loop panics first.
#[kernel]
fn wait_at_barriers(data: &[u32]) {
    static mut DONE: SharedArray<u32, 1> = SharedArray::UNINIT;
    let first = thread::threadIdx_x() == 0;
    if first {
        unsafe { DONE[0] = 0 };
    }
    loop {
        thread::sync_threads();
        if unsafe { DONE[0] } != 0 {
            break;
        }
        thread::sync_threads();
        if first {
            unsafe { DONE[0] = data[5] + 1 };
        }
    }
}

#[kernel]
fn wait_for_a_flag(data: &[u32], flag: &[DeviceAtomicU32]) {
    if thread::index_1d() == 0 {
        flag[0].store(data[5] + 1, AtomicOrdering::Release);
    }
    while flag[0].load(AtomicOrdering::Acquire) == 0 {}
}

#[kernel]
fn shuffle_after_a_panic(data: &[f32], out: &mut [f32]) {
    let i = thread::index_1d();
    out[i] = warp::reduce_sum_f32(data[i]);
}

fn depth(n: u64) -> u64 {
    if n == 0 { 0 } else { depth(n - 1).rotate_left(1) ^ n } // recursion
}

#[kernel]
fn recurse(n: u64, out: &mut [u64]) {
    out[thread::index_1d()] = depth(n);
}

#[kernel]
fn cut_text(at: usize, lengths: &mut [usize]) {
    let (i, text) = (thread::index_1d(), "café");
    lengths[i] = text[..at / 2].len();
    lengths[i] += text[at..].len(); // inside a character
}
