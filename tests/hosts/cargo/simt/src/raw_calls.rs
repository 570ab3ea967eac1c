//! Calls the functions under `sys`, whose signatures are written out by hand. Those that need a GPU are left out elsewhere.

use crate::tests::start;
use cuda_core::sys::*;
use cuda_core::{DriverError, IntoResult};
use std::ffi::{CStr, CString};
use std::ptr::{from_mut, null_mut};

type Outcome = Result<(), DriverError>;

/// Makes calls that must succeed.
macro_rules! calls {
    ($($call:expr;)*) => { $(assert_eq!(unsafe { $call }, cudaError_enum_CUDA_SUCCESS, stringify!($call));)* };
}

/// Gives what a call writes to its first argument.
macro_rules! answer {
    ($function:ident($($argument:expr),*)) => {{
        let mut found = Default::default();
        calls!($function(&mut found, $($argument),*););
        found
    }};
}

#[test]
fn memory_is_allocated_filled_and_copied() {
    let (_turn, stream, _) = start();
    let raw = stream.cu_stream();
    let (a, b) = (answer!(cuMemAlloc_v2(16)), answer!(cuMemAllocAsync(16, raw)));
    let managed = answer!(cuMemAllocManaged(16, CUmemAttach_flags_enum_CU_MEM_ATTACH_GLOBAL));
    let (pinned, mapped) = (answer!(cuMemAllocHost_v2(16)), answer!(cuMemHostAlloc(16, CU_MEMHOSTALLOC_DEVICEMAP)));
    let (alias, mut own) = (answer!(cuMemHostGetDevicePointer_v2(mapped, 0)), vec![9u8; 16]);
    calls! {
        cuMemHostRegister_v2(own.as_mut_ptr().cast(), 16, 0);
        cuMemcpyHtoD_v2(a, own.as_ptr().cast(), 16);
        cuMemsetD8_v2(a, 1, 2);
        cuMemsetD16_v2(a + 2, 0x0302, 1);
        cuMemsetD32_v2(a + 4, 0x0706_0504, 1);
        cuCtxSynchronize();
        cuMemsetD8Async(a + 8, 8, 2, raw);
        cuMemsetD16Async(a + 10, 0x0b0a, 2, raw);
        cuMemcpyAsync(b, a, 16, raw);
        cuMemcpyDtoHAsync_v2(pinned, b, 16, raw);
        cuStreamSynchronize(raw);
        cuStreamQuery(raw);
        cuMemcpy(managed, pinned as _, 16);
        cuMemcpyDtoD_v2(alias, managed, 16);
        cuMemcpyDtoH_v2(own.as_mut_ptr().cast(), alias, 16);
        cuCtxSynchronize();
        cuMemHostUnregister(own.as_mut_ptr().cast());
        cuMemFree_v2(a);
        cuMemFreeAsync(b, raw);
        cuMemFree_v2(managed);
        cuMemFreeHost(pinned);
        cuMemFreeHost(mapped);
    }
    assert_eq!(own, [1, 1, 2, 3, 4, 5, 6, 7, 8, 8, 10, 11, 10, 11, 9, 9]);
}

#[test]
fn a_gpu_and_its_context_describe_themselves() -> Outcome {
    let (_turn, stream, _) = start();
    let context = stream.context();
    calls!(cuInit(0); cuCtxSetCurrent(context.cu_ctx()););
    let (device, ours) = (answer!(cuDeviceGet(0)), context.cu_ctx());
    assert_eq!(answer!(cuDeviceGetCount()) as usize, cuda_core::CudaContext::device_count()?);
    if context.is_cpu() {
        assert_eq!(unsafe { cuDriverGetVersion(&mut 0) }, cudaError_enum_CUDA_ERROR_NOT_SUPPORTED);
        return Ok(());
    }
    let (mut name, mut meaning, mut model, mut total, mut greatest) = (c"".as_ptr(), c"".as_ptr(), [0; 256], 0, 0);
    calls!(cuGetErrorName(2, &mut name); cuGetErrorString(2, &mut meaning); cuDeviceGetName(model.as_mut_ptr(), 256, device););
    let texts = [name, meaning, model.as_ptr()].map(|text| unsafe { CStr::from_ptr(text) }.to_str().unwrap());
    assert_eq!(texts, ["CUDA_ERROR_OUT_OF_MEMORY", "out of memory", &context.name()?]);
    assert!(answer!(cuDriverGetVersion()) >= 12000 && unsafe { cuda_core::api_version(ours) }? >= 3000);
    assert!(answer!(cuMemGetInfo_v2(&mut total)) <= total && total == answer!(cuDeviceTotalMem_v2(device)));
    assert_eq!((answer!(cuDeviceCanAccessPeer(device, device)), answer!(cuCtxGetDevice())), (0, device));
    calls!(cuCtxPushCurrent_v2(ours););
    let contexts =
        [answer!(cuCtxGetCurrent()), answer!(cuCtxPopCurrent_v2()), answer!(cuDevicePrimaryCtxRetain(device))];
    assert_eq!(contexts, [ours; 3]);
    calls!(cuDevicePrimaryCtxRelease_v2(device); cuProfilerStart(); cuProfilerStop(););
    assert!(unsafe {
        cuCtxEnablePeerAccess(ours, 0).result().is_err() && cuCtxDisablePeerAccess(ours).result().is_err()
    });
    let (address, mut bytes) = (answer!(cuMemAlloc_v2(512)), 0);
    assert_eq!((answer!(cuMemGetAddressRange_v2(&mut bytes, address + 9)), bytes), (address, 512));
    calls!(cuMemFree_v2(address););
    let stack = answer!(cuCtxGetLimit(CUlimit_enum_CU_LIMIT_STACK_SIZE));
    calls!(cuCtxSetLimit(CUlimit_enum_CU_LIMIT_STACK_SIZE, stack + 16););
    assert_eq!(context.stack_size()?, stack + 16);
    assert_eq!(answer!(cuCtxGetStreamPriorityRange(&mut greatest)), context.stream_priority_range()?.least());
    let urgent = answer!(cuStreamCreateWithPriority(0, greatest));
    let mut priority = 1;
    calls!(cuStreamGetPriority(urgent, &mut priority); cuStreamDestroy_v2(urgent););
    assert_eq!(priority, greatest);
    Ok(())
}

