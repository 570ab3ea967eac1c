//! The arrays and variables that a kernel may touch.

use crate::interface::{Array, Check};
use std::ffi::CStr;

pub struct Region {
    pub name: String,
    pub start: usize,
    pub bytes: usize,
    /// 0 if it is not known.
    pub element_bytes: usize,
    pub writable: bool,
}

impl Region {
    #[inline]
    pub fn holds(&self, address: usize, bytes: usize) -> bool {
        bytes <= self.bytes && address.wrapping_sub(self.start) <= self.bytes - bytes
    }

    /// Names a place, which may lie outside.
    pub fn describe(&self, address: usize) -> String {
        let offset = address.wrapping_sub(self.start) as isize;
        match self.element_bytes as isize {
            size if size > 0 && offset % size == 0 => format!("element {} of {}", offset / size, self.name),
            size if size > 0 => {
                format!("byte {} of element {} of {}", offset.rem_euclid(size), offset.div_euclid(size), self.name)
            }
            _ => format!("byte {offset} of {}", self.name),
        }
    }

    pub fn extent(&self) -> String {
        match self.bytes.checked_div(self.element_bytes) {
            Some(count) => format!("{count} element{}", if count == 1 { "" } else { "s" }),
            None => format!("{} byte{}", self.bytes, if self.bytes == 1 { "" } else { "s" }),
        }
    }
}

pub struct Regions {
    /// By origin.
    all: Vec<Option<Region>>,
    /// Whether the kernel may reach memory that none of them holds.
    pub open: bool,
}

impl Regions {
    /// # Safety
    /// The pointers in `check` must be valid.
    pub unsafe fn new(check: &Check) -> Self {
        let region = |array: &Array| {
            (!array.name.is_null()).then(|| Region {
                name: format!("`{}`", unsafe { CStr::from_ptr(array.name) }.to_string_lossy()),
                start: array.start,
                bytes: array.bytes,
                element_bytes: array.element_bytes as usize,
                writable: array.writable != 0,
            })
        };
        let all = (0..check.count as usize).map(|index| region(unsafe { &*check.arrays.add(index) })).collect();
        Self { all, open: check.open != 0 }
    }

    pub fn add(&mut self, region: Region) {
        self.all.push(Some(region));
    }

    #[inline]
    pub fn of_origin(&self, origin: u32) -> Option<&Region> {
        self.all.get(origin as usize)?.as_ref()
    }

    /// A region that holds a range: a writable one, if there is a choice.
    pub fn holding(&self, address: usize, bytes: usize) -> Option<&Region> {
        self.all.iter().flatten().filter(|region| region.holds(address, bytes)).min_by_key(|region| !region.writable)
    }

    /// The region that an address most likely ran out of.
    pub fn near(&self, address: usize) -> Option<&Region> {
        let distance = |region: &Region| {
            let past = address.checked_sub(region.start).map(|offset| offset.saturating_sub(region.bytes));
            past.unwrap_or_else(|| region.start - address)
        };
        let close = self.all.iter().flatten().filter(|region| region.bytes > 0 && distance(region) <= region.bytes);
        close.min_by_key(|region| distance(region))
    }
}
