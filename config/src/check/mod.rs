//! A pool's `check`: one table, or a list of them.

mod data;
mod dns;
mod expect;
mod http;
mod inherited;
mod pattern;
mod status;
#[cfg(test)]
mod tests;
mod timing;
mod write;

use evpulse_engine::{Check, CheckKind, CheckType, Pool, Protocol};

pub use self::inherited::Inherited;
pub use self::write::Secrets;
pub(crate) use self::write::WrittenChecks;
use crate::document::Document;
use crate::error::{ConfigErrors, Fault, Problems};
use crate::node::{Node, Value};
use crate::table::{Located, Reader, Table, read_document, spells};
use crate::value;

const TYPES: &[(&str, Option<CheckType>)] = &[
    ("tcp", Some(CheckType::Tcp)),
    ("udp", Some(CheckType::Udp)),
    ("icmp", Some(CheckType::Icmp)),
    ("http", Some(CheckType::Http)),
    ("https", Some(CheckType::Https)),
    ("grpc", Some(CheckType::Grpc)),
    ("tls", Some(CheckType::Tls)),
    ("expect", Some(CheckType::Expect)),
    ("dns", Some(CheckType::Dns)),
    ("none", None),
];

/// A pool's checks. Each is located at its `tls` key if it has one, and else at its table.
pub(crate) type Checks = Vec<Located<Check>>;

/// Reads one check, written as JSON, for a backend that speaks `protocol`.
pub fn read_check(json: &str, protocol: Protocol) -> Result<Check, ConfigErrors> {
    let problems = Problems::default();
    let check = read_document(&Document::new("check", json.into())?, &problems, |table| {
        let check = read_one(table, protocol, None);
        if check.is_none() {
            let fault = Fault::new("\"none\" is not a check that can be run");
            table.reader.report(table.span, fault.of("type"));
        }
        Some(check?.value)
    });
    problems.finish(check)
}

/// The `[tls.NAME]` section that a check names.
pub(crate) fn tls_section(check: &Check) -> Option<&str> {
    check.kind.data()?.tls.as_ref()?.profile.as_deref()
}

/// Reads the checks of `pool`, and gives them with its protocol. Each of the protocol and a check's
/// type is the default of the other.
pub(crate) fn read(pool: &mut Table<'_>, protocol: Option<Protocol>) -> (Checks, Protocol) {
    let Some(given) = pool.node("check") else {
        let protocol = protocol.unwrap_or(Protocol::Tcp);
        let check = Check::new(usual_type(protocol).into(), Check::default().interval);
        return (vec![Located::nowhere(check)], protocol);
    };
    read_list(pool.reader, given, protocol, None)
}

/// Reads one check or a list of them.
fn read_list<'a>(
    reader: &'a Reader<'a>,
    given: Node<'a>,
    protocol: Option<Protocol>,
    inherited: Option<&Inherited>,
) -> (Checks, Protocol) {
    let report = |node: Node<'_>, fault: Fault| reader.report(node.span(), fault.of("check"));
    let nodes = match (!given.is_table()).then(|| given.value()) {
        Some(Value::List(items)) => items,
        _ => vec![given],
    };
    if nodes.is_empty() {
        let help = "list a check, or write check = { type = \"none\" } to have none";
        report(given, Fault::new("the list is empty").help(help));
    }
    if let Some(&excess) = nodes.get(Pool::MAX_CHECKS) {
        let (count, most) = (nodes.len(), Pool::MAX_CHECKS);
        let cause = format!("there are {count} checks, and a pool has at most {most}");
        report(excess, Fault::new(cause));
    }
    let nodes = &nodes[..nodes.len().min(Pool::MAX_CHECKS)];
    let protocol = protocol.unwrap_or_else(|| {
        implied_protocol(nodes).unwrap_or_else(|fault| {
            report(given, fault);
            Protocol::Tcp
        })
    });

    let mut checks = Checks::with_capacity(nodes.len());
    for &node in nodes {
        let before = reader.problems.count();
        let check = reader.table("check", node, |table| {
            Some(read_one(table, protocol, inherited))
        });
        let is_right = reader.problems.count() == before;
        match check {
            Some(None) if nodes.len() > 1 => {
                let fault = Fault::new("type \"none\" cannot be listed with other checks");
                report(node, fault.help("remove it, or the others"));
            }
            Some(Some(check)) if is_right && checks.iter().any(|it| it.value == check.value) => {
                let fault = Fault::new("the same check is listed twice");
                report(node, fault.help("remove one of them"));
            }
            Some(check) => checks.extend(check),
            None => {}
        }
    }
    (checks, protocol)
}

fn usual_type(protocol: Protocol) -> CheckType {
    match protocol {
        Protocol::Tcp => CheckType::Tcp,
        Protocol::Udp => CheckType::Udp,
    }
}

/// The protocol of a pool that gives none.
fn implied_protocol(checks: &[Node<'_>]) -> Result<Protocol, Fault> {
    let written_type = |node: &Node<'_>| {
        let Value::Table(entries) = node.value() else {
            return None;
        };
        let entry = entries.iter().find(|it| spells(&it.key, "type"))?;
        value::keyword(TYPES)(entry.node.value()).ok()?
    };
    let types: Vec<_> = checks.iter().filter_map(written_type).collect();
    match [CheckType::Udp, CheckType::Tcp].map(|it| types.contains(&it)) {
        [true, true] => Err(Fault::new(
            "with both a tcp and a udp check, the pool's protocol is ambiguous",
        )
        .help("give the pool protocol = \"tcp\" or protocol = \"udp\"")),
        [true, false] => Ok(Protocol::Udp),
        [false, _] => Ok(Protocol::Tcp),
    }
}

/// `None` for `type = "none"`.
fn read_one(
    table: &mut Table<'_>,
    protocol: Protocol,
    inherited: Option<&Inherited>,
) -> Option<Located<Check>> {
    let span = table.find("tls").unwrap_or(table.span);
    let has_type = table.find("type").is_some();
    let written = table.get("type", value::keyword(TYPES));
    let check_type = written.unwrap_or(Some(
        inherited.map_or(usual_type(protocol), |it| it.check_type),
    ));
    // Which keys belong depends on the type, so a wrong type is the only thing to report.
    let is_type_wrong = has_type && written.is_none();
    let mut check = timing::read(
        table,
        check_type.unwrap_or(CheckType::Tcp).into(),
        inherited,
    );
    let echo = table.get("echo", |value| match check_type {
        Some(other) if other != CheckType::Udp && !is_type_wrong => {
            Err(Fault::new("only a UDP check has this key")
                .help("remove it, or set type = \"udp\""))
        }
        _ => value::flag(value),
    });
    match &mut check.kind {
        CheckKind::Tcp | CheckKind::Icmp => {}
        CheckKind::Udp { echo: usual } => *usual = echo.unwrap_or(*usual),
        CheckKind::Data(usual) => check.kind = data::read(table, usual, protocol).into(),
    }
    data::take_keys_of_other_types(table, !is_type_wrong);
    check_type.map(|_| Located { value: check, span })
}
