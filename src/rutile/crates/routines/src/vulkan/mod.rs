//! What Vulkan lacks: CUDA's positions, warps of 32 lanes, wide division, and float functions of known accuracy.
//!
//! A function named `rutile.spirv.Op` or `rutile.glsl.Op` is that instruction. `targets/spirv/builtins.py` has the rest.

pub mod floats;
pub mod integers;
pub mod position;
pub mod warps;
