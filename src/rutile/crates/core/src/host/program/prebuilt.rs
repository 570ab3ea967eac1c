//! The programs that packages carry ready-made. A crate's macros put its program in the section `rutile_prebuilt`.
//!
//! An executable may hold several releases of this crate, and they share that section. So its records never change
//! their layout, and a program that one release cannot read is an error only for the kernels in it.

use super::{Kernel, Program, missing};
use crate::host::error::DriverError;
use std::sync::OnceLock;

#[repr(C)]
pub struct Prebuilt {
    number: u64,
    /// The program and the CPU device's scheduler that goes with it.
    starts: [*const u8; 2],
    lengths: [usize; 2],
}

// SAFETY: the pointers are to constants.
unsafe impl Sync for Prebuilt {}

/// Gives the section its bounds in an executable that has no prebuilt kernels.
#[used]
#[unsafe(link_section = "rutile_prebuilt")]
static PADDING: Prebuilt = unsafe { Prebuilt::new(0, &[0], &[0]) };

unsafe extern "C" {
    static __start_rutile_prebuilt: Prebuilt;
    static __stop_rutile_prebuilt: Prebuilt;
}

type Parsed = (u64, Result<&'static Program, DriverError>);

impl Prebuilt {
    /// # Safety
    /// Both hold native code, so they must be as Rutile's compiler wrote them.
    pub const unsafe fn new(number: u64, program: &'static [u8], scheduler: &'static [u8]) -> Self {
        Self { number, starts: [program.as_ptr(), scheduler.as_ptr()], lengths: [program.len(), scheduler.len()] }
    }

    fn parsed() -> &'static [Parsed] {
        static PARSED: OnceLock<Vec<Parsed>> = OnceLock::new();
        PARSED.get_or_init(|| {
            std::hint::black_box(&PADDING);
            let (start, end) = (&raw const __start_rutile_prebuilt, &raw const __stop_rutile_prebuilt);
            let records = unsafe { std::slice::from_raw_parts(start, (end.addr() - start.addr()) / size_of::<Self>()) };
            let parse = |record: &Self| unsafe {
                let [program, scheduler] =
                    [0, 1].map(|k| std::slice::from_raw_parts(record.starts[k], record.lengths[k]));
                (record.number, Program::parse_with(program, Some(scheduler)))
            };
            records.iter().filter(|record| record.number != 0).map(parse).collect()
        })
    }

    /// Lists those that this release can read.
    pub fn programs() -> impl Iterator<Item = &'static Program> {
        Self::parsed().iter().filter_map(|(_, program)| program.as_ref().ok().copied())
    }

    pub fn program(number: u64) -> Result<&'static Program, DriverError> {
        let found = Self::parsed().iter().find(|(its, _)| *its == number);
        found.ok_or_else(|| missing("the prebuilt kernels of a crate"))?.1.clone()
    }
}

/// One kernel of a prebuilt program. It goes by its path, since a `TypeId` holds for only one build.
pub struct PrebuiltKernel {
    program: u64,
    module: &'static str,
    name: &'static str,
    found: OnceLock<Result<&'static Kernel, DriverError>>,
}

impl PrebuiltKernel {
    pub const fn new(program: u64, module: &'static str, name: &'static str) -> Self {
        Self { program, module, name, found: OnceLock::new() }
    }

    #[inline]
    pub fn get(&self) -> Result<&'static Kernel, DriverError> {
        self.found.get_or_init(|| self.find()).clone()
    }

    fn find(&self) -> Result<&'static Kernel, DriverError> {
        let path = self.module.replace("r#", "").split("::").skip(1).chain([self.name]).collect::<Vec<_>>().join("::");
        let found = Prebuilt::program(self.program)?.kernels.iter().find(|kernel| kernel.name == path);
        found.ok_or_else(|| missing(&format!("the kernel `{path}`")))
    }
}
