//! Chooses a kernel's code for a device, and loads it when it is first launched there.
//!
//! Code is never unloaded, so statics and constants last as long as the process, one copy for each device.

use super::choice::Candidate;
use super::{Code, Kernel, Program};
use crate::host::driver::cpu::{self, Library, Scheduler};
use crate::host::driver::gpu::{self, Gpu};
use crate::host::driver::vulkan;
use crate::host::error::{DriverError, check, fetch};
use crate::host::launch::shape::Shape;
use crate::host::{CudaContext, CudaStream, lock, memory, settings, sys};
use cudarc::driver::sys::{self as driver, CUfunction_attribute as Attribute};
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::CString;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

/// A value for each device, which is read with no lock.
pub struct PerDevice<T>(OnceLock<Box<(usize, T, Self)>>);

impl<T> Default for PerDevice<T> {
    fn default() -> Self {
        Self(OnceLock::new())
    }
}

impl<T> PerDevice<T> {
    #[inline]
    fn get(&self, context: &CudaContext) -> Option<&T> {
        let entries = std::iter::successors(self.0.get(), |entry| entry.2.0.get());
        entries.into_iter().find(|entry| entry.0 == context.identity()).map(|entry| &entry.1)
    }

    fn add(&self, context: &CudaContext, value: T) -> &T {
        let mut value = Some(value);
        let entry =
            self.0.get_or_init(|| Box::new((context.identity(), value.take().expect("it is set"), Self::default())));
        match value {
            Some(value) if entry.0 != context.identity() => entry.2.add(context, value),
            _ => &entry.1,
        }
    }
}

impl Code {
    fn candidate(&self) -> Candidate<'_> {
        Candidate {
            target: &self.target,
            variant: &self.variant,
            shared_bytes: self.shared_bytes.saturating_add(self.dynamic_shared_bytes),
            is_specific: self.is_specific,
            has_descriptors: !self.descriptors.is_empty(),
        }
    }
}

impl Kernel {
    /// Finds the best code that can run as a variant on a device.
    pub fn code_for(&self, context: &CudaContext, variant: &str) -> Result<&Code, DriverError> {
        let suffix = if context.is_cpu() && settings::check()? { "+check" } else { "" };
        let best = |is_refused: bool, max_shared_bytes: u32| {
            let rank = |candidate: Candidate<'_>| match context.gpu {
                Some(gpu) => candidate.rank_on_gpu(variant, gpu.capability, max_shared_bytes),
                None if let Some(device) = context.vulkan => {
                    candidate.rank_on_vulkan(variant, &device.about().target, max_shared_bytes)
                }
                None => {
                    let level = candidate.target.strip_suffix(suffix).filter(|level| cpu::runs(level))?;
                    Some((candidate.likeness(variant)?, level.len() as u32))
                }
            };
            let candidates = self.code.iter().filter(|code| code.refusal.is_empty() != is_refused);
            let ranked = candidates.filter_map(|code| Some((rank(code.candidate())?, code)));
            ranked.max_by_key(|(rank, _)| *rank).map(|(_, code)| code)
        };
        let max_shared_bytes = if context.is_cpu() { u32::MAX } else { context.max_shared_bytes() };
        if let Some(code) = best(false, max_shared_bytes) {
            return Ok(code);
        }

        let own_target = (!context.is_cpu()).then(|| context.target()).transpose()?;
        let cure = match &own_target {
            Some(target) => format!("build it with RUTILE_ARCH={target}"),
            None if suffix.is_empty() => "build it with RUTILE_ARCH=cpu on this machine".to_owned(),
            None => "build it with RUTILE_CHECK=1".to_owned(),
        };
        let problem = match (best(true, u32::MAX), best(false, u32::MAX)) {
            (Some(refused), _) if own_target.is_none_or(|target| target == refused.target) => refused.refusal.clone(),
            (_, Some(large)) => format!(
                "kernel `{}` needs {} bytes of shared memory as compiled for {}, and a block on {context:?} has \
                 {max_shared_bytes}; {cure}",
                self.name,
                large.candidate().shared_bytes,
                large.target
            ),
            (Some(refused), None) => format!("{}\nIt was not compiled for {context:?}; {cure}", refused.refusal),
            (None, None) => format!("kernel `{}` was not compiled for {context:?} as it is set up; {cure}", self.name),
        };
        Err(DriverError::with_message(sys::cudaError_enum_CUDA_ERROR_NO_BINARY_FOR_GPU, problem))
    }

    /// Its general code and its aligned code.
    #[inline]
    pub(crate) fn choices(&'static self, context: &CudaContext) -> Result<[&'static Code; 2], DriverError> {
        match self.chosen.get(context) {
            Some(chosen) => Ok(*chosen),
            None => {
                Ok(*self.chosen.add(context, [self.code_for(context, "general")?, self.code_for(context, "aligned")?]))
            }
        }
    }
}

