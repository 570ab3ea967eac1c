//! A store of compiled kernels that is read before the compiler is called.
//!
//! The compiler has a cache of its own, which is always on. A store saves starting Python, and lets a machine with no
//! compiler use what another has compiled. It holds native code, so only those whom you trust may write to it.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::{fs, io};

/// Keys are 64 hexadecimal digits. A failure, or a damaged value, costs one compile.
pub trait JitStore: Send + Sync {
    fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>>;
    fn put(&self, key: &str, value: &[u8]) -> io::Result<()>;
    fn delete(&self, key: &str) -> io::Result<()>;
    fn clear(&self) -> io::Result<()>;

    fn contains(&self, key: &str) -> io::Result<bool> {
        self.get(key).map(|stored| stored.is_some())
    }
}

/// The bytes that a folder may hold, unless its builder says otherwise.
pub const DEFAULT_CAPACITY_BYTES: u64 = 2 << 30;

/// A folder with a file for each key. When it grows too large, the files that were written first are removed.
#[derive(Debug)]
pub struct FileSystemJitStore {
    root: PathBuf,
    capacity: u64,
    /// The fractions of the capacity at which removal starts, and at which it stops.
    marks: (f64, f64),
}

pub struct FileSystemJitStoreBuilder(FileSystemJitStore);

impl FileSystemJitStoreBuilder {
    /// With 0 there is no limit.
    pub fn capacity_bytes(self, capacity: u64) -> Self {
        Self(FileSystemJitStore { capacity, ..self.0 })
    }

    /// Removal starts above `high` times the capacity, and stops at `low` times it. They start as 1 and 0.8.
    pub fn eviction_watermarks(self, high: f64, low: f64) -> Self {
        Self(FileSystemJitStore { marks: (high, low), ..self.0 })
    }

    pub fn open(self) -> io::Result<FileSystemJitStore> {
        let (high, low) = self.0.marks;
        if !(0.0..=high).contains(&low) {
            let message = format!("the low watermark must be from 0 to the high one, {high}, and not {low}");
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&self.0.root)?;
        Ok(self.0)
    }
}

impl FileSystemJitStore {
    pub fn new(root: impl Into<PathBuf>) -> io::Result<Self> {
        Self::builder(root).open()
    }

    pub fn builder(root: impl Into<PathBuf>) -> FileSystemJitStoreBuilder {
        FileSystemJitStoreBuilder(Self { root: root.into(), capacity: DEFAULT_CAPACITY_BYTES, marks: (1.0, 0.8) })
    }

    /// `launches`, in Rutile's cache.
    pub fn default_location() -> io::Result<Self> {
        let below = |name, rest| Some(Path::new(&std::env::var_os(name).filter(|path| !path.is_empty())?).join(rest));
        let folder = (below("RUTILE_CACHE", "launches"))
            .or_else(|| below("XDG_CACHE_HOME", "rutile/launches"))
            .or_else(|| below("HOME", ".cache/rutile/launches"));
        Self::new(folder.ok_or_else(|| io::Error::other("neither RUTILE_CACHE nor HOME is set"))?)
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    fn keys(&self) -> io::Result<Vec<String>> {
        let names = fs::read_dir(&self.root)?.map(|file| Ok(file?.file_name().to_string_lossy().into_owned()));
        names.filter(|name: &io::Result<String>| name.as_ref().map_or(true, |name| is_key(name))).collect()
    }

    fn shrink(&self) -> io::Result<()> {
        // Another process may remove a file at any time.
        let describe = |key: String| {
            let about = fs::metadata(self.root.join(&key)).ok()?;
            Some((about.modified().ok()?, about.len() as f64, key))
        };
        let mut files = Vec::from_iter(self.keys()?.into_iter().filter_map(describe));
        let (mut total, capacity) = (files.iter().map(|file| file.1).sum::<f64>(), self.capacity as f64);
        if self.capacity > 0 && total > self.marks.0 * capacity {
            files.sort_by_key(|file| std::cmp::Reverse(file.0));
            while let Some((_, size, key)) = files.pop().filter(|_| total > self.marks.1 * capacity) {
                self.delete(&key)?;
                total -= size;
            }
        }
        Ok(())
    }

    fn file(&self, key: &str) -> io::Result<PathBuf> {
        match is_key(key) {
            true => Ok(self.root.join(key)),
            false => Err(io::Error::new(io::ErrorKind::InvalidInput, format!("{key:?} is not 64 hexadecimal digits"))),
        }
    }
}

fn is_key(name: &str) -> bool {
    name.len() == 64 && name.bytes().all(|digit| digit.is_ascii_hexdigit())
}

fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    result.map(Some).or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(None) } else { Err(error) })
}

