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
/// The part of `ROW_BYTES` that is for the row's name or logical port.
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
    pub options: Map,
    /// `online`, `offline`, `error` or empty.
    pub status: String,
    remote: bool,
    ic_learned: bool,
    /// Whether its backend was in service before the row came.
    pub predated: bool,
}

impl Row {
    pub fn is_in(&self, zone: &str) -> bool {
        self.remote && !self.ic_learned && self.options.get(ZONE_KEY).is_some_and(|it| it == zone)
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

    /// The operation that sets its status, unless the row has changed since we saw it.
    pub fn update(&self, uuid: &str, status: &str) -> Value {
        let seen = Vec::from_iter(Some(&self.status).filter(|it| !it.is_empty()));
        json!({
            "op": "update",
            "table": MONITORS,
            "row": {"status": status},
            "where": [
                ["_uuid", "==", ["uuid", uuid]],
                ["status", "==", ["set", seen]],
                ["options", "==", ["map", Vec::from_iter(&self.options)]],
                ["ip", "==", self.ip],
                ["port", "==", self.port],
                ["remote", "==", true],
            ],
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
                "options" => change_map(&mut self.options, new)?,
                "status" => self.status = text(new)?,
                "remote" => self.remote = new.get() == "true",
                "ic_learned" => self.ic_learned = new.get() == "true",
                _ => {}
            }
            Ok(())
        })?;
        Ok(redefined)
    }

    pub fn bytes(&self, uuid: &str) -> usize {
        row_bytes(uuid, &self.options)
            + self.ip.len()
            + self.status.len()
            + name_bytes(&self.logical_port)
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
