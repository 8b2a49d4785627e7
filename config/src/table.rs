//! Reading a table key by key. The keys that were asked for are the keys that it may have.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashSet};
use std::hash::Hash;
use std::sync::Arc;

use serde::Serialize;

use crate::document::{Document, Span};
use crate::error::{Fault, Problems, nearest, quoted};
use crate::node::{Entry, Node, Value};
use crate::value;

/// A value and where it was written. It is printed as the value alone.
#[derive(Clone, Debug, Serialize)]
#[serde(transparent)]
pub(crate) struct Located<T> {
    pub value: T,
    #[serde(skip)]
    pub span: Span,
}

impl<T> Located<T> {
    /// A value whose place is no longer known.
    pub fn nowhere(value: T) -> Self {
        let span = Span::default();
        Self { value, span }
    }
}

/// The reading of one document.
pub(crate) struct Reader<'a> {
    pub document: &'a Arc<Document>,
    pub problems: &'a Problems,
    /// The tenant or pool that is being read, for messages.
    subject: RefCell<String>,
}

/// Reads the top table of `document` with `read`.
pub(crate) fn read_document<T>(
    document: &Arc<Document>,
    problems: &Problems,
    read: impl FnOnce(&mut Table<'_>) -> Option<T>,
) -> Option<T> {
    let reader = Reader::new(document, problems);
    document.parse(problems, |top| reader.table("", top, read))
}

impl<'a> Reader<'a> {
    pub fn new(document: &'a Arc<Document>, problems: &'a Problems) -> Self {
        Self {
            document,
            problems,
            subject: RefCell::default(),
        }
    }

    pub fn report(&self, span: Span, fault: Fault) {
        self.report_with(span, || fault);
    }

    fn report_with(&self, span: Span, fault: impl FnOnce() -> Fault) {
        let fault = || fault().of(&self.subject.borrow());
        self.problems.at_with(self.document, span, fault);
    }

    /// Parses the value of `key`, or an item of it.
    pub fn parse<T>(
        &self,
        key: &str,
        node: Node<'_>,
        parse: impl FnOnce(Value<'_>) -> Result<T, Fault>,
    ) -> Option<Located<T>> {
        if self.problems.overflow() {
            return None;
        }
        let span = node.span();
        let parsed = parse(node.value()).map_err(|fault| self.report(span, fault.of(key)));
        parsed.ok().map(|value| Located { value, span })
    }

    /// Reads a table with `read`, and reports the keys that it did not ask for or did not find.
    pub fn table<T>(
        &'a self,
        key: &str,
        node: Node<'a>,
        read: impl FnOnce(&mut Table<'a>) -> Option<T>,
    ) -> Option<T> {
        let mut table = Table {
            reader: self,
            span: node.span(),
            entries: self.entries(key, node)?,
            known: Vec::new(),
            missing: Vec::new(),
            named: false,
        };
        let result = read(&mut table);
        table.finish();
        result
    }

    pub fn entries(&self, key: &str, node: Node<'a>) -> Option<Vec<Entry<'a>>> {
        if self.problems.overflow() {
            return None;
        }
        match node.value() {
            Value::Table(entries) => Some(entries),
            other => {
                self.report(node.span(), value::expected("a table", &other).of(key));
                None
            }
        }
    }

    /// Reports and drops each item of `key` that has the `identity` of an earlier one.
    pub fn drop_repeats<T, I: Hash + Eq + ToString>(
        &self,
        key: &str,
        items: &mut Vec<Located<T>>,
        identity: impl Fn(&T) -> I,
    ) {
        let mut seen = HashSet::with_capacity(items.len());
        items.retain(|item| {
            let fresh = seen.insert(identity(&item.value));
            if !fresh {
                let item_text = identity(&item.value).to_string();
                let fault = Fault::new(format!("{item_text} is listed twice"));
                self.report(item.span, fault.help("remove one of them").of(key));
            }
            fresh
        });
    }
}

/// A table that is being read. A wrong value is reported, and then reads as if it were absent.
pub(crate) struct Table<'a> {
    pub reader: &'a Reader<'a>,
    pub span: Span,
    entries: Vec<Entry<'a>>,
    known: Vec<&'static str>,
    /// Each with the key that would do in its place, if there is one.
    missing: Vec<(&'static str, Option<&'static str>)>,
    named: bool,
}

impl<'a> Table<'a> {
    /// Where `key` has a value, right or wrong.
    pub fn find(&self, key: &str) -> Option<Span> {
        let given = |entry: &&Entry| spells(&entry.key, key) && !entry.node.is_null();
        self.entries.iter().find(given).map(|it| it.node.span())
    }

    /// Makes it a problem that any of `keys` is absent. Call it before they are read.
    pub fn require(&mut self, keys: &[&'static str]) {
        for key in keys {
            if self.find(key).is_none() {
                self.missing.push((key, None));
            }
        }
    }

    /// Makes it a problem that both keys are absent.
    pub fn require_unless(&mut self, key: &'static str, other: &'static str) {
        if self.find(key).or(self.find(other)).is_none() {
            self.missing.push((key, Some(other)));
        }
    }

    /// Reads the required `name`, by which later messages call this `kind` of object.
    pub fn name(&mut self, kind: &str) -> Option<Located<String>> {
        self.named = true;
        self.reader.subject.replace(kind.to_owned());
        self.require(&["name"]);
        let name = self.located("name", value::name)?;
        self.reader.subject.replace(subject(kind, &name.value));
        Some(name)
    }

    pub fn node(&mut self, key: &'static str) -> Option<Node<'a>> {
        self.known.push(key);
        let mut found = self.entries.extract_if(.., |it| spells(&it.key, key));
        let first = found.next()?;
        for again in found {
            self.reader.report(again.key_span, given_twice(key));
        }
        Some(first.node).filter(|node| !node.is_null())
    }

    /// Takes a key that this table does not have, and gives where it was written.
    pub fn discard(&mut self, key: &str) -> Option<Span> {
        let found = self.entries.extract_if(.., |it| spells(&it.key, key));
        let given = found.filter(|it| !it.node.is_null());
        given.last().map(|it| it.key_span)
    }

    pub fn located<T>(
        &mut self,
        key: &'static str,
        parse: impl FnOnce(Value<'_>) -> Result<T, Fault>,
    ) -> Option<Located<T>> {
        let node = self.node(key)?;
        self.reader.parse(key, node, parse)
    }

    pub fn get<T>(
        &mut self,
        key: &'static str,
        parse: impl FnOnce(Value<'_>) -> Result<T, Fault>,
    ) -> Option<T> {
        self.located(key, parse).map(|located| located.value)
    }

    /// The items of a list. A value by itself is a list of one.
    pub fn items(&mut self, key: &'static str) -> Vec<Node<'a>> {
        match self.node(key).map(|node| (node, node.value())) {
            Some((_, Value::List(items))) => items,
            Some((node, _)) => vec![node],
            None => Vec::new(),
        }
    }

    /// A list of values that all differ.
    pub fn set<T: Clone + Hash + Eq + ToString>(
        &mut self,
        key: &'static str,
        parse: impl Fn(Value<'_>) -> Result<T, Fault>,
    ) -> Vec<Located<T>> {
        let items = self.items(key).into_iter();
        let parsed = items.filter_map(|node| self.reader.parse(key, node, &parse));
        let mut set = parsed.collect();
        self.reader.drop_repeats(key, &mut set, T::clone);
        set
    }

    pub fn table<T>(
        &mut self,
        key: &'static str,
        read: impl FnOnce(&mut Table<'a>) -> Option<T>,
    ) -> Option<T> {
        let node = self.node(key)?;
        self.reader.table(key, node, read)
    }

    /// A table whose keys are names of the operator's choosing.
    pub fn map<T>(
        &mut self,
        key: &'static str,
        mut read: impl FnMut(Node<'a>) -> Option<T>,
    ) -> BTreeMap<String, T> {
        let mut map = BTreeMap::new();
        let reader = self.reader;
        let entries = self.node(key).and_then(|node| reader.entries(key, node));
        for entry in entries.into_iter().flatten() {
            match (value::name(Value::Text(entry.key)), read(entry.node)) {
                (Err(fault), _) => reader.report(entry.key_span, fault.of(key)),
                (Ok(name), _) if map.contains_key(&name) => {
                    reader.report(entry.key_span, given_twice(&name).of(key));
                }
                (Ok(name), item) => map.extend(item.map(|item| (name, item))),
            }
        }
        map
    }

    fn finish(mut self) {
        if let Some(skipped) = &self.reader.problems.skipped_keys {
            let keys = self.entries.drain(..).map(|entry| quoted(&entry.key));
            skipped.borrow_mut().extend(keys);
        }
        for entry in &self.entries {
            self.reader.report_with(entry.key_span, || {
                // A required key that was mistyped is one problem, not two.
                let meant = nearest(&entry.key, &self.known);
                if meant.is_some() {
                    (self.missing).retain(|&(key, other)| Some(key) != meant && other != meant);
                }
                Fault::new(format!("unknown key {}", quoted(&entry.key)))
                    .help(format!("the keys here are {}", self.known.join(", ")))
                    .guess(&entry.key, &self.known)
            });
        }
        for (key, other) in self.missing {
            let mut fault = Fault::new(format!("the key {key:?} is missing"));
            if let Some(other) = other {
                fault = fault.help(format!("give {key}, {other}, or both"));
            }
            self.reader.report(self.span, fault);
        }
        if self.named {
            self.reader.subject.take();
        }
    }
}

/// How messages call a tenant or a pool.
pub(crate) fn subject(kind: &str, name: &str) -> String {
    format!("{kind} {}", quoted(name))
}

fn given_twice(key: &str) -> Fault {
    Fault::new(format!("the key {} is given twice", quoted(key))).help("remove one of them")
}

/// Whether `written` is `key`, in any letter case and with dashes for underscores.
pub(crate) fn spells(written: &str, key: &str) -> bool {
    let plain = |byte: u8| match byte {
        b'-' => b'_',
        _ => byte.to_ascii_lowercase(),
    };
    written.trim().bytes().map(plain).eq(key.bytes())
}
