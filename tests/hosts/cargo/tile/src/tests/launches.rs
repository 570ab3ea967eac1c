use super::*;
use crate::kernels::kernels::{Label, axpy, count, matmul, number_blocks, number_heads, owners, renamed, split_sums};
use crate::kernels::{dependent, simt};
use cuda_async::device_box::DeviceBox;
use cuda_core::DeviceBuffer;

#[test]
fn a_launch_takes_values_or_operations_and_gives_them_back() -> Outcome {
    let (_turn, stream) = start();
    let x = Arc::new(counting(9, 24).sync_on(&stream)?);
    let (y, a, same) = axpy(api::zeros(&[9, 24]).partition([4, 8]), value(2.0), x.clone()).sync_on(&stream)?;
    assert!(a == 2.0 && Arc::ptr_eq(&same, &x) && y.grid()? == (3, 3, 1));
    let mut y = y.unpartition();
    axpy((&mut y).partition([4, 8]), 1.0, &x).grid((3, 3, 1)).sync()?;
    assert_eq!(y.to_host_vec().sync()?, times(3.0, 9 * 24));
    Ok(())
}

#[test]
fn listed_instances_take_any_layout_and_any_schedule() -> Outcome {
    let (_turn, stream) = start();
    let x = counting(7, 6).sync_on(&stream)?;
    let part = x.slice(&[1..4, 1..3])?;
    let y = axpy(api::zeros(&[2, 3]).partition([4, 8]), 1.0, part.permute(&[1, 0])?).first().unpartition();
    assert_eq!(y.to_host_vec().sync_on(&stream)?, [7.0, 13.0, 19.0, 8.0, 14.0, 20.0]);
    axpy(api::zeros(&[0, 3]).partition([4, 8]), 1.0, &x).sync_on(&stream)?;
    let options = CompileOptions::default().num_worker_warps_per_cta(2).occupancy(1);
    let shifted =
        dependent::shift(api::arange::<i32>(20).partition([16])).compile_options(options).first().unpartition();
    assert_eq!(shifted.to_host_vec().sync_on(&stream)?, Vec::from_iter(3..23));
    Ok(())
}

#[test]
fn a_launch_like_an_earlier_one_has_its_own_addresses_and_checks() -> Outcome {
    let (_turn, stream) = start();
    let x = counting(1, 100).sync_on(&stream)?;
    for (start, length) in (0..20).chain(0..20).flat_map(|extra| [(0, 16 + 4 * extra), (4, 16 + 4 * extra), (1, 16)]) {
        let part = x.slice(&[0..1, start..start + length])?;
        let y = axpy(api::zeros(&[1, length]).partition([4, 8]), start as f32 + 1.0, part).first().unpartition();
        let expected = (start..start + length).map(|i| (i * (start + 1)) as f32);
        assert_eq!(y.to_host_vec().sync_on(&stream)?, Vec::from_iter(expected));
    }
    let mut y = api::zeros(&[1, 100]).sync_on(&stream)?;
    let alias = unsafe { y.into_shared_alias() };
    axpy((&mut y).partition([4, 8]), 1.0, &x).sync_on(&stream)?;
    fails_with(axpy((&mut y).partition([4, 8]), 1.0, alias).sync_on(&stream), "shares memory with `x`");
    fails_with(axpy(y.partition([4, 8]), 1.0, api::meta(&[1, 100])).sync_on(&stream), "has no memory");
    Ok(())
}

#[test]
fn a_split_reduction_combines_its_parts_in_order() -> Outcome {
    let (_turn, stream) = start();
    let x = api::arange::<i32>(301 * 12).reshape(&[301, 12]).sync_on(&stream)?;
    let expected = Vec::from_iter((0..301 * 4).map(|i| i / 4 * 12 + i % 4).map(|x| 100 * x + 10 * (x + 4) + x + 8));
    let sums = || split_sums(api::zeros(&[301, 4]).partition([1, 4]), &x).first().unpartition();
    assert_eq!(sums().to_host_vec().sync_on(&stream)?, expected);

    let mut graph = zip!(sums(), sums()).graph_on(stream.clone())?;
    graph.launch().sync_on(&stream)?;
    assert_eq!(graph.take_output().unwrap().1.to_host_vec().sync_on(&stream)?, expected);
    Ok(())
}

