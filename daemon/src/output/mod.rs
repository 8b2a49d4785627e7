//! Outputs: each applies the selection to one kind of load balancer.

mod farewell;
pub mod haproxy;
pub mod inputs;
pub mod nftables;
pub mod octavia;
pub mod ovn;
mod publisher;
mod runner;
pub mod unix;

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;

use evpulse_engine::health_table::SavedSelection;
use evpulse_engine::selection::Selection;
use evpulse_engine::{Family, Time};

pub(crate) use self::publisher::Publisher;
use crate::config::{Config, Pool};
use crate::imports::Importer;

/// An output lists at most this many warnings of one kind.
const SHOWN_WARNINGS: usize = 10;

/// One kind of load balancer.
struct Kind {
    name: &'static str,
    /// It serves more than this host, keeps a status for ever, and takes one writer at a time.
    shared: bool,
    configured: fn(&Config) -> bool,
    /// Whether it steers a pool's traffic by this host's view. A host in a fleet keeps such pools.
    balances: fn(&Pool) -> bool,
    make: fn(&Importer) -> Box<dyn Output>,
}

const KINDS: &[Kind] = &[nftables::KIND, haproxy::KIND, octavia::KIND, ovn::KIND];

impl Kind {
    /// The warning that nobody would take over this output.
    fn unattended(&self, config: &Config) -> Option<String> {
        (self.shared && (self.configured)(config) && config.fleet.is_none()).then(|| {
            format!(
                "{} never expires a status, so this host's last results stand if it dies; \
                 add [fleet], so that another host takes over",
                self.name
            )
        })
    }
}

impl Config {
    pub(crate) fn has_shared_output(&self) -> bool {
        KINDS.iter().any(|it| it.shared && (it.configured)(self))
    }

    /// Whether a local output sends traffic to the pool.
    pub(crate) fn balances(&self, pool: &Pool) -> bool {
        (KINDS.iter()).any(|it| (it.configured)(self) && (it.balances)(pool))
    }
}

/// A warning for each shared output that only this host writes.
pub fn unattended(config: &Config) -> impl Iterator<Item = String> {
    KINDS.iter().filter_map(|kind| kind.unattended(config))
}

/// Whether this host may write a shared output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mandate {
    /// There is no fleet.
    Alone,
    /// Another host writes, or none may.
    Standby,
    /// Each election has a higher `term`. After `until`, another host may have won one.
    Writer { term: u64, until: Time },
}

impl Mandate {
    /// The term in which this host may write at `now`, which is 0 without a fleet.
    pub fn term(self, now: Time) -> Option<u64> {
        match self {
            Self::Alone => Some(0),
            Self::Standby => None,
            Self::Writer { term, until } => (now < until).then_some(term),
        }
    }
}

/// What every output should be doing now.
#[derive(Clone, Debug)]
pub struct Snapshot {
    pub config: Arc<Config>,
    /// One for each of `config.pools`, in the same order.
    pub pools: Vec<Selection>,
    pub mandate: Mandate,
}

/// The backends of both families that take new connections at `now`.
fn served(selection: &Selection, now: Time) -> BTreeSet<SocketAddr> {
    let targets = Family::BOTH.map(|family| selection.of(family).at(now).iter());
    targets.into_iter().flatten().map(|it| it.address).collect()
}

/// A load balancer that follows the selection. Each runs on a thread of its own, so it may block.
pub trait Output: Send {
    /// Brings the load balancer to `snapshot`, whatever it held before.
    ///
    /// It is called for each new snapshot and at least once a second, so that an output which was
    /// flushed, restarted or unreachable is repaired. When nothing differs it should cost little.
    fn reconcile(&mut self, snapshot: &Snapshot) -> anyhow::Result<()>;

    /// Says, before the first snapshot, that an earlier run wrote it and handed these pools on.
    fn inherit(&mut self, _pools: &[SavedSelection]) {}

    /// Undoes what it wrote, because it is no longer configured.
    fn remove(&mut self) -> anyhow::Result<()>;

    /// What the operator must put right before this output can carry traffic.
    fn warnings(&self) -> Vec<String> {
        Vec::new()
    }
}

#[cfg(test)]
mod tests {
    use crate::config::{Document, Draft};

    #[test]
    fn only_local_outputs_balance_and_nftables_only_a_pool_with_a_frontend() {
        let pools = "[[tenant]]\nname = 't'\nvni = 1\n\
                     source_mac = '02:00:00:00:00:01'\nsource_ips = ['198.18.0.250']\n\
                     [[pool]]\nname = 'a'\ntenant = 't'\nbackends = ['198.18.0.1:80']\n\
                     [[pool]]\nname = 'b'\ntenant = 't'\nbackends = ['198.18.0.1:80']\n\
                     frontends = ['203.0.113.10:80']\n";
        for (output, wanted) in [
            ("", [false, false]),
            ("[output.nftables]", [false, true]),
            ("[output.haproxy]\nsocket = '/unused'", [true, true]),
            ("[output.octavia]\nsocket = '/unused'", [false, false]),
        ] {
            let document = Document::new("test", format!("{pools}{output}").into()).unwrap();
            let config = Draft::config_of(&document).unwrap();
            let balanced = config.pools.iter().map(|pool| config.balances(pool));
            assert_eq!(Vec::from_iter(balanced), wanted, "{output}");
        }
    }
}
