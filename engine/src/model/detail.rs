//! What a failed check found, beyond its reason.

use super::Reason;

/// Every session holds one, so it is a few bytes. The daemon puts it into words.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Detail {
    /// An ICMP error about the probe came from the backend's own address.
    Icmp(IcmpCause),
    /// One came from a firewall or router in front of the backend.
    IcmpFromAnotherAddress(IcmpCause),
    /// One came about the echo request of a UDP check, which says nothing about the port.
    EchoRejected(IcmpCause),
}

impl Detail {
    /// The reason that it says more about.
    pub const fn reason(self) -> Reason {
        match self {
            Self::Icmp(_) | Self::IcmpFromAnotherAddress(_) | Self::EchoRejected(_) => {
                Reason::Refused
            }
        }
    }
}

/// Why an ICMP error says that a packet was discarded, in the same terms for both families.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IcmpCause {
    NetworkUnreachable,
    HostUnreachable,
    ProtocolUnreachable,
    PortUnreachable,
    Prohibited,
    /// "Destination unreachable" with any other code.
    Unreachable,
    TimeExceeded,
    ParameterProblem,
}
