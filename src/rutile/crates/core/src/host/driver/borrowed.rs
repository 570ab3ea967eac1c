//! Works with the contexts and streams of other libraries.

use super::stream::CPU_STREAM;
use super::{completion, gpu, sys};
use crate::host::error::{DriverError, check};
use crate::host::{CudaContext, CudaStream};
use cudarc::driver::sys as driver;
use std::ffi::c_void;
use std::sync::Arc;

/// Anything that keeps a borrowed handle valid.
pub trait ForeignOwner: Send + Sync + 'static {}

impl<T: Send + Sync + 'static> ForeignOwner for T {}

/// The owner of a handle, if it has one. Owners have no part in comparisons, so all of these are equal.
#[derive(Clone, Default)]
pub struct KeepAlive(Option<Arc<dyn ForeignOwner>>);

impl KeepAlive {
    pub fn none() -> Self {
        Self(None)
    }

    pub fn owner(owner: Arc<dyn ForeignOwner>) -> Self {
        Self(Some(owner))
    }
}

impl PartialEq for KeepAlive {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for KeepAlive {}

// An owner is only ever dropped, so no panic can leave it in a state that matters.
impl std::panic::UnwindSafe for KeepAlive {}
impl std::panic::RefUnwindSafe for KeepAlive {}

impl std::fmt::Debug for KeepAlive {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(if self.0.is_some() { "KeepAlive(an owner)" } else { "KeepAlive(none)" })
    }
}

impl CudaContext {
    /// The device of another library's context, which must be the GPU's primary one, as PyTorch's and CuPy's are.
    ///
    /// # Safety
    /// There is nothing to uphold; the function is `unsafe` as cutile-rs's is.
    #[track_caller]
    pub unsafe fn borrow_raw(context: *mut c_void, _device: sys::CUdevice, ordinal: usize) -> Arc<Self> {
        let ours = crate::host::tile_names::succeed(Self::new(ordinal));
        assert!(ours.cu_ctx().cast() == context, "only the primary context of {ours:?} can be borrowed");
        ours
    }

    /// As [`Self::borrow_raw`], and keeps `owner` as long as the result lives.
    ///
    /// # Safety
    /// As for that.
    #[track_caller]
    pub unsafe fn borrow_with_owner(
        context: *mut c_void,
        device: sys::CUdevice,
        ordinal: usize,
        owner: Arc<dyn ForeignOwner>,
    ) -> Arc<Self> {
        let mut ours = unsafe { Self::borrow_raw(context, device, ordinal) };
        Arc::get_mut(&mut ours).expect("the context is new").owner = KeepAlive::owner(owner);
        ours
    }
}

impl CudaStream {
    /// Another library's stream, which is never destroyed from here. The CPU device takes only its own handle, or null.
    ///
    /// # Safety
    /// It must be a stream of `device`, and outlive every buffer that it has worked on.
    #[track_caller]
    pub unsafe fn borrow_raw(stream: *mut c_void, device: &Arc<CudaContext>) -> Arc<Self> {
        let queue = device.as_cudarc().map(|context| unsafe { context.wrap_borrowed_stream(stream.cast()) });
        assert!(queue.is_some() || stream.is_null() || stream == CPU_STREAM.cast(), "only a GPU has streams to borrow");
        Self::wrap(device, queue)
    }

    /// As [`Self::borrow_raw`], and keeps `owner` for as long as the stream may be used.
    ///
    /// # Safety
    /// It must be a stream of `device`, and be valid while `owner` lives.
    #[track_caller]
    pub unsafe fn borrow_with_owner(
        stream: *mut c_void,
        device: &Arc<CudaContext>,
        owner: Arc<dyn ForeignOwner>,
    ) -> Arc<Self> {
        let mut ours = unsafe { Self::borrow_raw(stream, device) };
        Arc::get_mut(&mut ours).expect("the stream is new").owner = KeepAlive::owner(owner);
        ours
    }

    /// Puts the work that `enqueue` adds to this stream after all earlier work on the device, and before all later work.
    ///
    /// It is for a library that does not share its streams. The host does not wait, unless the driver is older than
    /// CUDA 12.5. No stream of the device may be recording a graph.
    pub fn in_device_order<T, E: From<DriverError>>(&self, enqueue: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
        type Call = unsafe extern "C" fn(sys::CUcontext, sys::CUevent) -> driver::CUresult;
        let context = self.context();
        self.refuse_if_recording("ordering with the whole device")?;
        let calls = context
            .gpu
            .map(|_| [c"cuCtxRecordEvent", c"cuCtxWaitEvent"].map(|name| unsafe { gpu::entry(name, 12050) }));
        let Some([Ok::<Call, _>(record), Ok(wait)]) = calls else {
            context.synchronize()?;
            let result = enqueue();
            self.synchronize()?;
            return result;
        };
        let event = context.new_event(None)?;
        check(unsafe { record(context.cu_ctx(), event.cu_event()) })?;
        self.wait(&event)?;
        let result = enqueue();
        event.record(self)?;
        check(unsafe { wait(context.cu_ctx(), event.cu_event()) })?;
        result
    }
}

impl Drop for CudaStream {
    fn drop(&mut self) {
        if let (Some(owner), Some(queue)) = (self.owner.0.take(), self.queue.take()) {
            completion::retain_while_used(owner, queue);
        }
    }
}
