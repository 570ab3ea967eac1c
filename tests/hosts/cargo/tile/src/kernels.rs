pub const STEP: i32 = 3;

#[cutile::module]
pub mod kernels {
    use cutile::core::*;

    type Matrix<E> = Tensor<E, { [-1, -1] }>;

    #[cutile::entry]
    fn axpy<E: ElementType, const S: [i32; 2]>(y: &mut Tensor<E, S>, a: E, x: &Matrix<E>) {
        let sum = y.load() + load_tile_like(x, y) * a.broadcast(y.shape());
        y.store(sum);
    }

    #[cutile::entry]
    fn matmul<E: ElementType, const BM: i32, const BN: i32, const BK: i32>(
        c: &mut Tensor<E, { [BM, BN] }>,
        a: &Matrix<E>,
        b: &Matrix<E>,
    ) {
        let (row, column, _) = get_tile_block_id();
        let (a, b) = (a.partition(const_shape![BM, BK]), b.partition(const_shape![BK, BN]));
        let mut total = constant(0.0f32, const_shape![BM, BN]);
        for k in 0..num_tiles(&a, 1) {
            total = mma(a.load([row, k]), b.load([k, column]), total);
        }
        c.store(total.cast());
    }

    /// In a graph, it loads the matrix before it waits, unless an earlier launch writes that.
    #[cutile::entry]
    fn add_products(y: &mut Tensor<i32, { [16, 256] }>, matrix: &Matrix<i32>, x: &Matrix<i32>) {
        let x = x.load_tile(const_shape![1, 256], [0, 0]).broadcast(y.shape());
        let rows = matrix.load_tile(y.shape(), [get_tile_block_id().0, 0]);
        y.store(rows + (rows * x).row_sum().broadcast(y.shape()));
    }

    #[cutile::entry]
    fn pick<const N: i32>(y: &mut Tensor<i32, { [N] }>, x: &Tensor<i32, { [8] }>, tile: i32) {
        y.store(x.partition(const_shape![N]).load([tile])); // It may panic.
    }

    #[cutile::entry]
    fn number_heads(y: &mut Tensor<i32, { [1, 1, 1, 4] }>, bias: Option<&Tensor<i32, { [-1] }>>) {
        let [batch, head, ..] = y.slab_index();
        let bias = bias.map_or(constant(0, const_shape![4]), |bias| bias.load_tile(const_shape![4], [0]));
        y.store((bias + (10 * batch + head)).reshape(y.shape()));
    }

    #[cutile::entry]
    fn unpack_fp4(y: &mut Tensor<f32, { [8] }>, x: &Tensor<f4e2m1fnx2, { [-1] }>) {
        y.store(x.load_tile(const_shape![4], [0]).unpack(y.shape()).cast());
    }

    #[cutile::entry]
    fn count(counts: &AtomicTensor<i32, { [4] }>, seen: Option<&ScatterTensor<i32, { [-1] }>>) {
        let ones = constant(1, const_shape![2]);
        counts.add_at(ones, [get_tile_block_id().0]);
        if let Some(seen) = seen {
            seen.store_at(ones, [1]);
        }
    }

    /// On a GPU with clusters, each of the three parts is a block. A sum's digits show the order of the parts.
    #[cutile::entry]
    fn split_sums(sums: &mut Tensor<i32, { [1, 4] }>, x: &Tensor<i32, { [-1, -1] }>) {
        let part = |part| x.load_tile(const_shape![1, 4], [get_tile_block_id().0, part]);
        sums.store(split_reduce(3, part, |before, own| before * 10 + own));
    }

    /// Its launcher goes by the names of types, and so takes the tensor for an input.
    pub mod renamed {
        use cutile::core::{ScatterTensor as Tensor, *};

        #[cutile::entry]
        fn mark(seen: &Tensor<i32, { [-1] }>) {
            seen.store_at(constant(1, const_shape![1]), [0]);
        }
    }

    #[derive(Clone, Copy)]
    pub struct Label {
        pub is_negated: bool,
        pub base: i64,
    }

    #[cutile::entry]
    fn owners(mut z: MappedPartitionMut<i32, { [2] }, { [1] }>, label: Label) {
        let number = label.base as i32 + get_tile_block_id().0;
        for index in z.iter_indices() {
            z.store(broadcast_scalar(if label.is_negated { -number } else { number }, const_shape![2]), index);
        }
    }

    fn first_half<const N: i32>(row: Tile<i32, { [1, N] }>) -> Tile<i32, { [1, N] }> {
        let half: Tile<i32, { [1, N / 2] }> = extract(row, [scalar_to_tile(0); 2]);
        cat(half, half, 1)
    }

    #[cutile::entry]
    fn fill_rows<const N: i32, const M: [i32; 2], const HALF: i32>(
        mut z: MappedPartitionMut<i32, { [1, N] }, M>,
        x: &Tensor<i32, { [2 * HALF] }>,
    ) {
        let row = first_half(x.load_tile(shape![HALF], [1]).reshape(shape![1, N])) + 100 * program_id(0);
        for index in z.iter_indices() {
            (0..num_tiles(&z, 1)).for_each(|column| z.store(row, coord((index.components().0, column))));
        }
    }

    #[cutile::entry]
    unsafe fn number_blocks(out: *mut i32, length: i32) {
        let (shape, strides) = (Shape::<{ [-1] }> { dims: &[length] }, const_array![1]);
        let out = unsafe { make_tensor_view(pointer_to_tile(out), shape, strides, new_token_unordered()) };
        let (x, y, _) = get_tile_block_id();
        unsafe { out.partition_full_mut(const_shape![1]) }.store(constant(10 * x + y, const_shape![1]), [2 * x + y]);
    }
}

/// It needs the crate around it.
#[cutile::module]
pub mod dependent {
    use cutile::core::*;

    #[cutile::entry]
    fn shift<E: ElementType, const N: i32>(y: &mut Tensor<E, { [N] }>) {
        let sum = y.load() + broadcast_scalar(super::STEP.cast(), y.shape());
        y.store(sum);
    }
}

#[cuda_device::cuda_module]
pub mod simt {
    use cuda_device::{kernel, thread};

    #[kernel]
    pub fn square(x: &[f32], y: &mut [f32]) {
        let i = thread::index_1d();
        if i < x.len() {
            y[i] = x[i] * x[i];
        }
    }
}
