//! Awaiting an operation. The driver wakes the task when the work has ended.

use crate::device_context;
use crate::device_operation::{DeviceOp, ExecutionContext};
use crate::error::DeviceError;
use cuda_core::cudarc::driver::sys as driver;
use cuda_core::{CudaEvent, CudaStream, DriverError};
use std::ffi::c_void;
use std::pin::Pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll, Waker};

/// Starts the operation `O` when it is first polled, and gives its output `T` when the work has ended.
///
/// Dropping it in between waits for that work, which may still be using what the output owns.
#[must_use = "a future does nothing unless it is awaited"]
pub struct DeviceFuture<T, O>(State<T, O>);

enum State<T, O> {
    Scheduled(O, ExecutionContext),
    /// The order of the fields matters: the wait comes before the output is dropped.
    Running(End, T),
    Failed(DeviceError),
    Done,
}

impl<T, O> Unpin for DeviceFuture<T, O> {}

impl<T, O: DeviceOp<Output = T>> DeviceFuture<T, O> {
    pub fn scheduled(op: O, context: ExecutionContext) -> Self {
        Self(State::Scheduled(op, context))
    }

    pub fn failed(error: DeviceError) -> Self {
        Self(State::Failed(error))
    }

    /// On the next stream of the operation's device. An `IntoFuture` for an operation needs no more than this.
    pub fn on_next_stream(op: O) -> Self {
        match device_context::next_stream(op.device_id()) {
            Ok(stream) => Self::scheduled(op, ExecutionContext::new(stream)),
            Err(error) => Self::failed(error),
        }
    }
}

impl<T, O: DeviceOp<Output = T>> Future for DeviceFuture<T, O> {
    type Output = Result<T, DeviceError>;

    fn poll(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Self::Output> {
        let (end, output) = match std::mem::replace(&mut self.0, State::Done) {
            State::Scheduled(op, context) => {
                context.context().bind_to_thread()?;
                // SAFETY: the output is held until the work has ended.
                let output = unsafe { op.execute(&context) }?;
                let stream = context.get_cuda_stream().clone();
                drop(context); // What it retains is then released by the wait for the end.
                (End::of(&stream)?, output)
            }
            State::Running(end, output) => (end, output),
            State::Failed(error) => return Poll::Ready(Err(error)),
            State::Done => panic!("a `DeviceFuture` was polled after it had ended"),
        };
        if end.has_come(task.waker())? {
            return Poll::Ready(Ok(output));
        }
        self.0 = State::Running(end, output);
        Poll::Pending
    }
}

type Sleeper = Mutex<Option<Waker>>;

/// The end of the work that was on a stream.
struct End {
    event: CudaEvent,
    sleeper: Arc<Sleeper>,
}

impl End {
    fn of(stream: &CudaStream) -> Result<Self, DriverError> {
        unsafe extern "C" fn wake(_: driver::CUstream, _: driver::CUresult, sleeper: *mut c_void) {
            let sleeper = unsafe { Arc::from_raw(sleeper.cast::<Sleeper>()) };
            rouse(&sleeper);
        }
        fn rouse(sleeper: &Sleeper) {
            let waker = sleeper.lock().unwrap_or_else(PoisonError::into_inner).take();
            waker.into_iter().for_each(Waker::wake);
        }
        let end = Self { event: stream.record_event(None)?, sleeper: Arc::default() };
        if let Some(wait) = end.event.vulkan_wait() {
            let sleeper = end.sleeper.clone();
            std::thread::spawn(move || {
                wait();
                rouse(&sleeper);
            });
        } else if !stream.context().is_cpu() {
            // Unlike a host function, a callback is also called if a kernel faults.
            let sleeper = Arc::into_raw(end.sleeper.clone());
            unsafe { driver::cuStreamAddCallback(stream.cu_stream(), Some(wake), sleeper.cast_mut().cast(), 0) }
                .result()
                .inspect_err(|_| drop(unsafe { Arc::from_raw(sleeper) }))?;
        }
        Ok(end)
    }

    /// If it has not, `waker` is woken when it has.
    fn has_come(&self, waker: &Waker) -> Result<bool, DriverError> {
        *self.sleeper.lock().unwrap_or_else(PoisonError::into_inner) = Some(waker.clone());
        self.event.query()
    }
}

impl Drop for End {
    /// A kernel's panic is left for the next wait.
    fn drop(&mut self) {
        self.sleeper.lock().unwrap_or_else(PoisonError::into_inner).take();
        let context = self.event.context();
        if let Some(wait) = self.event.vulkan_wait() {
            wait();
        } else if !context.is_cpu() && context.bind_to_thread().is_ok() {
            unsafe { driver::cuEventSynchronize(self.event.cu_event()) };
        }
    }
}
