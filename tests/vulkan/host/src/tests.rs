use crate::kernels::{simt, tiles};
use cuda_core::{CudaContext, CudaStream, DeviceBuffer, LaunchConfig, PinnedHostBuffer, sys, vmm};
use cutile::prelude::*;
use std::sync::{Mutex, MutexGuard};
use std::task::{Context, Poll, Wake, Waker};

type Outcome = Result<(), Box<dyn std::error::Error>>;

/// A device reports a panic to whichever thread waits first, so the tests take turns.
fn start() -> (MutexGuard<'static, ()>, Arc<CudaStream>, simt::LoadedModule) {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = TURN.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
    let context = CudaContext::new(0).unwrap();
    assert!(context.is_vulkan() && !context.is_cpu() && context == CudaContext::vulkan(0).unwrap());
    (turn, context.new_stream().unwrap(), simt::load(&context).unwrap())
}

#[test]
fn launches_are_exact_for_any_offset_and_length_on_any_stream() -> Outcome {
    let (_turn, stream, module) = start();
    let values = Vec::from_iter((0..5000).map(|i| i as f32));
    let x = DeviceBuffer::from_host(&stream, &values)?;
    for (offset, length) in [(0, 4096), (0, 4099), (1, 1030), (4, 3), (7, 0)] {
        let mut y = DeviceBuffer::from_host(&stream, &values)?;
        for _ in 0..200 {
            module.axpy_auto(&*stream.fork()?, 2.0, &x.slice(..length), &mut y.slice_mut(offset..offset + length))?;
        }
        let mut expected = values.clone();
        expected[offset..][..length].iter_mut().zip(&values).for_each(|(y, x)| *y += 400.0 * x);
        assert_eq!(y.to_host_vec(&stream)?, expected);
    }
    Ok(())
}

#[test]
fn copies_and_fills_take_any_size_and_offset() -> Outcome {
    let (_turn, stream, _) = start();
    for length in [0, 1, 6, 65536, 65540, (17 << 20) + 3] {
        let mut values = vec![1u8; length + 2];
        (0..length).step_by(251).for_each(|i| values[i] = (i / 251) as u8);
        let mut buffer = DeviceBuffer::from_host(&stream, &values)?;
        let mut pinned = PinnedHostBuffer::zeroed(stream.context(), length + 2)?;
        buffer.copy_to_pinned_host_async(&stream, &mut pinned)?;
        assert!(*pinned == *values);
        buffer.slice_mut(1..length + 1).fill_zeros(&stream)?;
        values[1..length + 1].fill(0);
        assert!(buffer.to_host_vec(&stream)? == values);
    }
    assert_eq!(api::full(1.5f64, &[7]).to_host_vec().sync_on(&stream)?, [1.5; 7]);
    Ok(())
}

#[test]
fn buffers_never_share_memory_and_too_much_is_an_error() -> Outcome {
    let (_turn, stream, _) = start();
    let (mut live, mut seed) = (Vec::new(), 1u32);
    for step in 0..400 {
        seed = seed.wrapping_mul(1664525).wrapping_add(1013904223);
        if seed >> 16 & 1 == 1 && !live.is_empty() {
            live.swap_remove((seed >> 20) as usize % live.len());
        } else {
            let values = vec![step; [1, 64, 65, 3000][(seed >> 20) as usize % 4]];
            live.push((DeviceBuffer::from_host(&stream, &values)?, values));
        }
    }
    assert!(live.iter().all(|(buffer, values)| buffer.to_host_vec(&stream).unwrap() == *values));
    let error = DeviceBuffer::<u8>::zeroed(&stream, 1 << 50).err().unwrap();
    assert!(error.0 == sys::cudaError_enum_CUDA_ERROR_OUT_OF_MEMORY && error.to_string().contains("cannot allocate"));
    Ok(stream.synchronize()?)
}

