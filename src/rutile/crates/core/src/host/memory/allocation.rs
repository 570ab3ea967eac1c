//! Device memory that remembers which streams use it.
//!
//! Borrows end when a launch has been enqueued, long before it has run. So each use first makes its stream wait for the
//! streams whose work conflicts with it, and memory is freed behind them all. With one stream, that costs no driver call.

use crate::host::driver::graph;
use crate::host::driver::stream::{PER_THREAD, Queue, is_capturing, order};
use crate::host::error::{DriverError, check, fetch, refused};
use crate::host::{CudaContext, CudaStream, lock, memory};
use cudarc::driver::sys as driver;
use std::any::Any;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};

pub struct Allocation {
    address: u64,
    context: Arc<CudaContext>,
    owner: Owner,
    users: Mutex<Users>,
    /// Whether its address has been handed out, so that work that we do not know of may use it.
    is_exposed: AtomicBool,
}

enum Owner {
    /// It is freed in a stream's order.
    Pool,
    /// It was allocated outside any stream.
    Driver,
    /// It lives as long as this value.
    Other(#[allow(dead_code)] Box<dyn Any + Send + Sync>),
}

#[derive(Default)]
struct Users {
    writer: Option<User>,
    /// Since the last write.
    readers: Vec<User>,
    /// Whether another library may have yet to enqueue the work that one of them stands for.
    is_lent: bool,
}

struct User {
    queue: Queue,
    /// Nonzero if the handle means another stream in each thread.
    thread: usize,
}

impl User {
    #[inline]
    fn thread_of(queue: &Queue) -> usize {
        static NEXT: AtomicUsize = AtomicUsize::new(1);
        thread_local!(static THREAD: usize = NEXT.fetch_add(1, Relaxed));
        if queue.cu_stream() as usize == PER_THREAD { THREAD.with(|thread| *thread) } else { 0 }
    }

    fn new(queue: &Queue) -> Self {
        Self { queue: queue.clone(), thread: Self::thread_of(queue) }
    }

    #[inline]
    fn is(&self, queue: &Queue) -> bool {
        self.queue.cu_stream() == queue.cu_stream() && self.thread == Self::thread_of(queue)
    }

    fn precede(&self, queue: &Queue) -> Result<(), DriverError> {
        match self.is(queue) {
            true => Ok(()),
            false if self.is(&self.queue) => order(self.queue.cu_stream(), queue.cu_stream()),
            false => check(unsafe { driver::cuCtxSynchronize() }),
        }
    }
}

impl Allocation {
    /// Its contents are undefined.
    pub fn new(stream: &CudaStream, bytes: usize) -> Result<Arc<Self>, DriverError> {
        let context = stream.context();
        match context.gpu {
            // Memory that a graph allocated itself would live only within each of its launches.
            Some(gpu) if stream.is_recording() || !gpu.context.has_async_alloc() => {
                let address = gpu.aside(|| unsafe { fetch(|address| driver::cuMemAlloc_v2(address, bytes.max(1))) })?;
                Ok(Self::with(context, address, Owner::Driver, None))
            }
            _ => {
                context.bind_to_thread()?;
                let address = unsafe { memory::malloc_async(stream.cu_stream(), bytes) }?;
                Ok(Self::with(context, address, Owner::Pool, stream.queue.as_ref()))
            }
        }
    }

    /// Takes over memory from [`memory::malloc_async`], or from the driver.
    ///
    /// # Safety
    /// Nothing else may use or free it, but for work that is already on `stream`.
    pub unsafe fn adopt(stream: &CudaStream, address: u64) -> Arc<Self> {
        let is_pooled = stream.context().gpu.is_none_or(|gpu| gpu.context.has_async_alloc());
        Self::with(
            stream.context(),
            address,
            if is_pooled { Owner::Pool } else { Owner::Driver },
            stream.queue.as_ref(),
        )
    }

    /// Borrows memory. `owner` is dropped when all our work on it has ended.
    ///
    /// # Safety
    /// It must be valid while `owner` lives, and the caller must order any other work on it.
    pub unsafe fn foreign(context: &Arc<CudaContext>, address: u64, owner: Box<dyn Any + Send + Sync>) -> Arc<Self> {
        Self::with(context, address, Owner::Other(owner), None)
    }

    fn with(context: &Arc<CudaContext>, address: u64, owner: Owner, writer: Option<&Queue>) -> Arc<Self> {
        let users = Mutex::new(Users { writer: writer.map(User::new), ..Users::default() });
        Arc::new(Self { address, context: context.clone(), owner, users, is_exposed: false.into() })
    }

    #[inline]
    pub fn context(&self) -> &Arc<CudaContext> {
        &self.context
    }

    #[inline]
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Notes that raw work may use it. Freeing it then waits for the whole device.
    pub fn expose(&self) {
        self.is_exposed.store(true, Relaxed);
    }

    #[inline]
    pub(crate) fn claim(&self, queue: &Queue, writes: bool) -> Result<(), DriverError> {
        let users = &mut *lock(&self.users);
        let is_writer = users.writer.as_ref().is_some_and(|writer| writer.is(queue));
        let is_ordered = match writes {
            true => is_writer && users.readers.is_empty(),
            false => is_writer || users.readers.iter().any(|reader| reader.is(queue)),
        };
        if is_ordered { Ok(()) } else { users.add(queue, writes) }
    }

