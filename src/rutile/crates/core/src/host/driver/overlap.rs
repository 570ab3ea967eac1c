//! Lets the launches of a GPU's graph overlap as far as their arrays allow.
//!
//! Launches that share no written memory run side by side, and the others start early and wait inside the kernel. A
//! launch that leaves SMs idle lets the next start at once, which spends its wait in fetching the first of its weights
//! into the cache. A kernel that can load its weights before it waits does so if no earlier launch writes them. Around
//! such launches, each takes the SMs as the one before leaves them, so that memory is kept busy.
//! `runtime/launch/overlap.py` does the same for Python.

use super::dependencies::{Access, WINDOW, predecessors};
use super::gpu::{Gpu, entry};
use super::sys;
use crate::host::error::{DriverError, check};
use crate::host::launch::arguments::{Argument, Packed};
use crate::host::launch::shape::Shape;
use crate::host::program::loaded::Loaded;
use crate::host::program::{Parameter, ParameterKind};
use cudarc::driver::sys::{CUgraph, CUresult};
use std::collections::{HashMap, HashSet};
use std::ptr::{null, null_mut};

/// What one launch prefetches. A launch of few blocks reads little, however large its arrays are.
const MOST_BYTES: u64 = 2 << 20;
const MOST_BYTES_OF_A_BLOCK: u64 = 128 << 10;
/// An input of such a size is prefetched even if it is written, since a cache of keys is written only in part.
const CACHE_BYTES: std::ops::RangeInclusive<u64> = 64 << 10..=1 << 20;
/// The bits of a request, which `bundle/requests.py` describes.
const SIGNALS_AFTER_WAIT: u64 = 1 << 63;
const IS_READY: u64 = 1 << 62;
const SIGNALS_AT_START: u64 = 1 << 61;

/// A `CUgraphEdgeData` of the type `CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC`, from the port of the same name.
const PROGRAMMATIC: [u8; 8] = [1, 0, 1, 0, 0, 0, 0, 0];

type Node = usize;
type CaptureInfo =
    unsafe extern "C" fn(sys::CUstream, *mut u32, *mut u64, *mut CUgraph, *mut *const Node, *mut usize) -> CUresult;
type GetEdges = unsafe extern "C" fn(CUgraph, *mut Node, *mut Node, *mut usize) -> CUresult;
type ChangeEdges = unsafe extern "C" fn(CUgraph, *const Node, *const Node, usize) -> CUresult;
type AddEdgesWithData = unsafe extern "C" fn(CUgraph, *const Node, *const Node, *const [u8; 8], usize) -> CUresult;

/// A launch of ours that has been captured.
pub(crate) struct Captured {
    /// The stream's last node before the launch, and after it. If they are neighbours, the second is the launch's.
    nodes: (Option<Node>, Option<Node>),
    accesses: Vec<Access>,
    loaded: &'static Loaded,
    lets_next_start: bool,
    loads_early: bool,
}

