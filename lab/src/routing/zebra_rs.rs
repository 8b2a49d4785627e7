//! The user's zebra-rs as a node's routing daemon.

use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{AS_NUMBER, MacRoute, Router, RouterSpec};
use crate::netns::Netns;
use crate::options::Options;
use crate::process::{self, Process};
use crate::wait::{WAIT_TIMEOUT, wait_for};

pub(super) struct ZebraRs {
    netns: Netns,
    vtyctl: PathBuf,
    vtep: IpAddr,
    options: Options,
    daemon: Process,
}

/// A row of `show bgp evpn`.
#[derive(Deserialize)]
struct BgpRoute {
    prefix: String,
    next_hop: String,
}

impl ZebraRs {
    pub fn start(node: &RouterSpec<'_>) -> Result<Self> {
        let (program, vtyctl) = (find("zebra-rs")?, find("vtyctl")?);
        let config_file = node.netns.path("zebra-rs.conf");
        fs::write(&config_file, config(node))?;

        let mut command = node.netns.command(&program);
        command.arg("--config-file").arg(config_file);
        // Where this folder is absent, zebra-rs looks where its package puts the schemas.
        command.arg("--yang-path");
        command.arg(program.with_file_name("yang"));
        command.env("RUST_LOG", "error").env("NO_COLOR", "1");
        let mut daemon = node.netns.spawn("zebra-rs", &mut command)?;

        let role = node.netns.role();
        let exit = wait_for(
            &format!("zebra-rs to start on {role}"),
            WAIT_TIMEOUT,
            || match daemon.exit_status()? {
                None => ask(node.netns, &vtyctl, &["show", "show version"]).map(|_| None),
                exit => Ok(exit),
            },
        )?;
        ensure!(exit.is_none(), "zebra-rs ended on {role}: {}", daemon.log());
        Ok(Self {
            netns: node.netns.clone(),
            vtyctl,
            vtep: node.loopback(),
            options: node.options.clone(),
            daemon,
        })
    }

    fn show<T: DeserializeOwned>(&self, command: &str) -> Result<T> {
        let json = ask(&self.netns, &self.vtyctl, &["show", "--json", command])?;
        serde_json::from_str(&json).with_context(|| format!("zebra-rs answered {json}"))
    }
}

impl Router for ZebraRs {
    fn mac_routes(&self) -> Result<Vec<MacRoute>> {
        let routes: Vec<BgpRoute> = self.show("show bgp evpn")?;
        Ok(routes.iter().filter_map(BgpRoute::mac_route).collect())
    }

    fn bfd_sessions_up(&self) -> Result<usize> {
        let peers: Vec<Value> = self.show("show bfd")?;
        Ok(peers
            .iter()
            .filter(|peer| peer["local_state"] == "Up")
            .count())
    }

    fn command(&self, lines: &str) -> Result<String> {
        let run = |line: &str| {
            if line.starts_with("show") {
                ask(&self.netns, &self.vtyctl, &["show", line])
            } else {
                ask(&self.netns, &self.vtyctl, &["apply", "--command", line])
            }
        };
        lines.lines().map(str::trim).map(run).collect()
    }

    fn pause(&self, on: bool) -> Result<()> {
        self.daemon.pause(on)
    }

    fn relearn(&self) -> Result<()> {
        ask(&self.netns, &self.vtyctl, &["clear", "clear bgp all"]).map(drop)
    }

    fn make_vxlan(&self, name: &str, bridge: &str, vni: u32) -> Result<bool> {
        // Where the kernel can filter VLANs, zebra-rs turns that on and maps VLAN 1 to the VNI,
        // which works only with the `external` device that it makes itself.
        let filter = format!("link set {bridge} type bridge vlan_filtering 1");
        if self.netns.ip(&filter).is_err() {
            return Ok(false);
        }
        let keys = [format!("vni {vni}"), format!("local-address {}", self.vtep)];
        let lines = keys.map(|key| format!("set vxlan {name} {key}\n")).concat();
        ask(&self.netns, &self.vtyctl, &["apply", "--command", &lines])?;
        // zebra-rs joins it only to a bridge of its own making.
        let mtu = self.options.tenant_mtu();
        let join = format!("link set {name} mtu {mtu} master {bridge}");
        wait_for(&format!("zebra-rs to make {name}"), WAIT_TIMEOUT, || {
            self.netns.ip(&join)
        })?;
        Ok(true)
    }
}

impl BgpRoute {
    /// A Type-2 prefix reads `[2]:[TAG]:[48]:[MAC]`, then `:[LENGTH]:[IP]` if it has an address.
    fn mac_route(&self) -> Option<MacRoute> {
        let fields = self.prefix.strip_prefix("[2]:[")?.strip_suffix(']')?;
        let fields: Vec<_> = fields.split("]:[").collect();
        Some(MacRoute {
            mac: (*fields.get(2)?).to_owned(),
            ip: fields.get(4).and_then(|ip| ip.parse().ok()),
            vtep: self.next_hop.parse().ok()?,
        })
    }
}

/// The daemon listens on an abstract socket, of which each namespace has its own.
fn ask(netns: &Netns, vtyctl: &Path, args: &[&str]) -> Result<String> {
    process::run(netns.command(vtyctl).args(args), "")
}

fn find(program: &str) -> Result<PathBuf> {
    let named = std::env::var_os("ZEBRA_RS_DIR").filter(|dir| !dir.is_empty());
    let dirs = named.or_else(|| std::env::var_os("PATH"));
    let dirs = dirs.unwrap_or_default();
    std::env::split_paths(&dirs)
        .map(|dir| dir.join(program))
        .find(|path| path.is_file())
        .with_context(|| {
            format!(
                "{program} is not in {}; install the zebra-rs package from \
                 https://github.com/zebra-rs/zebra-rs/releases, or set ZEBRA_RS_DIR to a folder \
                 that holds zebra-rs, vtyctl and yang/",
                dirs.display()
            )
        })
}

fn config(node: &RouterSpec<'_>) -> String {
    let mut lines = vec![
        format!("global as {AS_NUMBER}"),
        format!("global router-id {}", node.router_id()),
        "timer adv-interval ibgp 0".into(),
    ];
    let source = format!("update-source {}", node.loopback());
    let mut each_peer = vec![
        "enabled true",
        &source,
        "afi-safi evpn enabled true",
        "timers idle-hold-time 1",
        "timers connect-retry-time 1",
        // Without BFD, a dead host's routes outlast any test.
        "timers hold-time 1800",
    ];
    if node.is_spine() {
        each_peer.extend(["route-reflector client true", "transport passive-mode true"]);
    } else {
        lines.push("afi-safi evpn advertise-all-vni true".into());
    }
    if node.options.bfd {
        each_peer.extend(["bfd enabled true", "bfd multihop true"]);
    }
    for peer in node.peers() {
        lines.push(format!("neighbor {peer} remote-as {AS_NUMBER}"));
        lines.extend(each_peer.iter().map(|key| format!("neighbor {peer} {key}")));
    }
    let set = |line| format!("set router bgp {line}\n");
    lines.iter().map(set).collect()
}
