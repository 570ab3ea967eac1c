//! Helper threads that sleep between launches.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

type Work = &'static (dyn Fn() + Sync);

#[derive(Default)]
struct State {
    work: Option<Work>,
    /// How many more helpers may join the work.
    openings: usize,
    busy: usize,
    helpers: usize,
}

#[derive(Default)]
struct Pool {
    state: Mutex<State>,
    offered: Condvar,
    finished: Condvar,
}

impl Pool {
    /// This process's pool. A forked child has none of its parent's threads, so it gets a new one.
    fn current() -> &'static Self {
        static CURRENT: Mutex<Option<(u32, &'static Pool)>> = Mutex::new(None);
        let mut current = CURRENT.lock().unwrap_or_else(PoisonError::into_inner);
        let process = std::process::id();
        match *current {
            Some((owner, pool)) if owner == process => pool,
            _ => current.insert((process, Box::leak(Box::default()))).1,
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn help(&self) {
        loop {
            let mut state =
                self.offered.wait_while(self.lock(), |s| s.openings == 0).unwrap_or_else(PoisonError::into_inner);
            let Some(work) = state.work else { continue };
            state.openings -= 1;
            state.busy += 1;
            drop(state);
            work();
            self.lock().busy -= 1;
            self.finished.notify_one();
        }
    }
}

/// Runs `work` on this thread and on up to `helpers` others. One that wakes after this thread is done stays out.
pub fn run(helpers: usize, work: &(dyn Fn() + Sync)) {
    if helpers == 0 {
        return work();
    }
    let pool = Pool::current();
    let mut state = pool.lock();
    while state.helpers < helpers && std::thread::Builder::new().name("rutile".into()).spawn(|| pool.help()).is_ok() {
        state.helpers += 1;
    }
    // SAFETY: the work is withdrawn, and every helper has left it, before this function returns.
    state.work = Some(unsafe { std::mem::transmute::<&(dyn Fn() + Sync), Work>(work) });
    state.openings = helpers;
    drop(state);
    pool.offered.notify_all();
    work();
    let mut state = pool.lock();
    (state.work, state.openings) = (None, 0);
    drop(pool.finished.wait_while(state, |s| s.busy > 0));
}
