//! What this host does to its own probes, in words and with the remedy: it loses them, or is late.

use std::collections::BTreeMap;
use std::mem;
use std::net::SocketAddr;

use evpulse_engine::health_table::BackendView;
use evpulse_engine::message::{DropPoint, HostFault, ReportBatch};
use evpulse_engine::node::Node;
use evpulse_engine::stream::{MAX_STREAMS, MAX_STREAMS_PER_TENANT};
use evpulse_engine::{Fabric, Family, Location, Path, Receive, RouteMatch, SendMode, Tenant, Vni};
use evpulse_netlink::{View, port_name};
use evpulse_outputs::sysctl;

use crate::schema::{HostFaultCause, HostFaultStatus};

const CONNTRACK_FULL: &str = "this host's conntrack table is full, so the kernel drops new \
    connections and probes, and timeouts of the probes that it tracks count against no backend";
pub const CONNTRACK_REMEDY: &str = "raise net.netfilter.nf_conntrack_max, \
    or exempt VXLAN's UDP port with a `notrack` rule";
pub const OVERLOAD_REMEDY: &str =
    "give evpulse more CPU, raise dataplane.max_rate, or lengthen the intervals";

fn tenant_name(node: &Node, vni: Vni) -> String {
    (node.tenant_with_vni(vni)).map_or_else(|| format!("VNI {vni}"), |it| it.name.to_string())
}

/// Whether the probe that was lost had been sent to this host's gateway, to be routed.
fn concerns_routing(fault: HostFault, fabric: &View) -> bool {
    let HostFault::Dropped {
        vni,
        backend,
        mac,
        point,
    } = fault
    else {
        return false;
    };
    let route = fabric.route(vni, backend.ip());
    point == DropPoint::Bridge && matches!(route, RouteMatch::Routed(path) if path.mac() == mac)
}

fn describe(fault: HostFault, node: &Node, fabric: &View) -> HostFaultStatus {
    match fault {
        HostFault::Dropped { vni, backend, .. } if concerns_routing(fault, fabric) => {
            let tenant = tenant_name(node, vni);
            HostFaultStatus {
                cause: HostFaultCause::NotForwarded,
                problem: format!(
                    "this host does not route probes: one to {backend} in {tenant} reached the \
                     gateway, and was not forwarded"
                ),
                remedy: format!(
                    "run `sysctl {}=1`, turn strict rp_filter off on the tenant's SVI, and accept \
                     the source's addresses in the forward chain; send = \"direct\" needs none of these",
                    sysctl::forwarding(Family::of(backend.ip()))
                ),
                tenant: Some(tenant),
            }
        }
        HostFault::ConntrackFull => HostFaultStatus {
            cause: HostFaultCause::ConntrackFull,
            tenant: None,
            problem: CONNTRACK_FULL.to_owned(),
            remedy: CONNTRACK_REMEDY.to_owned(),
        },
        HostFault::StrayClaims(vni, mac) => {
            let tenant = tenant_name(node, vni);
            HostFaultStatus {
                cause: HostFaultCause::StrayClaims,
                problem: format!(
                    "{mac} keeps sending ARP or ND from the source's address in {tenant}, which \
                     diverts replies, so timeouts there count against no backend"
                ),
                remedy: "correct that station's addresses, or give its port a filter".to_owned(),
                tenant: Some(tenant),
            }
        }
        HostFault::ConnectionLimit(vni) => {
            let tenant = tenant_name(node, vni);
            HostFaultStatus {
                cause: HostFaultCause::ConnectionLimit,
                problem: format!(
                    "checks in {tenant} are put off, because they have as many connections as they \
                     may ({MAX_STREAMS_PER_TENANT} in a tenant, {MAX_STREAMS} on a host), or as much \
                     memory for long answers"
                ),
                remedy: "lengthen the intervals of the checks that carry data, or shorten their \
                         timeouts"
                    .to_owned(),
                tenant: Some(tenant),
            }
        }
        HostFault::Dropped {
            vni,
            backend,
            point,
            ..
        } => describe_drop(vni, backend, point, node),
    }
}

fn describe_drop(vni: Vni, backend: SocketAddr, point: DropPoint, node: &Node) -> HostFaultStatus {
    let (tenant, port) = (tenant_name(node, vni), port_name(vni));
    let (probe, reply) = (
        format!("a probe to {backend} in {tenant}"),
        format!("a reply from {backend} in {tenant}"),
    );
    let (cause, problem, remedy) = match point {
        DropPoint::Bridge => (
            HostFaultCause::BridgeFirewall,
            format!("this host's firewall drops probes: {probe} did not leave the bridge"),
            format!(
                "with bridge netfilter on (net.bridge.bridge-nf-call-iptables and -ip6tables), \
                 accept the source's addresses in the forward chain, or else look for a bridge or \
                 tc rule against {port}; send = \"direct\" avoids the bridge for other hosts' backends"
            ),
        ),
        DropPoint::Output => (
            HostFaultCause::OutputFirewall,
            format!("this host's firewall drops probes: it forbids the VXLAN packet of {probe}"),
            "accept VXLAN's UDP port in the output chain".to_owned(),
        ),
        DropPoint::Input => (
            HostFaultCause::InputFirewall,
            format!("this host's firewall drops replies: {reply} arrived, and did not reach {port}"),
            "accept VXLAN's UDP port in the input chain, and packets to the source's addresses in \
             the forward chain and the bridge's rules"
                .to_owned(),
        ),
        DropPoint::Filter => (
            HostFaultCause::FilterMissed,
            format!(
                "replies miss the XDP filter: {reply} passed it and was lost on this host, so \
                 timeouts count against no backend on another host"
            ),
            "list every uplink in dataplane.interfaces; if they all are, try xdp_mode = \"generic\" \
             and report the NIC's driver"
                .to_owned(),
        ),
    };
    HostFaultStatus {
        cause,
        tenant: Some(tenant),
        problem,
        remedy,
    }
}

