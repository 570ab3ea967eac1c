//! The generic arguments of one launch.

use super::arguments::Bound;
use super::entry::Entry;
use cuda_core::DType;
use std::borrow::Cow;
use std::fmt;

/// Gives the generics that rustc has inferred, by position.
pub type Typed = fn() -> Vec<(usize, Generic)>;

#[derive(Clone, PartialEq)]
pub enum Generic {
    Number(i64),
    /// Rust source.
    Text(Cow<'static, str>),
}

impl Generic {
    pub fn element<T: DType>() -> Self {
        Self::Text(T::DTYPE.as_str().into())
    }

    pub fn constant(value: impl fmt::Debug) -> Self {
        Self::parse(format!("{value:?}"))
    }

    pub(crate) fn parse(text: String) -> Self {
        text.trim().parse().map_or_else(|_| Self::Text(text.trim().to_owned().into()), Self::Number)
    }
}

/// Whether an instance that spells its argument as `name` is one for `T`.
pub const fn is_named<T: DType>(name: &str) -> bool {
    T::DTYPE.as_str().eq_ignore_ascii_case(name)
}

impl fmt::Display for Generic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => number.fmt(f),
            Self::Text(text) => text.fmt(f),
        }
    }
}

/// Whether the shapes fit the result is checked against the compiled kernel.
pub fn resolve(
    entry: &Entry,
    given: Option<Vec<String>>,
    typed: Vec<(usize, Generic)>,
    arguments: &[Bound<'_>],
) -> Result<Vec<Generic>, String> {
    let names = entry.generics;
    if let Some(given) = given {
        if given.len() != names.len() {
            return Err(format!("takes {} generics ({}), not {given:?}", names.len(), listed(names.iter())));
        }
        let given: Vec<Generic> = given.into_iter().map(Generic::parse).collect();
        return match typed.iter().find(|(position, value)| given[*position] != *value) {
            Some((at, value)) => {
                Err(format!("is given `{}` for `{}`, but its arguments have `{value}`", given[*at], names[*at]))
            }
            None => Ok(given),
        };
    }
    let mut found: Vec<Option<Generic>> = vec![None; names.len()];
    for (position, value) in typed {
        found[position] = Some(value);
    }
    // What follows from axes such as `2 * N`, in case no axis is `N` itself.
    let mut solved = Vec::new();
    for ((name, shapes), argument) in entry.parameters.iter().zip(arguments) {
        let Bound::Tensor { storage, slab, map, .. } = argument else { continue };
        let whole = &storage.layout.shape;
        for (number, axes) in shapes.iter().enumerate() {
            let cut = if number == 0 { slab } else { map };
            let rank = if cut.is_empty() { whole.len() } else { cut.len() };
            if rank != axes.len() {
                let what =
                    if cut.is_empty() { format!("the shape {whole:?}") } else { format!("a partition with {cut:?}") };
                return Err(format!("has {} axes in `{name}`, so it cannot take {what}", axes.len()));
            }
            for (axis, (position, factor, divisor)) in
                axes.iter().enumerate().filter_map(|(axis, named)| Some((axis, (*named)?)))
            {
                let extent = cut.get(axis).map_or_else(|| whole[axis].into(), |&extent| extent as i64);
                if (factor, divisor) == (1, 1) {
                    found[position].get_or_insert(Generic::Number(extent));
                } else if extent % factor == 0 {
                    solved.push((position, extent / factor * divisor));
                }
            }
        }
    }
    for (position, value) in solved {
        found[position].get_or_insert(Generic::Number(value));
    }
    if found.contains(&None) {
        let missing = listed(names.iter().zip(&found).filter(|(_, value)| value.is_none()).map(|(name, _)| name));
        return Err(format!(
            "is generic, and nothing settles {missing}: give `.generics(..)` all of {}",
            listed(names.iter())
        ));
    }
    Ok(found.into_iter().flatten().collect())
}

/// `#[cutile::module]` has made `S__0` and `S__1` of `const S: [i32; 2]`.
fn listed<'a>(names: impl Iterator<Item = &'a &'a str>) -> String {
    let shown = |name: &&str| match name.rsplit_once("__") {
        Some((array, axis)) if axis.parse::<u8>().is_ok() => format!("`{array}[{axis}]`"),
        _ => format!("`{name}`"),
    };
    names.map(shown).collect::<Vec<_>>().join(", ")
}
