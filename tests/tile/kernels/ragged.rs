//! Matrix products whose operands are found through data. The tests give them small whole numbers, so all is exact.

#[cutile::module]
mod ragged {
    use cutile::core::*;

    type Matrix = Tensor<f16, { [-1, -1] }>;
    type Numbers = Tensor<i32, { [-1] }>;

    fn number(numbers: &Numbers, at: i32) -> i32 {
        tile_to_scalar(numbers.load_at(const_shape![1], [at]).reshape(const_shape![]))
    }

    /// `aᵀ · b` over the rows of each segment, and then a product with rows of `b` that start anywhere.
    #[cutile::entry]
    fn segments(c: &mut Tensor<f32, { [64, 64] }>, a: &Matrix, b: &Matrix, offsets: &Numbers) {
        let (segment, ..) = get_tile_block_id();
        let start = number(offsets, segment);
        let len = number(offsets, segment + 1) - start;
        let [left, _] = [a, b].map(|matrix| matrix.narrow(0, start, len).partition(const_shape![32, 64]));
        let mut total = constant(0.0, c.shape());
        for k in 0..num_tiles(&left, 0) {
            total = mma(left.load([k, 0]).transpose(), b.load_at(const_shape![32, 64], [start + 32 * k, 0]), total);
        }
        c.store(total);
    }

    /// An experts' layer: each block gathers 64 tokens, multiplies them by its expert, and scatters the results.
    #[cutile::entry]
    fn experts(
        out: &ScatterTensor<f32, { [-1, 64] }>,
        x: &Matrix,
        weights: &Tensor<f16, { [-1, -1, 64] }>,
        slots: &Numbers,
        experts: &Numbers,
    ) {
        let (block, ..) = get_tile_block_id();
        let (slots, expert) = (slots.load_tile(const_shape![64], [block]), number(experts, block));
        let mut total = constant(0.0, const_shape![64, 64]);
        for k in 0..ceil_div(x.shape()[1], 32) {
            let tokens = x.gather_rows(slots / 2, const_shape![64, 32], 32 * k);
            let weights = weights.load_tile(const_shape![1, 32, 64], [expert, k, 0]);
            total = mma(tokens, weights.reshape(const_shape![32, 64]), total);
        }
        out.scatter_rows(slots, total, 0);
    }

    /// The indices come from a closure, which may panic, and which borrows a scalar that comes from a reduction.
    #[cutile::entry]
    fn divided_rows(c: &mut Tensor<f32, { [64, 64] }>, a: &Matrix, b: &Matrix, rows: &Numbers, terms: &Numbers) {
        let divisor: Tile<i32, { [] }> = reduce_sum(terms.load_tile(const_shape![8], [0]), 0);
        let divisor: i32 = tile_to_scalar(divisor);
        let rows = rows.load_tile(const_shape![64], [get_tile_block_id().0]).map(|row| row / divisor);
        let mut total = constant(0.0, const_shape![64, 64]);
        for k in 0..ceil_div(a.shape()[1], 32) {
            let right = b.load_tile(const_shape![32, 64], [k, 0]);
            total = mma(a.gather_rows(rows, const_shape![64, 32], 32 * k), right, total);
        }
        c.store(total);
    }

    /// Both factors are gathered along K, by indices that change in the loop. Its end comes from a reduction.
    #[cutile::entry]
    fn pages(c: &AtomicTensor<f32, { [64, 64] }>, a: &Matrix, rows: &Numbers, lengths: &Numbers) {
        let end: Tile<i32, { [] }> = reduce_sum(lengths.load_tile(const_shape![8], [0]), 0);
        let rows = rows.narrow(0, 0, tile_to_scalar(end));
        let mut total = constant(0.0, const_shape![64, 64]);
        for k in (get_tile_block_id().0..ceil_div(rows.shape()[0], 32)).step_by(2) {
            let tile = a.gather_rows(rows.load_tile(const_shape![32], [k]), const_shape![32, 64], 0);
            total = mma(tile.transpose(), tile, total);
        }
        c.add_at(total, [0, 0]);
    }

    /// Each block adds `a` times its columns of `b`. A row of `sums` has 8 rows of that, as a warp holds them.
    #[cutile::entry]
    fn sums_in_a_loop(sums: &AtomicTensor<f32, { [-1, -1] }>, a: &Matrix, b: &Matrix) {
        let right = b.load_tile(const_shape![32, 64], [0, get_tile_block_id().0]);
        for tile in 0..ceil_div(a.shape()[0], 64) {
            let left = a.load_tile(const_shape![64, 32], [tile, 0]);
            let product = mma(left, right, constant(0.0f32, const_shape![64, 64]));
            let blocks: Tile<f32, { [8, 4, 8, 4, 2, 2] }> =
                permute(product.reshape(const_shape![8, 8, 4, 2, 4, 2]), const_array![0, 2, 1, 4, 3, 5]);
            sums.add_at(blocks.reshape(const_shape![8, 512]), [8 * tile, 0]);
        }
    }

