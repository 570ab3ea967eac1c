//! Checks a launch's arguments against the compiled kernel, and chooses its code and its grid.
//!
//! `runtime/arguments/tensors.py` and `runtime/device/grids.py` do the same for Python.

use super::arguments::Bound;
use super::entry::{Entry, Instance};
use super::generics::{self, Typed};
use super::plan::{Plan, Seen};
use super::tile_kernel::CompileOptions;
use super::variants::{self, ALIGNMENT, scheduled};
use cuda_async::error::DeviceError;
use cuda_core::__private::{Kernel, Packed, Parameter, Shape, can_describe};
use cuda_core::{CudaContext, CudaStream};
use std::sync::Arc;

const MAX_BLOCKS: u64 = (1 << 31) - 1;
const MAX_RANK: usize = crate::dims::MAX_RANK;

/// A launch, but for its arguments.
pub struct Request {
    entry: &'static Entry,
    typed: Typed,
    pub generics: Option<Vec<String>>,
    pub grid: Option<[u32; 3]>,
    pub options: CompileOptions,
    /// Whether the grid may be smaller than the outputs'.
    is_prefix: bool,
}

/// A tensor as the kernel takes it: `docs/bundles.md` has the layout.
#[derive(Default)]
pub struct Words {
    all: [u64; 2 + 3 * MAX_RANK],
    rank: usize,
}

