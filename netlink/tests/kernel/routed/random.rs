//! The view's matches against the kernel's own lookups, under seeded random changes.
//! `SEEDS=100` searches further.

use std::collections::BTreeSet;
use std::time::Duration;

use fastrand::Rng;

use super::{routed_host, via, via6};
use crate::host::{BLUE, Host, sh};

const STEPS: usize = 40;
const V4_PREFIXES: [&str; 4] = [
    "0.0.0.0/0",
    "198.19.0.0/16",
    "198.19.0.0/24",
    "198.19.0.1/32",
];
const V6_PREFIXES: [&str; 4] = ["::/0", "2001:db8::/32", "2001:db8::/64", "2001:db8::1/128"];
/// For each prefix, an address that is in no longer one.
const ADDRESSES: [&str; 8] = [
    "203.0.113.1",
    "198.19.1.1",
    "198.19.0.2",
    "198.19.0.1",
    "3fff::1",
    "2001:db8:1::1",
    "2001:db8::2",
    "2001:db8::1",
];

fn pick<T: Clone>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())].clone()
}

fn hop(rng: &mut Rng, is_ipv6: bool) -> String {
    match (rng.u8(1..=4), is_ipv6) {
        (1, false) => "via 198.18.1.9 dev br1 onlink".into(),
        (1, true) => "via fe80::9 dev br1".into(),
        (number, false) => via(number),
        (number, true) => via6(number),
    }
}

fn route_change(rng: &mut Rng, is_ipv6: bool) -> String {
    let prefix = pick(rng, if is_ipv6 { &V6_PREFIXES } else { &V4_PREFIXES });
    let mut verb = pick(rng, &["add", "replace", "append", "prepend", "del", "del"]);
    let (mut kind, mut metric) = ("", pick(rng, &[20, 40]));
    // Among IPv4 default routes that have one metric, the kernel prefers a gateway that answers.
    if prefix == V4_PREFIXES[0] && verb.ends_with("pend") {
        verb = "add";
    }
    let way = match rng.u8(..8) {
        0..=2 => hop(rng, is_ipv6),
        3 => format!(
            "nexthop {} nexthop {}",
            hop(rng, is_ipv6),
            hop(rng, is_ipv6)
        ),
        other => {
            // Among IPv6 routes that have one metric and are not joined, the kernel takes turns.
            if is_ipv6 {
                metric -= 10;
                verb = if verb.ends_with("pend") {
                    "replace"
                } else {
                    verb
                };
            }
            match other {
                4 | 5 => format!("nhid {}", nexthop_id(rng, is_ipv6)),
                6 => format!("dev {}", pick(rng, &["br0", "br1", "eth0"])),
                _ => {
                    kind = pick(rng, &["unreachable", "blackhole"]);
                    String::new()
                }
            }
        }
    };
    match verb {
        "del" if rng.bool() => format!("route del {prefix} metric {metric}"),
        _ => format!("route {verb} {kind} {prefix} metric {metric} {way}"),
    }
}

/// Each family has three objects and a group.
fn nexthop_id(rng: &mut Rng, is_ipv6: bool) -> u8 {
    10 * u8::from(is_ipv6) + rng.u8(1..=4)
}

fn change(rng: &mut Rng) -> String {
    let is_ipv6 = rng.bool();
    match (rng.u8(..20), nexthop_id(rng, is_ipv6)) {
        (0..=3, id @ (4 | 14)) => {
            format!(
                "nexthop replace id {id} group {}/{}",
                id - 1,
                id - rng.u8(2..=3)
            )
        }
        (0..=3, id) => format!("nexthop replace id {id} {}", hop(rng, is_ipv6)),
        (4, id) => format!("nexthop del id {id}"),
        (5, _) => pick(
            rng,
            &[
                "link set br1 down\nlink set br1 up",
                "link set br1 down",
                "link set br1 up",
                "link set br1 up",
                "addr del 198.18.1.1/24 dev br1",
                "addr add 198.18.1.1/24 dev br1",
            ],
        )
        .into(),
        _ => route_change(rng, is_ipv6),
    }
}

