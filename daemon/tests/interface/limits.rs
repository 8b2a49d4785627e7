//! Each limit, from just within to just beyond.

use std::fs::File;
use std::net::Ipv4Addr;

use evpulse::config;
use evpulse::config::limits::{MAX_CONFIG_BYTES, MAX_MONITORS, MAX_TENANTS};

use crate::{BLUE, Folder, assert_refused, valid};

/// Five lines: a pool of `count` backends on port 80.
fn pool(name: &str, count: u32, check: &str) -> String {
    let backend = |index| format!("'{}:80',", Ipv4Addr::from(0x0a00_0001 + index));
    let backends: String = (0..count).map(backend).collect();
    format!(
        "[[pool]]\nname = '{name}'\ntenant = 'blue'\nbackends = [{backends}]\ncheck = {{ {check} }}\n"
    )
}

#[test]
fn a_quota_counts_distinct_probe_streams() {
    let start = format!("{BLUE}max_monitors = 3\n{}", pool("a", 3, ""));
    let shared = [
        pool("b", 3, ""),
        pool("c", 3, "port = 80"),
        pool("d", 9, "type = 'none'"),
    ];
    assert_eq!(valid(start.clone() + &shared.concat()).pools.len(), 4);
    for extra in [
        pool("b", 4, ""),
        pool("b", 1, "port = 81"),
        pool("b", 1, "rise = 9"),
    ] {
        assert_refused(
            start.clone() + &extra,
            13,
            "4 monitors, and its max_monitors is 3",
        );
    }
}

#[test]
fn the_probe_rate_of_this_hosts_tenants_is_held_to_max_rate() {
    let config = |owner, count| {
        let pool = pool("a", count, "interval = '30ms'");
        format!("name = 'hv1'\ndataplane.max_rate = 100\n{BLUE}owner = '{owner}'\n{pool}")
    };
    assert_eq!(valid(config("hv1", 3)).pools.len(), 1);
    assert_refused(
        config("hv1", 4),
        10,
        "134 probes a second, and max_rate is 100",
    );
    assert_eq!(valid(config("hv2", 4)).tenants[0].source, None);
}

#[test]
fn tenants_are_limited() {
    let tenant = |vni: usize| {
        BLUE.replace("10100", &vni.to_string())
            .replace("blue", &format!("t{vni}"))
    };
    let most: String = (1..=MAX_TENANTS).map(tenant).collect();
    assert_eq!(valid(&most).tenants.len(), 4096);
    assert_refused(
        most + &tenant(5000),
        4096 * 5 + 2,
        "4097 tenants, and the limit is 4096",
    );
}

#[test]
fn monitors_are_limited() {
    let most = pool("a", MAX_MONITORS, "interval = '10s'");
    // The blame falls on the second pool, so the first was within the limit.
    let text = format!("{BLUE}{most}{}", pool("b", 1, ""));
    assert_refused(text, 12, "1048577 monitors, and the limit is 1048576");
}

#[test]
fn the_size_limit_covers_included_files_too() {
    let folder = Folder::new();
    let main = folder.write("main.toml", "include = 'big.toml'");
    let big = File::create(folder.write("big.toml", "")).unwrap();
    big.set_len(MAX_CONFIG_BYTES as u64).unwrap();
    let errors = config::load(&main).unwrap_err();
    assert!(errors.problems[0].file.ends_with("big.toml"), "{errors}");
    assert!(
        errors.problems[0].message.contains("larger than 128 MiB"),
        "{errors}"
    );
}
