//! Parsing a document as TOML or JSON, within a bound on memory.

use std::ops::Range;

use toml::Spanned;
use toml::de::{DeTable, DeValue};
use toml_parser::lexer::TokenKind;

use crate::document::Document;
use crate::error::{Fault, Problems};
use crate::limits::MAX_TOML_MEMORY;
use crate::node::Node;

/// Longer TOML gets only its first syntax error. Any byte can be one, and each takes 200 to keep.
const LONGEST_RECOVERED: usize = 256 << 10;

impl Document {
    /// Parses the text and hands its top to `read`, unless the syntax is wrong.
    pub(crate) fn parse<T>(
        &self,
        problems: &Problems,
        read: impl FnOnce(Node<'_>) -> Option<T>,
    ) -> Option<T> {
        // No TOML document starts with a brace.
        if self.text.trim_start().starts_with('{') || self.name.ends_with(".json") {
            return match serde_json::from_str(&self.text) {
                Ok(raw) => read(Node::Json(raw, &self.text)),
                Err(error) => {
                    let lines = self.text.split_inclusive('\n');
                    let before = lines.take(error.line().saturating_sub(1)).map(str::len);
                    let at = before.sum::<usize>() + error.column().saturating_sub(1);
                    self.report_syntax(at..at + 1, format!("invalid JSON: {error}"), problems);
                    None
                }
            };
        }
        if !toml_fits(&self.text) {
            let limit = MAX_TOML_MEMORY >> 30;
            let fault = Fault::new(format!(
                "parsing this much TOML could take more than {limit} GiB of memory, which is the limit"
            ));
            problems.in_file(&self.name, fault.help("split it up, or write it as JSON"));
            return None;
        }
        let mut errors = match parse_toml(&self.text) {
            Ok(table) => {
                let top = Spanned::new(0..0, DeValue::Table(table.into_inner()));
                return read(Node::Toml(&top));
            }
            Err(errors) => errors,
        };
        // One slip can derail the parser several times, so a line gets only its first error.
        errors.sort_by_key(|error| error.span().map(|span| span.start));
        let mut next_line = 0;
        for error in errors {
            let span = error.span().unwrap_or_default();
            if span.start >= next_line {
                let rest = &self.text[self.text.floor_char_boundary(span.start)..];
                next_line = span.start + rest.find('\n').unwrap_or(rest.len()) + 1;
                self.report_syntax(span, format!("invalid TOML: {}", error.message()), problems);
            }
        }
        None
    }

    /// Reports a parser's error, with its cause if that is one that pasting leaves.
    fn report_syntax(&self, span: Range<usize>, message: String, problems: &Problems) {
        problems.at_with(self, span.clone().into(), || {
            let start = self.text.floor_char_boundary(span.start);
            let culprit = &self.text[start..self.text.ceil_char_boundary(span.end.max(start))];
            let fault = Fault::new(message);
            match culprit.chars().find(|c| !c.is_ascii() || *c == '`') {
                Some('`') => fault.help("remove the Markdown fence"),
                Some('\u{2018}'..='\u{201f}') => fault.help("use straight quotes: \""),
                Some(blank) if blank.is_whitespace() || blank == '\u{200b}' => {
                    let code = u32::from(blank);
                    fault.help(format!(
                        "replace the invisible U+{code:04X} by a plain space"
                    ))
                }
                _ => fault,
            }
        });
    }
}

/// The table, or else its errors.
fn parse_toml(text: &str) -> Result<Spanned<DeTable<'_>>, Vec<toml::de::Error>> {
    if text.len() > LONGEST_RECOVERED {
        return DeTable::parse(text).map_err(|error| vec![error]);
    }
    match DeTable::parse_recoverable(text) {
        (table, errors) if errors.is_empty() => Ok(table),
        (_, errors) => Err(errors),
    }
}

/// Whether parsing `text` stays within [`MAX_TOML_MEMORY`]. No limit on its length would do: a
/// valid config of a million backends has 20 MB, and two bytes of a dotted key take over 1 kB, since
/// the parser keeps every token twice and a B-tree node for each table.
fn toml_fits(text: &str) -> bool {
    const BLANK: usize = 48;
    const TOKEN: usize = 112;
    const LIST: usize = TOKEN + 256;
    const TABLE: usize = TOKEN + 1100;
    let (mut bytes, mut starts_line) = (0, true);
    let (mut header, mut repeats) = ("", false);
    toml_parser::Source::new(text).lex().all(|token| {
        let kind = token.kind();
        if starts_line && kind == TokenKind::LeftSquareBracket {
            let line = text[token.span().start()..].lines().next().unwrap_or("");
            repeats = std::mem::replace(&mut header, line) == line && !line.contains('=');
        }
        repeats &= kind != TokenKind::Newline;
        bytes += match kind {
            // The last header has made the tables on the way to this one.
            TokenKind::Dot if repeats => TOKEN,
            TokenKind::Whitespace | TokenKind::Newline | TokenKind::Comment => BLANK,
            TokenKind::LeftCurlyBracket | TokenKind::Dot => TABLE,
            TokenKind::LeftSquareBracket if starts_line => TABLE,
            TokenKind::LeftSquareBracket => LIST,
            _ => TOKEN,
        };
        starts_line = kind == TokenKind::Newline || (starts_line && kind == TokenKind::Whitespace);
        bytes <= MAX_TOML_MEMORY
    })
}

#[cfg(test)]
mod tests {
    use super::toml_fits;

    #[test]
    fn only_a_header_that_repeats_the_last_is_spared_its_tables() {
        let backend = "[[pool.backends]]\naddress = '10.0.0.1:80'\nmac = 'x'\nweight = 2\n";
        let pool = format!("[[pool]]\nname = 'web'\n{}", backend.repeat(64));
        assert!(toml_fits(&pool.repeat(4096)));
        let deep = ".b".repeat(60);
        for unit in [
            format!("[[a]]\n[[a{deep}]]\n"),
            format!("[{{a{deep} = 1}}],\n"),
        ] {
            assert!(!toml_fits(&unit.repeat(20_000)), "{unit}");
        }
    }
}
