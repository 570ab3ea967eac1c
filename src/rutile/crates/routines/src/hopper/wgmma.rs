//! `wgmma`. A product is computed at once, but the checker knows that its reads go on until it is waited for.
//!
//! A Tile kernel's totals are scrambled while the tensor cores have them, so one that skips `give` or `take` comes out wrong.

use super::{place, swizzled, thread};
use crate::checks::{self, fail};
use crate::instructions::across_warp;
use crate::interface::Meeting;
use crate::models::SERVICES;
use crate::position::cpu_thread;
use crate::products::{HALF_TOTALS, Product, SPARSE};

const SCRAMBLE: u32 = 0x5a5a_5a5a;

#[repr(C)]
pub(super) struct Groups {
    committed: u32,
    finished: u32,
    /// Whether a product has started since the last commit.
    is_open: bool,
    /// Whether a fence has come since registers were last handed over.
    is_fenced: bool,
}

/// What the checker knows a warp's products by. Each lane that waits for them comes after all their reads.
unsafe fn warp_object() -> u64 {
    unsafe { (SERVICES.warp_room)() as u64 }
}

/// An operand in shared memory.
struct Matrix {
    start: u64,
    leading: u64,
    stride: u64,
    row_bytes: u64,
    is_transposed: bool,
}

impl Matrix {
    unsafe fn new(descriptor: u64, is_transposed: u64) -> Self {
        let field = |at: u32| (descriptor >> at & 0x3fff) << 4;
        if descriptor & 0x3fff_c000_c000_c000 != 0 {
            unsafe { fail("the matrix descriptor {} has bits outside its fields", descriptor) };
        }
        let (start, row_bytes) =
            (unsafe { place() }.shared as u64 + field(0), [16, 128, 64, 32][(descriptor >> 62) as usize]);
        Self { start, leading: field(16), stride: field(32), row_bytes, is_transposed: is_transposed != 0 }
    }

    /// Of a byte along K in a row of A or a column of B. Transposed, the elements have two bytes.
    fn address(&self, line: u64, byte: u64) -> u64 {
        let offset = if self.is_transposed {
            let (along, k) = (2 * line, byte / 2);
            let (panel, along) = (along >> self.row_bytes.trailing_zeros(), along & (self.row_bytes - 1));
            let (across, down) =
                if self.row_bytes == 16 { (self.stride, self.leading) } else { (self.leading, self.stride) };
            panel * across + along + k % 8 * self.row_bytes + k / 8 * down
        } else {
            let (panel, along) = (byte >> self.row_bytes.trailing_zeros(), byte & (self.row_bytes - 1));
            line / 8 * self.stride + line % 8 * self.row_bytes + panel * self.leading + along
        };
        swizzled(self.start + offset, self.row_bytes as u32)
    }

    /// A line's 32 bytes from `start`, as words.
    unsafe fn line(&self, line: usize, start: usize) -> [u32; 8] {
        let half =
            |byte: usize| u32::from(unsafe { *(self.address(line as u64, (start + byte) as u64) as *const u16) });
        core::array::from_fn(|word| half(4 * word) | half(4 * word + 2) << 16)
    }

    unsafe fn report(&self, first: usize, count: usize, chunks: u64, groups: &Groups) {
        for line in (first..first + count).map(|line| line as u64) {
            for chunk in 0..chunks {
                // Transposed, eight lines share the chunks of all the steps of K.
                let (line, byte) =
                    if self.is_transposed { (line & !7, 16 * chunk + line % 8 * 2) } else { (line, 16 * chunk) };
                unsafe { checks::read_later(self.address(line, byte), 16, warp_object(), groups.committed & 7) };
            }
        }
    }
}

