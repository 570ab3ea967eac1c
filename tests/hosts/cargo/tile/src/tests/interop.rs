//! Operations with pools, with the user's own operations, and with memory and code from elsewhere.

use super::{Outcome, counting, fails_with, start, times};
use crate::kernels::kernels;
use cuda_async::device_context::{clear_device_pool, get_device_pool, global_policy, set_device_pool};
use cuda_async::device_context::{new_device_context, with_global_device_context_mut};
use cuda_async::launch::{AsyncKernelLaunchBuilder, OwnedAsyncKernelLaunch};
use cuda_async::scheduling_policies::SingleStream;
use cuda_core::{DTypeId, DeviceBuffer, LaunchConfig};
use cutile::prelude::*;
use cutile::tensor::DeviceVec;

#[test]
fn tensors_come_from_the_pool_that_this_thread_has_set() -> Outcome {
    let (_turn, stream) = start();
    let pool = stream.context().new_mem_pool()?;
    set_device_pool(0, pool.clone())?;
    let pooled = api::ones::<f32>(&[256]).sync()?;
    assert!(std::thread::spawn(|| get_device_pool(0)).join().unwrap()?.is_none());
    let raw = with_context(|context| value(unsafe { context.alloc_async(512) })).sync_on(&stream)??;
    clear_device_pool(0)?;
    let _other = pooled.dup().sync()?;
    assert_eq!(pool.mem_stats()?.used_current, 1024 + 512);
    drop(unsafe { Tensor::<f32>::from_raw_parts(raw, 512, stream.clone(), vec![128], vec![1]) });
    drop(pooled);
    stream.context().synchronize()?;
    assert_eq!(pool.mem_stats()?.used_current, 0);
    fails_with(set_device_pool(999, pool), "there is no device 999");
    Ok(())
}

#[test]
fn a_device_takes_a_policy_of_the_users() -> Outcome {
    let (_turn, stream) = start();
    let ours = new_device_context(0, Arc::new(SingleStream::from_stream(stream.clone())))?;
    let usual = with_global_device_context_mut(0, |device| std::mem::replace(device, ours))?;
    assert!(Arc::ptr_eq(&global_policy(0)?.next_stream()?, &stream));
    Ok(with_global_device_context_mut(0, |device| *device = usual)?)
}

#[test]
fn values_and_operations_are_interchangeable() -> Outcome {
    fn size(tensor: impl IntoDeviceOp<Arc<Tensor<f32>>>) -> Result<usize, DeviceError> {
        tensor.into_op().map(|tensor| tensor.size()).sync()
    }
    let (_turn, stream) = start();
    let shared = counting(2, 3).arc().sync()?;
    assert_eq!([size(&shared)?, size(counting(4, 1).arc())?], [6, 4]);
    fails_with(value(shared.clone()).unwrap_arc().sync(), "still shared");
    assert_eq!(api::copy_device_to_host_vec(&shared).sync()?, times(1.0, 6));

    let (mut all, mut seen) = (DeviceOpVec::empty(), 0);
    all.push(value(1));
    all.push(cuda_async::device_operation::empty(|| value(2)));
    assert_eq!((all.inspect(|outputs| seen = outputs.len()).sync()?, seen), (vec![1, 2], 2));

    let itself = Arc::new(std::sync::OnceLock::<SharedDeviceOp<i32>>::new());
    let inner = itself.clone();
    let circular = value(()).then(move |()| inner.get().unwrap().clone()).map(|number| *number).shared();
    fails_with(itself.get_or_init(|| circular).clone().sync(), "depends on its own output");

    let owner = Arc::new(());
    let retain = || with_context(|context| value(context.retain(owner.clone())));
    retain().sync_on(&stream)??;
    assert_eq!(Arc::strong_count(&owner), 1);
    let _graph = retain().graph()?;
    assert_eq!(Arc::strong_count(&owner), 2);
    Ok(())
}

