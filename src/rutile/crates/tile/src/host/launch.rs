//! Checks a launch's arguments against the compiled kernel, settles its grid, and enqueues it.
//!
//! `runtime/tensors.py` and `runtime/shapes.py` do the same for Python.

use super::arguments::Bound;
use super::entry::{Entry, Instance};
use super::generics::{self, Generic};
use super::storage::Storage;
use super::tile_kernel::CompileOptions;
use super::variants;
use cuda_async::error::DeviceError;
use cuda_core::__private::{Argument, Kernel, Packed, Parameter, Region, Shape, can_describe, describe, submit};
use cuda_core::CudaStream;

const MAX_BLOCKS: u64 = (1 << 31) - 1;
const MAX_RANK: usize = crate::dims::MAX_RANK;

/// A launch, but for its arguments.
pub struct Request {
    entry: &'static Entry,
    typed: Vec<(usize, Generic)>,
    pub generics: Option<Vec<String>>,
    pub grid: Option<[u32; 3]>,
    pub options: CompileOptions,
}

/// A tensor or a pointer as the kernel takes it: `docs/bundles.md` has the layout.
#[derive(Default)]
pub struct Words {
    all: [u64; 2 + 3 * MAX_RANK],
    rank: usize,
}

impl Words {
    fn of(argument: &Bound<'_>) -> Self {
        let mut words = Self::default();
        match *argument {
            Bound::Tensor { storage, slab, blocks, .. } if storage.layout.shape.len() <= MAX_RANK => {
                let (rank, is_empty) = (storage.layout.shape.len(), storage.layout.size() == 0);
                (words.rank, words.all[0], words.all[1 + 3 * rank]) =
                    (rank, storage.address, blocks.unwrap_or(0).into());
                for (axis, (extent, stride)) in storage.layout.axes().enumerate() {
                    words.all[1 + axis] = extent as u64;
                    // A stride that is never used should not cost the launch its aligned code.
                    words.all[1 + rank + axis] = if extent > 1 && !is_empty { stride as u64 } else { 0 };
                    words.all[1 + 2 * rank + axis] = slab.get(axis).map_or(0, |&extent| extent as u64);
                }
                if rank > 0 && !words.strides().contains(&1) && words.all[rank] <= 1 {
                    words.all[2 * rank] = 1;
                }
            }
            Bound::Address(address) => words.all[0] = address,
            _ => {}
        }
        words
    }

    pub fn address(&self) -> u64 {
        self.all[0]
    }

    pub fn extents(&self) -> &[u64] {
        &self.all[1..][..self.rank]
    }

    pub fn strides(&self) -> &[u64] {
        &self.all[1 + self.rank..][..self.rank]
    }

    pub fn slab(&self) -> &[u64] {
        &self.all[1 + 2 * self.rank..][..self.rank]
    }
}

impl Request {
    pub fn new(entry: &'static Entry, typed: Vec<(usize, Generic)>) -> Self {
        Self { entry, typed, generics: None, grid: None, options: CompileOptions::default() }
    }

    /// Unless it `launches`, it stops when the code is loaded.
    ///
    /// # Safety
    /// The arguments must have the entry's types. The caller answers for an `unsafe fn` entry.
    pub unsafe fn run(self, stream: &CudaStream, bound: &[Bound<'_>], launches: bool) -> Result<(), DeviceError> {
        let (entry, context, schedule) = (self.entry, stream.context(), self.options.schedule());
        let refuse = |problem: String| DeviceError::Launch(format!("kernel `{}` {problem}", entry.name()));
        let generics = generics::settle(entry, self.generics, self.typed, bound).map_err(refuse)?;
        let words: Vec<Words> = bound.iter().map(Words::of).collect();
        let instance = Instance::get(entry, generics, context, || variants::choose(None, bound, &words, &schedule))?;
        let kernel = instance.kernel;
        for (parameter, argument) in kernel.parameters.iter().zip(bound) {
            check(parameter, argument)
                .map_err(|problem| refuse(format!("takes `{}: {}`, {problem}", parameter.name, parameter.spelling)))?;
        }
        check_overlap(kernel, bound).map_err(refuse)?;
        let variant = variants::choose(Some(kernel), bound, &words, &schedule);
        if !launches {
            return instance.ready(context, &variant).map(drop);
        }

        let arguments = bound.iter().zip(&words).map(|(argument, words)| lend(argument, words));
        let (arguments, mut packed) = (arguments.collect::<Result<Vec<_>, _>>()?, Packed::default());
        packed.fill(kernel, &arguments)?;
        let grid = settle_grid(kernel, &packed, self.grid).map_err(refuse)?;
        if grid.contains(&0) {
            return Ok(());
        }
        packed.write(kernel.limits_offset, &grid);

        let mut ready = instance.ready(context, &variant)?;
        if !can_describe(kernel, ready.loaded.code, &packed) {
            let schedule = self.options.choose("tma", 0).schedule();
            ready = instance.ready(context, &variants::choose(Some(kernel), bound, &words, &schedule))?;
        }
        let (code, blocks) = (ready.loaded.code, grid.iter().product::<u64>() as u32);
        let mut shape = Shape {
            grid: [blocks, 1, 1],
            block: [code.threads.max(1), 1, 1],
            shared_bytes: code.dynamic_shared_bytes,
            is_paired: code.paired_axis.is_some_and(|axis| grid[axis].is_multiple_of(2)),
            is_cooperative: false,
        };
        shape.warn(kernel, &kernel.rules.warnings, &packed);
        if code.is_persistent && !context.is_cpu() {
            shape.grid[0] = ready.capacity(&shape)?.min(blocks.into()) as u32;
        }
        describe(context, kernel, code, &mut packed)?;
        Ok(unsafe { submit(stream, ready.loaded, shape, &packed, &arguments) }?)
    }
}

fn lend<'a>(argument: &'a Bound<'_>, words: &'a Words) -> Result<Argument<'a>, DeviceError> {
    Ok(match argument {
        Bound::Tensor { storage, .. } => unsafe {
            let bytes = storage.layout.span() * storage.element_bytes;
            let region = Region::device::<u8>(storage.allocation()?, storage.address, bytes);
            Argument::tensor(region, &words.all[..2 + 3 * words.rank])
        },
        Bound::Address(address) => Argument::value(address),
        Bound::Value(bytes) => Argument::bytes(bytes),
    })
}

