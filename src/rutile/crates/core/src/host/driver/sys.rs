//! The driver's API. What programs commonly name is spelt as bindgen would, with integers for its enumerations, and
//! memory calls among those work on both devices. All the rest is cudarc's, and needs a GPU.
#![allow(non_upper_case_globals, non_camel_case_types, non_snake_case)]

use super::context::{self, CudaContext};
use super::functions::{allocate, copy, fill, find, free, functions, is_cpu_stream, model};
use cuda_macros::each;
use cudarc::driver::sys as driver;
pub use driver::*;
use std::ffi::{c_char, c_int, c_uint, c_void};

pub type CUresult = u32;
pub type CUdevice_attribute = u32;
pub type CUevent_flags = u32;
pub type CUfunction_attribute = u32;
pub type CUlimit = u32;
pub type CUmemAttach_flags = u32;
pub type CUstream_flags = u32;
pub type CUstreamCaptureMode = u32;
pub type CUstreamCaptureStatus = u32;
pub type CUtensorMapDataType = u32;
pub type CUtensorMapInterleave = u32;
pub type CUtensorMapSwizzle = u32;
pub type CUtensorMapL2promotion = u32;
pub type CUtensorMapFloatOOBfill = u32;

pub const cudaError_enum_CUDA_SUCCESS: CUresult = 0;

macro_rules! statuses {
    ($($name:ident)*) => {
        each!(name in [$($name),*] =>
            pub const @[cudaError_enum_CUDA_ERROR_ @name]: CUresult = driver::CUresult::@[CUDA_ERROR_ @name] as _;
        );

        pub(crate) fn status_name(status: CUresult) -> Option<&'static str> {
            each!(name in [$($name),*] =>
                if status == @[cudaError_enum_CUDA_ERROR_ @name] { return Some(stringify!(@name)) }
            );
            None
        }
    };
}
statuses!(INVALID_VALUE OUT_OF_MEMORY NOT_INITIALIZED DEINITIALIZED NO_DEVICE INVALID_DEVICE INVALID_IMAGE
    INVALID_CONTEXT NO_BINARY_FOR_GPU INVALID_PTX UNSUPPORTED_PTX_VERSION FILE_NOT_FOUND SHARED_OBJECT_INIT_FAILED
    INVALID_HANDLE NOT_FOUND NOT_READY ILLEGAL_ADDRESS LAUNCH_OUT_OF_RESOURCES LAUNCH_TIMEOUT ASSERT
    ILLEGAL_INSTRUCTION MISALIGNED_ADDRESS LAUNCH_FAILED COOPERATIVE_LAUNCH_TOO_LARGE NOT_PERMITTED NOT_SUPPORTED
    SYSTEM_DRIVER_MISMATCH STREAM_CAPTURE_UNSUPPORTED STREAM_CAPTURE_INVALIDATED UNSUPPORTED_LIMIT
    ALREADY_MAPPED NOT_MAPPED PEER_ACCESS_UNSUPPORTED PEER_ACCESS_ALREADY_ENABLED PEER_ACCESS_NOT_ENABLED ILLEGAL_STATE
    CONTEXT_IS_DESTROYED PRIMARY_CONTEXT_ACTIVE HOST_MEMORY_ALREADY_REGISTERED SYSTEM_NOT_READY UNKNOWN);

