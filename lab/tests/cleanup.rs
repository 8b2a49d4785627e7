//! However a lab ends, it leaves no namespace, process or file behind.

use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::process::{Command, Output};

use anyhow::{Context, Result, ensure};
use evpulse_lab::{Lab, Signal, WAIT_TIMEOUT, wait_for};
use rustix::process::{Pid, kill_process};

/// What is left of the lab `name`. Every routing daemon has the lab's folder among its arguments.
fn remains(name: &str) -> Result<Vec<String>> {
    let dir = format!("/run/evpulse-lab/{name}/");
    let mut found = Vec::from_iter(Path::new(&dir).exists().then(|| dir.clone()));
    let namespaces = String::from_utf8(Command::new("ip").arg("netns").output()?.stdout)?;
    let prefix = format!("evl-{name}-");
    found.extend(
        namespaces
            .lines()
            .filter(|line| line.starts_with(&prefix))
            .map(str::to_owned),
    );
    let processes = fs::read_dir("/proc")?.flatten();
    let commands =
        processes.filter_map(|entry| fs::read_to_string(entry.path().join("cmdline")).ok());
    found.extend(commands.filter(|command| command.contains(&dir)));
    Ok(found)
}

fn wait_gone(name: &str) -> Result<()> {
    wait_for("the lab to be gone", WAIT_TIMEOUT, || {
        let left = remains(name)?;
        ensure!(left.is_empty(), "these are left: {left:#?}");
        Ok(())
    })
}

/// A lab that `evpulse-lab up` made.
struct Detached(String);

impl Detached {
    fn up() -> Result<Self> {
        let lab = Self(format!("t{:08x}", fastrand::u32(..)));
        let output = lab.cli(&["up", "--no-evpulse"])?;
        ensure!(output.status.success(), "{output:?}");
        ensure!(
            remains(&lab.0)?.len() > 10,
            "its namespaces and daemons are not seen"
        );
        Ok(lab)
    }

    fn cli(&self, args: &[&str]) -> Result<Output> {
        let mut command = Command::new(env!("CARGO_BIN_EXE_evpulse-lab"));
        Ok(command.env("EVPULSE_LAB", &self.0).args(args).output()?)
    }

    fn owner_file(&self) -> String {
        format!("/run/evpulse-lab/{}/owner", self.0)
    }

    fn owner(&self) -> Result<Pid> {
        Pid::from_raw(fs::read_to_string(self.owner_file())?.parse()?).context("no owner")
    }
}

impl Drop for Detached {
    fn drop(&mut self) {
        let _ = self.cli(&["down"]);
    }
}

#[test]
fn a_panic_removes_the_lab_and_keeps_its_logs() -> Result<()> {
    let lab = Lab::new()?;
    let name = lab.name().to_owned();
    lab.add_backend(2, 12)?;
    let netns = lab.host(1).netns();
    let mut stray = netns.spawn(
        "stray",
        netns
            .command("sh")
            .args(["-c", "echo clue; exec sleep 600"]),
    )?;
    evpulse_lab::wait_until("its output", WAIT_TIMEOUT, || Ok(stray.log() == "clue\n"))?;

    let outcome = catch_unwind(AssertUnwindSafe(move || {
        let _owned = lab;
        panic!("on purpose");
    }));
    assert!(outcome.is_err());
    assert!(!stray.wait()?.success());
    let kept = "/run/evpulse-lab/logs/a_panic_removes_the_lab_and_keeps_its_logs/hv1-stray.log";
    assert_eq!(fs::read_to_string(kept)?, "clue\n");
    wait_gone(&name)
}

#[test]
fn ctrl_c_removes_the_lab() -> Result<()> {
    let lab = Detached::up()?;
    let owner = lab.owner()?;
    // With this file gone, no other test's sweep can do the owner's work.
    fs::remove_file(lab.owner_file())?;
    kill_process(owner, Signal::INT)?;
    wait_gone(&lab.0)
}

#[test]
fn a_sweep_removes_the_lab_of_a_killed_owner() -> Result<()> {
    let lab = Detached::up()?;
    kill_process(lab.owner()?, Signal::KILL)?;
    evpulse_lab::wait_until("a sweep to remove it", WAIT_TIMEOUT, || {
        evpulse_lab::sweep()?;
        Ok(remains(&lab.0)?.is_empty())
    })
}

#[test]
fn a_lab_from_up_serves_until_down() -> Result<()> {
    let lab = Detached::up()?;
    evpulse_lab::sweep()?;
    let ask = "exec 3<>/dev/tcp/198.18.0.13/80; echo >&3; head -n 1 <&3; exit 7";
    let output = lab.cli(&["exec", "b12", "--", "bash", "-c", ask])?;
    assert_eq!(
        (output.status.code(), &output.stdout[..]),
        (Some(7), &b"b13\n"[..])
    );

    for (args, complaint) in [
        (&["up"][..], "already up"),
        (&["exec", "hv9", "true"], "hv4, spine"),
    ] {
        let output = lab.cli(args)?;
        assert_eq!(output.status.code(), Some(1));
        assert!(
            String::from_utf8(output.stderr)?.contains(complaint),
            "{args:?}"
        );
    }

    assert!(lab.cli(&["down"])?.status.success());
    assert_eq!(remains(&lab.0)?, [""; 0]);
    Ok(())
}
