//! Launches of kernels with a `#[launch_contract]`, which are checked once and then made many times.

use super::arguments::{Argument, Packed};
use super::launch;
use super::plan::Geometry;
use super::shape::Shape;
use crate::host::error::DriverError;
use crate::host::program::Kernel;
use crate::host::program::loaded::Loaded;
use crate::host::program::marker::KernelMarker;
use crate::host::program::rules::{Condition, Expression};
use crate::host::{CudaContext, CudaFunction, CudaStream, LaunchConfig};
use std::marker::PhantomData;
use std::{fmt, sync::Arc};

/// A grid and a block that suit the kernel `K` on one device.
pub struct PreparedLaunch<K> {
    config: LaunchConfig,
    function: CudaFunction,
    kernel: &'static Kernel,
    marker: PhantomData<fn() -> K>,
}

impl<K> PreparedLaunch<K> {
    pub fn config(&self) -> LaunchConfig {
        self.config
    }

    /// The kernel's general code, to ask for its registers and occupancy on a GPU. Only its launcher may launch it.
    pub fn function(&self) -> &CudaFunction {
        &self.function
    }

    /// Fails unless the stream is on the device that the launch was prepared for.
    #[inline]
    pub fn validate_stream(&self, stream: &CudaStream) -> Result<(), LaunchContractError> {
        match stream.context() == self.function.context() {
            true => Ok(()),
            false => Err(LaunchContractError::ContextMismatch { kernel: &self.kernel.name }),
        }
    }
}

impl<K> Clone for PreparedLaunch<K> {
    fn clone(&self) -> Self {
        Self { function: self.function.clone(), ..*self }
    }
}

impl<K> fmt::Debug for PreparedLaunch<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PreparedLaunch({}, {:?})", self.kernel.name, self.config)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LaunchContractError {
    #[non_exhaustive]
    ZeroExtent { kernel: &'static str },
    #[non_exhaustive]
    BlockShapeMismatch { kernel: &'static str, required: (u32, u32, u32), actual: (u32, u32, u32) },
    #[non_exhaustive]
    BlockThreadsExceedContract { kernel: &'static str, max: u32, actual: u64 },
    /// The launch was prepared for another device than the stream's.
    #[non_exhaustive]
    ContextMismatch { kernel: &'static str },
    #[non_exhaustive]
    SizeRequirementViolated { kernel: &'static str, relation: &'static str, lhs: u64, rhs: u64 },
    #[non_exhaustive]
    SizeRequirementOverflow { kernel: &'static str, relation: &'static str },
    /// Any other cause, which its message gives.
    Driver(DriverError),
}

impl fmt::Display for LaunchContractError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ZeroExtent { kernel } => write!(f, "kernel `{kernel}` cannot be prepared for an empty grid or block"),
            Self::BlockShapeMismatch { kernel, required, actual } => {
                write!(f, "kernel `{kernel}` declares the block {required:?}, but the launch has {actual:?}")
            }
            Self::BlockThreadsExceedContract { kernel, max, actual } => {
                write!(f, "kernel `{kernel}` takes a block of at most {max} threads, not {actual}")
            }
            Self::ContextMismatch { kernel } => {
                write!(f, "kernel `{kernel}` was prepared for another device than the stream's")
            }
            Self::SizeRequirementViolated { kernel, relation, lhs, rhs } => {
                write!(f, "kernel `{kernel}` has the size requirement `{relation}`, but its sides are {lhs} and {rhs}")
            }
            Self::SizeRequirementOverflow { kernel, relation } => {
                write!(
                    f,
                    "kernel `{kernel}` has the size requirement `{relation}`, which overflows with these arguments"
                )
            }
            Self::Driver(error) => error.fmt(f),
        }
    }
}

impl std::error::Error for LaunchContractError {}

impl From<DriverError> for LaunchContractError {
    fn from(error: DriverError) -> Self {
        Self::Driver(error)
    }
}

