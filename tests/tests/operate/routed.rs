//! Routed tenants in the status, the events, the metrics, `explain` and `probe`.

use anyhow::{Result, ensure};
use evpulse_lab::routed::{RoutedLab, type5_ip};
use evpulse_lab::{Daemon, Family, WAIT_TIMEOUT, plan, pool_config, tenant_config, wait_for};
use evpulse_tests::disable_bridge_netfilter;
use serde_json::json;

use crate::api::{self, get};
use crate::diagnosis::wait_broken;
use crate::metrics::{scrape, value};
use crate::{QUICK_CHECK, expect};

#[test]
fn the_status_gives_the_route_and_the_real_vteps() -> Result<()> {
    let lab = RoutedLab::simulated()?;
    let near = lab.backend(1, 11).subnet(&lab.near).start()?;
    let remote = lab.add_prefix_backend(&lab.vrf, 1, &[1, 3])?;
    let here = lab.backend(2, 12).subnet(&lab.far).start()?;
    let backends = [
        near.address(Family::V4, 80),
        remote.address(Family::V4, 80),
        here.address(Family::V6, 80),
    ];
    let tenant = lab.near.tenant_config("blue", 2) + &lab.near.source(2).snat_key();
    let config = tenant + &pool_config("web", "blue", &backends) + QUICK_CHECK;
    let daemon = &lab.host(2).start_daemon(&config)?;
    daemon.wait_all_up()?;

    let status = get(daemon, "/v1/status")?;
    let (tenant, backends) = (&status["tenants"][0], &status["pools"][0]["backends"]);
    assert_eq!(
        ["vni", "l3vni", "vrf", "table", "router_mac", "snat"].map(|key| tenant.get(key)),
        [
            Some(&json!(10100)),
            Some(&json!(5000)),
            None,
            Some(&json!(254)),
            Some(&json!(lab.vrf.router_mac(2).to_string())),
            Some(&json!(lab.near.source(2).snat)),
        ]
    );
    let vteps = [1, 3].map(|host| lab.host(host).vtep());
    let hops = [1, 3].map(|host| {
        let (vtep, mac) = (lab.host(host).vtep(), lab.vrf.router_mac(host).to_string());
        json!({"vtep": vtep, "router_mac": mac, "vni": 5000})
    });
    assert_eq!(backends[0].get("route"), None);
    assert_eq!(
        [&backends[1]["route"], &backends[1]["vteps"]],
        [
            &json!({"prefix": "198.19.1.0/24", "next_hops": hops}),
            &json!(vteps)
        ]
    );
    assert_eq!(
        backends[2]["route"],
        json!({"prefix": "2001:db8:101::/64", "next_hops": [], "interface": "br10101"})
    );
    let both = format!("{},{}", vteps[0], vteps[1]);
    let text = expect(
        daemon,
        &["status"],
        0,
        &["198.19.1.0/24", &both, " br10101 "],
    )?;
    ensure!(!text.contains("local"), "{text}");
    assert_eq!(value(&scrape(daemon, "")?, "backends_routed")?, 2.0);

    let mut events = api::open(daemon, "GET /v1/events", "")?;
    remote.withdraw(1)?;
    wait_for("an event with one next hop", WAIT_TIMEOUT, || {
        let event = events.json()?;
        ensure!(
            event["backend"]["route"]["next_hops"] == json!([hops[1]]),
            "{event}"
        );
        Ok(())
    })
}

#[test]
fn explain_follows_the_route_link_by_link() -> Result<()> {
    let lab = RoutedLab::simulated()?;
    let behind = lab.add_prefix_backend(&lab.vrf, 1, &[3])?;
    let backend = behind.address(Family::V4, 80);
    let nowhere = (type5_ip(Family::V4, 9, 10), 80).into();
    let pool = pool_config("web", "blue", &[backend, nowhere]) + QUICK_CHECK;
    let host = lab.host(4);
    let daemon = &host.start_daemon(&(lab.vrf.tenant_config("blue", 4) + &pool))?;
    daemon.wait_backend(backend, "up", "ok")?;
    let (vtep, mac) = (lab.host(3).vtep(), lab.vrf.router_mac(3));
    let sound = [
        "L3VNI 5000 is on br5000 in the main table",
        "it is a host route (198.18.99.254/32, 2001:db8:199::254/128)",
        "198.19.1.0/24 in the main table",
        &format!("behind {vtep} (router MAC {mac}, VNI 5000)"),
        "No link is broken",
    ];
    expect(daemon, &["explain", "198.19.1.10"], 0, &sound)?;
    wait_broken(
        daemon,
        nowhere,
        "route",
        "`ip route show match 198.19.9.10`",
    )?;

    host.netns()
        .sysctl(&[("ipv4/conf/br5000/forwarding", "0")])?;
    wait_broken(daemon, backend, "host", "this host does not route probes")?;
    let cause = &get(daemon, "/v1/status")?["host_faults"][0]["cause"];
    assert_eq!(cause, "not-forwarded");
    host.netns().ip("link set br5000 down")?;
    wait_broken(daemon, backend, "l3vni", "ip link set br5000 up")
}

