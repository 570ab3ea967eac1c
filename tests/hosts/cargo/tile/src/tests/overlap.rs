//! Work that overlaps on a GPU: the launches of a graph, and copies of pinned memory.

use super::*;
use crate::kernels::kernels::{add_products, axpy};
use crate::kernels::simt;
use cuda_core::__private::{Access, predecessors};
use cuda_core::{DeviceBuffer, PinnedHostBuffer};

#[test]
fn a_launch_follows_only_those_that_it_conflicts_with() {
    let array = |number: u64, writes| Access { low: 16 * number, high: 16 * number + 16, writes };
    let (read, write) = (|number| array(number, false), |number| array(number, true));
    let (first, second) = ([write(1), read(0)], [write(2), read(0)]);
    let (both, overwrite, apart) = ([write(3), read(1), read(2)], [write(0), read(3)], [write(4)]);
    let launches = [&first[..], &second, &both, &overwrite, &apart].map(Some);
    let expected: [&[usize]; 8] = [&[], &[], &[0, 1], &[2], &[], &[3, 4], &[5], &[5]];
    assert_eq!(predecessors(&[&launches[..], &[None], &launches[..2]].concat()), expected);

    let arrays = Vec::from_iter((0..1026).map(|number| [write(number)]));
    let many = predecessors(&Vec::from_iter(arrays.iter().map(|each| Some(&each[..]))));
    assert_eq!(many[1023..], [vec![], Vec::from_iter(0..1024), vec![1024]]);
}

#[test]
fn a_graph_gives_what_its_launches_would_in_order() -> Outcome {
    const COUNT: usize = 6;
    let (_turn, stream) = start();
    let shape = [8, 512]; // It has few enough blocks that each launch lets the next start.
    let mut tensors: Vec<_> = (0..COUNT).map(|_| counting(shape[0], shape[1]).sync_on(&stream).unwrap()).collect();
    let mut expected = vec![times(1.0, shape[0] * shape[1]); COUNT];
    // The last tensor is never written, so launches prefetch it.
    let random = std::iter::successors(Some(1usize), |x| Some((x * 75 + 74) % 65537));
    let pairs = random.map(|x| [x % (COUNT - 1), x / 8 % COUNT]).filter(|[to, from]| to != from);
    let steps = Vec::from_iter(pairs.take(60).enumerate());
    let factor = |step: usize| if step.is_multiple_of(2) { 0.5 } else { -0.5 };
    let graph = CudaGraph::scope(&stream, |scope| {
        steps.iter().try_for_each(|&(step, pair)| {
            let [to, from] = tensors.get_disjoint_mut(pair).unwrap();
            match step {
                30 => scope.record(api::memcpy(to, &*from)),
                _ => scope.record(axpy(to.partition([4, 8]), factor(step), &*from)).map(drop),
            }
        })
    })?;
    for _ in 0..3 {
        graph.launch().sync_on(&stream)?;
        for &(step, pair) in &steps {
            let [to, from] = expected.get_disjoint_mut(pair)?;
            to.iter_mut().zip(from).for_each(|(y, x)| *y = if step == 30 { *x } else { *y + factor(step) * *x });
        }
        for (tensor, expected) in tensors.iter().zip(&expected) {
            assert!(tensor.to_host_vec().sync_on(&stream)? == *expected);
        }
    }
    Ok(())
}

#[test]
fn a_graph_loads_early_only_what_none_of_its_launches_has_written() -> Outcome {
    let (_turn, stream) = start();
    let matrix = || api::arange::<i32>(64 * 256).reshape(&[64, 256]).sync_on(&stream).unwrap();
    let (mut tensors, mut expected) = ([(); 4].map(|()| matrix()), [(); 4].map(|()| Vec::from_iter(0..64 * 256i32)));
    let steps = [[1, 0, 3], [2, 0, 1], [1, 2, 0], [3, 1, 2], [2, 0, 3]];
    let graph = CudaGraph::scope(&stream, |scope| {
        steps.iter().try_for_each(|&step| {
            let [y, matrix, x] = tensors.get_disjoint_mut(step).unwrap();
            scope.record(add_products(y.partition([16, 256]), &*matrix, &*x)).map(drop)
        })
    })?;
    for _ in 0..3 {
        graph.launch().sync_on(&stream)?;
        for step in steps {
            let [y, matrix, x] = expected.get_disjoint_mut(step)?;
            for (results, row) in y.chunks_mut(256).zip(matrix.chunks(256)) {
                let sum = row.iter().zip(&*x).fold(0i32, |sum, (a, b)| sum.wrapping_add(a.wrapping_mul(*b)));
                results.iter_mut().zip(row).for_each(|(result, own)| *result = own.wrapping_add(sum));
            }
        }
        assert!((&tensors[2]).to_host_vec().sync_on(&stream)? == expected[2]);
    }
    Ok(())
}

#[test]
fn pinned_memory_waits_for_its_copies() -> Outcome {
    let (_turn, stream) = start();
    let (context, length) = (stream.context(), if stream.context().is_cpu() { 100 } else { 1 << 22 });
    let (uploads, downloads, module) = (context.new_stream()?, context.new_stream()?, simt::load(context)?);
    let mut from = PinnedHostBuffer::from_slice(context, &vec![1.0f32; length])?;
    let mut to = PinnedHostBuffer::zeroed(context, length)?;
    let (mut x, mut y) = (DeviceBuffer::zeroed(&stream, length)?, DeviceBuffer::zeroed(&stream, length)?);
    for round in 1..4 {
        x.copy_from_pinned_host_async(&uploads, &from)?;
        module.square_auto(&stream, &x, &mut y)?;
        y.copy_to_pinned_host_async(&downloads, &mut to)?;
        from.iter_mut().rev().for_each(|value| *value += 1.0);
        assert!(to.iter().rev().all(|&value| value == (round * round) as f32));
    }
    // An upload follows a download to the same host memory, on any stream.
    x.copy_to_pinned_host_async(&downloads, &mut to)?;
    y.copy_from_pinned_host_async(&uploads, &to)?;
    drop(to);
    assert!(y.to_host_vec(&stream)?.iter().all(|&value| value == 3.0));

    fails_with(x.slice_mut(1..).copy_from_pinned_host_async(&stream, &from), "cannot copy between");
    fails_with(stream.capture(|| x.copy_from_pinned_host_async(&stream, &from)), "cannot be part of a graph");
    fails_with(PinnedHostBuffer::<u64>::zeroed(context, usize::MAX / 4), "is too large");
    Ok(from.synchronize()?)
}
