//! The kernels that decode one sequence. They store `E`, and compute in `f32`.
//!
//! Such a step spends its time in reading weights, and between launches. So each kernel here is a matrix times a
//! vector, together with all the small work before and after it.

#[cutile::module]
mod llama {
    use cutile::core::*;

    type Vector<E> = Tensor<E, { [-1] }>;

    /// A matrix as `[groups, 2, rows, columns]`. A block takes the same `R` rows from both halves of one group.
    type Halves<E> = Tensor<E, { [-1, 2, -1, -1] }>;

    fn element(vector: &Vector<i32>, index: i32) -> i32 {
        tile_to_scalar(vector.load_tile(const_shape![1], [index]).reshape(const_shape![]))
    }

    fn row<E: ElementType, const K: i32>(vector: &Vector<E>) -> Tile<f32, { [1, K] }> {
        vector.load_tile(const_shape![K], [0]).reshape(const_shape![1, K]).cast()
    }

    /// Multiplies this block's rows by a vector of at most `K` elements. It asks for all its weights at once, first.
    ///
    /// If `G` is not 1, the weights are int4, two to a byte, and each `G` of them have a scale.
    fn project<E: ElementType, W: ElementType, const R: i32, const K: i32, const G: i32>(
        weights: &Halves<W>,
        scales: Option<&Halves<E>>,
        x: impl FnOnce() -> Tile<f32, { [1, K] }>,
    ) -> Tile<f32, { [2, R] }> {
        let ((group, tile, _), shape) = (get_tile_block_id(), const_shape![2 * R, K]);
        let place = [group, 0, tile, 0];
        if G == 1 {
            let weights = weights.load_tile(const_shape![1, 2, R, K], place).reshape(shape);
            return (weights.cast::<f32>() * x().broadcast(shape)).row_sum().reshape(const_shape![2, R]);
        }
        let bytes = weights.load_tile(const_shape![1, 2, R, K / 2], place).cast::<u8>();
        let scales = scales.unwrap().load_tile(const_shape![1, 2, R, K / G], place).cast::<f32>();
        let weights: Tile<i4, { [2 * R, K] }> = unpack(bytes);
        let products = weights.cast::<f16>().cast::<f32>() * x().broadcast(shape);
        let by_group = products.reshape(const_shape![2 * R * K / G, G]).row_sum();
        let scaled = by_group * scales.reshape(by_group.shape());
        scaled.reshape(const_shape![2 * R, K / G]).row_sum().reshape(const_shape![2, R])
    }

    /// Projects `rms_norm(x) * gain`. Each block works out the norm for itself, which is quicker than a launch.
    fn project_norm<E: ElementType, W: ElementType, const R: i32, const K: i32, const G: i32>(
        (x, gain, epsilon): (&Vector<E>, &Vector<E>, f32),
        weights: &Halves<W>,
        scales: Option<&Halves<E>>,
    ) -> Tile<f32, { [2, R] }> {
        let (numbers, gain) = (row::<E, K>(x), row::<E, K>(gain));
        let y = project::<E, W, R, K, G>(weights, scales, || numbers * gain);
        let mean_square = (numbers * numbers).row_sum() / x.shape()[0] as f32;
        y * rsqrt(mean_square + epsilon, ftz::Disabled).broadcast(y.shape())
    }

    /// Computes the newest token's queries, keys and values, turns the first two, and puts the last two in the cache.
    ///
    /// A group of `weights` is a head. `q` is `[heads, 2, size / 2]`, and `cache` is
    /// `[2, slots, kv_heads, 2, size / 2]`, with the keys first.
    #[cutile::entry]
    fn attention_inputs<E: ElementType, W: ElementType, const R: i32, const K: i32, const G: i32>(
        q: &ScatterTensor<E, { [-1, 2, -1] }>,
        cache: &ScatterTensor<E, { [2, -1, -1, 2, -1] }>,
        x: &Tensor<E, { [-1] }>,
        gain: &Tensor<E, { [-1] }>,
        epsilon: f32,
        weights: &Tensor<W, { [-1, 2, -1, -1] }>,
        scales: Option<&Tensor<E, { [-1, 2, -1, -1] }>>,
        cos: &Tensor<f32, { [-1, -1] }>,
        sin: &Tensor<f32, { [-1, -1] }>,
        positions: &Tensor<i32, { [-1] }>,
        pages: &Tensor<i32, { [-1] }>,
        page_size: i32,
    ) {
        let ((head, tile, _), position, shape) = (get_tile_block_id(), element(positions, 0), const_shape![2, R]);
        let (heads, kv_heads) = (q.shape()[0], cache.shape()[2]);
        let slot = element(pages, position / page_size) * page_size + position % page_size;
        let [cos, sin] = [cos, sin].map(|table| table.load_tile(const_shape![1, R], [position, tile]).broadcast(shape));
        let signs = (iota::<i32, _>(const_shape![2, 1]) * 2 - 1).cast::<f32>().broadcast(shape);

        let y = project_norm::<E, W, R, K, G>((x, gain, epsilon), weights, scales);
        let y = if head < heads + kv_heads { y * cos + y.flip(0) * sin * signs } else { y }.cast::<E>();
        if head < heads {
            q.store_at(y.reshape(const_shape![1, 2, R]), [head, 0, tile * R]);
        } else {
            let (which, head) = ((head - heads) / kv_heads, (head - heads) % kv_heads);
            cache.store_at(y.reshape(const_shape![1, 1, 1, 2, R]), [which, slot, head, 0, tile * R]);
        }
    }

    /// Computes `silu(gate) * up`, where those are the halves of the projected norm.
    #[cutile::entry]
    fn gated<E: ElementType, W: ElementType, const R: i32, const K: i32, const G: i32>(
        out: &mut Tensor<E, { [1, R] }>,
        x: &Tensor<E, { [-1] }>,
        gain: &Tensor<E, { [-1] }>,
        epsilon: f32,
        weights: &Tensor<W, { [-1, 2, -1, -1] }>,
        scales: Option<&Tensor<E, { [-1, 2, -1, -1] }>>,
    ) {
        let y = project_norm::<E, W, R, K, G>((x, gain, epsilon), weights, scales);
        let is_gate = eq_tile(iota(const_shape![2, 1]), constant(0, const_shape![2, 1])).broadcast(y.shape());
        let product: Tile<f32, { [1, R] }> = reduce_prod(select(is_gate, y / (1.0 + exp(-y)), y), 0);
        out.store(product.cast());
    }

    /// Adds a projection to the residual, which comes as its two halves.
    #[cutile::entry]
    fn add_projection<E: ElementType, W: ElementType, const R: i32, const K: i32, const G: i32>(
        residual: &mut Tensor<E, { [2, R] }>,
        x: &Tensor<E, { [-1] }>,
        weights: &Tensor<W, { [-1, 2, -1, -1] }>,
        scales: Option<&Tensor<E, { [-1, 2, -1, -1] }>>,
    ) {
        let before = residual.load().cast::<f32>();
        residual.store((before + project::<E, W, R, K, G>(weights, scales, || row(x))).cast());
    }

    /// Makes the chosen tokens the newest of their sequences.
    #[cutile::entry]
    fn advance(
        tokens: &mut Tensor<i32, { [64] }>,
        positions: &mut Tensor<i32, { [64] }>,
        lengths: &mut Tensor<i32, { [64] }>,
        chosen: &Tensor<i32, { [-1] }>,
    ) {
        let position = lengths.load();
        tokens.store(chosen.load_tile_like(tokens));
        positions.store(position);
        lengths.store(position + 1);
    }
}
