//! The words that describe a product and its factors. The PTX manual has their fields under "Instruction descriptor"
//! and "Shared memory descriptor". A builder holds the word itself, and each of its methods replaces a field.

use cuda_macros::each;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Tcgen05ElementType {
    F16 = 0,
    BF16 = 1,
    TF32 = 2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Tcgen05AccumulatorType {
    F16 = 0,
    F32 = 1,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u8)]
pub enum Tcgen05SwizzleMode {
    #[default]
    None = 0,
    /// Rows of 128 bytes, in which pieces of 32 bytes stay whole.
    Swizzle128B32BAtom = 1,
    Swizzle128B = 2,
    Swizzle64B = 4,
    Swizzle32B = 6,
}

/// The rows and the columns of a product. 256 rows take a pair of blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tcgen05MmaShape {
    pub m: u32,
    pub n: u32,
}

impl Tcgen05MmaShape {
    each!(m in [32, 64, 128, 256], n in [64, 128, 256] => pub const @[M @m _N @n]: Self = Self { m: @m, n: @n };);
}

each!(
    (Name, Builder, Word) in [
        (Tcgen05InstructionDescriptor, Tcgen05InstructionDescriptorBuilder, u32),
        (Tcgen05SmemDescriptor, Tcgen05SmemDescriptorBuilder, u64),
    ] =>
    #[derive(Clone, Copy, Debug)]
    #[repr(transparent)]
    pub struct @Name(@Word);

    #[derive(Clone, Copy, Debug)]
    pub struct @Builder(@Word);

    impl @Name {
        pub const fn builder() -> @Builder {
            @Builder::new()
        }

        pub const fn from_raw(raw: @Word) -> Self {
            Self(raw)
        }

        pub const fn raw(self) -> @Word {
            self.0
        }
    }

    impl @Builder {
        pub const fn build(self) -> @Name {
            @Name(self.0)
        }

        const fn with(self, first_bit: u32, bits: u32, value: @Word) -> Self {
            let mask = ((1 << bits) - 1) << first_bit;
            Self(self.0 & !mask | value << first_bit & mask)
        }
    }

    impl Default for @Builder {
        fn default() -> Self {
            Self::new()
        }
    }
);

impl Tcgen05InstructionDescriptor {
    each!((name, Kind) in [(f16, F16), (bf16, BF16), (tf32, TF32)] =>
        /// Describes a dense product of 128 x 256, with totals in `f32`.
        pub const fn @[new_ @name]() -> Self {
            Self::builder().element_type(Tcgen05ElementType::@Kind).build()
        }
    );
}

impl Tcgen05InstructionDescriptorBuilder {
    /// Starts from a dense product of 128 x 256, of `f16` into `f32`.
    pub const fn new() -> Self {
        Self(0).shape(Tcgen05MmaShape::M128_N256).accumulator_type(Tcgen05AccumulatorType::F32)
    }

    pub const fn shape(self, shape: Tcgen05MmaShape) -> Self {
        self.m(shape.m).n(shape.n)
    }

    pub const fn m(self, rows: u32) -> Self {
        self.with(24, 5, rows / 16)
    }

    pub const fn n(self, columns: u32) -> Self {
        self.with(17, 6, columns / 8)
    }

    pub const fn element_type(self, kind: Tcgen05ElementType) -> Self {
        self.a_type(kind).b_type(kind)
    }

    each!(
        (name, Value, first_bit, bits) in [
            (sparse, bool, 2, 1), (accumulator_type, Tcgen05AccumulatorType, 4, 2), (a_type, Tcgen05ElementType, 7, 3),
            (b_type, Tcgen05ElementType, 10, 3), (negate_a, bool, 13, 1), (negate_b, bool, 14, 1),
            (transpose_a, bool, 15, 1), (transpose_b, bool, 16, 1), (b_reuse_shift, u8, 30, 2),
        ] =>
        pub const fn @name(self, value: @Value) -> Self {
            self.with(@first_bit, @bits, value as u32)
        }
    );
}

impl Tcgen05SmemDescriptor {
    /// The address is an offset in shared memory, and all three numbers are multiples of 16 bytes.
    pub const fn from_bytes(address: u64, leading: u32, stride: u32, swizzle: Tcgen05SwizzleMode) -> Self {
        Self::builder().address(address).leading_dim_bytes(leading).stride_bytes(stride).swizzle(swizzle).build()
    }

    each!(name in [for_k_major, for_mn_major] =>
        /// Describes a factor that lies in squares of 8 x 8 elements, which go along M or N first, and then along K.
        pub const fn @name(address: u64, rows: usize, _depth: usize, element_bytes: usize, swizzle: Tcgen05SwizzleMode) -> Self {
            let square = 64 * element_bytes;
            Self::from_bytes(address, (rows / 8 * square) as u32, square as u32, swizzle)
        }
    );
}

impl Tcgen05SmemDescriptorBuilder {
    pub const fn new() -> Self {
        Self(1 << 46)
    }

    pub const fn address(self, offset: u64) -> Self {
        self.with(0, 14, offset / 16)
    }

    pub const fn leading_dim_bytes(self, bytes: u32) -> Self {
        self.with(16, 14, bytes as u64 / 16)
    }

    pub const fn stride_bytes(self, bytes: u32) -> Self {
        self.with(32, 14, bytes as u64 / 16)
    }

    each!(
        (name, Value, first_bit, bits) in [
            (base_offset, u8, 49, 3), (leading_dim_absolute, bool, 52, 1), (swizzle, Tcgen05SwizzleMode, 61, 3),
        ] =>
        pub const fn @name(self, value: @Value) -> Self {
            self.with(@first_bit, @bits, value as u64)
        }
    );
}
