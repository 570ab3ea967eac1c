//! The trait of lazy operations, and the ways to compose and run them.

use crate::cuda_graph::CudaGraph;
use crate::device_context;
use crate::device_future::DeviceFuture;
use crate::error::DeviceError;
use crate::scheduling_policies::SchedulingPolicy;
use cuda_core::CudaStream;
use std::sync::Arc;

pub use crate::basic::{BoxedDeviceOp, DeviceOpVec, Operation, Value, empty, operation, value, with_context};
pub use crate::conversions::{DeviceOpUnwrapArc, IntoDeviceOp};
pub use crate::execution_context::{DeviceOrdinal, ExecutionContext};
pub use crate::once::{Part, SharedDeviceOp, shared};
pub use crate::tuples::{Tuple, Zip, Zippable};
pub use crate::{unzip, zip};

/// cuda-oxide's name for [`DeviceOp`].
pub use DeviceOp as DeviceOperation;

// Upstream has a trait for unzipping each size of tuple, and programs import them by name.
#[doc(hidden)]
pub use {
    DeviceOp as Unzippable1, DeviceOp as Unzippable2, DeviceOp as Unzippable3, DeviceOp as Unzippable4,
    DeviceOp as Unzippable5, DeviceOp as Unzippable6, DeviceOp as Unzippable7, DeviceOp as Unzippable8,
};

/// What an operation gives. `O::Output` alone could also mean that of `IntoFuture`.
pub type Output<O> = <O as DeviceOp>::Output;

/// An operation that a graph can record. It is for bounds, since a graph here tries to record any operation.
pub trait GraphNode: DeviceOp {}

