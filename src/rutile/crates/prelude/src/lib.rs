//! The standard library, with `cuda_device::prelude` added to its prelude.
//!
//! A lone kernel file is compiled against this crate under the names `std` and `core`. So rustc reads the user's file
//! as it is, the common names need no `use` in any of its modules, and the user's own names shadow them.
#![no_std]

#[cfg(rutile_no_std)]
extern crate core as real;
#[cfg(not(rutile_no_std))]
extern crate std as real;

pub use real::*;

pub mod prelude {
    pub use crate::real::prelude::*;

    pub mod rust_2024 {
        pub use crate::real::prelude::rust_2024::*;
        pub use cuda_device::prelude::*;
    }
}
