//! The names that NVIDIA's crates give to the driver's functions, and to what a device can be asked.

use crate::tests::start;
use cuda_core::{ConstantHandle, ContextLimit, CudaContext, CudaFunction, CudaModule, DeviceBuffer, DriverError};
use cuda_core::{IntoResult, LaunchContractError, PinnedHostBuffer, SyncPolicy, memory, sys};
use std::ptr::{from_mut, null_mut};

#[test]
fn the_drivers_memory_calls_work_on_either_device() -> Result<(), DriverError> {
    let (_turn, stream, _) = start();
    let (mut buffer, raw) = (DeviceBuffer::<u32>::zeroed(&stream, 5)?, stream.cu_stream());
    unsafe {
        let spare = memory::malloc_sync(8)?;
        memory::memcpy_htod_sync(spare, [1u32, 2].as_ptr(), 8)?;
        sys::cuCtxSynchronize().result()?;
        sys::cuMemsetD32Async(buffer.cu_deviceptr(), 7, 2, raw).result()?;
        sys::cuMemcpyDtoDAsync_v2(buffer.cu_deviceptr() + 8, spare, 8, raw).result()?;
        sys::cuMemcpyHtoDAsync_v2(buffer.cu_deviceptr() + 16, [9u32].as_ptr().cast(), 4, raw).result()?;
        assert_eq!(sys::cuStreamSynchronize(raw), sys::cudaError_enum_CUDA_SUCCESS);
        memory::free_sync(spare)?;
    }
    assert!(stream.query()?);
    let mut pinned = PinnedHostBuffer::zeroed(stream.context(), 5)?;
    buffer.copy_to_pinned_host(&stream, &mut pinned)?;
    let copy = unsafe { DeviceBuffer::from_pinned_host(&stream, &pinned) }?;
    buffer.zero_async(&stream)?;
    assert_eq!(buffer.to_host_vec(&stream)?, [0; 5]);
    buffer.copy_from_device_async(&copy, &stream)?;
    assert_eq!(buffer.to_host_vec(&stream)?, [7, 7, 1, 2, 9]);
    Ok(())
}

#[test]
fn a_device_tells_its_limits() -> Result<(), DriverError> {
    let (_turn, stream, _) = start();
    let (context, mut lanes) = (stream.context(), 0);
    let limits = context.launch_limits()?;
    assert_eq!((limits.max_threads_per_block(), limits.max_block_dim()), (1024, (1024, 1024, 64)));
    assert_eq!((limits.max_grid_dim().1, limits.max_shared_memory_per_block()), (65535, 48 << 10));
    assert!(context.max_opt_in_shared_memory_per_block()? >= 64 << 10 && context.supports_cooperative_launch()?);
    let name = sys::CUdevice_attribute_enum_CU_DEVICE_ATTRIBUTE_WARP_SIZE;
    assert_eq!((unsafe { sys::cuDeviceGetAttribute(&mut lanes, name, context.cu_device()) }, lanes).result(), Ok(32));
    let range = context.stream_priority_range()?;
    assert_eq!(context.new_stream_with_priority(-1000)?.priority()?, range.greatest());
    assert_eq!(context.limit(ContextLimit::StackSize).is_ok(), !context.is_cpu());
    Ok(())
}

#[test]
fn a_context_keeps_its_settings_and_its_errors() -> Result<(), DriverError> {
    let (_turn, stream, _) = start();
    let context = stream.context();
    context.set_sync_policy(SyncPolicy::Yield)?;
    assert_eq!(context.sync_policy().ok(), (!context.is_cpu()).then_some(Some(SyncPolicy::Yield)));
    context.set_sync_policy(SyncPolicy::Auto)?;
    [700, 701].into_iter().for_each(|status| context.record_err::<()>(Err(DriverError::new(status))));
    assert_eq!((context.check_err(), context.check_err()), (Err(DriverError::new(700)), Ok(())));
    assert_eq!(CudaContext::raw_device(0)?, context.device().primary_context()?.cu_device());
    assert!(CudaContext::raw_device(999).is_err());
    assert!(std::panic::catch_unwind(|| stream.synchronize().is_ok()).unwrap());
    let (major, minor) = context.compute_capability()?;
    assert_eq!(unsafe { cuda_core::get_device_sm_name(context.cu_device()) }?, format!("sm_{major}{minor}"));
    let modules = cuda_core::embedded::embedded_modules_from_current_exe()?;
    modules.iter().find(|module| module.name() == "simt").unwrap().load(context).map(drop)
}

#[test]
fn a_contract_can_be_read_on_the_host() -> Result<(), LaunchContractError> {
    use cuda_core::launch::{BlockRequirement, DynamicSharedMemoryRequirement, LaunchConfig2D, LaunchContractSpec};
    fn spec<K: cuda_core::KernelLaunchContract>(_: &cuda_core::PreparedLaunch<K>) -> LaunchContractSpec {
        K::SPEC
    }
    let (_turn, stream, kernels) = start();
    let prepared = kernels.prepare_declared(LaunchConfig2D::new((1, 1), (8, 4), 64))?;
    let shared = DynamicSharedMemoryRequirement::Range { min_bytes: 64, max_bytes: 128, min_alignment: 16 };
    let expected = LaunchContractSpec::new("declared", BlockRequirement::Exact((8, 4, 1)), shared);
    assert_eq!(spec(&prepared), expected.with_cooperative().with_min_compute_capability(7, 5).with_u32_coordinates());
    match prepared.function().max_threads_per_block() {
        Ok(threads) => assert!(threads >= 32 && !stream.context().is_cpu()),
        Err(error) => assert_eq!(error.to_string(), "the CPU device has no registers or occupancy"),
    }
    prepared.validate_stream(&stream)
}

