//! The kernels that an executable holds, one program for each crate. `docs/bundles.md` describes the format.

pub(crate) mod choice;
pub(crate) mod constants;
pub mod embedded;
pub(crate) mod foreign;
pub(crate) mod json;
pub(crate) mod loaded;
pub(crate) mod marker;
pub(crate) mod module;
pub(crate) mod prebuilt;
pub(crate) mod rules;
pub(crate) mod shader;

use self::json::Json;
use self::loaded::PerDevice;
use self::prebuilt::Prebuilt;
use self::rules::{Expression, Rules};
use crate::host::driver::formatting::Site;
use crate::host::error::{DriverError, refused};
use crate::host::sys;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;

const FORMAT: u64 = 3;

pub struct Program {
    /// Its package's name.
    pub name: String,
    pub kernels: Vec<Kernel>,
    scheduler: Option<&'static [u8]>,
}

pub struct Kernel {
    /// Its path within the crate, with any generic arguments.
    pub name: String,
    pub symbol: String,
    /// The `type_key` of its marker, or 0.
    pub key: u128,
    pub parameters: Vec<Parameter>,
    pub rules: Rules,
    pub code: Vec<Code>,
    /// The buffer offset of the three hidden extents, which is also the end of the parameters.
    pub limits_offset: usize,
    pub has_limits: bool,
    /// The buffer offset of each PTX parameter, but for the descriptors.
    pub(crate) slots: Vec<u16>,
    pub(crate) sites: Vec<Site>,
    pub(crate) has_warned: AtomicBool,
    pub(crate) last_decision: std::sync::Mutex<Option<crate::host::launch::plan::Decision>>,
    /// The general and the aligned code.
    pub(crate) chosen: PerDevice<[&'static Code; 2]>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ParameterKind {
    Value,
    Pointer,
    Slice,
    Rows,
    View,
    Tensor,
}

pub struct Parameter {
    pub name: String,
    pub spelling: String,
    pub kind: ParameterKind,
    pub offset: usize,
    /// In the argument buffer.
    pub size: usize,
    /// Of the value, or of the array's element.
    pub element_bytes: usize,
    pub alignment: usize,
    pub scalar: String,
    pub holds_pointer: bool,
    pub writes: bool,
    /// A tensor's shape as its type gives it, its role, and a mapped output's map.
    pub shape: Vec<i64>,
    pub role: String,
    pub order: Vec<i64>,
    pub is_optional: bool,
}

pub struct Descriptor {
    pub parameter: usize,
    pub axes: Vec<usize>,
    pub sizes: Vec<u32>,
    pub swizzle: u32,
}

/// One kernel, compiled for one target. `Code` in `bundle/model.py` describes the fields.
pub struct Code {
    pub target: String,
    pub variant: String,
    pub shared_bytes: u32,
    pub threads: u32,
    pub dynamic_shared_bytes: u32,
    pub descriptors: Vec<Descriptor>,
    pub conditions: Vec<Expression>,
    pub is_persistent: bool,
    pub paired_axis: Option<usize>,
    /// The blocks to launch for each place in a Tile kernel's grid.
    pub split: u32,
    pub(crate) image: &'static [u8],
    /// The CPU device's scheduler, if the code came with its own. Embedded code runs with the executable's.
    pub(crate) scheduler: Option<&'static [u8]>,
    pub(crate) statics: Vec<String>,
    pub(crate) constants: Vec<String>,
    pub(crate) stack_bytes: u32,
    pub(crate) is_recursive: bool,
    pub(crate) has_fibers: bool,
    /// The width of a group, and the offset and size of each bound.
    pub(crate) groups: Option<(u64, Vec<(usize, usize)>)>,
    pub(crate) is_specific: bool,
    pub(crate) is_confined: bool,
    pub(crate) waits_at_start: bool,
    pub(crate) takes_requests: bool,
    pub(crate) early_slots: Vec<usize>,
    pub(crate) shader: Option<shader::Shader>,
    pub(crate) refusal: String,
    /// What the user should know of this code, such as why it is slow. Each completes "kernel `k` ...".
    pub(crate) warnings: Vec<String>,
    pub(crate) loaded: PerDevice<loaded::Loaded>,
}

pub(crate) fn list<T>(json: &Json, parse: impl Fn(&Json) -> T) -> Vec<T> {
    json.as_array().map(|items| items.iter().map(parse).collect()).unwrap_or_default()
}

fn integers<T: TryFrom<i64> + Default>(json: &Json) -> Vec<T> {
    list(json, |item| item.as_i64().and_then(|number| number.try_into().ok()).unwrap_or_default())
}

/// Gives the section its bounds in an executable that has no kernels.
#[used]
#[unsafe(link_section = "rutile_programs")]
static PADDING: u64 = 0;

unsafe extern "C" {
    static __start_rutile_programs: u8;
    static __stop_rutile_programs: u8;
}

/// Splits off a length, and that many bytes.
fn take(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (length, rest) = bytes.split_first_chunk()?;
    rest.split_at_checked(u64::from_le_bytes(*length) as usize)
}

impl Program {
    pub fn embedded() -> Result<&'static [&'static Self], DriverError> {
        static PROGRAMS: OnceLock<Result<Vec<&'static Program>, DriverError>> = OnceLock::new();
        let read = || {
            std::hint::black_box(&PADDING);
            let (start, end) = (&raw const __start_rutile_programs, &raw const __stop_rutile_programs);
            let mut rest = unsafe { std::slice::from_raw_parts(start, end as usize - start as usize) };
            let mut programs = Vec::new();
            while let Some((program, after)) = take(rest) {
                programs.extend((!program.is_empty()).then(|| unsafe { Self::parse(program) }).transpose()?);
                rest = after;
            }
            programs.extend(Prebuilt::programs());
            Ok(programs)
        };
        PROGRAMS.get_or_init(read).as_deref().map_err(Clone::clone)
    }