macro_rules! constants {
    ($($kind:ident $prefix:ident [$($name:ident)*];)*) => {$(
        each!(name in [$($name),*] =>
            pub const @[$kind _enum_ $prefix @name]: $kind = driver::$kind::@[$prefix @name] as _;
        );
    )*};
}
constants! {
    CUdevice_attribute CU_DEVICE_ATTRIBUTE_ [
        MAX_THREADS_PER_BLOCK MAX_BLOCK_DIM_X MAX_BLOCK_DIM_Y MAX_BLOCK_DIM_Z MAX_GRID_DIM_X MAX_GRID_DIM_Y MAX_GRID_DIM_Z
        MAX_SHARED_MEMORY_PER_BLOCK MAX_SHARED_MEMORY_PER_BLOCK_OPTIN MAX_SHARED_MEMORY_PER_MULTIPROCESSOR
        TOTAL_CONSTANT_MEMORY WARP_SIZE MAX_REGISTERS_PER_BLOCK MAX_REGISTERS_PER_MULTIPROCESSOR MULTIPROCESSOR_COUNT
        MAX_THREADS_PER_MULTIPROCESSOR MAX_BLOCKS_PER_MULTIPROCESSOR CLOCK_RATE MEMORY_CLOCK_RATE GLOBAL_MEMORY_BUS_WIDTH
        L2_CACHE_SIZE COMPUTE_CAPABILITY_MAJOR COMPUTE_CAPABILITY_MINOR INTEGRATED ECC_ENABLED PCI_BUS_ID PCI_DEVICE_ID
        PCI_DOMAIN_ID ASYNC_ENGINE_COUNT CONCURRENT_KERNELS UNIFIED_ADDRESSING CAN_MAP_HOST_MEMORY MANAGED_MEMORY
        CONCURRENT_MANAGED_ACCESS PAGEABLE_MEMORY_ACCESS MEMORY_POOLS_SUPPORTED COOPERATIVE_LAUNCH CLUSTER_LAUNCH
    ];
    CUfunction_attribute CU_FUNC_ATTRIBUTE_ [
        MAX_THREADS_PER_BLOCK SHARED_SIZE_BYTES CONST_SIZE_BYTES LOCAL_SIZE_BYTES NUM_REGS PTX_VERSION BINARY_VERSION
        MAX_DYNAMIC_SHARED_SIZE_BYTES PREFERRED_SHARED_MEMORY_CARVEOUT REQUIRED_CLUSTER_WIDTH REQUIRED_CLUSTER_HEIGHT
        REQUIRED_CLUSTER_DEPTH NON_PORTABLE_CLUSTER_SIZE_ALLOWED
    ];
    CUlimit CU_LIMIT_ [STACK_SIZE PRINTF_FIFO_SIZE MALLOC_HEAP_SIZE MAX_L2_FETCH_GRANULARITY PERSISTING_L2_CACHE_SIZE];
    CUmemAttach_flags CU_MEM_ATTACH_ [GLOBAL HOST SINGLE];
    CUstream_flags CU_STREAM_ [DEFAULT NON_BLOCKING];
    CUstreamCaptureMode CU_STREAM_CAPTURE_MODE_ [GLOBAL THREAD_LOCAL RELAXED];
    CUstreamCaptureStatus CU_STREAM_CAPTURE_STATUS_ [NONE ACTIVE INVALIDATED];
    CUevent_flags CU_EVENT_ [DEFAULT BLOCKING_SYNC DISABLE_TIMING INTERPROCESS];
    CUtensorMapDataType CU_TENSOR_MAP_DATA_TYPE_
        [UINT8 UINT16 UINT32 INT32 UINT64 INT64 FLOAT16 FLOAT32 FLOAT64 BFLOAT16 FLOAT32_FTZ TFLOAT32 TFLOAT32_FTZ];
    CUtensorMapInterleave CU_TENSOR_MAP_ [INTERLEAVE_NONE INTERLEAVE_16B INTERLEAVE_32B];
    CUtensorMapSwizzle CU_TENSOR_MAP_ [SWIZZLE_NONE SWIZZLE_32B SWIZZLE_64B SWIZZLE_128B];
    CUtensorMapL2promotion CU_TENSOR_MAP_L2_PROMOTION_ [NONE L2_64B L2_128B L2_256B];
    CUtensorMapFloatOOBfill CU_TENSOR_MAP_FLOAT_OOB_FILL_ [NONE NAN_REQUEST_ZERO_FMA];
}

/// How TMA moves boxes of an array.
#[repr(C, align(64))]
#[derive(Clone, Copy, Debug)]
pub struct CUtensorMap {
    pub opaque: [u64; 16],
}

