//! What the process keeps of each GPU: its limits, and the mailbox of its kernels.

use super::mailbox::{self, COUNTER_BYTES, MAILBOX_BYTES, Mailbox};
use super::{completion, graph, sys};
use crate::host::error::{DriverError, check, fetch, refused};
use crate::host::launch::shape::Shape;
use crate::host::lock;
use cudarc::driver::sys::{self as driver, CUdevice_attribute as Attribute};
use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, OnceLock, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

pub struct Gpu {
    pub context: Arc<cudarc::driver::CudaContext>,
    pub capability: u32,
    pub multiprocessors: u32,
    pub max_shared_bytes: u32,
    /// For our own writes. No graph is ever captured on it.
    side_stream: usize,
    mailbox: OnceLock<Mailbox>,
    /// Shared while work is enqueued. Whoever has it alone knows that no work is being added.
    gate: RwLock<()>,
}

static OPENED: Mutex<Vec<&'static Gpu>> = Mutex::new(Vec::new());

pub fn opened() -> Vec<&'static Gpu> {
    lock(&OPENED).clone()
}

impl Gpu {
    /// It is never closed, since its code may be part of a graph.
    pub fn of(context: &Arc<cudarc::driver::CudaContext>) -> Result<&'static Self, DriverError> {
        let mut opened = lock(&OPENED);
        if let Some(known) = opened.iter().find(|gpu| gpu.context.cu_ctx() == context.cu_ctx()) {
            return Ok(known);
        }
        let attribute = |name| context.attribute(name).map(|value| value as u32);
        let (major, minor) = context.compute_capability()?;
        if (major, minor) < (7, 5) {
            return Err(refused(format!("{} is sm_{major}{minor}, and Rutile needs sm_75 or newer", context.name()?)));
        }
        context.bind_to_thread()?;
        let non_blocking = driver::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        let gpu = Box::leak(Box::new(Self {
            context: context.clone(),
            capability: (10 * major + minor) as u32,
            multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            max_shared_bytes: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            side_stream: unsafe { fetch(|stream| driver::cuStreamCreate(stream, non_blocking)) }? as usize,
            mailbox: OnceLock::new(),
            gate: RwLock::new(()),
        }));
        opened.push(gpu);
        Ok(gpu)
    }

    #[inline]
    pub fn bind(&self) -> Result<(), DriverError> {
        let ours = self.context.cu_ctx();
        let current = unsafe { fetch(|context| driver::cuCtxGetCurrent(context)) }?;
        if current == ours { Ok(()) } else { check(unsafe { driver::cuCtxSetCurrent(ours) }) }
    }

    /// Held from ordering some work until it has been enqueued.
    #[inline]
    pub fn enter(&self) -> Result<RwLockReadGuard<'_, ()>, DriverError> {
        self.bind()?;
        Ok(self.gate.read().unwrap_or_else(PoisonError::into_inner))
    }

    pub fn enter_alone(&self) -> Result<RwLockWriteGuard<'_, ()>, DriverError> {
        self.bind()?;
        Ok(self.gate.write().unwrap_or_else(PoisonError::into_inner))
    }

    /// For work that must neither join nor spoil a graph that is being captured.
    pub fn aside<T>(&self, work: impl FnOnce() -> Result<T, DriverError>) -> Result<T, DriverError> {
        self.bind()?;
        let mut mode = driver::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        check(unsafe { driver::cuThreadExchangeStreamCaptureMode(&mut mode) })?;
        let result = work();
        check(unsafe { driver::cuThreadExchangeStreamCaptureMode(&mut mode) })?;
        result
    }

    /// # Safety
    /// `address` must have room for `data`, and no kernel may be using it.
    pub unsafe fn write(&self, address: u64, data: &[u8]) -> Result<(), DriverError> {
        let stream = self.side_stream as sys::CUstream;
        check(unsafe { driver::cuMemcpyHtoDAsync_v2(address, data.as_ptr().cast(), data.len(), stream) })?;
        check(unsafe { driver::cuStreamSynchronize(stream) })
    }

    /// Only loading calls this, and it has a lock of its own.
    pub fn mailbox(&self) -> Result<&Mailbox, DriverError> {
        if let Some(mailbox) = self.mailbox.get() {
            return Ok(mailbox);
        }
        let flags = driver::CU_MEMHOSTALLOC_PORTABLE | driver::CU_MEMHOSTALLOC_DEVICEMAP;
        let mailbox = unsafe {
            let counters = fetch(|address| driver::cuMemAlloc_v2(address, COUNTER_BYTES))?;
            self.write(counters, &[0; COUNTER_BYTES])?;
            let memory = fetch(|address| driver::cuMemHostAlloc(address, MAILBOX_BYTES, flags))?;
            memory.write_bytes(0, MAILBOX_BYTES);
            Mailbox::new(memory as u64, counters)
        };
        mailbox::collect_at_exit();
        Ok(self.mailbox.get_or_init(|| mailbox))
    }

    pub fn synchronize(&self) -> Result<(), DriverError> {
        self.bind()?;
        self.after_wait(unsafe { driver::cuCtxSynchronize() })
    }

    /// Shows what kernels have printed, and gives a panic in preference to the fault that it caused.
    pub fn after_wait(&self, status: driver::CUresult) -> Result<(), DriverError> {
        completion::release_finished();
        let Some(mailbox) = self.mailbox.get() else { return check(status) };
        mailbox.show_prints();
        if let Err(fault) = check(status) {
            return Err(mailbox.panic().map_or(fault, Into::into));
        }
        if mailbox.has_panic() || (mailbox.is_filling() && !graph::is_any_recording()) {
            self.collect()
        } else {
            Ok(())
        }
    }

    #[inline]
    pub fn has_panic(&self) -> bool {
        self.mailbox.get().is_some_and(Mailbox::has_panic)
    }

    /// Waits for the whole device, gives its panic, and empties the mailbox.
    #[cold]
    pub fn collect(&self) -> Result<(), DriverError> {
        let Some(mailbox) = self.mailbox.get() else { return Ok(()) };
        let _alone = self.enter_alone()?;
        let waited = check(unsafe { driver::cuCtxSynchronize() });
        let panic = mailbox.panic();
        if waited.is_ok() {
            let mut counters = [0u64; 3];
            check(unsafe { driver::cuMemcpyDtoH_v2(counters.as_mut_ptr().cast(), mailbox.counters, COUNTER_BYTES) })?;
            mailbox.empty(counters);
            unsafe { self.write(mailbox.counters, &[0; COUNTER_BYTES]) }?;
        }
        panic.map_or(waited, |panic| Err(panic.into()))
    }

    /// Loads PTX that ends with a zero, or a cubin.
    pub fn load_module(&self, image: &[u8], what: impl std::fmt::Display) -> Result<sys::CUmodule, DriverError> {
        use driver::CUjit_option::{CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES};
        let mut log = [0u8; 4096];
        let mut options = [CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
        let mut values = [log.as_mut_ptr().cast::<c_void>(), (log.len() - 1) as *mut c_void];
        let (image, options, values) = (image.as_ptr().cast(), options.as_mut_ptr(), values.as_mut_ptr());
        let loaded =
            self.aside(|| unsafe { fetch(|module| driver::cuModuleLoadDataEx(module, image, 2, options, values)) });
        loaded.map_err(|error| {
            let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
            let is_too_new = error.0 == sys::cudaError_enum_CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
            let cure = if is_too_new { "; the NVIDIA driver is too old for it, so update the driver" } else { "" };
            DriverError::with_message(error.0, format!("cannot load {what}: {error}{cure}\n{log}").trim())
        })
    }
}