#[test]
fn mapped_outputs_structs_and_pointers_reach_the_kernel() -> Outcome {
    let (_turn, stream) = start();
    let z = api::zeros::<i32>(&[9]).sync_on(&stream)?.partition([2]).map([1], 3);
    let z = owners(z, Label { is_negated: true, base: 5 }).first().unpartition().sync_on(&stream)?;
    assert_eq!((&z).to_host_vec().sync_on(&stream)?, [-5, -5, -6, -6, -7, -7, -5, -5, -6]);
    let numbering = || unsafe { number_blocks(z.device_pointer(), 9) };
    fails_with(numbering().sync_on(&stream), "needs `.grid(..)`");
    numbering().grid((3, 2, 1)).sync_on(&stream)?;
    assert_eq!(z.to_host_vec().sync_on(&stream)?, [0, 1, 10, 11, 20, 21, -5, -5, -6]);
    Ok(())
}

#[test]
fn an_output_has_four_axes_and_an_input_is_optional() -> Outcome {
    let (_turn, stream) = start();
    let bias = api::full(100, &[4]).sync_on(&stream)?;
    for (bias, added) in [(None, 0), (Some(&bias), 100), (None, 0)] {
        let y = number_heads(api::zeros(&[2, 3, 1, 4]).partition([1, 1, 1, 4]), bias).first().sync_on(&stream)?;
        assert_eq!(y.grid()?, (6, 1, 1));
        let expected = [0, 1, 2, 10, 11, 12].map(|number| [number + added; 4]);
        assert_eq!(y.unpartition().to_host_vec().sync_on(&stream)?, expected.concat());
    }
    Ok(())
}

#[test]
fn a_tensor_that_all_blocks_write_keeps_its_contents_and_orders_streams() -> Outcome {
    let (_turn, stream) = start();
    let (other, mut counts) = (stream.context().new_stream()?, api::arange::<i32>(4).sync_on(&stream)?);
    let mut seen = api::full(7, &[4]).sync_on(&stream)?;
    unsafe { count(&mut counts, Some(&mut seen)).grid((2, 1, 1)).async_on(&other) }?;
    assert_eq!((&seen).to_host_vec().sync_on(&stream)?, [7, 1, 1, 7]);
    let absent = || None::<Tensor<i32>>;
    let mut counts = count(counts, absent()).grid((1, 1, 1)).first().sync_on(&stream)?;
    assert_eq!((&counts).to_host_vec().sync_on(&stream)?, [2, 4, 3, 3]);

    fails_with(count(&mut counts, absent()).sync(), "needs `.grid(..)`");
    fails_with(count(api::zeros(&[5]), absent()).grid((1, 1, 1)).sync(), "whose shape is [4], but the tensor has [5]");
    let address = counts.device_pointer().cu_deviceptr();
    let alias = unsafe { Tensor::<i32>::borrow_raw_parts(address, 0, vec![4], vec![1]) };
    fails_with(count(&mut counts, Some(alias)).grid((1, 1, 1)).sync(), "`counts`, which shares memory with `seen`");
    fails_with(renamed::mark(&seen).grid((1, 1, 1)).sync(), "is written, but the launcher takes it as an input");
    Ok(())
}

