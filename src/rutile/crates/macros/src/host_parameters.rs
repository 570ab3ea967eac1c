//! What a launcher takes for each of a kernel's parameters. That goes by spelling, and the launch checks it.

use crate::entries::within;
use crate::function::Parameter;
use crate::tokens::{Context, Error, Tokens, code, fill, flatten, group, is_punct, is_word, split_commas, stream};
use proc_macro::{Delimiter, Ident, Span, TokenStream, TokenTree};

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Value,
    Slice,
    SliceMut,
    Rows,
    Matrix,
    MatrixMut,
    Appender,
    Segments,
    /// Any other type that is spelt with a lifetime.
    Struct,
}

pub struct HostParameter {
    pub name: TokenStream,
    pub kind: Kind,
    /// The type of the value, or of the array's element.
    pub element: TokenStream,
    /// A statement that compiles only if the type is the one of ours that it is spelt as.
    pub check: TokenStream,
}

/// The last segment of a path type, and its generic arguments without lifetimes.
pub fn split_path(kind: &[TokenTree]) -> (String, Vec<Tokens>) {
    let Some(open) = kind.iter().position(|token| is_punct(token, '<')).filter(|&open| open > 0) else {
        return (String::new(), Vec::new());
    };
    let name = kind[..open].iter().rfind(|token| matches!(token, TokenTree::Ident(_)));
    let mut arguments = split_commas(&kind[open + 1..kind.len() - 1], Context::Type);
    arguments.retain(|argument| !is_punct(&argument[0], '\''));
    (name.map(ToString::to_string).unwrap_or_default(), arguments)
}

/// Makes each `'_` into `'__s`, which launchers declare, since a bound cannot leave a lifetime out.
fn with_named_lifetimes(kind: &[TokenTree]) -> Tokens {
    let named = |(at, token): (usize, &TokenTree)| match at > 0 && is_punct(&kind[at - 1], '\'') && is_word(token, "_")
    {
        true => Ident::new("__s", Span::call_site()).into(),
        false => within(token, with_named_lifetimes),
    };
    kind.iter().enumerate().map(named).collect()
}

impl HostParameter {
    pub fn of(parameter: &Parameter) -> Result<Self, Error> {
        let spelling = flatten(parameter.kind.clone());
        let (name, arguments) = split_path(&spelling);
        let slice =
            spelling.last().and_then(|last| group(last, Delimiter::Bracket)).filter(|_| is_punct(&spelling[0], '&'));
        let slice = slice.filter(|element| !element.iter().any(|token| is_punct(token, ';')));
        if is_punct(&spelling[0], '&') && slice.is_none() {
            let message = "a kernel takes references only as slices, spelt `&[T]` or `&mut [T]`; pass this by value";
            return Err(Error::new(spelling[0].span(), message));
        }
        let is_path = matches!(&spelling[0], TokenTree::Ident(_)) || is_punct(&spelling[0], ':');
        let (kind, element) = match (slice, name.as_str(), arguments.as_slice()) {
            (Some(element), ..) if spelling.iter().any(|token| is_word(token, "mut")) => (Kind::SliceMut, element),
            (Some(element), ..) => (Kind::Slice, element),
            _ if !is_path => (Kind::Value, spelling.clone()),
            (_, "DisjointSlice", [element, space]) if stream(space).to_string().contains("Runtime") => {
                (Kind::Rows, element.clone())
            }
            (_, "DisjointSlice", [element, ..]) => (Kind::SliceMut, element.clone()),
            (_, "ScatterSlice", [element]) => (Kind::SliceMut, element.clone()),
            (_, "Appender", [element]) => (Kind::Appender, element.clone()),
            (_, "SegmentsMut", [element]) => (Kind::Segments, element.clone()),
            (_, "View2D", [element]) => (Kind::Matrix, element.clone()),
            (_, "ViewMut2D", [element]) => (Kind::MatrixMut, element.clone()),
            (_, "Uniform", [value]) => (Kind::Value, value.clone()),
            _ if spelling.windows(2).any(|pair| is_punct(&pair[0], '<') && is_punct(&pair[1], '\'')) => {
                (Kind::Struct, with_named_lifetimes(&spelling))
            }
            _ => (Kind::Value, spelling.clone()),
        };
        let ours = match (name.as_str(), arguments.len()) {
            ("DisjointSlice", 1..) => Some("DisjointSlice<'_, $1, _>".to_owned()),
            ("View2D" | "ViewMut2D" | "ScatterSlice" | "Appender" | "SegmentsMut", 1) => {
                Some(format!("{name}<'_, $1>"))
            }
            ("Uniform", 1) => Some("Uniform<$1>".to_owned()),
            _ => None,
        };
        let (element, span) = (stream(&element), Span::call_site().located_at(spelling[0].span()));
        let check = ours.filter(|_| is_path).map(|ours| {
            let given = TokenTree::from(Ident::new("__given", span)).into();
            let template = format!("let _ = |$2: $0| {{ let _: ::cuda_device::{ours} = $2; }};");
            fill(&template, &[stream(&parameter.kind), element.clone(), given])
        });
        Ok(Self { name: code(&format!("r#{}", parameter.name)), kind, element, check: check.unwrap_or_default() })
    }

