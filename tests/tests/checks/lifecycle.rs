//! Starting, refusing to start, logging and stopping, and what each leaves on the host.

use std::process::Command;

use anyhow::{Context, Result};
use evpulse_lab::{Daemon, Family, Lab, SOURCE_IPS, SOURCE_MAC, VNI, evpulse_binary};
use evpulse_tests::{DaemonExt, Recorder, Snapshot, addresses};
use serde_json::Value;

use crate::{PORT, lab_with_backend, quick, start_healthy, with_xdp_mode};

/// What a recorded change mentions if evpulse made it.
fn traces(recorder: &mut Recorder) -> Result<Vec<String>> {
    recorder.changes(&[PORT, &SOURCE_MAC.to_string()])
}

#[test]
fn a_bad_config_is_named_by_file_and_line_before_the_host_is_touched() -> Result<()> {
    let (lab, web) = lab_with_backend()?;
    let before = Snapshot::take(lab.host(1))?;
    let mut recorder = Recorder::start(lab.host(1))?;
    // The mistake comes last, after a tenant and a pool that could have been started.
    let config = quick(&web) + "when_empty = \"sometimes\"\n";
    let mut daemon = Daemon::new(lab.host(1).netns(), &config)?;

    daemon.spawn(&[])?;
    assert_eq!(daemon.wait_exit()?.code(), Some(2));
    let (log, line) = (daemon.log(), config.lines().count());
    let place = format!("{}:{line}", daemon.config_path().display());
    assert!(log.contains(&place) && log.contains("sometimes"), "{log}");
    assert_eq!(traces(&mut recorder)?, [""; 0]);
    assert!(!daemon.run_dir().exists());
    before.wait_same(lab.host(1), &[])
}

#[test]
fn each_missing_capability_is_named_and_the_documented_ones_suffice() -> Result<()> {
    const NEEDED: [&str; 4] = ["net_admin", "net_raw", "bpf", "perfmon"];
    let (lab, web) = lab_with_backend()?;
    let netns = lab.host(1).netns();
    let mut recorder = Recorder::start(lab.host(1))?;
    let daemon = Daemon::new(netns, &with_xdp_mode("native", &quick(&web)))?;
    let run_without = |missing: &str| {
        let held = NEEDED.iter().filter(|&&name| name != missing);
        let held: String = held.map(|name| format!(",+{name}")).collect();
        let mut command = Command::new("setpriv");
        // The binary may be in the home of another user than root.
        command.args([
            "--inh-caps=-all",
            &format!("--bounding-set=-all,+dac_read_search{held}"),
        ]);
        command.arg(evpulse_binary()?);
        command.arg("--run-dir").arg(daemon.run_dir());
        command.arg("--state-dir").arg(daemon.state_dir());
        command.args(["run", "--config"]).arg(daemon.config_path());
        netns.spawn(&format!("without-{missing}"), &mut command)
    };

    for missing in NEEDED {
        let mut process = run_without(missing)?;
        assert_eq!(process.wait()?.code(), Some(1));
        let log = process.log();
        for name in NEEDED {
            let named = log.contains(&format!("CAP_{}", name.to_uppercase()));
            assert_eq!(named, name == missing, "{log}");
        }
    }
    assert_eq!(traces(&mut recorder)?, [""; 0]);

    let _process = run_without("nothing")?;
    daemon.wait_all_up()?;
    daemon.wait_main_path()
}

#[test]
fn sigterm_leaves_the_host_as_it_was_found() -> Result<()> {
    let (lab, remote) = lab_with_backend()?;
    let local = addresses(&[&lab.add_backend(1, 11)?], 80);
    let host = lab.host(1);
    let before = Snapshot::take(host)?;

    let mut daemon = start_healthy(&lab, &quick(&[local, remote].concat()))?;
    daemon.wait_main_path()?;
    assert!(host.netns().ip("link show eth0")?.contains(" xdp "));
    for ip in SOURCE_IPS {
        assert!(host.has_neighbour(VNI, ip, SOURCE_MAC)?);
    }

    daemon.stop()?;
    before.wait_same(host, &[])?;
    assert!(!daemon.run_dir().join("api.sock").exists());
    Ok(())
}

