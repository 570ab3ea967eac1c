//! How operations are given streams.

use crate::error::DeviceError;
use cuda_core::{CudaContext, CudaStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

pub trait SchedulingPolicy: Send + Sync {
    fn next_stream(&self) -> Result<Arc<CudaStream>, DeviceError>;
}

impl<P: SchedulingPolicy + ?Sized> SchedulingPolicy for Arc<P> {
    fn next_stream(&self) -> Result<Arc<CudaStream>, DeviceError> {
        P::next_stream(self)
    }
}

/// Puts every operation on one stream, so that they run in order.
pub struct SingleStream(Arc<CudaStream>);

impl SingleStream {
    pub fn new(context: &Arc<CudaContext>) -> Result<Self, DeviceError> {
        Ok(Self(context.new_stream()?))
    }

    pub fn from_stream(stream: Arc<CudaStream>) -> Self {
        Self(stream)
    }

    pub fn stream(&self) -> &Arc<CudaStream> {
        &self.0
    }
}

impl SchedulingPolicy for SingleStream {
    fn next_stream(&self) -> Result<Arc<CudaStream>, DeviceError> {
        Ok(self.0.clone())
    }
}

/// Takes its streams in turn, so that independent operations can overlap.
pub struct StreamPoolRoundRobin {
    streams: Vec<Arc<CudaStream>>,
    turn: AtomicUsize,
}

impl StreamPoolRoundRobin {
    pub fn new(context: &Arc<CudaContext>, count: usize) -> Result<Self, DeviceError> {
        if count == 0 {
            return Err(DeviceError::Launch("a pool needs at least one stream".into()));
        }
        let streams = (0..count).map(|_| context.new_stream()).collect::<Result<_, _>>()?;
        Ok(Self { streams, turn: AtomicUsize::new(0) })
    }
}

impl SchedulingPolicy for StreamPoolRoundRobin {
    fn next_stream(&self) -> Result<Arc<CudaStream>, DeviceError> {
        Ok(self.streams[self.turn.fetch_add(1, Ordering::Relaxed) % self.streams.len()].clone())
    }
}
