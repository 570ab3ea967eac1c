//! A `#[device]` function that CUDA C++ will call. `RUTILE_INSTANCES` asks for one by `export`, a tab, and its name.
//!
//! It gets a kernel that calls it, so that the compiler learns its parameters as it does any kernel's. That kernel takes
//! a pointer for each thin reference, and a last one for the result.

use crate::function::Function;
use crate::tokens::{Error, code, fill, flatten, group, is_punct, is_word, stream};
use proc_macro::{Delimiter, Ident, TokenStream, TokenTree};

/// Empty, unless the item is a function that is asked for.
pub fn expand(item: TokenStream) -> Result<TokenStream, Error> {
    let mut tokens: Vec<TokenTree> = item.into_iter().collect();
    let Some(at) = tokens.iter().position(|t| is_word(t, "fn")) else { return Ok(TokenStream::new()) };
    let Some(name) = flatten(tokens.get(at + 1).cloned()).pop() else { return Ok(TokenStream::new()) };
    let plain = name.to_string().replace("r#", "");
    if !std::env::var("RUTILE_INSTANCES").unwrap_or_default().lines().any(|line| line == format!("export\t{plain}")) {
        return Ok(TokenStream::new());
    }
    let refuse = |reason: &str| Error::new(name.span(), format!("`{plain}` cannot be exported: {reason}"));
    if tokens.get(at + 2).is_some_and(|t| is_punct(t, '<')) || tokens.iter().any(|t| is_word(t, "where")) {
        return Err(refuse("it is generic; export a plain function that calls it"));
    }
    let result: Vec<TokenTree> = tokens.drain((at + 3).min(tokens.len() - 1)..tokens.len() - 1).skip(2).collect();
    let (mut declared, mut passed) = (TokenStream::new(), TokenStream::new());
    for parameter in Function::parse(stream(&tokens))?.parameters {
        let (kind, borrow) = match flatten(parameter.kind.clone()).as_slice() {
            [and, rest @ ..] if is_punct(and, '&') && !rest.last().is_some_and(is_slice) => match rest {
                [word, pointee @ ..] if is_word(word, "mut") => (fill("*mut $0", &[stream(pointee)]), "&mut *"),
                pointee => (fill("*const $0", &[stream(pointee)]), "&*"),
            },
            _ => (stream(&parameter.kind), ""),
        };
        declared.extend(fill(&format!("r#{}: $0,", parameter.name), &[kind]));
        passed.extend(code(&format!("{borrow} r#{},", parameter.name)));
    }
    let mut call = fill("self::$0($1)", &[name.clone().into(), passed]);
    if result.first().is_some_and(|t| !group(t, Delimiter::Parenthesis).is_some_and(|inside| inside.is_empty())) {
        declared.extend(fill("__rutile_result: *mut $0", &[stream(&result)]));
        call = fill("__rutile_result.write($0)", &[call]);
    }
    let kernel = TokenTree::from(Ident::new(&format!("__rutile_export_{plain}"), name.span()));
    Ok(fill("#[::cuda_device::kernel] unsafe fn $0($1) { unsafe { $2 } }", &[kernel.into(), declared, call]))
}

/// The other direction: puts the PTX of CUDA C++ functions in a static, where the compiler finds it.
pub fn definitions(options: TokenStream) -> Result<TokenStream, Error> {
    match flatten(options).as_slice() {
        [] => Ok(TokenStream::new()),
        [key, equals, path @ ..] if is_word(key, "ptx") && is_punct(equals, '=') => Ok(fill(
            "const _: () = { #[used] static __RUTILE_PTX: [u8; $0.len()] = *$0; };",
            &[fill("::core::include_bytes!($0)", &[stream(path)])],
        )),
        [first, ..] => Err(Error::new(first.span(), r#"the only option of `#[device]` is `ptx = "file.ptx"`"#)),
    }
}

fn is_slice(kind: &TokenTree) -> bool {
    group(kind, Delimiter::Bracket).is_some_and(|inside| !inside.iter().any(|t| is_punct(t, ';')))
}
