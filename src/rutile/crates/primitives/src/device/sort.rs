//! A stable radix sort, which reads and writes the array once for each byte of the key.
//!
//! It is Adinets and Merrill's Onesweep. A first kernel counts the digits of all bytes. In each pass, a block then counts
//! its own tile's digits, publishes the counts, and sorts the tile in shared memory. By then earlier blocks have published
//! theirs, so it knows where each digit's run goes, and writes the runs.
//!
//! The cells are rows of 256, one cell for each digit: first the counts of each byte, and then a row for each block.
//!
//! On Vulkan no block may wait for another, and shared memory may not hold a tile. So the host launches each pass twice.
//! The first launch only fills the cells, and in the second each thread writes its own elements to their places.

use super::fold::{REDUCE_BYTES, reduce_tiling};
use super::keys::{Key, Order};
use super::tiles::{self, LANES, Plain, SLOTS, THREADS, Tiling, WARPS, block, blocks, lane, scan_warp, warp};
use cuda_device::__private::{match_byte, scratch};
use cuda_device::arch;
use cuda_device::atomic::AtomicOrdering::{AcqRel, Relaxed};
use cuda_device::prelude::*;

const DIGITS: usize = 256;
/// The rows that a block looks back at in one go.
const WINDOW: usize = 8;
/// The rows before the first block's. They hold the counts, and leave room for a window.
const HEAD: usize = 16;
/// The elements of each thread, if they are single words without values. Three such blocks fit a multiprocessor.
const SMALL_SLOTS: usize = 24;
/// Otherwise two do, and each thread has so many words of shared memory. The elements use it first, and then the values.
const WORDS: usize = 48;
const MOST_SLOTS: usize = 32;

/// The longest array whose counts fit in cells of 32 bits.
pub const MOST_NARROW: usize = 1 << 29;

/// Holds a count, and above it a status in two bits: empty, one block's count, or that of all blocks up to it.
///
/// Odd passes flip the top bit, so that the last pass's prefixes read as empty, and the cells need no new zeros.
pub trait Cell: Sized {
    const BITS: u32;
    /// An integer of that width.
    type Index: Plain + Into<u64>;

    fn index(wide: u64) -> Self::Index;
    fn get(&self) -> u64;
    fn add(&self, count: u32);
    fn publish(&self, byte: u32, count: u64, is_prefix: bool);

    /// Adds up the earlier blocks' counts of this thread's digit, back to one that has a prefix. The first always does.
    fn look_back(cells: &[Self], byte: u32) -> u64;

    /// Gives where this block's run of this thread's digit goes, in the second of two launches.
    ///
    /// The rows after the counts of the bytes count the blocks of the first. The thread that arrives last for a digit
    /// replaces each block's count by its place. `start` is that of the first block.
    fn without_waiting(cells: &[Self], byte: u32, start: u64, count: u32) -> Option<u64>;
}

