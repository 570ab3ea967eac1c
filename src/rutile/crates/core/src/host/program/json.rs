//! Reads and writes JSON, for a program's manifest and the tuner's files.
//!
//! A library would not do. `serde_json` implements `PartialEq<Value>` for every number, so merely linking it makes
//! `assert_eq!(x.iter().sum::<u32>(), y.into())` ambiguous in the user's crate.

use std::{fmt, ops::Index};

#[derive(Clone, Debug, PartialEq)]
pub enum Json {
    Null,
    Bool(bool),
    Number(i128),
    Fraction(f64),
    Text(String),
    List(Vec<Json>),
    Table(Vec<(String, Json)>),
}

/// A field's name, or a position in a list.
pub trait Key {
    fn find<'a>(&self, json: &'a Json) -> Option<&'a Json>;
}

impl Key for usize {
    fn find<'a>(&self, json: &'a Json) -> Option<&'a Json> {
        json.as_array()?.get(*self)
    }
}

impl Key for &str {
    fn find<'a>(&self, json: &'a Json) -> Option<&'a Json> {
        let Json::Table(fields) = json else { return None };
        fields.iter().find(|(name, _)| name == self).map(|(_, value)| value)
    }
}

/// What is missing is null.
impl<K: Key> Index<K> for Json {
    type Output = Self;

    fn index(&self, key: K) -> &Self {
        self.get(key).unwrap_or(&Self::Null)
    }
}

impl Json {
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let mut reader = Reader(str::from_utf8(bytes).ok()?);
        reader.value().filter(|_| reader.0.trim().is_empty())
    }

    pub fn get(&self, key: impl Key) -> Option<&Self> {
        key.find(self)
    }

    pub fn as_array(&self) -> Option<&Vec<Self>> {
        if let Self::List(items) = self { Some(items) } else { None }
    }

    pub fn as_str(&self) -> Option<&str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    pub fn as_i64(&self) -> Option<i64> {
        if let Self::Number(number) = *self { number.try_into().ok() } else { None }
    }

    pub fn as_u64(&self) -> Option<u64> {
        if let Self::Number(number) = *self { number.try_into().ok() } else { None }
    }

    pub fn as_f64(&self) -> Option<f64> {
        if let Self::Fraction(number) = *self { Some(number) } else { self.as_i64().map(|whole| whole as f64) }
    }

    pub fn is_null(&self) -> bool {
        matches!(self, Self::Null)
    }

    /// A field at its default is left out of a manifest.
    pub fn text(&self, key: impl Key) -> String {
        self[key].as_str().unwrap_or_default().to_owned()
    }

    pub fn number(&self, key: impl Key, default: u64) -> u64 {
        self[key].as_u64().unwrap_or(default)
    }
}

/// On one line. A number that is not finite is null.
impl fmt::Display for Json {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let escape = |letter: char| match letter {
            '"' | '\\' | ..' ' => format!("\\u{:04x}", letter as u32),
            _ => letter.into(),
        };
        let field = |(name, value): &(String, Self)| format!("{}:{value}", Self::Text(name.clone()));
        match self {
            Self::Bool(truth) => truth.fmt(f),
            Self::Number(number) => number.fmt(f),
            Self::Fraction(number) if number.is_finite() => number.fmt(f),
            Self::Null | Self::Fraction(_) => f.write_str("null"),
            Self::Text(text) => write!(f, "\"{}\"", String::from_iter(text.chars().map(escape))),
            Self::List(items) => write!(f, "[{}]", Vec::from_iter(items.iter().map(Self::to_string)).join(",")),
            Self::Table(fields) => write!(f, "{{{}}}", Vec::from_iter(fields.iter().map(field)).join(",")),
        }
    }
}

impl PartialEq<bool> for Json {
    fn eq(&self, other: &bool) -> bool {
        *self == Self::Bool(*other)
    }
}

impl PartialEq<&str> for Json {
    fn eq(&self, other: &&str) -> bool {
        self.as_str() == Some(other)
    }
}

/// What is left to read.
struct Reader<'a>(&'a str);

impl Reader<'_> {
    fn skip(&mut self, start: &str) -> bool {
        self.0.trim_ascii_start().strip_prefix(start).map(|rest| self.0 = rest).is_some()
    }

    fn take(&mut self, length: usize) -> Option<&str> {
        let taken;
        (taken, self.0) = self.0.split_at_checked(length)?;
        Some(taken)
    }

    fn value(&mut self) -> Option<Json> {
        let field = |reader: &mut Self| Some((reader.text().filter(|_| reader.skip(":"))?, reader.value()?));
        self.skip("");
        match *self.0.as_bytes().first()? {
            b'n' => self.skip("null").then_some(Json::Null),
            b't' => self.skip("true").then_some(Json::Bool(true)),
            b'f' => self.skip("false").then_some(Json::Bool(false)),
            b'"' => self.text().map(Json::Text),
            b'[' => self.items("]", Self::value).map(Json::List),
            b'{' => self.items("}", field).map(Json::Table),
            _ => {
                let text = self.take(self.0.find([',', ']', '}'])?)?.trim_ascii_end();
                text.parse().map(Json::Number).ok().or_else(|| text.parse().map(Json::Fraction).ok())
            }
        }
    }

    fn items<T>(&mut self, end: &str, item: impl Fn(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        self.take(1)?;
        let mut items = Vec::new();
        while !self.skip(end) {
            (items.is_empty() || self.skip(",")).then_some(())?;
            items.push(item(self)?);
        }
        Some(items)
    }

    /// Goes through UTF-16, in which an escape may be half of a character.
    fn text(&mut self) -> Option<String> {
        self.skip("\"").then_some(())?;
        let mut units = Vec::new();
        loop {
            units.extend(self.take(self.0.find(['"', '\\'])?)?.encode_utf16());
            if self.take(1)? == "\"" {
                return Some(String::from_utf16_lossy(&units));
            }
            units.push(match self.take(1)?.as_bytes()[0] {
                b'u' => u16::from_str_radix(self.take(4)?, 16).ok()?,
                b'b' => 8,
                b't' => 9,
                b'n' => 10,
                b'f' => 12,
                b'r' => 13,
                itself => itself.into(),
            });
        }
    }
}
