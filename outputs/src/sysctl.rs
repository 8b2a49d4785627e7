//! The kernel's settings, by the names that `sysctl` takes.

use std::fs;

use evpulse_engine::Family;

pub fn read(name: &str) -> Option<u64> {
    let parts = Vec::from_iter(name.split('.').map(|part| part.replace('/', ".")));
    let text = fs::read_to_string(format!("/proc/sys/{}", parts.join("/")));
    text.ok()?.trim().parse().ok()
}

/// `sysctl` spells a dot in an interface's name as a slash.
pub fn of_interface(family: Family, interface: &str, setting: &str) -> String {
    let family = family.to_string().to_lowercase();
    format!(
        "net.{family}.conf.{}.{setting}",
        interface.replace('.', "/")
    )
}

/// The setting that has this host forward.
pub fn forwarding(family: Family) -> &'static str {
    match family {
        Family::V4 => "net.ipv4.ip_forward",
        Family::V6 => "net.ipv6.conf.all.forwarding",
    }
}

/// The setting that has bridged packets pass netfilter. It exists only while its module is loaded.
pub fn bridge_netfilter(family: Family) -> &'static str {
    match family {
        Family::V4 => "net.bridge.bridge-nf-call-iptables",
        Family::V6 => "net.bridge.bridge-nf-call-ip6tables",
    }
}