impl JitStore for FileSystemJitStore {
    fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>> {
        if_present(fs::read(self.file(key)?))
    }

    fn put(&self, key: &str, value: &[u8]) -> io::Result<()> {
        write_whole(&self.file(key)?, value)?;
        self.shrink()
    }

    fn delete(&self, key: &str) -> io::Result<()> {
        if_present(fs::remove_file(self.file(key)?)).map(drop)
    }

    fn clear(&self) -> io::Result<()> {
        self.keys()?.iter().try_for_each(|key| self.delete(key))
    }
}

/// Replaces a file, so that no reader sees a part of it.
pub(crate) fn write_whole(file: &Path, content: &[u8]) -> io::Result<()> {
    static WRITES: AtomicU64 = AtomicU64::new(0);
    let partial = file.with_added_extension(format!("{}-{}", std::process::id(), WRITES.fetch_add(1, Relaxed)));
    fs::write(&partial, content)
        .and_then(|()| fs::rename(&partial, file))
        .inspect_err(|_| drop(fs::remove_file(&partial)))
}

/// What this process has done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct JitCacheStats {
    pub hits: u64,
    pub misses: u64,
    pub puts: u64,
    pub bytes_written: u64,
    pub io_errors: u64,
    /// Calls of the compiler, with or without a store.
    pub compiles: u64,
}

static STORE: Mutex<Option<Arc<dyn JitStore>>> = Mutex::new(None);
static STATS: Mutex<JitCacheStats> =
    Mutex::new(JitCacheStats { hits: 0, misses: 0, puts: 0, bytes_written: 0, io_errors: 0, compiles: 0 });

fn locked<T>(mutex: &Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn enable(store: Arc<dyn JitStore>) {
    *locked(&STORE) = Some(store);
}

pub fn enable_default() -> io::Result<()> {
    FileSystemJitStore::default_location().map(|store| enable(Arc::new(store)))
}

pub fn disable() {
    *locked(&STORE) = None;
}

pub fn is_enabled() -> bool {
    locked(&STORE).is_some()
}

pub fn stats() -> JitCacheStats {
    *locked(&STATS)
}

pub fn jit_backend_compile_count() -> u64 {
    stats().compiles
}

pub fn jit_disk_hit_count() -> u64 {
    stats().hits
}

/// It need not resist attack: a value holds its whole request, and the store is trusted.
fn digest(bytes: &[u8]) -> String {
    let part = |salt: u8| {
        let mut hasher = DefaultHasher::new();
        (salt, bytes).hash(&mut hasher);
        format!("{:016x}", hasher.finish())
    };
    (0..4).map(part).collect()
}

/// The answer to a request. A value in the store is the answer's digest, the request, and the answer.
pub(crate) fn answer<E>(request: &[u8], compile: impl FnOnce() -> Result<Vec<u8>, E>) -> Result<Vec<u8>, E> {
    let compile = || compile().inspect(|_| locked(&STATS).compiles += 1);
    let Some(store) = locked(&STORE).clone() else { return compile() };
    let key = digest(request);
    let stored = store.get(&key).inspect_err(|_| locked(&STATS).io_errors += 1).ok().flatten().unwrap_or_default();
    if let Some((check, rest)) = stored.split_at_checked(key.len())
        && let Some(answer) = rest.strip_prefix(request)
        && digest(answer).as_bytes() == check
    {
        locked(&STATS).hits += 1;
        return Ok(answer.to_vec());
    }
    locked(&STATS).misses += 1;
    let answer = compile()?;
    let value = [digest(&answer).as_bytes(), request, &answer].concat();
    match store.put(&key, &value) {
        Ok(()) => {
            let stats = &mut *locked(&STATS);
            (stats.puts, stats.bytes_written) = (stats.puts + 1, stats.bytes_written + value.len() as u64);
        }
        Err(_) => locked(&STATS).io_errors += 1,
    }
    Ok(answer)
}
