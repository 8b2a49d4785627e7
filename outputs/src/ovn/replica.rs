//! Our copy of the Southbound rows that matter, kept from `update2` notifications (ovsdb-server(7)).

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::json::{members, value};
use evpulse_config::{Ovn, parse_endpoint};

pub const MONITORS: &str = "Service_Monitor";
pub const ONLINE: &str = "online";
pub const OFFLINE: &str = "offline";
const BALANCERS: &str = "Load_Balancer";
const ZONE_KEY: &str = "az-name";

/// Of memory, as reckoned below. It has room for 262,144 rows and their load balancers.
const MAX_BYTES: usize = 512 << 20;
/// What a row takes besides its text, and so a pair of a map, and a backend of a VIP.
const ROW_BYTES: usize = 800;
const PAIR_BYTES: usize = 96;
const BACKEND_BYTES: usize = 192;
/// Of a row's text. A load balancer's has all of its backends.
const MAX_ROW_BYTES: usize = 16 << 20;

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
    fn change(&mut self, columns: &RawValue) -> Result<bool> {
        let mut redefined = false;
        members(columns, |column, new| {
            redefined |= column != "status";
            match column {
                "ip" => self.ip = text(new)?,
                "port" => self.port = new.get().parse().unwrap_or(0),
                "protocol" => self.protocol = Protocol::parse(&text(new)?),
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

    fn bytes(&self, uuid: &str) -> usize {
        row_bytes(uuid, &self.options) + self.ip.len() + self.status.len()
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

/// What an update has done so far.
#[derive(Default)]
struct Update {
    /// More than statuses have changed.
    redefined: bool,
    inserted: Vec<Uuid>,
    /// The backends that have a VIP which they had not before.
    spread: HashSet<Service>,
    /// What the changed load balancers listed. It goes last, so that what stays never seems new.
    replaced: Vec<(Service, SocketAddr)>,
}

/// After an error it no longer tells what the database holds.
#[derive(Default)]
pub struct Replica {
    pub rows: HashMap<Uuid, Row>,
    balancers: HashMap<String, Balancer>,
    /// Each backend with each of its VIPs, and how often the load balancers list the two.
    vips: BTreeMap<(Service, SocketAddr), u32>,
    /// What was online before the database came back empty, until northd has filled it again.
    former: HashSet<Service>,
    /// The rows that have been modified since the list was last taken.
    pub modified: Vec<Uuid>,
    bytes: usize,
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

    pub fn vips(&self, service: Service) -> impl Iterator<Item = SocketAddr> {
        let lowest = SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0));
        let pairs = self.vips.range((service, lowest)..).map(|(pair, _)| pair);
        pairs.map_while(move |pair| (pair.0 == service).then_some(pair.1))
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
    pub fn apply(&mut self, tables: &RawValue) -> Result<bool> {
        let mut update = Update::default();
        members(tables, |table, rows| {
            members(rows, |uuid, change| {
                ensure!(
                    change.get().len() <= MAX_ROW_BYTES,
                    "it sent a row of over {} MiB",
                    MAX_ROW_BYTES >> 20
                );
                members(change, |kind, columns| match table {
                    MONITORS => self.change_row(uuid, kind, columns, &mut update),
                    BALANCERS => self.change_balancer(uuid, kind, columns, &mut update),
                    _ => Ok(()),
                })
            })
        })?;
        for pair in update.replaced {
            self.bytes -= BACKEND_BYTES;
            match self.vips.get_mut(&pair) {
                Some(count @ 2..) => *count -= 1,
                _ => drop(self.vips.remove(&pair)),
            }
        }
        // A row that comes with a further VIP is there for that VIP, which has not used it yet.
        for uuid in &update.inserted {
            let Some(Ok(service)) = self.rows.get(uuid).map(Row::service) else {
                continue;
            };
            let only_the_check_is_new =
                self.vips(service).next().is_some() && !update.spread.contains(&service);
            if let Some(row) = self.rows.get_mut(uuid) {
                row.predated = only_the_check_is_new || self.former.contains(&service);
            }
        }
        if !update.inserted.is_empty() {
            self.former = HashSet::new();
        }
        Ok(update.redefined)
    }

    fn grow(&mut self, bytes: usize) -> Result<()> {
        self.bytes += bytes;
        ensure!(
            self.bytes <= MAX_BYTES,
            "its health checks and load balancers would take over {} MiB of memory",
            MAX_BYTES >> 20
        );
        Ok(())
    }

    fn change_row(
        &mut self,
        uuid: &str,
        kind: &str,
        columns: &RawValue,
        update: &mut Update,
    ) -> Result<()> {
        let old = self.rows.remove_entry(uuid);
        self.bytes -= old.as_ref().map_or(0, |(_, row)| row.bytes(uuid));
        update.redefined |= kind != "modify";
        let (uuid, mut row) = match (kind, old) {
            ("modify", Some(old)) => old,
            ("initial" | "insert", _) => (uuid.into(), Row::default()),
            _ => return Ok(()),
        };
        update.redefined |= row.change(columns)?;
        update
            .inserted
            .extend((kind == "insert").then(|| uuid.clone()));
        row.predated |= kind == "initial";
        self.modified
            .extend((kind == "modify").then(|| uuid.clone()));
        self.grow(row.bytes(&uuid))?;
        self.rows.insert(uuid, row);
        Ok(())
    }

    fn change_balancer(
        &mut self,
        uuid: &str,
        kind: &str,
        columns: &RawValue,
        update: &mut Update,
    ) -> Result<()> {
        update.redefined = true;
        let old = self.balancers.remove(uuid);
        self.bytes -= old.as_ref().map_or(0, |old| row_bytes(uuid, &old.vips));
        let mut balancer = old.unwrap_or_default();
        update.replaced.extend(balancer.services());
        if kind == "delete" {
            return Ok(());
        }
        members(columns, |column, new| {
            match column {
                "protocol" => balancer.protocol = Protocol::parse(&text(new)?),
                "vips" => change_map(&mut balancer.vips, new)?,
                _ => {}
            }
            Ok(())
        })?;
        self.grow(row_bytes(uuid, &balancer.vips))?;
        for pair in balancer.services() {
            self.grow(BACKEND_BYTES)?;
            let count = self.vips.entry(pair).or_default();
            update.spread.extend((*count == 0).then_some(pair.0));
            *count += 1;
        }
        self.balancers.insert(uuid.to_owned(), balancer);
        Ok(())
    }
}

fn row_bytes(uuid: &str, map: &Map) -> usize {
    let pairs = map
        .iter()
        .map(|(key, it)| PAIR_BYTES + key.len() + it.len());
    ROW_BYTES + uuid.len() + pairs.sum::<usize>()
}

/// A string, or a set of at most one. A change of either gives the new value, not a difference.
fn text(column: &RawValue) -> Result<String> {
    let column = value(column)?;
    let text = column.as_str().or(column[1][0].as_str());
    Ok(text.unwrap_or_default().to_owned())
}

/// In a difference of maps, a pair that the map has already is one that goes.
fn change_map(map: &mut Map, difference: &RawValue) -> Result<()> {
    let read = serde_json::from_str(difference.get()).ok();
    let (IgnoredAny, pairs): (_, Vec<(String, String)>) =
        read.context("it sent something else in place of a map")?;
    for (key, value) in pairs {
        if map.remove(&key).is_none_or(|old| old != value) {
            map.insert(key, value);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Replica {
        fn try_take(&mut self, tables: Value) -> Result<bool> {
            self.apply(&serde_json::value::to_raw_value(&tables)?)
        }

        pub fn take(&mut self, tables: Value) -> bool {
            self.try_take(tables).unwrap()
        }
    }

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
        replica.take(json!({BALANCERS: vips("insert", "198.18.0.1:80")}));
        replica.take(json!({
            BALANCERS: vips("modify", "198.18.0.1:80, 198.18.0.2:80"),
            MONITORS: {"old": row("198.18.0.1"), "new": row("198.18.0.2")},
        }));
        assert!(replica.rows["old"].predated && !replica.rows["new"].predated);
        assert_eq!(replica.vips.len(), 2);
        replica.take(json!({BALANCERS: {"lb": {"delete": null}}}));
        assert!(replica.vips.is_empty());
    }

    #[test]
    fn serving_one_vip_does_not_put_a_backend_in_service_for_another() {
        let mut replica = Replica::default();
        let other = json!({"vips": ["map", [["203.0.113.11:80", "198.18.0.1:80"]]]});
        replica.take(json!({BALANCERS: {"unchecked": {"insert": other}}}));
        replica.take(json!({
            BALANCERS: vips("insert", "198.18.0.1:80"),
            MONITORS: {"a": row("198.18.0.1")},
        }));
        assert!(!replica.rows["a"].predated);
    }

    #[test]
    fn a_difference_adds_changes_and_removes_options() {
        let mut replica = Replica::default();
        replica.take(json!({MONITORS: {"a": row("198.18.0.1")}}));
        let pairs = json!([["interval", "2"], ["timeout", "1"], [ZONE_KEY, "other"]]);
        assert!(replica.take(json!({MONITORS: {"a": {"modify": {"options": ["map", pairs]}}}})));
        assert!(!replica.take(json!({MONITORS: {"a": {"modify": {"status": "online"}}}})));
        let row = &replica.rows["a"];
        assert_eq!(
            json!(row.options),
            json!({ZONE_KEY: "other", "timeout": "1"})
        );
        assert!(row.is_in("other") && !row.is_in("evpn"));
    }

    #[test]
    fn a_vip_that_moves_to_another_load_balancer_keeps_its_backends_in_service() {
        let mut replica = Replica::default();
        replica.take(json!({BALANCERS: vips("insert", "198.18.0.1:80")}));
        replica.take(json!({
            BALANCERS: {"lb": {"delete": null}, "next": vips("insert", "198.18.0.1:80")["lb"]},
            MONITORS: {"a": row("198.18.0.1")},
        }));
        assert!(replica.rows["a"].predated);
        assert_eq!(Vec::from_iter(replica.vips.into_values()), [1]);
    }

    #[test]
    fn the_largest_zone_fits_and_what_goes_gives_its_room_back() {
        let mut replica = Replica::default();
        let (uuid, ip) = ("0".repeat(36), "2001:db8:1234:5678:9abc:def0:1234:5678");
        let options =
            ["interval", "timeout", "success_count", "failure_count"].map(|it| [it, "10"]);
        let mut new = row(ip);
        new["insert"]["options"][1] = [[ZONE_KEY, "evpn"]]
            .iter()
            .chain(&options)
            .map(|it| json!(it))
            .collect();
        let backends = Vec::from_iter((1..=8).map(|port| format!("[{ip}]:{port}"))).join(",");
        let rows = Value::from_iter((0..8).map(|it| (format!("{it}{uuid}"), new.clone())));
        replica.take(json!({MONITORS: rows, BALANCERS: vips("insert", &backends)}));
        assert!(
            replica.bytes * (262_144 / 8) <= MAX_BYTES,
            "{}",
            replica.bytes
        );

        replica.take(json!({BALANCERS: vips("modify", "198.18.0.1:80")}));
        let gone = json!({"delete": null});
        let rows = Value::from_iter(replica.rows.keys().map(|it| (&**it, gone.clone())));
        replica.take(json!({MONITORS: rows, BALANCERS: {"lb": gone}}));
        assert_eq!(replica.bytes, 0);
    }

    #[test]
    fn rows_just_past_a_limit_are_refused() {
        for tables in [
            json!({MONITORS: {"a": row("198.18.0.1")}}),
            json!({BALANCERS: vips("insert", "198.18.0.1:80")}),
        ] {
            let after = |bytes| {
                let mut replica = Replica {
                    bytes,
                    ..Replica::default()
                };
                replica.try_take(tables.clone()).map(|_| replica.bytes)
            };
            let room = MAX_BYTES - after(0).unwrap();
            assert_eq!(after(room).unwrap(), MAX_BYTES);
            assert!(
                after(room + 1)
                    .unwrap_err()
                    .to_string()
                    .contains("over 512 MiB of memory")
            );
        }
        let long = format!(
            r#"{{"{BALANCERS}":{{"lb":{{{}}}}}}}"#,
            " ".repeat(MAX_ROW_BYTES - 1)
        );
        let error = Replica::default().apply(&RawValue::from_string(long).unwrap());
        assert_eq!(
            error.unwrap_err().to_string(),
            "it sent a row of over 16 MiB"
        );
    }
}
