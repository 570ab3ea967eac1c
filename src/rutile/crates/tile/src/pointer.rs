//! Tiles of addresses: gathers, scatters and atomics. Only an `unsafe fn` entry may access memory through them.

use crate::atomics::{self, atomically};
use crate::dims::{Dims, Dims0, Shape};
use crate::element::{ElementType, is_float, same_bits, same_name};
use crate::intrinsics::{self as raw, Function, OWNER, form, require, role};
use crate::modes::{Latency, Token, allocation, atomic, ordering, scope};
use crate::tile::{Tile, map2, splat, tile_to_scalar};
use ::core::marker::PhantomData;
use ::core::sync::atomic::Ordering;

/// The type of an element's address.
pub trait Pointer: Copy {}
impl<E> Pointer for *mut E {}
impl<E> Pointer for *const E {}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct PointerTile<P, S>(Tile<u64, S>, PhantomData<P>);

impl<E: ElementType, S: Dims> PointerTile<*mut E, S> {
    /// Advances by elements.
    pub fn offset(self, count: i32) -> Self {
        self.offset_tile(splat(count))
    }

    /// Advances by elements.
    pub fn offset_tile<I: ElementType>(self, counts: Tile<I, S>) -> Self {
        let moved = map2(self.0, counts, |address, count| {
            address.wrapping_add(count.cast::<u64>().wrapping_mul(size_of::<E>() as u64))
        });
        Self(moved, PhantomData)
    }

    pub fn reshape<R: Dims>(self, shape: Shape<'_, R>) -> PointerTile<*mut E, R> {
        PointerTile(self.0.reshape(shape), PhantomData)
    }

    pub fn broadcast<R: Dims>(self, shape: Shape<'_, R>) -> PointerTile<*mut E, R> {
        PointerTile(self.0.broadcast(shape), PhantomData)
    }
}

pub fn pointer_to_tile<E: ElementType>(pointer: *const E) -> PointerTile<*mut E, Dims0> {
    PointerTile(splat(pointer as u64), PhantomData)
}

/// Gives the block scratch memory for `count` elements. The count and the alignment must be constants.
///
/// # Safety
/// Each element must be written before it is read, and no access may follow the end of the calling scope.
pub unsafe fn alloca<E: ElementType, G: allocation::Mode>(
    count: i64,
    alignment: i64,
    _visibility: G,
) -> PointerTile<*mut E, Dims0> {
    require(
        G::WHICH == allocation::Which::Local,
        "scratch is in the block's shared memory, which other blocks cannot reach; pass a tensor as their workspace",
    );
    let least = if alignment > 0 { align_of::<E>() as i64 } else { alignment };
    pointer_to_tile(raw::tile_alloca(count.saturating_mul(size_of::<E>() as i64), alignment.max(least)).cast::<E>())
}

pub fn tile_to_pointer<E: ElementType>(pointers: PointerTile<*mut E, Dims0>) -> *mut E {
    tile_to_scalar::<u64, u64>(pointers.0) as *mut E
}

pub fn addptr<E: ElementType, S: Dims>(pointers: PointerTile<*mut E, S>, count: i32) -> PointerTile<*mut E, S> {
    pointers.offset(count)
}

pub fn addptr_tile<I: ElementType, E: ElementType, S: Dims>(
    pointers: PointerTile<*mut E, S>,
    counts: Tile<I, S>,
) -> PointerTile<*mut E, S> {
    pointers.offset_tile(counts)
}

pub fn reshape_ptr<E: ElementType, S: Dims, R: Dims>(
    pointers: PointerTile<*mut E, S>,
    shape: Shape<'_, R>,
) -> PointerTile<*mut E, R> {
    pointers.reshape(shape)
}

pub fn broadcast_ptr<E: ElementType, S: Dims, R: Dims>(
    pointers: PointerTile<*mut E, S>,
    shape: Shape<'_, R>,
) -> PointerTile<*mut E, R> {
    pointers.broadcast(shape)
}

pub fn int_to_ptr<I: ElementType, E: ElementType, S: Dims>(addresses: Tile<I, S>) -> PointerTile<*mut E, S> {
    PointerTile(addresses.cast(), PhantomData)
}

pub fn ptr_to_ptr<A: ElementType, B: ElementType, S: Dims>(pointers: PointerTile<*mut A, S>) -> PointerTile<*mut B, S> {
    PointerTile(pointers.0, PhantomData)
}

pub fn ptr_to_int<E: ElementType, S: Dims>(pointers: PointerTile<*mut E, S>) -> Tile<E, S> {
    pointers.0.cast()
}

/// Runs `F(address, first, second)` once for each element whose mask is true. The others give `first`. Its
/// atomics get the scope `C`.
fn access<E: ElementType, S: Dims, C: scope::Mode, F: Fn(*mut E, E, E) -> E>(
    role: u32,
    pointers: PointerTile<*mut E, S>,
    mask: Option<Tile<bool, S>>,
    first: Tile<E, S>,
    second: Tile<E, S>,
    _: F,
) -> Tile<E, S> {
    extern "C" fn call<E: ElementType, C: scope::Mode, F: Fn(*mut E, E, E) -> E>(
        closure: *const F,
        flags: u32,
        address: u64,
        mask: u8,
        first: E::Register,
        second: E::Register,
    ) -> E::Register {
        raw::tile_atomic_scope(C::WHICH as u32);
        if flags & OWNER == 0 || mask == 0 {
            return first;
        }
        same_bits(crate::tile::closure_at(closure)(address as *mut E, same_bits(first), same_bits(second)))
    }
    require(
        raw::tile_entry_is_unsafe(),
        "memory is accessed through pointers here, so the entry must be an `unsafe fn`",
    );
    let (function, mask) = (call::<E, C, F> as Function, mask.unwrap_or_else(|| splat(true)));
    Tile::new(raw::tile_access(
        form::<E, S>(),
        role,
        function,
        ::core::ptr::null(),
        pointers.0.0,
        mask.0,
        first.0,
        second.0,
    ))
}

