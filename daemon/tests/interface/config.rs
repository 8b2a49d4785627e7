//! Configs that are taken, and what they mean.

use std::net::SocketAddr;
use std::time::Duration;

use evpulse_config::{Catalog, Document, Draft, Kind, Nftables, Spec};
use evpulse_engine::{
    Backend, Check, CheckKind, DataplaneSettings, Labels, Policy, Pool, Protocol, SendMode, Source,
    Tenant, Vni, XdpMode,
};

use crate::{BLUE, FULL, Folder, WEB, load, valid};

fn backend(address: &str) -> Backend {
    Backend {
        endpoint: address.parse::<SocketAddr>().unwrap().into(),
        mac: None,
        weight: 1,
        enabled: true,
        backup: false,
        labels: None,
    }
}

#[test]
fn the_smallest_config_gets_the_documented_defaults() {
    let config = valid(format!("{BLUE}{WEB}backends = ['198.18.0.11:80']"));
    let hostname = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
    assert_eq!(config.host.name, hostname.trim());
    assert_eq!(config.host.restart_grace, Duration::from_secs(30));
    let DataplaneSettings {
        xdp_mode,
        zero_copy,
        max_rate,
        ..
    } = config.host.dataplane;
    assert_eq!(
        (xdp_mode, zero_copy, max_rate),
        (XdpMode::Auto, false, 500_000)
    );
    assert_eq!(config.host.outputs.nftables, None);
    let Tenant {
        send,
        udp_port,
        any_vtep,
        any_mac,
        mark,
        ..
    } = *config.tenants[0];
    assert_eq!(
        (send, udp_port, any_vtep, any_mac, mark),
        (SendMode::Port, None, false, false, None)
    );
    let pool = &config.pools[0];
    assert_eq!(pool.backends, [backend("198.18.0.11:80")]);
    assert_eq!(
        (pool.when_empty, pool.when_stale),
        (Policy::Reject, Policy::Reject)
    );
    assert_eq!(pool.checks, [Check::default()]);
}

#[test]
fn defaults_follow_the_keys_they_depend_on() {
    let pool = |keys| {
        valid(format!("{BLUE}{WEB}backends = []\n{keys}"))
            .pools
            .remove(0)
    };
    assert_eq!(pool("when_empty = 'all'").when_stale, Policy::All);
    let fast = pool("check.interval = '50ms'").checks[0].clone();
    assert_eq!([fast.timeout, fast.retry], [Duration::from_millis(50); 2]);
    let slow = pool("check = { interval = '10s', timeout = '2s' }").checks[0].clone();
    assert_eq!(slow.max_age, Duration::from_secs(32));
}

#[test]
fn the_protocol_and_the_type_of_check_are_each_others_default() {
    use CheckKind::{Icmp, Tcp, Udp};
    for (keys, protocol, kind) in [
        ("", Protocol::Tcp, Tcp),
        ("protocol = 'udp'", Protocol::Udp, Udp { echo: true }),
        (
            "protocol = 'udp'\ncheck.echo = false",
            Protocol::Udp,
            Udp { echo: false },
        ),
        ("check.type = 'udp'", Protocol::Udp, Udp { echo: true }),
        ("check.type = 'icmp'", Protocol::Tcp, Icmp),
        (
            "protocol = 'tcp'\ncheck.type = 'udp'",
            Protocol::Tcp,
            Udp { echo: true },
        ),
    ] {
        let text = format!("{BLUE}{WEB}backends = []\n{keys}");
        let (draft, config) = Draft::load(&Folder::new().write("a.toml", text)).unwrap();
        let (pool, check) = (&config.pools[0], config.pools[0].checks[0].clone());
        assert_eq!((pool.protocol, check.kind), (protocol, kind), "{keys}");
        assert_eq!(valid(serde_json::to_string(&draft).unwrap()), config);
    }
}

#[test]
fn a_frontend_may_have_a_pool_for_each_protocol() {
    let web = format!("{WEB}backends = []\nfrontends = ['203.0.113.1:53']\n");
    let dns = web.replace("web", "dns") + "protocol = 'udp'";
    assert_eq!(valid(format!("{BLUE}{web}{dns}")).pools.len(), 2);
}

