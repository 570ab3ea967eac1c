//! Depends on `published.rs`, and on nothing else.

use published::cutile::prelude::*;

fn doubled<T: DType>(values: Vec<T>, tile: usize) -> Result<Vec<T>, DeviceError> {
    let out = api::zeros::<T>(&[values.len()]).partition([tile]);
    let x = api::copy_host_vec_to_device(&Arc::new(values));
    published::tiles::double(out, x).first().unpartition().to_host_vec().sync()
}

fn main() {
    println!("{:?}", published::counted(3));
    println!("{:?}", published::scaled(0.5f32, &[1.0, 3.0]));
    println!("{:?}", doubled(vec![1.0f32, 2.5], 4));
    println!("{}", doubled(vec![1.0f32, 2.5], 8).unwrap_err());
}
