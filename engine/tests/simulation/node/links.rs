//! An uplink of the simulated kernel, whose driver may restart it or refuse the filter.

use std::time::Duration;

use evpulse_engine::dataplane::{
    FilterFailure, FilterOutcome, LinkQuery, LinkReading, LinkReport, LinkState,
};
use evpulse_engine::{Hop, Nic, Time};

use crate::network::HOP;
use crate::world::ms;

/// How long each step takes after a restart.
#[derive(Clone, Copy)]
pub struct Restart {
    /// Some drivers lose the carrier only after the call has returned.
    pub until_drop: Duration,
    pub until_carrier: Duration,
    pub until_bond: Duration,
    pub until_routes: Duration,
    pub until_paths: Duration,
}

impl Restart {
    pub const USUAL: Self = Self {
        until_drop: Duration::ZERO,
        until_carrier: Duration::from_secs(3),
        until_bond: Duration::from_secs(3),
        until_routes: Duration::from_secs(3),
        until_paths: Duration::from_secs(4),
    };

    /// The times of the drop, the carrier, the bond, the routes and the paths.
    fn times(self, mut time: Time) -> [Time; 5] {
        let waits = [
            self.until_drop,
            self.until_carrier,
            self.until_bond,
            self.until_routes,
            self.until_paths,
        ];
        waits.map(|wait| {
            time = time + wait;
            time
        })
    }
}

/// The frames that a link's sockets take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frames {
    Short,
    Long,
}

pub struct Link {
    pub nic: Nic,
    pub has_filter: bool,
    /// Without sockets, the filter passes everything.
    pub sockets: Option<Frames>,
    /// Every set of sockets that it has had.
    pub bound: Vec<Frames>,
    /// This many more binds fail for want of memory.
    pub failing_binds: u32,
    /// What an attach, a refusal or a detach does to it, if anything.
    restart: Option<Restart>,
    /// The driver refuses a larger one.
    pub max_mtu: u32,
    pub mtu: u32,
    /// Another program has it.
    pub is_taken: bool,
    /// The driver refuses this many more attaches for want of memory.
    pub shortages: u32,
    /// Reading it fails while it has no carrier, and this many more times.
    pub is_unreadable_in_reset: bool,
    pub failing_reads: u32,
    /// How often the driver was asked for a change.
    pub requests: u32,
    restarts: Vec<[Time; 5]>,
}

impl Link {
    pub fn new(number: u32) -> Self {
        Self {
            nic: Nic {
                index: HOP.nic + number,
                name: format!("eth{number}"),
                software: true,
                mtu: 1500,
            },
            has_filter: false,
            sockets: None,
            bound: Vec::new(),
            failing_binds: 0,
            restart: None,
            max_mtu: 3000,
            mtu: 1500,
            is_taken: false,
            shortages: 0,
            is_unreadable_in_reset: false,
            failing_reads: 0,
            requests: 0,
            restarts: Vec::new(),
        }
    }

    pub fn restarting(number: u32, restart: Restart) -> Self {
        let mut link = Self::new(number);
        (link.nic.software, link.restart) = (false, Some(restart));
        link
    }

    pub fn hop(&self) -> Hop {
        let nic = self.nic.index;
        Hop { nic, ..HOP }
    }

    /// How many steps of its last restart have passed; all of them if none has begun.
    fn steps(&self, now: Time) -> usize {
        let begun = self.restarts.iter().rfind(|times| times[0] <= now);
        begun.map_or(5, |times| times.iter().filter(|&&it| it <= now).count())
    }

    pub fn loses_frames(&self, now: Time) -> bool {
        self.steps(now) == 1
    }

    pub fn is_routed(&self, now: Time) -> bool {
        self.steps(now) >= 4
    }

    pub fn has_paths(&self, now: Time) -> bool {
        self.steps(now) == 5
    }

    pub fn next_change(&self, now: Time) -> Option<Time> {
        let times = self.restarts.iter().flatten().copied();
        times.filter(|&it| it > now).min()
    }

    pub fn read(&mut self, query: &LinkQuery, now: Time) -> LinkReading {
        if self.failing_reads > 0 || (self.is_unreadable_in_reset && self.loses_frames(now)) {
            self.failing_reads = self.failing_reads.saturating_sub(1);
            return LinkReading::Failed;
        }
        let losses = self.restarts.iter().filter(|times| times[0] <= now);
        LinkReading::Read(LinkReport {
            state: match self.steps(now) {
                1 => LinkState::Down,
                2 => LinkState::Carrier,
                4.. if !query.vteps.is_empty() => LinkState::Routed,
                _ => LinkState::Up,
            },
            carrier_losses: losses.count() as u32,
            receive_queues: 1,
            settings: self.mtu.into(),
            may_restart: self.restart.is_some(),
            has_program: self.has_filter || self.is_taken,
        })
    }

    /// It goes down now, for no reason of this run's.
    pub fn drop_for(&mut self, restart: Restart, now: Time) {
        self.restarts.push(restart.times(now));
    }

    fn ask_driver(&mut self, now: Time) {
        self.requests += 1;
        // The job ends a moment before the driver gets to it.
        (self.restarts).extend(self.restart.map(|it| it.times(now + ms(1))));
    }

    /// Binds sockets unless `queues` already have them, and attaches the filter.
    pub fn bind_and_attach(&mut self, queues: u32, frames: Frames, now: Time) -> FilterOutcome {
        assert_eq!(self.sockets.is_some(), queues > 0, "a queue has one socket");
        if self.failing_binds > 0 {
            self.failing_binds -= 1;
            let failure = FilterFailure {
                cause: "out of memory".into(),
                may_pass: true,
                ..FilterFailure::default()
            };
            return FilterOutcome {
                queues,
                failure: Some(failure),
                ..FilterOutcome::default()
            };
        }
        let outcome = self.attach(now);
        if outcome.queues > queues {
            self.sockets = Some(frames);
            self.bound.push(frames);
        }
        outcome
    }

    fn attach(&mut self, now: Time) -> FilterOutcome {
        let asked_driver = !self.has_filter && !self.is_taken;
        let may_pass = self.shortages > 0;
        if asked_driver {
            self.ask_driver(now);
            self.has_filter = self.mtu <= self.max_mtu && !may_pass;
            self.shortages = self.shortages.saturating_sub(1);
        }
        FilterOutcome {
            queues: self.has_filter.into(),
            asked_driver,
            failure: (!self.has_filter).then(|| FilterFailure {
                cause: if self.is_taken { "taken" } else { "refused" }.into(),
                taken: self.is_taken,
                may_pass,
                users: Vec::new(),
            }),
            ..FilterOutcome::default()
        }
    }

    pub fn detach(&mut self, now: Time) -> FilterOutcome {
        let asked_driver = std::mem::take(&mut self.has_filter);
        if asked_driver {
            self.ask_driver(now);
        }
        FilterOutcome {
            asked_driver,
            ..FilterOutcome::default()
        }
    }
}