routines! {
    fn model_wgmma_fence(_operands: *const u64, _results: *mut u32) {
        thread().products.is_fenced = true;
    }

    fn model_wgmma_commit(_operands: *const u64, _results: *mut u32) {
        let groups = &mut thread().products;
        (groups.committed, groups.is_open) = (groups.committed + 1, false);
    }

    #[inline(never)]
    fn model_wgmma_wait(operands: *const u64, _results: *mut u32) {
        (SERVICES.exchange)(Meeting::Matrix, u32::MAX, 0, 0);
        let groups = &mut thread().products;
        while groups.finished + (*operands as u32) < groups.committed {
            checks::acquire(warp_object(), groups.finished & 7);
            groups.finished += 1;
        }
    }

    #[inline(never)]
    fn model_wgmma_give(operands: *const u64, results: *mut u32, is_total: u32) {
        thread().products.is_fenced = false;
        *results = *operands as u32 ^ (SCRAMBLE * is_total);
    }

    #[inline(never)]
    fn model_wgmma_take(operands: *const u64, results: *mut u32) {
        let groups = &thread().products;
        if groups.is_open || groups.finished + (*operands.add(1) as u32) < groups.committed {
            fail("a total is read before the `wgmma` group {} has been waited for", groups.finished.into());
        }
        *results = *operands as u32 ^ SCRAMBLE;
    }

    fn model_wgmma_hold(operands: *const u64, results: *mut u32) {
        *results = *operands as u32;
    }

    /// A thread has rows `lane / 4` and 8 more of its warp's 16, and two of every 8 columns.
    #[inline(never)]
    fn model_wgmma(
        operands: *const u64, results: *mut u32, a_kind: u32, b_kind: u32, form: u32, width: u32, selector: u32,
        in_registers: u32, scrambles: u32
    ) {
        let (product, is_sparse, scramble) = (Product { a_kind, b_kind, form }, form & SPARSE != 0, SCRAMBLE * scrambles);
        let (groups, number) = (&mut thread().products, cpu_thread() as usize);
        let (places, lane, first_row) = (width as usize / 2, number % 32, number / 32 % 4 * 16);
        let count = places >> u32::from(form & HALF_TOTALS != 0);
        let metadata = operands.add(count + if in_registers == 0 { 1 } else { 4 });
        let rest = metadata.add(is_sparse.into());
        if !groups.is_fenced {
            fail("`wgmma` group {} uses registers that were written since the last fence", groups.committed.into());
        }
        groups.is_open = true;
        let mut rows = [[0; 8]; 2];
        if in_registers == 0 {
            let a = Matrix::new(*operands.add(count), *rest.add(2));
            a.report(first_row, 16 * usize::from(lane == 0), 2, groups);
            rows = [0, 8].map(|lower| a.line(first_row + lower + lane / 4, 0));
        } else {
            across_warp(operands.add(count), 4, |operand| {
                rows = [0, 1].map(|lower| core::array::from_fn(|word| operand(lane / 4 * 4 + word % 4, word / 4 * 2 + lower) as u32));
            });
        }
        let kept = if is_sparse { product.kept_units(metadata, selector as usize, 2) } else { [0; 2] };
        let b = Matrix::new(*rest, *rest.add(3));
        b.report(0, width as usize * usize::from(lane == 0), 2 << u32::from(is_sparse), groups);
        (0..count).for_each(|n| *results.add(n) = if *rest.add(1) == 0 { 0 } else { *operands.add(n) as u32 ^ scramble });
        for place in (0..places).filter(|place| place & 2 == 0) {
            let line = place / 4 * 8 + lane % 4 * 2 + place % 2;
            let column = [b.line(line, 0), if is_sparse { b.line(line, 32) } else { [0; 8] }];
            for lower in 0..2 {
                let facing = |word| product.facing(kept[lower], word, |n| column[n / 8 % 2][n % 8]);
                product.add(results, place + 2 * lower, (0..8).map(|word| product.dot(rows[lower][word], facing(word))).sum());
            }
        }
        (0..count).for_each(|n| *results.add(n) ^= scramble);
    }
}