const fn order<O: ordering::Mode>() -> Ordering {
    match O::WHICH {
        ordering::Which::Acquire => Ordering::Acquire,
        ordering::Which::Release => Ordering::Release,
        ordering::Which::AcqRel => Ordering::AcqRel,
        _ => Ordering::Relaxed,
    }
}

/// A gather. Where the mask is false nothing is read, and the element is the padding, or zero.
pub fn load_ptr_tko<E: ElementType, S: Dims, O: ordering::LoadMode, C: scope::Mode, const CYCLES: u32>(
    pointers: PointerTile<*mut E, S>,
    _ordering: O,
    _scope: Option<C>,
    mask: Option<Tile<bool, S>>,
    padding: Option<E>,
    _token: Option<Token>,
    _latency: Latency<CYCLES>,
) -> (Tile<E, S>, Token) {
    let padding = splat(padding.unwrap_or(E::ZERO));
    let role = match O::WHICH {
        ordering::Which::Weak if const { same_name(E::NAME, "bool") } => role::READS,
        ordering::Which::Weak => role::LOADS,
        _ => role::WRITES,
    };
    let load = |address: *mut E, _, _| match O::WHICH {
        // SAFETY: as in `atomically`.
        ordering::Which::Weak if const { same_name(E::NAME, "bool") } => unsafe { address.cast::<u8>().read() }.cast(),
        ordering::Which::Weak => unsafe { address.read() },
        _ => atomically!(E, address, |cell| cell.load(const { order::<O>() })),
    };
    (access::<E, S, C, _>(role, pointers, mask, padding, padding, load), Token)
}

/// A scatter. Where the mask is false nothing is written.
pub fn store_ptr_tko<E: ElementType, S: Dims, O: ordering::StoreMode, C: scope::Mode, const CYCLES: u32>(
    pointers: PointerTile<*mut E, S>,
    values: Tile<E, S>,
    _ordering: O,
    _scope: Option<C>,
    mask: Option<Tile<bool, S>>,
    _token: Option<Token>,
    _latency: Latency<CYCLES>,
) -> Token {
    let role = if O::WHICH == ordering::Which::Weak { role::STORES } else { role::WRITES };
    access::<E, S, C, _>(role, pointers, mask, values, values, |address: *mut E, value, _| match O::WHICH {
        // SAFETY: as in `atomically`.
        ordering::Which::Weak => (unsafe { address.write(value) }, value).1,
        _ => atomically!(E, address, |cell| (cell.store(same_bits(value), const { order::<O>() }), 0u8).1),
    });
    Token
}

/// Updates each element atomically, and gives the values before.
pub fn atomic_rmw_tko<E: ElementType, S: Dims, A: atomic::Mode, O: ordering::AtomicMode, C: scope::Mode>(
    pointers: PointerTile<*mut E, S>,
    values: Tile<E, S>,
    _operation: A,
    _ordering: O,
    _scope: C,
    mask: Option<Tile<bool, S>>,
    _token: Option<Token>,
) -> (Tile<E, S>, Token) {
    use atomic::Which::*;
    require(
        A::WHICH == Xchg || (A::WHICH == AddF) == is_float::<E>(),
        "floats take `AddF` and `Xchg`, and integers all but `AddF`",
    );
    let update = |address: *mut E, value: E, _| {
        let order = const { order::<O>() };
        match A::WHICH {
            Add => atomically!(E, address, |cell| cell.fetch_add(same_bits(value), order)),
            And => atomically!(E, address, |cell| cell.fetch_and(same_bits(value), order)),
            Or => atomically!(E, address, |cell| cell.fetch_or(same_bits(value), order)),
            Xor => atomically!(E, address, |cell| cell.fetch_xor(same_bits(value), order)),
            Umax => atomically!(E, address, |cell| cell.fetch_max(same_bits(value), order)),
            Umin => atomically!(E, address, |cell| cell.fetch_min(same_bits(value), order)),
            Xchg => atomically!(E, address, |cell| cell.swap(same_bits(value), order)),
            Max => atomics::keep_signed(address, value, true, order),
            Min => atomics::keep_signed(address, value, false, order),
            AddF => atomics::add(address, value, order),
        }
    };
    (access::<E, S, C, _>(role::WRITES, pointers, mask, values, values, update), Token)
}

/// Replaces each element whose bits are the expected ones, and gives the values before.
pub fn atomic_cas_tko<E: ElementType, S: Dims, O: ordering::AtomicMode, C: scope::Mode>(
    pointers: PointerTile<*mut E, S>,
    expected: Tile<E, S>,
    new: Tile<E, S>,
    _ordering: O,
    _scope: C,
    mask: Option<Tile<bool, S>>,
    _token: Option<Token>,
) -> (Tile<E, S>, Token) {
    let exchange = |address, expected, new| atomics::exchange(address, expected, new, const { order::<O>() });
    (access::<E, S, C, _>(role::WRITES, pointers, mask, expected, new, exchange), Token)
}
