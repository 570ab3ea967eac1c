//! An entry as `#[cutile::module]` describes it, and its instances: those in the executable, and those compiled since.

use super::compiler::{self, Failure};
use super::generics::Generic;
use super::plan::Plans;
use super::variants;
use cuda_async::error::DeviceError;
use cuda_core::__private::{Code, Kernel, Loaded, Prebuilt, Program, Shape};
use cuda_core::{CudaContext, DriverError};
use std::sync::{Arc, OnceLock, PoisonError, RwLock};

/// The source of a `#[cutile::module]`.
pub struct Module {
    pub path: &'static str,
    /// Where its opening brace is.
    pub file: &'static str,
    pub line: u32,
    /// With its braces.
    pub text: &'static str,
    /// Whether it names nothing of the crate around it.
    pub stands_alone: bool,
    /// The variables that changed how kernels were compiled in the build.
    pub switches: &'static str,
    /// What the build said of itself: its Python on the first line, and how to compile the crate again.
    pub build: &'static str,
    /// The number of the crate's prebuilt program, or 0. A prebuilt crate never asks for a compiler.
    pub prebuilt: u64,
}

/// A parameter's name, and for each axis of each shape in its type, the generic that stands there.
type Parameter = (&'static str, &'static [&'static [Option<Scaled>]]);
/// A generic's position, what multiplies it, and what divides it.
type Scaled = (usize, i64, i64);

pub struct Entry {
    pub(crate) module: &'static Module,
    /// Of the module that holds it, which may be within `module`.
    pub(crate) path: &'static str,
    pub(crate) function: &'static str,
    /// That of its embedded instances. Two crates of an executable may have entries of one name.
    key: u128,
    pub(crate) generics: &'static [&'static str],
    pub(crate) parameters: &'static [Parameter],
    instances: Kept<Instance>,
    pub(crate) plans: Plans,
}

impl Entry {
    pub const fn new(
        module: &'static Module,
        path: &'static str,
        function: &'static str,
        key: u128,
        generics: &'static [&'static str],
        parameters: &'static [Parameter],
    ) -> Self {
        Self { module, path, function, key, generics, parameters, instances: Kept::new(), plans: Plans::new() }
    }

    /// Its path within the crate.
    pub(crate) fn name(&self) -> String {
        self.path.replace("r#", "").split("::").skip(1).chain([self.function]).collect::<Vec<_>>().join("::")
    }
}

/// Values that last as long as the process, as loaded code does.
struct Kept<T: 'static>(RwLock<Vec<&'static T>>);

impl<T> Kept<T> {
    const fn new() -> Self {
        Self(RwLock::new(Vec::new()))
    }

    fn find(&self, test: impl Fn(&T) -> bool) -> Option<&'static T> {
        self.0.read().unwrap_or_else(PoisonError::into_inner).iter().copied().find(|value| test(value))
    }

    fn add(&self, value: T) -> &'static T {
        let value = Box::leak(Box::new(value));
        self.0.write().unwrap_or_else(PoisonError::into_inner).push(value);
        value
    }
}

pub struct Instance {
    entry: &'static Entry,
    generics: Vec<Generic>,
    pub kernel: &'static Kernel,
    is_embedded: bool,
    ready: Kept<Ready>,
}

/// The code that runs for one variant on one device.
pub struct Ready {
    context: Arc<CudaContext>,
    variant: String,
    pub loaded: &'static Loaded,
    /// The blocks that can run at once, alone and in pairs.
    capacity: [OnceLock<u64>; 2],
}

impl Ready {
    pub fn capacity(&self, shape: &Shape) -> Result<u64, DriverError> {
        let known = &self.capacity[usize::from(shape.is_paired)];
        known.get().copied().map_or_else(|| self.loaded.capacity(shape).map(|blocks| *known.get_or_init(|| blocks)), Ok)
    }
}

impl Instance {
    /// One that the executable lacks is compiled, as the variant that `guess` names.
    pub fn get(
        entry: &'static Entry,
        generics: Vec<Generic>,
        context: &Arc<CudaContext>,
        guess: impl FnOnce() -> String,
    ) -> Result<&'static Self, DeviceError> {
        if let Some(known) = entry.instances.find(|instance| instance.generics == generics) {
            return Ok(known);
        }
        if let Some(kernel) = embedded(entry, &generics)? {
            return Ok(entry.instances.add(Self { entry, generics, kernel, is_embedded: true, ready: Kept::new() }));
        }
        let variant = guess();
        let kernel = compiler::compile(entry, &generics, context, &variant)?;
        let instance = Self { entry, generics, kernel, is_embedded: false, ready: Kept::new() };
        instance.load(context, &variant, kernel, &kernel.code[0])?;
        Ok(entry.instances.add(instance))
    }

    pub fn ready(&self, context: &Arc<CudaContext>, variant: &str) -> Result<&'static Ready, DeviceError> {
        if let Some(known) = self.ready.find(|ready| ready.variant == variant && ready.context == *context) {
            return Ok(known);
        }
        // The CPU device has only general code in an executable, and that is no reason to compile.
        let is_final = context.is_cpu() || self.entry.module.prebuilt != 0;
        let stand_in = self.stand_in(context, variant);
        let (kernel, code) = match stand_in {
            Some(code) if variants::are_same(&code.variant, variant) || is_final => (self.kernel, code),
            _ => match (compiler::compile(self.entry, &self.generics, context, variant), stand_in) {
                (Err(Failure::Unavailable(_)), Some(code)) => (self.kernel, code),
                (compiled, _) => compiled.map(|kernel| (kernel, &kernel.code[0]))?,
            },
        };
        self.load(context, variant, kernel, code)
    }

    /// The executable's best code that can run as a variant.
    fn stand_in(&self, context: &CudaContext, variant: &str) -> Option<&'static Code> {
        let kernel = self.is_embedded.then_some(self.kernel)?;
        // The choices of a schedule may be listed in any order.
        let embedded = kernel.code.iter().find(|code| variants::are_same(&code.variant, variant));
        kernel.code_for(context, embedded.map_or(variant, |code| &code.variant)).ok()
    }

    fn load(
        &self,
        context: &Arc<CudaContext>,
        variant: &str,
        kernel: &'static Kernel,
        code: &'static Code,
    ) -> Result<&'static Ready, DeviceError> {
        let loaded = Loaded::get(context, kernel, code)?;
        Ok(self.ready.add(Ready {
            context: context.clone(),
            variant: variant.to_owned(),
            loaded,
            capacity: Default::default(),
        }))
    }
}

/// Such as `<f32, 16>`, or nothing.
pub fn spelled(generics: &[Generic]) -> String {
    let list = generics.iter().map(Generic::to_string).collect::<Vec<_>>().join(", ");
    if list.is_empty() { list } else { format!("<{list}>") }
}

fn embedded(entry: &Entry, generics: &[Generic]) -> Result<Option<&'static Kernel>, DriverError> {
    let tight = |name: &str| name.replace(char::is_whitespace, "");
    let name = tight(&(entry.name() + &spelled(generics)));
    if entry.module.prebuilt != 0 {
        return Ok(Prebuilt::program(entry.module.prebuilt)?.kernels.iter().find(|kernel| tight(&kernel.name) == name));
    }
    let mut kernels = Program::embedded()?.iter().flat_map(|program| &program.kernels);
    Ok(kernels.find(|kernel| kernel.key == entry.key && tight(&kernel.name) == name))
}
