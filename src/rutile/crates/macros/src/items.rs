//! Takes apart the struct or the union that a derive is on.

use crate::function::{split_attributes, split_generics};
use crate::tokens::{Context, Tokens, fill, flatten, group, is_punct, is_word, split_colon, split_commas, stream};
use proc_macro::{Delimiter, TokenStream, TokenTree};

/// In its lists, a comma ends each item.
pub struct Item {
    /// Its name with its generic arguments.
    pub kind: TokenStream,
    pub generics: TokenStream,
    pub bounds: TokenStream,
    /// The type of each field.
    pub fields: Vec<Tokens>,
}

impl Item {
    /// Gives None unless the item has one of these keywords.
    pub fn parse(item: TokenStream, keywords: &[&str]) -> Option<Self> {
        let tokens = flatten(item);
        let keyword = tokens.iter().position(|t| keywords.iter().any(|word| is_word(t, word)))?;
        let (generics, rest) = split_generics(&tokens[keyword + 2..]);
        let named = rest.last().and_then(|t| group(t, Delimiter::Brace));
        let positional = rest.first().and_then(|t| group(t, Delimiter::Parenthesis));
        let clause = rest.iter().position(|t| is_word(t, "where")).map_or(&[][..], |at| &rest[at + 1..rest.len() - 1]);

        let fields = split_commas(&named.clone().or(positional).unwrap_or_default(), Context::Type);
        let fields = fields.iter().map(|field| {
            let field = flatten(split_attributes(field).1.to_vec());
            if named.is_some() { split_colon(&field).map_or(&field[..], |(_, kind)| kind) } else { private(&field) }
                .to_vec()
        });
        let list = |parts: Vec<Tokens>| parts.iter().map(|part| fill("$0,", &[stream(part)])).collect();
        let names = generics.declared.iter().map(|declared| match declared.as_slice() {
            [tick, name, ..] if is_punct(tick, '\'') => vec![tick.clone(), name.clone()],
            [word, name, ..] if is_word(word, "const") => vec![name.clone()],
            _ => declared[..1].to_vec(),
        });
        Some(Self {
            kind: fill("$0<$1>", &[tokens[keyword + 1].clone().into(), list(names.collect())]),
            generics: list(generics.declared.clone()),
            bounds: list(split_commas(clause, Context::Type)),
            fields: fields.collect(),
        })
    }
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
