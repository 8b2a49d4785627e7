//! Our copy of the Southbound rows that matter, kept from `update2` notifications (ovsdb-server(7)).

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::SocketAddr;
use std::sync::Arc;

use serde_json::{Value, json};

use super::verdict::{Hold, ONLINE};
use crate::config::{Ovn, parse_endpoint};

pub const MONITORS: &str = "Service_Monitor";
const BALANCERS: &str = "Load_Balancer";
const ZONE_KEY: &str = "az-name";

pub type Uuid = Arc<str>;
pub type Map = BTreeMap<String, String>;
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

/// A `Service_Monitor` row.
#[derive(Default)]
pub struct Row {
    pub ip: String,
    pub port: u16,
    pub protocol: Protocol,
    pub options: Map,
    /// `online`, `offline`, `error` or empty.
    pub status: String,
    remote: bool,
    ic_learned: bool,
    /// Whether its backend was in service before the row came.
    pub predated: bool,
    pub hold: Hold,
}

impl Row {
    pub fn is_in(&self, zone: &str) -> bool {
        self.remote && !self.ic_learned && self.options.get(ZONE_KEY).is_some_and(|it| it == zone)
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
    fn change(&mut self, columns: &Value) -> bool {
        let mut redefined = false;
        for (column, value) in columns.as_object().into_iter().flatten() {
            redefined |= column != "status";
            match column.as_str() {
                "ip" => self.ip = text(value).to_owned(),
                "port" => self.port = value.as_u64().map_or(0, |it| it.try_into().unwrap_or(0)),
                "protocol" => self.protocol = Protocol::parse(text(value)),
                "options" => change_map(&mut self.options, value),
                "status" => self.status = text(value).to_owned(),
                "remote" => self.remote = *value == true,
                "ic_learned" => self.ic_learned = *value == true,
                _ => {}
            }
        }
        redefined
    }
}

/// A `Load_Balancer` row.
#[derive(Default)]
struct Balancer {
    protocol: Protocol,
    vips: Map,
}

impl Balancer {
    /// Each backend with its VIP. Those without ports, and templates, can have no check.
    fn services(&self) -> impl Iterator<Item = (Service, SocketAddr)> {
        let vips = self.vips.iter();
        let vips = vips.filter_map(|(vip, backends)| Some((vip.trim().parse().ok()?, backends)));
        vips.flat_map(move |(vip, backends)| {
            let backends = backends.split(',').filter_map(|it| it.trim().parse().ok());
            backends.map(move |backend| ((self.protocol, backend), vip))
        })
    }
}

#[derive(Default)]
pub struct Replica {
    pub rows: HashMap<Uuid, Row>,
    balancers: HashMap<String, Balancer>,
    /// The VIPs of each backend, once for every load balancer that has the pair.
    vips: HashMap<Service, Vec<SocketAddr>>,
    /// What was online before the database came back empty, until northd has filled it again.
    former: HashSet<Service>,
}

impl Replica {
    /// What to ask of `monitor_cond`. A row that meets any one condition is sent.
    pub fn request(sections: &[Ovn]) -> Value {
        let in_zone = |it: &Ovn| json!(["options", "includes", ["map", [[ZONE_KEY, it.zone]]]]);
        json!({
            MONITORS: [{
                "columns": ["ip", "port", "protocol", "options", "status", "remote", "ic_learned"],
                "where": Vec::from_iter(sections.iter().map(in_zone)),
            }],
            BALANCERS: [{"columns": ["protocol", "vips"]}],
        })
    }

    pub fn vips(&self, service: &Service) -> &[SocketAddr] {
        self.vips.get(service).map_or(&[], Vec::as_slice)
    }

    /// The backends that are online, for the next connection to [`inherit`](Self::inherit).
    pub fn into_online(self) -> HashSet<Service> {
        let online = self.rows.values().filter(|row| row.status == ONLINE);
        online
            .filter_map(|row| row.service().ok())
            .chain(self.former)
            .collect()
    }

    pub fn inherit(&mut self, online: HashSet<Service>) {
        if self.rows.is_empty() && self.balancers.is_empty() {
            self.former = online;
        }
    }

    /// Applies one update. True if more than statuses changed.
    pub fn apply(&mut self, tables: &Value) -> bool {
        let changes = |table: &str| tables[table].as_object().into_iter().flatten();
        let (mut redefined, mut added) = (false, Vec::new());
        for (uuid, change) in changes(MONITORS) {
            redefined |= self.change_row(uuid, change);
            let new = change.get("insert").and(self.rows.get(uuid.as_str()));
            if let Some(Ok(service)) = new.map(Row::service) {
                added.push((uuid.as_str(), service, self.vips(&service).to_vec()));
            }
        }
        for (uuid, change) in changes(BALANCERS) {
            self.change_balancer(uuid, change);
            redefined = true;
        }
        // A row that comes with a further VIP is there for that VIP, which has not used it yet.
        for (uuid, service, before) in &added {
            let vips = self.vips(service);
            let only_the_check_is_new =
                !vips.is_empty() && vips.iter().all(|it| before.contains(it));
            if let Some(row) = self.rows.get_mut(*uuid) {
                row.predated = only_the_check_is_new || self.former.contains(service);
            }
        }
        if !added.is_empty() {
            self.former = HashSet::new();
        }
        redefined
    }

