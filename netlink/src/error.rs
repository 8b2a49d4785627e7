//! What can go wrong, in words that an operator can act on.

use evpulse_engine::SourceHolder;
use std::io;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Somebody else has the source's MAC or one of its addresses.
    #[error("{0}")]
    Conflict(SourceHolder),
    #[error("cannot {action}: {cause}{}", advice(.cause))]
    Kernel { action: String, cause: io::Error },
    #[error("{0} exists and is not this daemon's monitor port; remove or rename it")]
    Foreign(String),
    #[error("{0} exists and is not this daemon's device for VIPs; remove or rename it")]
    ForeignDevice(String),
    #[error(
        "cannot add the address {0}, since its device has IPv6 off; set \
         net.ipv6.conf.default.disable_ipv6 and that of each evpv device to 0"
    )]
    NoIpv6(std::net::IpAddr),
    #[error("there is no interface named {0}")]
    NoInterface(String),
    #[error("cannot use {name} as an uplink: {reason}")]
    Uplink { name: String, reason: &'static str },
}

fn advice(cause: &io::Error) -> &'static str {
    match cause.kind() {
        io::ErrorKind::PermissionDenied => "; this needs CAP_NET_ADMIN",
        _ => "",
    }
}

/// Says what a failed request was for.
pub(crate) trait Context<T> {
    fn to(self, action: impl FnOnce() -> String) -> Result<T>;
}

/// Names the failure to open either kind of socket.
pub(crate) fn opened<T>(socket: io::Result<T>) -> Result<T> {
    socket.to(|| "open a netlink socket".into())
}

impl<T> Context<T> for io::Result<T> {
    fn to(self, action: impl FnOnce() -> String) -> Result<T> {
        self.map_err(|cause| Error::Kernel {
            action: action(),
            cause,
        })
    }
}