#[test]
fn constants_tables_and_large_arguments_reach_a_kernel_and_its_graph() -> Outcome {
    let (_turn, stream, module) = start();
    let (table, mut out) = (std::array::from_fn(|i| (i * i) as u32), DeviceBuffer::zeroed(&stream, 150)?);
    let (graph, ()) = stream.capture(|| module.look_up_auto(&stream, table, &mut out))?;
    assert_eq!(out.to_host_vec(&stream)?, [0; 150]);
    for scale in [1, 10] {
        module.set_scale(&stream, &scale)?;
        graph.launch(&stream)?;
        let expected = Vec::from_iter((0..150).map(|i| table[i % 100] * scale + [3, 5][i % 2]));
        assert_eq!(out.to_host_vec(&stream)?, expected);
    }
    Ok(())
}

#[test]
fn a_panic_comes_back_once_and_misplaced_arrays_are_refused() -> Outcome {
    let (_turn, stream, module) = start();
    let (x, mut y) = (DeviceBuffer::from_host(&stream, &[1.0; 5])?, DeviceBuffer::zeroed(&stream, 4)?);
    module.axpy_checked(&stream, LaunchConfig::for_num_elems(5), 1.0, &x, &mut y)?;
    let error = y.to_host_vec(&stream).unwrap_err();
    assert_eq!(error.panic().unwrap().message, "index out of bounds: the len is 4 but the index is 4");
    stream.synchronize()?;
    assert!(module.axpy_auto(&stream, 1.0, &[1.0; 4], &mut y).unwrap_err().to_string().contains("in host memory"));
    let cpu = CudaContext::cpu().default_stream();
    assert!(module.axpy_auto(&cpu, 1.0, &x, &mut y).unwrap_err().to_string().contains("is on Vulkan device 0"));
    assert!(x.to_host_vec(&cpu).is_err());
    let lacking = [vmm::MulticastObject::new(2, 2 << 20).err(), vmm::allocation_granularity(0).err()];
    assert!(lacking.iter().all(|error| error.as_ref().unwrap().to_string().contains("a Vulkan device has no")));
    Ok(())
}

#[test]
fn events_keep_the_devices_time() -> Outcome {
    let (_turn, stream, module) = start();
    let (x, mut y) = (DeviceBuffer::zeroed(&stream, 1 << 20)?, DeviceBuffer::zeroed(&stream, 1 << 20)?);
    let (timed, started) = (Some(sys::CUevent_flags_enum_CU_EVENT_DEFAULT), std::time::Instant::now());
    let first = stream.record_event(timed)?;
    module.axpy_auto(&stream, 1.0, &x, &mut y)?;
    let last = stream.record_event(timed)?;
    let milliseconds = first.elapsed_ms(&last)?;
    assert!(0.0 < milliseconds && milliseconds < 1e3 * started.elapsed().as_secs_f32());
    assert!(last.query()? && stream.query()?);
    Ok(())
}

#[test]
fn tile_kernels_are_folded_awaited_and_compiled_on_demand() -> Outcome {
    struct Unpark(std::thread::Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let (_turn, stream, _) = start();
    let x = api::arange::<f32>(280_001).sync_on(&stream)?;
    let doubled = tiles::twice(api::zeros(&[280_001]).partition([4]), &x).first().unpartition().to_host_vec();
    let (mut future, waker) =
        (std::pin::pin!(doubled.into_future()), Waker::from(Arc::new(Unpark(std::thread::current()))));
    let values = loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(values) => break values?,
            Poll::Pending => std::thread::park(),
        }
    };
    assert!(values.iter().zip(0..).all(|(value, i)| *value == 2.0 * i as f32) && values.len() == 280_001);
    let shifted = tiles::shift(api::arange::<i32>(20).partition([16]), 3).first().unpartition();
    assert_eq!(shifted.to_host_vec().sync_on(&stream)?, Vec::from_iter(3..23));
    Ok(())
}
