//! FRR as a node's routing daemon: zebra, bgpd and, on request, bfdd.

use std::collections::BTreeSet;
use std::fs;
use std::io::{Read, Write};
use std::net::IpAddr;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use serde_json::Value;

use super::{AS_NUMBER, MacRoute, Router, RouterSpec, Routing, VrfSpec, frr_vrf};
use crate::lock;
use crate::netns::Netns;
use crate::plan::{self, Family, HOSTS};
use crate::process::{self, Process};
use crate::routed::Prefix;
use crate::uplink::{MAX_UPLINKS, Uplink};
use crate::wait::{WAIT_TIMEOUT, wait_for};

const DAEMONS_DIR: &str = "/usr/lib/frr";
/// Whatever its options say, FRR leaves files in /var/tmp and /var/lib, looks for its siblings in
/// /run/frr, and reads /etc/frr and the schemas in /usr/share.
const WITH_PRIVATE_FOLDERS: &str = r#"
    mkdir -p /run/frr
    mount -n --bind "$1" /run/frr
    mount -n --bind "$2" /usr/share
    mount -n -t tmpfs tmpfs /var/tmp
    mount -n --bind /var/tmp /var/lib
    mount -n --bind /var/tmp /etc/frr
    shift 2
    exec "$@""#;

pub(super) struct Frr {
    dir: PathBuf,
    programs: PathBuf,
    share: PathBuf,
    netns: Netns,
    router_id: IpAddr,
    daemons: Mutex<Vec<FrrProcesses>>,
    /// What each daemon was told after its start, and is told again after a restart.
    added_config: Mutex<Vec<(&'static str, String)>>,
}

struct FrrProcesses {
    name: &'static str,
    command: Command,
    process: Process,
}

impl Frr {
    pub fn start(node: &RouterSpec<'_>) -> Result<Self> {
        let dir = node.netns.path("frr");
        process::run(
            Command::new("install")
                .args(["-d", "-o", "frr", "-g", "frr"])
                .arg(&dir),
            "",
        )
        .context("is FRR installed? scripts/install-deps installs it")?;
        let (programs, share) = folders(node.options.routing)?;
        let frr = Self {
            dir,
            programs,
            share,
            netns: node.netns.clone(),
            router_id: node.router_id(),
            daemons: Mutex::default(),
            added_config: Mutex::default(),
        };
        let mut zebra_config = "";
        if frr.has_mgmtd() {
            // Without mgmtd, zebra tries to reach it a hundred times a second.
            frr.start_daemon(node, "mgmtd", &[], "")?;
        } else if node.options.unnumbered {
            // After a link returns, FRR 8 does not put it back into the kernel's nexthop group.
            zebra_config = "no zebra nexthop kernel enable\n";
        }
        // The netlink buffer holds a burst of many thousands of routes.
        frr.start_daemon(node, "zebra", &["--nl-bufsize", "90000000"], zebra_config)?;
        if node.options.bfd {
            frr.start_daemon(node, "bfdd", &[], "")?;
        }
        frr.start_daemon(node, "bgpd", &[], &bgp_config(node))?;
        Ok(frr)
    }

    fn start_daemon(
        &self,
        node: &RouterSpec<'_>,
        name: &'static str,
        args: &[&str],
        config: &str,
    ) -> Result<()> {
        let config_file = self.dir.join(format!("{name}.conf"));
        fs::write(&config_file, config)?;
        std::os::unix::fs::chown(&config_file, Some(owner_of(&self.dir)?), None)?;

        let mut command = node.netns.command("sh");
        command.args(["-ec", WITH_PRIVATE_FOLDERS, "sh"]);
        command
            .arg(&self.dir)
            .arg(&self.share)
            .arg(self.programs.join(name));
        command.args(["--vty_port", "0", "--limit-fds", "256"]);
        command.args(["--log", "stdout", "--log-level", "warnings"]);
        if name != "mgmtd" {
            command.arg("--config_file").arg(config_file);
        }
        command
            .arg("--pid_file")
            .arg(self.dir.join(format!("{name}.pid")));
        command.arg("--socket").arg(self.dir.join("zserv.api"));
        command.arg("--vty_socket").arg(&self.dir).args(args);
        self.launch(name, command)
    }

    /// Starts a daemon and waits until it answers, since the next one connects to it.
    fn launch(&self, name: &'static str, mut command: Command) -> Result<()> {
        let mut daemon = self.netns.spawn(name, &mut command)?;
        let role = self.netns.role();
        let exit = wait_for(
            &format!("{name} to start on {role}"),
            WAIT_TIMEOUT,
            || match daemon.exit_status()? {
                None => self.vty(name, "").map(|_| None),
                exit => Ok(exit),
            },
        )?;
        ensure!(exit.is_none(), "{name} ended on {role}: {}", daemon.log());
        lock(&self.daemons).push(FrrProcesses {
            name,
            command,
            process: daemon,
        });
        Ok(())
    }

    fn has_mgmtd(&self) -> bool {
        self.programs.join("mgmtd").exists()
    }

