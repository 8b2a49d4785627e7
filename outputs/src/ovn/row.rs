//! A `Service_Monitor` row.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Result;
use evpulse_config::parse_endpoint;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::json::{Map, change_map, members, text};

pub const MONITORS: &str = "Service_Monitor";
pub const ONLINE: &str = "online";
pub const OFFLINE: &str = "offline";
pub const ZONE_KEY: &str = "az-name";
pub const CHECK_KEY: &str = "evpulse-check";
pub const PORTS_KEY: &str = "evpulse-ports";

/// What a row of any table takes besides its text, and so a pair of a map.
const ROW_BYTES: usize = 800;
const PAIR_BYTES: usize = 96;
/// The length of a name or a source address that `ROW_BYTES` allows for.
const NAME_BYTES: usize = 64;

pub type Uuid = Arc<str>;
/// A backend as OVN tells one from another.
pub type Service = (Protocol, SocketAddr);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Protocol {
    #[default]
    Tcp,
    Udp,
    Icmp,
    Other,
}

impl Protocol {
    pub fn parse(word: &str) -> Self {
        match word {
            "" | "tcp" => Self::Tcp,
            "udp" => Self::Udp,
            "icmp" => Self::Icmp,
            _ => Self::Other,
        }
    }

    /// The type of its check.
    pub fn word(self) -> &'static str {
        match self {
            Self::Tcp => "tcp",
            Self::Udp => "udp",
            Self::Icmp => "icmp",
            Self::Other => "other",
        }
    }
}

#[derive(Default)]
pub struct Row {
    pub ip: String,
    pub port: u16,
    pub protocol: Protocol,
    /// The name that `ip_port_mappings` gives its backend.
    pub logical_port: String,
    /// The source address that the mapping gives. ovn-ic tells rows apart by it.
    pub src_ip: String,
    pub options: Map,
    /// `online`, `offline`, `error` or empty.
    pub status: String,
    remote: bool,
    ic_learned: bool,
    /// Whether its backend was in service before the row came, or before its status was cleared.
    pub predated: bool,
    /// It still has the `offline` that northd gave it, which is nobody's verdict.
    pub born_offline: bool,
}

impl Row {
    /// The zone that is asked to check it. A row that OVN checks itself has none.
    pub fn zone(&self) -> Option<&String> {
        self.options
            .get(ZONE_KEY)
            .filter(|_| self.remote && !self.ic_learned)
    }

    pub fn is_in(&self, zone: &str) -> bool {
        self.zone().is_some_and(|it| it == zone)
    }

    /// Whether it names `zone`, and is still for OVN to check. northd sets `remote` only in a new row.
    pub fn is_local_despite(&self, zone: &str) -> bool {
        !self.remote && !self.ic_learned && self.options.get(ZONE_KEY).is_some_and(|it| it == zone)
    }

    /// Whether its backend is to stay in service while it awaits a verdict. OVN takes an empty
    /// status as healthy, but a backend that is new has served nobody yet.
    pub fn is_in_service(&self) -> bool {
        self.status == ONLINE || (self.predated && (self.status.is_empty() || self.born_offline))
    }

    pub fn has_option_of_ours(&self) -> bool {
        self.options.contains_key(CHECK_KEY) || self.options.contains_key(PORTS_KEY)
    }

    /// What to check, or why it cannot be.
    pub fn service(&self) -> Result<Service, String> {
        let port = match self.protocol {
            Protocol::Other => return Err("its protocol is not tcp, udp or icmp".to_owned()),
            // A backend needs a port, though an echo has none.
            Protocol::Icmp => self.port.max(1),
            _ => self.port,
        };
        let text = match self.ip.contains(':') {
            true => format!("[{}]:{port}", self.ip),
            false => format!("{}:{port}", self.ip),
        };
        Ok((self.protocol, parse_endpoint(&text)?))
    }

    /// The operation that sets its status, unless the row has changed since we saw it. The row must
    /// also meet the `further` conditions.
    pub fn update(&self, uuid: &str, status: &str, further: &[Value]) -> Value {
        let seen = Vec::from_iter(Some(&self.status).filter(|it| !it.is_empty()));
        let unchanged = [
            json!(["_uuid", "==", ["uuid", uuid]]),
            json!(["status", "==", ["set", seen]]),
            json!(["ip", "==", self.ip]),
            json!(["port", "==", self.port]),
        ];
        json!({
            "op": "update",
            "table": MONITORS,
            "row": {"status": status},
            "where": Vec::from_iter(unchanged.iter().chain(further)),
        })
    }

    /// True if more than its status changed.
    pub fn change(&mut self, columns: &RawValue) -> Result<bool> {
        let mut redefined = false;
        members(columns, |column, new| {
            redefined |= column != "status";
            match column {
                "ip" => self.ip = text(new)?,
                "port" => self.port = new.get().parse().unwrap_or(0),
                "protocol" => self.protocol = Protocol::parse(&text(new)?),
                "logical_port" => self.logical_port = text(new)?,
                "src_ip" => self.src_ip = text(new)?,
                "options" => change_map(&mut self.options, new)?,
                "status" => self.set_status(text(new)?),
                "remote" => self.remote = new.get() == "true",
                "ic_learned" => self.ic_learned = new.get() == "true",
                _ => {}
            }
            Ok(())
        })?;
        Ok(redefined)
    }

    fn set_status(&mut self, status: String) {
        // ovn-ic clears the status of a new row, which says nothing about its backend.
        if !status.is_empty() {
            self.predated = status == ONLINE;
        }
        (self.status, self.born_offline) = (status, false);
    }

    pub fn bytes(&self, uuid: &str) -> usize {
        row_bytes(uuid, &self.options)
            + self.ip.len()
            + self.status.len()
            + name_bytes(&self.logical_port)
            + name_bytes(&self.src_ip)
    }
}

/// The memory that a row with this map is reckoned to take.
pub fn row_bytes(uuid: &str, map: &Map) -> usize {
    let pairs = map
        .iter()
        .map(|(key, it)| PAIR_BYTES + key.len() + it.len());
    ROW_BYTES + uuid.len() + pairs.sum::<usize>()
}

/// What a row's name adds to that.
pub fn name_bytes(name: &str) -> usize {
    name.len().saturating_sub(NAME_BYTES)
}
