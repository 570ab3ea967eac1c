//! `gpu_printf!`: turns `{:08.3f}` into C's `%08.3f`, and casts each argument as its conversion says.

use crate::tokens::{Context, Error, Tokens, code, fill, flatten, split_commas, stream};
use proc_macro::{Literal, Span, TokenStream, TokenTree};

const MAX_ARGUMENTS: usize = 32;

pub fn expand(input: TokenStream) -> Result<TokenStream, Error> {
    let parts = split_commas(&input.into_iter().collect::<Tokens>(), Context::Expression);
    let literal = match parts.first().map(|part| flatten(part.clone())).as_deref() {
        Some([TokenTree::Literal(text)]) if text.to_string().starts_with(['"', 'r']) => text.clone(),
        _ => return Err(Error::new(Span::call_site(), "`gpu_printf!` starts with a string literal")),
    };
    let fail = |message: String| Error::new(literal.span(), message);
    let (format, casts) = translate(&literal.to_string()).map_err(fail)?;
    let (wanted, given) = (casts.len(), parts.len() - 1);
    if wanted != given {
        return Err(fail(format!("the format takes {wanted} arguments, but {given} are given")));
    }
    if given > MAX_ARGUMENTS {
        return Err(fail(format!("`gpu_printf!` takes at most {MAX_ARGUMENTS} arguments")));
    }
    let values =
        casts.iter().zip(&parts[1..]).map(|(cast, value)| fill(&format!(", ($0) as {cast}"), &[stream(value)]));
    let holes = TokenTree::from(Literal::string(&"{}".repeat(given + 1)));
    Ok(fill(
        &format!("{{ ::cuda_device::__private::printf(::core::format_args!($0, const {{ $1 }} $2)); {given}i32 }}"),
        &[holes.into(), code(&format), values.collect()],
    ))
}

/// `cuda_tile_print!`: every value is shown through its `Debug` form.
pub fn expand_tile(input: TokenStream) -> Result<TokenStream, Error> {
    let parts = split_commas(&input.into_iter().collect::<Tokens>(), Context::Expression);
    let Some((format, values)) = parts.split_first() else {
        return Err(Error::new(Span::call_site(), "`cuda_tile_print!` starts with a string literal"));
    };
    let format = code(&stream(format).to_string().replace("{}", "{:?}"));
    let values =
        values.iter().map(|value| fill(", ::cutile::__private::Printable::printable($0).shown()", &[stream(value)]));
    let print = "{ use ::cutile::__private::Shown as _; ::cutile::__private::print(::core::format_args!($0 $1)) }";
    Ok(fill(print, &[format, values.collect()]))
}

/// From the source text of the literal, gives that of the C format, and the type of each argument.
fn translate(source: &str) -> Result<(String, Vec<&'static str>), String> {
    let has_escapes = source.starts_with('"');
    let (mut format, mut casts) = (String::new(), Vec::new());
    let mut rest = source.chars().peekable();
    while let Some(c) = rest.next() {
        match c {
            '\\' if has_escapes => {
                format.push(c);
                format.extend(rest.next());
                if format.ends_with('u') {
                    format.extend(rest.by_ref().take_while(|&c| c != '}').chain(['}']));
                }
            }
            '%' => format.push_str("%%"),
            '{' | '}' if rest.next_if_eq(&c).is_some() => format.push(c),
            '{' => {
                format.push_str(&conversion(&rest.by_ref().take_while(|&c| c != '}').collect::<String>(), &mut casts)?)
            }
            '}' => return Err("unmatched `}` in the format: write `}}` for a brace".to_owned()),
            _ => format.push(c),
        }
    }
    Ok((format, casts))
}

fn conversion(inside: &str, casts: &mut Vec<&'static str>) -> Result<String, String> {
    let invalid = || format!("`{{{inside}}}` is not of the form `{{:[flags][width][.precision][type]}}`");
    let spec = if inside.is_empty() { "" } else { inside.strip_prefix(':').ok_or_else(invalid)? };
    let options = spec.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let sizes = options.trim_start_matches(['-', '+', ' ', '#', '0']);
    let (width, precision) = sizes.split_once('.').unwrap_or((sizes, ""));
    for size in [width, precision] {
        match size {
            "*" => casts.push("i32"),
            _ if size.bytes().all(|b| b.is_ascii_digit()) => {}
            _ => return Err(invalid()),
        }
    }
    let letter = if options.len() == spec.len() { "d" } else { &spec[options.len()..] };
    casts.push(match letter {
        "d" | "i" => "i64",
        "u" | "x" | "X" | "o" | "b" | "p" => "u64",
        "e" | "E" | "f" | "g" | "G" | "a" | "A" => "f64",
        "c" => "i32",
        "s" => "&str",
        _ => return Err(invalid()),
    });
    Ok(format!("%{options}{letter}"))
}
