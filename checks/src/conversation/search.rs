//! Looks for text or a regular expression in an answer that comes in pieces.

use evpulse_engine::MAX_REGEX_BYTES;
use memchr::memmem::Finder;
use regex_automata::util::syntax;
use regex_automata::{Input, meta};
use regex_syntax::hir::Look;

use super::Unavailable;

/// An expression whose matches can have any length is tried from the start for each piece. Once
/// that has read this much, it is tried only when the answer has grown by a quarter, or has ended.
const MAX_SCANNED_BYTES: usize = 2 << 20;
const MAX_CHARACTER_BYTES: usize = 4;

pub enum Pattern {
    Text(Box<Finder<'static>>),
    Regex(Regex),
}

pub struct Regex {
    compiled: meta::Regex,
    longest_match: Option<usize>,
    /// A match can depend on what follows it, as with `$` and `\b`.
    looks_ahead: bool,
}

impl Pattern {
    pub fn text(text: &[u8]) -> Self {
        Self::Text(Box::new(Finder::new(text).into_owned()))
    }

    /// It has the syntax of `regex::bytes`, whose engine this is.
    pub fn regex(source: &str) -> Result<Self, Unavailable> {
        let syntax = syntax::Config::new().utf8(false).unicode(false);
        let parsed = syntax::parse_with(source, &syntax).map_err(|_| Unavailable)?;
        let config = meta::Config::new()
            .utf8_empty(false)
            .nfa_size_limit(Some(MAX_REGEX_BYTES));
        let compiled = (meta::Builder::new().configure(config))
            .build_from_hir(&parsed)
            .map_err(|_| Unavailable)?;
        let mut looks = parsed.properties().look_set().iter();
        Ok(Self::Regex(Regex {
            compiled,
            longest_match: parsed.properties().maximum_len(),
            looks_ahead: looks.any(|look| !matches!(look, Look::Start | Look::StartLF)),
        }))
    }
}

/// What follows the bytes that have come so far.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Rest {
    /// More, so a match counts only if no more could undo it.
    Follows,
    /// Perhaps nothing, and no sign of that will come. `$` matches here.
    Unknown,
    /// More, which is not read.
    Unread,
    Nothing,
}

#[derive(Default)]
pub struct Search {
    /// For text, only as much of the end as could begin a match.
    seen: Vec<u8>,
    /// No match ends before this.
    searched_to: usize,
    scanned_bytes: usize,
    is_found: bool,
}

impl Search {
    /// Takes the next piece, and says whether the pattern has been found by now.
    pub fn feed(&mut self, pattern: &Pattern, piece: &[u8], rest: Rest) -> bool {
        if !self.is_found {
            let is_found = match pattern {
                Pattern::Text(finder) => self.find_text(finder, piece),
                Pattern::Regex(regex) => self.find_regex(regex, piece, rest),
            };
            if is_found {
                self.seen = Vec::new();
                self.is_found = true;
            }
        }
        self.is_found
    }

    pub fn held_bytes(&self) -> usize {
        self.seen.capacity()
    }

    fn find_text(&mut self, finder: &Finder, piece: &[u8]) -> bool {
        if finder.find(piece).is_some() {
            return true;
        }
        let overlap = finder.needle().len().saturating_sub(1);
        (self.seen).extend_from_slice(&piece[..overlap.min(piece.len())]);
        if finder.find(&self.seen).is_some() {
            return true;
        }
        if piece.len() > overlap {
            self.seen.clear();
            self.seen.extend_from_slice(&piece[piece.len() - overlap..]);
        } else {
            self.seen.drain(..self.seen.len().saturating_sub(overlap));
        }
        false
    }

    fn find_regex(&mut self, regex: &Regex, piece: &[u8], rest: Rest) -> bool {
        self.seen.extend_from_slice(piece);
        let length = self.seen.len();
        let is_last = matches!(rest, Rest::Unread | Rest::Nothing);
        let has_grown = length > self.searched_to + self.searched_to / 4;
        if self.scanned_bytes > MAX_SCANNED_BYTES && !is_last && !has_grown {
            return false;
        }
        let held_back = match rest {
            Rest::Follows | Rest::Unread if regex.looks_ahead => 1 + unfinished_bytes(&self.seen),
            _ => 0,
        };
        let Some(end) = length.checked_sub(held_back) else {
            return false;
        };
        let start = regex.longest_match.map_or(0, |longest| {
            let settled = self.searched_to.saturating_sub(MAX_CHARACTER_BYTES);
            settled.saturating_sub(longest)
        });
        self.searched_to = end;
        self.scanned_bytes += end.saturating_sub(start);
        let input = Input::new(&self.seen).range(start.min(end)..end);
        regex.compiled.is_match(input)
    }
}

/// Those of a last character that is not whole, beside which `\b` cannot be judged yet.
fn unfinished_bytes(text: &[u8]) -> usize {
    let tail = &text[text.len().saturating_sub(MAX_CHARACTER_BYTES)..];
    (tail.utf8_chunks().last()).map_or(0, |chunk| chunk.invalid().len())
}

#[cfg(test)]
mod tests {
    use evpulse_engine::MAX_BODY_BYTES;

    use super::*;

    #[test]
    fn a_trickled_answer_is_not_scanned_again_for_each_byte() {
        for source in ["a.*z", "a.{0,9}z"] {
            let pattern = Pattern::regex(source).unwrap();
            let mut search = Search::default();
            for _ in 0..MAX_BODY_BYTES {
                assert!(!search.feed(&pattern, b"-", Rest::Follows));
            }
            assert!(search.scanned_bytes < 2 * MAX_SCANNED_BYTES, "{source}");
            assert!(search.feed(&pattern, b"a-z", Rest::Nothing), "{source}");
        }
    }
}
