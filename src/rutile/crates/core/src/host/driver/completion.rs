//! Keeps values alive for as long as a stream needs them.

use super::stream::Queue;
use crate::host::error::{DriverError, check};
use crate::host::{CudaEvent, CudaStream, lock};
use cudarc::driver::sys as driver;
use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, Weak};

enum Until {
    /// An event, and the handle of its stream.
    Reached(CudaEvent, usize),
    /// No buffer remembers this stream any longer.
    Forgotten(Weak<cudarc::driver::CudaStream>),
}

impl Until {
    /// `busy` has the streams that have not reached an earlier event, and so need not be asked about this one.
    fn has_come(&self, busy: &mut BTreeSet<usize>) -> bool {
        match self {
            Self::Reached(event, stream) => {
                let query = || check(unsafe { driver::cuEventQuery(event.cu_event()) });
                let on_vulkan = || event.mark().is_some_and(|mark| mark.is_reached().unwrap_or(false));
                let is_done = !busy.contains(stream)
                    && event.context().gpu.map_or_else(on_vulkan, |gpu| gpu.aside(query).is_ok());
                busy.extend((!is_done).then_some(stream));
                is_done
            }
            Self::Forgotten(queue) => queue.strong_count() == 0,
        }
    }
}

static KEPT: Mutex<Vec<(Until, Box<dyn Send>)>> = Mutex::new(Vec::new());

fn keep(until: Until, owner: Box<dyn Send>) {
    lock(&KEPT).push((until, owner));
    release_finished();
}

/// Drops what is no longer needed. That may call the driver, which its own threads must not do.
pub(crate) fn release_finished() {
    let mut busy = BTreeSet::new();
    let finished = Vec::from_iter(lock(&KEPT).extract_if(.., |(until, _)| until.has_come(&mut busy)));
    drop(finished);
}

/// Keeps `owner` until the work that is on the stream has ended, and drops it at a later wait or call of this function.
/// A graph that the stream is recording keeps it instead. If this fails, it is never dropped.
pub fn retain_until_complete(owner: impl Send + 'static, stream: &CudaStream) -> Result<(), DriverError> {
    if let Some(recording) = &mut *lock(&stream.recording) {
        lock(&recording.owners).push(Box::new(owner));
        return Ok(());
    }
    if stream.context().is_cpu() {
        return Ok(());
    }
    let owner = std::mem::ManuallyDrop::new(owner);
    drop(stream.enter_unrecorded("keeping a value until the stream's work ends")?);
    keep(
        Until::Reached(stream.record_event(None)?, stream.cu_stream() as usize),
        Box::new(std::mem::ManuallyDrop::into_inner(owner)),
    );
    Ok(())
}

/// Keeps the owner of another library's stream until no buffer can use that stream.
pub(crate) fn retain_while_used(owner: impl Send + 'static, queue: Queue) {
    let until = Until::Forgotten(Arc::downgrade(&queue));
    drop(queue);
    keep(until, Box::new(owner));
}
