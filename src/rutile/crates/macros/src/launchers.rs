//! The host's side of `#[cutile::module]`: each entry's name goes to its launcher, and the module keeps its own source.
//!
//! For `fn add<const B: i32>(z: &mut Tensor<f32, { [B] }>, a: f32)`, the kernel becomes `__rutile_tile_add`, beside
//!
//! ```text
//! pub fn add<A0: Argument<Slab<f32>, H0>, H0, A1: Argument<Scalar<f32>, H1>, H1>(z: A0, a: A1) -> Launch<..>
//! ```
//!
//! and a static `Entry`, which says that the first axis of `z`'s partition is the generic `B`.

use crate::entries::{self, is_tensor, within};
use crate::extents::unwrapped;
use crate::function::{Function, Generics, Parameter};
use crate::prebuilt;
use crate::tokens::{Context, Tokens, code, fill, flatten, is_punct, is_word, split_commas, stream};
use proc_macro::{Ident, Literal, Spacing, TokenStream, TokenTree};
use std::hash::{DefaultHasher, Hash, Hasher};

/// Starts the name of an entry's device function.
pub const PREFIX: &str = "__rutile_tile_";

const HOME: &str = "::cutile::__private";

/// Names that reach past the module, or whose meaning depends on the crate around it.
const OUTSIDE: [&str; 9] =
    ["super", "crate", "cfg", "cfg_attr", "env", "option_env", "include", "include_str", "include_bytes"];

/// The variables that must hold for a crate's later instances, as they did for its build.
const SWITCHES: [&str; 3] = ["RUTILE_DEBUG", "RUTILE_FAST_MATH", "RUTILE_NO_FMAD"];

/// `written` is the module's body as the user gave it, and `body` has its shapes rewritten.
pub fn add(written: &TokenTree, body: &[TokenTree]) -> Tokens {
    let mut names = Vec::new();
    entries::replace(body, 0, &mut |entry, _| {
        names.extend(entry.iter().skip_while(|t| !is_word(t, "fn")).nth(1).map(ToString::to_string));
        TokenStream::new()
    });
    let mut out = entries::replace(&with_device_calls(body, &names), 0, &mut |entry, depth| {
        // `#[cutile::entry]` reports what is wrong with a signature.
        let Ok(function) = Function::parse(stream(entry)) else { return stream(entry) };
        let mut kernel = entry.to_vec();
        let name = entry.iter().position(|t| is_word(t, "fn")).expect("the function has been parsed") + 1;
        kernel[name] = device_name(&function.name);
        fill(
            "#[doc(hidden)] $0 $1 $2",
            &[stream(&kernel), launcher(&function, depth), prebuilt::carried(&function, HOME)],
        )
    });
    out.extend(source(written));
    out
}

fn device_name(name: &TokenTree) -> TokenTree {
    Ident::new(&format!("{PREFIX}{}", name.to_string().trim_start_matches("r#")), name.span()).into()
}

/// Where device code calls an entry, it means the kernel.
fn with_device_calls(tokens: &[TokenTree], names: &[String]) -> Tokens {
    let each = tokens.iter().enumerate().map(|(at, token)| {
        let is_bare = !at.checked_sub(1).is_some_and(|at| {
            let in_path = is_punct(&tokens[at], ':') && at > 0 && is_joint_colon(&tokens[at - 1]);
            in_path || is_punct(&tokens[at], '.') || is_word(&tokens[at], "fn")
        });
        let is_called = match &tokens[at + 1..] {
            [TokenTree::Group(list), ..] => list.delimiter() == proc_macro::Delimiter::Parenthesis,
            [colon, _, angle, ..] => is_joint_colon(colon) && is_punct(angle, '<'),
            _ => false,
        };
        if is_bare && is_called && names.iter().any(|name| is_word(token, name)) {
            device_name(token)
        } else if at > 0 && is_punct(&tokens[at - 1], '#') {
            token.clone()
        } else {
            within(token, |content| with_device_calls(content, names))
        }
    });
    each.collect()
}

fn is_joint_colon(token: &TokenTree) -> bool {
    matches!(token, TokenTree::Punct(p) if p.as_char() == ':' && p.spacing() == Spacing::Joint)
}

