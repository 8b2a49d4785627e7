//! One pass over conntrack, which deletes the entries that lead a frontend's clients astray.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use evpulse_engine::output::PoolState;
use evpulse_engine::selection::Targets;
use evpulse_engine::{Family, Protocol, Reason, State, Time};

use super::conntrack::{self, Entry, Filter};
use super::sets::Frontend;

/// How long a backend that is out of service but may be well has to answer the datagrams that it
/// was sent. It is how long a resolver waits.
pub const UDP_ANSWER_TIMEOUT: Duration = Duration::from_secs(5);

/// Where a pool's conntrack entries may lead.
#[derive(Default)]
pub struct Backends {
    /// One list for each of [`Family::BOTH`].
    served: [Targets; 2],
    /// Those of a UDP pool that are not served but may be well, because they are drained or have no
    /// verdict, and since when. They keep the flows that they have answered.
    pub unserved: HashMap<SocketAddr, Time>,
    /// The `snat` addresses that it has, and those that it has given up, which a UDP flow would keep
    /// in use for ever.
    pub snat: Vec<IpAddr>,
    former_snat: Vec<IpAddr>,
    is_announced: bool,
}

impl Backends {
    pub fn of(state: &PoolState, snat: &[IpAddr], old: &Self, now: Time) -> Self {
        let known = old.snat.iter().chain(&old.former_snat);
        let mut backends = Self {
            served: Family::BOTH.map(|family| state.selection.of(family).at(now).clone()),
            unserved: HashMap::new(),
            snat: snat.to_vec(),
            is_announced: state.pool.announce,
            former_snat: known.filter(|it| !snat.contains(it)).copied().collect(),
        };
        if state.pool.protocol == Protocol::Udp {
            let served = backends.served();
            let members = || {
                state
                    .pool
                    .backends
                    .iter()
                    .zip(state.selection.members.iter())
            };
            // A backup gives its flows back when the others serve without any.
            let is_relieved = Family::BOTH.map(|family| {
                let mut serving = (members().map(|it| it.0))
                    .filter(|it| {
                        Family::of(it.address().ip()) == family && served.contains(&it.address())
                    })
                    .peekable();
                serving.peek().is_some() && serving.all(|it| !it.backup)
            });
            let unserved = members()
                .filter(|(it, _)| {
                    !(it.backup && is_relieved[Family::of(it.address().ip()) as usize])
                })
                .map(|(backend, member)| (backend.address(), member))
                .filter(|(_, it)| it.reason.state() != State::Down && it.reason != Reason::Disabled)
                .filter(|(address, _)| !served.contains(address))
                .map(|(address, _)| (address, *old.unserved.get(&address).unwrap_or(&now)));
            backends.unserved = unserved.collect();
        }
        backends
    }

    pub fn served(&self) -> HashSet<SocketAddr> {
        let targets = self.served.iter().flat_map(|it| it.iter());
        targets.map(|it| it.address).collect()
    }

    /// Whether the table routes new connections on, to the other hosts that announce the frontend.
    pub fn routes_on(&self, family: Family) -> bool {
        self.is_announced && self.served[family as usize].is_empty()
    }

    /// An entry from before the tenant had `snat` stays if its replies have found their way.
    fn has_wrong_source(&self, entry: &Entry) -> bool {
        let is_other = |it: &IpAddr| it.is_ipv4() == entry.source.is_ipv4() && *it != entry.source;
        self.former_snat.contains(&entry.source)
            || !entry.is_answered && self.snat.iter().any(is_other)
    }
}

/// A frontend to sweep.
#[derive(Clone)]
pub enum Swept {
    InService(Arc<Backends>),
    /// These were its last backends.
    Removed(Arc<Backends>),
}

impl Swept {
    pub fn backends(&self) -> &Arc<Backends> {
        let (Self::InService(backends) | Self::Removed(backends)) = self;
        backends
    }

    fn is_stale(&self, entry: &Entry, is_served: bool, now: Time) -> bool {
        let unserved_since = self.backends().unserved.get(&entry.backend);
        let (family, is_translated) = (
            entry.frontend.group().family,
            entry.backend != entry.frontend.address,
        );
        match self {
            // Whatever else goes to that address is no longer our business.
            Self::Removed(_) => is_served || unserved_since.is_some(),
            Self::InService(backends) if !is_translated && backends.routes_on(family) => false,
            Self::InService(backends) if backends.has_wrong_source(entry) => true,
            Self::InService(_) if is_served => false,
            Self::InService(_) => unserved_since
                .is_none_or(|&since| !entry.is_answered && since + UDP_ANSWER_TIMEOUT <= now),
        }
    }
}

/// This also ends what began before its frontend did, and so was never translated.
pub fn run(frontends: &HashMap<Frontend, Swept>, now: Time) -> io::Result<()> {
    let mut ports = BTreeMap::<_, BTreeSet<_>>::new();
    let mut served = HashMap::new();
    for (frontend, swept) in frontends {
        let of_kind = ports.entry((frontend.protocol, frontend.group().family));
        of_kind.or_default().insert(frontend.address.port());
        // The frontends of a pool share one set.
        (served.entry(Arc::as_ptr(swept.backends()))).or_insert_with(|| swept.backends().served());
    }
    for ((protocol, family), ports) in ports {
        let filter = Filter {
            family,
            protocol,
            port: ports.first().copied().filter(|_| ports.len() == 1),
        };
        let entries = conntrack::delete(filter, |entry| {
            frontends.get(&entry.frontend).is_some_and(|swept| {
                let is_served = served[&Arc::as_ptr(swept.backends())].contains(&entry.backend);
                swept.is_stale(entry, is_served, now)
            })
        })?;
        if entries > 0 {
            tracing::info!(entries, %protocol, %family, "deleted stale conntrack entries");
        }
    }
    Ok(())
}
