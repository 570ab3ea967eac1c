//! `#[cuda_module]`: adds a `LoadedModule` to a module and to those inside it. Each `#[kernel]` adds its own launchers.

use crate::function::{Attribute, split_attributes};
use crate::host::{MARK, has_async, home, visibility};
use crate::host_parameters::split_path;
use crate::tokens::{Error, Tokens, code, fill, flatten, group, is_punct, is_word, split_colon, stream};
use proc_macro::{Delimiter, Group, Span, TokenStream, TokenTree};

const ALLOW: &str = "#[allow(warnings, clippy::all, clippy::pedantic)]";

pub fn expand(item: TokenStream) -> Result<TokenStream, Error> {
    let Some(home) = home() else { return Ok(item) };
    let mut tokens = flatten(item);
    let is_module = tokens.len() >= 3 && is_word(&tokens[tokens.len() - 3], "mod");
    let body = tokens.pop().filter(|body| is_module && group(body, Delimiter::Brace).is_some());
    let body = body.ok_or_else(|| Error::new(Span::call_site(), "`#[cuda_module]` goes on a `mod name { .. }`"))?;
    tokens.push(extended(&body, &home, true).unwrap_or(body));
    Ok(stream(&tokens))
}

/// `None` for an inner module that has nothing for the host.
fn extended(body: &TokenTree, home: &TokenStream, is_root: bool) -> Option<TokenTree> {
    let mut tokens = group(body, Delimiter::Brace)?;
    let (mut added, mut is_needed) = (TokenStream::new(), is_root);
    let kernels: Vec<_> = (0..tokens.len()).filter_map(|index| kernel_name(&tokens[index..])).collect();
    for index in 0..tokens.len() {
        let (attributes, rest) = split_attributes(&tokens[index..]);
        if let Some(name) = kernel_name(&tokens[index..]) {
            let taken: Vec<_> = kernels.iter().filter_map(|other| other.strip_prefix(&name)).collect();
            let parts = [stream(&attributes[0].path), stream(&attributes[0].options)];
            let mut marked = Group::new(Delimiter::Bracket, fill(&format!("$0({MARK} {taken:?} $1)"), &parts));
            marked.set_span(tokens[index + 1].span());
            (tokens[index + 1], is_needed) = (marked.into(), true);
        } else if attributes.iter().any(|attribute| attribute.name() == "constant")
            && !(index > 1 && is_punct(&tokens[index - 2], '#'))
        {
            added.extend(setters(&attributes, rest, home));
            is_needed = true;
        } else if index > 1
            && is_word(&tokens[index - 2], "mod")
            && let Some(inner) = extended(&tokens[index], home, false)
        {
            (tokens[index], is_needed) = (inner, true);
        }
    }
    let parts = [stream(&tokens), added, loaders(home, is_root)];
    let mut whole = Group::new(Delimiter::Brace, parts.into_iter().collect());
    whole.set_span(body.span());
    is_needed.then(|| whole.into())
}

/// If `tokens` start with `#[kernel]`.
fn kernel_name(tokens: &[TokenTree]) -> Option<String> {
    let (attributes, rest) = split_attributes(tokens);
    attributes.first().filter(|attribute| attribute.name() == "kernel")?;
    let name = flatten(rest.iter().skip_while(|token| !is_word(token, "fn")).nth(1).cloned()).pop();
    Some(name.map(|name| name.to_string().trim_start_matches("r#").to_owned()).unwrap_or_default())
}

fn loaders(home: &TokenStream, is_root: bool) -> TokenStream {
    let result = "::core::result::Result<LoadedModule, $0::DriverError>";
    let mut items = format!(
        "/// Launches the kernels of this module.
        #[derive(Clone, Debug)] {ALLOW} pub struct LoadedModule($0::Arc<$0::CudaModule>);
        {ALLOW} impl LoadedModule {{
            /// The module that it came from.
            pub fn as_cuda_module(&self) -> &$0::Arc<$0::CudaModule> {{ &self.0 }}
        }}"
    );
    items += &if is_root {
        format!(
            "/// Gives the launchers. Each kernel is loaded when it is first launched.
            {ALLOW} pub fn load(context: &$0::Arc<$0::CudaContext>) -> {result} {{
                $0::CudaModule::embedded(context, None).map(LoadedModule)
            }}
            /// As `load`, if the executable has the kernels of the package `name`.
            {ALLOW} pub fn load_named(context: &$0::Arc<$0::CudaContext>, name: &str) -> {result} {{
                $0::CudaModule::embedded(context, Some(name)).map(LoadedModule)
            }}
            /// Gives the launchers, from a module of this executable's kernels.
            {ALLOW} pub fn from_module(module: $0::Arc<$0::CudaModule>) -> {result} {{
                module.require_embedded().map(LoadedModule)
            }}"
        )
    } else {
        format!(
            "{ALLOW} impl LoadedModule {{
                /// Gives the launchers of this module, from those of the module around it.
                pub fn from_parent(parent: &super::LoadedModule) -> {result} {{ Ok(Self(parent.as_cuda_module().clone())) }}
            }}"
        )
    };
    if is_root && has_async() {
        let result = "::core::result::Result<LoadedModule, ::cuda_host::__private::DeviceError>";
        items += &format!(
            "/// As `load`, on one of the devices of lazy operations.
            {ALLOW} pub fn load_async(device: usize) -> {result} {{
                ::cuda_host::__private::embedded_on(device, None).map(LoadedModule)
            }}
            /// As `load_named`, on one of the devices of lazy operations.
            {ALLOW} pub fn load_async_named(device: usize, name: &str) -> {result} {{
                ::cuda_host::__private::embedded_on(device, Some(name)).map(LoadedModule)
            }}"
        );
    }
    fill(&items, std::slice::from_ref(home))
}

/// For `static NAME: ConstantMemory<T> = ..`, which is at the start of `item`.
fn setters(attributes: &[Attribute], item: &[TokenTree], home: &TokenStream) -> Option<TokenStream> {
    let head: Tokens = item.iter().take_while(|token| !is_punct(token, '=')).cloned().collect();
    let (declared, kind) = split_colon(&head)?;
    let (name, (_, arguments)) = (declared.last()?, split_path(&flatten(kind.to_vec())));
    let conditions = attributes.iter().filter(|attribute| attribute.name() == "cfg");
    let conditions = conditions.map(|attribute| fill("#[$0]", &[stream(&attribute.inside)])).collect();
    let (path, lower) = (format!("::{name}"), name.to_string().to_lowercase());
    let result = "::core::result::Result<(), $0::DriverError>";
    let call = |start: &str| {
        format!(
            "let _: &::cuda_device::ConstantMemory<$1> = &$4;
            unsafe {{ $0::{start}, ::core::concat!(::core::module_path!(), {path:?}), value) }}"
        )
    };
    let methods = format!(
        "$2 {ALLOW} impl LoadedModule {{
            /// Sets the constant for later launches on the stream's device, once the earlier ones have ended.
            $3 fn set_{lower}(&self, stream: &$0::CudaStream, value: &$1) -> {result} {{ {} }}
            /// The same, on the module's device.
            $3 fn set_{lower}_blocking(&self, value: &$1) -> {result} {{ {} }}
        }}",
        call("set_constant_on(stream"),
        call("set_constant(self.0.context()")
    );
    let public = Some(visibility(declared)).filter(|given| !given.is_empty()).unwrap_or_else(|| code("pub"));
    Some(fill(&methods, &[home.clone(), stream(arguments.first()?), conditions, public, name.clone().into()]))
}
