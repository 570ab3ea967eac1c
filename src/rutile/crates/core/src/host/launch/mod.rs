//! Launches a kernel: packs its arguments, plans its grid, and enqueues its code.

pub(crate) mod arguments;
pub(crate) mod atomics;
pub(crate) mod config;
pub(crate) mod contract;
pub(crate) mod descriptors;
pub(crate) mod plan;
pub(crate) mod segments;
pub(crate) mod shape;
pub(crate) mod slices;
pub(crate) mod spec;
pub(crate) mod structs;

pub use self::contract::{LaunchContractError, PreparedLaunch};
pub use self::{config::*, spec::*};
pub use crate::host::DeviceLaunchLimits;

use self::arguments::{Argument, Packed, require_apart};
use self::plan::{Geometry, Plan};
use self::shape::Shape;
use self::slices::Source;
use crate::host::driver::gpu::{self, Gpu};
use crate::host::driver::stream::order;
use crate::host::driver::{cpu, overlap, vulkan};
use crate::host::error::{DriverError, check, refused};
use crate::host::memory::allocation::claiming;
use crate::host::program::Kernel;
use crate::host::program::loaded::Loaded;
use crate::host::{CudaStream, lock, sys};
use cudarc::driver::sys::{self as driver, CUfunction_attribute as Attribute};
use std::mem::MaybeUninit;

