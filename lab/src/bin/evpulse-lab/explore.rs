//! `up`, `exec` and `down`: a lab that stays, for a person to explore.

use std::env;
use std::ffi::OsString;
use std::fs::File;
use std::io::{Write, read_to_string};
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail};
use evpulse_lab::{Daemon, Family, Lab, Running};

use crate::setup::{BALANCER, DemoSetup, frontend};

/// Starts this program again to [`hold`] the lab, since listeners need a process to live in.
pub fn up() -> Result<()> {
    let mut holder = Command::new(env::current_exe()?)
        .args(env::args_os().skip(1))
        .arg("--hold")
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .spawn()?;
    let welcome = read_to_string(holder.stdout.take().context("the holder has no output")?)?;
    if welcome.is_empty() {
        holder.wait()?;
        bail!("the lab did not come up");
    }
    print!("{welcome}");
    Ok(())
}

/// Builds the lab, tells `up` by closing its output, and owns the lab until a signal ends both.
pub fn hold(name: &str, with_evpulse: bool) -> Result<()> {
    let lab = Lab::builder().name(name).build()?;
    let setup = DemoSetup::add_to(&lab)?;
    let daemon = with_evpulse
        .then(|| start_evpulse(&lab, &setup))
        .transpose()?;

    // Up to here, Ctrl-C on `up` reaches this process too.
    rustix::process::setsid()?;
    println!("The lab is up.\n\n{}", setup.describe());
    if let Some(daemon) = &daemon {
        println!(
            "evpulse runs on hv{BALANCER} and balances {} for client1.",
            frontend(Family::V4)
        );
        println!("  config  {}", daemon.config_path().display());
        println!("  log     {}\n", daemon.log_path().display());
    }
    let program = env::args().next().unwrap_or_default();
    let first = if with_evpulse {
        "evpulse status"
    } else {
        "ip -brief address"
    };
    println!("As root, try:");
    println!("  {program} exec --name {name} hv{BALANCER} -- {first}");
    println!("  {program} exec --name {name} hv3 -- bridge fdb show dynamic");
    println!("  {program} down --name {name}");

    std::io::stdout().flush()?;
    let nowhere = File::create("/dev/null")?;
    rustix::stdio::dup2_stderr(&nowhere)?;
    rustix::stdio::dup2_stdout(&nowhere)?;
    loop {
        std::thread::park();
    }
}

fn start_evpulse(lab: &Lab, setup: &DemoSetup) -> Result<Daemon> {
    let host = lab.host(BALANCER);
    let daemon = host.start_daemon(&setup.config())?;
    daemon.wait_all_up()?;
    symlink(daemon.run_dir(), host.netns().path("run"))?;
    symlink(daemon.state_dir(), host.netns().path("state"))?;
    Ok(daemon)
}

/// Becomes `command`, with evpulse on its path and pointed at the host's own directories.
pub fn exec(name: &str, host: &str, command: &[OsString]) -> Result<()> {
    let lab = Running::find(name)?
        .with_context(|| format!("the lab {name:?} is not up; `evpulse-lab up` starts it"))?;
    let netns = lab.netns(host)?;
    let mut command = match command {
        [] => netns.command(env::var_os("SHELL").unwrap_or("sh".into())),
        [program, args @ ..] => {
            let mut command = netns.command(program);
            command.args(args);
            command
        }
    };
    let binaries = evpulse_lab::evpulse_binary()
        .ok()
        .and_then(|path| Some(path.parent()?.to_owned()));
    let path = env::var_os("PATH").unwrap_or_default();
    command.env(
        "PATH",
        env::join_paths(binaries.into_iter().chain(env::split_paths(&path)))?,
    );
    command.env("EVPULSE_RUN_DIR", netns.path("run"));
    command.env("EVPULSE_STATE_DIR", netns.path("state"));
    Err(command.exec()).context("cannot run ip")
}

pub fn down(name: &str) -> Result<()> {
    match Running::find(name)? {
        Some(lab) => {
            lab.stop()?;
            println!("The lab is gone.");
        }
        None => println!("The lab {name:?} is not up."),
    }
    Ok(())
}
