//! When a primary's `no-route` may be this host's own loss of BGP, and so must not bring in a backup.

use std::time::Duration;

use super::hosts::BackendAddress;
use super::{HealthTable, PoolId};
use crate::selection::MemberResult;
use crate::{Reason, Time, Vni};

/// The routes of a session that has ended are withdrawn one by one, within this time.
const WITHDRAWAL_SPREAD: Duration = Duration::from_millis(500);
/// After the first VTEP, the other sessions and their routes get this long to come.
const CONVERGENCE_TIME: Duration = Duration::from_secs(5);

/// What this host has known of a tenant's other VTEPs.
#[derive(Clone, Copy, Default)]
pub(super) struct OtherVteps {
    most: usize,
    /// It knows none, and takes that for its own trouble.
    is_isolated: bool,
    /// When the routes have had time to come after the last isolation.
    converged_at: Option<Time>,
}

impl HealthTable {
    /// Says how many other VTEPs this host knows in the tenant.
    pub fn set_vtep_count(&mut self, vni: Vni, count: usize, now: Time) {
        let others = self.other_vteps.entry(vni).or_default();
        others.most = others.most.max(count);
        // To one of a pair the other's death looks the same, and a backup is there for that.
        let is_isolated = count == 0 && others.most != 1;
        if std::mem::replace(&mut others.is_isolated, is_isolated) == is_isolated {
            return;
        }
        others.converged_at = (!is_isolated).then_some(now + CONVERGENCE_TIME);
        for id in self.hosts_of(vni) {
            if !is_isolated && self.hosts[id].has_no_route() {
                self.solicitations.end_back_off(id, now);
            }
            for (_, monitor) in self.hosts[id].monitors.clone() {
                if self.monitors[monitor].reason == Reason::NoRoute {
                    self.review_pools_soon(monitor, now);
                }
            }
        }
    }

    /// Marks the `results` that are in doubt, and gives when time alone ends the first doubt.
    pub(super) fn mark_doubts(
        &self,
        id: PoolId,
        results: &mut [MemberResult],
        now: Time,
    ) -> Option<Time> {
        let spec = &self.pools[id].spec;
        let backends = || spec.pool.backends.iter().enumerate();
        let mut backups = backends().filter(|it| it.1.backup).peekable();
        results.iter().find(|it| it.reason == Reason::NoRoute)?;
        backups.peek()?;
        // A pool that serves nothing for a moment loses its announcement, here on every host at
        // once. A backup on another host loses its route within that moment too.
        let is_here = |index| (self.host_of_member(id, index)).is_some_and(|it| it.was_local);
        let awaits_withdrawals = !spec.pool.announce || backups.any(|it| is_here(it.0));
        let others = self.other_vteps.get(&spec.vni).copied().unwrap_or_default();
        let mut first_end = None;
        for ((index, backend), result) in backends().zip(results) {
            if backend.backup || result.reason != Reason::NoRoute {
                continue;
            }
            let Some(host) = self.host_of_member(id, index).filter(|it| !it.was_local) else {
                continue;
            };
            let withdrawn_at = host.withdrawn_at.filter(|_| awaits_withdrawals);
            let end = (others.converged_at).max(withdrawn_at.map(|it| it + WITHDRAWAL_SPREAD));
            let end = end.filter(|&end| end > now);
            result.is_doubted = end.is_some() || others.is_isolated;
            first_end = first_end.into_iter().chain(end).min();
        }
        first_end
    }

    fn host_of_member(&self, pool: PoolId, index: usize) -> Option<&BackendAddress> {
        let monitor = *self.pools[pool].monitors(index).ok()?.first()?;
        Some(&self.hosts[self.monitors[monitor].host])
    }
}
