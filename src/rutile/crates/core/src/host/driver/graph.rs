//! Work that is recorded once, and launched as a whole.

use super::stream::PER_THREAD;
use super::{cpu, overlap, sys};
use crate::host::error::{DriverError, check, fetch, refused};
use crate::host::memory::allocation::{Allocation, free_postponed};
use crate::host::{CudaContext, CudaStream, lock};
use cudarc::driver::sys as driver;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, PoisonError};

/// The handles of the GPU streams on which we are recording.
static RECORDING: Mutex<Vec<usize>> = Mutex::new(Vec::new());

pub(crate) fn records_on(stream: sys::CUstream) -> bool {
    lock(&RECORDING).contains(&(stream as usize))
}

/// A wait for the whole device would then spoil the graph.
pub(crate) fn is_any_recording() -> bool {
    !lock(&RECORDING).is_empty()
}

type Step = Box<dyn Fn() -> Result<(), DriverError> + Send + Sync>;

#[derive(Default)]
pub(crate) struct Recording {
    /// Each with whether it is written.
    held: Vec<(Arc<Allocation>, bool)>,
    /// The work itself, on the CPU device.
    pub steps: Vec<Step>,
    /// The launches, on a GPU.
    pub launches: Vec<overlap::Captured>,
    /// What else its work needs.
    pub owners: Mutex<Vec<Box<dyn Send>>>,
}

impl Recording {
    pub fn hold(&mut self, allocation: &Arc<Allocation>, writes: bool) {
        match self.held.iter_mut().find(|(held, _)| Arc::ptr_eq(held, allocation)) {
            Some((_, is_written)) => *is_written |= writes,
            None => self.held.push((allocation.clone(), writes)),
        }
    }
}

/// Launches, fills and copies within the device. It keeps their buffers alive.
///
/// They have the effect of running in order, though on a GPU launches overlap where their arrays allow it.
pub struct CudaGraph {
    context: Arc<CudaContext>,
    recording: Recording,
    executable: usize,
}

impl CudaStream {
    /// Records the work that `enqueue` puts on this stream, without doing it. A GPU cannot record its default stream.
    pub fn capture<T, E: From<DriverError>>(
        &self,
        enqueue: impl FnOnce() -> Result<T, E>,
    ) -> Result<(CudaGraph, T), E> {
        struct EndOnPanic<'a>(&'a CudaStream);
        impl Drop for EndOnPanic<'_> {
            fn drop(&mut self) {
                self.0.end_recording().ok();
            }
        }
        self.begin_recording()?;
        let guard = EndOnPanic(self);
        let result = enqueue();
        std::mem::forget(guard);
        let graph = self.end_recording();
        let value = result?;
        Ok((graph?, value))
    }

    fn begin_recording(&self) -> Result<(), DriverError> {
        const WHAT: &str = "another graph's recording";
        drop(self.enter_unrecorded(WHAT)?);
        if self.cu_stream() as usize <= PER_THREAD {
            return Err(refused("a graph cannot be recorded on the default stream; make one with `new_stream`"));
        }
        // Other streams cannot be ordered after this one's earlier work while it records.
        self.synchronize()?;
        let _switching = self.steady.write().unwrap_or_else(PoisonError::into_inner);
        let _alone = self.context().enter_alone()?;
        self.refuse_if_recording(WHAT)?;
        if self.queue.is_some() {
            check(unsafe { driver::cuStreamSynchronize(self.cu_stream()) })?; // Another thread may have added work.
            let mode = driver::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
            check(unsafe { driver::cuStreamBeginCapture_v2(self.cu_stream(), mode) })?;
            lock(&RECORDING).push(self.cu_stream() as usize);
        }
        *lock(&self.recording) = Some(Recording::default());
        self.is_recording.store(true, Ordering::Release);
        Ok(())
    }

    fn end_recording(&self) -> Result<CudaGraph, DriverError> {
        let alone = (self.steady.write().unwrap_or_else(PoisonError::into_inner), self.context().enter_alone()?);
        self.is_recording.store(false, Ordering::Release);
        let recording = lock(&self.recording).take().unwrap_or_default();
        let mut made = CudaGraph { context: self.context().clone(), recording, executable: 0 };
        if self.queue.is_some() {
            let graph = unsafe { fetch(|graph| driver::cuStreamEndCapture(self.cu_stream(), graph)) };
            lock(&RECORDING).retain(|&handle| handle != self.cu_stream() as usize);
            drop(alone);
            free_postponed();
            let graph = graph?;
            let executable = unsafe {
                overlap::replace_edges(graph, &std::mem::take(&mut made.recording.launches))
                    .and_then(|()| fetch(|executable| driver::cuGraphInstantiateWithFlags(executable, graph, 0)))
            };
            unsafe { driver::cuGraphDestroy(graph) };
            made.executable = executable? as usize;
        }
        Ok(made)
    }
}

impl CudaGraph {
    /// Enqueues the work, after all other work on its buffers.
    pub fn launch(&self, stream: &CudaStream) -> Result<(), DriverError> {
        stream.context().require_same(&self.context, "the graph")?;
        stream.refuse_if_recording("another graph")?;
        let Some(gpu) = self.context.gpu else {
            stream.context().take_failure()?;
            let replay = || self.recording.steps.iter().try_for_each(|step| step());
            if let Some(device) = self.context.vulkan {
                return device.raise_panic().and_then(|()| replay());
            }
            let done = cpu::alone(replay);
            done.unwrap_or_else(|error| stream.context().keep_failure(error));
            return Ok(());
        };
        if gpu.has_panic() {
            gpu.collect()?;
        }
        // It borrows none of its buffers, so another thread may be enqueueing work on one.
        let _alone = gpu.enter_alone()?;
        self.recording.held.iter().try_for_each(|(allocation, writes)| stream.claim(allocation, *writes))?;
        check(unsafe { driver::cuGraphLaunch(self.executable as _, stream.cu_stream()) })
    }
}

impl Drop for CudaGraph {
    fn drop(&mut self) {
        if let Some(device) = self.context.vulkan.filter(|_| !lock(&self.recording.owners).is_empty()) {
            device.wait().ok();
        }
        if self.executable != 0 && self.context.bind_to_thread().is_ok() {
            if !lock(&self.recording.owners).is_empty() {
                unsafe { driver::cuCtxSynchronize() }; // A launch may still be using them.
            }
            unsafe { driver::cuGraphExecDestroy(self.executable as _) };
        }
    }
}
