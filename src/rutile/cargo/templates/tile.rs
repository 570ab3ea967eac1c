use cutile::prelude::*;

#[cutile::module]
mod kernels {
    use cutile::core::*;

    #[cutile::entry]
    fn axpy(y: &mut Tensor<f32, { [1024] }>, a: f32, x: &Tensor<f32, { [-1] }>) {
        let sum = y.load() + load_tile_like(x, y) * a;
        y.store(sum);
    }
}

/// Runs on GPU 0, or on the CPU device if there is none.
fn axpy(a: f32, x: Vec<f32>, y: Vec<f32>) -> Result<Vec<f32>, DeviceError> {
    let x = api::copy_host_vec_to_device(&Arc::new(x));
    let y = api::copy_host_vec_to_device(&Arc::new(y));
    kernels::axpy(y.partition([1024]), a, x).first().unpartition().to_host_vec().sync()
}

fn main() -> Result<(), DeviceError> {
    println!("{:?}", axpy(2.0, vec![1.0, 2.0, 3.0], vec![10.0, 20.0, 30.0])?);
    Ok(())
}

#[test]
fn scales_and_adds() {
    assert_eq!(axpy(0.5, vec![2.0, 4.0], vec![1.0, 1.0]).unwrap(), [2.0, 3.0]);
}
