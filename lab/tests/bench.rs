//! Runs the benchmark at its smallest, to keep it working. Speed is not judged here.
//!
//! `make matrix ARGS=bench-and-soak` runs these.

mod docs_copy;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use self::docs_copy::Docs;

const BACKENDS: f64 = 16.0;

/// Benchmarks all pin their checker to the same core, so they take turns.
fn output(command: &mut Command) -> Result<Output> {
    static CORE: Mutex<()> = Mutex::new(());
    let _turn = CORE.lock();
    Ok(command.output()?)
}

fn empty_folder(name: &str) -> Result<PathBuf> {
    let dir = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    let _ = fs::remove_dir_all(&dir);
    fs::create_dir_all(&dir)?;
    Ok(dir)
}

fn bench(out: &Path, args: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_evpulse-lab"));
    let size = format!("bench --backends {BACKENDS} --rounds 1 --seconds 2 {args} --out");
    command.args(size.split(' ')).arg(out);
    command
}

fn complaint(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into_owned()
}

/// Runs suites that must pass, and returns all the results in `out`.
fn measure(out: &Path, args: &str) -> Result<Value> {
    results_of(&output(&mut bench(out, args))?, out)
}

/// The results must also have all that the docs show of their suites.
fn results_of(output: &Output, out: &Path) -> Result<Value> {
    ensure!(output.status.success(), complaint(output));
    let written = Docs::copy_into(out)?.write()?;
    ensure!(written.status.success(), complaint(&written));
    Ok(serde_json::from_slice(&fs::read(
        out.join("results.json"),
    )?)?)
}

/// Checks that a suite has `count` figures of this measure, and that all are positive.
fn figures(results: &Value, suite: &str, measure: &str, count: usize) -> Result<Vec<f64>> {
    let rows = results[suite]["rows"].as_array().context("no rows")?.iter();
    let named = |row: &&Value| row["measure"] == measure;
    let medians = rows.filter(named).filter_map(|row| row["median"].as_f64());
    let medians: Vec<_> = medians.collect();
    ensure!(
        medians.len() == count && medians.iter().all(|&median| median > 0.0),
        "{suite}: {measure} is {medians:?}"
    );
    Ok(medians)
}

#[test]
#[ignore = "slow: make matrix ARGS=bench-and-soak"]
fn every_checker_is_measured_and_separate_runs_add_up() -> Result<()> {
    let out = empty_folder("bench-cost")?;
    measure(&out, "cpu")?;
    let results = measure(&out, "closed silent idle")?;
    for suite in ["cpu", "closed", "silent"] {
        figures(&results, suite, "CPU per check", 3)?;
        figures(&results, suite, "Memory", 3)?;
        for rate in figures(&results, suite, "Checks at the backends", 3)? {
            assert!(rate <= 2.0 * BACKENDS, "{suite}: {rate} checks a second");
        }
    }
    for busy in figures(&results, "idle", "Core busy", 3)? {
        assert!(busy < 110.0, "the core was {busy}% busy");
    }
    let table = fs::read_to_string(out.join("results.md"))?;
    assert!(
        table.contains("## cpu") && table.contains("## silent"),
        "{table}"
    );
    let plot = fs::read_to_string(out.join("results.svg"))?;
    assert_eq!(plot.matches(">HAProxy<").count(), 2, "{plot}");
    Ok(())
}

#[test]
#[ignore = "slow: make matrix ARGS=bench-and-soak"]
fn every_checker_sends_nginx_the_same_request_and_resumes_its_sessions() -> Result<()> {
    let results = measure(&empty_folder("bench-http")?, "http https")?;
    for suite in ["http", "https"] {
        figures(&results, suite, "CPU per check", 3)?;
        figures(&results, suite, "Memory", 3)?;
        figures(&results, suite, "No probe later than", 2)?;
        let lengths = figures(&results, suite, "Length of a request", 3)?;
        assert_eq!(lengths, [lengths[0]; 3], "{suite}");
    }
    figures(&results, "https", "Sessions resumed", 3)?;
    Ok(())
}

#[test]
#[ignore = "slow: make matrix ARGS=bench-and-soak"]
fn reactions_and_round_trips_are_timed() -> Result<()> {
    let results = measure(&empty_folder("bench-time")?, "start withdraw death rtt")?;
    figures(&results, "start", "Start to all selected", 2)?;
    figures(
        &results,
        "withdraw",
        "Withdrawn to out, 99th percentile of 4",
        1,
    )?;
    figures(&results, "death", "Death to all 3 out", 2)?;
    figures(&results, "rtt", "Reported, median", 2)?;
    figures(&results, "rtt", "Captured, median", 2)?;
    Ok(())
}

#[test]
#[ignore = "slow: make matrix ARGS=bench-and-soak"]
fn changes_withdrawals_and_starts_are_measured_at_each_size() -> Result<()> {
    let out = empty_folder("bench-changes")?;
    let results = measure(&out, "changes --sizes 16,160 --changes 10 --pools 20")?;
    let rows = results["changes"]["rows"].as_array().context("no rows")?;
    for kind in ["verdict", "drain", "probe", "new pool"] {
        // On a busy machine the noise can be larger than so few changes, so a cost has any sign.
        let measure = format!("CPU for a {kind}");
        let is_cost = |row: &&Value| row["measure"] == measure && row["unit"] == "µs";
        assert_eq!(rows.iter().filter(is_cost).count(), 2, "{measure}");
        let idle = format!("{measure}: idle CPU subtracted");
        figures(&results, "changes", &idle, 2)?;
    }
    for (measure, count) in [
        ("CPU from start to all in nftables", 2),
        ("Of that, loading nftables", 2),
        ("Withdrawn to out, idle, 99th percentile of 1", 2),
        ("Withdrawn to out, while checking, 99th percentile of 1", 2),
        ("CPU to add them one by one", 1),
        ("Written for that, by all write calls", 1),
    ] {
        figures(&results, "changes", measure, count)?;
    }
    Ok(())
}