/// Work for a device that has not been given a stream yet.
#[must_use = "an operation does nothing until it is run or awaited"]
pub trait DeviceOp:
    Send + Sized + IntoFuture<Output = Result<<Self as DeviceOp>::Output, DeviceError>, IntoFuture: Send>
{
    type Output: Send;

    /// Puts the work on the context's stream, and does not wait for it.
    ///
    /// # Safety
    /// Until the work has ended, the output may go only to further work on that stream. Buffers and tensors order their
    /// own uses, so this concerns host memory and bare addresses.
    unsafe fn execute(self, context: &ExecutionContext) -> Result<Output<Self>, DeviceError>;

    /// The device that the operation is tied to. Without one, `sync` and `.await` use the default device.
    fn device_id(&self) -> Option<usize> {
        None
    }

    /// Runs on the next stream of the device's pool, and waits.
    fn sync(self) -> Result<Output<Self>, DeviceError> {
        let stream = device_context::next_stream(self.device_id())?;
        self.sync_on(&stream)
    }

    /// Runs on a stream, and waits.
    fn sync_on(self, stream: &Arc<CudaStream>) -> Result<Output<Self>, DeviceError> {
        // SAFETY: the output is held until the stream is idle.
        let output = unsafe { self.async_on(stream) }?;
        stream.synchronize()?;
        Ok(output)
    }

    /// Runs on a stream, and does not wait.
    ///
    /// # Safety
    /// As for [`Self::execute`].
    unsafe fn async_on(self, stream: &Arc<CudaStream>) -> Result<Output<Self>, DeviceError> {
        stream.context().bind_to_thread()?;
        unsafe { self.execute(&ExecutionContext::new(stream.clone())) }
    }

    /// A future that runs the operation on the policy's next stream.
    fn schedule(
        self,
        policy: &(impl SchedulingPolicy + ?Sized),
    ) -> Result<DeviceFuture<Output<Self>, Self>, DeviceError> {
        Ok(DeviceFuture::scheduled(self, ExecutionContext::new(policy.next_stream()?)))
    }

    /// Records the work in a graph, without running it.
    fn graph_on(self, stream: Arc<CudaStream>) -> Result<CudaGraph<Output<Self>>, DeviceError> {
        CudaGraph::capture(stream, self)
    }

    /// As [`Self::graph_on`], on a stream of its own.
    fn graph(self) -> Result<CudaGraph<Output<Self>>, DeviceError> {
        let device_id = self.device_id().unwrap_or_else(device_context::get_default_device);
        self.graph_on(device_context::with_cuda_context(device_id, |context| context.new_stream())??)
    }

    /// Follows this with the operation that `f` makes of its output, on the same stream.
    fn then<O: DeviceOp, F: FnOnce(Output<Self>) -> O + Send>(self, f: F) -> impl DeviceOp<Output = Output<O>> {
        self.and_then_with_context(move |_, output| f(output))
    }

    /// cuda-oxide's name for [`Self::then`].
    fn and_then<O: DeviceOp, F: FnOnce(Output<Self>) -> O + Send>(self, f: F) -> impl DeviceOp<Output = Output<O>> {
        self.then(f)
    }

    /// Another name for [`Self::then`].
    fn apply<O: DeviceOp, F: FnOnce(Output<Self>) -> O + Send>(self, f: F) -> impl DeviceOp<Output = Output<O>> {
        self.then(f)
    }

    /// The same as [`Self::then`], whose function may run other operations too.
    ///
    /// # Safety
    /// There is nothing to uphold; the method is `unsafe` as cutile-rs's is.
    unsafe fn then_unchecked<O, F>(self, f: F) -> impl DeviceOp<Output = Output<O>>
    where
        O: DeviceOp,
        F: FnOnce(Output<Self>) -> O + Send,
    {
        self.then(f)
    }

    /// Shows the output to `f` once the work has been enqueued.
    fn inspect<F: FnOnce(&Output<Self>) + Send>(self, f: F) -> impl DeviceOp<Output = Output<Self>> {
        self.map(|output| {
            f(&output);
            output
        })
    }

    fn and_then_with_context<O, F>(self, f: F) -> impl DeviceOp<Output = Output<O>>
    where
        O: DeviceOp,
        F: FnOnce(&ExecutionContext, Output<Self>) -> O + Send,
    {
        // SAFETY: the second operation is further work on the same stream.
        operation(self.device_id(), move |context| unsafe { f(context, self.execute(context)?).execute(context) })
    }

    fn map<T: Send, F: FnOnce(Output<Self>) -> T + Send>(self, f: F) -> impl DeviceOp<Output = T> {
        self.try_map(move |output| Ok(f(output)))
    }

    /// As [`Self::map`], with a function that can fail.
    fn try_map<T, F>(self, f: F) -> impl DeviceOp<Output = T>
    where
        T: Send,
        F: FnOnce(Output<Self>) -> Result<T, DeviceError> + Send,
    {
        // SAFETY: the result stands in for the output.
        operation(self.device_id(), move |context| f(unsafe { self.execute(context) }?))
    }

    fn arc(self) -> impl DeviceOp<Output = Arc<Output<Self>>>
    where
        Output<Self>: Sync,
    {
        self.map(Arc::new)
    }

    /// An operation that can be cloned. The first clone to run does the work, and all give the same `Arc`.
    fn shared(self) -> SharedDeviceOp<Output<Self>>
    where
        Self: 'static,
        Output<Self>: Sync,
    {
        SharedDeviceOp::new(self.arc().boxed())
    }

    fn boxed(self) -> BoxedDeviceOp<Output<Self>>
    where
        Self: 'static,
    {
        BoxedDeviceOp::new(self)
    }

    /// An operation for each member of the output. The first of them to run does the work.
    fn unzip(self) -> <Output<Self> as Tuple>::Parts<Self>
    where
        Output<Self>: Tuple,
    {
        <Output<Self> as Tuple>::parts(self)
    }

    fn first(self) -> impl DeviceOp<Output = <Output<Self> as Tuple>::First>
    where
        Output<Self>: Tuple,
    {
        self.map(Tuple::into_first)
    }

    fn last(self) -> impl DeviceOp<Output = <Output<Self> as Tuple>::Last>
    where
        Output<Self>: Tuple,
    {
        self.map(Tuple::into_last)
    }
}
