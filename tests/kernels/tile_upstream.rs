//! Kernels that keep to the language of cutile-rs.

#[cutile::module]
mod helpers {
    use cutile::core::*;

    pub fn relu<const D: [i32; 2]>(x: Tile<f32, D>) -> Tile<f32, D> {
        let zero: Tile<f32, D> = constant(0.0f32, x.shape());
        max_tile(x, zero)
    }

    pub fn halves<E: ElementType, const N: i32>(x: Tile<E, { [N] }>) -> (Tile<E, { [N] }>, Tile<E, { [N] }>) {
        (x + x, x * x)
    }
}

#[cutile::module]
mod upstream {
    use crate::helpers::halves;
    use cutile::core::*;

    const WIDTH: i32 = 16;
    type Row = Tensor<f32, { [1, WIDTH] }>;
    type Slab<E, const S: [i32; 2]> = Tensor<E, S>;
    pub type Rows<'a, E, const N: i32> = &'a Slab<E, { [-1, N] }>;

    #[cutile::entry()]
    fn add<const S: [i32; 2]>(z: &mut Tensor<f32, S>, x: &Tensor<f32, { [-1, -1] }>, y: &Tensor<f32, { [-1, -1] }>) {
        let tile_x = load_tile_like(x, z);
        let tile_y = y.load_tile_like(z);
        z.store(tile_x + tile_y);
    }

    #[cutile::entry]
    fn saxpy<T: ElementType, const S: [i32; 1]>(y: &mut Tensor<T, S>, a: T, x: &Tensor<T, { [-1] }>) {
        let tile_a = a.broadcast(y.shape());
        let tile_x = load_tile_like(x, y);
        let tile_y = load_tile_mut(y);
        store_tile(y, tile_a * tile_x + tile_y);
    }

    #[cutile::entry(print_ir = false, optimization_hints = (sm_120 = (num_cta_in_cga = 2, max_divisibility = 16,),))]
    fn gemm<E: ElementType, const BM: i32, const BN: i32, const BK: i32, const K: i32>(
        z: &mut Tensor<f32, { [BM, BN] }>,
        x: &Tensor<E, { [-1, K] }>,
        y: &Tensor<E, { [K, -1] }>,
    ) {
        let part_x = x.partition(const_shape![BM, BK]);
        let part_y = y.partition(const_shape![BK, BN]);
        let pid: (i32, i32, i32) = get_tile_block_id();
        let mut tile_z = load_tile_mut(z);
        for i in 0i32..ceil_div(K, BK) {
            let tile_x = part_x.load([pid.0, i]);
            let tile_y = part_y.load([i, pid.1]);
            tile_z = mma(tile_x, tile_y, tile_z);
            continue;
        }
        z.store(tile_z);
    }

    #[cutile::entry(deny_in_kernel_checks = false)]
    fn persistent<T: ElementType, const BM: i32, const BN: i32, const BK: i32, const MAP_SHAPE: [i32; 2]>(
        mut z: MappedPartitionMut<T, { [BM, BN] }, MAP_SHAPE>,
        x: &Tensor<T, { [-1, -1] }>,
        y: &Tensor<T, { [-1, -1] }>,
    ) {
        let part_x = x.partition(const_shape![BM, BK]);
        let part_y = y.partition(const_shape![BK, BN]);
        for out_idx in z.iter_indices() {
            let (bid_m, bid_n) = out_idx.components();
            let mut tile_z: Tile<T, { [BM, BN] }> = constant(T::ZERO, const_shape![BM, BN]);
            for k_tile in 0i32..num_tiles(&part_x, 1) {
                tile_z = mma(part_x.load([bid_m, k_tile]), part_y.load([k_tile, bid_n]), tile_z);
            }
            z.store(tile_z, out_idx);
        }
    }

    #[cutile::entry()]
    fn owners<const D: [i32; 3], const M: [i32; 3]>(mut z: MappedPartitionMut<i32, D, M>) {
        let pid = get_tile_block_id();
        for index in z.iter_indices() {
            z.store(broadcast_scalar(pid.0, const_shape!(D)), index);
        }
    }