    /// Part `p` takes the steps `p`, `p + 3` and so on. A step that is `bad` panics.
    #[cutile::entry]
    fn split_k(c: &mut Tensor<f32, { [64, 64] }>, a: &Matrix, b: &Matrix, bad: i32) {
        let (row, column, _) = get_tile_block_id();
        let (a, b) = (a.partition(const_shape![64, 32]), b.partition(const_shape![32, 64]));
        let compute = |part: i32| {
            let mut total = constant(0.0, const_shape![64, 64]);
            for k in (part..num_tiles(&a, 1)).step_by(3) {
                assert!(k != bad, "step {k} is bad");
                total = mma(a.load([row, k]), b.load([k, column]), total);
            }
            total
        };
        let total = split_reduce(3, compute, |x, y| x + y);
        let before = c.load();
        c.store(before + total);
    }

    /// Its two results have different shapes. One depends on the order of the parts, and one has ragged padding.
    #[cutile::entry]
    fn split_in_order(digits: &mut Tensor<i32, { [1] }>, sums: &mut Tensor<i32, { [128] }>, x: &Numbers) {
        let compute = |part| (constant(part + 1, const_shape![1]), x.load_at(const_shape![128], [100 * part - 200]));
        let (number, sum) = split_reduce(4, compute, |(m, x), (n, y)| (m * 10 + n, x + y));
        digits.store(number);
        sums.store(sum.padded(-1));
    }

    #[cutile::entry]
    fn split_after_a_sum(total: &mut Tensor<i32, { [1] }>, visits: &AtomicTensor<i32, { [1] }>) {
        visits.add_at(constant(1, const_shape![1]), [0]);
        total.store(split_reduce(4, |part| constant(part, const_shape![1]), |x, y| x + y));
    }

    #[cutile::entry]
    fn split_with_a_counter(total: &mut Tensor<i32, { [1] }>) {
        let next = core::cell::Cell::new(1);
        let compute = |_| constant(next.replace(next.get() + 1), const_shape![1]);
        total.store(split_reduce(4, compute, |x, y| x * 10 + y) * 10 + next.get());
    }

    /// Subtracts the sum of a vector from each of its elements.
    #[cutile::entry]
    fn split_and_share(out: &ScatterTensor<i32, { [-1] }>, visits: &AtomicTensor<i32, { [1] }>, x: &Numbers) {
        split_all_reduce(
            3,
            |part| (part, x.load_tile(const_shape![128], [part])),
            |(_, own)| reduce_sum(own, 0),
            |a: Tile<i32, { [1] }>, b| a + b,
            |(part, own), sum| out.store_at(own - sum.broadcast(own.shape()), [128 * part]),
        );
        visits.add_at(constant(1, const_shape![1]), [0]);
    }

    /// A part panics if it is `early`, before the blocks meet, or if it is `late`, after that.
    #[cutile::entry]
    fn split_and_panic(out: &ScatterTensor<u8, { [-1] }>, early: i32, late: i32) {
        let load = |part: i32| {
            assert!(part != early, "part {part} is early");
            part
        };
        let finish = |part: i32, sum: Tile<u8, { [1] }>| {
            assert!(part != late, "part {part} is late");
            out.store_at(sum, [part]);
        };
        split_all_reduce(5, load, |part| constant(1u8 << part, const_shape![1]), |a, b| a + b, finish);
    }

    /// Each row loses its maximum, and is then divided by its sum. It also asks for a run that starts anywhere.
    #[cutile::entry]
    fn wide_rows(out: &mut Tensor<f16, { [1, 4096] }>, x: &Matrix, row: i32, column: i32, len: i32) {
        let rows = x.load_tile_like(out).cast::<f32>();
        x.prefetch([row, column], len);
        let lowered = rows - rows.row_max().broadcast(rows.shape());
        out.store((lowered / lowered.row_sum().broadcast(rows.shape()) * 4096.0).cast());
    }

    #[cutile::entry]
    fn split_and_read_an_output(count: &mut Tensor<i32, { [1] }>, seen: &AtomicTensor<i32, { [1] }>) {
        let one = constant(1, const_shape![1]);
        let finish = |_, sum| seen.add_at(sum * count.partition(const_shape![1]).load([0]), [0]);
        split_all_reduce(4, |_| one, |own| own, |a, b| a + b, finish);
        count.store(one);
    }

    #[cutile::entry]
    unsafe fn through_a_view(c: &mut Tensor<f32, { [64, 64] }>, start: *mut f16, rows: i32) {
        let (shape, strides) = (Shape::<{ [-1, 64] }> { dims: &[rows] }, Array::<{ [64, 1] }> { dims: &[] });
        let a = unsafe { make_tensor_view(pointer_to_tile(start), shape, strides, new_token_unordered()) };
        let mut total = constant(0.0, c.shape());
        for k in 0..ceil_div(rows, 32) {
            let tile = a.load_tile(const_shape![32, 64], [k, 0]);
            total = mma(tile.transpose(), tile, total);
        }
        c.store(total);
    }

    /// Stores a product of halves from a row that only the launch knows, which TMA cannot do.
    #[cutile::entry]
    fn shifted_product(
        out: &ScatterTensor<f16, { [-1, -1] }>,
        a: &Tensor<f16, { [-1, -1] }>,
        b: &Tensor<f16, { [-1, -1] }>,
        row: i32,
    ) {
        let (left, right) = (a.load_tile(const_shape![128, 64], [0, 0]), b.load_tile(const_shape![64, 64], [0, 0]));
        out.store_at(mma(left, right, constant(0.0f32, const_shape![128, 64])).cast(), [row, 0]);
    }
}
