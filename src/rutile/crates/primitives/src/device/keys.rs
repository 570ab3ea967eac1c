//! What a sort orders by.

use cuda_device::half::{bf16, f16};

/// A value that sorts as an unsigned integer does: a number, a `bool`, a `char`, or a `Reverse` or a pair of keys.
///
/// Floats have the order of `total_cmp`.
pub trait Key: Copy {
    /// How many bytes of that integer can differ, up to 8. A sort takes one pass for each.
    const BYTES: usize;

    fn to_ordered(self) -> u64;
}

macro_rules! keys {
    ($($t:ty),* => |$value:ident| $ordered:expr) => {$(
        impl Key for $t {
            const BYTES: usize = size_of::<Self>();

            fn to_ordered(self) -> u64 {
                let $value = self;
                $ordered
            }
        }
    )*};
}
keys!(u8, u16, u32, u64, usize, bool, char => |value| value as u64);
keys!(i8, i16, i32, i64, isize => |value| (value ^ Self::MIN).cast_unsigned().to_ordered());
keys!(f16, bf16, f32, f64 => |value| {
    let (bits, sign) = (value.to_bits(), 8 * size_of::<Self>() - 1);
    (bits ^ ((bits.cast_signed() >> sign).cast_unsigned() | 1 << sign)).to_ordered()
});

impl<K: Key> Key for core::cmp::Reverse<K> {
    const BYTES: usize = K::BYTES;

    fn to_ordered(self) -> u64 {
        self.0.to_ordered() ^ u64::MAX >> (64 - 8 * K::BYTES)
    }
}

impl<A: Key, B: Key> Key for (A, B) {
    const BYTES: usize = {
        assert!(A::BYTES + B::BYTES <= 8, "a key has at most 8 bytes");
        A::BYTES + B::BYTES
    };

    fn to_ordered(self) -> u64 {
        self.0.to_ordered() << (8 * B::BYTES) | self.1.to_ordered()
    }
}

/// Gives each element its key. A closure does.
pub trait Order<T>: Copy {
    type Key: Key;

    fn key(&self, element: T) -> Self::Key;

    /// One byte of an element's key, counting from the lowest.
    fn digit(&self, element: T, byte: u32) -> usize {
        let ordered = self.key(element).to_ordered();
        let shifted = if Self::Key::BYTES <= 4 { ordered as u32 >> (8 * byte) } else { (ordered >> (8 * byte)) as u32 };
        shifted as usize % 256
    }
}

impl<T, K: Key, F: Fn(T) -> K + Copy> Order<T> for F {
    type Key = K;

    fn key(&self, element: T) -> K {
        self(element)
    }
}

/// Takes each element as its own key.
#[derive(Clone, Copy)]
pub struct Itself;

impl<K: Key> Order<K> for Itself {
    type Key = K;

    fn key(&self, element: K) -> K {
        element
    }
}
