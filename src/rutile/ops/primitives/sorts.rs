//! Sorts of each row of a matrix: by counting if rows are tiny, in one block if they fit, and otherwise by Onesweep.

use crate::device::keys::{Key, Order};
use crate::device::sort::{self, Cell, Ranks};
use crate::device::tiles::{self, Plain, SLOTS, THREADS, Tiling, block};
use cuda_device::__private::scratch;
use cuda_device::atomic::AtomicOrdering::Relaxed;
use cuda_device::prelude::*;

const TILING: Tiling = Tiling { slots: 16, width: 1 };
const TILE: usize = TILING.len();
const LAST_DIGIT: u32 = 255;

/// What a sort gives for each element.
pub trait Outcome<T> {
    type Output;

    fn of(element: T, column: u32) -> Self::Output;
}

pub struct Elements;

impl<T> Outcome<T> for Elements {
    type Output = T;

    fn of(element: T, _: u32) -> T {
        element
    }
}

pub struct Indices;

impl<T> Outcome<T> for Indices {
    type Output = u64;

    fn of(_: T, column: u32) -> u64 {
        column.into()
    }
}

/// Each thread finds its element's place, by counting those of its row that come before it.
#[kernel]
pub fn sort_tiny_rows<T: Copy, O: Order<T>, R: Outcome<T>>(
    order: O,
    x: &[T],
    length: usize,
    out: ScatterSlice<R::Output>,
) {
    let i = thread::index_1d().get();
    if i < x.len() {
        let (start, column) = (i - i % length, (i % length) as u32);
        let (own, row, mut place) = (order.key(x[i]).to_ordered(), &x[start..][..length], 0);
        for (other, &element) in (0u32..).zip(row) {
            let key = order.key(element).to_ordered();
            place += u32::from((key < own) | (key == own) & (other < column));
        }
        out.store(start + place as usize, R::of(x[i], column));
    }
}

/// Each block takes as many rows as fit a tile, which must be fewer than 256.
///
/// It sorts their places by each byte of the keys, and then by row. Places past the end have the last digit.
#[kernel]
#[launch_bounds(256, 4)]
#[launch_contract(domain = 1, block = (256, 1, 1))]
pub fn sort_short_rows<T: Copy, O: Order<T>, R: Outcome<T>>(
    order: O,
    x: &[T],
    length: u32,
    out: ScatterSlice<R::Output>,
) {
    let (rows, bytes) = (TILE as u32 / length, O::Key::BYTES as u32);
    assert!((1..=LAST_DIGIT).contains(&rows));
    let start = block() * (rows * length) as usize;
    let tile = &x[start..x.len().min(start + (rows * length) as usize)];
    let ((words, sorted), ranks) = (scratch::<{ 2 * TILE }>().split_at(TILE), Ranks::new());
    let (mut origins, mut digits) = ([0; SLOTS], [0; SLOTS]);
    #[unroll]
    for slot in 0..TILING.slots {
        origins[slot] = TILING.place(slot) as u32;
    }

    for byte in 0..bytes + u32::from(rows > 1) {
        if byte < bytes && byte.is_multiple_of(4) {
            #[unroll]
            for slot in 0..TILING.slots {
                let place = slot * THREADS + tiles::thread();
                let key = order.key(tile[place.min(tile.len() - 1)]).to_ordered();
                words[place].store((key >> (8 * byte)) as u32, Relaxed);
            }
            thread::sync_threads();
        }
        if byte < bytes {
            #[unroll]
            for slot in 0..TILING.slots {
                digits[slot] = words[origins[slot] as usize % TILE].load(Relaxed) >> (8 * (byte % 4)) & LAST_DIGIT;
            }
        } else {
            #[unroll]
            for slot in 0..TILING.slots {
                digits[slot] = origins[slot] / length;
            }
        }
        #[unroll]
        for slot in 0..TILING.slots {
            digits[slot] = if origins[slot] < tile.len() as u32 { digits[slot] } else { LAST_DIGIT };
        }
        ranks.start(ranks.count(TILING, &digits));
        #[unroll]
        for slot in 0..TILING.slots {
            sorted[ranks.next(digits[slot]) as usize % TILE].store(origins[slot], Relaxed);
        }
        thread::sync_threads();
        #[unroll]
        for slot in 0..TILING.slots {
            origins[slot] = sorted[TILING.place(slot)].load(Relaxed);
        }
    }

    let out = out.narrow(start, tile.len());
    let elements = origins.map(|origin| tile[(origin as usize).min(tile.len() - 1)]);
    #[unroll]
    for slot in 0..TILING.slots {
        if TILING.place(slot) < out.len() {
            out.store(TILING.place(slot), R::of(elements[slot], origins[slot] % length));
        }
    }
}

/// Gives the start of this block's row and that row's cells, if there is such a row. The grid has rows along y and z.
fn own_row<C>(elements: usize, length: usize, cells: &[C]) -> Option<(usize, &[C])> {
    let row = thread::blockIdx_z() as usize * thread::gridDim_y() as usize + thread::blockIdx_y() as usize;
    let (rows, start) = (elements / length, row * length);
    (row < rows).then(|| (start, &cells[cells.len() / rows * row..][..cells.len() / rows]))
}

#[kernel]
#[launch_contract(domain = 3, block = (256, 1, 1))]
pub fn count_row_digits<T: Copy, O: Order<T>, C: Cell>(order: O, length: usize, x: &[T], cells: &[C]) {
    if let Some((start, cells)) = own_row(x.len(), length, cells) {
        sort::count_digits(order, &x[start..][..length], cells);
    }
}

#[kernel]
#[launch_bounds(256, sort::resident::<T, ()>())]
#[launch_contract(domain = 3, block = (256, 1, 1))]
pub fn sort_rows_pass<T: Plain, O: Order<T>, C: Cell>(
    order: O,
    length: usize,
    byte: u32,
    cells: &[C],
    x: &[T],
    out: ScatterSlice<T>,
) {
    if let Some((start, cells)) = own_row(x.len(), length, cells) {
        sort::pass::<T, (), C>(order, byte, cells, (&x[start..][..length], out.narrow(start, length)), None);
    }
}

#[kernel]
#[launch_bounds(256, sort::resident::<T, V>())]
#[launch_contract(domain = 3, block = (256, 1, 1))]
pub fn sort_row_pairs_pass<T: Plain, V: Plain, O: Order<T>, C: Cell>(
    order: O,
    length: usize,
    byte: u32,
    cells: &[C],
    x: &[T],
    out: ScatterSlice<T>,
    values: &[V],
    out_values: ScatterSlice<V>,
) {
    if let Some((start, cells)) = own_row(x.len(), length, cells) {
        let values = (&values[start..][..length], out_values.narrow(start, length));
        sort::pass(order, byte, cells, (&x[start..][..length], out.narrow(start, length)), Some(values));
    }
}
