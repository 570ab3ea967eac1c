//! The operations that the compiler knows. `compiler/tile/ir/lift.py` reads their calls.

use crate::dims::{Dims, MAX_RANK};
use crate::element::ElementType;

/// Stands for a tile. 0 stands for none.
pub type Handle = u64;

/// What a tile's Rust type claims of it.
#[repr(C)]
pub struct Form {
    element: [u8; 12],
    rank: u32,
    extents: [i32; MAX_RANK],
}

impl Form {
    pub const fn new(name: &str, shape: &[i32]) -> Self {
        let (mut element, mut extents) = ([0; 12], [1; MAX_RANK]);
        element.split_at_mut(name.len()).0.copy_from_slice(name.as_bytes());
        extents.split_at_mut(shape.len()).0.copy_from_slice(shape);
        Self { element, rank: shape.len() as u32, extents }
    }
}

pub fn form<E: ElementType, S: Dims>() -> &'static Form {
    &const { Form::new(E::NAME, S::EXTENTS.split_at(S::RANK).0) }
}

/// A function of elements: `extern "C" fn(closure, flags, elements..) -> element`.
pub type Function = *const ();

/// The flag that is set in the one thread that owns an element. Others may compute copies of it. The flag 1 is clear
/// for an element that comes from padding.
pub const OWNER: u32 = 2;

/// How the compiler may treat a function of elements.
pub mod role {
    pub const PLAIN: u32 = 0;
    /// It accesses memory, so it runs once for each element, in program order.
    pub const READS: u32 = 1;
    pub const WRITES: u32 = 2;
    /// The order of its two operands does not matter.
    pub const COMMUTES: u32 = 3;
    /// It widens a product's operand, for tensor cores that cannot take it as it is.
    pub const WIDENS: u32 = 4;
    /// It converts a number to another type, so zero stays zero.
    pub const CONVERTS: u32 = 5;
    /// It is `ElementType::cast`, so the compiler may use other code with the same results.
    pub const CASTS: u32 = 6;
    /// It only loads the element at its address, or only stores one there, so neighbours may share an instruction.
    pub const LOADS: u32 = 7;
    pub const STORES: u32 = 8;
}

/// What a scatter does to the elements that are there.
pub mod write {
    pub const REPLACE: u32 = 0;
    pub const ADD: u32 = 1;
    pub const MAX: u32 = 2;
    pub const MIN: u32 = 3;
}

/// The coordinate of a tile that does not exist.
pub const FAR: u32 = 1 << 30;

