//! Opens a GPU, or the CPU device where there is none.

use super::borrowed::KeepAlive;
use super::gpu::Gpu;
use super::stream::CudaStream;
use super::{mailbox, sys, vulkan};
use crate::host::error::{DriverError, check, refused};
use crate::host::{lock, settings};
use cudarc::driver::sys as driver;
use std::sync::{Arc, Mutex, OnceLock, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

/// A device. All contexts of one GPU share its primary context, so their buffers and streams mix.
pub struct CudaContext {
    pub(crate) gpu: Option<&'static Gpu>,
    pub(crate) vulkan: Option<&'static dyn vulkan::Device>,
    /// A failure on the CPU device, which is kept for the next wait, as a GPU would keep it.
    pub(super) failure: Arc<Failure>,
    pub(super) owner: KeepAlive,
}

pub(crate) type Failure = Mutex<Option<DriverError>>;

/// As each GPU has one.
static CPU_GATE: RwLock<()> = RwLock::new(());

impl CudaContext {
    /// Opens a GPU. With no NVIDIA driver or no GPU, device 0 is the CPU device. A driver that fails is an error.
    ///
    /// With `RUTILE_DEVICE=vulkan`, it opens a Vulkan device.
    pub fn new(ordinal: usize) -> Result<Arc<Self>, DriverError> {
        if settings::pins_vulkan() {
            return Self::vulkan(ordinal);
        }
        let count = Self::device_count()?;
        if ordinal >= count {
            let message = format!("there is no device {ordinal}: this machine has {count}");
            return Err(DriverError::with_message(sys::cudaError_enum_CUDA_ERROR_INVALID_DEVICE, message));
        }
        if uses_gpu()? { Self::from_cudarc(&cudarc::driver::CudaContext::new(ordinal)?) } else { Ok(Self::cpu()) }
    }

    /// Opens the CPU device, whether or not there is a GPU.
    pub fn cpu() -> Arc<Self> {
        Self::with(None, None)
    }

    fn with(gpu: Option<&'static Gpu>, vulkan: Option<&'static dyn vulkan::Device>) -> Arc<Self> {
        Arc::new(Self { gpu, vulkan, failure: Arc::default(), owner: KeepAlive::none() })
    }

    /// Opens any maker's GPU through Vulkan, which needs the feature `vulkan`. Discrete GPUs are numbered first.
    pub fn vulkan(ordinal: usize) -> Result<Arc<Self>, DriverError> {
        Ok(Self::with(None, Some(vulkan::open(ordinal)?)))
    }

    pub fn from_cudarc(context: &Arc<cudarc::driver::CudaContext>) -> Result<Arc<Self>, DriverError> {
        Ok(Self::with(Some(Gpu::of(context)?), None))
    }

    /// `None` on the CPU device.
    pub fn as_cudarc(&self) -> Option<&Arc<cudarc::driver::CudaContext>> {
        self.gpu.map(|gpu| &gpu.context)
    }

    /// How many devices [`new`](Self::new) can open.
    pub fn device_count() -> Result<usize, DriverError> {
        if settings::pins_vulkan() {
            return vulkan::count();
        }
        Ok(if uses_gpu()? { cudarc::driver::CudaContext::device_count()? as usize } else { 1 })
    }

    pub fn is_cpu(&self) -> bool {
        self.gpu.is_none() && self.vulkan.is_none()
    }

    pub fn is_vulkan(&self) -> bool {
        self.vulkan.is_some()
    }

    pub fn ordinal(&self) -> usize {
        self.gpu.map_or(self.vulkan.map_or(0, |device| device.about().ordinal), |gpu| gpu.context.ordinal())
    }

    /// Null on the CPU device.
    pub fn cu_ctx(&self) -> sys::CUcontext {
        self.gpu.map_or(std::ptr::null_mut(), |gpu| gpu.context.cu_ctx())
    }

    pub fn cu_device(&self) -> sys::CUdevice {
        self.gpu.map_or(0, |gpu| gpu.context.cu_device())
    }

    pub fn device_name(&self) -> Result<String, DriverError> {
        let other = self.vulkan.map_or("Rutile's CPU device", |device| &device.about().name);
        self.gpu.map_or_else(|| Ok(other.to_owned()), |gpu| Ok(gpu.context.name()?))
    }

    /// The CPU device has the instructions of `(9, 0)`. A Vulkan device gives `(0, 0)`.
    pub fn compute_capability(&self) -> Result<(i32, i32), DriverError> {
        Ok((self.capability() as i32 / 10, self.capability() as i32 % 10))
    }

    pub fn multiprocessor_count(&self) -> Result<u32, DriverError> {
        if let Some(device) = self.vulkan {
            return Ok(device.about().multiprocessors);
        }
        self.gpu.map_or_else(super::cpu::workers, |gpu| Ok(gpu.multiprocessors))
    }

    pub fn supports_cluster_launch(&self) -> Result<bool, DriverError> {
        Ok(self.capability() >= 90)
    }

    /// Our own calls do this themselves.
    pub fn bind_to_thread(&self) -> Result<(), DriverError> {
        self.gpu.map_or(Ok(()), Gpu::bind)
    }

    pub fn default_stream(self: &Arc<Self>) -> Arc<CudaStream> {
        CudaStream::wrap(self, self.gpu.map(|gpu| gpu.context.default_stream()))
    }

    pub fn new_stream(self: &Arc<Self>) -> Result<Arc<CudaStream>, DriverError> {
        Ok(CudaStream::wrap(self, self.gpu.map(|gpu| gpu.context.new_stream()).transpose()?))
    }

    /// Waits for all work on the device, and gives the panic of any kernel.
    pub fn synchronize(&self) -> Result<(), DriverError> {
        self.gpu.map_or_else(|| self.wait_for_other(), Gpu::synchronize)
    }

    /// What code should be compiled for, to run here.
    #[doc(hidden)]
    pub fn target(&self) -> Result<String, DriverError> {
        if let Some(gpu) = self.gpu {
            return Ok(format!("sm_{}", gpu.capability));
        }
        if let Some(device) = self.vulkan {
            return Ok(device.about().target.clone());
        }
        let levels = ["x86-64-v3", "x86-64-v2", "x86-64", std::env::consts::ARCH].map(|level| format!("cpu-{level}"));
        let best = levels.into_iter().find(|target| super::cpu::runs(target)).unwrap_or_default();
        Ok(if settings::check()? { best + "+check" } else { best })
    }

    pub(crate) fn capability(&self) -> u32 {
        self.gpu.map_or(if self.is_cpu() { 90 } else { 0 }, |gpu| gpu.capability)
    }

    /// Makes a context that keeps nothing alive but the device.
    pub(crate) fn of_same_device(&self) -> Arc<Self> {
        Self::with(self.gpu, self.vulkan)
    }

    /// A number that only contexts of the same device share.
    #[inline]
    pub(crate) fn identity(&self) -> usize {
        let other = self.vulkan.map_or(0, |device| std::ptr::from_ref(device).addr());
        self.gpu.map_or(other, |gpu| std::ptr::from_ref(gpu).addr())
    }

    /// The most shared memory that a block can have.
    pub(crate) fn max_shared_bytes(&self) -> u32 {
        let other = self.vulkan.map_or(super::cpu::MAX_SHARED_BYTES, |device| device.about().max_shared_bytes);
        self.gpu.map_or(other, |gpu| gpu.max_shared_bytes)
    }

    /// What stands for the handle of every stream, on a device that is not CUDA's.
    #[inline]
    pub(crate) fn stand_in_stream(&self) -> sys::CUstream {
        self.vulkan.map_or(super::stream::CPU_STREAM, vulkan::stream_of)
    }

    /// Waits for a device that is not CUDA's, and gives its failure.
    pub(crate) fn wait_for_other(&self) -> Result<(), DriverError> {
        let Some(device) = self.vulkan else { return self.take_failure() };
        device.synchronize().inspect(|()| super::completion::release_finished())
    }

    /// Held from ordering some work until it has been enqueued. No stream starts or stops recording meanwhile.
    pub(crate) fn enter(&self) -> Result<RwLockReadGuard<'static, ()>, DriverError> {
        self.gpu.map_or_else(|| Ok(CPU_GATE.read().unwrap_or_else(PoisonError::into_inner)), Gpu::enter)
    }

    pub(crate) fn enter_alone(&self) -> Result<RwLockWriteGuard<'static, ()>, DriverError> {
        self.gpu.map_or_else(|| Ok(CPU_GATE.write().unwrap_or_else(PoisonError::into_inner)), Gpu::enter_alone)
    }

    pub(crate) fn take_failure(&self) -> Result<(), DriverError> {
        lock(&self.failure).take().map_or(Ok(()), Err)
    }

    pub(crate) fn keep_failure(&self, error: DriverError) {
        lock(&self.failure).get_or_insert(error);
        mailbox::report_at_exit(self.failure.clone());
    }

    pub(crate) fn require_same(&self, other: &Self, what: impl std::fmt::Display) -> Result<(), DriverError> {
        if self == other {
            Ok(())
        } else {
            Err(refused(format!("{what} is on {other:?}, but the stream is on {self:?}")))
        }
    }
}