/// A probe to a backend whose own port is down leaves the bridge no more than a dropped one does.
fn is_backends_own(fault: HostFault, fabric: &View) -> bool {
    let HostFault::Dropped { vni, mac, .. } = fault else {
        return false;
    };
    matches!(fabric.locate(vni, mac), Some(Location::Local(port)) if !fabric.has_carrier(port))
}

/// Whether the fault lies on the way to a backend of this tenant, on another host or on this one.
fn is_on_path(fault: HostFault, tenant: &Tenant, is_remote: bool, receive: Receive) -> bool {
    let sends_by_bridge = tenant.send == SendMode::Port || !is_remote;
    let receives_by_bridge = receive == Receive::Port || !is_remote;
    match fault {
        HostFault::ConntrackFull => sends_by_bridge || receives_by_bridge,
        HostFault::StrayClaims(vni, _) | HostFault::ConnectionLimit(vni) => vni == tenant.vni,
        HostFault::Dropped { vni, point, .. } => match point {
            DropPoint::Bridge => vni == tenant.vni && sends_by_bridge,
            DropPoint::Output => vni == tenant.vni && is_remote,
            DropPoint::Input => vni == tenant.vni && receives_by_bridge,
            DropPoint::Filter => is_remote,
        },
    }
}

/// As of the probe thread's last report.
#[derive(Default)]
pub struct HostFaults {
    faults: Vec<HostFault>,
    /// Those that the prober reports wrongly. They stay here after the port has come back.
    mistaken: Vec<HostFault>,
    stretches: Vec<(Vni, f32)>,
}

impl HostFaults {
    /// Logs what has begun or ended.
    pub fn record(&mut self, batch: &ReportBatch, node: &Node, fabric: &View) {
        let is_mistaken =
            |it: &HostFault| self.mistaken.contains(it) || is_backends_own(*it, fabric);
        let (mistaken, faults) = batch.host_faults.iter().copied().partition(is_mistaken);
        self.mistaken = mistaken;
        let faults = mem::replace(&mut self.faults, faults);
        for &fault in self.faults.iter().filter(|it| !faults.contains(it)) {
            tracing::warn!("{}", describe(fault, node, fabric));
        }
        if self.faults.is_empty() && !faults.is_empty() {
            tracing::info!("this host is no longer seen to lose probes");
        }
        let stretches = mem::replace(&mut self.stretches, batch.stretches.clone());
        match (stretches.is_empty(), self.stretches.is_empty()) {
            (true, false) => tracing::warn!("{}", self.overload(node, None).unwrap_or_default()),
            (false, true) => tracing::info!("checks are sent in time again"),
            _ => {}
        }
    }

    /// Those on the way to a backend of this tenant, in words.
    pub fn on_path(
        &self,
        node: &Node,
        fabric: &View,
        tenant: &Tenant,
        backend: &BackendView,
    ) -> Vec<String> {
        let receive = node.dataplane().uplinks().receive();
        let is_remote = !backend.vteps.is_empty();
        let is_routed = backend.path.as_ref().and_then(Path::prefix_len).is_some();
        let faults = self.faults.iter().filter(|&&it| {
            is_on_path(it, tenant, is_remote, receive)
                && (is_routed || !concerns_routing(it, fabric))
        });
        faults
            .map(|&it| describe(it, node, fabric).to_string())
            .collect()
    }

    pub fn list(&self, node: &Node, fabric: &View) -> Vec<HostFaultStatus> {
        let mut faults = Vec::from_iter(self.faults.iter().map(|&it| describe(it, node, fabric)));
        faults.sort_by(|a, b| a.tenant.cmp(&b.tenant));
        faults
    }

    pub fn stretches(&self, node: &Node) -> BTreeMap<String, f64> {
        let named = |&(vni, stretch): &(Vni, f32)| {
            let rounded = (f64::from(stretch) * 100.0).round() / 100.0;
            (tenant_name(node, vni), rounded)
        };
        self.stretches.iter().map(named).collect()
    }

    /// The warning for this tenant, or for all, if their checks are late.
    pub fn overload(&self, node: &Node, tenant: Option<Vni>) -> Option<String> {
        let behind = (self.stretches.iter()).filter(|it| tenant.is_none_or(|vni| vni == it.0));
        let &(vni, stretch) = behind.clone().max_by(|a, b| a.1.total_cmp(&b.1))?;
        let others = match behind.count() - 1 {
            0 => String::new(),
            1 => ", and those of another tenant are stretched too".to_owned(),
            count => format!(", and those of {count} other tenants are stretched too"),
        };
        let tenant = tenant_name(node, vni);
        Some(format!(
            "this host cannot send checks as fast as configured, so the intervals of {tenant} are \
             {stretch:.1} times as long{others}; {OVERLOAD_REMEDY}"
        ))
    }
}
