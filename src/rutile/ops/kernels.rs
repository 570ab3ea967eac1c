//! The kernels of `rutile.ops`. All are safe code, and compute in `f32` whatever they store.

/// Declares a module, and names the files whose kernels need it. It is left out when an instance of any other file's
/// kernel is compiled, which spares rustc most of its work.
macro_rules! modules {
    ($($name:ident = $path:literal for $($file:literal)+;)*) => {$(
        #[cfg(any(not(rutile_instances), $(rutile_instances_of = $file),+))]
        #[path = $path]
        mod $name;
    )*};
}

modules! {
    attention = "attentions/attention.rs" for "attention";
    careful = "attentions/careful.rs" for "attention" "masked_attention" "packed_attention";
    elementwise = "elementwise.rs" for "elementwise";
    experts = "models/experts.rs" for "experts";
    flash = "attentions/flash.rs" for "flash" "attention" "masked_attention" "packed_attention" "paged_attention";
    layers = "models/layers.rs" for "layers" "experts" "losses" "sampling";
    losses = "models/losses.rs" for "losses";
    masked_attention = "attentions/masked_attention.rs" for "masked_attention";
    optimizers = "models/optimizers.rs" for "optimizers";
    packed_attention = "attentions/packed_attention.rs" for "packed_attention";
    paged_attention = "attentions/paged_attention.rs" for "paged_attention";
    products = "products.rs" for "products";
    quantized = "models/quantized.rs" for "quantized";
    rows = "rows.rs" for "rows" "layers" "experts" "losses" "sampling";
    sampling = "models/sampling.rs" for "sampling";
}
