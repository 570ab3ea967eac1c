//! The device-wide primitives give what the standard library does.
#![cfg(test)]
#![forbid(unsafe_code)]

use cuda_core::{CudaContext, CudaStream, DeviceBuffer, DriverError, SegmentOffsets};
use cuda_primitives as primitives;
use std::cmp::Reverse;
use std::sync::Arc;

type Outcome = Result<(), DriverError>;

const LENGTHS: [usize; 3] = [0, 1, 50_001];

fn stream() -> Arc<CudaStream> {
    CudaContext::new(0).unwrap().new_stream().unwrap()
}

fn random(length: usize) -> Vec<u32> {
    (1..=length as u64).map(|i| (i.wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_pow(2) >> 32) as u32).collect()
}

/// Composes the maps `x -> a * x + b`, which is not commutative.
fn compose([a, b]: [u32; 2], [c, d]: [u32; 2]) -> [u32; 2] {
    [a.wrapping_mul(c), b.wrapping_mul(c).wrapping_add(d)]
}

fn running(maps: &[[u32; 2]]) -> Vec<[u32; 2]> {
    let step =
        |total: &mut [u32; 2], &map| Some(*total).map(|before| compose(before, map)).inspect(|&now| *total = now);
    maps.iter().scan([1, 0], step).collect()
}

fn maps(length: usize) -> Vec<[u32; 2]> {
    random(length).iter().map(|&number| [number | 1, number >> 7]).collect()
}

#[test]
fn reductions_and_scans_take_any_associative_function() -> Outcome {
    let stream = stream();
    for length in LENGTHS {
        let (numbers, maps) = (random(length), maps(length));
        let most = primitives::reduce(&stream, &DeviceBuffer::from_host(&stream, &numbers)?, 0, |a, b| a.max(b))?;
        assert_eq!(most, numbers.iter().copied().max().unwrap_or(0));
        let scanned = primitives::exclusive_scan(&stream, &DeviceBuffer::from_host(&stream, &maps)?, [1, 0], compose)?;
        assert!(scanned.to_host_vec(&stream)? == [vec![[1, 0]], running(&maps)].concat()[..length]);
    }
    Ok(())
}

#[test]
fn selections_runs_and_histograms_take_closures() -> Outcome {
    let (stream, limit) = (stream(), 1 << 30);
    for length in LENGTHS {
        let numbers = random(length);
        let x = DeviceBuffer::from_host(&stream, &numbers)?;
        let small = primitives::select(&stream, &x, move |number| number < limit)?.to_host_vec(&stream)?;
        assert!(small.iter().eq(numbers.iter().filter(|&&number| number < limit)));

        let same = |a: u32, b: u32| a >> 31 == b >> 31;
        let (firsts, lengths) = primitives::run_lengths(&stream, &x, same)?;
        let runs = numbers.chunk_by(|&a, &b| same(a, b)).map(|run| (run[0], run.len() as u64));
        assert!(runs.eq(firsts.to_host_vec(&stream)?.into_iter().zip(lengths.to_host_vec(&stream)?)));

        let mut counts = vec![0; 6000];
        numbers.iter().for_each(|&number| counts[number as usize % 6000] += 1);
        let found = primitives::histogram(&stream, &x, 5000, |number| number as usize % 6000)?;
        assert!(found.to_host_vec(&stream)? == counts[..5000]);
    }
    Ok(())
}

#[test]
fn a_sort_by_key_is_stable_and_moves_whole_elements() -> Outcome {
    let stream = stream();
    for length in LENGTHS {
        let mut items: Vec<_> = random(length).iter().map(|&number| (number as i8, f64::from(number))).collect();
        let key = |(small, large): (i8, f64)| (Reverse(small), large > 1e9);
        let sorted = primitives::sort_by_key(&stream, &DeviceBuffer::from_host(&stream, &items)?, key)?;
        items.sort_by_key(|&item| key(item));
        assert!(sorted.to_host_vec(&stream)? == items);
    }
    Ok(())
}

#[test]
fn segments_of_any_lengths_are_reduced_scanned_selected_and_sorted() -> Outcome {
    let stream = stream();
    for offsets in [vec![0], vec![0, 0, 1, 9000, 9000, 9040], (0..700).map(|i| i * i / 90).collect()] {
        let (segments, length) = (SegmentOffsets::new(&stream, &offsets)?, offsets[offsets.len() - 1]);
        let ranges = || offsets.windows(2).map(|ends| ends[0]..ends[1]);
        let (mut numbers, maps) = (random(length).into_iter().map(u64::from).collect::<Vec<_>>(), maps(length));
        let x = DeviceBuffer::from_host(&stream, &numbers)?;

        let sums = primitives::segmented_reduce(&stream, &x, &segments, 0, |a, b| a + b)?.to_host_vec(&stream)?;
        assert!(ranges().map(|range| numbers[range].iter().sum::<u64>()).eq(sums));

        let given = DeviceBuffer::from_host(&stream, &maps)?;
        let scanned = primitives::segmented_scan(&stream, &given, &segments, [1, 0], compose)?;
        assert!(ranges().flat_map(|range| running(&maps[range])).eq(scanned.to_host_vec(&stream)?));

        let keep = |number: u64| number.is_multiple_of(3);
        let (kept, parts) = primitives::segmented_select(&stream, &x, &segments, keep)?;
        let (kept, ends) = (kept.to_host_vec(&stream)?, parts.as_buffer().to_host_vec(&stream)?);
        let expected = ranges().map(|range| numbers[range].iter().copied().filter(|&n| keep(n)).collect::<Vec<_>>());
        assert!(expected.eq(ends.windows(2).map(|ends| &kept[ends[0]..ends[1]])));

        ranges().for_each(|range| numbers[range].sort());
        assert!(primitives::segmented_sort(&stream, &x, &segments)?.to_host_vec(&stream)? == numbers);

        let longer = DeviceBuffer::<u64>::zeroed(&stream, length + 1)?;
        assert!(primitives::segmented_sort(&stream, &longer, &segments).unwrap_err().to_string().contains("cover"));
    }
    Ok(())
}