impl Words {
    /// `rank` is that of the parameter's type.
    fn of(argument: &Bound<'_>, rank: usize) -> Self {
        let mut words = Self::default();
        if let Bound::Absent = argument {
            // The kernel reads only the last word. The others suit aligned code and TMA.
            (words.rank, words.all[0], words.all[1 + 3 * rank]) = (rank, ALIGNMENT, 1);
            for axis in 0..rank {
                (words.all[1 + axis], words.all[2 * rank - axis]) = (ALIGNMENT, ALIGNMENT.pow(axis as u32));
            }
        }
        if let Bound::Tensor { storage, slab, blocks, .. } = *argument
            && storage.layout.shape.len() <= MAX_RANK
        {
            let (rank, is_empty) = (storage.layout.shape.len(), storage.layout.size() == 0);
            (words.rank, words.all[0], words.all[1 + 3 * rank]) = (rank, storage.address, blocks.unwrap_or(0).into());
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
        words
    }

    pub fn all(&self) -> &[u64] {
        &self.all[..2 + 3 * self.rank]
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
    pub fn new(entry: &'static Entry, typed: Typed) -> Self {
        Self { entry, typed, generics: None, grid: None, options: CompileOptions::default(), is_prefix: false }
    }

    /// Of two requests for one entry. Functions at one address give the same generics.
    pub fn is_like(&self, other: &Self) -> bool {
        std::ptr::fn_addr_eq(self.typed, other.typed)
            && self.is_prefix == other.is_prefix
            && (self.grid, &self.generics, &self.options) == (other.grid, &other.generics, &other.options)
    }

    /// An error that completes "kernel `k` ...".
    #[cold]
    pub fn refuse(&self, problem: String) -> DeviceError {
        DeviceError::Launch(format!("kernel `{}` {problem}", self.entry.name()))
    }

    /// # Safety
    /// The arguments must have the entry's types. The caller answers for an `unsafe fn` entry.
    pub unsafe fn launch(mut self, stream: &CudaStream, bound: &[Bound<'_>]) -> Result<(), DeviceError> {
        let mut partitions = bound.iter().filter_map(|argument| match argument {
            Bound::Tensor { slab: [_, ..], is_prefix, .. } => Some(*is_prefix),
            _ => None,
        });
        self.is_prefix =
            self.grid.is_some() && partitions.next() == Some(true) && partitions.all(|is_prefix| is_prefix);
        let plans = &self.entry.plans;
        let plan = match plans.find(&self, stream.context(), bound) {
            Some(plan) => plan,
            None => plans.add(self.plan(stream.context(), bound)?),
        };
        unsafe { plan.enqueue(stream, bound) }
    }

    /// Loads the code that a launch would run. The tensors need no memory.
    pub fn compile(&self, context: &Arc<CudaContext>, bound: &[Bound<'_>]) -> Result<(), DeviceError> {
        let (instance, _, variant) = self.instance(context, bound)?;
        instance.ready(context, &scheduled(&variant, &self.options)).map(drop)
    }

    /// Also gives the arguments' words, and the variant that they call for.
    fn instance(
        &self,
        context: &Arc<CudaContext>,
        bound: &[Bound<'_>],
    ) -> Result<(&'static Instance, Vec<Words>, String), DeviceError> {
        let generics = generics::resolve(self.entry, self.generics.clone(), (self.typed)(), bound);
        let words = |rank: &dyn Fn(usize) -> usize| -> Vec<Words> {
            bound.iter().enumerate().map(|(at, argument)| Words::of(argument, rank(at))).collect()
        };
        let spelled_rank = |at: usize| self.entry.parameters[at].1.first().map_or(0, |axes| axes.len());
        let guess = || scheduled(&variants::choose(None, bound, &words(&spelled_rank)), &self.options);
        let instance = Instance::get(self.entry, generics.map_err(|problem| self.refuse(problem))?, context, guess)?;
        for (parameter @ Parameter { name, spelling, .. }, argument) in instance.kernel.parameters.iter().zip(bound) {
            check(parameter, argument)
                .map_err(|problem| self.refuse(format!("takes `{name}: {spelling}`, {problem}")))?;
        }
        let words = words(&|at| instance.kernel.parameters[at].shape.len());
        let variant = variants::choose(Some(instance.kernel), bound, &words);
        Ok((instance, words, variant))
    }

    fn plan(self, context: &Arc<CudaContext>, bound: &[Bound<'_>]) -> Result<Plan, DeviceError> {
        let (instance, words, variant) = self.instance(context, bound)?;
        let (kernel, mut packed) = (instance.kernel, Packed::default());
        let seen = |(at, words)| Seen::of(&bound[at], words, variants::is_specialised(Some(kernel), bound, at));
        let arguments = words.into_iter().enumerate().map(seen).collect();
        let mut plan = Plan { request: self, context: context.clone(), kernel, arguments, grid: [0; 3], code: None };
        plan.pack(bound, &mut packed)?;
        let Self { grid, options, is_prefix, .. } = &plan.request;
        plan.grid = plan_grid(kernel, &packed, *grid, *is_prefix).map_err(|problem| plan.request.refuse(problem))?;
        if plan.grid.contains(&0) {
            return Ok(plan);
        }
        let mut ready = instance.ready(context, &scheduled(&variant, options))?;
        if !can_describe(kernel, ready.loaded.code, &packed) {
            ready = instance.ready(context, &scheduled(&variant, &options.clone().choose("tma", 0)))?;
        }
        let (code, blocks) = (ready.loaded.code, plan.grid.iter().product::<u64>() as u32);
        let mut shape = Shape {
            grid: [blocks.saturating_mul(code.split), 1, 1],
            block: [code.threads.max(1), 1, 1],
            shared_bytes: code.dynamic_shared_bytes,
            is_paired: code.paired_axis.is_some_and(|axis| plan.grid[axis].is_multiple_of(2)),
            is_cooperative: false,
        };
        shape.warn(kernel, &kernel.rules.warnings, &packed);
        if code.is_persistent && !context.is_cpu() {
            shape.grid[0] = ready.capacity(&shape)?.min(blocks.into()) as u32;
        }
        plan.code = Some((ready.loaded, shape));
        Ok(plan)
    }
}

fn fits(declared: &[i64], given: impl ExactSizeIterator<Item = i64>) -> bool {
    declared.len() == given.len() && declared.iter().zip(given).all(|(&fixed, extent)| fixed == -1 || fixed == extent)
}

/// The problem completes "takes `x: T`, ...".
fn check(parameter: &Parameter, argument: &Bound<'_>) -> Result<(), String> {
    if matches!(argument, Bound::Absent) && !parameter.is_optional {
        return Err("which is not in the standard `Option`, so it cannot be left out".to_owned());
    }
    let Bound::Tensor { storage, slab, map, blocks, is_exclusive, .. } = *argument else { return Ok(()) };
    let (declared, layout) = (&parameter.shape, &storage.layout);
    let wide = |extents: &[usize]| extents.iter().map(|&extent| extent as i64).collect::<Vec<_>>();
    let problem = if storage.element_bytes != parameter.element_bytes {
        format!("but the tensor's elements have {} bytes", storage.element_bytes)
    } else if parameter.writes && !is_exclusive {
        "which is written, but the launcher takes it as an input. If its type is an alias, spell it out. If its address \
         goes through `cast_mut`, which counts as a write, make the parameter a pointer"
            .to_owned()
    } else if parameter.writes && !layout.is_contiguous() && layout.may_repeat() {
        format!("which is written, but elements of the tensor may share memory: it has {storage:?}")
    } else if parameter.role == "input" {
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
    } else {
        return Ok(());
    };
    Err(problem)
}

fn plan_grid(kernel: &Kernel, packed: &Packed, given: Option<[u32; 3]>, is_prefix: bool) -> Result<[u64; 3], String> {
    let (inference, no_shape) = (kernel.rules.inference.as_ref().ok_or("is no Tile kernel")?, Shape::default());
    let extent =
        |axis: usize| inference.extents[axis].evaluate(packed, &no_shape).map_or(u64::MAX, |count| count as u64);
    let inferred = (!inference.extents.is_empty()).then(|| [0, 1, 2].map(extent));
    let grid = match (inferred, given.map(|grid| grid.map(u64::from))) {
        (Some(inferred), Some(given)) if is_prefix && (0..3).all(|axis| given[axis] <= inferred[axis]) => given,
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
