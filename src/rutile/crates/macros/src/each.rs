//! `each!(a in [x, y], (b, c) in [(1, 2), (3, 4)] => items)` repeats the items for every combination.
//!
//! `@a` stands for the value of `a`. `@[one _ @a]` joins its parts into a name, where a string gives its contents.

use crate::tokens::{Context, Error, Tokens, group, is_punct, split_commas};
use proc_macro::{Delimiter, Group, Ident, Span, TokenStream, TokenTree};

type Bindings = Vec<(String, Tokens)>;

pub fn expand(input: TokenStream) -> Result<TokenStream, Error> {
    let tokens: Tokens = input.into_iter().collect();
    let invalid = || Error::new(Span::call_site(), "write `each!(name in [values], .. => items)`");
    let arrow = tokens.iter().position(|token| is_punct(token, '=')).ok_or_else(invalid)?;
    let mut combinations = vec![Bindings::new()];
    for clause in split_commas(&tokens[..arrow], Context::Expression) {
        let [names, _, values] = clause.as_slice() else { return Err(invalid()) };
        let values = split_commas(&group(values, Delimiter::Bracket).ok_or_else(invalid)?, Context::Expression);
        let is_tuple = group(names, Delimiter::Parenthesis).is_some();
        let parts = |tokens: &[TokenTree]| match group(&tokens[0], Delimiter::Parenthesis) {
            Some(inside) if is_tuple => split_commas(&inside, Context::Expression),
            _ => vec![tokens.to_vec()],
        };
        let names: Vec<String> = parts(&clause[..1]).iter().map(|name| name[0].to_string()).collect();
        let extended =
            |old: &Bindings, value| old.iter().cloned().chain(names.iter().cloned().zip(parts(value))).collect();
        combinations = combinations.iter().flat_map(|old| values.iter().map(|value| extended(old, value))).collect();
    }
    Ok(combinations.iter().flat_map(|bindings| substitute(&tokens[arrow + 2..], bindings)).collect())
}

fn substitute(tokens: &[TokenTree], bindings: &Bindings) -> Tokens {
    let (mut out, mut rest) = (Tokens::new(), tokens.iter());
    while let Some(token) = rest.next() {
        match token {
            TokenTree::Group(old) => {
                let inside = substitute(&old.stream().into_iter().collect::<Tokens>(), bindings);
                out.push(Group::new(old.delimiter(), inside.into_iter().collect()).into());
            }
            _ if is_punct(token, '@') => {
                let next = rest.next().expect("a name or brackets follow `@`");
                if let Some(parts) = group(next, Delimiter::Bracket) {
                    let name: String = substitute(&parts, bindings).iter().map(ToString::to_string).collect();
                    out.push(Ident::new(&name.replace('"', ""), next.span()).into());
                } else {
                    let found = bindings.iter().find(|(name, _)| *name == next.to_string());
                    out.extend(found.expect("`each!` binds the name").1.iter().cloned());
                }
            }
            _ => out.push(token.clone()),
        }
    }
    out
}
