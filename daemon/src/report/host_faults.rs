//! What this host does to its own probes, in words and with the remedy: it loses them, or is late.

use std::collections::BTreeMap;
use std::mem;

use evpulse_engine::Vni;
use evpulse_engine::message::{DropPoint, HostFault, ReportBatch};
use evpulse_engine::node::Node;
use evpulse_netlink::port_name;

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

fn describe(fault: HostFault, node: &Node) -> HostFaultStatus {
    let HostFault::Dropped {
        vni,
        backend,
        point,
    } = fault
    else {
        return HostFaultStatus {
            cause: HostFaultCause::ConntrackFull,
            tenant: None,
            problem: CONNTRACK_FULL.to_owned(),
            remedy: CONNTRACK_REMEDY.to_owned(),
        };
    };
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

/// As of the probe thread's last report.
#[derive(Default)]
pub struct HostFaults {
    faults: Vec<HostFault>,
    stretches: Vec<(Vni, f32)>,
}

impl HostFaults {
    /// Logs what has begun or ended.
    pub fn record(&mut self, batch: &ReportBatch, node: &Node) {
        let faults = mem::replace(&mut self.faults, batch.host_faults.clone());
        for &fault in self.faults.iter().filter(|it| !faults.contains(it)) {
            tracing::warn!("{}", describe(fault, node));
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

    /// Those that bear on this tenant, or all.
    pub fn list(&self, node: &Node, tenant: Option<Vni>) -> Vec<HostFaultStatus> {
        let concerns = |fault: &&HostFault| match **fault {
            HostFault::Dropped { vni, point, .. } => {
                point == DropPoint::Filter || tenant.is_none_or(|tenant| tenant == vni)
            }
            HostFault::ConntrackFull => true,
        };
        let faults = self.faults.iter().filter(concerns);
        let mut faults = Vec::from_iter(faults.map(|&it| describe(it, node)));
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
