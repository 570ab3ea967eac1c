//! CPU models of arithmetic on packed numbers. `intrinsics/number_instructions.py` has the constants.

use crate::instructions::unpack;

pub(crate) const FTZ: u32 = 1;
pub(crate) const SAT: u32 = 2;
const RELU: u32 = 4;
const NAN: u32 = 8;
const XORSIGN_ABS: u32 = 16;
const TOWARD_ZERO: u32 = 32;
const TIES_AWAY: u32 = 64;
const SATFINITE: u32 = 128;

/// The bits of a number in `f16`, `bf16`, `tf32`, `e4m3` or `e5m2`, rounded once.
pub(crate) fn narrow(x: f64, format: u32, modifiers: u32) -> u32 {
    let (exponent_bits, digits) = match format {
        0 => (5, 10),
        1 => (8, 7),
        2 => (8, 10),
        3 => (4, 3),
        _ => (5, 2),
    };
    if x.is_nan() {
        return (1 << (exponent_bits + digits)) - 1;
    }
    if modifiers & RELU != 0 && x.is_sign_negative() {
        return 0;
    }
    let (bits, least) = (x.abs().to_bits(), 2 - (1 << (exponent_bits - 1)));
    let (exponent, significand) = ((bits >> 52) as i64 - 1023, bits & ((1 << 52) - 1) | 1 << 52);
    let shift = (52 - digits + (least - exponent).max(0)).min(63);
    let (kept, rest, half) = (significand >> shift, significand & ((1 << shift) - 1), 1 << (shift - 1));
    let on_a_tie = modifiers & TIES_AWAY != 0 || kept & 1 == 1;
    let rounds_up = modifiers & TOWARD_ZERO == 0 && (rest > half || (rest == half && on_a_tie));
    let infinity = if format == 3 { 0x7f } else { ((1 << exponent_bits) - 1) << digits };
    let stays_finite = modifiers & SATFINITE != 0 || (modifiers & TOWARD_ZERO != 0 && x.is_finite());
    let magnitude = (((exponent - least).max(0) as u64) << digits) + kept + u64::from(rounds_up);
    u32::from(x.is_sign_negative()) << (exponent_bits + digits)
        | magnitude.min(infinity - u64::from(stays_finite)) as u32
}

/// `a + b`, with its last bit set if it is not exact, so that narrowing it rounds as if only once.
fn sum_to_odd(a: f64, b: f64) -> f64 {
    let sum = a + b;
    let error = (a - (sum - (sum - a))) + (b - (sum - a));
    if error == 0.0 || !sum.is_finite() || sum.to_bits() & 1 == 1 {
        return sum;
    }
    if error > 0.0 { sum.next_up() } else { sum.next_down() }
}

fn flushed(half: u32, modifiers: u32) -> u32 {
    if modifiers & FTZ != 0 && half & 0x7c00 == 0 { half & 0x8000 } else { half }
}

pub(crate) fn saturated(x: f64, modifiers: u32) -> f64 {
    match modifiers & SAT {
        0 => x,
        _ if x > 0.0 => x.min(1.0),
        _ => 0.0,
    }
}

pub(crate) fn extreme(a: f64, b: f64, wants_greater: bool, modifiers: u32) -> f64 {
    let is_negative = a.is_sign_negative() != b.is_sign_negative();
    let (a, b) = if modifiers & XORSIGN_ABS == 0 { (a, b) } else { (a.abs(), b.abs()) };
    let chosen = match (a.is_nan(), b.is_nan()) {
        (true, _) | (_, true) if modifiers & NAN != 0 => f64::NAN,
        (false, false) if a.total_cmp(&b).is_gt() == wants_greater => a,
        (false, true) => a,
        _ => b,
    };
    if modifiers & XORSIGN_ABS != 0 && is_negative { -chosen } else { chosen }
}

