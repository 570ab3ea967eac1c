//! Reductions, scans, selections, sorts and histograms of whole device arrays.
//!
//! Each function takes any array that a kernel can read, enqueues its work on a stream, and gives new buffers. Closures
//! run on the device, so they must be `move` closures if they capture anything. Results are the same in every run.
//!
//! The kernels are safe Rust. They are in `device`, and this file only sizes and launches them.

mod device;
mod sorting;

use cuda_core::{__private::refused, SegmentOffsets};
use cuda_core::{CudaStream, DeviceBuffer, DriverError, KernelSliceArg, LaunchConfig1D, LaunchContractError};
use cuda_device::atomic::DeviceAtomicU64;
use device::fold::{self, Monoid, REDUCE_BYTES, Restarting};
use device::select::SELECT_BYTES;
use device::tiles::{LANES, THREADS, Tiling};
use device::{chain, kernels, select};

pub use device::keys::Key;
pub use device::tiles::Plain;
pub use sorting::{segmented_sort, segmented_sort_pairs, sort, sort_by_key, sort_pairs};

type Outcome<T> = Result<T, DriverError>;

/// The blocks of a kernel that takes tiles in turn. It is the same on every device, and so are sums.
const MOST_BLOCKS: usize = 2048;

/// Launches a kernel that has a contract, on some blocks.
macro_rules! launch {
    ($stream:expr, $prepare:ident $(::<$($generic:tt),*>)?, $kernel:ident[$blocks:expr]($($argument:expr),*)) => {{
        let module = $crate::device::kernels::load($stream.context())?;
        let prepared = module.$prepare$(::<$($generic),*>)?($crate::grid($blocks)?).map_err($crate::plainly)?;
        module.$kernel($stream, &prepared, $($argument),*).map_err($crate::plainly)?
    }};
}
use launch;

/// Launches a kernel whose blocks pass on totals. On Vulkan, where no block may wait, that takes two launches.
macro_rules! launch_chained {
    ($stream:expr, $($rest:tt)*) => {
        for _ in 0..1 + u8::from($stream.context().is_vulkan()) {
            launch!($stream, $($rest)*);
        }
    };
}
use launch_chained;

fn plainly(error: LaunchContractError) -> DriverError {
    match error {
        LaunchContractError::Driver(error) => error,
        other => refused(other.to_string()),
    }
}

fn grid(blocks: usize) -> Outcome<LaunchConfig1D> {
    let blocks = blocks.try_into().map_err(|_| refused(format!("no launch can have {blocks} blocks")))?;
    Ok(LaunchConfig1D::new(blocks, THREADS as u32, 0))
}

fn length_of<T>(x: &(impl KernelSliceArg<T> + ?Sized)) -> usize {
    x.region().length()
}

/// A buffer that a kernel is about to fill.
fn output<T: Plain>(stream: &CudaStream, length: usize) -> Outcome<DeviceBuffer<T>> {
    // SAFETY: any bits are a value of `T`, and the caller gets only the part that has been written.
    unsafe { DeviceBuffer::uninitialized(stream, length) }
}

fn counters(stream: &CudaStream, length: usize) -> Outcome<DeviceBuffer<DeviceAtomicU64>> {
    Ok(DeviceBuffer::<u64>::zeroed(stream, length)?.cast_elem())
}

fn blocks_in_turn(tiling: Tiling, length: usize) -> usize {
    tiling.count(length).min(MOST_BLOCKS)
}

fn require_cover(segments: &SegmentOffsets, length: usize) -> Outcome<()> {
    match segments.span() {
        span if span == (0..length) => Ok(()),
        span => Err(refused(format!("the segments cover {span:?}, and not all of an array of length {length}"))),
    }
}

/// Combines all the elements, and waits for the result.
///
/// `combine` must be associative and commutative, and must leave a value as it is when the other is `identity`.
pub fn reduce<T: Plain>(
    stream: &CudaStream,
    x: &(impl KernelSliceArg<T> + ?Sized),
    identity: T,
    combine: impl Fn(T, T) -> T + Copy,
) -> Outcome<T> {
    let (fold, blocks) =
        (Monoid { identity, combine }, blocks_in_turn(fold::reduce_tiling::<T>(REDUCE_BYTES), length_of(x)));
    let (mut totals, mut out) = (output::<T>(stream, blocks)?, output::<T>(stream, 1)?);
    launch!(stream, prepare_reduce::<_, _, REDUCE_BYTES>, reduce[blocks](fold, x, &mut totals));
    launch!(stream, prepare_reduce::<_, _, REDUCE_BYTES>, reduce[1](fold, &totals, &mut out));
    Ok(out.to_host_vec(stream)?[0])
}