#[test]
#[ignore = "slow: make matrix ARGS=bench-and-soak"]
fn the_responder_answers_every_checker() -> Result<()> {
    let results = measure(&empty_folder("bench-rate")?, "rate")?;
    figures(&results, "rate", "Highest rate on one core", 3)?;
    Ok(())
}

#[test]
#[ignore = "slow: make matrix ARGS=bench-and-soak"]
fn the_limit_is_measured_with_256_monitors_for_each_backend_at_5_s() -> Result<()> {
    let results = measure(&empty_folder("bench-limit")?, "limit")?;
    for measure in [
        "CPU per check",
        "Memory",
        "Descriptors",
        "Start to all checked",
    ] {
        figures(&results, "limit", measure, 1)?;
    }
    assert_eq!(results["limit"]["rows"][0]["label"], "4,096 monitors at 5s");
    let conditions = results["limit"]["conditions"].to_string();
    assert!(conditions.contains("1 × 8 s"), "{conditions}");
    Ok(())
}

#[test]
#[ignore = "slow: make matrix ARGS=bench-and-soak"]
fn routed_checks_are_compared_with_bridged_ones_after_a_suite_on_the_other_fabric() -> Result<()> {
    let results = measure(&empty_folder("bench-routed")?, "routed start")?;
    figures(&results, "start", "Start to all selected", 2)?;
    let costs = figures(&results, "routed", "CPU per check", 4)?;
    let ratios = figures(&results, "routed", "Routed over bridged", 2)?;
    for (ratio, [bridged, routed]) in ratios.iter().zip(costs.as_chunks().0) {
        assert!(
            (ratio - routed / bridged).abs() < 1e-6,
            "{ratios:?} of {costs:?}"
        );
    }
    Ok(())
}

#[test]
#[ignore = "slow: make matrix ARGS=bench-and-soak"]
fn many_monitors_and_tenants_are_measured() -> Result<()> {
    let results = measure(&empty_folder("bench-scale")?, "scale lateness tenants")?;
    figures(&results, "scale", "CPU per check", 3)?;
    figures(&results, "lateness", "No probe later than", 8)?;
    figures(&results, "tenants", "Descriptors", 2)?;
    Ok(())
}

#[test]
#[ignore = "slow: make matrix ARGS=bench-and-soak"]
fn a_fleet_writes_each_observers_vote_on_what_fails() -> Result<()> {
    let results = measure(&empty_folder("bench-fleet")?, "fleet")?;
    figures(&results, "fleet", "A tenth fail, to every verdict", 1)?;
    // The monitors that fail are as many as the backends, and each is in a pool of its own.
    let keys = figures(&results, "fleet", "Keys written for that", 1)?;
    // A stall of the machine may add some.
    assert!((3.0..6.0).contains(&(keys[0] / BACKENDS)), "{keys:?}");
    Ok(())
}

#[test]
#[ignore = "slow: make matrix ARGS=bench-and-soak"]
fn a_changing_routing_table_is_compared_with_an_empty_one() -> Result<()> {
    let results = measure(&empty_folder("bench-routes")?, "routes")?;
    figures(&results, "routes", "Changes made", 1)?;
    figures(&results, "routes", "Process time", 2)?;
    figures(&results, "routes", "Peak memory while it is read again", 2)?;
    Ok(())
}

#[test]
#[ignore = "slow: make matrix ARGS=bench-and-soak"]
fn a_failover_is_timed_for_evpulse_and_for_keepalived() -> Result<()> {
    // It leaves the checker's core alone and mostly waits, so it takes no turn.
    let out = empty_folder("bench-failover")?;
    let results = results_of(&bench(&out, "failover").output()?, &out)?;
    for mode in ["bridged", "routed"] {
        let measure = format!("Holder cut off, {mode}: until all succeed again");
        figures(&results, "failover", &measure, 2)?;
        let measure = format!("Holder frozen, {mode}: left with the VIP");
        assert_eq!(figures(&results, "failover", &measure, 2)?, [1.0, 2.0]);
    }
    Ok(())
}

#[test]
#[ignore = "slow: make matrix ARGS=bench-and-soak"]
fn a_checker_that_gets_results_wrong_or_does_without_xdp_fails_the_benchmark() -> Result<()> {
    let out = empty_folder("bench-wrong")?;
    let wrapper = out.join("evpulse");
    let real = evpulse_lab::evpulse_binary()?;
    // It spoils the config: closed ports for one checker, and no XDP for the other.
    let script = format!(
        r#"#!/bin/sh
        if [ "$5" = run ]; then
            sed -i 's/:80"/:81"/' "$7"
            grep -q direct "$7" || printf '[dataplane]\nxdp_mode = "off"\n' >>"$7"
        fi
        exec '{}' "$@""#,
        real.display()
    );
    // A file that this process had open for writing could be busy when it is run.
    fs::write(out.join("script"), script)?;
    Command::new("install")
        .arg(out.join("script"))
        .arg(&wrapper)
        .status()?;

    for (checker, cause) in [("direct", "16 false results"), ("port", "by native XDP")] {
        let mut command = bench(&out, &format!("cpu idle --only {checker}"));
        let output = output(command.env("EVPULSE_BIN", &wrapper))?;
        assert_eq!(output.status.code(), Some(1));
        for said in [cause, "not run: idle"] {
            assert!(complaint(&output).contains(said), "{}", complaint(&output));
        }
    }
    assert!(!out.join("results.json").exists());
    Ok(())
}
