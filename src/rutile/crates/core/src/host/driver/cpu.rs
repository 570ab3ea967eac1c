//! The CPU device. Its scheduler and each of its kernels is a shared library inside the executable.

#[allow(dead_code)]
#[path = "cpu_interface.rs"] // A link into the crate `cpu`, which `cargo package` follows.
mod interface;

use super::mailbox::{COUNTER_BYTES, MAILBOX_BYTES, Mailbox};
use super::sys;
use crate::host::error::{DriverError, refused};
use crate::host::launch::arguments::{Argument, Packed};
use crate::host::launch::shape::Shape;
use crate::host::program::loaded::Loaded;
use crate::host::program::{ParameterKind, missing};
use crate::host::{lock, settings};
use interface::{Array, Check, Entry, Launch, Outcome, Status};
use std::ffi::{CStr, CString, c_int};
use std::io::Write;
use std::os::fd::{AsRawFd, FromRawFd};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};

/// As on the largest GPUs.
pub const MAX_SHARED_BYTES: u32 = 227 << 10;
/// The threads of a cooperative launch, as on an H100.
pub const MAX_RESIDENT: u64 = 132 * 2048;

/// It is never closed.
#[derive(Clone, Copy)]
pub struct Library(usize);

impl Library {
    pub fn open(path: &CStr, scope: c_int) -> Result<Self, String> {
        let handle = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW | scope) };
        if handle.is_null() {
            return Err(unsafe { CStr::from_ptr(libc::dlerror()) }.to_string_lossy().into_owned());
        }
        Ok(Self(handle as usize))
    }

    /// From memory, so that no folder has to allow execution. A debugger needs a file that `stays_open`.
    pub fn from_bytes(content: &[u8], stays_open: bool) -> Result<Self, DriverError> {
        static OPENED: AtomicUsize = AtomicUsize::new(1);
        let open = || {
            let descriptor = unsafe { libc::memfd_create(c"rutile".as_ptr(), libc::MFD_CLOEXEC) };
            if descriptor < 0 {
                return Err(std::io::Error::last_os_error().to_string());
            }
            let mut file = unsafe { std::fs::File::from_raw_fd(descriptor) };
            file.write_all(content).map_err(|error| error.to_string())?;
            // The loader reuses a library whose path it has seen, and descriptors get reused. So each path is spelt anew,
            // and unlike those of any `cdylib` that has its own copy of this code.
            let path = loop {
                let spelling = format!("{:b}", OPENED.fetch_add(1, Relaxed)).replace('0', "/").replace('1', "./");
                let path = format!("/proc/{}/./fd/{spelling}{}", std::process::id(), file.as_raw_fd());
                let path = CString::new(path).unwrap_or_default();
                if unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD) }.is_null() {
                    break path;
                }
            };
            let library = Self::open(&path, libc::RTLD_LOCAL);
            if stays_open {
                std::mem::forget(file);
            }
            library
        };
        open().map_err(|cause| refused(format!("cannot load code for the CPU device: {cause}")))
    }

    pub fn address(self, name: &str) -> Option<u64> {
        let found = unsafe { libc::dlsym(self.0 as _, CString::new(name).ok()?.as_ptr()) };
        (!found.is_null()).then_some(found as u64)
    }
}

/// The library that runs a kernel's threads. Its interface with kernels may differ between versions of Rutile.
#[derive(Clone, Copy)]
pub struct Scheduler {
    pub services: u64,
    launch: unsafe extern "C" fn(&Launch, &mut Outcome),
}

impl Scheduler {
    /// Opens a scheduler, unless one with the same content is open.
    pub fn open(content: &'static [u8]) -> Result<Self, DriverError> {
        static OPENED: Mutex<Vec<(&[u8], Scheduler)>> = Mutex::new(Vec::new());
        let mut opened = lock(&OPENED);
        if let Some((_, scheduler)) = opened.iter().find(|(known, _)| *known == content) {
            return Ok(*scheduler);
        }
        let library = Library::from_bytes(content, true)?;
        let symbol = |name| library.address(name).ok_or_else(|| missing(name));
        let scheduler = Self {
            services: symbol("rutile_cpu_services")?,
            launch: unsafe { std::mem::transmute_copy(&symbol("rutile_cpu_launch")?) },
        };
        opened.push((content, scheduler));
        Ok(scheduler)
    }
}

pub struct Cpu {
    pub mailbox: Mailbox,
    workers: u32,
    check_megabytes: u32,
}

pub fn device() -> Result<&'static Cpu, DriverError> {
    static DEVICE: OnceLock<Result<Cpu, DriverError>> = OnceLock::new();
    let start = || {
        Library::open(c"libm.so.6", libc::RTLD_GLOBAL).map_err(refused)?;
        let counters = vec![0u64; (COUNTER_BYTES + MAILBOX_BYTES) / 8].leak().as_mut_ptr() as u64;
        Ok(Cpu {
            mailbox: unsafe { Mailbox::new(counters + COUNTER_BYTES as u64, counters) },
            workers: workers()?,
            check_megabytes: settings::count("RUTILE_CHECK_MEGABYTES", 4096)?,
        })
    };
    DEVICE.get_or_init(start).as_ref().map_err(Clone::clone)
}

pub fn workers() -> Result<u32, DriverError> {
    settings::count("RUTILE_CPU_THREADS", std::thread::available_parallelism().map_or(1, |count| count.get() as u32))
}

