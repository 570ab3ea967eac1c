#[cutile::module]
mod elementwise {
    use cutile::core::*;

    #[cutile::entry]
    fn add<E: ElementType, const S: [i32; 2]>(
        out: &mut Tensor<E, S>,
        a: &Tensor<E, { [-1, -1] }>,
        b: &Tensor<E, { [-1, -1] }>,
    ) {
        out.store(a.load_tile_like(out) + b.load_tile_like(out));
    }

    #[cutile::entry]
    fn transpose<E: ElementType, const T: i32>(out: &mut Tensor<E, { [T, T] }>, x: &Tensor<E, { [-1, -1] }>) {
        let (row, column, _) = get_tile_block_id();
        out.store(x.load_tile(const_shape![T, T], [column, row]).transpose());
    }
}
