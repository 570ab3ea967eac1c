#[cutile::module]
mod kernels {
    use cutile::core::*;
    use cutile::cutile_compiler;
    use cutile::tileir::*;
    use std::sync::atomic::*;

    const CYCLES: i32 = 4;

    #[cuda_tile::global(visibility = "private")]
    static TICKETS: Global<AtomicI32, { [] }> = Global::new(5);
    static TOTAL: Global<AtomicF32, { [] }> = Global::new(0.5);

    #[cutile::entry]
    fn draw(out: &mut Tensor<i32, { [256] }>) {
        let (ticket, _) = TICKETS.atomic_add(constant(1, shape![]), ordering::Relaxed, scope::Device);
        TOTAL.atomic_add(constant(program_id(0) as f32, shape![]), ordering::AcqRel, scope::System);
        let tickets = ticket.reshape(shape![1]).broadcast(out.shape());
        let _: Token = out.store(tickets + tile_to_scalar::<i32, i32>(ticket));
    }

    #[cutile::entry]
    fn reset(out: &mut Tensor<f32, { [1] }>) {
        TICKETS.store(constant(100 * num_programs(0), shape![]), ordering::Release, scope::Device);
        out.store(TOTAL.load(ordering::Acquire, scope::Device).0.reshape(shape![1]))
    }

    /// Writes each block's number into its tiles of the box, and again beside them.
    #[cutile::entry]
    fn within<const M: [i32; 3]>(
        mut a: MappedPartitionMut<i32, { [1, 1, 2] }, M>,
        mut b: MappedPartitionMut<f32, { [1, 1, 2] }, M>,
        ranges: [(i32, i32); 3],
        skew: i32,
    ) {
        for index in a.iter_indices_with(&b) {
            b.store(constant(program_id(0) as f32, shape![1, 1, 2]), index);
        }
        for index in a.iter_indices_within_with(ranges, &b) {
            let (plane, row, column) = index.components();
            let last = if M[2] == 0 { num_tiles(&a, 2) } else { column + 1 };
            for column in column..last {
                a.store(constant(program_id(0), shape![1, 1, 2]), coord((plane, row + skew, column)));
            }
        }
    }

    #[cutile::entry]
    unsafe fn views(out: &Tensor<f32, { [-1; 2] }>, x: &Tensor<f32, { [-1, -1] }>, rows: &Tensor<i32, { [8] }>) {
        let (weak, device, unknown) = (ordering::Weak, scope::Device, [false; 2]);
        let addresses: PointerTile<*const i32, { [] }> = pointer_to_tile(rows.as_ptr());
        let addresses = addresses.reshape(shape![1]).broadcast(shape![8]).offset_tile(iota::<i32, _>(shape![8]));
        let (rows, token) = load_ptr_tko(addresses, weak, Some(device), None, None, None, Latency::<CYCLES>);
        unsafe {
            let sparse: GatherScatterView<f32, { [8, 16] }, 0> =
                make_gather_scatter_view(x, shape![8, 16], padding::NegInf);
            let (gathered, _) = load_gather_scatter_view_tko(&sparse, rows, 3, token, ordering::Relaxed, device);
            let sparse: GatherScatterView<f32, { [8, 16] }, 0> =
                make_gather_scatter_view(out, shape![8, 16], padding::None);
            store_view_raw(&sparse, gathered, (rows + 1, -2), None, weak, device, tma::Disabled, None, unknown);

            let turned: StridedView<f32, { [8, 16] }, { [5, 2] }, { [1, 0] }> =
                make_strided_view(x, shape![8, 16], padding::Zero);
            let (tile, _) =
                load_view_raw(&turned, [2, 1], None, weak, device, tma::Disabled, None, unknown, shape![8, 16]);
            let mut tiles = out.partition_full_mut(shape![8, 16]);
            atomic_red_view_tko(&mut tiles, tile, [1, 0], atomic::AddF, ordering::Relaxed, device);
        }
    }

    #[cutile::entry]
    fn numbers(
        out: &mut Tensor<f32, { [4, 16] }>,
        x: &Tensor<f32, { [4, 16] }>,
        powers: &Tensor<i8, { [8] }>,
        at: i32,
    ) {
        let x = x.load_like(out);
        let row = |number| -> Tile<f32, { [1, 8] }> { extract(x, [scalar_to_tile(number), scalar_to_tile(0)]) };
        let halves: Tile<f16, { [1, 8] }> = ftof(row(0), rounding::NearestAway);
        let whole: Tile<i32, { [1, 8] }> = ftoi(row(1), rounding::NearestAway);
        let raised = fpowi(row(2), powers.load_tile(shape![8], [0]).reshape(shape![1, 8]));
        let rounded: Tile<f32, { [2, 8] }> = cat(halves.cast::<f32>(), whole.cast(), 0);
        let x = insert(rounded, x, [scalar_to_tile(at), scalar_to_tile(1)]);
        if (at > 0).likely::<true>() {
            out.store(insert(raised, x, [scalar_to_tile(0), scalar_to_tile(0)]));
        }
    }

    /// Reverses each slab through one piece of scratch, and adds what a second one holds.
    #[cutile::entry]
    unsafe fn through_scratch(out: &mut Tensor<i32, { [512] }>, x: &Tensor<i32, { [-1] }>) {
        let (shape, scope) = (out.shape(), None::<scope::Device>);
        let small = unsafe { alloca::<u8, _>(3, 1, allocation::Local) };
        let large = unsafe { alloca::<i32, _>(512, 16, allocation::Local) }.reshape(shape![1]).broadcast(shape);
        let (at, none) = (iota::<i32, _>(shape), Latency::<0>);
        store_ptr_tko(small.offset(2), constant(7, shape![]), ordering::Weak, scope, None, None, none);
        store_ptr_tko(large.offset_tile(at), x.load_tile_like(out), ordering::Weak, scope, None, None, none);
        let (reversed, _) = load_ptr_tko(large.offset_tile(at ^ 511), ordering::Weak, scope, None, None, None, none);
        let (seven, _) = load_ptr_tko(small.offset(2), ordering::Weak, scope, None, None, None, none);
        out.store(reversed + tile_to_scalar::<u8, u8>(seven) as i32);
    }

    #[cutile::entry]
    fn scales(narrow: &mut Tensor<u8, { [256] }>, wide: &mut Tensor<f32, { [256] }>, x: &Tensor<f32, { [-1] }>) {
        narrow.store(x.load_tile_like(narrow).cast::<f8e5m3fnu>().map(f8e5m3fnu::to_bits));
        wide.store(iota::<i32, _>(wide.shape()).map(|bits| f8e5m3fnu(bits as u8)).cast());
    }
}
