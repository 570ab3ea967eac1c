//! Does what needs a process of its own, by the name that it is given.
#![cfg_attr(not(test), allow(dead_code))]

#[cfg(test)]
mod driver;
mod kernels;
#[cfg(test)]
mod launch_cases;
#[cfg(test)]
mod memory;
#[cfg(test)]
mod raw_calls;
#[cfg(test)]
mod tests;
#[cfg(test)]
mod types;

use cuda_core::{CudaContext, DeviceBuffer, DriverError, LaunchConfig};

fn main() -> Result<(), DriverError> {
    let context = CudaContext::new(0)?;
    let (stream, module) = (CudaContext::new(0)?.default_stream(), kernels::all::load(&context)?);
    let config = LaunchConfig::for_num_elems(64);
    let text = DeviceBuffer::from_host(&stream, &[10u8, 255])?;
    match std::env::args().nth(1).unwrap_or_default().as_str() {
        "print" => {
            let (a, b, fails) = (-42i16, 1234.5678, false);
            module.say_checked(&stream, config, a, b, &text, fails)?;
            stream.synchronize()?;
            println!("{a:>+6}|{a:#06x}|{b:e}|{b:*^9.2}|{b:?}|{:02X?}|{fails:5}|{:?}", [10u8, 255], 'é');
        }
        "never-wait" => module.say_checked(&stream, config, 7, 0.0, &text, true)?,
        "race" => {
            unsafe { module.race(&stream, config, &mut DeviceBuffer::zeroed(&stream, 1)?) }?;
            stream.synchronize()?;
        }
        _ => {
            let listed = kernels::all::from_module(context.load_module_from_file("simt.ptx")?)?;
            let mut out = DeviceBuffer::zeroed(&stream, 1)?;
            kernels::all::counting::LoadedModule::from_parent(&listed)?
                .count_checked::<5>(&stream, config, &mut out)?;
            let name = kernels::all::counting::count_ptx_name::<5>();
            println!("{name} {:?}", out.to_host_vec(&stream)?);
        }
    }
    Ok(())
}
