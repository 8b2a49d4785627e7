//! What the fleet's thread tells control.

use std::collections::BTreeMap;
use std::sync::Arc;

use evpulse_engine::selection::Selection;
use evpulse_engine::{Reason, Source, Time, Vni};

use super::record::{Entry, Host};
use crate::output::Mandate;

/// While etcd is out of reach, it stays as it was last seen.
#[derive(Clone, Default)]
pub struct View {
    /// When this host's place in the fleet ends, unless it is renewed.
    pub until: Option<Time>,
    /// It has been there for long enough that every other live host is too.
    pub settled: bool,
    /// Why this host is not in the fleet, or was last turned away by etcd.
    pub problem: Option<String>,
    /// Every member of etcd has failed it.
    pub unreachable: bool,
    pub warnings: Vec<String>,
    pub hosts: Arc<BTreeMap<String, Arc<Host>>>,
    /// The median of how many VTEPs the hosts know, by tenant.
    pub usual_vteps: Arc<BTreeMap<String, u32>>,
    /// The host and its term, by output.
    pub writers: BTreeMap<String, (String, u64)>,
    /// This host's sources that etcd has answered for, each with who else holds it.
    pub claims: Arc<BTreeMap<Vni, (Source, Option<String>)>>,
    pub rulings: Arc<BTreeMap<Arc<str>, Arc<Ruling>>>,
    /// See [`super::judge::Judge::roster`]. It is `None` until this host has first joined.
    pub roster: Option<u64>,
    /// Keys that this host has put or deleted.
    pub writes: u64,
}

impl View {
    pub fn is_member(&self, now: Time) -> bool {
        self.until.is_some_and(|until| now < until)
    }

    pub fn mandate(&self, host: &str, output: &str) -> Mandate {
        // An output would not wait as long for the first verdicts as this host may have to.
        let mut members = self.rulings.values().flat_map(|it| &*it.selection.members);
        if !self.settled && members.any(|member| member.reason == Reason::Pending) {
            return Mandate::Standby;
        }
        match (self.writers.get(output), self.until) {
            (Some(&(ref writer, term)), Some(until)) if writer == host => {
                Mandate::Writer { term, until }
            }
            _ => Mandate::Standby,
        }
    }
}

/// Where one pool stands.
#[derive(Debug, PartialEq)]
pub struct Ruling {
    pub entry: Arc<Entry>,
    /// Its current observers.
    pub seats: Vec<Seat>,
    /// One for each backend; `None` is no quorum.
    pub verdicts: Vec<Option<Reason>>,
    pub selection: Selection,
    /// This host is to check the pool and vote.
    pub duty: bool,
}

impl Ruling {
    /// Whether it has as many observers as it asks for.
    pub fn is_full(&self) -> bool {
        self.seats.len() == usize::from(self.entry.observers)
    }
}

#[derive(Debug, PartialEq)]
pub struct Seat {
    pub host: Arc<str>,
    /// `None` until it has voted under this definition.
    pub votes: Option<Vec<Reason>>,
}

impl Seat {
    pub fn vote(&self, place: usize) -> Option<Reason> {
        self.votes.as_ref()?.get(place).copied()
    }
}