/// The device does one thing at a time, so work on one buffer is in order whatever its streams.
pub fn alone<T>(work: impl FnOnce() -> T) -> T {
    static BUSY: Mutex<()> = Mutex::new(());
    let _alone = lock(&BUSY);
    work()
}

/// Whether this machine runs the code of a target such as `cpu-x86-64-v3`.
pub fn runs(target: &str) -> bool {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::is_x86_feature_detected as has;
        let second = has!("sse4.2") && has!("popcnt") && has!("cmpxchg16b");
        let third = has!("avx2")
            && has!("bmi1")
            && has!("bmi2")
            && has!("f16c")
            && has!("fma")
            && has!("lzcnt")
            && has!("movbe");
        target == "cpu-x86-64" || (target == "cpu-x86-64-v2" && second) || (target == "cpu-x86-64-v3" && third)
    }
    #[cfg(not(target_arch = "x86_64"))]
    {
        target.strip_prefix("cpu-") == Some(std::env::consts::ARCH)
    }
}

/// A descriptor as the model of TMA reads it. Strides are in bytes, and the first is the element's size.
pub fn descriptor(address: u64, extents: &[u64], strides: &[u64], sizes: &[u32], swizzle: u32) -> sys::CUtensorMap {
    let mut opaque = [0; 16];
    opaque[0] = address;
    opaque[1..=strides.len()].copy_from_slice(strides);
    let extents = (0..5).map(|axis| extents.get(axis).map_or(1, |&extent| extent as u32));
    let sizes = (0..5).map(|axis| sizes.get(axis).copied().unwrap_or(1));
    for (index, value) in extents.chain(sizes).chain([strides.len() as u32, strides[0] as u32, swizzle]).enumerate() {
        opaque[6 + index / 2] |= u64::from(value) << (32 * (index % 2));
    }
    sys::CUtensorMap { opaque }
}

/// A launch that needs nothing of its caller's any more, but for the memory of its arrays.
pub struct Work {
    loaded: &'static Loaded,
    shape: Shape,
    packed: Box<Packed>,
    /// For the checker: each parameter's name, address and bytes, if it is an array.
    arrays: Vec<Option<(CString, u64, usize)>>,
}

impl Work {
    pub fn new(loaded: &'static Loaded, shape: Shape, packed: &Packed, arguments: &[Argument<'_>]) -> Self {
        let described = loaded.kernel.parameters.iter().zip(arguments).map(|(parameter, argument)| {
            let (name, region) = (CString::new(parameter.name.as_str()).ok()?, argument.region.as_ref()?);
            Some((name, packed.read(parameter.offset, 8) as u64, region.bytes))
        });
        let arrays = if loaded.is_checked() { described.collect() } else { Vec::new() };
        Self { loaded, shape, packed: Box::new(packed.clone()), arrays }
    }

    /// The caller has the device alone.
    pub fn run(&self) -> Result<(), DriverError> {
        let (cpu, Loaded { kernel, code, .. }, shape) = (device()?, self.loaded, &self.shape);
        let arrays: Vec<Array> = (kernel.parameters.iter().zip(&self.arrays))
            .map(|(parameter, array)| Array {
                name: array.as_ref().map_or(std::ptr::null(), |(name, ..)| name.as_ptr()),
                start: array.as_ref().map_or(0, |(_, start, _)| *start as usize),
                bytes: array.as_ref().map_or(0, |(.., bytes)| *bytes),
                element_bytes: parameter.element_bytes as u32,
                writable: parameter.writes.into(),
            })
            .collect();
        let is_open = kernel.parameters.iter().any(|each| each.holds_pointer || each.kind == ParameterKind::Pointer);
        let check = Check {
            arrays: arrays.as_ptr(),
            count: arrays.len() as u32,
            open: is_open.into(),
            megabytes: cpu.check_megabytes,
        };
        let launch = Launch {
            entry: unsafe { std::mem::transmute::<usize, Entry>(self.loaded.function) },
            parameters: self.packed.at(0),
            grid: shape.grid,
            block: shape.block,
            static_shared_bytes: code.shared_bytes,
            dynamic_shared_bytes: shape.shared_bytes,
            stack_bytes: u64::from(code.stack_bytes) + u64::from(self.loaded.stack_bytes),
            fibers: code.has_fibers.into(),
            workers: cpu.workers,
            check: if self.loaded.is_checked() { &check } else { std::ptr::null() },
            cluster: kernel.rules.cluster.unwrap_or([if shape.is_paired { 2 } else { code.split }, 1, 1]),
            cooperative: shape.is_cooperative.into(),
        };
        let mut outcome = Outcome { status: Status::Finished, message: [0; 2044] };
        let scheduler = self.loaded.scheduler.ok_or_else(|| kernel.refuse("was not loaded on the CPU device"))?;
        unsafe { (scheduler.launch)(&launch, &mut outcome) };
        let panic = cpu.mailbox.panic();
        cpu.mailbox.empty(unsafe { (cpu.mailbox.counters as *mut [u64; 3]).replace([0; 3]) });
        if matches!(outcome.status, Status::Finished | Status::Panicked) {
            return panic.map_or(Ok(()), |panic| Err(panic.into()));
        }
        let cause = CStr::from_bytes_until_nul(&outcome.message).unwrap_or_default().to_string_lossy();
        Err(DriverError::with_message(
            sys::cudaError_enum_CUDA_ERROR_LAUNCH_FAILED,
            format!("kernel `{}` {cause}", kernel.name),
        ))
    }
}
