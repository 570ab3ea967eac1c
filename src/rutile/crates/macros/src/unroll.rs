//! `#[unroll]` and `#[unroll(N)]`: each becomes a call at the start of its loop's body, which the compiler reads.

use crate::function::split_attributes;
use crate::tokens::{Error, Tokens, code, fill, group, is_punct, is_word, stream};
use proc_macro::{Delimiter, Group, TokenStream, TokenTree};

pub fn expand(item: TokenStream) -> TokenStream {
    if !item.to_string().contains("unroll") {
        return item;
    }
    let mut tokens: Tokens = item.into_iter().map(inside).collect();
    let mut at = 0;
    while at + 1 < tokens.len() {
        let Some(attribute) = split_attributes(&tokens[at..at + 2]).0.pop().filter(|a| a.name() == "unroll") else {
            at += 1;
            continue;
        };
        tokens.drain(at..at + 2);
        let Some(body) = body_of(&tokens[at..]).map(|offset| at + offset) else {
            let error = Error::new(attribute.path[0].span(), "`#[unroll]` goes on a `for`, `while` or `loop`");
            return error.beside(stream(&tokens));
        };
        let factor = if attribute.options.is_empty() { code("u32::MAX") } else { stream(&attribute.options) };
        let mark = fill("::cuda_device::__unroll!($0);", &[factor]).into_iter().map(|mut token| {
            token.set_span(attribute.path[0].span());
            token
        });
        let statements = group(&tokens[body], Delimiter::Brace).unwrap_or_default();
        tokens[body] = regrouped(&tokens[body], Delimiter::Brace, mark.chain(statements).collect());
    }
    stream(&tokens)
}

fn inside(token: TokenTree) -> TokenTree {
    match &token {
        TokenTree::Group(old) if old.to_string().contains("unroll") => {
            regrouped(&token, old.delimiter(), expand(old.stream()))
        }
        _ => token,
    }
}

fn regrouped(old: &TokenTree, delimiter: Delimiter, content: TokenStream) -> TokenTree {
    let mut new = Group::new(delimiter, content);
    new.set_span(old.span());
    new.into()
}

/// The place of the body of the loop that the tokens start with. Braces before it are a pattern's, or a keyword's.
fn body_of(tokens: &[TokenTree]) -> Option<usize> {
    let start = tokens.len() - split_attributes(tokens).1.len();
    let start = start + 3 * usize::from(is_punct(tokens.get(start)?, '\''));
    let is_any = |token: &TokenTree, words: &[&str]| words.iter().any(|word| is_word(token, word));
    tokens.get(start).filter(|token| is_any(token, &["for", "while", "loop"]))?;
    let (mut in_pattern, mut owed) = (false, 0);
    for (at, token) in tokens.iter().enumerate().skip(start) {
        if is_any(token, &["for", "let"]) {
            in_pattern = true;
        } else if is_word(token, "in") || is_punct(token, '=') {
            in_pattern = false;
        } else if is_any(token, &["if", "match", "unsafe", "const", "else"]) {
            owed += usize::from(!is_word(&tokens[at - 1], "else"));
        } else if !in_pattern && group(token, Delimiter::Brace).is_some() {
            if owed == 0 {
                return Some(at);
            }
            owed -= 1;
        }
    }
    None
}
