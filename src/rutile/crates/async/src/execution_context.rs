//! What an operation is given when it runs.

use crate::device_context::pool_for_stream;
use crate::error::DeviceError;
use cuda_core::completion::retain_until_complete;
use cuda_core::sys::CUdeviceptr;
use cuda_core::{CudaContext, CudaStream, MemPool, RawDeviceBuffer, memory};
use std::sync::{Arc, Mutex, PoisonError};

pub type DeviceOrdinal = usize;

/// The stream that an operation has been given, and the pool that it allocates from.
pub struct ExecutionContext {
    stream: Arc<CudaStream>,
    pool: Option<Arc<MemPool>>,
    /// What the work that is being enqueued needs. It passes to the stream when this value is dropped.
    retained: Mutex<Vec<Box<dyn Send>>>,
}

impl ExecutionContext {
    /// The pool is the one that this thread has set for the stream's device.
    pub fn new(stream: Arc<CudaStream>) -> Self {
        Self { pool: pool_for_stream(&stream), stream, retained: Mutex::default() }
    }

    pub fn get_cuda_stream(&self) -> &Arc<CudaStream> {
        &self.stream
    }

    pub fn context(&self) -> &Arc<CudaContext> {
        self.stream.context()
    }

    /// The same as [`Self::context`].
    pub fn get_cuda_context(&self) -> &Arc<CudaContext> {
        self.context()
    }

    /// The same as [`Self::context`].
    pub fn device(&self) -> &Arc<CudaContext> {
        self.context()
    }

    pub fn get_device_id(&self) -> DeviceOrdinal {
        self.context().ordinal()
    }

    pub fn get_pool(&self) -> Option<&Arc<MemPool>> {
        self.pool.as_ref()
    }

    /// Allocates in the stream's order, from the context's pool or else the default one.
    ///
    /// # Safety
    /// Other streams must wait for this one before they use the memory. The caller frees it, with `free_async`.
    pub unsafe fn alloc_async(&self, bytes: usize) -> Result<CUdeviceptr, DeviceError> {
        self.context().bind_to_thread()?;
        Ok(match &self.pool {
            Some(pool) => unsafe { cuda_core::malloc_from_pool_async(bytes, pool, &self.stream) },
            None => unsafe { memory::malloc_async(self.stream.cu_stream(), bytes) },
        }?)
    }

    /// Keeps `owner` until all the work that is enqueued with this context has ended. In a graph, the graph keeps it.
    pub fn retain(&self, owner: impl Send + 'static) -> Result<(), DeviceError> {
        self.retained.lock().unwrap_or_else(PoisonError::into_inner).push(Box::new(owner));
        Ok(())
    }

    /// Orders the stream's next work with all other work on this memory, and keeps the memory until that has ended.
    pub fn retain_buffer(&self, storage: RawDeviceBuffer, writes: bool) -> Result<(), DeviceError> {
        self.retain(storage.acquire(&self.stream, writes, false)?)
    }
}

impl Clone for ExecutionContext {
    fn clone(&self) -> Self {
        Self { stream: self.stream.clone(), pool: self.pool.clone(), retained: Mutex::default() }
    }
}

impl std::fmt::Debug for ExecutionContext {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ExecutionContext").field("stream", &self.stream).field("pool", &self.pool).finish()
    }
}

impl Drop for ExecutionContext {
    fn drop(&mut self) {
        let retained = std::mem::take(self.retained.get_mut().unwrap_or_else(PoisonError::into_inner));
        if !retained.is_empty() {
            _ = retain_until_complete(retained, &self.stream); // A failure leaks them, which is safe.
        }
    }
}
