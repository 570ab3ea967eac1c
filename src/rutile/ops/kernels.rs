//! The kernels of `rutile.ops`. All are safe code, and compute in `f32` whatever they store.

mod attention;
mod elementwise;
mod experts;
mod layers;
mod losses;
mod optimizers;
mod products;
mod quantized;
mod rows;
mod sampling;
