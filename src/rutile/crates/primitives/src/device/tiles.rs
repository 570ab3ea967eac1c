//! How a block's threads share out a tile, which is the part of an array that the block holds in registers.

use cuda_core::DeviceCopy;
use cuda_device::prelude::*;

pub const THREADS: usize = 256;
pub const LANES: usize = 32;
pub const WARPS: usize = THREADS / LANES;
/// The most elements that a thread holds. An array of this length costs only the registers that are used.
pub const SLOTS: usize = 32;

/// How far ahead of its own tile a block has memory fetched, in bytes. That is a few microseconds of reading.
const AHEAD: usize = 4 << 20;
const LINE: usize = 128;

/// Data that may pass between threads.
pub trait Plain: DeviceCopy + Send + 'static {
    /// The number of 32-bit words that a value takes.
    #[doc(hidden)]
    const WORDS: usize = size_of::<Self>().div_ceil(4);

    #[doc(hidden)]
    fn word(self, index: usize) -> u32 {
        cuda_device::__private::word(self, index)
    }

    #[doc(hidden)]
    fn from_words(word: impl FnMut(usize) -> u32) -> Self {
        cuda_core::__from_words(word)
    }
}

impl<T: DeviceCopy + Send + 'static> Plain for T {}

pub fn thread() -> usize {
    thread::threadIdx_x() as usize
}

pub fn lane() -> usize {
    thread() % LANES
}

pub fn warp() -> usize {
    thread() / LANES
}

pub fn block() -> usize {
    thread::blockIdx_x() as usize
}

pub fn blocks() -> usize {
    thread::gridDim_x() as usize
}

/// The value of another lane, which `shuffle` names.
pub fn shuffled<T: Plain>(value: T, shuffle: impl Fn(u32) -> u32) -> T {
    T::from_words(|index| shuffle(value.word(index)))
}

pub fn of_lane<T: Plain>(value: T, lane: usize) -> T {
    shuffled(value, |word| warp::shuffle(word, lane as u32))
}

/// Combines the values of the lanes up to this one, its own included.
#[device]
pub fn scan_warp<T: Plain>(mut value: T, combine: impl Fn(T, T) -> T) -> T {
    #[unroll]
    for step in 0..LANES.ilog2() {
        let below = shuffled(value, |word| warp::shuffle_up(word, 1 << step));
        if lane() >= 1 << step {
            value = combine(below, value);
        }
    }
    value
}

/// Gives `visit` every `step`th element from `at` on, with its index. The loads of several start together.
#[device]
pub fn read_strided<T: Copy>(x: &[T], mut at: usize, step: usize, mut visit: impl FnMut(usize, T)) {
    const MOST: usize = 8;
    let count = const { if size_of::<T>() > 8 { MOST / 2 } else { MOST } };
    while let Some(&first) = x.get(at) {
        let mut batch = [first; MOST];
        #[unroll]
        for k in 1..count {
            batch[k] = x[(at + k * step).min(x.len() - 1)];
        }
        #[unroll]
        for k in 0..count {
            if at + k * step < x.len() {
                visit(at + k * step, batch[k]);
            }
        }
        at += count * step;
    }
}

/// Each warp has a run of the tile, which is cut into rows. In a row, each lane has `width` neighbouring elements.
#[derive(Clone, Copy)]
pub struct Tiling {
    /// The elements of each thread.
    pub slots: usize,
    pub width: usize,
}

impl Tiling {
    /// Gives each thread about `bytes` of elements of some size, one in a row.
    pub const fn of(bytes: usize, size: usize) -> Self {
        let slots = bytes / if size == 0 { 1 } else { size };
        Self { slots: if slots > SLOTS { SLOTS } else { slots + (slots == 0) as usize }, width: 1 }
    }

    /// Gives each lane as many neighbours of some size as one access can move.
    pub const fn widened(self, size: usize) -> Self {
        let width = if size.is_power_of_two() && size < 16 { 16 / size } else { 1 };
        Self { width: if self.slots.is_multiple_of(width) { width } else { 1 }, ..self }
    }

    pub const fn len(self) -> usize {
        self.slots * THREADS
    }

    /// The tiles of an array. An empty one has one, so that a launch still writes its result.
    pub const fn count(self, length: usize) -> usize {
        length.div_ceil(self.len()) + (length == 0) as usize
    }

    /// Panics unless the launch has a block for each tile of an array.
    pub fn require_grid(self, length: usize) {
        assert!(blocks() == self.count(length), "the launch needs a block for each {} elements", self.len());
    }

    /// The place in a tile of one of this thread's elements.
    pub fn place(self, slot: usize) -> usize {
        warp() * LANES * self.slots + lane() * self.width + slot / self.width * LANES * self.width + slot % self.width
    }

    /// Gives `visit` each slot whose element lies in the array, with that element.
    #[device]
    pub fn read<T: Copy>(self, x: &[T], tile: usize, mut visit: impl FnMut(usize, T)) {
        let start = tile * self.len();
        if let Some(whole) = x.get(start..start + self.len()) {
            #[unroll]
            for slot in 0..self.slots {
                visit(slot, whole[self.place(slot)]);
            }
        } else {
            let part = &x[start.min(x.len())..];
            let part = &part[..part.len().min(self.len())];
            #[unroll]
            for slot in 0..self.slots {
                if let Some(&value) = part.get(self.place(slot)) {
                    visit(slot, value);
                }
            }
        }
    }

    /// Starts to fetch the tile of a later block. A block waits for the slowest load of all blocks before it, and loads
    /// that find their lines in the cache are all quick. `size` is that of an element in all the arrays that are read.
    #[device]
    pub fn fetch_ahead<T>(self, x: &[T], size: usize) {
        let (start, step) = (block() * self.len() + AHEAD / size.max(1), (LINE / size_of::<T>().max(1)).max(1));
        #[unroll]
        for round in 0..self.slots.div_ceil(step) {
            let place = (round * THREADS + thread()) * step;
            if let Some(element) = x.get(start + place).filter(|_| place < self.len()) {
                cuda_device::__private::prefetch(element);
            }
        }
    }

    /// Reads this block's tile of an array that is not empty. Slots past the end get the last element.
    pub fn read_padded<T: Copy>(self, x: &[T]) -> [T; SLOTS] {
        let mut values = [x[x.len() - 1]; SLOTS];
        self.read(x, block(), |slot, value| values[slot] = value);
        values
    }

    /// Writes this block's tile, as far as the array goes.
    #[device]
    pub fn write<T>(self, out: &ScatterSlice<T>, value: impl Fn(usize) -> T) {
        let start = block() * self.len();
        if start + self.len() <= out.len() {
            #[unroll]
            for slot in 0..self.slots {
                out.store(start + self.place(slot), value(slot));
            }
        } else {
            let part = out.narrow(start, self.len());
            #[unroll]
            for slot in 0..self.slots {
                if self.place(slot) < part.len() {
                    part.store(self.place(slot), value(slot));
                }
            }
        }
    }
}
