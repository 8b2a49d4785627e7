//! A watch that fails while its connection, and the member of etcd behind it, go on.

use std::time::Duration;

use anyhow::Result;
use evpulse_lab::etcd::Etcd;
use evpulse_lab::{Daemon, Lab, holds_for};

use crate::relay::Relay;
use crate::rig::{Rig, wait_fleet, wait_said};

/// This is longer than evpulse takes to report a stalled watch.
const STALL_DETECTION_PERIOD: Duration = Duration::from_secs(15);

/// Starts a host that reaches etcd only through the relay.
fn follower(lab: &Lab, relay: &Relay, output: &str) -> Result<Daemon> {
    let config = format!("name = 'hv4'\nfleet.etcd = 'http://{}'\n", relay.address);
    let daemon = lab.host(4).start_daemon(&(config + output))?;
    wait_fleet(&daemon, "/member", true.into())?;
    Ok(daemon)
}

#[test]
fn a_watch_that_stalls_is_noticed_and_one_in_a_shared_etcd_is_not_blamed() -> Result<()> {
    let rig = Rig::new(Lab::simulated()?)?;
    let relay = Relay::start(rig.lab.spine(), rig.etcd.address(0))?;
    let mut daemons = rig.observers(&rig.pool())?;
    daemons.push(follower(&rig.lab, &relay, &rig.octavia.output_config())?);
    rig.wait_all_votes_up(&daemons)?;

    relay.stall_at("/evpulse/votes/");
    rig.backend.stop(rig.failing)?;
    rig.octavia.wait(&[("failing", "ERROR")])?;
    let stalls_logged = |daemon: &Daemon| daemon.log().matches("its watch has stalled").count();
    let only_that_one = || daemons.iter().map(stalls_logged).eq([0, 0, 0, 1]);
    assert!(only_that_one());

    // This comes last, since the relay might stall a second watch in place of the first.
    holds_for(
        "writes outside the prefix cause no report of a stall",
        STALL_DETECTION_PERIOD,
        || {
            rig.etcd.put("/other/key", "value")?;
            Ok(only_that_one())
        },
    )?;
    assert_eq!(rig.history("steady")?, ["ONLINE"]);
    Ok(())
}

#[test]
fn a_stall_is_noticed_though_the_history_of_it_was_compacted() -> Result<()> {
    let lab = Lab::simulated()?;
    let etcd = Etcd::start(&lab)?;
    let relay = Relay::start(lab.spine(), etcd.address(0))?;
    let daemon = follower(&lab, &relay, "")?;

    daemon.freeze()?;
    relay.stall_at("/evpulse/pools/junk");
    etcd.put("/evpulse/pools/junk", "{")?;
    etcd.put("/other/key", "value")?;
    etcd.ctl(&["compact", &etcd.revision()?.to_string()])?;
    daemon.resume()?;
    wait_said(&daemon, &["status"], "pools/junk is ignored")?;
    daemon.wait_log("the watch fell behind a compaction")
}

#[test]
fn a_watch_that_is_never_silent_but_far_behind_is_given_up() -> Result<()> {
    let lab = Lab::simulated()?;
    let etcd = Etcd::start(&lab)?;
    let relay = Relay::start(lab.spine(), etcd.address(0))?;
    let daemon = follower(&lab, &relay, "")?;

    // At this pace the last change would take 100 s to come.
    relay.slow_at("/evpulse/noise", Duration::from_millis(500));
    (0..200).try_for_each(|_| etcd.put("/evpulse/noise", "value"))?;
    etcd.put("/evpulse/pools/junk", "{")?;
    daemon.wait_log("its watch is over 10s behind")?;
    wait_said(&daemon, &["status"], "pools/junk is ignored")
}
