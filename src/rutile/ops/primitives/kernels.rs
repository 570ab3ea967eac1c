//! The kernels of the operations on whole arrays: those of `cuda_primitives`, with NumPy's sums, order and bins.
#![forbid(unsafe_code)]
#![allow(dead_code)]

#[path = "../../crates/primitives/src/device/mod.rs"]
mod device;
mod sorts;
mod sums;

use core::marker::PhantomData;
use core::ops::{Add, Sub};
use device::fold::Fold;
use device::keys::{Key, Order};
use device::select::Test;
use device::tiles::Plain;

/// Converts as `as` does.
pub trait Cast<To>: Copy {
    fn cast(self) -> To;
}

pub trait Number: Plain + Cast<f64> + PartialEq + Default {
    /// What leaves every number as it is. For floats that is -0, since 0 + -0 is 0.
    const NEUTRAL: Self;

    fn plus(self, other: Self) -> Self;
    fn minus(self, other: Self) -> Self;
}

macro_rules! casts {
    ($($t:ty),*) => { casts!(@each [$($t),*] $($t),*); };
    (@each $all:tt $($t:ty),*) => {$( casts!(@from $t, $all); )*};
    (@from $t:ty, [$($to:ty),*]) => {
        $(impl Cast<$to> for $t { fn cast(self) -> $to { self as $to } })*
        impl Cast<$t> for bool { fn cast(self) -> $t { u8::from(self) as $t } }
        casts!(@half $t, f16);
        casts!(@half $t, bf16);
    };
    (@half $t:ty, $half:ty) => {
        impl Cast<$t> for $half { fn cast(self) -> $t { self.to_f32() as $t } }
        impl Cast<$half> for $t { fn cast(self) -> $half { <$half>::from_f32(self as f32) } }
    };
}
casts!(u8, u16, u32, u64, i8, i16, i32, i64, f32, f64);

macro_rules! numbers {
    ($($t:ty),* => $zero:expr, $plus:ident, $minus:ident) => {$(
        impl Number for $t {
            const NEUTRAL: Self = $zero;

            fn plus(self, other: Self) -> Self {
                self.$plus(other)
            }

            fn minus(self, other: Self) -> Self {
                self.$minus(other)
            }
        }
    )*};
}
numbers!(u8, u16, u32, u64, i8, i16, i32, i64 => 0, wrapping_add, wrapping_sub);
numbers!(f32, f64 => -0.0, add, sub);

/// Adds as `A`, and gives an `Output`. As in NumPy, a running sum starts at the first element, and any other at 0.
#[derive(Clone, Copy)]
pub struct Sum<A, Output, const RUNNING: bool>(PhantomData<(A, Output)>);

impl<T: Cast<A>, A: Number + Cast<Output>, Output: Copy, const RUNNING: bool> Fold<T> for Sum<A, Output, RUNNING> {
    type Total = A;
    type Output = Output;

    fn identity(&self) -> A {
        if RUNNING { A::NEUTRAL } else { A::default() }
    }

    fn lift(&self, element: T) -> A {
        element.cast()
    }

    fn combine(&self, left: A, right: A) -> A {
        left.plus(right)
    }

    fn finish(&self, total: A) -> Output {
        total.cast()
    }
}

impl<T: Cast<f64>> Cast<[f64; 2]> for T {
    fn cast(self) -> [f64; 2] {
        [Cast::<f64>::cast(self); 2]
    }
}

impl Cast<[f64; 2]> for [f64; 2] {
    fn cast(self) -> Self {
        self
    }
}

/// Finds the least and the greatest number. A NaN makes the greatest infinite.
#[derive(Clone, Copy)]
pub struct Span;

impl<T: Cast<[f64; 2]>> Fold<T> for Span {
    type Total = [f64; 2];
    type Output = [f64; 2];

    fn identity(&self) -> [f64; 2] {
        [f64::INFINITY, f64::NEG_INFINITY]
    }

    fn lift(&self, element: T) -> [f64; 2] {
        let [least, greatest] = element.cast();
        [least, if greatest.is_nan() { f64::INFINITY } else { greatest }]
    }

    fn combine(&self, left: [f64; 2], right: [f64; 2]) -> [f64; 2] {
        [left[0].min(right[0]), left[1].max(right[1])]
    }

    fn finish(&self, total: [f64; 2]) -> [f64; 2] {
        total
    }
}

/// NumPy's order, in which the two zeros are equal, and all NaNs are equal and last. As a test, it compares a pair.
#[derive(Clone, Copy)]
pub struct Ascending;

