//! What is wrong with a config: collecting all of it, and showing it.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::fmt;
use std::ops::Range;

use annotate_snippets::{AnnotationKind, Group, Level, Origin, Renderer, Snippet};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::document::{Document, Span};
use crate::limits::{MAX_COUNTED, MAX_PROBLEMS};

/// A longer line is machine-made, and only its number is shown.
const LONGEST_EXCERPT: usize = 4096;

/// A cause and its remedy, before they have a place.
#[derive(Debug)]
pub(crate) struct Fault {
    message: String,
    help: Option<String>,
}

impl Fault {
    pub fn new(message: impl Into<String>) -> Self {
        Self {
            message: message.into(),
            help: None,
        }
    }

    pub fn help(mut self, help: impl Into<String>) -> Self {
        self.help = Some(help.into());
        self
    }

    /// Names the object or key that is at fault.
    pub fn of(mut self, subject: &str) -> Self {
        if !subject.is_empty() {
            self.message = format!("{subject}: {}", self.message);
        }
        self
    }

    /// Offers the word of `known` that a mistyped one is near to, if there is one.
    pub fn guess(self, word: &str, known: &[&str]) -> Self {
        match nearest(word, known) {
            Some(near) => self.help(format!("did you mean {near:?}?")),
            None => self,
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        self.help.iter().try_for_each(|help| write!(f, "; {help}"))
    }
}

/// The word of `known` that `word` is probably a slip for.
pub(crate) fn nearest<'k>(word: &str, known: &[&'k str]) -> Option<&'k str> {
    let word: String = word.chars().take(64).flat_map(char::to_lowercase).collect();
    let likeness = |known: &str| {
        let known = known.to_lowercase();
        let edits = strsim::osa_distance(&word, &known);
        let likeness = strsim::jaro_winkler(&word, &known);
        if edits == 1 {
            likeness.max(0.9)
        } else {
            likeness
        }
    };
    let scored = known.iter().map(|known| (likeness(known), *known));
    let best = scored.max_by(|a, b| a.0.total_cmp(&b.0))?;
    (best.0 > 0.8).then_some(best.1)
}

/// Someone's text, fit to be put in a message.
pub(crate) fn quoted(text: &str) -> String {
    match text.char_indices().nth(64) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

/// One thing that is wrong.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Problem {
    pub file: String,
    /// From 1; null when the file as a whole is at fault.
    pub line: Option<usize>,
    pub column: Option<usize>,
    pub message: String,
    pub help: Option<String>,
    /// The line, and the bytes of it that are at fault.
    #[serde(skip)]
    excerpt: Option<(String, Range<usize>)>,
}

impl Problem {
    fn report(&self) -> Group<'_> {
        let title = Level::ERROR.primary_title(&self.message);
        let origin = Origin::path(&self.file);
        let group = match (&self.excerpt, self.line, self.column) {
            (Some((text, span)), Some(line), _) => title.element(
                Snippet::source(text)
                    .path(&self.file)
                    .line_start(line)
                    .annotation(AnnotationKind::Primary.span(span.clone())),
            ),
            (_, Some(line), Some(column)) => title.element(origin.line(line).char_column(column)),
            _ => title.element(origin),
        };
        group.elements(self.help.as_ref().map(|help| Level::HELP.message(help)))
    }
}

/// Everything that is wrong with a config, in the order of its lines.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ConfigErrors {
    pub problems: Vec<Problem>,
    /// How many more there are than `problems` lists.
    pub omitted: usize,
}

impl ConfigErrors {
    /// As `Display`, with a terminal's colours.
    pub fn styled(&self) -> String {
        self.render(&Renderer::styled())
    }

    /// Each problem on one line, for a log.
    pub fn lines(&self) -> Vec<String> {
        let problems = self.problems.iter().map(|problem| {
            let line = problem.line.map(|line| format!(":{line}"));
            let help = problem.help.as_ref().map(|help| format!(" ({help})"));
            let (line, help) = (line.unwrap_or_default(), help.unwrap_or_default());
            format!("{}{line}: {}{help}", problem.file, problem.message)
        });
        problems.collect()
    }

    fn render(&self, renderer: &Renderer) -> String {
        let render = |problem: &Problem| renderer.render(&[problem.report()]);
        let mut parts: Vec<String> = self.problems.iter().map(render).collect();
        match (parts.len(), self.omitted) {
            (1, 0) => {}
            (shown, 0) => parts.push(format!("{shown} problems")),
            (shown, more) if shown + more >= MAX_COUNTED => {
                parts.push(format!("{MAX_COUNTED} problems or more, {shown} shown"));
            }
            (shown, more) => parts.push(format!("{} problems, {shown} shown", shown + more)),
        }
        parts.join("\n\n")
    }
}

