//! Finds the fastest of some configurations, by timing each.

mod log;
mod record;
mod search;

use super::bench::{BenchOptions, do_bench};
use super::error::{Error, Result};
use cuda_core::__private::Json;
use cuda_core::CudaStream;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use Outcome as Output;
pub use {log::*, record::*, search::*};

/// How a configuration is timed, unless the tuner is told otherwise.
const TIMING: BenchOptions = BenchOptions {
    warmup: Duration::ZERO,
    rep: Duration::from_millis(100),
    min_reps: 3,
    max_reps: 100,
    clear_l2: false,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ParamValue {
    Int(i64),
    Str(String),
}

/// A value for each of the things that are tuned.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Config {
    /// Such as `BM=128,BN=64`.
    pub id: String,
    pub params: BTreeMap<String, ParamValue>,
}

impl Config {
    pub fn new<K: Into<String>>(params: impl IntoIterator<Item = (K, ParamValue)>) -> Self {
        let params: BTreeMap<String, _> = params.into_iter().map(|(name, value)| (name.into(), value)).collect();
        let shown = params.iter().map(|(name, value)| match value {
            ParamValue::Int(number) => format!("{name}={number}"),
            ParamValue::Str(text) => format!("{name}={text}"),
        });
        Self { id: shown.collect::<Vec<_>>().join(","), params }
    }

    pub fn int(&self, name: &str) -> Option<i64> {
        if let ParamValue::Int(number) = self.params.get(name)? { Some(*number) } else { None }
    }

    pub fn str(&self, name: &str) -> Option<&str> {
        if let ParamValue::Str(text) = self.params.get(name)? { Some(text) } else { None }
    }
}

/// A name for a set of configurations, in whatever order. It is the same in every build.
pub fn space_hash(configs: &[Config]) -> String {
    let ids = std::collections::BTreeSet::from_iter(configs.iter().map(|config| &config.id));
    let fnv = |sum: u64, byte: u8| (sum ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    format!("{:016x}", ids.into_iter().flat_map(|id| id.bytes().chain([0])).fold(0xcbf2_9ce4_8422_2325, fnv))
}

#[derive(Clone, Debug)]
pub struct Outcome {
    pub name: String,
    /// None if no configuration ran.
    pub best: Option<Config>,
    pub trials: Vec<Trial>,
}

pub struct Autotuner {
    pub name: String,
    configs: Vec<Config>,
    required: Vec<Config>,
    budget: Option<Duration>,
    timing: BenchOptions,
    log: Option<PathBuf>,
    provenance: LogProvenance,
}

impl Autotuner {
    pub fn new(name: &str) -> Self {
        let (configs, required, provenance) = Default::default();
        Self { name: name.to_owned(), configs, required, budget: None, timing: TIMING, log: None, provenance }
    }

    pub fn configs(mut self, configs: impl IntoIterator<Item = Config>) -> Self {
        self.configs.extend(configs);
        self
    }

    /// Of the configurations so far, keeps those for which `keep` holds.
    pub fn prune(mut self, keep: impl Fn(&Config) -> bool) -> Self {
        self.configs.retain(keep);
        self
    }

    /// No trial but the first starts after this time.
    pub fn budget(mut self, budget: Duration) -> Self {
        self.budget = Some(budget);
        self
    }

    /// These are timed first, whatever the budget and the pruning, so that the best is never worse than they are.
    pub fn require(mut self, configs: impl IntoIterator<Item = Config>) -> Self {
        self.required.extend(configs);
        self
    }

    pub fn bench(self, timing: BenchOptions) -> Self {
        Self { timing, ..self }
    }

    /// Keeps the trials in a [`TrialLog`]. Those that it has already are not timed again.
    pub fn log(self, path: impl Into<PathBuf>) -> Self {
        Self { log: Some(path.into()), ..self }
    }

    /// What the log must have been made with. The three methods below set its parts.
    pub fn provenance(self, provenance: LogProvenance) -> Self {
        Self { provenance, ..self }
    }

    pub fn arch(mut self, arch: impl Into<String>) -> Self {
        self.provenance.arch = Some(arch.into());
        self
    }

    pub fn source_hash(mut self, hash: impl Into<String>) -> Self {
        self.provenance.source_hash = Some(hash.into());
        self
    }

    pub fn tileiras_fingerprint(mut self, fingerprint: impl Into<String>) -> Self {
        self.provenance.tileiras_fingerprint = Some(fingerprint.into());
        self
    }

    /// For each configuration, `setup` gives the function to time, which is called many times.
    pub fn run<L>(
        self,
        stream: &Arc<CudaStream>,
        setup: impl FnMut(&Arc<CudaStream>, &Config) -> Result<L>,
    ) -> Result<Outcome>
    where
        L: FnMut(&Arc<CudaStream>) -> Result<()>,
    {
        self.run_with(GridSearch::new(), stream, setup)
    }

    /// As [`Self::run`], with another way to search.
    pub fn run_with<L>(
        mut self,
        searcher: impl Searcher,
        stream: &Arc<CudaStream>,
        mut setup: impl FnMut(&Arc<CudaStream>, &Config) -> Result<L>,
    ) -> Result<Outcome>
    where
        L: FnMut(&Arc<CudaStream>) -> Result<()>,
    {
        stream.synchronize()?;
        let (mut configs, timing) = (std::mem::take(&mut self.configs), self.timing.clone());
        for config in &self.required {
            configs.extend((!configs.contains(config)).then(|| config.clone()));
        }
        let time =
            &mut |config: &Config| match setup(stream, config).and_then(|launch| do_bench(stream, &timing, launch)) {
                Ok(times) => Trial::measured(&config.id, times.median_ms(), times.min_ms(), times.reps()),
                Err(error) => Trial::invalid(&config.id, error.to_string()),
            };
        self.run_objective_with(searcher, &mut Launches { configs, time })
    }

    /// Searches the objective's configurations, which it times itself, in place of the tuner's.
    pub fn run_objective(self, objective: &mut dyn Objective) -> Result<Outcome> {
        self.run_objective_with(GridSearch::new(), objective)
    }

    /// As [`Self::run_objective`], with another way to search.
    pub fn run_objective_with(self, mut searcher: impl Searcher, objective: &mut dyn Objective) -> Result<Outcome> {
        let configs = objective.configs().to_vec();
        let position = |config: &Config| {
            let absent = || Error::Tuning(format!("`{}` is required, but the objective lacks it", config.id));
            configs.iter().position(|each| each.id == config.id).ok_or_else(absent)
        };
        let required = self.required.iter().map(position).collect::<Result<Vec<_>>>()?;
        let log = TrialLog::open(self.log.as_deref(), &self.name, &space_hash(&configs), &self.provenance)?;
        let end = self.budget.and_then(|budget| Instant::now().checked_add(budget));
        let mut session = Session { known: log.existing_trials(), objective, log, end };
        for index in required {
            let trial = session.measure(index);
            session.known.push(trial);
        }
        let mut trials = searcher.search(&mut session);
        for known in session.known {
            trials.extend(trials.iter().all(|trial| trial.config_id != known.config_id).then_some(known));
        }
        Ok(Outcome { name: self.name, best: best_config(&configs, &trials).cloned(), trials })
    }
}

/// The objective of a tuner that is given a function to time.
struct Launches<'a> {
    configs: Vec<Config>,
    time: &'a mut dyn FnMut(&Config) -> Trial,
}

