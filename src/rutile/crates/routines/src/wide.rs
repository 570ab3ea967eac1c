//! `as` from a float to a 128-bit integer. The NVPTX back end can convert, but aborts on the saturating form.

const TWO_TO_127: f64 = (1u128 << 127) as f64;

routines! {
    fn saturate_i128(value: f64) -> i128 {
        if value.abs() < TWO_TO_127 {
            value.to_int_unchecked()
        } else if value.is_nan() {
            0
        } else if value < 0.0 {
            i128::MIN
        } else {
            i128::MAX
        }
    }

    fn saturate_u128(value: f64) -> u128 {
        if value >= 2.0 * TWO_TO_127 {
            u128::MAX
        } else if value >= 1.0 {
            value.to_int_unchecked()
        } else {
            0
        }
    }
}
