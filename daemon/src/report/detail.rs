//! What a failed check found, in an operator's words.

use evpulse_engine::{Detail, IcmpCause};

pub fn words(detail: Detail) -> String {
    let (cause, qualifier) = match detail {
        Detail::Icmp(cause) => (cause, ""),
        Detail::IcmpFromAnotherAddress(cause) => (cause, " from another address"),
        Detail::EchoRejected(cause) => (cause, " for the echo request"),
    };
    let cause = match cause {
        IcmpCause::NetworkUnreachable => "network unreachable",
        IcmpCause::HostUnreachable => "host unreachable",
        IcmpCause::ProtocolUnreachable => "protocol unreachable",
        IcmpCause::PortUnreachable => "port unreachable",
        IcmpCause::Prohibited => "administratively prohibited",
        IcmpCause::Unreachable => "destination unreachable",
        IcmpCause::TimeExceeded => "time exceeded",
        IcmpCause::ParameterProblem => "parameter problem",
    };
    format!("ICMP {cause}{qualifier}")
}

pub fn remedy(detail: Detail) -> &'static str {
    match detail {
        Detail::Icmp(_) => "let the source through its firewall, and through that of its host",
        Detail::IcmpFromAnotherAddress(_) => "look at the firewall or router in front of it",
        Detail::EchoRejected(_) => {
            "let the source through its firewall, or if that rejects only echo requests, set \
             echo = false in the check"
        }
    }
}
