//! The kernels of `rutile.ops`. All are safe code, and compute in `f32` whatever they store.

mod attention;
mod elementwise;
mod experts;
mod flash;
mod layers;
mod losses;
mod masked_attention;
mod optimizers;
mod packed_attention;
mod paged_attention;
mod products;
mod quantized;
mod rows;
mod sampling;
