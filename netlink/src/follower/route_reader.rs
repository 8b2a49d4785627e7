//! Reads routing tables while events keep arriving.
//!
//! A netlink thread builds a whole new copy. The events meanwhile go to the old copy and to a log, which
//! is replayed on the new copy before that takes the old one's place.
//!
//! The kernel resumes a dump of IPv6 routes by position, and does not say when a deletion has shifted a
//! route past it. A dump that raced with one is therefore repeated, cut at other places, until several
//! in succession find no route that neither an earlier dump nor an event has told of.

use std::collections::{BTreeSet, HashSet};
use std::future::pending;
use std::mem;
use std::time::Duration;

use evpulse_engine::Prefix;
use tokio::time::Instant;

use super::topology_reader::RETRY_DELAY;
use crate::error::{Context, Result};
use crate::routing::{RoutingEvent, RoutingTables, Scope};
use crate::thread::{Job, NetlinkThread};
use crate::wire::TableReader;

const MAX_DUMPS: usize = 8;
/// A burst of deletions makes a dump skip hundreds of routes, which may include all that the one
/// before it skipped. So one dump that finds nothing new proves little.
const CONFIRMING_DUMPS: usize = 3;
/// The size of the pieces of the first dump, and by how much each later one's are smaller.
const FIRST_PIECE: usize = 32 << 10;
const PIECE_STEP: usize = 2900;
/// The pause after a reading is this many times as long as the reading took, within these bounds.
const PAUSE_FACTOR: u32 = 4;
const MIN_PAUSE: Duration = Duration::from_millis(10);
const MAX_PAUSE: Duration = Duration::from_secs(2);

pub(super) struct Dumped {
    tables: RoutingTables,
    /// The routes that earlier dumps lacked, with their tables.
    added: Vec<(u32, Prefix)>,
}

enum Phase {
    Dumping(Job<Dumped>),
    /// Waiting for the events that were sent during the dump.
    Dumped(Dumped),
}

struct Reading {
    tables: BTreeSet<u32>,
    phase: Phase,
    log: Vec<RoutingEvent>,
    dumps: usize,
    /// How many of the last dumps have found nothing new.
    confirmations: usize,
    /// Whether the last dump may have left routes out.
    disturbed: bool,
    since: Instant,
}

pub(super) struct RouteReader {
    /// It is started for the first L3VNI.
    thread: Option<NetlinkThread>,
    scope: Scope,
    /// The tables to read. Nexthop objects and routers are read even if there is none.
    wanted: Option<BTreeSet<u32>>,
    reading: Option<Reading>,
    not_before: Instant,
    /// Whether events were lost, and no reading has ended since.
    is_behind: bool,
}

impl RouteReader {
    pub fn new() -> Self {
        Self {
            thread: None,
            scope: Scope::default(),
            wanted: None,
            reading: None,
            not_before: Instant::now(),
            is_behind: false,
        }
    }

    pub fn follow(&mut self, scope: &Scope) {
        if *scope == self.scope {
            return;
        }
        let old = mem::replace(&mut self.scope, scope.clone());
        // The log of a reading must have every event in its scope.
        if let Some(reading) = self.reading.take() {
            self.want(reading.tables);
        }
        if !(scope.tables.is_subset(&old.tables) && scope.tunnels.is_subset(&old.tunnels)) {
            self.want(&scope.tables - &old.tables);
            self.not_before = Instant::now();
        }
        if scope.tables.is_empty() {
            (self.wanted, self.is_behind) = (None, false);
        }
    }

    pub fn want(&mut self, tables: BTreeSet<u32>) {
        self.wanted.get_or_insert_default().extend(tables);
    }

    pub fn note_lost_events(&mut self) {
        if !self.scope.tables.is_empty() {
            (self.reading, self.is_behind) = (None, true);
            self.want(self.scope.tables.clone());
        }
    }

    pub fn is_behind(&self) -> bool {
        self.is_behind
    }

    pub fn note(&mut self, event: &RoutingEvent) {
        if let Some(reading) = &mut self.reading {
            reading.disturbed |= event.disturbs_dumps();
            reading.log.push(event.clone());
        }
    }

