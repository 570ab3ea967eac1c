#[kernel]
fn add(a: &[f32], b: &[f32], c: &mut [f32]) {
    let i = thread::index_1d();
    c[i] = a[i] + b[i];
}

#[cutile::module]
mod tiles {
    use cutile::core::*;

    #[cutile::entry]
    fn add_tiles(a: &Tensor<f32, { [-1] }>, b: &Tensor<f32, { [-1] }>, c: &mut Tensor<f32, { [256] }>) {
        c.store(a.load_tile_like(c) + b.load_tile_like(c));
    }
}