macro_rules! cells {
    ($($Atomic:ty: $t:ty),*) => {$(
        impl Cell for $Atomic {
            const BITS: u32 = <$t>::BITS;
            type Index = $t;

            fn index(wide: u64) -> $t {
                wide as $t
            }

            fn get(&self) -> u64 {
                self.load(Relaxed) as u64
            }

            fn add(&self, count: u32) {
                self.fetch_add(count as $t, Relaxed);
            }

            fn publish(&self, byte: u32, count: u64, is_prefix: bool) {
                let status = (1 + u32::from(is_prefix)) ^ (byte % 2 * 2);
                self.store((status as $t) << (Self::BITS - 2) | count as $t, Relaxed);
            }

            #[device]
            fn without_waiting(cells: &[Self], byte: u32, start: u64, count: u32) -> Option<u64> {
                let in_row = |row: usize| &cells[row * DIGITS + tiles::thread()];
                let (arrivals, own) = (in_row(HEAD - WINDOW + byte as usize), in_row(HEAD + block()));
                if arrivals.load(Relaxed) as usize == blocks() {
                    return Some(own.get());
                }
                own.store(count as $t, Relaxed);
                if arrivals.fetch_add(1, AcqRel) as usize + 1 == blocks() {
                    let mut place = start as $t;
                    for first in (0..blocks()).step_by(WINDOW) {
                        let mut seen = [0; WINDOW];
                        #[unroll]
                        for at in 0..WINDOW {
                            seen[at] = in_row(HEAD + (first + at).min(blocks() - 1)).load(Relaxed);
                        }
                        #[unroll]
                        for at in 0..WINDOW {
                            if first + at < blocks() {
                                in_row(HEAD + first + at).store(place, Relaxed);
                                place = place.wrapping_add(seen[at]);
                            }
                        }
                    }
                }
                None
            }

            #[device]
            fn look_back(cells: &[Self], byte: u32) -> u64 {
                const STATUS: $t = 3 << (<$t>::BITS - 2);
                let [total, prefix] = [1, 2].map(|status| ((status ^ (byte % 2 * 2)) as $t) << (Self::BITS - 2));
                let (mut sum, mut row): ($t, _) = (0, HEAD + block());
                loop {
                    let (window, mut seen) = (&cells[(row - WINDOW) * DIGITS..][..WINDOW * DIGITS], [0; WINDOW]);
                    #[unroll]
                    for at in 0..WINDOW {
                        seen[at] = window[at * DIGITS + tiles::thread()].load(Relaxed);
                    }
                    // Only the nearest cell that is not a total counts, with the totals after it.
                    let (mut part, mut nearest): ($t, _) = (0, total);
                    #[unroll]
                    for at in 0..WINDOW {
                        if seen[at] & STATUS != total {
                            (part, nearest) = (0, seen[at]);
                        }
                        part = part.wrapping_add(seen[at]);
                    }
                    if nearest & STATUS == prefix {
                        return (sum.wrapping_add(part) & !STATUS) as u64;
                    } else if nearest == total {
                        (sum, row) = (sum.wrapping_add(part), row - WINDOW);
                    }
                }
            }
        }
    )*};
}
cells!(DeviceAtomicU32: u32, DeviceAtomicU64: u64);

/// The zeroed cells that all the passes of a sort need.
pub const fn cells(blocks: usize) -> usize {
    (HEAD + blocks) * DIGITS
}

const fn is_small<T: Plain, V: Plain>() -> bool {
    T::WORDS + V::WORDS == 1
}

/// The blocks that should fit a multiprocessor.
pub const fn resident<T: Plain, V: Plain>() -> u32 {
    if is_small::<T, V>() { 3 } else { 2 }
}

pub const fn tiling<T: Plain, V: Plain>() -> Tiling {
    let words = if T::WORDS > V::WORDS { T::WORDS } else { V::WORDS };
    assert!(words <= WORDS, "the elements or the values are too large to sort; sort their indices");
    let slots = if WORDS / words > MOST_SLOTS { MOST_SLOTS } else { WORDS / words };
    Tiling { slots: if is_small::<T, V>() { SMALL_SLOTS } else { slots }, width: 1 }
}

/// Counts the digits of every byte of the keys. A block may take fewer than 2^32 elements.
#[device]
pub fn count_digits<T: Copy, O: Order<T>, C: Cell>(order: O, x: &[T], cells: &[C]) {
    let (tiling, counts, mut tile) =
        (const { reduce_tiling::<T>(REDUCE_BYTES) }, shared!([[BlockAtomicU32; DIGITS]; 8]), block());
    while tile * tiling.len() < x.len() {
        tiling.read(x, tile, |_, element| {
            #[unroll]
            for byte in 0..O::Key::BYTES {
                counts[byte][order.digit(element, byte as u32)].fetch_add(1, Relaxed);
            }
        });
        tile += blocks();
    }
    thread::sync_threads();
    for byte in 0..O::Key::BYTES {
        if let count @ 1.. = counts[byte][tiles::thread()].load(Relaxed) {
            cells[byte * DIGITS + tiles::thread()].add(count);
        }
    }
}

/// Finds where each element goes when a block sorts its tile by a digit. All threads call each method together.
pub struct Ranks<'a> {
    /// For each warp and digit, first its count, and then its next place.
    counts: &'a [BlockAtomicU32; WARPS * DIGITS],
    totals: &'a [BlockAtomicU32; WARPS],
}

/// How often this thread's digit occurs in the block, and in the warps before each.
#[derive(Clone, Copy)]
pub struct Counts {
    all: u32,
    before_warp: [u32; WARPS],
}

