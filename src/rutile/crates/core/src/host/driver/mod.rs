//! The devices: contexts, streams, events and graphs, on a GPU and on the CPU device, and what kernels report.

pub(crate) mod borrowed;
pub mod completion;
pub(crate) mod context;
pub(crate) mod cpu;
pub(crate) mod dependencies;
pub(crate) mod event;
pub(crate) mod formatting;
mod functions;
pub(crate) mod gpu;
pub(crate) mod graph;
pub(crate) mod mailbox;
pub(crate) mod overlap;
pub(crate) mod queries;
pub(crate) mod stream;
pub mod sys;
pub(crate) mod vulkan;