impl Objective for Launches<'_> {
    fn configs(&self) -> &[Config] {
        &self.configs
    }

    fn measure(&mut self, index: usize) -> Trial {
        (self.time)(&self.configs[index])
    }

    fn budget_remaining(&self) -> Option<Duration> {
        None
    }
}

/// An objective with the tuner's log and budget.
struct Session<'a> {
    objective: &'a mut dyn Objective,
    /// The trials from before the search began.
    known: Vec<Trial>,
    log: TrialLog,
    end: Option<Instant>,
}

impl Objective for Session<'_> {
    fn configs(&self) -> &[Config] {
        self.objective.configs()
    }

    fn measure(&mut self, index: usize) -> Trial {
        if let Some(known) = self.known.iter().rfind(|trial| trial.config_id == self.configs()[index].id) {
            return known.clone();
        }
        let trial = self.objective.measure(index);
        self.log.append(&trial);
        trial
    }

    fn budget_remaining(&self) -> Option<Duration> {
        let own = self.end.map(|end| end.saturating_duration_since(Instant::now()));
        own.into_iter().chain(self.objective.budget_remaining()).min()
    }
}

/// The time on the stream of one call of `launch`, after one that is not timed.
pub fn median_ms(stream: &Arc<CudaStream>, launch: impl FnMut(&Arc<CudaStream>) -> Result<()>) -> Result<f32> {
    Ok(do_bench(stream, &TIMING, launch)?.median_ms())
}

fn failure(path: &Path, problem: impl std::fmt::Display) -> Error {
    Error::Tuning(format!("cannot use {}: {problem}", path.display()))
}

fn table<'a>(fields: impl IntoIterator<Item = (&'a str, Json)>) -> Json {
    Json::Table(fields.into_iter().map(|(name, value)| (name.to_owned(), value)).collect())
}

fn text(word: Option<impl ToString>) -> Json {
    word.map_or(Json::Null, |word| Json::Text(word.to_string()))
}