/// Puts a line of `ip -o route get fibmatch` into the words of [`Host::way`].
fn describe(route: &str) -> String {
    let Some(prefix) = route.split_whitespace().next() else {
        return "no route".into();
    };
    let length = match prefix.split_once('/') {
        Some((_, length)) => length,
        None if prefix == "default" => "0",
        None if prefix.contains(':') => "128",
        None => "32",
    };
    let hops: Vec<&str> = route
        .split("nexthop")
        .filter(|it| !it.contains(" dead"))
        .collect();
    let vteps: BTreeSet<&str> = (hops.iter().flat_map(|hop| hop.split_whitespace()))
        .map(|word| word.trim_start_matches("::ffff:"))
        .filter(|word| word.starts_with("192.0.2."))
        .collect();
    let leaves_by = |device| hops.iter().any(|hop| hop.contains(device));
    match () {
        () if !vteps.is_empty() => format!("/{length} to {}", Vec::from_iter(vteps).join(" ")),
        () if leaves_by("dev br1") => format!("/{length} out of br1"),
        () if leaves_by("dev br0") => "own VNI".into(),
        () => "no route".into(),
    }
}

fn kernel_ways(compat_mode: u64) -> Vec<String> {
    // Until any route changes, IPv6 answers with whichever route last used the same nexthop object.
    const FORGET: &str = "route replace unreachable ::/0 table 9";
    // A lookup that fails prints nothing, so a line about `lo` follows each.
    let lookups = ADDRESSES.map(|it| format!("{FORGET}\nroute get fibmatch {it}\nlink show lo\n"));
    let answers = sh(&format!(
        "echo 1 > /proc/sys/net/ipv4/nexthop_compat_mode
         ip -o -force -b - <<END || true\n{}END
         echo {compat_mode} > /proc/sys/net/ipv4/nexthop_compat_mode",
        lookups.concat()
    ));
    let (mut ways, mut route) = (Vec::new(), "");
    for line in answers.lines() {
        match line.starts_with("1: lo:") {
            true => ways.push(describe(std::mem::take(&mut route))),
            false => route = line,
        }
    }
    assert_eq!(ways.len(), ADDRESSES.len(), "{answers}");
    ways
}

/// Looks at an address again only when told to, as the engine does.
async fn follow(host: &mut Host, ways: &mut [String], expected: &[String]) {
    loop {
        for (way, address) in ways.iter_mut().zip(ADDRESSES) {
            if host.was_told_of(BLUE, address) {
                *way = host.way(address);
            }
        }
        host.told.clear();
        if ways == expected {
            return;
        }
        host.take_changes().await;
    }
}

#[tokio::test]
async fn matches_agree_with_the_kernels_lookups() {
    let seeds = std::env::var("SEEDS").map_or(4, |seeds| seeds.parse().unwrap());
    let mut kinds = BTreeSet::new();
    for seed in 0..seeds {
        let (mut rng, compat_mode) = (Rng::with_seed(seed), seed % 2);
        let mut host = routed_host("", &[BLUE]).await;
        let (mut ways, mut history) = (kernel_ways(compat_mode), String::new());
        for _ in 0..STEPS {
            let changes: String = (0..rng.u8(1..12))
                .map(|_| change(&mut rng) + "\n")
                .collect();
            history += &changes;
            // The kernel refuses many of them.
            sh(&format!("ip -force -b - <<END || true\n{changes}END\n"));
            host.catch_up().await;
            let expected = kernel_ways(compat_mode);
            let followed = follow(&mut host, &mut ways, &expected);
            let _ = tokio::time::timeout(Duration::from_secs(30), followed).await;
            let tables = || sh("ip route; ip -6 route; ip nexthop");
            assert_eq!(
                ways,
                expected,
                "seed {seed}, after:\n{history}\n{}",
                tables()
            );
            kinds.extend(expected.iter().map(|way| way.split(' ').count()));
        }
    }
    assert!(
        kinds.is_superset(&[2, 3, 4].into()),
        "too few of the changes took effect"
    );
}
