//! The vocabulary of results.

use super::keywords::keywords;

/// Counts the versions of a monitor's definition or path. Only equality has meaning, so it wraps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Generation(u32);

impl Generation {
    #[cfg(test)]
    pub(crate) const fn before_the_last(count: u32) -> Self {
        Self(u32::MAX - count)
    }

    #[must_use]
    pub const fn next(self) -> Self {
        Self(self.0.wrapping_add(1))
    }
}

keywords! {
    /// A backend's health.
    State {
        Up = "up",
        Down = "down",
        Unknown = "unknown",
    }
}

keywords! {
    /// Why a backend is in its state. Each reason belongs to one state.
    Reason {
        Ok = "ok",
        Refused = "refused",
        Timeout = "timeout",
        NoRoute = "no-route",
        /// The HTTP status is not one of those that pass.
        Status = "status",
        /// The answer lacks what it must hold.
        Body = "body",
        Tls = "tls",
        /// The answer is malformed, or the connection ended before it did.
        Protocol = "protocol",
        /// The gRPC health service did not say `SERVING`.
        NotServing = "not-serving",
        /// The DNS response code is not the expected one.
        Rcode = "rcode",
        /// There has been no verdict yet.
        Pending = "pending",
        PathChanged = "path-changed",
        /// The last result is older than `max_age`.
        Stale = "stale",
        SourceNotReady = "source-not-ready",
        /// The pool has no check.
        Unmonitored = "unmonitored",
        /// The config has switched the backend off.
        Disabled = "disabled",
    }
}

keywords! {
    /// A pool's health as a whole.
    PoolStatus {
        Online = "online",
        Degraded = "degraded",
        Error = "error",
        Unknown = "unknown",
    }
}

impl PoolStatus {
    /// From the states of the pool's enabled backends.
    pub fn of(states: impl Iterator<Item = State>) -> Self {
        let mut seen = [false; 3];
        states.for_each(|state| seen[state as usize] = true);
        match [State::Up, State::Down, State::Unknown].map(|state| seen[state as usize]) {
            [false, true, false] => Self::Error,
            [false, ..] => Self::Unknown,
            [true, false, false] => Self::Online,
            [true, ..] => Self::Degraded,
        }
    }
}

impl Reason {
    pub const fn state(self) -> State {
        match self {
            Self::Ok => State::Up,
            Self::Refused
            | Self::Timeout
            | Self::NoRoute
            | Self::Status
            | Self::Body
            | Self::Tls
            | Self::Protocol
            | Self::NotServing
            | Self::Rcode => State::Down,
            Self::Pending
            | Self::PathChanged
            | Self::Stale
            | Self::SourceNotReady
            | Self::Unmonitored
            | Self::Disabled => State::Unknown,
        }
    }
}
