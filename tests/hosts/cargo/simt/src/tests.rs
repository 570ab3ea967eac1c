//! They run on the GPU if there is one, and else on the CPU device.

use crate::kernels::{self, Reordered, all};
use cuda_async::device_operation::DeviceOperation;
use cuda_core::{CudaContext, CudaStream, DeviceBuffer, LaunchConfig, LaunchConfig1D, LaunchContractError, sys};
use cuda_host::{Matrix, MatrixMut, RowWidth, RowWidthOwned, cuda_launch, cuda_launch_async};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll, Waker};

type Outcome = Result<(), Box<dyn std::error::Error>>;

/// A GPU reports a panic to whichever thread waits first, so the tests take turns.
pub fn start() -> (MutexGuard<'static, ()>, Arc<CudaStream>, all::LoadedModule) {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = TURN.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
    let context = CudaContext::new(0).unwrap();
    (turn, context.new_stream().unwrap(), all::load(&context).unwrap())
}

fn counting(length: u32) -> Vec<u32> {
    (0..length).collect()
}

const ONE: LaunchConfig = LaunchConfig { grid_dim: (1, 1, 1), block_dim: (1, 1, 1), shared_mem_bytes: 0 };

#[test]
fn outputs_may_be_scattered_appended_or_cut_into_runs() -> Outcome {
    let (_turn, stream, module) = start();
    let offsets = cuda_core::SegmentOffsets::new(&stream, &[0, 3, 3, 5])?;
    let mut values = DeviceBuffer::from_host(&stream, &counting(5))?;
    let [mut owners, mut empty, mut count] = [4, 2, 1].map(|length| DeviceBuffer::zeroed(&stream, length).unwrap());
    module.reverse_runs_auto(&stream, (&mut values, &offsets), &mut owners, (&mut empty, &mut count))?;
    assert_eq!(values.to_host_vec(&stream)?, [2, 1, 0, 4, 3]);
    assert_eq!(owners.to_host_vec(&stream)?, [0, 0, 0, 2]);
    assert_eq!((empty.to_host_vec(&stream)?, count.to_host_vec(&stream)?), (vec![1, 0], vec![1]));
    let refusal = cuda_core::SegmentOffsets::new(&stream, &[0, 3, 2]).unwrap_err();
    assert!(refusal.to_string().contains("segment 1 would start at 3 and end at 2"));
    Ok(())
}

#[test]
fn inferred_launches_are_exact_for_any_offset_and_length() -> Outcome {
    let (_turn, stream, module) = start();
    let values: Vec<f32> = (0..5000).map(|i| i as f32).collect();
    let x = DeviceBuffer::from_host(&stream, &values)?;
    for (offset, length) in [(0, 4096), (0, 4099), (1, 1030), (4, 3), (7, 0)] {
        let mut y = DeviceBuffer::from_host(&stream, &values)?;
        module.axpy_auto(&stream, 2.0, &x.slice(..length), &mut y.slice_mut(offset..offset + length))?;
        let mut expected = values.clone();
        expected[offset..][..length].iter_mut().zip(&values).for_each(|(y, x)| *y += 2.0 * x);
        assert_eq!(y.to_host_vec(&stream)?, expected);
    }
    Ok(())
}

#[test]
fn values_have_the_layout_that_the_host_gave_them() -> Outcome {
    let (_turn, stream, module) = start();
    let value = Reordered {
        small: 3,
        wide: 5 << 64,
        #[cfg(debug_assertions)]
        _only_when_debugging: 99,
        middle: Some(7),
    };
    let mut out = DeviceBuffer::zeroed(&stream, 5)?;
    unsafe { module.unpack(&stream, ONE, true, value, (), 11, &mut out) }?;
    assert_eq!(out.to_host_vec(&stream)?, [1, 3, 5, 7, 11]);
    Ok(())
}

