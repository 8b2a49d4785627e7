//! Losing etcd, in part or whole.

use std::time::Duration;

use anyhow::Result;
use evpulse_lab::etcd::{CLIENT_PORT, Etcd, observer_config};
use evpulse_lab::{Family, Lab, WAIT_TIMEOUT, holds_for, pool_config, wait_until};
use serde_json::json;

use crate::rig::{
    OBSERVERS, Rig, apply, assert_refused, fleet, wait_fleet, wait_said, wait_verdict,
};

/// This is longer than a host waits for the others to rejoin, plus the time that it holds a verdict.
const REJOIN_PERIOD: Duration = Duration::from_secs(11);

#[test]
fn a_lost_member_a_lost_quorum_and_an_empty_restart_flip_nothing() -> Result<()> {
    let mut rig = Rig::new(Lab::simulated()?)?;
    let mut daemons = rig.observers("")?;
    let writer = format!("name = 'writer'\n{}", rig.etcd.config()) + &rig.octavia.output_config();
    daemons.push(rig.lab.host(4).start_daemon(&writer)?);
    wait_fleet(&daemons[0], "/hosts/0/tenants/blue", json!("observing"))?;
    // No config has this pool, so only the hosts' own copies can restore it.
    apply(&daemons[0], &rig.pool())?;
    rig.wait_all_votes_up(&daemons)?;

    let leader = rig.etcd.leader()?;
    rig.etcd.kill(leader)?;
    rig.backend.stop(rig.failing)?;
    rig.octavia.wait(&[("failing", "ERROR")])?;
    rig.backend.listen(rig.failing)?;
    rig.wait_all_votes_up(&daemons)?;

    rig.etcd.pause((leader + 1) % 3, true)?;
    for daemon in &daemons {
        wait_said(
            daemon,
            &["status"],
            "this host is not in the fleet: etcd at",
        )?;
    }
    assert_refused(apply(&daemons[0], &rig.pool()), "cannot be changed now");
    // Local checks go on, even across a restart, while Octavia is left as it is.
    daemons[1].kill()?;
    daemons[1].start(&[])?;
    rig.backend.stop(rig.failing)?;
    for daemon in &daemons[..3] {
        daemon.wait_backend(rig.steady, "up", "ok")?;
        daemon.wait_backend(rig.failing, "down", "refused")?;
    }
    assert_eq!(rig.history("failing")?, ["ONLINE", "ERROR", "ONLINE"]);
    rig.etcd.pause((leader + 1) % 3, false)?;
    rig.octavia.wait(&[("failing", "ERROR")])?;
    rig.backend.listen(rig.failing)?;
    rig.wait_all_votes_up(&daemons)?;

    rig.etcd.wipe()?;
    rig.etcd.start_all()?;
    for daemon in &daemons {
        daemon.wait_log("etcd has lost the fleet's records")?;
    }
    holds_for("the backend stays in", REJOIN_PERIOD, || {
        Ok(rig.history("steady")? == ["ONLINE"])
    })?;
    rig.wait_all_votes_up(&daemons)?;
    assert!(
        rig.etcd
            .ctl(&["get", "/evpulse/pools/web"])?
            .contains("failing")
    );
    assert_eq!(rig.history("failing")?.len(), 5);
    rig.backend.stop(rig.failing)?;
    rig.octavia
        .wait(&[("steady", "ONLINE"), ("failing", "ERROR")])
}