    /// A claim for work that another library enqueues.
    pub(crate) fn lend(&self, queue: &Queue, writes: bool) -> Result<(), DriverError> {
        lock(&self.users).is_lent = true;
        self.claim(queue, writes)
    }

    /// Gives up the memory, which is then ready for work on `queue`.
    pub(crate) fn release(self: &mut Arc<Self>, queue: Option<&Queue>) -> Result<u64, DriverError> {
        self.context.bind_to_thread()?;
        queue.map_or(Ok(()), |queue| self.claim(queue, true))?;
        match Arc::get_mut(self) {
            Some(only) if !matches!(only.owner, Owner::Other(_)) => {
                only.owner = Owner::Other(Box::new(()));
                *lock(&only.users) = Users::default();
                Ok(only.address)
            }
            _ => Err(refused("the buffer cannot be given away, because it is borrowed or shared, or a graph holds it")),
        }
    }

    fn free(&mut self) -> Result<(), DriverError> {
        let Some(gpu) = self.context.gpu else {
            let is_ours = matches!(self.owner, Owner::Pool);
            if is_ours {
                return unsafe { memory::free_async(self.address, self.context.stand_in_stream()) };
            }
            return self.context.vulkan.map_or(Ok(()), |device| device.wait());
        };
        gpu.bind()?;
        // The stream that used it last may be recording a graph by now, which must not come to hold the freeing.
        let users = std::mem::take(&mut *lock(&self.users));
        let is_exposed = self.is_exposed.load(Relaxed);
        let all: Vec<_> = users.writer.iter().chain(&users.readers).collect();
        if all.iter().any(|user| is_capturing(&user.queue)) || (is_exposed && graph::is_any_recording()) {
            let owner = std::mem::replace(&mut self.owner, Owner::Other(Box::new(())));
            let later = Self::with(&self.context, self.address, owner, None);
            *lock(&later.users) = users;
            later.is_exposed.store(is_exposed, Relaxed);
            lock(&POSTPONED).push(later);
            return Ok(());
        }
        if is_exposed {
            check(unsafe { driver::cuCtxSynchronize() })?;
        }
        let last = all.last().map_or_else(|| gpu.context.default_stream(), |user| user.queue.clone());
        all.iter().try_for_each(|user| user.precede(&last))?;
        if matches!(self.owner, Owner::Pool) {
            return unsafe { memory::free_async(self.address, last.cu_stream()) };
        }
        gpu.aside(|| {
            if !all.is_empty() {
                check(unsafe { driver::cuStreamSynchronize(last.cu_stream()) })?;
            }
            if matches!(self.owner, Owner::Driver) {
                check(unsafe { driver::cuMemFree_v2(self.address) })
            } else {
                Ok(())
            }
        })
    }
}

static POSTPONED: Mutex<Vec<Arc<Allocation>>> = Mutex::new(Vec::new());

/// Frees what was dropped while a graph was being recorded.
pub(crate) fn free_postponed() {
    let postponed = std::mem::take(&mut *lock(&POSTPONED));
    drop(postponed);
}

/// Counts the changes to the users of all memory.
static CHANGES: AtomicUsize = AtomicUsize::new(0);

/// Claims memory, and enqueues work on it.
///
/// Two threads can use one allocation at once, through its halves or its atomics. One may take over the other's claim
/// before the work that it stands for is on its stream, and so lose that work. After any change, it is claimed again.
#[inline]
pub(crate) fn claiming(
    claim: impl Fn() -> Result<(), DriverError>,
    enqueue: impl FnOnce() -> Result<(), DriverError>,
) -> Result<(), DriverError> {
    let before = CHANGES.load(SeqCst);
    claim()?;
    enqueue()?;
    if CHANGES.load(SeqCst) == before { Ok(()) } else { claim() }
}

impl Users {
    fn add(&mut self, queue: &Queue, writes: bool) -> Result<(), DriverError> {
        CHANGES.fetch_add(1, SeqCst);
        self.writer.iter().try_for_each(|writer| writer.precede(queue))?;
        if writes {
            self.readers.iter().try_for_each(|reader| reader.precede(queue))?;
            *self = Self { writer: Some(User::new(queue)), ..Self::default() };
        } else {
            // Streams that are made and dropped in a loop must not pile up here.
            const MANY_READERS: usize = 16;
            let is_done = |reader: &User| {
                reader.thread == 0
                    && (!self.is_lent || Arc::strong_count(&reader.queue) == 1)
                    && !is_capturing(&reader.queue)
                    && unsafe { driver::cuStreamQuery(reader.queue.cu_stream()) } == driver::CUresult::CUDA_SUCCESS
            };
            if self.readers.len() >= MANY_READERS {
                self.readers.retain(|reader| !is_done(reader));
            }
            self.readers.push(User::new(queue));
        }
        Ok(())
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // It fails only when the context has, which the next call reports. Work may then still be using the memory.
        if self.free().is_err() {
            std::mem::forget(std::mem::replace(&mut self.owner, Owner::Driver));
        }
    }
}