impl Ranks<'_> {
    pub fn new() -> Self {
        Self { counts: scratch(), totals: scratch() }
    }

    fn of_warp(&self, digit: usize) -> &BlockAtomicU32 {
        &self.counts[warp() * DIGITS + digit % DIGITS]
    }

    /// Each warp counts the digits of its slots, and then each thread adds up the counts of one digit.
    #[device]
    pub fn count(&self, tiling: Tiling, digits: &[u32; SLOTS]) -> Counts {
        #[unroll]
        for row in 0..DIGITS / LANES {
            self.of_warp(row * LANES + lane()).store(0, Relaxed);
        }
        warp::sync_mask(u32::MAX);
        #[unroll]
        for slot in 0..tiling.slots {
            self.of_warp(digits[slot] as usize).fetch_add(1, Relaxed);
        }
        thread::sync_threads();
        let mut counts = Counts { all: 0, before_warp: [0; WARPS] };
        #[unroll]
        for warp in 0..WARPS {
            counts.before_warp[warp] = counts.all;
            counts.all += self.counts[warp * DIGITS + tiles::thread()].load(Relaxed);
        }
        counts
    }

    /// Finds where each warp's elements with this thread's digit start, and gives the first warp's place.
    #[device]
    pub fn start(&self, counts: Counts) -> u32 {
        // Unlike `block::exclusive_scan`, this needs only one barrier.
        let in_warp = scan_warp(counts.all, |a, b| a + b);
        if lane() == LANES - 1 {
            self.totals[warp()].store(in_warp, Relaxed);
        }
        thread::sync_threads();
        let mut start = in_warp - counts.all;
        #[unroll]
        for earlier in 0..WARPS {
            start += self.totals[earlier].load(Relaxed) * u32::from(earlier < warp());
        }
        #[unroll]
        for warp in 0..WARPS {
            self.counts[warp * DIGITS + tiles::thread()].store(start + counts.before_warp[warp], Relaxed);
        }
        thread::sync_threads();
        start
    }

    /// Gives each lane the next place for its digit, in the order of the lanes.
    pub fn next(&self, digit: u32) -> u32 {
        let (alike, next) = (match_byte(digit as u8), self.of_warp(digit as usize));
        let (count, is_last) = ((alike & warp::lanemask_le()).count_ones(), alike & warp::lanemask_gt() == 0);
        let end = next.load(Relaxed) + count;
        warp::sync_mask(u32::MAX);
        if is_last {
            next.store(end, Relaxed);
        }
        warp::sync_mask(u32::MAX);
        end - 1
    }
}

/// A tile in shared memory, with one plane for each word of an element.
struct Planes<'a> {
    words: &'a [BlockAtomicU32],
    len: usize,
}

impl Planes<'_> {
    #[device]
    fn set<T: Plain>(&self, place: u32, value: T) {
        #[unroll]
        for word in 0..T::WORDS {
            self.words[word * self.len + place.min(self.len as u32 - 1) as usize].store(value.word(word), Relaxed);
        }
    }

    fn get<T: Plain>(&self, place: usize) -> T {
        T::from_words(|word| self.words[word * self.len + place].load(Relaxed))
    }

    /// Replaces each slot's value by one from a row of the whole block.
    #[device]
    fn gather<T: Plain>(&self, tiling: Tiling, mut values: [T; SLOTS]) -> [T; SLOTS] {
        #[unroll]
        for slot in 0..tiling.slots {
            values[slot] = self.get(slot * THREADS + tiles::thread());
        }
        values
    }
}

