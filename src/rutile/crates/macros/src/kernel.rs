//! `#[kernel]`: leaves the function as it is, and puts a description and an entry beside it.
//!
//! The compiler finds kernels by their `__RUTILE_KERNEL` statics. It asks for instances of a generic kernel through
//! `RUTILE_INSTANCES`, one a line: the kernel's identity, a tab, and the generic arguments. They are expanded next to
//! the kernel, so they can name whatever is in scope there, private items too.

use crate::entries::within;
use crate::extents::mentions;
use crate::function::{Attribute, Function, Generics, Parameter};
use crate::host::{self, Host};
use crate::tokens::{Context, Error, Tokens, code, fill, flatten, is_punct, is_word, json, split_commas, stream};
use proc_macro::{Delimiter, Group, Literal, Span, TokenStream, TokenTree};

/// What `#[kernel]` leaves in a configuration attribute that it has read.
const READ: &str = "__read_by_kernel";

/// A configuration attribute does nothing itself: it moves behind `#[kernel]`, which reads it.
pub fn configure(name: &str, options: TokenStream, item: TokenStream) -> Result<TokenStream, Error> {
    if options.to_string() == READ {
        return Ok(item);
    }
    let function = Function::parse(item)?;
    if !function.attributes.iter().any(|a| a.name() == "kernel") {
        return Err(Error::new(Span::call_site(), format!("`#[{name}]` goes on a `#[kernel]` function")));
    }
    let attributes = function.attributes.iter().map(|a| fill("#[$0]", &[stream(&a.inside)])).collect();
    let parts = [attributes, options, stream(&function.head), function.body.into()];
    Ok(fill(&format!("$0 #[::cuda_device::{name}($1)] $2 $3"), &parts))
}

pub fn expand(options: TokenStream, item: TokenStream) -> Result<TokenStream, Error> {
    let function = Function::parse(crate::unroll::expand(item))?;
    let (taken, options) = host::take_mark(options);
    let Options { context, is_unchecked, listed } = read_options(options, &function)?;
    let contract = configuration(&function, "launch_contract")?;
    let bounds = configuration(&function, "launch_bounds")?;
    let mut out = TokenStream::new();
    for attribute in &function.attributes {
        out.extend(match attribute.name().as_str() {
            "launch_contract" | "launch_bounds" | "cluster_launch" | "cooperative_launch" => {
                fill(&format!("#[$0({READ})]"), &[stream(&attribute.path)])
            }
            _ => fill("#[$0]", &[stream(&attribute.inside)]),
        });
    }
    out.extend(stream(&function.head));
    out.extend([body(&function, context, contract)]);
    let text = |given: Option<&Attribute>| given.map_or("null".to_owned(), |a| json(&stream(&a.options).to_string()));
    let (contract, cluster) = (text(contract), text(configuration(&function, "cluster_launch")?));
    let cooperative = configuration(&function, "cooperative_launch")?.is_some();
    let track = format!(
        r#""tile":false,"contract":{contract},"cluster":{cluster},"cooperative":{cooperative},"unchecked":{is_unchecked}"#
    );
    let host = Host::of(&function)?;
    out.extend(describe(&function, "::cuda_device", &track, bounds, &listed, host.as_ref())?);
    if let Some(host) = host {
        out.extend(host.items(configuration(&function, "launch_contract")?, bounds, taken.as_deref()));
    }
    Ok(out)
}

/// `#[cutile::entry]`. The compiler reads its options.
pub fn expand_tile(options: TokenStream, item: TokenStream) -> Result<TokenStream, Error> {
    let function = Function::parse(item.clone())?;
    let key = if cfg!(feature = "tile-host") { crate::launchers::key(&function) } else { 0 };
    let track = format!(r#""tile":true,"key":{key},"contract":{}"#, json(&options.to_string()));
    let description = describe(&function, "::cutile", &track, None, &[], None)?;
    Ok(item.into_iter().chain(description).collect())
}

pub fn configuration<'a>(function: &'a Function, name: &str) -> Result<Option<&'a Attribute>, Error> {
    let mut found = function.attributes.iter().filter(|a| a.name() == name);
    match (found.next(), found.next()) {
        (_, Some(second)) => Err(Error::new(second.path[0].span(), format!("`#[{name}]` is given twice"))),
        (first, None) => Ok(first),
    }
}

#[derive(Default)]
struct Options {
    /// The name for the launch context.
    context: Option<TokenTree>,
    is_unchecked: bool,
    /// Arguments for the one generic parameter. Each gives a plain kernel, such as `scale_f32`.
    listed: Vec<TokenTree>,
}

