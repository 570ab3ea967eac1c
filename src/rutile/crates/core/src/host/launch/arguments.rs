//! A launch's arguments, and the one buffer that they are packed into.

use super::slices::{KernelSliceArg, KernelSliceArgMut, Matrix, MatrixMut, Region, RowWidth};
use crate::host::error::DriverError;
use crate::host::program::{Kernel, ParameterKind};
use std::borrow::Cow;
use std::mem::MaybeUninit;

pub struct Argument<'a> {
    kind: ParameterKind,
    payload: Payload<'a>,
    pub(crate) region: Option<Region<'a>>,
    /// Whether the region is borrowed by a shared reference.
    is_shared: bool,
}

enum Payload<'a> {
    Bytes(Cow<'a, [MaybeUninit<u8>]>),
    /// What follows the address of an array.
    Words([usize; 4]),
}

impl<'a> Argument<'a> {
    #[inline]
    pub fn value<T: Copy>(value: &'a T) -> Self {
        Self::bytes(bytes_of(value))
    }

    pub(crate) fn owned<T: Copy>(value: T) -> Self {
        Self { payload: Payload::Bytes(bytes_of(&value).to_vec().into()), ..Self::bytes(&[]) }
    }

    /// Those of a value in a struct that holds arrays. A field without a size is no parameter.
    pub fn field<T: Copy>(value: T) -> Vec<Self> {
        Vec::from_iter((size_of::<T>() > 0).then(|| Self::owned(value)))
    }

    /// Those of a value.
    #[inline]
    pub fn bytes(bytes: &'a [MaybeUninit<u8>]) -> Self {
        Self { kind: ParameterKind::Value, payload: Payload::Bytes(bytes.into()), region: None, is_shared: false }
    }

    #[inline]
    pub fn slice<T>(buffer: &'a (impl KernelSliceArg<T> + ?Sized)) -> Self {
        Self { is_shared: true, ..Self::array(ParameterKind::Slice, buffer.region(), |length| [length, 0, 0, 0]) }
    }

    #[inline]
    pub fn slice_mut<T>(buffer: &'a mut (impl KernelSliceArgMut<T> + ?Sized)) -> Self {
        Self::array(ParameterKind::Slice, buffer.region_mut(), |length| [length, 0, 0, 0])
    }

    pub fn rows<T>(rows: RowWidth<'a, T>) -> Self {
        Self::array(ParameterKind::Rows, rows.region, |length| [length, rows.width as usize, 0, 0])
    }

    pub fn matrix<T>(matrix: Matrix<'a, T>) -> Self {
        Self { is_shared: true, ..Self::array(ParameterKind::View, matrix.region, |_| matrix.words) }
    }

    pub fn matrix_mut<T>(matrix: MatrixMut<'a, T>) -> Self {
        Self::array(ParameterKind::View, matrix.region, |_| matrix.words)
    }

    /// # Safety
    /// `words` are all of the parameter's, the address included, and must reach nothing outside `region`.
    pub unsafe fn tensor(region: Region<'a>, words: &'a [u64]) -> Self {
        Self {
            kind: ParameterKind::Tensor,
            payload: Payload::Bytes(bytes_of(words).into()),
            region: Some(region),
            is_shared: false,
        }
    }

    /// # Safety
    /// The parameter must be optional, and `words` must say that its tensor is absent.
    pub unsafe fn absent_tensor(words: &'a [u64]) -> Self {
        Self { kind: ParameterKind::Tensor, ..Self::bytes(bytes_of(words)) }
    }

    #[inline]
    fn array(kind: ParameterKind, region: Region<'a>, words: impl FnOnce(usize) -> [usize; 4]) -> Self {
        Self { kind, payload: Payload::Words(words(region.length)), region: Some(region), is_shared: false }
    }
}

