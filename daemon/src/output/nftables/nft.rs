//! Runs the `nft` program.

use std::fs::File;
use std::io::{ErrorKind, Seek, Write};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{MemfdFlags, memfd_create};

/// An unprivileged user's `PATH` often lacks the `sbin` folders.
const PROGRAMS: [&str; 3] = ["nft", "/usr/sbin/nft", "/sbin/nft"];

/// Runs `script` as one transaction.
pub fn run(script: &str) -> Result<()> {
    // Not a pipe: if we were killed while filling one, nft would commit the part it had read.
    let mut file = File::from(memfd_create("evpulse.nft", MemfdFlags::CLOEXEC)?);
    file.write_all(script.as_bytes())?;
    file.rewind()?;
    for program in PROGRAMS {
        let mut command = Command::new(program);
        let output = match command.args(["-f", "-"]).stdin(file.try_clone()?).output() {
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            result => result.with_context(|| format!("cannot run {program}"))?,
        };
        let complaint = String::from_utf8_lossy(&output.stderr);
        let complaint: Vec<_> = complaint.lines().take(2).map(str::trim).collect();
        ensure!(
            output.status.success(),
            "nft failed ({}): {}",
            output.status,
            complaint.join(": ")
        );
        return Ok(());
    }
    bail!("the nft program is not in PATH, /usr/sbin or /sbin; install the nftables package")
}
