//! Has Rutile's compiler make an instance at run time. `rutile/cargo/on_demand.py` answers the request.

use super::entry::{Entry, spelled};
use super::generics::Generic;
use super::jit_cache;
use cuda_async::error::DeviceError;
use cuda_core::__private::{Kernel, Program};
use cuda_core::CudaContext;
use std::io::Write;
use std::process::{Command, Stdio};

/// If it is not on the `PATH`, the Python that made the build is tried.
const COMPILER: &str = "rutile-rustc";
/// The status with which the compiler says that the kernel is at fault.
const REFUSED: i32 = 3;
/// Follows the answer and its length. Python may print other things as it starts and ends.
const END: &[u8] = b"end of Rutile's answer";

pub enum Failure {
    /// There is no working compiler here, or it lacks the crate's source.
    Unavailable(String),
    Failed(DeviceError),
}

impl From<Failure> for DeviceError {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Unavailable(message) => Self::Compile(message),
            Failure::Failed(error) => error,
        }
    }
}

/// The result has one piece of code, for this device.
pub fn compile(
    entry: &Entry,
    generics: &[Generic],
    context: &CudaContext,
    variant: &str,
) -> Result<&'static Kernel, Failure> {
    let failed = |error: cuda_core::DriverError| Failure::Failed(error.into());
    let (module, instance) = (entry.module, entry.name() + &spelled(generics));
    if module.prebuilt != 0 {
        return Err(Failure::Unavailable(format!(
            "the prebuilt kernels of `{}` lack `{instance}` for {context:?}. Add it to the `instances` or the `targets` \
             under that package's `[package.metadata.rutile]` and run `cargo rutile prebuild` there, or build with \
             `cargo rutile`",
            module.path.split("::").next().unwrap_or_default()
        )));
    }
    let emulated = std::env::var("RUTILE_EMULATE").ok().filter(|gpu| context.is_cpu() && !gpu.is_empty());
    let target = context.target().map_err(failed)? + &emulated.map_or_else(String::new, |gpu| format!("+{gpu}"));
    // The compiler here may be another build of Rutile than the one that made the executable's scheduler.
    let needs_scheduler = context.is_cpu();
    let fields: [&dyn ToString; 12] = [
        &env!("CARGO_PKG_VERSION"),
        &instance,
        &target,
        &variant,
        &needs_scheduler,
        &module.switches,
        &module.path,
        &module.file,
        &module.line,
        &module.stands_alone,
        &module.build,
        &module.text,
    ];
    let request = fields.map(ToString::to_string).join("\0");
    let program =
        jit_cache::answer(request.as_bytes(), || ask(&request, module.build)).map_err(|failure| match failure {
            Failure::Unavailable(why) => Failure::Unavailable(format!(
                "this executable lacks the kernel `{instance}` for {context:?}, and cannot compile it: {why}\n\
             To embed it, build with `cargo rutile` and list it in Cargo.toml:\n\n    \
             [package.metadata.rutile]\n    instances = [\"{instance}\"]"
            )),
            other => other,
        })?;
    // SAFETY: the compiler wrote it.
    Ok(&unsafe { Program::parse(program.leak()) }.map_err(failed)?.kernels[0])
}

fn answer_in(output: &[u8]) -> Option<&[u8]> {
    let end = output.windows(END.len()).rposition(|window| window == END)?;
    let (before, length) = output[..end].split_last_chunk()?;
    before.get(before.len().checked_sub(u64::from_le_bytes(*length) as usize)?..)
}

fn ask(request: &str, build: &str) -> Result<Vec<u8>, Failure> {
    let start = |command: &mut Command| {
        command.arg("--on-demand").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()
    };
    let started = start(&mut Command::new(COMPILER)).or_else(|error| {
        let Some(python) = build.lines().next() else { return Err(error) };
        start(Command::new(python).args(["-P", "-m", "rutile.cargo.wrapper"])).or(Err(error))
    });
    let unavailable = |error| Failure::Unavailable(format!("`{COMPILER}` does not start: {error}"));
    let mut child = started.map_err(unavailable)?;
    // If it ends before it has read this, its status says why.
    child.stdin.take().map(|mut input| input.write_all(request.as_bytes()));
    let output = child.wait_with_output().map_err(unavailable)?;
    let message = String::from_utf8_lossy(&output.stderr).trim().to_owned();
    match output.status.code() {
        Some(0) => answer_in(&output.stdout).map(<[u8]>::to_vec).ok_or(Failure::Unavailable(message)),
        Some(REFUSED) => Err(Failure::Failed(DeviceError::Compile(message))),
        _ => Err(Failure::Unavailable(message)),
    }
}
