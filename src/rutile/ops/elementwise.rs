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

    /// Turns each pair `(x[d], x[d + half])` by the angle of its position. The halves are the axis of length 2.
    #[cutile::entry]
    fn rotary<E: ElementType, T: ElementType, const ROWS: i32, const HALF: i32>(
        out: &mut Tensor<E, { [ROWS, 2, HALF] }>,
        x: &Tensor<E, { [-1, 2, -1] }>,
        cos: &Tensor<T, { [-1, -1] }>,
        sin: &Tensor<T, { [-1, -1] }>,
    ) {
        let (block, half) = (get_tile_block_id().0, const_shape![ROWS, 1, HALF]);
        let place = block % num_tiles(&cos.partition(const_shape![ROWS, HALF]), 0);
        let [first, second] = [0, 1].map(|side| x.load_tile(half, [block, side, 0]).cast::<f32>());
        let [cos, sin] =
            [cos, sin].map(|t| t.load_tile(const_shape![ROWS, HALF], [place, 0]).reshape(half).cast::<f32>());
        let turned: Tile<f32, { [ROWS, 2, HALF] }> = cat(first * cos - second * sin, second * cos + first * sin, 1);
        out.store(turned.cast());
    }
}
