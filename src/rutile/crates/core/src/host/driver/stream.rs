//! Streams, and the order of their work on shared buffers.

use super::borrowed::KeepAlive;
use super::context::CudaContext;
use super::event::CudaEvent;
use super::graph::{self, Recording};
use super::{cpu, sys};
use crate::host::error::{DriverError, check, fetch};
use crate::host::lock;
use crate::host::memory::allocation::{self, Allocation};
use cudarc::driver::sys as driver;
use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard};

/// A queue of work. On the CPU device, work is done when the call that enqueues it returns.
pub struct CudaStream {
    context: Arc<CudaContext>,
    pub(crate) queue: Option<Queue>,
    pub(crate) is_recording: AtomicBool,
    pub(crate) recording: Mutex<Option<Recording>>,
    /// Shared by waits and events, and held alone to begin or end a recording. It is taken before the device's gate.
    pub(crate) steady: RwLock<()>,
    pub(super) owner: KeepAlive,
}

/// A GPU's stream.
pub(crate) type Queue = Arc<cudarc::driver::CudaStream>;

/// What stands for the handle of a stream on the CPU device.
pub(crate) const CPU_STREAM: sys::CUstream = usize::MAX as sys::CUstream;

/// The last of the handles that stand for default streams. It means another stream in each thread.
pub(crate) const PER_THREAD: usize = 2;

impl CudaStream {
    pub(crate) fn wrap(context: &Arc<CudaContext>, queue: Option<Queue>) -> Arc<Self> {
        Arc::new(Self {
            context: context.clone(),
            queue,
            is_recording: false.into(),
            recording: Mutex::default(),
            steady: RwLock::default(),
            owner: KeepAlive::none(),
        })
    }

    /// The same stream, to launch kernels between the calls of another library.
    pub fn from_cudarc(stream: &Arc<cudarc::driver::CudaStream>) -> Result<Arc<Self>, DriverError> {
        Ok(Self::wrap(&CudaContext::from_cudarc(stream.context())?, Some(stream.clone())))
    }

    /// `None` on the CPU device.
    pub fn as_cudarc(&self) -> Option<&Arc<cudarc::driver::CudaStream>> {
        self.queue.as_ref()
    }

    pub fn context(&self) -> &Arc<CudaContext> {
        &self.context
    }

    /// On the CPU device, it is good only for [`memory`](crate::host::memory).
    #[inline]
    pub fn cu_stream(&self) -> sys::CUstream {
        self.queue.as_ref().map_or_else(|| self.context.stand_in_stream(), |queue| queue.cu_stream())
    }

    /// Waits for the stream's work, and gives the panic of any kernel on the device.
    pub fn synchronize(&self) -> Result<(), DriverError> {
        self.refuse_if_recording("waiting for a stream")?;
        let Some(gpu) = self.context.gpu else { return self.context.wait_for_other() };
        allocation::free_postponed();
        gpu.bind()?;
        gpu.after_wait(self.wait_for_work()?)
    }

    /// The driver may crash if a stream begins or ends a recording while another thread waits for it.
    pub(crate) fn wait_for_work(&self) -> Result<driver::CUresult, DriverError> {
        let _steady = self.steady.read().unwrap_or_else(PoisonError::into_inner);
        self.refuse_if_recording("waiting for a stream")?;
        Ok(unsafe { driver::cuStreamSynchronize(self.cu_stream()) })
    }

    /// A new stream, which starts after the work that is on this one.
    pub fn fork(&self) -> Result<Arc<Self>, DriverError> {
        let stream = self.context.new_stream()?;
        stream.join(self)?;
        Ok(stream)
    }

    /// Makes this stream wait for the work that is on `other`.
    pub fn join(&self, other: &Self) -> Result<(), DriverError> {
        self.wait(&other.record_event(None)?)
    }

    /// With no flags, the event keeps no time.
    pub fn record_event(&self, flags: Option<sys::CUevent_flags>) -> Result<CudaEvent, DriverError> {
        self.context.new_event(flags).and_then(|event| event.record(self).map(|()| event))
    }

    pub fn wait(&self, event: &CudaEvent) -> Result<(), DriverError> {
        let _steady = self.steady.read().unwrap_or_else(PoisonError::into_inner);
        self.refuse_if_recording("waiting for an event")?;
        match self.context.gpu {
            _ if event.context().is_cpu() => Ok(()),
            _ if event.context().is_vulkan() && *event.context() == self.context => Ok(()),
            Some(gpu) if !event.context().is_vulkan() => {
                gpu.bind().and(check(unsafe { driver::cuStreamWaitEvent(self.cu_stream(), event.cu_event(), 0) }))
            }
            _ => event.synchronize(),
        }
    }

