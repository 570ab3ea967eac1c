//! Converts a tensor's elements, with a kernel of our own.

use super::api::upload;
use super::arguments::Bound;
use super::entry::{Entry, Module};
use super::generics::Generic;
use super::request::Request;
use super::storage::Storage;
use super::tensor::{Tensor, read};
use crate::element::ElementType;
use cuda_async::device_operation::{DeviceOp, operation};
use cuda_async::error::DeviceError;
use cuda_core::DType;
use std::sync::Arc;

const TILE: usize = 2048;

static MODULE: Module = Module {
    path: "cutile::api",
    file: "convert.rs",
    line: 1,
    text: "{
        use cutile::core::*;

        #[cutile::entry]
        fn convert<From: ElementType, To: ElementType, const N: i32>(to: &mut Tensor<To, { [N] }>, from: &Tensor<From, { [-1] }>) {
            to.store(load_tile_like(from, to).cast());
        }
    }",
    stands_alone: true,
    switches: "",
    build: "",
    prebuilt: 0,
};

static ENTRY: Entry = Entry::new(
    &MODULE,
    MODULE.path,
    "convert",
    u128::MAX,
    &["From", "To", "N"],
    &[("to", &[&[Some((2, 1, 1))]]), ("from", &[&[None]])],
);

/// A copy of a contiguous tensor, with each element converted as `as` does. Where no compiler is at hand, the elements go
/// through the host, which a graph cannot record.
pub fn convert<From, To>(source: Arc<Tensor<From>>) -> impl DeviceOp<Output = Tensor<To>>
where
    From: DType + ElementType,
    To: DType + ElementType,
{
    operation(source.storage.device_id(), move |context| {
        let (stream, layout) = (context.get_cuda_stream(), source.storage.layout.clone());
        let from = source.storage.uncounted().reshaped(&[source.size()])?;
        let mut to = unsafe { Storage::allocate(context, from.layout.clone(), size_of::<To>()) }?;
        let arguments = [(&to, &[TILE][..]), (&from, &[])].map(|(storage, slab)| Bound::Tensor {
            storage,
            slab,
            map: &[],
            blocks: None,
            is_exclusive: !slab.is_empty(),
            is_prefix: false,
        });
        let request = Request::new(&ENTRY, || vec![(0, Generic::element::<From>()), (1, Generic::element::<To>())]);
        match unsafe { request.launch(stream, &arguments) } {
            Ok(()) => {
                to.layout = layout;
                Ok(Tensor::of(to))
            }
            Err(DeviceError::Compile(_)) => {
                let values: Vec<To> = read::<From>(&from, stream)?.into_iter().map(From::cast).collect();
                Ok(upload(context, layout, &values)?)
            }
            Err(error) => Err(error),
        }
    })
}
