//! Why a launch ended early.

use crate::interface::Status;

pub struct Fault {
    pub status: Status,
    /// Worded to follow the kernel's name.
    pub message: String,
}

pub type Checked<T = ()> = Result<T, Box<Fault>>;

pub fn fault(status: Status, message: String) -> Box<Fault> {
    Box::new(Fault { status, message })
}

pub fn triple([x, y, z]: [u32; 3]) -> String {
    format!("({x}, {y}, {z})")
}
