//! Small helpers for checking results.

pub trait Float: Sized {
    /// Whether the two differ by at most `tolerance`.
    fn close(self, other: Self, tolerance: Self) -> bool;

    /// Whether the two differ by at most the type's `EPSILON`.
    fn epsilon_close(self, other: Self) -> bool;
}

macro_rules! floats {
    ($($t:ty),*) => {$(
        impl Float for $t {
            fn close(self, other: Self, tolerance: Self) -> bool {
                self == other || (f64::from(self) - f64::from(other)).abs() <= f64::from(tolerance)
            }

            fn epsilon_close(self, other: Self) -> bool {
                self.close(other, Self::EPSILON)
            }
        }
    )*};
}
floats!(f32, f64, crate::half::f16, crate::half::bf16);
