//! What a launch's code may assume of its arguments. `bundle/variants.py` defines the names.

use super::arguments::Bound;
use super::request::Words;
use super::tile_kernel::CompileOptions;
use cuda_core::__private::Kernel;

pub const ALIGNMENT: u64 = 16;
const WORD_BYTES: u64 = 4;

/// Whether the variant depends on an argument. A kernel with pointers builds its tensors from them and from integers.
pub fn is_specialised(kernel: Option<&Kernel>, bound: &[Bound<'_>], position: usize) -> bool {
    let is_integer =
        |kernel: &Kernel| ["i32", "i64", "u32", "u64", "usize"].contains(&&*kernel.parameters[position].scalar);
    let has_pointers = || bound.iter().any(|argument| matches!(argument, Bound::Address(_)));
    !matches!(bound[position], Bound::Value(_)) || (kernel.is_some_and(is_integer) && has_pointers())
}

/// The first of 16, 4 and 1 that divides an address or an integer.
///
/// # Safety
/// A value must be an integer, whose low byte comes first.
pub unsafe fn alignment(argument: &Bound<'_>) -> u64 {
    let number = match argument {
        Bound::Tensor { storage, .. } => storage.address,
        Bound::Address(address) => *address,
        Bound::Absent => 0,
        Bound::Value(bytes) => unsafe { bytes[0].assume_init() }.into(),
    };
    [ALIGNMENT, WORD_BYTES].into_iter().find(|&bytes| number.is_multiple_of(bytes)).unwrap_or(1)
}

/// The variant's name. Before the kernel has been compiled, it is a guess.
pub fn choose(kernel: Option<&Kernel>, bound: &[Bound<'_>], words: &[Words]) -> String {
    let (mut name, mut is_best) = (String::new(), true);
    for position in (0..bound.len()).filter(|&position| is_specialised(kernel, bound, position)) {
        let (argument, words) = (&bound[position], &words[position]);
        let (strides, rank) = (words.strides(), words.strides().len());
        let axis = strides.iter().rposition(|&stride| stride == 1);
        let has_rows_of = |bytes: u64| match (argument, axis) {
            (Bound::Tensor { storage, .. }, Some(axis)) => {
                let is_even = |count: u64| count.wrapping_mul(storage.element_bytes as u64).is_multiple_of(bytes);
                let is_open = kernel.is_some_and(|kernel| kernel.parameters[position].shape[axis] == -1);
                (0..rank).all(|k| is_even(if k == axis { words.extents()[k] } else { strides[k] }))
                    && (!is_open || is_even(words.slab()[axis]))
            }
            (Bound::Absent, _) => true,
            _ => rank == 0,
        };
        // SAFETY: it is specialised.
        let is_aligned_to = |bytes| has_rows_of(bytes) && unsafe { alignment(argument) } >= bytes;
        let is_narrow =
            matches!(argument, Bound::Tensor { storage, .. } if storage.element_bytes < WORD_BYTES as usize);
        let letter = if is_aligned_to(ALIGNMENT) {
            'a'
        } else if is_narrow && axis.is_some() && is_aligned_to(WORD_BYTES) {
            'w'
        } else {
            'u'
        };
        is_best &= letter == 'a' && axis == rank.checked_sub(1);
        name.extend([axis.map_or('x', |axis| char::from(b'0' + axis as u8)), letter]);
    }
    if is_best { "aligned".to_owned() } else { name }
}

pub fn scheduled(variant: &str, options: &CompileOptions) -> String {
    let choices = Vec::from_iter(options.schedule.iter().map(|(name, value)| format!("{name}={value}")));
    if choices.is_empty() { variant.to_owned() } else { format!("{variant}+{}", choices.join(",")) }
}

/// Whatever the order of their schedules' choices.
pub fn are_same(a: &str, b: &str) -> bool {
    let has_all =
        |one: &str, other: &str| other.split(['+', ',']).all(|part| one.split(['+', ',']).any(|each| each == part));
    has_all(a, b) && has_all(b, a)
}
