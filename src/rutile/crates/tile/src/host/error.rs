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
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Device(error) => fmt::Display::fmt(error, f),
            Self::Tensor(message) => f.write_str(message),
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

impl From<Error> for DeviceError {
    fn from(error: Error) -> Self {
        match error {
            Error::Device(error) => error,
            Error::Tensor(message) => Self::Launch(message),
        }
    }
}
