//! Formats the values of a kernel's panic or print. `bundle/messages.py` describes the pieces.

use crate::host::program::{json::Json, list};
use cuda_device::half::{bf16, f16};
use std::ffi::CString;

const RUN_BYTES: usize = 128;
// The bits of Rust's `FormattingOptions`.
const PLUS: u32 = 1 << 21;
const ALTERNATE: u32 = 1 << 23;
const ZERO_PAD: u32 = 1 << 24;
const DEBUG_LOWER_HEX: u32 = 1 << 25;
const DEBUG_UPPER_HEX: u32 = 1 << 26;

/// A place where a kernel panics or prints.
pub struct Site {
    pub kind: String,
    pub location: (String, u32, u32),
    pieces: Vec<Json>,
}

#[derive(Clone)]
enum Scalar {
    Text(String),
    Bool(bool),
    Char(char),
    /// Its sign, its magnitude, and its bits.
    Integer(bool, u128, u128),
    Single(f32),
    Double(f64),
}

impl Site {
    pub fn parse(site: &Json) -> Self {
        let place = &site["location"];
        let location = (place.text(0), place.number(1, 0) as u32, place.number(2, 0) as u32);
        Self { kind: site.text("kind"), location, pieces: list(&site["pieces"], Json::clone) }
    }

    pub fn render(&self, words: &[u8]) -> String {
        if self.kind == "printf" {
            return printf(self.pieces.iter().flat_map(|piece| values(piece, words).0));
        }
        self.pieces.iter().map(|piece| render(piece, words)).collect()
    }
}

fn word(words: &[u8], index: u64) -> usize {
    little_endian(&words[8 * index as usize..][..8]) as usize
}

fn little_endian(bytes: &[u8]) -> u128 {
    bytes.iter().rev().fold(0, |sum, &byte| sum << 8 | u128::from(byte))
}

fn render(piece: &Json, words: &[u8]) -> String {
    if piece.text("scalar").is_empty() {
        return piece.text("text");
    }
    let size = |fixed: &str, sent: &str| {
        piece[sent].as_u64().map(|index| word(words, index)).or(piece[fixed].as_u64().map(|size| size as usize))
    };
    let (width, precision) = (size("width", "width_word").unwrap_or(0), size("precision", "precision_word"));
    let flags = piece.number("flags", 0x6000_0020) as u32;
    let style = Style { name: piece["trait"].as_str().unwrap_or("Display"), flags, width, precision };
    let (values, is_cut) = values(piece, words);
    let mut items: Vec<String> = values.iter().map(|value| style.apply(value)).collect();
    if piece["shape"].is_null() || piece["scalar"] == "str" {
        return items.remove(0) + if is_cut { "..." } else { "" };
    }
    items.extend(is_cut.then(|| "..".to_owned()));
    if flags & ALTERNATE != 0 && !items.is_empty() {
        return format!("[\n    {},\n]", items.join(",\n    "));
    }
    format!("[{}]", items.join(", "))
}

/// Also says whether the device had more than it could send.
fn values(piece: &Json, words: &[u8]) -> (Vec<Scalar>, bool) {
    let (scalar, first) = (piece.text("scalar"), piece.number("word", 0));
    if scalar.is_empty() || piece["shape"] == "constant" {
        return (vec![Scalar::Text(piece.text("text"))], false);
    }
    let size = match scalar.as_str() {
        "bool" | "str" => 1,
        "char" => 4,
        name => name.trim_start_matches(char::is_alphabetic).parse().unwrap_or(64) / 8,
    };
    let rest = &words[8 * first as usize..];
    if piece["shape"] != "run" {
        let slots = rest.chunks(size.max(8)).take(piece.number("count", 1) as usize);
        return (slots.map(|slot| decode(&scalar, &slot[..size])).collect(), false);
    }
    let length = word(words, first);
    let run = &rest[8..][..length.min(RUN_BYTES)];
    let values = match scalar.as_str() {
        "str" => vec![Scalar::Text(run.utf8_chunks().map(|chunk| chunk.valid()).collect())],
        _ => run.chunks_exact(size).map(|bytes| decode(&scalar, bytes)).collect(),
    };
    (values, length > RUN_BYTES)
}

