//! When to ask who has an address, and what the answers come to.

use std::time::Duration;

use evpulse_engine::{Mac, Time, Vteps};
use evpulse_netlink::MacPlace;

const QUESTIONS: u8 = 4;
/// Also the time that the last question has for its answer.
pub const QUESTION_INTERVAL: Duration = Duration::from_millis(100);

/// Who has answered for an address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Finding {
    /// Another evpulse, which answers with the VIP's MAC.
    pub has_peer: bool,
    pub station: Option<Mac>,
}

/// Where a question goes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reach {
    Vteps(Vteps),
    /// To this host's stations and to every VTEP.
    Everywhere,
}

#[derive(Clone, Copy, Debug)]
pub enum Search {
    Waiting {
        until: Time,
    },
    Asking {
        asked: u8,
        next: Time,
        heard: Finding,
    },
}

impl Search {
    pub fn next_step(self) -> Time {
        match self {
            Self::Waiting { until: time } | Self::Asking { next: time, .. } => time,
        }
    }

    pub fn is_asking(self) -> bool {
        matches!(self, Self::Asking { .. })
    }

    /// Notes an answer from `mac`, for the VIP that has the MAC `ours`.
    pub fn hear(&mut self, mac: Mac, ours: Mac) {
        match self {
            Self::Asking { heard, .. } if mac == ours => heard.has_peer = true,
            Self::Asking { heard, .. } => heard.station = Some(mac),
            Self::Waiting { .. } => {}
        }
    }

    /// What it has found, if it is over. The first answer ends it.
    pub fn finding(self, now: Time) -> Option<Finding> {
        let Self::Asking { asked, next, heard } = self else {
            return None;
        };
        (heard != Finding::default() || (asked == QUESTIONS && now >= next)).then_some(heard)
    }

    /// The question that is due. The first goes only to where the MAC is, which mostly answers.
    pub fn ask(&mut self, place: &MacPlace, now: Time) -> Option<Reach> {
        if now < self.next_step() {
            return None;
        }
        let asked = match *self {
            Self::Waiting { .. } => 0,
            Self::Asking { asked, .. } => asked,
        };
        *self = Self::Asking {
            asked: asked + 1,
            next: now + QUESTION_INTERVAL,
            heard: Finding::default(),
        };
        Some(match place {
            MacPlace::Elsewhere(vteps) if asked == 0 && !vteps.is_empty() => {
                Reach::Vteps(vteps.clone())
            }
            _ => Reach::Everywhere,
        })
    }
}
