//! The barrier over a whole launch.

instructions! {
    /// Waits until every thread of the launch is here. The kernel needs `#[cooperative_launch]`.
    safe fn sync() = sync_grid();
    /// The high half of the address of the driver's workspace for a cooperative launch. 0 on the CPU device.
    safe fn envreg1() -> u32;
    /// The low half.
    safe fn envreg2() -> u32;
}
