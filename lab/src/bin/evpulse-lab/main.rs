//! The `evpulse-lab` command.

mod demo;
mod explore;
mod setup;

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Parser, Subcommand};
use evpulse_lab::{bench, soak};

/// A four-host BGP EVPN fabric in network namespaces, to try evpulse on. Needs root.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Show evpulse at work, then clean up
    Demo,
    /// Bring up the demo's fabric, backends and evpulse, and leave them running
    Up(Up),
    /// Run a command in a host, a backend, the client or the spine
    Exec {
        #[command(flatten)]
        lab: Which,
        /// hv1 to hv4, b11 to b14, client1 or spine
        host: String,
        /// The command and its arguments [default: a shell]
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<OsString>,
    },
    /// Remove the lab that `up` left, and any whose owner has died
    Down(Which),
    /// Measure evpulse beside HAProxy
    Bench(bench::Options),
    /// Write the benchmark's results into the docs and the README; needs no root
    BenchDocs(bench::docs::Options),
    /// Compare evpulse with the true state of the backends, under seeded faults
    Soak(soak::Options),
}

#[derive(Args)]
struct Which {
    /// The lab's name, to have several up at once
    #[arg(long, env = "EVPULSE_LAB", default_value = "lab")]
    name: String,
}

#[derive(Args)]
struct Up {
    #[command(flatten)]
    lab: Which,
    /// Do not start evpulse
    #[arg(long)]
    no_evpulse: bool,
    /// Be the background process that owns the lab
    #[arg(long, hide = true)]
    hold: bool,
}

fn run(command: Command) -> Result<()> {
    match command {
        Command::Demo => demo::run(),
        Command::Up(up) if up.hold => explore::hold(&up.lab.name, !up.no_evpulse),
        Command::Up(_) => explore::up(),
        Command::Exec { lab, host, command } => explore::exec(&lab.name, &host, &command),
        Command::Down(lab) => explore::down(&lab.name),
        Command::Bench(options) => bench::run(options),
        Command::BenchDocs(options) => bench::docs::run(&options),
        Command::Soak(options) => soak::run(&options),
    }
}

fn main() -> ExitCode {
    match run(Cli::parse().command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
