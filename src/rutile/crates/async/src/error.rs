//! Why an operation failed.

use cuda_core::{DriverError, LaunchContractError};
use std::fmt;

#[derive(Clone, PartialEq, Eq)]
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
    /// A device cannot be set up as was asked.
    Context {
        device_id: usize,
        message: String,
    },
    /// This and those below are for your own operations and policies. Rutile gives none of them.
    Scheduling(String),
    KernelCache(String),
    Internal(String),
    Anyhow(String),
}

impl fmt::Display for DeviceError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Driver(error) => fmt::Display::fmt(error, f),
            Self::Contract(error) => fmt::Display::fmt(error, f),
            Self::Context { device_id, message } => write!(f, "device {device_id}: {message}"),
            Self::Launch(message)
            | Self::Compile(message)
            | Self::Scheduling(message)
            | Self::KernelCache(message)
            | Self::Internal(message)
            | Self::Anyhow(message) => f.write_str(message),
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

#[cfg(feature = "anyhow")]
impl From<anyhow::Error> for DeviceError {
    fn from(error: anyhow::Error) -> Self {
        Self::Anyhow(format!("{error:#}"))
    }
}

pub fn device_error(device_id: usize, message: &str) -> DeviceError {
    DeviceError::Context { device_id, message: message.to_owned() }
}

pub fn device_assert(device_id: usize, holds: bool, message: &str) -> Result<(), DeviceError> {
    if holds { Ok(()) } else { Err(device_error(device_id, message)) }
}

pub fn kernel_launch_assert(holds: bool, message: &str) -> Result<(), DeviceError> {
    kernel_launch_assert_with(holds, || message.to_owned())
}

pub fn kernel_launch_assert_with(holds: bool, message: impl FnOnce() -> String) -> Result<(), DeviceError> {
    if holds { Ok(()) } else { Err(DeviceError::Launch(message())) }
}
