//! Prints the first Vulkan device's target, and has a kernel print. With an argument, it never waits for one that panics.

mod kernels;
#[cfg(test)]
mod tests;

use cuda_core::{CudaContext, DeviceBuffer};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let context = CudaContext::vulkan(0)?;
    let (stream, module) = (context.default_stream(), kernels::simt::load(&context)?);
    println!("{}", context.target()?);
    let (x, mut y) = (DeviceBuffer::from_host(&stream, &[1.0; 8])?, DeviceBuffer::zeroed(&stream, 4)?);
    if std::env::args().len() > 1 {
        return Ok(module.axpy_auto(&stream, 1.0, &x, &mut y)?);
    }
    module.greet_auto(&stream, 1)?;
    Ok(stream.synchronize()?)
}
