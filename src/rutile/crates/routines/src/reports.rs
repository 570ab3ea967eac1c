//! How panics and prints reach the host. `docs/bundles.md` describes the layout; both devices use it.

use crate::position::{packed_block, packed_thread};
use core::sync::atomic::{AtomicU32, AtomicU64, Ordering::*, fence};

/// The most bytes of a string or slice that a message carries.
const RUN_BYTES: usize = 128;
/// The most words that a message carries.
const MESSAGE_WORDS: usize = 1024;

/// Counters that threads contend for, so they live on the device.
#[repr(C)]
struct Counters {
    panicked: AtomicU32,
    print_words: AtomicU64,
    prints_dropped: AtomicU64,
}

/// Memory that the host can read at any time. The print buffer follows it.
#[repr(C)]
struct Mailbox {
    /// Nonzero once the panic's record is complete.
    ready: AtomicU32,
    origin: u64,
    block: u64,
    thread: u64,
    values: [u64; MESSAGE_WORDS],
    /// Where a print goes when the buffer is full.
    discard: [u64; MESSAGE_WORDS + 2],
}

/// Set by the runtime when it loads a kernel.
#[repr(C)]
struct Link {
    counters: *const Counters,
    mailbox: *mut Mailbox,
    print_capacity: u64,
    kernel: u64,
    stack_bytes: u64,
}

unsafe extern "Rust" {
    #[link_name = "rutile_link"]
    static LINK: Link;
}

supplied! {
    fn exit() -> !;
    fn pause();
    fn stack_used() -> u64;
}

/// Completes the record of the launch's first panic, whose values have been written.
#[inline(always)]
unsafe fn publish_panic(site: u32) {
    // SAFETY: the runtime has set the link, and only the first thread that panics gets here.
    unsafe {
        let mailbox = LINK.mailbox;
        (*mailbox).origin = LINK.kernel << 32 | u64::from(site);
        (*mailbox).block = packed_block();
        (*mailbox).thread = packed_thread();
        (*mailbox).ready.store(1, Release);
    }
}

routines! {
    /// Gives the first thread that panics the place for its values. Any other thread ends here.
    fn panic_begin() -> *mut u64 {
        if (*LINK.counters).panicked.swap(1, Relaxed) != 0 {
            exit();
        }
        (&raw mut (*LINK.mailbox).values).cast()
    }

    /// All panics of a function share one copy of this.
    #[inline(never)]
    fn panic_end(site: u32) -> ! {
        publish_panic(site);
        exit()
    }

    /// As `panic_begin`, for a thread that must go on because others wait for it. All but the first write to nowhere.
    fn report_begin() -> *mut u64 {
        let is_first = (*LINK.counters).panicked.swap(1, Relaxed) == 0;
        if is_first { (&raw mut (*LINK.mailbox).values).cast() } else { (&raw mut (*LINK.mailbox).discard).cast() }
    }

    fn report_end(site: u32, values: *mut u64) {
        if values == (&raw mut (*LINK.mailbox).values).cast() {
            publish_panic(site);
        }
    }

    /// The whole of a panic with few values, as one call that stays out of the optimiser's way.
    #[inline(never)]
    fn panic(site: u32, first: u64, second: u64) -> ! {
        let values = panic_begin();
        *values = first;
        *values.add(1) = second;
        panic_end(site)
    }

    /// Runs in each round of a loop that waits for other threads, which may have ended in a panic.
    fn poll(rounds: *mut u32) {
        *rounds = (*rounds).wrapping_add(1) % 256;
        if *rounds == 0 {
            exit_if_panicked();
            pause();
        }
    }

    /// Ends the thread if another has panicked.
    fn exit_if_panicked() {
        if (*LINK.counters).panicked.load(Relaxed) != 0 {
            exit();
        }
    }

    /// Runs at the start of a recursive function.
    fn check_stack(site: u32) {
        if stack_used() > LINK.stack_bytes {
            panic(site, LINK.stack_bytes, 0);
        }
    }

    /// Reserves a record: its length in words, its origin, then the values, whose place is returned.
    fn print_begin(site: u32, words: u64) -> *mut u64 {
        let start = (*LINK.counters).print_words.fetch_add(words + 2, Relaxed);
        let record = if start + words + 2 <= LINK.print_capacity {
            LINK.mailbox.add(1).cast::<u64>().add(start as usize)
        } else {
            (*LINK.counters).prints_dropped.fetch_add(1, Relaxed);
            (&raw mut (*LINK.mailbox).discard).cast()
        };
        *record.add(1) = LINK.kernel << 32 | u64::from(site);
        record.add(2)
    }

    /// The length is written last: the host reads up to the first record without one.
    fn print_end(values: *mut u64, words: u64) {
        fence(Release);
        AtomicU64::from_ptr(values.sub(2)).store(words + 2, Relaxed);
    }

    /// Writes the byte length of a string or slice, then its start.
    fn copy_run(values: *mut u64, source: *const u8, bytes: usize) {
        *values = bytes as u64;
        let mut i = 0;
        while i < bytes && i < RUN_BYTES {
            values.add(1).cast::<u8>().add(i).write_volatile(*source.add(i));
            i += 1;
        }
    }
}
