/// Makes a kernel that writes a row of results for each triple of operands.
macro_rules! kernels {
    ($functions:ident, $exact:ident, $F:ty, $($unary:ident),*; $($binary:ident),*) => {
        unsafe extern "C" {
            $(safe fn $unary(x: $F) -> $F;)*
            $(safe fn $binary(x: $F, y: $F) -> $F;)*
        }

        #[kernel]
        fn $functions(x: &[$F], y: &[$F], out: &mut [[$F; 29]]) {
            let i = thread::index_1d();
            out[i] = [$($unary(x[i]),)* $($binary(x[i], y[i]),)*];
        }

        #[kernel]
        fn $exact(x: &[$F], y: &[$F], z: &[$F], out: &mut [[$F; 14]]) {
            let i = thread::index_1d();
            let (x, y, z) = (x[i], y[i], z[i]);
            let chained = (x / y).abs().max(1.0).sqrt() / z;
            let wholes = [x.round(), x.floor(), x.ceil(), x.trunc(), x.round_ties_even(), x as i128 as $F];
            out[i][..8].copy_from_slice(&[x / y, x.sqrt(), chained, 1.0 / y, x.mul_add(y, z), x + y, x * y, x % y]);
            out[i][8..].copy_from_slice(&wholes);
        }
    };
}

kernels!(
    functions_f32, exact_f32, f32,
    sinf, cosf, tanf, asinf, acosf, atanf, sinhf, coshf, tanhf, asinhf, acoshf, atanhf, expf, exp2f, exp10f, expm1f,
    logf, log2f, log10f, log1pf, cbrtf, erff, erfcf, tgammaf, lgammaf;
    atan2f, powf, hypotf, remainderf
);
kernels!(
    functions_f64, exact_f64, f64,
    sin, cos, tan, asin, acos, atan, sinh, cosh, tanh, asinh, acosh, atanh, exp, exp2, exp10, expm1,
    log, log2, log10, log1p, cbrt, erf, erfc, tgamma, lgamma;
    atan2, pow, hypot, remainder
);