/// The static that lets instances be compiled at run time.
fn source(written: &TokenTree) -> TokenStream {
    let span = written.span();
    // Inside `macro_rules!`, the file's text is not what was expanded.
    let text = span.source_text().filter(|text| text.starts_with('{') && !text.contains('$'));
    let text = TokenTree::from(Literal::string(&text.unwrap_or_else(|| written.to_string())));
    let stands_alone = !mentions(std::slice::from_ref(written), &OUTSIDE);
    let variable = |name: &str| std::env::var(name).unwrap_or_default();
    let switches = SWITCHES.into_iter().filter(|name| variable(name) == "1").collect::<Vec<_>>().join(" ");
    let (build, manifest) = (variable("RUTILE_BUILD"), variable("CARGO_MANIFEST_PATH"));
    // So that Cargo builds the crate again when its list of instances changes.
    let manifest =
        if manifest.is_empty() { manifest } else { format!("const _: &str = ::core::include_str!({manifest:?});") };
    let item = format!(
        "#[doc(hidden)] #[allow(dead_code)] static __RUTILE_MODULE: {HOME}::Module = {HOME}::Module {{
            path: ::core::module_path!(), file: {:?}, line: {}, text: $0, stands_alone: {stands_alone},
            switches: {switches:?}, build: {build:?}, prebuilt: {},
        }}; {manifest}",
        span.file(),
        span.line(),
        prebuilt::program_number().unwrap_or(0),
    );
    fill(&item, &[text.into()])
}

fn mentions(tokens: &[TokenTree], words: &[impl AsRef<str>]) -> bool {
    tokens.iter().enumerate().any(|(at, token)| match token {
        TokenTree::Group(_) if at > 0 && is_word(&tokens[at - 1], "pub") => false,
        TokenTree::Group(inner) => mentions(&inner.stream().into_iter().collect::<Tokens>(), words),
        _ => words.iter().any(|word| is_word(token, word.as_ref())),
    })
}

/// What a parameter takes from the host.
struct Role {
    name: &'static str,
    /// Of the value, or of its elements.
    kind: Tokens,
    /// The arguments of each of a tensor's `Dims`.
    shapes: Vec<Vec<Tokens>>,
    /// Whether it is a tensor inside an `Option`.
    is_optional: bool,
}

impl Role {
    fn of(parameter: &Parameter) -> Self {
        let kind = flatten(parameter.kind.clone());
        if let [star, _, element @ ..] = kind.as_slice()
            && is_punct(star, '*')
        {
            return Self { name: "Pointer", kind: element.to_vec(), shapes: Vec::new(), is_optional: false };
        }
        let first = kind.iter().position(is_tensor);
        let is_optional = first.is_some_and(|at| kind[..at].iter().any(|t| is_word(t, "Option")));
        let end = kind.iter().rposition(|t| is_optional && is_punct(t, '>')).unwrap_or(kind.len());
        let tensor = first.map(|at| (at, arguments(&kind[at..end.max(at)])));
        let Some((at, [element, shapes @ ..])) = tensor.as_ref().map(|(at, list)| (*at, list.as_slice())) else {
            return Self { name: "Plain", kind, shapes: Vec::new(), is_optional: false };
        };
        let name = match kind[..at].iter().any(|t| is_word(t, "mut")) {
            _ if is_word(&kind[at], "MappedPartitionMut") => "Mapped",
            _ if !is_word(&kind[at], "Tensor") => "Written",
            true => "Slab",
            false => "Input",
        };
        Self { name, kind: element.clone(), shapes: shapes.iter().map(|shape| arguments(shape)).collect(), is_optional }
    }

    fn marker(&self) -> TokenStream {
        let marker = fill(&format!("{HOME}::{}<$0>", self.name), &[stream(&self.kind)]);
        if self.is_optional { fill(&format!("{HOME}::Optional<$0>"), &[marker]) } else { marker }
    }
}

/// The parts between the outermost angle brackets.
fn arguments(tokens: &[TokenTree]) -> Vec<Tokens> {
    match (tokens.iter().position(|t| is_punct(t, '<')), tokens.iter().rposition(|t| is_punct(t, '>'))) {
        (Some(open), Some(close)) if open < close => split_commas(&tokens[open + 1..close], Context::Type),
        _ => Vec::new(),
    }
}

