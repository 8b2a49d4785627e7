//! Runs the `nft` program.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, Write};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

/// An unprivileged user's `PATH` often lacks the `sbin` folders.
const PROGRAMS: [&str; 3] = ["nft", "/usr/sbin/nft", "/sbin/nft"];
const NFT_TIMEOUT: Duration = Duration::from_secs(60);

/// nft ran, and did not take the script.
#[derive(Debug, thiserror::Error)]
#[error("nft failed ({0}): {1}")]
pub struct Refused(ExitStatus, String);

fn memory_file() -> io::Result<File> {
    Ok(memfd_create("evpulse.nft", MemfdFlags::CLOEXEC)?.into())
}

/// Runs `script` as one transaction.
pub fn run(script: &str) -> Result<()> {
    // Not a pipe: if we were killed while filling one, nft would commit the part it had read.
    let (mut input, mut errors) = (memory_file()?, memory_file()?);
    input.write_all(script.as_bytes())?;
    input.rewind()?;
    for program in PROGRAMS {
        let mut command = Command::new(program);
        command.args(["-f", "-"]).stdin(input.try_clone()?);
        let child = match command
            .stdout(Stdio::null())
            .stderr(errors.try_clone()?)
            .spawn()
        {
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            spawned => spawned.with_context(|| format!("cannot run {program}"))?,
        };
        let status = wait(child)?;
        ensure!(status.code().is_some(), "nft was ended ({status})");
        let mut complaint = Vec::new();
        errors.rewind()?;
        errors.read_to_end(&mut complaint)?;
        let complaint = String::from_utf8_lossy(&complaint);
        let complaint: Vec<_> = complaint.lines().take(2).map(str::trim).collect();
        ensure!(status.success(), Refused(status, complaint.join(": ")));
        return Ok(());
    }
    bail!("the nft program is not in PATH, /usr/sbin or /sbin; install the nftables package")
}

fn wait(mut child: Child) -> Result<ExitStatus> {
    let ended = pidfd_open(Pid::from_child(&child), PidfdFlags::empty()).and_then(|process| {
        let timeout = NFT_TIMEOUT.try_into().ok();
        rustix::io::retry_on_intr(|| {
            poll(
                &mut [PollFd::new(&process, PollFlags::IN)],
                timeout.as_ref(),
            )
        })
    });
    if ended == Ok(0) {
        child.kill()?;
        child.wait()?;
        bail!("nft did not finish in {NFT_TIMEOUT:?}");
    }
    Ok(child.wait()?)
}
