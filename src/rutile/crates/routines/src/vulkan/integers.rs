//! The operations on 128-bit integers that need a loop.

/// Gives the quotient and the remainder, by long division.
fn divide(dividend: u128, divisor: u128) -> (u128, u128) {
    if (dividend | divisor) >> 64 == 0 {
        // SAFETY: Rust has checked the divisor.
        let divisor = unsafe { core::num::NonZeroU64::new_unchecked(divisor as u64) };
        return ((dividend as u64 / divisor).into(), (dividend as u64 % divisor).into());
    }
    let steps = divisor.leading_zeros().saturating_sub(dividend.leading_zeros());
    let (mut quotient, mut rest, mut step) = (0, dividend, divisor << steps);
    for _ in 0..steps + 1 {
        let fits = rest >= step;
        (quotient, rest, step) = (quotient << 1 | u128::from(fits), if fits { rest - step } else { rest }, step >> 1);
    }
    (quotient, rest)
}

fn with_sign(magnitude: u128, is_negative: bool) -> i128 {
    (if is_negative { magnitude.wrapping_neg() } else { magnitude }) as i128
}

routines! {
    #[inline(never)]
    fn vulkan_udiv(a: u128, b: u128) -> u128 {
        divide(a, b).0
    }

    #[inline(never)]
    fn vulkan_urem(a: u128, b: u128) -> u128 {
        divide(a, b).1
    }

    fn vulkan_sdiv(a: i128, b: i128) -> i128 {
        with_sign(vulkan_udiv(a.unsigned_abs(), b.unsigned_abs()), (a < 0) != (b < 0))
    }

    fn vulkan_srem(a: i128, b: i128) -> i128 {
        with_sign(vulkan_urem(a.unsigned_abs(), b.unsigned_abs()), a < 0)
    }
}
