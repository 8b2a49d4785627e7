//! Losing observers and writers.

use std::fs;
use std::os::unix::fs::{PermissionsExt, chown};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use evpulse_lab::{Daemon, Lab, WAIT_TIMEOUT, evpulse_binary, holds_for, wait_for};
use evpulse_tests::FrozenThread;
use serde_json::json;

use crate::rig::{Rig, backend, fleet, wait_fleet, wait_verdict};

/// From a backend's failure to its status in a shared output, while a host is being lost.
const BOUND: Duration = Duration::from_secs(10);
const NOBODY: u32 = 65534;

#[derive(Clone, Copy, Debug)]
enum Fault {
    Kill,
    Freeze,
    CutOff,
    /// Only the probe thread stops.
    Stall,
}

/// The place of the writer among the observers.
fn writer(daemon: &Daemon) -> Result<usize> {
    wait_for("a writer", WAIT_TIMEOUT, || {
        let fleet = fleet(daemon)?;
        let name = fleet["writers"]["octavia"].as_str().context("none")?;
        Ok(name["hv".len()..].parse::<usize>()? - 1)
    })
}

#[test]
fn losing_any_one_observer_takes_out_only_what_fails() -> Result<()> {
    let rig = Rig::new(Lab::new()?)?;
    let mut daemons = rig.observers(&(rig.octavia.output_config() + &rig.pool()))?;
    rig.wait_all_votes_up(&daemons)?;
    let mut expected = vec!["ONLINE"];
    for fault in [Fault::Kill, Fault::Freeze, Fault::CutOff, Fault::Stall] {
        for after_writer in [0, 1] {
            let mut stalled = None;
            let lost = (writer(&daemons[0])? + after_writer) % 3;
            let (host, witness) = (rig.lab.host(lost as u8 + 1), (lost + 1) % 3);
            match fault {
                Fault::Kill => daemons[lost].kill()?,
                Fault::Freeze => daemons[lost].freeze()?,
                Fault::CutOff => host.kill()?,
                Fault::Stall => stalled = Some(FrozenThread::new(&daemons[lost], "probe")?),
            }
            rig.backend.filter(rig.failing.port())?;
            let failed = Instant::now();
            rig.octavia.wait(&[("failing", "ERROR")])?;
            let took = failed.elapsed();
            eprintln!("{fault:?} of writer + {after_writer}: out after {took:.1?}");
            assert!(took < BOUND, "{fault:?} of {}: {took:?}", host.name());

            let mut votes = json!({"hv1": "down", "hv2": "down", "hv3": "down"});
            votes.as_object_mut().unwrap().remove(host.name());
            wait_verdict(&daemons[witness], rig.failing, "/votes", votes)?;
            assert_ne!(writer(&daemons[witness])?, lost);
            match fault {
                Fault::Kill => daemons[lost].start(&[])?,
                Fault::Freeze => daemons[lost].resume()?,
                Fault::CutOff => host.revive()?,
                Fault::Stall => drop(stalled),
            }
            // It last knew the backend as up, and must not say so to Octavia.
            let votes = json!({"hv1": "down", "hv2": "down", "hv3": "down"});
            wait_verdict(&daemons[lost], rig.failing, "/votes", votes)?;
            expected.push("ERROR");
            assert_eq!(rig.history("failing")?, expected, "{fault:?}");
            rig.backend.unfilter(rig.failing.port())?;
            rig.wait_all_votes_up(&daemons)?;
            expected.push("ONLINE");
        }
    }

    // A writer that stops hands over, and takes nothing with it.
    let stopped = writer(&daemons[0])?;
    daemons.remove(stopped).stop()?;
    rig.backend.stop(rig.failing)?;
    rig.octavia.wait(&[("failing", "ERROR")])?;

    // Nor does the restart of the last host, which then waits in vain for the others.
    daemons.remove(0).stop()?;
    daemons[0].kill()?;
    rig.backend.listen(rig.failing)?;
    daemons[0].start(&[])?;
    rig.octavia.wait(&[("failing", "ONLINE")])?;
    assert_eq!(rig.history("steady")?, ["ONLINE"]);
    Ok(())
}

#[test]
fn a_writer_with_no_privileges_expires_what_dead_observers_said() -> Result<()> {
    let rig = Rig::new(Lab::new()?)?;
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
    let rig = Rig::new(Lab::new()?)?;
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
