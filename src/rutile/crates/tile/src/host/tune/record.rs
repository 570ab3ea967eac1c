//! A file of the best configurations, which a program ships with and loads without tuning.

use super::{Config, ParamValue, failure, table, text};
use crate::host::error::Result;
use cuda_core::__private::Json;
use std::path::Path;
use std::time::SystemTime;

const SCHEMA: u32 = 1;
/// Without the build metadata, which only names a project's copy of this crate.
const VERSION: &str = concat!(
    "rutile ",
    env!("CARGO_PKG_VERSION_MAJOR"),
    ".",
    env!("CARGO_PKG_VERSION_MINOR"),
    ".",
    env!("CARGO_PKG_VERSION_PATCH")
);

/// What a program has now, to which a record is compared. The names are yours to choose.
#[derive(Clone, Debug)]
pub struct Workspace {
    pub kernel: String,
    pub source_hash: String,
    pub arch: String,
    /// Any name for the compiler.
    pub tileiras_fingerprint: String,
    /// From [`space_hash`](super::space_hash).
    pub space_hash: Option<String>,
}

/// A digest of the code that was timed.
#[derive(Clone, Debug)]
pub enum L2Key {
    Tagged { schema: u32, digest: String },
    Untagged(String),
}

impl L2Key {
    pub fn current(digest: String) -> Self {
        Self::Tagged { schema: SCHEMA, digest }
    }

    pub fn digest(&self) -> &str {
        let (Self::Tagged { digest, .. } | Self::Untagged(digest)) = self;
        digest
    }

    /// The digest, or why it cannot be compared with a current one.
    pub fn comparable(&self) -> Result<&str, String> {
        match self {
            Self::Tagged { schema: SCHEMA, digest } => Ok(digest),
            Self::Tagged { schema, .. } => Err(format!("its key has the schema {schema}, and not {SCHEMA}")),
            Self::Untagged(_) => Err("its key has no schema".to_owned()),
        }
    }
}

/// The best configuration for one kind of input, which `bucket` names.
#[derive(Clone, Debug)]
pub struct RecordEntry {
    pub bucket: String,
    pub config: Config,
    pub median_ms: f32,
    pub samples: usize,
    pub l2_key: Option<L2Key>,
}

impl RecordEntry {
    fn to_json(&self) -> Json {
        let value = |value: &ParamValue| match value {
            ParamValue::Int(number) => Json::Number((*number).into()),
            ParamValue::Str(word) => text(Some(word)),
        };
        let schema =
            if let Some(L2Key::Tagged { schema, .. }) = self.l2_key { Json::Number(schema.into()) } else { Json::Null };
        table([
            ("bucket", text(Some(&self.bucket))),
            ("params", table(self.config.params.iter().map(|(name, each)| (name.as_str(), value(each))))),
            ("median_ms", Json::Fraction(self.median_ms.into())),
            ("samples", Json::Number(self.samples as _)),
            ("key", text(self.l2_key.as_ref().map(L2Key::digest))),
            ("key_schema", schema),
        ])
    }

    fn parse(json: &Json) -> Option<Self> {
        let Json::Table(params) = &json["params"] else { return None };
        let param = |(name, value): &(String, Json)| {
            let word = || Some(ParamValue::Str(value.as_str()?.to_owned()));
            Some((name.clone(), value.as_i64().map(ParamValue::Int).or_else(word)?))
        };
        let key = |digest: &str| match json["key_schema"].as_u64() {
            Some(schema) => L2Key::Tagged { schema: schema as u32, digest: digest.to_owned() },
            None => L2Key::Untagged(digest.to_owned()),
        };
        Some(Self {
            bucket: json["bucket"].as_str()?.to_owned(),
            config: Config::new(params.iter().map(param).collect::<Option<Vec<_>>>()?),
            median_ms: json["median_ms"].as_f64().unwrap_or(f64::NAN) as f32,
            samples: json["samples"].as_u64()? as usize,
            l2_key: json["key"].as_str().map(key),
        })
    }
}

#[derive(Clone, Debug)]
pub struct Record {
    pub schema: u32,
    pub kernel: String,
    pub source_hash: String,
    pub cutile_version: String,
    pub tileiras_fingerprint: String,
    pub arch: String,
    /// The host's name.
    pub machine: String,
    pub created_unix_secs: u64,
    pub space_hash: Option<String>,
    /// A note of how the results were checked.
    pub gate: Option<String>,
    pub entries: Vec<RecordEntry>,
}