#[test]
fn every_key_reaches_the_config() {
    let config = valid(FULL);
    assert_eq!(config.host.name, "hv1");
    assert_eq!(config.host.restart_grace, Duration::from_secs(90));
    let dataplane = DataplaneSettings {
        interfaces: vec!["eth0".into(), "eth1".into()],
        xdp_mode: XdpMode::Native,
        xdp_tx: false,
        zero_copy: true,
        max_rate: 1000,
    };
    assert_eq!(config.host.dataplane, dataplane);
    assert_eq!(
        config.host.outputs.nftables,
        Some(Nftables { masquerade: false })
    );
    let blue = Tenant {
        l3vni: None,
        snat: Vec::new(),
        name: "blue".into(),
        vni: Vni::new(10100).unwrap(),
        source: Some(Source {
            mac: "02:65:76:00:00:0a".parse().unwrap(),
            ipv4: "198.18.0.250".parse().ok(),
            ipv6: "2001:db8:100::250".parse().ok(),
        }),
        send: SendMode::Direct,
        udp_port: Some(8472),
        any_vtep: true,
        any_mac: true,
        ingress: vec!["br-blue".into()],
        mark: Some(100),
    };
    assert_eq!(*config.tenants[0], blue);
    let web = Pool {
        name: "web".into(),
        tenant: "blue".into(),
        protocol: Protocol::Udp,
        backends: vec![
            backend("198.18.0.11:80"),
            backend("[2001:db8:100::1a]:80"),
            Backend {
                mac: "02:00:00:00:00:13".parse().ok(),
                weight: 2,
                enabled: false,
                labels: Some(Box::new(Labels::from([("rack".into(), "4".into())]))),
                ..backend("198.18.0.13:80")
            },
        ],
        frontends: vec!["203.0.113.10:80".parse().unwrap()],
        announce: false,
        balance: evpulse_engine::Balance::Random,
        min_healthy: Default::default(),
        when_empty: Policy::All,
        when_stale: Policy::Last,
        checks: vec![Check {
            kind: CheckKind::Tcp,
            port: Some(8080),
            interval: Duration::from_millis(1500),
            timeout: Duration::from_millis(300),
            retry: Duration::from_micros(2500),
            rise: 4,
            fall: 5,
            max_age: Duration::from_secs(10),
        }],
        labels: Labels::from([("team".into(), "shop".into())]),
    };
    assert_eq!(*config.pools[0], web);
    assert_eq!(
        (&config.pools[1].tenant, config.pools[1].is_checked()),
        (&config.tenants[1].name, false)
    );
}

#[test]
fn each_host_takes_its_own_source_from_a_shared_file() {
    for (host, expected) in [
        ("hv1", [Some("198.18.0.250"), Some("198.18.1.251")]),
        ("HV2", [None, Some("198.18.1.252")]),
        ("hv3", [None, None]),
    ] {
        let config = valid(FULL.replace("name = \"hv1\"", &format!("name = {host:?}")));
        let sources: Vec<_> = config.tenants.iter().map(|it| it.source?.ipv4).collect();
        assert_eq!(sources, expected.map(|ip| ip?.parse().ok()), "{host}");
    }
}

#[test]
fn other_spellings_give_the_same_config() {
    let clean = valid(FULL);
    for (usual, other) in [
        ("version", "\u{feff}version"),
        ("\n", "\r\n"),
        ("\n", "\r"),
        ("02:65:76:00:00:0a", "02-65-76-00-00-0A"),
        ("02:65:76:00:00:0a", "0265.7600.000a"),
        ("2001:db8:100::1a", "2001:0DB8:0100:0:0:0:0:001A"),
        ("2001:db8:100::250", "[2001:db8:100::0.0.2.80]"),
        ("198.18.0.11:80", " 198.18.0.11 : 80\u{a0}"),
        ("tenant = \"blue\"", "tenant = \" blue\u{200b}\""),
        ("\"direct\"", "\" Direct \""),
        ("\"tcp\"", "\"TCP\""),
        ("source_mac", "Source-MAC"),
        ("1500ms", "1.5s"),
        ("1500ms", "1500 MS"),
        ("300ms", "0.3 seconds"),
        ("2.5ms", "2500us"),
        ("90s", "1m 30s"),
        ("10100", "\"10100\""),
        ("10100", "10100.0"),
        ("mark = 100", "mark = 0x64"),
        ("any_vtep = true", "any_vtep = \"True\""),
        ("[\"br-blue\"]", "\"br-blue\""),
    ] {
        assert!(FULL.contains(usual), "{usual}");
        assert_eq!(valid(FULL.replace(usual, other)), clean, "{other:?}");
    }
    for order in [u16::to_le_bytes, u16::to_be_bytes] {
        let utf16: Vec<u8> = format!("\u{feff}{FULL}")
            .encode_utf16()
            .flat_map(order)
            .collect();
        assert_eq!(valid(utf16), clean);
    }
}

/// The release ce8c78c cannot read a stored tenant with a key that it does not know.
#[test]
fn any_mac_is_written_only_when_it_is_set() {
    for any_mac in [false, true] {
        let text = FULL.replace("any_mac = true", &format!("any_mac = {any_mac}"));
        let (draft, _) = Draft::load(&Folder::new().write("a.toml", &text)).unwrap();
        let json = serde_json::to_string(&draft).unwrap();
        assert_eq!(json.contains("any_mac"), any_mac);
    }
}