pub struct Loaded {
    pub kernel: &'static Kernel,
    pub code: &'static Code,
    pub(crate) function: usize,
    /// What recursion may use.
    pub(crate) stack_bytes: u32,
    /// On the CPU device, the scheduler that was made with the code.
    pub(crate) scheduler: Option<Scheduler>,
    context: Arc<CudaContext>,
    shared_allowed: AtomicU32,
}

/// What the kernels on one device share.
#[derive(Default)]
struct Variables {
    statics: BTreeMap<&'static str, u64>,
    /// The value of each constant, if it has been set, and the address of each kernel's copy.
    /// A library and a program of one name have the same paths, so a constant goes by its path and its size.
    constants: BTreeMap<String, (Vec<u8>, Vec<u64>)>,
}

static VARIABLES: Mutex<BTreeMap<usize, Variables>> = Mutex::new(BTreeMap::new());

impl Loaded {
    #[inline]
    pub fn get(
        context: &CudaContext,
        kernel: &'static Kernel,
        code: &'static Code,
    ) -> Result<&'static Self, DriverError> {
        code.loaded.get(context).map_or_else(|| Self::load(context, kernel, code), Ok)
    }

    #[cold]
    fn load(context: &CudaContext, kernel: &'static Kernel, code: &'static Code) -> Result<&'static Self, DriverError> {
        let mut all = lock(&VARIABLES);
        if let Some(loaded) = code.loaded.get(context) {
            return Ok(loaded);
        }
        let variables = all.entry(context.identity()).or_default();
        let recursion = if context.is_cpu() { 256 << 10 } else { 4096 };
        let stack_bytes = if code.is_recursive { settings::count("RUTILE_STACK_BYTES", recursion)? } else { 0 };
        let mut loaded = Self {
            kernel,
            code,
            function: 0,
            stack_bytes,
            scheduler: None,
            context: context.of_same_device(),
            shared_allowed: 0.into(),
        };
        match context.gpu {
            Some(gpu) => gpu.aside(|| loaded.open_on_gpu(gpu, variables))?,
            None if let Some(device) = context.vulkan => loaded.open_on_vulkan(device, variables)?,
            None => loaded.open_on_cpu(variables)?,
        }
        show_warnings(kernel, code);
        Ok(code.loaded.add(context, loaded))
    }

    fn open_on_cpu(&mut self, variables: &mut Variables) -> Result<(), DriverError> {
        let is_debug_build = self.code.image.windows(13).any(|name| name == b"\0.debug_info\0");
        let (cpu, library) = (cpu::device()?, Library::from_bytes(self.code.image, is_debug_build)?);
        let scheduler = Scheduler::open(self.code.scheduler.map_or_else(Program::scheduler, Ok)?)?;
        self.scheduler = Some(scheduler);
        self.function = library.address("rutile_entry").ok_or_else(|| self.kernel.refuse("has no entry"))? as usize;
        library
            .address("rutile_services")
            .map(|at| unsafe { write(&self.context, at, &scheduler.services.to_le_bytes()) })
            .transpose()?;
        self.connect(cpu.mailbox.link(self.kernel, self.stack_bytes), variables, &|name| library.address(name))
    }

    fn open_on_vulkan(&mut self, device: &dyn vulkan::Device, variables: &mut Variables) -> Result<(), DriverError> {
        let segment;
        (self.function, segment) = device.load(self.kernel, self.code)?;
        let address = |name: &str| Some(segment + self.code.shader.as_ref()?.offset_of(name)?);
        self.connect(device.mailbox().link(self.kernel, self.stack_bytes), variables, &address)
    }

    fn open_on_gpu(&mut self, gpu: &Gpu, variables: &mut Variables) -> Result<(), DriverError> {
        let module =
            gpu.load_module(&[self.code.image, &[0]].concat(), format_args!("kernel `{}`", self.kernel.name))?;
        let symbol = CString::new(self.kernel.symbol.as_str()).unwrap_or_default();
        self.function =
            unsafe { fetch(|function| driver::cuModuleGetFunction(function, module, symbol.as_ptr())) }? as usize;
        let address = |name: &str| {
            // compute-sanitizer reports any search for a variable that fails.
            self.code.image.windows(name.len()).find(|window| *window == name.as_bytes())?;
            let (name, no_size) = (CString::new(name).ok()?, std::ptr::null_mut());
            unsafe { fetch(|address| driver::cuModuleGetGlobal_v2(address, no_size, module, name.as_ptr())) }.ok()
        };
        self.connect(gpu.mailbox()?.link(self.kernel, self.stack_bytes), variables, &address)?;
        if self.code.is_recursive {
            // The driver sizes the stack itself, unless there is recursion.
            let local = self.attribute(Attribute::CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES)?;
            let needed = (self.stack_bytes + self.code.stack_bytes + local + 1024) as usize;
            if gpu.context.get_limit(driver::CUlimit::CU_LIMIT_STACK_SIZE)? < needed {
                gpu.context.set_limit(driver::CUlimit::CU_LIMIT_STACK_SIZE, needed)?;
            }
        }
        Ok(())
    }

    /// Fills the variables of newly loaded code. It lacks those for which it has no use.
    fn connect(
        &self,
        link: Vec<u8>,
        variables: &mut Variables,
        address: &dyn Fn(&str) -> Option<u64>,
    ) -> Result<(), DriverError> {
        let set =
            |name: &str, data: &[u8]| address(name).map_or(Ok(()), |at| unsafe { write(&self.context, at, data) });
        set("rutile_link", &link)?;
        for (index, name) in self.code.statics.iter().enumerate() {
            if let Some(own) = address(&format!("rutile_static_{index}")) {
                variables.statics.entry(name).or_insert(own);
            }
            set(&format!("rutile_slot_{index}"), &variables.statics.get(name.as_str()).unwrap_or(&0).to_le_bytes())?;
        }
        for (index, path) in self.code.constants.iter().enumerate() {
            if let Some(copy) = address(&format!("rutile_constant_{index}")) {
                let (value, copies) = variables.constants.entry(path.clone()).or_default();
                copies.push(copy);
                unsafe { write(&self.context, copy, value) }?;
            }
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn is_on(&self, context: &CudaContext) -> bool {
        *self.context == *context
    }

    /// On a GPU, the driver's handle.
    pub fn cu_function(&self) -> sys::CUfunction {
        self.function as _
    }

    pub(crate) fn is_checked(&self) -> bool {
        self.code.target.ends_with("+check")
    }

    pub(crate) fn attribute(&self, name: Attribute) -> Result<u32, DriverError> {
        Ok(unsafe { fetch(|value| driver::cuFuncGetAttribute(value, name, self.function as _)) }? as u32)
    }

    /// A launch's dynamic shared memory is for large arrays, unless a shader has been compiled without them.
    #[inline]
    pub(crate) fn used_shared(&self, bytes: u32) -> u32 {
        if self.code.shader.as_ref().is_some_and(|shader| shader.omits_large_arrays) { 0 } else { bytes }
    }

    /// Large dynamic shared memory has to be asked for.
    #[inline]
    pub(crate) fn allow_shared(&self, bytes: u32) -> Result<(), DriverError> {
        if bytes <= self.shared_allowed.load(Relaxed) {
            return Ok(());
        }
        let (fixed, most) = (self.code.shared_bytes, self.context.max_shared_bytes());
        if fixed.saturating_add(bytes) > most {
            return Err(self.kernel.refuse(format_args!(
                "would use {fixed} bytes of static and {bytes} of dynamic shared memory, and a block on this device has {most}"
            )));
        }
        let _one_at_a_time = lock(&VARIABLES);
        let bytes = bytes.max(self.shared_allowed.load(Relaxed));
        if let Some(gpu) = self.context.gpu {
            gpu.bind()?;
            let name = Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            check(unsafe { driver::cuFuncSetAttribute(self.function as _, name, bytes as i32) })?;
        }
        self.shared_allowed.store(bytes, Relaxed);
        Ok(())
    }

    /// How many blocks of this shape can run at once.
    pub fn capacity(&self, shape: &Shape) -> Result<u64, DriverError> {
        if self.context.is_vulkan() {
            return Err(self.kernel.refuse("is on a Vulkan device, which does not say how many blocks run at once"));
        }
        let Some(gpu) = self.context.gpu else { return Ok(cpu::MAX_RESIDENT / shape.threads().max(1)) };
        self.allow_shared(shape.shared_bytes)?;
        gpu.bind()?;
        let (function, threads, shared) = (self.function as _, shape.threads() as i32, shape.shared_bytes as usize);
        let (count, each) = if shape.is_paired {
            let ask =
                |config: &_| unsafe { fetch(|count| driver::cuOccupancyMaxActiveClusters(count, function, config)) };
            (gpu::configured(shape, std::ptr::null_mut(), ask)?, 2)
        } else {
            let ask = |count| unsafe {
                driver::cuOccupancyMaxActiveBlocksPerMultiprocessor(count, function, threads, shared)
            };
            (unsafe { fetch(ask) }?, gpu.multiprocessors)
        };
        Ok(count.max(1) as u64 * u64::from(each))
    }

    pub(crate) fn require_room(&self, shape: &Shape) -> Result<(), DriverError> {
        let most = self.capacity(shape)?;
        if shape.blocks() <= most {
            return Ok(());
        }
        let message = format!(
            "kernel `{}` is cooperative, so all its blocks must run at once; this device holds {most} of them at most, \
             and the grid is {:?}",
            self.kernel.name, shape.grid
        );
        Err(DriverError::with_message(sys::cudaError_enum_CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE, message))
    }
}

/// Shows each warning about a kernel's code once, however many of its variants and devices have it.
fn show_warnings(kernel: &'static Kernel, code: &'static Code) {
    static SHOWN: Mutex<BTreeSet<(&str, &str)>> = Mutex::new(BTreeSet::new());
    for message in &code.warnings {
        if lock(&SHOWN).insert((&kernel.name, message)) {
            eprintln!("rutile: warning: kernel `{}` {message}", kernel.name);
        }
    }
}

unsafe fn write(context: &CudaContext, address: u64, data: &[u8]) -> Result<(), DriverError> {
    match context.gpu {
        Some(gpu) if !data.is_empty() => unsafe { gpu.write(address, data) },
        _ => unsafe { memory::memcpy_htod_async(address, data.as_ptr(), data.len(), context.stand_in_stream()) },
    }
}

/// # Safety
/// As for [`set_constant`].
pub unsafe fn set_constant_on<T: Copy>(stream: &CudaStream, path: &'static str, value: &T) -> Result<(), DriverError> {
    stream.refuse_if_recording("setting a constant")?;
    unsafe { set_constant(stream.context(), path, value) }
}

/// Sets a `#[constant]` static for all later launches, once those that may read it have ended.
///
/// # Safety
/// `T` must be the type of the static at `path`.
pub unsafe fn set_constant<T: Copy>(context: &CudaContext, path: &'static str, value: &T) -> Result<(), DriverError> {
    let mut data = vec![0u8; size_of::<T>()];
    // The C library may copy padding, which Rust may not read.
    unsafe {
        libc::memcpy(std::hint::black_box(data.as_mut_ptr()).cast(), std::ptr::from_ref(value).cast(), data.len())
    };
    let overwrite = || {
        let mut all = lock(&VARIABLES);
        let name = format!("{path}/{}", size_of::<T>());
        let (value, copies) = all.entry(context.identity()).or_default().constants.entry(name).or_default();
        *value = data;
        copies.iter().try_for_each(|&copy| unsafe { write(context, copy, value) })
    };
    let Some(gpu) = context.gpu else { return cpu::alone(overwrite) };
    let _alone = gpu.enter_alone()?;
    check(unsafe { driver::cuCtxSynchronize() })?;
    overwrite()
}
