//! Following the zone's rows, and what is written to them.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Result, ensure};
use evpulse_lab::ovn::Central;
use evpulse_lab::{Daemon, Family, Lab, WAIT_TIMEOUT, holds_for, wait_for, wait_until};

use crate::{
    OFFLINE, ONLINE, balancer, config, history, mapping, nbctl, section, transactions, wait_error,
    wait_more_checks, wait_no_error,
};

const VIP: &str = "203.0.113.10:80";
const POOL: &str = "ovn-evpn-tcp-203.0.113.10:80";

/// The API's answer, without its spaces.
fn get(daemon: &Daemon, path: &str) -> Result<String> {
    Ok(daemon.get(path, WAIT_TIMEOUT)?.replace(' ', ""))
}

#[test]
#[ignore = "needs Debian sid's OVN; `make matrix` runs it"]
fn statuses_follow_the_zones_rows_and_no_others() -> Result<()> {
    let lab = Lab::new()?;
    let ovn = Central::start(lab.host(1).netns())?;
    let (first, second) = (lab.add_backend(2, 12)?, lab.add_backend(3, 13)?);
    let [old, new] = [&first, &second].map(|it| it.address(Family::V4, 80));
    let [foreign, local, absent, unfit, source] = [
        "198.18.0.21",
        "198.18.0.22",
        "198.18.0.23",
        "127.0.0.9",
        "198.18.0.250",
    ]
    .map(|ip| SocketAddr::new(ip.parse().unwrap(), 80));
    nbctl(
        &ovn,
        &balancer("web", "tcp", VIP, &[old, foreign, local, unfit, source]),
    )?;
    let others = format!(
        "ls-add here -- lsp-add here vm -- remove Load_Balancer web ip_port_mappings 198.18.0.2{{1,2}}
         ovn-nbctl --wait=sb set Load_Balancer web {} ip_port_mappings:198.18.0.22=vm:198.18.0.250",
        mapping(foreign, "east")
    );
    nbctl(&ovn, &others)?;
    let daemon = lab.host(1).start_daemon(&config(ovn.unix()))?;
    daemon.wait_backend(old, "up", "ok")?;
    daemon.wait_log("2 of its rows cannot be checked")?;
    assert_eq!(daemon.status()?.backends().count(), 1);

    let add = format!(
        r#"set Load_Balancer web 'vips:"{VIP}"="{old},{foreign},{local},{unfit},{source},{new},{absent}"' {} {}"#,
        mapping(new, "evpn"),
        mapping(absent, "evpn")
    );
    nbctl(&ovn, &add)?;
    ovn.wait_status(new, ONLINE)?;
    ovn.wait_status(unfit, OFFLINE)?;
    ovn.wait_status(source, OFFLINE)?;
    daemon.wait_backend(absent, "down", "no-route")?;
    assert_eq!(history(&ovn, new)?, [OFFLINE, ONLINE]);
    assert_eq!(history(&ovn, absent)?, [OFFLINE]);

    let written = transactions(&ovn)?;
    let check = ovn.run("ovn-nbctl --bare --columns=_uuid list Load_Balancer_Health_Check")?;
    let options = "options:interval=2 options:timeout=9 options:success_count=2";
    nbctl(
        &ovn,
        &format!("set Load_Balancer_Health_Check {} {options}", check.trim()),
    )?;
    wait_for("the pool to have the options", WAIT_TIMEOUT, || {
        let pool = get(&daemon, &format!("/v1/pools/{POOL}"))?;
        let wanted = [
            r#""interval":"2s""#,
            r#""timeout":"2s""#,
            r#""rise":2"#,
            r#""fall":3"#,
        ];
        ensure!(wanted.iter().all(|it| pool.contains(it)), "{pool}");
        Ok(())
    })?;
    wait_more_checks(&daemon, old)?;
    assert!(
        written > 0 && transactions(&ovn)? == written,
        "retiming changed a status"
    );

    let find = format!(
        "ovn-sbctl --bare --columns=_uuid find Service_Monitor ip={}",
        new.ip()
    );
    for meddling in [
        "set Service_Monitor $row status=error",
        "clear Service_Monitor $row status",
    ] {
        ovn.run(&format!("row=$({find}); ovn-sbctl {meddling}"))?;
        ovn.wait_status(new, ONLINE)?;
    }
    daemon.cli(&["drain", "--pool", POOL, &new.to_string()])?;
    ovn.wait_status(new, OFFLINE)?;
    daemon.cli(&["undrain", "--pool", POOL, &new.to_string()])?;
    ovn.wait_status(new, ONLINE)?;

    daemon.reload(&(config(ovn.unix()) + "when_empty = 'all'"))?;
    second.stop(new)?;
    ovn.wait_status(new, OFFLINE)?;
    assert_eq!(history(&ovn, old)?, [ONLINE]);
    first.stop(old)?;
    ovn.wait_status(absent, ONLINE)?;
    first.listen(old)?;
    ovn.wait_status(absent, OFFLINE)?;

    for untouched in [foreign, local] {
        assert!(ovn.has_status(untouched, "")?, "{:#?}", ovn.monitors()?);
    }
    nbctl(&ovn, "lb-del web")?;
    daemon.wait_status("the pool and the source to go", |status| {
        Ok(status.pools.is_empty() && status.tenant("blue")?.source == "idle")
    })?;

    daemon.reload(&config(ovn.unix()))?;
    // The schema allows a remote row for ICMP, though northd makes none and would delete it.
    ovn.run(
        "ovs-appctl -t $PWD/northd.ctl pause
         ovn-sbctl create Service_Monitor ip=198.18.0.13 protocol=icmp remote=true \
             options:az-name=evpn options:interval=1",
    )?;
    let pinged = SocketAddr::new(new.ip(), 0);
    ovn.wait_status(pinged, ONLINE)?;
    daemon.status()?.pool("ovn-evpn-icmp-v4.13")?;
    (second.netns()).sysctl(&[("ipv4/icmp_echo_ignore_all", "1")])?;
    ovn.wait_status(pinged, OFFLINE)?;

    // A service that says nothing, on a host that now ignores echoes too.
    let mute = SocketAddr::new(new.ip(), 53);
    second.netns().nft(
        "table inet mute { chain in { type filter hook input priority 0; udp dport 53 drop; }; }",
    )?;
    ovn.run(
        "ovn-sbctl create Service_Monitor ip=198.18.0.13 port=53 protocol=udp remote=true \
             options:az-name=evpn options:interval=1",
    )?;
    daemon.wait_backend(mute, "down", "timeout")?;
    daemon.reload(&(config(ovn.unix()) + "echo = false"))?;
    ovn.wait_status(mute, ONLINE)
}

