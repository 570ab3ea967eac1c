//! Spreading accesses over the 32 banks of shared memory. Offsets count words of 4 bytes.

pub const BANKS: usize = 32;
pub const WARP_LANES: usize = 32;

/// Xors the `B` bits at position `S` of an offset into those at position `M`.
pub struct Swizzle<const B: usize, const M: usize, const S: usize>;

impl<const B: usize, const M: usize, const S: usize> Swizzle<B, M, S> {
    pub const fn apply(offset: usize) -> usize {
        const { assert!(M + B <= S, "the two runs of bits of a `Swizzle` must not overlap") };
        offset ^ (offset >> S & ((1 << B) - 1)) << M
    }

    /// A swizzle is its own inverse.
    pub const fn undo(offset: usize) -> usize {
        Self::apply(offset)
    }
}

pub const fn bank_of(offset: usize) -> usize {
    offset % BANKS
}

/// The different words that the lanes ask of each bank.
const fn loads(offsets: &[usize; BANKS]) -> [usize; BANKS] {
    let (mut loads, mut lane) = ([0; BANKS], 0);
    while lane < BANKS {
        let mut first = 0;
        while offsets[first] != offsets[lane] {
            first += 1;
        }
        loads[bank_of(offsets[lane])] += (first == lane) as usize;
        lane += 1;
    }
    loads
}

/// The most that a bank gives, and the banks that give any.
const fn summary(offsets: &[usize; BANKS]) -> (usize, usize) {
    let (loads, mut bank, mut most, mut used) = (loads(offsets), 0, 0, 0);
    while bank < BANKS {
        most = if loads[bank] > most { loads[bank] } else { most };
        used += (loads[bank] > 0) as usize;
        bank += 1;
    }
    (most, used)
}

/// The turns that a warp's access takes. 1 is free of conflicts.
pub const fn conflict_degree(offsets: &[usize; BANKS]) -> usize {
    summary(offsets).0
}

/// The banks that a warp's access touches.
pub const fn banks_used(offsets: &[usize; BANKS]) -> usize {
    summary(offsets).1
}

const fn spaced(start: usize, step: usize) -> [usize; BANKS] {
    let (mut offsets, mut lane) = ([0; BANKS], 0);
    while lane < BANKS {
        offsets[lane] = start + lane * step;
        lane += 1;
    }
    offsets
}

/// The offsets of a warp that reads along a row.
pub const fn row_offsets(stride: usize, row: usize) -> [usize; BANKS] {
    spaced(row * stride, 1)
}

/// The offsets of a warp that reads down a column.
pub const fn column_offsets(stride: usize, column: usize) -> [usize; BANKS] {
    spaced(column, stride)
}