fn fits(declared: &[i64], given: impl ExactSizeIterator<Item = i64>) -> bool {
    declared.len() == given.len() && declared.iter().zip(given).all(|(&fixed, extent)| fixed == -1 || fixed == extent)
}

/// The problem completes "takes `x: T`, ...".
fn check(parameter: &Parameter, argument: &Bound<'_>) -> Result<(), String> {
    let Bound::Tensor { storage, slab, map, blocks } = *argument else { return Ok(()) };
    let (declared, layout) = (&parameter.shape, &storage.layout);
    let wide = |extents: &[usize]| extents.iter().map(|&extent| extent as i64).collect::<Vec<_>>();
    let problem = if storage.element_bytes != parameter.element_bytes {
        format!("but the tensor's elements have {} bytes", storage.element_bytes)
    } else if !parameter.writes {
        if fits(declared, layout.shape.iter().map(|&extent| extent.into())) {
            return Ok(());
        }
        format!("whose shape is {declared:?}, but the tensor has {:?}", layout.shape)
    } else if layout.shape.len() != declared.len() {
        format!("which has {} axes, but the tensor has the shape {:?}", declared.len(), layout.shape)
    } else if !fits(declared, slab.iter().map(|&extent| extent as i64))
        || !slab.iter().all(|extent| (1..1 << 31).contains(extent))
    {
        format!("which is cut into pieces of {declared:?}, but the partition has {slab:?}")
    } else if wide(map) != parameter.order {
        format!("whose map is {:?}, but the partition has {map:?}", parameter.order)
    } else if blocks == Some(0) {
        "whose tiles need at least one block".to_owned()
    } else if !layout.is_contiguous() && layout.may_repeat() {
        format!("which is written, but elements of the tensor may share memory: it has {storage:?}")
    } else if let Err(shared) = storage.require_unshared() {
        format!("but {shared}")
    } else {
        return Ok(());
    };
    Err(problem)
}

/// Only `unsafe` code can make two tensors that overlap. Those with gaps may interleave, and are left to its promise.
fn check_overlap(kernel: &Kernel, bound: &[Bound<'_>]) -> Result<(), String> {
    let tensors = || {
        kernel.parameters.iter().zip(bound).filter_map(|(parameter, argument)| match argument {
            Bound::Tensor { storage, .. } if storage.device_id().is_some() => Some((parameter, *storage)),
            _ => None,
        })
    };
    let overlap = |a: &Storage, b: &Storage| {
        let (first, second) = (a.addresses(), b.addresses());
        first.start.max(second.start) < first.end.min(second.end)
            && (a.address == b.address || (a.layout.is_contiguous() && b.layout.is_contiguous()))
    };
    for (output, written) in tensors().filter(|(parameter, _)| parameter.writes) {
        if let Some((other, _)) =
            tensors().find(|(other, storage)| other.offset != output.offset && overlap(written, storage))
        {
            return Err(format!("writes `{}`, which shares memory with `{}`", output.name, other.name));
        }
    }
    Ok(())
}

fn settle_grid(kernel: &Kernel, packed: &Packed, given: Option<[u32; 3]>) -> Result<[u64; 3], String> {
    let (inference, no_shape) = (kernel.rules.inference.as_ref().ok_or("is no Tile kernel")?, Shape::default());
    let extent =
        |axis: usize| inference.extents[axis].evaluate(packed, &no_shape).map_or(u64::MAX, |count| count as u64);
    let inferred = (!inference.extents.is_empty()).then(|| [0, 1, 2].map(extent));
    let grid = match (inferred, given.map(|grid| grid.map(u64::from))) {
        (Some(inferred), Some(given)) if inferred != given => {
            return Err(format!("has outputs that give the grid {inferred:?}, but the launch has {given:?}"));
        }
        (Some(grid), _) | (None, Some(grid)) => grid,
        (None, None) => return Err(format!("needs `.grid(..)`, because {}", kernel.rules.why_not_inferred)),
    };
    if grid.iter().fold(1u64, |blocks, &count| blocks.saturating_mul(count)) > MAX_BLOCKS {
        return Err(format!("cannot have the grid {grid:?}, which is past the limit of {MAX_BLOCKS} blocks in all"));
    }
    no_shape.first_unmet(&inference.conditions, packed).map_or(Ok(grid), |unmet| Err(unmet.message.clone()))
}