#[test]
#[ignore = "needs Debian sid's OVN; `make matrix` runs it"]
fn restarts_of_evpulse_and_of_the_database_take_no_healthy_backend_out() -> Result<()> {
    let lab = Lab::new()?;
    let mut near = Central::start(lab.host(1).netns())?;
    let far = Central::start(lab.host(2).netns())?;
    let (first, second) = (lab.add_backend(2, 12)?, lab.add_backend(3, 13)?);
    let [steady, failing] = [&first, &second].map(|it| it.address(Family::V4, 80));
    let elsewhere = first.address(Family::V6, 80);
    nbctl(&near, &balancer("web", "tcp", VIP, &[steady, failing]))?;
    nbctl(
        &far,
        &balancer("web", "tcp", "[2001:db8:f::10]:80", &[elsewhere]),
    )?;
    let both = config(&near.tcp()) + &section(far.unix()) + "name = 'far'";
    let mut daemon = Daemon::new(lab.host(1).netns(), &both)?;
    daemon.start(&["--retain"])?;
    for address in [steady, failing, elsewhere] {
        daemon.wait_backend(address, "up", "ok")?;
    }

    daemon.stop()?;
    daemon.start(&["--retain"])?;
    wait_more_checks(&daemon, steady)?;

    // One database's answer must not end the checks of another, which is still away.
    near.kill_server(0);
    wait_error(&daemon, "Connection refused")?;
    daemon.stop()?;
    daemon.start(&[])?;
    first.stop(elsewhere)?;
    far.wait_status(elsewhere, OFFLINE)?;
    second.stop(failing)?;
    daemon.wait_backend(failing, "down", "refused")?;
    near.start_server(0)?;
    near.wait_status(failing, OFFLINE)?;
    wait_no_error(&daemon)?;
    assert_eq!(history(&near, steady)?, [ONLINE]);

    near.kill_server(0);
    near.run("rm sb0.db; ovsdb-tool create sb0.db $USR/share/ovn/ovn-sb.ovsschema")?;
    near.run("ovs-appctl -t $PWD/northd.ctl pause")?;
    near.start_server(0)?;
    daemon.wait_status("the database to be found empty", |it| {
        Ok(it.pools.len() == 1)
    })?;
    near.run("ovs-appctl -t $PWD/northd.ctl resume")?;
    daemon.wait_backend(steady, "up", "ok")?;
    near.wait_status(steady, ONLINE)?;
    near.wait_status(failing, OFFLINE)?;
    assert_eq!(history(&near, steady)?, [ONLINE]);
    assert_eq!(history(&near, failing)?, [OFFLINE]);

    daemon.reload(&config(far.unix()))?;
    daemon.wait_status("only the far pool to be left", |status| {
        Ok(status.pools.len() == 1 && status.backend(elsewhere).is_ok())
    })?;
    holds_for(
        "a removed section's statuses stay",
        Duration::from_secs(1),
        || near.has_status(steady, ONLINE),
    )
}

