//! `#[derive(DeviceCopy)]`.

use crate::items::Item;
use crate::tokens::{Error, fill, stream};
use proc_macro::{Span, TokenStream};

pub fn expand(item: TokenStream) -> Result<TokenStream, Error> {
    let Item { kind, generics, mut bounds, fields } = Item::parse(item, &["struct", "union"]).ok_or_else(|| {
        Error::new(
            Span::call_site(),
            "`DeviceCopy` cannot be derived for an enum: not every bit pattern is a value of it",
        )
    })?;
    bounds.extend(fields.iter().map(|field| fill("$0: ::cuda_core::DeviceCopy,", &[stream(field)])));
    Ok(fill(
        "unsafe impl<$0> ::cuda_core::DeviceCopy for $1 where Self: ::core::marker::Copy, $2 {}",
        &[generics, kind, bounds],
    ))
}