#[test]
fn a_library_has_plain_kernels_and_instances_for_each_closure() -> Outcome {
    let (_turn, stream, _) = start();
    let module = library::kernels::load_named(stream.context(), "library")?;
    let (mut data, offset) = (DeviceBuffer::zeroed(&stream, 4)?, std::hint::black_box(10));
    module.iota_auto(&stream, &mut data)?;
    library::square(&stream, &mut data)?;
    module.map_auto(&stream, move |x| x + offset, &mut data)?;
    module.map_auto(&stream, move |x| x * offset, &mut data)?;
    assert_eq!(data.to_host_vec(&stream)?, [100, 110, 140, 190]);
    let borrowing = |x| x - offset;
    let refusal = module.map_auto(&stream, borrowing, &mut data).unwrap_err();
    assert!(refusal.to_string().contains("borrows from the host through `f`"));
    if stream.context().is_cpu() {
        unsafe { module.map(&stream, ONE, borrowing, &mut data) }?;
        assert_eq!(data.to_host_vec(&stream)?, [90, 110, 140, 190]);
    }
    assert!(library::kernels::load_named(stream.context(), "other").unwrap_err().to_string().contains("`other`"));
    Ok(())
}

#[test]
fn a_kernel_calls_a_plain_crate_and_reads_constants() -> Outcome {
    let (_turn, stream, module) = start();
    for [scale, bias] in [[1, 0], [10, 3]] {
        let mut data = DeviceBuffer::from_host(&stream, &counting(30))?;
        module.set_weights(&stream, &[scale, bias])?;
        module.steps_auto(&stream, &mut data)?;
        let expected: Vec<_> = (0..30).map(|n| plain::collatz_steps(n) * scale + bias).collect();
        assert_eq!(data.to_host_vec(&stream)?, expected);
    }
    Ok(())
}

#[test]
fn kernels_share_a_static() -> Outcome {
    let (_turn, stream, module) = start();
    let (module, mut out) = (all::counting::LoadedModule::from_parent(&module)?, DeviceBuffer::zeroed(&stream, 1)?);
    module.count_checked::<1>(&stream, ONE, &mut out)?;
    module.count_checked::<20>(&stream, ONE, &mut out)?;
    assert_eq!(out.to_host_vec(&stream)?, [21]);
    Ok(())
}

#[test]
fn any_kernel_can_be_launched_by_its_path() -> Outcome {
    let (_turn, stream, _) = start();
    let module = cuda_host::load_kernel_module(stream.context(), "simt")?;
    let (x, out) = (DeviceBuffer::from_host(&stream, &[1, 2])?, &mut DeviceBuffer::zeroed(&stream, 2)?);
    unsafe {
        cuda_launch! {
            kernel: kernels::outside_a_module::<7>, stream: stream, module: module,
            config: LaunchConfig::for_num_elems(2), args: [slice(x), slice_mut(out)]
        }
    }?;
    assert_eq!(out.to_host_vec(&stream)?, [8, 9]);
    Ok(())
}

#[test]
fn a_launch_may_repeat_what_its_kernel_declares() -> Outcome {
    let (_turn, stream, _) = start();
    let module = cuda_host::load_kernel_module(stream.context(), "simt")?;
    let (x, out) = (DeviceBuffer::from_host(&stream, &[1])?, &mut DeviceBuffer::zeroed(&stream, 1)?);
    let mut launch = |cluster, is_cooperative| unsafe {
        cuda_launch! {
            kernel: kernels::outside_a_module::<7>, stream: stream, module: module, config: ONE,
            cluster_dim: cluster, cooperative: is_cooperative, args: [slice(x), slice_mut(out)]
        }
    };
    assert!(launch((2, 1, 1), false).unwrap_err().to_string().contains("needs `#[cluster_launch(2, 1, 1)]`"));
    assert!(launch((1, 1, 1), true).unwrap_err().to_string().contains("needs `#[cooperative_launch]`"));
    launch((1, 1, 1), false)?;
    assert_eq!(out.to_host_vec(&stream)?, [8]);

    let config = LaunchConfig { block_dim: (8, 4, 1), shared_mem_bytes: 64, ..ONE };
    let launch = |is_cooperative| unsafe {
        cuda_launch! {
            kernel: all::declared, stream: stream, module: module, config: config, cooperative: is_cooperative, args: []
        }
    };
    assert!(launch(false).unwrap_err().to_string().contains("is declared cooperative"));
    Ok(launch(true)?)
}