    /// Fills `$0` with the name, `$1` with the element, and `$2` with the host's crate.
    pub fn fill(&self, template: &str, home: &TokenStream) -> TokenStream {
        fill(template, &[self.name.clone(), self.element.clone(), home.clone()])
    }

    /// Whether the element is spelt as an atomic number, or as an array of them.
    fn is_atomic(&self) -> bool {
        let is_number = |name: &str| {
            ["Usize", "Isize"].contains(&name)
                || name.strip_prefix(['U', 'I', 'F']).is_some_and(|bits| bits.parse::<u8>().is_ok())
        };
        let spelling = self.element.to_string();
        let mut words = spelling.split(|letter: char| !letter.is_alphanumeric());
        words.any(|word| word.rsplit_once("Atomic").is_some_and(|(_, name)| is_number(name)))
    }

    /// As the launcher declares it. A lazy launcher borrows for `'__a`, and may run in another thread.
    pub fn declared(&self, is_lazy: bool) -> String {
        let (lifetime, read, written) = if is_lazy { ("'__a", "+ Sync", "+ Send") } else { ("'_", "", "") };
        let output = |element| format!("&{lifetime} mut (impl $2::KernelSliceArgMut<{element}> + ?Sized {written})");
        match self.kind {
            Kind::Value => "$0: $1,".to_owned(),
            Kind::Slice if self.is_atomic() => {
                format!("$0: impl $2::AtomicSliceArg<$1> {},", if is_lazy { "+ Send + '__a" } else { "" })
            }
            Kind::Slice => format!("$0: &{lifetime} (impl $2::KernelSliceArg<$1> + ?Sized {read}),"),
            Kind::SliceMut => format!("$0: {},", output("$1")),
            Kind::Appender => format!("$0: ({}, {}),", output("$1"), output("u32")),
            Kind::Segments => format!("$0: ({}, &{lifetime} $2::SegmentOffsets),", output("$1")),
            Kind::Struct => format!("$0: impl $2::StructArg<$1> {},", if is_lazy { "+ Send + '__a" } else { "" }),
            Kind::Rows => format!("$0: $2::RowWidth<{lifetime}, $1>,"),
            Kind::Matrix => format!("$0: $2::Matrix<{lifetime}, $1>,"),
            Kind::MatrixMut => format!("$0: $2::MatrixMut<{lifetime}, $1>,"),
        }
    }

    /// The arguments of a struct are a vector. Those of any other parameter are items of a list.
    pub fn argument(&self) -> &'static str {
        match self.kind {
            Kind::Value => "$2::Argument::value::<$1>(&$0),",
            Kind::Slice if self.is_atomic() => "$2::AtomicSliceArg::<$1>::argument(&mut { $0 }),",
            Kind::Slice => "$2::Argument::slice::<$1>($0),",
            Kind::SliceMut => "$2::Argument::slice_mut::<$1>($0),",
            Kind::Appender => "$2::Argument::slice_mut::<$1>(($0).0), $2::Argument::slice_mut::<u32>(($0).1),",
            Kind::Segments => "$2::Argument::slice_mut::<$1>(($0).0), $2::Argument::slice(($0).1.as_buffer()),",
            Kind::Struct => "$2::StructArg::<$1>::arguments($0)",
            Kind::Rows => "$2::Argument::rows($0),",
            Kind::Matrix => "$2::Argument::matrix($0),",
            Kind::MatrixMut => "$2::Argument::matrix_mut($0),",
        }
    }
}
