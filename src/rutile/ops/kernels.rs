//! The kernels of `rutile.ops`. All are safe code, and compute in `f32` whatever they store.

mod attention;
mod elementwise;
mod products;
mod rows;