    #[cutile::entry()]
    fn softmax<const BM: i32, const BN: i32>(y: &mut Tensor<f32, { [BM, BN] }>, x: &Tensor<f32, { [-1, -1] }>) {
        let tile_x: Tile<f32, { [BM, BN] }> = load_tile_like(x, y);
        let tile_x_max: Tile<f32, { [BM] }> = reduce_max(tile_x, 1i32); // The largest.
        let tile_x_max: Tile<f32, { [BM, BN] }> = tile_x_max.reshape(const_shape![BM, 1]).broadcast(y.shape());
        let num: Tile<f32, { [BM, BN] }> = exp(tile_x - tile_x_max);
        let denom: Tile<f32, { [BM] }> = reduce_sum(num, 1);
        let denom = denom.reshape(const_shape![BM, 1]).broadcast(y.shape());
        y.store(num / denom);
    }

    #[cutile::entry()]
    fn rms_norm<const N: i32, const BLOCK_SIZE: i32>(
        x: &Tensor<f16, { [-1, N] }>,
        w: &Tensor<f16, { [N] }>,
        out: &mut Tensor<f16, { [1, N] }>,
        eps: f32,
    ) {
        let tile_shape: Shape<{ [1, BLOCK_SIZE] }> = const_shape![1, BLOCK_SIZE];
        let num_tiles: i32 = ceil_div(N, BLOCK_SIZE);
        let (row, _, _) = get_tile_block_id();
        let x_part: Partition<f16, { [1, BLOCK_SIZE] }> = x.partition(tile_shape);
        let mut rms: Tile<f32, { [1, BLOCK_SIZE] }> = constant(0.0, tile_shape);
        for j in 0i32..num_tiles {
            let tx: Tile<f32, { [1, BLOCK_SIZE] }> = convert_tile(x_part.load([row, j]));
            rms = rms + tx * tx;
        }
        let rms: Tile<f32, { [1] }> = reduce_sum(rms, 1i32);
        let rms: Tile<f32, { [] }> = rms.reshape(const_shape![]);
        let rms: f32 = tile_to_scalar(rms);
        let n: f32 = convert_scalar(N);
        let rms: Tile<f32, { [] }> = rsqrt(scalar_to_tile(rms / n + eps), ftz::Disabled);
        let rms: f32 = tile_to_scalar(rms);
        let rms: Tile<f32, { [1, BLOCK_SIZE] }> = rms.broadcast(tile_shape);
        let w_part: Partition<f16, { [BLOCK_SIZE] }> = w.partition(const_shape![BLOCK_SIZE]);
        let mut out_part: PartitionMut<f16, { [1, BLOCK_SIZE] }> = unsafe { out.partition_mut(tile_shape) };
        for j in 0i32..num_tiles {
            let tx: Tile<f32, { [1, BLOCK_SIZE] }> = convert_tile(x_part.load([row, j]));
            let tw: Tile<f32, { [1, BLOCK_SIZE] }> = convert_tile(w_part.load([j]).reshape(tile_shape));
            let result: Tile<f16, { [1, BLOCK_SIZE] }> = convert_tile(tx * rms * tw);
            unsafe { out_part.store(result, [0i32, j]) };
        }
    }

