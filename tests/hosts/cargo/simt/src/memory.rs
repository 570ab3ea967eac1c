//! Pools, virtual memory, and memory and streams that other libraries share.

use crate::tests::start;
use cuda_core::vmm::{self, Mapping, MulticastObject, PhysicalAllocation, VirtualReservation};
use cuda_core::{CudaStream, DeviceBuffer, DeviceView, DriverError, RawDeviceBuffer, completion, curand, memory};
use std::num::Wrapping;
use std::sync::Arc;

type Outcome = Result<(), DriverError>;

#[track_caller]
fn fails_with<T>(result: Result<T, DriverError>, part: &str) {
    let message = result.err().expect("it should have failed").to_string();
    assert!(message.contains(part), "{message:?} lacks {part:?}");
}

#[test]
fn a_pool_counts_its_memory_which_outlives_it() -> Outcome {
    const BYTES: usize = 1 << 20;
    let (_turn, stream, _) = start();
    let pool = stream.context().new_mem_pool()?;
    let used = || {
        stream
            .synchronize()
            .and(pool.mem_stats())
            .map(|stats| [stats.used_current, stats.used_high].map(|n| n as usize))
    };
    pool.set_release_threshold(u64::MAX)?;
    let raw = unsafe { cuda_core::malloc_from_pool_async(2 * BYTES, &pool, &stream) }?;
    let mut buffer = unsafe { DeviceBuffer::<u8>::uninitialized_in(&pool, &stream, BYTES) }?;
    let _elsewhere = DeviceBuffer::<u8>::zeroed(&stream, 5 * BYTES)?;
    unsafe { cuda_core::free_async(raw, &stream) };
    assert_eq!(used()?, [BYTES, 3 * BYTES]);
    assert!(pool.mem_stats()?.reserved_high >= 3 * BYTES as u64);
    assert!(stream.context().default_mem_pool()?.mem_stats()?.used_current >= 5 * BYTES as u64);
    pool.reset_used_high().and(pool.reset_reserved_high())?;
    assert!(used()?[1] <= BYTES);
    fails_with(unsafe { cuda_core::malloc_from_pool_async(1 << 60, &pool, &stream) }, "cannot allocate");
    drop(pool);
    unsafe { cuda_core::memset_d8_async(buffer.cu_deviceptr(), 3, BYTES, &stream) }?;
    buffer.slice_mut(1..).fill_zeros(&stream)?;
    assert_eq!(buffer.to_host_vec(&stream)?[..2], [3, 0]);
    Ok(())
}

#[test]
fn an_array_grows_in_place_and_its_memory_can_be_mapped_twice() -> Outcome {
    let (_turn, stream, kernels) = start();
    let device = stream.context().cu_device();
    let page = vmm::allocation_granularity(device)?;
    assert_eq!(vmm::align_size(page + 1, page), 2 * page);
    let (space, pieces) = (
        VirtualReservation::new(4 * page, 4 * page)?,
        [(); 2].map(|()| PhysicalAllocation::new(device, page).unwrap()),
    );
    let (base, at) = (space.base(), |index: usize| space.base() + (index * page) as u64);
    assert!(base.is_multiple_of(4 * page as u64));
    let floats = |address, length: usize| unsafe {
        DeviceBuffer::<f32>::from_storage(
            RawDeviceBuffer::borrowed_from_raw_parts(address, 4 * length, stream.context().clone()),
            length,
        )
    };
    let (seam, ones) = (at(1) - 4, DeviceBuffer::from_host(&stream, &[1.0, 1.0])?);

    let _first = Mapping::new(at(0), page, &pieces[0], 0)?;
    vmm::set_access(base, page, &[device])?;
    floats(seam, 1)?.copy_from_host(&stream, &[5.0])?;
    fails_with(vmm::set_access(base, 2 * page, &[device]), "not made of whole mappings");
    let second = Mapping::new(at(1), page, &pieces[1], 0)?;
    let again = Mapping::new(at(3), page, &pieces[1], 0)?;
    vmm::set_access(base, 2 * page, &[device]).and(vmm::set_access(again.va(), again.size(), &[device]))?;
    floats(at(3), 1)?.copy_from_host(&stream, &[7.0])?;
    kernels.axpy_auto(&stream, 2.0, &ones, &mut floats(seam, 2)?)?;
    assert_eq!(floats(seam, 2)?.to_host_vec(&stream)?, [7.0, 9.0]);

    fails_with(Mapping::new(at(1), page, &pieces[0], 0), "mapped already");
    fails_with(Mapping::new(at(4), page, &pieces[0], 0), "not within one `VirtualReservation`");
    fails_with(Mapping::new(at(2), 2 * page, &pieces[0], 0), "do not fit");
    fails_with(Mapping::new(at(2) + 4096, page, &pieces[0], 0), "must be multiples");
    fails_with(PhysicalAllocation::new(device, 100), "positive multiple");
    fails_with(VirtualReservation::new(page, 3), "power of two");
    drop(second);
    let _replaced = Mapping::new(at(1), page, &pieces[0], 0)?;
    drop((space, pieces));
    assert_eq!(floats(again.va(), 1)?.to_host_vec(&stream)?, [9.0]);
    Ok(())
}

