//! Lets Ctrl-C end a launch whose threads wait for something that never comes.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

const SIGINT: c_int = 2;

/// Room for a `struct sigaction`, which is only saved and put back.
type Action = [usize; 32];

unsafe extern "C" {
    fn sigaction(signal: c_int, new: *const Action, old: *mut Action) -> c_int;
    fn signal(signal: c_int, handler: extern "C" fn(c_int)) -> usize;
    fn raise(signal: c_int) -> c_int;
}

static PENDING: AtomicBool = AtomicBool::new(false);

extern "C" fn note(_: c_int) {
    PENDING.store(true, Relaxed);
}

pub fn is_pending() -> bool {
    PENDING.load(Relaxed)
}

/// Holds back SIGINT while `work` runs, and then passes it on to the host's own handler.
pub fn deferred(work: impl FnOnce()) {
    let mut saved: Action = [0; 32];
    // SAFETY: `saved` is large enough, and the handler only stores to an atomic.
    unsafe {
        sigaction(SIGINT, std::ptr::null(), &raw mut saved);
        signal(SIGINT, note);
    }
    work();
    // SAFETY: this is the action that was there.
    unsafe {
        sigaction(SIGINT, &raw const saved, std::ptr::null_mut());
        if PENDING.swap(false, Relaxed) {
            raise(SIGINT);
        }
    }
}
