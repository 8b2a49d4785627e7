//! `evpulse doctor` on hosts that have something wrong with them.

mod frr;
mod routed;

use std::process::Command;

use anyhow::{Context, Result, ensure};
use evpulse_lab::{
    Daemon, Family, Lab, Netns, SOURCE_MAC, VNI, WAIT_TIMEOUT, evpulse_binary, tenant_config,
    wait_for,
};
use serde_json::Value;

struct Diagnosis(Vec<Value>);

impl Diagnosis {
    /// Whatever it finds, each fault must have a remedy and the exit status must agree.
    fn of(mut command: Command) -> Result<Self> {
        let output = command.output()?;
        let report: Value = serde_json::from_slice(&output.stdout)
            .with_context(|| String::from_utf8_lossy(&output.stderr).into_owned())?;
        let findings = report["findings"].as_array().context("no findings")?;
        for finding in findings {
            let has_remedy = finding["remedy"].is_string();
            ensure!(has_remedy == (finding["level"] != "ok"), "{finding}");
        }
        let broken = findings.iter().any(|it| it["level"] == "broken");
        ensure!(output.status.code() == Some(broken.into()), "{report:#}");
        Ok(Self(findings.clone()))
    }

    /// With no daemon, after the shell commands `prelude`. Their mounts are private, and they may
    /// end with a program to run the doctor under.
    fn after(host: &Netns, prelude: &str, config: &str) -> Result<Self> {
        let daemon = Daemon::new(host, config)?;
        let mut command = host.command("sh");
        command.args(["-ec", &format!("{prelude} \"$@\""), "sh"]);
        command.arg(evpulse_binary()?).args(["doctor", "--json"]);
        command.arg("--run-dir").arg(daemon.run_dir());
        command.arg("--config").arg(daemon.config_path());
        Self::of(command)
    }

    /// `words` are in the message or the remedy.
    fn find(&self, level: &str, check: &str, words: &str) -> Result<&Value> {
        let mut findings = self.0.iter();
        let found = findings.find(|it| {
            it["level"] == level && it["check"] == check && it.to_string().contains(words)
        });
        found.with_context(|| format!("no {level} {check} with {words:?} in {:#?}", self.0))
    }

    fn has(&self, level: &str, check: &str, words: &str) -> Result<&Self> {
        self.find(level, check, words).map(|_| self)
    }

    /// Asks the running daemon, with no config.
    fn by(daemon: &Daemon) -> Result<Self> {
        Self::of(daemon.command(&["doctor", "--json"]))
    }

    /// Waits until the running daemon's doctor has such a finding, and gives it.
    fn wait(daemon: &Daemon, level: &str, check: &str, words: &str) -> Result<Value> {
        wait_for(&format!("{level} {check}: {words}"), WAIT_TIMEOUT, || {
            Self::by(daemon)?.find(level, check, words).cloned()
        })
    }

    /// Nothing of these checks is a warning or broken.
    fn is_content_with(&self, checks: &[&str]) -> Result<&Self> {
        let mut findings = self.0.iter();
        let alarm = findings.find(|it| {
            checks.iter().any(|&check| it["check"] == check)
                && (it["level"] == "warning" || it["level"] == "broken")
        });
        ensure!(alarm.is_none(), "{alarm:#?}");
        Ok(self)
    }

    fn is_sound(&self) -> Result<&Self> {
        let broken: Vec<_> = self.0.iter().filter(|it| it["level"] == "broken").collect();
        ensure!(broken.is_empty(), "{broken:#?}");
        Ok(self)
    }
}

fn blue() -> String {
    tenant_config("blue", VNI)
}

fn checking() -> String {
    evpulse_lab::config("web", &[([198, 18, 0, 12], 80).into()])
}

fn balancing() -> String {
    let frontend = evpulse_lab::plan::vip(Family::V4, 10);
    checking() + &format!("frontends = [\"{frontend}:80\"]\n[output.nftables]\n")
}

