//! The command line of the rustc that runs these macros.

use std::sync::OnceLock;

/// With each `@file` replaced by its lines, which is how rustdoc passes the arguments of a documentation test.
fn words() -> &'static [String] {
    static WORDS: OnceLock<Vec<String>> = OnceLock::new();
    let expand = |word: String| match word.strip_prefix('@').map(std::fs::read_to_string) {
        Some(Ok(text)) => text.lines().map(str::to_owned).collect(),
        _ => vec![word],
    };
    WORDS.get_or_init(|| std::env::args_os().flat_map(|word| expand(word.to_string_lossy().into_owned())).collect())
}

/// The values of a long option, in either spelling.
pub fn values(flag: &str) -> Vec<&'static str> {
    let value = |(at, word): (usize, &'static String)| match word.strip_prefix(flag)? {
        "" => words().get(at + 1).map(String::as_str),
        rest => rest.strip_prefix('='),
    };
    words().iter().enumerate().filter_map(value).collect()
}
