//! Operations that stand for one run of another.

use crate::basic::{BoxedDeviceOp, value};
use crate::device_operation::{DeviceOp, ExecutionContext, Output};
use crate::error::DeviceError;
use crate::tuples::Tuple;
use cuda_core::CudaStream;
use std::sync::{Arc, Mutex, PoisonError, TryLockError};
use std::thread::{self, ThreadId};

/// An operation, or what is kept of its output.
pub struct Once<O, Kept> {
    device_id: Option<usize>,
    state: Mutex<State<O, Kept>>,
    /// The thread that is running the operation, which must not wait for itself.
    runner: Mutex<Option<ThreadId>>,
}

enum State<O, Kept> {
    Pending(O),
    Started(Arc<CudaStream>, Kept),
    Failed(DeviceError),
}

impl<O: DeviceOp, Kept> Once<O, Kept> {
    pub fn new(op: O) -> Self {
        Self { device_id: op.device_id(), state: Mutex::new(State::Pending(op)), runner: Mutex::default() }
    }

    /// Runs the operation, or else has the context's stream wait for the one that did.
    unsafe fn read<T>(
        &self,
        context: &ExecutionContext,
        keep: impl FnOnce(Output<O>) -> Kept,
        read: impl FnOnce(&mut Kept) -> T,
    ) -> Result<T, DeviceError> {
        let runner = || self.runner.lock().unwrap_or_else(PoisonError::into_inner);
        if matches!(self.state.try_lock(), Err(TryLockError::WouldBlock)) && *runner() == Some(thread::current().id()) {
            return Err(DeviceError::Launch("a shared operation depends on its own output".into()));
        }
        let (stream, mut state) =
            (context.get_cuda_stream(), self.state.lock().unwrap_or_else(PoisonError::into_inner));
        *runner() = Some(thread::current().id());
        let abandoned = State::Failed(DeviceError::Launch("a shared operation panicked when it first ran".into()));
        *state = match std::mem::replace(&mut *state, abandoned) {
            State::Pending(op) => match unsafe { op.execute(context) } {
                Ok(output) => State::Started(stream.clone(), keep(output)),
                Err(error) => State::Failed(error),
            },
            settled => settled,
        };
        match &mut *state {
            State::Started(first, kept) => {
                // A graph cannot wait for outside work. Its launch does, for each buffer that it uses.
                if first != stream && !first.is_recording() && !stream.is_recording() {
                    stream.join(first)?;
                }
                Ok(read(kept))
            }
            State::Failed(error) => Err(error.clone()),
            State::Pending(_) => unreachable!("the operation has just run"),
        }
    }
}

/// One member of the output of `O`.
pub struct Part<O, Slots, T> {
    whole: Arc<Once<O, Slots>>,
    take: fn(&mut Slots) -> Option<T>,
}

impl<O, Slots, T> Part<O, Slots, T> {
    pub(crate) fn new(whole: Arc<Once<O, Slots>>, take: fn(&mut Slots) -> Option<T>) -> Self {
        Self { whole, take }
    }
}

impl<O: DeviceOp<Output: Tuple<Slots = Slots>>, Slots: Send, T: Send> DeviceOp for Part<O, Slots, T> {
    type Output = T;

    unsafe fn execute(self, context: &ExecutionContext) -> Result<T, DeviceError> {
        let member = unsafe { self.whole.read(context, Tuple::into_slots, self.take) }?;
        Ok(member.expect("each member has one part, which runs once"))
    }

    fn device_id(&self) -> Option<usize> {
        self.whole.device_id
    }
}
awaitable!([O: DeviceOp<Output: Tuple<Slots = Slots>>, Slots: Send, T: Send] Part<O, Slots, T>);

/// See [`DeviceOp::shared`].
pub struct SharedDeviceOp<T>(Arc<Once<BoxedDeviceOp<Arc<T>>, Arc<T>>>);

/// A shared operation that gives a value which exists already.
pub fn shared<T: Send + Sync + 'static>(ready: Arc<T>) -> SharedDeviceOp<T> {
    SharedDeviceOp::new(value(ready).boxed())
}

impl<T: Send + Sync> SharedDeviceOp<T> {
    pub(crate) fn new(op: BoxedDeviceOp<Arc<T>>) -> Self {
        Self(Arc::new(Once::new(op)))
    }
}

impl<T> Clone for SharedDeviceOp<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: Send + Sync> DeviceOp for SharedDeviceOp<T> {
    type Output = Arc<T>;

    unsafe fn execute(self, context: &ExecutionContext) -> Result<Arc<T>, DeviceError> {
        unsafe { self.0.read(context, |output| output, |kept| kept.clone()) }
    }

    fn device_id(&self) -> Option<usize> {
        self.0.device_id
    }
}
awaitable!([T: Send + Sync] SharedDeviceOp<T>);
