//! Times work on a stream, by the device's own clock.

use super::error::Result;
use cuda_core::{CudaStream, DeviceBuffer, sys};
use std::sync::Arc;
use std::time::{Duration, Instant};

#[derive(Clone, Debug)]
pub struct BenchOptions {
    /// How long the work runs before it is timed. It runs at least once.
    pub warmup: Duration,
    /// How long the timed runs last together, within the limits on their number.
    pub rep: Duration,
    pub min_reps: usize,
    pub max_reps: usize,
    /// Whether each run starts with none of its data in a GPU's L2 cache.
    pub clear_l2: bool,
}

impl Default for BenchOptions {
    fn default() -> Self {
        let (warmup, rep) = (Duration::from_millis(25), Duration::from_millis(100));
        Self { warmup, rep, min_reps: 5, max_reps: 1000, clear_l2: true }
    }
}

/// The times of one or more runs.
#[derive(Clone, Debug)]
pub struct Measurement(Vec<f32>);

impl Measurement {
    pub fn reps(&self) -> usize {
        self.0.len()
    }

    /// In the order of the runs.
    pub fn times_ms(&self) -> &[f32] {
        &self.0
    }

    pub fn min_ms(&self) -> f32 {
        self.quantile_ms(0.0)
    }

    pub fn mean_ms(&self) -> f32 {
        self.0.iter().sum::<f32>() / self.reps() as f32
    }

    pub fn median_ms(&self) -> f32 {
        self.quantile_ms(0.5)
    }

    /// `fraction` is clamped to `0..=1`. Between two runs, the time is interpolated.
    pub fn quantile_ms(&self, fraction: f32) -> f32 {
        let mut times = self.0.clone();
        times.sort_by(f32::total_cmp);
        let at = fraction.clamp(0.0, 1.0) * (times.len() - 1) as f32;
        let (below, above) = (times[at.floor() as usize], times[at.ceil() as usize]);
        below + (above - below) * at.fract()
    }
}

type Work<'a> = &'a mut dyn FnMut(&Arc<CudaStream>) -> Result<()>;

/// Times `work`, which enqueues on the stream that it is given.
pub fn do_bench(
    stream: &Arc<CudaStream>,
    options: &BenchOptions,
    mut work: impl FnMut(&Arc<CudaStream>) -> Result<()>,
) -> Result<Measurement> {
    in_turns(stream, options, [&mut work]).map(|[times]| times)
}

/// Times two pieces of work in turns, so that a drift of the device's speed affects both alike.
pub fn do_bench_paired(
    stream: &Arc<CudaStream>,
    options: &BenchOptions,
    mut first: impl FnMut(&Arc<CudaStream>) -> Result<()>,
    mut second: impl FnMut(&Arc<CudaStream>) -> Result<()>,
) -> Result<(Measurement, Measurement)> {
    in_turns(stream, options, [&mut first, &mut second]).map(Into::into)
}

fn in_turns<const N: usize>(
    stream: &Arc<CudaStream>,
    options: &BenchOptions,
    mut all: [Work<'_>; N],
) -> Result<[Measurement; N]> {
    let cache_bytes = if options.clear_l2 { stream.context().l2_cache_size_bytes()? } else { 0 };
    let mut filler = (cache_bytes > 0).then(|| DeviceBuffer::<u8>::zeroed(stream, 2 * cache_bytes)).transpose()?;
    let start = Instant::now();
    loop {
        all.iter_mut().try_for_each(|work| work(stream))?;
        stream.synchronize()?;
        if start.elapsed() >= options.warmup {
            break;
        }
    }
    let now = || stream.record_event(Some(sys::CUevent_flags_enum_CU_EVENT_DEFAULT));
    let (start, mut times) = (Instant::now(), [const { Vec::new() }; N]);
    let is_wanted = |&run: &usize| run < options.min_reps || start.elapsed() / (N as u32) < options.rep;
    for _ in (0..options.max_reps.max(options.min_reps).max(1)).take_while(|run| *run == 0 || is_wanted(run)) {
        for (work, times) in all.iter_mut().zip(&mut times) {
            filler.iter_mut().try_for_each(|filler| filler.fill_zeros(stream))?;
            let before = now()?;
            work(stream)?;
            times.push(before.elapsed_ms(&now()?)?);
        }
    }
    Ok(times.map(Measurement))
}
