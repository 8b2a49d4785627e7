//! The keys of an `expect` check.

use evpulse_engine::{ExpectCheck, Expected, Protocol, Secret};

use super::pattern;
use super::write::refuse_placeholder;
use crate::error::Fault;
use crate::limits::{MAX_DATAGRAM_BYTES, MAX_REQUEST_BYTES};
use crate::node::Value;
use crate::table::Table;
use crate::value;

pub(super) fn read(table: &mut Table<'_>, transport: Protocol) -> ExpectCheck {
    for [text, hex] in [["send", "send_hex"], ["expect", "expect_hex"]] {
        if let Some(span) = table.find(text).and(table.find(hex)) {
            let fault = Fault::new(format!("{text} is given too")).help("remove one of them");
            table.reader.report(span, fault.of(hex));
        }
    }
    if transport == Protocol::Udp && table.find("send").or(table.find("send_hex")).is_none() {
        table
            .reader
            .report(table.span, nothing_to_send().of("check"));
    }
    let send = table.get("send", |value| {
        let text = value::exact_text(value)?;
        refuse_placeholder(&text)?;
        request(text.as_bytes().into(), transport)
    });
    let send_hex = table.get("send_hex", |value| request(hex(value)?, transport));
    let expect = table.get("expect", pattern::regex).map(Expected::Regex);
    let expect_hex = table.get("expect_hex", |value| {
        let bytes = hex(value)?;
        pattern::require_size(bytes.len()).and(Ok(Expected::Bytes(bytes)))
    });
    ExpectCheck {
        send: send.or(send_hex).unwrap_or_default(),
        expect: expect.or(expect_hex),
    }
}

fn nothing_to_send() -> Fault {
    Fault::new("there is nothing to send, and over UDP a backend cannot speak first")
        .help("put the request in send or send_hex")
}

fn request(bytes: Vec<u8>, transport: Protocol) -> Result<Secret, Fault> {
    let (limit, over) = match transport {
        Protocol::Tcp => (MAX_REQUEST_BYTES, "TCP"),
        Protocol::Udp if bytes.is_empty() => return Err(nothing_to_send()),
        Protocol::Udp => (MAX_DATAGRAM_BYTES, "UDP"),
    };
    match bytes.len() {
        size if size > limit => Err(Fault::new(format!(
            "it has {size} bytes, and the limit over {over} is {limit}"
        ))),
        _ => Ok(Secret::new(bytes)),
    }
}

/// Pairs of digits, in groups with spaces or colons between them. No message repeats them.
fn hex(value: Value<'_>) -> Result<Vec<u8>, Fault> {
    const EXAMPLE: &str = "write two digits for each byte, like \"0d0a\" or \"0d 0a\"";
    let text = value::exact_text(value)?;
    refuse_placeholder(&text)?;
    let mut bytes = Vec::new();
    for group in text.split(|c: char| c.is_whitespace() || c == ':') {
        let digits = group.strip_prefix("0x").unwrap_or(group);
        bytes.extend(hex::decode(digits).map_err(|_| {
            let cause = match digits.bytes().all(|it| it.is_ascii_hexdigit()) {
                true => "a group has an odd number of digits",
                false => "it has a character that is not a hexadecimal digit",
            };
            Fault::new(cause).help(EXAMPLE)
        })?);
    }
    Ok(bytes)
}
