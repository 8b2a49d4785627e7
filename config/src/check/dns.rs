//! The keys of a `dns` check.

use std::net::IpAddr;

use evpulse_engine::{DnsCheck, Rcode, RecordType};

use crate::error::{Fault, quoted};
use crate::node::Value;
use crate::table::Table;
use crate::value;

pub(super) const PUNYCODE_HELP: &str = "write an international name in its xn-- form";
/// RFC 1035, section 2.3.4, as text with the last dot.
const MAX_DOMAIN_BYTES: usize = 254;
const MAX_LABEL_BYTES: usize = 63;

const RECORDS: [RecordType; 9] = {
    use RecordType::*;
    [A, Aaaa, Cname, Mx, Ns, Ptr, Soa, Srv, Txt]
};
const RCODES: [Rcode; 11] = {
    use Rcode::*;
    [
        NoError, FormErr, ServFail, NxDomain, NotImp, Refused, YxDomain, YxRrset, NxRrset, NotAuth,
        NotZone,
    ]
};

pub(super) fn read(table: &mut Table<'_>) -> DnsCheck {
    let default = DnsCheck::default();
    let name = table.get("name", |value| domain(&value::name(value)?));
    let problems = table.reader.problems;
    let before = problems.count();
    let record = table.get("record", value::keyword(&RECORDS.map(|it| (it.word(), it))));
    let record = record.unwrap_or(default.record);
    let is_record_right = problems.count() == before;
    let rcode = table.get("rcode", value::keyword(&RCODES.map(|it| (it.word(), it))));
    let rcode = rcode.unwrap_or(default.rcode);
    let answer = table.get("answer", |value| match rcode {
        Rcode::NoError if is_record_right => answer(value, record),
        Rcode::NoError => value::label(value),
        _ => Err(Fault::new(format!("a reply of {rcode} has no answer"))
            .help("remove this key, or rcode")),
    });
    DnsCheck {
        name: name.unwrap_or(default.name),
        record,
        rcode,
        answer,
    }
}

/// In lower case, with a dot at its end.
fn domain(written: &str) -> Result<String, Fault> {
    if written == "." {
        return Ok(written.into());
    }
    let bare = written.strip_suffix('.').unwrap_or(written);
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_*.".contains(c);
    let help = if !bare.is_ascii() {
        PUNYCODE_HELP.into()
    } else if let Some(odd) = bare.chars().find(|c| !is_allowed(*c)) {
        format!("a name cannot have the character {odd:?}")
    } else if bare.split('.').any(str::is_empty) {
        "remove the dot that has no label before it".into()
    } else if bare.split('.').any(|label| label.len() > MAX_LABEL_BYTES) {
        format!("a label has at most {MAX_LABEL_BYTES} bytes")
    } else if bare.len() >= MAX_DOMAIN_BYTES {
        format!("a name has at most {} bytes", MAX_DOMAIN_BYTES - 1)
    } else {
        return Ok(format!("{}.", bare.to_ascii_lowercase()));
    };
    Err(Fault::new(format!("{} is not a domain name", quoted(written))).help(help))
}

/// What a record of this type can hold.
fn answer(value: Value<'_>, record: RecordType) -> Result<String, Fault> {
    let text = value::label(value)?;
    if text.is_empty() {
        return Err(Fault::new("it is empty").help("remove this key"));
    }
    match (record, text.parse::<IpAddr>()) {
        (RecordType::Txt, _) => Ok(text),
        (RecordType::A, Ok(ip @ IpAddr::V4(_))) | (RecordType::Aaaa, Ok(ip @ IpAddr::V6(_))) => {
            Ok(ip.to_string())
        }
        (_, Ok(ip)) => {
            let fitting = if ip.is_ipv4() { "A" } else { "AAAA" };
            let cause = format!("a record of type {record} cannot hold the address {ip}");
            Err(Fault::new(cause).help(format!("set record = \"{fitting}\"")))
        }
        (RecordType::A | RecordType::Aaaa, Err(_)) => Err(Fault::new(format!(
            "a record of type {record} holds an address, and {} is not one",
            quoted(&text)
        ))),
        (_, Err(_)) => domain(&text).map_err(|fault| match text.contains(' ') {
            true => fault.help("write only the name that the record holds, without its numbers"),
            false => fault,
        }),
    }
}
