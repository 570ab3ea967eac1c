//! Each device's context and pool of streams, which are made on first use and shared by all threads.

use crate::error::{DeviceError, device_assert};
use crate::scheduling_policies::{SchedulingPolicy, StreamPoolRoundRobin};
use cuda_core::{CudaContext, CudaModule, CudaStream, MemPool};
use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub const DEFAULT_DEVICE_ID: usize = 0;
pub const DEFAULT_NUM_DEVICES: usize = 1;
pub const DEFAULT_ROUND_ROBIN_STREAM_POOL_SIZE: usize = 4;

/// A device, with the policy that gives its operations their streams.
#[derive(Clone)]
pub struct AsyncDeviceContext {
    context: Arc<CudaContext>,
    policy: Arc<dyn SchedulingPolicy>,
}

impl AsyncDeviceContext {
    fn with_default_policy(device_id: usize) -> Result<Self, DeviceError> {
        let context = CudaContext::new(device_id)?;
        Ok(Self {
            policy: Arc::new(StreamPoolRoundRobin::new(&context, DEFAULT_ROUND_ROBIN_STREAM_POOL_SIZE)?),
            context,
        })
    }
}

thread_local! {
    static DEFAULT_DEVICE: Cell<usize> = const { Cell::new(DEFAULT_DEVICE_ID) };
    static POOLS: RefCell<BTreeMap<usize, Arc<MemPool>>> = const { RefCell::new(BTreeMap::new()) };
}

fn opened() -> MutexGuard<'static, BTreeMap<usize, AsyncDeviceContext>> {
    static OPENED: Mutex<BTreeMap<usize, AsyncDeviceContext>> = Mutex::new(BTreeMap::new());
    OPENED.lock().unwrap_or_else(PoisonError::into_inner)
}

fn open(device_id: usize) -> Result<AsyncDeviceContext, DeviceError> {
    let mut all = opened();
    if let Some(known) = all.get(&device_id) {
        return Ok(known.clone());
    }
    Ok(all.entry(device_id).or_insert(AsyncDeviceContext::with_default_policy(device_id)?).clone())
}

pub fn new_device_context(
    device_id: usize,
    policy: Arc<dyn SchedulingPolicy>,
) -> Result<AsyncDeviceContext, DeviceError> {
    Ok(AsyncDeviceContext { context: CudaContext::new(device_id)?, policy })
}

/// Adds a device to a table of your own. Fails if the table has it.
pub fn init_device(
    table: &mut HashMap<usize, AsyncDeviceContext>,
    device_id: usize,
    policy: Arc<dyn SchedulingPolicy>,
) -> Result<(), DeviceError> {
    device_assert(device_id, !table.contains_key(&device_id), "it is in the table already")?;
    table.insert(device_id, new_device_context(device_id, policy)?);
    Ok(())
}

/// As [`init_device`], with a new pool of streams.
pub fn init_with_default_policy(
    table: &mut HashMap<usize, AsyncDeviceContext>,
    device_id: usize,
) -> Result<(), DeviceError> {
    init_device(table, device_id, AsyncDeviceContext::with_default_policy(device_id)?.policy)
}

pub fn with_global_device_context<R>(
    device_id: usize,
    f: impl FnOnce(&AsyncDeviceContext) -> R,
) -> Result<R, DeviceError> {
    Ok(f(&open(device_id)?))
}

/// `f` may put one from [`new_device_context`] in its place, which then gives every thread its streams.
pub fn with_global_device_context_mut<R>(
    device_id: usize,
    f: impl FnOnce(&mut AsyncDeviceContext) -> R,
) -> Result<R, DeviceError> {
    let mut device = open(device_id)?;
    let result = f(&mut device);
    device_assert(device_id, device.context.ordinal() == device_id, "another device cannot take its place")?;
    opened().insert(device_id, device);
    Ok(result)
}

/// Gives a stream on which to free memory: the device's default one.
///
/// # Safety
/// Work on the memory must have ended, since this stream waits for no other.
pub unsafe fn with_deallocator_stream<R>(
    device_id: usize,
    f: impl FnOnce(&Arc<CudaStream>) -> R,
) -> Result<R, DeviceError> {
    with_cuda_context(device_id, |context| f(&context.default_stream()))
}

/// Has the operations that this thread runs or schedules on a device allocate from a pool.
pub fn set_device_pool(device_id: usize, pool: Arc<MemPool>) -> Result<(), DeviceError> {
    let message = format!("it cannot allocate from a pool of {:?}", pool.context());
    device_assert(device_id, *pool.context() == open(device_id)?.context, &message)?;
    POOLS.with_borrow_mut(|pools| pools.insert(device_id, pool));
    Ok(())
}

/// Goes back to the device's default pool.
pub fn clear_device_pool(device_id: usize) -> Result<(), DeviceError> {
    open(device_id).map(|_| drop(POOLS.with_borrow_mut(|pools| pools.remove(&device_id))))
}

pub fn get_device_pool(device_id: usize) -> Result<Option<Arc<MemPool>>, DeviceError> {
    open(device_id).map(|_| POOLS.with_borrow(|pools| pools.get(&device_id).cloned()))
}

/// The pool that this thread has set for the stream's device.
pub fn pool_for_stream(stream: &Arc<CudaStream>) -> Option<Arc<MemPool>> {
    let find = |pools: &RefCell<BTreeMap<_, Arc<MemPool>>>| {
        pools.borrow().values().find(|pool| pool.context() == stream.context()).cloned()
    };
    POOLS.try_with(find).ok().flatten()
}

/// Opens this thread's default device. The others open when they are first used, whatever `_count` says.
pub fn init_device_contexts(default_device: usize, _count: usize) -> Result<(), DeviceError> {
    open(default_device)?;
    set_default_device(default_device);
    Ok(())
}

/// Opens the first device, and makes it this thread's default.
pub fn init_device_contexts_default() -> Result<(), DeviceError> {
    init_device_contexts(DEFAULT_DEVICE_ID, DEFAULT_NUM_DEVICES)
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

/// # Safety
/// There is nothing to uphold; the function is `unsafe` as cutile-rs's is.
pub unsafe fn load_module_from_bytes(image: &[u8], device_id: usize) -> Result<Arc<CudaModule>, DeviceError> {
    Ok(open(device_id)?.context.load_module_from_image(image)?)
}

pub(crate) fn next_stream(device_id: Option<usize>) -> Result<Arc<CudaStream>, DeviceError> {
    global_policy(device_id.unwrap_or_else(get_default_device))?.next_stream()
}