/// Has `enqueue` launch some arguments on a stream that is recording, after it has added their requests.
pub(crate) fn capture(
    earlier: &mut Vec<Captured>,
    (gpu, stream): (&Gpu, sys::CUstream),
    (loaded, shape): (&'static Loaded, &Shape),
    (packed, arguments): (&Packed, &[Argument<'_>]),
    enqueue: impl FnOnce(&Packed) -> Result<(), DriverError>,
) -> Result<(), DriverError> {
    let (mut packed, parameters) = (packed.clone(), &loaded.kernel.parameters);
    if loaded.code.takes_requests && earlier.last().is_some_and(|launch| launch.lets_next_start) {
        add_prefetches(&mut packed, parameters, shape, earlier);
    }
    let mut loads_early = false;
    for (parameter, argument) in parameters.iter().zip(arguments) {
        if let Some(slot) = request_slot(parameter).filter(|slot| loaded.code.early_slots.contains(slot))
            && let Some(region) = &argument.region
            && is_ready(
                Access { low: region.address, high: region.address + region.bytes as u64, writes: false },
                earlier,
            )
        {
            packed.write(slot, &[packed.read(slot, 8) as u64 | IS_READY]);
            loads_early |= slot == loaded.code.early_slots[0];
        }
    }
    let at_start = loads_early || earlier.last().is_some_and(|launch| launch.loads_early);
    let lets_next_start = loaded.code.takes_requests && (at_start || shape.blocks() <= gpu.multiprocessors.into());
    if lets_next_start && let Some(slot) = parameters.iter().find_map(request_slot) {
        let signal = if at_start { SIGNALS_AT_START } else { SIGNALS_AFTER_WAIT };
        packed.write(slot, &[packed.read(slot, 8) as u64 | signal]);
    }
    let before = last_node(stream)?;
    enqueue(&packed)?;
    let regions = parameters.iter().zip(arguments).filter_map(|(parameter, argument)| {
        let region = argument.region.as_ref().filter(|region| region.bytes != 0)?;
        Some(Access { low: region.address, high: region.address + region.bytes as u64, writes: parameter.writes })
    });
    let nodes = (before, last_node(stream)?);
    earlier.push(Captured { nodes, accesses: regions.collect(), loaded, lets_next_start, loads_early });
    Ok(())
}

/// Whether none of our earlier launches may write an input. Other work has ended before any later launch starts.
fn is_ready(input: Access, earlier: &[Captured]) -> bool {
    let spares = |launch: &Captured| !launch.accesses.iter().any(|other| other.conflicts_with(&input));
    earlier.iter().all(|launch| launch.loaded.code.is_confined && spares(launch))
}

fn last_node(stream: sys::CUstream) -> Result<Option<Node>, DriverError> {
    let (mut status, mut nodes, mut count) = (0, null(), 0);
    unsafe {
        let ask = entry::<CaptureInfo>(c"cuStreamGetCaptureInfo", 11030)?;
        let is_known = check(ask(stream, &mut status, null_mut(), null_mut(), &mut nodes, &mut count)).is_ok();
        Ok((is_known && count == 1).then(|| *nodes))
    }
}

/// The buffer offset of the word in which an input tensor takes requests.
fn request_slot(parameter: &Parameter) -> Option<usize> {
    let rank = parameter.shape.len();
    let is_input = parameter.kind == ParameterKind::Tensor && parameter.role == "input" && !parameter.writes;
    (is_input && rank > 0).then_some(parameter.offset + 8 * (1 + 2 * rank))
}

/// Asks for the weights of a launch: the dense inputs that may not be in the L2 cache already.
fn add_prefetches(packed: &mut Packed, parameters: &[Parameter], shape: &Shape, earlier: &[Captured]) {
    let weight = |parameter: &Parameter| {
        let (slot, rank) = (request_slot(parameter)?, parameter.shape.len());
        let word = |number: usize| packed.read(parameter.offset + 8 * number, 8) as u64;
        let elements = (1..=rank).try_fold(1u64, |product, axis| product.checked_mul(word(axis)))?;
        let reach = |axis: usize| word(axis).checked_sub(1)?.checked_mul(word(rank + axis));
        let spanned = (1..=rank).try_fold(1u64, |sum, axis| sum.checked_add(reach(axis)?))?;
        let (low, bytes) = (word(0), spanned.checked_mul(parameter.element_bytes as u64)?);
        let read = Access { low, high: low.checked_add(bytes)?, writes: false };
        let mut others = earlier.iter().rev().take(WINDOW).flat_map(|launch| &launch.accesses);
        let is_dense = word(1 + 3 * rank) == 0 && spanned == elements && low % 16 == 0; // That word marks an absent one.
        let is_far = CACHE_BYTES.contains(&bytes) || !others.any(|other| other.conflicts_with(&read));
        (is_dense && is_far).then_some((bytes, slot))
    };
    let mut weights: Vec<_> = parameters.iter().filter_map(weight).collect();
    weights.sort(); // What a small one leaves of its share goes to the larger ones.
    let mut room = MOST_BYTES.min(MOST_BYTES_OF_A_BLOCK.saturating_mul(shape.blocks()));
    for (done, &(bytes, slot)) in weights.iter().enumerate() {
        let count = bytes.min(room / (weights.len() - done) as u64) & !15;
        packed.write(slot, &[count]);
        room -= count;
    }
}

/// Replaces the edges of a graph that is one line. Copies, fills and other libraries' work keep their places in it.
///
/// # Safety
/// `graph` must be what was captured with `launches`, and its context must be current.
pub(crate) unsafe fn replace_edges(graph: CUgraph, launches: &[Captured]) -> Result<(), DriverError> {
    let Some(line) = (unsafe { line_of(graph) }) else { return Ok(()) };
    let by_nodes: HashMap<_, _> = launches.iter().map(|launch| (launch.nodes, launch)).collect();
    let launch_at = |at: usize| by_nodes.get(&(at.checked_sub(1).map(|before| line[before]), Some(line[at]))).copied();
    let accesses = |at| launch_at(at).filter(|launch| launch.loaded.code.is_confined).map(|launch| &*launch.accesses);
    let add_with_data = unsafe { edge_data_function() };
    let waits = |at| add_with_data.is_some() && launch_at(at).is_some_and(|launch| launch.loaded.code.waits_at_start);

    let (mut removed, mut plain, mut early) = (Edges::default(), Edges::default(), Edges::default());
    for (after, direct) in predecessors(&Vec::from_iter((0..line.len()).map(accesses))).into_iter().enumerate() {
        let is_early = |before: usize| waits(before) && waits(after);
        let is_in_line = |before: usize| before + 1 == after && !is_early(before);
        if after > 0 && !direct.iter().any(|&before| is_in_line(before)) {
            removed.push(line[after - 1], line[after]);
        }
        for &before in direct.iter().filter(|&&before| !is_in_line(before)) {
            (if is_early(before) { &mut early } else { &mut plain }).push(line[before], line[after]);
        }
    }
    unsafe {
        for (name, Edges(from, to)) in [(c"cuGraphRemoveDependencies", removed), (c"cuGraphAddDependencies", plain)] {
            if !from.is_empty() {
                check(entry::<ChangeEdges>(name, 10000)?(graph, from.as_ptr(), to.as_ptr(), from.len()))?;
            }
        }
        let (Edges(from, to), data) = (&early, vec![PROGRAMMATIC; early.0.len()]);
        match add_with_data {
            Some(add) if !data.is_empty() => check(add(graph, from.as_ptr(), to.as_ptr(), data.as_ptr(), data.len())),
            _ => Ok(()),
        }
    }
}

/// The two ends of each of some edges.
#[derive(Default)]
struct Edges(Vec<Node>, Vec<Node>);

impl Edges {
    fn push(&mut self, before: Node, after: Node) {
        self.0.push(before);
        self.1.push(after);
    }
}

/// Edges have had types since CUDA 12.3.
unsafe fn edge_data_function() -> Option<AddEdgesWithData> {
    let mut version = 0;
    check(unsafe { cudarc::driver::sys::cuDriverGetVersion(&mut version) }).ok()?;
    (version >= 12030).then(|| unsafe { entry(c"cuGraphAddDependencies", 12030) }.ok())?
}

/// Lists a graph's nodes in order, if they form one line of plain edges. The driver's query fails on any other kind.
unsafe fn line_of(graph: CUgraph) -> Option<Vec<Node>> {
    let (get, mut count) = (unsafe { entry::<GetEdges>(c"cuGraphGetEdges", 10000) }.ok()?, 0);
    check(unsafe { get(graph, null_mut(), null_mut(), &mut count) }).ok().filter(|()| count > 0)?;
    let Edges(mut from, mut to) = Edges(vec![0; count], vec![0; count]);
    check(unsafe { get(graph, from.as_mut_ptr(), to.as_mut_ptr(), &mut count) }).ok()?;
    let following: HashMap<Node, Node> = from.iter().copied().zip(to.iter().copied()).collect();
    let later: HashSet<Node> = to.into_iter().collect();
    let first = from.into_iter().find(|node| !later.contains(node));
    let line: Vec<Node> = std::iter::successors(first, |node| following.get(node).copied()).collect();
    (line.len() == count + 1).then_some(line)
}
