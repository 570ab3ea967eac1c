//! Markers that choose how an operation works. Each is a unit struct that is passed by value.

macro_rules! modes {
    ($($(#[$doc:meta])* $module:ident { $($Name:ident),* $(; $($extra:item)*)? })*) => {$(
        $(#[$doc])*
        pub mod $module {
            #[doc(hidden)]
            #[derive(Clone, Copy, PartialEq)]
            pub enum Which { $($Name),* }

            pub trait Mode: Copy {
                #[doc(hidden)]
                const WHICH: Which;
            }

            $(#[derive(Clone, Copy)]
            pub struct $Name;

            impl Mode for $Name {
                const WHICH: Which = Which::$Name;
            })*
            $($($extra)*)?
        }
    )*};
}
pub(crate) use modes;

modes! {
    /// Whether subnormal `f32` values become zero.
    ftz { Enabled, Disabled }
    /// `Approx` and `Full` round to nearest, but for an approximate `f32` division. The last two are for conversions.
    rounding { NearestEven, Zero, PositiveInf, NegativeInf, Approx, Full, NearestAway, NearestIntToZero }
    /// Conversions to integers saturate with either.
    saturating { Enabled, Disabled }
    /// A hint, which never changes a result.
    fast_acc { Enabled, Disabled }
    /// Whether a NaN operand wins.
    nan { Enabled, Disabled }
    /// `Weak` accesses are not atomic.
    ordering {
        Weak, Relaxed, Acquire, Release, AcqRel;
        pub trait LoadMode: Mode {}
        pub trait StoreMode: Mode {}
        pub trait AtomicMode: Mode {}
        impl LoadMode for Weak {}
        impl LoadMode for Relaxed {}
        impl LoadMode for Acquire {}
        impl StoreMode for Weak {}
        impl StoreMode for Relaxed {}
        impl StoreMode for Release {}
        impl AtomicMode for Relaxed {}
        impl AtomicMode for Acquire {}
        impl AtomicMode for Release {}
        impl AtomicMode for AcqRel {}
        pub trait AtomicLoadMode: LoadMode {}
        pub trait AtomicStoreMode: StoreMode {}
        impl<O: LoadMode + AtomicMode> AtomicLoadMode for O {}
        impl<O: StoreMode + AtomicMode> AtomicStoreMode for O {}
        pub use AtomicMode as GlobalAtomicMode;
    }
    scope {
        TileBlock, Device, System;
        pub trait GlobalScope: Mode {}
        impl GlobalScope for Device {}
        impl GlobalScope for System {}
    }
    /// A hint, which never changes a result.
    tma { Enabled, Disabled }
    /// What a load gives past the edge of a tensor. `None` gives zeros.
    padding { None, Zero, NegZero, Nan, PosInf, NegInf }
    predicate { Equal, NotEqual, LessThan, LessThanOrEqual, GreaterThan, GreaterThanOrEqual }
    /// Whether a comparison with NaN is false or true.
    cmp_ordering { Ordered, Unordered }
    /// Promises, which are not used: integers always wrap.
    overflow { None, NoSignedWrap, NoUnsignedWrap, NoWrap }
    atomic { Add, AddF, And, Or, Xor, Max, Min, Umax, Umin, Xchg }
    /// Whether other blocks may use the memory of an `alloca`.
    allocation { Local, Global }
    reverse { Forward, Reverse }
    /// The order of a sort.
    direction { Ascending, Descending }
    signedness { Signed, Unsigned }
}

/// The order of a partition's axes: `Identity`, or an `Array` of the tensor's axes.
pub mod dim_map {
    use crate::dims::{Array, Dims, MAX_RANK};

    pub trait Mode: Copy {
        #[doc(hidden)]
        const ORDER: [i32; MAX_RANK];
    }

    #[derive(Clone, Copy)]
    pub struct Identity;

    impl Mode for Identity {
        const ORDER: [i32; MAX_RANK] = [0, 1, 2, 3, 4, 5];
    }

    impl<I: Dims> Mode for Array<'_, I> {
        const ORDER: [i32; MAX_RANK] = {
            let mut order = Identity::ORDER;
            order.split_at_mut(I::RANK).0.copy_from_slice(I::EXTENTS.split_at(I::RANK).0);
            order
        };
    }
}

/// A hint, which never changes a result.
#[derive(Clone, Copy)]
pub struct Latency<const CYCLES: u32>;

/// A witness of order. Memory operations always keep program order, so it does nothing.
///
/// It is `()`, so a store can both give a token and end a function that returns nothing.
pub type Token = ();
#[allow(non_upper_case_globals)]
pub const Token: Token = ();

pub fn new_token_unordered() -> Token {
    Token
}

pub fn join_tokens(_tokens: &[Token]) -> Token {
    Token
}

/// # Safety
/// `value`, an integer or an address, must be a multiple of `D`. Accesses may be made wider on the strength of it.
pub unsafe fn assume_div_by<T: Copy, const D: i32>(value: T) -> T {
    if !matches!(size_of::<T>(), 4 | 8) || D <= 1 {
        return value;
    }
    // The compiler drops the promise again if this turns out to be a tile's handle.
    crate::element::from_bits(crate::intrinsics::tile_multiple_of(crate::element::to_bits(value), D as u64))
}

macro_rules! unused_promises {
    ($($name:ident<$($N:ident: $kind:ty),*>;)*) => {$(
        /// # Safety
        /// The promise must hold. It is not used.
        pub unsafe fn $name<T, $(const $N: $kind),*>(value: T) -> T {
            value
        }
    )*};
}

unused_promises! {
    assume_bounds_lower<L: i32>;
    assume_bounds_upper<U: i32>;
    assume_bounds<L: i32, U: i32>;
    assume_div_by_every_along<D: i32, EVERY: i32, AXIS: i32>;
    assume_same_elements_1d<A: i32>;
    assume_same_elements_2d<A: i32, B: i32>;
    assume_same_elements_3d<A: i32, B: i32, C: i32>;
    assume_same_elements_4d<A: i32, B: i32, C: i32, D: i32>;
}
