//! A monitor's sessions, of which it nearly always has one.

use std::ops::{Deref, DerefMut};
use std::slice;

use crate::Generation;
use crate::message::{Health, Outcome, SessionId};

#[derive(Clone, Copy)]
pub(super) struct MonitorSession {
    pub id: SessionId,
    pub path: Generation,
    pub outcome: Outcome,
}

/// A list that takes no more room than its one session does.
#[derive(Clone)]
pub(super) enum MonitorSessions {
    /// With what the next sessions start from.
    None(Health),
    One(MonitorSession),
    Several(Box<[MonitorSession]>),
}

const _: () = assert!(size_of::<MonitorSessions>() == size_of::<MonitorSession>());

impl MonitorSessions {
    pub fn push(&mut self, session: MonitorSession) {
        *self = match self {
            Self::None(_) => Self::One(session),
            _ => Self::Several(self.iter().copied().chain([session]).collect()),
        };
    }
}

impl Default for MonitorSessions {
    fn default() -> Self {
        Self::None(Health::PENDING)
    }
}

impl Deref for MonitorSessions {
    type Target = [MonitorSession];

    fn deref(&self) -> &[MonitorSession] {
        match self {
            Self::None(_) => &[],
            Self::One(only) => slice::from_ref(only),
            Self::Several(sessions) => sessions,
        }
    }
}

impl DerefMut for MonitorSessions {
    fn deref_mut(&mut self) -> &mut [MonitorSession] {
        match self {
            Self::None(_) => &mut [],
            Self::One(only) => slice::from_mut(only),
            Self::Several(sessions) => sessions,
        }
    }
}
