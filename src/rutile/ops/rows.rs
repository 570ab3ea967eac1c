//! Each block takes `R` rows. If `WHOLE`, one tile of `N` columns holds them, and is loaded once. Longer rows are gone
//! through twice, a tile at a time.

#[cutile::module]
mod rows {
    use cutile::core::*;

    type Matrix<E> = Tensor<E, { [-1, -1] }>;

    /// This block's rows of a matrix.
    struct Rows<'a, E, const R: i32, const N: i32> {
        matrix: &'a Matrix<E>,
        tiles: i32,
        padding: f32,
    }

    impl<'a, E: ElementType, const R: i32, const N: i32> Rows<'a, E, R, N> {
        fn new(matrix: &'a Matrix<E>, whole: bool, padding: f32) -> Self {
            let tiles = if whole { 1 } else { num_tiles(&matrix.partition(const_shape![R, N]), 1) };
            Self { matrix, tiles, padding }
        }

        fn tile(&self, column: i32) -> Tile<f32, { [R, N] }> {
            let tiles = self.matrix.partition(const_shape![R, N]).with_padding(convert_scalar(self.padding));
            tiles.load([get_tile_block_id().0, column]).cast()
        }

        fn mean(&self, f: impl Fn(Tile<f32, { [R, N] }>) -> Tile<f32, { [R, N] }>) -> Tile<f32, { [R, 1] }> {
            let total = (1..self.tiles).fold(f(self.tile(0)), |total, column| total + f(self.tile(column)));
            total.row_sum() / self.matrix.shape()[1] as f32
        }

        /// Each row's largest element, and the sum of the exponentials of the row less that.
        fn softmax_terms(&self) -> (Tile<f32, { [R, 1] }>, Tile<f32, { [R, 1] }>) {
            let terms = |column| {
                let x = self.tile(column);
                // The bound keeps a tile of nothing but -inf from giving NaN.
                let top = max_tile(x.row_max(), constant(f32::MIN, const_shape![R, 1]));
                (top, exp_fast(x - across(top)).row_sum())
            };
            (1..self.tiles).map(terms).fold(terms(0), |(a, sum_a), (b, sum_b)| {
                let top = max_tile(a, b);
                (top, sum_a * exp_fast(a - top) + sum_b * exp_fast(b - top))
            })
        }

        fn write(&self, out: &mut Tensor<E, { [R, -1] }>, f: impl Fn(i32) -> Tile<f32, { [R, N] }>) {
            let mut tiles = out.partition_mut(const_shape![R, N]);
            tiles.store(f(0).cast(), [0, 0]);
            for column in 1..self.tiles {
                tiles.store(f(column).cast(), [0, column]);
            }
        }
    }

    fn across<const R: i32, const N: i32>(column: Tile<f32, { [R, 1] }>) -> Tile<f32, { [R, N] }> {
        column.broadcast(const_shape![R, N])
    }

    fn down<E: ElementType, const R: i32, const N: i32>(
        row: &Tensor<E, { [-1] }>,
        column: i32,
    ) -> Tile<f32, { [R, N] }> {
        row.load_tile(const_shape![N], [column]).cast().reshape(const_shape![1, N]).broadcast(const_shape![R, N])
    }

    fn exp_fast<S: Dims>(x: Tile<f32, S>) -> Tile<f32, S> {
        exp2(x * core::f32::consts::LOG2_E, ftz::Enabled)
    }

    #[cutile::entry]
    fn softmax<E: ElementType, const R: i32, const N: i32, const WHOLE: bool>(
        out: &mut Tensor<E, { [R, -1] }>,
        x: &Tensor<E, { [-1, -1] }>,
    ) {
        let x = Rows::<E, R, N>::new(x, WHOLE, f32::NEG_INFINITY);
        let (top, sum) = x.softmax_terms();
        x.write(out, |column| exp_fast(x.tile(column) - across(top)) * across(1.0 / sum));
    }

    #[cutile::entry]
    fn rms_norm<E: ElementType, const R: i32, const N: i32, const WHOLE: bool>(
        out: &mut Tensor<E, { [R, -1] }>,
        x: &Tensor<E, { [-1, -1] }>,
        weight: &Tensor<E, { [-1] }>,
        epsilon: f32,
    ) {
        let x = Rows::<E, R, N>::new(x, WHOLE, 0.0);
        let scale = rsqrt(x.mean(|x| x * x) + epsilon, ftz::Disabled);
        x.write(out, |column| x.tile(column) * across(scale) * down(weight, column));
    }

    #[cutile::entry]
    fn layer_norm<E: ElementType, const R: i32, const N: i32, const WHOLE: bool>(
        out: &mut Tensor<E, { [R, -1] }>,
        x: &Tensor<E, { [-1, -1] }>,
        weight: &Tensor<E, { [-1] }>,
        bias: &Tensor<E, { [-1] }>,
        epsilon: f32,
    ) {
        let x = Rows::<E, R, N>::new(x, WHOLE, 0.0);
        let mean = across(x.mean(|x| x));
        let variance = x.mean(|x| (x - mean).padded(0.0).map(|deviation| deviation * deviation));
        let scale = across(rsqrt(variance + epsilon, ftz::Disabled));
        x.write(out, |column| (x.tile(column) - mean) * scale * down(weight, column) + down(bias, column));
    }

    /// One row a block. A negative label marks a row to ignore.
    #[cutile::entry]
    fn cross_entropy<E: ElementType, L: ElementType, const N: i32, const WHOLE: bool>(
        loss: &mut Tensor<f32, { [1] }>,
        logits: &Tensor<E, { [-1, -1] }>,
        labels: &Tensor<L, { [-1] }>,
    ) {
        let label: i64 = tile_to_scalar(labels.load_tile_like(loss).reshape(const_shape![]));
        let chosen = logits.load_tile(const_shape![1, 1], [get_tile_block_id().0, label as i32]).cast::<f32>();
        let (top, sum) = Rows::<E, 1, N>::new(logits, WHOLE, f32::NEG_INFINITY).softmax_terms();
        let classes = logits.shape()[1];
        assert!(label < classes.into(), "the label {label} is not one of the {classes} classes");
        let value = (top - chosen + log(sum)).reshape(const_shape![1]);
        loss.store(if label < 0 { constant(0.0, const_shape![1]) } else { value });
    }
}