#[test]
fn a_contract_is_checked_when_prepared_and_when_launched() -> Outcome {
    let (_turn, stream, module) = start();
    let wrong = module.prepare_reverse(LaunchConfig1D::new(2, 32, 0));
    assert!(matches!(wrong, Err(LaunchContractError::BlockShapeMismatch { required: (64, 1, 1), .. })));
    assert!(matches!(
        module.prepare_reverse(LaunchConfig1D::new(0, 64, 0)),
        Err(LaunchContractError::ZeroExtent { .. })
    ));
    let (launch, mut data) =
        (module.prepare_reverse(LaunchConfig1D::new(2, 64, 0))?, DeviceBuffer::from_host(&stream, &counting(128))?);
    let short = module.reverse(&stream, &launch, 3, &mut data);
    assert!(matches!(short, Err(LaunchContractError::SizeRequirementViolated { lhs: 128, rhs: 192, .. })), "{short:?}");
    let huge = module.reverse(&stream, &launch, usize::MAX, &mut data);
    assert!(matches!(
        huge,
        Err(LaunchContractError::SizeRequirementOverflow { relation: "data.len() >= blocks * 64", .. })
    ));
    module.reverse(&stream, &launch, 2, &mut data)?;
    assert_eq!(data.to_host_vec(&stream)?, (0..128).map(|i| (i ^ 63) + 2).collect::<Vec<_>>());
    Ok(())
}

#[test]
fn a_safe_launcher_refuses_what_was_not_proven() -> Outcome {
    let (_turn, stream, module) = start();
    let (x, mut y) = (DeviceBuffer::zeroed(&stream, 4)?, DeviceBuffer::zeroed(&stream, 4)?);
    let error =
        module.axpy_checked(&stream, LaunchConfig { block_dim: (2048, 1, 1), ..ONE }, 1.0, &x, &mut y).unwrap_err();
    assert!(error.to_string().contains("takes a block of 1 to 1024 threads"), "{error}");
    let mut out = DeviceBuffer::zeroed(&stream, 4)?;
    let mut deep = |depth| {
        let config = LaunchConfig { block_dim: (2, 2, depth), ..ONE };
        let from = DeviceBuffer::zeroed(&stream, 4)?;
        module.copy_matrix_checked(&stream, config, Matrix::new(&from, 2, 2), MatrixMut::new(&mut out, 2, 2))
    };
    deep(1)?;
    assert!(deep(2).unwrap_err().to_string().contains("the block is [2, 2, 2]"));
    Ok(())
}

#[test]
fn matrices_and_rows_keep_their_strides() -> Outcome {
    let (_turn, stream, module) = start();
    let (from, mut to) = (DeviceBuffer::from_host(&stream, &counting(6))?, DeviceBuffer::zeroed(&stream, 8)?);
    module.copy_matrix_auto(&stream, Matrix::new(&from, 2, 3).transposed(), MatrixMut::with_pitch(&mut to, 3, 2, 3))?;
    assert_eq!(to.to_host_vec(&stream)?, [0, 3, 0, 1, 4, 0, 2, 5]);
    module.number_rows_checked(&stream, LaunchConfig { block_dim: (8, 8, 1), ..ONE }, RowWidth::new(&mut to, 4))?;
    assert_eq!(to.to_host_vec(&stream)?, [0, 0, 0, 0, 1, 1, 1, 1]);
    Ok(())
}

#[test]
#[should_panic(expected = "a matrix of 2 x 3 needs 6 elements, and the buffer has 5")]
fn a_matrix_must_fit_its_buffer() {
    Matrix::new(&[0u32; 5], 2, 3);
}

#[test]
fn a_panic_comes_back_once_with_its_line() -> Outcome {
    let (_turn, stream, module) = start();
    let (x, mut y) = (DeviceBuffer::from_host(&stream, &[1.0; 5])?, DeviceBuffer::zeroed(&stream, 4)?);
    unsafe { module.axpy(&stream, LaunchConfig::for_num_elems(5), 1.0, &x, &mut y) }?;
    let error = y.to_host_vec(&stream).unwrap_err();
    let panic = error.panic().unwrap();
    let line = include_str!("kernels.rs").lines().position(|line| line.contains("y[i] += a * x[i]")).unwrap() + 1;
    assert_eq!((panic.file.as_str(), panic.line as usize, panic.thread), ("simt/src/kernels.rs", line, (4, 0, 0)));
    assert_eq!(panic.message, "index out of bounds: the len is 4 but the index is 4");
    assert_eq!(error.0, sys::cudaError_enum_CUDA_ERROR_LAUNCH_FAILED);
    stream.synchronize()?;
    Ok(())
}

