//! Declares functions that the compiler supplies.
//!
//! In a host build they are stubs that panic, so that a crate with kernels still links.

macro_rules! intrinsics {
    ($($safety:ident fn $name:ident($($argument:ident: $kind:ty),*) $(-> $result:ty)?;)*) => {
        #[cfg(rutile_device)]
        unsafe extern "Rust" {
            $(#[link_name = concat!("rutile.", stringify!($name))]
            pub $safety fn $name($($argument: $kind),*) $(-> $result)?;)*
        }
        $(#[cfg(not(rutile_device))] stub!($safety $name($($kind),*) $($result)?);)*
    };
}

#[cfg(not(rutile_device))]
#[allow(unused_macro_rules)]
macro_rules! stub {
    (safe $name:ident($($kind:ty),*) $($result:ty)?) => {
        #[allow(dead_code, clippy::too_many_arguments)] pub fn $name($(_: $kind),*) $(-> $result)? { $crate::declare::outside_a_kernel() }
    };
    (unsafe $name:ident($($kind:ty),*) $($result:ty)?) => {
        #[allow(clippy::missing_safety_doc, clippy::too_many_arguments)] pub unsafe fn $name($(_: $kind),*) $(-> $result)? { $crate::declare::outside_a_kernel() }
    };
}

#[cfg(not(rutile_device))]
pub fn outside_a_kernel() -> ! {
    panic!("device code was called outside a kernel launch")
}
