//! Kernels that would pass if a rule about slices, tables or barriers were a little too generous. All must be refused.

use atomic::AtomicOrdering::*;
use core::cell::Cell;
use cuda_device::{cooperative_launch, grid};
use thread::*;

fn own() -> usize {
    index_1d().get()
}

fn lane() -> usize {
    threadIdx_x() as usize
}

fn block() -> usize {
    blockIdx_x() as usize
}

fn churn(s: &mut [u32]) {
    if let [first, rest @ ..] = s {
        churn(rest);
        *first += 1;
        churn(rest)
    }
}

fn total(s: &[u32]) -> u32 {
    if let [first, rest @ ..] = s { total(rest) * first + total(rest) } else { 1 }
}

fn cells(s: &[Cell<u32>]) {
    if let [first, rest @ ..] = s {
        cells(rest);
        first.set(first.get() + 1);
        cells(rest)
    }
}

fn last(s: &mut [u32]) -> &mut u32 {
    if s.len() > 1 {
        let r = last(&mut s[1..]);
        core::hint::black_box(0);
        r
    } else {
        &mut s[0]
    }
}

fn stash<'a>(s: &'a mut [u32], c: &Cell<Option<&'a mut u32>>) {
    if s.len() > 1 {
        stash(&mut s[1..], c);
        core::hint::black_box(0);
    } else {
        c.set(s.first_mut())
    }
}

fn call_dynamic<'a>(s: &'a mut [u32], f: &mut dyn FnMut(&'a mut u32)) {
    if s.len() > 1 {
        call_dynamic(&mut s[1..], f);
        core::hint::black_box(0);
    } else {
        f(&mut s[0])
    }
}

fn call_generic<'a, F: FnMut(&'a mut u32)>(s: &'a mut [u32], mut f: F) {
    if s.len() > 1 {
        call_generic(&mut s[1..], f);
        core::hint::black_box(0);
    } else {
        f(&mut s[0])
    }
}

fn two(a: &mut [u32], b: &mut [u32]) {
    churn(a);
    churn(b)
}

#[kernel]
fn writes_through_cells(n: usize, y: &mut [u32]) {
    cells(Cell::from_mut(&mut y[..n + own() % 2]).as_slice_of_cells())
}

#[kernel]
fn kept_as_a_result(n: usize, y: &mut [u32]) {
    let s = shared!([u32; 1024]);
    let (lo, hi) = s.split_at_mut(lane() * n);
    let r = last(&mut hi[..n]);
    sync_threads();
    *r += 1;
    y[own()] = *lo.last().unwrap_or(&0);
}

#[kernel]
fn kept_in_a_cell(n: usize, y: &mut [u32]) {
    let s = shared!([u32; 1024]);
    let (lo, hi) = s.split_at_mut(lane() * n);
    let c = Cell::new(None);
    stash(&mut hi[..n], &c);
    sync_threads();
    *c.take().unwrap() += 1;
    y[own()] = *lo.last().unwrap_or(&0);
}

#[kernel]
fn kept_by_a_dyn_closure(n: usize, y: &mut [u32]) {
    let s = shared!([u32; 1024]);
    let (lo, hi) = s.split_at_mut(lane() * n);
    let mut k = None;
    call_dynamic(&mut hi[..n], &mut |v| k = Some(v));
    sync_threads();
    *k.unwrap() += 1;
    y[own()] = *lo.last().unwrap_or(&0);
}

#[kernel]
fn kept_by_a_closure(n: usize, y: &mut [u32]) {
    let s = shared!([u32; 1024]);
    let (lo, hi) = s.split_at_mut(lane() * n);
    let mut k = None;
    call_generic(&mut hi[..n], |v| k = Some(v));
    sync_threads();
    *k.unwrap() += 1;
    y[own()] = *lo.last().unwrap_or(&0);
}

#[kernel]
fn shares_its_second_slice(n: usize, y: &mut [u32]) {
    let (a, b) = y.split_at_mut(n);
    two(&mut b[own() * n..][..n], a)
}

