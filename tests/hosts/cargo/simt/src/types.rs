//! Buffers hold the types of other crates, are lent as atomics, and fill the fields of structs.

use crate::tests::start;
use cuda_async::device_operation::DeviceOperation;
use cuda_core::{DeviceBuffer, DriverError, LaunchConfig, Matrix};
use cuda_device::prelude::*;
use num_complex::Complex64;
use std::ops::{Add, Mul};

#[cuda_module]
mod kernels {
    use super::*;

    #[derive(KernelStruct)]
    pub struct Motion<'a, T> {
        position: [&'a mut [T]; 2],
        step: T,
        velocity: View2D<'a, T>,
    }

    #[derive(KernelStruct)]
    pub struct Swarm<'a, T>(Motion<'a, T>, (), Appender<'a, u32>, &'a [DeviceAtomicU32]);

    /// Lists and counts the particles that pass a limit.
    #[kernel]
    pub fn drift<T: Copy + PartialOrd + Add<Output = T> + Mul<Output = T>>(swarm: Swarm<'_, T>, limit: T) {
        let (i, Swarm(Motion { position: [x, y], step, velocity }, (), gone, count)) =
            (thread::index_1d().get(), swarm);
        if i < x.len() {
            (x[i], y[i]) = (x[i] + step * velocity[(i, 0)], y[i] + step * velocity[(i, 1)]);
            if x[i] > limit {
                gone.push(i as u32);
                count[0].fetch_add(1, AtomicOrdering::Relaxed);
            }
        }
    }

    #[kernel]
    pub fn turn(x: &[Complex64], out: &mut [Complex64], signs: &mut [Option<bool>], sums: &[[DeviceAtomicF64; 2]]) {
        let i = thread::index_1d();
        if i < x.len() {
            out[i] = x[i] * Complex64::i();
            signs[i] = (x[i].re != 0.0).then_some(x[i].re > 0.0);
            sums[0][0].fetch_add(x[i].re, AtomicOrdering::Relaxed);
            sums[0][1].fetch_add(x[i].im, AtomicOrdering::Relaxed);
        }
    }
}

#[test]
fn buffers_hold_the_types_of_other_crates() -> Result<(), DriverError> {
    let (_turn, stream, _) = start();
    let values = [Complex64::new(1.0, 2.0), Complex64::new(0.0, 3.0), Complex64::new(-4.0, 0.5)];
    let x = DeviceBuffer::from_host(&stream, &values)?;
    let (mut out, mut signs) = (DeviceBuffer::zeroed_pod(&stream, 3)?, DeviceBuffer::from_host(&stream, &[None; 3])?);
    let mut sums = DeviceBuffer::<[f64; 2]>::zeroed(&stream, 1)?;
    kernels::load(stream.context())?.turn_auto(&stream, &x, &mut out, &mut signs, &mut sums)?;
    assert_eq!(out.to_host_vec(&stream)?, values.map(|value| value * Complex64::i()));
    assert_eq!(signs.to_host_vec(&stream)?, [Some(true), None, Some(false)]);

    let sums = sums.cast_elem::<[DeviceAtomicF64; 2]>();
    kernels::load(stream.context())?.turn_auto(&stream, &x, &mut out, &mut signs, &sums)?;
    assert_eq!(sums.cast_pod::<Complex64>().unwrap().to_host_vec(&stream)?, [Complex64::new(-6.0, 11.0)]);
    Ok(())
}

#[test]
fn a_mutable_buffer_is_lent_as_atomics() -> Result<(), Box<dyn std::error::Error>> {
    let (_turn, stream, module) = start();
    let config = LaunchConfig { grid_dim: (1, 1, 1), block_dim: (5, 1, 1), shared_mem_bytes: 0 };
    let mut counts = DeviceBuffer::<u32>::zeroed(&stream, 2)?;
    let (mut hits, mut misses) = counts.split_at_mut(1);
    module.tally_checked(&stream, config, &mut hits, &mut misses)?;
    unsafe { module.tally_async(config, &mut misses, &mut hits) }?.sync_on(&stream)?;
    assert_eq!(counts.to_host_vec(&stream)?, [15, 15]);
    Ok(())
}

#[test]
fn a_struct_of_arrays_is_a_tuple_of_arguments() -> Result<(), Box<dyn std::error::Error>> {
    let (_turn, stream, _) = start();
    let (module, config) = (kernels::load(stream.context())?, LaunchConfig::for_num_elems(2));
    let mut positions = DeviceBuffer::from_host(&stream, &[1.0f32, 2.0, 3.0, 4.0])?;
    let velocity = DeviceBuffer::from_host(&stream, &[2.0f32, 4.0, 6.0, 8.0])?;
    let [mut gone, mut length, mut count] = [2, 1, 1].map(|n| DeviceBuffer::<u32>::zeroed(&stream, n).unwrap());
    let (mut x, mut y) = positions.split_at_mut(2);
    let motion = ([&mut x, &mut y], 0.5, Matrix::new(&velocity, 2, 2));
    module.drift_auto::<f32>(&stream, (motion, (), (&mut gone, &mut length), &mut count), 4.0)?;
    let motion = ([&mut x, &mut y], 0.0, Matrix::new(&velocity, 2, 2));
    unsafe { module.drift_async(config, (motion, (), (&mut gone, &mut length), &mut count), 4.0f32) }?
        .sync_on(&stream)?;
    assert_eq!(positions.to_host_vec(&stream)?, [2.0, 5.0, 5.0, 8.0]);
    assert_eq!((gone.to_host_vec(&stream)?, count.to_host_vec(&stream)?), (vec![1, 1], vec![2]));
    Ok(())
}

/// Neither line compiles if a crate in the build implements `PartialEq` between numbers and a type of its own.
#[test]
fn no_dependency_of_ours_changes_type_inference() {
    assert_eq!(6u64, [1u64, 2, 3].into_iter().sum());
    assert_eq!(Vec::<u32>::new(), []);
}
