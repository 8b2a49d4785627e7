//! Several hosts with one zone.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use evpulse_lab::etcd::{Etcd, observer_config};

use evpulse_lab::ovn::Central;
use evpulse_lab::{Daemon, Family, Lab, WAIT_TIMEOUT, holds_for, wait_for, wait_until};

use crate::delay::Delay;
use crate::{
    OFFLINE, ONLINE, balancer, config, history, mapping, nbctl, section, wait_error,
    wait_more_checks, wait_no_error,
};

/// The config of host `number`, with a source of its own.
fn config_of(number: u8, ovn: &Central) -> String {
    observer_config(number) + &section(ovn.unix())
}

#[test]
#[ignore = "needs Debian sid's OVN; `make matrix` runs it"]
fn a_writer_that_was_replaced_while_frozen_writes_nothing_until_the_other_has_gone() -> Result<()> {
    let lab = Lab::new()?;
    let ovn = Central::start(lab.host(1).netns())?;
    let backend = lab.add_backend(3, 13)?;
    let address = backend.address(Family::V4, 80);
    nbctl(&ovn, &balancer("web", "tcp", "203.0.113.10:80", &[address]))?;
    let first = lab.host(1).start_daemon(&config_of(1, &ovn))?;
    first.wait_backend(address, "up", "ok")?;
    ovn.wait_status(address, ONLINE)?;

    // The two disagree for as long as only the second is shut out.
    first.freeze()?;
    let shut_out = "table inet shut { chain in { \
                    type filter hook input priority 0; ip saddr 198.18.0.242 drop; }; }";
    backend.netns().nft(shut_out)?;
    let mut second = lab.host(2).start_daemon(&config_of(2, &ovn))?;
    ovn.wait_status(address, OFFLINE)?;
    first.resume()?;
    wait_error(&first, "another evpulse writes it")?;
    wait_more_checks(&first, address)?;
    assert_eq!(history(&ovn, address)?, [ONLINE, OFFLINE]);

    second.kill()?;
    ovn.wait_status(address, ONLINE)?;
    wait_no_error(&first)
}

#[test]
#[ignore = "needs Debian sid's OVN; `make matrix` runs it"]
fn a_late_transaction_touches_no_row_that_has_changed_and_none_once_the_lock_is_lost() -> Result<()>
{
    let lab = Lab::new()?;
    let netns = lab.host(1).netns();
    let ovn = Central::start(netns)?;
    let backend = lab.add_backend(3, 13)?;
    let [kept, moved] = Family::BOTH.map(|family| backend.address(family, 80));
    let four = balancer("four", "tcp", "203.0.113.10:80", &[kept]);
    nbctl(
        &ovn,
        &(four + &balancer("six", "tcp", "[2001:db8:f::10]:80", &[moved])),
    )?;
    let socket = ovn.path("delay.sock");
    let delay = Delay::new(&socket, ovn.path("sb0.sock"))?;
    let config = config(&format!("unix:{}", socket.display())) + "timeout = '5m'";
    let daemon = lab.host(1).start_daemon(&config)?;

    let move_away = format!("set Load_Balancer six {}", mapping(moved, "east"));
    delay.hold(|| nbctl(&ovn, &move_away))?;
    ovn.wait_status(kept, ONLINE)?;
    assert!(ovn.has_status(moved, "")?);

    wait_more_checks(&daemon, kept)?;
    assert!(delay.is_quiet(), "only changes are written");
    backend.stop(kept)?;
    let thief = delay.hold(|| {
        let steal = "exec ovsdb-client steal $OVN_SB_DB evpulse_evpn";
        let thief = netns.spawn("thief", &mut ovn.command(steal))?;
        wait_until("the lock to be stolen", WAIT_TIMEOUT, || {
            Ok(thief.log().contains("true"))
        })?;
        Ok(thief)
    })?;
    wait_error(&daemon, "another evpulse writes it")?;
    assert_eq!(history(&ovn, kept)?, [ONLINE]);

    drop(thief);
    delay.hold(|| Ok(()))?;
    ovn.wait_status(kept, OFFLINE)
}

#[test]
#[ignore = "needs Debian sid's OVN; `make matrix` runs it"]
fn a_fleet_outlives_its_writer_and_expires_what_dead_observers_said() -> Result<()> {
    let lab = Lab::new()?;
    let (mut ovn, mut etcd) = (Central::start(lab.spine())?, Etcd::start(&lab)?);
    let backend = lab.backend(4, 14).ports(&[80, 81]).start()?;
    let [steady, fickle] = [80, 81].map(|port| backend.address(Family::V4, port));
    let web = balancer("web", "tcp", "203.0.113.10:80", &[steady, fickle]);
    nbctl(&ovn, &web.replace("interval=1", "interval=2"))?;
    (0..3).try_for_each(|member| etcd.kill(member))?;
    let start = |host| (lab.host(host)).start_daemon(&(config_of(host, &ovn) + &etcd.config()));
    let mut observers = [start(1)?, start(2)?, start(3)?];
    let wait_votes = |daemon: &Daemon| {
        wait_for("three votes for each backend", WAIT_TIMEOUT, || {
            let backends = &daemon.status_json()?["pools"][0]["backends"];
            let all = serde_json::json!({"hv1": "up", "hv2": "up", "hv3": "up"});
            ensure!(
                (0..2).all(|it| backends[it]["fleet"]["votes"] == all),
                "{backends:#}"
            );
            Ok(())
        })
    };
    // The wait for a first verdict, of 8 s, must not run out while no host may write.
    holds_for("nobody writes without etcd", Duration::from_secs(9), || {
        ovn.has_status(steady, "")
    })?;
    etcd.start_all()?;
    observers.iter().try_for_each(wait_votes)?;
    ovn.wait_status(steady, ONLINE)?;
    ovn.wait_status(fickle, ONLINE)?;

    let fleet: serde_json::Value = serde_json::from_str(&observers[0].cli(&["fleet", "--json"])?)?;
    let writer = (1..=3).position(|host| fleet["writers"]["ovn"] == format!("hv{host}"));
    let writer = &observers[writer.with_context(|| format!("no writer in {fleet:#}"))?];
    writer.freeze()?;
    backend.stop(fickle)?;
    ovn.wait_status(fickle, OFFLINE)?;
    writer.resume()?;
    backend.listen(fickle)?;
    ovn.wait_status(fickle, ONLINE)?;
    observers.iter().try_for_each(wait_votes)?;

    let only_writes = "name = 'hv4'".to_owned() + &section(ovn.unix()) + &etcd.config();
    let last = lab.host(4).start_daemon(&only_writes)?;
    wait_votes(&last)?;
    assert_eq!(
        history(&ovn, steady)?,
        [ONLINE],
        "a healthy backend was taken out"
    );
    observers.iter_mut().try_for_each(Daemon::kill)?;
    ovn.wait_status(steady, OFFLINE)?;
    ovn.wait_status(fickle, OFFLINE)?;

    // With no database and no other host to learn them from, an observer still has its pools.
    drop(last);
    ovn.kill_server(0);
    observers[0].start(&[])?;
    wait_error(&observers[0], "cannot connect")?;
    wait_more_checks(&observers[0], steady)?;
    observers[0].stop()?;
    let cache = std::fs::read_to_string(observers[0].run_dir().join("imports.json"))?;
    let cache: serde_json::Value = serde_json::from_str(&cache)?;
    assert_eq!(cache["ovn"].as_array().map(Vec::len), Some(1));
    Ok(())
}
