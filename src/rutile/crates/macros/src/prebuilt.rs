//! Finds the kernels that `cargo rutile prebuild` has left in a package, for a build that Rutile's wrapper has no part in.
//!
//! `rutile/cargo/prebuilt.py` writes the index that is read here, and `docs/bundles.md` describes it.

use crate::command_line::values;
use crate::function::Function;
use crate::tokens::{Error, code};
use proc_macro::{Span, TokenStream};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

const FOLDER: &str = "rutile-prebuilt";
const FORMAT: &str = "1";

/// Where a kernel's code comes from.
pub enum Supply {
    /// From the wrapper, or else this run of rustc makes no program.
    Compiler,
    /// From the program with this number, which has these instances of the kernel.
    Prebuilt(u64, Vec<&'static Instance>),
    /// From nowhere. A launch is an error, which this completes: "the kernel `k` of `package` ...".
    Nowhere(&'static str),
}

pub struct Instance {
    /// The function's name, and where it stands.
    kernel: String,
    /// The generic arguments, as Rust that is valid beside the kernel.
    pub arguments: String,
    /// Its name in the program, without its module.
    pub name: String,
}

/// The kernels of one crate, for one processor and one set of features.
#[derive(Default)]
struct Program {
    number: u64,
    processor: String,
    features: String,
    files: [PathBuf; 2],
    /// Each file that it was made from, with its checksum.
    sources: Vec<(String, String)>,
    instances: Vec<Instance>,
}

enum Build {
    NeedsNothing,
    NotPrebuilt,
    Unfit(String),
    Prebuilt(Program),
}

fn variable(name: &str) -> String {
    std::env::var(name).unwrap_or_default()
}

fn package() -> String {
    format!("`{} {}`", variable("CARGO_PKG_NAME"), variable("CARGO_PKG_VERSION"))
}

/// A process that links compiles one crate, so the answer holds for all of its macros.
fn build() -> &'static Build {
    static BUILD: OnceLock<Build> = OnceLock::new();
    BUILD.get_or_init(|| {
        let links = values("--emit").iter().any(|kinds| kinds.split(',').any(|kind| kind == "link"));
        if !links || values("--cfg").contains(&"rutile_device") || variable("RUTILE_EMBEDS") == "1" {
            return Build::NeedsNothing;
        }
        let root = PathBuf::from(variable("CARGO_MANIFEST_DIR"));
        let index = std::fs::read_to_string(root.join(FOLDER).join("index"));
        index.map_or(Ok(Build::NotPrebuilt), |index| choose(&root, &index)).unwrap_or_else(Build::Unfit)
    })
}

/// An error completes "the prebuilt kernels of `package` ...".
fn choose(root: &Path, index: &str) -> Result<Build, String> {
    let (programs, host_features) = parse(root, index)?;
    if programs.is_empty() {
        return Ok(Build::NotPrebuilt);
    }
    let target = values("--target").pop().unwrap_or(std::env::consts::ARCH);
    let processor = target.split('-').next().unwrap_or_default();
    let mut programs = programs.into_iter().filter(|program| program.processor == processor).peekable();
    programs.peek().ok_or_else(|| {
        format!("are not for {processor}. Add that Rust target to `targets` under `[package.metadata.rutile]`")
    })?;
    let settings = values("--cfg");
    let features = settings.iter().filter_map(|setting| setting.strip_prefix("feature=\"")?.strip_suffix('"'));
    let mut features: Vec<_> = features.filter(|name| !host_features.contains(name)).collect();
    features.sort_unstable();
    let program = programs.find(|program| program.features == features.join(","));
    let program = program.ok_or_else(|| format!("are not for the features {features:?}. Check its `[features]`"))?;

    for (file, known) in &program.sources {
        match std::fs::read(root.join(file)) {
            Ok(content) if checksum(file, &content) == *known => {}
            Ok(_) => return Err(format!("are stale, since {file} has changed. Go to its folder")),
            Err(error) => return Err(format!("were made from {file}: {error}. Put it back if it is needed,")),
        }
    }
    Ok(Build::Prebuilt(program))
}

/// Gives this crate's programs, and the features that make no difference to them.
fn parse<'a>(root: &Path, index: &'a str) -> Result<(Vec<Program>, Vec<&'a str>), String> {
    let kind = if variable("CARGO_BIN_NAME").is_empty() { "lib" } else { "bin" };
    let own = format!("{kind} {}", variable("CARGO_CRATE_NAME"));
    // A package that has been published or vendored has left behind the other crates that its kernels were made from.
    let is_copy = ["Cargo.toml.orig", ".cargo-checksum.json"].iter().any(|file| root.join(file).exists());
    let (mut programs, mut host_features) = (Vec::<(&str, Program)>::new(), Vec::new());
    let unreadable = || "are damaged, or come from a newer Rutile than its crates do. Go to its folder".to_owned();
    for line in index.lines().filter(|line| !line.starts_with('#')) {
        match (&line.split('\t').collect::<Vec<_>>()[..], programs.last_mut()) {
            (["format", FORMAT], _) => {}
            (["host-feature", name], _) => host_features.push(*name),
            (&["program", name, processor, features, number, scheduler], _) => {
                let files = [number, scheduler].map(|file| root.join(FOLDER).join(format!("{file}.bin")));
                let number = u64::from_str_radix(number, 16).map_err(|_| unreadable())?;
                let (processor, features) = (processor.into(), features.into());
                programs.push((name, Program { number, processor, features, files, ..Program::default() }));
            }
            (["dependency-source", _, _], _) if is_copy => {}
            (&["source" | "dependency-source", file, checksum], Some((_, program))) => {
                program.sources.push((file.into(), checksum.into()));
            }
            (&["kernel", kernel, arguments, name], Some((_, program))) => {
                program.instances.push(Instance {
                    kernel: kernel.into(),
                    arguments: arguments.into(),
                    name: name.into(),
                });
            }
            _ => return Err(unreadable()),
        }
    }
    Ok((programs.into_iter().filter(|(name, _)| *name == own).map(|(_, program)| program).collect(), host_features))
}

