//! One view of a document's values, whether it is TOML or JSON.

use std::borrow::Cow;
use std::fmt;

use serde::Deserializer as _;
use serde::de::{Error as _, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;
use toml::Spanned;
use toml::de::DeValue;

use crate::document::Span;
use crate::limits::MAX_ITEMS;

/// A value in a document. JSON is parsed a level at a time, so its depth costs no stack.
#[derive(Clone, Copy)]
pub(crate) enum Node<'a> {
    Toml(&'a Spanned<DeValue<'a>>),
    /// A value and the whole text that it is a slice of.
    Json(&'a RawValue, &'a str),
}

pub(crate) enum Value<'a> {
    Bool(bool),
    /// In decimal.
    Number(Cow<'a, str>),
    Text(Cow<'a, str>),
    List(Vec<Node<'a>>),
    Table(Vec<Entry<'a>>),
    /// A list or a table of more than [`MAX_ITEMS`].
    Oversized,
    /// Something that no key takes, in words.
    Other(&'static str),
}

pub(crate) struct Entry<'a> {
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
            Self::Oversized => "too many items",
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
        DeValue::Array(items) if items.len() > MAX_ITEMS => Value::Oversized,
        DeValue::Table(table) if table.len() > MAX_ITEMS => Value::Oversized,
        DeValue::Array(items) => Value::List(items.iter().map(Node::Toml).collect()),
        DeValue::Table(table) => {
            let entries = table.iter().map(|(key, value)| Entry {
                key: Cow::Borrowed(key.get_ref()),
                key_span: key.span().into(),
                node: Node::Toml(value),
            });
            let mut entries: Vec<_> = entries.collect();
            entries.sort_by_key(|entry| entry.key_span.range().start);
            Value::Table(entries)
        }
    }
}

fn json_value<'a>(json: &'a str, text: &'a str) -> serde_json::Result<Value<'a>> {
    Ok(match json.as_bytes().first() {
        Some(b'{' | b'[') => {
            serde_json::Deserializer::from_str(json).deserialize_any(Level(text))?
        }
        Some(b'"') => Value::Text(Cow::Owned(serde_json::from_str(json)?)),
        Some(b't' | b'f') => Value::Bool(json == "true"),
        Some(b'n') => Value::Other("null"),
        _ => Value::Number(json.into()),
    })
}

/// Collects the items of a JSON array or object, given the whole text. A map would hide a key that
/// is given twice.
struct Level<'a>(&'a str);

impl<'a> Visitor<'a> for Level<'a> {
    type Value = Value<'a>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an array or an object")
    }

    fn visit_seq<S: SeqAccess<'a>>(self, mut list: S) -> Result<Value<'a>, S::Error> {
        let mut items = Vec::new();
        while let Some(raw) = list.next_element()? {
            if items.len() == MAX_ITEMS {
                while list.next_element::<IgnoredAny>()?.is_some() {}
                return Ok(Value::Oversized);
            }
            items.push(Node::Json(raw, self.0));
        }
        Ok(Value::List(items))
    }

    fn visit_map<M: MapAccess<'a>>(self, mut map: M) -> Result<Value<'a>, M::Error> {
        let mut entries = Vec::new();
        while let Some((key, value)) = map.next_entry::<&RawValue, &RawValue>()? {
            if entries.len() == MAX_ITEMS {
                while map.next_entry::<IgnoredAny, IgnoredAny>()?.is_some() {}
                return Ok(Value::Oversized);
            }
            entries.push(Entry {
                key: Cow::Owned(serde_json::from_str(key.get()).map_err(M::Error::custom)?),
                key_span: Node::Json(key, self.0).span(),
                node: Node::Json(value, self.0),
            });
        }
        Ok(Value::Table(entries))
    }
}
