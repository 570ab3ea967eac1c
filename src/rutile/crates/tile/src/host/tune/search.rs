//! What is searched, and the ways to search it.

use super::Config;
use std::time::Duration;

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

impl Trial {
    /// A trial keeps only the median. One that is negative or not finite makes it invalid.
    pub fn measured(config_id: impl Into<String>, median_ms: f32, _min_ms: f32, _reps: usize) -> Self {
        match (0.0..f32::INFINITY).contains(&median_ms) {
            true => Self { config_id: config_id.into(), state: TrialState::Measured { median_ms } },
            false => Self::invalid(config_id, format!("its time was {median_ms} ms")),
        }
    }

    pub fn invalid(config_id: impl Into<String>, reason: impl Into<String>) -> Self {
        Self { config_id: config_id.into(), state: TrialState::Invalid { reason: reason.into() } }
    }

    pub fn median_ms(&self) -> Option<f32> {
        if let TrialState::Measured { median_ms } = self.state { Some(median_ms) } else { None }
    }
}

/// Some configurations, and a way to time each.
pub trait Objective {
    fn configs(&self) -> &[Config];
    fn measure(&mut self, index: usize) -> Trial;
    /// None if there is no limit.
    fn budget_remaining(&self) -> Option<Duration>;
}

/// Decides which configurations to time.
pub trait Searcher {
    fn search(&mut self, objective: &mut dyn Objective) -> Vec<Trial>;
}

/// Times the configurations in order. No trial but the first starts once the budget is spent.
#[derive(Default)]
pub struct GridSearch(Vec<Trial>);

impl GridSearch {
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes these trials as they are, and does not time their configurations again.
    pub fn resume(self, known: Vec<Trial>) -> Self {
        Self(known)
    }
}

impl Searcher for GridSearch {
    fn search(&mut self, objective: &mut dyn Objective) -> Vec<Trial> {
        let mut trials = Vec::new();
        for index in 0..objective.configs().len() {
            let known = self.0.iter().find(|trial| trial.config_id == objective.configs()[index].id).cloned();
            let has_time = trials.is_empty() || objective.budget_remaining() != Some(Duration::ZERO);
            trials.extend(known.or_else(|| has_time.then(|| objective.measure(index))));
        }
        trials
    }
}

/// The first of those with the least time.
pub fn best_config<'a>(configs: &'a [Config], trials: &[Trial]) -> Option<&'a Config> {
    let timed = |trial: &Trial| {
        Some((
            configs.iter().find(|config| config.id == trial.config_id)?,
            trial.median_ms().filter(|ms| !ms.is_nan())?,
        ))
    };
    trials.iter().filter_map(timed).min_by(|a, b| a.1.total_cmp(&b.1)).map(|(config, _)| config)
}
