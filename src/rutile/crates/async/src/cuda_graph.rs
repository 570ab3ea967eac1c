//! Operations that are recorded once, and replayed with one launch.

use crate::device_operation::{DeviceOp, ExecutionContext, Output};
use crate::error::DeviceError;
use cuda_core::CudaStream;
use std::sync::Arc;

/// Recorded work, with the output `T` of the operation that it came from. It keeps its buffers alive, and each launch
/// is ordered with all other work on them.
pub struct CudaGraph<T> {
    graph: Arc<cuda_core::CudaGraph>,
    stream: Arc<CudaStream>,
    output: Option<T>,
}

/// Records the operations of [`CudaGraph::scope`].
pub struct Scope(ExecutionContext);

impl Scope {
    /// The operation's borrows end here, so the next one can read what it writes.
    pub fn record<O: DeviceOp>(&self, op: O) -> Result<Output<O>, DeviceError> {
        // SAFETY: nothing runs until the graph is launched, and a stream that records takes no work on host memory.
        unsafe { op.execute(&self.0) }
    }
}

impl CudaGraph<()> {
    /// The graph of all that `record` records.
    pub fn scope(
        stream: &Arc<CudaStream>,
        record: impl FnOnce(&Scope) -> Result<(), DeviceError>,
    ) -> Result<Self, DeviceError> {
        Self::recorded(stream.clone(), record)
    }
}

impl<T> CudaGraph<T> {
    /// The graph of one operation.
    pub fn capture(stream: Arc<CudaStream>, op: impl DeviceOp<Output = T>) -> Result<Self, DeviceError> {
        Self::recorded(stream, |scope| scope.record(op))
    }

    fn recorded(
        stream: Arc<CudaStream>,
        record: impl FnOnce(&Scope) -> Result<T, DeviceError>,
    ) -> Result<Self, DeviceError> {
        let (graph, output) = stream.capture(|| record(&Scope(ExecutionContext::new(stream.clone()))))?;
        Ok(Self { graph: Arc::new(graph), stream, output: Some(output) })
    }

    /// The stream that it was recorded on.
    pub fn stream(&self) -> &Arc<CudaStream> {
        &self.stream
    }

    /// The recorded operation's output, once. Its buffers are the ones that each launch writes.
    pub fn take_output(&mut self) -> Option<T> {
        self.output.take()
    }

    /// An operation that replays the graph.
    pub fn launch(&self) -> GraphLaunch {
        GraphLaunch { graph: self.graph.clone(), device_id: self.stream.context().ordinal() }
    }

    /// Starts an operation on the graph's stream, such as a copy to one of its inputs, and does not wait.
    pub fn update(&self, op: impl DeviceOp<Output = ()>) -> Result<(), DeviceError> {
        // SAFETY: there is no output.
        unsafe { op.async_on(&self.stream) }
    }
}

/// See [`CudaGraph::launch`].
pub struct GraphLaunch {
    graph: Arc<cuda_core::CudaGraph>,
    device_id: usize,
}

impl DeviceOp for GraphLaunch {
    type Output = ();

    unsafe fn execute(self, context: &ExecutionContext) -> Result<(), DeviceError> {
        Ok(self.graph.launch(context.get_cuda_stream())?)
    }

    fn device_id(&self) -> Option<usize> {
        Some(self.device_id)
    }
}
awaitable!([] GraphLaunch);

/// A model that is run again and again, such as by a graph that it holds.
pub trait Module {
    type Input: Send;
    type Output: Send;

    fn forward(&mut self, input: Self::Input) -> Result<Self::Output, DeviceError>;
}