/// Writes the number of blocks in its cluster, plus `OFFSET`.
pub const PTX: &str = ".version 7.8\n.target sm_90\n.address_size 64
    .visible .global .u32 OFFSET = 10;
    .visible .entry count(.param .u64 out) {
        .reg .u32 %r<2>; .reg .u64 %address;
        ld.param.u64 %address, [out]; mov.u32 %r0, %cluster_nctarank; ld.global.u32 %r1, [OFFSET];
        add.u32 %r0, %r0, %r1; st.u32 [%address], %r0;
    }";

#[test]
fn code_from_elsewhere_runs_in_clusters_and_in_the_drivers_own_graphs() -> Result<(), DriverError> {
    let (_turn, stream, kernels) = start();
    let mode = sys::CUstreamCaptureMode_enum_CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
    if stream.context().is_cpu() {
        assert!(unsafe { stream.begin_capture(mode) }.unwrap_err().to_string().contains("`CudaStream::capture`"));
        return Ok(());
    }
    let (x, mut y) = (DeviceBuffer::from_host(&stream, &[1.0])?, DeviceBuffer::zeroed(&stream, 1)?);
    kernels.axpy_auto(&stream, 1.0, &x, &mut y)?;
    unsafe {
        stream.begin_capture(mode)?;
        kernels.axpy_auto(&stream, 2.0, &x, &mut y)?;
        let (graph, mut executable) = (stream.end_capture()?, null_mut());
        sys::cuGraphInstantiateWithFlags(&mut executable, graph, 0).result()?;
        (0..3).try_for_each(|_| sys::cuGraphLaunch(executable, stream.cu_stream()).result())?;
        assert_eq!(y.to_host_vec(&stream)?, [7.0]);
        sys::cuGraphExecDestroy(executable).result().and(sys::cuGraphDestroy(graph).result())?;
    }
    if !stream.context().supports_cluster_launch()? {
        return Ok(());
    }
    let module = stream.context().load_module_from_ptx_src(PTX)?;
    let (function, out) = (module.load_function("count")?, DeviceBuffer::<u32>::zeroed(&stream, 1)?);
    let (mut address, grid, one, pair) = (out.cu_deviceptr(), (4, 1, 1), (1, 1, 1), (2, 1, 1));
    let parameters = &mut [from_mut(&mut address).cast()];
    assert!(function.num_registers()? > 0 && function.max_active_blocks_per_multiprocessor(1024, 0)? == 2);
    assert!(
        function.max_active_clusters(grid, one, 0, pair)? > 0 && function.max_potential_cluster_size(grid, one, 0)? > 1
    );
    assert_eq!((function.required_cluster_dimensions()?, module.get_global("OFFSET")?.1), (None, 4));
    unsafe { cuda_core::launch_kernel_ex_on_stream(&function, grid, one, 0, pair, &stream, parameters) }?;
    assert_eq!(out.to_host_vec(&stream)?, [12]);
    unsafe { cuda_core::launch_kernel_cooperative_on_stream(&function, grid, one, 0, &stream, parameters) }?;
    assert_eq!(out.to_host_vec(&stream)?, [11]);
    unsafe { cuda_core::launch_kernel_ex_cooperative_on_stream(&function, grid, one, 0, grid, &stream, parameters) }?;
    assert_eq!(out.to_host_vec(&stream)?, [14]);
    unsafe { cuda_core::launch_kernel_on_stream(&function, grid, one, 0, &stream, parameters) }?;
    assert_eq!(out.to_host_vec(&stream)?, [11]);

    let offset = unsafe { ConstantHandle::from_raw(module.get_global("OFFSET")?.0) };
    offset.write_async_staged(&stream, Box::new(20u32.to_le_bytes().map(std::mem::MaybeUninit::new)))?;
    stream.synchronize()?;
    unsafe { cuda_core::launch_kernel_pdl(function.cu_function(), grid, one, 0, stream.cu_stream(), parameters) }?;
    assert_eq!(out.to_host_vec(&stream)?, [21]);
    for value in [30u32, 40] {
        // Dropping the first of these must not unload the module.
        let borrowed = unsafe { CudaModule::borrow_raw(module.cu_module().cast(), stream.context()) };
        let function = unsafe { CudaFunction::borrow_raw(function.cu_function().cast(), &borrowed) };
        unsafe { offset.write_blocking(&borrowed, value.to_le_bytes().as_ptr(), 4) }?;
        unsafe { cuda_core::launch_kernel_on_stream(&function, grid, one, 0, &stream, parameters) }?;
        assert_eq!(out.to_host_vec(&stream)?, [value + 1]);
    }
    Ok(())
}