#[test]
fn the_json_form_reads_back_as_the_same_config() {
    let folder = Folder::new();
    let (draft, config) = Draft::load(&folder.write("a.toml", FULL)).unwrap();
    let json = serde_json::to_string(&draft).unwrap();
    let (again, same) = Draft::load(&folder.write("b.json", &json)).unwrap();
    assert_eq!(same, config);
    assert_eq!(serde_json::to_string(&again).unwrap(), json);
    // What concerns only other hosts survives too.
    let elsewhere = valid(json.replace(r#""name":"hv1""#, r#""name":"hv2""#));
    assert_eq!(
        elsewhere,
        valid(FULL.replace("name = \"hv1\"", "name = \"hv2\""))
    );
}

#[test]
fn tenants_and_pools_stored_one_by_one_assemble_to_the_same_config() {
    let (mut draft, config) = Draft::load(&Folder::new().write("a.toml", FULL)).unwrap();
    let origin = Document::label("api".into());
    let stored = |spec: Spec| {
        Spec::restore(spec.key().0, &spec.json(), &origin)
            .unwrap()
            .object
    };
    let tenants = std::mem::take(&mut draft.tenants)
        .into_iter()
        .map(Spec::Tenant);
    let pools = std::mem::take(&mut draft.pools).into_iter().map(Spec::Pool);
    for spec in tenants.chain(pools).map(stored) {
        match spec {
            Spec::Tenant(tenant) => draft.tenants.push(tenant),
            Spec::Pool(pool) => draft.pools.push(pool),
        }
    }
    assert_eq!(draft.assemble().unwrap(), config);
}

#[test]
fn a_pool_from_elsewhere_is_checked_against_the_file() {
    let loaded = evpulse_config::load(&Folder::new().write("a.toml", FULL)).unwrap();
    let mut catalog = Catalog::new(&loaded, Document::label("api".into()));
    let file = catalog.propose_file(loaded, Vec::new()).unwrap();
    catalog.commit(file);
    let body = "name = 'db'\ntenant = 'blue'\nbackends = ['198.18.0.250:5432']";
    let document = Document::new("request", body.into()).unwrap();
    let pool = catalog.read(Some(Kind::Pool), &document).unwrap();
    let errors = catalog.propose(pool).err().unwrap();
    let problem = &errors.problems[0];
    assert_eq!((problem.file.as_str(), problem.line), ("request", Some(3)));
    assert!(
        problem.message.contains("belongs to the source"),
        "{errors}"
    );
}

#[test]
fn includes_are_relative_sorted_and_read_once() {
    let folder = Folder::new();
    let pool = |name| format!("[[pool]]\nname = '{name}'\ntenant = 'blue'\nbackends = []\n");
    folder.write("odd[1]/conf.d/b.toml", pool("b"));
    folder.write("odd[1]/conf.d/a.toml", pool("a") + BLUE);
    folder.write("odd[1]/conf.d/.#a.toml", "an editor's lock");
    let include = "include = ['conf.d/*.toml', 'conf.d/a.toml', '*.toml', 'absent/*.toml']\n";
    let main = folder.write("odd[1]/main.toml", include.to_owned() + &pool("main"));
    let pools = evpulse_config::load(&main).unwrap().config.pools;
    let names: Vec<_> = pools.iter().map(|pool| &*pool.name).collect();
    assert_eq!(names, ["main", "a", "b"]);

    folder.write("odd[1]/conf.d/c.toml", pool("a"));
    let errors = evpulse_config::load(&main).unwrap_err();
    let problem = &errors.problems[0];
    assert!(
        problem.file.ends_with("conf.d/c.toml") && problem.line == Some(2),
        "{errors}"
    );
    assert!(errors.to_string().contains("conf.d/a.toml:2"), "{errors}");
}

#[test]
fn the_examples_in_the_manual_are_valid() {
    let manual = include_str!("../../../docs/configuration.md");
    let blocks = manual.split("```toml\n").skip(1);
    let examples: Vec<_> = blocks.filter_map(|rest| rest.split("```").next()).collect();
    assert!(!examples.is_empty());
    for example in examples {
        assert!(!valid(example).tenants.is_empty());
    }
}

#[test]
fn no_damage_to_a_config_causes_a_panic() {
    let (draft, _) = Draft::load(&Folder::new().write("a.toml", FULL)).unwrap();
    let json = serde_json::to_string_pretty(&draft).unwrap();
    let splinters = [
        "",
        "\"",
        "[",
        "}",
        "é",
        "\u{a0}",
        "\r",
        "\n",
        "\0",
        ".",
        ":",
        "-",
        "\\ud800",
        "1e999",
        "99999999999999999999999999999999999999999",
    ];
    let mut random = fastrand::Rng::with_seed(1);
    let mut refused = 0;
    for text in [FULL, &json].repeat(500) {
        let mut bytes = text.as_bytes().to_vec();
        let start = random.usize(..bytes.len());
        let end = bytes
            .len()
            .min(start + random.choice([0, 1, 5, 10_000]).unwrap());
        bytes.splice(start..end, random.choice(splinters).unwrap().bytes());
        if let Err(errors) = load(&bytes) {
            assert!(errors.to_string().contains("evpulse.toml"), "{errors}");
            refused += 1;
        }
    }
    assert!(refused > 500, "{refused}");
}