    /// The daemon that takes zebra's lines about VRFs.
    fn vrf_daemon(&self) -> &'static str {
        if self.has_mgmtd() { "mgmtd" } else { "zebra" }
    }

    fn configure_daemon(&self, daemon: &'static str, lines: &str) -> Result<()> {
        let lines = format!("configure terminal\n{lines}\nend");
        self.vty(daemon, &lines)?;
        lock(&self.added_config).push((daemon, lines));
        Ok(())
    }

    /// Speaks vtysh's protocol, which is far cheaper than starting vtysh: a command ends with a
    /// zero byte, and its answer with three and a status.
    fn vty(&self, daemon: &str, lines: &str) -> Result<String> {
        let mut socket = UnixStream::connect(self.dir.join(format!("{daemon}.vty")))?;
        socket.set_read_timeout(Some(WAIT_TIMEOUT))?;
        let mut output = String::new();
        for line in std::iter::once("enable").chain(lines.lines()) {
            socket.write_all(format!("{line}\0").as_bytes())?;
            let mut answer = Vec::new();
            let mut chunk = [0; 16384];
            let status = loop {
                let length = socket.read(&mut chunk)?;
                ensure!(length > 0, "{daemon} closed the connection during {line:?}");
                answer.extend_from_slice(&chunk[..length]);
                if let [text @ .., 0, 0, 0, status] = answer.as_slice() {
                    output += &String::from_utf8_lossy(text);
                    break *status;
                }
            };
            ensure!(status == 0, "{daemon} refused {line:?}: {output}");
        }
        Ok(output)
    }
}

impl Router for Frr {
    fn mac_routes(&self) -> Result<Vec<MacRoute>> {
        let json = self.command("show bgp l2vpn evpn route type macip json")?;
        let mut routes = Vec::new();
        collect_routes(&serde_json::from_str(&json)?, &mut routes);
        Ok(routes)
    }

    fn bfd_sessions_up(&self) -> Result<usize> {
        let peers: Vec<Value> = serde_json::from_str(&self.vty("bfdd", "show bfd peers json")?)?;
        Ok(peers.iter().filter(|peer| peer["status"] == "up").count())
    }

    fn unnumbered_links(&self) -> Result<Vec<String>> {
        let families: Value = serde_json::from_str(&self.command("show bgp summary json")?)?;
        let peers = ["ipv4Unicast", "ipv6Unicast"]
            .iter()
            .filter_map(|family| families[family]["peers"].as_object())
            .flatten();
        Ok(peers
            .filter(|(_, peer)| peer["state"] == "Established" && peer["pfxRcd"].as_u64() > Some(0))
            .map(|(name, _)| name.clone())
            .collect())
    }

    /// FRR 8's zebra reads links and addresses on two threads, and drops for good an address
    /// whose link it has not read yet.
    fn wait_interface(&self, name: &str) -> Result<()> {
        let index = (self.netns).run(&format!("cat /sys/class/net/{name}/ifindex"))?;
        let known = format!("index {} metric", index.trim());
        wait_for(&format!("zebra to know {name}"), WAIT_TIMEOUT, || {
            let shown = self.vty("zebra", &format!("show interface {name}"))?;
            ensure!(shown.contains(&known), "{shown}");
            Ok(())
        })
    }

    fn pause(&self, on: bool) -> Result<()> {
        (lock(&self.daemons).iter()).try_for_each(|daemon| daemon.process.pause(on))
    }

    fn restart(&self) -> Result<()> {
        let mut daemons = std::mem::take(&mut *lock(&self.daemons));
        for daemon in daemons.iter_mut().rev() {
            daemon.process.end(Signal::TERM)?;
        }
        (daemons.into_iter()).try_for_each(|daemon| self.launch(daemon.name, daemon.command))?;
        let added = lock(&self.added_config);
        (added.iter()).try_for_each(|(daemon, lines)| self.vty(daemon, lines).map(drop))
    }

    fn configure(&self, lines: &str) -> Result<()> {
        let Some((vrfs, bgp)) = lines.rsplit_once("exit-vrf") else {
            return self.configure_daemon("bgpd", lines);
        };
        self.configure_daemon(self.vrf_daemon(), &format!("{vrfs}exit-vrf"))?;
        self.configure_daemon("bgpd", bgp)
    }

    fn add_vrf(&self, vrf: &VrfSpec) -> Result<()> {
        if let Some(device) = &vrf.device {
            self.wait_interface(device)?;
        }
        self.configure_daemon(self.vrf_daemon(), &frr_vrf::l3vni(vrf))?;
        wait_for("zebra to have the L3VNI", WAIT_TIMEOUT, || {
            let shown = self.vty("zebra", &format!("show evpn vni {}", vrf.l3vni))?;
            ensure!(shown.contains("Type: L3"), "{shown}");
            Ok(())
        })?;
        self.configure_daemon("bgpd", &frr_vrf::instance(vrf, self.router_id))
    }

    fn redistribute(&self, vrf: &VrfSpec, on: bool) -> Result<()> {
        self.configure_daemon("bgpd", &frr_vrf::redistribute(vrf, on))
    }

