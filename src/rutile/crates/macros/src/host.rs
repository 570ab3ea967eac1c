//! What `#[kernel]` adds for a Rust host: a marker type by which the kernel is found, and its launchers.

use crate::command_line;
use crate::function::{Attribute, Function};
use crate::host_parameters::{HostParameter, Kind};
use crate::prebuilt;
use crate::tokens::{Context, Error, Tokens, code, fill, flatten, group, is_punct, is_word, split_commas, stream};
use proc_macro::{Delimiter, Ident, Span, TokenStream, TokenTree};

/// What `#[cuda_module]` puts first among the options of each `#[kernel]`. A list follows, of the suffixes that make the
/// kernel's name into that of another in the module.
pub const MARK: &str = "__in_cuda_module";

/// Gives those suffixes, if the kernel is in a module, and the other options.
pub fn take_mark(options: TokenStream) -> (Option<String>, TokenStream) {
    match options.into_iter().collect::<Tokens>().as_slice() {
        [mark, taken, rest @ ..] if is_word(mark, MARK) => (Some(taken.to_string()), stream(rest)),
        all => (None, stream(all)),
    }
}

/// Whether the crate that is being compiled can name a dependency. Cargo's features cannot say, since they are shared
/// by the whole build. An editor expands macros with no command line, and gets every launcher.
pub fn has_dependency(name: &str) -> bool {
    let dependencies = command_line::values("--extern");
    dependencies.is_empty() || dependencies.iter().any(|each| each.split('=').next() == Some(name))
}

/// The path of what launchers are made of, if the crate has a host.
pub fn home() -> Option<TokenStream> {
    let name = ["cuda_core", "cuda_host"].into_iter().find(|name| cfg!(feature = "host") && has_dependency(name))?;
    Some(code(&format!("::{name}::__private")))
}

pub fn has_async() -> bool {
    cfg!(feature = "async") && has_dependency("cuda_host")
}

pub fn marker_name(kernel: &TokenTree) -> TokenTree {
    let name = format!("__{}_CudaKernel", kernel.to_string().trim_start_matches("r#"));
    // Lints take a name with the user's own span for the user's choice.
    Ident::new(&name, Span::call_site().located_at(kernel.span())).into()
}

pub fn visibility(head: &[TokenTree]) -> TokenStream {
    let head = flatten(head.to_vec());
    let is_public = head.first().is_some_and(|first| is_word(first, "pub"));
    let is_limited = is_public && group(&head[1], Delimiter::Parenthesis).is_some();
    stream(&head[..usize::from(is_public) + usize::from(is_limited)])
}

pub struct Host<'a> {
    function: &'a Function,
    home: TokenStream,
    parameters: Vec<HostParameter>,
    /// The kernel's name, as a part of other names.
    name: String,
}

/// One way to launch. In its texts, `$n` is as for `Host::fill`.
struct Launcher<'a> {
    suffix: &'a str,
    doc: &'a str,
    is_safe: bool,
    /// The parameter that gives the grid and the block.
    geometry: &'a str,
    error: &'a str,
    /// Its last argument, the kernel's arguments, is added.
    call: &'a str,
}

const PROMISED: Launcher = Launcher {
    suffix: "",
    doc: "Launches the kernel. The caller answers for the grid and the block.",
    is_safe: false,
    geometry: "__config: $0::LaunchConfig,",
    error: "DriverError",
    call: "$0::launch(__stream, <$1 as $0::KernelMarker>::kernel()?, $0::Geometry::Promised(__config),",
};
const CHECKED: Launcher = Launcher {
    suffix: "_checked",
    doc: "Launches the kernel, if it is proven safe for this grid and block.",
    is_safe: true,
    call: "$0::launch(__stream, <$1 as $0::KernelMarker>::kernel()?, $0::Geometry::Checked(__config),",
    ..PROMISED
};
const INFERRED: Launcher = Launcher {
    suffix: "_auto",
    doc: "Launches the kernel with the grid and the block that its arguments call for.",
    geometry: "",
    call: "$0::launch(__stream, <$1 as $0::KernelMarker>::kernel()?, $0::Geometry::Inferred,",
    ..CHECKED
};
const PREPARED: Launcher = Launcher {
    suffix: "",
    doc: "Launches the kernel, if the arguments meet its contract.",
    is_safe: true,
    geometry: "__config: &$0::PreparedLaunch<$1>,",
    error: "LaunchContractError",
    call: "$0::launch_prepared(__stream, __config,",
};