/// For an axis such as `N`, `2 * N` or `N / 2`: the generic's position, what multiplies it and what divides it.
fn scaled_generic(axis: &[TokenTree], generics: &Generics) -> Option<(usize, u32, u32)> {
    let position = |token: &TokenTree| generics.parameters.iter().position(|g| is_word(token, &g.name.to_string()));
    let number = |token: &TokenTree| token.to_string().parse().ok().filter(|&number: &u32| number > 0);
    let [name] = &unwrapped(axis)[..] else { return None };
    let Some((_, expression)) = generics.computed.iter().find(|(own, _)| is_word(name, &own.to_string())) else {
        return Some((position(name)?, 1, 1));
    };
    match &flatten(expression.clone())[..] {
        [left, sign, right] if is_punct(sign, '/') => Some((position(left)?, 1, number(right)?)),
        [left, sign, right] if is_punct(sign, '*') => {
            Some((position(left).or(position(right))?, number(left).or(number(right))?, 1))
        }
        _ => None,
    }
}

/// The number by which a launcher finds the entry's instances in an executable. Both builds of a crate agree on it.
pub fn key(function: &Function) -> u128 {
    let unit = ["CARGO_PKG_NAME", "CARGO_PKG_VERSION", "CARGO_CRATE_NAME", "CARGO_BIN_NAME"].map(std::env::var_os);
    let mut hasher = DefaultHasher::new();
    (unit, function.name.span().line(), function.name.span().column()).hash(&mut hasher);
    hasher.finish().into()
}

fn launcher(function: &Function, depth: usize) -> TokenStream {
    let roles: Vec<Role> = function.parameters.iter().map(Role::of).collect();
    let names: Vec<String> = function.generics.parameters.iter().map(|g| g.name.to_string()).collect();
    let [mut generics, mut known, mut parameters, mut types, mut ops, mut binds] = [(); 6].map(|()| TokenStream::new());

    let mut typed = Vec::new();
    // The generics in the arguments' types are the launcher's own, and rustc infers them.
    for (position, generic) in function.generics.parameters.iter().enumerate() {
        if roles.iter().any(|role| mentions(&role.kind, &names[position..=position])) {
            let parts = [generic.name.clone().into(), stream(generic.constant.as_deref().unwrap_or_default())];
            let (declared, value) = match generic.constant {
                Some(_) => ("const $0: $1,", "constant($0)"),
                None => ("$0: ::cutile::DType,", "element::<$0>()"),
            };
            typed.extend(generic.constant.is_none().then_some(position));
            generics.extend(fill(declared, &parts));
            known.extend(fill(&format!("({position}, {HOME}::Generic::{value}),"), &parts));
        }
    }
    let mut described = String::new();
    for (i, (parameter, role)) in function.parameters.iter().zip(&roles).enumerate() {
        let (name, marker) = (&parameter.name, [role.marker()]);
        generics.extend(fill(&format!("__A{i}: {HOME}::Argument<$0, __H{i}>, __H{i},"), &marker));
        parameters.extend(code(&format!("r#{name}: __A{i},")));
        types.extend(code(&format!("__A{i}::Op,")));
        ops.extend(code(&format!("r#{name}.into_op(),")));
        binds.extend(fill(&format!("{HOME}::Bind::<$0>::bound(&__all.{i}),"), &marker));
        let axis = |axis: &Tokens| scaled_generic(axis, &function.generics);
        let shapes = role.shapes.iter().map(|shape| format!("&{:?},", shape.iter().map(axis).collect::<Vec<_>>()));
        described += &format!("({name:?}, &[{}]),", shapes.collect::<String>());
    }

    let kept = function.attributes.iter().filter(|a| ["doc", "cfg", "deprecated"].contains(&a.name().as_str()));
    let template = format!(
        "$0 #[allow(dead_code, private_bounds, private_interfaces, non_snake_case, clippy::all)]
        pub {} fn $1<$2>($3) -> ::cutile::tile_kernel::Launch<{HOME}::Zip<($4)>> {{
            static __ENTRY: {HOME}::Entry = {HOME}::Entry::new(
                &{}__RUTILE_MODULE, ::core::module_path!(), {:?}, {}, &{names:?}, &[{described}],
            );
            $8
            unsafe {{ {HOME}::launch(&__ENTRY, || {HOME}::vec![$5], {HOME}::Zippable::zip(($6)), |__all, __run| __run(&[$7])) }}
        }}",
        if function.is_unsafe { "unsafe" } else { "" },
        "super::".repeat(depth),
        function.name.to_string().trim_start_matches("r#"),
        key(function),
    );
    let attributes = kept.map(|attribute| fill("#[$0]", &[stream(&attribute.inside)])).collect();
    let check = code(&prebuilt::tile_check(function, &typed, HOME));
    fill(&template, &[attributes, function.name.clone().into(), generics, parameters, types, known, ops, binds, check])
}
