//! Config text, and one view of its values whether it is TOML or JSON.

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use serde::Deserializer as _;
use serde::de::{MapAccess, Visitor};
use serde_json::value::RawValue;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::error::{ConfigErrors, Fault, Problems};
use super::limits::MAX_CONFIG_BYTES;

/// A range of bytes in a [`Document`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Span {
    start: u32,
    end: u32,
}

impl Span {
    pub fn range(self) -> Range<usize> {
        self.start as usize..self.end as usize
    }
}

impl From<Range<usize>> for Span {
    fn from(range: Range<usize>) -> Self {
        let narrow = |offset| u32::try_from(offset).unwrap_or(u32::MAX);
        Self {
            start: narrow(range.start),
            end: narrow(range.end),
        }
    }
}

/// The text of a config file or of an API request.
#[derive(Debug)]
pub struct Document {
    pub(super) name: String,
    pub(super) text: String,
    /// Whether spans point into `text`.
    pub(super) has_text: bool,
}

impl Document {
    /// Takes TOML or JSON, in UTF-8 or, with a byte order mark, UTF-16. Messages call it `name`.
    pub fn new(name: impl Into<String>, bytes: Vec<u8>) -> Result<Arc<Self>, ConfigErrors> {
        let problems = Problems::default();
        let document = Self::decode(name.into(), bytes, &problems);
        problems.finish(document)
    }

    /// Stands for a document whose text is gone. Messages give its name, and no line.
    pub fn label(name: String) -> Arc<Self> {
        Arc::new(Self {
            name,
            text: String::new(),
            has_text: false,
        })
    }

