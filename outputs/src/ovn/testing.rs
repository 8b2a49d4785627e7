//! Sections and rows for the tests of this output.

use evpulse_config::Ovn;
use serde_json::{Value, json};

use crate::testing::host;

/// The section of the zone `z`, with further `keys`.
pub fn section(keys: &str) -> Ovn {
    let text = "name = 'hv1'\n[[tenant]]\nname = 'blue'\nvni = 1\n\
        sources.hv1 = { mac = '02:00:00:00:00:01', ips = ['198.18.0.241'] }\n\
        sources.hv2 = { mac = '02:00:00:00:00:02', ips = ['198.18.0.242'] }\n\
        [[ovn]]\nsouthbound = 'unix:/none'\nzone = 'z'\ntenant = 'blue'\n";
    host(&format!("{text}{keys}")).ovn[0].clone()
}

/// The columns of a row of that zone for `198.18.0.HOST:80`.
pub fn monitor(host: u8, logical_port: &str, options: &[[&str; 2]]) -> Value {
    let zone = options
        .iter()
        .all(|it| it[0] != "az-name")
        .then_some(&["az-name", "z"]);
    json!({
        "ip": format!("198.18.0.{host}"),
        "port": 80,
        "logical_port": logical_port,
        "remote": true,
        "options": ["map", Vec::from_iter(options.iter().chain(zone))],
    })
}

/// The columns of a load balancer with the VIP `203.0.113.VIP:80` for those backends.
pub fn balancer(name: &str, vip: u8, hosts: &[u8]) -> Value {
    let backends = Vec::from_iter(hosts.iter().map(|it| format!("198.18.0.{it}:80")));
    json!({"name": name, "vips": ["map", [[format!("203.0.113.{vip}:80"), backends.join(",")]]]})
}
