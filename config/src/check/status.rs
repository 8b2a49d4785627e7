//! The `status` of an HTTP check: `200`, `"200, 204"`, `"200-299"`, `"2xx"`, and lists of them.

use std::ops::RangeInclusive;

use evpulse_engine::StatusCodes;

use crate::error::{Fault, quoted};
use crate::node::Value;
use crate::table::Table;
use crate::value;

const CODES: RangeInclusive<u16> = 100..=599;
const FIRST_FINAL_CODE: u16 = 200;
const FORMS: &str = "write it like 200, \"200, 204\", \"200-299\" or \"2xx\"";

pub(super) fn read(table: &mut Table<'_>) -> Option<StatusCodes> {
    let (reader, span) = (table.reader, table.find("status"));
    let items = table.items("status").into_iter();
    let items = items.map(|node| Some(reader.parse("status", node, ranges)?.value));
    let items: Option<Vec<_>> = items.collect::<Vec<_>>().into_iter().collect();
    let (ranges, span) = (items?.concat(), span?);
    let fault = if ranges.is_empty() {
        Fault::new("it lists no code")
    } else if ranges.iter().all(|it| *it.end() < FIRST_FINAL_CODE) {
        Fault::new("no answer could pass, since a code below 200 is never the final one")
    } else {
        return Some(ranges.into_iter().collect());
    };
    reader.report(span, fault.help(FORMS).of("status"));
    None
}

fn ranges(value: Value<'_>) -> Result<Vec<RangeInclusive<u16>>, Fault> {
    let text = value::text(value::as_text(value), "status codes").map_err(|it| it.help(FORMS))?;
    // A word processor turns the dash into an en dash.
    let ends: Vec<_> = text.split(['-', '\u{2013}']).map(str::trim).collect();
    let text = ends.join("-");
    let words = text.split(|c: char| c == ',' || c.is_whitespace());
    words.filter(|word| !word.is_empty()).map(range).collect()
}

fn range(word: &str) -> Result<RangeInclusive<u16>, Fault> {
    let (first, last) = word.split_once('-').unwrap_or((word, word));
    match code_or_class(first).zip(code_or_class(last)) {
        Some((first, last)) if first.start() <= last.end() => Ok(*first.start()..=*last.end()),
        Some(_) => Err(Fault::new(format!("{} runs backwards", quoted(word)))
            .help(format!("write \"{last}-{first}\""))),
        None => {
            let cause = "is not a status code from 100 to 599, or a range of them";
            Err(Fault::new(format!("{} {cause}", quoted(word))).help(FORMS))
        }
    }
}

fn code_or_class(word: &str) -> Option<RangeInclusive<u16>> {
    let word = word.strip_suffix(".0").unwrap_or(word).to_ascii_lowercase();
    let (first, more) = match word.strip_suffix("xx") {
        Some(class) => (format!("{class}00"), 99),
        None => (word, 0),
    };
    let code = first.parse().ok().filter(|it| CODES.contains(it))?;
    Some(code..=code + more)
}