impl fmt::Display for ConfigErrors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.render(&Renderer::plain()))
    }
}

impl std::error::Error for ConfigErrors {}

/// Where reading and assembling put what they find, so that they can go on and find the rest.
#[derive(Default)]
pub(crate) struct Problems {
    kept: RefCell<Vec<Problem>>,
    count: Cell<usize>,
    /// The pools that something was reported of, by name.
    pub blamed: RefCell<HashSet<String>>,
    /// If set, unknown keys are no problem, and are gathered here.
    pub skipped_keys: Option<RefCell<Vec<String>>>,
}

impl Problems {
    pub fn skipping_unknown_keys() -> Self {
        Self {
            skipped_keys: Some(RefCell::default()),
            ..Self::default()
        }
    }

    pub fn count(&self) -> usize {
        self.count.get()
    }

    /// Whether there are so many that reading on would tell nothing more.
    pub fn overflow(&self) -> bool {
        self.count() >= MAX_COUNTED
    }

    pub fn in_file(&self, file: &str, fault: Fault) {
        self.add(|| unplaced(file, fault));
    }

    pub fn at(&self, document: &Document, span: Span, fault: Fault) {
        self.at_with(document, span, || fault);
    }

    /// For a fault that is costly to word: `fault` is not called once problems are only counted.
    pub fn at_with(&self, document: &Document, span: Span, fault: impl FnOnce() -> Fault) {
        self.add(|| {
            if !document.has_text {
                return unplaced(&document.name, fault());
            }
            let text = &document.text;
            let start = text.floor_char_boundary(span.range().start);
            let line_start = text[..start].rfind('\n').map_or(0, |newline| newline + 1);
            let line = text[line_start..].lines().next().unwrap_or_default();
            let within = |offset: usize| line.ceil_char_boundary(offset.max(start) - line_start);
            Problem {
                line: Some(line_number(document, span)),
                column: Some(text[line_start..start].chars().count() + 1),
                excerpt: (!line.is_empty()
                    && line.len() <= LONGEST_EXCERPT
                    && !may_end_in_secret(&text[..line_start + line.len()]))
                .then(|| (line.to_owned(), within(start)..within(span.range().end))),
                ..unplaced(&document.name, fault())
            }
        });
    }

    fn add(&self, problem: impl FnOnce() -> Problem) {
        if self.count.replace(self.count() + 1) < MAX_PROBLEMS {
            self.kept.borrow_mut().push(problem());
        }
    }

    /// `value` if nothing was wrong. Whoever gives `None` has reported why.
    pub fn finish<T>(self, value: Option<T>) -> Result<T, ConfigErrors> {
        let count = self.count().min(MAX_COUNTED);
        value.filter(|_| count == 0).ok_or_else(|| {
            let mut problems = self.kept.into_inner();
            problems.sort_by_cached_key(|it| (it.file.clone(), it.line, it.column));
            ConfigErrors {
                omitted: count - problems.len(),
                problems,
            }
        })
    }
}

/// Whether the last line of `text` may hold a header's value or `send`. Errors reach logs, so such
/// a line is not shown. The text may not parse, so this goes by words: within one pool, every line
/// from the first that mentions either. In a tenant, `send` is another key.
fn may_end_in_secret(text: &str) -> bool {
    let [pool, tenant] = ["[[pool]]", "\n[[tenant]]"].map(|header| text.rfind(header));
    let object = text[pool.max(tenant).unwrap_or(0)..].to_ascii_lowercase();
    let suspect = match pool > tenant {
        true => &object,
        false => object.split_once("check").unwrap_or_default().1,
    };
    (["header", "send", "authorization"].iter()).any(|word| suspect.contains(word))
}

fn unplaced(file: &str, fault: Fault) -> Problem {
    Problem {
        file: file.to_owned(),
        line: None,
        column: None,
        message: fault.message,
        help: fault.help,
        excerpt: None,
    }
}

fn line_number(document: &Document, span: Span) -> usize {
    let before = document.text.bytes().take(span.range().start);
    before.filter(|byte| *byte == b'\n').count() + 1
}

/// `file:line`, for a message that refers to a second place.
pub(crate) fn place(document: &Document, span: Span) -> String {
    match document.has_text {
        true => format!("{}:{}", document.name, line_number(document, span)),
        false => document.name.clone(),
    }
}