    /// # Safety
    /// A program holds native code, so `bytes` must be as Rutile's compiler wrote them.
    pub unsafe fn parse(bytes: &'static [u8]) -> Result<&'static Self, DriverError> {
        unsafe { Self::parse_with(bytes, None) }
    }

    /// `private` is a scheduler for this program's kernels alone.
    unsafe fn parse_with(bytes: &'static [u8], private: Option<&'static [u8]>) -> Result<&'static Self, DriverError> {
        let invalid = |message: &str| DriverError::with_message(sys::cudaError_enum_CUDA_ERROR_INVALID_IMAGE, message);
        let damaged = || invalid("the compiled kernels are damaged; build them again");
        let (manifest, blobs) = take(bytes).ok_or_else(damaged)?;
        let manifest = Json::parse(manifest).ok_or_else(damaged)?;
        if manifest.number("format", 0) > FORMAT {
            return Err(invalid(
                "the kernels come from a newer Rutile than the host crates; run `cargo rutile update`",
            ));
        }
        let blob = |place: &Json| blobs.get(place[0].as_u64()? as usize..place[1].as_u64()? as usize);
        let scheduler = blob(&manifest["scheduler"]);
        let kernels = list(&manifest["kernels"], |kernel| Kernel::parse(kernel, &blob, private.or(scheduler)));
        let kernels = kernels.into_iter().collect::<Option<_>>().ok_or_else(damaged)?;
        Ok(Box::leak(Box::new(Self { name: manifest.text("name"), kernels, scheduler })))
    }

    /// Finds the CPU device's scheduler that was embedded with the executable's kernels.
    pub fn scheduler() -> Result<&'static [u8], DriverError> {
        let embedded = Self::embedded()?.iter().find_map(|program| program.scheduler);
        embedded.ok_or_else(|| missing("the CPU device's scheduler"))
    }
}

