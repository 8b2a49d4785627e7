//! What can go wrong, in words that tell an operator what to do.

use std::net::IpAddr;
use std::path::PathBuf;
use std::{io, iter};

use evpulse_engine::Vni;

use crate::nic::drivers;
use crate::{Obstacle, missing_capabilities};

/// What comes between a message and its remedy.
pub const REMEDY: &str = "; remedy: ";

pub type Result<T> = std::result::Result<T, Error>;

/// Every message is whole: it includes its causes.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action}: needs {}", missing.join(", "))]
    Capability {
        action: String,
        missing: Vec<&'static str>,
    },
    #[error("cannot {action}: needs {feature} ({cause})")]
    Feature {
        action: String,
        feature: &'static str,
        cause: String,
    },
    #[error("{nic} already runs the XDP program {name} (id {id}), which is left in place")]
    Occupied { nic: String, name: String, id: u32 },
    #[error("the bond above {nic} already runs an XDP program, which is left in place")]
    OccupiedAbove { nic: String },
    #[error("the XDP hook of {nic} was busy")]
    WasOccupied { nic: String },
    #[error(
        "the driver of {nic} has no native XDP{REMEDY}set dataplane.xdp_mode = \"off\" to take \
         replies at the monitor port, or \"generic\", which slows the uplink"
    )]
    Unsupported { nic: String },
    #[error(
        "cannot {action}: the driver {driver} refused, probably because {} ({answer}){REMEDY}{}",
        obstacle.cause,
        obstacle.remedy
    )]
    Refused {
        action: String,
        driver: String,
        /// The system call's error.
        answer: String,
        errno: Option<i32>,
        obstacle: Box<Obstacle>,
    },
    /// A closed socket frees its queue a moment later, so this is worth a few retries.
    #[error("another AF_XDP socket holds queue {queue} of {nic}")]
    Busy { nic: String, queue: u32 },
    #[error("another running evpulse holds the pins in {0}")]
    PinsInUse(PathBuf),
    #[error("the filter is not attached to {nic}")]
    NotAttached { nic: String },
    #[error("the filter has no source in VNI {0}")]
    NoSource(Vni),
    #[error("another tenant's source has the address {address} in L3VNI {l3vni}")]
    AddressTaken { address: IpAddr, l3vni: Vni },
    #[error("at most {limit} {what} are supported")]
    TooMany { what: &'static str, limit: usize },
    #[error("the filter's entry for {0} did not read back as it was written")]
    NotAcknowledged(String),
    #[error("cannot {action}: {cause}")]
    System { action: String, cause: String },
}

type Cause<'a> = &'a (dyn std::error::Error + 'static);

fn chain(error: Cause<'_>) -> impl Iterator<Item = Cause<'_>> {
    iter::successors(Some(error), |error| error.source())
}

fn errno(error: Cause<'_>) -> Option<i32> {
    chain(error).find_map(|cause| match cause.downcast_ref::<rustix::io::Errno>() {
        Some(errno) => Some(errno.raw_os_error()),
        None => cause.downcast_ref::<io::Error>()?.raw_os_error(),
    })
}

fn describe(error: Cause<'_>) -> String {
    chain(error).fold(String::new(), |text, cause| match cause.to_string() {
        cause if text.is_empty() => cause,
        cause if text.contains(&cause) => text,
        cause => format!("{text}: {cause}"),
    })
}

impl Error {
    /// Whether another program is in the way, so that trying again later disturbs nothing.
    pub fn is_taken(&self) -> bool {
        matches!(
            self,
            Self::Busy { .. }
                | Self::Occupied { .. }
                | Self::OccupiedAbove { .. }
                | Self::WasOccupied { .. }
        )
    }

    /// Whether the same request may succeed later, with no setting changed.
    pub fn may_pass(&self) -> bool {
        use libc::{EAGAIN, EBUSY, EINTR, ENETDOWN, ENODEV, ENOMEM, ETIMEDOUT};
        match self {
            Self::Refused { driver, .. } if drivers::depends_on_peer(driver) => true,
            Self::Refused { errno, .. } => matches!(
                errno,
                Some(EAGAIN | EBUSY | EINTR | ENETDOWN | ENODEV | ENOMEM | ETIMEDOUT)
            ),
            Self::System { .. } => true,
            _ => self.is_taken(),
        }
    }

    pub(crate) fn refused(
        action: &str,
        driver: Option<String>,
        error: &io::Error,
        obstacle: Obstacle,
    ) -> Self {
        let answer = error.to_string();
        let words = answer.split(" (os error").next().unwrap_or_default();
        Self::Refused {
            action: action.to_owned(),
            driver: driver.unwrap_or_else(|| "of unknown name".into()),
            answer: format!("it answered \"{words}\""),
            errno: error.raw_os_error(),
            obstacle: Box::new(obstacle),
        }
    }

    /// The failure of a system call. A refusal is put down to the capabilities that are missing.
    pub(crate) fn system(action: impl Into<String>, error: Cause<'_>) -> Self {
        let action = action.into();
        let missing = match errno(error) {
            Some(libc::EPERM | libc::EACCES) => missing_capabilities(true),
            _ => Vec::new(),
        };
        if missing.is_empty() {
            let cause = describe(error);
            return Self::System { action, cause };
        }
        Self::Capability { action, missing }
    }
}

/// Says what was being done when a call failed.
pub(crate) trait Context<T> {
    fn doing(self, action: &str) -> Result<T>;

    /// As `doing`, where any of `errnos` means that the host lacks `feature`.
    fn needing(self, action: &str, feature: &'static str, errnos: &[i32]) -> Result<T>;
}

impl<T, E: std::error::Error + 'static> Context<T> for std::result::Result<T, E> {
    fn doing(self, action: &str) -> Result<T> {
        self.map_err(|error| Error::system(action, &error))
    }

    fn needing(self, action: &str, feature: &'static str, errnos: &[i32]) -> Result<T> {
        self.map_err(|error| match errno(&error) {
            Some(errno) if errnos.contains(&errno) => Error::Feature {
                action: action.to_owned(),
                feature,
                cause: describe(&error),
            },
            _ => Error::system(action, &error),
        })
    }
}

/// The result of a raw call that returns -1 and sets `errno` when it fails.
pub(crate) fn checked(result: impl Into<i64>) -> io::Result<i64> {
    match result.into() {
        -1 => Err(io::Error::last_os_error()),
        result => Ok(result),
    }
}
