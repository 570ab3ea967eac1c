//! The host's side of the mailbox through which kernels report. `routines/src/reports.rs` has the device's side.

use super::context::Failure;
use super::formatting::Site;
use super::{gpu, vulkan};
use crate::host::error::KernelPanic;
use crate::host::lock;
use crate::host::program::Kernel;
use std::io::Write;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Once};

const MESSAGE_WORDS: usize = 1024;
const HEADER_WORDS: usize = 4 + MESSAGE_WORDS + MESSAGE_WORDS + 2;
const PRINT_WORDS: usize = 2 << 20;
pub const MAILBOX_BYTES: usize = 8 * (HEADER_WORDS + PRINT_WORDS);
pub const COUNTER_BYTES: usize = 24;

pub struct Mailbox {
    words: &'static [AtomicU64],
    /// The address by which kernels reach it.
    address: u64,
    pub counters: u64,
    kernels: Mutex<Vec<&'static Kernel>>,
    /// The words of the print buffer that have been shown.
    shown: Mutex<usize>,
}

impl Mailbox {
    /// # Safety
    /// `address` must have `MAILBOX_BYTES` of zeros, which are never freed.
    pub unsafe fn new(address: u64, counters: u64) -> Self {
        let words = unsafe { std::slice::from_raw_parts(address as *const AtomicU64, MAILBOX_BYTES / 8) };
        Self { words, address, counters, kernels: Mutex::default(), shown: Mutex::default() }
    }

    #[cfg(feature = "vulkan")]
    pub fn reached_at(self, address: u64) -> Self {
        Self { address, ..self }
    }

    /// The contents of a newly loaded kernel's `rutile_link`.
    pub fn link(&self, kernel: &'static Kernel, stack_bytes: u32) -> Vec<u8> {
        let mut kernels = lock(&self.kernels);
        kernels.push(kernel);
        let number = kernels.len() as u64 - 1;
        [self.counters, self.address, PRINT_WORDS as u64, number, stack_bytes.into()].map(u64::to_le_bytes).concat()
    }

    #[inline]
    pub fn has_panic(&self) -> bool {
        self.words[0].load(Ordering::Acquire) != 0
    }

    pub fn is_filling(&self) -> bool {
        *lock(&self.shown) > PRINT_WORDS / 2
    }

    pub fn panic(&self) -> Option<KernelPanic> {
        self.has_panic().then(|| {
            let [origin, block, thread] = [1, 2, 3].map(|index| self.words[index].load(Ordering::Relaxed));
            let (kernel, site) = self.site(origin);
            let (file, line, column) = site.location.clone();
            KernelPanic {
                message: site.render(&self.bytes(4, MESSAGE_WORDS)),
                kernel: kernel.name.clone(),
                file,
                line,
                column,
                block: (block as u32, (block >> 32 & 0xFFFF) as u32, (block >> 48) as u32),
                thread: ((thread & 0x7FF) as u32, (thread >> 11 & 0x7FF) as u32, (thread >> 22) as u32),
            }
        })
    }

    /// Shows the complete records that have not been shown, through the macros that a test harness captures.
    pub fn show_prints(&self) {
        let mut shown = lock(&self.shown);
        let before = *shown;
        while let Some(length) = self.words.get(HEADER_WORDS + *shown).map(|word| word.load(Ordering::Acquire) as usize)
            && length > 0
        {
            let start = HEADER_WORDS + *shown;
            let (_, site) = self.site(self.words[start + 1].load(Ordering::Relaxed));
            let text = site.render(&self.bytes(start + 2, length - 2));
            if site.kind == "stderr" {
                eprint!("{text}")
            } else {
                print!("{text}")
            }
            *shown += length;
        }
        if *shown > before {
            std::io::stdout().flush().ok();
        }
    }

    /// Makes the mailbox as new. No kernel may be running, and the caller zeroes the counters.
    pub fn empty(&self, [_, used, dropped]: [u64; 3]) {
        self.show_prints();
        let mut shown = lock(&self.shown);
        for word in self.words[HEADER_WORDS..].iter().take(used as usize).chain(&self.words[..1]) {
            word.store(0, Ordering::Relaxed);
        }
        *shown = 0;
        if dropped > 0 {
            eprintln!(
                "rutile: {dropped} prints were dropped, because the buffer of {} MiB was full",
                PRINT_WORDS >> 17
            );
        }
    }

    fn site(&self, origin: u64) -> (&'static Kernel, &'static Site) {
        let kernel = lock(&self.kernels)[(origin >> 32) as usize];
        (kernel, &kernel.sites[origin as u32 as usize])
    }

    fn bytes(&self, start: usize, count: usize) -> Vec<u8> {
        self.words[start..start + count].iter().flat_map(|word| word.load(Ordering::Relaxed).to_le_bytes()).collect()
    }
}

static UNCOLLECTED: Mutex<Vec<Arc<Failure>>> = Mutex::new(Vec::new());

/// Has the process fail at its exit, unless the failure has been taken by then.
pub fn report_at_exit(failure: Arc<Failure>) {
    let mut uncollected = lock(&UNCOLLECTED);
    uncollected.retain(|known| lock(known).is_some() && !Arc::ptr_eq(known, &failure));
    uncollected.push(failure);
    collect_at_exit();
}

/// No panic may go unseen, even in a program that never waits for its kernels.
pub fn collect_at_exit() {
    extern "C" fn collect() {
        let mut failures: Vec<_> = lock(&UNCOLLECTED).iter().filter_map(|failure| lock(failure).take()).collect();
        // After a fault the context reports the same error for ever, and the program has most likely seen it.
        let working = gpu::opened().into_iter().filter(|gpu| gpu.context.synchronize().is_ok());
        failures.extend(working.filter_map(|gpu| gpu.collect().err()));
        let working = vulkan::opened().into_iter().filter(|device| device.wait().is_ok());
        failures.extend(working.filter_map(|device| device.collect().err()));
        for failure in &failures {
            eprintln!("rutile: the program ended without seeing this error: {failure}");
        }
        if !failures.is_empty() {
            unsafe { libc::_exit(1) }
        }
    }
    static ONCE: Once = Once::new();
    ONCE.call_once(|| _ = unsafe { libc::atexit(collect) });
}
