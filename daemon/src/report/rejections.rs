//! The last reply from each backend that did not count, and why, in an operator's words.

use std::collections::HashMap;
use std::net::SocketAddr;

use evpulse_ebpf::{DropReason, Entries};
use evpulse_engine::message::{Reject, Rejection};
use evpulse_engine::{Time, Vni};

/// When this many are kept, all are dropped. One that still matters is soon back.
const MAX_KEPT: usize = 8192;

const ANY_MAC_ADVICE: &str = "if the backend answers from another interface, or a firewall answers \
                              for it, set any_mac in the tenant";

#[derive(Default)]
pub struct Rejections(HashMap<(Vni, SocketAddr), Rejection>);

impl Rejections {
    pub fn record(&mut self, rejections: &[Rejection]) {
        for rejection in rejections {
            if self.0.len() == MAX_KEPT {
                self.0.clear();
            }
            self.0
                .insert((rejection.vni, rejection.backend), *rejection);
        }
    }

    /// The latest that the filter or the engine knows of. The filter keeps one for each tenant.
    pub fn last(
        &self,
        filter: Option<&Entries>,
        vni: Vni,
        backend: SocketAddr,
    ) -> Option<(Time, String)> {
        let engine = self.0.get(&(vni, backend));
        let engine = engine.map(|it| (it.at, format!("{}: {}", it.reason.name(), by_engine(it))));
        let filter = filter.and_then(|it| it.last_rejected(vni)).filter(|it| {
            it.backend.ip() == backend.ip() && [0, backend.port()].contains(&it.backend.port())
        });
        let filter = filter.map(|it| (it.time, format!("{}: {}", it.reason, by_filter(it.reason))));
        engine.max(filter)
    }
}

fn by_engine(rejection: &Rejection) -> String {
    match (rejection.reason, rejection.vtep) {
        (Reject::Vtep, Some(vtep)) => format!(
            "it came from {vtep}, which is not a VTEP of the backend; if that is its MLAG peer, \
             set any_vtep in the tenant"
        ),
        (Reject::BackendMac, _) => format!(
            "it came from another MAC, {}; {ANY_MAC_ADVICE}",
            rejection.mac
        ),
        (Reject::Checksum, _) => "its checksum was wrong".into(),
        (Reject::Acknowledgement, _) => {
            "it matched nothing that was sent; does a middlebox rewrite sequence numbers?".into()
        }
        (Reject::Late, _) => "it came after the timeout, or twice".into(),
        (Reject::Bypassed, _) => {
            "it came in on an interface without the filter; list every uplink in \
             dataplane.interfaces"
                .into()
        }
        _ => "it answered no probe".into(),
    }
}

fn by_filter(reason: DropReason) -> String {
    let cause = match reason {
        DropReason::BackendMac => {
            return format!("it came from another MAC than the backend's; {ANY_MAC_ADVICE}");
        }
        DropReason::IpChecksum
        | DropReason::TcpChecksum
        | DropReason::UdpChecksum
        | DropReason::IcmpChecksum => {
            "its checksum was wrong; look at checksum offload on the backend's host"
        }
        DropReason::RateLimit | DropReason::DataRateLimit => {
            "the tenant is sending the source more than its probes call for"
        }
        DropReason::TcpFlags => "its TCP flags fit no check of this tenant",
        DropReason::SourceAddress | DropReason::SourcePort => {
            "it was not for the address and port that the probe came from; is there NAT on the way?"
        }
        _ => "the filter dropped it",
    };
    cause.to_owned()
}