#[test]
fn a_sound_host_passes_with_and_without_a_daemon_and_is_left_as_it_was() -> Result<()> {
    let lab = Lab::simulated_builder()
        .vtep_family(Family::V4)
        .queues(2)
        .build()?;
    lab.add_backend(2, 12)?;
    let host = lab.host(1).netns();
    // A next hop that nothing uses, which a route lookup with privileges would resolve. Its VTEP is
    // not on the flood list, where the host's own multicast would resolve it too.
    host.ip("route add 192.0.2.99 via 198.51.100.1 dev eth0 onlink")?;
    host.bridge("fdb add 02:00:00:00:00:99 dev vx10100 dst 192.0.2.99")?;
    let picture = || host.run("ip link; nft list ruleset; ip neighbour show nud all 198.51.100.1");
    let before = picture()?;
    Diagnosis::after(host, "", &checking())?
        .is_sound()?
        .has("ok", "kernel", "takes the XDP filter")?
        .has("ok", "devices", "vx10100 in br10100, with 4 other VTEPs")?
        .has("ok", "queues", "eth0: 2 receive queues")?;
    assert_eq!(picture()?, before);

    let mut daemon = lab.host(1).start_daemon(&checking())?;
    daemon.wait_all_up()?;
    let diagnose = |daemon: &Daemon| Diagnosis::of(daemon.command(&["doctor", "--json"]));
    diagnose(&daemon)?
        .is_sound()?
        .has("ok", "source", "advertised")?
        .has("ok", "xdp", "eth0 (veth): the filter runs in native mode")?
        .has("ok", "queues", "all bound")?;
    ensure!(
        daemon
            .cli(&["doctor"])?
            .contains("ok       source      tenant blue: advertised")
    );
    Diagnosis::after(host, "", &checking())?
        .has("broken", "devices", "evp10100 exists")?
        .has("warning", "queues", &format!("(pid {})", daemon.pid()?))?;

    daemon.kill()?;
    diagnose(&daemon)?.has("warning", "devices", "evpulse cleanup")?;
    Ok(())
}

#[test]
fn missing_and_misplaced_devices_are_named() -> Result<()> {
    let lab = Lab::simulated_builder().vtep_family(Family::V4).build()?;
    let host = lab.host(1).netns();
    lab.host(1).add_tenants(&[201, 202, 203])?;
    host.ip("link set vx201 nomaster\nlink set br202 down")?;
    host.bridge("fdb append 00:00:00:00:00:00 dev vx10100 dst 198.51.100.9")?;
    host.ip("route add unreachable 198.51.100.9")?;
    let tenants = [200, 201, 202, 203].map(|vni| tenant_config(&format!("t{vni}"), vni));
    let dataplane = "[dataplane]\ninterfaces = [\"eth9\"]\nxdp_mode = \"native\"\n";
    Diagnosis::after(host, "", &(blue() + &tenants.concat() + dataplane))?
        .has("broken", "devices", "no VXLAN device has VNI 200")?
        .has("broken", "devices", "ip link set vx201 master")?
        .has("broken", "devices", "ip link set br202 up")?
        .has("warning", "devices", "vx203 knows no other VTEP")?
        .has("warning", "devices", "route to VTEP 198.51.100.9")?
        .has("broken", "devices", "no interface named eth9")?;
    Ok(())
}

#[test]
fn whoever_holds_the_source_is_named() -> Result<()> {
    let lab = Lab::new()?;
    lab.backend(3, 13).mac(SOURCE_MAC).start()?;
    let holder = format!("is behind VTEP {}", lab.host(3).vtep());
    Diagnosis::after(lab.host(1).netns(), "", &blue())?.has("broken", "source", &holder)?;

    let daemon = lab.host(1).start_daemon(&checking())?;
    daemon.wait_status("a conflict", |it| Ok(it.tenants[0].source == "conflict"))?;
    Diagnosis::of(daemon.command(&["doctor", "--json"]))?.has("broken", "source", &holder)?;
    Ok(())
}