#[test]
fn the_json_log_has_a_line_for_each_change_of_health_and_none_for_a_probe() -> Result<()> {
    let lab = Lab::simulated()?;
    let backend = lab.add_backend(2, 12)?;
    let address = backend.address(Family::V6, 80);
    let mut daemon = Daemon::new(lab.host(1).netns(), &quick(&[address]))?;
    daemon.start(&["--log-format", "json"])?;
    daemon.wait_log("backend is up")?;
    let quiet = daemon.log();
    daemon.wait_main_path()?;
    assert_eq!(daemon.log(), quiet);
    backend.stop(address)?;
    daemon.wait_log("backend is down")?;
    let log = daemon.log();
    daemon.stop()?;

    let mut changes = Vec::new();
    for line in log.lines() {
        let event: Value = serde_json::from_str(line).with_context(|| line.to_owned())?;
        for key in ["timestamp", "level", "message"] {
            assert!(event[key].is_string(), "{line}");
        }
        if event["backend"] == address.to_string() {
            changes.push(["level", "tenant", "state", "reason"].map(|key| event[key].clone()));
        }
    }
    let expected = [
        ["INFO", "blue", "up", "ok"],
        ["WARN", "blue", "down", "refused"],
    ];
    assert_eq!(changes, expected);
    Ok(())
}

#[test]
fn a_second_daemon_on_a_run_directory_is_refused_and_the_first_runs_on() -> Result<()> {
    let (lab, web) = lab_with_backend()?;
    let first = start_healthy(&lab, &quick(&web))?;
    let mut recorder = Recorder::start(lab.host(1))?;

    let mut command = first.command(&["run", "--config"]);
    let netns = lab.host(1).netns();
    let mut second = netns.spawn("second", command.arg(first.config_path()))?;
    assert_eq!(second.wait()?.code(), Some(1));
    let log = second.log();
    assert!(log.contains(&format!("process {}", first.pid()?)), "{log}");
    assert!(log.contains(&*first.run_dir().to_string_lossy()), "{log}");

    let mut changes = traces(&mut recorder)?;
    changes.retain(|change| change.starts_with("Deleted"));
    assert_eq!(changes, [""; 0]);
    first.wait_main_path()?;
    first.ensure_always_up(&web)
}

#[test]
fn what_a_killed_daemon_left_is_adopted_if_it_is_wanted_and_else_removed() -> Result<()> {
    let (lab, web) = lab_with_backend()?;
    let host = lab.host(1);
    let before = Snapshot::take(host)?;
    let mut daemon = start_healthy(&lab, &quick(&web))?;
    let mut recorder = Recorder::start(host)?;
    let restart = |daemon: &mut Daemon, config: &str| {
        daemon.kill()?;
        daemon.write_config(config)?;
        daemon.start(&[])
    };

    restart(&mut daemon, &quick(&web))?;
    daemon.wait_all_up()?;
    daemon.wait_main_path()?;
    let old_mac = SOURCE_MAC.to_string();
    let mut changes = recorder.changes(&[&old_mac])?;
    changes.retain(|change| change.starts_with("Deleted"));
    assert_eq!(changes, [""; 0]);

    let new_mac = "02:65:76:00:00:02";
    let other_source = quick(&web).replace(&old_mac, new_mac).replace("250", "251");
    restart(&mut daemon, &other_source)?;
    daemon.wait_all_up()?;
    before.wait_same(
        host,
        &[
            new_mac,
            ": evp10100:",
            "fe:ff:ff:ff:ff:ff",
            " self ",
            ": eth0@",
        ],
    )?;

    restart(&mut daemon, "version = 1")?;
    before.wait_same(host, &[])
}

#[test]
fn backends_are_up_in_a_time_namespace_whose_clock_is_ahead_or_behind() -> Result<()> {
    for offset in ["--boottime=3600", "--boottime=-5"] {
        let (lab, web) = lab_with_backend()?;
        let netns = lab.host(1).netns();
        let daemon = Daemon::new(netns, &quick(&web))?;
        let run = daemon.command(&["run", "--config"]);
        let mut shifted = netns.command("unshare");
        shifted.args(["--time", offset, "--kill-child"]);
        shifted.arg(run.get_program()).args(run.get_args());
        let _running = netns.spawn("shifted", shifted.arg(daemon.config_path()))?;

        daemon.wait_all_up()?;
        daemon.wait_main_path()?;
        daemon.ensure_always_up(&web)?;
    }
    Ok(())
}
