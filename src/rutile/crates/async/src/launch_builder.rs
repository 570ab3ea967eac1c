//! Builds a launch of an entry of PTX or a cubin from elsewhere, one argument at a time.

use crate::device_operation::{DeviceOp, ExecutionContext, GraphNode};
use crate::error::DeviceError;
use crate::launch::AsyncKernelLaunch;
use cuda_core::sys::CUdeviceptr;
use cuda_core::{CudaFunction, DeviceCopy, LaunchConfig, RawDeviceBuffer};
use std::marker::PhantomData;
use std::sync::Arc;

/// A launch that has yet to be vouched for. Its arguments may borrow for `'a`.
#[derive(Debug)]
pub struct AsyncKernelLaunchBuilder<'a>(AsyncKernelLaunch, PhantomData<&'a ()>);

impl<'a> AsyncKernelLaunchBuilder<'a> {
    pub fn new(function: Arc<CudaFunction>) -> Self {
        Self(AsyncKernelLaunch::new(function), PhantomData)
    }

    pub fn push_arg(&mut self, argument: impl KernelArgument) -> &mut Self {
        argument.push_arg(self);
        self
    }

    pub fn push_arg_arc(&mut self, argument: &Arc<impl ArcKernelArgument>) -> &mut Self {
        argument.push_arg_arc(self);
        self
    }

    pub fn push_args(&mut self, arguments: impl KernelArguments) -> &mut Self {
        arguments.push_args(self);
        self
    }

    pub fn push_scalar_arg<T: Copy + 'a>(&mut self, value: T) -> &mut Self {
        self.0.push_arg(value);
        self
    }

    /// # Safety
    /// The memory must stay valid, and free of conflicting work, until the launch has ended.
    pub unsafe fn push_device_ptr(&mut self, address: CUdeviceptr) -> &mut Self {
        self.push_scalar_arg(address)
    }

    /// Passes the value's bytes, and keeps it until the launch has ended.
    ///
    /// # Safety
    /// The entry must be able to take those bytes.
    pub unsafe fn push_boxed_arg_unchecked<T: Send + 'static>(&mut self, value: Box<T>) -> &mut Self {
        self.0.push_bytes_of(&*value);
        self.0.owners.push(Box::new(std::sync::Mutex::new(value)));
        self
    }

    /// Orders the launch with other work on this memory, and keeps the memory until the launch has ended.
    pub fn retain_buffer(&mut self, storage: RawDeviceBuffer, writes: bool) {
        self.0.buffers.push((storage, writes));
    }

    pub fn set_launch_config(&mut self, config: LaunchConfig) -> &mut Self {
        self.0.set_launch_config(config);
        self
    }

    pub fn set_cluster_dim(&mut self, cluster: (u32, u32, u32)) -> &mut Self {
        self.0.settings.cluster = Some(cluster);
        self
    }

    pub fn set_cooperative(&mut self, is_cooperative: bool) -> &mut Self {
        self.0.settings.is_cooperative = is_cooperative;
        self
    }

    /// Lets the launch start before the one that it follows has ended, on sm_90 and later.
    ///
    /// # Safety
    /// The entry must wait with `griddepcontrol` before it uses memory that conflicts with earlier work.
    pub unsafe fn programmatic_dependent_launch(&mut self) -> &mut Self {
        self.0.settings.is_dependent = true;
        self
    }

    /// # Safety
    /// As for [`AsyncKernelLaunch::trust`], which includes whatever the arguments borrow.
    pub unsafe fn finalize_unchecked(mut self, config: LaunchConfig) -> AsyncKernelLaunch {
        unsafe { self.0.set_launch_config(config).trust() };
        self.0
    }

    /// Enqueues the launch, with the grid of [`Self::set_launch_config`].
    ///
    /// # Safety
    /// As for [`Self::finalize_unchecked`].
    pub unsafe fn execute(mut self, context: &ExecutionContext) -> Result<(), DeviceError> {
        unsafe { self.0.trust() };
        unsafe { self.0.execute(context) }
    }
}

/// A value that fills one or more of an entry's parameters.
pub trait KernelArgument {
    fn push_arg(self, launch: &mut AsyncKernelLaunchBuilder<'_>);
}

impl<T: DeviceCopy> KernelArgument for T {
    fn push_arg(self, launch: &mut AsyncKernelLaunchBuilder<'_>) {
        launch.0.push_arg(self);
    }
}

/// The same, for a value that is shared.
pub trait ArcKernelArgument {
    fn push_arg_arc(self: &Arc<Self>, launch: &mut AsyncKernelLaunchBuilder<'_>);
}

/// A tuple of arguments.
pub trait KernelArguments {
    fn push_args(self, launch: &mut AsyncKernelLaunchBuilder<'_>);
}

macro_rules! tuples {
    () => { tuples!(@); };
    (@ $($T:ident)*) => {
        #[allow(non_snake_case)]
        impl<$($T: KernelArgument),*> KernelArguments for ($($T,)*) {
            fn push_args(self, _launch: &mut AsyncKernelLaunchBuilder<'_>) {
                let ($($T,)*) = self;
                $($T.push_arg(_launch);)*
            }
        }
    };
    ($First:ident $($Rest:ident)*) => {
        tuples!(@ $First $($Rest)*);
        tuples!($($Rest)*);
    };
}
tuples!(A B C D E F G H I J K L M N O P Q R S T U V W X Y Z AA AB AC AD AE AF);

/// A launch that holds what it uses, and gives that back as its output.
#[derive(Debug)]
pub struct OwnedAsyncKernelLaunch<R>(AsyncKernelLaunch, R);

impl<R: Send> OwnedAsyncKernelLaunch<R> {
    pub fn new(launch: AsyncKernelLaunch, resources: R) -> Self {
        Self(launch, resources)
    }
}

impl<R: Send> DeviceOp for OwnedAsyncKernelLaunch<R> {
    type Output = R;

    unsafe fn execute(self, context: &ExecutionContext) -> Result<R, DeviceError> {
        unsafe { self.0.execute(context) }.map(|()| self.1)
    }

    fn device_id(&self) -> Option<usize> {
        self.0.device_id()
    }
}
impl<R: Send> GraphNode for OwnedAsyncKernelLaunch<R> {}
awaitable!([R: Send] OwnedAsyncKernelLaunch<R>);