fn read_options(options: TokenStream, function: &Function) -> Result<Options, Error> {
    let mut read = Options::default();
    for option in split_commas(&flatten(options), Context::Expression) {
        match option.as_slice() {
            [key, equals, name] if is_word(key, "launch_context") && is_punct(equals, '=') => {
                read.context = Some(name.clone())
            }
            [key] if is_word(key, "unchecked_indexing") => read.is_unchecked = true,
            [kind @ TokenTree::Ident(_)] if function.generics.parameters.len() == 1 => read.listed.push(kind.clone()),
            _ => {
                let message = "the options of `#[kernel]` are `launch_context = name`, `unchecked_indexing`, \
                    and the names of types for a kernel with one generic parameter";
                return Err(Error::new(option[0].span(), message));
            }
        }
    }
    Ok(read)
}

/// The body, after a binding of the launch context if it has a name.
fn body(function: &Function, context: Option<TokenTree>, contract: Option<&Attribute>) -> TokenTree {
    let Some(name) = context else { return function.body.clone() };
    let keys = split_commas(contract.map_or(&[], |c| &c.options), Context::Expression);
    let value = |key: &str| keys.iter().find(|k| is_word(&k[0], key)).and_then(|k| k.last()).map(ToString::to_string);
    let domain = value("domain").filter(|d| ["1", "2", "3"].contains(&d.as_str()));
    let domain = domain.map_or("UnknownDomain".to_owned(), |d| format!("Domain{d}"));
    let coordinates = if value("coordinates").is_some() { "U32Coordinates" } else { "NativeCoordinates" };
    let markers = "::cuda_device::thread::__internal";
    let binding = format!("let $0 = &{markers}::launch_context::<{markers}::{domain}, {markers}::{coordinates}>(); $1");
    Group::new(Delimiter::Brace, fill(&binding, &[name.into(), function.body.clone().into()])).into()
}

/// `home` is the crate that the expansion relies on, and `track` is the part of the description that is its own.
fn describe(
    function: &Function,
    home: &str,
    track: &str,
    bounds: Option<&Attribute>,
    listed: &[TokenTree],
    host: Option<&Host>,
) -> Result<TokenStream, Error> {
    let limits = bounds.map(|b| split_commas(&b.options, Context::Expression));
    let (max_threads, min_blocks) = match limits.as_deref() {
        None => (code("u32::MAX"), code("0")),
        Some([max]) => (stream(max), code("0")),
        Some([max, min]) => (stream(max), stream(min)),
        Some(_) => return Err(Error::new(function.name.span(), "write `#[launch_bounds(max_threads[, min_blocks])]`")),
    };
    let comma = |parts: Vec<TokenStream>| parts.into_iter().map(|part| fill("$0,", &[part])).collect::<TokenStream>();
    let generics = &function.generics;
    let arguments = (0..function.parameters.len()).map(|i| code(&format!("__rutile_argument(__all, {i})")));
    let span = function.name.span();
    let identity = format!("{}@{}:{}:{}", function.name, span.file(), span.line(), span.column());

    // A generic kernel is described without an entry, and each requested instance with one.
    let mut statics = TokenStream::new();
    let described = |suffix: &str, instance: &str, value: TokenStream| {
        let text = TokenTree::from(Literal::string(&description(function, suffix, track, &identity, instance)));
        fill("$1.described(::core::concat!(::core::module_path!(), \"\\n\", $0))", &[text.into(), value])
    };
    let names = generics.parameters.iter().map(|g| &g.name).chain(generics.computed.iter().map(|(name, _)| name));
    let names = comma(names.map(|name| name.clone().into()).collect());
    statics.extend(host.map(|host| {
        host.declaration(described("", "", fill("__rutile_kernel::<$0>()", std::slice::from_ref(&names))))
    }));
    let mut add = |suffix: &str, instance: &str, value: TokenStream| {
        let item = "const _: () = { #[used] static __RUTILE_KERNEL: $1::__private::Kernel = $0; };";
        statics.extend(fill(item, &[described(suffix, instance, value), code(home)]));
    };
    let is_generic = !generics.parameters.is_empty();
    add("", "", fill(if is_generic { "$0::__private::Kernel::GENERIC" } else { "__rutile_kernel()" }, &[code(home)]));
    for kind in listed {
        add(&format!("_{kind}"), "", fill("__rutile_kernel::<$0>()", &[kind.clone().into()]));
    }
    for request in std::env::var("RUTILE_INSTANCES").unwrap_or_default().lines() {
        if let Some((_, instance)) = request.split_once('\t').filter(|(kernel, _)| *kernel == identity) {
            let types = instance.parse().map_err(|_| Error::new(span, format!("`{instance}` is not valid Rust")))?;
            add("", instance, instance_of(function, types));
        }
    }
    // `__rutile_argument` must stay a function of this crate, so that debug information has the layout of its `T`. An
    // instance that is never inlined may be left to a dependency, so Cargo builds switch inlining off instead.
    let inlining = if std::env::args_os().any(|flag| flag == "-Zinline-mir=no") { "inline" } else { "inline(never)" };
    Ok(fill(
        "#[allow(warnings, clippy::all)] const _: () = {
            #[$10]
            unsafe fn __rutile_argument<T>(all: *const *const u8, position: usize) -> T {
                unsafe { all.add(position).read().cast::<T>().read() }
            }
            unsafe fn __rutile_entry<$0>(__all: *const *const u8) $1 { unsafe { $2::<$3>($4) } }
            const fn __rutile_kernel<$0>() -> $8::__private::Kernel $1 {
                $8::__private::Kernel::new(__rutile_entry::<$3>, $5, $6) $9
            }
            $7
        };",
        &[
            comma(generics.declared.iter().map(|d| stream(d)).collect()),
            stream(&function.where_clause),
            function.name.clone().into(),
            names,
            comma(arguments.collect()),
            max_threads,
            min_blocks,
            statics,
            code(home),
            host.map(Host::keyed).unwrap_or_default(),
            code(inlining),
        ],
    ))
}

