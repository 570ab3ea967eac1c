//! Launch rules as data. `bundle/rules.py` defines them.

use super::{json::Json, list};
use crate::host::launch::arguments::Packed;
use crate::host::launch::shape::Shape;

pub enum Expression {
    Number(i128),
    /// The offset and the size of a number among the arguments.
    Read(usize, usize),
    Threads(usize),
    Grid(usize),
    Block(usize),
    Shared,
    If(Box<[Self; 3]>),
    Checked(Box<Self>),
    Binary(fn(i128, i128) -> Option<i128>, Box<[Self; 2]>),
}

impl Expression {
    /// A number that is too large for JSON's readers comes as a string.
    pub fn parse(json: &Json) -> Self {
        let (operand, index) = (|k: usize| Self::parse(&json[k]), |k: usize| json.number(k, 0) as usize);
        let operator: fn(i128, i128) -> Option<i128> = match json[0].as_str().unwrap_or_default() {
            "read" => return Self::Read(index(1), index(2)),
            "threads" => return Self::Threads(index(1)),
            "grid" => return Self::Grid(index(1)),
            "block" => return Self::Block(index(1)),
            "shared" => return Self::Shared,
            "if" => return Self::If(Box::new([1, 2, 3].map(operand))),
            "checked" => return Self::Checked(Box::new(operand(1))),
            "" => match json.as_i64().map(i128::from).or_else(|| json.as_str()?.parse().ok()) {
                Some(number) => return Self::Number(number),
                None => return Self::Checked(Box::new(Self::Number(-1))),
            },
            "+" => i128::checked_add,
            "-" => i128::checked_sub,
            "*" => i128::checked_mul,
            "/" => |a, b| if b == 0 { Some(0) } else { (a - floored_remainder(a, b)?).checked_div(b) },
            "%" => |a, b| if b == 0 { Some(0) } else { floored_remainder(a, b) },
            "&" => |a, b| Some(a & b),
            "|" => |a, b| Some(a | b),
            "^" => |a, b| Some(a ^ b),
            "<<" => |a, b| a.checked_mul(2i128.checked_pow(b as u32 & 127)?),
            ">>" => |a, b| Some(a >> b.clamp(0, 127)),
            "<" => |a, b| Some((a < b).into()),
            "<=" => |a, b| Some((a <= b).into()),
            "==" => |a, b| Some((a == b).into()),
            "!=" => |a, b| Some((a != b).into()),
            "min" => |a, b| Some(a.min(b)),
            "max" => |a, b| Some(a.max(b)),
            "wrap" => |bits, a| Some(a & (2i128.checked_pow(bits as u32)? - 1)),
            "signed" => |bits, a| Some(a << (128 - bits) >> (128 - bits)),
            _ => |_, _| None,
        };
        // `min` and `max` take any number of operands.
        let others = 2..json.as_array().map_or(0, Vec::len);
        others.fold(operand(1), |earlier, k| Self::Binary(operator, Box::new([earlier, operand(k)])))
    }

    /// `None` where a checked value leaves 64 bits, or any value leaves 128.
    pub fn evaluate(&self, arguments: &Packed, shape: &Shape) -> Option<i128> {
        let value = |part: &Self| part.evaluate(arguments, shape);
        match *self {
            Self::Number(number) => Some(number),
            Self::Read(offset, size) => arguments.read(offset, size).try_into().ok(),
            Self::Threads(axis) => Some(i128::from(u64::from(shape.grid[axis]) * u64::from(shape.block[axis]))),
            Self::Grid(axis) => Some(shape.grid[axis].into()),
            Self::Block(axis) => Some(shape.block[axis].into()),
            Self::Shared => Some(shape.shared_bytes.into()),
            Self::If(ref parts) => value(&parts[if value(&parts[0])? != 0 { 1 } else { 2 }]),
            Self::Checked(ref part) => value(part).filter(|&number| u64::try_from(number).is_ok()),
            Self::Binary(operator, ref parts) => operator(value(&parts[0])?, value(&parts[1])?),
        }
    }

    #[inline]
    pub fn holds(&self, arguments: &Packed, shape: &Shape) -> bool {
        self.evaluate(arguments, shape).is_some_and(|value| value != 0)
    }

    /// The offset and the size of each argument that it depends on.
    pub fn reads(&self) -> Vec<(usize, usize)> {
        match self {
            Self::Read(offset, size) => vec![(*offset, *size)],
            Self::If(parts) => parts.iter().flat_map(Self::reads).collect(),
            Self::Binary(_, parts) => parts.iter().flat_map(Self::reads).collect(),
            Self::Checked(part) => part.reads(),
            _ => Vec::new(),
        }
    }
}

/// With the divisor's sign, as Python's is.
fn floored_remainder(a: i128, b: i128) -> Option<i128> {
    a.checked_rem(b).map(|rest| if rest != 0 && (rest < 0) != (b < 0) { rest + b } else { rest })
}

pub struct Condition {
    pub test: Expression,
    /// Completes "kernel `k` ..." when the test fails.
    pub message: String,
}

fn conditions(json: &Json) -> Vec<Condition> {
    list(json, |each| Condition { test: Expression::parse(&each["test"]), message: each.text("message") })
}

pub struct Inference {
    pub extents: Vec<Expression>,
    pub conditions: Vec<Condition>,
    /// Whether the kernel takes the three extents as hidden parameters.
    pub is_limited: bool,
}

pub struct Rules {
    pub block: Option<[u32; 3]>,
    pub max_threads: u32,
    pub shared_bytes: u32,
    /// What a launch gets that asks for no dynamic shared memory.
    pub own_shared_bytes: u32,
    pub conditions: Vec<Condition>,
    pub inference: Option<Inference>,
    pub why_not_inferred: String,
    /// Whether the aligned variant assumes a 1-D launch.
    pub is_flat: bool,
    pub is_tiled: bool,
    pub warnings: Vec<Condition>,
    pub cluster: Option<[u32; 3]>,
    pub is_cooperative: bool,
}

impl Rules {
    pub fn parse(json: &Json) -> Self {
        let triple = |name: &str| json.get(name).map(|sizes| [0, 1, 2].map(|axis| sizes.number(axis, 1) as u32));
        Self {
            block: triple("block"),
            max_threads: json.number("max_threads", 1024) as u32,
            shared_bytes: json.number("shared_bytes", 0) as u32,
            own_shared_bytes: json.number("own_shared_bytes", 0) as u32,
            conditions: conditions(&json["conditions"]),
            inference: json.get("inference").map(|inference| Inference {
                extents: list(&inference["extents"], Expression::parse),
                conditions: conditions(&inference["conditions"]),
                is_limited: inference["limited"] == true,
            }),
            why_not_inferred: json.text("why_not_inferred"),
            is_flat: json["flat"] == true,
            is_tiled: json["tiled"] == true,
            warnings: conditions(&json["warnings"]),
            cluster: triple("cluster"),
            is_cooperative: json["cooperative"] == true,
        }
    }
}