#[test]
fn tensors_and_buffers_share_memory() -> Outcome {
    let (_turn, stream) = start();
    let tensor = Tensor::from_buffer(DeviceBuffer::from_host(&stream, &times(1.0, 6))?, vec![3, 2]);
    assert_eq!((tensor.dtype(), DTypeId::BF16.size_in_bytes(), tensor.context()), (DTypeId::F32, 2, stream.context()));
    assert_eq!(tensor.slice(&[1..3, 0..2])?.as_buffer()?.to_host_vec(&stream)?, [2.0, 3.0, 4.0, 5.0]);
    fails_with(tensor.permute(&[1, 0])?.as_buffer(), "needs a contiguous tensor");

    let blank = unsafe { Tensor::<f32>::uninitialized(2).sync()?.assume_init() };
    let both = DeviceVec::from(vec![tensor, api::fill(blank, 7.0).sync()?]);
    let addresses = [0, 1].map(|at| both[at].device_pointer().cu_deviceptr() as i64);
    assert_eq!(unsafe { both.inner() }.to_host_vec().sync()?, addresses);
    assert_eq!(both.into_iter().last().unwrap().to_host_vec().sync()?, [7.0, 7.0]);
    Ok(())
}

#[test]
fn a_prefix_lets_a_launch_cover_only_the_first_slabs() -> Outcome {
    fn axpy(y: impl KernelOutput<f32>, x: impl KernelInput<f32>, blocks: u32) -> Result<(), DeviceError> {
        kernels::axpy(y, 2.0, x).grid((blocks, 1, 1)).sync().map(drop)
    }
    let (_turn, _) = start();
    let (x, mut y) = (counting(12, 8).sync()?, api::zeros::<f32>(&[12, 8]).sync()?);
    axpy((&mut y).partition_prefix([4, 8]), &x, 2)?;
    fails_with(axpy((&mut y).partition([4, 8]), &x, 2), "give the grid [3, 1, 1]");
    fails_with(axpy((&mut y).partition_prefix([4, 8]), &x, 4), "give the grid [3, 1, 1]");
    assert_eq!(y.to_host_vec().sync()?, [times(2.0, 64), vec![0.0; 32]].concat());
    Ok(())
}

#[test]
fn a_builder_launches_code_from_elsewhere_in_order_with_its_buffers() -> Outcome {
    const PTX: &str = ".version 7.0\n.target sm_75\n.address_size 64
        .visible .entry add(.param .u64 p, .param .u16 v, .param .u16 w) {
            .reg .b16 %h<3>; .reg .b64 a;
            ld.param.u64 a, [p]; ld.param.u16 %h0, [v]; ld.param.u16 %h1, [w]; ld.u16 %h2, [a];
            mad.lo.u16 %h0, %h0, %h1, %h2; st.u16 [a], %h0;
        }";
    let (_turn, stream) = start();
    if stream.context().is_cpu() {
        return Ok(());
    }
    let function = Arc::new(stream.context().load_module_from_ptx_src(PTX)?.load_function("add")?);
    let (y, one) = (api::ones::<u16>(&[1]).sync()?, (1, 1, 1));
    let mut builder = AsyncKernelLaunchBuilder::new(function);
    builder
        .push_args((y.device_pointer(), 6u16))
        .set_cooperative(true)
        .retain_buffer(y.as_buffer()?.storage().clone(), true);
    unsafe { builder.push_boxed_arg_unchecked(Box::new(7u16)) };
    let launch =
        unsafe { builder.finalize_unchecked(LaunchConfig { grid_dim: one, block_dim: one, shared_mem_bytes: 0 }) };
    stream.launch_host_function(|| std::thread::sleep(std::time::Duration::from_millis(30)))?;
    let y = unsafe { OwnedAsyncKernelLaunch::new(launch, y).async_on(&stream) }?;
    assert_eq!(y.to_host_vec().sync()?, [43]);
    Ok(())
}
