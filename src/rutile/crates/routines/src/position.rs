//! Global coordinates, in terms of the special registers.

supplied! {
    fn thread_x() -> u32;
    fn thread_y() -> u32;
    fn thread_z() -> u32;
    fn block_x() -> u32;
    fn block_y() -> u32;
    fn block_z() -> u32;
    fn block_dim_x() -> u32;
    fn block_dim_y() -> u32;
    fn block_dim_z() -> u32;
    fn grid_dim_y() -> u32;
    fn grid_dim_z() -> u32;
}

routines! {
    fn global_x() -> usize {
        block_x() as usize * block_dim_x() as usize + thread_x() as usize
    }

    fn global_y() -> usize {
        (block_y() * block_dim_y() + thread_y()) as usize
    }

    fn global_z() -> usize {
        (block_z() * block_dim_z() + thread_z()) as usize
    }

    fn is_2d() -> bool {
        block_dim_z() | grid_dim_z() == 1
    }

    fn index_1d() -> usize {
        if block_dim_y() | grid_dim_y() | block_dim_z() | grid_dim_z() == 1 { global_x() } else { usize::MAX }
    }

    /// The block and the thread in one word each, x in the low bits.
    fn packed_block() -> u64 {
        u64::from(block_x()) | u64::from(block_y()) << 32 | u64::from(block_z()) << 48
    }

    fn packed_thread() -> u64 {
        u64::from(thread_x() | thread_y() << 11 | thread_z() << 22)
    }

    fn cpu_thread() -> u32 {
        (thread_z() * block_dim_y() + thread_y()) * block_dim_x() + thread_x()
    }

    fn cpu_lane() -> u32 {
        cpu_thread() % 32
    }
}
