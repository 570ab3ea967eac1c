#[cutile::module]
mod kernels {
    use cutile::core::*;

    #[cutile::entry]
    fn scaled<const N: i32>(out: &mut Tensor<bf16, { [N] }>, x: &Tensor<f32, { [-1] }>, by: f32) {
        out.store((x.load_tile_like(out) * by).cast());
    }

    /// Halves a row until none of it is above 1.
    #[cutile::entry]
    fn shrink(out: &mut Tensor<f32, { [1, 64] }>, x: &Tensor<f32, { [-1, 64] }>) {
        let mut row = x.load_tile_like(out);
        while tile_to_scalar::<f32, f32>(row.row_max().reshape(const_shape![])) > 1.0 {
            row = row * 0.5;
        }
        out.store(row);
    }
}
