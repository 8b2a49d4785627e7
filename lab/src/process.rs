//! Child processes: short commands, and daemons that write to a log.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use crate::wait::{WAIT_TIMEOUT, wait_for};

/// A long-running program in a lab. Dropping it kills it.
pub struct Process {
    child: Child,
    log: PathBuf,
}

impl Process {
    /// Starts `command`, appending all that it prints to `log`.
    pub(crate) fn start(command: &mut Command, log: &Path) -> Result<Self> {
        let file = File::options().create(true).append(true).open(log);
        let file = file.with_context(|| format!("cannot open {}", log.display()))?;
        command
            .stdin(Stdio::null())
            .stdout(file.try_clone()?)
            .stderr(file);
        Ok(Self {
            child: spawn(command)?,
            log: log.to_owned(),
        })
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        kill_process(Pid::from_child(&self.child), signal)
            .with_context(|| format!("cannot signal process {}", self.pid()))
    }

    /// Signals it and the processes that it has started.
    pub(crate) fn signal_group(&self, signal: Signal) -> Result<()> {
        kill_process_group(Pid::from_child(&self.child), signal)
            .with_context(|| format!("cannot signal process group {}", self.pid()))
    }

    /// Whether it has a handler for `signal`, and does not block it.
    pub(crate) fn handles(&self, signal: Signal) -> Result<bool> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid()))?;
        let is_in = |set: &str| {
            let mask = status.lines().find_map(|line| line.strip_prefix(set));
            let mask = mask.with_context(|| format!("its status lacks {set}"))?;
            anyhow::Ok(u64::from_str_radix(mask.trim(), 16)? & 1 << (signal.as_raw() - 1) != 0)
        };
        Ok(is_in("SigCgt:")? && !is_in("SigBlk:")?)
    }

    /// Freezes it, or lets it go on.
    pub fn pause(&self, on: bool) -> Result<()> {
        self.signal(if on { Signal::STOP } else { Signal::CONT })
    }

    /// How the process ended, or `None` while it runs.
    pub fn exit_status(&mut self) -> Result<Option<ExitStatus>> {
        Ok(self.child.try_wait()?)
    }

    /// Waits for the process to end by itself.
    pub fn wait(&mut self) -> Result<ExitStatus> {
        let what = format!("the writer of {} to exit", self.log.display());
        wait_for(&what, WAIT_TIMEOUT, || {
            self.exit_status()?.context("it is still running")
        })
    }

    /// Sends `signal` unless the process has ended already, and waits for its end.
    pub fn end(&mut self, signal: Signal) -> Result<ExitStatus> {
        if self.exit_status()?.is_none() {
            self.signal(signal)?;
        }
        self.wait()
    }

    pub fn log(&self) -> String {
        read_log(&self.log)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub(crate) fn read_log(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

fn spawn(command: &mut Command) -> Result<Child> {
    // In its own group a child does not see Ctrl-C, so the lab is taken down in order.
    command.process_group(0).spawn().with_context(|| {
        let program = command.get_program().display();
        format!("cannot run {program}; scripts/install-deps installs what the lab needs")
    })
}

/// Runs `command` with `input`, and returns its output. Any exit status but 0 is an error.
pub(crate) fn run(command: &mut Command, input: &str) -> Result<String> {
    command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut child = spawn(command)?;
    let mut stdin = child.stdin.take().context("the child has no input")?;
    let output = std::thread::scope(|scope| {
        // A child that stops reading says why in its exit status.
        scope.spawn(move || stdin.write_all(input.as_bytes()));
        child.wait_with_output()
    })?;
    let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
    ensure!(
        output.status.success(),
        "{command:?} failed ({}): {}{stdout}{}",
        output.status,
        String::from_utf8_lossy(&output.stderr),
        input
            .lines()
            .take(40)
            .flat_map(|line| ["\n  < ", line])
            .collect::<String>(),
    );
    Ok(stdout)
}
