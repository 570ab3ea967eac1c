//! The kernels that decode one sequence. They store `E`, and compute in `f32`.
//!
//! Such a step spends its time in reading weights, and between launches. So each kernel here is a matrix times a
//! vector, together with all the small work before and after it.

#[cutile::module]
mod llama {
    use cutile::core::*;

    type Vector<E> = Tensor<E, { [-1] }>;

    /// A matrix as `[heads, 2, rows, columns]`. A block takes the same `R` rows from both halves of one head.
    type Halves<E> = Tensor<E, { [-1, 2, -1, -1] }>;

    fn element(vector: &Vector<i32>, index: i32) -> i32 {
        tile_to_scalar(vector.load_tile(const_shape![1], [index]).reshape(const_shape![]))
    }

    fn row<E: ElementType, const K: i32>(vector: &Vector<E>, part: i32) -> Tile<f32, { [1, K] }> {
        vector.load_tile(const_shape![K], [part]).reshape(const_shape![1, K]).cast()
    }

    /// Cuts rows into groups of `G`, and reorders each. A sum of products is the same in any order, and in this one the
    /// 16 bytes of int4 that a thread loads are just those that it must give to the tensor cores.
    fn groups<E: ElementType, const N: i32, const K: i32, const G: i32>(
        rows: Tile<E, { [N, K] }>,
    ) -> Tile<E, { [K / G, N, G] }> {
        let reordered: Tile<E, { [N * K / G, G / 32, 4, 4, 2] }> =
            permute(rows.reshape(const_shape![N * K / G, 4, G / 32, 2, 4]), const_array![0, 2, 4, 1, 3]);
        permute(reordered.reshape(const_shape![N, K / G, G]), const_array![1, 0, 2])
    }

    /// Multiplies this block's rows by one part of a vector, of `K` elements. It asks for all its weights at once.
    ///
    /// Bytes of weights are int4, two to a byte, and each group of `G` of those has a scale. They take too many
    /// instructions to multiply one by one, so in 16 bits each group is a small matrix product.
    fn project<E: ElementType, W: ElementType, const R: i32, const K: i32, const G: i32>(
        (weights, scales): (&Halves<W>, Option<&Halves<E>>),
        part: i32,
        x: Tile<f32, { [1, K] }>,
    ) -> Tile<f32, { [2, R] }> {
        let ((head, tile, _), shape) = (get_tile_block_id(), const_shape![2 * R, K]);
        let place = [head, 0, tile, part];
        if size_of::<W>() > 1 {
            let weights = weights.load_tile(const_shape![1, 2, R, K], place).reshape(shape);
            return (weights.cast::<f32>() * x.broadcast(shape)).row_sum().reshape(const_shape![2, R]);
        }
        let bytes = weights.load_tile(const_shape![1, 2, R, K / 2], place).cast::<u8>();
        let numbers: Tile<i4, { [2 * R, K] }> = unpack(bytes);
        let scales = scales.unwrap().load_tile(const_shape![1, 2, R, K / G], place);
        let scales = scales.reshape(const_shape![2 * R, K / G]);
        if size_of::<E>() == 4 {
            let products = (numbers.cast::<f32>() * x.broadcast(shape)).reshape(const_shape![2 * R * K / G, G]);
            return (products.row_sum().reshape(scales.shape()) * scales.cast()).row_sum().reshape(const_shape![2, R]);
        }
        let (numbers, scales) = (numbers.cast(), scales.transpose().cast::<f32>());
        let x = groups::<f32, 1, K, G>(x).cast::<E>().reshape(const_shape![K / G, G, 1]);
        let sums = mmaf(groups::<E, { 2 * R }, K, G>(numbers), x, constant(0.0f32, const_shape![K / G, 2 * R, 1]));
        reduce_sum(sums.reshape(scales.shape()) * scales, 0)
    }

    /// Projects `rms_norm(x) * gain`. Each block works out the norm for itself, which is quicker than a launch.
    fn project_norm<E: ElementType, W: ElementType, const R: i32, const K: i32, const G: i32>(
        matrix: (&Halves<W>, Option<&Halves<E>>),
        (x, gain, epsilon): (&Vector<E>, &Vector<E>, f32),
    ) -> Tile<f32, { [2, R] }> {
        assert!(size_of::<W>() > 1 || matrix.1.is_some(), "int4 weights need their scales");
        let (count, numbers) = (x.shape()[0] as f32, row::<E, K>(x, 0));
        let squares = (numbers * numbers).row_sum();
        let y = project::<E, W, R, K, G>(matrix, 0, numbers * row(gain, 0));
        y * rsqrt(squares / count + epsilon, ftz::Disabled).broadcast(y.shape())
    }

    /// Computes the newest token's queries, keys and values, turns the first two, and puts the last two in the cache.
    ///
    /// `q` is `[heads, 2, size / 2]`, and `cache` is
    /// `[2, slots, kv_heads, 2, size / 2]`, with the keys first.
    #[cutile::entry]
    fn attention_inputs<E: ElementType, W: ElementType, const R: i32, const K: i32, const G: i32, const PAGE: i32>(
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
    ) {
        let ((head, tile, _), position, shape) = (get_tile_block_id(), element(positions, 0), const_shape![2, R]);
        let (heads, kv_heads) = (q.shape()[0], cache.shape()[2]);
        let y = project_norm::<E, W, R, K, G>((weights, scales), (x, gain, epsilon));

        let slot = element(pages, position / PAGE) * PAGE + position % PAGE;
        let [cos, sin] = [cos, sin].map(|table| table.load_tile(const_shape![1, R], [position, tile]).broadcast(shape));
        let signs = (iota::<i32, _>(const_shape![2, 1]) * 2 - 1).cast::<f32>().broadcast(shape);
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
        let y = project_norm::<E, W, R, K, G>((weights, scales), (x, gain, epsilon));
        let is_gate = eq_tile(iota(const_shape![2, 1]), constant(0, const_shape![2, 1])).broadcast(y.shape());
        let product: Tile<f32, { [1, R] }> = reduce_prod(select(is_gate, y / (1.0 + exp(-y)), y), 0);
        out.store(product.cast());
    }

    /// Adds a projection to the residual, which comes as its two halves. Long rows are split into `PARTS`.
    #[cutile::entry]
    fn add_projection<E: ElementType, W: ElementType, const R: i32, const K: i32, const G: i32, const PARTS: i32>(
        out: &mut Tensor<E, { [2, R] }>,
        residual: &Tensor<E, { [2, -1] }>,
        x: &Tensor<E, { [-1] }>,
        weights: &Tensor<W, { [-1, 2, -1, -1] }>,
        scales: Option<&Tensor<E, { [-1, 2, -1, -1] }>>,
    ) {
        let before = residual.load_tile_like(out).cast::<f32>();
        let of_part = |part| project::<E, W, R, K, G>((weights, scales), part, row(x, part));
        out.store((before + split_reduce(PARTS, of_part, |a, b| a + b)).cast());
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