#[test]
fn explain_asks_for_l3vni_only_for_a_backend_outside_the_subnets() -> Result<()> {
    let lab = RoutedLab::simulated()?;
    let [inside, outside] = [&lab.near, &lab.far].map(|it| (it.ip(Family::V4, 13), 80).into());
    let config =
        tenant_config("blue", lab.near.vni()) + &pool_config("web", "blue", &[inside, outside]);
    let daemon = &lab.host(1).start_daemon(&config)?;
    let hint = "outside 198.18.0.0/24, so set the tenant's l3vni";
    wait_broken(daemon, outside, "mac", hint)?;
    daemon.wait_backend(inside, "down", "no-route")?;
    let said = daemon.cli(&["explain", "198.18.0.13"])?;
    ensure!(!said.contains("l3vni"), "{said}");
    Ok(())
}

/// Two pools with a backend on another host in each family. Only `web` has frontends.
fn idle_and_balanced_pools(lab: &RoutedLab) -> Result<String> {
    let backend = lab.backend(3, 13).subnet(&lab.far).start()?;
    let backends = Family::BOTH.map(|family| backend.address(family, 80));
    let [ipv4, ipv6] = Family::BOTH.map(|family| plan::vip(family, 10));
    Ok(pool_config("idle", "blue", &backends)
        + &pool_config("web", "blue", &backends)
        + &format!("frontends = ['{ipv4}:80', '[{ipv6}]:80']\n[output.nftables]\n"))
}

fn wait_explains(daemon: &Daemon, backend: &str, pool: &str, phrases: &[&str]) -> Result<()> {
    wait_for(&format!("{phrases:?}"), WAIT_TIMEOUT, || {
        let said = daemon.cli(&["explain", backend, "--pool", pool])?;
        ensure!(phrases.iter().all(|it| said.contains(it)), "{said}");
        Ok(())
    })
}

#[test]
fn explain_breaks_at_the_outputs_while_masquerading_would_use_the_anycast_address() -> Result<()> {
    let lab = RoutedLab::simulated()?;
    disable_bridge_netfilter(lab.host(1).netns())?;
    let pools = idle_and_balanced_pools(&lab)?;
    let tenant = lab.near.tenant_config("blue", 1);
    let daemon = &lab.host(1).start_daemon(&(tenant.clone() + &pools))?;
    let wait_says = |pool, phrases| wait_explains(daemon, "198.18.1.13", pool, phrases);
    wait_says("web", &["anycast", "The first broken link is outputs"])?;
    wait_says("idle", &["No link is broken"])?;
    daemon.reload(&(tenant + &lab.near.source(1).snat_key() + &pools))?;
    wait_says("web", &["No link is broken"])
}

#[test]
fn bridge_netfilter_is_warned_of_in_its_family_for_an_l3vni_in_the_main_table() -> Result<()> {
    let lab = RoutedLab::simulated()?;
    let host = lab.host(1).netns();
    disable_bridge_netfilter(host)?;
    host.sysctl(&[("bridge/bridge-nf-call-iptables", "1")])?;
    let tenant = lab.near.tenant_config("blue", 1) + &lab.near.source(1).snat_key();
    let daemon = &(lab.host(1)).start_daemon(&(tenant + &idle_and_balanced_pools(&lab)?))?;
    let remedy = "set net.bridge.bridge-nf-call-iptables=0";
    let broken = [remedy, "The first broken link is outputs"];
    wait_explains(daemon, "198.18.1.13", "web", &broken)?;
    wait_explains(daemon, "2001:db8:101::13", "web", &["No link is broken"])?;
    expect(daemon, &["status"], 0, &[remedy])?;
    disable_bridge_netfilter(host)?;
    wait_explains(daemon, "198.18.1.13", "web", &["No link is broken"])
}

#[test]
fn probe_takes_either_vni_of_a_tenant_and_an_l3vni_with_no_daemon() -> Result<()> {
    let lab = RoutedLab::simulated()?;
    lab.add_prefix_backend(&lab.vrf, 1, &[3])?;
    let route = format!("198.19.1.0/24 behind {}", lab.host(3).vtep());
    let probe = |daemon: &Daemon, options: &str, code, phrase: &str| {
        let line = format!("probe -c 1 198.19.1.10:80 {options}");
        expect(daemon, &Vec::from_iter(line.split(' ')), code, &[phrase])
    };
    let daemon = lab
        .host(1)
        .start_daemon(&lab.near.tenant_config("blue", 1))?;
    probe(&daemon, "--vni 10100", 0, &route)?;
    probe(&daemon, "--vni 5000", 0, &route)?;
    probe(&daemon, "--vni 5001", 1, "no tenant has VNI 5001")?;

    let host = lab.host(4).netns();
    let none = Daemon::new(host, "version = 1")?;
    probe(&none, "--l3vni 5000 --source-ip 198.18.99.249", 0, &route)?;
    assert_eq!(host.ip("route show 198.18.99.249")?, "");
    probe(
        &none,
        "--vni 5000 --source-ip 198.18.99.249",
        2,
        "give --l3vni",
    )?;
    Ok(())
}
