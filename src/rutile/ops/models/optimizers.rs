//! Optimisers. Each kernel is launched on lists of tensors.

#[cutile::module]
mod optimizers {
    use cutile::core::*;

    /// Takes a step of AdamW. `rate` and `correction` include the corrections for the zeros that the moments start as.
    #[cutile::entry]
    fn adamw<P: ElementType, G: ElementType, M: ElementType>(
        parameter: &mut Tensor<P, { [2048] }>,
        mean: &mut Tensor<M, { [2048] }>,
        variance: &mut Tensor<M, { [2048] }>,
        grad: &Tensor<G, { [-1] }>,
        shares: [f32; 2],
        shrink: f32,
        rate: f32,
        correction: f32,
        epsilon: f32,
    ) {
        let grad = grad.load_tile_like(parameter).cast::<f32>();
        let (m, v, p) = (mean.load().cast::<f32>(), variance.load().cast::<f32>(), parameter.load().cast::<f32>());
        let (m, v) = (m + (grad - m) * shares[0], v + (grad * grad - v) * shares[1]);
        parameter.store((p * shrink - m * rate / (v.map(f32::sqrt) * correction + epsilon)).cast());
        mean.store(m.cast());
        variance.store(v.cast());
    }
}
