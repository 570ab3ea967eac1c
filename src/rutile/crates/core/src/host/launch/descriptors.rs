//! The descriptors through which TMA reaches a Tile launch's tensors, as `runtime/cuda/descriptors.py` makes them.

use super::arguments::Packed;
use crate::host::driver::{cpu, gpu};
use crate::host::error::DriverError;
use crate::host::program::{Code, Descriptor, Kernel};
use crate::host::{CudaContext, sys};
use std::sync::OnceLock;

/// A kernel gives the coordinate 2^30 to a tile that does not exist.
const MAX_EXTENT: u64 = 1 << 30;
const MAX_STRIDE: u64 = 1 << 40;
const MAX_RANK: usize = 5;
const BYTES: usize = size_of::<sys::CUtensorMap>();

/// In a descriptor's order of axes.
struct Tensor {
    address: u64,
    extents: [u64; MAX_RANK],
    /// In bytes.
    strides: [u64; MAX_RANK],
}

impl Tensor {
    fn of(descriptor: &Descriptor, kernel: &Kernel, arguments: &Packed) -> Self {
        let (parameter, rank) = (&kernel.parameters[descriptor.parameter], descriptor.axes.len());
        let word = |index: usize| arguments.read(parameter.offset + 8 * index, 8) as u64;
        let mut tensor = Self { address: word(0), extents: [1; MAX_RANK], strides: [0; MAX_RANK] };
        for (place, axis) in descriptor.axes.iter().enumerate() {
            tensor.extents[place] = word(1 + axis);
            tensor.strides[place] = word(1 + rank + axis).saturating_mul(parameter.element_bytes as u64);
        }
        tensor
    }
}

pub fn can_describe(kernel: &Kernel, code: &Code, arguments: &Packed) -> bool {
    code.descriptors.iter().map(|descriptor| Tensor::of(descriptor, kernel, arguments)).all(|tensor| {
        tensor.extents.iter().all(|extent| (1..=MAX_EXTENT).contains(extent))
            && tensor.strides.iter().all(|&stride| stride < MAX_STRIDE)
    })
}

/// Writes them after the other arguments.
pub fn describe(
    context: &CudaContext,
    kernel: &Kernel,
    code: &Code,
    arguments: &mut Packed,
) -> Result<(), DriverError> {
    for (number, descriptor) in code.descriptors.iter().enumerate() {
        let (tensor, rank) = (Tensor::of(descriptor, kernel, arguments), descriptor.axes.len());
        let map = if context.is_cpu() {
            let (extents, strides) = (&tensor.extents[..rank], &tensor.strides[..rank]);
            cpu::descriptor(tensor.address, extents, strides, &descriptor.sizes, descriptor.swizzle)
        } else {
            context.bind_to_thread()?;
            encode(descriptor, &tensor).map_err(|error| {
                let name = &kernel.parameters[descriptor.parameter].name;
                DriverError::with_message(error.0, format!("describing `{name}` for TMA: {error}"))
            })?
        };
        arguments.write(kernel.descriptors_offset() + number * BYTES, &map.opaque);
    }
    Ok(())
}

fn encode(descriptor: &Descriptor, tensor: &Tensor) -> Result<sys::CUtensorMap, DriverError> {
    static ENCODE: OnceLock<Result<sys::Encode, DriverError>> = OnceLock::new();
    let encode = ENCODE.get_or_init(|| unsafe { gpu::entry(c"cuTensorMapEncodeTiled", 12000) }).clone()?;
    let element = match tensor.strides[0] {
        1 => sys::CUtensorMapDataType_enum_CU_TENSOR_MAP_DATA_TYPE_UINT8,
        2 => sys::CUtensorMapDataType_enum_CU_TENSOR_MAP_DATA_TYPE_UINT16,
        4 => sys::CUtensorMapDataType_enum_CU_TENSOR_MAP_DATA_TYPE_UINT32,
        _ => sys::CUtensorMapDataType_enum_CU_TENSOR_MAP_DATA_TYPE_UINT64,
    };
    // To fetch more than a line at a miss gains only if a box's rows are narrower than one.
    let promotion = match descriptor.swizzle {
        128 => sys::CUtensorMapL2promotion_enum_CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        _ => sys::CUtensorMapL2promotion_enum_CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
    };
    let mut map = sys::CUtensorMap { opaque: [0; 16] };
    let status = unsafe {
        encode(
            &mut map,
            element,
            descriptor.axes.len() as u32,
            tensor.address as _,
            tensor.extents.as_ptr(),
            tensor.strides[1..].as_ptr(),
            descriptor.sizes.as_ptr(),
            [1; MAX_RANK].as_ptr(),
            sys::CUtensorMapInterleave_enum_CU_TENSOR_MAP_INTERLEAVE_NONE,
            (descriptor.swizzle / 16).max(1).ilog2(),
            promotion,
            sys::CUtensorMapFloatOOBfill_enum_CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    };
    if status == sys::cudaError_enum_CUDA_SUCCESS { Ok(map) } else { Err(DriverError::new(status)) }
}
