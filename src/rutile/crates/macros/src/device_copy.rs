//! `#[derive(DeviceCopy)]`.

use crate::function::{split_attributes, split_generics};
use crate::tokens::{
    Context, Error, Tokens, fill, flatten, group, is_punct, is_word, split_colon, split_commas, stream,
};
use proc_macro::{Delimiter, Span, TokenStream, TokenTree};

pub fn expand(item: TokenStream) -> Result<TokenStream, Error> {
    let tokens = flatten(item);
    let keyword = tokens.iter().position(|t| is_word(t, "struct") || is_word(t, "union")).ok_or_else(|| {
        Error::new(
            Span::call_site(),
            "`DeviceCopy` cannot be derived for an enum: not every bit pattern is a value of it",
        )
    })?;
    let (generics, rest) = split_generics(&tokens[keyword + 2..]);
    let named = rest.last().and_then(|t| group(t, Delimiter::Brace));
    let positional = rest.first().and_then(|t| group(t, Delimiter::Parenthesis));

    let mut bounds = TokenStream::new();
    let clause = rest.iter().position(|t| is_word(t, "where")).map_or(&[][..], |at| &rest[at + 1..rest.len() - 1]);
    for bound in split_commas(clause, Context::Type) {
        bounds.extend(fill("$0,", &[stream(&bound)]));
    }
    for field in split_commas(&named.clone().or(positional).unwrap_or_default(), Context::Type) {
        let field = flatten(split_attributes(&field).1.to_vec());
        let kind =
            if named.is_some() { split_colon(&field).map_or(&field[..], |(_, kind)| kind) } else { private(&field) };
        bounds.extend(fill("$0: ::cuda_core::DeviceCopy,", &[stream(kind)]));
    }
    let list = |parts: Vec<Tokens>| parts.iter().map(|part| fill("$0,", &[stream(part)])).collect();
    let names = generics.declared.iter().map(|declared| match declared.as_slice() {
        [tick, name, ..] if is_punct(tick, '\'') => vec![tick.clone(), name.clone()],
        [word, name, ..] if is_word(word, "const") => vec![name.clone()],
        _ => declared[..1].to_vec(),
    });
    Ok(fill(
        "unsafe impl<$0> ::cuda_core::DeviceCopy for $1<$2> where Self: ::core::marker::Copy, $3 {}",
        &[list(generics.declared.clone()), tokens[keyword + 1].clone().into(), list(names.collect()), bounds],
    ))
}

/// A tuple struct's field without its visibility.
fn private(field: &[TokenTree]) -> &[TokenTree] {
    match field {
        [word, scope, kind @ ..]
            if is_word(word, "pub") && !kind.is_empty() && group(scope, Delimiter::Parenthesis).is_some() =>
        {
            kind
        }
        [word, kind @ ..] if is_word(word, "pub") => kind,
        _ => field,
    }
}
