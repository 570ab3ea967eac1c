use cuda_device::prelude::*;

#[cuda_module]
pub mod simt {
    use super::*;

    #[constant]
    static SCALE: ConstantMemory<u32> = ConstantMemory::UNINIT;
    static NAMES: [&str; 2] = ["one", "three"];

    #[kernel]
    pub fn axpy(a: f32, x: &[f32], y: &mut [f32]) {
        let i = thread::index_1d();
        if i < x.len() {
            y[i] += a * x[i];
        }
    }

    /// Its arguments fit in no device's push constants.
    #[kernel]
    pub fn look_up(table: [u32; 100], out: &mut [u32]) {
        let i = thread::index_1d();
        out[i] = table[i.get() % 100] * SCALE.get() + NAMES[i.get() % 2].len() as u32;
    }

    #[kernel]
    pub fn greet(n: usize) {
        let i = thread::index_1d();
        if i < n {
            gpu_printf!("hello from {}\n", i.get());
        }
    }
}

#[cutile::module]
pub mod tiles {
    use cutile::core::*;

    #[cutile::entry]
    fn twice(y: &mut Tensor<f32, { [4] }>, x: &Tensor<f32, { [-1] }>) {
        y.store(load_tile_like(x, y) * 2.0);
    }

    #[cutile::entry]
    fn shift<const N: i32>(y: &mut Tensor<i32, { [N] }>, by: i32) {
        let old = y.load();
        y.store(old + by);
    }
}