#[test]
fn a_multicast_group_needs_a_switch() -> Outcome {
    let (_turn, stream, _) = start();
    let size = vmm::multicast_granularity(2, 1, vmm::MulticastGranularity::Minimum);
    if stream.context().is_cpu() {
        fails_with(size, "the CPU device has no multicast");
        fails_with(MulticastObject::new(2, 2 << 20), "the CPU device has no multicast");
        assert!(!vmm::multicast_supported(0)?);
    } else if vmm::multicast_supported(stream.context().cu_device())? {
        assert!(size?.is_multiple_of(vmm::allocation_granularity(stream.context().cu_device())?));
    }
    Ok(())
}

#[test]
fn storage_is_shared_between_types_and_given_away() -> Outcome {
    let (_turn, stream, _) = start();
    let buffer = DeviceBuffer::from_host(&stream, &[1u32, 2, 3])?.wrap_elem::<Wrapping<u32>>().peel_elem::<u32>();
    assert!(buffer.storage().is_unique());
    let tail = buffer.storage().slice_bytes(4, 8)?;
    assert!(!buffer.storage().is_unique() && tail.allocation_id() == buffer.storage().allocation_id());
    assert_eq!(unsafe { DeviceView::<u16>::borrow_storage(&tail, 4, 2) }?.to_host_vec(&stream)?, [3, 0]);
    fails_with(unsafe { DeviceView::<u16>::borrow_storage(&tail, 1, 2) }, "not aligned for `u16`");
    fails_with(tail.slice_bytes(usize::MAX, 2), "do not fit in 8 bytes");
    fails_with(unsafe { DeviceBuffer::<u32>::from_storage(tail, 3) }, "do not fit in 8 bytes");

    let (address, length, context) = buffer.into_raw_parts();
    assert_eq!(
        unsafe { DeviceBuffer::<u32>::from_raw_parts(address, length, context) }.to_host_vec(&stream)?,
        [1, 2, 3]
    );
    Ok(())
}

#[test]
fn pinned_memory_is_aligned_for_any_type() -> Outcome {
    #[derive(Clone, Copy, cuda_core::DeviceCopy)]
    #[repr(align(16384))]
    struct Wide(u8);
    let (_turn, stream, _) = start();
    let pinned = cuda_core::PinnedHostBuffer::from_slice(stream.context(), &[Wide(1), Wide(2)])?;
    assert_eq!((pinned.as_ptr().is_aligned(), pinned[1].0, pinned.num_bytes()), (true, 2, 32768));
    Ok(())
}

