//! A zone's rows as pools: one for each VIP, so that `when_empty` means what it does elsewhere.
//! Names follow from the database alone, and so are the same on every host.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Result, ensure};
use evpulse_engine::{self as engine, Check, CheckKind, MinHealthy, Policy, Pool, PoolName};

use super::replica::{Map, Protocol, Replica, Uuid};
use evpulse_config::Ovn;
use evpulse_config::limits::MAX_MONITORS;
use evpulse_engine::excerpt;

/// Rows that no load balancer lists go into this many pools, for each family and protocol.
const SPARE_POOLS: u8 = 32;
/// Of a zone. Few rows can make many of both, since a row is in a pool for each of its VIPs.
const MAX_POOLS: usize = 262_144;
const MAX_BACKENDS: usize = MAX_MONITORS as usize;
pub const SECTION_LABEL: &str = "ovn";

/// A row's options, within the limits of a check. Times are in seconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Options {
    interval: u64,
    timeout: u64,
    rise: u64,
    fall: u64,
}

impl Options {
    /// As in OVN, what is absent or is no number has its default.
    pub fn of(options: &Map) -> Self {
        let number = |key: &str, default: i64, most: u64| {
            let given = options.get(key).and_then(|it| it.trim().parse().ok());
            given.unwrap_or(default).max(1).unsigned_abs().min(most)
        };
        let interval = number("interval", 5, Check::MAX_INTERVAL.as_secs());
        Self {
            interval,
            timeout: number("timeout", 3, interval.min(Check::MAX_TIMEOUT.as_secs())),
            rise: number("success_count", 1, u8::MAX.into()),
            fall: number("failure_count", 1, u8::MAX.into()),
        }
    }

    pub fn max_age(self) -> Duration {
        let [interval, timeout] = [self.interval, self.timeout].map(Duration::from_secs);
        Check::default_max_age(interval, timeout)
    }
}

/// The rows that make one pool.
#[derive(Debug, PartialEq)]
pub struct RowGroup {
    pub name: PoolName,
    protocol: Protocol,
    options: Options,
    /// It has all of a VIP's rows, so that the VIP is empty when it is.
    whole: bool,
    /// In order. Rows that differ only in their logical port share an address.
    pub rows: Vec<(SocketAddr, Uuid)>,
}

impl RowGroup {
    pub fn to_pool(&self, section: &Ovn) -> Pool {
        let mut backends: Vec<_> = self.rows.iter().map(|row| row.0).collect();
        backends.dedup();
        let options = self.options;
        let interval = Duration::from_secs(options.interval);
        let (protocol, kind) = match self.protocol {
            Protocol::Udp => (engine::Protocol::Udp, CheckKind::Udp { echo: section.echo }),
            Protocol::Icmp => (engine::Protocol::Tcp, CheckKind::Icmp),
            Protocol::Tcp | Protocol::Other => (engine::Protocol::Tcp, CheckKind::Tcp),
        };
        let check = Check {
            kind,
            port: None,
            interval,
            timeout: Duration::from_secs(options.timeout),
            retry: Duration::from_millis(section.retry.min(interval).as_millis() as u64),
            rise: options.rise as u8,
            fall: options.fall as u8,
            max_age: options.max_age(),
        };
        let min_healthy = match section.min_healthy {
            _ if !self.whole => MinHealthy::default(),
            MinHealthy::Count(count) => MinHealthy::Count(count.min(backends.len() as u32)),
            share => share,
        };
        let mut pool = Pool {
            protocol,
            min_healthy,
            when_empty: if self.whole {
                section.when_empty
            } else {
                Policy::Reject
            },
            when_stale: section.when_stale,
            checks: vec![check],
            labels: [(SECTION_LABEL.to_owned(), section.name.clone())].into(),
            ..Pool::new(self.name.clone(), section.tenant.clone(), backends)
        };
        for backend in &mut pool.backends {
            backend.backup = section.is_backup(backend.address);
            // A part of a VIP cannot tell whether the primaries in its other parts have failed.
            backend.enabled = self.whole || !backend.backup;
        }
        pool
    }
}

/// Why a row is in a pool.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Membership {
    Vip(SocketAddr),
    Spare { ipv6: bool, number: u8 },
}

impl Membership {
    fn spare(ip: IpAddr) -> Self {
        let last = match ip {
            IpAddr::V4(ip) => ip.octets()[3],
            IpAddr::V6(ip) => ip.octets()[15],
        };
        let (ipv6, number) = (ip.is_ipv6(), last % SPARE_POOLS);
        Self::Spare { ipv6, number }
    }