    #[cutile::entry()]
    fn attention<const BM: i32, const BN: i32, const D: i32, const CAUSAL: bool>(
        out: &mut Tensor<f32, { [1, BM, D] }>,
        q: &Tensor<f32, { [-1, -1, -1, -1] }>,
        k: &Tensor<f32, { [-1, -1, -1, -1] }>,
        v: &Tensor<f32, { [-1, -1, -1, -1] }>,
        qk_scale: f32,
    ) {
        let pid: (i32, i32, i32) = get_tile_block_id();
        let h = get_shape_dim(q.shape(), 1i32);
        let (batch, head) = (pid.0 / h, pid.0 % h);
        let two: Tile<f32, { [] }> = constant(2.0f32, const_shape![]);
        let log2: f32 = tile_to_scalar(log(two));
        let qk_scale: Tile<f32, { [BM, BN] }> = broadcast_scalar(qk_scale / log2, const_shape![BM, BN]);
        let mut m_i: Tile<f32, { [BM, 1] }> = constant(f32::NEG_INFINITY, const_shape![BM, 1]);
        let mut l_i: Tile<f32, { [BM, 1] }> = constant(0.0f32, const_shape![BM, 1]);
        let mut acc: Tile<f32, { [BM, D] }> = constant(0.0f32, const_shape![BM, D]);
        let tq: Tile<f32, { [1, 1, BM, D] }> = q.partition(const_shape![1, 1, BM, D]).load([batch, head, pid.1, 0i32]);
        let tq: Tile<f32, { [BM, D] }> = tq.reshape(const_shape![BM, D]);
        let n: i32 = k.shape()[2];
        let k_part = k.partition_permuted(const_shape![1, 1, D, BN], const_array![0, 1, 3, 2]);
        let v_part = v.partition(const_shape![1, 1, BN, D]);
        let rows: Tile<i32, { [BM] }> = iota(const_shape![BM]);
        let rows = (rows + (pid.1 * BM).broadcast(const_shape![BM])).reshape(const_shape![BM, 1]);
        for j in 0i32..ceil_div(n, BN) {
            let tk = k_part.load([batch, head, 0i32, j]).reshape(const_shape![D, BN]);
            let qk = mma(tq, tk, constant(0.0f32, const_shape![BM, BN])) * qk_scale;
            let columns: Tile<i32, { [BN] }> = iota(const_shape![BN]);
            let columns = (columns + (j * BN).broadcast(const_shape![BN])).reshape(const_shape![1, BN]);
            let columns: Tile<i32, { [BM, BN] }> = columns.broadcast(const_shape![BM, BN]);
            let mut mask: Tile<bool, { [BM, BN] }> = lt_tile(columns, n.broadcast(const_shape![BM, BN]));
            if CAUSAL {
                mask = mask & ge_tile(rows.broadcast(const_shape![BM, BN]), columns);
            }
            let qk = select(mask, qk, constant(f32::NEG_INFINITY, const_shape![BM, BN]));
            let qk_max: Tile<f32, { [BM] }> = reduce_max(qk, 1);
            let m_ij = max_tile(m_i, qk_max.reshape(const_shape![BM, 1]));
            let p = exp2(qk - m_ij.broadcast(const_shape![BM, BN]), ftz::Disabled);
            let l_ij: Tile<f32, { [BM] }> = reduce_sum(p, 1);
            let alpha = exp2(m_i - m_ij, ftz::Enabled);
            l_i = fma(l_i, alpha, l_ij.reshape(const_shape![BM, 1]), rounding::NearestEven, ftz::Disabled);
            let tv = v_part.load([batch, head, j, 0i32]).reshape(const_shape![BN, D]);
            acc = mma(p, tv, acc * alpha.broadcast(const_shape![BM, D]));
            m_i = m_ij;
        }
        out.store(true_div(acc, l_i.broadcast(const_shape![BM, D])).reshape(const_shape![1, BM, D]));
    }

    #[cutile::entry()]
    fn reorder<const A: [i32; 3], const B: [i32; 3], const ORDER: [i32; 3]>(
        y: &mut Tensor<i32, B>,
        x: &Tensor<i32, A>,
    ) {
        let tile: Tile<i32, A> = load_tile(x, const_shape!(A), [0, 0, 0]);
        let moved: Tile<i32, { [B[0], B[1], B[2]] }> = permute(tile, const_array!(ORDER));
        y.store(moved);
    }

    #[cutile::entry()]
    fn imported(y: &mut Row, x: &Tensor<f32, { [-1, WIDTH] }>) {
        let positive = crate::helpers::relu::<{ [1, WIDTH] }>(load_tile_like(x, y));
        let (sum, product) = halves(positive.reshape(const_shape![16i32]));
        let total: Tile<f32, { [1] }> = reduce_sum(sum, 0i32);
        y.store((product + total.broadcast(const_shape![WIDTH])).reshape(const_shape![1, WIDTH]));
    }

