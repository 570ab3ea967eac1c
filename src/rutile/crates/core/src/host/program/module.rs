//! Modules: the executable's own kernels, or PTX and cubins from elsewhere.

use super::{Program, missing, prebuilt::Prebuilt};
use crate::host::error::{DriverError, fetch, refused};
use crate::host::{CudaContext, sys};
use cudarc::driver::sys as driver;
use std::ffi::{CString, c_void};
use std::sync::Arc;

/// How the listing that `cargo rutile` leaves in a package's folder begins. The package's name follows.
const LISTING: &str = "// Rutile's kernels for the package ";

#[derive(Debug)]
pub struct CudaModule {
    context: Arc<CudaContext>,
    /// The driver's handle. The embedded kernels have none, since each is loaded when it is first launched.
    foreign: Option<usize>,
    /// Whether another library will unload it.
    is_borrowed: bool,
}

/// An entry of a module from elsewhere, or the kernel of a prepared launch.
#[derive(Clone, Debug)]
pub struct CudaFunction {
    module: Arc<CudaModule>,
    handle: usize,
}

impl CudaContext {
    /// Loads PTX or a cubin. The listing of one of this executable's packages stands for its embedded kernels.
    pub fn load_module_from_file(self: &Arc<Self>, path: &str) -> Result<Arc<CudaModule>, DriverError> {
        let status = sys::cudaError_enum_CUDA_ERROR_FILE_NOT_FOUND;
        let image = std::fs::read(path)
            .map_err(|error| DriverError::with_message(status, format!("cannot read {path}: {error}")))?;
        self.load_module_from_image(&image)
    }

    pub fn load_module_from_ptx_src(self: &Arc<Self>, text: &str) -> Result<Arc<CudaModule>, DriverError> {
        self.load_module_from_image(text.as_bytes())
    }

    /// # Safety
    /// There is nothing to uphold; the function is `unsafe` as cutile-rs's is.
    pub unsafe fn load_module_from_bytes(self: &Arc<Self>, image: &[u8]) -> Result<Arc<CudaModule>, DriverError> {
        self.load_module_from_image(image)
    }

    pub fn load_module_from_image(self: &Arc<Self>, image: &[u8]) -> Result<Arc<CudaModule>, DriverError> {
        if let Some(rest) = image.strip_prefix(LISTING.as_bytes()) {
            let name = rest.split(u8::is_ascii_whitespace).next().unwrap_or_default();
            return CudaModule::embedded(self, Some(&String::from_utf8_lossy(name)));
        }
        let status = sys::cudaError_enum_CUDA_ERROR_NOT_SUPPORTED;
        let gpu =
            self.gpu.ok_or_else(|| DriverError::with_message(status, format!("{self:?} cannot run PTX or a cubin")))?;
        let foreign = Some(gpu.load_module(&[image, &[0]].concat(), "the module")? as usize);
        Ok(Arc::new(CudaModule { context: self.clone(), foreign, is_borrowed: false }))
    }
}

impl CudaModule {
    /// The executable's kernels. With a name, it must hold those of that package.
    #[doc(hidden)]
    pub fn embedded(context: &Arc<CudaContext>, package: Option<&str>) -> Result<Arc<Self>, DriverError> {
        let is_wanted = |name: &str| package.is_none_or(|wanted| wanted.replace('-', "_") == name.replace('-', "_"));
        // The wrapper's programs may be of a later release than this crate, which a prebuilt one need not mind.
        let is_prebuilt = Prebuilt::programs().any(|program| is_wanted(&program.name));
        if !is_prebuilt && !Program::embedded()?.iter().any(|program| is_wanted(&program.name)) {
            return Err(missing(&package.map_or("kernels".to_owned(), |name| format!("the kernels of `{name}`"))));
        }
        Ok(Arc::new(Self { context: context.clone(), foreign: None, is_borrowed: false }))
    }

    /// Another library's module, which is never unloaded from here.
    ///
    /// # Safety
    /// It must be loaded in `context` for as long as the result or one of its functions is used.
    pub unsafe fn borrow_raw(module: *mut c_void, context: &Arc<CudaContext>) -> Arc<Self> {
        Arc::new(Self { context: context.clone(), foreign: Some(module as usize), is_borrowed: true })
    }

    /// Typed launchers rely on what the compiler recorded of a kernel, which other code lacks.
    #[doc(hidden)]
    pub fn require_embedded(self: Arc<Self>) -> Result<Arc<Self>, DriverError> {
        match self.foreign {
            Some(_) => Err(refused("typed launchers take only this executable's own kernels; use `load_function`")),
            None => Ok(self),
        }
    }

    pub fn context(&self) -> &Arc<CudaContext> {
        &self.context
    }

    /// Null for the executable's own kernels.
    pub fn cu_module(&self) -> sys::CUmodule {
        self.foreign.unwrap_or(0) as _
    }

    /// Gives the address and the size of a variable of a module from elsewhere.
    pub fn get_global(self: &Arc<Self>, name: &str) -> Result<(sys::CUdeviceptr, usize), DriverError> {
        let module =
            self.foreign.ok_or_else(|| refused("set a constant of an embedded kernel by its `set_` method"))?;
        let (symbol, mut bytes) = (CString::new(name).map_err(|_| refused(format!("{name:?} is not a name")))?, 0);
        self.context.bind_to_thread()?;
        let find = |address| unsafe { driver::cuModuleGetGlobal_v2(address, &mut bytes, module as _, symbol.as_ptr()) };
        Ok((unsafe { fetch(find) }?, bytes))
    }

    pub fn load_function(self: &Arc<Self>, name: &str) -> Result<CudaFunction, DriverError> {
        let module =
            self.foreign.ok_or_else(|| refused("launch an embedded kernel by its launcher, or by `cuda_launch!`"))?;
        let symbol = CString::new(name).map_err(|_| refused(format!("{name:?} is not a name")))?;
        self.context.bind_to_thread()?;
        let handle = unsafe { fetch(|function| driver::cuModuleGetFunction(function, module as _, symbol.as_ptr())) }
            .map_err(|error| {
            DriverError::with_message(error.0, format!("cannot find the entry `{name}`: {error}"))
        })?;
        Ok(CudaFunction { module: self.clone(), handle: handle as usize })
    }
}

impl Drop for CudaModule {
    fn drop(&mut self) {
        if let Some(module) = self.foreign.filter(|_| !self.is_borrowed)
            && self.context.as_cudarc().is_some_and(|context| context.synchronize().is_ok())
        {
            unsafe { driver::cuModuleUnload(module as _) };
        }
    }
}

impl CudaFunction {
    /// # Safety
    /// It must be an entry of the module.
    pub unsafe fn borrow_raw(function: *mut c_void, module: &Arc<CudaModule>) -> Self {
        Self { module: module.clone(), handle: function as usize }
    }

    pub(crate) fn embedded(context: &Arc<CudaContext>, handle: sys::CUfunction) -> Self {
        let module = Arc::new(CudaModule { context: context.clone(), foreign: None, is_borrowed: false });
        Self { module, handle: handle as usize }
    }

    #[inline]
    pub fn context(&self) -> &Arc<CudaContext> {
        &self.module.context
    }

    pub fn cu_function(&self) -> sys::CUfunction {
        self.handle as _
    }
}