#[test]
fn a_host_catches_up_with_changes_whose_history_was_compacted() -> Result<()> {
    let lab = Lab::simulated()?;
    let etcd = Etcd::start(&lab)?;
    let backend = lab.backend(4, 14).ports(&[80, 81]).start()?;
    let [old, new] = [80, 81].map(|port| backend.address(Family::V4, port));
    let start = |host| {
        lab.host(host)
            .start_daemon(&(observer_config(host) + &etcd.config()))
    };
    let daemons = OBSERVERS
        .into_iter()
        .map(start)
        .collect::<Result<Vec<_>>>()?;
    let compact = || etcd.ctl(&["compact", "--physical", &etcd.revision()?.to_string()]);
    let pool = |name, address| pool_config(name, "blue", &[address]);
    let all_up = json!({"hv1": "up", "hv2": "up", "hv3": "up"});
    wait_fleet(&daemons[0], "/hosts/2/tenants/blue", json!("observing"))?;
    compact()?;
    apply(&daemons[0], &pool("old", old))?;
    wait_verdict(&daemons[2], old, "/votes", all_up.clone())?;

    let hv3 = lab.host(3).netns();
    let ports = format!("{CLIENT_PORT}-{}", CLIENT_PORT + 2);
    hv3.nft(&format!(
        "table inet blocked {{ chain out {{
           type filter hook output priority 0; tcp dport {ports} reject with tcp reset; }}; }}"
    ))?;
    wait_fleet(&daemons[2], "/member", json!(false))?;
    daemons[0].cli(&["delete", "pool", "old", "--fleet"])?;
    apply(&daemons[0], &pool("new", new))?;
    wait_verdict(&daemons[0], new, "/state", json!("up"))?;
    compact()?;
    hv3.nft("delete table inet blocked")?;
    wait_verdict(&daemons[2], new, "/votes", all_up)?;
    wait_fleet(&daemons[2], "/pools", json!(1))?;

    // A record from a later release or a mistyped one is reported, and affects no other.
    etcd.ctl(&["put", "/evpulse/hosts/hv9", r#"{"version": 2}"#])?;
    etcd.ctl(&["put", "/evpulse/pools/junk", "{"])?;
    wait_said(
        &daemons[2],
        &["fleet"],
        "hosts/hv9 is ignored: it has version 2",
    )?;
    wait_said(&daemons[2], &["status"], "pools/junk is ignored")?;
    assert_eq!(fleet(&daemons[2])?["hosts"].as_array().unwrap().len(), 3);
    Ok(())
}

#[test]
fn large_records_are_read_and_a_vote_that_a_full_etcd_cannot_change_ends() -> Result<()> {
    let lab = Lab::simulated()?;
    let etcd = Etcd::start_small(&lab, 16 << 20)?;
    let put = |number| {
        etcd.put(
            &format!("/evpulse/pools/junk{number}"),
            &"x".repeat(1 << 20),
        )
    };
    // Together they are more than one answer may hold.
    (0..5).try_for_each(put)?;
    let backend = lab.add_backend(2, 12)?;
    let address = backend.address(Family::V4, 80);
    let pool = pool_config("web", "blue", &[address]);
    let config = observer_config(1) + &etcd.config() + "observers = 1\n" + &pool;
    let daemon = lab.host(1).start_daemon(&config)?;
    wait_verdict(&daemon, address, "/state", json!("up"))?;
    wait_said(&daemon, &["fleet"], "pools/junk2 is ignored")?;
    let names = (0..5).map(|it| pool_config(&format!("junk{it}"), "blue", &[address]));
    assert_refused(
        apply(&daemon, &String::from_iter(names)),
        "\"junk0\" cannot be read",
    );

    // A full etcd goes on renewing leases, which would keep the vote for `up` alive.
    let filled = (5..40).try_for_each(put).map(|()| String::new());
    assert_refused(filled, "database space exceeded");
    wait_until("etcd's alarm", WAIT_TIMEOUT, || {
        Ok(etcd.ctl(&["alarm", "list"])?.contains("NOSPACE"))
    })?;
    backend.stop(address)?;
    wait_fleet(&daemon, "/member", json!(false))?;
    wait_said(&daemon, &["status"], "database space exceeded")?;
    wait_until("its vote to end", WAIT_TIMEOUT, || {
        Ok(etcd
            .ctl(&["get", "--prefix", "/evpulse/votes/"])?
            .trim()
            .is_empty())
    })
}