impl Kernel {
    /// The embedded kernel whose marker has this key.
    #[inline]
    pub fn find(key: u128, name: fn() -> &'static str) -> Result<&'static Self, DriverError> {
        static SORTED: OnceLock<Vec<(u128, &'static Kernel)>> = OnceLock::new();
        let sorted = SORTED.get_or_init(|| {
            let kernels = Program::embedded().unwrap_or_default().iter().flat_map(|program| &program.kernels);
            let mut all: Vec<_> = kernels.map(|kernel| (kernel.key, kernel)).collect();
            all.sort_by_key(|(key, _)| *key);
            all
        });
        match sorted.binary_search_by_key(&key, |(key, _)| *key) {
            Ok(index) => Ok(sorted[index].1),
            Err(_) => Program::embedded().and(Err(missing(&format!("the kernel `{}`", name())))),
        }
    }

    fn parse(
        json: &Json,
        blob: &impl Fn(&Json) -> Option<&'static [u8]>,
        scheduler: Option<&'static [u8]>,
    ) -> Option<Self> {
        let code = list(&json["code"], |code| Some(Code::parse(code, blob(&code["image"])?, scheduler)));
        let rules = Rules::parse(&json["launch"]);
        Some(Self {
            name: json.text("name"),
            symbol: json.text("symbol"),
            key: u128::from_str_radix(&json.text("key"), 16).unwrap_or(0),
            parameters: list(&json["parameters"], Parameter::parse),
            has_limits: rules.inference.as_ref().is_some_and(|inference| inference.is_limited),
            rules,
            code: code.into_iter().collect::<Option<_>>()?,
            limits_offset: json.number("end", 0) as usize,
            slots: integers(&json["slots"]),
            sites: list(&json["sites"], Site::parse),
            has_warned: false.into(),
            last_decision: None.into(),
            chosen: PerDevice::default(),
        })
    }

    /// The buffer offset of the descriptors, for code that takes any.
    pub fn descriptors_offset(&self) -> usize {
        (self.limits_offset + 24 * usize::from(self.has_limits)).next_multiple_of(128)
    }

    /// An error that completes "kernel `k` ...".
    #[cold]
    pub fn refuse(&self, problem: impl std::fmt::Display) -> DriverError {
        refused(format!("kernel `{}` {problem}", self.name))
    }
}

#[cold]
pub(crate) fn missing(what: &str) -> DriverError {
    let message = format!(
        "this executable lacks {what}. Rutile's rustc wrapper embeds kernels: build with `cargo rutile`, or in a \
         project from `rutile new`. A documentation test has only the kernels and instances of its library"
    );
    DriverError::with_message(sys::cudaError_enum_CUDA_ERROR_NOT_FOUND, message)
}

impl Parameter {
    fn parse(json: &Json) -> Self {
        let layout = &json["layout"];
        Self {
            name: json.text("name"),
            spelling: json.text("spelling"),
            kind: match json["kind"].as_str() {
                Some("pointer") => ParameterKind::Pointer,
                Some("slice") => ParameterKind::Slice,
                Some("rows") => ParameterKind::Rows,
                Some("view") => ParameterKind::View,
                Some("tensor") => ParameterKind::Tensor,
                _ => ParameterKind::Value,
            },
            offset: json.number("offset", 0) as usize,
            size: json.number("size", 0) as usize,
            element_bytes: layout.number("size", 0) as usize,
            alignment: layout.number("align", 1) as usize,
            scalar: layout.text("scalar"),
            holds_pointer: json["holds_pointer"] == true,
            writes: json["writes"] == true,
            shape: integers(&json["shape"]),
            role: json["role"].as_str().unwrap_or("input").to_owned(),
            order: integers(&json["order"]),
            is_optional: json["optional"] == true,
        }
    }
}

impl Code {
    fn parse(json: &Json, image: &'static [u8], scheduler: Option<&'static [u8]>) -> Self {
        let names = |key: &str| list(&json[key], |name| name.as_str().unwrap_or_default().to_owned());
        let bound = |pair: &Json| (pair.number(0, 0) as usize, pair.number(1, 0) as usize);
        Self {
            target: json.text("target"),
            variant: json.text("variant"),
            shared_bytes: json.number("shared_bytes", 0) as u32,
            threads: json.number("threads", 0) as u32,
            dynamic_shared_bytes: json.number("dynamic_shared_bytes", 0) as u32,
            descriptors: list(&json["descriptors"], |each| Descriptor {
                parameter: each.number("parameter", 0) as usize,
                axes: integers(&each["axes"]),
                sizes: integers(&each["box"]),
                swizzle: each.number("swizzle", 0) as u32,
            }),
            conditions: list(&json["conditions"], Expression::parse),
            is_persistent: json["persistent"] == true,
            paired_axis: json["paired_axis"].as_u64().map(|axis| axis as usize),
            split: json.number("split", 1) as u32,
            image,
            scheduler,
            statics: names("statics"),
            constants: names("constants"),
            stack_bytes: json.number("stack_bytes", 0) as u32,
            is_recursive: json["recursive"] == true,
            has_fibers: json["fibers"] == true,
            groups: json.get("groups").map(|groups| (groups.number("width", 1), list(&groups["bounds"], bound))),
            is_specific: json["is_specific"] == true,
            is_confined: json["is_confined"] == true,
            waits_at_start: json["waits_at_start"] == true,
            takes_requests: json["takes_requests"] == true,
            early_slots: integers(&json["early_slots"]),
            shader: json.get("shader").map(shader::Shader::parse),
            refusal: json.text("refusal"),
            warnings: names("warnings"),
            loaded: PerDevice::default(),
        }
    }
}
