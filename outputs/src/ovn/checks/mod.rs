//! A row's checks: OVN's own options, with `evpulse-check` and `evpulse-ports` over them.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use evpulse_config::{ConfigErrors, Inherited, Ovn, parse_endpoint};
use evpulse_engine::{self as engine, Check, CheckKind, CheckType};

use super::row::{CHECK_KEY, PORTS_KEY, Protocol, Row};

/// northd copies both values into every row of the VIP.
const MAX_CHECK_BYTES: usize = 8 << 10;
const MAX_PORTS_BYTES: usize = 32 << 10;
const OPTION_PREFIX: &str = "evpulse";

pub type Checks = Arc<[Check]>;
type Ports = HashMap<SocketAddr, u16>;

/// OVN's options, within the limits of a check. As in OVN, what is absent or is no number has its
/// default.
pub fn inherited(row: &Row, section: &Ovn) -> Inherited {
    let number = |key: &str, default: i64, most: u64| {
        let given = row.options.get(key).and_then(|it| it.trim().parse().ok());
        given.unwrap_or(default).max(1).unsigned_abs().min(most)
    };
    let time =
        |key, default, most: Duration| Duration::from_secs(number(key, default, most.as_secs()));
    let count = |key| number(key, 1, u8::MAX.into()) as u8;
    let (protocol, check_type) = match row.protocol {
        Protocol::Udp => (engine::Protocol::Udp, CheckType::Udp),
        Protocol::Icmp => (engine::Protocol::Tcp, CheckType::Icmp),
        Protocol::Tcp | Protocol::Other => (engine::Protocol::Tcp, CheckType::Tcp),
    };
    Inherited {
        protocol,
        check_type,
        interval: time("interval", 5, Check::MAX_INTERVAL),
        timeout: time("timeout", 3, Check::MAX_TIMEOUT),
        retry: Duration::from_millis(section.retry.as_millis() as u64),
        rise: count("success_count"),
        fall: count("failure_count"),
        echo: section.echo,
    }
}

/// What has been made of each text, kept for as long as some row has the text.
struct Cache<T> {
    used: HashMap<String, T>,
    /// Those that have not been asked for since the last [`sweep`](Self::sweep).
    unused: HashMap<String, T>,
}

impl<T> Default for Cache<T> {
    fn default() -> Self {
        Self {
            used: HashMap::new(),
            unused: HashMap::new(),
        }
    }
}

impl<T> Cache<T> {
    fn get(&mut self, text: &str, make: impl FnOnce() -> T) -> &mut T {
        if !self.used.contains_key(text) {
            let known = self.unused.remove_entry(text);
            let (text, made) = known.unwrap_or_else(|| (text.to_owned(), make()));
            self.used.insert(text, made);
        }
        self.used.get_mut(text).expect("it has been inserted")
    }

    fn sweep(&mut self) {
        self.unused = std::mem::take(&mut self.used);
    }
}

/// An option that is ignored, and why.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct BadOption {
    pub key: String,
    pub cause: Arc<str>,
}

/// Reads the options of one zone's rows. A text is parsed once, however many rows have it.
#[derive(Default)]
pub struct CheckReader {
    checks: Cache<HashMap<Inherited, Result<Checks, Arc<str>>>>,
    ports: Cache<Result<Ports, Arc<str>>>,
}

impl CheckReader {
    /// The checks of the row for the backend at `address`, and those of its options that are ignored.
    pub fn read(
        &mut self,
        row: &Row,
        address: SocketAddr,
        section: &Ovn,
    ) -> (Checks, Vec<BadOption>) {
        let (inherited, mut bad) = (inherited(row, section), Vec::new());
        let mut ignore = |key: &str, cause: &Arc<str>| {
            let (key, cause) = (key.to_owned(), cause.clone());
            bad.push(BadOption { key, cause });
        };
        for key in row.options.keys().filter(|key| is_misspelt(key)) {
            let cause = format!("evpulse has only the options {CHECK_KEY} and {PORTS_KEY}");
            ignore(key, &cause.into());
        }
        let written = row.options.get(CHECK_KEY).and_then(|text| {
            let known = self.checks.get(text, HashMap::new).entry(inherited);
            let checks = known.or_insert_with(|| parse_checks(text, &inherited, section));
            let checks = checks
                .as_ref()
                .inspect_err(|cause| ignore(CHECK_KEY, cause));
            checks.ok().cloned()
        });
        let port = row.options.get(PORTS_KEY).and_then(|text| {
            let ports = self.ports.get(text, || Ok(parse_ports(text)?)).as_ref();
            let ports = ports.inspect_err(|cause| ignore(PORTS_KEY, cause));
            ports.ok()?.get(&address).copied()
        });
        let checks = written.unwrap_or_else(|| Arc::new([inherited.check()]));
        match port {
            Some(port) => (sent_to(&checks, port, address), bad),
            None => (checks, bad),
        }
    }

    /// Forgets the texts that no row has had since the last call.
    pub fn sweep(&mut self) {
        self.checks.sweep();
        self.ports.sweep();
    }
}

/// Whether an option is meant for evpulse, and is none of ours.
fn is_misspelt(key: &str) -> bool {
    let start = key.get(..OPTION_PREFIX.len());
    start.is_some_and(|it| it.eq_ignore_ascii_case(OPTION_PREFIX))
        && ![CHECK_KEY, PORTS_KEY].contains(&key)
}

/// The `checks` of the backend at `address`, sent to `port`.
fn sent_to(checks: &[Check], port: u16, address: SocketAddr) -> Checks {
    let mut moved = Vec::new();
    for mut check in checks.iter().cloned() {
        // A check that stays as it is keeps its backend in one pool with the VIP's others.
        if check.kind != CheckKind::Icmp && check.port.unwrap_or(address.port()) != port {
            check.port = Some(port);
        }
        // Two that differed only in their port are now one, and a pool must not list it twice.
        if !moved.contains(&check) {
            moved.push(check);
        }
    }
    moved.into()
}

fn within(text: &str, most: usize) -> Result<(), String> {
    match text.len() <= most {
        true => Ok(()),
        false => Err(format!("it is longer than {} KiB", most >> 10)),
    }
}

fn parse_checks(text: &str, inherited: &Inherited, section: &Ovn) -> Result<Checks, Arc<str>> {
    let first_problem = |errors: ConfigErrors| {
        let problems = errors.problems.into_iter().take(1);
        let parts = problems.flat_map(|it| [Some(it.message), it.help]);
        Vec::from_iter(parts.flatten()).join("; ")
    };
    within(text, MAX_CHECK_BYTES)?;
    let checks = inherited.read(text, &section.tls_sections);
    Ok(checks.map_err(first_problem)?.into())
}

fn parse_ports(text: &str) -> Result<Ports, String> {
    within(text, MAX_PORTS_BYTES)?;
    let mut ports = Ports::new();
    for item in text.split(',').map(str::trim).filter(|it| !it.is_empty()) {
        let (backend, port) = (item.split_once('=')).ok_or_else(|| {
            format!("{item:?} is not ADDRESS:PORT=PORT, like 198.18.0.12:80=8080")
        })?;
        let (backend, port) = (parse_endpoint(backend.trim())?, port.trim());
        let port = (port.parse().ok().filter(|it| *it != 0))
            .ok_or_else(|| format!("{port:?} is not a port from 1 to 65535"))?;
        if ports.insert(backend, port).is_some_and(|it| it != port) {
            return Err(format!("{backend} is given two ports"));
        }
    }
    Ok(ports)
}

#[cfg(test)]
mod tests;
