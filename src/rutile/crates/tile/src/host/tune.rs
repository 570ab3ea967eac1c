//! Finds the fastest of some configurations, by timing each.

use super::error::Error;
use cuda_core::{CudaStream, sys};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A timing runs for about this long, within the limits on its runs.
const TIMING: Duration = Duration::from_millis(100);
const RUNS: std::ops::RangeInclusive<usize> = 3..=100;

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

#[derive(Clone, Debug)]
pub enum TrialState {
    Measured {
        median_ms: f32,
    },
    /// It failed to be set up, or to run.
    Invalid {
        reason: String,
    },
}

#[derive(Clone, Debug)]
pub struct Trial {
    pub config_id: String,
    pub state: TrialState,
}

#[derive(Clone, Debug)]
pub struct Outcome {
    pub name: String,
    /// None if no configuration ran.
    pub best: Option<Config>,
    pub trials: Vec<Trial>,
}

pub struct Autotuner {
    name: String,
    configs: Vec<Config>,
    budget: Duration,
}

impl Autotuner {
    pub fn new(name: &str) -> Self {
        Self { name: name.to_owned(), configs: Vec::new(), budget: Duration::MAX }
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
        self.budget = budget;
        self
    }

    /// For each configuration, `setup` gives the function to time, which is called many times.
    pub fn run<L>(
        self,
        stream: &Arc<CudaStream>,
        mut setup: impl FnMut(&Arc<CudaStream>, &Config) -> Result<L, Error>,
    ) -> Result<Outcome, Error>
    where
        L: FnMut(&Arc<CudaStream>) -> Result<(), Error>,
    {
        stream.synchronize()?;
        let (start, mut least) = (Instant::now(), f32::INFINITY);
        let mut outcome = Outcome { name: self.name, best: None, trials: Vec::new() };
        for config in self.configs {
            let (timed, config_id) =
                (setup(stream, &config).and_then(|launch| median_ms(stream, launch)), config.id.clone());
            let state = match timed {
                Ok(median_ms) => {
                    if median_ms < least {
                        (least, outcome.best) = (median_ms, Some(config));
                    }
                    TrialState::Measured { median_ms }
                }
                Err(error) => TrialState::Invalid { reason: error.to_string() },
            };
            outcome.trials.push(Trial { config_id, state });
            if start.elapsed() > self.budget {
                break;
            }
        }
        Ok(outcome)
    }
}

/// The time on the stream of one call of `launch`, after one that is not timed.
pub fn median_ms(
    stream: &Arc<CudaStream>,
    mut launch: impl FnMut(&Arc<CudaStream>) -> Result<(), Error>,
) -> Result<f32, Error> {
    let now = || stream.record_event(Some(sys::CUevent_flags_enum_CU_EVENT_DEFAULT));
    launch(stream)?;
    let (start, mut times) = (Instant::now(), Vec::new());
    while times.len() < *RUNS.start() || (times.len() < *RUNS.end() && start.elapsed() < TIMING) {
        let before = now()?;
        launch(stream)?;
        times.push(before.elapsed_ms(&now()?)?);
    }
    times.sort_by(f32::total_cmp);
    Ok(times[times.len() / 2])
}
