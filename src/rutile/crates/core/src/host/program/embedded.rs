//! The kernels that the executable holds.

use super::{Program, prebuilt::Prebuilt};
use crate::host::{CudaContext, CudaModule};
use std::sync::Arc;

pub type EmbeddedModuleError = crate::host::DriverError;

type Outcome<T> = Result<T, EmbeddedModuleError>;

/// The kernels of one crate.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ArtifactBundle {
    /// Its package's name.
    pub name: String,
    pub kernels: Vec<String>,
}

pub use {ArtifactBundle as EmbeddedModule, artifact_bundles_from_current_exe as embedded_modules_from_current_exe};

impl ArtifactBundle {
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn load(&self, context: &Arc<CudaContext>) -> Outcome<Arc<CudaModule>> {
        load_embedded_module(context, &self.name)
    }
}

pub fn artifact_bundles_from_current_exe() -> Outcome<Vec<ArtifactBundle>> {
    let describe = |program: &Program| ArtifactBundle {
        name: program.name.clone(),
        kernels: program.kernels.iter().map(|kernel| kernel.name.clone()).collect(),
    };
    let all = Program::embedded()?.iter().copied().chain(Prebuilt::programs());
    Ok(all.filter(|program| !program.name.is_empty()).map(describe).collect())
}

/// Fails unless the executable has the kernels of the package `name`.
pub fn load_embedded_module(context: &Arc<CudaContext>, name: &str) -> Outcome<Arc<CudaModule>> {
    CudaModule::embedded(context, Some(name))
}

/// Fails unless the executable has kernels. The module stands for all of them.
pub fn load_first_embedded_module(context: &Arc<CudaContext>) -> Outcome<Arc<CudaModule>> {
    CudaModule::embedded(context, None)
}