#[test]
#[ignore = "needs Debian sid's OVN; `make matrix` runs it"]
fn thousands_of_rows_are_written_in_a_few_transactions() -> Result<()> {
    const VIPS: u8 = 20;
    const EACH: u8 = 250;
    let lab = Lab::new()?;
    let ovn = Central::start(lab.host(1).netns())?;
    for vip in 1..=VIPS {
        let backends = Vec::from_iter((1..=EACH).map(|it| ([198, 18, vip, it], 80).into()));
        let (name, vip) = (format!("lb{vip}"), format!("203.0.113.{vip}:80"));
        nbctl(&ovn, &balancer(&name, "tcp", &vip, &backends))?;
    }
    // They are in service, and with no source no verdict comes, so their hold runs out.
    let unowned = config(ovn.unix()).replace("vni =", "owner = 'nobody'\nvni =");
    let daemon = lab.host(1).start_daemon(&unowned)?;
    let count = usize::from(VIPS) * usize::from(EACH);
    wait_until("every row to be offline", WAIT_TIMEOUT, || {
        let rows = ovn.monitors()?;
        Ok(rows.len() == count && rows.iter().all(|row| row.status == OFFLINE))
    })?;
    let status = daemon.status()?;
    assert_eq!(
        (status.pools.len(), status.backends().count()),
        (VIPS.into(), count)
    );
    let written = transactions(&ovn)?;
    assert!((3..=6).contains(&written), "it took {written} transactions");
    Ok(())
}

#[test]
#[ignore = "needs Debian sid's OVN; `make matrix` runs it"]
fn a_drain_outlasts_a_database_that_comes_back_empty() -> Result<()> {
    let lab = Lab::simulated()?;
    let ovn = Central::start(lab.host(1).netns())?;
    let address = lab.add_backend(2, 11)?.address(Family::V4, 80);
    let web = balancer("web", "tcp", "203.0.113.10:80", &[address]);
    nbctl(&ovn, &web)?;
    let daemon = lab.host(1).start_daemon(&config(ovn.unix()))?;
    ovn.wait_status(address, ONLINE)?;
    daemon.cli(&["drain", &address.to_string()])?;

    nbctl(&ovn, "lb-del web")?;
    daemon.wait_status("the pool to go", |status| Ok(status.pools.is_empty()))?;
    nbctl(&ovn, &web)?;
    assert!(!daemon.wait_backend(address, "up", "ok")?.selected);
    assert!(!ovn.has_status(address, ONLINE)?);

    nbctl(&ovn, "lb-del web")?;
    daemon.wait_status("the pool to go", |status| Ok(status.pools.is_empty()))?;
    daemon.cli(&["undrain", &address.to_string()])?;
    nbctl(&ovn, &web)?;
    ovn.wait_status(address, ONLINE)
}

#[test]
#[ignore = "needs Debian sid's OVN; `make matrix` runs it"]
fn a_backup_is_online_only_while_its_primary_has_failed() -> Result<()> {
    let lab = Lab::simulated()?;
    let ovn = Central::start(lab.host(1).netns())?;
    let (first, second) = (lab.add_backend(2, 12)?, lab.add_backend(3, 13)?);
    let [primary, backup] = [&first, &second].map(|it| it.address(Family::V4, 80));
    nbctl(&ovn, &balancer("db", "tcp", VIP, &[primary, backup]))?;
    let config = config(ovn.unix()) + &format!("backups = ['{}']", backup.ip());
    let daemon = lab.host(1).start_daemon(&config)?;
    daemon.wait_backend(backup, "up", "ok")?;
    ovn.wait_status(primary, ONLINE)?;
    ovn.wait_status(backup, OFFLINE)?;
    first.stop(primary)?;
    ovn.wait_status(backup, ONLINE)?;
    first.listen(primary)?;
    ovn.wait_status(backup, OFFLINE)?;
    assert_eq!(history(&ovn, backup)?, [OFFLINE, ONLINE, OFFLINE]);
    Ok(())
}