#[kernel]
fn kept_from_the_last_round(n: usize, y: &mut [u32]) {
    let s = shared!([u32; 1024]);
    let (lo, mut hi) = s.split_at_mut(lane() * n);
    hi = &mut hi[..n];
    let mut old: Option<&mut [u32]> = None;
    for c in hi.chunks_mut(2) {
        if let Some(o) = old.take() {
            churn(o)
        }
        old = Some(c);
        sync_threads();
        y[own()] += *lo.last().unwrap_or(&0);
    }
}

#[kernel]
fn kept_by_a_call_that_never_returns(n: usize, y: &mut [u32]) {
    fn go(r: &mut [u32], lo: &[u32], y: &mut u32) {
        let f: [fn(&mut [u32]) -> &mut u32; 2] = [last, |s| &mut s[0]];
        let v = f[r.len() % 2](r);
        loop {
            sync_threads();
            *v += 1;
            *y += lo.last().unwrap_or(&0);
        }
    }
    let s = shared!([u32; 1024]);
    let (lo, hi) = s.split_at_mut(lane() * n);
    go(&mut hi[..n], lo, &mut y[own()])
}

#[kernel]
fn elements_wider_than_the_arrays(n: usize, y: &mut [u32]) {
    fn f(s: &mut [[u32; 4]]) {
        if let [a, r @ ..] = s {
            f(r);
            a[3] += 1;
            f(r)
        }
    }
    f(&mut y[own() * n..].as_chunks_mut::<4>().0[..n])
}

#[kernel]
fn one_of_two_arrays(n: usize, y: &mut [u32], z: &mut [u32]) {
    churn(if n > 2 { &mut y[own() * n..][..n] } else { &mut z[own()..][..n] })
}

#[kernel]
fn reads_what_others_write(n: usize, y: &mut [u32]) {
    let t = total(&y[..n]);
    y[own()] = t;
}

#[kernel]
fn writes_past_its_slice(n: usize, y: &mut [u32]) {
    let t = &mut y[own() * n..];
    churn(&mut t[..n]);
    t[n] = 1;
}

#[kernel]
#[cooperative_launch]
fn reads_in_two_phases(y: &mut [u32]) {
    if own() == 0 {
        y[0] = 1
    }
    grid::sync();
    let a = y[0];
    grid::sync();
    if own() == 0 {
        y[0] = 5
    }
    grid::sync();
    y[2 + own() + if own() % 2 == 0 { a } else { y[0] } as usize] = 1;
}

#[kernel]
#[cooperative_launch]
fn reads_in_different_rounds(n: usize, y: &mut [u32]) {
    let mut a = 0;
    for k in 0..n {
        if own() == 0 {
            y[0] += 1
        }
        grid::sync();
        if k == own() {
            a = y[0]
        }
        grid::sync();
    }
    y[1 + own() - a as usize] = 1;
}

#[kernel]
fn table_changed_in_a_loop(n: usize, y: &mut [u32]) {
    let mut t = [0usize, 1, 2, 3];
    for _ in 0..n {
        y[own() / 4 * 4 + t[own() % 4]] = 1;
        t[1] = 0;
    }
}

#[kernel]
fn table_changed_at_any_index(n: usize, y: &mut [u32]) {
    let mut t = [0usize, 1, 2, 3];
    t[n] = 0;
    y[own() / 4 * 4 + t[own() % 4]] = 1;
}

static mut ORDER: [usize; 4] = [0, 1, 2, 3];

#[kernel]
fn mutable_table(y: &mut [u32]) {
    y[own() / 4 * 4 + unsafe { ORDER[own() % 4] }] = 1;
}

#[kernel]
fn flag_that_another_block_sets(c: &[DeviceAtomicU32], y: &mut [u32]) {
    let s = shared!([u32; 1024]);
    if block() == 0 {
        c[0].store(1, Relaxed)
    }
    sync_threads();
    if c[0].load(Relaxed) == 0 {
        sync_threads();
    }
    y[own()] = s[0];
}