    #[cutile::entry()]
    fn column_sums<T: ElementType, const S: [i32; 2], const N: i32>(y: &mut Slab<T, S>, x: Rows<T, N>) {
        let (rows, (_, column, _)) = (Dim::new(x.shape().dims[0]), get_tile_block_id());
        cuda_tile_assert!(x.shape().dims.len() == 1 && y.shape().dims.is_empty(), "`dims` has the open extents");
        let tiles: BoundedPartition<T, S> = x.partition(const_shape!(S)).with_bounds((rows, N.into_dim()));
        let mut sum = constant(T::ZERO, y.shape());
        for row in rows {
            sum = sum + tiles.load(coord((row, column)));
        }
        y.store(sum);
    }

    #[cutile::entry()]
    fn places(y: &mut Tensor<i32, { [1, 1, 1] }>) {
        let (id, grid) = (get_tile_block_id(), get_num_tile_blocks());
        let [a, b, c] = get_tensor_shape(y);
        cuda_tile_assert!(a == grid.0 && b == grid.1 && c == grid.2, "the grid is the shape");
        y.store((id.0 * 10000 + id.1 * 100 + id.2).broadcast(y.shape()));
    }

    #[cutile::entry()]
    fn hello(x: &Tensor<f32, { [-1] }>, limit: i32) {
        let (pids, npids) = (get_tile_block_id(), get_num_tile_blocks());
        let tile = x.partition(const_shape![4]).load([pids.0]);
        cuda_tile_assert!(pids.0 < limit, "too many blocks");
        cuda_tile_print!("block <{}, {}> of {}: {}\n", pids.0, pids.1, npids.0, tile);
    }

    unsafe fn view<T: ElementType>(ptr: *mut T, rows: i32, columns: i32, stride: i32) -> Tensor<T, { [-1, -1] }> {
        let shape: Shape<{ [-1, -1] }> = Shape::<{ [-1, -1] }> { dims: &[rows, columns] };
        let strides: Array<{ [-1, 1] }> = Array::<{ [-1, 1] }> { dims: &[stride] };
        let base: PointerTile<*mut T, { [] }> = pointer_to_tile(ptr);
        make_tensor_view(base, shape, strides, new_token_unordered())
    }

    #[cutile::entry(unchecked_accesses = true, optimization_hints = ())]
    unsafe fn raw_views<T: ElementType, const B: i32>(y: *mut T, x: *mut T, rows: i32, columns: i32, stride: i32) {
        let x = unsafe { assume_div_by::<_, 16>(x) };
        let stride = unsafe { assume_bounds_lower::<_, 0>(assume_div_by::<_, 4>(stride)) };
        let (source, target) = (view(x, rows, columns, stride), view(y, rows, columns, columns));
        let token = get_tensor_token(&source);
        let tiles = make_partition_view(&source, const_shape![B, B], padding::NegInf, dim_map::Identity, token);
        let mut results = target.partition_full_mut(const_shape![B, B]);
        let (id, grid) = (get_tile_block_id(), get_num_tile_blocks());
        let [tall, _] = get_index_space_shape(&tiles);
        for i in (id.0..tall).step_by(grid.0 as usize) {
            let tile = load_view_tko(&tiles, [i, id.1], ordering::Weak, scope::TileBlock, Some(4), tma::Enabled);
            let largest: Tile<T, { [B] }> = reduce_max(tile, 1);
            let tile = tile - largest.reshape(const_shape![B, 1]).broadcast(const_shape![B, B]);
            store_view_tko_mut(&mut results, tile, [i, id.1], ordering::Weak, scope::TileBlock, None, tma::Disabled);
        }
    }

    fn spread<E: ElementType>(base: *mut E, offsets: Tile<i32, { [32] }>) -> PointerTile<*mut E, { [32] }> {
        let base: PointerTile<*mut E, { [] }> = pointer_to_tile(base);
        base.reshape(const_shape![1]).broadcast(const_shape![32]).offset_tile(offsets)
    }

