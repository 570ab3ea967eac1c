//! The shapes of program that Hopper's lowering must get right. The tests give them small whole numbers, so all is exact.

#[cutile::module]
mod hopper {
    use cutile::core::*;

    type Matrix<E> = Tensor<E, { [-1, -1] }>;
    type Total = Tile<f32, { [64, 64] }>;

    fn zeros() -> Total {
        constant(0.0, const_shape![64, 64])
    }

    fn square(matrix: &Matrix<f16>, row: i32, column: i32) -> Tile<f16, { [64, 64] }> {
        matrix.load_tile(const_shape![64, 64], [row, column])
    }

    #[cutile::entry]
    fn product<E: ElementType, T: ElementType, O: ElementType, const BM: i32, const BN: i32, const BK: i32>(
        c: &mut Tensor<O, { [BM, BN] }>,
        a: &Tensor<E, { [-1, -1] }>,
        b: &Tensor<E, { [-1, -1] }>,
    ) {
        let (row, column, _) = get_tile_block_id();
        let (a, b) = (a.partition(const_shape![BM, BK]), b.partition(const_shape![BK, BN]));
        let mut total = constant(T::ZERO, c.shape());
        for k in 0..num_tiles(&a, 1) {
            total = mma(a.load([row, k]), b.load([k, column]), total);
        }
        c.store(total.cast());
    }

    /// Skips the steps whose bit is clear, and stops early at `limit`.
    #[cutile::entry]
    fn some_steps(
        c: &mut Tensor<f32, { [64, 64] }>,
        a: &Tensor<f16, { [-1, -1] }>,
        b: &Tensor<f16, { [-1, -1] }>,
        bits: i32,
        limit: i32,
    ) {
        let (row, column, _) = get_tile_block_id();
        let mut total = zeros();
        for k in 0..a.shape()[1] / 64 {
            let left = square(a, row, k);
            if k == limit {
                break;
            } else if bits >> k & 1 == 1 {
                total = mma(left, square(b, k, column), total);
            }
        }
        c.store(total);
    }

    /// Takes the steps of `b` in the order of a table, and adds to what is there.
    #[cutile::entry]
    fn paged(
        c: &mut Tensor<f32, { [64, 64] }>,
        a: &Tensor<f16, { [-1, -1] }>,
        b: &Tensor<f16, { [-1, -1] }>,
        table: &Tensor<i32, { [-1] }>,
    ) {
        let (row, column, _) = get_tile_block_id();
        let mut total = c.load();
        for k in 0..table.shape()[0] {
            let page = tile_to_scalar(table.load_tile(const_shape![1], [k]).reshape(const_shape![]));
            total = mma(square(a, row, k), square(b, page, column), total);
        }
        c.store(total);
    }

    /// `a[:, :64] · b[:64]`, with one operand kept for a loop of stores.
    #[cutile::entry]
    fn stationary(c: &mut Tensor<f32, { [64, 256] }>, a: &Tensor<f16, { [-1, -1] }>, b: &Tensor<f16, { [-1, -1] }>) {
        let left = square(a, get_tile_block_id().0, 0);
        let mut tiles = c.partition_mut(const_shape![64, 64]);
        for column in 0..4 {
            tiles.store(mma(left, square(b, 0, column), zeros()), [0, column]);
        }
    }

    /// Both operands are computed: one before the loop, and one in it from this step's tile and the one before.
    #[cutile::entry]
    fn computed(c: &mut Tensor<f32, { [64, 64] }>, a: &Tensor<f16, { [-1, -1] }>, b: &Tensor<f16, { [-1, -1] }>) {
        let (row, column, _) = get_tile_block_id();
        let left = square(a, row, 0) + square(a, row, 1);
        let (mut total, mut before) = (zeros(), zeros().cast());
        for k in 0..b.shape()[0] / 64 {
            let right = square(b, k, column);
            total = mma(left, right + before, total);
            before = right;
        }
        c.store(total);
    }

    /// `relu(x · w) · wᵀ` for the first `steps` tiles of `w`, halving the total at each. `x` has 64 columns.
    #[cutile::entry]
    fn chained(
        c: &mut Tensor<f32, { [128, 64] }>,
        x: &Tensor<f16, { [-1, -1] }>,
        w: &Tensor<f16, { [-1, -1] }>,
        steps: i32,
    ) {
        let (inputs, w) = (x.load_tile_like(c), w.partition(const_shape![64, 64]));
        let mut total = constant(1.0f32, c.shape());
        for k in 0..steps + get_tile_block_id().0 {
            let hidden = mma(inputs, w.load([0, k]), constant(0.0f32, c.shape())).map(|x| x.max(0.0));
            total = mma(hidden.cast(), w.load([1, k]).transpose(), total * 0.5);
        }
        c.store(total);
    }

