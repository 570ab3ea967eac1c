//! Why an operation failed.

use cuda_core::{DriverError, LaunchContractError};
use std::fmt;

#[derive(Clone)]
#[non_exhaustive]
pub enum DeviceError {
    /// The device refused a call, or a kernel panicked.
    Driver(DriverError),
    /// A SIMT launch is outside its kernel's contract.
    Contract(LaunchContractError),
    /// The operation's arguments do not fit it.
    Launch(String),
    /// A kernel could not be compiled.
    Compile(String),
}

impl fmt::Display for DeviceError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Driver(error) => fmt::Display::fmt(error, f),
            Self::Contract(error) => fmt::Display::fmt(error, f),
            Self::Launch(message) | Self::Compile(message) => f.write_str(message),
        }
    }
}

/// The message as it is, since this is what `main` and `unwrap` print.
impl fmt::Debug for DeviceError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for DeviceError {}

impl From<DriverError> for DeviceError {
    fn from(error: DriverError) -> Self {
        Self::Driver(error)
    }
}

impl From<LaunchContractError> for DeviceError {
    fn from(error: LaunchContractError) -> Self {
        Self::Contract(error)
    }
}
