//! All that has been decided of a launch. It serves every later one whose arguments are laid out alike.

use super::arguments::Bound;
use super::layout::Layout;
use super::request::{Request, Words};
use super::variants::alignment;
use cuda_async::error::DeviceError;
use cuda_core::__private::{Argument, Kernel, Loaded, Packed, Parameter, Region, Shape, describe, submit};
use cuda_core::{CudaContext, CudaStream};
use std::collections::VecDeque;
use std::sync::{Arc, PoisonError, RwLock};

/// How many plans an entry keeps.
const KEPT: usize = 16;

pub struct Plan {
    pub request: Request,
    pub context: Arc<CudaContext>,
    pub kernel: &'static Kernel,
    pub arguments: Vec<Seen>,
    pub grid: [u64; 3],
    /// None if the grid is empty.
    pub code: Option<(&'static Loaded, Shape)>,
}

/// What a plan relies on of one argument.
pub struct Seen {
    pub words: Words,
    /// What the argument is a multiple of, where the variant depends on that.
    alignment: Option<u64>,
    tensor: Option<SeenTensor>,
}

struct SeenTensor {
    layout: Layout,
    slab: Vec<usize>,
    map: Vec<usize>,
    blocks: Option<u32>,
    /// From its first element to the end of its last.
    bytes: usize,
    is_contiguous: bool,
}

impl Seen {
    pub fn of(argument: &Bound<'_>, words: Words, is_specialised: bool) -> Self {
        let tensor = match *argument {
            Bound::Tensor { storage, slab, map, blocks, .. } => Some(SeenTensor {
                layout: storage.layout.clone(),
                slab: slab.to_vec(),
                map: map.to_vec(),
                blocks,
                bytes: storage.layout.span() * storage.element_bytes,
                is_contiguous: storage.layout.is_contiguous(),
            }),
            _ => None,
        };
        // SAFETY: the only values that variants depend on are integers.
        Self { words, alignment: is_specialised.then(|| unsafe { alignment(argument) }), tensor }
    }

    fn is_like(&self, argument: &Bound<'_>) -> bool {
        // These are too short to be worth a call of `memcmp`.
        fn same<T: PartialEq>(a: &[T], b: &[T]) -> bool {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| a == b)
        }
        let has_layout = match (&self.tensor, argument) {
            (Some(seen), Bound::Tensor { storage, slab, map, blocks, .. }) => {
                same(&seen.layout.shape, &storage.layout.shape)
                    && same(&seen.layout.strides, &storage.layout.strides)
                    && same(&seen.slab, slab)
                    && same(&seen.map, map)
                    && seen.blocks == *blocks
            }
            (Some(_), _) | (None, Bound::Tensor { .. }) => false,
            (None, _) => true,
        };
        // SAFETY: it has the type of the argument that was seen.
        has_layout && self.alignment.is_none_or(|seen| seen == unsafe { alignment(argument) })
    }
}

/// An entry's latest plans, the newest first.
pub struct Plans(RwLock<VecDeque<Arc<Plan>>>);

impl Plans {
    pub const fn new() -> Self {
        Self(RwLock::new(VecDeque::new()))
    }

    pub fn find(&self, request: &Request, context: &CudaContext, bound: &[Bound<'_>]) -> Option<Arc<Plan>> {
        let fits = |plan: &&Arc<Plan>| {
            plan.request.is_like(request)
                && *plan.context == *context
                && plan.arguments.iter().zip(bound).all(|(seen, argument)| seen.is_like(argument))
        };
        self.0.read().unwrap_or_else(PoisonError::into_inner).iter().find(fits).cloned()
    }

    pub fn add(&self, plan: Plan) -> Arc<Plan> {
        let (plan, mut plans) = (Arc::new(plan), self.0.write().unwrap_or_else(PoisonError::into_inner));
        plans.truncate(KEPT - 1);
        plans.push_front(plan.clone());
        plan
    }
}

impl Plan {
    /// Writes all but the descriptors, and gives the memory that the launch uses.
    pub fn pack<'a>(&'a self, bound: &'a [Bound<'_>], packed: &mut Packed) -> Result<Vec<Argument<'a>>, DeviceError> {
        let mut arguments = Vec::with_capacity(bound.len());
        for (argument, seen) in bound.iter().zip(&self.arguments) {
            arguments.push(match argument {
                Bound::Tensor { storage, .. } => unsafe {
                    let bytes = seen.tensor.as_ref().map_or(0, |tensor| tensor.bytes);
                    Argument::tensor(
                        Region::device::<u8>(storage.allocation()?, storage.address, bytes),
                        seen.words.all(),
                    )
                },
                Bound::Absent => unsafe { Argument::absent_tensor(seen.words.all()) },
                Bound::Address(address) => Argument::value(address),
                Bound::Value(bytes) => Argument::bytes(bytes),
            });
        }
        packed.fill(self.kernel, &arguments)?;
        self.tensors(bound).for_each(|(parameter, address, _)| packed.write(parameter.offset, &[address]));
        packed.write(self.kernel.limits_offset, &self.grid);
        Ok(arguments)
    }

    /// # Safety
    /// The arguments must have the kernel's types, and be like those that the plan has seen.
    pub unsafe fn enqueue(&self, stream: &CudaStream, bound: &[Bound<'_>]) -> Result<(), DeviceError> {
        self.check_sharing(bound).map_err(|problem| self.request.refuse(problem))?;
        let mut packed = Packed::default();
        let arguments = self.pack(bound, &mut packed)?;
        let Some((loaded, shape)) = self.code else { return Ok(()) };
        describe(stream.context(), self.kernel, loaded.code, &mut packed)?;
        Ok(unsafe { submit(stream, loaded, shape, &packed, &arguments) }?)
    }

    /// Each with its address.
    fn tensors<'a>(&'a self, bound: &'a [Bound<'_>]) -> impl Iterator<Item = (&'a Parameter, u64, &'a SeenTensor)> {
        let all = self.kernel.parameters.iter().zip(bound).zip(&self.arguments);
        all.filter_map(|((parameter, argument), seen)| match (argument, &seen.tensor) {
            (Bound::Tensor { storage, .. }, Some(tensor)) => Some((parameter, storage.address, tensor)),
            _ => None,
        })
    }

    /// Only `unsafe` code can make unshared tensors overlap. Those with gaps may interleave, and are left to its promise.
    fn check_sharing(&self, bound: &[Bound<'_>]) -> Result<(), String> {
        for (parameter, argument) in self.kernel.parameters.iter().zip(bound) {
            if let (true, Bound::Tensor { storage, .. }) = (parameter.writes, argument) {
                storage.require_unshared().map_err(|shared| format!("writes `{}`, but {shared}", parameter.name))?;
            }
        }
        for (output, start, written) in self.tensors(bound).filter(|(parameter, ..)| parameter.writes) {
            let overlaps = |&(other, address, tensor): &(&Parameter, u64, &SeenTensor)| {
                other.offset != output.offset
                    && start.max(address) < (start + written.bytes as u64).min(address + tensor.bytes as u64)
                    && (start == address || (written.is_contiguous && tensor.is_contiguous))
            };
            if let Some((other, ..)) = self.tensors(bound).find(overlaps) {
                return Err(format!("writes `{}`, which shares memory with `{}`", output.name, other.name));
            }
        }
        Ok(())
    }
}