intrinsics! {
    safe fn tile_block(axis: u32) -> i32;
    safe fn tile_grid(axis: u32) -> i32;
    safe fn tile_slab(axis: u32) -> i32;
    safe fn tile_checks_indices() -> bool;
    safe fn tile_entry_is_unsafe() -> bool;
    safe fn tile_refuse(message: *const u8, length: usize);
    safe fn tile_warn(message: *const u8, length: usize);
    // The tensor or the `Global` at this address may be written through a tile of pointers.
    safe fn tile_writable(address: *const u8);
    safe fn tile_atomic_scope(scope: u32);
    safe fn tile_splits(parts: i32) -> bool;
    safe fn tile_split_part() -> i32;
    safe fn tile_split_meet();
    safe fn tile_split_leave() -> !;
    safe fn tile_prefetch(address: u64, bytes: i32);
    safe fn tile_alloca(bytes: i64, alignment: i64) -> *mut u8;
    safe fn tile_multiple_of(value: u64, factor: u64) -> u64;

    safe fn tile_typed(form: &Form, tile: Handle) -> Handle;
    safe fn tile_splat(form: &Form, bits: u64) -> Handle;
    safe fn tile_iota(form: &Form) -> Handle;
    safe fn tile_scalar(tile: Handle) -> u64;
    safe fn tile_valid(tile: Handle) -> Handle;
    safe fn tile_map(form: &Form, role: u32, f: Function, closure: *const (), a: Handle, b: Handle, c: Handle, d: Handle) -> Handle;
    safe fn tile_access(form: &Form, role: u32, f: Function, closure: *const (), a: Handle, b: Handle, c: Handle, d: Handle) -> Handle;
    safe fn tile_reshape(form: &Form, tile: Handle) -> Handle;
    safe fn tile_broadcast(form: &Form, tile: Handle) -> Handle;
    safe fn tile_permute(form: &Form, order: &Form, tile: Handle) -> Handle;
    safe fn tile_extract(form: &Form, tile: Handle, i0: i32, i1: i32, i2: i32, i3: i32, i4: i32, i5: i32) -> Handle;
    safe fn tile_cat(form: &Form, axis: i32, a: Handle, b: Handle) -> Handle;
    safe fn tile_flip(axis: i32, tile: Handle) -> Handle;
    safe fn tile_zip(a: Handle, b: Handle, c: Handle, d: Handle, e: Handle, f: Handle) -> Handle;
    safe fn tile_field(form: &Form, start: u32, tile: Handle) -> Handle;
    safe fn tile_on_words(in_place: Function, count: u32) -> Function;
    safe fn tile_sort(form: &Form, axis: i32, key_words: u32, tile: Handle) -> Handle;
    safe fn tile_reduce(role: u32, f: Function, closure: *const (), axis: i32, tile: Handle) -> Handle;
    safe fn tile_scan(reverse: bool, f: Function, closure: *const (), axis: i32, tile: Handle) -> Handle;
    safe fn tile_publish(tile: Handle) -> Handle;
    safe fn tile_fetch(published: Handle, part: i32) -> Handle;
    safe fn tile_mma(f: Function, a: Handle, b: Handle, accumulator: Handle) -> Handle;

    // Along each axis, the first `n` elements exist, and they are `s` elements apart. If `is_boxed`, those are the ones
    // that a tensor with no extent above `FAR` has from its coordinates `c` on.
    unsafe fn tile_load(
        form: &Form, origin: *const u8, n0: i32, n1: i32, n2: i32, n3: i32, n4: i32, n5: i32,
        s0: i64, s1: i64, s2: i64, s3: i64, s4: i64, s5: i64,
        c0: u32, c1: u32, c2: u32, c3: u32, c4: u32, c5: u32, is_boxed: bool, padding: u64, is_chosen: bool
    ) -> Handle;
    unsafe fn tile_store(
        form: &Form, origin: *mut u8, n0: i32, n1: i32, n2: i32, n3: i32, n4: i32, n5: i32,
        s0: i64, s1: i64, s2: i64, s3: i64, s4: i64, s5: i64,
        c0: u32, c1: u32, c2: u32, c3: u32, c4: u32, c5: u32, is_boxed: bool, tile: Handle
    );

    // These start at any element, so along each axis the first `k` of the `n` elements do not exist either. If `is_cut`,
    // the tensor may have elements at the coordinates from `c` on that the window lacks. `f` is null, or combines a value
    // into the element at an address.
    unsafe fn tile_load_at(
        form: &Form, origin: *const u8, n0: i32, n1: i32, n2: i32, n3: i32, n4: i32, n5: i32,
        s0: i64, s1: i64, s2: i64, s3: i64, s4: i64, s5: i64, k0: i32, k1: i32, k2: i32, k3: i32, k4: i32, k5: i32,
        c0: i32, c1: i32, c2: i32, c3: i32, c4: i32, c5: i32, is_cut: bool, padding: u64, is_chosen: bool
    ) -> Handle;
    unsafe fn tile_store_at(
        form: &Form, origin: *mut u8, n0: i32, n1: i32, n2: i32, n3: i32, n4: i32, n5: i32,
        s0: i64, s1: i64, s2: i64, s3: i64, s4: i64, s5: i64, k0: i32, k1: i32, k2: i32, k3: i32, k4: i32, k5: i32,
        write: u32, f: Function, tile: Handle
    );

    // Each tile of indices `i` that is not 0 moves an element by its value times `s`. The element exists only if that
    // value is from `l` up to `h`. `k`, `n` and `s` describe the tile's last axis, as they do above.
    unsafe fn tile_gather(
        form: &Form, origin: *const u8, k: i32, n: i32, s: i64,
        i0: Handle, i1: Handle, i2: Handle, i3: Handle, i4: Handle, i5: Handle,
        l0: i64, l1: i64, l2: i64, l3: i64, l4: i64, l5: i64, h0: i64, h1: i64, h2: i64, h3: i64, h4: i64, h5: i64,
        s0: i64, s1: i64, s2: i64, s3: i64, s4: i64, s5: i64
    ) -> Handle;
    unsafe fn tile_scatter(
        form: &Form, origin: *mut u8, k: i32, n: i32, s: i64,
        i0: Handle, i1: Handle, i2: Handle, i3: Handle, i4: Handle, i5: Handle,
        l0: i64, l1: i64, l2: i64, l3: i64, l4: i64, l5: i64, h0: i64, h1: i64, h2: i64, h3: i64, h4: i64, h5: i64,
        s0: i64, s1: i64, s2: i64, s3: i64, s4: i64, s5: i64, write: u32, f: Function, tile: Handle
    );

    unsafe fn atom_add_bf16(address: *mut u16, value: u16) -> u16;
    safe fn exp2_flushed(x: f32) -> f32;
    safe fn divide_approximately(a: f32, b: f32) -> f32;
}

/// Makes it a compile error to get here, unless `condition` is known to hold.
pub fn require(condition: bool, message: &'static str) {
    if !condition {
        tile_refuse(message.as_ptr(), message.len());
    }
}

/// Has a launch warn, unless `condition` is known to hold. The message completes "kernel `k` ...".
pub fn expect(condition: bool, message: &'static str) {
    if !condition {
        tile_warn(message.as_ptr(), message.len());
    }
}
