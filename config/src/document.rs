//! Config text, and places in it.

use std::ops::Range;
use std::sync::Arc;

/// A range of bytes in a [`Document`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Span {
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
    pub(crate) name: String,
    pub(crate) text: String,
    /// Whether spans point into `text`.
    pub(crate) has_text: bool,
}

impl Document {
    /// Stands for a document whose text is gone. Messages give its name, and no line.
    pub fn label(name: String) -> Arc<Self> {
        Arc::new(Self {
            name,
            text: String::new(),
            has_text: false,
        })
    }
}