macro_rules! orders {
    ($($t:ty as $key:ty),* => |$value:ident| $canonical:expr) => {$(
        impl Order<$t> for Ascending {
            type Key = $key;

            fn key(&self, $value: $t) -> $key {
                $canonical
            }
        }
    )*};
}
orders!(u8 as u8, u16 as u16, u32 as u32, u64 as u64, i8 as i8, i16 as i16, i32 as i32, i64 as i64 => |value| value);
orders!(f16 as u16, bf16 as u16, f32 as u32, f64 as u64 => |value| {
    // -0 takes the key of 0, which is the next. Adding 0 would do that too, but may flush subnormals on Vulkan.
    let key = value.to_ordered() as Self::Key;
    if value.is_nan() { Self::Key::MAX } else { key + Self::Key::from(key == Self::Key::MAX / 2) }
});

impl<T> Test<(T, T)> for Ascending
where
    Self: Order<T>,
{
    fn passes(&self, (left, right): (T, T)) -> bool {
        self.key(left).to_ordered() == self.key(right).to_ordered()
    }
}

#[derive(Clone, Copy)]
pub struct NonZero;

impl<T: Default + PartialEq> Test<T> for NonZero {
    fn passes(&self, element: T) -> bool {
        element != T::default()
    }
}

/// Counts by the bins between `edges`, of which the last has both its ends. Equal ones are found without a search.
#[kernel]
#[launch_contract(domain = 1, block = (256, 1, 1))]
pub fn count_between<T: Cast<E>, E: Number + Cast<f32> + PartialOrd>(edges: &[E], x: &[T], counts: &[DeviceAtomicU64]) {
    let (last, least, greatest) = (edges.len() - 2, edges[0], edges[edges.len() - 1]);
    let scale = (last + 1) as f32 / Cast::<f32>::cast(greatest.minus(least));
    let bin_of = |element: T| {
        let value: E = element.cast();
        if !(least..=greatest).contains(&value) {
            return usize::MAX;
        }
        let guess = ((Cast::<f32>::cast(value.minus(least)) * scale) as u32 as usize).min(last);
        if edges[guess] <= value && value < edges[guess + 1] {
            return guess;
        }
        edges[1..=last].partition_point(|&edge| edge <= value)
    };
    device::histogram::count(bin_of, x, counts);
}

/// Writes numbers from `first` on, as NumPy's `linspace` does.
#[kernel]
pub fn space_evenly<T>(first: f64, step: f64, last: f64, out: &mut [T])
where
    f64: Cast<T>,
{
    let i = thread::index_1d().get();
    if i < out.len() {
        // NumPy rounds the product, and a plain one would be fused with the sum.
        out[i] = if i + 1 == out.len() { last } else { (i as f64).mul_add(step, 0.0) + first }.cast();
    }
}

#[kernel]
pub fn clear<T: Default>(out: &mut [T]) {
    out[thread::index_1d()] = T::default();
}

/// Writes 1 for every byte that is not zero.
#[kernel]
pub fn truths(x: &[bool], out: &mut [u8]) {
    let i = thread::index_1d();
    out[i] = x[i].into();
}

/// Numbers the elements of each row of some length.
#[kernel]
pub fn count_within(length: usize, out: &mut [u64]) {
    let i = thread::index_1d().get();
    if i < out.len() {
        out[i] = (i % length) as u64;
    }
}

/// Copies the rows at some indices, from each of the matrices of `length` x `width` in an array.
#[kernel]
pub fn take<T: Copy>(x: &[T], length: usize, width: usize, indices: &[u64], out: &mut [T]) {
    let i = thread::index_1d().get();
    if i < out.len() {
        let (matrix, row) = (i / width / indices.len(), i / width % indices.len());
        out[i] = x[(matrix * length + indices[row] as usize) * width + i % width];
    }
}

/// For `order` from a sort, and the `ends` of the sorted array's runs, gives each element the number of its run.
#[kernel]
pub fn number_runs(order: &[u64], ends: &[u64], out: ScatterSlice<i64>) {
    let i = thread::index_1d();
    if i < order.len() {
        out.store(order[i] as usize, ends.partition_point(|&end| i >= end as usize) as i64);
    }
}

/// Copies a view into a contiguous array. Its first element is at `start`, and `axes` has the extent and the
/// stride of each axis, from the last.
#[kernel]
pub fn copy_view<T: Copy>(span: &[T], start: usize, rank: usize, axes: [[i64; 2]; 8], out: &mut [T]) {
    let i = thread::index_1d().get();
    if i < out.len() {
        let (mut at, mut rest) = (start as i64, i as i64);
        for &[extent, stride] in &axes[..rank] {
            (at, rest) = (at + rest % extent * stride, rest / extent);
        }
        out[i] = span[at as usize];
    }
}
