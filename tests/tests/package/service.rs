//! The package, installed by dpkg and run by a real systemd. `boot` says how that is contained.

use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use anyhow::{Context, Result, ensure};
use evpulse_lab::{Process, Signal, WAIT_TIMEOUT, wait_for, wait_until};

use crate::{FRONTEND, Site};

const CONFIG: &str = "/etc/evpulse/evpulse.toml";

struct Machine {
    boot: Process,
    systemd: u32,
}

impl Machine {
    fn boot(site: &Site) -> Result<Self> {
        std::env::var_os("EVPULSE_DEB").context("set EVPULSE_DEB to the package")?;
        let host = site.lab.host(1).netns();
        // `ip netns exec` would hide the control groups.
        let mut command = Command::new("nsenter");
        command.arg(format!("--net=/run/netns/{}", host.name()));
        command.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/package/boot"));
        let boot = host.spawn("boot", command.arg(host.path("machine")))?;
        let mut machine = Self { boot, systemd: 0 };
        machine.systemd = wait_for("systemd's process id", WAIT_TIMEOUT, || {
            let log = machine.boot.log();
            let pid = log.lines().find_map(|line| line.parse().ok());
            pid.with_context(|| format!("the log has: {log}"))
        })?;
        machine.wait("systemctl is-active systemd-journald")?;
        Ok(machine)
    }

    fn run(&self, script: &str) -> Result<String> {
        let output = Command::new("nsenter")
            .args(["--all", "--target", &self.systemd.to_string()])
            .args(["sh", "-ec", script])
            .env_clear()
            .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")
            .output()?;
        let [out, err] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
        ensure!(output.status.success(), "`{script}` failed: {out}{err}");
        Ok(out.trim().to_owned())
    }

    fn wait(&self, script: &str) -> Result<String> {
        wait_for(script, WAIT_TIMEOUT, || self.run(script))
    }

    fn daemon(&self) -> Result<String> {
        self.run("systemctl is-active --quiet evpulse; systemctl show -P MainPID evpulse")
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        let evidence = "journalctl -n 60; ip neighbour show nud all; bridge link; bridge fdb";
        println!("{}", self.run(evidence).unwrap_or_default());
        let _ = self.boot.end(Signal::TERM);
    }
}

/// Runs `script`, which must replace the daemon, while a client makes requests that must not fail.
fn replace_under_traffic(site: &Site, machine: &Machine, script: &str) -> Result<()> {
    let (before, done) = (machine.daemon()?, AtomicBool::new(false));
    thread::scope(|scope| {
        let traffic = scope.spawn(|| {
            let mut made = 0;
            while !done.load(Relaxed) {
                site.client.request(FRONTEND)?;
                made += 1;
                thread::sleep(std::time::Duration::from_millis(2));
            }
            anyhow::Ok(made)
        });
        let replaced = machine.run(script).and_then(|_| {
            machine.wait("test $(evpulse status | grep -c ' up  *ok ') = 2")?;
            machine.daemon()
        });
        done.store(true, Relaxed);
        let made = traffic.join().expect("the client does not panic");
        let made = made.with_context(|| format!("a request failed during `{script}`"))?;
        ensure!(replaced? != before && made > 0, "`{script}` showed nothing");
        println!("`{script}`: {made} requests, and none failed");
        Ok(())
    })
}

/// The binary's panic messages name most of the crates in it. Each must have its licence shown.
fn check_notices(machine: &Machine) -> Result<()> {
    let paths = machine.run("grep -aoE 'registry/src/[^/]+/[^/]+' /usr/bin/evpulse | sort -u")?;
    let notices = machine.run("cat /usr/share/doc/evpulse/copyright")?;
    for name in paths.lines().filter_map(|path| path.rsplit('/').next()) {
        let heading = format!("\n=== {name}\n\nLicence: ");
        ensure!(notices.contains(&heading), "no notice for {name}");
    }
    ensure!(paths.contains("/tokio-"), "the binary names only {paths}");
    ensure!(notices.contains("Tokio Contributors"), "no texts came");
    Ok(())
}

#[test]
#[ignore = "needs the package: `make test-install` builds it and runs this"]
fn the_package_serves_from_installation_to_removal() -> Result<()> {
    let site = Site::new()?;
    let machine = Machine::boot(&site)?;
    machine.run("dpkg --install /run/evpulse.deb; systemctl is-enabled evpulse")?;
    let complaints = machine.run("systemd-analyze verify --man=no evpulse.service 2>&1")?;
    ensure!(complaints.is_empty(), "{complaints}");
    check_notices(&machine)?;
    let first = machine.daemon()?;
    ensure!(machine.run(&format!("stat -c %U /proc/{first}"))? == "evpulse");

    machine.run(&format!("echo nonsense >{CONFIG}"))?;
    ensure!(machine.run("systemctl reload evpulse").is_err());
    machine.run("dpkg --install /run/evpulse.deb")?;
    ensure!(machine.daemon()? == first, "a bad config ended the daemon");
    machine.run(&format!("cat >{CONFIG} <<END\n{}END", site.config()))?;
    machine.run("systemctl reload evpulse")?;
    site.fail_and_heal()?;
    println!("{}", machine.run("evpulse doctor")?);

    replace_under_traffic(&site, &machine, "systemctl restart evpulse")?;
    replace_under_traffic(&site, &machine, "dpkg --install /run/evpulse.deb")?;

    let (running, state) = (machine.daemon()?, "/var/lib/evpulse/objects.json");
    for (harm, repair) in [
        (format!("chmod 600 {CONFIG}"), format!("chmod 644 {CONFIG}")),
        (format!("echo damage >{state}"), format!("rm {state}")),
    ] {
        machine.run(&format!(
            "{harm}; dpkg --install /run/evpulse.deb; {repair}"
        ))?;
        ensure!(machine.daemon()? == running, "`{harm}` ended the daemon");
    }

    let frozen = machine.daemon()?;
    machine.run(&format!("kill -STOP {frozen}"))?;
    wait_until(
        "the watchdog to replace a frozen daemon",
        WAIT_TIMEOUT,
        || Ok(machine.daemon()? != frozen),
    )?;
    site.wait_served_by(&["b12", "b13"])?;

    machine.run("systemctl stop evpulse")?;
    ensure!(site.has_filter()?, "the filter was not pinned");
    site.client.request(FRONTEND)?;
    machine.run("systemctl start evpulse; dpkg --purge evpulse")?;
    ensure!(!site.has_filter()?, "the filter was left");
    let left = machine.run(
        "ip -br link; nft list tables; ls /run /etc /var/lib /sys/fs/bpf; ls -R /etc/systemd",
    )?;
    let left: Vec<_> = left.lines().filter(|line| line.contains("evp")).collect();
    ensure!(left == ["evpulse.deb"], "{left:?}");
    Ok(())
}
