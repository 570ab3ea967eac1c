//! Products of FP8 and int4 numbers that have scales, and the conversions to those formats.

#[cutile::module]
mod quantized {
    use cutile::core::*;

    /// Converts to FP8. Each row of a tile has a scale that fills the type's range, or if `S` is 1 the whole tile has.
    #[cutile::entry]
    fn quantize_fp8<E: ElementType, const R: i32, const S: i32>(
        out: &mut Tensor<f8e4m3fn, { [R, 128] }>,
        scales: &mut Tensor<f32, { [S, 1] }>,
        x: &Tensor<E, { [-1, -1] }>,
    ) {
        let x = x.load_tile_like(out).cast::<f32>();
        let top = absf(x).padded(0.0).row_max().reshape(const_shape![S, R / S]).row_max();
        let scale = top.map(|top| (top / 448.0).max(f32::MIN_POSITIVE));
        out.store((x * (1.0 / scale).broadcast(out.shape())).cast());
        scales.store(scale);
    }

    /// Loads the scales of a tile of `B` rows: one for each if `S` is `B`, and else the one of their block of 128.
    fn scales_of<const B: i32, const S: i32>(
        scales: &Tensor<f32, { [-1, -1] }>,
        tile: i32,
        step: i32,
    ) -> Tile<f32, { [S, 1] }> {
        let row = if S == B { tile } else { (tile / (128 / B)).min(scales.shape()[0] - 1) };
        scales.load_tile(const_shape![S, 1], [row, step.min(scales.shape()[1] - 1)])
    }

    /// Computes `a · bᵀ` with scales. If `GROUPED`, those change after each 128 along K.
    #[cutile::entry]
    fn fp8_matmul<
        E: ElementType,
        F: ElementType,
        const BM: i32,
        const BN: i32,
        const SA: i32,
        const SB: i32,
        const GROUPED: bool,
    >(
        out: &mut Tensor<E, { [BM, BN] }>,
        a: &Tensor<F, { [-1, -1] }>,
        a_scales: &Tensor<f32, { [-1, -1] }>,
        b: &Tensor<F, { [-1, -1] }>,
        b_scales: &Tensor<f32, { [-1, -1] }>,
    ) {
        let ((row, column, _), shape) = (get_tile_block_id(), const_shape![BM, BN]);
        let scale = |k| {
            let (of_a, of_b) = (scales_of::<BM, SA>(a_scales, row, k), scales_of::<BN, SB>(b_scales, column, k));
            let both = const_shape![SA, SB];
            (of_a.broadcast(both) * of_b.reshape(const_shape![1, SB]).broadcast(both)).broadcast(shape)
        };
        let zeros = constant(0.0f32, shape);
        let mut total = zeros;
        for k in 0..ceil_div(a.shape()[1], 128) {
            let left = a.load_tile(const_shape![BM, 128], [row, k]);
            let right = b.load_tile(const_shape![BN, 128], [column, k]).transpose();
            total = if GROUPED { scale(k) * mma(left, right, zeros) + total } else { mma(left, right, total) };
        }
        out.store(if GROUPED { total } else { total * scale(0) }.cast());
    }

    /// Converts each group of `G` numbers to integers from -7 to 7, two to a byte, and a scale.
    #[cutile::entry]
    fn quantize_int4<E: ElementType, const G: i32>(
        packed: &mut Tensor<u8, { [16, G / 2] }>,
        scales: &mut Tensor<E, { [16, 1] }>,
        x: &Tensor<E, { [-1, -1] }>,
        _group: i32,
    ) {
        let (row, group, _) = get_tile_block_id();
        let x = x.load_tile(const_shape![16, G], [row, group]).cast::<f32>();
        let sizes = x.map(|x| if x.is_nan() { f32::INFINITY } else { x.abs() }); // A NaN must not pass for a number.
        let scale = (sizes.row_max() / 7.0).cast::<E>();
        let numbers = x.zip_map(scale.cast().broadcast(x.shape()), |x, scale: f32| (x / scale).round_ties_even());
        packed.store(pack(numbers.cast::<i4>()));
        scales.store(scale);
    }

    /// Computes `x · weightsᵀ`, where each `G` of the weights along K share a scale. K has `SPLIT` parts.
    #[cutile::entry]
    fn int4_matmul<E: ElementType, S: ElementType, const BM: i32, const BN: i32, const G: i32, const SPLIT: i32>(
        out: &mut Tensor<E, { [BM, BN] }>,
        x: &Tensor<E, { [-1, -1] }>,
        packed: &Tensor<u8, { [-1, -1] }>,
        scales: &Tensor<S, { [-1, -1] }>,
    ) {
        // The product is transposed, because tensor cores take their first operand from registers, where it is unpacked.
        let ((row, column, _), shape) = (get_tile_block_id(), const_shape![BN, BM]);
        let share = ceil_div(scales.shape()[1], SPLIT);
        let compute = |part| {
            let mut total = constant(0.0f32, shape);
            for k in part * share..(part + 1) * share {
                let weights: Tile<i4, { [BN, G] }> = unpack(packed.load_tile(const_shape![BN, G / 2], [column, k]));
                let inputs = x.load_tile(const_shape![BM, G], [row, k]).transpose();
                let scale = scales.load_tile(const_shape![BN, 1], [column, k]).cast::<f32>();
                total += mma(weights.cast(), inputs, constant(0.0f32, shape)) * scale.broadcast(shape);
            }
            total
        };
        out.store(split_reduce(SPLIT, compute, |a, b| a + b).cast().transpose());
    }
}