/// A variant of `DynamicSharedMemoryRequirement`. `value` gives that of a contract's key.
fn shared_requirement(value: &dyn Fn(&str) -> Option<TokenStream>) -> TokenStream {
    let alignment = value("dynamic_shared_alignment").unwrap_or_else(|| code("16"));
    match (value("dynamic_shared_range"), value("dynamic_shared").unwrap_or_else(|| code("0"))) {
        (Some(range), _) => {
            fill("Range { min_bytes: $0 .0 as _, max_bytes: $0 .1 as _, min_alignment: $1 as _ }", &[range, alignment])
        }
        (None, bytes) => fill("Exact { bytes: $0 as _, min_alignment: $1 as _ }", &[bytes, alignment]),
    }
}

impl<'a> Host<'a> {
    pub fn of(function: &'a Function) -> Result<Option<Self>, Error> {
        let Some(home) = home() else { return Ok(None) };
        let name = function.name.to_string().trim_start_matches("r#").to_owned();
        let parameters = function.parameters.iter().map(HostParameter::of).collect::<Result<_, _>>()?;
        Ok(Some(Self { function, home, parameters, name }))
    }

    /// `$0` is the host's crate, `$1` the marker, `$2` the generics as declared, `$3` their bounds, `$4` their names and
    /// `$5` the visibility. `more` start at `$6`.
    fn fill(&self, template: &str, more: &[TokenStream]) -> TokenStream {
        let Function { generics, where_clause, head, name, .. } = self.function;
        let list =
            |parts: Vec<TokenStream>| parts.into_iter().map(|part| fill("$0,", &[part])).collect::<TokenStream>();
        let names = list(generics.parameters.iter().map(|generic| generic.name.clone().into()).collect());
        let marker = fill("$0::<$1>", &[marker_name(name).into(), names.clone()]);
        let declared = list(generics.declared.iter().map(|generic| stream(generic)).collect());
        let bounds = split_commas(where_clause.get(1..).unwrap_or_default(), Context::Type);
        let bounds = list(bounds.iter().map(|bound| stream(bound)).collect());
        let parts = [self.home.clone(), marker, declared, bounds, names, visibility(head)];
        fill(template, &parts.into_iter().chain(more.iter().cloned()).collect::<Vec<_>>())
    }

    fn each(&self, template: impl Fn(usize, &HostParameter) -> String) -> TokenStream {
        let filled =
            |(index, parameter): (usize, &HostParameter)| parameter.fill(&template(index, parameter), &self.home);
        self.parameters.iter().enumerate().map(filled).collect()
    }

    /// Under a binder, a false bound is an error only where the launcher is used.
    fn copy_bounds(&self) -> TokenStream {
        self.each(|_, parameter| match parameter.kind {
            Kind::Value => "for<'__any> $1: Copy,".to_owned(),
            Kind::Struct => "$1: '__s,".to_owned(),
            _ => String::new(),
        })
    }

    /// What follows `Kernel::new(..)`.
    pub fn keyed(&self) -> TokenStream {
        self.fill(".keyed($0::type_key::<$1>)", &[])
    }

