//! Which MAC a backend's replies must come from.

use std::collections::BTreeSet;

use super::HealthTable;
use crate::message::Seed;
use crate::{Mac, Vni};

impl HealthTable {
    /// What replies must come from, for a backend that has `mac`. Linux sends a virtual router's
    /// replies by its route, which is that of the parent interface and has that one's MAC.
    pub(super) fn reply_mac(&self, vni: Vni, mac: Mac) -> Mac {
        match mac.is_vrrp() || self.any_mac.contains(&vni) {
            true => Mac::ANY,
            false => mac,
        }
    }

    /// Names all the tenants whose backends may reply from any MAC. Sessions keep their results.
    pub fn set_any_mac(&mut self, vnis: BTreeSet<Vni>) {
        let changed = &vnis ^ &self.any_mac;
        self.any_mac = vnis;
        let hosts: Vec<_> = changed.iter().flat_map(|&it| self.hosts_of(it)).collect();
        for host in hosts {
            let Some(path) = self.hosts[host].path() else {
                continue;
            };
            for (_, id) in self.hosts[host].monitors.clone() {
                let sessions = std::mem::take(&mut self.monitors[id].sessions);
                for (via, session) in (0..=u8::MAX).zip(sessions) {
                    let seed = Seed::Fresh(session.outcome.health);
                    self.start_session(id, session, &path, via, seed);
                }
            }
        }
    }
}
