//! Timing, and the files of the tuner and of the store of kernels.

use super::{Outcome, fails_with, start};
use cutile::bench::{BenchOptions, do_bench_paired};
use cutile::jit_cache::{FileSystemJitStore, JitStore};
use cutile::tune::*;
use std::path::PathBuf;
use std::time::Duration;

/// A path that does not exist, and is removed afterwards.
struct Scratch(PathBuf);

impl Scratch {
    fn new(name: &str) -> Self {
        Self(std::env::temp_dir().join(format!("rutile-{}-{name}", std::process::id())))
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        _ = std::fs::remove_file(&self.0).or_else(|_| std::fs::remove_dir_all(&self.0));
    }
}

fn config(number: i64) -> Config {
    Config::new([("N", ParamValue::Int(number)), ("kind", ParamValue::Str("a \"b\"\n\\é".into()))])
}

/// Four configurations, whose times are 3, 2, 1 and none. It notes those that it is asked for.
struct Listed(Vec<Config>, Vec<usize>);

impl Objective for Listed {
    fn configs(&self) -> &[Config] {
        &self.0
    }

    fn measure(&mut self, index: usize) -> Trial {
        self.1.push(index);
        Trial::measured(&self.0[index].id, [3.0, 2.0, 1.0, f32::NAN][index], 0.0, 1)
    }

    fn budget_remaining(&self) -> Option<Duration> {
        None
    }
}

#[test]
fn a_search_carries_on_from_its_log() -> Outcome {
    let (log, mut objective) = (Scratch::new("log"), Listed((0..4).map(config).collect(), Vec::new()));
    let tuner = || Autotuner::new("listed").log(&log.0).arch("sm_90");
    let stopped = tuner().require([config(1)]).budget(Duration::ZERO).run_objective(&mut objective)?;
    assert_eq!((stopped.best, &objective.1[..]), (Some(config(1)), &[1, 0][..]));
    std::fs::write(&log.0, std::fs::read_to_string(&log.0)? + "{\"config_id\":\"N")?;
    for _ in 0..2 {
        let outcome = tuner().run_objective(&mut objective)?;
        assert_eq!(
            Vec::from_iter(outcome.trials.iter().map(Trial::median_ms)),
            [Some(3.0), Some(2.0), Some(1.0), None]
        );
        assert_eq!((outcome.best, &objective.1[..]), (Some(config(2)), &[1, 0, 2, 3][..]));
    }
    fails_with(tuner().arch("sm_80").run_objective(&mut objective), "its `arch` is \"sm_90\"");
    fails_with(tuner().require([config(9)]).run_objective(&mut objective), "the objective lacks it");
    objective.0.pop();
    fails_with(tuner().run_objective(&mut objective), "its `space` is");
    std::fs::write(&log.0, "my notes")?;
    fails_with(tuner().run_objective(&mut objective), "it is not a log of trials");
    Ok(())
}

#[test]
fn a_record_is_loaded_only_for_what_it_was_made_for() -> Outcome {
    let (file, [kernel, source_hash, arch, tileiras_fingerprint]) =
        (Scratch::new("record"), ["k", "s", "a", "t"].map(String::from));
    let workspace = Workspace { kernel, source_hash, arch, tileiras_fingerprint, space_hash: None };
    let mut record = Record::new(&workspace);
    for number in [1, -2] {
        let l2_key = Some(L2Key::current("code".into()));
        record.insert(RecordEntry {
            bucket: "small".into(),
            config: config(number),
            median_ms: 0.1,
            samples: 5,
            l2_key,
        });
    }
    record.save(&file.0)?;
    std::fs::write(&file.0, std::fs::read_to_string(&file.0)?.replace(',', " ,\n  ").replace(':', ": "))?;
    let load = |workspace: Workspace, key: &str| Record::load_verified(&file.0, &workspace, |_| Ok(Some(key.into())));
    let (loaded, warnings) = load(Workspace { tileiras_fingerprint: "newer".into(), ..workspace.clone() }, "code")?;
    assert_eq!((format!("{loaded:?}"), warnings.len()), (format!("{record:?}"), 1));
    assert_eq!((loaded.entries.len(), loaded.get("small").unwrap().config.int("N")), (1, Some(-2)));
    fails_with(load(Workspace { source_hash: "edited".into(), ..workspace.clone() }, "code"), "its `source_hash` is");
    fails_with(load(workspace, "other"), "its key for `small` is \"code\", not \"other\"; tune again");
    Ok(())
}

#[test]
fn two_pieces_of_work_are_timed_in_turns() -> Outcome {
    let (_turn, stream) = start();
    let options = BenchOptions { warmup: Duration::ZERO, rep: Duration::ZERO, min_reps: 3, ..BenchOptions::default() };
    let pause = || std::thread::sleep(Duration::from_millis(5));
    let (slow, fast) =
        do_bench_paired(&stream, &options, |stream| Ok(stream.launch_host_function(pause)?), |_| Ok(()))?;
    assert!(slow.reps() == 3 && slow.min_ms() >= 4.9 && fast.min_ms() < slow.min_ms());
    let mut times = slow.times_ms().to_vec();
    times.sort_by(f32::total_cmp);
    assert_eq!([slow.median_ms(), slow.quantile_ms(7.0)], times[1..]);
    Ok(())
}

#[test]
fn a_full_store_drops_its_oldest_values() -> Outcome {
    let (folder, keys) = (Scratch::new("store"), ["a", "b", "c"].map(|digit| digit.repeat(64)));
    let builder = || FileSystemJitStore::builder(&folder.0).capacity_bytes(250);
    let store = builder().open()?;
    for (age, key) in keys.iter().enumerate() {
        store.put(key, &[0; 100])?;
        std::fs::File::open(folder.0.join(key))?
            .set_modified(std::time::UNIX_EPOCH + Duration::from_secs(age as u64))?;
    }
    assert_eq!(keys.map(|key| store.contains(&key).unwrap()), [false, true, true]);
    fails_with(builder().eviction_watermarks(0.5, 0.9).open(), "the low watermark");
    Ok(())
}
