//! Points in a stream's work.

use super::vulkan::Mark;
use super::{gpu, sys};
use crate::host::error::{DriverError, check, fetch, refused};
use crate::host::{CudaContext, CudaStream, lock};
use cudarc::driver::sys as driver;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

#[derive(Debug)]
pub struct CudaEvent {
    context: Arc<CudaContext>,
    handle: usize,
    is_timed: bool,
    /// When it was last recorded.
    recorded: Mutex<Option<Instant>>,
    /// Where that was, on a Vulkan device.
    mark: Mutex<Option<Arc<dyn Mark>>>,
}

impl CudaContext {
    /// With no flags, the event keeps no time.
    pub fn new_event(self: &Arc<Self>, flags: Option<sys::CUevent_flags>) -> Result<CudaEvent, DriverError> {
        let untimed = sys::CUevent_flags_enum_CU_EVENT_DISABLE_TIMING;
        let flags = flags.unwrap_or(untimed);
        self.bind_to_thread()?;
        let handle = if self.gpu.is_none() {
            0
        } else {
            unsafe { fetch(|event| driver::cuEventCreate(event, flags))? as usize }
        };
        Ok(CudaEvent {
            context: self.clone(),
            handle,
            is_timed: flags & untimed == 0,
            recorded: Mutex::default(),
            mark: Mutex::default(),
        })
    }
}

impl CudaEvent {
    pub fn context(&self) -> &Arc<CudaContext> {
        &self.context
    }

    /// Null on the CPU device.
    pub fn cu_event(&self) -> sys::CUevent {
        self.handle as sys::CUevent
    }

    pub fn record(&self, stream: &CudaStream) -> Result<(), DriverError> {
        stream.context().require_same(&self.context, "the event")?;
        let _steady = stream.steady.read().unwrap_or_else(PoisonError::into_inner);
        stream.refuse_if_recording("an event")?;
        if let Some(gpu) = self.context.gpu {
            gpu.bind()?;
            check(unsafe { driver::cuEventRecord(self.cu_event(), stream.cu_stream()) })?;
        }
        if let Some(device) = self.context.vulkan {
            *lock(&self.mark) = Some(device.mark(self.is_timed)?.into());
        }
        *lock(&self.recorded) = Some(Instant::now());
        Ok(())
    }

    /// Waits for the work before the event, and gives the panic of any kernel on the device.
    pub fn synchronize(&self) -> Result<(), DriverError> {
        if let (Some(device), Some(mark)) = (self.context.vulkan, self.mark()) {
            mark.wait().and_then(|()| device.collect())?;
        }
        let Some(gpu) = self.context.gpu else { return self.context.take_failure() };
        gpu.bind()?;
        gpu.after_wait(unsafe { driver::cuEventSynchronize(self.cu_event()) })
    }

    /// Whether the work before the event is done.
    pub fn query(&self) -> Result<bool, DriverError> {
        if self.mark().map_or(Ok(false), |mark| mark.is_reached().map(|is_reached| !is_reached))? {
            return Ok(false);
        }
        let Some(gpu) = self.context.gpu else { return self.synchronize().map(|()| true) };
        gpu.bind()?;
        match unsafe { driver::cuEventQuery(self.cu_event()) } {
            driver::CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => gpu.after_wait(status).map(|()| true),
        }
    }

    pub(crate) fn mark(&self) -> Option<Arc<dyn Mark>> {
        lock(&self.mark).clone()
    }

    /// On a Vulkan device, gives what waits for the work before the event, and leaves a kernel's panic where it is.
    #[doc(hidden)]
    pub fn vulkan_wait(&self) -> Option<impl FnOnce() + Send + 'static> {
        self.mark().map(|mark| move || _ = mark.wait())
    }

    /// Waits for both events.
    pub fn elapsed_ms(&self, end: &Self) -> Result<f32, DriverError> {
        let time = |event: &Self| lock(&event.recorded).filter(|_| event.is_timed && event.context == self.context);
        let (Some(first), Some(last)) = (time(self), time(end)) else {
            return Err(refused("timing needs two events of one device, made with `CU_EVENT_DEFAULT` and recorded"));
        };
        self.synchronize()?;
        end.synchronize()?;
        if let (Some(first), Some(last)) = (self.mark(), end.mark()) {
            let times = first.nanoseconds()?.zip(last.nanoseconds()?);
            return times
                .map(|(first, last)| ((last - first) / 1e6) as f32)
                .ok_or_else(|| refused("this device has no clock"));
        }
        if self.context.is_cpu() {
            return Ok(1e3 * (last.duration_since(first).as_secs_f32() - first.duration_since(last).as_secs_f32()));
        }
        type Elapsed = unsafe extern "C" fn(*mut f32, sys::CUevent, sys::CUevent) -> driver::CUresult;
        let elapsed = unsafe { gpu::entry::<Elapsed>(c"cuEventElapsedTime", 12000) }?;
        unsafe { fetch(|time| elapsed(time, self.cu_event(), end.cu_event())) }
    }
}

impl Drop for CudaEvent {
    fn drop(&mut self) {
        if self.context.gpu.is_some_and(|gpu| gpu.bind().is_ok()) {
            unsafe { driver::cuEventDestroy_v2(self.cu_event()) };
        }
    }
}