/// # Safety
/// The arguments must have the types of the kernel's parameters. The caller answers for an `unsafe` kernel, and for a
/// promised launch.
#[doc(hidden)]
pub unsafe fn launch(
    stream: &CudaStream,
    kernel: &'static Kernel,
    geometry: Geometry,
    arguments: &[Argument<'_>],
) -> Result<(), DriverError> {
    let mut packed = Packed::default();
    packed.fill(kernel, arguments)?;
    require_apart(kernel, arguments)?;
    let Some(Plan { shape, limits, loaded }) = Plan::of(stream.context(), kernel, geometry, &mut packed)? else {
        return Ok(());
    };
    packed.write(kernel.limits_offset, &limits);
    unsafe { submit(stream, loaded, shape, &packed, arguments) }
}

/// Enqueues loaded code, after all other work on its arrays.
///
/// # Safety
/// `packed` must hold `arguments` and the hidden parameters, and the launch must suit the code.
#[inline]
#[doc(hidden)]
pub unsafe fn submit(
    stream: &CudaStream,
    loaded: &'static Loaded,
    shape: Shape,
    packed: &Packed,
    arguments: &[Argument<'_>],
) -> Result<(), DriverError> {
    let shape = Shape { shared_bytes: loaded.used_shared(shape.shared_bytes), ..shape };
    loaded.allow_shared(shape.shared_bytes)?;
    let context = stream.context();
    if let Some(gpu) = context.gpu {
        return unsafe { on_gpu(gpu, stream, loaded, shape, packed, arguments) };
    }
    if let Some(device) = context.vulkan {
        return unsafe { on_vulkan(device, stream, loaded, shape, packed, arguments) };
    }
    if shape.is_cooperative {
        loaded.require_room(&shape)?;
    }
    context.take_failure()?;
    let _entered = context.enter()?;
    claim(stream, loaded.kernel, arguments)?;
    let work = cpu::Work::new(loaded, shape, packed, arguments);
    let done = stream.on_cpu(move || work.run());
    // The caller can read a host slice without waiting, so it must learn of a failure now.
    if arguments.iter().flat_map(|argument| &argument.region).any(|region| matches!(region.source, Source::Host)) {
        return done;
    }
    done.unwrap_or_else(|error| context.keep_failure(error));
    Ok(())
}

#[inline]
fn claim(stream: &CudaStream, kernel: &Kernel, arguments: &[Argument<'_>]) -> Result<(), DriverError> {
    let context = stream.context();
    for (parameter, argument) in kernel.parameters.iter().zip(arguments) {
        let (Some(region), name) = (&argument.region, &parameter.name) else { continue };
        let misplaced =
            |place: &str| kernel.refuse(format_args!("is launched on {context:?}, but `{name}` is {place}"));
        match &region.source {
            Source::Device(allocation) if **allocation.context() == **context => {
                stream.claim(allocation, parameter.writes)?
            }
            Source::Device(allocation) => return Err(misplaced(&format!("on {:?}", allocation.context()))),
            Source::Host if context.is_cpu() => stream.refuse_if_recording("a host slice")?,
            Source::Host => return Err(misplaced("in host memory; copy it with `DeviceBuffer::from_host`")),
            Source::Cudarc(queue, _) if queue.context().cu_ctx() == context.cu_ctx() => {
                stream.refuse_if_recording("a borrowed buffer of cudarc's")?;
                if queue.cu_stream() != stream.cu_stream() {
                    order(queue.cu_stream(), stream.cu_stream())?;
                }
            }
            Source::Cudarc(queue, _) => return Err(misplaced(&format!("on GPU {}", queue.context().ordinal()))),
        }
    }
    Ok(())
}

unsafe fn on_vulkan(
    device: &'static dyn vulkan::Device,
    stream: &CudaStream,
    loaded: &'static Loaded,
    shape: Shape,
    packed: &Packed,
    arguments: &[Argument<'_>],
) -> Result<(), DriverError> {
    let _entered = stream.context().enter()?;
    claim(stream, loaded.kernel, arguments)?;
    if !stream.is_recording() {
        return device.raise_panic().and_then(|()| unsafe { device.launch(loaded.function, &shape, packed) });
    }
    device.prepare(loaded.function, &shape)?;
    let packed = Box::new(packed.clone());
    stream.on_cpu(move || unsafe { device.launch(loaded.function, &shape, &packed) })
}

#[inline]
unsafe fn on_gpu(
    gpu: &Gpu,
    stream: &CudaStream,
    loaded: &'static Loaded,
    shape: Shape,
    packed: &Packed,
    arguments: &[Argument<'_>],
) -> Result<(), DriverError> {
    let (kernel, handle) = (loaded.kernel, stream.cu_stream());
    if gpu.has_panic() && !stream.is_recording() {
        gpu.collect()?;
    }
    let _entered = gpu.enter()?;
    let enqueue = |packed: &Packed| unsafe { enqueue(handle, loaded, &shape, packed) };
    let enqueue_or_capture = || {
        if stream.is_recording()
            && let Some(recording) = &mut *lock(&stream.recording)
        {
            let launches = &mut recording.launches;
            return overlap::capture(launches, (gpu, handle), (loaded, &shape), (packed, arguments), enqueue);
        }
        enqueue(packed)
    };
    claiming(|| claim(stream, kernel, arguments), enqueue_or_capture)?;
    for region in arguments.iter().flat_map(|argument| &argument.region) {
        if let Source::Cudarc(queue, _) = &region.source
            && queue.cu_stream() != handle
        {
            order(handle, queue.cu_stream())?;
        }
    }
    Ok(())
}

#[inline]
unsafe fn enqueue(stream: sys::CUstream, loaded: &Loaded, shape: &Shape, packed: &Packed) -> Result<(), DriverError> {
    let kernel = loaded.kernel;
    let (mut few, mut many) = ([const { MaybeUninit::<*const u8>::uninit() }; 64], Vec::new());
    let pointers = if kernel.slots.len() < few.len() {
        &mut few[..]
    } else {
        many.reserve(kernel.slots.len() + 1);
        many.spare_capacity_mut()
    };
    for (pointer, &slot) in pointers.iter_mut().zip(&kernel.slots) {
        pointer.write(packed.at(slot.into()));
    }
    pointers[kernel.slots.len()].write(packed.at(kernel.descriptors_offset()));

    let (function, pointers) = (loaded.function as sys::CUfunction, pointers.as_mut_ptr().cast());
    let ([x, y, z], [width, height, depth], no_extra) = (shape.grid, shape.block, std::ptr::null_mut());
    let status = unsafe {
        if shape.is_paired || shape.is_cooperative || kernel.rules.cluster.is_some() {
            gpu::configured(shape, stream, |config| driver::cuLaunchKernelEx(config, function, pointers, no_extra))
        } else {
            let shared_bytes = shape.shared_bytes;
            driver::cuLaunchKernel(function, x, y, z, width, height, depth, shared_bytes, stream, pointers, no_extra)
        }
    };
    check(status).or_else(|error| explain(error, loaded, shape))
}

#[cold]
fn explain(error: DriverError, loaded: &Loaded, shape: &Shape) -> Result<(), DriverError> {
    let name = &loaded.kernel.name;
    if error.0 == sys::cudaError_enum_CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE {
        loaded.require_room(shape)?;
    } else if error.0 == sys::cudaError_enum_CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES {
        let registers = loaded.attribute(Attribute::CU_FUNC_ATTRIBUTE_NUM_REGS)?;
        let most = loaded.attribute(Attribute::CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)?;
        return Err(refused(format!(
            "kernel `{name}` uses {registers} registers, so its block can have {most} threads, not {:?}; \
             `#[launch_bounds]` makes it use fewer",
            shape.block
        )));
    }
    Err(DriverError::with_message(error.0, format!("launching kernel `{name}`: {error}")))
}