fn decode(scalar: &str, bytes: &[u8]) -> Scalar {
    let (bits, unused) = (little_endian(bytes), 128 - 8 * bytes.len());
    let signed = (bits << unused) as i128 >> unused;
    match scalar {
        "f16" => Scalar::Single(f16::from_bits(bits as u16).to_f32()),
        "bf16" => Scalar::Single(bf16::from_bits(bits as u16).to_f32()),
        "f32" => Scalar::Single(f32::from_bits(bits as u32)),
        "f64" => Scalar::Double(f64::from_bits(bits as u64)),
        "bool" => Scalar::Bool(bits & 1 == 1),
        "char" => Scalar::Char(char::from_u32(bits as u32).unwrap_or(char::REPLACEMENT_CHARACTER)),
        _ if scalar.starts_with('i') => Scalar::Integer(signed < 0, signed.unsigned_abs(), bits),
        _ => Scalar::Integer(false, bits, bits),
    }
}

struct Style<'a> {
    /// Of the formatting trait.
    name: &'a str,
    flags: u32,
    width: usize,
    precision: Option<usize>,
}

impl Style<'_> {
    fn apply(&self, value: &Scalar) -> String {
        let (is_negative, prefix, digits) = match *value {
            Scalar::Text(ref text) if self.name == "Debug" => return format!("{text:?}"),
            Scalar::Char(character) if self.name == "Debug" => return format!("{character:?}"),
            Scalar::Text(ref text) => return self.text(text),
            Scalar::Char(character) => return self.text(&character.to_string()),
            Scalar::Bool(truth) => return self.text(&truth.to_string()),
            Scalar::Integer(is_negative, size, bits) => match self.radix(bits) {
                Some((prefix, digits)) => (false, prefix, digits),
                None if self.name.ends_with("Exp") => (is_negative, "", self.decimal(size)),
                None => (is_negative, "", size.to_string()),
            },
            Scalar::Single(x) => (x.is_sign_negative() && !x.is_nan(), "", self.decimal(x.abs())),
            Scalar::Double(x) => (x.is_sign_negative() && !x.is_nan(), "", self.decimal(x.abs())),
        };
        let plus = if self.flags & PLUS != 0 && digits != "NaN" { "+" } else { "" };
        let start = format!("{}{prefix}", if is_negative { "-" } else { plus });
        if self.flags & ZERO_PAD != 0 {
            return format!("{start}{digits:0>room$}", room = self.width.saturating_sub(start.len()));
        }
        self.pad(start + &digits, 1)
    }

    fn text(&self, text: &str) -> String {
        self.pad(text.chars().take(self.precision.unwrap_or(usize::MAX)).collect(), 0)
    }

    fn radix(&self, bits: u128) -> Option<(&'static str, String)> {
        let is_debug = |flag| self.name == "Debug" && self.flags & flag != 0;
        let (prefix, digits) = match self.name {
            "Octal" => ("0o", format!("{bits:o}")),
            "Binary" => ("0b", format!("{bits:b}")),
            "Pointer" => return Some(("0x", format!("{bits:x}"))),
            name if name == "LowerHex" || is_debug(DEBUG_LOWER_HEX) => ("0x", format!("{bits:x}")),
            name if name == "UpperHex" || is_debug(DEBUG_UPPER_HEX) => ("0x", format!("{bits:X}")),
            _ => return None,
        };
        Some((if self.flags & ALTERNATE != 0 { prefix } else { "" }, digits))
    }

    fn decimal<T: std::fmt::Display + std::fmt::Debug + std::fmt::LowerExp + std::fmt::UpperExp>(
        &self,
        x: T,
    ) -> String {
        match (self.name, self.precision) {
            ("LowerExp", Some(digits)) => format!("{x:.digits$e}"),
            ("LowerExp", None) => format!("{x:e}"),
            ("UpperExp", Some(digits)) => format!("{x:.digits$E}"),
            ("UpperExp", None) => format!("{x:E}"),
            (_, Some(digits)) => format!("{x:.digits$}"),
            ("Debug", None) => format!("{x:?}"),
            (_, None) => format!("{x}"),
        }
    }

    /// Alignments are 0 for left, 1 for right, 2 for centre, and 3 for the type's default.
    fn pad(&self, text: String, default: u32) -> String {
        let fill = char::from_u32(self.flags & 0x1F_FFFF).unwrap_or(' ').to_string();
        let (room, alignment) = (self.width.saturating_sub(text.chars().count()), self.flags >> 29 & 3);
        let before = [0, room, room / 2][if alignment == 3 { default } else { alignment } as usize];
        fill.repeat(before) + &text + &fill.repeat(room - before)
    }
}

