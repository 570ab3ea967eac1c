//! Printing and assertions.

use crate::dims::Dims;
use crate::element::ElementType;
use crate::modes::Token;
use crate::tile::{Tile, element_at};
use ::core::fmt::{Arguments, Debug};

/// The most elements of a tile that a print fetches. The host shows their first 128 bytes, and marks the cut.
const FETCHED: usize = 33;

pub fn print(arguments: Arguments<'_>) {
    std::print!("{arguments}");
}

/// What `cuda_tile_print!` can show.
pub trait Printable {
    fn printable(self) -> impl Shown;
}

pub trait Shown {
    fn shown(&self) -> impl Debug;
}

struct One<E>(E);
struct Several<T>([T; FETCHED], usize);

impl<E: ElementType> Printable for E {
    fn printable(self) -> impl Shown {
        One(self.cast::<E::Printed>())
    }
}

impl<T: Debug + Copy> Shown for One<T> {
    fn shown(&self) -> impl Debug {
        self.0
    }
}

impl<E: ElementType, S: Dims> Printable for Tile<E, S> {
    fn printable(self) -> impl Shown {
        let [a, b, c, d, e, f] = S::EXTENTS;
        let mut several = Several([E::Printed::ZERO; FETCHED], FETCHED.min((a * b * c * d * e * f) as usize));
        for position in 0..several.1 {
            several.0[position] = element_at(self, position as i32).cast();
        }
        several
    }
}

impl<T: Debug> Shown for Several<T> {
    fn shown(&self) -> impl Debug {
        &self.0[..self.1]
    }
}

/// Prints a tile in the place of the `{}` or `%` in `format`, which must be a literal.
pub fn print_tko<E: ElementType, S: Dims>(format: &str, tile: Tile<E, S>, _token: Option<Token>) -> Token {
    let (before, after) = format.split_once("{}").or_else(|| format.split_once('%')).unwrap_or((format, ""));
    print(format_args!("{before}{:?}{after}", tile.printable().shown()));
    Token
}

/// Panics if the condition is false.
#[macro_export]
macro_rules! cuda_tile_assert {
    ($condition:expr, $message:literal $(,)?) => {
        ::core::assert!($condition, "{}", $message)
    };
}