pub fn prepare<K: KernelMarker>(
    context: &Arc<CudaContext>,
    config: LaunchConfig,
) -> Result<PreparedLaunch<K>, LaunchContractError> {
    let kernel = K::kernel()?;
    let loaded = load_for(context, kernel, &Shape::given(&config, &kernel.rules))?;
    Ok(PreparedLaunch {
        config,
        function: CudaFunction::embedded(context, loaded.cu_function()),
        kernel,
        marker: PhantomData,
    })
}

/// Checks a shape against the kernel's rules, and loads its general code.
fn load_for(
    context: &CudaContext,
    kernel: &'static Kernel,
    shape: &Shape,
) -> Result<&'static Loaded, LaunchContractError> {
    let (name, rules) = (kernel.name.as_str(), &kernel.rules);
    if shape.blocks() == 0 || shape.threads() == 0 {
        return Err(LaunchContractError::ZeroExtent { kernel: name });
    }
    if let Some(required) = rules.block.filter(|&block| block != shape.block) {
        return Err(LaunchContractError::BlockShapeMismatch {
            kernel: name,
            required: required.into(),
            actual: shape.block.into(),
        });
    }
    if shape.threads() > rules.max_threads.into() {
        return Err(LaunchContractError::BlockThreadsExceedContract {
            kernel: name,
            max: rules.max_threads,
            actual: shape.threads(),
        });
    }
    shape.check_limits(kernel)?;
    let mut on_shape = rules.conditions.iter().filter(|condition| condition.test.reads().is_empty());
    if let Some(unmet) = on_shape.find(|condition| !condition.test.holds(&Packed::default(), shape)) {
        return Err(kernel.refuse(shape.explain(unmet)).into());
    }
    let loaded = Loaded::get(context, kernel, kernel.choices(context)?[1])?;
    loaded.allow_shared(loaded.used_shared(shape.shared_bytes))?;
    if shape.is_cooperative {
        loaded.require_room(shape)?;
    }
    Ok(loaded)
}

/// # Safety
/// The arguments must have the types of the kernel's parameters, and the caller answers for an `unsafe` kernel.
#[inline]
pub unsafe fn launch_prepared<K>(
    stream: &CudaStream,
    prepared: &PreparedLaunch<K>,
    arguments: &[Argument<'_>],
) -> Result<(), LaunchContractError> {
    let PreparedLaunch { config, kernel, .. } = *prepared;
    prepared.validate_stream(stream)?;
    unsafe { launch(stream, kernel, Geometry::Checked(config), arguments) }.map_err(|error| {
        unmet_relation(kernel, &config, arguments).filter(|_| error.panic().is_none()).unwrap_or(error.into())
    })
}

#[cold]
fn unmet_relation(
    kernel: &'static Kernel,
    config: &LaunchConfig,
    arguments: &[Argument<'_>],
) -> Option<LaunchContractError> {
    let (mut packed, shape) = (Packed::default(), Shape::given(config, &kernel.rules));
    packed.fill(kernel, arguments).ok()?;
    kernel.rules.conditions.iter().find_map(|Condition { test, message }| {
        let relation =
            message.strip_prefix("requires `")?.strip_suffix('`').filter(|_| !test.holds(&packed, &shape))?;
        let Expression::Binary(_, sides) = test else { return None };
        let kernel = kernel.name.as_str();
        let [Some(first), Some(second)] = sides.each_ref().map(|side| side.evaluate(&packed, &shape)) else {
            return Some(LaunchContractError::SizeRequirementOverflow { kernel, relation });
        };
        // The rules have only `<` and `<=`, and so turn the others around.
        let (lhs, rhs) = if relation.contains('>') { (second, first) } else { (first, second) };
        Some(LaunchContractError::SizeRequirementViolated { kernel, relation, lhs: lhs as u64, rhs: rhs as u64 })
    })
}
