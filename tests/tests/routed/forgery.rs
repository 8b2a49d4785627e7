//! Routed replies that are right in all but one field, and the other traffic that comes to the
//! router MAC.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use evpulse_lab::routed::{L3VNI, RoutedLab, Tables};
use evpulse_lab::{Family, Lab, pool_config};
use evpulse_tests::forgery::{CHECK, Flaw, Forger, cases};
use evpulse_tests::{DaemonExt, Flags, QUICK, Tunnelled, tap_uplink};

#[test]
fn a_routed_reply_with_one_wrong_field_or_a_replay_changes_nothing() -> Result<()> {
    forge_through_two_next_hops(&RoutedLab::simulated()?)
}

#[test]
#[ignore = "needs VRFs; `make matrix` runs it"]
fn in_a_vrf_forged_replies_change_nothing_and_other_traffic_passes() -> Result<()> {
    let lab = RoutedLab::build(Lab::frr()?.routed(Tables::Vrfs))?;
    forge_through_two_next_hops(&lab)?;
    send_other_traffic(&lab)
}

#[test]
fn with_only_the_l3vni_and_direct_probes_a_forged_reply_changes_nothing() -> Result<()> {
    let lab = RoutedLab::simulated()?;
    let tenant = lab.vrf.tenant_config("blue", 1) + "send = \"direct\"\n";
    forge(&lab, &tenant, &[2], &[])
}

#[test]
fn when_the_daemon_sends_the_rsts_a_forged_routed_reply_changes_nothing() -> Result<()> {
    let lab = RoutedLab::simulated()?;
    let config = "[dataplane]\nxdp_tx = false\n".to_owned() + &lab.near.tenant_config("blue", 1);
    forge(&lab, &config, &[2], &[])
}

#[test]
fn other_routed_traffic_reaches_the_host_unchanged_and_uncounted() -> Result<()> {
    send_other_traffic(&RoutedLab::simulated()?)
}

fn forge_through_two_next_hops(lab: &RoutedLab) -> Result<()> {
    let flaws = [
        // One next hop's VTEP, with the other's router MAC.
        Flaw::FromOtherMac([2, 3].map(|host| lab.vrf.router_mac(host))),
        Flaw::Vni(lab.near.vni()),
        // It is bridged, which a routed backend's replies are not.
        Flaw::VniAndToMac(lab.near.vni(), lab.near.source(1).mac),
    ];
    forge(lab, &lab.near.tenant_config("blue", 1), &[2, 3], &flaws)
}

/// Has `tenant` on hv1 probe a backend behind the hosts `next_hops`, and forges its replies.
fn forge(lab: &RoutedLab, tenant: &str, next_hops: &[u8], more_flaws: &[Flaw]) -> Result<()> {
    let backend = lab.add_prefix_backend(&lab.vrf, 1, next_hops)?;
    // A second tenant of the L3VNI, with a backend of its own.
    let twin_subnet = lab.vrf.add_subnet(2, &[1])?;
    let station = lab.backend(3, 13).subnet(&lab.far).start()?;
    let twin_backends = [station.address(Family::V4, 80)];
    let flaws = [
        Flaw::Vni(L3VNI + 1),
        Flaw::Vtep(lab.host(4).vtep()),
        Flaw::FromMac(lab.vrf.router_mac(4)),
        Flaw::ToMac(lab.vrf.router_mac(4)),
        Flaw::FromAddress(Family::BOTH.map(|family| station.ip(family))),
        Flaw::ToAddress(Family::BOTH.map(|family| lab.near.ip(family, 99))),
        Flaw::ToAddress(twin_subnet.source(1).ips),
    ];
    let cases = cases(&[&flaws, more_flaws].concat(), |family| backend.ip(family));
    let all: Vec<_> = cases.iter().map(|case| case.address).collect();
    for case in cases.iter().filter(|case| case.open) {
        backend.listen(case.address)?;
    }
    let forger = Forger::new(lab, L3VNI, &cases)?;
    let config = format!(
        "{tenant}{}check = {CHECK}\n{}{}check = {CHECK}",
        pool_config("web", "blue", &all),
        twin_subnet.tenant_config("red", 1),
        pool_config("twin", "red", &twin_backends),
    );
    let mut daemon = lab.host(1).start_daemon(&config)?;
    daemon.wait_backends(&twin_backends, "up", "ok")?;
    forger.ensure_only_good_frames_count(&daemon, backend.netns())?;
    daemon.ensure_always_up(&twin_backends)?;
    daemon.stop()
}

fn send_other_traffic(lab: &RoutedLab) -> Result<()> {
    let backend = lab.add_prefix_backend(&lab.vrf, 2, &[3])?;
    let web = Family::BOTH.map(|family| backend.address(family, 80));
    let client = lab.add_client_in(&lab.near, 1, 101)?;
    let (host, tenant) = (lab.host(1), lab.near.tenant_config("blue", 1));
    let pool = pool_config("web", "blue", &web);
    let daemon = host.start_daemon(&format!("{tenant}{pool}check = {QUICK}"))?;
    daemon.wait_all_up()?;
    daemon.wait_main_path()?;
    let dropped = || -> Result<u64> {
        let status = daemon.status_json()?;
        let mut counts = status["rejected"].as_object().context("no counts")?.clone();
        // A stalled machine makes genuine replies late.
        counts.remove("late");
        Ok(counts.values().filter_map(|count| count.as_u64()).sum())
    };
    let before = dropped()?;

    // The host's end of the uplink shows only what the filter has passed.
    let (spine, passed) = (
        tap_uplink(lab, 1)?,
        host.netns().wire(&host.uplinks()[0].name)?,
    );
    for (family, address) in Family::BOTH.into_iter().zip(web) {
        ensure!(client.request(address)? == backend.name());
        let source = lab.near.source(1).ips[usize::from(address.is_ipv6())];
        let mut reply = spine.wait_frame("a reply to a probe", |frame| {
            Tunnelled::parse(frame).filter(|it| it.inner.to.ip() == source)
        })?;
        // For the source, the filter would take the first of these and drop the others.
        let flawed = [(Flags::SYN_ACK, 0), (Flags::SYN, 0), (Flags::SYN_ACK, 1)];
        for (flags, damage) in flawed {
            for id in [101, 250, 252] {
                reply.inner.to = SocketAddr::new(lab.near.ip(family, id), 40000);
                reply.inner.flags = flags;
                let sent = reply.frame(|inner| inner[inner.len() - 4] ^= damage)?;
                spine.send(&sent)?;
                let what = format!("{reply:?} to reach the host");
                passed.wait_frame(&what, |frame| (frame == sent).then_some(()))?;
            }
        }
    }
    daemon.wait_growth("/replies/xdp")?;
    ensure!(dropped()? == before, "other traffic was counted");
    daemon.ensure_always_up(&web)
}