/// Sorts by one byte of the keys. The passes must go through the bytes in order, from byte 0.
///
/// The last tile is filled up with elements that are given the last digit. So they stay at its end, and are not written.
#[device]
pub fn pass<T: Plain, V: Plain, C: Cell>(
    order: impl Order<T>,
    byte: u32,
    cells: &[C],
    (x, out): (&[T], ScatterSlice<T>),
    values: Option<(&[V], ScatterSlice<V>)>,
) {
    let (tiling, thread) = (const { tiling::<T, V>() }, tiles::thread());
    tiling.require_grid(x.len());
    assert!(C::BITS == 64 || x.len() <= MOST_NARROW, "the cells are too narrow for the array");
    assert!(byte < 8 && out.len() == x.len() && values.as_ref().is_none_or(|(_, out)| out.len() == x.len()));
    let words: &[_] = match const { (is_small::<T, V>(), T::WORDS <= 1 && V::WORDS <= 1) } {
        (true, _) => scratch::<{ SMALL_SLOTS * THREADS }>(),
        (_, true) => scratch::<{ MOST_SLOTS * THREADS }>(),
        _ => scratch::<{ WORDS * THREADS }>(),
    };
    let sorted = Planes { words, len: tiling.len() };
    let (ranks, offsets) = (Ranks::new(), Planes { words: scratch::<{ 2 * DIGITS }>(), len: DIGITS });
    let (whole, rest) = (tiling.len() as u32, x.len().wrapping_sub(block() * tiling.len()) as u32);
    let mut length = if block() + 1 == blocks() { rest.clamp(1, whole) } else { whole };

    // Each warp counts its digits.
    let (elements, mut digits) = (tiling.read_padded(x), [0; SLOTS]);
    #[unroll]
    for slot in 0..tiling.slots {
        digits[slot] = order.digit(elements[slot], byte) as u32;
    }
    if length < whole {
        #[unroll]
        for slot in 0..tiling.slots {
            if tiling.place(slot) as u32 >= length {
                digits[slot] = DIGITS as u32 - 1;
            }
        }
    }
    let counts = ranks.count(tiling, &digits);

    // Each thread has a digit, and publishes its count.
    let (cell, mut before) = (&cells[(HEAD + block()) * DIGITS + thread], 0);
    let is_direct = arch::is_vulkan();
    if is_direct || block() == 0 {
        before = block::exclusive_scan(cells[byte as usize * DIGITS + thread].get(), 0, |a, b| a + b);
    }
    if !is_direct {
        cell.publish(byte, before + u64::from(counts.all), block() == 0);
    } else if let Some(place) = C::without_waiting(cells, byte, before, counts.all) {
        before = place;
    } else {
        length = 0;
    }
    let start = ranks.start(counts);

    // Sort the tile, and find where each digit's run goes.
    let mut places = [0; SLOTS];
    #[unroll]
    for slot in 0..tiling.slots {
        places[slot] = ranks.next(digits[slot]);
        if !is_direct {
            sorted.set(places[slot], elements[slot]);
        }
    }
    if !is_direct && block() > 0 {
        before = C::look_back(cells, byte);
        cell.publish(byte, before + u64::from(counts.all), true);
    }
    offsets.set(thread as u32, C::index(before.wrapping_sub(start.into())));
    thread::sync_threads();

    // Neighbouring threads write neighbouring elements of a run.
    let (elements, mut indices) =
        (if is_direct { elements } else { sorted.gather(tiling, elements) }, [C::index(0); SLOTS]);
    let place = |slot: usize| if is_direct { places[slot] as usize } else { slot * THREADS + thread };
    #[unroll]
    for slot in 0..tiling.slots {
        let offset: u64 = offsets.get::<C::Index>(order.digit(elements[slot], byte)).into();
        indices[slot] = C::index(offset.wrapping_add(place(slot) as u64));
    }
    if length < whole {
        #[unroll]
        for slot in 0..tiling.slots {
            if place(slot) as u32 >= length {
                indices[slot] = C::index(u64::MAX);
            }
        }
    }
    let end = if C::BITS == 32 { x.len().min(MOST_NARROW) } else { x.len() };
    write(tiling, &elements, &indices, out.narrow(0, end));

    // The values take the same way.
    let Some((values, out)) = values else { return };
    let values = tiling.read_padded(values);
    if is_direct {
        return write(tiling, &values, &indices, out.narrow(0, end));
    }
    thread::sync_threads();
    #[unroll]
    for slot in 0..tiling.slots {
        sorted.set(places[slot], values[slot]);
    }
    thread::sync_threads();
    write(tiling, &sorted.gather(tiling, values), &indices, out.narrow(0, end));
}

/// Writes the values whose indices are in bounds.
#[device]
fn write<T: Copy, I: Copy + Into<u64>>(
    tiling: Tiling,
    values: &[T; SLOTS],
    indices: &[I; SLOTS],
    out: ScatterSlice<T>,
) {
    #[unroll]
    for slot in 0..tiling.slots {
        let index = indices[slot].into() as usize;
        if index < out.len() {
            out.store(index, values[slot]);
        }
    }
}