#[test]
fn host_slices_go_to_the_cpu_device_alone() -> Outcome {
    let (_turn, stream, module) = start();
    let (cpu, mut y) = (CudaContext::cpu().default_stream(), vec![1.0, 1.0, 1.0]);
    module.axpy_auto(&cpu, 2.0, &[1.0, 2.0], &mut y[1..])?;
    assert_eq!(y, [1.0, 3.0, 5.0]);
    assert!(
        module
            .axpy_checked(&cpu, LaunchConfig::for_num_elems(4), 2.0, &[0.0; 4], &mut y)
            .unwrap_err()
            .panic()
            .is_some()
    );
    if !stream.context().is_cpu() {
        let error = module.axpy_auto(&stream, 2.0, &[1.0], &mut y[..1]).unwrap_err();
        assert!(error.to_string().contains("`x` is in host memory"), "{error}");
        let error = module.axpy_auto(&cpu, 2.0, &DeviceBuffer::zeroed(&stream, 1)?, &mut y[..1]).unwrap_err();
        assert!(error.to_string().contains("`x` is on GPU 0"), "{error}");
    }
    Ok(())
}

fn rounds(stream: &CudaStream) -> u32 {
    if stream.context().is_cpu() { 1 } else { 2_000_000 }
}

#[test]
fn streams_wait_for_each_other_where_they_share_a_buffer() -> Outcome {
    let (_turn, first, module) = start();
    let second = first.context().new_stream()?;
    let mut source = DeviceBuffer::from_host(&first, &counting(64))?;
    let (mut middle, mut end) = (DeviceBuffer::zeroed(&first, 64)?, DeviceBuffer::zeroed(&second, 64)?);
    module.slow_copy_auto(&first, rounds(&first), &source, &mut middle)?;
    source.fill_zeros(&second)?;
    module.slow_copy_auto(&second, 1, &middle, &mut end)?;
    assert_eq!(end.to_host_vec(&first)?, counting(64));
    Ok(())
}

#[test]
fn a_dropped_buffer_outlives_its_launch() -> Outcome {
    let (_turn, first, module) = start();
    let second = first.context().new_stream()?;
    let (source, mut end) = (DeviceBuffer::from_host(&second, &counting(64))?, DeviceBuffer::zeroed(&first, 64)?);
    module.slow_copy_auto(&first, rounds(&first), &source, &mut end)?;
    drop(source);
    let _reused: Vec<_> = (0..8).map(|_| DeviceBuffer::<u32>::zeroed(&second, 64)).collect();
    assert_eq!(end.to_host_vec(&first)?, counting(64));
    Ok(())
}

fn poll_once<F: Future>(future: std::pin::Pin<&mut F>) -> Poll<F::Output> {
    future.poll(&mut Context::from_waker(Waker::noop()))
}

#[test]
fn lazy_launches_borrow_or_own_their_buffers() -> Outcome {
    let (_turn, stream, _) = start();
    let (module, config) = (all::load_async(0)?, LaunchConfig::for_num_elems(64));
    let (mut rows, launch) =
        (DeviceBuffer::zeroed(&stream, 64)?, module.prepare_reverse(LaunchConfig1D::new(1, 64, 0))?);
    drop(module.reverse_async(&launch, 1, &mut rows)?);
    assert_eq!(rows.to_host_vec(&stream)?, [0; 64]);

    let square = LaunchConfig { block_dim: (8, 8, 1), ..ONE };
    let numbered = unsafe { module.number_rows_async_owned(square, RowWidthOwned::new(rows, 8)) }?;
    let chain = numbered.and_then(move |rows| module.reverse_async_owned(&launch, 1, rows.into_buffer()).unwrap());
    let wait = || {
        let mut future = std::pin::pin!(chain.into_future());
        std::iter::repeat_with(|| poll_once(future.as_mut())).find_map(|poll| match poll {
            Poll::Ready(result) => Some(result),
            Poll::Pending => None,
        })
    };
    let rows = std::thread::scope(|scope| scope.spawn(wait).join().unwrap()).unwrap()?;

    let (module, mut out) =
        (cuda_host::load_kernel_module(stream.context(), "simt")?, DeviceBuffer::zeroed(&stream, 64)?);
    unsafe {
        cuda_launch_async! { kernel: kernels::outside_a_module::<7>, module: module, config: config, args: [slice(rows), slice_mut(out)] }
    }
    .sync()?;
    assert_eq!(out.to_host_vec(&stream)?, (0..64).map(|i| (63 - i) / 8 + 1 + 7).collect::<Vec<_>>());
    Ok(())
}