    #[cutile::entry()]
    unsafe fn bit_atomics(swapped: &mut Tensor<i32, { [32] }>, cells: *mut i32, x: &Tensor<i32, { [-1] }>) {
        let (first, values) = (spread(cells, constant(0, const_shape![32])), load_tile_like(x, swapped));
        let (order, reach) = (ordering::Relaxed, scope::Device);
        atomic_rmw_tko(first, values | 5, atomic::And, order, reach, None, None);
        atomic_rmw_tko(first.offset(1), values & 0x0f0f, atomic::Or, order, reach, None, None);
        atomic_rmw_tko(first.offset(2), values, atomic::Xor, order, reach, None, None);
        atomic_rmw_tko(first.offset(3), values, atomic::Umax, order, reach, None, None);
        atomic_rmw_tko(first.offset(4), values, atomic::Umin, order, reach, None, None);
        swapped.store(atomic_rmw_tko(first.offset(5), values, atomic::Xchg, order, reach, None, None).0);
    }

    #[cutile::entry()]
    fn copy_by_index(mut z: MappedPartitionMut<i32, { [4, 8] }, { [1, 1] }>, x: &Tensor<i32, { [-1, -1] }>) {
        for index in z.iter_indices() {
            z.store(x.partition(const_shape![4, 8]).load_index(index), index);
        }
    }

    #[cutile::entry()]
    fn print_bytes() {
        cuda_tile_print!("{}\n", iota::<u8, _>(const_shape![64]));
    }

    /// `y[i] = x[picks[i]]` and `z[picks[i]] = x[i]`. A negative pick gives -1, and writes nothing.
    #[cutile::entry()]
    unsafe fn gather_scatter(y: &mut Tensor<f32, { [32] }>, z: *mut f32, x: *mut f32, picks: &Tensor<i32, { [-1] }>) {
        let shape = const_shape![32];
        let here = iota(shape) + (get_tile_block_id().0 * 32).broadcast(shape);
        let chosen = load_tile_like(picks, y);
        let mask = ge_tile(chosen, constant(0i32, shape)) & lt_tile(here, picks.shape()[0].broadcast(shape));
        let (gathered, token): (Tile<f32, { [32] }>, Token) = load_ptr_tko(
            spread(x, chosen),
            ordering::Weak,
            None::<scope::TileBlock>,
            Some(mask),
            Some(-1.0),
            None,
            Latency::<0>,
        );
        y.store(gathered);
        let (own, _) =
            load_ptr_tko(spread(x, here), ordering::Relaxed, Some(scope::Device), Some(mask), None, None, Latency::<0>);
        store_ptr_tko(
            spread(z, chosen),
            own,
            ordering::Weak,
            None::<scope::TileBlock>,
            Some(mask),
            Some(token),
            Latency::<0>,
        );
    }

    /// `cells` has rows of 8: counts, maxima, minima, and the first claims.
    #[cutile::entry()]
    unsafe fn atomics(
        tickets: &mut Tensor<i32, { [32] }>,
        winners: &mut Tensor<i32, { [32] }>,
        cells: *mut i32,
        sums: *mut f32,
        narrow: *mut f16,
        x: &Tensor<i32, { [-1] }>,
    ) {
        let (shape, values) = (const_shape![32], load_tile_like(x, tickets));
        let (bins, one) = (values & constant(7, shape), constant(1i32, shape));
        let row = spread(cells, bins);
        let (ticket, _) = atomic_rmw_tko(row, one, atomic::Add, ordering::Relaxed, scope::Device, None, None);
        atomic_rmw_tko(row.offset(8), values, atomic::Max, ordering::AcqRel, scope::Device, None, None);
        atomic_rmw_tko(addptr(row, 16), values, atomic::Min, ordering::Relaxed, scope::System, None, None);
        let (old, _) = atomic_cas_tko(row.offset(24), one - one, one, ordering::AcqRel, scope::Device, None, None);
        atomic_rmw_tko(
            spread(sums, bins),
            convert_tile(values),
            atomic::AddF,
            ordering::Relaxed,
            scope::Device,
            None,
            None,
        );
        let odd = Some(eq_tile(values & one, one));
        atomic_rmw_tko(
            spread(narrow, bins),
            convert_tile(one),
            atomic::AddF,
            ordering::Relaxed,
            scope::Device,
            odd,
            None,
        );
        tickets.store(ticket);
        winners.store(one - old);
    }
}
