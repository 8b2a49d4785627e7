//! What an answer is searched for: text, or a regular expression.

use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};

use evpulse_engine::MAX_REGEX_BYTES;
use regex::bytes::RegexBuilder;

use crate::error::{Fault, quoted};
use crate::limits::MAX_PATTERN_BYTES;
use crate::node::Value;
use crate::value;

/// Expressions that have compiled. Thousands of pools have the same few, and compiling one takes
/// longer than reading the rest of a pool.
static COMPILED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
const MAX_REMEMBERED: usize = 256;

/// Text exactly as it is written, with the spaces around it.
pub(super) fn text(value: Value<'_>) -> Result<String, Fault> {
    let text = value::exact_text(value)?;
    require_size(text.len())?;
    Ok(text.into_owned())
}

pub(super) fn require_size(bytes: usize) -> Result<(), Fault> {
    match bytes {
        0 => Err(Fault::new("it is empty, so every answer would match").help("remove this key")),
        1..=MAX_PATTERN_BYTES => Ok(()),
        _ => Err(Fault::new(format!(
            "it has {bytes} bytes, and the limit is {MAX_PATTERN_BYTES}"
        ))),
    }
}

pub(super) fn regex(value: Value<'_>) -> Result<String, Fault> {
    let pattern = text(value)?;
    let mut compiled = COMPILED.lock().unwrap_or_else(PoisonError::into_inner);
    if !compiled.contains(&pattern) {
        compile(&pattern)?;
        if compiled.len() == MAX_REMEMBERED {
            compiled.clear();
        }
        compiled.insert(pattern.clone());
    }
    Ok(pattern)
}

fn compile(pattern: &str) -> Result<(), Fault> {
    let mut builder = RegexBuilder::new(pattern);
    match builder.unicode(false).size_limit(MAX_REGEX_BYTES).build() {
        Ok(_) => Ok(()),
        Err(regex::Error::CompiledTooBig(_)) => Err(Fault::new(format!(
            "{} would take more than {} KiB when compiled, which is the limit",
            quoted(pattern),
            MAX_REGEX_BYTES >> 10
        ))
        .help("use smaller counts")),
        Err(error) => {
            // The lines before the last draw the expression.
            let error = error.to_string();
            let cause = error.lines().last().unwrap_or_default();
            Err(Fault::new(format!(
                "{} is not a regular expression: {}",
                quoted(pattern),
                cause.trim_start_matches("error: ")
            )))
        }
    }
}