    fn advertise(&self, vrf: &VrfSpec, prefix: Prefix, on: bool) -> Result<()> {
        self.configure_daemon("bgpd", &frr_vrf::network(vrf, prefix, on))
    }

    fn command(&self, lines: &str) -> Result<String> {
        self.vty("bgpd", lines)
    }
}

/// Where the daemons are, and their /usr/share.
fn folders(routing: Routing) -> Result<(PathBuf, PathBuf)> {
    if routing != Routing::Frr10 {
        return Ok((DAEMONS_DIR.into(), "/usr/share".into()));
    }
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/sid");
    let dir = process::run(Command::new(script).arg("frr"), "")?;
    let dir = Path::new(dir.trim());
    Ok((dir.join("bin"), dir.join("root/usr/share")))
}

fn owner_of(path: &Path) -> Result<u32> {
    Ok(std::os::unix::fs::MetadataExt::uid(&fs::metadata(path)?))
}

/// Finds the paths at any depth, since their nesting differs between FRR's versions.
fn collect_routes(json: &Value, routes: &mut Vec<MacRoute>) {
    let ip = |value: &Value| value.as_str()?.parse().ok();
    if let (Some(mac), Some(vtep)) = (json["mac"].as_str(), ip(&json["nexthops"][0]["ip"])) {
        routes.push(MacRoute {
            mac: mac.to_owned(),
            ip: ip(&json["ip"]),
            vtep,
        });
    }
    let items = json.as_array().into_iter().flatten();
    for child in items.chain(json.as_object().into_iter().flat_map(|map| map.values())) {
        collect_routes(child, routes);
    }
}

fn bgp_config(node: &RouterSpec<'_>) -> String {
    let mut lines = vec![
        format!("router bgp {AS_NUMBER}"),
        format!(" bgp router-id {}", node.router_id()),
        " no bgp default ipv4-unicast".into(),
        " coalesce-time 0".into(),
        " neighbor fabric peer-group".into(),
        " neighbor fabric remote-as internal".into(),
        format!(" neighbor fabric update-source {}", node.loopback()),
        " neighbor fabric timers connect 1".into(),
        timers(node, "fabric"),
    ];
    if node.is_spine() {
        lines.push(" neighbor fabric passive".into());
    }
    if node.options.bfd {
        lines.push(" neighbor fabric bfd".into());
    }
    lines.extend(
        node.peers()
            .map(|peer| format!(" neighbor {peer} peer-group fabric")),
    );
    if node.options.unnumbered {
        lines.extend(unnumbered_underlay(node));
    }
    lines.push(" address-family l2vpn evpn\n  neighbor fabric activate".into());
    lines.push(if node.is_spine() {
        "  neighbor fabric route-reflector-client".into()
    } else {
        // Tests move a MAC far more often than the detection allows.
        "  advertise-all-vni\n  no dup-addr-detection".into()
    });
    match node.options.routed {
        _ if node.is_spine() => {}
        Some(_) => lines.insert(0, frr_vrf::route_maps()),
        None => lines.push("  advertise-svi-ip".into()),
    }
    lines.join("\n") + "\n exit-address-family\nexit\n"
}

/// The hold time is long, so that without BFD a dead host's routes outlast any test.
///
/// FRR 10's writer misses an update that is queued just as it finds the queue empty. The update
/// then waits for the next message, so keepalives are frequent there.
fn timers(node: &RouterSpec<'_>, group: &str) -> String {
    let keepalive = match node.options.routing {
        Routing::Frr10 => 1,
        Routing::Frr | Routing::ZebraRs => 600,
    };
    format!(" neighbor {group} timers {keepalive} 1800")
}

/// A session on every link that the node may ever have. Each host offers its loopback, and the
/// spine all of them.
fn unnumbered_underlay(node: &RouterSpec<'_>) -> Vec<String> {
    let family = node.options.vtep_family;
    let links = |host| {
        (0..MAX_UPLINKS).map(move |index| Uplink::new(host, index).routed(host, node.options))
    };
    let (unicast, length) = match family {
        Family::V4 => ("ipv4 unicast", 32),
        Family::V6 => ("ipv6 unicast", 128),
    };
    let (network, interfaces): (_, BTreeSet<_>) = if node.is_spine() {
        let ports = (1..=HOSTS).flat_map(links).map(|link| link.spine_port);
        (plan::loopbacks(family).to_owned(), ports.collect())
    } else {
        let names = links(node.number).map(|link| link.name);
        (format!("{}/{length}", node.loopback()), names.collect())
    };
    let mut lines = vec![
        " no bgp network import-check".into(),
        " neighbor links peer-group".into(),
        " neighbor links remote-as internal".into(),
        " neighbor links timers connect 1".into(),
        timers(node, "links"),
    ];
    if node.is_spine() {
        // Only one end connects, so that no collision of connections can reset a session.
        lines.push(" neighbor links passive".into());
    }
    lines.extend(
        interfaces
            .iter()
            .map(|name| format!(" neighbor {name} interface peer-group links")),
    );
    lines.push(format!(" address-family {unicast}\n  network {network}\n  neighbor links activate\n exit-address-family"));
    lines
}
