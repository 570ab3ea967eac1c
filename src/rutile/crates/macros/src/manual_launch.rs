//! `cuda_launch!` and `cuda_launch_async!`, which reach any kernel through its marker.

use crate::host::marker_name;
use crate::tokens::{
    Context, Error, Tokens, code, fill, flatten, group, is_punct, is_word, split_colon, split_commas, stream,
};
use proc_macro::{Delimiter, Span, TokenStream, TokenTree};

pub fn expand(input: TokenStream, is_lazy: bool) -> Result<TokenStream, Error> {
    let known = ["kernel", "module", "config", "args", "stream", "cluster_dim", "cooperative"];
    let known = if is_lazy { &known[..4] } else { &known[..] };
    let mut fields: Vec<(String, Tokens)> = Vec::new();
    for field in split_commas(&input.into_iter().collect::<Tokens>(), Context::Expression) {
        let (name, value) = split_colon(&field)
            .map(|(name, value)| (stream(name).to_string(), value.to_vec()))
            .filter(|(name, _)| known.contains(&name.as_str()))
            .ok_or_else(|| Error::new(field[0].span(), format!("the fields are `{}`", known.join("`, `"))))?;
        fields.push((name, value));
    }
    let field = |name: &str| {
        let found = fields.iter().find(|(key, value)| key == name && !value.is_empty());
        found
            .map(|(_, value)| value.clone())
            .ok_or_else(|| Error::new(Span::call_site(), format!("`{name}` is missing")))
    };
    let list = field("args")?;
    let list = group(&list[0], Delimiter::Bracket).ok_or_else(|| Error::new(list[0].span(), "write `args: [..]`"))?;
    let arguments = split_arguments(&list).iter().map(|each| argument(each)).collect();
    let (call, target) = if is_lazy { ("lazy", field("module")?) } else { ("launch", field("stream")?) };
    let mut call = format!("$0::{call}(&$1, $2, $3)");
    let declarations = ["cluster_dim", "cooperative"].map(|name| field(name).ok());
    if declarations.iter().any(Option::is_some) {
        call = format!(
            "match <$0 as ::cuda_host::__private::KernelMarker>::require_declared($5, $6) {{
                ::core::result::Result::Ok(()) => {call},
                refusal => refusal,
            }}"
        );
    }
    let [cluster, is_cooperative] = declarations.map(|value| match value {
        Some(value) => fill("::core::option::Option::Some($0)", &[stream(&value)]),
        None => code("::core::option::Option::None"),
    });
    let template = format!(
        "{{ use ::cuda_host::__private::KernelSliceArgMut as _; let _: &::cuda_host::__private::CudaModule = &$4; {call} }}"
    );
    let enclosed = |tokens: Tokens| TokenTree::from(proc_macro::Group::new(Delimiter::None, stream(&tokens))).into();
    let parts = [
        marker(flatten(field("kernel")?))?,
        enclosed(target),
        stream(&field("config")?),
        arguments,
        enclosed(field("module")?),
        cluster,
        is_cooperative,
    ];
    Ok(fill(&template, &parts))
}

/// The kernel's path, with its marker in place of its name.
fn marker(mut path: Tokens) -> Result<TokenStream, Error> {
    let open = path.iter().position(|token| is_punct(token, '<')).unwrap_or(path.len());
    let name = path[..open].iter().rposition(|token| matches!(token, TokenTree::Ident(_)));
    let name = name.ok_or_else(|| Error::new(path[0].span(), "`kernel` takes the path of a `#[kernel]` function"))?;
    path[name] = marker_name(&path[name]);
    if open == name + 1 && open < path.len() {
        path.splice(open..open, code("::"));
    }
    Ok(stream(&path))
}

/// A closure's parameters have commas of their own.
fn split_arguments(list: &[TokenTree]) -> Vec<Tokens> {
    let mut arguments: Vec<Tokens> = Vec::new();
    for part in split_commas(list, Context::Expression) {
        let is_open = |argument: &&mut Tokens| {
            let is_closure = is_punct(&argument[0], '|') || is_word(&argument[0], "move");
            is_closure && argument.iter().filter(|token| is_punct(token, '|')).count() == 1
        };
        match arguments.last_mut().filter(is_open) {
            Some(closure) => closure.extend(code(",").into_iter().chain(part)),
            None => arguments.push(part),
        }
    }
    arguments
}

fn argument(tokens: &[TokenTree]) -> TokenStream {
    match tokens {
        [word, buffer] if group(buffer, Delimiter::Parenthesis).is_some() && is_word(word, "slice") => {
            fill("&$0,", &[buffer.clone().into()])
        }
        [word, buffer] if group(buffer, Delimiter::Parenthesis).is_some() && is_word(word, "slice_mut") => {
            fill("$0.__reborrow(),", &[buffer.clone().into()])
        }
        _ => fill("$0,", &[stream(tokens)]),
    }
}
