//! Errors of the driver, of launches and of kernels.

use super::sys::{self, CUresult};
use cudarc::driver::sys as driver;
use std::{fmt, sync::Arc};

/// The driver's status, or the nearest one for an error of ours. Displaying it gives the whole cause.
#[derive(Clone, PartialEq, Eq)]
pub struct DriverError(pub CUresult, Option<Arc<Detail>>);

#[derive(PartialEq, Eq)]
enum Detail {
    Message(String),
    Panic(KernelPanic),
}

/// The first panic of a launch.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct KernelPanic {
    pub message: String,
    pub kernel: String,
    pub file: String,
    pub line: u32,
    pub column: u32,
    pub block: (u32, u32, u32),
    pub thread: (u32, u32, u32),
}

impl DriverError {
    pub const fn new(status: CUresult) -> Self {
        Self(status, None)
    }

    pub fn with_message(status: CUresult, message: impl Into<String>) -> Self {
        Self(status, Some(Arc::new(Detail::Message(message.into()))))
    }

    /// The kernel's panic, if that is what this reports.
    pub fn panic(&self) -> Option<&KernelPanic> {
        match self.1.as_deref() {
            Some(Detail::Panic(panic)) => Some(panic),
            _ => None,
        }
    }

    /// Such as `CUDA_ERROR_INVALID_VALUE`.
    pub fn error_name(&self) -> String {
        sys::status_name(self.0).map_or_else(|| format!("CUDA error {}", self.0), |name| format!("CUDA_ERROR_{name}"))
    }

    pub fn is_unsupported_ptx_version(&self) -> bool {
        self.0 == sys::cudaError_enum_CUDA_ERROR_UNSUPPORTED_PTX_VERSION
    }

    pub fn error_string(&self) -> String {
        self.to_string()
    }
}

/// A mistake of the caller's.
pub fn refused(message: impl Into<String>) -> DriverError {
    DriverError::with_message(sys::cudaError_enum_CUDA_ERROR_INVALID_VALUE, message)
}

impl From<KernelPanic> for DriverError {
    fn from(panic: KernelPanic) -> Self {
        Self(sys::cudaError_enum_CUDA_ERROR_LAUNCH_FAILED, Some(Arc::new(Detail::Panic(panic))))
    }
}

impl From<cudarc::driver::DriverError> for DriverError {
    #[cold]
    fn from(error: cudarc::driver::DriverError) -> Self {
        let meaning = error.error_string().map(|text| text.to_string_lossy()).unwrap_or_default();
        Self::with_message(error.0 as CUresult, format!("{:?}: {meaning}", error.0))
    }
}

impl fmt::Display for KernelPanic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { message, kernel, file, line, column, block, thread } = self;
        write!(
            f,
            "kernel `{kernel}` panicked at {file}:{line}:{column} (block {block:?}, thread {thread:?}): {message}"
        )
    }
}

impl fmt::Display for DriverError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.1.as_deref() {
            Some(Detail::Message(message)) => f.write_str(message),
            Some(Detail::Panic(panic)) => panic.fmt(f),
            None => f.write_str(&self.error_name()),
        }
    }
}

/// `unwrap` and `main` show this form, so it is as readable as the other.
impl fmt::Debug for DriverError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DriverError({}: {self})", self.0)
    }
}

impl std::error::Error for DriverError {}

/// Turns a status, or a status and a value, into a `Result`.
pub trait IntoResult<T = ()> {
    fn result(self) -> Result<T, DriverError>;
}

impl<T> IntoResult<T> for (CUresult, T) {
    fn result(self) -> Result<T, DriverError> {
        self.0.result().map(|()| self.1)
    }
}

impl IntoResult for CUresult {
    fn result(self) -> Result<(), DriverError> {
        if self == sys::cudaError_enum_CUDA_SUCCESS { Ok(()) } else { Err(DriverError::new(self)) }
    }
}

#[inline]
pub(crate) fn check(status: driver::CUresult) -> Result<(), DriverError> {
    if status == driver::CUresult::CUDA_SUCCESS { Ok(()) } else { Err(cudarc::driver::DriverError(status).into()) }
}

/// Makes a driver call that has one result.
///
/// # Safety
/// `call` must write its argument if it succeeds.
pub(crate) unsafe fn fetch<T>(call: impl FnOnce(*mut T) -> driver::CUresult) -> Result<T, DriverError> {
    let mut value = std::mem::MaybeUninit::uninit();
    check(call(value.as_mut_ptr()))?;
    Ok(unsafe { value.assume_init() })
}