/// Combines the elements of each segment, as [`reduce`] does.
pub fn segmented_reduce<T: Plain>(
    stream: &CudaStream,
    x: &(impl KernelSliceArg<T> + ?Sized),
    segments: &SegmentOffsets,
    identity: T,
    combine: impl Fn(T, T) -> T + Copy,
) -> Outcome<DeviceBuffer<T>> {
    require_cover(segments, length_of(x))?;
    let (fold, count) = (Monoid { identity, combine }, segments.len());
    let mean = length_of(x) / count.max(1);
    let (parts, lanes) =
        (mean.div_ceil(1024).clamp(1, 4096), |length: usize| 1 << (length / 4).clamp(1, LANES).ilog2());
    let blocks = |totals: usize, lanes: usize| (totals * lanes).div_ceil(THREADS).max(1);
    let (mut totals, offsets) = (output::<T>(stream, count * parts)?, segments.as_buffer());
    let first = blocks(count * parts, lanes(mean));
    launch!(
        stream,
        prepare_reduce_segments,
        reduce_segments[first](fold, x, offsets, 0, parts, lanes(mean), &mut totals)
    );
    if parts == 1 {
        return Ok(totals);
    }
    let (mut out, none, second) = (output::<T>(stream, count)?, offsets.slice(..0), blocks(count, lanes(parts)));
    launch!(
        stream,
        prepare_reduce_segments,
        reduce_segments[second](fold, &totals, &none, parts, 1, lanes(parts), &mut out)
    );
    Ok(out)
}

fn scan<T: Plain, F: Fn(T, T) -> T + Copy, const EXCLUSIVE: bool>(
    stream: &CudaStream,
    x: &(impl KernelSliceArg<T> + ?Sized),
    fold: Monoid<T, F>,
) -> Outcome<DeviceBuffer<T>> {
    let blocks = fold::scan_tiling::<T, T, T>().count(length_of(x));
    let (cells, mut out) = (counters(stream, chain::cells::<T>(blocks))?, output::<T>(stream, length_of(x))?);
    launch_chained!(stream, prepare_scan::<_, _, EXCLUSIVE>, scan[blocks](fold, x, &cells, &mut out));
    Ok(out)
}

/// Gives, for each element, the combination of all up to it. `combine` must be associative, but need not be commutative.
pub fn inclusive_scan<T: Plain>(
    stream: &CudaStream,
    x: &(impl KernelSliceArg<T> + ?Sized),
    identity: T,
    combine: impl Fn(T, T) -> T + Copy,
) -> Outcome<DeviceBuffer<T>> {
    scan::<_, _, false>(stream, x, Monoid { identity, combine })
}

/// Gives, for each element, the combination of all before it. That is `identity` for the first.
pub fn exclusive_scan<T: Plain>(
    stream: &CudaStream,
    x: &(impl KernelSliceArg<T> + ?Sized),
    identity: T,
    combine: impl Fn(T, T) -> T + Copy,
) -> Outcome<DeviceBuffer<T>> {
    scan::<_, _, true>(stream, x, Monoid { identity, combine })
}

/// An [`inclusive_scan`] that starts again at each segment.
pub fn segmented_scan<T: Plain>(
    stream: &CudaStream,
    x: &(impl KernelSliceArg<T> + ?Sized),
    segments: &SegmentOffsets,
    identity: T,
    combine: impl Fn(T, T) -> T + Copy,
) -> Outcome<DeviceBuffer<T>> {
    let (fold, length) = (Monoid { identity, combine }, length_of(x));
    require_cover(segments, length)?;
    let mut heads = DeviceBuffer::<u8>::zeroed(stream, length)?;
    kernels::load(stream.context())?.mark_heads_auto(stream, segments.as_buffer(), &mut heads)?;
    let blocks = fold::scan_tiling::<T, Restarting<T>, T>().count(length);
    let (cells, mut out) = (counters(stream, chain::cells::<Restarting<T>>(blocks))?, output::<T>(stream, length)?);
    launch_chained!(stream, prepare_scan_segments, scan_segments[blocks](fold, x, &heads, &cells, &mut out));
    Ok(out)
}

/// Waits for a count, and copies so many elements into a buffer of their own.
fn first<T: Plain>(stream: &CudaStream, all: &DeviceBuffer<T>, count: &DeviceBuffer<u64>) -> Outcome<DeviceBuffer<T>> {
    let mut out = output(stream, count.to_host_vec(stream)?[0] as usize)?;
    out.copy_from_device(stream, all.slice(..out.len()))?;
    Ok(out)
}

