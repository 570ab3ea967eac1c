//! Words for describing a kernel's tuning as types. A generic kernel takes a [`Policy`], and reads its constants.
//!
//! None of these has a value at run time, and the compiler gives them no meaning.

use core::marker::PhantomData;
use cuda_macros::each;

/// Extents that are known at compile time.
pub trait Shape {
    const RANK: usize;
    /// 1 along the axes past the rank.
    const EXTENTS: [usize; 3];
    /// `None` if their product overflows.
    const ELEMENTS: Option<usize> = match Self::EXTENTS {
        [0, _, _] | [_, 0, _] | [_, _, 0] => Some(0),
        [x, y, z] => match x.checked_mul(y) {
            Some(plane) => plane.checked_mul(z),
            None => None,
        },
    };
}

macro_rules! shapes {
    ($($Name:ident<$($N:ident),*> = $rank:literal, $extents:expr;)*) => {$(
        pub enum $Name<$(const $N: usize),*> {}

        impl<$(const $N: usize),*> Shape for $Name<$($N),*> {
            const RANK: usize = $rank;
            const EXTENTS: [usize; 3] = $extents;
        }
    )*};
}

shapes! {
    Shape1<X> = 1, [X, 1, 1];
    Shape2<X, Y> = 2, [X, Y, 1];
    Shape3<X, Y, Z> = 3, [X, Y, Z];
}

/// The order of a tile's elements.
pub trait Layout {}
/// Where a tile lives.
pub trait MemorySpace {}
/// The threads that work together.
pub trait Scope {}
/// Names an operation. Users define their own.
pub trait AtomKind {}

each!((Name, Trait) in [
    (RowMajor, Layout), (ColumnMajor, Layout), (Global, MemorySpace), (Shared, MemorySpace), (Register, MemorySpace),
    (Thread, Scope), (Warp, Scope), (WarpGroup, Scope), (Block, Scope), (Cluster, Scope),
] =>
    pub enum @Name {}
    impl @Trait for @Name {}
);

/// The parts of a [`Tile`].
pub trait TileSpec {
    type Shape: Shape;
    type Layout: Layout;
    type MemorySpace: MemorySpace;
    type Scope: Scope;
}

/// Data that some threads work on together.
pub struct Tile<S, L, M, W>(PhantomData<(S, L, M, W)>);

impl<S: Shape, L: Layout, M: MemorySpace, W: Scope> TileSpec for Tile<S, L, M, W> {
    type Shape = S;
    type Layout = L;
    type MemorySpace = M;
    type Scope = W;
}

/// The parts of an [`Atom`].
pub trait AtomSpec {
    type Kind: AtomKind;
    type Shape: Shape;
    type Scope: Scope;
}

/// The smallest step of a kernel's work.
pub struct Atom<K, S, W>(PhantomData<(K, S, W)>);

impl<K: AtomKind, S: Shape, W: Scope> AtomSpec for Atom<K, S, W> {
    type Kind = K;
    type Shape = S;
    type Scope = W;
}

/// One set of choices.
pub trait Policy {
    const ID: PolicyId;
}

/// Names a [`Policy`] in a way that lasts from one build to the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PolicyId(u64, u64);

impl PolicyId {
    pub const fn new(namespace: u64, value: u64) -> Self {
        Self(namespace, value)
    }

    pub const fn namespace(self) -> u64 {
        self.0
    }

    pub const fn value(self) -> u64 {
        self.1
    }
}