#[test]
fn a_forgotten_future_still_orders_its_buffers() -> Outcome {
    let (_turn, stream, module) = start();
    let (source, mut end) = (DeviceBuffer::from_host(&stream, &counting(64))?, DeviceBuffer::zeroed(&stream, 64)?);
    let launch =
        unsafe { module.slow_copy_async(LaunchConfig::for_num_elems(64), rounds(&stream), &source, &mut end) }?;
    let mut future = Box::pin(launch.into_future());
    assert_eq!(poll_once(future.as_mut()).is_ready(), stream.context().is_cpu());
    std::mem::forget(future);
    drop(source);
    let _reused: Vec<_> = (0..8).map(|_| DeviceBuffer::<u32>::zeroed(&stream, 64)).collect();
    assert_eq!(end.to_host_vec(&stream)?, counting(64));
    Ok(())
}

#[test]
fn a_graph_replays_its_work_and_keeps_its_buffers() -> Outcome {
    let (_turn, stream, module) = start();
    let (x, mut y) = (DeviceBuffer::from_host(&stream, &[1.0, 2.0])?, DeviceBuffer::zeroed(&stream, 2)?);
    let unused = DeviceBuffer::<u8>::zeroed(&stream, 1)?;
    let (graph, ()) = stream.capture(|| {
        drop(unused);
        let mut copy = DeviceBuffer::zeroed(&stream, 2)?;
        copy.copy_from_device(&stream, x.slice(..))?;
        assert!(y.to_host_vec(&stream).unwrap_err().to_string().contains("cannot be part of a graph"));
        module.axpy_auto(&stream, 10.0, &copy, &mut y)
    })?;
    drop(x);
    assert_eq!(y.to_host_vec(&stream)?, [0.0, 0.0]);
    graph.launch(&stream)?;
    graph.launch(&stream.context().default_stream())?;
    assert_eq!(y.to_host_vec(&stream)?, [20.0, 40.0]);
    Ok(())
}

#[test]
fn other_streams_carry_on_while_one_records() -> Outcome {
    let (_turn, stream, module) = start();
    let other = stream.context().new_stream()?;
    let (x, mut y) = (DeviceBuffer::from_host(&stream, &[1.0, 2.0])?, DeviceBuffer::zeroed(&stream, 2)?);
    let exposed = DeviceBuffer::<u8>::zeroed(&other, 1)?;
    exposed.cu_deviceptr();
    let (graph, seen) = stream.capture(|| {
        drop(exposed);
        assert!(module.set_weights(&stream, &[0, 0]).unwrap_err().to_string().contains("cannot be part of a graph"));
        module.axpy_auto(&stream, 10.0, &x, &mut y)?;
        module.axpy_auto(&other, 1.0, &x, &mut y)?;
        y.to_host_vec(&other)
    })?;
    graph.launch(&stream)?;
    assert_eq!((seen, y.to_host_vec(&other)?), (vec![1.0, 2.0], vec![11.0, 22.0]));
    Ok(())
}

#[test]
fn a_graph_never_takes_in_another_threads_use_of_host_memory() -> Outcome {
    let (_turn, stream, _) = start();
    let source = DeviceBuffer::from_host(&stream, &[7u32])?;
    let mut places = vec![0; 20_000];
    let graphs = std::thread::scope(|scope| {
        let copier = scope.spawn(|| places.chunks_mut(1).for_each(|place| _ = source.copy_to_host(&stream, place)));
        let running = std::iter::repeat(()).take_while(|()| !copier.is_finished()).take(20_000);
        let record = |()| stream.capture(|| Ok::<_, cuda_core::DriverError>(())).ok();
        running.filter_map(record).collect::<Vec<_>>()
    });
    places.fill(0);
    graphs.iter().try_for_each(|(graph, ())| graph.launch(&stream))?;
    stream.synchronize()?;
    assert!(places.iter().all(|&place| place == 0));
    Ok(())
}

#[test]
fn two_threads_write_the_halves_of_a_buffer() -> Outcome {
    let (_turn, stream, module) = start();
    let (source, expected) = (DeviceBuffer::from_host(&stream, &counting(64))?, counting(64).repeat(2));
    for _ in 0..20 {
        let (mut whole, together) = (DeviceBuffer::zeroed(&stream, 128)?, std::sync::Barrier::new(2));
        let (left, right) = whole.split_at_mut(64);
        std::thread::scope(|scope| {
            for (mut half, rounds) in [(left, rounds(&stream)), (right, 1)] {
                let (own, module, source, together) = (stream.fork().unwrap(), &module, &source, &together);
                scope.spawn(move || {
                    together.wait();
                    module.slow_copy_auto(&own, rounds, source, &mut half).unwrap();
                });
            }
        });
        assert_eq!(whole.to_host_vec(&stream)?, expected);
    }
    Ok(())
}

