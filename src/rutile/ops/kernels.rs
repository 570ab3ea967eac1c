//! The kernels of `rutile.ops`. All are safe code, and compute in `f32` whatever they store.

#[path = "attentions/attention.rs"]
mod attention;
mod elementwise;
#[path = "models/experts.rs"]
mod experts;
#[path = "attentions/flash.rs"]
mod flash;
#[path = "models/layers.rs"]
mod layers;
#[path = "models/losses.rs"]
mod losses;
#[path = "attentions/masked_attention.rs"]
mod masked_attention;
#[path = "models/optimizers.rs"]
mod optimizers;
#[path = "attentions/packed_attention.rs"]
mod packed_attention;
#[path = "attentions/paged_attention.rs"]
mod paged_attention;
mod products;
#[path = "models/quantized.rs"]
mod quantized;
mod rows;
#[path = "models/sampling.rs"]
mod sampling;
