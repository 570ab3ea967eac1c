//! Reductions, scans and matrix products. The order in which they combine elements is not specified.

use crate::dims::{Dims, Dims2};
use crate::element::{Class, ElementType, is_float, max, min};
use crate::half::f16;
use crate::intrinsics::{self as raw, Function, form, require, role};
use crate::modes::{reverse, signedness};
use crate::nibbles::width;
use crate::tile::{Tile, address_of, call1, call2, call3};

fn add<E: ElementType>(a: E, b: E) -> E {
    widened!(E: a, b => float a + b, integer a.wrapping_add(b))
}

fn multiply<E: ElementType>(a: E, b: E) -> E {
    widened!(E: a, b => float a * b, integer a.wrapping_mul(b))
}

pub(crate) fn reduce_by<E: ElementType, S: Dims, R, F: Fn(E, E) -> E>(
    tile: Tile<E, S>,
    axis: i32,
    role: u32,
    f: F,
) -> Tile<E, R> {
    Tile::new(raw::tile_reduce(role, call2::<E, E, E, F> as Function, address_of(&f), axis, tile.typed()))
}

macro_rules! reductions {
    ($($name:ident $keeping:ident $combine:ident),*) => {$(
        /// Removes the axis. The result may be annotated with any shape that has as many elements.
        pub fn $name<E: ElementType, S: Dims, R: Dims>(tile: Tile<E, S>, axis: i32) -> Tile<E, R> {
            Tile::new(raw::tile_reshape(form::<E, R>(), reduce_by::<E, S, R, _>(tile, axis, role::COMMUTES, $combine).0))
        }

        impl<E: ElementType, const M: i32, const N: i32> Tile<E, Dims2<M, N>> {
            /// Reduces each row to one element.
            pub fn $keeping(self) -> Tile<E, Dims2<M, 1>> {
                $name(self, 1)
            }
        }
    )*};
}
reductions!(reduce_sum row_sum add, reduce_prod row_prod multiply, reduce_max row_max max, reduce_min row_min min);

/// Removes the axis, despite its type: reshape the result. `f` must be associative, and `identity` its identity.
pub fn reduce<E: ElementType, S: Dims, F: Fn(E, E) -> E + Sync>(
    tile: Tile<E, S>,
    axis: i32,
    _identity: E,
    f: F,
) -> Tile<E, S> {
    reduce_by(tile, axis, role::PLAIN, f)
}

/// An inclusive running fold. `f` must be associative, and `identity` its identity.
pub fn scan<E: ElementType, S: Dims, R: reverse::Mode, F: Fn(E, E) -> E + Sync>(
    tile: Tile<E, S>,
    axis: i32,
    _direction: R,
    _identity: E,
    f: F,
) -> Tile<E, S> {
    let reversed = R::WHICH == reverse::Which::Reverse;
    Tile::new(raw::tile_scan(reversed, call2::<E, E, E, F> as Function, address_of(&f), axis, tile.typed()))
}

/// An inclusive running sum.
pub fn scan_sum<E: ElementType, S: Dims, R: reverse::Mode>(
    tile: Tile<E, S>,
    axis: i32,
    direction: R,
    identity: E,
) -> Tile<E, S> {
    scan(tile, axis, direction, identity, add)
}

/// `a · b + accumulator`. `f32` inputs stay `f32`; convert them to `tf32` to use tensor cores.
pub fn mma<E1: ElementType, E2: ElementType, const M: i32, const N: i32, const K: i32>(
    a: Tile<E1, Dims2<M, K>>,
    b: Tile<E1, Dims2<K, N>>,
    accumulator: Tile<E2, Dims2<M, N>>,
) -> Tile<E2, Dims2<M, N>> {
    mmaf(a, b, accumulator)
}

/// As [`mma`], for rank 2, or rank 3 with a leading batch axis.
pub fn mmaf<EI: ElementType, EO: ElementType, A: Dims, B: Dims, C: Dims>(
    a: Tile<EI, A>,
    b: Tile<EI, B>,
    accumulator: Tile<EO, C>,
) -> Tile<EO, C> {
    require(
        is_float::<EI>() == is_float::<EO>(),
        "a matrix product's inputs and accumulator are all floats or all integers",
    );
    if const { matches!(EO::CLASS, Class::F32) } {
        // A narrower accumulator is rounded once for each product. Every 8-bit float but the scales is an `f16`.
        let wide = accumulator.cast::<f32>();
        if const { size_of::<EI>() == 1 && !crate::element::is_scale::<EI>() } {
            return product(as_f16(a), as_f16(b), wide).cast();
        }
        return product(a, b, wide).cast();
    }
    product(a, b, accumulator)
}

/// As [`mmaf`], for 8-bit integers whose bits are read with the given signedness.
pub fn mmai<EA: ElementType, EB: ElementType, A: Dims, B: Dims, C: Dims, SA: signedness::Mode, SB: signedness::Mode>(
    a: Tile<EA, A>,
    b: Tile<EB, B>,
    accumulator: Tile<i32, C>,
    _first: SA,
    _second: SB,
) -> Tile<i32, C> {
    use signedness::Which::{Signed, Unsigned};
    require(const { width::<EA>() == 8 && width::<EB>() == 8 }, "`mmai` takes 8-bit integers");
    match const { (SA::WHICH, SB::WHICH) } {
        (Signed, Signed) => product(a.cast::<i8>(), b.cast::<i8>(), accumulator),
        (Signed, Unsigned) => product(a.cast::<i8>(), b.cast::<u8>(), accumulator),
        (Unsigned, Signed) => product(a.cast::<u8>(), b.cast::<i8>(), accumulator),
        (Unsigned, Unsigned) => product(a.cast::<u8>(), b.cast::<u8>(), accumulator),
    }
}

fn as_f16<E: ElementType, S: Dims>(tile: Tile<E, S>) -> Tile<f16, S> {
    fn function<E: ElementType, F: Fn(E) -> f16>(_: F) -> Function {
        call1::<E, f16, F> as Function
    }
    Tile::new(raw::tile_map(
        form::<f16, S>(),
        role::WIDENS,
        function(E::cast),
        ::core::ptr::null(),
        tile.typed(),
        0,
        0,
        0,
    ))
}

fn product<EA: ElementType, EB: ElementType, EO: ElementType, A: Dims, B: Dims, C: Dims>(
    a: Tile<EA, A>,
    b: Tile<EB, B>,
    accumulator: Tile<EO, C>,
) -> Tile<EO, C> {
    fn function<EA: ElementType, EB: ElementType, EO: ElementType, F: Fn(EA, EB, EO) -> EO>(_: F) -> Function {
        call3::<EA, EB, EO, EO, F> as Function
    }
    // What the product is made of where there are no tensor cores for it.
    let step = function(|a: EA, b: EB, c: EO| -> EO {
        widened!(EO: a, b, c => float a.mul_add(b, c), integer a.wrapping_mul(b).wrapping_add(c))
    });
    Tile::new(raw::tile_mma(step, a.typed(), b.typed(), accumulator.typed()))
}