#[test]
fn atomics_that_are_written_must_not_overlap() -> Outcome {
    let (_turn, stream, module) = start();
    let counts = DeviceBuffer::<u32>::zeroed(&stream, 2)?.cast_elem();
    let error = module.tally_checked(&stream, ONE, &counts, &counts.slice(1..)).unwrap_err();
    assert!(error.to_string().contains("writes `hits`, which overlaps `misses`"), "{error}");
    module.tally_checked(&stream, ONE, &counts.slice(..1), &counts.slice(1..))?;
    assert_eq!(counts.cast_elem::<u32>().to_host_vec(&stream)?, [1, 2]);
    Ok(())
}

#[test]
fn elements_must_have_one_size_in_both_builds() {
    let (_turn, _, module) = start();
    let (cpu, mut out) = (CudaContext::cpu().default_stream(), [kernels::Padded::default()]);
    let error = module.tally_auto_checked(&cpu, ONE, (2, 3), 0, 1, &mut out).unwrap_err();
    assert!(error.to_string().contains("has elements of another size on the device"), "{error}");
}

#[test]
fn events_time_work_and_host_functions_follow_it() -> Outcome {
    let (_turn, stream, _) = start();
    let timed = Some(sys::CUevent_flags_enum_CU_EVENT_DEFAULT);
    let (before, (sender, receiver)) = (stream.record_event(timed)?, std::sync::mpsc::channel());
    stream.launch_host_function(move || sender.send(()).unwrap())?;
    let after = stream.fork()?.record_event(timed)?;
    assert!(before.elapsed_ms(&after)? > 0.0 && after.query()?);
    receiver.try_recv()?;
    assert!(before.elapsed_ms(&stream.record_event(None)?).is_err());
    Ok(())
}

#[test]
fn buffers_pass_to_and_from_cudarc_with_no_copy() -> Outcome {
    let (_turn, ours, module) = start();
    let buffer = DeviceBuffer::from_host(&ours, &counting(64))?;
    if ours.context().is_cpu() {
        assert!(buffer.into_cudarc(&ours).unwrap_err().1.to_string().contains("CPU device"));
        return Ok(());
    }
    let theirs = cuda_core::cudarc::driver::CudaContext::new(0)?.new_stream()?;
    let stream = CudaStream::from_cudarc(&theirs)?;
    assert_eq!(theirs.clone_dtoh(&buffer.slice(2..4).as_cudarc(&stream)?)?, [2, 3]);
    let address = buffer.cu_deviceptr();
    let (source, mut end) = (buffer.into_cudarc(&stream).map_err(|(_, error)| error)?, theirs.alloc_zeros::<u32>(60)?);
    module.slow_copy_auto(&ours, rounds(&ours), &source.slice(4..), &mut end)?;
    assert_eq!(theirs.clone_dtoh(&end)?, counting(64)[4..]);
    assert_eq!(DeviceBuffer::from_cudarc(source)?.cu_deviceptr(), address);
    Ok(())
}

#[test]
fn a_repeated_launch_follows_each_change_of_its_arguments() -> Outcome {
    let (_turn, stream, module) = start();
    let (x, mut y) = (DeviceBuffer::from_host(&stream, &[1.0; 1024])?, DeviceBuffer::zeroed(&stream, 1024)?);
    let mut expected = vec![0.0; 1024];
    for (start, length) in [(0, 512), (0, 512), (4, 512), (1, 512), (0, 1000), (0, 3), (0, 512)] {
        module.axpy_auto(&stream, 1.0, &x.slice(..length), &mut y.slice_mut(start..start + length))?;
        expected[start..][..length].iter_mut().for_each(|y| *y += 1.0);
    }
    assert_eq!(y.to_host_vec(&stream)?, expected);
    module.axpy_auto(&stream, 1.0, &x.slice(..512), &mut y.slice_mut(..511))?;
    assert!(stream.synchronize().unwrap_err().panic().is_some());
    Ok(())
}
