//! The error function and the gamma function.

use super::super::rough_exp2;
use super::arithmetic::reciprocal;
use super::exponentials::{exp_of_pair, log, precise_log};
use super::numbers::*;
use super::trigonometry::sin;
use super::{F, fma, rint};
use core::f64::consts::{FRAC_2_SQRT_PI, PI};

/// Chebyshev fits of `(1 + 2x) * exp(x^2) * erfc(x)` in `(x - 3) / (x + 3)`, as Shepherd and Laframboise suggest.
#[rustfmt::skip]
const TAIL: [F; terms(10, 23)] = chosen(
    &[
        1.2530081011187664, -0.13562088957427662, -0.047566055928773845, 0.12963803311981656, -0.11922329420045921,
        0.06838656076378953, -0.0239823606424178, 0.00217575562743624, 0.002137201497837383, -0.00020591815264783952,
    ],
    &[
        1.2530080582697296, -0.1356211061245807, -0.047562294353446374, 0.12964515870270552, -0.11927366341552853,
        0.06830802734580459, -0.02377051491423367, 0.002529391788270445, 0.001888690312003782, -0.0007798320379611115,
        -0.00010515949033775975, 0.00012509815174864322, 4.948147875576539e-06, -2.009663087595395e-05,
        -7.275875746667183e-07, 3.463997532352904e-06, 3.4899197889744293e-07, -6.050048623933503e-07,
        -1.311166137536459e-07, 9.186243026143847e-08, 3.29163439676632e-08, -8.500119502115306e-09,
        -4.210104975119195e-09,
    ],
);

/// The Taylor series of `erf(x) / x - 1` in `x^2`.
const CENTRE: [F; terms(11, 19)] = {
    let (mut all, mut k, mut scale) = ([0.0; terms(11, 19)], 0, FRAC_2_SQRT_PI);
    while k < all.len() {
        all[k] = (scale / (2 * k + 1) as f64 - (k == 0) as u8 as f64) as F;
        (k, scale) = (k + 1, -scale / (k + 1) as f64);
    }
    all
};

/// Fits of the same for an `f32`, and of `log2(8 erfc(x))` in `x - 1` up to 4, with the least greatest error in `erf`.
const SINGLE_CENTRE: [F; 7] =
    [0.12837917, -0.37612626, 0.11283585, -0.026853802, 0.0051883096, -0.0008010046, 7.8533994e-05];
const SINGLE_TAIL: [F; 6] = [0.3315833, -3.8072124, -1.2165195, -0.059187427, 0.013021139, -0.0016594274];

const STIRLING: [f64; 7] =
    [1.0 / 12.0, -1.0 / 360.0, 1.0 / 1260.0, -1.0 / 1680.0, 1.0 / 1188.0, -691.0 / 360360.0, 1.0 / 156.0];

/// Gives `erfc(x)` for a number that is not negative.
fn tail(x: F) -> F {
    let x = limited(x, terms(11, 28) as F);
    let fitted = polynomial((x - 3.0) * reciprocal(x + 3.0), TAIL);
    exp_of_pair(Pair(-x, 0.0).by(x), fitted * reciprocal(fma(2.0, x, 1.0)))
}

/// Gives `ln(gamma(x))` for a positive, finite number. A small one is first stepped up to where Stirling's series holds.
#[inline(never)]
fn log_gamma(x: F) -> Pair {
    let (mut z, mut steps) = (Pair(x, 0.0), Pair(1.0, 0.0));
    while z.0 < terms(6, 12) as F {
        (steps, z) = (steps.times(z), z.plus(Pair(1.0, 0.0)));
    }
    let log_of = |x: Pair| precise_log(x.0).plus(Pair(x.1 / x.0, 0.0));
    let inverse = 1.0 / z.0;
    let series = inverse * polynomial(inverse * inverse, const { chosen::<{ terms(4, 7) }>(&STIRLING, &STIRLING) });
    let leading = z.plus(Pair(-0.5, 0.0)).times(log_of(z).plus(Pair(-1.0, 0.0)));
    let half_log_tau_less_half = Pair::of(0.9189385332046728 - 0.5, -3.8782941580672414e-17);
    leading.plus(half_log_tau_less_half).plus(Pair(series, 0.0)).plus(log_of(steps).by(-1.0))
}

/// Gives `gamma(x) * gamma(-x)` for a negative number that is not whole.
fn reflection(x: F) -> F {
    let whole = rint(x);
    let sine = sin(PI as F * (x - whole));
    (if rint(0.5 * whole) == 0.5 * whole { -PI as F } else { PI as F }) / (x * sine)
}

fn is_tiny(x: F) -> bool {
    x.abs() < power(-DIGITS)
}

functions! {
    fn erf(x: F) -> F {
        if !IS_DOUBLE {
            let near = fma(polynomial(x * x, SINGLE_CENTRE), x, x);
            let far = fma(rough_exp2(polynomial(x.abs().min(4.0) - 1.0, SINGLE_TAIL) as f32) as F, -0.125, 1.0);
            return if x.abs() >= 1.0 { far.copysign(x) } else { near };
        }
        if x.abs() < 1.0 { fma(polynomial(x * x, CENTRE), x, x) } else { (1.0 - tail(x.abs())).copysign(x) }
    }

    fn erfc(x: F) -> F {
        let beyond = tail(x.abs());
        if x < 0.0 { 2.0 - beyond } else { beyond }
    }

    #[inline(never)]
    fn tgamma(x: F) -> F {
        if is_tiny(x) {
            1.0 / x
        } else if x > 0.0 {
            exp_of_pair(log_gamma(x.min(200.0)), 1.0)
        } else if x.is_nan() | (rint(x) == x) {
            F::NAN
        } else {
            exp_of_pair(log_gamma(-x).by(-1.0), reflection(x))
        }
    }

    #[inline(never)]
    fn lgamma(x: F) -> F {
        if is_tiny(x) {
            -log(x.abs())
        } else if x > power(2 * DIGITS) {
            x * (log(x) - 1.0)
        } else if (x == 1.0) | (x == 2.0) {
            0.0
        } else if (x < 0.0) & (rint(x) == x) {
            F::INFINITY
        } else {
            let of_magnitude = log_gamma(x.abs()).value();
            if x < 0.0 { log(reflection(x).abs()) - of_magnitude } else { of_magnitude }
        }
    }
}