/// Code assumes that an array which it writes is reached by no other parameter. Borrows see to that, but for atomics.
#[inline]
pub(crate) fn require_apart(kernel: &Kernel, arguments: &[Argument<'_>]) -> Result<(), DriverError> {
    let shared = || {
        let all = kernel.parameters.iter().zip(arguments).filter(|(_, argument)| argument.is_shared);
        all.filter_map(|(parameter, argument)| Some((parameter, argument.region.as_ref()?)))
    };
    for (written, region) in shared().filter(|(parameter, _)| parameter.writes) {
        if let Some((other, _)) = shared().find(|(other, its)| !std::ptr::eq(*other, written) && its.overlaps(region)) {
            let (written, other) = (&written.name, &other.name);
            return Err(kernel.refuse(format_args!("writes `{written}`, which overlaps `{other}` in memory")));
        }
    }
    Ok(())
}

#[inline]
fn bytes_of<T: ?Sized>(value: &T) -> &[MaybeUninit<u8>] {
    unsafe { std::slice::from_raw_parts(std::ptr::from_ref(value).cast(), size_of_val(value)) }
}

/// A GPU's limit on parameters, and room for descriptors after it.
const ROOM: usize = 4096 + 2048;

/// The arguments, at the offsets that the kernel gives them.
#[repr(C, align(128))]
#[derive(Clone)]
pub struct Packed {
    bytes: [MaybeUninit<u8>; ROOM],
    /// Whether every array starts at a multiple of 16 bytes.
    pub is_aligned: bool,
}

impl Default for Packed {
    #[inline]
    fn default() -> Self {
        Self { bytes: [const { MaybeUninit::uninit() }; ROOM], is_aligned: true }
    }
}

impl Packed {
    #[inline]
    pub fn fill(&mut self, kernel: &Kernel, arguments: &[Argument<'_>]) -> Result<(), DriverError> {
        if arguments.len() != kernel.parameters.len() {
            return Err(kernel.refuse(format_args!(
                "takes {} arguments, not {}",
                kernel.parameters.len(),
                arguments.len()
            )));
        }
        self.bytes[..kernel.limits_offset + 24].fill(MaybeUninit::new(0));
        for (parameter, argument) in kernel.parameters.iter().zip(arguments) {
            let refuse = |problem: &str| {
                kernel.refuse(format_args!(
                    "has the parameter `{}: {}`, which {problem}",
                    parameter.name, parameter.spelling
                ))
            };
            let wanted = if parameter.kind == ParameterKind::Pointer { ParameterKind::Value } else { parameter.kind };
            let place = &mut self.bytes[parameter.offset..][..parameter.size];
            match (&argument.payload, &argument.region) {
                (Payload::Bytes(bytes), _) if argument.kind == wanted && bytes.len() == place.len() => {
                    place.copy_from_slice(bytes);
                }
                (Payload::Words(words), Some(region)) if argument.kind == wanted => {
                    if region.bytes != region.length.wrapping_mul(parameter.element_bytes) {
                        return Err(refuse("has elements of another size on the device than on the host"));
                    }
                    // A Rust slice is never null, and an empty one should not cost the launch its aligned code.
                    let address = if region.bytes == 0 { parameter.alignment.max(16) } else { region.address as usize };
                    if address & (parameter.alignment - 1) != 0 {
                        return Err(refuse(&format!("needs an address that is a multiple of {}", parameter.alignment)));
                    }
                    self.is_aligned &= address.is_multiple_of(16);
                    place.copy_from_slice(&bytes_of(&[address, words[0], words[1], words[2], words[3]])[..place.len()]);
                }
                _ => return Err(refuse("cannot take this argument; if its type is an alias, spell it out")),
            }
        }
        Ok(())
    }

    /// For the hidden extents and the descriptors.
    #[inline]
    pub fn write(&mut self, offset: usize, words: &[u64]) {
        self.bytes[offset..][..8 * words.len()].copy_from_slice(bytes_of(words));
    }

    /// Rules read only numbers, and never padding.
    #[inline]
    pub fn read(&self, offset: usize, size: usize) -> u128 {
        let bytes = &self.bytes[offset..][..size];
        match bytes.as_array::<8>() {
            Some(word) => u64::from_le_bytes(word.map(|byte| unsafe { byte.assume_init() })).into(),
            None => bytes.iter().rev().fold(0, |sum, byte| sum << 8 | u128::from(unsafe { byte.assume_init() })),
        }
    }

    #[inline]
    pub(crate) fn at(&self, offset: usize) -> *const u8 {
        self.bytes[offset..].as_ptr().cast()
    }
}
