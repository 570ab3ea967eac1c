//! The operations that others are built from.

use crate::device_operation::{DeviceOp, ExecutionContext, GraphNode, Output};
use crate::error::DeviceError;
use std::marker::PhantomData;

/// An operation that is a function of its context.
pub struct Operation<T, F> {
    device_id: Option<usize>,
    run: F,
    output: PhantomData<fn() -> T>,
}

/// The operation whose `execute` is `run`.
pub fn operation<T, F>(device_id: Option<usize>, run: F) -> Operation<T, F>
where
    F: FnOnce(&ExecutionContext) -> Result<T, DeviceError>,
{
    Operation { device_id, run, output: PhantomData }
}

impl<T: Send, F: FnOnce(&ExecutionContext) -> Result<T, DeviceError> + Send> DeviceOp for Operation<T, F> {
    type Output = T;

    unsafe fn execute(self, context: &ExecutionContext) -> Result<T, DeviceError> {
        (self.run)(context)
    }

    fn device_id(&self) -> Option<usize> {
        self.device_id
    }
}
impl<T: Send, F: FnOnce(&ExecutionContext) -> Result<T, DeviceError> + Send> GraphNode for Operation<T, F> {}
awaitable!([T: Send, F: FnOnce(&ExecutionContext) -> Result<T, DeviceError> + Send] Operation<T, F>);

/// Runs the operation that `f` makes once the stream is known.
pub fn with_context<O, F>(f: F) -> impl DeviceOp<Output = Output<O>>
where
    O: DeviceOp,
    F: FnOnce(&ExecutionContext) -> O + Send,
{
    // SAFETY: the inner output is this operation's own.
    operation(None, move |context| unsafe { f(context).execute(context) })
}

/// Runs the operation that `f` makes, which is not called until then.
pub fn empty<O: DeviceOp, F: FnOnce() -> O + Send>(f: F) -> impl DeviceOp<Output = Output<O>> {
    with_context(|_| f())
}

pub struct Value<T>(T);

impl<T> Value<T> {
    pub fn new(value: T) -> Self {
        Self(value)
    }
}

impl<T> From<T> for Value<T> {
    fn from(value: T) -> Self {
        Self(value)
    }
}

/// An operation that only gives `value`.
pub fn value<T: Send>(value: T) -> Value<T> {
    Value(value)
}

impl<T: Send> DeviceOp for Value<T> {
    type Output = T;

    unsafe fn execute(self, _: &ExecutionContext) -> Result<T, DeviceError> {
        Ok(self.0)
    }
}
impl<T: Send> GraphNode for Value<T> {}
awaitable!([T: Send] Value<T>);

type Erased<T> = Box<dyn FnOnce(&ExecutionContext) -> Result<T, DeviceError> + Send>;

/// Any operation with this output.
pub struct BoxedDeviceOp<T>(Operation<T, Erased<T>>);

impl<T> BoxedDeviceOp<T> {
    pub(crate) fn new(op: impl DeviceOp<Output = T> + 'static) -> Self {
        let device_id = op.device_id();
        // SAFETY: only `execute` calls this.
        let run: Erased<T> = Box::new(move |context| unsafe { op.execute(context) });
        Self(operation(device_id, run))
    }
}

impl<T: Send> DeviceOp for BoxedDeviceOp<T> {
    type Output = T;

    unsafe fn execute(self, context: &ExecutionContext) -> Result<T, DeviceError> {
        (self.0.run)(context)
    }

    fn device_id(&self) -> Option<usize> {
        self.0.device_id
    }
}
awaitable!([T: Send] BoxedDeviceOp<T>);

/// Runs operations in order, and gives their outputs.
pub struct DeviceOpVec<T>(Vec<BoxedDeviceOp<T>>);

impl<T> DeviceOpVec<T> {
    pub fn new(ops: Vec<BoxedDeviceOp<T>>) -> Self {
        Self(ops)
    }

    pub fn empty() -> Self {
        Self(Vec::new())
    }

    pub fn with_capacity(capacity: usize) -> Self {
        Self(Vec::with_capacity(capacity))
    }

    pub fn push(&mut self, op: impl DeviceOp<Output = T> + 'static) {
        self.0.push(BoxedDeviceOp::new(op));
    }

    /// Panics if there is no such operation.
    pub fn remove(&mut self, index: usize) -> BoxedDeviceOp<T> {
        self.0.remove(index)
    }

    /// Call it as `(&ops).last()`, or else `DeviceOp::last` is meant.
    pub fn last(&self) -> Option<&BoxedDeviceOp<T>> {
        self.0.last()
    }
}

impl<T> From<Vec<BoxedDeviceOp<T>>> for DeviceOpVec<T> {
    fn from(ops: Vec<BoxedDeviceOp<T>>) -> Self {
        Self(ops)
    }
}

impl<T: Send> DeviceOp for DeviceOpVec<T> {
    type Output = Vec<T>;

    unsafe fn execute(self, context: &ExecutionContext) -> Result<Vec<T>, DeviceError> {
        self.0.into_iter().map(|op| unsafe { op.execute(context) }).collect()
    }

    fn device_id(&self) -> Option<usize> {
        self.0.iter().find_map(DeviceOp::device_id)
    }
}
awaitable!([T: Send] DeviceOpVec<T>);
