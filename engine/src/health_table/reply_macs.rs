//! Which MAC a backend's replies must come from.

use std::collections::BTreeSet;

use super::HealthTable;
use crate::message::Seed;
use crate::{Path, ReplyFrom, Vni};

impl HealthTable {
    pub(super) fn reply_from(&self, vni: Vni, path: &Path) -> ReplyFrom {
        match path {
            _ if self.any_mac.contains(&vni) => ReplyFrom::Any,
            Path::Routed { next_hops, .. } => ReplyFrom::Routers(next_hops.clone()),
            // A router in the source's own subnet answers it directly, and any other by the gateway.
            Path::Forwarded { .. } => ReplyFrom::Any,
            // Linux sends a virtual router's replies by its route, which is that of the parent
            // interface and has that one's MAC.
            Path::Local { mac, .. } | Path::Bridged { mac, .. } if mac.is_vrrp() => ReplyFrom::Any,
            &(Path::Local { mac, .. } | Path::Bridged { mac, .. }) => ReplyFrom::Station(mac),
        }
    }

    /// Names all the tenants whose backends may reply from any MAC. Sessions keep their results.
    pub fn set_any_mac(&mut self, vnis: BTreeSet<Vni>) {
        let changed = &vnis ^ &self.any_mac;
        self.any_mac = vnis;
        let hosts: Vec<_> = changed.iter().flat_map(|&it| self.hosts_of(it)).collect();
        for host in hosts {
            let Some(path) = self.hosts[host].path.clone() else {
                continue;
            };
            for (_, id) in self.hosts[host].monitors.clone() {
                let sessions = std::mem::take(&mut self.monitors[id].sessions);
                for (via, &session) in (0..=u8::MAX).zip(&*sessions) {
                    let seed = Seed::Fresh(session.outcome.health);
                    self.start_session(id, session, &path, via, seed);
                }
            }
        }
    }
}