/// Nothing that the host can read meanwhile may stand for a tensor that all blocks write.
const _: () = {
    use cutile::__private::{Bind, Written};
    struct Given<V>(V);
    trait Refused {
        const IS_TAKEN: bool = false;
    }
    impl<V> Refused for Given<V> {}
    impl<V: Bind<Written<i32>>> Given<V> {
        const IS_TAKEN: bool = true;
    }
    assert!(Given::<&mut Tensor<i32>>::IS_TAKEN && !Given::<&Tensor<i32>>::IS_TAKEN);
    assert!(!Given::<Arc<Tensor<i32>>>::IS_TAKEN && !Given::<TensorView<i32>>::IS_TAKEN);
};

#[test]
fn launches_that_do_not_fit_say_why() -> Outcome {
    let (_turn, stream) = start();
    let (x, y) = (counting(4, 8).sync_on(&stream)?, |shape: &[usize]| api::zeros::<f32>(shape));
    let given = |list: &[&str]| {
        axpy(y(&[4, 8]).partition([2, 8]), 1.0, &x).generics(list.iter().map(|each| each.to_string()).collect()).sync()
    };
    fails_with(given(&["f32"]), "takes 3 generics (`E`, `S[0]`, `S[1]`)");
    fails_with(given(&["f64", "4", "8"]), "is given `f64` for `E`, but its arguments have `f32`");
    fails_with(given(&["f32", "4", "8"]), "cut into pieces of [4, 8], but the partition has [2, 8]");
    fails_with(matmul(y(&[4, 4]).partition([4, 4]), &x, &x).sync(), "nothing settles `BK`");
    fails_with(
        axpy(y(&[32]).partition([4]), 1.0, &x).sync(),
        "has 2 axes in `y`, so it cannot take a partition with [4]",
    );
    fails_with(axpy(y(&[32]).partition([4, 8]), 1.0, &x).sync(), "the tensor has the shape [32]");
    fails_with(axpy(y(&[4, 8]).partition([4, 8]), 1.0, x.view(&[32])?).sync(), "cannot take the shape [32]");
    fails_with(axpy(y(&[4, 8]).partition([4, 8]), 1.0, &x).grid((2, 1, 1)).sync(), "give the grid [1, 1, 1]");
    let label = Label { is_negated: false, base: 0 };
    fails_with(owners(api::zeros(&[9]).sync()?.partition([2]).map([2], 3), label).sync(), "whose map is [1]");
    fails_with(owners(api::zeros(&[9]).sync()?.partition([2]).map([1], 0), label).sync(), "at least one block");

    let repeating =
        unsafe { Tensor::<f32>::borrow_raw_parts(x.device_pointer().cu_deviceptr(), 0, vec![4, 8], vec![0, 1]) };
    fails_with(axpy(repeating.partition([4, 8]), 1.0, y(&[4, 8])).sync(), "elements of the tensor may share memory");
    let alias = unsafe { x.into_shared_alias() };
    fails_with(axpy(x.partition([4, 8]), 1.0, alias).sync(), "writes `y`, which shares memory with `x`");
    Ok(())
}

#[test]
fn tile_and_simt_kernels_share_a_stream_and_a_buffer() -> Outcome {
    let (_turn, stream) = start();
    let module = simt::load(stream.context())?;
    let x = Tensor::from_buffer(DeviceBuffer::from_host(&stream, &times(1.0, 32))?, &[4, 8])?;
    let mut y = api::zeros::<f32>(&[4, 8]).sync_on(&stream)?;
    module.square_auto(&stream, &x, &mut y)?;
    unsafe { axpy((&mut y).partition([4, 8]), -1.0, &x).async_on(&stream) }?;
    let (address, y) = (y.device_pointer().cu_deviceptr(), DeviceBox::from(y.into_buffer()?));
    assert_eq!(y.cu_deviceptr(), address);
    let mut z = DeviceBox::from(x.into_buffer()?);
    let squaring = cuda_async::launch::deferred(0, |stream| Ok(module.square_auto(stream, &y, &mut z)?));
    squaring.sync()?;
    assert_eq!(z.to_host_vec(&stream)?, Vec::from_iter((0..32).map(|i| ((i * i - i) as f32).powi(2))));
    Ok(())
}
