//! Runs one round of the soak at its smallest, to keep it working and able to fail.
//!
//! `make matrix ARGS=bench-and-soak` runs these.

use std::process::Command;

use anyhow::{Context, Result, ensure};

/// Whether it passed, and all that it printed.
fn soak(check: &str) -> Result<(bool, String)> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_evpulse-lab"));
    command.args("soak --backends 32 --seconds 1 --pace 200 --check".split(' '));
    let output = command.arg(check).output()?;
    let text = [output.stdout, output.stderr].concat();
    Ok((output.status.success(), String::from_utf8(text)?))
}

/// The first figure in a row of the report.
fn figure(report: &str, row: &str) -> Result<u64> {
    let cells = report.split_once(&format!("| {row} | "));
    let cell = cells.and_then(|(_, cells)| cells.split(' ').next()?.parse().ok());
    cell.with_context(|| format!("there is no {row:?} in:\n{report}"))
}

#[test]
#[ignore = "slow: make matrix ARGS=bench-and-soak"]
fn evpulse_passes() -> Result<()> {
    let (passed, report) = soak("")?;
    ensure!(passed, report);
    ensure!(figure(&report, "It heals, or is new")? >= 3, report);
    ensure!(figure(&report, "Reasons checked")? >= 3, report);
    ensure!(figure(&report, "Connections answered")? > 100, report);
    ensure!(figure(&report, "BPF descriptors")? > 0, report);
    Ok(())
}

#[test]
#[ignore = "slow: make matrix ARGS=bench-and-soak"]
fn an_evpulse_that_is_slow_to_rise_fails() -> Result<()> {
    let (passed, report) = soak("rise = 255")?;
    ensure!(!passed && figure(&report, "False downs")? > 0, report);
    Ok(())
}

/// No fault explains the reason `tls`. One round is so short that on a busy machine, the allowances
/// would find a cause for any reason that a fault can have.
#[test]
#[ignore = "slow: make matrix ARGS=bench-and-soak"]
fn an_evpulse_with_the_wrong_type_of_check_gives_wrong_reasons() -> Result<()> {
    let (passed, report) = soak("type = 'tls'")?;
    ensure!(!passed && figure(&report, "Wrong reasons")? > 0, report);
    Ok(())
}
