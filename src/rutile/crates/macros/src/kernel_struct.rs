//! `#[derive(KernelStruct)]`.

use crate::host;
use crate::items::Item;
use crate::tokens::{Error, code, fill, is_punct, stream};
use proc_macro::{Span, TokenStream, TokenTree};

pub fn expand(item: TokenStream) -> Result<TokenStream, Error> {
    let item = Item::parse(item, &["struct"])
        .ok_or_else(|| Error::new(Span::call_site(), "`KernelStruct` can be derived only for a struct"))?;
    let Some(home) = host::home() else { return Ok(TokenStream::new()) };
    let [mut generics, mut bounds, mut given, mut arguments] = [(); 4].map(|()| TokenStream::new());
    for (at, kind) in item.fields.iter().enumerate() {
        let templates = if has_lifetime(kind) {
            [
                format!("__A{at},"),
                format!("__A{at}: $1::FieldArg<$0>,"),
                format!("__A{at},"),
                format!("$1::FieldArg::<$0>::arguments(self.{at}),"),
            ]
        } else {
            [String::new(), "$0: Copy,".to_owned(), "$0,".to_owned(), format!("$1::Argument::field(self.{at}),")]
        };
        for (list, template) in [&mut generics, &mut bounds, &mut given, &mut arguments].into_iter().zip(templates) {
            list.extend(fill(&template, &[stream(kind), home.clone()]));
        }
    }
    let template = "unsafe impl<$2 $3> $0::$1<$4> for ($5) where $6 $7 {
        fn arguments<'__a>(self) -> ::std::vec::Vec<$0::Argument<'__a>> where Self: '__a {
            ::core::iter::Iterator::collect(::core::iter::Iterator::flatten(::core::iter::IntoIterator::into_iter([$8])))
        }
    }";
    let rest = [item.generics, generics, item.kind, given, item.bounds, bounds, arguments];
    let implement = |name| fill(template, &[&[home.clone(), code(name)], &rest[..]].concat());
    Ok(["StructArg", "FieldArg"].into_iter().map(implement).collect())
}

fn has_lifetime(tokens: &[TokenTree]) -> bool {
    tokens.iter().any(|token| match token {
        TokenTree::Group(inner) => has_lifetime(&Vec::from_iter(inner.stream())),
        _ => is_punct(token, '\''),
    })
}