/// FNV-1a, of 64 bits. Git may convert the ends of lines, which mean nothing in code and its docs.
fn checksum(file: &str, content: &[u8]) -> String {
    let is_code = file.ends_with(".rs") || file.ends_with(".md");
    let kept = content.iter().enumerate().filter(|&(at, _)| !(is_code && content[at..].starts_with(b"\r\n")));
    let step = |sum: u64, (_, byte): (usize, &u8)| (sum ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3);
    format!("{:016x}", kept.fold(0xcbf2_9ce4_8422_2325, step))
}

/// Tells a kernel from the crate's others, wherever the package has been unpacked.
fn identity(function: &Function) -> String {
    let span = function.name.span();
    let (name, file) = (function.name.to_string(), span.file());
    let file = file.rsplit('/').next().unwrap_or_default();
    format!("{}@{file}:{}:{}", name.trim_start_matches("r#"), span.line(), span.column())
}

pub fn program_number() -> Option<u64> {
    if let Build::Prebuilt(program) = build() { Some(program.number) } else { None }
}

pub fn supply(function: &Function) -> Supply {
    match build() {
        Build::NeedsNothing | Build::Unfit(_) => Supply::Compiler,
        Build::NotPrebuilt => Supply::Nowhere(
            "has not been compiled. Build with `cargo rutile`, of the same release as Rutile's crates here, or run \
             `cargo rutile prebuild` in that package so that plain Cargo will do",
        ),
        Build::Prebuilt(program) => {
            let identity = identity(function);
            let instances: Vec<_> = program.instances.iter().filter(|each| each.kernel == identity).collect();
            if instances.is_empty() && function.generics.parameters.is_empty() {
                return Supply::Nowhere(
                    "is not among the prebuilt ones, since a `cfg` left it out of `cargo rutile prebuild`. Build with \
                     `cargo rutile`",
                );
            }
            Supply::Prebuilt(program.number, instances)
        }
    }
}

pub fn complaint(function: &Function, problem: &str) -> String {
    format!("the kernel `{}` of {} {problem}", function.name, package())
}

pub fn missing_instance(function: &Function, instances: &[&Instance]) -> String {
    let names: Vec<_> = instances.iter().map(|instance| format!("`{}`", instance.name)).collect();
    let problem = format!(
        "is launched with generic arguments that were not prebuilt. The package has {}. Add the instance to \
         `instances` under its `[package.metadata.rutile]` and run `cargo rutile prebuild` there, or build with \
         `cargo rutile`",
        if names.is_empty() { "no instance of it".to_owned() } else { names.join(", ") }
    );
    complaint(function, &problem)
}

