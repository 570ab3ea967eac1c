//! Routines that the compiler links into kernels, as bitcode. It knows each as `rutile.routine.<name>`.
//!
//! They must not panic: panics have been rewritten by the time they are linked.
#![no_std]
#![allow(clippy::missing_safety_doc, clippy::too_many_arguments, reason = "only generated code calls these")]

/// Exports each function under its routine name.
macro_rules! routines {
    ($($(#[$attribute:meta])* fn $name:ident($($argument:ident: $kind:ty),*) $(-> $result:ty)? $body:block)*) => {$(
        $(#[$attribute])*
        #[unsafe(export_name = concat!("rutile.routine.", stringify!($name)))]
        pub unsafe fn $name($($argument: $kind),*) $(-> $result)? {
            #[allow(unused_unsafe)]
            unsafe { $body }
        }
    )*};
}

/// Declares functions that the compiler supplies: intrinsics, and the routines of the target at hand.
macro_rules! supplied {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) $(-> $result:ty)?;)*) => {
        unsafe extern "Rust" {
            $(#[link_name = concat!("rutile.", stringify!($name))] fn $name($($argument: $kind),*) $(-> $result)?;)*
        }
    };
}

pub mod checks;
pub mod floats;
pub mod grid;
pub mod hopper;
pub mod instructions;
#[allow(dead_code)]
mod interface;
pub mod lanes;
pub mod memory;
pub mod models;
pub mod observers;
pub mod packed;
pub mod position;
pub mod products;
pub mod reports;
pub mod scatters;
pub mod vulkan;
pub mod wide;
