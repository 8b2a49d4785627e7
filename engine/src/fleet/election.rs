//! Which host holds each bridged VIP.
//!
//! A key names the holder, who keeps the VIP for as long as it can serve it. Every host works out the
//! same successor for a vacant one, and that host writes the key. The key has no lease, so that neither
//! a restart of the holder nor an outage of etcd moves anything.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use super::announcer::{Candidacy, Standing};
use super::assign;
use super::mirror::Mirror;
use super::record::{Key, Record, Write};
use crate::vip::{VipId, VipMode};
use crate::{Balancing, Map, Time};

/// When the first host becomes able to serve an address, the others have this long to follow. Otherwise
/// the host with the earliest check would get every VIP.
const CANDIDATE_WAIT: Duration = Duration::from_secs(2);

/// The hosts that have an address in their config.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct VipHosts {
    /// The host that the key names, whether or not it can still serve.
    pub elected: Option<String>,
    pub standings: BTreeMap<String, Standing>,
    pub vteps: BTreeSet<IpAddr>,
    is_bridged: bool,
}

impl VipHosts {
    pub fn with(&self, candidacy: Candidacy) -> impl Iterator<Item = &String> + Clone {
        let standings = self.standings.iter();
        standings.filter_map(move |(host, it)| (it.candidacy == candidacy).then_some(host))
    }

    pub fn announcers(&self) -> impl Iterator<Item = &String> {
        (self.standings.iter()).filter_map(|(host, it)| it.announces.then_some(host))
    }

    /// The hosts that a vacant VIP may go to.
    pub fn candidates(&self) -> impl Iterator<Item = &String> + Clone {
        self.with(match self.with(Candidacy::Able).next() {
            Some(_) => Candidacy::Able,
            None => Candidacy::LastResort,
        })
    }

    /// The elected host, unless another should take its place.
    pub fn holder(&self) -> Option<&String> {
        let mut entitled = self.candidates().chain(self.with(Candidacy::Returning));
        entitled.find(|&host| self.elected.as_ref() == Some(host))
    }
}

#[derive(Default)]
pub(super) struct Election {
    pub vips: Arc<BTreeMap<VipId, VipHosts>>,
    pub drained_hosts: BTreeSet<String>,
    /// Since when each bridged VIP has had a candidate.
    candidates_since: Map<VipId, Time>,
}

impl Election {
    /// Reads the records anew.
    pub fn review(&mut self, mirror: &Mirror, now: Time) {
        let mut vips = BTreeMap::<VipId, VipHosts>::new();
        self.drained_hosts.clear();
        for (host, record) in mirror.announcers() {
            (self.drained_hosts).extend(record.drained.then(|| host.clone()));
            for (id, tenant, standing) in record.standings() {
                let hosts = vips.entry(id).or_default();
                hosts.standings.insert(host.clone(), standing);
                hosts.vteps.extend(tenant.vtep);
                hosts.is_bridged |= tenant.mode == VipMode::Bridged;
            }
        }
        for (id, stored) in mirror.vips() {
            vips.entry(id.clone()).or_default().elected = stored.holder().cloned();
        }
        for (tenant, routes) in mirror.routes().flat_map(|it| &it.tenants) {
            for &address in &routes.addresses {
                let tenant = tenant.clone();
                if let Some(hosts) = vips.get_mut(&VipId { tenant, address }) {
                    hosts.vteps.insert(routes.vtep);
                }
            }
        }
        let contested = vips.iter().filter(|(_, it)| it.is_bridged);
        let contested = contested.filter(|(_, it)| it.candidates().next().is_some());
        let since = |id| self.candidates_since.get(id).copied().unwrap_or(now);
        self.candidates_since = contested.map(|(id, _)| (id.clone(), since(id))).collect();
        self.vips = Arc::new(vips);
    }

    /// What the host `name` is to write, and whether there may be more once time has passed. Until it
    /// is `settled`, hosts that it does not see may be about to return.
    pub fn writes(
        &self,
        mirror: &Mirror,
        name: &str,
        settled: bool,
        now: Time,
    ) -> (Vec<Write>, bool) {
        let mut held = Map::<&String, usize>::default();
        for holder in self.vips.values().filter_map(VipHosts::holder) {
            *held.entry(holder).or_default() += 1;
        }
        let (mut writes, mut is_waiting) = (Vec::new(), false);
        for (id, hosts) in self.vips.iter() {
            let key = Key::Vip(id.clone());
            let stored = mirror.get(&key);
            let write = |record| Write {
                over: stored.map_or(0, |it| it.meta.revision),
                key: key.clone(),
                record,
                lease: 0,
            };
            if stored.is_some_and(|it| it.record.is_none()) {
                continue;
            }
            // When backends fail for all, the last host to notice is left with every VIP. Without their
            // keys, they are spread anew.
            let mut candidacies = hosts.standings.values().map(|it| it.candidacy);
            if !hosts.is_bridged || candidacies.all(|it| it == Candidacy::Unable) {
                writes.extend((settled && stored.is_some()).then(|| write(None)));
                continue;
            }
            let Some(successor) = successor(id, hosts, &held) else {
                continue;
            };
            *held.entry(successor).or_default() += 1;
            if successor != name {
                continue;
            }
            let is_in_use = hosts.announcers().next().is_some();
            let holder_has_resigned =
                (hosts.elected.as_ref()).is_some_and(|it| hosts.standings.contains_key(it));
            let is_overdue = now.since(self.candidates_since[id]) >= CANDIDATE_WAIT;
            let all_have_spoken = is_overdue || self.all_are_able(id, hosts, mirror);
            match is_in_use || ((settled || holder_has_resigned) && all_have_spoken) {
                true => writes.push(write(Some(Record::Holder(name.to_owned())))),
                false => is_waiting = true,
            }
        }
        (writes, is_waiting)
    }

    /// Of the hosts that balance in the VIP's tenant and are not drained.
    fn all_are_able(&self, id: &VipId, hosts: &VipHosts, mirror: &Mirror) -> bool {
        let mut balancers = mirror.live_hosts().filter(|(name, host)| {
            host.tenants.contains_key(&id.tenant)
                && host.balancing.is_some_and(|it| it != Balancing::None)
                && !self.drained_hosts.contains(*name)
        });
        balancers.all(|(name, _)| hosts.with(Candidacy::Able).any(|it| it == name))
    }
}

/// For a vacant VIP: a candidate that announces it already, or else the one that holds the fewest.
fn successor<'a>(
    id: &VipId,
    hosts: &'a VipHosts,
    held: &Map<&String, usize>,
) -> Option<&'a String> {
    let candidates = hosts.candidates().filter(|_| hosts.holder().is_none());
    candidates.min_by_key(|&host| {
        let tie_break = assign::hash(&format!("{}/{}/{host}", id.tenant, id.address));
        (!hosts.standings[host].announces, held.get(host), tie_break)
    })
}
