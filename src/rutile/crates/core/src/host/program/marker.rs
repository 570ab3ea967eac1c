//! How a launcher finds its kernel.
//!
//! `#[kernel]` makes a marker type, with the kernel's generics. The crate is compiled twice, for the host and for the
//! device, and a marker has the same `TypeId` both times. So even two closures with one name are told apart.

use super::Kernel;
use crate::host::error::DriverError;
use crate::host::lock;
use cuda_device::__private::Kernel as Declaration;
use std::any::TypeId;
use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::sync::Mutex;

/// # Safety
/// `DECLARATION` must have the key of `Self`.
pub unsafe trait KernelMarker: Sized {
    /// The device build compiles each instance for which this is mentioned.
    const DECLARATION: &'static Declaration;
    /// Why this build has no code for the kernel, if it has none. Any launch of it then fails the build.
    const ABSENCE: &'static str = "";

    #[inline]
    fn kernel() -> Result<&'static Kernel, DriverError> {
        const { assert!(Self::ABSENCE.is_empty(), "{}", Self::ABSENCE) };
        Kernel::find(Self::key(), std::any::type_name::<Self>)
    }

    #[inline]
    fn key() -> u128 {
        if cfg!(rutile_device) {
            std::hint::black_box(Self::DECLARATION);
        }
        type_key::<Self>()
    }

    /// Checks what a `cuda_launch!` says of clusters and cooperation. The code is compiled and proven for the kernel's
    /// attributes, so a launch cannot choose otherwise.
    fn require_declared(cluster: Option<(u32, u32, u32)>, is_cooperative: Option<bool>) -> Result<(), DriverError> {
        let kernel = Self::kernel()?;
        let declared = kernel.rules.cluster.unwrap_or([1; 3]).into();
        if let Some(asked) = cluster.filter(|&asked| asked != declared) {
            return Err(kernel.refuse(format_args!("needs `#[cluster_launch{asked:?}]` to run in such clusters")));
        }
        match (is_cooperative, kernel.rules.is_cooperative) {
            (Some(true), false) => Err(kernel.refuse("needs `#[cooperative_launch]` to be launched cooperatively")),
            (Some(false), true) => Err(kernel.refuse("is declared cooperative, but the launch says that it is not")),
            _ => Ok(()),
        }
    }
}

/// The name of a plain kernel's entry in PTX.
pub trait CudaKernel {
    const PTX_NAME: &'static str;
}

/// The name of an instance's entry in PTX.
pub trait GenericCudaKernel {
    fn ptx_name() -> &'static str;
}

/// The bits of the `TypeId` that `T` would have if its lifetimes were static.
#[inline]
pub fn type_key<T: ?Sized>() -> u128 {
    trait Identified {
        fn id(&self) -> TypeId
        where
            Self: 'static;
    }

    impl<T: ?Sized> Identified for PhantomData<T> {
        #[inline]
        fn id(&self) -> TypeId
        where
            Self: 'static,
        {
            TypeId::of::<T>()
        }
    }

    // SAFETY: lifetimes have no part in a `TypeId`, and nothing else is done with the value.
    let erased = unsafe { std::mem::transmute::<&dyn Identified, &(dyn Identified + 'static)>(&PhantomData::<T>) };
    unsafe { std::mem::transmute(erased.id()) }
}

pub fn instance_symbol<K: KernelMarker>(name: &str) -> &'static str {
    static SYMBOLS: Mutex<BTreeMap<u128, &'static str>> = Mutex::new(BTreeMap::new());
    lock(&SYMBOLS).entry(K::key()).or_insert_with_key(|key| format!("{name}_TID_{key:032x}").leak())
}