/// Holds up a GPU's stream.
fn delay(stream: &CudaStream) -> Outcome {
    stream.launch_host_function_with_sync_mode(|| std::thread::sleep(std::time::Duration::from_millis(30)), 0)
}

#[test]
fn another_librarys_work_is_ordered_by_a_lease_or_with_the_whole_device() -> Outcome {
    let (_turn, stream, kernels) = start();
    let (other, mut y) = (stream.context().new_stream()?, DeviceBuffer::<f32>::zeroed(&stream, 1)?);
    let (x, address) = (DeviceBuffer::from_host(&stream, &[1.0])?, y.cu_deviceptr());
    let put = |value: f32| unsafe {
        cuda_core::IntoResult::result(cuda_core::sys::cuMemsetD32Async(address, value.to_bits(), 1, other.cu_stream()))
    };
    kernels.axpy_auto(&stream, 1.0, &x, &mut y)?;
    let lease = y.storage().acquire(&other, true, false)?;
    delay(&other).and(put(4.0)).and(lease.retain_until_complete(&other))?;
    assert_eq!(y.to_host_vec(&stream)?, [4.0]);

    delay(&other).and(put(10.0))?;
    stream.in_device_order(|| delay(&stream).and(kernels.axpy_auto(&stream, 2.0, &x, &mut y)))?;
    let mut seen = 0.0f32;
    unsafe { memory::memcpy_dtoh_async(&mut seen, address, 4, other.cu_stream()) }?;
    other.synchronize()?;
    assert_eq!(seen, 12.0);
    Ok(())
}

#[test]
fn owners_live_as_long_as_a_stream_needs_them() -> Outcome {
    let (_turn, stream, _) = start();
    let (owner, context, on_gpu) = (Arc::new(()), stream.context(), usize::from(!stream.context().is_cpu()));
    let holders = || Arc::strong_count(&owner) - 1;
    delay(&stream).and(completion::retain_until_complete(owner.clone(), &stream))?;
    assert_eq!(holders(), on_gpu);
    stream.synchronize()?;
    let (graph, ()) = stream.capture(|| completion::retain_until_complete(owner.clone(), &stream))?;
    graph.launch(&stream).and(stream.synchronize())?;
    assert_eq!(holders(), 1);
    drop(graph);

    let device =
        unsafe { cuda_core::Device::borrow_with_owner(context.cu_ctx().cast(), context.cu_device(), 0, owner.clone()) };
    let borrowed = unsafe { CudaStream::borrow_with_owner(stream.cu_stream().cast(), context, owner.clone()) };
    let buffer = DeviceBuffer::from_host(&borrowed, &[7u8])?;
    assert_eq!(holders(), 2);
    drop((device, borrowed));
    assert_eq!((holders(), buffer.to_host_vec(&stream)?), (on_gpu, vec![7]));
    drop(buffer);
    stream.synchronize()?;
    assert_eq!(holders(), 0);
    Ok(())
}

#[test]
fn a_generator_fills_memory_by_its_seed() -> Outcome {
    let (_turn, stream, _) = start();
    let buffer = DeviceBuffer::<f64>::zeroed(&stream, 4000)?;
    let draw = |seed| unsafe {
        curand::RNG::new_on_stream(Some(seed), &stream).generate_normal_f64(buffer.cu_deviceptr(), 4000, 5.0, 2.0);
        buffer.to_host_vec(&stream)
    };
    let values = draw(1)?;
    let moment = |power| values.iter().map(|value| (value - 5.0).powi(power)).sum::<f64>() / 4000.0;
    assert!(moment(1).abs() < 0.15 && (moment(2) - 4.0).abs() < 0.4);
    assert!(values == draw(1)? && values != draw(2)?);
    unsafe { curand::RNG::new(None).generate_uniform_f64(buffer.cu_deviceptr(), 4000) };
    stream.context().synchronize()?;
    assert!(buffer.to_host_vec(&stream)?.iter().all(|&value| value > 0.0 && value <= 1.0));
    Ok(())
}
