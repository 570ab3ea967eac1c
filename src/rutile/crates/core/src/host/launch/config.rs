//! The grid and the block of a launch.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LaunchConfig {
    pub grid_dim: (u32, u32, u32),
    pub block_dim: (u32, u32, u32),
    pub shared_mem_bytes: u32,
}

impl LaunchConfig {
    /// At least `count` threads, in blocks of 256.
    pub const fn for_num_elems(count: u32) -> Self {
        Self { grid_dim: (count.div_ceil(256), 1, 1), block_dim: (256, 1, 1), shared_mem_bytes: 0 }
    }
}

/// A launch with a given number of axes.
pub trait KernelLaunchConfig: Copy + Into<LaunchConfig> {}

macro_rules! by_domain {
    ($($name:ident: $size:ty, $pattern:pat => $triple:expr;)*) => {$(
        /// A launch for a kernel whose contract has a domain of this many axes.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub struct $name(LaunchConfig);

        impl $name {
            pub const fn new(grid: $size, block: $size, shared_mem_bytes: u32) -> Self {
                const fn triple($pattern: $size) -> (u32, u32, u32) {
                    $triple
                }
                Self(LaunchConfig { grid_dim: triple(grid), block_dim: triple(block), shared_mem_bytes })
            }
        }

        impl KernelLaunchConfig for $name {}

        impl From<$name> for LaunchConfig {
            fn from(config: $name) -> Self {
                config.0
            }
        }
    )*};
}
by_domain! {
    LaunchConfig1D: u32, x => (x, 1, 1);
    LaunchConfig2D: (u32, u32), (x, y) => (x, y, 1);
    LaunchConfig3D: (u32, u32, u32), all => all;
}