impl PartialEq for CudaContext {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for CudaContext {}

impl std::fmt::Debug for CudaContext {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let kind = if self.is_vulkan() { "Vulkan device" } else { "GPU" };
        if self.is_cpu() { f.write_str("the CPU device") } else { write!(f, "{kind} {}", self.ordinal()) }
    }
}

/// Starts the driver, if there is one. [`CudaContext::new`] does this itself.
///
/// # Safety
/// There is nothing to uphold; the function is `unsafe` as cuda-oxide's is.
pub unsafe fn init(_flags: u32) -> Result<(), DriverError> {
    uses_gpu().map(drop)
}

pub(crate) fn uses_gpu() -> Result<bool, DriverError> {
    static ANSWER: OnceLock<Result<bool, DriverError>> = OnceLock::new();
    let decide = || match settings::pins_gpu()? {
        Some(false) => Ok(false),
        pinned => match (why_no_gpu()?, pinned) {
            (None, _) => Ok(true),
            (Some(why), None) => {
                eprintln!("rutile: {why}, so kernels run on the CPU device (RUTILE_DEVICE=cpu silences this)");
                Ok(false)
            }
            (Some(why), _) => {
                let message = format!("RUTILE_DEVICE is cuda, but {why}");
                Err(DriverError::with_message(sys::cudaError_enum_CUDA_ERROR_NO_DEVICE, message))
            }
        },
    };
    ANSWER.get_or_init(decide).clone()
}

/// A driver that is there but does not work is an error, and never a reason to use the CPU.
fn why_no_gpu() -> Result<Option<&'static str>, DriverError> {
    let broken = |status, cause: &str| {
        let message = format!("the NVIDIA driver does not start: {cause}; mend it, or set RUTILE_DEVICE=cpu");
        DriverError::with_message(status, message)
    };
    let unloadable = sys::cudaError_enum_CUDA_ERROR_SHARED_OBJECT_INIT_FAILED;
    let library = match super::cpu::Library::open(c"libcuda.so.1", libc::RTLD_LOCAL) {
        Ok(library) => library,
        Err(cause) if cause.starts_with("libcuda.so.1: cannot open shared object file") => {
            return Ok(Some("there is no NVIDIA driver"));
        }
        Err(cause) => return Err(broken(unloadable, &cause)),
    };
    if library.address("cuGetProcAddress_v2").is_none() {
        return Err(broken(unloadable, "it is older than CUDA 12"));
    }
    match unsafe { driver::cuInit(0) } {
        driver::CUresult::CUDA_ERROR_NO_DEVICE => Ok(Some("the NVIDIA driver sees no GPU")),
        status => check(status).map(|()| None).map_err(|error| broken(error.0, &error.to_string())),
    }
}
