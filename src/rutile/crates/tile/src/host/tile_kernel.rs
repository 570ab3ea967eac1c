//! A launch of a Tile kernel, as an operation.

use super::arguments::Bound;
use super::entry::Entry;
use super::generics::Typed;
use super::request::Request;
use cuda_async::error::DeviceError;
use cuda_core::CudaStream;
use std::collections::BTreeMap;
use std::sync::Arc;

pub use super::jit_cache::jit_backend_compile_count as jit_compile_count;
pub use super::partition::{PartitionOp, unwrap_partition};
pub use super::tensor::ToHostVecOp;
pub use cuda_async::{device_buffer::*, device_context::*, device_future::*, device_operation::*};
pub use cuda_async::{launch::*, scheduling_policies::*};

/// Choices that change a kernel's speed, and not what it computes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CompileOptions {
    pub(crate) schedule: BTreeMap<String, i32>,
}

impl CompileOptions {
    pub fn new() -> Self {
        Self::default()
    }

    /// One choice of the schedule, such as `("stages", 4)`. `docs/hopper.md` lists them.
    pub fn choose(mut self, name: &str, value: i32) -> Self {
        let stored = if name == "ping_pong" { "turns" } else { name };
        self.schedule.insert(stored.to_owned(), value);
        self
    }

    pub fn num_worker_warps_per_cta(self, warps: i32) -> Self {
        self.choose("warps", warps)
    }

    /// Ignored, as the entry's hint is. The nearest choice is `resident`.
    pub fn occupancy(self, _blocks: i32) -> Self {
        self
    }

    /// Ignored, as [`Self::occupancy`] is.
    pub fn min_ctas_per_sm(self, _blocks: i32) -> Self {
        self
    }

    /// Ignored: kernels are optimised unless `RUTILE_DEBUG` is set.
    pub fn opt_level(self, _level: u8) -> Self {
        self
    }

    /// Ignored, as the entry's hint is. The nearest choice is `cluster`.
    pub fn num_cta_in_cga(self, _blocks: i32) -> Self {
        self
    }

    /// Ignored: a launch finds out what its arguments are multiples of.
    pub fn max_divisibility(self, _factor: i32) -> Self {
        self
    }
}

type Run<'a> = &'a mut dyn FnMut(&[Bound<'_>]);

/// What a launcher gives. It runs the operations `O` of its arguments and then the kernel, and gives the arguments back.
#[must_use = "a launch does nothing until it is run or awaited"]
pub struct Launch<O: DeviceOp> {
    arguments: O,
    bind: fn(&Output<O>, Run<'_>),
    request: Request,
}

/// # Safety
/// `bind` must give arguments of the types that the entry takes, with the generics in `typed`. For an `unsafe fn` entry,
/// the caller answers for the launch.
#[doc(hidden)]
pub unsafe fn launch<O: DeviceOp>(
    entry: &'static Entry,
    typed: Typed,
    arguments: O,
    bind: fn(&Output<O>, Run<'_>),
) -> Launch<O> {
    Launch { arguments, bind, request: Request::new(entry, typed) }
}

impl<O: DeviceOp> Launch<O> {
    /// Runs the arguments' operations, and then `finish`.
    unsafe fn run(
        self,
        context: &ExecutionContext,
        finish: impl Fn(Request, &[Bound<'_>]) -> Result<(), DeviceError>,
    ) -> Result<Output<O>, DeviceError> {
        let arguments = unsafe { self.arguments.execute(context) }?;
        let (mut request, mut result) = (Some(self.request), Ok(()));
        (self.bind)(&arguments, &mut |bound| result = request.take().map_or(Ok(()), |request| finish(request, bound)));
        result.map(|()| arguments)
    }
}

impl<O: DeviceOp> DeviceOp for Launch<O> {
    type Output = Output<O>;

    unsafe fn execute(self, context: &ExecutionContext) -> Result<Output<O>, DeviceError> {
        unsafe { self.run(context, |request, bound| request.launch(context.get_cuda_stream(), bound)) }
    }

    fn device_id(&self) -> Option<usize> {
        self.arguments.device_id()
    }
}
impl<O: DeviceOp> GraphNode for Launch<O> {}
cuda_async::awaitable!([O: DeviceOp] Launch<O>);

/// The settings of a launch.
pub trait TileKernel: DeviceOp {
    /// All of the kernel's generics as Rust source, in order, with an item for each axis of an array. It is needed if
    /// the arguments leave any open.
    fn generics(self, generics: Vec<String>) -> Self;

    /// Needed if there is no output. Otherwise it must be the outputs' grid, or within it if they allow a `prefix`.
    fn grid(self, grid: (u32, u32, u32)) -> Self;

    /// The same as [`Self::grid`].
    fn const_grid(self, grid: (u32, u32, u32)) -> Self {
        self.grid(grid)
    }

    /// What [`Self::grid`] was given, or else zeros.
    fn get_launch_grid(&self) -> (u32, u32, u32);

    fn compile_options(self, options: CompileOptions) -> Self;

    /// Ignored: the launches of a graph overlap by themselves where their tensors allow it, and others run in order.
    ///
    /// # Safety
    /// There is nothing to uphold; the method is `unsafe` as cutile-rs's is.
    unsafe fn programmatic_dependent_launch(self) -> Self {
        self
    }

    /// Compiles and loads what the launch would run, and does not launch it. The arguments' operations do run.
    fn compile(self) -> Result<(), DeviceError> {
        let stream = global_policy(self.device_id().unwrap_or_else(get_default_device))?.next_stream()?;
        self.compile_on(&stream)
    }

    fn compile_on(self, stream: &Arc<CudaStream>) -> Result<(), DeviceError>;
}

impl<O: DeviceOp> TileKernel for Launch<O> {
    fn generics(mut self, generics: Vec<String>) -> Self {
        self.request.generics = Some(generics);
        self
    }

    fn grid(mut self, grid: (u32, u32, u32)) -> Self {
        self.request.grid = Some(grid.into());
        self
    }

    fn get_launch_grid(&self) -> (u32, u32, u32) {
        self.request.grid.unwrap_or_default().into()
    }

    fn compile_options(mut self, options: CompileOptions) -> Self {
        self.request.options = options;
        self
    }

    fn compile_on(self, stream: &Arc<CudaStream>) -> Result<(), DeviceError> {
        stream.context().bind_to_thread()?;
        let context = ExecutionContext::new(stream.clone());
        // SAFETY: the arguments are held until the stream is idle.
        let _arguments = unsafe { self.run(&context, |request, bound| request.compile(stream.context(), bound)) }?;
        Ok(stream.synchronize()?)
    }
}