impl Record {
    pub fn new(workspace: &Workspace) -> Self {
        let Workspace { kernel, source_hash, arch, tileiras_fingerprint, space_hash } = workspace.clone();
        Self {
            schema: SCHEMA,
            kernel,
            source_hash,
            cutile_version: VERSION.to_owned(),
            tileiras_fingerprint,
            arch,
            machine: std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default().trim().to_owned(),
            created_unix_secs: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
            space_hash,
            gate: None,
            entries: Vec::new(),
        }
    }

    /// It replaces any entry for its bucket.
    pub fn insert(&mut self, entry: RecordEntry) {
        self.entries.retain(|other| other.bucket != entry.bucket);
        self.entries.push(entry);
        self.entries.sort_by(|a, b| a.bucket.cmp(&b.bucket));
    }

    pub fn get(&self, bucket: &str) -> Option<&RecordEntry> {
        self.entries.iter().find(|entry| entry.bucket == bucket)
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        let json = table([
            ("schema", Json::Number(self.schema.into())),
            ("kernel", text(Some(&self.kernel))),
            ("source_hash", text(Some(&self.source_hash))),
            ("cutile_version", text(Some(&self.cutile_version))),
            ("tileiras_fingerprint", text(Some(&self.tileiras_fingerprint))),
            ("arch", text(Some(&self.arch))),
            ("machine", text(Some(&self.machine))),
            ("created_unix_secs", Json::Number(self.created_unix_secs.into())),
            ("space_hash", text(self.space_hash.as_ref())),
            ("gate", text(self.gate.as_ref())),
            ("entries", Json::List(self.entries.iter().map(RecordEntry::to_json).collect())),
        ]);
        crate::host::jit_cache::write_whole(path, format!("{json}\n").as_bytes()).map_err(|error| failure(path, error))
    }

    pub fn load(path: &Path) -> Result<Self> {
        let content = std::fs::read(path).map_err(|error| failure(path, error))?;
        let json = Json::parse(&content).filter(|json| json["schema"].as_u64() == Some(SCHEMA.into()));
        let parse = |json: Json| {
            let word = |name: &str| json[name].as_str().map(str::to_owned);
            Some(Self {
                schema: SCHEMA,
                kernel: word("kernel")?,
                source_hash: word("source_hash")?,
                cutile_version: word("cutile_version")?,
                tileiras_fingerprint: word("tileiras_fingerprint")?,
                arch: word("arch")?,
                machine: word("machine")?,
                created_unix_secs: json["created_unix_secs"].as_u64()?,
                space_hash: word("space_hash"),
                gate: word("gate"),
                entries: json["entries"].as_array()?.iter().map(RecordEntry::parse).collect::<Option<_>>()?,
            })
        };
        json.and_then(parse).ok_or_else(|| failure(path, "it is not a tuning record that this Rutile wrote"))
    }

    /// Loads a record, and gives warnings with it.
    ///
    /// It fails if the kernel, its source, the architecture or the space differ, or if `current_key` gives another digest
    /// than an entry has. Another compiler, or a key that cannot be compared, is a warning.
    pub fn load_verified(
        path: &Path,
        workspace: &Workspace,
        mut current_key: impl FnMut(&RecordEntry) -> Result<Option<String>>,
    ) -> Result<(Self, Vec<String>)> {
        let (record, mut warnings) = (Self::load(path)?, Vec::new());
        let change =
            |name: &str, was: &str, is: &str| (was != is).then(|| format!("its {name} is {was:?}, not {is:?}"));
        let stale = |change: String| Err(failure(path, format!("{change}; tune again")));
        let spaces = record.space_hash.as_ref().zip(workspace.space_hash.as_ref());
        change("`kernel`", &record.kernel, &workspace.kernel)
            .or(change("`source_hash`", &record.source_hash, &workspace.source_hash))
            .or(change("`arch`", &record.arch, &workspace.arch))
            .or(spaces.and_then(|(was, is)| change("`space_hash`", was, is)))
            .map_or(Ok(()), stale)?;
        warnings.extend(change("compiler", &record.tileiras_fingerprint, &workspace.tileiras_fingerprint));
        warnings.extend(change("version", &record.cutile_version, VERSION));
        for entry in &record.entries {
            let bucket = &entry.bucket;
            match entry.l2_key.as_ref().map(L2Key::comparable) {
                Some(Ok(was)) => {
                    let changed = current_key(entry)?.and_then(|is| change(&format!("key for `{bucket}`"), was, &is));
                    changed.map_or(Ok(()), stale)?;
                }
                Some(Err(reason)) => warnings.push(format!("`{bucket}` was not checked, because {reason}")),
                None => {}
            }
        }
        Ok((record, warnings))
    }
}
