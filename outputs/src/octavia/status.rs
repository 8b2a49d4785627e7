//! Octavia's objects, and the operating status that each should have.

use std::collections::BTreeMap;
use std::sync::Arc;

use evpulse_engine::selection::{MemberState, Service};
use evpulse_engine::{Labels, Pool, Reason, State};
use serde::Serialize;

const LABEL_PREFIX: &str = "octavia_";
/// The width of Octavia's id columns.
const MAX_ID_BYTES: usize = 36;

/// In the order in which the agent applies them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    Member,
    Pool,
    Listener,
    LoadBalancer,
}

impl Level {
    pub const OF_POOL: [Self; 3] = [Self::Pool, Self::Listener, Self::LoadBalancer];

    /// Its list in a request.
    pub fn list(self) -> &'static str {
        match self {
            Self::Member => "members",
            Self::Pool => "pools",
            Self::Listener => "listeners",
            Self::LoadBalancer => "loadbalancers",
        }
    }

    fn label(self) -> &'static str {
        match self {
            Self::Member => "octavia_member",
            Self::Pool => "octavia_pool",
            Self::Listener => "octavia_listener",
            Self::LoadBalancer => "octavia_loadbalancer",
        }
    }

    pub fn named_in(self, labels: &Labels) -> Option<Object> {
        let id = labels.get(self.label()).filter(|id| is_id(id))?;
        Some(Object {
            level: self,
            id: id.as_str().into(),
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Object {
    pub level: Level,
    pub id: Arc<str>,
}

/// A member that several backends stand for takes the last of their statuses in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Status {
    NoMonitor,
    Online,
    Degraded,
    Error,
    Draining,
    Offline,
}

impl Status {
    /// What it becomes when evpulse stops checking the object: as if there were no health monitor.
    pub fn released(self, level: Level) -> Self {
        match (self, level) {
            (Self::Offline, _) => Self::Offline,
            (_, Level::Member) => Self::NoMonitor,
            _ => Self::Online,
        }
    }
}

/// `None` leaves an object as Octavia has it.
pub type Wanted = BTreeMap<Object, Option<Status>>;

/// An id that the database cannot refuse, which would fail the updates behind it too.
fn is_id(text: &str) -> bool {
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    (1..=MAX_ID_BYTES).contains(&text.len()) && text.bytes().all(plain)
}

/// The labels of `pool` that are meant for Octavia, and cannot be used.
pub fn unusable_labels(pool: &Pool) -> impl Iterator<Item = String> {
    let of_backends = pool.backends.iter().filter_map(|it| it.labels.as_deref());
    let of_backends = of_backends.map(|labels| (labels, "backend", &[Level::Member][..]));
    let all = std::iter::once((&pool.labels, "pool", &Level::OF_POOL[..])).chain(of_backends);
    all.flat_map(move |(labels, holder, levels)| {
        let meant = |(key, _): &(&String, _)| key.to_lowercase().starts_with(LABEL_PREFIX);
        labels.iter().filter(meant).filter_map(move |(key, id)| {
            let known: Vec<_> = levels.iter().map(|level| level.label()).collect();
            let cause = if !known.contains(&key.as_str()) {
                format!("a {holder} takes {}", known.join(", "))
            } else if !is_id(id) {
                format!("{id:?} is not an id; give Octavia's UUID")
            } else {
                return None;
            };
            Some(format!("pool {}: {key} is ignored: {cause}", pool.name))
        })
    })
}

/// `None` while its verdict is awaited. `served` says whether it takes new connections.
pub fn of_member(member: MemberState, served: bool) -> Option<Status> {
    Some(match (member.reason, member.reason.state()) {
        (Reason::Disabled, _) => Status::Offline,
        _ if member.drained => Status::Draining,
        (Reason::Unmonitored, _) => Status::NoMonitor,
        (_, State::Up) => Status::Online,
        (_, State::Down) => Status::Error,
        _ if matches!(member.service, Service::Awaiting(_)) => return None,
        // Octavia has no word for unknown: `when_stale` serves it unchecked, or it is out.
        _ if served => Status::NoMonitor,
        _ => Status::Error,
    })
}
