//! What a host must know of code for Vulkan. `Shader` in `bundle/model.py` describes the fields.

use super::integers;
use super::json::Json;

#[cfg_attr(not(feature = "vulkan"), allow(dead_code))]
pub struct Shader {
    pub module_bytes: usize,
    variables: Json,
    pub relocations: Vec<usize>,
    pub words: Vec<usize>,
    pub is_indirect: bool,
    pub uses_subgroups: bool,
    pub omits_large_arrays: bool,
}

impl Shader {
    pub fn parse(json: &Json) -> Self {
        Self {
            module_bytes: json.number("module_bytes", 0) as usize,
            variables: json["variables"].clone(),
            relocations: integers(&json["relocations"]),
            words: integers(&json["words"]),
            is_indirect: json["is_indirect"] == true,
            uses_subgroups: json["uses_subgroups"] == true,
            omits_large_arrays: json["omits_large_arrays"] == true,
        }
    }

    /// Finds a variable in the data segment.
    pub fn offset_of(&self, name: &str) -> Option<u64> {
        self.variables[name].as_u64()
    }
}