    fn change_row(&mut self, uuid: &str, change: &Value) -> bool {
        if let Some(columns) = change.get("modify") {
            return (self.rows.get_mut(uuid)).is_some_and(|row| row.change(columns));
        }
        let initial = change.get("initial");
        let Some(columns) = initial.or(change.get("insert")) else {
            return self.rows.remove(uuid).is_some();
        };
        let mut row = Row::default();
        row.change(columns);
        row.predated = initial.is_some();
        self.rows.insert(uuid.into(), row);
        true
    }

    fn change_balancer(&mut self, uuid: &str, change: &Value) {
        let mut balancer = self.balancers.remove(uuid).unwrap_or_default();
        for (service, vip) in balancer.services() {
            let vips = self.vips.entry(service).or_default();
            if let Some(place) = vips.iter().position(|it| *it == vip) {
                vips.swap_remove(place);
            }
            if vips.is_empty() {
                self.vips.remove(&service);
            }
        }
        let kinds = ["initial", "insert", "modify"];
        let Some(columns) = kinds.iter().find_map(|kind| change.get(kind)) else {
            return;
        };
        if let Some(protocol) = columns.get("protocol") {
            balancer.protocol = Protocol::parse(text(protocol));
        }
        change_map(&mut balancer.vips, &columns["vips"]);
        for (service, vip) in balancer.services() {
            self.vips.entry(service).or_default().push(vip);
        }
        self.balancers.insert(uuid.to_owned(), balancer);
    }
}

/// A string, or a set of at most one.
fn text(value: &Value) -> &str {
    value.as_str().or(value[1][0].as_str()).unwrap_or_default()
}

/// In a difference of maps, a pair that the map has already is one that goes.
fn change_map(map: &mut Map, difference: &Value) {
    for pair in difference[1].as_array().into_iter().flatten() {
        let (key, value) = (text(&pair[0]), text(&pair[1]));
        if map.remove(key).is_none_or(|old| old != value) {
            map.insert(key.to_owned(), value.to_owned());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn row(ip: &str) -> Value {
        let options = json!(["map", [[ZONE_KEY, "evpn"], ["interval", "2"]]]);
        json!({"insert": {"ip": ip, "port": 80, "remote": true, "options": options}})
    }

    fn vips(kind: &str, backends: &str) -> Value {
        json!({"lb": {kind: {"vips": ["map", [["203.0.113.10:80", backends]]]}}})
    }

    #[test]
    fn a_backend_that_comes_with_its_row_was_not_in_service() {
        let mut replica = Replica::default();
        replica.apply(&json!({BALANCERS: vips("insert", "198.18.0.1:80")}));
        replica.apply(&json!({
            BALANCERS: vips("modify", "198.18.0.1:80, 198.18.0.2:80"),
            MONITORS: {"old": row("198.18.0.1"), "new": row("198.18.0.2")},
        }));
        assert!(replica.rows["old"].predated && !replica.rows["new"].predated);
        assert_eq!(replica.vips.values().flatten().count(), 2);
        replica.apply(&json!({BALANCERS: {"lb": {"delete": null}}}));
        assert!(replica.vips.is_empty());
    }

    #[test]
    fn serving_one_vip_does_not_put_a_backend_in_service_for_another() {
        let mut replica = Replica::default();
        let other = json!({"vips": ["map", [["203.0.113.11:80", "198.18.0.1:80"]]]});
        replica.apply(&json!({BALANCERS: {"unchecked": {"insert": other}}}));
        replica.apply(&json!({
            BALANCERS: vips("insert", "198.18.0.1:80"),
            MONITORS: {"a": row("198.18.0.1")},
        }));
        assert!(!replica.rows["a"].predated);
    }

    #[test]
    fn a_difference_adds_changes_and_removes_options() {
        let mut replica = Replica::default();
        replica.apply(&json!({MONITORS: {"a": row("198.18.0.1")}}));
        let pairs = json!([["interval", "2"], ["timeout", "1"], [ZONE_KEY, "other"]]);
        assert!(replica.apply(&json!({MONITORS: {"a": {"modify": {"options": ["map", pairs]}}}})));
        assert!(!replica.apply(&json!({MONITORS: {"a": {"modify": {"status": "online"}}}})));
        let row = &replica.rows["a"];
        assert_eq!(
            json!(row.options),
            json!({ZONE_KEY: "other", "timeout": "1"})
        );
        assert!(row.is_in("other") && !row.is_in("evpn"));
    }
}