    /// Calls `function` when the stream's work is done. On a GPU it runs in the driver's thread, where it must make no
    /// call to the driver.
    pub fn launch_host_function<F: FnOnce() + Send + 'static>(&self, function: F) -> Result<(), DriverError> {
        unsafe extern "C" fn call<F: FnOnce()>(boxed: *mut c_void) {
            let function = unsafe { Box::from_raw(boxed.cast::<F>()) };
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(function)).ok();
        }
        let entered = self.enter_unrecorded("a host function")?;
        if self.queue.is_none() {
            drop(entered);
            self.context.vulkan.map_or(Ok(()), |device| device.wait())?;
            function();
            return Ok(());
        }
        let boxed = Box::into_raw(Box::new(function));
        check(unsafe { driver::cuLaunchHostFunc(self.cu_stream(), Some(call::<F>), boxed.cast()) })
            .inspect_err(|_| drop(unsafe { Box::from_raw(boxed) }))
    }

    /// Whether a graph is being recorded.
    #[inline]
    pub fn is_recording(&self) -> bool {
        self.is_recording.load(Ordering::Acquire)
    }

    pub(crate) fn refuse_if_recording(&self, what: &str) -> Result<(), DriverError> {
        if self.is_recording() { Err(unrecordable(what)) } else { Ok(()) }
    }

    /// For work on the host's memory, which no graph may replay, whether it is ours or another library's.
    pub(crate) fn enter_unrecorded(&self, what: &str) -> Result<RwLockReadGuard<'static, ()>, DriverError> {
        let entered = self.context.enter()?;
        let is_recorded = self.is_recording() || self.queue.as_ref().is_some_and(is_capturing);
        if is_recorded { Err(unrecordable(what)) } else { Ok(entered) }
    }

    /// Puts the stream's next work after all work that conflicts with it on this memory.
    #[inline]
    pub(crate) fn claim(&self, allocation: &Arc<Allocation>, writes: bool) -> Result<(), DriverError> {
        if self.is_recording()
            && let Some(recording) = &mut *lock(&self.recording)
        {
            recording.hold(allocation, writes);
            return Ok(());
        }
        self.queue.as_ref().map_or(Ok(()), |queue| allocation.claim(queue, writes))
    }

    /// Enqueues a copy or a fill, of memory that is given with whether it is written.
    pub(crate) fn transfer(
        &self,
        uses: &[(&Arc<Allocation>, bool)],
        work: impl Fn(sys::CUstream) -> Result<(), DriverError> + Send + Sync + 'static,
    ) -> Result<(), DriverError> {
        let _entered = self.context.enter()?;
        self.transfer_entered(uses, work)
    }

    pub(crate) fn transfer_entered(
        &self,
        uses: &[(&Arc<Allocation>, bool)],
        work: impl Fn(sys::CUstream) -> Result<(), DriverError> + Send + Sync + 'static,
    ) -> Result<(), DriverError> {
        uses.iter().try_for_each(|(allocation, _)| self.context.require_same(allocation.context(), "the buffer"))?;
        let stand_in = self.context.stand_in_stream() as usize;
        allocation::claiming(
            || uses.iter().try_for_each(|(allocation, writes)| self.claim(allocation, *writes)),
            || if self.queue.is_some() { work(self.cu_stream()) } else { self.on_cpu(move || work(stand_in as _)) },
        )
    }

    /// Does the work of a device that is not CUDA's, or adds it to the graph.
    pub(crate) fn on_cpu(
        &self,
        work: impl Fn() -> Result<(), DriverError> + Send + Sync + 'static,
    ) -> Result<(), DriverError> {
        if let Some(recording) = &mut *lock(&self.recording) {
            recording.steps.push(Box::new(work));
            return Ok(());
        }
        self.context.vulkan.map_or_else(|| cpu::alone(&work), |_| work())
    }
}

impl std::fmt::Debug for CudaStream {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "CudaStream({:?} on {:?})", self.cu_stream(), self.context)
    }
}

impl PartialEq for CudaStream {
    fn eq(&self, other: &Self) -> bool {
        self.context == other.context && self.cu_stream() == other.cu_stream()
    }
}

fn unrecordable(what: &str) -> DriverError {
    let status = sys::cudaError_enum_CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    DriverError::with_message(status, format!("{what} cannot be part of a graph"))
}

/// Whether anyone is recording a graph on it. Its context must be current.
pub(crate) fn is_capturing(queue: &Queue) -> bool {
    let status = unsafe { fetch(|status| driver::cuStreamIsCapturing(queue.cu_stream(), status)) };
    status.is_ok_and(|status| status as u32 != 0)
}

/// Makes `then` wait for what is on `first`, without the host waiting.
pub(crate) fn order(first: sys::CUstream, then: sys::CUstream) -> Result<(), DriverError> {
    // Its work ended before it began to record, and an event would draw `then` into the graph.
    if graph::records_on(first) {
        return Ok(());
    }
    unsafe {
        let event = fetch(|event| driver::cuEventCreate(event, sys::CUevent_flags_enum_CU_EVENT_DISABLE_TIMING))?;
        let ordered =
            check(driver::cuEventRecord(event, first)).and_then(|()| check(driver::cuStreamWaitEvent(then, event, 0)));
        ordered.and(check(driver::cuEventDestroy_v2(event)))
    }
}
