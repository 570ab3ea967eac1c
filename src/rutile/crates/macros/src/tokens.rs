//! Just enough token handling to take a signature apart.

use proc_macro::{Delimiter, Group, Spacing, Span, TokenStream, TokenTree};

pub type Tokens = Vec<TokenTree>;

/// A message that rustc shows at the user's tokens.
pub struct Error {
    span: Span,
    message: String,
}

impl Error {
    pub fn new(span: Span, message: impl Into<String>) -> Self {
        Self { span, message: message.into() }
    }

    /// The error followed by `item`, which is kept so that its users raise no further errors.
    pub fn beside(self, item: TokenStream) -> TokenStream {
        let call = code(&format!("::core::compile_error! {{ {:?} }}", self.message));
        let placed = call.into_iter().map(|mut token| {
            token.set_span(self.span);
            token
        });
        placed.chain(item).collect()
    }
}

/// Tokens for text that this crate wrote.
pub fn code(text: &str) -> TokenStream {
    text.parse().expect("generated code is made of valid tokens")
}

/// Like `code`, with each `$n` replaced by `parts[n]`, whose spans survive.
pub fn fill(template: &str, parts: &[TokenStream]) -> TokenStream {
    fn walk(stream: TokenStream, parts: &[TokenStream]) -> TokenStream {
        let mut out = TokenStream::new();
        let mut rest = stream.into_iter();
        while let Some(token) = rest.next() {
            match token {
                TokenTree::Group(group) => {
                    out.extend([TokenTree::from(Group::new(group.delimiter(), walk(group.stream(), parts)))]);
                }
                token if is_punct(&token, '$') => {
                    let number = rest.next().and_then(|n| n.to_string().parse::<usize>().ok());
                    out.extend(parts[number.expect("a number follows `$`")].clone());
                }
                token => out.extend([token]),
            }
        }
        out
    }
    walk(code(template), parts)
}

pub fn stream(tokens: &[TokenTree]) -> TokenStream {
    tokens.iter().cloned().collect()
}

pub fn is_punct(token: &TokenTree, c: char) -> bool {
    matches!(token, TokenTree::Punct(p) if p.as_char() == c)
}

pub fn is_word(token: &TokenTree, word: &str) -> bool {
    matches!(token, TokenTree::Ident(i) if i.to_string() == word)
}

pub fn group(token: &TokenTree, delimiter: Delimiter) -> Option<Tokens> {
    match token {
        TokenTree::Group(g) if g.delimiter() == delimiter => Some(g.stream().into_iter().collect()),
        _ => None,
    }
}

/// The tokens with the invisible groups of `macro_rules!` fragments opened.
pub fn flatten(tokens: impl IntoIterator<Item = TokenTree>) -> Tokens {
    tokens.into_iter().flat_map(|token| group(&token, Delimiter::None).map_or_else(|| vec![token], flatten)).collect()
}

/// What `<` means: in a type it always opens arguments, and in an expression only after `::`.
#[derive(Clone, Copy, PartialEq)]
pub enum Context {
    Type,
    Expression,
}

/// How many angle brackets are open after each token.
pub fn depths(tokens: &[TokenTree], context: Context) -> Vec<usize> {
    let mut depth = 0usize;
    let after = |i: usize, c: char| i > 0 && is_punct(&tokens[i - 1], c);
    let mut step = |(i, token): (usize, &TokenTree)| {
        if is_punct(token, '<') && (context == Context::Type || depth > 0 || after(i, ':')) {
            depth += 1;
        } else if is_punct(token, '>') && !after(i, '-') {
            depth = depth.saturating_sub(1);
        }
        depth
    };
    tokens.iter().enumerate().map(&mut step).collect()
}

/// Splits at the commas that are outside angle brackets. A trailing comma adds nothing.
pub fn split_commas(tokens: &[TokenTree], context: Context) -> Vec<Tokens> {
    let mut parts = vec![Vec::new()];
    for (token, depth) in tokens.iter().zip(depths(tokens, context)) {
        match parts.last_mut() {
            Some(part) if depth > 0 || !is_punct(token, ',') => part.push(token.clone()),
            _ => parts.push(Vec::new()),
        }
    }
    parts.retain(|part| !part.is_empty());
    parts
}

/// Splits `pattern: Type` at its colon.
pub fn split_colon(tokens: &[TokenTree]) -> Option<(&[TokenTree], &[TokenTree])> {
    let mut i = 0;
    while i < tokens.len() {
        if let TokenTree::Punct(p) = &tokens[i]
            && p.as_char() == ':'
        {
            if p.spacing() == Spacing::Alone || !tokens.get(i + 1).is_some_and(|next| is_punct(next, ':')) {
                return Some((&tokens[..i], &tokens[i + 1..]));
            }
            i += 1;
        }
        i += 1;
    }
    None
}

/// Text as a JSON string.
pub fn json(text: &str) -> String {
    let escape = |c: char| match c {
        '"' | '\\' | '\0'..='\x1f' => format!("\\u{:04x}", c as u32),
        _ => c.to_string(),
    };
    format!("\"{}\"", text.chars().map(escape).collect::<String>())
}