routines! {
    #[inline(never)]
    fn model_packed(operands: *const u64, results: *mut u32, operation: u32, format: u32, modifiers: u32, inputs: u32) {
        let half = |shift: u32| {
            let [a, b, c] = [0, 1, 2].map(|n: u32| {
                let bits = (*operands.add(n.min(inputs - 1) as usize) >> shift) as u32 & 0xffff;
                unpack(format, flushed(bits, modifiers).into(), 0)
            });
            let exact = match operation {
                0 => sum_to_odd(a, b),
                1 => sum_to_odd(a, -b),
                2 => a * b,
                3 => sum_to_odd(a * b, c),
                4 | 5 => extreme(a, b, operation == 5, modifiers),
                6 => -a,
                _ => a.abs(),
            };
            // A GPU flushes what is below the least normal number when rounded to all 11 bits, as twice the value is.
            let is_flushed = modifiers & FTZ != 0 && narrow(2.0 * exact, format, 0) & 0x7fff < 0x800;
            narrow(saturated(if is_flushed { 0.0 * exact } else { exact }, modifiers), format, modifiers) << shift
        };
        *results = half(0) | half(16);
    }

    #[inline(never)]
    fn model_narrow(operands: *const u64, results: *mut u32, format: u32, modifiers: u32, count: u32) {
        let part = |n: usize| narrow((*operands.add(n).cast::<f32>()).into(), format, modifiers);
        *results = if count == 1 { part(0) << 13 } else { part(0) | part(1) << if format < 2 { 16 } else { 8 } };
    }

    #[inline(never)]
    fn model_widen(operands: *const u64, results: *mut u32, format: u32, modifiers: u32) {
        let part = |n: usize| narrow(unpack(format + 2, *operands, n), 0, modifiers);
        *results = part(0) | part(1) << 16;
    }

    #[inline(never)]
    fn model_narrow_halves(operands: *const u64, results: *mut u32, format: u32) {
        let part = |n: usize| narrow(unpack(0, *operands, n), format, SATFINITE);
        *results = part(0) | part(1) << 8;
    }

    /// Bit `4a + 2b + c` of the table is the result for the bits `a`, `b` and `c`.
    fn model_logic(operands: *const u64, results: *mut u32, table: u32) {
        let [a, b, c] = [0, 1, 2].map(|n| *operands.add(n) as u32);
        let choose = |test: u32, set: u32, clear: u32| test & set | !test & clear;
        let by_c = |row: u32| choose(c, (table >> (row + 1) & 1).wrapping_neg(), (table >> row & 1).wrapping_neg());
        *results = choose(a, choose(b, by_c(6), by_c(4)), choose(b, by_c(2), by_c(0)));
    }

    /// The first operand has `count` parts, which meet the low bytes of the second.
    fn model_dot_product(operands: *const u64, results: *mut u32, count: u32, is_signed: u32) {
        let part = |operand: usize, n: u32, bits: u32| {
            let top = (*operands.add(operand) as u32) << (32 - bits * (n + 1));
            if is_signed == 0 { top >> (32 - bits) } else { (top as i32 >> (32 - bits)) as u32 }
        };
        let bits = if count == 4 { 8 } else { 16 };
        let products = (0..count).map(|n| part(0, n, bits).wrapping_mul(part(1, n, 8)));
        *results = products.fold(*operands.add(2) as u32, u32::wrapping_add);
    }

    fn model_permute(operands: *const u64, results: *mut u32, mode: u32) {
        let (bytes, control) = (*operands | *operands.add(1) << 32, *operands.add(2) as u32);
        let byte = |n: u32| {
            let source = match (mode, control & 3) {
                (0, _) => control >> (4 * n) & 15,
                (1, c) => c + n,
                (2, c) => c.wrapping_sub(n) & 7,
                (3, c) => c,
                (4, c) => c.max(n),
                (5, c) => c.min(n),
                (_, c) => c % 2 * 2 + n % 2,
            };
            let chosen = (bytes >> (8 * (source & 7))) as u8;
            if source < 8 { chosen } else { (chosen as i8 >> 7) as u8 }
        };
        *results = u32::from_le_bytes([0, 1, 2, 3].map(byte));
    }
}
