//! Each device's context and pool of streams, which are made on first use and shared by all threads.

use crate::error::DeviceError;
use crate::scheduling_policies::{SchedulingPolicy, StreamPoolRoundRobin};
use cuda_core::{CudaContext, CudaModule, CudaStream};
use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

const POOL_STREAMS: usize = 4;

#[derive(Clone)]
struct Opened {
    context: Arc<CudaContext>,
    policy: Arc<dyn SchedulingPolicy>,
}

thread_local! {
    static DEFAULT_DEVICE: Cell<usize> = const { Cell::new(0) };
}

fn open(device_id: usize) -> Result<Opened, DeviceError> {
    static OPENED: Mutex<BTreeMap<usize, Opened>> = Mutex::new(BTreeMap::new());
    let mut all = OPENED.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(opened) = all.get(&device_id) {
        return Ok(opened.clone());
    }
    let context = CudaContext::new(device_id)?;
    let policy = Arc::new(StreamPoolRoundRobin::new(&context, POOL_STREAMS)?);
    Ok(all.entry(device_id).or_insert(Opened { context, policy }).clone())
}

/// Opens this thread's default device. The others open when they are first used, whatever `_count` says.
pub fn init_device_contexts(default_device: usize, _count: usize) -> Result<(), DeviceError> {
    open(default_device)?;
    set_default_device(default_device);
    Ok(())
}

/// Opens the first device, and makes it this thread's default.
pub fn init_device_contexts_default() -> Result<(), DeviceError> {
    init_device_contexts(0, 1)
}

/// Where this thread runs the operations that are tied to no device. It starts as 0.
pub fn get_default_device() -> usize {
    DEFAULT_DEVICE.get()
}

pub fn set_default_device(device_id: usize) {
    DEFAULT_DEVICE.set(device_id);
}

pub fn with_cuda_context<R>(device_id: usize, f: impl FnOnce(&Arc<CudaContext>) -> R) -> Result<R, DeviceError> {
    let context = open(device_id)?.context;
    context.bind_to_thread()?;
    Ok(f(&context))
}

pub use with_cuda_context as with_device;

pub fn global_policy(device_id: usize) -> Result<Arc<dyn SchedulingPolicy>, DeviceError> {
    Ok(open(device_id)?.policy)
}

pub fn with_device_policy<R>(
    device_id: usize,
    f: impl FnOnce(&Arc<dyn SchedulingPolicy>) -> R,
) -> Result<R, DeviceError> {
    Ok(f(&global_policy(device_id)?))
}

pub fn with_default_device_policy<R>(f: impl FnOnce(&Arc<dyn SchedulingPolicy>) -> R) -> Result<R, DeviceError> {
    with_device_policy(get_default_device(), f)
}

pub fn load_module_from_ptx(ptx: &str, device_id: usize) -> Result<Arc<CudaModule>, DeviceError> {
    Ok(open(device_id)?.context.load_module_from_ptx_src(ptx)?)
}

pub fn load_module_from_file(path: &str, device_id: usize) -> Result<Arc<CudaModule>, DeviceError> {
    Ok(open(device_id)?.context.load_module_from_file(path)?)
}

pub(crate) fn next_stream(device_id: Option<usize>) -> Result<Arc<CudaStream>, DeviceError> {
    global_policy(device_id.unwrap_or_else(get_default_device))?.next_stream()
}
