//! Losing observers and writers.

use std::fs;
use std::os::unix::fs::{PermissionsExt, chown};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use evpulse_lab::etcd::{Etcd, observer_config};
use evpulse_lab::{Daemon, Lab, WAIT_TIMEOUT, evpulse_binary, holds_for, wait_for};
use evpulse_tests::FrozenThread;
use serde_json::json;

use crate::rig::{Rig, backend, fleet, wait_fleet, wait_verdict};

const NOBODY: u32 = 65534;

/// What the lost host was doing. Every host is an observer, and one is also the writer.
#[derive(Clone, Copy)]
enum Role {
    Writer,
    Observer,
}

#[derive(Clone, Copy)]
enum Fault {
    Kill,
    Freeze,
    CutOff,
    /// Only the probe thread stops.
    Stall,
}

/// The writer's index among the observers.
fn writer(daemon: &Daemon) -> Result<usize> {
    wait_for("a writer", WAIT_TIMEOUT, || {
        let fleet = fleet(daemon)?;
        let name = fleet["writers"]["octavia"].as_str().context("none")?;
        Ok(name["hv".len()..].parse::<usize>()? - 1)
    })
}

/// Three observers that can each write to Octavia, once all of them have voted.
fn fleet_of_writers() -> Result<(Rig, Vec<Daemon>)> {
    let rig = Rig::new(Lab::simulated()?)?;
    let daemons = rig.observers(&(rig.octavia.output_config() + &rig.pool()))?;
    rig.wait_all_votes_up(&daemons)?;
    Ok((rig, daemons))
}

/// Loses a host while a backend fails, and brings both back. Octavia must see one failure and one
/// recovery of that backend, and no change of the other.
fn only_the_failing_backend_leaves(role: Role, fault: Fault) -> Result<()> {
    let (rig, mut daemons) = fleet_of_writers()?;
    let lost = match role {
        Role::Writer => writer(&daemons[0])?,
        Role::Observer => (writer(&daemons[0])? + 1) % 3,
    };
    let (host, survivor) = (rig.lab.host(lost as u8 + 1), (lost + 1) % 3);
    let mut stalled = None;
    match fault {
        Fault::Kill => daemons[lost].kill()?,
        Fault::Freeze => daemons[lost].freeze()?,
        Fault::CutOff => host.kill()?,
        Fault::Stall => stalled = Some(FrozenThread::new(&daemons[lost], "probe")?),
    }
    rig.backend.filter(rig.failing.port())?;
    rig.octavia.wait(&[("failing", "ERROR")])?;

    let all_down = json!({"hv1": "down", "hv2": "down", "hv3": "down"});
    let mut votes = all_down.clone();
    votes.as_object_mut().unwrap().remove(host.name());
    wait_verdict(&daemons[survivor], rig.failing, "/votes", votes)?;
    assert_ne!(writer(&daemons[survivor])?, lost);

    match fault {
        Fault::Kill => daemons[lost].start(&[])?,
        Fault::Freeze => daemons[lost].resume()?,
        Fault::CutOff => host.revive()?,
        Fault::Stall => drop(stalled),
    }
    // The lost host last saw the backend up, and must not write that to Octavia.
    wait_verdict(&daemons[lost], rig.failing, "/votes", all_down)?;
    assert_eq!(rig.history("failing")?, ["ONLINE", "ERROR"]);

    rig.backend.unfilter(rig.failing.port())?;
    rig.wait_all_votes_up(&daemons)?;
    assert_eq!(rig.history("failing")?, ["ONLINE", "ERROR", "ONLINE"]);
    assert_eq!(rig.history("steady")?, ["ONLINE"]);
    Ok(())
}

#[test]
fn a_killed_writer_is_replaced() -> Result<()> {
    only_the_failing_backend_leaves(Role::Writer, Fault::Kill)
}

#[test]
fn a_frozen_writer_is_replaced() -> Result<()> {
    only_the_failing_backend_leaves(Role::Writer, Fault::Freeze)
}

#[test]
fn a_cut_off_writer_is_replaced() -> Result<()> {
    only_the_failing_backend_leaves(Role::Writer, Fault::CutOff)
}

#[test]
fn a_stalled_writer_is_replaced() -> Result<()> {
    only_the_failing_backend_leaves(Role::Writer, Fault::Stall)
}

#[test]
fn a_killed_observer_loses_its_vote() -> Result<()> {
    only_the_failing_backend_leaves(Role::Observer, Fault::Kill)
}

#[test]
fn a_frozen_observer_loses_its_vote() -> Result<()> {
    only_the_failing_backend_leaves(Role::Observer, Fault::Freeze)
}

#[test]
fn a_cut_off_observer_loses_its_vote() -> Result<()> {
    only_the_failing_backend_leaves(Role::Observer, Fault::CutOff)
}

#[test]
fn a_stalled_observer_loses_its_vote() -> Result<()> {
    only_the_failing_backend_leaves(Role::Observer, Fault::Stall)
}

#[test]
fn a_writer_that_stops_hands_over_and_takes_no_backend_out() -> Result<()> {
    let (rig, mut daemons) = fleet_of_writers()?;
    let stopped = writer(&daemons[0])?;
    daemons[stopped].stop()?;
    rig.backend.stop(rig.failing)?;
    rig.octavia.wait(&[("failing", "ERROR")])?;
    assert_eq!(rig.history("steady")?, ["ONLINE"]);
    Ok(())
}

