//! Floats for storage and for matrix products, as the elements of tiles.

pub use cuda_device::narrow::{f8e4m3fn, f8e5m2, f8e5m3fnu, f8e8m0fnu, tf32};

narrow_floats!(tf32 u32, f8e4m3fn u8, f8e5m2 u8, f8e5m3fnu u8, f8e8m0fnu u8);