    /// When `advance` next has something to start.
    pub fn due(&self) -> Option<Instant> {
        (self.reading.is_none() && self.wanted.is_some()).then_some(self.not_before)
    }

    /// Waits for the end of a dump; for ever, unless one runs. Cancel-safe.
    pub async fn dumped(&mut self) {
        let Some(Reading { phase, .. }) = &mut self.reading else {
            return pending().await;
        };
        let Phase::Dumping(job) = phase else {
            return pending().await;
        };
        match job.await {
            Ok(dumped) => *phase = Phase::Dumped(dumped),
            Err(error) => {
                let tables = self.reading.take().map(|reading| reading.tables);
                self.retry(tables.unwrap_or_default(), &error);
            }
        }
    }

    fn retry(&mut self, tables: BTreeSet<u32>, error: &crate::Error) {
        tracing::warn!(%error, "the routes will be read again");
        self.want(tables);
        self.not_before = Instant::now() + RETRY_DELAY;
    }

    /// Takes the next step, with no event waiting. Gives the tables of a reading that has ended.
    pub fn advance(&mut self) -> Option<RoutingTables> {
        let Some(mut reading) = self.reading.take() else {
            if self.due().is_some_and(|due| due <= Instant::now()) {
                self.start();
            }
            return None;
        };
        let Phase::Dumped(Dumped { mut tables, added }) = reading.phase else {
            self.reading = Some(reading);
            return None;
        };
        let has_news = reading.dumps == 1 || has_news(&added, &reading.log);
        reading.confirmations = if has_news {
            0
        } else {
            reading.confirmations + 1
        };
        let may_lack_routes =
            mem::take(&mut reading.disturbed) && reading.confirmations < CONFIRMING_DUMPS;
        if may_lack_routes && reading.dumps < MAX_DUMPS {
            match self.dump(tables, reading.dumps) {
                Ok(job) => {
                    (reading.phase, reading.dumps) = (Phase::Dumping(job), reading.dumps + 1);
                    self.reading = Some(reading);
                }
                Err(error) => self.retry(reading.tables, &error),
            }
            return None;
        }
        if may_lack_routes {
            self.want(reading.tables);
        }
        reading
            .log
            .into_iter()
            .for_each(|event| tables.replay(event));
        let pause = (PAUSE_FACTOR * reading.since.elapsed()).clamp(MIN_PAUSE, MAX_PAUSE);
        (self.not_before, self.is_behind) = (Instant::now() + pause, false);
        Some(tables)
    }

    fn start(&mut self) {
        let tables = &self.wanted.take().unwrap_or_default() & &self.scope.tables;
        match self.dump(RoutingTables::with_tables(&tables), 0) {
            Ok(job) => {
                self.reading = Some(Reading {
                    tables,
                    phase: Phase::Dumping(job),
                    log: Vec::new(),
                    dumps: 1,
                    confirmations: 0,
                    disturbed: false,
                    since: Instant::now(),
                });
            }
            Err(error) => self.retry(tables, &error),
        }
    }

    fn dump(&mut self, mut tables: RoutingTables, earlier_dumps: usize) -> Result<Job<Dumped>> {
        let thread = match &self.thread {
            Some(thread) => thread,
            None => self.thread.insert(NetlinkThread::spawn("netlink-routes")?),
        };
        let tunnels = self.scope.tunnels.clone();
        Ok(thread.run(move || {
            let mut added = Vec::new();
            let note = |table, prefix| added.extend((earlier_dumps > 0).then_some((table, prefix)));
            TableReader::with_pieces_of(FIRST_PIECE - earlier_dumps * PIECE_STEP)
                .and_then(|mut reader| tables.fill(&mut reader, &tunnels, note))
                .to(|| "read the routing tables".into())?;
            Ok(Dumped { tables, added })
        }))
    }
}

/// Whether a dump has found a route that no event explains, and that the dumps before it left out.
fn has_news(added: &[(u32, Prefix)], log: &[RoutingEvent]) -> bool {
    let told: HashSet<(u32, Prefix)> = (log.iter())
        .filter_map(|event| match event {
            RoutingEvent::NewRoute(route, _) => Some((
                route.table,
                Prefix::new(route.destination, route.prefix_len),
            )),
            _ => None,
        })
        .collect();
    added.iter().any(|route| !told.contains(route))
}