    pub(super) fn decode(name: String, bytes: Vec<u8>, problems: &Problems) -> Option<Arc<Self>> {
        if bytes.len() > MAX_CONFIG_BYTES {
            problems.in_file(&name, too_large());
            return None;
        }
        let decoded = match bytes.as_slice() {
            [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
            [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
            _ => String::from_utf8(bytes)
                .map_err(|error| String::from_utf8_lossy(error.as_bytes()).into_owned()),
        };
        let damaged = decoded.is_err();
        let (Ok(mut text) | Err(mut text)) = decoded;
        text.drain(..text.len() - text.trim_start_matches('\u{feff}').len());
        if !text.contains('\n') {
            text = text.replace('\r', "\n");
        }
        let document = Self {
            name,
            text,
            has_text: true,
        };
        if damaged {
            let at = document.text.find(char::REPLACEMENT_CHARACTER).unwrap_or(0);
            let fault = Fault::new("this is not UTF-8 text").help("save the file as UTF-8");
            problems.at(&document, (at..at + 1).into(), fault);
            return None;
        }
        Some(Arc::new(document))
    }

    /// Parses the text and hands its top to `read`, unless the syntax is wrong.
    pub(super) fn parse<T>(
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
        let (table, mut errors) = DeTable::parse_recoverable(&self.text);
        if errors.is_empty() {
            let top = Spanned::new(0..0, DeValue::Table(table.into_inner()));
            return read(Node::Toml(&top));
        }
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

pub(super) fn too_large() -> Fault {
    let limit = MAX_CONFIG_BYTES >> 20;
    Fault::new(format!(
        "the config is larger than {limit} MiB, which is the limit for all its files together"
    ))
}

/// The text, or as an error what can be made of it.
fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, String> {
    let (pairs, rest) = bytes.as_chunks();
    let units: Vec<u16> = pairs.iter().copied().map(unit).collect();
    let text = String::from_utf16(&units).ok().filter(|_| rest.is_empty());
    text.ok_or_else(|| String::from_utf16_lossy(&units))
}

/// A value in a document. JSON is parsed a level at a time, so its depth costs no stack.
#[derive(Clone, Copy)]
pub(super) enum Node<'a> {
    Toml(&'a Spanned<DeValue<'a>>),
    /// A value and the whole text that it is a slice of.
    Json(&'a RawValue, &'a str),
}

pub(super) enum Value<'a> {
    Bool(bool),
    /// In decimal.
    Number(Cow<'a, str>),
    Text(Cow<'a, str>),
    List(Vec<Node<'a>>),
    Table(Vec<Entry<'a>>),
    /// Something that no key takes, in words.
    Other(&'static str),
}

pub(super) struct Entry<'a> {
    pub key: Cow<'a, str>,
    pub key_span: Span,
    pub node: Node<'a>,
}

impl<'a> Node<'a> {
    pub fn span(self) -> Span {
        match self {
            Self::Toml(value) => value.span().into(),
            Self::Json(raw, text) => {
                let start = raw.get().as_ptr().addr() - text.as_ptr().addr();
                (start..start + raw.get().len()).into()
            }
        }
    }

    pub fn is_null(self) -> bool {
        matches!(self, Self::Json(raw, _) if raw.get() == "null")
    }

    pub fn is_table(self) -> bool {
        match self {
            Self::Toml(value) => value.get_ref().is_table(),
            Self::Json(raw, _) => raw.get().starts_with('{'),
        }
    }

    pub fn value(self) -> Value<'a> {
        match self {
            Self::Toml(value) => toml_value(value.get_ref()),
            Self::Json(raw, text) => {
                json_value(raw.get(), text).unwrap_or(Value::Other("text that is not Unicode"))
            }
        }
    }
}

impl Value<'_> {
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Bool(_) => "true or false",
            Self::Number(_) => "a number",
            Self::Text(_) => "text",
            Self::List(_) => "a list",
            Self::Table(_) => "a table",
            Self::Other(kind) => kind,
        }
    }
}

fn toml_value<'a>(value: &'a DeValue<'a>) -> Value<'a> {
    match value {
        DeValue::Boolean(flag) => Value::Bool(*flag),
        DeValue::Integer(number) => i128::from_str_radix(number.as_str(), number.radix())
            .map_or(Value::Other("an enormous number"), |number| {
                Value::Number(number.to_string().into())
            }),
        DeValue::Float(number) => Value::Number(number.as_str().into()),
        DeValue::String(text) => Value::Text(Cow::Borrowed(text)),
        DeValue::Datetime(_) => Value::Other("a date or a time of day"),
        DeValue::Array(items) => Value::List(items.iter().map(Node::Toml).collect()),
        DeValue::Table(table) => {
            let entries = table.iter().map(|(key, value)| Entry {
                key: Cow::Borrowed(key.get_ref()),
                key_span: key.span().into(),
                node: Node::Toml(value),
            });
            let mut entries: Vec<_> = entries.collect();
            entries.sort_by_key(|entry| entry.key_span.start);
            Value::Table(entries)
        }
    }
}

fn json_value<'a>(json: &'a str, text: &'a str) -> serde_json::Result<Value<'a>> {
    Ok(match json.as_bytes().first() {
        Some(b'{') => {
            Value::Table(serde_json::Deserializer::from_str(json).deserialize_map(Entries(text))?)
        }
        Some(b'[') => {
            let items: Vec<&RawValue> = serde_json::from_str(json)?;
            Value::List(items.into_iter().map(|raw| Node::Json(raw, text)).collect())
        }
        Some(b'"') => Value::Text(Cow::Owned(serde_json::from_str(json)?)),
        Some(b't' | b'f') => Value::Bool(json == "true"),
        Some(b'n') => Value::Other("null"),
        _ => Value::Number(json.into()),
    })
}

/// Collects a JSON object's entries. A map would hide a key that is given twice.
struct Entries<'a>(&'a str);

impl<'a> Visitor<'a> for Entries<'a> {
    type Value = Vec<Entry<'a>>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<M: MapAccess<'a>>(self, mut map: M) -> Result<Self::Value, M::Error> {
        let mut entries = Vec::new();
        while let Some((key, value)) = map.next_entry::<&RawValue, &RawValue>()? {
            entries.push(Entry {
                key: Cow::Owned(serde_json::from_str(key.get()).map_err(serde::de::Error::custom)?),
                key_span: Node::Json(key, self.0).span(),
                node: Node::Json(value, self.0),
            });
        }
        Ok(entries)
    }
}
