//! The keepalived on `PATH`, which keeps one IPv4 VIP on one of the balancing hosts by VRRP.

use std::fs;
use std::net::SocketAddr;

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process_group};

use super::{Mode, VipLab};
use crate::netns::Netns;
use crate::plan::{Family, VNI};
use crate::process::Process;

/// An installation of keepalived on a host. Dropping it kills its processes.
pub struct Keepalived {
    netns: Netns,
    parent: Option<Process>,
}

impl Keepalived {
    /// Starts it with its default timers. Static nftables rules balance, since not every kernel
    /// has IPVS. Like IPVS, they do so only on a host that has the address.
    pub fn start(lab: &VipLab, host: u8, frontend: SocketAddr) -> Result<Self> {
        let netns = lab.host(host).netns().clone();
        fs::write(netns.path("keepalived.conf"), config(lab, host, frontend))?;
        let (vip, port) = (frontend.ip(), frontend.port());
        let backend = lab.backends[0].address(Family::V4, port);
        let [source, _] = lab.balances_from(host);
        netns.nft(&format!(
            "table ip beside-keepalived {{
                chain standby {{ type filter hook prerouting priority raw; ip daddr {vip} fib daddr type != local drop; }}
                chain to {{ type nat hook prerouting priority dstnat; ip daddr {vip} tcp dport {port} dnat to {backend}; }}
                chain from {{ type nat hook postrouting priority srcnat; ct original ip daddr {vip} snat to {source} random; }}
            }}"
        ))?;
        match lab.mode {
            // Otherwise the bridge keeps its gratuitous ARP from clients on other hosts.
            Mode::Bridged => {
                let vxlan = lab.host(host).vxlan(VNI);
                netns.bridge(&format!("link set dev {vxlan} neigh_suppress off"))?
            }
            Mode::Routed => netns.ip(&format!("address replace {source} dev lo"))?,
        };
        let parent = None;
        let mut keepalived = Self { netns, parent };
        keepalived.restart()?;
        Ok(keepalived)
    }

    /// Starts it after a [`stop`](Self::stop) or a [`kill`](Self::kill).
    pub fn restart(&mut self) -> Result<()> {
        let mut command = self.netns.command("keepalived");
        command.args(["--dont-fork", "--log-console", "--no-syslog", "--vrrp"]);
        command.arg("--use-file");
        command.arg(self.netns.path("keepalived.conf"));
        for (flag, file) in [("--pid", "keepalived.pid"), ("--vrrp_pid", "vrrp.pid")] {
            // It would take a killed process that is not yet reaped for one that runs.
            let _ = fs::remove_file(self.netns.path(file));
            command.arg(flag).arg(self.netns.path(file));
        }
        self.parent = Some(self.netns.spawn("keepalived", &mut command)?);
        Ok(())
    }

    /// Sends SIGTERM, on which it hands its VIP over, and waits for the end.
    pub fn stop(&mut self) -> Result<()> {
        let mut parent = self.parent.take().context("keepalived is not running")?;
        parent.end(Signal::TERM).map(drop)
    }

    /// Stops it, and removes the rules that balance.
    pub fn remove(mut self) -> Result<()> {
        self.stop()?;
        let deleted = self.netns.nft("delete table ip beside-keepalived");
        deleted.map(drop)
    }

    pub fn kill(&mut self) -> Result<()> {
        self.signal(Signal::KILL)?;
        self.parent = None;
        Ok(())
    }

    /// Freezes it, or lets it go on.
    pub fn pause(&self, on: bool) -> Result<()> {
        self.signal(if on { Signal::STOP } else { Signal::CONT })
    }

    /// Signals the parent and its child for VRRP.
    fn signal(&self, signal: Signal) -> Result<()> {
        let parent = self.parent.as_ref().context("keepalived is not running")?;
        let group = Pid::from_raw(parent.pid().try_into()?).context("keepalived has no id")?;
        Ok(kill_process_group(group, signal)?)
    }
}

impl Drop for Keepalived {
    fn drop(&mut self) {
        let _ = self.signal(Signal::KILL);
    }
}

fn config(lab: &VipLab, host: u8, frontend: SocketAddr) -> String {
    let vip = frontend.ip();
    let place = match lab.mode {
        // With `use_vmac`, FRR advertises no route for the MAC, and a killed or frozen master would go
        // on taking the flooded frames beside its successor.
        Mode::Bridged => {
            let svi = lab.host(host).bridge(VNI);
            format!("interface {svi}\nvirtual_ipaddress {{\n{vip}/16\n}}")
        }
        // The SVIs of a routed tenant all have one address, so VRRP runs between the VTEPs, and FRR
        // redistributes the VIP.
        Mode::Routed => {
            let peer = |peer| format!("{}\n", lab.host(peer).vtep());
            let peers: String = lab.balancers_but(host).into_iter().map(peer).collect();
            let (uplink, vtep) = (&lab.host(host).uplinks()[0].name, lab.host(host).vtep());
            format!(
                "interface {uplink}\nunicast_src_ip {vtep}\nunicast_peer {{\n{peers}}}\n\
                 virtual_ipaddress {{\n{vip}/32 dev lo no_track\n}}"
            )
        }
    };
    format!("vrrp_instance vip {{\nstate BACKUP\nnopreempt\nvirtual_router_id 1\n{place}\n}}\n")
}
