//! The real state of the lab: its facts, and each backend's condition that follows from them.

use std::ops::Range;

use crate::bench::CHECKER;
use crate::plan::HOSTS;

/// What a backend does with a SYN.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PortBehaviour {
    Open,
    Closed,
    Silent,
    /// Its host has withdrawn it, though a flooded frame still finds it.
    Leaving,
    /// The lab is in the middle of a change.
    Changing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkState {
    Up,
    Cut,
    Changing,
}

/// The two rows that a MAC's route becomes in a host's FDB.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FdbRowKind {
    /// Whether the bridge sends it to the VXLAN device.
    Bridge(bool),
    /// The host to which the VXLAN device sends it.
    Tunnel(Option<u8>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fact {
    /// A backend, its host, and what it does there.
    Service(usize, u8, PortBehaviour),
    /// A row for a backend, on the checking host.
    Route(usize, FdbRowKind),
    /// Whether the checking host knows a backend's MAC.
    Neighbour(usize, bool),
    /// A row for evpulse's source, on a host with backends.
    Return(u8, FdbRowKind),
    /// A row for the checking host's own MAC, to which replies to connections go.
    ClientReturn(u8, FdbRowKind),
    Link(u8, LinkState),
    /// Whether evpulse runs, and has advertised its source since it started.
    Started(bool),
    /// Whether the machine is keeping evpulse from running at all.
    Stalled(bool),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Condition {
    Withdrawn,
    Closed,
    Silent,
    /// Its route leads to the host that it has left.
    Moved,
    HostCut,
    CheckerCut,
    Healthy,
    /// Any result may be right.
    Unsettled,
}

/// What could make a check of a backend fail, or give no result. Several may hold at once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Causes {
    pub port_closed: bool,
    pub packets_lost: bool,
    pub no_route: bool,
    /// Its route leads to the host that it has left.
    pub moved: bool,
    /// The checking host has no uplink, or evpulse is starting or stalled.
    pub cannot_check: bool,
}

#[derive(Clone, Copy, Default)]
struct RouteState {
    bridged: bool,
    host: Option<u8>,
}

impl RouteState {
    fn set(&mut self, row: FdbRowKind) {
        match row {
            FdbRowKind::Bridge(bridged) => self.bridged = bridged,
            FdbRowKind::Tunnel(host) => self.host = host,
        }
    }

    fn leads_to(self, host: u8) -> bool {
        self.bridged && self.host == Some(host)
    }
}

#[derive(Clone, Copy)]
struct BackendFacts {
    home: u8,
    service: PortBehaviour,
    route: RouteState,
    neighbour: bool,
}

pub struct LabState {
    backends: Vec<BackendFacts>,
    /// By host number, as the next two are.
    returns: [RouteState; HOSTS as usize + 1],
    client_returns: [RouteState; HOSTS as usize + 1],
    links: [LinkState; HOSTS as usize + 1],
    started: bool,
    stalled: bool,
}

impl LabState {
    pub fn new(backends: usize) -> Self {
        let backend = BackendFacts {
            home: 0,
            service: PortBehaviour::Changing,
            route: RouteState::default(),
            neighbour: false,
        };
        Self {
            backends: vec![backend; backends],
            returns: Default::default(),
            client_returns: Default::default(),
            links: [LinkState::Up; _],
            started: false,
            stalled: false,
        }
    }

    /// Takes a fact in, and says which backends it may bear on.
    pub fn learn(&mut self, fact: Fact) -> Range<usize> {
        match fact {
            Fact::Service(id, home, service) => {
                (self.backends[id].home, self.backends[id].service) = (home, service);
            }
            Fact::Route(id, row) => self.backends[id].route.set(row),
            Fact::Neighbour(id, known) => self.backends[id].neighbour = known,
            Fact::Return(host, row) => self.returns[usize::from(host)].set(row),
            Fact::ClientReturn(host, row) => self.client_returns[usize::from(host)].set(row),
            Fact::Link(host, link) => self.links[usize::from(host)] = link,
            Fact::Started(started) => self.started = started,
            Fact::Stalled(stalled) => self.stalled = stalled,
        }
        match fact {
            Fact::Service(id, ..) | Fact::Route(id, _) | Fact::Neighbour(id, _) => id..id + 1,
            _ => 0..self.backends.len(),
        }
    }

    pub fn condition(&self, id: usize) -> Condition {
        let backend = self.backends[id];
        let links = [CHECKER, backend.home].map(|host| self.links[usize::from(host)]);
        match (backend.route.host, links, backend.service) {
            _ if self.stalled => Condition::Unsettled,
            (None, ..) => Condition::Withdrawn,
            (_, [LinkState::Cut, _], _) => Condition::CheckerCut,
            (_, [LinkState::Changing, _], _) | (.., PortBehaviour::Changing) => {
                Condition::Unsettled
            }
            (Some(host), ..) if host != backend.home => Condition::Moved,
            (_, [_, LinkState::Cut], _) => Condition::HostCut,
            (.., PortBehaviour::Silent) => Condition::Silent,
            // Without a route, replies are flooded, or lost if the flood list has gone too.
            (_, [_, LinkState::Changing], _) => Condition::Unsettled,
            _ if !self.returns[usize::from(backend.home)].leads_to(CHECKER) => Condition::Unsettled,
            (.., PortBehaviour::Closed) => Condition::Closed,
            (.., PortBehaviour::Open) if self.started && self.is_routed(id) => Condition::Healthy,
            _ => Condition::Unsettled,
        }
    }

    pub fn causes(&self, id: usize) -> Causes {
        let backend = self.backends[id];
        let is_up = |host: u8| self.links[usize::from(host)] == LinkState::Up;
        let replies_return = self.returns[usize::from(backend.home)].leads_to(CHECKER);
        Causes {
            port_closed: backend.service == PortBehaviour::Closed,
            packets_lost: backend.service == PortBehaviour::Silent
                || !(is_up(CHECKER) && is_up(backend.home) && replies_return),
            no_route: !(backend.route.host.is_some() && backend.route.bridged && backend.neighbour),
            moved: backend.route.host.is_some_and(|host| host != backend.home),
            cannot_check: !is_up(CHECKER) || !self.started || self.stalled,
        }
    }

    pub fn is_changing(&self, id: usize) -> bool {
        self.backends[id].service == PortBehaviour::Changing
    }

    /// Whether a connection that the checking host sends to a backend must get its answer.
    pub fn can_serve(&self, id: usize) -> bool {
        let replies = self.client_returns[usize::from(self.backends[id].home)];
        self.condition(id) == Condition::Healthy && replies.leads_to(CHECKER)
    }

    /// Whether the checking host's rows for a backend are as its host means them to be.
    pub fn has_converged(&self, id: usize) -> bool {
        let backend = self.backends[id];
        match backend.service {
            PortBehaviour::Leaving => backend.route.host.is_none(),
            _ => self.is_routed(id),
        }
    }

    fn is_routed(&self, id: usize) -> bool {
        let backend = self.backends[id];
        backend.neighbour && backend.route.leads_to(backend.home)
    }
}
