//! What a launch's code may assume of its arguments. `bundle/variants.py` defines the names.

use super::arguments::Bound;
use super::launch::Words;
use cuda_core::__private::Kernel;

const ALIGNMENT: u64 = 16;

/// The variant's name. Before the kernel has been compiled, it is a guess.
pub fn choose(kernel: Option<&Kernel>, bound: &[Bound<'_>], words: &[Words], schedule: &str) -> String {
    let has_pointers = bound.iter().any(|argument| matches!(argument, Bound::Address(_)));
    let (mut name, mut is_best) = (String::new(), true);
    for (position, (argument, words)) in bound.iter().zip(words).enumerate() {
        let parameter = kernel.map(|kernel| &kernel.parameters[position]);
        let is_integer =
            || parameter.is_some_and(|p| ["i32", "i64", "u32", "u64", "usize"].contains(&p.scalar.as_str()));
        let (strides, rank) = (words.strides(), words.strides().len());
        let axis = strides.iter().rposition(|&stride| stride == 1);
        let is_aligned = match argument {
            Bound::Tensor { storage, .. } => {
                let is_even = |count: u64| (count * storage.element_bytes as u64).is_multiple_of(ALIGNMENT);
                let is_open = |axis: usize| parameter.is_some_and(|parameter| parameter.shape[axis] == -1);
                words.address().is_multiple_of(ALIGNMENT)
                    && axis.map_or(rank == 0, |axis| {
                        (0..rank).all(|k| is_even(if k == axis { words.extents()[k] } else { strides[k] }))
                            && (!is_open(axis) || is_even(words.slab()[axis]))
                    })
            }
            Bound::Address(address) => address.is_multiple_of(ALIGNMENT),
            // SAFETY: an integer has no padding, and its low byte comes first.
            Bound::Value(bytes) if has_pointers && is_integer() => {
                u64::from(unsafe { bytes[0].assume_init() }).is_multiple_of(ALIGNMENT)
            }
            Bound::Value(_) => continue,
        };
        is_best &= is_aligned && axis == rank.checked_sub(1);
        name.extend([axis.map_or('x', |axis| char::from(b'0' + axis as u8)), if is_aligned { 'a' } else { 'u' }]);
    }
    let name = if is_best { "aligned" } else { &name };
    if schedule.is_empty() { name.to_owned() } else { format!("{name}+{schedule}") }
}

/// Whatever the order of their schedules' choices.
pub fn are_same(a: &str, b: &str) -> bool {
    let has_all =
        |one: &str, other: &str| other.split(['+', ',']).all(|part| one.split(['+', ',']).any(|each| each == part));
    has_all(a, b) && has_all(b, a)
}