#[test]
fn what_keeps_xdp_away_is_a_fault_only_where_the_config_insists_on_it() -> Result<()> {
    let lab = Lab::simulated()?;
    let host = lab.host(1).netns();
    let with = |keys: &str| Diagnosis::after(host, "", &format!("{}[dataplane]\n{keys}", blue()));
    with("xdp_mode = 'generic'")?.has("warning", "xdp", "slows")?;
    let no_native = with("xdp_mode = 'native'\ninterfaces = ['vx10100']")?;
    if no_native.has("skipped", "xdp", "before 6.3").is_err() {
        no_native.has(
            "broken",
            "xdp",
            "vx10100 (vxlan): the driver has no native XDP",
        )?;
        with("zero_copy = true")?.has("warning", "xdp", "no zero-copy")?;
    }

    let object = host.path("other.o");
    host.run(&format!(
        "echo '__attribute__((section(\"xdp\"))) int firewall(void *frame) {{ return 2; }}' |
            clang -O2 -target bpf -c -x c -o {0} -
        ip link set eth0 xdpdrv object {0} section xdp",
        object.display()
    ))?;
    with("")?.is_sound()?.has("warning", "xdp", "firewall")?;
    with("xdp_mode = 'native'")?.has("broken", "xdp", "firewall")?;
    with("xdp_mode = 'off'")?.has("ok", "xdp", "off")?;
    Ok(())
}

#[test]
fn a_config_that_the_daemon_has_yet_to_load_has_its_output_checked() -> Result<()> {
    let lab = Lab::simulated()?;
    let daemon = lab.host(1).start_daemon("version = 1")?;
    daemon.write_config(&balancing())?;
    let diagnose = || {
        let mut command = daemon.command(&["doctor", "--json", "--config"]);
        command.arg(daemon.config_path());
        Diagnosis::of(command)
    };
    diagnose()?
        .has("ok", "outputs", "nft works")?
        .has("warning", "outputs", "an SVI")?;

    // What the daemon says is not said twice.
    daemon.cli(&["reload"])?;
    let findings = wait_for("the daemon's own warning", WAIT_TIMEOUT, || {
        Ok(diagnose()?.has("warning", "daemon", "an SVI")?.0.clone())
    })?;
    let said = findings
        .iter()
        .filter(|it| it.to_string().contains("an SVI"));
    ensure!(said.count() == 1, "{findings:#?}");
    Ok(())
}

#[test]
fn what_the_host_lacks_is_named() -> Result<()> {
    let lab = Lab::simulated()?;
    let host = lab.host(1).netns();
    let config = balancing();
    let after = |prelude: &str| Diagnosis::after(host, prelude, &config);
    after("setpriv --bounding-set -all")?.has("broken", "privileges", "CAP_NET_ADMIN")?;
    after("setpriv --bounding-set -sys_admin,-perfmon")?
        .is_sound()?
        .has("warning", "privileges", "lacks CAP_PERFMON")?;
    after("mount -t tmpfs tmpfs /dev/net; mount --bind /bin/false $(command -v nft);")?
        .has("broken", "kernel", "modprobe tun")?
        .has("warning", "kernel", "mount -t bpf")?
        .has("broken", "outputs", "nft failed")?
        .has("warning", "outputs", "an SVI")?;

    // The entries are real. The limit is the whole machine's, so the doctor is shown another.
    host.nft("table ip t { chain c { type filter hook output priority 0; ct state new; }; }")?;
    host.run("bash -c 'for port in {1..400}; do echo >/dev/udp/127.0.0.1/$port; done'")?;
    let limited = |percent: u32| {
        after(&format!(
            "cd /proc/sys/net/netfilter; mount -t tmpfs tmpfs /mnt
            echo $(($(cat nf_conntrack_count) * 100 / {percent})) >/mnt/max
            mount --bind /mnt/max nf_conntrack_max;"
        ))
    };
    limited(85)?.has("warning", "conntrack", "raise")?;
    limited(100)?.has("broken", "conntrack", "raise")?;

    host.sysctl(&[("bridge/bridge-nf-call-iptables", "1")])?;
    after("")?.has("warning", "conntrack", "bridge-nf-call-iptables=0")?;
    Ok(())
}
