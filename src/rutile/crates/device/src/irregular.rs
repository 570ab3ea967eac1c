//! Outputs that are written where the data says. None of them needs a proof.

use crate::atomic::{AtomicOrdering, DeviceAtomicU32};
use crate::index::{FlatSpace, ThreadIndex};
use core::marker::PhantomData;

/// A `usize` or a flat `ThreadIndex`. With no other integer among them, a literal is taken for a `usize`.
pub trait Position: Into<usize> {}
impl Position for usize {}
impl<S: FlatSpace> Position for ThreadIndex<'_, S> {}

/// An output that any thread may write anywhere, and that none reads.
///
/// Any bits must be a value of `T`, since two stores of a struct to one element may mix.
#[repr(C)]
pub struct ScatterSlice<'a, T> {
    ptr: *mut T,
    len: usize,
    marker: PhantomData<&'a mut [T]>,
}

impl<T> ScatterSlice<'_, T> {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The part from `start` on, of at most `len` elements. It is clipped to this slice.
    pub fn narrow(&self, start: usize, len: usize) -> ScatterSlice<'_, T> {
        let start = start.min(self.len);
        // SAFETY: it is in bounds, or at the end.
        ScatterSlice { ptr: unsafe { self.ptr.add(start) }, len: len.min(self.len - start), marker: PhantomData }
    }

    /// Writes an element. Panics if the index is out of bounds.
    #[track_caller]
    pub fn store(&self, index: impl Position, value: T) {
        let (index, len) = (index.into(), self.len);
        assert!(index < len, "index out of bounds: the len is {len} but the index is {index}");
        // SAFETY: it is in bounds. LLVM leaves racing stores defined, and only a read could tell that they raced.
        unsafe { self.ptr.add(index).write(value) }
    }
}

/// An output that threads add elements to, in no particular order.
#[repr(C)]
pub struct Appender<'a, T> {
    items: ScatterSlice<'a, T>,
    count: &'a [DeviceAtomicU32],
}

impl<T> Appender<'_, T> {
    /// The number of elements that it has room for.
    pub fn capacity(&self) -> usize {
        self.items.len
    }

    /// Raises the count, and writes the element at the count before. Panics if there is no room.
    #[track_caller]
    pub fn push(&self, value: T) {
        // The assembler makes one atomic of those of a warp's lanes, since they have one address.
        let (index, capacity) = (self.count[0].fetch_add(1, AtomicOrdering::Relaxed) as usize, self.capacity());
        assert!(index < capacity, "the appender is full: its capacity is {capacity}");
        self.items.store(index, value);
    }
}

/// An array that is cut into runs of any lengths, one for each thread.
#[repr(C)]
pub struct SegmentsMut<'a, T> {
    values: ScatterSlice<'a, T>,
    /// The start of each run, and the end of the last. A host has checked that there is one, and that they never fall.
    offsets: &'a [usize],
}

impl<T> SegmentsMut<'_, T> {
    /// The number of runs.
    pub fn len(&self) -> usize {
        self.offsets.len() - 1
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// This thread's run. `None` if the index is invalid or past the last run.
    #[track_caller]
    pub fn get_mut(&mut self, index: ThreadIndex<'_>) -> Option<&mut [T]> {
        if index >= self.len() {
            return None;
        }
        // SAFETY: there is one more offset than there are runs.
        let [start, end] = unsafe { self.offsets.as_ptr().add(index.get()).cast::<[usize; 2]>().read() };
        let len = self.values.len;
        assert!(end <= len, "a segment ends at {end}, past an array of length {len}");
        // SAFETY: it is in bounds, the runs do not overlap, and no other thread has this index.
        Some(unsafe { core::slice::from_raw_parts_mut(self.values.ptr.add(start), end - start) })
    }
}