    pub fn declaration(&self, value: TokenStream) -> TokenStream {
        let members = prebuilt::marker_members(self.function, &marker_name(&self.function.name).to_string());
        let item = "unsafe impl<$2> $0::KernelMarker for $1 where $3 {
            const DECLARATION: &'static $0::Declaration = &$6; $7
        } $8";
        self.fill(item, &[value, self.fill(&members, &[]), prebuilt::carried(self.function, &self.home.to_string())])
    }

    /// The calls that add to a `LaunchContractSpec` what only some kernels declare.
    fn further_requirements(&self, value: &dyn Fn(&str) -> Option<TokenStream>) -> TokenStream {
        let attribute = |name| crate::kernel::configuration(self.function, name).ok().flatten();
        let cluster = attribute("cluster_launch").map(|cluster| {
            let sizes = split_commas(&cluster.options, Context::Expression).into_iter().map(|size| stream(&size));
            fill(".with_cluster(($0, $1, $2))", &Vec::from_iter(sizes.chain([code("1"), code("1"), code("1")])))
        });
        let least = value("min_compute_capability");
        let calls = [
            cluster,
            attribute("cooperative_launch").map(|_| code(".with_cooperative()")),
            least.map(|least| fill(".with_min_compute_capability($0 .0 as u32, $0 .1 as u32)", &[least])),
            value("coordinates").map(|_| code(".with_u32_coordinates()")),
        ];
        calls.into_iter().flatten().collect()
    }

    pub fn items(&self, contract: Option<&Attribute>, bounds: Option<&Attribute>, taken: Option<&str>) -> TokenStream {
        let keys = contract.map(|contract| split_commas(&contract.options, Context::Expression));
        let value = |key: &str| {
            keys.as_ref()?
                .iter()
                .find(|each| is_word(&each[0], key))
                .map(|each| stream(each.get(2..).unwrap_or_default()))
        };
        let domain = value("domain").map(|domain| domain.to_string()).filter(|domain| ["2", "3"].contains(&&**domain));
        let (mut items, domain) = (self.marker(), domain.as_deref().unwrap_or("1"));
        if keys.is_some() {
            let most = bounds.and_then(|bounds| split_commas(&bounds.options, Context::Expression).into_iter().next());
            let block = match value("block") {
                Some(block) => fill("Exact($0)", &[block]),
                None => fill("MaxThreads($0)", &[most.map_or_else(|| code("1024"), |most| stream(&most))]),
            };
            let item = format!(
                "impl<$2> $0::KernelLaunchContract for $1 where $3 {{
                    type Config = $0::LaunchConfig{domain}D;
                    #[allow(clippy::unnecessary_cast)]
                    const SPEC: $0::LaunchContractSpec = $0::LaunchContractSpec::new(
                        {:?}, $0::BlockRequirement::$6, $0::DynamicSharedMemoryRequirement::$7,
                    )$8;
                }}",
                self.name
            );
            items.push(self.fill(&item, &[block, shared_requirement(&value), self.further_requirements(&value)]));
        }
        if let Some(taken) = taken {
            // The launchers that cuda-oxide lacks make way for kernels with their names.
            let unless_taken = |launcher: &Launcher| match taken.contains(&format!("{:?}", launcher.suffix)) {
                true => TokenStream::new(),
                false => self.methods(launcher, false),
            };
            let methods = match keys {
                Some(_) => [
                    self.preparers(domain),
                    self.methods(&PREPARED, true),
                    self.methods(&Launcher { suffix: "_unchecked", ..PROMISED }, true),
                ],
                None => [self.methods(&PROMISED, true), unless_taken(&CHECKED), TokenStream::new()],
            };
            items.push(fill("impl LoadedModule { $0 $1 }", &[methods.into_iter().collect(), unless_taken(&INFERRED)]));
        }
        items.into_iter().map(|item| fill("#[allow(warnings, clippy::all, clippy::pedantic)] $0", &[item])).collect()
    }

    fn marker(&self) -> Vec<TokenStream> {
        let (name, generics) = (&self.name, &self.function.generics.parameters);
        let declared = generics.iter().map(|generic| match &generic.constant {
            Some(kind) => fill("const $0: $1,", &[generic.name.clone().into(), stream(kind)]),
            None => fill("$0: ?Sized,", &[generic.name.clone().into()]),
        });
        let types = generics.iter().filter(|generic| generic.constant.is_none());
        let held = types.map(|generic| fill("*const $0,", &[generic.name.clone().into()]));
        let parts = [marker_name(&self.function.name).into(), declared.collect(), held.collect()];
        let mut items =
            vec![self.fill("#[doc(hidden)] $5 struct $6<$7>(::core::marker::PhantomData<fn() -> ($8)>);", &parts)];
        let names = if generics.is_empty() {
            vec![format!("impl<$2> $0::CudaKernel for $1 where $3 {{ const PTX_NAME: &'static str = {name:?}; }}")]
        } else {
            let body = format!("-> &'static str {{ $0::instance_symbol::<$1>({name:?}) }}");
            vec![
                format!("impl<$2> $0::GenericCudaKernel for $1 where $3 {{ fn ptx_name() {body} }}"),
                format!(
                    "/// The name of an instance's entry in PTX.\n$5 fn {name}_ptx_name<$2>() {}",
                    body.replace(" {", " where $3 {")
                ),
            ]
        };
        items.extend(names.iter().map(|item| self.fill(item, &[])));

        // For `cuda_launch!`.
        let checks = self.parameters.iter().map(|parameter| parameter.check.clone()).collect();
        let mut manual = self.fill(
            "#[inline] pub unsafe fn launch<'__s>(__stream: &$0::CudaStream, __config: $0::LaunchConfig, $6) -> ::core::result::Result<(), $0::DriverError> where $7 {
                $9
                unsafe { $0::launch(__stream, <Self as $0::KernelMarker>::kernel()?, $0::Geometry::Promised(__config), &$8) }
            }",
            &[self.each(|_, each| each.declared(false)), self.copy_bounds(), self.arguments(), checks],
        );
        if has_async() {
            manual.extend(self.fill(
                "#[inline] pub unsafe fn lazy<'__a, '__s>(__module: &$0::CudaModule, __config: $0::LaunchConfig, $6) -> ::cuda_host::__private::Lazy<'__a, ()> where $7 { $8 }",
                &[self.each(|_, each| each.declared(true)), self.lazy_bounds(), self.lazy_body(&PROMISED, "__module", false)],
            ));
        }
        items.push(self.fill("impl<$2> $1 where $3 { $6 }", &[manual]));
        items
    }

    fn arguments(&self) -> TokenStream {
        if self.parameters.iter().all(|each| each.kind != Kind::Struct) {
            return fill("[$0]", &[self.each(|_, each| each.argument().to_owned())]);
        }
        let chained = self.each(|_, each| match each.kind {
            Kind::Struct => format!(".chain({})", each.argument()),
            _ => format!(".chain([{}])", each.argument()),
        });
        fill("::core::iter::empty() $0 .collect::<::std::vec::Vec<_>>()", &[chained])
    }

    fn preparers(&self, domain: &str) -> TokenStream {
        let name = &self.name;
        let types = self.function.generics.parameters.iter().filter(|generic| generic.constant.is_none());
        let samples: TokenStream = types.map(|generic| fill("_: &$0,", &[generic.name.clone().into()])).collect();
        let rest = format!(
            "__config: $0::LaunchConfig{domain}D) -> ::core::result::Result<$0::PreparedLaunch<$1>, $0::LaunchContractError> where $3 {{
                $0::prepare(self.as_cuda_module().context(), __config.into())
            }}"
        );
        let mut methods = format!(
            "/// Checks a grid and a block against the kernel's contract.\n#[inline] $5 fn prepare_{name}<$2>(&self, {rest}"
        );
        if !samples.is_empty() {
            methods += &format!(
                "/// The same, with the type parameters taken from values.\n$5 fn prepare_{name}_for<$2>(&self, $6 {rest}"
            );
        }
        self.fill(&methods, &[samples])
    }

    fn methods(&self, launcher: &Launcher, has_lazy_forms: bool) -> TokenStream {
        let Launcher { suffix, doc, geometry, error, call, .. } = launcher;
        let safety = if launcher.is_safe && !self.function.is_unsafe { "" } else { "unsafe" };
        // An inline launcher is compiled only if it is used, so only then does the build need its kernel.
        let start = |form: &str| format!("#[doc = {doc:?}] #[inline] $5 {safety} fn r#{}{form}{suffix}", self.name);
        let method = format!(
            "{}<'__s, $2>(&self, __stream: &$0::CudaStream, {geometry} $6) -> ::core::result::Result<(), $0::{error}> where $3 $7 {{
                unsafe {{ {call} &$8) }}
            }}",
            start("")
        );
        let mut methods =
            self.fill(&method, &[self.each(|_, each| each.declared(false)), self.copy_bounds(), self.arguments()]);
        if !has_lazy_forms || !has_async() {
            return methods;
        }
        let lazy = |form: &str, is_owned: bool, buffers: TokenStream, declared: TokenStream, output: TokenStream| {
            let method = format!(
                "{}<'__a, '__s, $2 $6>(&self, {geometry} $7) -> ::core::result::Result<::cuda_host::__private::Lazy<'__a, $8>, $0::{error}> where $3 $9 {{ Ok({{ $10 }}) }}",
                start(form)
            );
            let body = self.lazy_body(launcher, "self.as_cuda_module()", is_owned);
            self.fill(&method, &[buffers, declared, output, self.lazy_bounds(), body])
        };
        methods.extend(lazy("_async", false, TokenStream::new(), self.each(|_, each| each.declared(true)), code("()")));
        if self
            .parameters
            .iter()
            .all(|each| matches!(each.kind, Kind::Value | Kind::Slice | Kind::SliceMut | Kind::Rows))
        {
            let owned = |index: usize, each: &HostParameter| match each.kind {
                Kind::Value => String::new(),
                Kind::Rows => format!("$2::RowWidthOwned<__B{index}>,"),
                _ => format!("__B{index},"),
            };
            let buffers = self.each(|index, each| match each.kind {
                Kind::Value => String::new(),
                Kind::Slice => format!("__B{index}: $2::KernelSliceArg<$1> + Send + '__a,"),
                _ => format!("__B{index}: $2::KernelSliceArgMut<$1> + Send + '__a,"),
            });
            let declared = self.each(|index, each| {
                if each.kind == Kind::Value { each.declared(true) } else { format!("mut $0: {}", owned(index, each)) }
            });
            methods.extend(lazy("_async_owned", true, buffers, declared, tuple(self.each(owned))));
        }
        methods
    }

    fn lazy_bounds(&self) -> TokenStream {
        let types = self.function.generics.parameters.iter().filter(|generic| generic.constant.is_none());
        let outliving = types.map(|generic| fill("$0: '__a,", &[generic.name.clone().into()]));
        let sent = self.each(|_, each| match each.kind {
            Kind::Value | Kind::Struct => "$1: '__a,".to_owned(),
            Kind::Rows | Kind::Matrix | Kind::MatrixMut => "for<'__any> $1: Send + Sync,".to_owned(),
            _ => String::new(),
        });
        outliving.chain([self.copy_bounds(), sent]).collect()
    }

    /// Values may be raw pointers, which are sent as the plain numbers that they are to a host.
    fn lazy_body(&self, launcher: &Launcher, module: &str, is_owned: bool) -> TokenStream {
        let is_value = |each: &HostParameter| each.kind == Kind::Value;
        let packed = self.each(|_, each| {
            if is_value(each) { "let $0 = ::cuda_host::__private::Sent::new($0);" } else { "" }.to_owned()
        });
        let lent = self.each(|_, each| {
            let binding = match each.kind {
                Kind::Value => "let $0 = unsafe { $0.get() };",
                Kind::Slice if is_owned => "let $0 = &$0;",
                Kind::SliceMut if is_owned => "let $0 = &mut $0;",
                Kind::Rows if is_owned => "let $0 = $0.borrowed::<$1>();",
                _ => "",
            };
            binding.to_owned()
        });
        let output = tuple(self.each(|_, each| if is_owned && !is_value(each) { "$0," } else { "" }.to_owned()));
        let borrowed = if launcher.error == PREPARED.error { "let __config = &__config;" } else { "" };
        let body = format!(
            "let __config = __config.clone(); $6
            ::cuda_host::__private::lazy({module}, move |__stream| {{
                {{ {borrowed} $7 unsafe {{ {} &$8) }}?; }}
                Ok($9)
            }})",
            launcher.call
        );
        self.fill(&body, &[packed, lent, self.arguments(), output])
    }
}

/// Of a list in which a comma ends each item. One item stands for itself.
fn tuple(list: TokenStream) -> TokenStream {
    let mut tokens: Tokens = list.into_iter().collect();
    tokens.pop_if(|last| is_punct(last, ','));
    fill("($0)", &[stream(&tokens)])
}
