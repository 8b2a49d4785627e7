//! A copy of one routing table. A route takes 32 bytes of a B-tree, and shares its [`Action`].

use std::collections::{BTreeMap, HashMap, HashSet};
use std::mem;
use std::net::IpAddr;
use std::sync::Arc;

use evpulse_engine::Prefix;

use crate::wire::{Action, Delivery};

/// Routes sort as the kernel prefers them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    prefix: Prefix,
    metric: u32,
    /// Its place among the routes that have the same prefix and metric.
    rank: u16,
}

impl Key {
    fn new(prefix: Prefix, metric: u32, rank: u16) -> Self {
        Self {
            prefix,
            metric,
            rank,
        }
    }
}

#[derive(Default)]
pub(crate) struct RouteTable {
    routes: BTreeMap<Key, Arc<Action>>,
    /// How many routes have each length, by whether they are IPv6. A lookup tries no other length.
    lengths: BTreeMap<(bool, u8), u32>,
    actions: HashSet<Arc<Action>>,
    /// The actions that name each nexthop object.
    objects: HashMap<u32, u32>,
    /// The actions of deleted nexthop objects, whose routes are still to be removed.
    retired: Vec<Arc<Action>>,
    /// Whether `actions` has changed since this was last cleared.
    pub actions_changed: bool,
}

fn length_of(prefix: Prefix) -> (bool, u8) {
    (prefix.address().is_ipv6(), prefix.length())
}

impl RouteTable {
    /// The routes to exactly this prefix, with their metrics, the preferred first.
    pub fn routes_to(&self, prefix: Prefix) -> impl Iterator<Item = (u32, &Action)> {
        let all = Key::new(prefix, 0, 0)..=Key::new(prefix, u32::MAX, u16::MAX);
        (self.routes.range(all)).map(|(key, action)| (key.metric, &**action))
    }

    /// The routes that hold `ip`, with their prefix lengths and metrics, the preferred first.
    pub fn matches(&self, ip: IpAddr) -> impl Iterator<Item = (u8, u32, &Action)> {
        let of_family = (ip.is_ipv6(), 0)..=(ip.is_ipv6(), u8::MAX);
        let lengths = self.lengths.range(of_family).rev();
        lengths.flat_map(move |(&(_, length), _)| {
            let routes = self.routes_to(Prefix::new(ip, length));
            routes.map(move |(metric, action)| (length, metric, action))
        })
    }

    /// Each action once, however many routes have it.
    pub fn actions(&self) -> impl Iterator<Item = &Action> {
        self.actions.iter().map(|action| &**action)
    }

    pub fn uses_object(&self, id: u32) -> bool {
        self.objects.contains_key(&id)
    }

    /// The routes that have this prefix and metric. There is seldom more than one.
    pub fn peers(&self, prefix: Prefix, metric: u32) -> Vec<Action> {
        let peers = Key::new(prefix, metric, 0)..=Key::new(prefix, metric, u16::MAX);
        let peers = self.routes.range(peers);
        peers.map(|(_, action)| Action::clone(action)).collect()
    }

    pub fn set_peers(&mut self, prefix: Prefix, metric: u32, peers: Vec<Action>) {
        let mut peers = peers.into_iter();
        for rank in 0..=u16::MAX {
            let key = Key::new(prefix, metric, rank);
            let new = peers.next().map(|action| self.share(action));
            let is_present = new.is_some();
            let old = match new {
                Some(new) => self.routes.insert(key, new),
                None => self.routes.remove(&key),
            };
            match (old, is_present) {
                (None, false) => return,
                (None, true) => *self.lengths.entry(length_of(prefix)).or_default() += 1,
                (Some(old), true) => self.release(&old),
                (Some(old), false) => {
                    self.release(&old);
                    self.count_out(prefix);
                }
            }
        }
    }

    fn count_out(&mut self, prefix: Prefix) {
        let count = self.lengths.entry(length_of(prefix)).or_insert(1);
        *count -= 1;
        if *count == 0 {
            self.lengths.remove(&length_of(prefix));
        }
    }

    fn share(&mut self, action: Action) -> Arc<Action> {
        if let Some(shared) = self.actions.get(&action) {
            return Arc::clone(shared);
        }
        if let Delivery::Object(id) = action.delivery {
            *self.objects.entry(id).or_default() += 1;
        }
        let shared = Arc::new(action);
        self.actions.insert(Arc::clone(&shared));
        self.actions_changed = true;
        shared
    }

    /// Forgets the action of a removed route, if no other route has it.
    fn release(&mut self, action: &Arc<Action>) {
        let is_current = |current| Arc::ptr_eq(current, action);
        if Arc::strong_count(action) > 2 || !self.actions.get(action).is_some_and(is_current) {
            return;
        }
        self.actions.remove(action);
        self.actions_changed = true;
        if let Delivery::Object(id) = action.delivery
            && let Some(count) = self.objects.remove(&id).filter(|&count| count > 1)
        {
            self.objects.insert(id, count - 1);
        }
    }

    /// Deleting a nexthop object deletes its routes, and the kernel need not announce them. Routes that
    /// later name the same ID get an action of their own, and so outlast the [`sweep`](Self::sweep).
    pub fn retire(&mut self, id: u32) {
        if self.objects.remove(&id).is_some() {
            let names_it = |action: &Arc<Action>| action.delivery == Delivery::Object(id);
            self.retired.extend(self.actions.extract_if(names_it));
            self.actions_changed = true;
        }
    }

    /// Removes the routes of deleted nexthop objects in one scan, however many those are.
    pub fn sweep(&mut self) {
        let retired = mem::take(&mut self.retired);
        if retired.is_empty() {
            return;
        }
        let addresses: HashSet<*const Action> = retired.iter().map(Arc::as_ptr).collect();
        let is_retired = |action: &Arc<Action>| addresses.contains(&Arc::as_ptr(action));
        let gone = self.routes.iter().filter(|(_, action)| is_retired(action));
        let gone: Vec<(Prefix, u32)> = gone.map(|(key, _)| (key.prefix, key.metric)).collect();
        for (prefix, metric) in gone {
            let peers = Key::new(prefix, metric, 0)..=Key::new(prefix, metric, u16::MAX);
            let kept = self.routes.range(peers).filter(|(_, it)| !is_retired(it));
            let kept = kept.map(|(_, action)| Action::clone(action)).collect();
            self.set_peers(prefix, metric, kept);
        }
    }
}
