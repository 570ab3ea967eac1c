"""Attention in all its forms: dense, masked, packed and paged. `flash.rs` has what their kernels share."""