    fn name(&self) -> String {
        match self {
            Self::Vip(vip) => vip.to_string(),
            Self::Spare { ipv6, number } => format!("v{}.{number}", if *ipv6 { 6 } else { 4 }),
        }
    }
}

/// The zone's pools, and a warning if some rows can be in none.
pub fn group(replica: &Replica, section: &Ovn) -> Result<(Vec<RowGroup>, Option<String>)> {
    group_within(replica, section, [MAX_POOLS, MAX_BACKENDS])
}

fn group_within(
    replica: &Replica,
    section: &Ovn,
    [most_pools, most_backends]: [usize; 2],
) -> Result<(Vec<RowGroup>, Option<String>)> {
    let mut homes: BTreeMap<_, BTreeMap<_, Vec<_>>> = BTreeMap::new();
    let (zone, mut unfit) = (&section.zone, Vec::new());
    let (mut pool_count, mut backend_count) = (0, 0);
    for (uuid, row) in replica.rows.iter().filter(|it| it.1.is_in(zone)) {
        let service @ (protocol, address) = match row.service() {
            // Its pool would be refused, with all the other rows.
            Ok((_, address)) if section.reserved.contains(&address.ip()) => {
                unfit.push((uuid, format!("{} belongs to a source", address.ip())));
                continue;
            }
            Ok(service) => service,
            Err(cause) => {
                unfit.push((uuid, cause));
                continue;
            }
        };
        let (mut vips, options) = (replica.vips(service).peekable(), Options::of(&row.options));
        let spare = vips
            .peek()
            .is_none()
            .then(|| Membership::spare(address.ip()));
        for home in vips.map(Membership::Vip).chain(spare) {
            let rows = homes
                .entry((protocol, home))
                .or_default()
                .entry(options)
                .or_default();
            pool_count += usize::from(rows.is_empty());
            backend_count += 1;
            ensure!(pool_count <= most_pools, "it has over {most_pools} pools");
            ensure!(
                backend_count <= most_backends,
                "its pools have over {most_backends} backends"
            );
            rows.push((address, uuid.clone()));
        }
    }

    let mut pools = Vec::new();
    for ((protocol, home), checks) in homes {
        // A row that two VIPs share has the options of one, so the other's rows can differ. Most
        // of them keep the plain name, and with it their history, when the options change.
        let mut checks = Vec::from_iter(checks);
        checks.sort_by_key(|(_, rows)| Reverse(rows.len()));
        let whole = checks.len() == 1 && matches!(home, Membership::Vip(_));
        for (number, (options, mut rows)) in (1..).zip(checks) {
            rows.sort_unstable();
            let mut name = format!("ovn-{}-{}-{}", section.name, protocol.word(), home.name());
            if number > 1 {
                name += &format!("-{number}");
            }
            pools.push(RowGroup {
                name: name.into(),
                protocol,
                options,
                whole,
                rows,
            });
        }
    }
    let warning = unfit.iter().min().map(|(uuid, cause)| {
        let (count, uuid, cause) = (unfit.len(), excerpt(uuid), excerpt(cause));
        format!("zone {zone:?}: {count} of its rows cannot be checked, such as {uuid}: {cause}")
    });
    Ok((pools, warning))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::host;
    use serde_json::{Value, json};

    fn section() -> Ovn {
        let text = "[[tenant]]\nname = 'blue'\nvni = 1\n\
            sources.hv1 = { mac = '02:00:00:00:00:01', ips = ['198.18.0.241'] }\n\
            sources.hv2 = { mac = '02:00:00:00:00:02', ips = ['198.18.0.242'] }\n\
            [[ovn]]\nsouthbound = 'unix:/none'\nzone = 'z'\ntenant = 'blue'\nwhen_empty = 'all'";
        host(&format!("name = 'hv1'\n{text}")).ovn[0].clone()
    }

    fn row(host: u8, interval: &str) -> Value {
        let options = json!(["map", [["az-name", "z"], ["interval", interval]]]);
        let ip = format!("198.18.0.{host}");
        json!({"initial": {"ip": ip, "port": 80, "remote": true, "options": options}})
    }

    #[test]
    fn a_zone_just_past_a_limit_is_refused() {
        let vips = [1, 2].map(|port| json!([format!("203.0.113.1:{port}"), "198.18.0.1:80"]));
        let mut replica = Replica::default();
        replica.take(json!({
            "Service_Monitor": {"a": row(1, "1"), "b": row(1, "1"), "c": row(1, "2")},
            "Load_Balancer": {"lb": {"initial": {"vips": ["map", vips]}}},
        }));
        let error = |limits| {
            group_within(&replica, &section(), limits)
                .err()
                .map(|it| it.to_string())
        };
        assert_eq!(error([4, 6]), None);
        assert_eq!(error([3, 6]).unwrap(), "it has over 3 pools");
        assert_eq!(error([4, 5]).unwrap(), "its pools have over 5 backends");
    }

    #[test]
    fn backups_and_min_healthy_are_for_a_whole_vip() {
        let vips = [
            ["203.0.113.1:80", "198.18.0.1:80,198.18.0.2:80"],
            ["203.0.113.2:80", "198.18.0.2:80,198.18.0.3:80"],
        ];
        let mut replica = Replica::default();
        replica.take(json!({
            "Service_Monitor": {"a": row(1, "1"), "b": row(2, "1"), "c": row(3, "2")},
            "Load_Balancer": {"lb": {"initial": {"vips": ["map", vips]}}},
        }));
        let text = "[[ovn]]\nsouthbound = 'unix:/none'\nzone = 'z'\ntenant = 'blue'\n\
            min_healthy = 3\nbackups = ['198.18.0.2', '198.18.0.1:81']";
        let section = &host(text).ovn[0];
        let summary = |group: &RowGroup| {
            let pool = group.to_pool(section);
            let backends = pool.backends.iter().map(|it| [it.backup, it.enabled]);
            json!([pool.min_healthy, Vec::from_iter(backends)])
        };
        assert_eq!(
            Vec::from_iter(group(&replica, section).unwrap().0.iter().map(summary)),
            [
                json!([2, [[false, true], [true, true]]]),
                json!([1, [[true, false]]]),
                json!([1, [[false, true]]]),
            ]
        );
    }

    #[test]
    fn when_empty_is_for_a_whole_vip_and_never_for_a_part_of_one() {
        let vips = json!([
            "map",
            [
                ["203.0.113.1:80", "198.18.0.1:80"],
                [
                    "203.0.113.2:80",
                    "198.18.0.1:80,198.18.0.2:80,198.18.0.3:80"
                ],
            ]
        ]);
        let mut replica = Replica::default();
        replica.take(json!({
            "Service_Monitor": {"a": row(1, "1"), "b": row(2, "2"), "c": row(3, "2"), "d": row(4, "2")},
            "Load_Balancer": {"lb": {"initial": {"vips": vips}}},
        }));
        let section = section();
        let summary = |pool: &RowGroup| {
            json!([
                pool.name,
                pool.rows.len(),
                pool.to_pool(&section).when_empty
            ])
        };
        assert_eq!(
            Vec::from_iter(group(&replica, &section).unwrap().0.iter().map(summary)),
            [
                json!(["ovn-z-tcp-203.0.113.1:80", 1, "all"]),
                json!(["ovn-z-tcp-203.0.113.2:80", 2, "reject"]),
                json!(["ovn-z-tcp-203.0.113.2:80-2", 1, "reject"]),
                json!(["ovn-z-tcp-v4.4", 1, "reject"]),
            ]
        );
    }

    #[test]
    fn options_are_brought_within_the_limits_of_a_check() {
        for (given, expected) in [
            (["", "", "", ""], [5, 3, 1, 1]),
            (["1", "20", "3", "4"], [1, 1, 3, 4]),
            (["0", "-1", "0", "soon"], [1, 1, 1, 1]),
            (["99999", "99999", "256", "1000"], [3600, 60, 255, 255]),
        ] {
            let keys = ["interval", "timeout", "success_count", "failure_count"].map(String::from);
            let it = Options::of(&keys.into_iter().zip(given.map(String::from)).collect());
            assert_eq!([it.interval, it.timeout, it.rise, it.fall], expected);
        }
    }

    #[test]
    fn a_row_at_the_source_of_any_host_is_left_out_of_its_pool() {
        let backends = "198.18.0.1:80,198.18.0.241:80,198.18.0.242:80";
        let vips = json!(["map", [["203.0.113.1:80", backends]]]);
        let mut replica = Replica::default();
        replica.take(json!({
            "Service_Monitor": {"a": row(1, "1"), "b": row(241, "1"), "c": row(242, "1")},
            "Load_Balancer": {"lb": {"initial": {"vips": vips}}},
        }));
        let (pools, warning) = group(&replica, &section()).unwrap();
        assert_eq!(
            pools[0].to_pool(&section()).backends,
            [SocketAddr::from(([198, 18, 0, 1], 80)).into()]
        );
        let cause = "2 of its rows cannot be checked, such as b: 198.18.0.241 belongs to a source";
        assert!(warning.unwrap().ends_with(cause));
    }
}
