//! Attributes and macros for kernels. `cuda_device` re-exports them.
//!
//! The crate has no dependencies, so that a lone kernel file compiles offline.

mod assembly;
mod command_line;
mod computed;
mod device_copy;
mod each;
mod entries;
mod export;
mod extents;
mod function;
mod host;
mod host_module;
mod host_parameters;
mod items;
mod kernel;
mod kernel_struct;
mod launchers;
mod manual_launch;
mod prebuilt;
mod printf;
mod shapes;
mod tokens;
mod unroll;

use proc_macro::TokenStream;
use tokens::Error;

/// Makes a function a GPU entry point. It stays callable from device code.
#[proc_macro_attribute]
pub fn kernel(options: TokenStream, item: TokenStream) -> TokenStream {
    kernel::expand(options, item.clone()).unwrap_or_else(|error| error.beside(item))
}

/// `#[launch_bounds(max_threads[, min_blocks])]`: limits the threads in a block.
#[proc_macro_attribute]
pub fn launch_bounds(options: TokenStream, item: TokenStream) -> TokenStream {
    kernel::configure("launch_bounds", options, item.clone()).unwrap_or_else(|error| error.beside(item))
}

/// `#[launch_contract(domain = 1, block = (256, 1, 1), ..)]`: the launches that a kernel accepts.
#[proc_macro_attribute]
pub fn launch_contract(options: TokenStream, item: TokenStream) -> TokenStream {
    kernel::configure("launch_contract", options, item.clone()).unwrap_or_else(|error| error.beside(item))
}

/// `#[cluster_launch(x[, y[, z]])]`: runs the blocks in clusters of this shape.
#[proc_macro_attribute]
pub fn cluster_launch(options: TokenStream, item: TokenStream) -> TokenStream {
    kernel::configure("cluster_launch", options, item.clone()).unwrap_or_else(|error| error.beside(item))
}

/// Runs all blocks at once, so that they can wait for each other.
#[proc_macro_attribute]
pub fn cooperative_launch(options: TokenStream, item: TokenStream) -> TokenStream {
    kernel::configure("cooperative_launch", options, item.clone()).unwrap_or_else(|error| error.beside(item))
}

/// Inline PTX: `ptx_asm!("add.u32 %0, %1, %2;", out("=r") sum, in("r") a, in("r") b)`.
#[proc_macro]
pub fn ptx_asm(input: TokenStream) -> TokenStream {
    assembly::expand(input).unwrap_or_else(|error| error.beside(TokenStream::new()))
}

/// Writes the members of a family of items, for `cuda_device` itself.
#[doc(hidden)]
#[proc_macro]
pub fn each(input: TokenStream) -> TokenStream {
    each::expand(input).unwrap_or_else(|error| error.beside(TokenStream::new()))
}

/// Marks a module of Tile kernels, and lets it write shapes as arrays.
#[proc_macro_attribute]
pub fn module(_options: TokenStream, item: TokenStream) -> TokenStream {
    shapes::expand(item).unwrap_or_else(|error| error.beside(TokenStream::new()))
}

/// Makes a function a Tile kernel.
#[proc_macro_attribute]
pub fn entry(options: TokenStream, item: TokenStream) -> TokenStream {
    kernel::expand_tile(options, item.clone()).unwrap_or_else(|error| error.beside(item))
}

/// In cutile-rs, declares a function of a library that is compiled to NVIDIA's Tile IR. Rutile refuses it.
#[proc_macro_attribute]
pub fn foreign(_options: TokenStream, _item: TokenStream) -> TokenStream {
    let message = "Rutile cannot call a library of Tile IR, which only NVIDIA's compiler can link; \
        write the function in Rust";
    Error::new(proc_macro::Span::call_site(), message).beside(TokenStream::new())
}

/// Prints once for each block. Each `{}` takes a scalar or a tile.
#[proc_macro]
pub fn cuda_tile_print(input: TokenStream) -> TokenStream {
    printf::expand_tile(input).unwrap_or_else(|error| error.beside(TokenStream::new()))
}

/// Marks a device helper. Any function that a kernel reaches is device code, with or without it.
///
/// Its loops may then have `#[unroll]`, and `rutile build --export` can give it to CUDA C++. On an `extern` block,
/// `#[device(ptx = "file.ptx")]` names the PTX that defines its functions.
#[proc_macro_attribute]
pub fn device(options: TokenStream, item: TokenStream) -> TokenStream {
    let added = [export::expand(item.clone()), export::definitions(options)];
    let added = added.map(|part| part.unwrap_or_else(|error| error.beside(TokenStream::new())));
    [unroll::expand(item)].into_iter().chain(added).collect()
}

macro_rules! hints {
    ($($name:ident),*) => {$(
        /// A hint on a function of a `#[device] extern` block. The compiler reads libdevice itself, so it needs none.
        #[proc_macro_attribute]
        pub fn $name(options: TokenStream, item: TokenStream) -> TokenStream {
            without_options(stringify!($name), options, item)
        }
    )*};
}
hints!(convergent, pure, readonly);

/// Marks a module of kernels. In a crate that has `cuda_core`, it adds `load` and a `LoadedModule` with their launchers.
#[proc_macro_attribute]
pub fn cuda_module(options: TokenStream, item: TokenStream) -> TokenStream {
    without_options(
        "cuda_module",
        options,
        host_module::expand(item.clone()).unwrap_or_else(|error| error.beside(item)),
    )
}

/// `cuda_launch! { kernel: k, stream: s, module: m, config: c, args: [1.0, slice(x), slice_mut(y)] }`. It needs `unsafe`.
#[proc_macro]
pub fn cuda_launch(input: TokenStream) -> TokenStream {
    manual_launch::expand(input, false).unwrap_or_else(|error| error.beside(TokenStream::new()))
}

/// As `cuda_launch!`, with no stream. It gives a lazy operation.
#[proc_macro]
pub fn cuda_launch_async(input: TokenStream) -> TokenStream {
    manual_launch::expand(input, true).unwrap_or_else(|error| error.beside(TokenStream::new()))
}

/// Puts a `static X: ConstantMemory<T>` in constant memory.
#[proc_macro_attribute]
pub fn constant(options: TokenStream, item: TokenStream) -> TokenStream {
    let mut marked = tokens::code(r#"#[unsafe(link_section = ".rutile.constant")]"#);
    marked.extend(item);
    without_options("constant", options, marked)
}

/// Prints with C conversions in braces: `gpu_printf!("{:5d} {:.2f}\n", i, x)`. Gives the argument count.
#[proc_macro]
pub fn gpu_printf(input: TokenStream) -> TokenStream {
    printf::expand(input).unwrap_or_else(|error| error.beside(TokenStream::new()))
}

/// Implements `DeviceCopy` for a struct or union whose fields all have it.
#[proc_macro_derive(DeviceCopy)]
pub fn derive_device_copy(item: TokenStream) -> TokenStream {
    device_copy::expand(item).unwrap_or_else(|error| error.beside(TokenStream::new()))
}

/// Lets a Rust host pass a struct that holds arrays, as a tuple with an argument for each field.
#[proc_macro_derive(KernelStruct)]
pub fn derive_kernel_struct(item: TokenStream) -> TokenStream {
    kernel_struct::expand(item).unwrap_or_else(|error| error.beside(TokenStream::new()))
}

fn without_options(name: &str, options: TokenStream, item: TokenStream) -> TokenStream {
    match options.into_iter().next() {
        Some(token) => Error::new(token.span(), format!("`#[{name}]` takes no options")).beside(item),
        None => item,
    }
}