/// The kernel for some generic arguments, which give the values of the arithmetic in its shapes.
fn instance_of(function: &Function, arguments: TokenStream) -> TokenStream {
    let Generics { declared, computed, .. } = &function.generics;
    let given = declared[..declared.len() - computed.len()].iter().map(|each| fill("$0,", &[stream(each)]));
    let given: TokenStream = given.collect();
    let names: Vec<String> = computed.iter().map(|(name, _)| name.to_string()).collect();
    let bounds = Some(&function.where_clause[..]).filter(|clause| !mentions(clause, &names)).unwrap_or_default();
    let values = computed.iter().map(|(_, expression)| {
        let parts = [given.clone(), stream(expression), arguments.clone(), stream(bounds)];
        fill(", { const fn __rutile_extent<$0>() -> i32 $3 { const { $1 } } __rutile_extent::<$2>() }", &parts)
    });
    fill("__rutile_kernel::<$0 $1>()", &[arguments.clone(), values.collect()])
}

/// A type with its arithmetic spelled as it was written, unless that has brackets or commas, at which hosts split it.
fn as_written(kind: &[TokenTree], generics: &Generics) -> Tokens {
    let is_plain = |expression: &Tokens| !stream(expression).to_string().contains(['<', '>', ',', '[', '{']);
    let each = kind.iter().map(|token| {
        match generics.computed.iter().find(|(name, value)| is_word(token, &name.to_string()) && is_plain(value)) {
            Some((_, expression)) => expression.clone(),
            None => vec![within(token, |content| as_written(content, generics))],
        }
    });
    each.flatten().collect()
}

/// What only the source text says about a kernel, as JSON.
fn description(function: &Function, suffix: &str, track: &str, identity: &str, instance: &str) -> String {
    let text = |tokens: &[TokenTree]| json(&stream(tokens).to_string());
    let generics =
        function.generics.parameters.iter().map(|g| {
            format!("[{},{}]", json(&g.name.to_string()), g.constant.as_deref().map_or("null".to_owned(), text))
        });
    let spelled = |p: &Parameter| format!("[{},{}]", json(&p.name), text(&as_written(&p.kind, &function.generics)));
    let parameters = function.parameters.iter().map(spelled);
    let span = function.name.span();
    format!(
        r#"{{"name":{},"identity":{},"instance":{},"location":[{},{},{}],"unsafe":{},"generics":[{}],"parameters":[{}],{track}}}"#,
        json(
            format!("{}{suffix}", function.name).trim_start_matches("r#").trim_start_matches(crate::launchers::PREFIX)
        ),
        json(identity),
        json(instance),
        json(&span.file()),
        span.line(),
        span.column(),
        function.is_unsafe,
        generics.collect::<Vec<_>>().join(","),
        parameters.collect::<Vec<_>>().join(","),
    )
}
