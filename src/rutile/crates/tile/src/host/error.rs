//! Why a call on the host failed.

use cuda_async::error::DeviceError;
use cuda_core::{DriverError, LaunchContractError};
use std::fmt;

#[derive(Clone)]
#[non_exhaustive]
pub enum Error {
    Device(DeviceError),
    /// A shape, a slice or a partition does not fit its tensor.
    Tensor(String),
    /// A file of the tuner's cannot be used.
    Tuning(String),
    /// This and the next are for your own code. Rutile gives a `Device` for both.
    KernelLaunch(KernelLaunchError),
    Driver(DriverError),
}

#[derive(Clone, Debug)]
pub struct KernelLaunchError(pub String);

pub type Result<T, E = Error> = std::result::Result<T, E>;

pub fn tensor_error(message: &str) -> Error {
    Error::Tensor(message.to_owned())
}

pub fn tensor_error_result<T>(message: &str) -> Result<T> {
    Err(tensor_error(message))
}

pub fn kernel_launch_error(message: &str) -> Error {
    Error::KernelLaunch(KernelLaunchError(message.to_owned()))
}

pub fn kernel_launch_error_result<T>(message: &str) -> Result<T> {
    Err(kernel_launch_error(message))
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Device(error) => fmt::Display::fmt(error, f),
            Self::Driver(error) => fmt::Display::fmt(error, f),
            Self::Tensor(message) | Self::Tuning(message) | Self::KernelLaunch(KernelLaunchError(message)) => {
                f.write_str(message)
            }
        }
    }
}

/// The message as it is, since this is what `main` and `unwrap` print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}

impl From<DeviceError> for Error {
    fn from(error: DeviceError) -> Self {
        Self::Device(error)
    }
}

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        Self::Device(error.into())
    }
}

impl From<LaunchContractError> for Error {
    fn from(error: LaunchContractError) -> Self {
        Self::Device(error.into())
    }
}

#[cfg(feature = "anyhow")]
impl From<anyhow::Error> for Error {
    fn from(error: anyhow::Error) -> Self {
        Self::Device(error.into())
    }
}

impl From<Error> for DeviceError {
    fn from(error: Error) -> Self {
        match error {
            Error::Device(error) => error,
            Error::Driver(error) => Self::Driver(error),
            other => Self::Launch(other.to_string()),
        }
    }
}