/// The first value is a C format.
fn printf(mut values: impl Iterator<Item = Scalar>) -> String {
    let Some(Scalar::Text(format)) = values.next() else { return String::new() };
    let (mut out, mut rest) = (String::new(), format.as_str());
    while let Some((before, after)) = rest.split_once('%')
        && let Some(end) = after.find(|c: char| c.is_ascii_alphabetic() || c == '%')
    {
        let letter = &after[end..=end];
        let mut options = after[..end].to_owned();
        while options.contains('*')
            && let Some(Scalar::Integer(is_negative, size, _)) = values.next()
        {
            let number = format!("{}{size}", if is_negative { "-" } else { "" });
            options = options.replacen('*', &number, 1);
        }
        options.truncate(options.find(".-").unwrap_or(options.len()));
        out += before;
        out += &if letter == "%" { "%".to_owned() } else { convert(&options, letter, values.next()) };
        rest = &after[end + 1..];
    }
    out + rest
}

/// The C library does all of it but `%b` and `%p`.
fn convert(options: &str, letter: &str, value: Option<Scalar>) -> String {
    macro_rules! c_format {
        ($conversion:expr, $value:expr) => {{
            let (format, value) = (CString::new(format!("%{options}{}", $conversion)).unwrap_or_default(), $value);
            let length = unsafe { libc::snprintf(std::ptr::null_mut(), 0, format.as_ptr(), value) }.max(0) as usize;
            let mut text = vec![0u8; length + 1];
            unsafe { libc::snprintf(text.as_mut_ptr().cast(), text.len(), format.as_ptr(), value) };
            String::from_utf8_lossy(&text[..length]).into_owned()
        }};
    }
    let string = |text: String| {
        let text = CString::new(text).unwrap_or_default();
        c_format!("s", text.as_ptr())
    };
    match (letter, value) {
        ("b", Some(Scalar::Integer(_, _, bits))) => {
            let is_filled = options.trim_start_matches(['+', ' ', '#']).starts_with('0') && !options.contains('-');
            string(format!("{bits:b}")).replace(' ', if is_filled { "0" } else { " " })
        }
        ("p", Some(Scalar::Integer(_, _, bits))) => string(format!("{bits:#x}")),
        ("c", Some(Scalar::Integer(_, _, bits))) => c_format!("c", bits as i32),
        ("d" | "i" | "u" | "x" | "X" | "o", Some(Scalar::Integer(_, _, bits))) => {
            c_format!(format!("ll{letter}"), bits as u64)
        }
        ("e" | "E" | "f" | "F" | "g" | "G" | "a" | "A", Some(Scalar::Double(x))) => c_format!(letter, x),
        (_, Some(Scalar::Text(text))) => string(text),
        _ => "?".to_owned(),
    }
}
