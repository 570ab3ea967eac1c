//! CPU models of the instructions of sm_75 and sm_80 for memory and matrices. The layouts follow the PTX manual.
//!
//! Each takes its operands as 64-bit words, of which only the low bytes count, and room for its 32-bit results.

use crate::checks::{self, aligned};
use crate::interface::Meeting;
use crate::models::SERVICES;
use crate::position::cpu_lane;

supplied! {
    fn f16_to_f32(bits: u16) -> f32;
}

unsafe extern "C" {
    safe fn exp2f(x: f32) -> f32;
}

fn flushed(x: f32) -> f32 {
    if x.abs() < f32::MIN_POSITIVE { f32::from_bits(x.to_bits() & 1 << 31) } else { x }
}

/// Runs `read` once every lane's first `count` operands are in one place.
pub(crate) unsafe fn across_warp(operands: *const u64, count: usize, read: impl FnOnce(&dyn Fn(usize, usize) -> u64)) {
    unsafe {
        let room = (SERVICES.warp_room)().cast::<u64>();
        room.add(8 * cpu_lane() as usize).copy_from_nonoverlapping(operands, count);
        (SERVICES.exchange)(Meeting::Matrix, u32::MAX, 0, 0);
        read(&|lane, operand| *room.add(8 * lane + operand));
        (SERVICES.exchange)(Meeting::Matrix, u32::MAX, 0, 0);
    }
}

/// Element `index` of a register, for the types `f16`, `bf16`, `tf32`, `s8`, `u8`, `e4m3`, `e5m2`, `s4` and `u4` in that order.
pub(crate) unsafe fn unpack(kind: u32, register: u64, index: usize) -> f64 {
    match kind {
        0 => unsafe { f16_to_f32((register >> (16 * index)) as u16) }.into(),
        1 => f32::from_bits(((register >> (16 * index)) as u32) << 16).into(),
        2 => f32::from_bits(register as u32 & !0x1fff).into(),
        3 => ((register >> (8 * index)) as i8).into(),
        4 => ((register >> (8 * index)) as u8).into(),
        5 => match (register >> (8 * index)) as u16 {
            byte if byte & 0x7f == 0x7f => f64::NAN,
            byte => 256.0 * f64::from(unsafe { f16_to_f32((byte & 0x80) << 8 | (byte & 0x7f) << 7) }),
        },
        6 => unsafe { f16_to_f32(((register >> (8 * index)) as u16) << 8) }.into(),
        7 => (((register >> (4 * index)) as i8) << 4 >> 4).into(),
        _ => ((register >> (4 * index)) as u8 & 15).into(),
    }
}

routines! {
    fn cpu_exp2_flushed(x: f32) -> f32 {
        flushed(exp2f(x))
    }

    fn cpu_divide_flushed(a: f32, b: f32) -> f32 {
        flushed(flushed(a) / flushed(b))
    }

    fn model_load(operands: *const u64, results: *mut u32, size: u32) {
        for word in 0..size.div_ceil(4) as usize {
            *results.add(word) = if *operands.add(1) == 0 { *operands.add(2 + word) as u32 } else { 0 };
        }
        if *operands.add(1) != 0 {
            checks::read(*operands, size as usize);
            results.cast::<u8>().copy_from_nonoverlapping(aligned(*operands, size), size as usize);
        }
    }

    fn model_load_u64(operands: *const u64, results: *mut u32) {
        let otherwise = *operands.add(2);
        model_load([*operands, *operands.add(1), otherwise, otherwise >> 32].as_ptr(), results, 8);
    }

    fn model_store(operands: *const u64, _results: *mut u32, size: u32) {
        checks::write(*operands, size as usize * *operands.add(1) as usize);
        for word in 0..size.div_ceil(4) as usize * *operands.add(1) as usize {
            aligned(*operands, size).add(4 * word).copy_from_nonoverlapping(operands.add(2 + word).cast(), size.min(4) as usize);
        }
    }

    fn model_copy_async(operands: *const u64, _results: *mut u32, size: u32) {
        if *operands.add(2) as u32 > size {
            checks::fail("a copy cannot take {} bytes from its source, which is more than its size", *operands.add(2));
        }
        (SERVICES.copy)(aligned(*operands, size), aligned(*operands.add(1), size), *operands.add(2) as u32, size);
    }

    fn model_copy_async_if(operands: *const u64, _results: *mut u32, size: u32) {
        (SERVICES.copy)(aligned(*operands, size), aligned(*operands.add(1), size), size * *operands.add(2) as u32, size);
    }

    fn model_commit_copies(_operands: *const u64, _results: *mut u32) {
        (SERVICES.commit)();
    }

    fn model_wait_copies(operands: *const u64, _results: *mut u32) {
        (SERVICES.wait)(*operands as u32);
    }

    /// Lane `8 * m + r` names row `r` of matrix `m`. A lane gets two neighbours in row `lane / 4`, or in that column.
    #[inline(never)]
    fn model_ldmatrix(operands: *const u64, results: *mut u32, count: u32, transposed: u32) {
        let lane = cpu_lane() as usize;
        if lane < 8 * count as usize {
            checks::read(aligned(*operands, 16) as u64, 16);
        }
        across_warp(operands, 1, |operand| {
            for matrix in 0..count as usize {
                let element = |half: usize| {
                    let (across, along) = (lane / 4, lane % 4 * 2 + half);
                    let (row, column) = if transposed == 0 { (across, along) } else { (along, across) };
                    u32::from(*(operand(8 * matrix + row, 0) as *const u16).add(column))
                };
                *results.add(matrix) = element(0) | element(1) << 16;
            }
        });
    }

    /// The reverse of `ldmatrix`. Each lane writes the row that it names.
    #[inline(never)]
    fn model_stmatrix(operands: *const u64, _results: *mut u32, count: u32, transposed: u32) {
        let lane = cpu_lane() as usize;
        across_warp(operands, 1 + count as usize, |operand| {
            if lane < 8 * count as usize {
                checks::write(aligned(*operands, 16) as u64, 16);
                for column in 0..8 {
                    let (across, along) = if transposed == 0 { (lane % 8, column) } else { (column, lane % 8) };
                    let pair = operand(across * 4 + along / 2, 1 + lane / 8);
                    *(*operands as *mut u16).add(column) = (pair >> (along % 2 * 16)) as u16;
                }
            }
        });
    }

    #[inline(never)]
    fn model_movmatrix(operands: *const u64, results: *mut u32) {
        let (row, column) = (cpu_lane() as usize / 4, cpu_lane() as usize % 4 * 2);
        across_warp(operands, 1, |operand| {
            let element = |column: usize| (operand(column * 4 + row / 2, 0) >> (row % 2 * 16)) as u32 & 0xffff;
            *results = element(column) | element(column + 1) << 16;
        });
    }
}