    /// No code lies between either loop and the branch that leads to it.
    #[cutile::entry]
    fn either(c: &mut Tensor<f32, { [64, 64] }>, a: &Matrix<f16>, b: &Matrix<f16>, switch: i32, steps: i32) {
        let mut total = zeros();
        for k in 0..steps {
            let chosen = if k < switch { a } else { b };
            total = mma(square(chosen, 0, k), square(b, k, 0), total); // The call site.
        }
        c.store(total);
    }

    #[cutile::entry]
    fn bare_loops(c: &mut Tensor<f32, { [64, 64] }>, a: &Tensor<f16, { [-1, -1] }>, b: &Tensor<f16, { [-1, -1] }>) {
        let (row, steps) = (get_tile_block_id().0, a.shape()[1] / 64);
        let (mut total, mut j, mut k) = (zeros(), 0, 0);
        if row == 0 {
            while j < steps {
                total = mma(square(a, row, j), square(b, j, 0), total);
                j += 1;
            }
            while k < steps {
                total = mma(square(a, row, k), square(b, k, 1), total);
                k += 1;
            }
        } else {
            total = mma(square(a, row, 0), square(b, 0, 0) + square(b, 0, 1), total);
        }
        c.store(total);
    }

    /// Stores how far it has come, if it must give up at step `limit`.
    #[cutile::entry]
    fn gives_up(
        c: &mut Tensor<f32, { [64, 64] }>,
        x: &Tensor<f16, { [-1, -1] }>,
        w: &Tensor<f16, { [-1, -1] }>,
        limit: i32,
    ) {
        let (inputs, mut total) = (square(x, 0, 0), zeros());
        for k in 0..w.shape()[1] / 64 {
            let weights = square(w, 0, k);
            if k == limit {
                c.store(total + weights.cast::<f32>());
                panic!("too far");
            }
            total = mma(mma(inputs, weights, zeros()).cast(), square(w, 1, k), total);
        }
        c.store(total);
    }

    /// Only the second row of blocks prints and panics.
    #[cutile::entry]
    fn last_words(c: &mut Tensor<f32, { [64, 64] }>, a: &Tensor<f16, { [-1, -1] }>, b: &Tensor<f16, { [-1, -1] }>) {
        let (row, mut total) = (get_tile_block_id().0, zeros());
        if row == 1 {
            cuda_tile_print!("goodbye\n");
            panic!("second row");
        }
        for k in 0..a.shape()[1] / 64 {
            total = mma(square(a, row, k), square(b, k, 0), total);
        }
        c.store(total);
    }

    /// How far it goes depends on the total, so the producer must wait to be told.
    #[cutile::entry]
    fn until_large(c: &mut Tensor<f32, { [64, 64] }>, a: &Tensor<f16, { [-1, -1] }>, b: &Tensor<f16, { [-1, -1] }>) {
        let (mut total, mut k) = (zeros(), 0);
        while k < 8 && tile_to_scalar::<f32, f32>(reduce_max(total.reshape(const_shape![4096]), 0)) < 100.0 {
            total = mma(square(a, 0, k), square(b, k, 0), total);
            k += 1;
        }
        c.store(total);
    }

    /// Stores a product twice in a slab that is no power of two. The second starts `SHIFT` tiles of 32 after the first.
    #[cutile::entry]
    fn side_by_side<const SHIFT: i32>(
        c: &mut Tensor<f32, { [64, 96] }>,
        a: &Tensor<f16, { [-1, -1] }>,
        b: &Tensor<f16, { [-1, -1] }>,
    ) {
        let left = a.load_tile(const_shape![64, 64], [get_tile_block_id().0, 0]);
        let wide = mmaf(left, b.load_tile(const_shape![64, 64], [0, 0]), constant(0.0f32, const_shape![64, 64]));
        let narrow = mmaf(left, b.load_tile(const_shape![64, 32], [0, 0]), constant(1.0f32, const_shape![64, 32]));
        c.partition_mut(wide.shape()).store(wide, [0, 0]);
        c.partition_mut(narrow.shape()).store(narrow, [0, SHIFT]);
    }
}