/// Gives the elements for which `keep` is true, in their order. It waits, to learn how many there are.
pub fn select<T: Plain>(
    stream: &CudaStream,
    x: &(impl KernelSliceArg<T> + ?Sized),
    keep: impl Fn(T) -> bool + Copy,
) -> Outcome<DeviceBuffer<T>> {
    let (mut all, mut count) = (output::<T>(stream, length_of(x))?, output::<u64>(stream, 1)?);
    if all.is_empty() {
        return Ok(all);
    }
    let blocks = select::tiling::<T>(SELECT_BYTES).count(all.len());
    let cells = counters(stream, chain::cells::<u64>(blocks))?;
    launch_chained!(stream, prepare_select, select[blocks](keep, x, &cells, &mut all, &mut count));
    first(stream, &all, &count)
}

/// A [`select`] in each segment. It also gives the segments of the result, which are as many as before.
pub fn segmented_select<T: Plain>(
    stream: &CudaStream,
    x: &(impl KernelSliceArg<T> + ?Sized),
    segments: &SegmentOffsets,
    keep: impl Fn(T) -> bool + Copy,
) -> Outcome<(DeviceBuffer<T>, SegmentOffsets)> {
    require_cover(segments, length_of(x))?;
    let (mut all, mut count) = (output::<u64>(stream, length_of(x))?, output::<u64>(stream, 1)?);
    let blocks = select::tiling::<T>(SELECT_BYTES).count(all.len());
    let cells = counters(stream, chain::cells::<u64>(blocks))?;
    launch_chained!(stream, prepare_select_indices, select_indices[blocks](keep, x, &cells, &mut all, &mut count));
    let indices = all.slice(..count.to_host_vec(stream)?[0] as usize);
    let mut offsets = output::<usize>(stream, segments.len() + 1)?;
    kernels::load(stream.context())?.count_below_auto(stream, &indices, segments.as_buffer(), &mut offsets)?;
    Ok((gather(stream, x, &indices)?, SegmentOffsets::new(stream, &offsets.to_host_vec(stream)?)?))
}

fn gather<T: Plain>(
    stream: &CudaStream,
    x: &(impl KernelSliceArg<T> + ?Sized),
    indices: &impl KernelSliceArg<u64>,
) -> Outcome<DeviceBuffer<T>> {
    let mut out = output::<T>(stream, length_of(indices))?;
    kernels::load(stream.context())?.gather_auto(stream, x, indices, &mut out)?;
    Ok(out)
}

/// Gives the first element and the length of each run of neighbours that are the `same`. It waits, as [`select`] does.
pub fn run_lengths<T: Plain>(
    stream: &CudaStream,
    x: &(impl KernelSliceArg<T> + ?Sized),
    same: impl Fn(T, T) -> bool + Copy,
) -> Outcome<(DeviceBuffer<T>, DeviceBuffer<u64>)> {
    let (mut ends, mut count) = (output::<u64>(stream, length_of(x))?, DeviceBuffer::<u64>::zeroed(stream, 1)?);
    if !ends.is_empty() {
        let blocks = select::tiling::<T>(SELECT_BYTES).count(ends.len());
        let (cells, test) = (counters(stream, chain::cells::<u64>(blocks))?, select::Pairwise(same));
        launch_chained!(stream, prepare_run_ends, run_ends[blocks](test, x, &cells, &mut ends, &mut count));
    }
    let runs = count.to_host_vec(stream)?[0] as usize;
    let (mut firsts, mut lengths) = (output::<T>(stream, runs)?, output::<u64>(stream, runs)?);
    kernels::load(stream.context())?.describe_runs_auto(stream, x, &ends, &mut firsts, &mut lengths)?;
    Ok((firsts, lengths))
}

/// Counts the elements in each of `bins` bins. An element whose bin is past the last is left out.
pub fn histogram<T: Plain>(
    stream: &CudaStream,
    x: &(impl KernelSliceArg<T> + ?Sized),
    bins: usize,
    bin_of: impl Fn(T) -> usize + Copy,
) -> Outcome<DeviceBuffer<u64>> {
    let (counts, blocks) =
        (counters(stream, bins)?, blocks_in_turn(fold::reduce_tiling::<T>(REDUCE_BYTES), length_of(x)) / 2 + 1);
    launch!(stream, prepare_histogram, histogram[blocks](bin_of, x, &counts));
    Ok(counts.cast_elem())
}