#[test]
fn the_last_host_restarts_without_the_others_and_takes_no_backend_out() -> Result<()> {
    let (rig, mut daemons) = fleet_of_writers()?;
    rig.backend.stop(rig.failing)?;
    rig.octavia.wait(&[("failing", "ERROR")])?;
    daemons.remove(writer(&daemons[0])?).stop()?;
    daemons.remove(0).stop()?;

    daemons[0].kill()?;
    rig.backend.listen(rig.failing)?;
    daemons[0].start(&[])?;
    rig.octavia.wait(&[("failing", "ONLINE")])?;
    assert_eq!(rig.history("steady")?, ["ONLINE"]);
    Ok(())
}

/// The time that a failover takes is that of the lost host's lease.
#[test]
fn a_host_and_its_writer_role_end_with_one_lease_of_five_seconds() -> Result<()> {
    let lab = Lab::simulated()?;
    let etcd = Etcd::start(&lab)?;
    let output = format!("[output.octavia]\nsocket = {:?}", lab.dir().join("none"));
    let config = observer_config(1) + &etcd.config() + &output;
    let daemon = lab.host(1).start_daemon(&config)?;
    wait_for("one lease with both keys", WAIT_TIMEOUT, || {
        ensure!(fleet(&daemon)?["writers"]["octavia"] == "hv1");
        let leases = etcd.ctl(&["lease", "list"])?;
        let ["found", "1", "leases", id] = Vec::from_iter(leases.split_whitespace())[..] else {
            bail!("etcd {leases}");
        };
        let lease = etcd.ctl(&["lease", "timetolive", "--keys", id])?;
        for part in ["granted with TTL(5s)", "/hosts/hv1", "/octavia"] {
            ensure!(lease.contains(part), "{part} is not in: {lease}");
        }
        Ok(())
    })
}

#[test]
fn a_writer_with_no_privileges_expires_what_dead_observers_said() -> Result<()> {
    let rig = Rig::new(Lab::simulated()?)?;
    let mut observers = rig.observers(&rig.pool())?;
    let netns = rig.lab.host(4).netns();
    let config = format!(
        "name = 'writer'\n{}{}",
        rig.etcd.config(),
        rig.octavia.output_config()
    );
    let writer = Daemon::new(netns, &config)?;
    // The build may be in a folder that only its owner can enter.
    let binary = netns.path("evpulse");
    fs::copy(evpulse_binary()?, &binary)?;
    fs::create_dir(writer.run_dir())?;
    chown(writer.run_dir(), Some(NOBODY), None)?;
    fs::set_permissions(rig.octavia.socket(), fs::Permissions::from_mode(0o666))?;
    let mut command = netns.command("setpriv");
    command.args([format!("--reuid={NOBODY}"), format!("--regid={NOBODY}")]);
    command.arg("--clear-groups").arg(binary);
    command.arg("--run-dir").arg(writer.run_dir());
    command.arg("--state-dir").arg(writer.state_dir());
    command.args(["run", "--config"]).arg(writer.config_path());
    let mut process = netns.spawn("writer", &mut command)?;

    rig.wait_all_votes_up(std::slice::from_ref(&writer))?;
    wait_fleet(&writer, "/writers", json!({"octavia": "writer"}))?;
    assert_eq!(writer.status_json()?["warnings"], json!([]));

    // The last observer is a majority by itself.
    observers[0].kill()?;
    observers[1].kill()?;
    wait_verdict(&writer, rig.steady, "/votes", json!({"hv3": "up"}))?;
    holds_for("the backend is selected", Duration::from_secs(1), || {
        Ok(backend(&writer, rig.steady)?["selected"] == true)
    })?;
    assert_eq!(rig.history("steady")?, ["ONLINE"]);

    observers[2].kill()?;
    rig.octavia
        .wait(&[("steady", "ERROR"), ("failing", "ERROR")])?;
    let verdict =
        json!({"state": "unknown", "reason": "no-quorum", "selected": false, "votes": {}});
    assert_eq!(backend(&writer, rig.steady)?["fleet"], verdict);

    observers[0].start(&[])?;
    rig.octavia.wait(&[("steady", "ONLINE")])?;
    // Nobody is left to take over from it.
    assert!(process.end(evpulse_lab::Signal::TERM)?.success());
    rig.octavia.expect(&[("steady", "ERROR")])
}

#[test]
fn a_writer_that_cannot_reach_its_output_gives_way() -> Result<()> {
    let rig = Rig::new(Lab::simulated()?)?;
    let observers = rig.observers(&rig.pool())?;
    let config = |name, output: &str| format!("name = '{name}'\n{}{output}", rig.etcd.config());
    let astray = format!(
        "[output.octavia]\nsocket = {:?}",
        rig.lab.dir().join("none")
    );
    let _first = rig.lab.host(4).start_daemon(&config("astray", &astray))?;
    wait_fleet(&observers[0], "/writers/octavia", json!("astray"))?;
    let sound = config("sound", &rig.octavia.output_config());
    let _second = rig.lab.host(4).start_daemon(&sound)?;
    rig.wait_all_votes_up(&observers)
}
