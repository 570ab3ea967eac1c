//! The environment variables that a host reads, as `settings.py` describes them.

use super::error::{DriverError, refused};

fn read(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|text| !text.is_empty())
}

/// `Some(true)` pins the GPU, and `Some(false)` the CPU device or Vulkan's.
pub fn pins_gpu() -> Result<Option<bool>, DriverError> {
    match read("RUTILE_DEVICE").as_deref() {
        None => Ok(check()?.then_some(false)),
        Some("cpu" | "vulkan") => Ok(Some(false)),
        Some("cuda") => Ok(Some(true)),
        Some(other) => Err(refused(format!("RUTILE_DEVICE must be cpu, cuda or vulkan, not {other:?}"))),
    }
}

pub fn pins_vulkan() -> bool {
    static ANSWER: std::sync::OnceLock<bool> = std::sync::OnceLock::new();
    *ANSWER.get_or_init(|| read("RUTILE_DEVICE").as_deref() == Some("vulkan"))
}

pub fn check() -> Result<bool, DriverError> {
    match read("RUTILE_CHECK").as_deref() {
        None | Some("0") => Ok(false),
        Some("1") => Ok(true),
        Some(other) => Err(refused(format!("RUTILE_CHECK must be 0 or 1, not {other:?}"))),
    }
}

pub fn count(name: &str, default: u32) -> Result<u32, DriverError> {
    let Some(text) = read(name) else { return Ok(default) };
    let number = text.parse().ok().filter(|number| (1..1 << 31).contains(number));
    number.ok_or_else(|| refused(format!("{name} must be a positive whole number, not {text:?}")))
}