/// What one kernel adds for its whole crate: the program, or the reason why there is none. `home` has `Prebuilt`.
pub fn carried(function: &Function, home: &str) -> TokenStream {
    static HAS_COMPLAINED: AtomicBool = AtomicBool::new(false);
    match build() {
        Build::Unfit(problem) if !HAS_COMPLAINED.swap(true, Relaxed) => {
            let message = format!(
                "the prebuilt kernels of {} {problem} and run `cargo rutile prebuild`, or build with `cargo rutile`",
                package()
            );
            Error::new(Span::call_site(), message).beside(TokenStream::new())
        }
        Build::Prebuilt(Program { number, files: [program, scheduler], sources, instances, .. })
            if instances.first().is_some_and(|first| first.kernel == identity(function)) =>
        {
            // So that Cargo builds the crate again when any of these changes, even one that only the device's build read.
            let root = PathBuf::from(variable("CARGO_MANIFEST_DIR"));
            let watched = sources.iter().map(|(file, _)| root.join(file)).chain([program.with_file_name("index")]);
            let watch: String =
                watched.map(|file| format!("const _: &[u8] = ::core::include_bytes!({file:?});")).collect();
            code(&format!(
                "const _: () = {{
                    {watch}
                    #[used] #[unsafe(link_section = \"rutile_prebuilt\")]
                    static PROGRAM: {home}::Prebuilt = unsafe {{ {home}::Prebuilt::new(
                        {number}, ::core::include_bytes!({program:?}), ::core::include_bytes!({scheduler:?}),
                    ) }};
                }};"
            ))
        }
        _ => TokenStream::new(),
    }
}

/// The members of a SIMT kernel's `KernelMarker` that say where its code is. `$0` is the host's crate.
pub fn marker_members(function: &Function, marker: &str) -> String {
    let (number, instances) = match supply(function) {
        Supply::Compiler => return String::new(),
        Supply::Nowhere(problem) => return absent(&complaint(function, problem)),
        Supply::Prebuilt(_, instances) if instances.is_empty() => return absent(&missing_instance(function, &[])),
        Supply::Prebuilt(number, instances) => (number, instances),
    };
    let key = |instance: &Instance| format!("$0::type_key::<{marker}<{}>>", instance.arguments);
    let cases = instances.iter().map(|instance| {
        format!(
            "if Self::key() == {}() {{
                static KERNEL: $0::PrebuiltKernel = $0::PrebuiltKernel::new({number}, ::core::module_path!(), {:?});
                return KERNEL.get();
            }}",
            key(instance),
            instance.name
        )
    });
    // A constant cannot compare two types in stable Rust. The assembler can compare their symbols, once for each
    // instance of this function, so it is the one that reports a missing instance.
    let mut check = String::new();
    if !function.generics.parameters.is_empty() {
        let tests: String = (1..=instances.len()).map(|other| format!(".ifnc {{0}},{{{other}}}\n")).collect();
        let message = format!("{:?}", missing_instance(function, &instances)).replace('{', "{{").replace('}', "}}");
        let text = format!("{tests}.error {message}{}", "\n.endif".repeat(instances.len()));
        let symbols: String = instances.iter().map(|instance| format!("sym {},", key(instance))).collect();
        check = format!(
            "unsafe {{ ::core::arch::asm!(
                {text:?}, sym $0::type_key::<Self>, {symbols} options(nomem, nostack, preserves_flags)
            ) }};"
        );
    }
    format!(
        "#[inline] fn kernel() -> ::core::result::Result<&'static $0::Kernel, $0::DriverError> {{
            {check} {} $0::Kernel::find(Self::key(), ::core::any::type_name::<Self>)
        }}",
        cases.collect::<String>()
    )
}

fn absent(message: &str) -> String {
    format!("const ABSENCE: &'static str = {message:?};")
}

/// A statement that fails the build of a Tile launcher for which there is no code. `typed` has the positions of the
/// element types that rustc infers. The other generics come from shapes, which only a launch knows.
pub fn tile_check(function: &Function, typed: &[usize], home: &str) -> String {
    let has_compiler = || std::env::split_paths(&variable("PATH")).any(|folder| folder.join("rutile-rustc").exists());
    let (condition, message) = match supply(function) {
        Supply::Compiler => return String::new(),
        // It may be compiled at its first launch.
        Supply::Nowhere(_) if !variable("CARGO_PRIMARY_PACKAGE").is_empty() || has_compiler() => return String::new(),
        Supply::Nowhere(problem) => (String::new(), complaint(function, problem)),
        Supply::Prebuilt(_, instances) => {
            let fits = |instance: &&Instance| {
                let arguments: Vec<_> = instance.arguments.split(',').map(str::trim).collect();
                let same = typed.iter().filter_map(|&at| {
                    let name = &function.generics.parameters[at].name;
                    Some(format!(" && {home}::is_named::<{name}>({:?})", arguments.get(at)?))
                });
                format!(" || true{}", same.collect::<String>())
            };
            (instances.iter().map(fits).collect(), missing_instance(function, &instances))
        }
    };
    format!("const {{ ::core::assert!(false{condition}, \"{{}}\", {message:?}) }};")
}