functions! {
    cuInit(flags: c_uint) => Ok(());
    cuDriverGetVersion(version: *mut c_int);
    cuGetErrorName(status: CUresult, text: *mut *const c_char);
    cuGetErrorString(status: CUresult, text: *mut *const c_char);

    cuDeviceGet(device: *mut CUdevice, ordinal: c_int) => CudaContext::new(ordinal as usize).map(|_| device.write(0));
    cuDeviceGetCount(count: *mut c_int) => CudaContext::device_count().map(|found| count.write(found as _));
    cuDeviceGetName(name: *mut c_char, length: c_int, device: CUdevice);
    cuDeviceGetAttribute(value: *mut c_int, name: CUdevice_attribute, device: CUdevice)
        => super::queries::cpu_attribute(name).map(|found| value.write(found as _));
    cuDeviceTotalMem_v2(bytes: *mut usize, device: CUdevice);
    cuDeviceCanAccessPeer(answer: *mut c_int, device: CUdevice, peer: CUdevice);
    cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);
    cuDevicePrimaryCtxRelease_v2(device: CUdevice);

    cuCtxGetCurrent(context: *mut CUcontext);
    cuCtxSetCurrent(context: CUcontext) => Ok(());
    cuCtxPushCurrent_v2(context: CUcontext);
    cuCtxPopCurrent_v2(context: *mut CUcontext);
    cuCtxGetDevice(device: *mut CUdevice);
    cuCtxGetApiVersion(context: CUcontext, version: *mut c_uint);
    cuCtxGetLimit(value: *mut usize, limit: CUlimit);
    cuCtxSetLimit(limit: CUlimit, value: usize);
    cuCtxGetStreamPriorityRange(least: *mut c_int, greatest: *mut c_int);
    cuCtxEnablePeerAccess(peer: CUcontext, flags: c_uint);
    cuCtxDisablePeerAccess(peer: CUcontext);
    cuCtxSynchronize() => Ok(());

    cuMemGetInfo_v2(free: *mut usize, total: *mut usize);
    cuMemGetAddressRange_v2(base: *mut CUdeviceptr, bytes: *mut usize, address: CUdeviceptr);
    cuMemAlloc_v2(address: *mut CUdeviceptr, bytes: usize) => allocate(address, bytes);
    cuMemAllocAsync(address: *mut CUdeviceptr, bytes: usize, stream: CUstream) => allocate(address, bytes);
    cuMemAllocManaged(address: *mut CUdeviceptr, bytes: usize, flags: c_uint) => allocate(address, bytes);
    cuMemAllocHost_v2(address: *mut *mut c_void, bytes: usize) => allocate(address.cast(), bytes);
    cuMemHostAlloc(address: *mut *mut c_void, bytes: usize, flags: c_uint) => allocate(address.cast(), bytes);
    cuMemFree_v2(address: CUdeviceptr) => free(address);
    cuMemFreeAsync(address: CUdeviceptr, stream: CUstream) => free(address);
    cuMemFreeHost(address: *mut c_void) => free(address as _);
    cuMemHostRegister_v2(address: *mut c_void, bytes: usize, flags: c_uint) => Ok(());
    cuMemHostUnregister(address: *mut c_void) => Ok(());
    cuMemHostGetDevicePointer_v2(device: *mut CUdeviceptr, host: *mut c_void, flags: c_uint)
        => copy(device as _, &raw const host as _, 8);

    cuMemcpy(to: CUdeviceptr, from: CUdeviceptr, bytes: usize) => copy(to, from, bytes);
    cuMemcpyAsync(to: CUdeviceptr, from: CUdeviceptr, bytes: usize, stream: CUstream) => copy(to, from, bytes);
    cuMemcpyDtoD_v2(to: CUdeviceptr, from: CUdeviceptr, bytes: usize) => copy(to, from, bytes);
    cuMemcpyDtoDAsync_v2(to: CUdeviceptr, from: CUdeviceptr, bytes: usize, stream: CUstream) => copy(to, from, bytes);
    cuMemcpyDtoH_v2(to: *mut c_void, from: CUdeviceptr, bytes: usize) => copy(to as _, from, bytes);
    cuMemcpyDtoHAsync_v2(to: *mut c_void, from: CUdeviceptr, bytes: usize, stream: CUstream) => copy(to as _, from, bytes);
    cuMemcpyHtoD_v2(to: CUdeviceptr, from: *const c_void, bytes: usize) => copy(to, from as _, bytes);
    cuMemcpyHtoDAsync_v2(to: CUdeviceptr, from: *const c_void, bytes: usize, stream: CUstream) => copy(to, from as _, bytes);
    cuMemsetD8_v2(to: CUdeviceptr, value: u8, count: usize) => fill(to, value, count);
    cuMemsetD16_v2(to: CUdeviceptr, value: u16, count: usize) => fill(to, value, count);
    cuMemsetD32_v2(to: CUdeviceptr, value: u32, count: usize) => fill(to, value, count);
    cuMemsetD8Async(to: CUdeviceptr, value: u8, count: usize, stream: CUstream) => fill(to, value, count);
    cuMemsetD16Async(to: CUdeviceptr, value: u16, count: usize, stream: CUstream) => fill(to, value, count);
    cuMemsetD32Async(to: CUdeviceptr, value: u32, count: usize, stream: CUstream) => fill(to, value, count);

    cuStreamCreate(stream: *mut CUstream, flags: c_uint);
    cuStreamCreateWithPriority(stream: *mut CUstream, flags: c_uint, priority: c_int);
    cuStreamDestroy_v2(stream: CUstream);
    cuStreamGetPriority(stream: CUstream, priority: *mut c_int);
    cuStreamQuery(stream: CUstream) => Ok(());
    cuStreamSynchronize(stream: CUstream) => Ok(());
    cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: c_uint) => Ok(());
    cuStreamBeginCapture_v2(stream: CUstream, mode: CUstreamCaptureMode);
    cuStreamIsCapturing(stream: CUstream, status: *mut CUstreamCaptureStatus);
    cuStreamEndCapture(stream: CUstream, graph: *mut CUgraph);

    cuGraphInstantiateWithFlags(executable: *mut CUgraphExec, graph: CUgraph, flags: u64);
    cuGraphUpload(executable: CUgraphExec, stream: CUstream);
    cuGraphLaunch(executable: CUgraphExec, stream: CUstream);
    cuGraphGetNodes(graph: CUgraph, nodes: *mut CUgraphNode, count: *mut usize);
    cuGraphExecDestroy(executable: CUgraphExec);
    cuGraphDestroy(graph: CUgraph);

    cuEventCreate(event: *mut CUevent, flags: c_uint);
    cuEventRecord(event: CUevent, stream: CUstream);
    cuEventQuery(event: CUevent);
    cuEventSynchronize(event: CUevent);
    cuEventElapsedTime(milliseconds: *mut f32, start: CUevent, end: CUevent);
    cuEventElapsedTime_v2(milliseconds: *mut f32, start: CUevent, end: CUevent);
    cuEventDestroy_v2(event: CUevent);

    cuModuleLoad(module: *mut CUmodule, path: *const c_char);
    cuModuleLoadData(module: *mut CUmodule, image: *const c_void);
    cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char);
    cuModuleGetGlobal_v2(address: *mut CUdeviceptr, bytes: *mut usize, module: CUmodule, name: *const c_char);
    cuModuleUnload(module: CUmodule);
    cuFuncGetAttribute(value: *mut c_int, name: CUfunction_attribute, function: CUfunction);
    cuFuncSetAttribute(function: CUfunction, name: CUfunction_attribute, value: c_int);
    cuOccupancyMaxActiveBlocksPerMultiprocessor(blocks: *mut c_int, function: CUfunction, threads: c_int, shared: usize);
    cuLaunchKernel(
        function: CUfunction, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint, block_x: c_uint, block_y: c_uint,
        block_z: c_uint, shared: c_uint, stream: CUstream, parameters: *mut *mut c_void, extra: *mut *mut c_void
    );
    cuProfilerStart() => Ok(());
    cuProfilerStop() => Ok(());
}

