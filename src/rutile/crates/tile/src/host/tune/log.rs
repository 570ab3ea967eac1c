//! A file of trials, from which a search that was stopped carries on. Each line is JSON, and the first names the search.

use super::{Trial, TrialState, Workspace, failure, table, text};
use crate::host::error::Result;
use cuda_core::__private::Json;
use std::io::{Read, Write};
use std::{fs::File, path::Path};

/// What the times in a log depend on. A part that is `None` is not compared.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LogProvenance {
    pub arch: Option<String>,
    pub source_hash: Option<String>,
    /// Any name for the compiler.
    pub tileiras_fingerprint: Option<String>,
}

impl LogProvenance {
    pub fn from_workspace(workspace: &Workspace) -> Self {
        Self {
            arch: Some(workspace.arch.clone()),
            source_hash: Some(workspace.source_hash.clone()),
            tileiras_fingerprint: Some(workspace.tileiras_fingerprint.clone()),
        }
    }
}

#[derive(Debug, Default)]
pub struct TrialLog {
    file: Option<File>,
    earlier: Vec<Trial>,
}

impl TrialLog {
    /// Makes the file if it is new, and fails if it is of another search. With no path, nothing is kept.
    pub fn open(path: Option<&Path>, tuner: &str, space: &str, provenance: &LogProvenance) -> Result<Self> {
        let Some(path) = path else { return Ok(Self::default()) };
        let LogProvenance { arch, source_hash, tileiras_fingerprint } = provenance;
        let heading = [
            ("tuner", text(Some(tuner))),
            ("space", text(Some(space))),
            ("arch", text(arch.as_ref())),
            ("source_hash", text(source_hash.as_ref())),
            ("tileiras_fingerprint", text(tileiras_fingerprint.as_ref())),
        ];
        let (mut content, failed) = (Vec::new(), |error| failure(path, error));
        let mut file = File::options().read(true).append(true).create(true).open(path).map_err(failed)?;
        if file.read_to_end(&mut content).map_err(failed)? == 0 {
            writeln!(file, "{}", table(heading)).map_err(failed)?;
            return Ok(Self { file: Some(file), earlier: Vec::new() });
        }
        let mut lines = content.split(|&byte| byte == b'\n').map(Json::parse);
        let first = lines.next().flatten().filter(|first| first.get("tuner").is_some());
        let first = first.ok_or_else(|| failure(path, "it is not a log of trials"))?;
        let differs =
            |(name, ours): &&(&str, Json)| !ours.is_null() && !first[*name].is_null() && first[*name] != *ours;
        if let Some((name, ours)) = heading.iter().find(differs) {
            let problem =
                format!("its `{name}` is {}, and this search has {ours}; delete it to start again", first[*name]);
            return Err(failure(path, problem));
        }
        let trial = |line: Json| match line["median_ms"].as_f64() {
            Some(median) => Trial::measured(line.text("config_id"), median as f32, 0.0, 0),
            None => Trial::invalid(line.text("config_id"), line.text("reason")),
        };
        // A process that was killed may have left half of a line.
        if !content.ends_with(b"\n") {
            writeln!(file).map_err(failed)?;
        }
        Ok(Self { file: Some(file), earlier: lines.flatten().map(trial).collect() })
    }

    /// Those that the file had when it was opened.
    pub fn existing_trials(&self) -> Vec<Trial> {
        self.earlier.clone()
    }

    /// If the file cannot be written, this warns once, and keeps no further trial.
    pub fn append(&mut self, trial: &Trial) {
        let outcome = match &trial.state {
            TrialState::Measured { median_ms } => ("median_ms", Json::Fraction((*median_ms).into())),
            TrialState::Invalid { reason } => ("reason", text(Some(reason))),
        };
        let line = format!("{}\n", table([("config_id", text(Some(&trial.config_id))), outcome]));
        if let Some(Err(error)) = self.file.as_mut().map(|file| file.write_all(line.as_bytes())) {
            eprintln!("rutile: warning: the log of trials cannot be written: {error}");
            self.file = None;
        }
    }
}
