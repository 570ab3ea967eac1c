//! Sorts. All are stable, and give sorted copies.

use crate::device::fold::{REDUCE_BYTES, reduce_tiling};
use crate::device::kernels;
use crate::device::keys::{Itself, Order};
use crate::device::sort::{self, Cell, MOST_NARROW};
use crate::{
    Key, Outcome, Plain, blocks_in_turn, counters, gather, launch, launch_chained, length_of, output, refused,
    require_cover,
};
use cuda_core::{CudaStream, DeviceBuffer, KernelSliceArg, SegmentOffsets};
use cuda_device::atomic::DeviceAtomicU32;

/// Runs `$body` with the zeroed cells for some blocks, which are as narrow as the array's length allows.
macro_rules! with_cells {
    ($stream:expr, $length:expr, $blocks:expr, |$cells:ident| $body:expr) => {
        if $length <= MOST_NARROW {
            let $cells = DeviceBuffer::<u32>::zeroed($stream, sort::cells($blocks))?.cast_elem::<DeviceAtomicU32>();
            $body
        } else {
            let $cells = counters($stream, sort::cells($blocks))?;
            $body
        }
    };
}

fn count_digits<T: Plain, C: Cell>(
    stream: &CudaStream,
    order: impl Order<T>,
    x: &(impl KernelSliceArg<T> + ?Sized),
    cells: &DeviceBuffer<C>,
) -> Outcome<()> {
    let blocks = blocks_in_turn(reduce_tiling::<T>(REDUCE_BYTES), length_of(x)) / 2 + 1;
    launch!(stream, prepare_count_digits, count_digits[blocks](order, x, cells));
    Ok(())
}

fn sorted<T: Plain, O: Order<T>>(
    stream: &CudaStream,
    x: &(impl KernelSliceArg<T> + ?Sized),
    order: O,
) -> Outcome<DeviceBuffer<T>> {
    let (length, blocks) = (length_of(x), sort::tiling::<T, ()>().count(length_of(x)));
    let (mut out, mut spare) = (output::<T>(stream, length)?, output::<T>(stream, length)?);
    if length > 0 {
        with_cells!(stream, length, blocks, |cells| {
            count_digits(stream, order, x, &cells)?;
            launch_chained!(stream, prepare_sort_pass, sort_pass[blocks](order, 0, &cells, x, &mut out));
            for byte in 1..O::Key::BYTES as u32 {
                launch_chained!(stream, prepare_sort_pass, sort_pass[blocks](order, byte, &cells, &out, &mut spare));
                (out, spare) = (spare, out);
            }
        });
    }
    Ok(out)
}

/// Sorts by the lowest `bytes` of the keys, which must be at least 1.
fn sorted_pairs<K: Plain + Key, V: Plain>(
    stream: &CudaStream,
    keys: &(impl KernelSliceArg<K> + ?Sized),
    values: &(impl KernelSliceArg<V> + ?Sized),
    bytes: usize,
) -> Outcome<(DeviceBuffer<K>, DeviceBuffer<V>)> {
    let (length, blocks) = (length_of(keys), sort::tiling::<K, V>().count(length_of(keys)));
    let pair = || Outcome::Ok((output::<K>(stream, length)?, output::<V>(stream, length)?));
    let (mut out, mut spare) = (pair()?, pair()?);
    if length > 0 {
        with_cells!(stream, length, blocks, |cells| {
            count_digits(stream, Itself, keys, &cells)?;
            launch_chained!(
                stream,
                prepare_sort_pairs_pass,
                sort_pairs_pass[blocks](Itself, 0, &cells, keys, &mut out.0, values, &mut out.1)
            );
            for byte in 1..bytes as u32 {
                let ((keys, values), (new_keys, new_values)) = (&out, &mut spare);
                launch_chained!(
                    stream,
                    prepare_sort_pairs_pass,
                    sort_pairs_pass[blocks](Itself, byte, &cells, keys, new_keys, values, new_values)
                );
                (out, spare) = (spare, out);
            }
        });
    }
    Ok(out)
}

fn require_pairs(keys: usize, values: usize) -> Outcome<()> {
    if keys == values { Ok(()) } else { Err(refused(format!("cannot sort {keys} keys with {values} values"))) }
}

pub fn sort<K: Plain + Key>(stream: &CudaStream, x: &(impl KernelSliceArg<K> + ?Sized)) -> Outcome<DeviceBuffer<K>> {
    sorted(stream, x, Itself)
}

/// Sorts elements by what a closure gives for each. It is called several times for each, and must not change its mind.
pub fn sort_by_key<T: Plain, K: Key>(
    stream: &CudaStream,
    x: &(impl KernelSliceArg<T> + ?Sized),
    key: impl Fn(T) -> K + Copy,
) -> Outcome<DeviceBuffer<T>> {
    sorted(stream, x, key)
}

/// Sorts keys, and moves the values of another array with them.
pub fn sort_pairs<K: Plain + Key, V: Plain>(
    stream: &CudaStream,
    keys: &(impl KernelSliceArg<K> + ?Sized),
    values: &(impl KernelSliceArg<V> + ?Sized),
) -> Outcome<(DeviceBuffer<K>, DeviceBuffer<V>)> {
    require_pairs(length_of(keys), length_of(values))?;
    sorted_pairs(stream, keys, values, K::BYTES)
}

/// Gives the indices that sort each segment. It sorts them by key, and then by segment, so no length is slow.
fn order_of_segments<K: Plain + Key>(
    stream: &CudaStream,
    keys: &(impl KernelSliceArg<K> + ?Sized),
    segments: &SegmentOffsets,
) -> Outcome<DeviceBuffer<u64>> {
    require_cover(segments, length_of(keys))?;
    let (module, mut numbers) = (kernels::load(stream.context())?, output::<u64>(stream, length_of(keys))?);
    module.count_up_auto(stream, &mut numbers)?;
    let (_, order) = sort_pairs::<K, u64>(stream, keys, &numbers)?;
    module.find_segments_auto(stream, &order, segments.as_buffer(), &mut numbers)?;
    let bytes = (segments.len().max(2) - 1).ilog(256) as usize + 1;
    Ok(sorted_pairs::<u64, u64>(stream, &numbers, &order, bytes)?.1)
}

/// Sorts each segment by itself.
pub fn segmented_sort<K: Plain + Key>(
    stream: &CudaStream,
    x: &(impl KernelSliceArg<K> + ?Sized),
    segments: &SegmentOffsets,
) -> Outcome<DeviceBuffer<K>> {
    gather(stream, x, &order_of_segments(stream, x, segments)?)
}

/// Sorts each segment of the keys by itself, and moves the values with them.
pub fn segmented_sort_pairs<K: Plain + Key, V: Plain>(
    stream: &CudaStream,
    keys: &(impl KernelSliceArg<K> + ?Sized),
    values: &(impl KernelSliceArg<V> + ?Sized),
    segments: &SegmentOffsets,
) -> Outcome<(DeviceBuffer<K>, DeviceBuffer<V>)> {
    require_pairs(length_of(keys), length_of(values))?;
    let order = order_of_segments(stream, keys, segments)?;
    Ok((gather(stream, keys, &order)?, gather(stream, values, &order)?))
}