#[test]
fn a_gpu_loads_records_launches_and_times() -> Outcome {
    let (_turn, stream, _) = start();
    if stream.context().is_cpu() || !stream.context().supports_cluster_launch()? {
        return Ok(());
    }
    let (text, file) =
        (CString::new(crate::driver::PTX).unwrap(), std::env::temp_dir().join(format!("{}.ptx", std::process::id())));
    std::fs::write(&file, crate::driver::PTX).unwrap();
    let path = CString::new(file.to_str().unwrap()).unwrap();
    let (module, from_file) = (answer!(cuModuleLoadData(text.as_ptr().cast())), answer!(cuModuleLoad(path.as_ptr())));
    std::fs::remove_file(file).unwrap();
    let (function, mut bytes) = (answer!(cuModuleGetFunction(module, c"count".as_ptr())), 0);
    let mut address = answer!(cuModuleGetGlobal_v2(&mut bytes, module, c"OFFSET".as_ptr()));
    let (raw, parameters) =
        (answer!(cuStreamCreate(CUstream_flags_enum_CU_STREAM_NON_BLOCKING)), &mut [from_mut(&mut address).cast()]);
    let (shared, mut status) = (CUfunction_attribute_enum_CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 0);
    let (mut graph, mut nodes, mut result) = (null_mut(), 0, 0u32);
    calls! {
        cuFuncSetAttribute(function, shared, 50_000);
        cuStreamBeginCapture_v2(raw, CUstreamCaptureMode_enum_CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
        cuStreamIsCapturing(raw, &mut status);
        cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 50_000, raw, parameters.as_mut_ptr(), null_mut());
        cuStreamEndCapture(raw, &mut graph);
        cuGraphGetNodes(graph, null_mut(), &mut nodes);
    }
    assert_eq!((bytes, status, nodes, answer!(cuFuncGetAttribute(shared, function))), (4, 1, 1, 50_000));
    let (executable, before, after) =
        (answer!(cuGraphInstantiateWithFlags(graph, 0)), answer!(cuEventCreate(0)), answer!(cuEventCreate(0)));
    calls! {
        cuGraphUpload(executable, raw);
        cuEventRecord(before, raw);
        cuGraphLaunch(executable, raw);
        cuGraphLaunch(executable, raw);
        cuEventRecord(after, raw);
        cuStreamWaitEvent(stream.cu_stream(), after, 0);
        cuMemcpyDtoHAsync_v2(from_mut(&mut result).cast(), address, 4, stream.cu_stream());
        cuStreamSynchronize(stream.cu_stream());
        cuEventSynchronize(after);
        cuEventQuery(before);
    }
    assert!(result == 12 && answer!(cuEventElapsedTime(before, after)) > 0.0);
    assert!(answer!(cuDriverGetVersion()) < 12080 || answer!(cuEventElapsedTime_v2(before, after)) > 0.0);
    calls! {
        cuEventDestroy_v2(before);
        cuEventDestroy_v2(after);
        cuGraphExecDestroy(executable);
        cuGraphDestroy(graph);
        cuStreamDestroy_v2(raw);
        cuModuleUnload(module);
        cuModuleUnload(from_file);
    }
    Ok(())
}