/// A function of the driver, as it was in one version of CUDA. cudarc's names depend on the version that it is built for.
///
/// # Safety
/// `F` must be the function's type.
pub unsafe fn entry<F: Copy>(name: &CStr, version: i32) -> Result<F, DriverError> {
    let found = unsafe { fetch(|found| driver::cuGetProcAddress_v2(name.as_ptr(), found, version, 0, null_mut())) }?;
    if found.is_null() {
        return Err(DriverError::with_message(
            sys::cudaError_enum_CUDA_ERROR_NOT_FOUND,
            format!("the driver has no {name:?}"),
        ));
    }
    Ok(unsafe { std::mem::transmute_copy(&found) })
}

/// Gives `work` the driver's form of a launch.
#[inline]
pub fn configured<T>(shape: &Shape, stream: sys::CUstream, work: impl FnOnce(&driver::CUlaunchConfig) -> T) -> T {
    configured_with(shape, shape.is_paired.then_some((2, 1, 1)), false, stream, work)
}

/// The same, in any clusters. A dependent launch may start before the one that it follows has ended.
#[inline]
pub fn configured_with<T>(
    shape: &Shape,
    cluster: Option<(u32, u32, u32)>,
    is_dependent: bool,
    stream: sys::CUstream,
    work: impl FnOnce(&driver::CUlaunchConfig) -> T,
) -> T {
    use driver::CUlaunchAttributeID::*;
    let wanted = [
        cluster.map(|sizes| (CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, sizes)),
        shape.is_cooperative.then_some((CU_LAUNCH_ATTRIBUTE_COOPERATIVE, (1, 0, 0))),
        is_dependent.then_some((CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, (1, 0, 0))),
    ];
    let (mut attributes, mut count): ([driver::CUlaunchAttribute; 3], _) = (unsafe { std::mem::zeroed() }, 0);
    for (attribute, (id, words)) in attributes.iter_mut().zip(wanted.into_iter().flatten()) {
        // The value is a union, in which a flag has the place of a cluster's first size.
        let value = &mut attribute.value;
        (attribute.id, (value.clusterDim.x, value.clusterDim.y, value.clusterDim.z)) = (id, words);
        count += 1;
    }
    let ([x, y, z], block) = (shape.grid, shape.block);
    work(&driver::CUlaunchConfig {
        gridDimX: x,
        gridDimY: y,
        gridDimZ: z,
        blockDimX: block[0],
        blockDimY: block[1],
        blockDimZ: block[2],
        sharedMemBytes: shape.shared_bytes,
        hStream: stream,
        attrs: attributes.as_mut_ptr(),
        numAttrs: count,
    })
}