pub(crate) type Encode = unsafe extern "C" fn(
    *mut CUtensorMap,
    u32,
    u32,
    *mut c_void,
    *const u64,
    *const u64,
    *const u32,
    *const u32,
    u32,
    u32,
    u32,
    u32,
) -> CUresult;

/// Encodes a descriptor for the device that [`CudaContext::new`] opens.
///
/// # Safety
/// `map` must be writable. `strides` has `rank - 1` items, and the other arrays have `rank`.
#[allow(clippy::too_many_arguments)]
pub unsafe fn cuTensorMapEncodeTiled(
    map: *mut CUtensorMap,
    element: CUtensorMapDataType,
    rank: u32,
    address: *mut c_void,
    extents: *const u64,
    strides: *const u64,
    sizes: *const u32,
    steps: *const u32,
    interleave: CUtensorMapInterleave,
    swizzle: CUtensorMapSwizzle,
    promotion: CUtensorMapL2promotion,
    fill: CUtensorMapFloatOOBfill,
) -> CUresult {
    match context::uses_gpu() {
        Err(error) => error.0,
        Ok(true) => match unsafe { super::gpu::entry::<Encode>(c"cuTensorMapEncodeTiled", 12000) } {
            Ok(encode) => unsafe {
                encode(
                    map, element, rank, address, extents, strides, sizes, steps, interleave, swizzle, promotion, fill,
                )
            },
            Err(error) => error.0,
        },
        Ok(false) if !(1..=5).contains(&rank) || element > 12 || swizzle > 3 => cudaError_enum_CUDA_ERROR_INVALID_VALUE,
        Ok(false) => unsafe {
            let rank = rank as usize;
            if interleave != 0 || fill != 0 || std::slice::from_raw_parts(steps, rank).iter().any(|&step| step != 1) {
                return cudaError_enum_CUDA_ERROR_NOT_SUPPORTED;
            }
            let element_bytes = [1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4][element as usize];
            let strides: Vec<u64> = [element_bytes].into_iter().chain((1..rank).map(|k| *strides.add(k - 1))).collect();
            let (extents, sizes) = (std::slice::from_raw_parts(extents, rank), std::slice::from_raw_parts(sizes, rank));
            let swizzle = [0, 32, 64, 128][swizzle as usize];
            map.write(super::cpu::descriptor(address as u64, extents, &strides, sizes, swizzle));
            cudaError_enum_CUDA_SUCCESS
        },
    }
}
