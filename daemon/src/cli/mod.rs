//! The command line: one module a command, and the exit status.

mod change;
mod cleanup;
mod client;
mod columns;
mod doctor;
mod events;
mod explain;
mod manual;
mod probe;
mod run;
mod status;
mod top;
mod validate;

use std::io::{self, BufWriter, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use axum::http::StatusCode;
use clap::{Parser, Subcommand};
use serde::Serialize;

use crate::api::Failure;
use crate::config::ConfigErrors;
use columns::{BAD, printable};

/// The exit status for a bad config. clap uses the same for bad usage.
const BAD_CONFIG: u8 = 2;

/// Health checks for load balancer backends across a BGP EVPN/VXLAN fabric
#[derive(Debug, Parser)]
#[command(
    name = "evpulse",
    version,
    after_help = "\
Examples:
  evpulse validate --config /etc/evpulse/evpulse.toml
  evpulse run --config /etc/evpulse/evpulse.toml
  evpulse status web
  evpulse explain 198.18.0.11:80

Exit status: 0 success, 1 failure, 2 bad usage or config."
)]
struct Cli {
    #[command(flatten)]
    dirs: Dirs,
    #[command(subcommand)]
    command: Command,
}

/// The folders that a daemon and its commands share.
#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Global options")]
pub struct Dirs {
    /// The folder of the daemon's API socket and lock
    #[arg(long, global = true, value_name = "DIR", env = "EVPULSE_RUN_DIR")]
    #[arg(default_value = "/run/evpulse")]
    pub run_dir: PathBuf,
    /// The folder of what the daemon keeps across reboots
    #[arg(long, global = true, value_name = "DIR", env = "EVPULSE_STATE_DIR")]
    #[arg(default_value = "/var/lib/evpulse")]
    pub state_dir: PathBuf,
}

#[derive(Debug, Subcommand)]
enum Command {
    Run(run::Args),
    Validate(validate::Args),
    Status(status::Args),
    Top(top::Args),
    Events(events::Args),
    Explain(explain::Args),
    Probe(probe::Args),
    Reload(change::Reload),
    Apply(change::Apply),
    Delete(change::Delete),
    /// Take a backend out of the selection; its checks and its connections go on
    Drain(change::Drain),
    /// Let a drained backend be selected again
    Undrain(change::Drain),
    Cleanup(cleanup::Args),
    Doctor(doctor::Args),
    Completions(manual::Completions),
    Manual(manual::Manual),
}

pub fn main() -> ExitCode {
    let Cli { dirs, command } = Cli::parse();
    let outcome = match command {
        Command::Run(args) => args.execute(&dirs),
        Command::Validate(args) => args.execute(),
        Command::Status(args) => args.execute(&dirs),
        Command::Top(args) => args.execute(&dirs),
        Command::Events(args) => args.execute(&dirs),
        Command::Explain(args) => args.execute(&dirs),
        Command::Probe(args) => args.execute(&dirs),
        Command::Reload(args) => args.execute(&dirs),
        Command::Apply(args) => args.execute(&dirs),
        Command::Delete(args) => args.execute(&dirs),
        Command::Drain(args) => args.execute(&dirs, "/v1/drain"),
        Command::Undrain(args) => args.execute(&dirs, "/v1/undrain"),
        Command::Cleanup(args) => args.execute(&dirs),
        Command::Doctor(args) => args.execute(&dirs),
        Command::Completions(args) => args.execute(),
        Command::Manual(args) => args.execute(),
    };
    let Err(error) = outcome else {
        return ExitCode::SUCCESS;
    };
    let summary = format!("{BAD}error{BAD:#}: {}", printable(format!("{error:#}")));
    let refusal = error.downcast_ref::<Failure>();
    let details = refusal.and_then(|refusal| refusal.body.details.as_ref());
    let (message, code) = match (error.downcast_ref::<ConfigErrors>(), details) {
        (Some(errors), _) => (errors.styled(), BAD_CONFIG.into()),
        (_, Some(errors)) => (errors.styled() + "\n\n" + &summary, BAD_CONFIG.into()),
        _ if refusal.is_some_and(|it| it.status == StatusCode::BAD_REQUEST) => {
            (summary, BAD_CONFIG.into())
        }
        _ => (summary, ExitCode::FAILURE),
    };
    // With standard error gone, the exit status is all that can be said.
    let _ = writeln!(anstream::stderr(), "{message}");
    code
}

/// Writes to standard output, where styles are kept only for a terminal that wants them. A reader
/// that has seen enough, as `head` does, is no failure.
fn print(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> anyhow::Result<()> {
    write_out(write).map(drop)
}

/// As [`print`], and says whether anyone still reads.
fn write_out(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> anyhow::Result<bool> {
    let mut out = BufWriter::with_capacity(1 << 16, anstream::stdout().lock());
    match write(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(anyhow::Error::new(error).context("cannot write the output"))
        }
        written => Ok(written.is_ok()),
    }
}

/// Prints one item of a stream, as a line of `json` or by `write`, and says whether to go on.
fn print_more(
    json: bool,
    item: &impl Serialize,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> anyhow::Result<bool> {
    write_out(|out| match json {
        true => writeln!(out, "{}", serde_json::to_string(item)?),
        false => write(out),
    })
}

fn print_json(value: &impl Serialize) -> anyhow::Result<()> {
    print(|out| {
        serde_json::to_writer_pretty(&mut *out, value)?;
        writeln!(out)
    })
}

/// `1 pool`, `2 pools`.
fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
